"""The seed and layout of a past run, from its checkpoint, its trace, or what the user says of it."""

import dataclasses
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.settings import (
    A_FUNCTION,
    Settings,
    check_sample_ids,
    check_scopes,
    check_streams,
)
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading.state.format import LoaderState
from lightning_seeds.plugin.resume.state import STATE_KEY, RunState
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.tools.config import Config
from lightning_seeds.tools.trace.format import Start, Step
from lightning_seeds.tools.trace.reading import Trace

# These settings of a trace have the names of the arguments of SeedCallback and the Trainer.
_TRACED = (
    *("seed", "streams", "scopes", "logical_workers", "world_size", "num_nodes", "max_epochs", "max_steps"),
    *("accumulate_grad_batches", "reload_dataloaders_every_n_epochs", "sample_ids"),
)


def _is_possible(name: str, value: Any, ranks: int) -> bool:
    """Whether a run of `ranks` can have recorded this setting. `from_arguments` checks the seeds."""
    if name in ("world_size", "devices"):
        return type(value) is int and 1 <= value <= ranks
    if name in ("num_nodes", "logical_workers", "reload_dataloaders_every_n_epochs"):
        return isinstance(value, int) and value >= 0
    if name in ("max_epochs", "max_steps"):
        return value is None or (isinstance(value, (int, float)) and value >= -1)
    return isinstance(value, (int, float)) or not name.startswith("data.")


def _load(path: Any) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        cause = error.strerror
    except (RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError):
        cause = "it is not a checkpoint, or holds objects other than tensors"
    raise SeedError(
        f"Cannot read the checkpoint {path} with weights_only=True: {cause}. If you trust "
        "the file, load it yourself and pass the dict to replay()."
    )


def _read_state(checkpoint: Any) -> RunState:
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    if "state_dict" in entries and "callbacks" not in entries:
        raise SeedError(
            "The checkpoint holds only weights, as under save_weights_only=True. Use a full one, a trace, or "
            "the seed and the layout."
        )
    if (state := entries.get("callbacks", {}).get(STATE_KEY)) is None:
        raise SeedError("The checkpoint was made without SeedCallback, so its batches cannot be rebuilt.")
    return RunState.read(state)


