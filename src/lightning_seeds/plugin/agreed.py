"""A run's settings and layout, once all ranks have been seen to have the same."""

import dataclasses

from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import Options, options_of, resolve


def settings(trainer: Trainer) -> Settings:
    options = options_of(trainer)
    count = options.predictions if options and trainer.state.fn == "predict" else None
    earlier = count.get() if count else 0
    everyone = distributed.on_all_ranks(trainer, lambda: resolve(options, datamodule_of(trainer)))
    if any(settings.seed != everyone[0].seed for settings in everyone):
        raise SeedError(
            f"The ranks have different seeds: {[settings.seed for settings in everyone][:8]}. Give them all "
            "one seed, with no `+ rank`: lightning-seeds derives each rank's streams from it."
        )
    if any(settings != everyone[0] for settings in everyone):
        raise SeedError("The ranks have different streams or scopes. Give them all the same.")
    if count:  # ranks may share the count, and by now all have read it
        count.set(earlier + 1)
    return dataclasses.replace(everyone[0], streams=dict(everyone[0].streams), predictions=earlier)


def layout(trainer: Trainer, options: Options | None) -> Layout:
    layouts = distributed.on_all_ranks(
        trainer, lambda: dataclasses.replace(Layout.of(trainer, options), rank=0)
    )
    if len(set(layouts)) > 1:
        raise SeedError(
            "The ranks have different logical_ranks, logical_workers, exact_weights or pad_eval. Give "
            "all the same."
        )
    return Layout.of(trainer, options)
