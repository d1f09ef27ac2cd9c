"""Finds out which rows a dataset holds, and how to recognize them, without changing the dataset."""
