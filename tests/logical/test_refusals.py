"""What logical ranks cannot follow is refused, or gets a warning."""

import os

import lightning.pytorch as L
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, DistributedSampler

from lightning_seeds import SeedCallback, SeedError
from tests.data import Draws
from tests.kit import Model, fit, loader, on_ranks, warned

FOUR = {"logical_ranks": 4}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logical_ranks", 0),
        ("logical_ranks", 2.5),
        ("logical_ranks", True),
        ("exact_weights", "no"),
        ("pad_eval", 0),
    ],
)
def test_a_bad_argument(name, value):
    with pytest.raises(SeedError, match=f"{name} is"):
        SeedCallback(**{name: value})


def refusals(devices, **options):
    errors = on_ranks(devices, lambda: fit(**{"plugin": FOUR, **options}), errors=True)
    assert all(isinstance(error, SeedError) for error in errors), errors
    return str(errors[0])


def test_devices_that_do_not_divide_the_ranks():
    assert refusals(3, plugin={"logical_ranks": 8}).endswith("1, 2, 4, 8.")


def test_ranks_that_disagree():
    errors = on_ranks(2, lambda: fit(plugin={"logical_ranks": 2 + 2 * rank_of_process()}), errors=True)
    assert all("different logical_ranks" in str(error) for error in errors)


def rank_of_process():
    return int(os.environ["LOCAL_RANK"])


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class ReadsItself(Model):
    transfer = ()

    def training_step(self, dataloader_iter):
        return self.step("train", next(dataloader_iter)[0], 0)


class Synced(Model):
    def configure_model(self):
        self.norm = torch.nn.SyncBatchNorm(4)


class Sparse(Model):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(3, 3, sparse=True)


class OwnShards(DistributedSampler):
    pass


def skipping(rows):
    return None if any(row[0] == 5 for row in rows) else torch.stack(rows)


EXACT = {"plugin": {"exact_weights": True}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": Manual}, "manual optimisation"),
        ({"model": Manual, **EXACT}, "manual optimisation"),
        ({"model": ReadsItself}, "dataloader_iter"),
        ({"model": Synced}, "SyncBatchNorm"),
        ({"sync_batchnorm": True}, "SyncBatchNorm"),
        ({"model": Sparse, **EXACT}, "table has sparse gradients"),
        ({"use_distributed_sampler": False}, "use_distributed_sampler=False"),
        ({"train": lambda: DataLoader(Draws(), sampler=OwnShards(Draws(), 1, 0))}, "code of its own"),
        ({"train": loader(collate_fn=skipping)}, "has given None"),
    ],
)
def test_a_refusal(options, cause):
    with pytest.raises(SeedError, match=cause):
        fit(**{"plugin": FOUR, **options})


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        (lambda: L.strategies.ModelParallelStrategy(2, 1), "ModelParallelStrategy sums"),
        (
            lambda: L.strategies.DDPStrategy(ddp_comm_hook=default_hooks.fp16_compress_hook),
            "communication hook",
        ),
    ],
)
def test_exact_weights_refuses_another_reduction_on_all_ranks(strategy, cause):
    assert cause in refusals(2, strategy=strategy(), **EXACT)


def registering(hook, register):
    return type("Hooked", (Model,), {hook: lambda self, *args: register(self.trainer.model)})


def compress(ddp):
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)


def compress_built_in(ddp):
    ddp._register_builtin_comm_hook(torch.distributed.BuiltinCommHookType.FP16_COMPRESS)


def test_a_communication_hook_on_the_wrapper_is_refused_or_gets_a_warning():
    def job():
        for hook, register in (("on_fit_start", compress_built_in), ("on_train_batch_end", compress)):
            with pytest.raises(SeedError, match=r"communication hook, .*(?i:fp16_compress)"):
                fit(model=registering(hook, register), **EXACT)
        model = registering("on_fit_start", compress)
        return [warned(1, model=model, plugin={"logical_ranks": size})[1] for size in (2, 4)]

    real, [text] = on_ranks(2, job)[0]
    assert real == [] and "fp16_compress_hook gets the sum of a device's 2 logical ranks" in text


