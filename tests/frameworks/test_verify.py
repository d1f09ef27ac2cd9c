"""`lightning-seeds verify` is clean on a small script for each library. `make test-frameworks` runs this."""

import json
from pathlib import Path

import pytest

from lightning_seeds.tools.cli import main

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.py"))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem.removeprefix("train_"))
def test_each_check_is_equal(script, capfd, monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    code = main(["verify", "--json", "--steps", "12", str(script)])
    rows, table = capfd.readouterr()
    assert [row["result"] for row in json.loads(rows)["checks"]] == ["equal"] * 4, table
    assert code == 0 and "Warnings:" not in table, table
    assert not list(Path().iterdir())
