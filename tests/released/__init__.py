"""Pins the draws, checkpoints and pickles of release 0.2.0."""

import pytest

pytest.register_assert_rewrite("tests.released.golden")
