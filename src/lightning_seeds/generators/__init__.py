"""Finds the generators that objects hold, gives each a name and a scope, and reseeds them.

search, edges, records            find the generators below a dataset, a sampler or a model
modules, module_walk, own_code    find those that the user's own modules hold
ref, generator_set                what was found, kept up to date during a run
settings, naming                  decide each generator's scope, and the name that keys its seeds
reseeding                         reseeds, saves and restores them
registry, adapters/               say how to do that for each kind of generator
context, entropy                  `current_seeds()`, and seeds for generators that are made without one
isolation                         `isolated()`, which gives one transform a stream of its own
activity, origins                 read from a state whether it was drawn from, and how it was seeded
"""

from lightning_seeds.generators import adapters as adapters
