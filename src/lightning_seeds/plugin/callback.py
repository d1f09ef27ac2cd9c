"""`SeedCallback`, the public way into the plugin.

It checks the user's arguments and opens a `Session`, which does the work. Pickles of released versions name
this module and the class, so neither may move.
"""

from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import lightning.pytorch
import pytorch_lightning

from lightning_seeds.errors import check_count, check_flag
from lightning_seeds.generators.settings import SampleIds, check_sample_ids, check_scopes, check_streams
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.plugin.lightning_private.entry import open_session
from lightning_seeds.plugin.options import HasOptions, Options
from lightning_seeds.plugin.predictions import PredictionCount
from lightning_seeds.plugin.resume.state import STATE_KEY
from lightning_seeds.plugin.seeding.runs import Start, before_launch
from lightning_seeds.plugin.session import session_of

# These attributes belong to one run, and are left out of a pickle. Lightning sets the first two, which refer
# to the whole module.
_OF_A_RUN = ("log", "log_dict", "_start")


class SeedCallback(HasOptions, lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Seeds every loader of the Trainer and the model's own draws, and resumes exactly.

    Weight initialisation stays with `seed_everything`, so call that too. Never add the rank to the seed.

        L.seed_everything(42)
        L.Trainer(callbacks=[SeedCallback()]).fit(model, datamodule=data)

    Args:
        seed: By default, the seed of `seed_everything`, under which each further `fit` draws anew. With a
            seed given here, all draw alike.
        streams: Another seed for `split`, `order`, `augment`, `model`, or the generators at a path pattern.
            `run` moves `order`, `augment` and `model` together, but not for validation and test.
        scopes: For a path pattern, who shares its draws: `sample`, `worker`, `rank`, `shared` or `off`.
        sample_ids: Key each sample's draws by a stable id, so that they stay when rows are added, removed or
            reordered. Name the attribute or method of the base dataset that has an id for each index, such as
            `"files"`, or pass a function of `(dataset, index)`. Rows that share an id share their draws.
        logical_ranks: Train and evaluate as so many data-parallel ranks would, on any number of devices that
            divides it. A loader's `batch_size` is then that of one logical rank: do not divide it by the
            number of devices.
        logical_workers: Read each iterable dataset as so many workers would, with any `num_workers`. Under
            `logical_ranks` it sees that many for each rank, so let it shard by `get_worker_info()` alone.
        exact_weights: Add the ranks' gradients in one order, so that the weights are equal bit for bit on
            any number of devices that divides `logical_ranks`. It supports one device and DDP. On the CPU,
            it trains with one thread.
        pad_eval: If False, validation and test count each sample once, with smaller batches at the end.
        vary_eval: Draw anew in each epoch's validation too.
        vary_predict: Draw anew in each call of `predict` that has this callback, as Monte Carlo dropout and
            test-time augmentation need. A rerun of the program gives the same series of passes.
        strict_resume: If False, a checkpoint with another seed, dataset or layout is not refused,
            and its epoch starts again.
        verbose: Print the seed and the generators found.
    """

    def __init__(
        self,
        seed: int | str | None = None,
        *,
        streams: Mapping[str, int | str] | None = None,
        scopes: Mapping[str, str | bool] | None = None,
        sample_ids: SampleIds | None = None,
        logical_ranks: int | None = None,
        logical_workers: int | None = None,
        exact_weights: bool = False,
        pad_eval: bool = True,
        vary_eval: bool = False,
        vary_predict: bool = False,
        strict_resume: bool = True,
        verbose: bool = True,
    ) -> None:
        root = None if seed is None else check_seed(seed)
        predictions = PredictionCount() if vary_predict else None
        for name, count in {"logical_ranks": logical_ranks, "logical_workers": logical_workers}.items():
            if count is not None:
                check_count(name, count, 1)
        check_flag("exact_weights", exact_weights)
        check_flag("pad_eval", pad_eval)
        self.seed_options = Options(
            root,
            check_streams(streams),
            check_scopes(scopes),
            vary_eval,
            strict_resume,
            verbose,
            predictions,
            logical_ranks,
            exact_weights,
            pad_eval,
            logical_workers,
            check_sample_ids(sample_ids),
        )

    @property
    def log(self) -> Any:
        return vars(self).get("log")

    @log.setter
    def log(self, method: Any) -> None:
        # Lightning assigns `log` to each callback at the start of each call of the Trainer. That is our only
        # chance to see the global generators before DDP's launch resets them, as no hook comes so early.
        vars(self)["log"], self._start = method, before_launch(self.seed_options.logical_ranks)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle plain values, so that `torch.load(weights_only=True)` needs to allow only this class."""
        state = {name: value for name, value in vars(self).items() if name not in _OF_A_RUN}
        # This pickle is for the ranks of `ddp_spawn`. They go on with this process's count of predictions and
        # its record of earlier fits.
        if get_spawning_popen():
            return {**state, "first_number": Start.latest_first_number}
        count = self.seed_options.predictions
        return {**state, "seed_options": {**vars(self.seed_options), "predictions": count and count.get()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Start.latest_first_number = vars(self).pop("first_number", Start.latest_first_number)
        if "seed_options" not in state:  # Release 0.1.0 stored the options under another name.
            self.seed_options = vars(self).pop("_options")
        # Release 0.2.0 pickled the `Options` object itself, which needs no conversion.
        elif isinstance(options := state["seed_options"], dict):
            count = None if options["predictions"] is None else PredictionCount(options["predictions"])
            self.seed_options = Options(**{**options, "predictions": count})

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        open_session(trainer).log_seed()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        open_session(trainer).await_start_hooks()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # `state_dict` would not do, as it is not told the Trainer. The position belongs to a Trainer, and one
        # callback may serve several.
        if session := session_of(trainer):
            checkpoint["callbacks"][STATE_KEY] = session.state()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Code may also restore a checkpoint outside a run, where there is nothing to resume.
        if trainer.state.fn == "fit" and (session := session_of(trainer)) and session.is_open:
            session.resume(checkpoint, strict=self.seed_options.strict_resume)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if session := session_of(trainer):
            session.close()  # Lightning skips its teardown if a later callback's hook raises.
