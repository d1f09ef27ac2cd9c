# One device. Run it with: python -m lightning_seeds.demo.train fit --config configs/demo.yaml
seed_everything: 42
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 3
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_seeds.SeedCallback
model:
  class_path: lightning_seeds.demo.model.Reconstructor
data:
  class_path: lightning_seeds.demo.data.Digits
  init_args:
    global_batch_size: 32
    num_workers: 0
