"""Runs the programs, and compares what they give with what release 0.2.0 gave."""

import functools
import json
import traceback

import pytest

from tests.kit import ROOT, on_ranks, seed_warnings

FIXTURES = ROOT / "tests" / "fixtures" / "release_0_2_0"


@functools.cache
def load(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def key(name, devices):
    return f"{name} on {devices}"


def attempt(job):
    try:
        with seed_warnings() as said:
            result = job()
    except Exception:
        return {"error": traceback.format_exc()}
    return {**result, "warnings": said}


def run_all(devices, jobs):
    """For each job, the results of its ranks. The jobs share the processes, which are slow to start."""
    ranks = on_ranks(devices, lambda: {name: attempt(job) for name, job in jobs.items()})
    return {name: [results[name] for results in ranks] for name in jobs}


def checked(ranks, warns=None):
    """The results without their warnings, which must be none or the one that has `warns` in it."""
    for result in ranks:
        assert "error" not in result, result["error"]
    said = sorted({text for result in ranks for text in result["warnings"]})
    assert len(said) == (1 if warns else 0), said
    assert all(warns in text for text in said), said
    return [{name: value for name, value in result.items() if name != "warnings"} for result in ranks]


def assert_same(ranks, expected):
    """The last bits of the weights depend on the CPU, and all else must be equal."""
    for result, wanted in zip(ranks, expected, strict=True):
        assert result.keys() == wanted.keys()
        assert result["events"].keys() == wanted["events"].keys()
        for kind, events in wanted["events"].items():
            assert result["events"][kind] == events, kind
        for name in wanted.keys() - {"events", "weights"}:
            assert result[name] == wanted[name], name
        assert result["weights"].keys() == wanted["weights"].keys()
        for name, values in wanted["weights"].items():
            assert result["weights"][name] == pytest.approx(values, rel=1e-5, abs=1e-7), name


def rest_of(whole, skipped):
    """The uninterrupted run without the first events of each kind."""
    rest = []
    for result in whole:
        left = {kind: events[skipped[kind] :] for kind, events in result["events"].items()}
        rest.append({**result, "events": {kind: events for kind, events in left.items() if events}})
    return rest


def global_batches(ranks):
    """Each training batch with the rows of all ranks, whichever rank had which."""
    batches = zip(*(result["events"]["train"] for result in ranks), strict=True)
    return [
        (parts[0]["epoch"], parts[0]["batch"], sorted(row for part in parts for row in part["rows"]))
        for parts in batches
    ]
