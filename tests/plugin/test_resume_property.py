"""At drawn settings, a resume from a safe point is exact with no warning. Any other is exact or warns."""

import pytest

from tests.plugin.drawn_resumes import verdict


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_property_exact_or_warned(seed):
    assert verdict(seed) in ("exact", "warned", "exact, and warned")
