"""At drawn settings, a resume is exact, or gives a warning for which there is a cause."""

import pytest

from tests.plugin.drawn_resumes import verdict


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(43), 476, 1009, 1043, 1155, 1865])
def test_property_exact_or_warned(seed):
    assert verdict(seed) in ("exact", "warned", "exact, and warned")
