"""OpenCV has one generator a thread. It takes a signed 32-bit seed and cannot be read back."""

from lightning_seeds.generators.registry import register_adapter

register_adapter("cv2", seed=lambda cv2, value: cv2.setRNGSeed(value - 2**31), versions=("4", "6"))
