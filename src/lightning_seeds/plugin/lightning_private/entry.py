"""Where the plugin enters Lightning: it opens a `Session`, and leads the Trainer's loops into the plugin.

The public hooks come too late. Lightning starts a loader before it knows the epoch, and transfers a batch
before `on_train_batch_start`. So some methods of the running loops are wrapped, on that Trainer's own
objects, until the call of the Trainer ends. docs/architecture.md lists them.

A training step passes through these wrappers, from the outside in:

    epoch_loop.advance            Training.step              seeds the step, and checks its outcome
                                  MicroBatches.device_step   takes a batch for each logical rank
    automatic_optimization.run    Update.optimization        lets the ranks draw alike for the update
    the optimizer's closure       MicroBatches.closure       runs the step for each logical rank
    strategy.training_step        Update.training_step       returns to the rank's own draws

`Update` takes part only with several ranks, real or logical. `MicroBatches` does so only if a device runs
several logical ranks, or with `exact_weights`.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds.patching import Around, Call, Patch, SharedPatch
from lightning_seeds.plugin.checkpoint_seeds import seeds_in
from lightning_seeds.plugin.evaluation import Evaluation
from lightning_seeds.plugin.lightning_private import fetchers, names, steps
from lightning_seeds.plugin.lightning_private.calls import CALLERS
from lightning_seeds.plugin.lightning_private.restart import Restart
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, datamodule_of, imported
from lightning_seeds.plugin.logical.micro_batches import MicroBatches
from lightning_seeds.plugin.options import FROM_CHECKPOINT
from lightning_seeds.plugin.session import Session, session_of
from lightning_seeds.plugin.training import Training

_FIT, _EPOCH = "fit_loop", "fit_loop.epoch_loop"
_DATA_CONNECTOR = "trainer.connectors.data_connector"
# For each of the Trainer's functions, its evaluation stage and the loop that runs it.
_EVALUATION = {
    "fit": ("val", f"{_EPOCH}.val_loop"),
    "validate": ("val", "validate_loop"),
    "test": ("test", "test_loop"),
    "predict": ("predict", "predict_loop"),
}


def open_session(trainer: Trainer) -> Session:
    """The session of the Trainer's running call. The callback or the mixin opens it, whichever is first."""
    earlier = session_of(trainer)
    if earlier and earlier.is_open:
        return earlier
    names.check(trainer)
    session = Session(trainer, earlier)
    LoopPatches(session)
    return session


def take_seeds_from_checkpoint(trainer: Trainer, datamodule: object) -> None:
    """Have the call of the Trainer that is starting give its checkpoint's seeds to the DataModule.

    Lightning runs `setup` before it loads the checkpoint, and shows its path to no hook until then. So the
    file is read an extra time.
    """

    def run_with_seeds(run: Call, *_: object) -> Any:
        patch.undo()
        if not (path := run.keywords.get("ckpt_path")):
            return run()
        before = attributes.get(FROM_CHECKPOINT)
        attributes[FROM_CHECKPOINT] = seeds_in(path, run.keywords)
        try:
            return run()
        finally:
            attributes[FROM_CHECKPOINT] = before

    attributes, patch = vars(datamodule), Patch(trainer, "_run", run_with_seeds)


