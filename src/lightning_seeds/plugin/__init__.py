"""The callback, the mixin and the checkpoint state. Only `host.py` touches Lightning's private names."""
