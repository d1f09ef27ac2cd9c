"""Draws, reruns and resumes on a GPU."""

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from tests.data import Draws, Stream, all_distinct
from tests.gpu.kit import gpu_options, on_gpu
from tests.kit import Model, fit, loader, trainer


def test_noise_follows_the_model_stream():
    def run(stream, **options):
        return fit(loader(), plugin={"streams": {"model": stream}}, **gpu_options(), **options).draws()[::4]

    [(first, validated, second)] = on_gpu(lambda: (run(1), run(1, val=loader(shuffle=False)), run(2)))
    assert first == validated and all_distinct(first + second)


class Sequences(Dataset):
    def __init__(self, device="cpu", generator=None):
        self.device, self.generator = device, generator

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index, torch.rand(8, 32, device=self.device, generator=self.generator)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses, self.samples = self.build(), [], []

    def build(self):
        return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.3), nn.Linear(32, 32))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return (self(batch[1]) - 1).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        self.samples += [(self.current_epoch, int(n), float(x[0, 0])) for n, x in zip(*batch, strict=True)]

    def validation_step(self, batch):
        torch.rand(3, device=self.device)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Attention(Plain):
    def build(self):
        return nn.TransformerEncoderLayer(32, 2, 64, 0.3, batch_first=True)


class Recurrent(Plain):
    def build(self):
        return nn.LSTM(32, 32, 2, dropout=0.3, batch_first=True)

    def forward(self, inputs):
        return self.net(inputs)[0]


class Checkpointed(Plain):
    def forward(self, inputs):
        return checkpoint(self.net, inputs, use_reentrant=False)


class Compiled(Plain):
    mode = None

    def configure_model(self):
        torch.compiler.reset()
        self.net.compile(mode=self.mode)


class CompiledToGraphs(Compiled):
    mode = "reduce-overhead"


class Graphed(Plain):
    def on_train_start(self):
        torch.cuda.make_graphed_callables(self.net, (torch.zeros(8, 8, 32, device=self.device),))


class Sharded(Plain):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def run(
    model=Plain, ckpt=None, *, rows=Sequences, val=None, saves=False, strategy=None, loading=(), **options
):
    L.seed_everything(3, verbose=False)
    options = {**gpu_options(), **({"strategy": strategy()} if strategy else {}), **options}
    saver = L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    source = DataLoader(rows(), **{"batch_size": 8, "shuffle": True, **dict(loading)})
    trainer(callbacks=[saver] * saves, **options).fit(module := model(), source, val, ckpt_path=ckpt)
    return module


CASES = {
    "plain": {},
    "pinned, with workers": {"loading": {"pin_memory": True, "num_workers": 2}},
    "pinned": {"loading": {"pin_memory": True}},
    "fp16": {"precision": "16-mixed"},
    "bf16 attention": {"model": Attention, "precision": "bf16-mixed"},
    **{m.__name__: {"model": m} for m in (Recurrent, Checkpointed, Compiled, CompiledToGraphs, Graphed)},
    "NCCL": {"strategy": DDPStrategy},
    "FSDP": {"strategy": FSDPStrategy},
    "FSDP, sharded state": {"strategy": lambda: FSDPStrategy(state_dict_type="sharded")},
    "FSDP2": {"model": Sharded, "strategy": lambda: ModelParallelStrategy(1, 1)},
}


@pytest.mark.parametrize("name", CASES)
def test_a_rerun_with_validation_and_a_resume_have_the_same_losses(name):
    def job():
        validation = {"val": DataLoader(Sequences(), 24), "val_check_interval": 3}
        changes = ({"saves": True}, validation, {"ckpt": "step=4.ckpt"})
        return [run(**CASES[name], **change).losses for change in changes]

    [(whole, validated, resumed)] = on_gpu(job)
    assert whole == validated and whole[4:] == resumed and all_distinct(whole)


def test_two_ranks_resume_and_draw_apart():
    class Noise(Plain):
        def training_step(self, batch):
            self.samples.append(torch.rand((), device=self.device).item())
            return super().training_step(batch)

    def job():
        whole, resumed = run(Noise, saves=True), run(Noise, "step=4.ckpt")
        return whole.losses[4:] == resumed.losses, whole.samples[::9]

    (a_resumes, a), (b_resumes, b) = on_gpu(job, 2)
    assert a_resumes and b_resumes and all_distinct(a + b)


@pytest.mark.parametrize("workers", [False, True], ids=["plain", "with Lightning's worker_init_fn"])
def test_forked_workers_leave_cuda_alone(workers):
    def job():
        def rows(num_workers, cls):
            dataset, plugin = cls(), {"scopes": {"dataset.on_gpu": "worker"}}
            dataset.on_gpu = torch.Generator("cuda")  # which no sample draws from
            if cls is Stream:
                plugin = {"scopes": {"dataset.rng": "shared", **plugin["scopes"]}, "logical_workers": 4}
            L.seed_everything(1, workers=workers)
            source = DataLoader(dataset, 2, num_workers=num_workers)
            trainer(plugin, **gpu_options()).fit(model := Model(), source)
            return [step.rows for step in model.seen]

        return [rows(0, cls) == rows(2, cls) for cls in (Draws, Stream)]

    assert on_gpu(job) == [[True, True]]


@pytest.mark.parametrize("is_held", [False, True], ids=["the device's generator", "one of its own"])
def test_a_dataset_that_draws_on_the_device_draws_for_each_sample(is_held):
    def job():
        def rows():
            return Sequences("cuda", torch.Generator("cuda") if is_held else None)

        whole, smaller = run(rows=rows, saves=True), run(rows=rows, loading={"batch_size": 4})
        resumed = run(ckpt="step=4.ckpt", rows=rows)
        return whole.samples, smaller.samples, resumed.samples, whole.losses[4:] == resumed.losses

    [(whole, smaller, resumed, has_same_losses)] = on_gpu(job)
    assert sorted(whole) == sorted(smaller) and all_distinct(value for *_, value in whole)
    assert whole[32:] == resumed and has_same_losses
