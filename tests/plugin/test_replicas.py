"""From the end of backward on, ranks draw alike. Before it, each has its own dropout."""

import copy
import functools

import lightning.pytorch as L
import numpy as np
import pytest
import torch

from lightning_seeds import current_seeds
from tests.data import all_distinct
from tests.kit import Model, ddp, fit, loader, rank, warned
from tests.plugin.test_resume import failures_from_every_checkpoint


@torch.no_grad()
def shake(tensors, noise=torch.randn_like):
    for tensor in tensors:
        tensor += 0.01 * noise(tensor)


class Noisy(torch.optim.SGD):
    """Draws before its closure and after it, and calls it twice, as sharpness-aware optimizers do."""

    def step(self, closure):
        weights = self.param_groups[0]["params"]
        shake(weights)
        closure()
        shake(weights, lambda _: np.random.random())
        loss = super().step(closure)
        shake(weights, lambda _: np.random.default_rng().random() + current_seeds().numpy().random())
        return loss


class InOptimizer(Model):
    def configure_optimizers(self):
        return Noisy(self.parameters(), 0.1)


class OnGradients(Model):
    def on_after_backward(self):
        shake((p.grad for p in self.parameters()), lambda g: torch.rand(g.shape, generator=self.generator))


class BeforeStep(Model):
    def on_before_optimizer_step(self, optimizer):
        shake(p.grad for p in self.parameters())


class AroundStep(Model):
    def optimizer_step(self, *args):
        shake(self.parameters())
        super().optimizer_step(*args)
        shake(self.parameters())


class AfterBatch(Model):
    def on_train_batch_end(self, *args):
        shake(self.parameters())


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.step("train", batch, batch_idx))
        shake(p.grad for p in self.parameters())
        self.optimizers().step()
        shake(self.parameters())


class ManualClosure(Manual, InOptimizer):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(self.step("train", batch, batch_idx))

        self.optimizers().step(closure=closure)


class TwoOptimizers(Manual):
    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.1) for weight in self.parameters()]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self.step("train", batch, batch_idx))
            shake(p.grad for p in self.parameters())
            optimizer.step()
        shake(self.parameters())


MODELS = [InOptimizer, OnGradients, BeforeStep, AroundStep, AfterBatch, Manual, ManualClosure, TwoOptimizers]


@pytest.mark.parametrize("model", MODELS)
def test_replicas_stay_equal_and_each_forward_pass_has_its_own_noise(model):
    a, b = ddp(2, loader(16, 2), model=model)
    assert a.weights == b.weights
    assert all_distinct(step.draws[0] for step in a.steps() + b.steps())


@pytest.mark.parametrize("model", [OnGradients, BeforeStep, AroundStep, AfterBatch, Manual, TwoOptimizers])
def test_stock_lightning_keeps_them_equal_too(model):
    a, b = ddp(2, lambda: torch.utils.data.DataLoader(torch.rand(8, 5), 2), model=model, plugin=False)
    assert a.weights == b.weights


def test_under_accumulation_and_across_a_resume():
    options = {"train": loader(16, 2), "model": BeforeStep, "accumulate_grad_batches": 2}
    a, b = ddp(2, **options)
    assert a.weights == b.weights
    assert failures_from_every_checkpoint(2, "0[2468]-batch_end*", **options) == [[], []]


class SecondPass(Manual):
    """Its second forward pass follows a backward, with no optimizer step between them."""

    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"dropout": torch.nn.Dropout()})

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step("train", batch, batch_idx))
        copy.deepcopy(self.parts)
        mask = self.parts["dropout"](torch.ones(64))
        self.hooks.append(tuple(mask.tolist()))
        self.manual_backward(self.layer(mask.reshape(-1, 4)).mean())
        shake(p.grad for p in self.parameters())
        self.optimizers().step()

    def on_train_end(self):
        assert not self.parts["dropout"]._forward_pre_hooks


def test_a_second_forward_pass_is_the_ranks_own_again():
    a, b = ddp(2, model=SecondPass)
    assert a.weights == b.weights and all_distinct(h for h in a.hooks + b.hooks if len(h) == 64)


