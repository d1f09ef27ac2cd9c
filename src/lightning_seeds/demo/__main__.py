"""Trains a small model five times, with and without the plugin, and shows what stays equal."""

import argparse
import sys
import tempfile
from pathlib import Path

try:
    import jsonargparse  # noqa: F401
    import sklearn  # noqa: F401

    from lightning_seeds.demo.picture import draw
except ImportError as error:
    sys.exit(f"The demo needs {error.name}. Install the `demo` extra, as in: pip install '.[demo]'")

import torch

from lightning_seeds.demo.runs import Result, run

_HERE = Path(__file__).parent
# A wheel carries a copy of the config; an editable install reads the checkout's.
_CONFIG = (
    _HERE / "demo.yaml" if (_HERE / "demo.yaml").exists() else _HERE.parents[2] / "configs" / "demo.yaml"
)
_TWO_RANKS = ("--trainer.devices=2", "--trainer.strategy=ddp_fork", "--data.num_workers=2")
_NO_CALLBACK = "--trainer.callbacks=[]"
_QUIET = "--trainer.callbacks.verbose=false"


def _row(title: str, result: Result) -> None:
    masks = f"{result.repeated_masks:,} of {len(result.samples):,}"
    print(f"{title:<43}{result.data:<14}{masks:<17}{result.weights}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lightning_seeds.demo", description=__doc__)
    parser.add_argument("--config", type=Path, default=_CONFIG, help="default: the packaged demo.yaml")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the masks")
    arguments = parser.parse_args()
    config = arguments.config
    torch.set_num_threads(1)  # ranks are forked, which a started thread pool does not survive
    with tempfile.TemporaryDirectory() as scratch:
        # Two ranks come first: on a machine with a GPU, a process that has trained cannot fork trainers.
        print("Training on scikit-learn's digits, through random undersampling masks.\n", flush=True)
        two = run(config, scratch, *_TWO_RANKS)
        print(f"\n{'run':<43}{'data':<14}{'repeated masks':<17}weights")
        _row("plugin, 2 ranks, 2 workers", two)
        stock = run(
            config, scratch, *_TWO_RANKS, _NO_CALLBACK, "--data=lightning_seeds.demo.data.StockDigits"
        )
        _row("no plugin, 2 ranks, 2 workers", stock)
        stop = two.samples[-1][0] * 3 // 5
        first = run(config, scratch, _QUIET, *_TWO_RANKS, f"--trainer.max_steps={stop}")
        one = run(config, scratch, _QUIET)
        _row("plugin, 1 rank, 0 workers", one)
        resumed = run(config, scratch, _QUIET, resume=first.checkpoint)
        resumed.samples = first.samples + resumed.samples
        _row(f"plugin, 2 ranks to step {stop}, then 1 rank", resumed)
    checks = {
        "Same data and weights on 1 rank with 0 workers and on 2 ranks with 2 workers": one.equals(two),
        "Same data and weights after a stop on 2 ranks and a resume on 1": one.equals(resumed),
    }
    print("", *(f"{claim}: {'yes' if holds else 'NO'}" for claim, holds in checks.items()), sep="\n")
    if all(checks.values()):
        print(f"All three runs with the plugin end on the weights {one.weights}.")
    print(
        f"Validation error: {one.metrics['val_input_error']:.3f} at the input, "
        f"{one.metrics['val_error']:.3f} after the model"
    )
    if arguments.plot:
        draw({"Stock Lightning": stock, "With lightning-seeds": two}, arguments.plot)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
