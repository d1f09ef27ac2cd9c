"""A seed gives the rows and draws that it gave in release 0.2.0."""

import functools

import pytest

from tests.released import parts
from tests.released.draws import PROGRAMS
from tests.released.golden import assert_same, checked, key, load, run_all

CASES = [(name, devices) for name, program in PROGRAMS.items() for devices in program.devices]


@functools.cache
def on_two_ranks():
    return run_all(2, {name: PROGRAMS[name].run for name, devices in CASES if devices == 2})


@pytest.mark.parametrize(("name", "devices"), CASES)
def test_a_program_draws_as_in_the_release(name, devices):
    program = PROGRAMS[name]
    results = on_two_ranks() if devices == 2 else run_all(1, {name: program.run})
    assert_same(checked(results[name], program.warns), load("draws")[key(name, devices)])


def test_each_recorded_program_is_run():
    assert {key(*case) for case in CASES} == load("draws").keys()


def test_another_seed_is_told_apart(monkeypatch):
    monkeypatch.setattr(parts, "SEED", parts.SEED + 1)
    with pytest.raises(AssertionError, match=r"^transfer"):
        assert_same([PROGRAMS["update"].run()], load("draws")[key("update", 1)])
