"""The code in the manual runs. docs/development.md says how a page's blocks are read."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.kit import ROOT, in_processes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {"python": [sys.executable], "lightning-seeds": [sys.executable, "-m", "lightning_seeds"]}


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks_of(page):
    found = re.findall(r'(?ms)^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', page.read_text(encoding="utf-8"))
    return [Block(*block) for block in found]


def is_excerpt(block):
    return block.title.startswith("examples/")


def commands_of(block):
    """Each command that can run here, with the exit status that the page gives for it."""
    for line in block.text.replace("\\\n", " ").splitlines() if block.language == "sh" else ():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program in PROGRAMS and not block.title:
            status = re.search(r"#.*exits with (\d)", line)
            yield [*PROGRAMS[program], *arguments], int(status[1]) if status else 0


def is_run(block):
    return (block.language == "python" and not block.title) or any(commands_of(block))


def follow(page):
    """Do what a reader would, in a folder that has the README's `train.py` and the examples."""
    shutil.copytree(ROOT / "examples", "examples")
    sys.path.insert(0, os.getcwd())
    for name in ("LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "MASTER_ADDR"):
        del os.environ[name]  # This process is no rank of a job, so its commands may start their own.
    environment, names = dict(os.environ), {"__name__": "__main__"}
    for block in [blocks_of(ROOT / "README.md")[0], *blocks_of(page)]:
        if block.title and not is_excerpt(block):
            Path(block.title).write_text(block.text, encoding="utf-8")
        elif block.language == "python" and not block.title:
            exec(compile(block.text, page.name, "exec"), names)
        for command, status in commands_of(block):
            result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
            assert (result.returncode, "Traceback" in result.stderr) == (status, False), (
                f"{command}\n{result.stdout}\n{result.stderr}"
            )


def name_of(page):
    return page.stem


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run, blocks_of(page)))], ids=name_of)
def test_the_code_of_a_page_runs(page):
    in_processes(1, lambda: follow(page), timeout=500)


def test_each_excerpt_is_in_its_example():
    excerpts = [block for page in PAGES for block in blocks_of(page) if is_excerpt(block)]
    assert excerpts
    for block in excerpts:
        source = {line.strip() for line in (ROOT / block.title).read_text(encoding="utf-8").splitlines()}
        assert {line.strip() for line in block.text.splitlines()} - source - {"..."} == set(), block.title