def test_on_as_many_devices_an_obstacle_is_a_warning():
    _, said = warned(2, model=ReadsItself, plugin={"logical_ranks": 2})
    assert len(said) == 1 and "cannot go on with fewer devices" in said[0]


class Contrastive(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.all_gather(batch).mean()


class Centred(Model):
    def training_step(self, batch, batch_idx):
        torch.distributed.all_reduce(batch.mean())
        return super().training_step(batch, batch_idx)


class Teacher(Model):
    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(4, 4).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.layer.weight.data, 0.1)
        return super().training_step(batch, batch_idx)


class Annealing(Model):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx) * min(1, self.steps / 100)


class Cooling(Model):
    temperature = 5.0

    def training_step(self, batch, batch_idx):
        self.temperature *= 0.99
        return super().training_step(batch, batch_idx) * self.temperature


class InItsOwnGroup(Model):
    def on_train_start(self):
        self.group = torch.distributed.new_group()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        torch.distributed.broadcast(batch.mean(), 0, self.group)
        return super().on_after_batch_transfer(batch, dataloader_idx)


class Reducing(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.trainer.strategy.reduce(batch.mean())


class Scheduling(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9


class CountingInATensor(Annealing):
    def __init__(self):
        super().__init__()
        self.steps = torch.zeros(())


class Shadow(L.Callback):
    def on_train_start(self, host, module):
        self.shadow = [weight.detach().clone() for weight in module.parameters()]

    def update(self, module):
        for ours, weight in zip(self.shadow, module.parameters(), strict=True):
            ours.lerp_(weight.detach(), 0.1)


class ShadowAtStart(Shadow):
    def on_train_batch_start(self, host, module, batch, batch_idx):
        self.update(module)


def test_an_average_that_moves_in_each_micro_batch_gets_a_warning():
    _, said = warned(1, plugin=FOUR, callbacks=[ShadowAtStart()], max_epochs=3)
    assert len(said) == 1 and "ShadowAtStart.shadow" in said[0]


class Observing(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        self.largest.lerp_(batch.max().float(), 0.1)


def test_a_buffer_that_validation_changes_gets_a_warning():
    _, said = warned(1, loader(), loader(), model=Observing, plugin=FOUR)
    assert len(said) == 1 and "self.largest" in said[0]


@pytest.mark.parametrize(
    ("devices", "model", "cause"),
    [
        (1, Contrastive, "self.all_gather"),
        (2, Centred, "all_reduce"),
        (1, Teacher, "the weight teacher.weight"),
        (1, Annealing, "self.steps"),
        (1, CountingInATensor, "self.steps"),
        (2, Cooling, "self.temperature"),
        (2, InItsOwnGroup, "exchanges tensors"),
        (1, Scheduling, "the learning rate"),
        (2, Reducing, "all_reduce"),
    ],
)
def test_a_step_that_cannot_follow_gets_one_warning(devices, model, cause):
    _, said = warned(devices, model=model, plugin=FOUR)
    assert len(said) == 1 and cause in said[0]


class Harmless(Teacher):
    seen_rows, losses = 0, 0.0

    def training_step(self, batch, batch_idx):
        self.seen_rows += len(batch)
        self.layer.bias.data.clamp_(-0.1, 0.1)
        self.log("loss", loss := Model.training_step(self, batch, batch_idx), sync_dist=True)
        self.losses += loss.item()
        return loss

    def on_before_zero_grad(self, optimizer):
        self.teacher.weight.data.lerp_(self.layer.weight.data, 0.1)

    def on_train_epoch_end(self):
        self.log("rows", float(self.seen_rows))


def test_statistics_logging_and_an_average_get_none():
    assert warned(2, model=Harmless, plugin=FOUR)[1] == []


def test_a_validation_loader_that_cannot_be_sharded_is_read_by_each_device():
    (run,), said = warned(1, loader(), lambda: [torch.ones(1, 8)] * 3, plugin=FOUR, max_epochs=1)
    assert len(run.steps("val")) == 3 and any("each device reads it as one rank" in text for text in said)
