"""Make the built manual self-contained: it holds the repository's files that it links, and loads from no other host."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

log = logging.getLogger("mkdocs.hooks")

# Such a link works in the repository, but leads out of the site.
OUTSIDE = re.compile(r"\]\(\.\./([^)#\s]+?)/?\)")
REMOTE = re.compile(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]+)"')
LANGUAGES = {".py": "python", ".sbatch": "bash", ".yaml": "yaml", ".ipynb": "json"}


def listing(path):
    if path.is_dir():
        return "\n".join(f"- `{entry.name}`" for entry in sorted(path.iterdir()) if entry.name != "__pycache__")
    return f"`````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}\n`````"


def on_files(files, config):
    root = Path(config.config_file_path).parent
    linked = {name for page in files.documentation_pages() for name in OUTSIDE.findall(page.content_string)}
    for name in sorted(linked):
        if (root / name).exists():  # The link to any other then fails validation.
            text = f"# {name}\n\n{listing(root / name)}\n"
            files.append(File.generated(config, f"source/{name}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else OUTSIDE.sub(r"](source/\1.md)", markdown)


def on_post_page(output, page, **_):
    for address in REMOTE.findall(output):
        log.warning(
            "%s loads %s. Put that file in docs/, so that the manual works offline.", page.file.src_uri, address
        )
