"""Rebuilds what a past run was fed."""
