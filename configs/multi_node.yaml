# Two nodes. docs/internals/devices.md has the torchrun command, and docs/long-jobs.md the one for SLURM.
seed_everything: 42
trainer:
  accelerator: cpu
  num_nodes: 2
  devices: 1
  strategy: ddp
  max_epochs: 3
  callbacks:
    - class_path: lightning_seeds.SeedCallback
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: checkpoints  # on a file system that all nodes share
        every_n_train_steps: 20
        save_last: true
model:
  class_path: lightning_seeds.demo.model.Reconstructor
data:
  class_path: lightning_seeds.demo.data.Digits
  init_args:
    global_batch_size: 32
    num_workers: 2
