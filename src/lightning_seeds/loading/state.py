"""The stored form of a position in the data, and the checks that it still fits. See docs/resume.md."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import STREAM_VERSION
from lightning_seeds.loading.readers import Reader
from lightning_seeds.loading.sequences import length_of, plain_index

STATE_VERSION = 1
_NONE = type(None)
_HEADER = {"seed": int, "streams": dict, "scopes": dict, "epoch": int, "batches": int, "loaders": dict}
_LOADER = {
    "length": (int, _NONE),
    "split": (str, _NONE),
    "global_batch_size": (int, _NONE),
    "world_size": int,
    "per_rank": bool,
    "shuffled": (bool, _NONE),
    "workers": (int, _NONE),
    "place": dict,
    "own_places": dict,
}
_FINGERPRINTS = ("members", "order")  # a state without them is of the first release


def header(settings: Settings) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "stream_version": STREAM_VERSION,
        "seed": settings.seed,
        "streams": dict(settings.streams),
        "scopes": dict(settings.scopes),
    }


def check_fields(state: Any, fields: Mapping[str, Any]) -> None:
    for name, kind in fields.items():
        value = state.get(name, ...) if isinstance(state, Mapping) else ...
        if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
            raise SeedError(
                f"The saved lightning-seeds state is damaged: {name!r} is "
                f"{'missing' if value is ... else repr(value)}. Resume from another checkpoint."
            )


def check_format(state: Any) -> None:
    check_fields(state, {"version": int})
    if state["version"] <= STATE_VERSION:
        check_fields(state, {"stream_version": int})
    for name, known in (("version", STATE_VERSION), ("stream_version", STREAM_VERSION)):
        if state[name] > known:
            raise SeedError(
                f"The state was saved by a newer lightning-seeds: its {name} is {state[name]}, "
                f"and this release reads up to {known}. Upgrade lightning-seeds."
            )
    check_fields(state, _HEADER)
    check_fields({"by_rank": [], "trained": {}, **state}, {"by_rank": list, "trained": dict})
    for loader in state["loaders"].values():
        check_fields(loader, _LOADER)
        check_fields({**dict.fromkeys(_FINGERPRINTS), **loader}, dict.fromkeys(_FINGERPRINTS, (str, _NONE)))
        check_fields(loader["own_places"], dict.fromkeys(loader["own_places"], dict))
        for place in (loader["place"], *loader["own_places"].values()):
            if set(place) - {"tail", "remembers"}:
                check_fields(place, {"cycle": int, "offset": int, "mark": (dict, _NONE)})


def describe(reader: Reader) -> dict[str, Any]:
    """What must stay the same for a position in this loader to mean the same."""
    loader, order = reader.loader, reader.order
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    per_rank = order is None or order.per_rank
    batch_size: Any
    if order is not None:
        batch_size = order.batch_size * (reader.site.world_size if per_rank else order.world_size)
    elif isinstance(batch_size := getattr(loader, "batch_size", None), int):
        batch_size *= reader.site.world_size
    split = None
    if isinstance(dataset, Subset):
        split = digest(list(map(plain_index, itertools.islice(dataset.indices, 1024)))).hex()
    return {
        "length": length_of(dataset) if order is not None else None,
        "split": split,
        "global_batch_size": batch_size if isinstance(batch_size, int) else None,
        "world_size": reader.site.world_size,
        "per_rank": per_rank,
        "shuffled": None if order is None else order.shuffled,
        "workers": max(1, reader.num_workers) if order is None else None,
    }


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` accepts `value`."""
    if type(value) is dict:
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in (int, float, bool, str, _NONE, torch.Tensor)


def record(reader: Reader, place: dict[str, Any]) -> dict[str, Any]:
    """A loader's entry in the state. Only `own_places`, which is keyed by rank, differs between ranks."""
    entry = describe(reader)
    if (now := reader.rows()) and (first := reader.observed.first_rows):
        # Indices that have changed since the loader was built are resampled, and are no split.
        for name in _FINGERPRINTS:
            entry[name] = getattr(now, name) if getattr(now, name) == getattr(first, name) else None
    if not is_plain(place):
        reader.warn(
            "The dataset's state_dict holds more than tensors, numbers, text, lists and dicts. It is left "
            "out so that the checkpoint loads with weights_only=True, and a resume reads the epoch again."
        )
        place = {}
    place = {**place, "remembers": True} if reader.remembers else place
    if not entry["per_rank"]:
        return {**entry, "place": place, "own_places": {}}
    return {**entry, "place": {}, "own_places": {str(reader.site.rank): place}}


def place_in(entry: Mapping[str, Any], reader: Reader) -> dict[str, Any]:
    """The inverse of `record`. A rank whose place is missing replays."""
    place: dict[str, Any] = entry["own_places"].get(str(reader.site.rank), entry["place"])
    return place


def seed_changes(state: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    if state["seed"] != settings.seed:
        yield (
            f"it was made with seed {state['seed']}, and this run has seed {settings.seed}, whose split "
            f"could put validation data into training. Use seed_everything({state['seed']})."
        )
    if state["streams"] != dict(settings.streams):
        yield (
            f"it was made with other streams than {dict(settings.streams)}. Pass streams={state['streams']}."
        )


def _has_other_rows(saved: Mapping[str, Any], reader: Reader, fingerprint: str) -> bool:
    """Where each rank has rows of its own, the fingerprints are those of rank 0."""
    site, rows = reader.site, reader.rows()
    is_own = saved["per_rank"] or (reader.order is not None and reader.order.per_rank)
    if not (rows and saved.get(fingerprint)) or (
        is_own and (site.rank or saved["world_size"] != site.world_size)
    ):
        return False
    return bool(getattr(rows, fingerprint) != saved[fingerprint])


def data_changes(saved: Mapping[str, Any], reader: Reader) -> Iterator[str]:
    now = describe(reader)
    if saved["per_rank"] and reader.site.rank:
        return  # the length on record is the first rank's
    if saved["length"] != now["length"]:
        yield (
            f"the dataset of the {reader.site} had length {saved['length']} and now has {now['length']}. "
            "Use the same data."
        )
    elif saved["split"] != now["split"] or _has_other_rows(saved, reader, "members"):
        yield (
            f"the {reader.site} holds another split than before, which could put validation data into "
            "training. Make the split in the setup() of a SeededDataModule, or give it a fixed generator."
        )


def layout_changes(saved: Mapping[str, Any], reader: Reader) -> Iterator[str]:
    """What may change at the end of an epoch, but not within one."""
    now = describe(reader)
    fixed = {"global_batch_size": "global batch size (batch_size times ranks)", "workers": "worker count"}
    fixed["shuffled"] = "shuffle setting"
    if saved["per_rank"] or now["per_rank"]:
        fixed = {"world_size": "world size", **fixed, "per_rank": "own sharding"}
    for name, words in fixed.items():
        if saved[name] != now[name]:
            yield (
                f"it was saved within an epoch, when the {words} of the {reader.site} was {saved[name]}. "
                f"It is now {now[name]}, so samples would be lost or repeated. Go back to {saved[name]} "
                "until the epoch ends, or resume from an epoch-end checkpoint."
            )
            return
    if _has_other_rows(saved, reader, "order"):
        yield (
            f"it was saved within an epoch, when the indices of the {reader.site} were in another order, so "
            "samples would be lost or repeated. Arrange them from a fixed seed, or resume from an epoch-end "
            "checkpoint."
        )
