"""Lightning as people use it."""

import copy
import pickle
import random
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, RandomSampler

from lightning_seeds import SeedCallback, SeededDataModule, SeedTree, current_seeds, seed_loader
from tests.data import Draws, Noise, all_distinct, rows_of, values_of
from tests.kit import Model, Recording, Run, data, ddp, fit, loader, on_ranks, trainer
from tests.plugin.test_guarantees import Pair


def seeded_model(cls=Model):
    L.seed_everything(1)
    return cls()


@pytest.mark.parametrize("source", ["module", "argument", "from_datasets", "seed_loader"])
def test_loaders_from_any_source_are_seeded_alike(source):
    class Owner(Model):
        def train_dataloader(self):
            return loader()()

    model = seeded_model(Owner if source == "module" else Model)
    given = {
        "module": lambda: None,
        "argument": loader(),
        "from_datasets": lambda: SeededDataModule.from_datasets(Draws(), batch_size=4),
        "seed_loader": lambda: seed_loader(loader()(), 1),
    }
    trainer().fit(model, given[source]())
    assert Run.of(model) == fit()


@pytest.mark.parametrize("mixin", [False, True])
def test_the_pytorch_lightning_namespace(mixin):
    model = seeded_model(type("Old", (Recording, pytorch_lightning.LightningModule), {}))
    source = data(mixin, pytorch_lightning, train=loader(), val=loader(shuffle=False))
    trainer(pl=pytorch_lightning).fit(model, datamodule=source)
    assert Run.of(model) == fit(val=loader(shuffle=False))


def test_validate_test_and_predict_have_streams_of_their_own():
    def run(workers):
        model, host = seeded_model(), trainer()
        for stage in (host.validate, host.test, host.predict):
            stage(model, [loader(shuffle=False, num_workers=workers)() for _ in "ab"])
        return model.seen

    seen = run(0)
    assert seen == run(2) and len(seen) == 18
    assert all_distinct([v for step in seen for v in (*values_of(step.rows), *step.draws)])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("mixin", [False, True])
def test_prediction_writers_get_plain_indices_and_each_row_once(ranks, mixin):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *args):
            assert prediction[:, 0].tolist() == batch_indices and {type(i) for i in batch_indices} == {int}

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            module.hooks += [index for batch in batch_indices[0] for index in batch]

    def job():
        model = seeded_model()
        source = data(mixin, predict=loader(11, 2, shuffle=False, drop_last=True, num_workers=1))
        trainer(not mixin, [Writer("batch_and_epoch")]).predict(model, datamodule=source)
        return model.hooks

    assert sorted(index for hooks in on_ranks(ranks, job) for index in hooks) == list(range(11))


def test_a_loader_keyed_by_name_does_not_move_when_another_is_added():
    alone = fit(lambda: {"b": loader()()}).rows()
    both = fit(lambda: {"a": loader()(), "b": loader()()})
    assert [row for step in both.steps() for row in step.rows[4:]] == alone and all_distinct(
        values_of(both.rows())
    )


def test_a_cycled_loader_gets_a_new_order_and_new_draws():
    run = fit(lambda: [loader(24)(), loader(8, 8)()], max_epochs=1)
    passes = [tuple(int(r[0]) for r in step.rows[4:]) for step in run.steps()]
    assert all_distinct(passes) and all_distinct(values_of(run.rows()))


def test_a_second_fit_on_the_same_objects_repeats_the_first():
    loaders = {"a": loader(num_workers=1, persistent_workers=True)(), "b": loader()()}
    combined, callback = CombinedLoader(loaders, "min_size"), SeedCallback(verbose=False)
    runs = [fit(lambda: combined, plugin=False, callbacks=[callback]) for _ in range(2)]
    assert runs[0] == runs[1] and combined.iterables == loaders


def test_a_second_fit_of_one_trainer_goes_on_with_the_next_epoch():
    model, host, batches = seeded_model(), trainer(max_epochs=1), loader()()
    host.fit(model, batches)
    host.fit_loop.max_epochs = 2
    host.fit(model, batches)
    assert model.seen == fit().seen


def test_reloading_changes_nothing():
    options = {"val": loader(shuffle=False)}
    assert fit(reload_dataloaders_every_n_epochs=1, **options) == fit(**options)


@pytest.mark.parametrize("mixin", [False, True])
def test_overfit_batches_and_limits(mixin):
    assert fit(overfit_batches=2, mixin=mixin).indices() == list(range(8)) * 2
    run, full = fit(limit_train_batches=2, mixin=mixin), fit()
    assert run.steps() == [step for step in full.steps() if step.batch < 2]


