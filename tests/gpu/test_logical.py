"""Logical ranks and traces on a GPU."""

import functools

import lightning.pytorch as L
import pytest
import torch

from lightning_seeds import SeedError, TraceCallback, diff
from lightning_seeds.plugin.logical.gradient_sum import GradientSum
from tests.gpu.kit import gpu_options, on_gpu
from tests.kit import seed_warnings
from tests.logical import workloads as W
from tests.logical.test_weights import saver
from tests.logical.workloads import distance, exact, fingerprint, train


class Recurrent(W.Base):
    def build(self):
        return torch.nn.LSTM(64, 4, 2, dropout=0.3, batch_first=True)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0].flatten(2))[0][:, -1], batch[1])


class Compiled(W.Transformer):
    def configure_model(self):
        self.net.compile()


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *((W.Transformer, precision) for precision in ("32", "bf16-mixed", "16-mixed")),
        *(
            (model, "32")
            for model in (W.BatchNorm, W.Checkpointed, W.Diffusion, W.Experts, Recurrent, Compiled)
        ),
    ],
)
def test_one_rank_two_ranks_and_a_resume_give_the_same_bits(model, precision):
    def job(plugin, ckpt=None, **options):
        return fingerprint(train(model, plugin, ckpt, precision=precision, **gpu_options(), **options))

    two = on_gpu(lambda: job(exact(4), callbacks=[saver(4)]), 2)
    [(one, resumed, plain)] = on_gpu(lambda: (job(exact(4)), job(exact(4), "saved/step=4.ckpt"), job(True)))
    assert two == [one, resumed] == [one, one] != [plain, plain]


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp"])
def test_weights_agree_with_real_ranks_to_rounding(strategy):
    def job(plugin, **options):
        return train(W.Transformer, plugin, gradient_clip_val=None, **{**gpu_options(), **options})

    class Whole(L.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint("end.ckpt", weights_only=True)

    real = on_gpu(lambda: job(True), 2)[0]
    on_gpu(lambda: bool(job({"logical_ranks": 2}, strategy=strategy, callbacks=[Whole()])))
    ours = {name: value.numpy() for name, value in torch.load("end.ckpt", "cpu")["state_dict"].items()}
    assert distance(ours, {name: real[name] for name in ours}) < 1e-4


def test_the_sum_goes_through_nccl():
    def job():
        torch.distributed.init_process_group("nccl", rank=0, world_size=1)
        weight = torch.zeros(1000, 300, device="cuda", requires_grad=True)
        total = GradientSum(2, None)
        total._group = torch.distributed.group.WORLD  # it would leave out a group of one
        total.begin([weight])
        for turn in (1, 2):
            weight.grad = torch.full_like(weight, turn)
            total.add()
        total.finish()
        return weight.grad.unique().tolist()

    assert on_gpu(job) == [[1.5]]


def test_exact_weights_refuses_fsdp_and_asks_for_deterministic_kernels():
    def job():
        with seed_warnings() as said:
            train(W.Diffusion, exact(2), accelerator="gpu")
        with pytest.raises(SeedError, match="FSDPStrategy sums"):
            train(W.Diffusion, exact(2), **gpu_options(), strategy="fsdp")
        return said

    [[text]] = on_gpu(job)
    assert "deterministic=True" in text


def test_traces_of_one_rank_and_of_two_are_equal():
    def job(folder, **plugin):
        return bool(
            train(W.Transformer, exact(2) | plugin, callbacks=[TraceCallback(folder)], **gpu_options())
        )

    on_gpu(functools.partial(job, "two"), 2)
    on_gpu(lambda: job("one") and job("other", streams={"model": 7}))
    assert diff("one", "two").equal
    assert diff("one", "other").generators == ["model.global.device"]
