site_name: steadyloop
site_description: "Support code for your own PyTorch training loop: kill the job, run it again, get the same bits."
use_directory_urls: false # The pages then open from files too.
exclude_docs: |
  /_site/*.py
  __pycache__/
watch: [src, examples]

nav:
  - Home: index.md
  - quick-start.md
  - resume.md
  - resume-check.md
  - Write the loop:
      - run.md
      - data.md
      - config.md
      - stepper.md
      - Optimizers and schedules: optimizers.md
      - ema.md
      - losses.md
      - ode.md
      - Verify that it resumes: verify.md
  - Train at scale:
      - gpu.md
      - Multi-GPU training: several-gpus.md
      - The same result on any number of GPUs: process-count.md
      - slurm.md
      - spot-instances.md
      - hangs.md
      - sweeps.md
  - Go back to a step:
      - loss-spike.md
      - branch.md
      - replay.md
  - Look at results:
      - commands.md
      - report.md
      - A table for a paper: table.md
      - trackers.md
      - profiling.md
  - Start from working code:
      - examples.md
      - reinforcement-learning.md
      - recipes.md
      - datasets.md
  - Move your project:
      - Port a script: porting.md
      - From Lightning: from-lightning.md
      - From Accelerate: from-accelerate.md
      - From a utils.py: classic.md
  - Reference:
      - api.md
      - api-classic.md
      - run-folder.md
      - checkpoint-format.md
      - internals.md
  - Measurements:
      - figures.md
      - comparison.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [_site/style.css]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [docs/_site/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/_site/docstrings.py]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
