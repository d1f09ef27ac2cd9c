"""At drawn settings, a resume from a safe point is exact with no warning. Any other is exact or warns."""

import lightning.pytorch as L
import pytest

from tests.kit import seed_warnings
from tests.plugin.drawn_resumes import Case, differences, fit, verdict


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_property_exact_or_warned(seed):
    assert verdict(seed) in ("exact", "warned", "exact, and warned")


def case_of(size, step="plain", loader="shuffled", callbacks=(), **options):
    return Case(1253, [loader], size, 3, 0, step, "step", True, False, list(callbacks), "", False, options)


def resumes_from_each_step(case):
    """By step, what differs after a resume from it, and whether that resume has warned."""
    saver = L.callbacks.ModelCheckpoint("job", "{step}", save_top_k=-1, every_n_train_steps=1)
    with seed_warnings():
        whole = fit(case, last=[saver])
    found = {}
    for step in range(1, whole.trainer.global_step + 1):
        with seed_warnings() as said:
            resumed = fit(case, ckpt=f"job/step={step}.ckpt")
        found[step] = differences(whole, resumed), bool(said)
    return found


@pytest.mark.parametrize(
    ("batches", "accumulate", "inexact"), [(7, 2, [3]), (7, 3, [2]), (6, 2, []), (8, 3, [])]
)
def test_gradients_that_lightning_carries_into_the_last_batch_are_warned_of(batches, accumulate, inexact):
    case = case_of(3 * batches, "reads one", accumulate_grad_batches=accumulate, max_epochs=1)
    for step, outcome in resumes_from_each_step(case).items():
        assert outcome == ((["weights"], True) if step in inexact else ([], False))


def test_pruning_that_follows_a_resume_before_any_forward_pass():
    """Every second epoch of this stream ends before the limit, which no checkpoint can foresee."""
    options = {"limit_train_batches": 3, "check_val_every_n_epoch": 2, "max_epochs": -1, "max_steps": 12}
    case = case_of(10, loader="stateful", callbacks=["pruning", "accumulation"], **options)
    assert list(resumes_from_each_step(case).values()) == [([], False)] * 12


class Swapping(L.Callback):
    """Validates with negated weights, and saves them before it swaps back."""

    def on_validation_epoch_start(self, host, module):
        module.head.weight.data.neg_()

    def on_validation_epoch_end(self, host, module):
        if host.current_epoch == 0 and not host.ckpt_path:
            host.save_checkpoint("a.ckpt")
        module.head.weight.data.neg_()


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_save_before_a_validation_swaps_its_weights_back_is_warned_of(epochs):
    case = case_of(12, max_epochs=epochs)
    with seed_warnings():
        whole = fit(case, Swapping())
    with seed_warnings() as said:
        resumed = fit(case, Swapping(), ckpt="a.ckpt")
    assert differences(whole, resumed) == ["weights"]
    assert len(said) == 1 and "saved within a validation" in str(said[0])


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 6}])
@pytest.mark.parametrize("when", ["before the pruner's end", "after it", "after the fit"])
def test_a_finished_run_resumes_with_its_pruning_made_permanent(when, limit):
    case = case_of(12, callbacks=["pruning", "timer"], **limit)
    case.seed = 0 if when == "before the pruner's end" else 2  # This is the saver's place among them.
    whole = fit(case, L.callbacks.LambdaCallback(on_train_end=lambda host, _: host.save_checkpoint("a.ckpt")))
    if when == "after the fit":
        whole.trainer.save_checkpoint("a.ckpt")
    with seed_warnings():
        resumed = fit(case, ckpt="a.ckpt")
    assert "head.weight" in resumed.state_dict() and not differences(whole, resumed)
