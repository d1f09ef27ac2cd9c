"""`lightning-seeds verify` on a small script for each library. `make test-frameworks` runs this."""

import json
from pathlib import Path

import pytest

from lightning_seeds.tools.cli import main

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def verify(capfd, monkeypatch):
    """Gives the results of the four checks, and the table."""
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")

    def call(library):
        main(["verify", "--json", "--steps", "12", str(SCRIPTS / f"train_{library}.py")])
        rows, table = capfd.readouterr()
        assert not list(Path().iterdir())
        return [row["result"] for row in json.loads(rows)["checks"]], table

    return call


@pytest.mark.parametrize("library", ["chemprop", "darts", "lightly", "pytorch_forecasting", "scvi_tools"])
def test_each_check_is_equal(verify, library):
    results, table = verify(library)
    assert results == ["equal"] * 4 and "Warnings:" not in table, table


def test_rectools_initialises_its_weights_again_after_a_resume(verify):
    results, table = verify("rectools")
    assert results == ["equal", "equal", "differs", "equal"] and "A start hook has changed" in table, table
