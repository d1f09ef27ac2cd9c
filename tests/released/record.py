"""Wrote tests/fixtures/release_0_2_0, and refuses to overwrite any file there.

With the sources of the two releases, commits d15926b and 445ca10, in the folders NEW and OLD:

    PYTHONPATH=NEW/src python -m tests.released.record NEW/src OLD/src
"""

import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import tests.conftest  # noqa: F401  # It sets the environment that the tests run in.

# isort: split
import torch

import lightning_seeds
from tests.kit import ROOT, on_ranks
from tests.released import draws, resumes
from tests.released.golden import FIXTURES, assert_same, checked, key, rest_of, run_all

PICKLE = """
import json, pickle, sys
import lightning_seeds
assert lightning_seeds.__file__.startswith(sys.argv[1])
sys.stdout.buffer.write(pickle.dumps(lightning_seeds.SeedCallback(**json.loads(sys.argv[2])), protocol=4))
"""


def as_json(value):
    """Compact, with a line for each event."""
    text = json.dumps(value, separators=(",", ":"))
    return (text.replace('{"epoch":', '\n{"epoch":').replace('"weights":', '\n"weights":') + "\n").encode()


def run(devices, job, warns=None):
    return checked(run_all(devices, {"job": job})["job"], warns)


def record_draws():
    return {
        key(name, devices): run(devices, program.run, program.warns)
        for name, program in draws.PROGRAMS.items()
        for devices in program.devices
    }


def record_resumes(files):
    """Keeps a checkpoint only if this release resumes it exactly and without a warning."""
    runs, skips, replays = {}, {}, {}
    for name, checkpoint in resumes.CHECKPOINTS.items():
        print(name)
        saving = run(checkpoint.devices[0], checkpoint.save)
        path = Path(checkpoint.file).rename(f"{name}.ckpt")
        torch.load(path, weights_only=True)
        files[path.name] = path.read_bytes()
        if name == "second_fit":
            runs[key(checkpoint.run, 1)] = saving
        for devices in checkpoint.devices:
            if key(checkpoint.run, devices) not in runs:
                runs[key(checkpoint.run, devices)] = run(devices, resumes.RUNS[checkpoint.run])
            whole = runs[key(checkpoint.run, devices)]
            resumed = run(devices, partial(checkpoint.resume, path))
            events = resumed[0]["events"]
            assert (events["train"][0]["epoch"], events["train"][0]["batch"]) == checkpoint.first
            skipped = {k: len(all_) - len(events.get(k, ())) for k, all_ in whole[0]["events"].items()}
            assert_same(resumed, rest_of(whole, skipped))
            skips[key(name, devices)] = skipped
        if name in resumes.REPLAYED:
            step = resumes.REPLAYED[name]
            replays[name] = [resumes.replayed(path, step, rank) for rank in range(2)]
            for batches, result in zip(replays[name], saving, strict=True):
                fed = [event["rows"] for event in result["events"]["train"] if event["step"] == step]
                assert [batch["rows"] for batch in batches] == fed
    return {"runs": runs, "skipped": skips, "replays": replays}


def record_loaders(files):
    whole = {}
    for name in resumes.LOADERS:
        whole[name], states = resumes.read_loader(name)
        torch.save(states[resumes.LOADER_SAVED_AFTER - 1], buffer := io.BytesIO())
        files[f"{name}.pt"] = buffer.getvalue()
    return whole


def pickled(source, arguments):
    command = [sys.executable, "-c", PICKLE, source, json.dumps(arguments)]
    return subprocess.check_output(command, env={**os.environ, "PYTHONPATH": source})


def main(new, old):
    if FIXTURES.exists() and any(FIXTURES.iterdir()):
        sys.exit(f"{FIXTURES} has files, and fixtures are never regenerated.")
    for file in [lightning_seeds.__file__, *on_ranks(2, lambda: lightning_seeds.__file__)]:
        assert Path(file).is_relative_to(new), f"{file} is not the release's."
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    files = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        records = {"draws": record_draws(), **record_resumes(files), "loaders": record_loaders(files)}
    files |= {f"{name}.json": as_json(value) for name, value in records.items()}
    for name, arguments in draws.PICKLED.items():
        files[f"{name}.pickle"] = pickled(old if "0_1_0" in name else new, arguments)
    for name, content in files.items():
        assert not [path for path in (folder, new, old, str(ROOT)) if path.encode() in content], name
    FIXTURES.mkdir(exist_ok=True)
    for name, content in files.items():
        with (FIXTURES / name).open("xb") as file:
            file.write(content)


if __name__ == "__main__":
    main(*(os.path.abspath(source) for source in sys.argv[1:]))
