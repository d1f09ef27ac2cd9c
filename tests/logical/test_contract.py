"""A step may depend on its own batch, the weights and its draws. One that does is the same on any devices."""

import datetime

import lightning.pytorch as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds import SeedError
from tests.kit import Model, fit, loader, on_ranks, rank, seed_warnings
from tests.logical.workloads import exact
from tests.streams.kit import place

PAIR, FOUR = {"logical_ranks": 2}, {"logical_ranks": 4}
RECIPE = "Real ranks that share a GPU"


def said(model, plugin=PAIR, **options):
    with seed_warnings() as texts:
        fit(loader(12, 1), model=model, plugin=plugin, **{"max_epochs": 1, **options})
    return texts


def exchanging(hook, exchange, base=Model):
    """A model whose `hook` calls `exchange(module)`, on several processes and in the third batch only."""

    def method(self, *args, **kwargs):
        if self.trainer.world_size > 1 and self.trainer.fit_loop.epoch_loop.batch_idx == 2:
            exchange(self)
        return getattr(base, hook)(self, *args, **kwargs)

    def training_step(self, batch, batch_idx):  # Lightning reads this one's signature.
        return method(self, batch, batch_idx)

    return type("Exchanging", (base,), {hook: training_step if hook == "training_step" else method})


def all_reduce(module):
    dist.all_reduce(torch.ones(1))


def send(module):
    (dist.recv if rank() else dist.send)(torch.ones(1), 1 - rank())


class Late(Model):
    def training_step(self, batch, batch_idx):
        if batch_idx == 5:
            self.all_gather(batch)
        return super().training_step(batch, batch_idx)


def test_any_exchange_warns_although_each_device_runs_one_rank():
    calls = (all_reduce, send, lambda module: dist.all_gather_object([None, None], 1))
    hooks = "on_before_batch_transfer on_after_batch_transfer on_train_batch_start on_before_backward"
    models = [Late, *(exchanging("training_step", call) for call in calls)]
    models += [exchanging(hook, all_reduce) for hook in hooks.split()]
    found = on_ranks(2, lambda: [*map(said, models), said(models[1], exact(2))])[0]
    for texts in [*found, said(Late)]:
        assert len(texts) == 1 and "exchanges tensors" in texts[0] and RECIPE in texts[0]


class Usual(Model):
    """Only DDP and Lightning exchange here, or a hook that runs once a step. Its loss is a metric."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.loss = torchmetrics.MeanSquaredError()

    def on_train_batch_start(self, batch, batch_idx):
        self.log("start", 1.0, sync_dist=True)
        self.trainer.save_checkpoint("start.ckpt")

    def training_step(self, batch, batch_idx):
        loss = self.loss(super().training_step(batch, batch_idx), self.scale)
        self.log_dict({"loss": loss, "metric": self.loss}, sync_dist=True, on_epoch=True, batch_size=1)
        return loss

    def on_after_backward(self):
        self.all_gather(self.layer.weight.grad)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def test_the_exchanges_of_ddp_and_lightning_do_not_warn():
    def job():
        usual = [said(Usual, plugin) for plugin in (PAIR, FOUR, exact(2))]
        return [*usual, said(Late, {"exact_weights": True}), said(Manual)]

    *quiet, [manual] = on_ranks(2, job)[0]
    assert quiet == [[]] * 4
    assert "manual optimisation" in manual and RECIPE in manual


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        self.layer = torch.nn.Identity()  # `Run` cannot list sharded weights.


def test_under_fsdp_only_the_steps_own_exchanges_warn():
    pytest.importorskip("torch", minversion="2.6")

    def job():
        models = Sharded, exchanging("training_step", all_reduce, Sharded)
        return [said(model, strategy=L.strategies.ModelParallelStrategy(2, 1)) for model in models]

    quiet, [text] = on_ranks(2, job)[0]
    assert quiet == [] and "exchanges tensors" in text


class FSDPOnTheCPU(L.strategies.FSDPStrategy):
    """Lightning lets a subclass start without a GPU. This one leaves the wrapping to the module."""

    def _setup_model(self, model):
        return model


class Offloading(Model):
    def configure_model(self):
        from torch.distributed import fsdp

        offload = fsdp.CPUOffload(offload_params=True)
        self.layer = fsdp.FullyShardedDataParallel(self.layer, cpu_offload=offload, device_id=self.device)


def test_fsdp_with_cpu_offload_is_refused():
    def job():
        for model, offload in ((Model, True), (Offloading, False)):
            with pytest.raises(SeedError, match=f"FSDP with cpu_offload.*{RECIPE}"):
                fit(model=model, plugin=FOUR, strategy=FSDPOnTheCPU(cpu_offload=offload))

    on_ranks(2, job)


def seeded_by_graph(graph, inputs):
    """A compiler that, like Inductor, draws one seed for all the random operations of a graph."""

    def run(*args):
        seed = int(torch.randint(2**31, ()))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return graph(*args)

    return run


class Compiled(Model):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(4, 600), torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)
        self.layer = torch.nn.Sequential(*(part for one in layers for part in (one, torch.nn.Dropout())))

    def configure_model(self):
        torch.compiler.reset()
        self.layer.compile(backend=seeded_by_graph)

    def training_step(self, batch, batch_idx):
        outputs = self.layer(torch.ones(1, 4))
        self.seen.append((outputs != 0).tolist())
        return outputs.mean()


@pytest.mark.slow
def test_a_compiled_model_has_the_same_dropout_under_ddp():
    def masks():
        return fit(loader(2, 1), model=Compiled, plugin=PAIR, max_epochs=1).seen

    assert masks() == [own[0] for own in on_ranks(2, masks)]
    assert torch._dynamo.config.optimize_ddp is True


class Shrinking(IterableDataset):
    """From the second epoch on, one rank's last batch is a row short."""

    size = 8

    def set_epoch(self, epoch):
        self.size = 7 if epoch else 8

    def __iter__(self):
        worker, workers = place()
        return (torch.ones(8) * row for row in range(worker, self.size, workers))


class OnPlateau(Model):
    def training_step(self, batch, batch_idx):
        self.log("one", 1.0, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch))
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.hooks.append(float(self.trainer.callback_metrics["one"]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "one"}]


def test_an_epochs_mean_is_the_same_on_any_devices_and_after_a_resume():
    def job(**options):
        train = lambda: DataLoader(Shrinking(), 2)  # noqa: E731
        return fit(train, model=OnPlateau, plugin=exact(2), max_epochs=3, **options)

    def on_two():
        saver = L.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        return job(callbacks=[saver]), job(ckpt="epoch=1.ckpt")

    one, (two, resumed) = job(), on_ranks(2, on_two)[0]
    assert [value for value in two.hooks if isinstance(value, float)] == [1.0] * 3
    assert one.weights == two.weights == resumed.weights == job(ckpt="epoch=1.ckpt").weights


class Timeouts(Model):
    def on_train_end(self):
        groups = dist.distributed_c10d._world.pg_map
        self.hooks = [round(g._get_backend(self.device).options._timeout.seconds / 3600) for g in groups]


def test_the_group_for_iterable_datasets_has_the_strategys_timeout():
    def job():
        strategy = L.strategies.DDPStrategy(timeout=datetime.timedelta(hours=5))
        return fit(lambda: DataLoader(Shrinking(), 4), model=Timeouts, plugin=PAIR, strategy=strategy).hooks

    assert on_ranks(2, job)[0] == [5, 5]
