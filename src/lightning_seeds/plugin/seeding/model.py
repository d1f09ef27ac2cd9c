"""The `model` stream: what steps, batch-transfer hooks and the module's own generators draw from."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_seeds.errors import any_member
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import Adapter
from lightning_seeds.generators.relations import rank_key
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import SeedTree

_RULE = Rule("model", "rank", ("rank", "shared", "off"))
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

# For `torch.cuda`, `torch.mps` and their like. These calls act on the current device, which Lightning sets.
_DEVICE = Adapter(
    target="device",
    seed=lambda backend, value: backend.manual_seed(value),
    bits=32,
    get_state=lambda backend: backend.get_rng_state(),
    set_state=lambda backend, state: backend.set_rng_state(state),
)


def device_generators(device: torch.device, warn: Callable[[str], None]) -> tuple[GeneratorRef, ...]:
    if device.type in ("cpu", "meta"):
        return ()
    backend = getattr(torch, device.type, None)
    if not all(hasattr(backend, name) for name in ("manual_seed", "get_rng_state", "set_rng_state")):
        warn(f"The generator of {device.type} devices is not seeded, so dropout there repeats across ranks.")
        return ()
    return (GeneratorRef(["model.global.device"], backend, _DEVICE, is_global=True),)


def _transfers_batches(datamodule: Any) -> bool:
    hooks = (getattr(datamodule, name, None) for name in _TRANSFER_HOOKS)
    return any(hook and "DataHooks" not in getattr(hook, "__qualname__", "") for hook in hooks)


def model_generators(
    module: torch.nn.Module,
    datamodule: Any,
    device: torch.device,
    context: SearchContext,
    warn: Callable[[str], None],
) -> GeneratorSet:
    """All that a step may draw from."""
    roots = {"model": module, **({"datamodule": datamodule} if _transfers_batches(datamodule) else {})}
    extra = device_generators(device, warn)
    return GeneratorSet(
        context,
        roots,
        lambda ref: _RULE,
        globals_as="model.global",
        modules_as="model.modules",
        extra=extra,
        skip_data=True,
        most_watches=64,
    )


@dataclass
class ModelStep:
    """The step that is running, and its switches between the rank's stream and the one that ranks share."""

    where: tuple[str | int, ...]
    number: int
    context: SeedContext
    switches: int = 0
    is_alike: bool = False
    own_states: dict[GeneratorRef, Saved] = field(
        default_factory=dict
    )  # put aside while the ranks draw alike
    since_switch: Activity | None = None


def _key(where: tuple[str | int, ...], rank: int, scope: str) -> tuple[str | int, ...]:
    return where if scope == "shared" else (*where, rank)


