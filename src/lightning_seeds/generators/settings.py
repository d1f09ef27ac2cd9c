"""Checks the user's `streams`, `scopes` and `sample_ids`, and says which of them apply to a generator."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_seeds.errors import SeedError, nearest
from lightning_seeds.keys.tree import SeedTree, check_seed

# This stream changes "order", "augment" and "model" together, in training and in `predict` only.
RUN = "run"
STREAMS = ("split", "order", "augment", "model", RUN)
SCOPES = ("sample", "worker", "rank", "shared", "off")
# A path begins with one of these.
ROOTS = (
    *("dataset", "collate_fn", "sampler", "batch_sampler", "loader"),
    *("global", "modules", "model", "datamodule"),
)
# The name of a dataset's attribute or method, or a function of the dataset and an index.
SampleIds = Callable[[Any, Any], Any] | str
# Checkpoints and traces cannot hold a function, and have this text in its place.
A_FUNCTION = "a function"


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, pattern.split("*"))) + r"($|[.\[])")


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` names `path` or something that holds it. Only `*` is special."""
    return _compile(pattern).match(path) is not None


def _best(patterns: list[str], paths: Iterable[str]) -> str | None:
    """Of the patterns that match one of `paths`, the one with the most literal characters."""
    if not patterns:
        return None
    paths = list(paths)
    hits = [pattern for pattern in patterns if any(matches(pattern, path) for path in paths)]
    return max(hits, key=lambda pattern: (len(pattern.replace("*", "")), pattern), default=None)


@functools.lru_cache(maxsize=256)  # each generator of each search asks for one
def _stream_tree(seed: int, stream: str) -> SeedTree:
    return SeedTree(seed).child(stream)


def _is_path(key: object) -> bool:
    if not isinstance(key, str):
        return False
    head = re.split(r"[.\[]", key)[0]
    return "*" in head or head in ROOTS


def _mapping(value: object, what: str, example: str) -> Mapping[object, object]:
    if value is not None and not isinstance(value, Mapping):
        raise SeedError(f"{what} is {value!r}. Pass a mapping, such as {example}.")
    return value or {}


def check_streams(streams: object) -> dict[str, int]:
    checked = {}
    for key, seed in _mapping(streams, "streams", "{'augment': 7}").items():
        if key not in STREAMS and not _is_path(key):
            raise SeedError(
                f"Unknown stream {key!r}.{nearest(key, STREAMS + ROOTS)} Use one of {', '.join(STREAMS)}, "
                "or a path such as 'dataset.transform.rng'."
            )
        checked[str(key)] = check_seed(seed, f"The seed of streams[{key!r}]")
    return checked


def without_run(streams: Mapping[str, int]) -> dict[str, int]:
    return {name: seed for name, seed in streams.items() if name != RUN}


def check_scope(scope: object) -> str:
    scope = "off" if scope is False else scope  # YAML reads a bare `off` as false
    if scope not in SCOPES:
        raise SeedError(f"Unknown scope {scope!r}.{nearest(scope, SCOPES)} Use one of {', '.join(SCOPES)}.")
    return str(scope)


def check_scopes(scopes: object) -> dict[str, str]:
    checked = {}
    for key, scope in _mapping(scopes, "scopes", "{'dataset.rng': 'shared'}").items():
        if not _is_path(key):
            raise SeedError(
                f"The scopes pattern {key!r} matches nothing.{nearest(key, ROOTS)} "
                f"A pattern starts with * or one of {', '.join(ROOTS)}."
            )
        checked[str(key)] = check_scope(scope)
    return checked


def check_sample_ids(value: object) -> SampleIds | None:
    if value is None or callable(value):
        return value
    if not (isinstance(value, str) and all(map(str.isidentifier, value.split(".")))):
        raise SeedError(
            f"sample_ids is {repr(value)[:80]}. Pass the name of the dataset's attribute or method that has "
            "the ids, such as 'files', or a function of (dataset, index)."
        )
    return value


@dataclass(frozen=True)
class Settings:
    """Everything that the user chose about a run's streams."""

    seed: int
    streams: Mapping[str, int] = field(default_factory=dict)
    scopes: Mapping[str, str] = field(default_factory=dict)
    vary_eval: bool = False
    predictions: int = 0  # under `vary_predict`, the calls of `predict` before this one
    sample_ids: SampleIds | None = None

    @property
    def stored_ids(self) -> str | None:
        """`sample_ids` as text, which can be saved or sent to another rank."""
        return A_FUNCTION if callable(self.sample_ids) else self.sample_ids

    def varied(self, stage: str, epoch: int) -> int:
        """The epoch as the streams of `stage` see it."""
        if stage == "train":
            return epoch
        return (epoch if self.vary_eval else 0) + self.predictions

    def for_stage(self, stage: str) -> "Settings":
        """The settings that `stage` draws from. A stream that the user has given a seed keeps it."""
        if RUN not in self.streams or stage not in ("train", "predict"):
            return self
        tree = SeedTree(self.seed).child(RUN, self.streams[RUN])
        derived = {stream: tree.child(stream).seed() for stream in ("order", "augment", "model")}
        return replace(self, streams={**derived, **self.streams})

    def root(self, stream: str, paths: Iterable[str] = ()) -> SeedTree:
        """The tree of `stream`, for the generator at `paths`."""
        pattern = _best([key for key in self.streams if key not in STREAMS], paths)
        return _stream_tree(self.streams.get(pattern or stream, self.seed), stream)

    def declaration(self, paths: Iterable[str]) -> str | None:
        """The `scopes` pattern that names one of `paths`. A bare `*` names nothing."""
        return _best([key for key in self.scopes if key != "*"], paths)

    def unmatched(self, paths: Iterable[str]) -> set[str]:
        """The patterns that match none of `paths`."""
        paths = list(paths)
        always_there = {"*", "model", "global", "modules"}
        patterns = (set(self.scopes) | set(self.streams).difference(STREAMS)) - always_there
        return {pattern for pattern in patterns if not any(matches(pattern, path) for path in paths)}


def refuse_unmatched(patterns: set[str], paths: Iterable[str]) -> None:
    if patterns:
        pattern = min(patterns)
        raise SeedError(
            f"The pattern {pattern!r} matches no generator in any loader or in the model."
            f"{nearest(pattern, sorted(paths)[:2000])} Correct it or remove it: "
            "a run without it prints the paths in its summary."
        )