@dataclass(frozen=True)
class RunSpec:
    """All that replay needs to know of a run."""

    settings: Settings
    step_map: StepMap
    loaders: Mapping[str, LoaderState] = field(default_factory=dict)  # what a checkpoint has saved of each
    trainer: Mapping[str, Any] | None = None  # the Trainer's arguments, if there is no checkpoint
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the DataModule's recorded hyperparameters
    limits: Mapping[str, Any] = field(default_factory=dict)  # `max_epochs` and `max_steps`, where known
    logical_workers: int | None = None
    reached: tuple[int, int] = (0, 0)  # the epoch and the batch at which `loaders` were saved

    @property
    def devices(self) -> int:
        """The number of real devices, which under `logical_ranks` may be below the world size."""
        return self.step_map.devices or self.step_map.world_size

    @property
    def devices_per_node(self) -> int:
        return max(1, self.devices // self.step_map.nodes)

    @classmethod
    def from_trace(cls, start: Start) -> "RunSpec":
        run = start.settings
        if not run.get("SeedCallback"):
            raise SeedError("The trace was made without SeedCallback, so its batches cannot be rebuilt.")
        for name, value in run.items():
            if not _is_possible(name, value, start.ranks):
                raise SeedError(f"The trace is damaged: its {name} is {value!r}. Record it again.")
        given = {name: run.get(name) for name in _TRACED} | {"real_devices": run.get("devices")}
        arguments = {key.removeprefix("data."): run[key] for key in run if key.startswith("data.")}
        return dataclasses.replace(cls.from_arguments(Config(), given), arguments=arguments)

    @classmethod
    def from_checkpoint(cls, checkpoint: Any) -> "RunSpec":
        checkpoint = checkpoint if isinstance(checkpoint, Mapping) else _load(checkpoint)
        state = _read_state(checkpoint)
        if (step_map := state.records.step_map) is None:
            raise SeedError("The checkpoint was saved before the first batch. Use a later one, or the seed.")
        data, limits = state.data, state.records.limits or {}
        settings = Settings(data.seed, data.streams, data.scopes, sample_ids=data.sample_ids)
        reached = data.epoch, data.batches
        arguments = checkpoint.get("datamodule_hyper_parameters") or {}
        return cls(settings, step_map, data.loaders, arguments=arguments, limits=limits, reached=reached)

    @classmethod
    def from_arguments(cls, config: Config, given: Mapping[str, Any]) -> "RunSpec":
        """`given` has arguments of SeedCallback and of the Trainer, and wins over `config`."""
        options = config.options
        if config.lists_callbacks and options is None:
            Warner()(
                "The config has no SeedCallback. Unless your script adds one, the run had other batches than "
                "these. Pass a checkpoint or a trace to check that."
            )
        ours = {name: getattr(options, name, None) for name in ("seed", "streams", "scopes", "sample_ids")}
        ours = {name: value for name, value in ours.items() if value is not None}
        run = {"seed": config.seed, **config.trainer, **ours, **given}
        if run["seed"] is None:
            raise SeedError("No seed is given. Pass the run's checkpoint, config or seed.")
        streams, scopes = check_streams(run.get("streams")), check_scopes(run.get("scopes"))
        logical = options and options.logical_ranks
        real_devices = run.get("real_devices") or (1 if logical else None)
        world_size = run["world_size"] if "world_size" in run else logical or config.world_size()
        accumulate = run.get("accumulate_grad_batches")
        accumulate = 1 if accumulate is None else accumulate
        for name, value in {"world_size": world_size, "accumulate_grad_batches": accumulate}.items():
            if not isinstance(value, int) or value < 1:
                raise SeedError(f"{name} is {value!r}. Pass a whole number of at least 1.")
        if run.get("overfit_batches") or (run.get("use_distributed_sampler") is False and world_size > 1):
            raise SeedError("A run with overfit_batches or use_distributed_sampler=False cannot be replayed.")
        every = run.get("reload_dataloaders_every_n_epochs") or 0
        nodes = run.get("num_nodes") or 1
        schedule = {str(epoch): count for epoch, count in (config.accumulation or {}).items()}
        step_map = StepMap(
            world_size,
            accumulate,
            None,
            [],
            every,
            accumulate_from=schedule or None,
            nodes=1 if (real_devices or world_size) % nodes else nodes,
            devices=real_devices,
        )
        limits = {name: run[name] for name in ("max_epochs", "max_steps") if run.get(name) is not None}
        settings = Settings(check_seed(run["seed"]), streams, scopes, sample_ids=run.get("sample_ids"))
        workers = run.get("logical_workers") or (options.logical_workers if options else None)
        return cls(settings, step_map, trainer=run, limits=limits, logical_workers=workers)

    def with_ids(self, given: object) -> "RunSpec":
        """Add the caller's `sample_ids`. A run that had a function needs that, as no file can hold one."""
        recorded = self.settings.sample_ids
        if given is None and recorded == A_FUNCTION:
            raise SeedError(
                "The run's sample_ids was a function. Pass it again: replay(..., sample_ids=...)."
            )
        sample_ids = check_sample_ids(recorded if given is None else given)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, sample_ids=sample_ids))

    def step_map_for(self, lengths: list[int | None], mode: str, *, has_iterable: bool) -> StepMap:
        """The map from steps to batches, completed with the loaders' lengths. A checkpoint's map has them
        already.
        """
        step_map = self.step_map
        if has_iterable and step_map.later_epochs is None:
            step_map = dataclasses.replace(step_map, later_epochs=[], end_step=None)
        if self.trainer is None:
            return step_map
        limit = self.trainer.get("limit_train_batches")
        if limit is not None and not (
            limit > 0 if type(limit) is int else type(limit) is float and (0 < limit <= 1 or limit % 1 == 0)
        ):
            raise SeedError(f"limit_train_batches is {limit!r}. Pass a count, or a fraction up to 1.0.")
        unknown = limit if type(limit) is int and has_iterable else 0
        counts = [unknown if length is None else length for length in lengths]
        if limit is not None:
            counts = [
                min(n, int(limit)) if isinstance(limit, int) or limit > 1 else int(n * limit) for n in counts
            ]
        is_unknown = has_iterable and 0 in counts
        batches = None if is_unknown else (min if mode == "min_size" else max)(counts)
        step_map = dataclasses.replace(step_map, epoch_batches=batches)
        return step_map.until(self.trainer.get("max_steps"), self.trainer.get("max_epochs"))


def traced_step(folder: str | os.PathLike[str], step: int, rank: int) -> tuple[Start, Step]:
    """What a trace has recorded of one step on one data-parallel rank."""
    trace = Trace(folder)
    ranks = {pair[0].data_rank: pair for number, pairs in trace.steps() if number == step for pair in pairs}
    if not ranks:
        raise SeedError(f"Step {step} is not in the trace, which has {trace.span}.")
    if rank not in ranks:
        raise SeedError(f"Rank {rank} is out of range: the run has {len(ranks)} data-parallel ranks.")
    numbers = [batch.number for batch in ranks[rank][1].batches]
    if not numbers or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise SeedError(f"The trace is damaged: step {step} has the batches {numbers}. Record it again.")
    return ranks[rank]