class LoopPatches:
    """The wrappers of one call of a Trainer. Each gets Lightning's own call, ready to run, as `run`.

    They are in place from construction until the session closes. The methods that return a dict map
    the path of a method, from the Trainer, to its wrapper.
    """

    def __init__(self, session: Session) -> None:
        trainer = session.trainer
        self._session, self._trainer = session, trainer
        # By stage, these are the wrappers on a CombinedLoader of the user's own class.
        self._on_borrowed: dict[str, list[Patch]] = {}
        self._are_hooks_ordered = False
        stage, loop = _EVALUATION[trainer.state.fn or ""]
        is_fit, evaluation = session.is_fit, Evaluation(session, stage)
        # Where two of these wrap one method, the later one is on the outside.
        for methods in (
            self._micro_batches(session.micro_batches) if session.micro_batches else {},
            self._logical_ranks(evaluation, loop),
            self._common(),
            self._evaluation(evaluation, loop),
            self._training(Training(session)) if is_fit else self._evaluation_alone(evaluation),
        ):
            for path, around in methods.items():
                owner, _, name = path.rpartition(".")
                self._keep(Patch(attrgetter(owner)(trainer) if owner else trainer, name, around))
        # Each of these modules has imported the function by which Lightning tells a sampler the epoch.
        for module in ("loops.fit_loop", "loops.evaluation_loop") if is_fit else (_DATA_CONNECTOR,):
            self._keep(SharedPatch(imported(trainer, module), "_set_sampler_epoch", session.tell_sampler))
        self._close_at_an_exception()
        if is_fit:
            trainer.fit_loop._combined_loader = None  # An earlier callback may have built unseeded loaders.

    def _keep(self, patch: Patch | SharedPatch) -> None:
        self._session.cleanup.callback(patch.undo)

    def _fit(self, training: Training, run: Callable[[], None]) -> None:
        if self._session.options and not (training.is_next_fit_a_trial or self._are_hooks_ordered):
            self._order_hooks()
        training.fit(run)

    def _order_hooks(self) -> None:
        """From now on, let `HookCalls` call the hooks, so that `Checkpoint` callbacks come last.

        The lambdas look it up at each call, because a finder's trial replaces the session's resumer.
        """
        self._are_hooks_ordered = True
        session, home = self._session, imported(self._trainer, "trainer.call")
        of_callbacks, of_module = CALLERS
        self._keep(SharedPatch(home, of_callbacks, lambda *args: session.hook_calls.of_callbacks(*args)))
        self._keep(SharedPatch(home, of_module, lambda *args: session.hook_calls.of_module(*args)))

    def _give_back(self, stage: str) -> None:
        """Take our wrappers off the user's own CombinedLoader."""
        for patch in self._on_borrowed.pop(stage, ()):
            patch.undo()

    def _common(self) -> dict[str, Around]:
        """The wrappers that each call of the Trainer needs."""

        def teardown(run: Callable[[], None]) -> None:
            try:
                run()
            finally:
                self._session.close()

        def prepare(run: Call, loader: object) -> object:
            """Replaces Lightning's sampler injection, which would rebuild the loader with another sampler."""
            return self._session.adopt(run.keywords["mode"].dataloader_prefix, loader)

        return {"_teardown": teardown, "_data_connector._prepare_dataloader": prepare}

    def _close_at_an_exception(self) -> None:
        """Lightning skips its teardown if an `on_exception` hook raises, so close before the first one."""

        def on_exception(run: Callable[[], None], *args: Any) -> None:
            self._session.close()
            run()

        trainer = self._trainer
        first = next(iter(callbacks_of(trainer)), datamodule_of(trainer))
        # A SeedCallback closes the session in its own hook.
        if first is not None and not hasattr(first, "seed_options"):
            self._keep(Patch(first, "on_exception", on_exception))

    def _evaluation(self, evaluation: Evaluation, loop: str) -> dict[str, Around]:
        """The wrappers of an evaluation loop, whether it runs by itself or within `fit`."""
        stage = evaluation.stage
        step = "_predict_step" if stage == "predict" else "_evaluation_step"
        methods: dict[str, Around] = {
            f"{loop}._data_source.dataloader": functools.partial(self._request_loaders, stage),
            f"{loop}.run": evaluation.evaluate,
            f"{loop}.{step}": evaluation.step,
            f"{loop}.on_run_end": evaluation.end,
        }
        if stage != "predict":
            methods[f"{loop}.on_run_start"] = evaluation.start
        return methods

    def _evaluation_alone(self, evaluation: Evaluation) -> dict[str, Around]:
        """The further wrappers of `validate`, `test` and `predict`."""
        session = self._session

        def restore_model(run: Callable[[], None]) -> None:
            """Lightning 2.4 shows a checkpoint to the callbacks only in `fit`."""
            run()
            session.evaluate_checkpoint(self._trainer._checkpoint_connector._loaded_checkpoint)

        methods: dict[str, Around] = {"_checkpoint_connector.restore_model": restore_model}
        if evaluation.stage == "predict":
            methods["predict_loop._get_batch_indices"] = evaluation.predicted_indices
        return methods

    def _training(self, training: Training) -> dict[str, Around]:
        """The wrappers of `fit`: its loops, its checkpoints, and the weight update."""
        session = self._session

        def advance(run: Call, fetcher: object) -> None:
            if session.micro_batches:
                training.step(functools.partial(session.micro_batches.device_step, run.func, fetcher))
            else:
                training.step(run)

        methods: dict[str, Around] = {
            f"{_FIT}._data_source.dataloader": functools.partial(self._request_loaders, "train"),
            f"{_FIT}.setup_data": functools.partial(fetchers.set_up_unstarted, self._trainer),
            f"{_FIT}.run": functools.partial(self._fit, training),
            f"{_FIT}.on_advance_start": training.start_epoch,
            f"{_FIT}.on_advance_end": training.end_epoch,
            f"{_EPOCH}.on_run_start": lambda run, _: training.open_epoch(),
            f"{_EPOCH}.advance": advance,
            f"{_FIT}.on_run_end": training.end_run,
            "_checkpoint_connector.dump_checkpoint": session.dump_checkpoint,
            "_checkpoint_connector._restore_modules_and_callbacks": session.restore,
            "_checkpoint_connector.restore": self._restore_after_trial,
        }
        if update := session.update:
            methods |= {
                f"{_EPOCH}.automatic_optimization.run": update.optimization,
                f"{_EPOCH}.manual_optimization.run": update.optimization,
                "strategy.training_step": update.training_step,
                "strategy.precision_plugin.post_backward": update.after_backward,
                "strategy.optimizer_step": update.optimizer_step,
            }
        return methods

    def _micro_batches(self, micro_batches: MicroBatches) -> dict[str, Around]:
        """The wrappers that repeat a step for each logical rank.

        They lie inside those of `Update`, which switches the generators within each micro-batch.
        """
        loop = f"{_EPOCH}.automatic_optimization"
        return {
            f"{loop}._make_closure": functools.partial(steps.closure_of_micro_batches, micro_batches.closure),
            f"{loop}._optimizer_step": micro_batches.optimizer_step,
            f"{loop}._on_before_zero_grad": micro_batches.before_zero_grad,
            f"{loop}._optimizer_zero_grad": micro_batches.zero_grad,
            "strategy.precision_plugin.backward": micro_batches.backward,
            "strategy.precision_plugin.post_backward": micro_batches.after_backward,
        }

    def _logical_ranks(self, evaluation: Evaluation, loop: str) -> dict[str, Around]:
        """The wrappers that correct Lightning's counts of batches under logical ranks."""
        trainer, layout, methods = self._trainer, self._session.layout, dict[str, Around]()

        def setup_data(run: Callable[[], None]) -> None:
            run()
            steps.scale_limits(trainer, attrgetter(loop)(trainer), evaluation.stage)

        def reset(run: Callable[[], None]) -> None:
            run()
            if sharded := evaluation.sharded_iterables():
                fetchers.read_to_the_end(trainer, attrgetter(loop)(trainer), evaluation.stage, sharded)

        if layout.ranks_per_device > 1:
            methods[f"{loop}.setup_data"] = setup_data
        if layout.is_logical:
            methods[f"{loop}.reset"] = reset
        if layout.is_logical and self._session.is_fit:
            methods[f"{_EPOCH}._should_check_val_fx"] = functools.partial(fetchers.validates_at_end, trainer)
        return methods

    def _restore_after_trial(self, run: Callable[[], None], *args: Any) -> None:
        """Let a finder restore its own checkpoint, without losing the one that the run resumes from.

        Lightning holds one loaded checkpoint at a time, and would drop the outer one here.
        """
        connector = self._trainer._checkpoint_connector
        outer = connector._loaded_checkpoint, connector._ckpt_path
        with self._session.trial():
            run()
            connector._loaded_checkpoint, connector._ckpt_path = outer
            # A callback that applies its loaded state later has saved an empty one in the finder's
            # checkpoint, so it needs the real one again.
            connector.restore_callbacks()
        Restart(self._trainer).undo()

    def _request_loaders(self, stage: str, run: Callable[[], object]) -> CombinedLoader:
        """Call a dataloader hook, and return a CombinedLoader of this Trainer's own Lightning package.

        It is kept from saving and loading the loaders' states, since Lightning would save only rank 0's, and
        we save those of all ranks. A CombinedLoader that we have made stays that way, for a checkpoint that
        is saved after the run. The user's own is put right at the end.
        """
        combined = self._session.request(stage, run)
        own: type[CombinedLoader] = imported(self._trainer, "utilities.combined_loader").CombinedLoader
        if not issubclass(type(combined), own):
            combined = own(combined.iterables, combined._mode)
        self._give_back(stage)
        patches = [
            Patch(combined, "_state_dicts", lambda run: []),
            Patch(combined, "_load_state_dicts", lambda run, _: None),
        ]
        if type(combined) is not own:
            self._on_borrowed[stage] = patches
            self._session.cleanup.callback(self._give_back, stage)
        return combined
