"""At drawn settings, a resume is exact, or gives a warning for which there is a cause."""

import pytest

from tests.plugin.drawn_resumes import verdict


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_property_exact_or_warned(seed):
    assert verdict(seed) in ("exact", "warned", "exact, and warned")
