"""Under logical ranks `on_train_batch_end` runs once a step, unless its owner asks for each micro-batch."""

import functools

import lightning.pytorch as L
import pytest
import torch

from tests.kit import Counting, Model, ddp, fit, loader, warned

FOUR = {"logical_ranks": 4}


class Teacher(Model):
    """How often its teacher moves must not depend on what the hook does with its arguments."""

    each_micro_batch = False

    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Parameter(torch.zeros(4, 4), requires_grad=False)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (self.layer.weight - self.teacher).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if outputs["loss"].isfinite() and self.global_step % 10 == 0:
            self.teacher.data.lerp_(self.layer.weight.data, 0.3 * len(batch))


class Guarded(Teacher):
    each_micro_batch = None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super(Teacher, self).on_train_batch_end(outputs, batch, batch_idx)
        if outputs is not None and batch is not None and self.global_step % 10 == 0:
            self.teacher.data.lerp_(self.layer.weight.data, 0.3)


@pytest.mark.parametrize("model", [Teacher, Guarded])
def test_a_teacher_moves_once_a_step_on_any_number_of_devices(model):
    options = {"model": model, "plugin": {"logical_ranks": 2, "exact_weights": True}}
    (one,), said = warned(1, loader(48, 2), **options)
    assert one.weights == ddp(2, loader(48, 2), **options)[0].weights
    assert said == []


COLLECTORS = {
    "a loss's value": lambda outputs, batch: outputs["loss"].item(),
    "a loss": lambda outputs, batch: outputs["loss"],
    "an output with a graph": lambda outputs, batch: outputs["logits"],
    "all outputs": lambda outputs, batch: outputs,
    "the batch": lambda outputs, batch: batch,
    "its size": lambda outputs, batch: len(batch),
    "its rows": lambda outputs, batch: torch.cat([batch]).tolist(),
}


class WithLogits(Model):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "logits": self.layer.weight * 2}


class Collecting(L.Callback):
    def __init__(self, take, from_epoch=0):
        self.take, self.from_epoch, self.taken = take, from_epoch, []

    def on_train_batch_end(self, host, module, outputs, batch, batch_idx):
        if host.current_epoch >= self.from_epoch:
            self.taken.append(self.take(outputs, batch))


@pytest.mark.parametrize("name", COLLECTORS)
def test_a_hook_that_collects_gets_a_warning_that_names_the_way_to_get_each(name):
    once, each = Collecting(COLLECTORS[name], from_epoch=1), Collecting(COLLECTORS[name])
    each.each_micro_batch = True
    _, said = warned(1, loader(32, 2), model=WithLogits, plugin=FOUR, callbacks=[once, each])
    assert (len(once.taken), len(each.taken)) == (4, 32)
    assert len(said) == 1 and "Collecting.on_train_batch_end" in said[0]
    assert "each_micro_batch = True" in said[0]


def test_a_hook_that_is_a_partial_keeps_its_own_arguments():
    def record(seen, host, module, outputs, batch, batch_idx, decay=None):
        seen.append(decay)

    callback, decays = L.Callback(), []
    callback.on_train_batch_end = functools.partial(record, decays, decay=0.9)
    warned(1, loader(32, 2), plugin=FOUR, callbacks=[callback])
    assert decays == [0.9] * 8


def test_the_one_call_gets_what_the_first_real_rank_gets():
    class Keeping(Model):
        each_micro_batch = False

        def training_step(self, batch, batch_idx):
            self.last = batch[:, 0]
            return {"loss": super().training_step(batch, batch_idx), "rows": batch[:, 0]}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.hooks.append([rows.tolist() for rows in (self.last, outputs["rows"], batch[:, 0])])

    real = ddp(2, loader(16, 2), model=Keeping)[0]
    assert fit(loader(16, 2), model=Keeping, plugin={"logical_ranks": 2}).hooks == real.hooks


def test_the_check_for_that_warning_changes_nothing_that_hooks_see():
    class Batch(dict):
        def __init__(self, rows, source):
            super().__init__(rows=rows)
            self.source = source

    class Wrapping(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return Batch(batch, "disk")

        def training_step(self, batch, batch_idx):
            self.positions = range(2)
            return super().training_step(batch["rows"], batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.hooks.append((outputs["added"], batch.source))

    adding = Collecting(lambda outputs, batch: outputs.update(added=1))
    result = fit(loader(16, 2), model=Wrapping, plugin=FOUR, callbacks=[adding], max_epochs=1)
    assert result.hooks[1:-1] == [(1, "disk")] * 2  # The others are those of the epoch's hooks.


def test_a_hook_that_only_counts_gets_no_warning():
    _, said = warned(1, loader(16, 2), plugin=FOUR, callbacks=[counting := Counting()], max_epochs=1)
    assert (counting.counts["batch_end"], said) == (2, [])


def test_with_a_device_for_each_rank_nothing_is_missed():
    assert warned(1, plugin={"logical_ranks": 1}, callbacks=[Collecting(COLLECTORS["a loss"])])[1] == []