class SameMaskTwice(Manual):
    """Sets the state back for its second pass, as sharpness-aware optimizers and checkpointing do."""

    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout()

    def training_step(self, batch, batch_idx):
        state = torch.get_rng_state()
        for _ in range(2):
            torch.set_rng_state(state)
            mask = self.dropout(torch.ones(64))
            self.hooks.append(tuple(mask.tolist()))
            self.manual_backward(self.layer(mask.reshape(-1, 4)).mean())
        shake(p.grad for p in self.parameters())
        self.optimizers().step()


def test_a_state_that_the_step_sets_itself_wins():
    a, b = ddp(2, model=SameMaskTwice)
    masks = [hook for hook in a.hooks + b.hooks if len(hook) == 64]
    assert a.weights == b.weights and masks[::2] == masks[1::2] and all_distinct(masks[::2])


class LatentsAfterBackward(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step("train", batch, batch_idx))
        self.hooks.append((latents := torch.randn(4)).tolist())
        self.manual_backward(self.layer(latents).mean())
        self.optimizers().step()


def test_inputs_that_are_drawn_after_a_backward_get_a_warning_unless_they_are_the_ranks():
    def latents(runs):
        return [tuple(hook) for run in runs for hook in run.hooks if isinstance(hook, list)]

    runs, [text] = warned(2, model=LatentsAfterBackward)
    assert not all_distinct(latents(runs)) and "scopes={'model.global.torch': 'rank'}" in text
    by_rank = L.callbacks.LambdaCallback(on_fit_start=lambda *_: torch.manual_seed(rank()))
    for options in ({"plugin": {"scopes": {"model.global.torch": "rank"}}}, {"callbacks": [by_rank]}):
        assert all_distinct(latents(ddp(2, model=LatentsAfterBackward, **options)))


def test_an_optimizer_draws_alike_even_where_the_user_seeds_by_rank():
    by_rank = L.callbacks.LambdaCallback(on_fit_start=lambda *_: torch.manual_seed(rank()))
    for model in (InOptimizer, ManualClosure):
        a, b = ddp(2, model=model, callbacks=[by_rank])
        assert a.weights == b.weights


class Listing(Model):
    def training_step(self, batch, batch_idx):
        self.state = torch.get_rng_state()
        self.hooks.append(torch.rand(2, generator=torch.Generator().set_state(self.state)).tolist())
        return self.layer.weight.sum() * torch.rand(())

    def on_after_backward(self):
        self.hooks[-1].append(torch.rand(()).item())


def test_one_device_goes_on_with_the_steps_stream():
    steps = [hook for hook in fit(model=Listing).hooks if isinstance(hook, list)]
    assert len(steps) == 6 and all(foreseen == drawn for _, foreseen, drawn in steps)


class BeforeBackward(Model):
    def __init__(self, scope=None):
        super().__init__()
        self.scope = scope

    def on_train_batch_start(self, *args):
        generator = current_seeds(self.scope).torch()
        shake([self.layer.bias], lambda bias: torch.rand(bias.shape, generator=generator))


def test_replicas_that_drift_get_one_warning_whose_line_settles_it():
    (a, b), [text] = warned(2, model=BeforeBackward)
    assert a.weights != b.weights and "at step 1, first in layer.bias" in text
    assert "current_seeds('shared')" in text
    a, b = ddp(2, model=functools.partial(BeforeBackward, "shared"))
    assert a.weights == b.weights


def test_weights_that_ddp_is_told_to_ignore_may_differ():
    class Experts(Model):
        _ddp_params_and_buffers_to_ignore = ["expert.weight"]

        def setup(self, stage):
            self.expert = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.constant_(self.expert.weight, rank())

    a, b = ddp(2, model=Experts)
    assert a.weights != b.weights


def test_a_generator_that_is_declared_the_ranks_stays_so():
    (a, b), said = warned(2, model=OnGradients, plugin={"scopes": {"model.generator": "rank"}})
    assert a.weights != b.weights and len(said) == 1
