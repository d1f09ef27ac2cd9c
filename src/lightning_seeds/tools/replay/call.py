"""The public `replay` function. It checks its arguments, and works out from them which run is meant."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import SampleIds
from lightning_seeds.tools.config import data_config, read_config
from lightning_seeds.tools.replay.past_run import PastRun, Replayed
from lightning_seeds.tools.replay.run_spec import RunSpec, traced_step
from lightning_seeds.tools.replay.stand_in import StandIn


def replay(
    datamodule: Any = None,
    *,
    step: int | None = None,
    rank: int = 0,
    epoch: int | None = None,
    index: Any = None,
    repeat: int = 0,
    loader: str | int | None = None,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    seed: int | str | None = None,
    world_size: int | None = None,
    accumulate_grad_batches: int | None = None,
    limit_train_batches: float | None = None,
    streams: Mapping[str, int] | None = None,
    scopes: Mapping[str, str] | None = None,
    sample_ids: SampleIds | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> list[Replayed]:
    """Rebuild what one rank was fed at a training step, loading no other sample.

    The list has an entry for each batch that the step accumulated. With `epoch` and `index` in place of
    `step`, it holds that one sample. `step` is the logger's, which starts at 0.

        [batch] = replay(MRIData(), checkpoint="last.ckpt", step=48_213, rank=5)

    Args:
        datamodule: A DataModule, its class or factory, a loader, or "file.py:name".
        repeat: For an index that came up more than once in the epoch, which time, from 0.
        loader: For a sample of one of several loaders, that loader's key or position.
        checkpoint: Any checkpoint of the run. It gives the seed and the layout; without one, pass
            `seed` and whichever of the arguments after it the run had set.
        config: A LightningCLI file, for the DataModule and, without a checkpoint, the seed and layout.
        sample_ids: As the run had it. A checkpoint or a trace knows a name, but a function must be passed.
        trace: The run's folder of `TraceCallback`. A batch that is not the recorded one is refused. With
            nothing else to say so, it also gives the seed and the layout.
    """
    if (step is None) == (epoch is None) or (epoch is None) != (index is None):
        raise SeedError("Pass either step, or both epoch and index.")
    for name, value in {"step": step, "rank": rank, "epoch": epoch, "repeat": repeat}.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 0):
            raise SeedError(f"{name} {value!r} is out of range. Pass a whole number from 0.")
    # Where a checkpoint or a trace gives the rest, the config's callbacks need not be importable.
    needs_trainer_section = checkpoint is None and (trace is None or seed is not None)
    file = read_config(config) if needs_trainer_section else data_config(config)
    arguments = {
        "seed": seed,
        "world_size": world_size,
        "accumulate_grad_batches": accumulate_grad_batches,
        "limit_train_batches": limit_train_batches,
        "streams": streams,
        "scopes": scopes,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    if checkpoint is not None and given:
        raise SeedError(
            f"The checkpoint gives the seed and the layout. Pass either the checkpoint or {', '.join(given)}."
        )
    if trace is not None and step is None:
        raise SeedError("A trace has steps, and no single samples. Pass step.")
    start, traced = (None, None) if trace is None or step is None else traced_step(trace, step, rank)
    if checkpoint is not None:
        spec = RunSpec.from_checkpoint(checkpoint)
    else:
        spec = RunSpec.from_trace(start) if start and not given else RunSpec.from_arguments(file, given)
    spec = spec.with_ids(sample_ids)
    if rank >= (size := spec.step_map.world_size):
        raise SeedError(f"Rank {rank} is out of range: the run has {size} data-parallel ranks.")
    with contextlib.closing(StandIn(datamodule, file, spec, rank, traced)) as stand_in:
        run = PastRun(stand_in, spec, rank)
        if step is None:
            assert epoch is not None
            return [run.sample(loader, epoch, index, repeat)]
        return run.traced_step(traced) if traced else run.step(step)
