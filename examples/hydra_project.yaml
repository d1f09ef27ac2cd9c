seed: 42

data:
  rows: 32
  batch_size: 4
  workers: 0

trainer:
  _target_: lightning.Trainer
  max_epochs: 3
  accelerator: cpu
  devices: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false

seed_callback:
  _target_: lightning_seeds.SeedCallback
  seed: ${seed}
  sample_ids: files
  streams:
    augment: ${seed}
