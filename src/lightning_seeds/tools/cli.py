"""The `lightning-seeds` command."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from lightning_seeds.errors import SeedError, printable
from lightning_seeds.keys.digest import digest, parts
from lightning_seeds.tools import plots
from lightning_seeds.tools.audit.run import audit
from lightning_seeds.tools.replay.call import replay
from lightning_seeds.tools.replay.past_run import Replayed
from lightning_seeds.tools.trace.diff import diff
from lightning_seeds.tools.verify.checks import verify

_EXIT_CODES = {"clean": 0, "faulty": 1, "incomplete": 3}


class _Parser(argparse.ArgumentParser):
    """A parser that says in one line what is wrong, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, printable(f"{self.prog}: {message}. See --help.\n"))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lightning-seeds",
        description="Verify a script, find seeding faults, compare runs, and rebuild batches.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("lightning-seeds"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str) -> Callable[..., object]:
        """Add a command that takes a TARGET, and return its `add_argument`.

        An option that is not given is left out, so that the default of the Python function applies.
        """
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

    summary = "train a script for a few steps: again, on other workers and devices, and across a resume"
    epilog = "Exit status: 0 nothing differs, 1 something does, 2 a wrong call, 3 a run failed or hung."
    add: Callable[..., object] = commands.add_parser(
        "verify",
        help=summary,
        description=summary,
        epilog=epilog,
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,  # An argument of the script's could otherwise pass for one of ours.
    ).add_argument
    add("--steps", type=int, default=20, metavar="N", help="optimizer steps of each run; default: 20")
    add("--with-plugin", action="store_true", help="add SeedCallback() if the script has none")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="without a batch; default: 120")
    add("--json", dest="as_json", action="store_true", help="print JSON, and the table on standard error")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="as you would give them to python")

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
    add("--model", metavar="TARGET", help="a LightningModule class or factory; it trains a few steps")
    add(
        "--no-distributed-sampler",
        dest="use_distributed_sampler",
        action="store_false",
        help="as Trainer(use_distributed_sampler=False)",
    )
    add("--timeout", type=float, metavar="SECONDS", help="without progress; default: 60")
    add("--json", dest="as_json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw which ranks, workers and epochs share a stream")

    add = command(
        "replay", "rebuild the batch of one step, or one sample", "Exit status: 0, or 2 if it is refused."
    )
    add("--checkpoint", metavar="FILE", help="any checkpoint of the run; it gives the seed and the layout")
    add(
        "--trace",
        metavar="FOLDER",
        help="the run's trace; it gives them too, and the batch is checked against it",
    )
    add("--step", type=int, metavar="N", help="as the logger shows it")
    add("--rank", type=int, metavar="N", help="default: 0")
    add("--epoch", type=int, metavar="N", help="with --index, in place of --step")
    add("--index", type=int, metavar="N", help="the dataset index of one sample")
    add("--repeat", type=int, metavar="N", help="which time that index came up in the epoch; default: 0")
    add("--loader", metavar="NAME", help="the key or position of the sample's loader")
    add("--world-size", type=int, metavar="N", help="without a checkpoint; default: 1")
    add("--accumulate-grad-batches", type=int, metavar="N", help="without a checkpoint; default: 1")
    add("--limit-train-batches", type=json.loads, metavar="N", help="without a checkpoint")
    add("--sample-ids", metavar="NAME", help="without a checkpoint, the run's sample_ids")
    add("--save", type=Path, metavar="FILE", help="write the batches with torch.save")
    add("--plot", type=Path, metavar="FILE", help="draw the images as a grid")

    summary = "find the first step at which two runs differ, and its cause"
    epilog = "Exit status: 0 equal, 1 not equal, 2 a wrong call."
    add = commands.add_parser("diff", help=summary, description=summary, epilog=epilog).add_argument
    add("a", metavar="A", help="a folder of TraceCallback")
    add("b", metavar="B", help="the folder to compare it with")
    add("--json", dest="as_json", action="store_true", help="print the result as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw both losses, and how far they are apart")
    return parser


def _diff(plot: Path | None, a: str, b: str, as_json: bool) -> int:
    result = diff(a, b)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if plot:
        plots.draw_losses(result, plot)
    return 0 if result.equal else 1


def _verify(plot: None, script: list[str], as_json: bool, **options: Any) -> int:
    report = verify(script[1:] if script[:1] == ["--"] else script, **options)
    print(report, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    return report.exit_code


def _audit(plot: Path | None, target: str | None, as_json: bool = False, **options: Any) -> int:
    report = audit(target, **options)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if plot:
        plots.draw_streams(report, plot)
    return _EXIT_CODES[report.status]


def _describe(value: Any, path: str = "data") -> Iterator[str]:
    """A line for each field of a batch, with its type and shape or its value."""
    if (members := parts(value)) is not None and not (isinstance(value, (list, tuple)) and len(value) > 8):
        for key, member in members:
            yield from _describe(member, f"{path}[{key}]")
    elif hasattr(value, "shape"):
        yield f"  {path}: {value.dtype} {tuple(value.shape)}"
    else:
        yield f"  {path}: {value!r:.80}"


def _replay(plot: Path | None, target: str | None, save: Path | None = None, **options: Any) -> int:
    if save and save.exists():
        raise SeedError(f"{save} exists, and may be a checkpoint. Remove it, or save under another name.")
    with contextlib.redirect_stdout(sys.stderr):
        batches = replay(target, **options)
    for batch in batches:
        place = "one sample" if batch.batch_idx is None else f"batch {batch.batch_idx}"
        lines = [f"epoch {batch.epoch}, {place}, fingerprint {digest(batch.data).hex()[:12]}"]
        print(printable("\n".join([*lines, f"  indices: {batch.indices}", *_describe(batch.data)])))
    if plot:
        plots.draw_batches(batches, plot)
    if save:
        _save(batches, save)
    return 0


def _save(batches: list[Replayed], path: Path) -> None:
    """Pickle in memory first. That is the step that fails most often, and it then leaves no file."""
    names, content = ("epoch", "batch_idx", "indices", "data"), io.BytesIO()
    try:
        torch.save([{name: getattr(batch, name) for name in names} for batch in batches], content)
        path.write_bytes(content.getbuffer())
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        raise SeedError(f"Cannot save the batches to {path}: {error}") from None


def _cause(error: BaseException) -> str:
    """The error in one line. For an error in the user's own code, it says where that arose."""
    if isinstance(error, (SeedError, OSError)):
        return " ".join(str(error).splitlines())
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{last.filename}, line {last.lineno}, raised {error!r}. Call it from Python for the traceback."


_COMMANDS: dict[str, Callable[..., int]] = {
    "verify": _verify,
    "audit": _audit,
    "replay": _replay,
    "diff": _diff,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    try:
        for path in filter(None, (arguments.get("plot"), arguments.get("save"))):
            if not path.parent.is_dir():
                raise SeedError(f"Cannot write {path}: its folder does not exist. Create it first.")
        if plot := arguments.pop("plot", None):
            plots.check_picture(plot)
        return _COMMANDS[arguments.pop("command")](plot, **arguments)
    except KeyboardInterrupt:
        print("lightning-seeds: interrupted", file=sys.stderr)
        return 130
    except (Exception, SystemExit) as error:  # uncaught, it would exit with 1, which means a finding
        print(printable(f"lightning-seeds: {_cause(error)}"), file=sys.stderr)
        return 2
