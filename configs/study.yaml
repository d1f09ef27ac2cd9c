# Varies the augmentations alone: the split, the order, dropout and the first weights stay.
# For the next run, add: --trainer.callbacks.streams='{augment: 2}'
seed_everything: 42
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 3
  callbacks:
    - class_path: lightning_seeds.SeedCallback
      init_args:
        streams: {augment: 1}
model:
  class_path: lightning_seeds.demo.model.Reconstructor
data:
  class_path: lightning_seeds.demo.data.Digits
  init_args:
    global_batch_size: 32
    num_workers: 0
