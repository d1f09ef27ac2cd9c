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
      init_args: {logical_ranks: 2, exact_weights: true} # the same weights on 1 device and on 2
model:
  class_path: lightning_seeds.demo.model.Reconstructor
data:
  class_path: lightning_seeds.demo.data.Digits
  init_args:
    batch_size: 16
    num_workers: 0
