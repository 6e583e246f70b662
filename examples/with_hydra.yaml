seed: 0
epochs: 20
batch_size: 64

model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: 64, out_features: 128}
    - {_target_: torch.nn.ReLU}
    - {_target_: torch.nn.Dropout, p: 0.2}
    - {_target_: torch.nn.Linear, in_features: 128, out_features: 10}

optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas: [0.9, 0.99]

scheduler:
  _target_: torch.optim.lr_scheduler.MultiStepLR
  milestones: [10, 15]

# Hydra's own directories are named after the time of the launch, and a restart would find nothing in its new one.
hydra:
  run:
    dir: runs/hydra/digits-${hydra.job.override_dirname}
  sweep:
    dir: runs/hydra
    subdir: digits-${hydra.job.override_dirname}
  job:
    config:
      override_dirname:
        exclude_keys: [epochs]
