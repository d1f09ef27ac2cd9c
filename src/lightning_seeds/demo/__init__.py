"""A small real training job, on public names only. Run `python -m lightning_seeds.demo`."""
