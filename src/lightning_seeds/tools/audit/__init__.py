"""Runs a pipeline in real rank and worker processes, and judges what it drew."""
