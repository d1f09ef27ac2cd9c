"""Habits of public training code give rank 0's weights and buffers on any number of devices."""

import copy
import functools

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from tests.kit import Model, data, loader, on_ranks, seed_warnings, trainer


class Normed(Model):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)

    def loss(self, inputs):
        return self.layer(self.norm(inputs)).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch[:, 1:5].float())


class AveragesBuffers(Normed):
    """As timm's ModelEmaV2 is used."""

    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.norm).requires_grad_(False)

    def on_before_zero_grad(self, optimizer):
        self.average.running_mean.lerp_(self.norm.running_mean, 0.5)


class Adversarial(Normed):
    def training_step(self, batch, batch_idx):
        inputs = batch[:, 1:5].float().requires_grad_()
        self.zero_grad()
        (gradient,) = torch.autograd.grad(self.layer(inputs).sum(), inputs)
        return self.loss(inputs.detach() + 0.1 * gradient.sign())


class PenalisesInBackward(Normed):
    def backward(self, loss):
        (loss + self.layer.weight.square().sum()).backward()


class ScalesAtFirstBatch(Normed):
    """As latent diffusion does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    @rank_zero_only
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == batch_idx == 0:
            del self.scale
            self.register_buffer("scale", batch[:, 1].mean().float())

    def loss(self, inputs):
        return super().loss(inputs) * self.scale


class LateBuffers(Normed):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)
        self.register_buffer("most", torch.zeros(1))

    def loss(self, inputs):
        mean = inputs.mean(0)
        self.centre = mean if self.centre is None else self.centre.lerp(mean, 0.5)
        self.most.resize_(4).copy_(inputs.amax(0))
        return super().loss(inputs) * (self.centre + self.most).mean()


class Replayed(torch.autograd.Function):
    """A product that hands out its weight's gradient as `torch.cuda.make_graphed_callables` does.

    That is an alias of fixed memory, which the next forward may use too, since the graphs share a pool.
    """

    @staticmethod
    def forward(context, inputs, weight, memory):
        context.inputs, context.memory = inputs, memory.fill_(torch.nan)
        return inputs @ weight.T

    @staticmethod
    def backward(context, gradient):
        return None, context.memory.copy_(gradient.T @ context.inputs).detach(), None


class Graphed(Normed):
    memory = torch.zeros(4, 4)

    def loss(self, inputs):
        outputs = Replayed.apply(inputs.tanh(), self.layer.weight, self.memory) + self.layer.bias
        return self.norm(outputs.tanh()).sin().mean()


def state(model, plugin, ckpt=None, **options):
    L.seed_everything(1, verbose=False)
    module = model()
    with seed_warnings() as said:
        trainer(plugin, **options).fit(module, data(train=loader(48, 3)), ckpt_path=ckpt)
    assert said == []
    return torch.cat([value.reshape(-1).double() for value in module.state_dict().values()])


@pytest.mark.parametrize(
    "model", [AveragesBuffers, Adversarial, PenalisesInBackward, ScalesAtFirstBatch, LateBuffers, Graphed]
)
def test_a_habit_gives_the_state_of_real_ranks(model):
    def job():
        plugins = {"logical_ranks": 4}, {"logical_ranks": 4, "exact_weights": True}
        return [state(model, plugin) for plugin in plugins]

    real = on_ranks(4, functools.partial(state, model, True))[0]
    one, two = job(), on_ranks(2, job)[0]
    assert one[1].equal(two[1])
    for ours in (*one, *two):
        torch.testing.assert_close(ours, real, atol=1e-4, rtol=1e-4)


class GraphedWithOwnGradients(Graphed):
    """With gradients that are allocated once and kept, stock Lightning accumulates a graph's correctly."""

    def on_train_start(self):
        self.layer.weight.grad = torch.zeros(4, 4)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


def test_a_graph_does_not_overwrite_the_gradients_of_an_accumulation():
    run = functools.partial(state, GraphedWithOwnGradients, accumulate_grad_batches=2)
    real = on_ranks(2, lambda: run(True))[0]
    for is_exact in (False, True):
        ours = run({"logical_ranks": 2, "exact_weights": is_exact})
        torch.testing.assert_close(ours, real, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_before_zero_grad_holds_the_first_ranks_buffers():
    class Saving(L.Callback):
        def on_before_zero_grad(self, host, module, optimizer):
            if host.global_step == 2:
                host.save_checkpoint(f"{host.world_size}.ckpt")

    on_ranks(4, functools.partial(state, Normed, True, callbacks=[Saving()]))
    state(Normed, {"logical_ranks": 4}, callbacks=[Saving()])
    torch.testing.assert_close(*(torch.load(f"{size}.ckpt")["state_dict"] for size in (1, 4)))


def test_a_hook_sees_what_the_step_of_its_own_batch_has_kept():
    class Keeping(Normed):
        each_micro_batch = True

        def training_step(self, batch, batch_idx):
            self.last = batch[:, 0]
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            matches.append(self.last.equal(batch[:, 0]))

    matches = []
    state(Keeping, {"logical_ranks": 4}, max_steps=2)
    assert matches == [True] * 8
