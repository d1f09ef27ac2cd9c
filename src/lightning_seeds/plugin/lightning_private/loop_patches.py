"""Where the plugin enters Lightning's loops."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds import versions
from lightning_seeds.plugin.lightning_private import fetchers, signal_connector, steps
from lightning_seeds.plugin.lightning_private.calls import CALLERS
from lightning_seeds.plugin.lightning_private.restart import Restart
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, datamodule_of, imported, package_of
from lightning_seeds.plugin.patching import Around, Patch, SharedPatch

if TYPE_CHECKING:
    from lightning_seeds.plugin.logical.micro_batches import MicroBatches
    from lightning_seeds.plugin.seeding.update import Update
    from lightning_seeds.plugin.session import Session

_FIT, _EPOCH = "fit_loop", "fit_loop.epoch_loop"
# For each of the Trainer's functions, its evaluation stage and the loop that runs it.
_EVALUATION = {
    "fit": ("val", f"{_EPOCH}.val_loop"),
    "validate": ("val", "validate_loop"),
    "test": ("test", "test_loop"),
    "predict": ("predict", "predict_loop"),
}
# What we read or set, besides the methods that we wrap.
_NEEDED = (
    *signal_connector.NEEDED,
    "_accelerator_connector.use_distributed_sampler",
    "_accelerator_connector.is_distributed",
    "_checkpoint_connector._loaded_checkpoint",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    *(f"{_FIT}.{name}" for name in ("_combined_loader", "_data_fetcher", "_restarting", "_can_stop_early")),
    *(f"{_EPOCH}.{name}" for name in ("_should_check_val_fx", "automatic_optimization._skip_backward")),
    *(f"{_EPOCH}.{name}" for name in ("_batches_that_stepped", "_results", "_num_ready_batches_reached")),
    *(f"{_EPOCH}.{name}" for name in ("_should_check_val_epoch", "_on_before_fetch", "_on_after_fetch")),
)
_NEEDED_FOR_MICRO_BATCHES = ("strategy._forward_redirection", "_accelerator_connector._layer_sync")
_NEEDED_OF_COMBINED = ("_SUPPORTED_MODES", "CombinedLoader._state_dicts", "CombinedLoader._load_state_dicts")


@functools.lru_cache(maxsize=64)
def _unstarted(cls: type[CombinedLoader], modes_home: Any) -> type[CombinedLoader]:
    """`cls`, but `iter` starts no leaf. It only makes the iterator through which `len` works."""

    def start_nothing(combined: CombinedLoader) -> Iterator[Any]:
        mode = modes_home._SUPPORTED_MODES[combined._mode]["iterator"]
        combined._iterator = mode(combined.flattened, combined.limits)
        return iter(())

    return type(cls.__name__, (cls,), {"__iter__": start_nothing})


class LoopPatches:
    """Leads the loops of the Trainer's running function into a `Session`, until `undo`.

    The public hooks come too late: Lightning starts a loader before it knows the epoch, and transfers a
    batch before `on_train_batch_start`. docs/architecture.md lists the patches.
    """

    def __init__(self, session: Session, update: Update | None) -> None:
        self._session, self._trainer = session, session.trainer
        self._package = package_of(self._trainer)
        self._held_back: list[CombinedLoader] = []
        self._patches: list[Patch | SharedPatch] = []
        self._on_borrowed: dict[str, list[Patch]] = {}  # on the user's own CombinedLoaders, by stage
        stage, loop = _EVALUATION[self._trainer.state.fn or ""]
        is_fit = self._trainer.state.fn == "fit"
        methods = {**self._common(), **self._evaluation(stage, loop)}
        methods.update(self._training(update) if is_fit else self._evaluation_alone(stage))
        # These modules each import the function by which Lightning tells a sampler the epoch.
        tellers = (
            ("loops.fit_loop", "loops.evaluation_loop") if is_fit else ("trainer.connectors.data_connector",)
        )
        beneath = self._micro_batches(session.micro_batches) if session.micro_batches else {}
        if session.layout.ranks_per_device > 1:
            beneath[f"{loop}.setup_data"] = functools.partial(self._set_up_evaluation, stage, loop)
        if session.layout.is_logical and is_fit:
            beneath[f"{_EPOCH}._should_check_val_fx"] = functools.partial(
                fetchers.validates_at_last_batch, self._trainer
            )
        if session.layout.is_logical:
            beneath[f"{loop}.reset"] = functools.partial(self._start_evaluation_data, stage, loop)
        self._require(
            self._trainer, *_NEEDED, *beneath, *methods, *(_NEEDED_FOR_MICRO_BATCHES if beneath else ())
        )
        self._require(self._lightning, *(f"{module}._set_sampler_epoch" for module in tellers))
        self._require(self._lightning, *(f"trainer.call.{name}" for name in CALLERS))
        self._require(self._combined_home, *_NEEDED_OF_COMBINED)
        for path, around in (*beneath.items(), *methods.items()):
            owner, _, name = path.rpartition(".")
            self._patches.append(
                Patch(attrgetter(owner)(self._trainer) if owner else self._trainer, name, around)
            )
        for module in tellers:
            owner = attrgetter(module)(self._lightning)
            self._patches.append(SharedPatch(owner, "_set_sampler_epoch", session.tell_sampler))
        self._close_at_an_exception()
        if is_fit:
            self._trainer.fit_loop._combined_loader = None  # an earlier callback may have built unseeded ones

    @property
    def _lightning(self) -> Any:
        return sys.modules[self._package]

    @property
    def _combined_home(self) -> Any:
        return imported(self._trainer, "utilities.combined_loader")

    def _require(self, root: object, *names: str) -> None:
        versions.require("Lightning", self._lightning.__version__, root, names)

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        for stage in list(self._on_borrowed):
            self._give_back(stage)

    def order_hooks(self) -> None:
        """From the start of the fit loop on, have the session's `HookCalls` see the calls of each hook."""
        session, calls = self._session, imported(self._trainer, "trainer.call")
        of_callbacks, of_module = CALLERS
        self._patches += (
            SharedPatch(
                calls, of_callbacks, lambda *args: session.resumer.recorder.calls.of_callbacks(*args)
            ),
            SharedPatch(calls, of_module, lambda *args: session.resumer.recorder.calls.of_module(*args)),
        )

    def _give_back(self, stage: str) -> None:
        for patch in self._on_borrowed.pop(stage, ()):
            patch.undo()

    def _common(self) -> dict[str, Around]:
        def teardown(run: Callable[[], None]) -> None:
            try:
                run()
            finally:
                self._session.close()

        def prepare(run: Any, loader: Any) -> Any:
            """In place of sampler injection, which rebuilds the loader and changes its sampler's meaning."""
            return self._session.adopt(run.keywords["mode"].dataloader_prefix, loader)

        return {"_teardown": teardown, "_data_connector._prepare_dataloader": prepare}

    def _close_at_an_exception(self) -> None:
        """Lightning skips its teardown if an `on_exception` hook raises, so close before the first one."""

        def on_exception(run: Callable[[], None], *args: Any) -> None:
            self._session.close()
            run()

        trainer = self._trainer
        first = next(iter(callbacks_of(trainer)), datamodule_of(trainer))
        if first is not None and not hasattr(first, "seed_options"):  # a SeedCallback does that itself
            self._patches.append(Patch(first, "on_exception", on_exception))

    def _evaluation(self, stage: str, loop: str) -> dict[str, Around]:
        session, step = self._session, "_predict_step" if stage == "predict" else "_evaluation_step"
        methods: dict[str, Around] = {
            f"{loop}._data_source.dataloader": lambda run: self._own(stage, session.request(stage, run)),
            f"{loop}.run": lambda run: session.evaluate(stage, run),
            f"{loop}.{step}": lambda run, _, batch, loader, source: session.eval_step(
                stage, loader, batch, run, reads=source is not None
            ),
            f"{loop}.on_run_end": lambda run: session.end_evaluation(stage, run),
        }
        if stage != "predict":
            methods[f"{loop}.on_run_start"] = lambda run: session.start_evaluation(stage, run)
        return methods

    def _evaluation_alone(self, stage: str) -> dict[str, Around]:
        session = self._session

        def restore_model(run: Callable[[], None]) -> None:
            """Lightning 2.4 shows a checkpoint to the callbacks only in `fit`."""
            run()
            session.evaluate_checkpoint(self._trainer._checkpoint_connector._loaded_checkpoint)

        methods: dict[str, Around] = {"_checkpoint_connector.restore_model": restore_model}
        if stage == "predict":
            methods["predict_loop._get_batch_indices"] = lambda run, dl: (
                session.predicted_indices(dl) or run()
            )
        return methods

    def _training(self, update: Update | None) -> dict[str, Around]:
        session = self._session
        methods: dict[str, Around] = {
            f"{_FIT}._data_source.dataloader": lambda run: self._hold_back(
                self._own("train", session.request("train", run))
            ),
            f"{_FIT}.setup_data": self._set_up_data,
            f"{_FIT}.run": session.fit,
            f"{_FIT}.on_advance_start": session.start_epoch,
            f"{_FIT}.on_advance_end": session.end_epoch,
            f"{_EPOCH}.on_run_start": lambda run, _: session.open_epoch(),
            f"{_EPOCH}.advance": self._advance,
            f"{_FIT}.on_run_end": session.end_run,
            "_checkpoint_connector.dump_checkpoint": lambda run, *_: session.dump_checkpoint(run),
            "_checkpoint_connector._restore_modules_and_callbacks": lambda run, path, *_: session.restore(
                run, path
            ),
            "_checkpoint_connector.restore": self._restore_after_trial,
        }
        if update:
            methods |= {
                f"{_EPOCH}.automatic_optimization.run": lambda run, *_: update.optimization(run),
                f"{_EPOCH}.manual_optimization.run": lambda run, *_: update.optimization(run),
                "strategy.training_step": lambda run, *_: update.training_step(run),
                "strategy.precision_plugin.post_backward": lambda run, *_: update.after_backward(run),
                "strategy.optimizer_step": lambda run, *args: update.optimizer_step(
                    run.func, *args, **run.keywords
                ),
            }
        return methods

    def _advance(self, run: Any, fetcher: Any) -> None:
        session = self._session
        session.train_step(
            functools.partial(session.micro_batches.batch, run.func, fetcher)
            if session.micro_batches
            else run
        )

    def _micro_batches(self, player: MicroBatches) -> dict[str, Around]:
        """These lie beneath those of `Update`, which switches streams in each turn."""
        loop = f"{_EPOCH}.automatic_optimization"
        return {
            f"{loop}._make_closure": lambda run, kwargs, *others: steps.closure_of_micro_batches(
                run.func, kwargs, others, player.play
            ),
            f"{loop}._optimizer_step": lambda run, *_: player.optimizer_step(run),
            f"{loop}._on_before_zero_grad": lambda run, *_: player.before_zero_grad(run),
            f"{loop}._optimizer_zero_grad": lambda run, *_: player.zero_grad(run),
            "strategy.precision_plugin.backward": lambda run, *args: player.backward(
                run.func, *args, **run.keywords
            ),
            "strategy.precision_plugin.post_backward": lambda run, loss, *_: player.after_backward(run, loss),
        }

    def _set_up_evaluation(self, stage: str, loop: str, run: Callable[[], None]) -> None:
        run()
        steps.scale_limits(self._trainer, attrgetter(loop)(self._trainer), stage)

    def _start_evaluation_data(self, stage: str, loop: str, run: Callable[[], None]) -> None:
        run()
        if dealt := self._session.sharded_iterables(stage):
            fetchers.read_to_the_end(self._trainer, attrgetter(loop)(self._trainer), stage, dealt)

    def _restore_after_trial(self, run: Callable[[], None], *args: Any) -> None:
        """A finder goes back to a checkpoint of its own. That drops the one that the run resumes from."""
        connector = self._trainer._checkpoint_connector
        outer = connector._loaded_checkpoint, connector._ckpt_path
        with self._session.trial():
            run()
            connector._loaded_checkpoint, connector._ckpt_path = outer
            connector.restore_callbacks()  # one that applies its state later has just saved an empty one
        Restart(self._trainer).undo()

    def _own(self, stage: str, combined: CombinedLoader) -> CombinedLoader:
        """`combined`, in this Trainer's package. It saves no loader states: they would be rank 0's alone.

        A copy of ours stays that way, for a checkpoint that is saved after the run.
        """
        own: type[CombinedLoader] = self._combined_home.CombinedLoader
        if not issubclass(type(combined), own):
            combined = own(combined.iterables, combined._mode)
        self._give_back(stage)
        patches = [
            Patch(combined, "_state_dicts", lambda run: []),
            Patch(combined, "_load_state_dicts", lambda run, _: None),
        ]
        if type(combined) is not own:
            self._on_borrowed[stage] = patches
        return combined

    def _hold_back(self, combined: CombinedLoader) -> CombinedLoader:
        """Lightning starts a pass as it sets the data up, before the epoch is known. Leave that out."""
        combined.__class__ = _unstarted(type(combined), self._combined_home)
        self._held_back.append(combined)
        return combined

    def _set_up_data(self, run: Callable[[], None]) -> None:
        try:
            run()
        finally:
            while self._held_back:
                combined = self._held_back.pop()
                combined.__class__ = type(combined).__mro__[1]
