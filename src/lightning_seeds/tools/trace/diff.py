"""The public `diff` function, which finds the first step at which two traces differ, and the likely fix."""

import dataclasses
import functools
import math
import os
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.errors import printable
from lightning_seeds.tools.trace.compare import OTHER_START, Cause, Mismatch, Side, mismatch
from lightning_seeds.tools.trace.reading import Ranks, Trace, aligned

_LAYOUT = ("world_size", "accumulate_grad_batches", "loader.batch_size")
_MACHINE = ("device", "cpu", "threads", "precision", "torch", "strategy")
_ANY_COUNT = (
    "For one run on any number of devices, give both one batch_size, and SeedCallback one logical_ranks and "
    "exact_weights=True."
)
_UNSEEDED = {
    "order": "Sort file lists, and let a sampler's order depend only on set_epoch and on generators.",
    "data": (
        "Look in the dataset, its transforms and the collate function for the clock, the order of a set, "
        "hash(), a cache, a generator with the scope 'off', or changed files. `lightning-seeds audit "
        "--with-plugin` finds most."
    ),
    "draws": "Create that generator in __init__ or setup, and remove any code that seeds it from the clock.",
}


def fix_for(found: Mismatch, a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    """`a` and `b` are the settings of the two runs. The first explanation that fits is given."""

    def differing(*names: str) -> str:
        return " and ".join(name for name in names if a.get(name) != b.get(name))

    has_plugin = a.get("SeedCallback") and b.get("SeedCallback")
    if a.get("SeedCallback") != b.get("SeedCallback") and found.cause != "weights":
        return "Add SeedCallback() to both runs."
    if found.what == OTHER_START:
        return "Call seed_everything with one seed before you build the model, or start from one checkpoint."
    seeds = differing(*("seed", "streams", "scopes", "sample_ids") if has_plugin else ["seed_everything"])
    if seeds and found.cause != "weights":
        return f"Use the same {seeds}."
    layout = differing(*_LAYOUT)
    if found.cause == "weights":
        training = (name for name in {**a, **b} if name.startswith(("optimizer", "model.", "gradient")))
        if changed := differing(*training):
            return f"Use the same {changed}."
        if layout or differing("devices", "exact_weights"):
            return f"The gradients are summed in another order. {_ANY_COUNT}"
        if differing(*_MACHINE):
            return f"Sums are rounded differently under another {differing(*_MACHINE)}. Keep that the same."
        if not (a.get("deterministic") and b.get("deterministic")) and a.get("device") != "cpu":
            return "Pass Trainer(deterministic=True). If they still differ, the model's code has changed."
        return (
            "The model's code has changed, or it uses something that differs between runs, such as the clock."
        )
    if not has_plugin:
        return "Add SeedCallback() to the Trainer's callbacks, and call seed_everything."
    if layout and found.cause == "draws":
        return f"The model draws for each rank and batch, so keep {layout} the same. {_ANY_COUNT}"
    if layout:
        return (
            "Keep batch_size times ranks times accumulate_grad_batches the same. An epoch's last step is "
            "padded to the ranks, and an iterable dataset or a collate function that draws or pads needs "
            "the same layout."
        )
    if differing("loader.num_workers", "logical_workers") and not found.indices:
        return "An iterable dataset's batches depend on the worker count. Give both one logical_workers."
    return _UNSEEDED[found.cause]


_SHOWN = 12  # A report shows this many indices.
_KEPT = 1000  # A result holds the losses of this many steps. Those of a longer run stay in the files.
Loss = tuple[float | None, float | None]  # These are A's and B's.


class _Losses(Mapping[int, Loss]):
    """The losses of two traces by step. They are read from the files when they are first asked for."""

    def __init__(self, a: Trace, b: Trace) -> None:
        self._traces = a, b

    @functools.cached_property
    def _read(self) -> dict[int, Loss]:
        rows = aligned(*(trace.steps() for trace in self._traces))
        return {step: (Side(a).loss if a else None, Side(b).loss if b else None) for step, (a, b) in rows}

    def __getitem__(self, step: int) -> Loss:
        return self._read[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self._read)

    def __len__(self) -> int:
        return len(self._read)


@dataclass(frozen=True)
class Difference:
    """The result of `diff`. Print it, or assert that it is `equal`.

    If one trace merely lacks `step`, there is no `cause`.
    """

    equal: bool
    summary: str
    step: int | None = None
    cause: Cause | None = None
    indices: list[Any] = field(default_factory=list)  # A's samples that differ
    loader: str | None = None
    fields: list[str] = field(default_factory=list)  # the fields of the batch that differ
    generators: list[str] = field(default_factory=list)
    rank: int | None = None
    loss: tuple[float, float] | None = None  # of A and of B, at that step
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # the settings that differ
    fix: str | None = None
    replay: str | None = None  # the command that rebuilds A's batch
    notes: list[str] = field(default_factory=list)
    losses: Mapping[int, Loss] = field(default_factory=dict, repr=False)  # by step

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no NaN. The losses of other steps are left out."""
        result = dataclasses.asdict(dataclasses.replace(self, losses={}))
        del result["losses"]
        return result | {"loss": self.loss and [x if math.isfinite(x) else repr(x) for x in self.loss]}

    def _rows(self) -> Iterator[tuple[str, Any]]:
        more = f" and {len(self.indices) - _SHOWN} more" if len(self.indices) > _SHOWN else ""
        yield "Loader", None if self.loader == "0" else self.loader
        yield "Indices", ", ".join(map(str, self.indices[:_SHOWN])) + more
        yield "Fields", ", ".join(self.fields)
        yield "Generators", ", ".join(self.generators)
        if self.loss:
            a, b = self.loss
            yield "Loss", f"{a:.8g} in A, {b:.8g} in B: " + ("equal" if a == b else f"{abs(a - b):.3g} apart")
        for number, (name, (a, b)) in enumerate(self.settings.items()):
            yield "" if number else "Settings", f"{name}: {a} in A, {b} in B"
        yield "Likely fix", self.fix
        yield from (("Note", note) for note in self.notes)

    def __str__(self) -> str:
        lines = [self.summary]
        for title, text in self._rows():
            lines += textwrap.wrap(
                text or "",
                100,
                initial_indent=f"  {title:<12}",
                subsequent_indent=" " * 14,
                break_on_hyphens=False,
            )
        return printable("\n".join(lines + ([f"  {'Replay':<12}{self.replay}"] if self.replay else [])))


def _weights_before(ranks: Ranks, previous: Ranks | None) -> str | None:
    start, step = ranks[0]
    if start.step == step.step:
        return start.weights
    return previous[0][1].weights if previous and previous[0][1].step == step.step - 1 else None


def _settings(a: Side, b: Side) -> dict[str, tuple[Any, Any]]:
    ours, theirs = a.start.settings, b.start.settings
    pairs = {name: (ours.get(name), theirs.get(name)) for name in {**ours, **theirs}}
    return {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _blind_spots(name: str, side: Side, *, has_differed: bool) -> Iterator[str]:
    """Say what the trace called `name` could not show of this step."""
    parts = [part for loader in side.loaders for _, part in side.parts(loader)]
    if unread := sorted({kind for part in parts if part.data for kind in part.data.unread}):
        yield f"The batches of {name} hold {', '.join(unread)} objects, which were not compared."
    if has_differed and not all(part.data for part in parts):
        yield f"{name} has no digests of this step's data, so other values would look like another cause."
    if has_differed and any(part.indices is None for part in parts):
        yield (
            f"A loader of {name} shows no indices, so other samples are told from other values by their "
            "fields."
        )


def _replay_command(trace: Trace, side: Side, found: Mismatch) -> str | None:
    settings = side.start.settings
    if not (settings.get("SeedCallback") and all(map(side.has_indices, side.loaders))):
        return None
    where = ("--trace", str(trace.folder), "--step", str(side.step.step), "--rank", str(found.rank))
    return shlex.join(["lightning-seeds", "replay", settings.get("datamodule") or "TARGET", *where])


def _explained(a: Trace, ours: Side, theirs: Side, found: Mismatch) -> Difference:
    step, a_loss, b_loss = ours.step, ours.loss, theirs.loss
    replay = _replay_command(a, ours, found)
    notes = [*_blind_spots("A", ours, has_differed=True), *_blind_spots("B", theirs, has_differed=True)]
    if not ours.start.settings.get("SeedCallback"):
        notes.append("A ran without SeedCallback, so replay cannot rebuild its batch.")
    elif replay and "TARGET" in replay.split():
        notes.append("For TARGET, write file.py:name of a function that returns A's DataModule or loader.")
    details = dataclasses.asdict(found)  # apart from `what`, these are fields of `Difference` too
    cause = f"The cause is `{found.cause}`: {details.pop('what')}."
    return Difference(
        False,
        f"The runs first differ at step {step.step}, in epoch {step.epoch}. {cause}",
        step.step,
        loss=None if a_loss is None or b_loss is None else (a_loss, b_loss),
        settings=_settings(ours, theirs),
        fix=fix_for(found, ours.start.settings, theirs.start.settings),
        replay=replay,
        notes=notes,
        **details,
    )


@dataclass
class _Walk:
    """What a pass over two traces has found, as far as they are equal."""

    shared: int = 0  # Both have this many steps, from `first` to `last`.
    first: tuple[Ranks, Ranks] | None = None
    last: tuple[Ranks, Ranks] | None = None
    missing: tuple[int, str] | None = None  # This is the first step that one lacks, with that one's name.
    found: Mismatch | None = None  # It lies in the `last` step.
    length: int = 0  # This many steps are in either.


def _walk(a: Trace, b: Trace) -> _Walk:
    """Compare the traces step by step. It reads on after a difference, so that damage is still refused."""

    def is_elsewhere(loader: str, digests: set[Any]) -> bool:
        return any(
            sample.digest in digests for _, ranks in b.steps() for sample in Side(ranks).samples(loader)
        )

    walk, previous = _Walk(), list[Ranks | None]([None, None])
    for number, row in aligned(a.steps(), b.steps()):
        ours, theirs = row
        if not (ours and theirs):
            walk.missing = walk.missing or (number, "B" if ours else "A")
        elif not walk.found:
            walk.shared, walk.first, walk.last = walk.shared + 1, walk.first or (ours, theirs), (ours, theirs)
            before = _weights_before(ours, previous[0]), _weights_before(theirs, previous[1])
            walk.found = mismatch(ours, theirs, before, is_elsewhere)
        walk.length, previous = walk.length + 1, row
    return walk


def _verdict(a: Trace, b: Trace, walk: _Walk) -> Difference:
    """If all shared steps are equal, the traces may still differ in length, or in their last weights."""
    spans = f"A has {a.span}, and B has {b.span}"
    if not (walk.first and walk.last):
        return Difference(False, f"Nothing was compared, as a trace is empty or they share no step: {spans}.")
    last = Side(walk.last[0]), Side(walk.last[1])
    if walk.found:
        return _explained(a, *last, walk.found)
    ours, theirs = map(Side, walk.first)
    settings, notes = _settings(ours, theirs), list(_blind_spots("A", ours, has_differed=False))
    if walk.missing:
        step, name = walk.missing
        summary = (
            f"The {walk.shared} steps that both have are equal, but {name} is short: it lacks step {step}. "
            f"{spans}."
        )
        return Difference(False, summary, step, settings=settings, notes=notes)
    if None not in (a.last_weights, b.last_weights) and a.last_weights != b.last_weights:
        return _explained(
            a, *last, Mismatch("weights", "the weights differ at the end, after this last step")
        )
    cut = "" if a.has_ended and b.has_ended else " That is as far as they go: a trace is cut short."
    return Difference(True, f"The runs are equal in {a.span}.{cut}", settings=settings, notes=notes)


def diff(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Difference:
    """Compare the traces in two folders of `TraceCallback`.

    The result has the first `step` that differs, and its earliest `cause`: "order" for other samples,
    "data" for other values in the samples at `indices`, "draws" for other draws of the model, and "weights"
    for the rest.

        result = diff("tests/golden", "traces/new")
        assert result.equal, result
    """
    ours, theirs = Trace(a), Trace(b)
    result = _verdict(ours, theirs, walk := _walk(ours, theirs))
    cut = [
        f"{name} is cut short: its run was killed, failed or is still going."
        for name, trace in (("A", ours), ("B", theirs))
        if not trace.has_ended
    ]
    losses = _Losses(ours, theirs)
    return dataclasses.replace(
        result, notes=result.notes + cut, losses=losses if walk.length > _KEPT else dict(losses)
    )
