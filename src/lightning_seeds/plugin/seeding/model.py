"""Seeds the `model` stream, from which steps, batch-transfer hooks and the module's own generators draw.

The generators are reseeded before each step, from the stage, the epoch, the step's number and the rank. So a
step draws the same whatever ran before it, and a checkpoint needs no generator's state. Hooks between steps
are seeded alike on all ranks.

`where` is the place in the run that goes into a seed, such as `("train", epoch, "step")`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from lightning_seeds.errors import any_member
from lightning_seeds.generators import search
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import Adapter
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import SeedTree

_RULE = Rule("model", "rank", ("rank", "shared", "off"))
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

# This adapter serves `torch.cuda`, `torch.mps` and the like. Their functions act on the current device, which
# Lightning has set.
_DEVICE = Adapter(
    target="device",
    seed=lambda backend, value: backend.manual_seed(value),
    bits=32,
    get_state=lambda backend: backend.get_rng_state(),
    set_state=lambda backend, state: backend.set_rng_state(state),
)


def device_generators(device: torch.device | None, warn: Callable[[str], None]) -> tuple[GeneratorRef, ...]:
    """The accelerator's default generator, from which dropout on that device draws.

    With no `device`, it is those of all GPUs. A plain loop may use any, without making it the current one.
    """
    if device is None:
        return tuple(search.device_generators("model.global"))
    if device.type in ("cpu", "meta"):
        return ()
    backend = getattr(torch, device.type, None)
    if not all(hasattr(backend, name) for name in ("manual_seed", "get_rng_state", "set_rng_state")):
        warn(
            f"The generator of {device.type} devices is not seeded, so dropout there repeats across ranks. "
            "Draw the masks from current_seeds()."
        )
        return ()
    return (GeneratorRef(["model.global.device"], backend, _DEVICE, is_global=True),)


def _transfers_batches(datamodule: object) -> bool:
    """Whether the DataModule has a batch-transfer hook of its own, which runs within each step."""
    hooks = (getattr(datamodule, name, None) for name in _TRANSFER_HOOKS)
    return any(hook and "DataHooks" not in getattr(hook, "__qualname__", "") for hook in hooks)


def model_generators(
    module: torch.nn.Module,
    datamodule: object,
    device: torch.device | None,
    context: SearchContext,
    warn: Callable[[str], None],
) -> GeneratorSet:
    """Find all generators that a step may draw from."""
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
    """The state of the running step.

    A training step on several ranks switches between the rank's own stream and one that all ranks share.
    `seeding.update` says when and why.
    """

    where: tuple[str | int, ...]
    number: int
    context: SeedContext
    switches: int = 0  # This counts the switches to the shared stream, each of which gets other seeds.
    is_alike: bool = False  # The generators are on the shared stream now.
    # These are the states on the rank's own stream, which are put aside while the ranks draw alike.
    own_states: dict[GeneratorRef, Saved] = field(default_factory=dict)
    since_switch: Activity | None = None  # This sees what is drawn or reseeded after the latest switch.


def _key(where: tuple[str | int, ...], rank: int, scope: str) -> tuple[str | int, ...]:
    return where if scope == "shared" else (*where, rank)


class ModelStream:
    """Reseeds the model's generators for each step, and for the hooks between steps.

    `by_rank` has the generators that the user has seeded by rank, as in `Relations`. The session adds to it
    as the run goes on.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        datamodule: object,
        device: torch.device | None,
        settings: Settings,
        rank: int,
        by_rank: Mapping[str, int],
        warn: Callable[[str], None],
    ) -> None:
        self._settings, self._rank, self._by_rank, self._warn = settings, rank, by_rank, warn
        self._step: ModelStep | None = None
        self._search_context = SearchContext(settings)
        self.generators = model_generators(module, datamodule, device, self._search_context, warn)
        # A reseeder hashes its place once and then serves each step there, so they are kept.
        self._reseeders: dict[tuple[str | int, ...], Reseeder] = {}
        # By id, these are the states that generators in the user's Python modules had before we
        # seeded them.
        self._as_given: dict[int, Saved] = {}

    def rescan(self) -> None:
        """Search for generators again, since hooks may have made or replaced some."""
        self.generators.rescan()
        self._reseeders = {}
        self.warn_of_search()

    def warn_of_search(self) -> None:
        for text in self._search_context.take_warnings():
            self._warn(text)

    def saved(self) -> Saved:
        """The generators' present states. As a context manager, it puts them back at the end."""
        return Saved(self.generators.refs)

    def _of_modules(self) -> list[GeneratorRef]:
        """The generators that are global variables of the user's Python modules."""
        return [ref for ref in self.generators.refs if ref.in_module]

    def restore_modules(self) -> None:
        """Put the generators of the user's Python modules back to where the user's own code left them."""
        for saved in self._as_given.values():
            saved.restore()
        self._as_given = {}

    @contextlib.contextmanager
    def modules_as_given(self) -> Iterator[None]:
        """Within this block, the generators of the user's Python modules are as if we had not seeded them.

        A dataloader hook needs that: it may choose a hold-out with such a generator, which has a fixed seed.
        """
        seeded = [ref for ref in self._of_modules() if id(ref.obj) in self._as_given]
        with Saved(seeded):
            self.restore_modules()
            yield
            self._as_given = {id(ref.obj): Saved([ref]) for ref in seeded}

    def spare(self, refs: Iterable[GeneratorRef]) -> None:
        """Stop seeding those of `refs` that are globals of a Python module.

        A loader has them with the scope `off`, and a step must not reseed them behind its back.
        """
        if spared := {id(ref.obj) for ref in self._of_modules()}.intersection(id(ref.obj) for ref in refs):
            self._search_context.spared |= spared
            for key in spared & self._as_given.keys():
                self._as_given.pop(key).restore()
            self.rescan()

    def _tree(self, where: tuple[str | int, ...], rank: int, step: int, scope: str) -> SeedTree:
        """The seeds that `current_seeds(scope)` returns at that place."""
        root = self._settings.for_stage(str(where[0])).root("model")
        return root.child("current", scope, *_key(where, rank, scope), step)

    def _reseeder(
        self, stage: str | int, refs: list[GeneratorRef], key: Callable[[GeneratorRef], tuple[str | int, ...]]
    ) -> Reseeder:
        """A reseeder for `refs`. It depends on the stage, since only some stages follow the `run` stream."""
        settings, paths = self._settings.for_stage(str(stage)), self._search_context.names.paths
        return Reseeder(refs, key, lambda ref: settings.root("model", paths[ref.name]))

    def at(self, *where: str | int, step: int = 0, rank: int | None = None) -> SeedContext:
        """Reseed for one step of a logical rank, by default this device's first.

        Run the step within the returned context, so that `current_seeds` works there.
        """
        for_rank = self._rank if rank is None else rank
        if (seeds := self._reseeders.get((for_rank, *where))) is None:
            seeds = self._reseeder(
                where[0], self.generators.refs, lambda ref: _key(where, for_rank, ref.scope)
            )
            self._reseeders[(for_rank, *where)] = seeds
        seeds.apply(step)
        tree = functools.partial(self._tree, where, for_rank, step)
        self._step = ModelStep(where, step, SeedContext("a step", ("rank", "shared"), tree))
        self._step.context.is_step = True
        return self._step.context

    @property
    def step(self) -> ModelStep:
        assert self._step
        return self._step

    def again_as(self, rank: int) -> SeedContext:
        """Reseed for the running step once more, for the micro-batch of another logical rank."""
        return self.at(*self.step.where, step=self.step.number, rank=rank)

    def go_on(self, step: ModelStep) -> SeedContext:
        """Return to an earlier micro-batch's step, when the optimizer calls its closure a second time."""
        self._step = step
        self.forget_draws()
        return step.context

    def _is_by_rank(self, ref: GeneratorRef) -> bool:
        return ref.rank_key in self._by_rank

    def draw_alike(self, *, even_by_rank: bool) -> None:
        """Within a step, put the generators' states aside and seed them alike on all ranks.

        Two kinds stay different by rank: a generator whose scope the user has declared as `rank`, and one
        that the user has seeded by rank. With `even_by_rank`, a global generator of the second kind is
        switched too.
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
            if (key := (*where, ref.path)) not in self._reseeders:
                self._reseeders[key] = self._reseeder(where[0], [ref], lambda ref: where)
            self._reseeders[key].apply(step.number, step.switches)
        if new:
            step.switches += 1
            step.since_switch = Activity(step.own_states)
        step.is_alike, step.context.scopes = True, ("shared", "rank")

    def forget_draws(self) -> None:
        """Leave the draws so far out of what `draw_apart` returns."""
        if step := self._step:
            step.since_switch = Activity(step.own_states)

    def draw_apart(self, *, only_by_rank: bool = False) -> list[GeneratorRef]:
        """Go on with the rank's own stream, from where `draw_alike` left it.

        Returns the generators that were drawn from in between. With `only_by_rank`, only those that the user
        has seeded by rank go back.

        A generator whose state the step's own code has set in between keeps that state. Activation
        checkpointing and sharpness-aware optimizers set it to get the same dropout twice.
        """
        if (step := self._step) is None or step.since_switch is None:
            return []
        if not only_by_rank:
            step.is_alike, step.context.scopes = False, ("rank", "shared")
        pending = [ref for ref in step.own_states if self._is_by_rank(ref) or not only_by_rank]
        is_reseeded = step.since_switch.changes() if pending else {}
        pending = [ref for ref in pending if not is_reseeded.get(ref)]
        for ref in pending:
            step.own_states.pop(ref).restore()
        return [ref for ref in pending if ref in is_reseeded]

    def between_steps(self, *where: str | int) -> SeedContext:
        """Reseed for hooks outside any step, and return the context to run them in.

        All ranks get the same seeds, because such a hook may resample or shuffle data that the ranks share. A
        generator that differs by rank without the plugin still does: one that the user has seeded by rank, or
        has not seeded at all.
        """

        def key(ref: GeneratorRef) -> tuple[str | int, ...]:
            rank = self._by_rank.get(ref.rank_key) if ref.scope == "rank" else None
            return where if rank is None else (*where, rank)

        self.rescan()
        self._as_given = {id(ref.obj): Saved([ref]) for ref in self._of_modules()} | self._as_given
        self._reseeder(where[0], self.generators.refs, key).apply()
        tree = functools.partial(self._tree, where, self._rank, 0)
        return SeedContext("an epoch's hooks", ("shared", "rank"), tree, lambda: tree("rank"))

    def after_step(self) -> None:
        """End the step, and warn of a generator that was made during it, too late to be seeded."""
        self._step = None
        for ref in self.generators.refresh():
            self._reseeders = {}
            if not ref.is_global:
                self._warn(
                    f"{ref.path} was created or replaced during a step, so that step may draw otherwise "
                    "in another run or after a resume. Create it in __init__ or setup, or declare "
                    f"scopes={{{any_member(ref.path)!r}: 'off'}} if you seed it yourself."
                )
