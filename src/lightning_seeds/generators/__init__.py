"""Finds the generators that objects hold, gives each a name and a scope, and reseeds them."""

from lightning_seeds.generators import adapters as adapters
