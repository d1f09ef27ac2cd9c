"""Code that leans on a private name or a memory layout checks it, and then falls back or refuses."""

import ctypes
import functools
import random
import types

import numpy as np
import pytest

from lightning_seeds import SeedError
from lightning_seeds.generators import entropy, origins, records
from lightning_seeds.generators.adapters import numba, python
from lightning_seeds.generators.adapters import numpy as numpy_adapter
from lightning_seeds.generators.search import global_generators
from tests.generators.test_search import HIDING_PLACES, Holder, draws


def as_if_first_use(monkeypatch, module, name):
    monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))


def test_the_quick_ways_are_in_use():
    assert records._collector_sees_all() and numpy_adapter._memory_is_readable() and python._quick_way_works()


def test_a_collector_that_hides_references_makes_the_search_visit_each_record(monkeypatch):
    def build():
        return Holder(HIDING_PLACES["one of many records"](random.Random()))

    expected = draws(build())
    as_if_first_use(monkeypatch, records, "_collector_sees_all")
    monkeypatch.setattr(records, "gc", types.SimpleNamespace(get_referents=lambda *holders: []))
    assert draws(build()) == expected and not records.are_values([[random.Random()]])


def test_a_twister_with_another_layout_is_saved_by_numpy_itself(monkeypatch):
    as_if_first_use(monkeypatch, numpy_adapter, "_memory_is_readable")
    monkeypatch.setattr(numpy_adapter, "_Twister", ctypes.c_char * 8)
    rng = np.random.RandomState(1)
    state, first = numpy_adapter._get_legacy(rng), rng.rand()
    numpy_adapter._set_legacy(rng, state)
    assert rng.rand() == first


def test_a_numpy_that_gets_its_entropy_elsewhere_is_refused(monkeypatch):
    monkeypatch.setattr(np.random, "SeedSequence", functools.partial(np.random.SeedSequence, 1))
    with pytest.raises(SeedError, match="gets its entropy in an unknown way"):
        entropy.EntropyHooks(lambda package: 1)


def test_a_twister_that_cannot_be_run_backwards_is_refused(monkeypatch):
    as_if_first_use(monkeypatch, origins, "_check_twisters")
    monkeypatch.setattr(origins, "_before_refill", lambda words: words)
    with pytest.raises(SeedError, match="seeds its generators in an unknown way"):
        origins.seed_of(global_generators("global")[0])


@pytest.mark.parametrize("has_helpers", [False, True])
def test_a_numba_with_another_state_is_refused(has_helpers):
    library, memory = types.ModuleType("numba"), numba._Twister(index=1)
    library.__version__ = "9.0"
    if has_helpers:
        library._helperlib = types.SimpleNamespace(**dict.fromkeys(numba._HELPERS))
        library._helperlib.rnd_get_np_state_ptr = lambda: ctypes.addressof(memory)
        library._helperlib.rnd_get_state = lambda pointer: (2, [0] * 624)
    with pytest.raises(SeedError, match=r"numba 9\.0 keeps its generators in an unknown way"):
        numba.seed_thread(library, 1)
