"""Runs the commands that docs/tutorial.md shows, section by section, on a copy of the file."""

import doctest
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import sys

import pytest

from lightning_seeds.tools import cli
from tests.examples.kit import EXAMPLES, fingerprints, python
from tests.kit import ROOT
from tests.tools.recorded import fork_every_run

PAGE = (ROOT / "docs/tutorial.md").read_text()


def commands(number):
    """Each command of a numbered section, as its words after the program, and the lines shown beneath it."""
    [section] = [part for part in PAGE.split("\n## ") if part.startswith(f"{number}. ")]
    found = re.findall(r"(?m)^\$ (?:python|lightning-seeds) (.*)\n((?:(?!\$ |```).*\n)*)", section)
    return [(shlex.split(line), shown) for line, shown in found]


def assert_shows(shown, output):
    """Each line of the page is in the output, but for fingerprints and losses, which depend on the CPU.

    The summary also lists the global generators of libraries that other tests have imported.
    """

    def lines(text):
        text = re.sub(r"(, numba|, cv2)+(?=\))", "", re.sub(r"(?<=\S) +", " ", text))
        return re.sub(r"\b[0-9a-f]{12}\b|\d+\.\d+", "#", text).splitlines()

    assert [line for line in lines(shown) if line and line not in lines(output)] == [], output


@pytest.fixture(autouse=True)
def _copy(_isolated, monkeypatch):
    shutil.copy(EXAMPLES / "tutorial.py", ".")
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("tutorial", None)


@pytest.fixture
def tool(capsys, monkeypatch):
    fork_every_run(monkeypatch)

    def call(words, shown):
        capsys.readouterr()
        status = cli.main(words)
        assert_shows(shown, capsys.readouterr().out)
        return status

    return call


def train(words, shown):
    output = python(*words)
    assert_shows(shown, output)
    return fingerprints(output)


def test_every_command_is_in_a_section_that_is_run():
    assert sum(len(commands(number)) for number in range(1, 8)) == PAGE.count("\n$ ")


@pytest.mark.slow
def test_the_audit_finds_the_mask_function(tool):
    [audit] = commands(1)
    assert tool(*audit) == 1


def test_only_the_plugin_makes_two_runs_equal():
    first, second, _ = commands(2)
    assert train(*first) == train(*second)
    assert fingerprints(python("tutorial.py")) != fingerprints(python("tutorial.py"))


@pytest.mark.slow
def test_the_audit_passes_with_the_plugin(tool):
    assert tool(*commands(2)[-1]) == 0


@pytest.mark.slow
def test_a_killed_run_resumes():
    (words, _), resume = commands(3)
    process = multiprocessing.get_context("fork").Process(target=python, args=words)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert train(*resume) == train(*commands(2)[0])


@pytest.mark.slow
def test_logical_ranks_give_one_run_on_two_devices():
    one, two = commands(4)
    assert train(*one) == train(*two)


def test_diff_and_replay_find_the_damaged_sample(tool):
    sound, damaged, diff = commands(5)
    assert train(*sound) != train(*damaged)
    assert tool(*diff) == 1
    [replay] = commands(6)
    assert tool(*replay) == 0
    assert tool([word.replace("traces/a", "traces/b") for word in replay[0]], "") == 2

    sys.path.insert(0, os.getcwd())
    [session] = re.findall(r"(?s)```pycon\n(.*?)```", PAGE)
    example, report = doctest.DocTestParser().get_doctest(session, {}, "tutorial.md", None, 0), []
    assert not doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed, "".join(report)


@pytest.mark.slow
def test_verify_finds_every_run_equal(tool):
    [verify] = commands(7)
    assert tool(*verify) == 0