def test_the_trainer_shows_the_users_own_loader():
    class Look(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            shown = trainer.train_dataloader
            assert (
                shown.dataset is own.dataset
                and shown.sampler is own.sampler
                and type(shown.sampler) is RandomSampler
            )
            assert (shown.batch_size, len(shown), isinstance(shown, DataLoader)) == (4, 3, True)
            module.peeked = rows_of(shown)  # a second pass, in the middle of the first

    own = loader(num_workers=1, persistent_workers=True)()
    model = seeded_model()
    trainer(callbacks=[Look()]).fit(model, own)
    assert model.seen == fit().seen and model.peeked == Run.of(model).rows(epoch=1)


def test_a_step_that_takes_the_iterator():
    class Pulling(Model):
        def training_step(self, dataloader_iter):
            batch, number, _ = next(dataloader_iter)
            self.transfer = []
            return self.step("train", batch, number)

    assert fit(model=Pulling).rows() == fit().rows()


class Augmenting(SeededDataModule):
    def __init__(self):
        super().__init__()
        self.noise = Noise()

    def collate(self, rows):
        return torch.stack(rows) + self.noise()[4]

    def train_dataloader(self):
        return DataLoader(Draws(), 4, collate_fn=self.collate)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + self.noise()[5]


def test_generators_of_the_datamodule_in_collate_and_transfer_hooks():
    class Plain(Model):
        on_after_batch_transfer = L.LightningModule.on_after_batch_transfer

    assert fit(datamodule=Augmenting, model=Plain) == fit(datamodule=Augmenting, model=Plain)


def test_a_running_trainer_can_be_copied_and_is_left_unpatched():
    class Copy(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            assert pickle.loads(pickle.dumps(trainer)).global_step == trainer.global_step
            copy.deepcopy(module)

        def __reduce__(self):
            return L.Callback, ()

    model, host = seeded_model(), trainer(callbacks=[Copy()])
    host.fit(model, DataLoader(list(torch.rand(8, 8)), 4))
    assert "advance" not in vars(host.fit_loop.epoch_loop) and "_teardown" not in vars(host)


class Dump(L.Callback):
    def on_train_end(self, trainer, module):
        Path(f"{trainer.global_rank}.pickle").write_bytes(pickle.dumps(Run.of(module)))


@pytest.mark.slow
def test_ddp_spawn_equals_ddp():
    model = seeded_model()
    trainer(callbacks=[Dump()], devices=2, strategy="ddp_spawn").fit(model, loader(12, 2)())
    assert [pickle.loads(Path(f"{rank}.pickle").read_bytes()) for rank in (0, 1)] == ddp(2, loader(12, 2))


def test_the_summary_names_the_seed_and_each_generator(capsys):
    def train():
        return {"\x1b[2J": DataLoader(Pair(random.Random), 2)}

    fit(train, plugin={"verbose": True, "streams": {"order": 3}})
    text = " ".join(capsys.readouterr().out.split())
    assert "repeat this run with seed_everything(1) and SeedCallback(streams={'order': 3})" in text
    assert "dataset.image sample dataset.label sample, in step with dataset.image" in text
    assert "model.generator rank" in text and "\x1b" not in text
    fit()
    assert capsys.readouterr().out == ""


def test_the_seed_and_the_streams_reach_the_logger():
    fit(seed=77, logger=CSVLogger(".", version=0), plugin={"streams": {"order": 3, "*.rng": 4}})
    text = Path("lightning_logs/version_0/hparams.yaml").read_text()
    assert all(
        f"lightning_seeds/{line}" in text for line in ("seed: 77", "streams/order: 3", "streams/_.rng: 4")
    )


def test_the_mixin_works_without_a_trainer_and_through_super():
    class Base(L.LightningDataModule):
        def setup(self, stage):
            self.drawn = torch.rand(()).item(), current_seeds().seed()

        def train_dataloader(self):
            return loader()()

    class Child(SeededDataModule, Base):
        def train_dataloader(self):
            inherited = super().train_dataloader()
            assert type(inherited) is DataLoader
            return inherited

    L.seed_everything(1)
    source = Child()
    source.setup("fit")
    first = source.drawn
    source.setup("test")
    batches = source.train_dataloader()
    assert source.drawn == first and source.seeds == SeedTree(1)
    assert rows_of(batches) + rows_of(batches) == fit().rows()


def test_the_callbacks_seed_wins_also_in_setup():
    class Source(SeededDataModule):
        def setup(self, stage):
            assert self.seeds == SeedTree(5)

        def train_dataloader(self):
            return loader()()

    assert fit(datamodule=Source, plugin={"seed": 5}).rows() == fit(seed=5).rows()


def test_rng_scopes_of_the_datamodule():
    source = data(True, train=loader())
    source.rng_scopes = {"dataset.transform.rng": "shared"}
    assert len({row[5] for row in fit(datamodule=lambda: source).rows()}) == 2


def test_fabric_with_seed_loader():
    def job():
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        return rows_of(
            fabric.setup_dataloaders(seed_loader(loader(12, 2)(), 1), use_distributed_sampler=False)
        )

    assert on_ranks(2, job) == [run.rows(epoch=0) for run in ddp(2, loader(12, 2))]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_seeded_loader_in_a_trainer_without_the_plugin(ranks):
    def job():
        model = seeded_model()
        source = data(True, train=loader(12, 2), predict=loader(12, 2, shuffle=False))
        trainer(False).fit(model, source.train_dataloader())
        trainer(False).predict(model, source.predict_dataloader())
        return Run.of(model)

    runs = on_ranks(ranks, job)
    assert [run.rows() for run in runs] == [run.rows() for run in ddp(ranks, loader(12, 2))]
    assert sorted(index for run in runs for index in run.indices("predict")) == list(range(12))


def test_loaders_that_an_earlier_callback_had_built_are_seeded():
    class Early(L.Callback):
        def setup(self, trainer, module, stage):
            assert trainer.estimated_stepping_batches == 6

    assert fit(plugin=False, callbacks=[Early(), SeedCallback(verbose=False)]) == fit()