class ModelStream:
    """`by_rank` is as in `Relations`. Its owner adds to it as the run goes on."""

    def __init__(
        self,
        module: torch.nn.Module,
        datamodule: Any,
        device: torch.device,
        settings: Settings,
        rank: int,
        by_rank: Mapping[str, int],
        warn: Callable[[str], None],
    ) -> None:
        self._settings, self._rank, self._by_rank, self._warn = settings, rank, by_rank, warn
        self._step: ModelStep | None = None
        self._search_context = SearchContext(settings)
        self.generators = model_generators(module, datamodule, device, self._search_context, warn)
        self._bound: dict[tuple[str | int, ...], Reseeder] = {}
        self._as_given: dict[int, Saved] = {}  # the modules' generators from before we seeded them, by id

    def rescan(self) -> None:
        self.generators.rescan()
        self._bound = {}
        for note in self._search_context.take_warnings():
            self._warn(note)

    def saved(self) -> Saved:
        return Saved(self.generators.refs)

    def _of_modules(self) -> list[GeneratorRef]:
        return [ref for ref in self.generators.refs if ref.in_module]

    def restore_modules(self) -> None:
        """Put the generators of the user's modules back to where the user's own code had left them."""
        for saved in self._as_given.values():
            saved.restore()
        self._as_given = {}

    @contextlib.contextmanager
    def modules_as_given(self) -> Iterator[None]:
        """For a dataloader hook, in which a module's generator with a fixed seed may choose a hold-out."""
        seeded = [ref for ref in self._of_modules() if id(ref.obj) in self._as_given]
        with Saved(seeded):
            self.restore_modules()
            yield
            self._as_given = {id(ref.obj): Saved([ref]) for ref in seeded}

    def spare(self, refs: Iterable[GeneratorRef]) -> None:
        """Leave out the modules' generators among `refs`, which a loader has with the scope `off`."""
        if spared := {id(ref.obj) for ref in self._of_modules()}.intersection(id(ref.obj) for ref in refs):
            self._search_context.spared |= spared
            for key in spared & self._as_given.keys():
                self._as_given.pop(key).restore()
            self.rescan()

    def _tree(self, where: tuple[str | int, ...], rank: int, step: int, scope: str) -> SeedTree:
        root = self._settings.for_stage(str(where[0])).root("model")
        return root.child("current", scope, *_key(where, rank, scope), step)

    def _bind(
        self, stage: str | int, refs: list[GeneratorRef], key: Callable[[GeneratorRef], tuple[str | int, ...]]
    ) -> Reseeder:
        """One set of generators serves all stages, whose streams may differ."""
        settings, paths = self._settings.for_stage(str(stage)), self._search_context.names.paths
        return Reseeder(refs, key, lambda ref: settings.root("model", paths[ref.name]))

    def at(self, *where: str | int, step: int = 0, rank: int | None = None) -> SeedContext:
        """Reseed, and return the context in which `current_seeds` answers for this step of a logical rank."""
        played = self._rank if rank is None else rank
        if (seeds := self._bound.get((played, *where))) is None:
            seeds = self._bind(where[0], self.generators.refs, lambda ref: _key(where, played, ref.scope))
            self._bound[(played, *where)] = seeds
        seeds.apply(step)
        tree = functools.partial(self._tree, where, played, step)
        self._step = ModelStep(where, step, SeedContext("a step", ("rank", "shared"), tree))
        return self._step.context

    @property
    def step(self) -> ModelStep:
        assert self._step
        return self._step

    def again_as(self, rank: int) -> SeedContext:
        """As `at`, for another logical rank's turn at the running step."""
        return self.at(*self.step.where, step=self.step.number, rank=rank)

    def go_on(self, step: ModelStep) -> SeedContext:
        """Return to a turn that was left while the ranks drew alike."""
        self._step = step
        self.forget_draws()
        return step.context

    def _is_by_rank(self, ref: GeneratorRef) -> bool:
        return rank_key(ref) in self._by_rank

    def draw_alike(self, *, even_by_rank: bool) -> None:
        """Within a step, put the rank's generators aside for a stream that all ranks share.

        One that the user has declared the rank's stays so, and so does one of the module's own that they
        seeded by rank. `even_by_rank` says whether a global one that they seeded by rank goes along.
        """
        if (step := self._step) is None:
            return
        chosen = [
            ref
            for ref in self.generators.refs
            if ref.scope == "rank" and not ref.pattern
            if not self._is_by_rank(ref) or (even_by_rank and ref.is_global)
        ]
        new = [ref for ref in chosen if not (step.is_alike and ref in step.own_states)]
        where = (*step.where[:-1], "update")
        for ref in new:
            if ref not in step.own_states:
                step.own_states[ref] = Saved([ref])
            if (key := (*where, ref.path)) not in self._bound:
                self._bound[key] = self._bind(where[0], [ref], lambda ref: where)
            self._bound[key].apply(step.number, step.switches)
        if new:
            step.switches += 1
            step.since_switch = Activity(step.own_states)
        step.is_alike, step.context.scopes = True, ("shared", "rank")

    def forget_draws(self) -> None:
        """Leave the draws so far out of what `draw_apart` returns."""
        if step := self._step:
            step.since_switch = Activity(step.own_states)

    def draw_apart(self, *, only_by_rank: bool = False) -> list[GeneratorRef]:
        """Go on with the rank's own stream, from where `draw_alike` left it. Returns what was drawn alike.

        A state that the step's code has set since stays: activation checkpointing and sharpness-aware
        optimizers do that to get the same dropout twice.
        """
        if (step := self._step) is None or step.since_switch is None:
            return []
        if not only_by_rank:
            step.is_alike, step.context.scopes = False, ("rank", "shared")
        due = [ref for ref in step.own_states if self._is_by_rank(ref) or not only_by_rank]
        is_reseeded = step.since_switch.changes() if due else {}
        due = [ref for ref in due if not is_reseeded.get(ref)]
        for ref in due:
            step.own_states.pop(ref).restore()
        return [ref for ref in due if ref in is_reseeded]

    def between_steps(self, *where: str | int) -> SeedContext:
        """Reseed alike on all ranks: these hooks may resample or shuffle the data that the ranks share.

        What differs by rank without us still does: a generator that the user seeded by rank, or not at all.
        """

        def key(ref: GeneratorRef) -> tuple[str | int, ...]:
            rank = self._by_rank.get(rank_key(ref)) if ref.scope == "rank" else None
            return where if rank is None else (*where, rank)

        self.rescan()
        self._as_given = {id(ref.obj): Saved([ref]) for ref in self._of_modules()} | self._as_given
        self._bind(where[0], self.generators.refs, key).apply()
        tree = functools.partial(self._tree, where, self._rank, 0)
        return SeedContext("an epoch's hooks", ("shared", "rank"), tree, lambda: tree("rank"))

    def after_step(self) -> None:
        self._step = None
        for ref in self.generators.refresh():
            self._bound = {}
            if not ref.is_global:
                self._warn(
                    f"{ref.path} was created or replaced during a step, so that step may draw otherwise "
                    "in another run or after a resume. Create it in __init__ or setup, or declare "
                    f"scopes={{{any_member(ref.path)!r}: 'off'}} if you seed it yourself."
                )
