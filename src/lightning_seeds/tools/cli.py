"""The `lightning-seeds` command."""

import argparse
import contextlib
import importlib.metadata
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_seeds.errors import SeedError, printable
from lightning_seeds.keys.digest import digest, parts
from lightning_seeds.tools import plots
from lightning_seeds.tools.audit.run import audit
from lightning_seeds.tools.replay import replay

_EXIT_CODES = {"clean": 0, "faulty": 1, "incomplete": 3}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-seeds", description="Find seeding faults, and rebuild batches."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("lightning-seeds"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str) -> Any:
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, argument_default=argparse.SUPPRESS
        )
        sub.add_argument(
            "target",
            nargs="?",
            metavar="TARGET",
            default=None,
            help="file.py:name or module:name, for a DataModule class, instance or factory, "
            "or a function that returns a loader",
        )
        sub.add_argument("--config", metavar="FILE", help="a LightningCLI file")
        sub.add_argument("--seed", help="by default, the config's")
        return sub.add_argument

    add = command(
        "audit",
        "run a data pipeline briefly, and report its seeding faults",
        "Exit status: 0 clean, 1 findings, 2 a wrong call, 3 no findings but some checks could not run.",
    )
    add("--ranks", type=int, metavar="N", help="default: 2")
    add("--workers", type=int, metavar="N", help="for each rank; default: 2")
    add("--epochs", type=int, metavar="N", help="default: 2")
    add("--batches", type=int, metavar="N", help="the most for each rank and epoch; default: 100")
    add("--with-plugin", action="store_true", help="judge it as it would run with the plugin")
    add(
        "--no-distributed-sampler",
        dest="use_distributed_sampler",
        action="store_false",
        help="as Trainer(use_distributed_sampler=False)",
    )
    add("--timeout", type=float, metavar="SECONDS", help="without progress; default: 60")
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw which ranks, workers and epochs share a stream")

    add = command(
        "replay", "rebuild the batch of one step, or one sample", "Exit status: 0, or 2 if it is refused."
    )
    add("--checkpoint", metavar="FILE", help="any checkpoint of the run; it gives the seed and the layout")
    add("--step", type=int, metavar="N", help="as the logger shows it")
    add("--rank", type=int, metavar="N", help="default: 0")
    add("--epoch", type=int, metavar="N", help="with --index, in place of --step")
    add("--index", type=int, metavar="N", help="the dataset index of one sample")
    add("--repeat", type=int, metavar="N", help="which time that index came up in the epoch; default: 0")
    add("--loader", metavar="NAME", help="the key or position of the sample's loader")
    add("--world-size", type=int, metavar="N", help="without a checkpoint; default: 1")
    add("--accumulate-grad-batches", type=int, metavar="N", help="without a checkpoint; default: 1")
    add("--limit-train-batches", type=json.loads, metavar="N", help="without a checkpoint")
    add("--save", type=Path, metavar="FILE", help="write the batches with torch.save")
    add("--plot", type=Path, metavar="FILE", help="draw the images as a grid")
    return parser


def _audit(target: str | None, arguments: dict[str, Any], plot: Path | None) -> int:
    as_json = arguments.pop("json", False)
    report = audit(target, **arguments)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if plot:
        plots.draw_streams(report, plot)
    return _EXIT_CODES[report.status]


def _describe(value: Any, path: str = "data") -> Iterator[str]:
    if (members := parts(value)) is not None and not (isinstance(value, (list, tuple)) and len(value) > 8):
        for key, member in members:
            yield from _describe(member, f"{path}[{key}]")
    elif hasattr(value, "shape"):
        yield f"  {path}: {value.dtype} {tuple(value.shape)}"
    else:
        yield f"  {path}: {value!r:.80}"


def _replay(target: str | None, arguments: dict[str, Any], plot: Path | None) -> int:
    save = arguments.pop("save", None)
    if save and save.exists():
        raise SeedError(f"{save} exists, and may be a checkpoint. Remove it, or save under another name.")
    with contextlib.redirect_stdout(sys.stderr):
        batches = replay(target, **arguments)
    for batch in batches:
        place = "one sample" if batch.batch_idx is None else f"batch {batch.batch_idx}"
        lines = [f"epoch {batch.epoch}, {place}, fingerprint {digest(batch.data).hex()[:12]}"]
        print(printable("\n".join([*lines, f"  indices: {batch.indices}", *_describe(batch.data)])))
    if save:
        torch.save([vars(batch) for batch in batches], save)
    if plot:
        plots.draw_batches(batches, plot)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    try:
        for path in filter(None, (arguments.get("plot"), arguments.get("save"))):
            if not path.parent.is_dir():
                raise SeedError(f"Cannot write {path}: its folder does not exist. Create it first.")
        if plot := arguments.pop("plot", None):
            plots.check_picture(plot)
        run = _audit if arguments.pop("command") == "audit" else _replay
        return run(arguments.pop("target"), arguments, plot)
    except SeedError as error:
        print(printable(f"lightning-seeds: {error}"), file=sys.stderr)
        return 2
