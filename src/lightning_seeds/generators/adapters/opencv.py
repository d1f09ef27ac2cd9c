"""The adapter for OpenCV. Each thread has a generator, which takes a signed seed and cannot be read back."""

from lightning_seeds.generators.registry import register_adapter

register_adapter("cv2", seed=lambda cv2, value: cv2.setRNGSeed(value - 2**31), versions=("4", "6"))
