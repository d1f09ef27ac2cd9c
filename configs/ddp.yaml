# Two ranks on one node. Each step holds the same samples as with demo.yaml.
seed_everything: 42
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 3
  callbacks:
    - class_path: lightning_seeds.SeedCallback
model:
  class_path: lightning_seeds.demo.model.Reconstructor
data:
  class_path: lightning_seeds.demo.data.Digits
  init_args:
    global_batch_size: 32
    num_workers: 2
