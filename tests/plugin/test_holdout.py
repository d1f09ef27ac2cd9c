"""One split across a resume, no trained row in an evaluation, and one dataset on all ranks."""

import dataclasses
import random

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from lightning_seeds import SeededDataMixin, SeedError, seed_loader
from tests.data import Draws, row
from tests.kit import Model, assert_continues, fit, rank, seed_warnings, trainer, warned
from tests.plugin.test_checkpoint import KEY
from tests.plugin.test_resume import SaveEverywhere

SIZE, CHECKPOINT = 2500, "all/01-batch_end.ckpt"


class Files(Dataset):
    def __init__(self, names, augment=False):
        self.names, self.augment = names, augment

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return row(index, [0] * 4)


def files(size=SIZE, folder="data", **options):
    return Files([f"{folder}/{number}.png" for number in range(size)], **options)


class Transformed(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Twice(Transformed):
    def __len__(self):
        return 2 * len(self.inner)

    def __getitem__(self, index):
        return self.inner[index // 2]


class Picked(Dataset):
    def __init__(self, source, picks):
        self.source, self.picks, self.labels = source, np.array(picks), [0] * len(picks)

    def __len__(self):
        return len(self.picks)

    def __getitem__(self, index):
        return self.source[self.picks[index]]


class Among(Sampler):
    def __init__(self, chosen):
        self.chosen = chosen

    def __len__(self):
        return len(self.chosen)

    def __iter__(self):
        return iter(random.sample(self.chosen, len(self.chosen)))


def weighted(picks):
    return WeightedRandomSampler(np.isin(range(SIZE), picks).astype(float), len(picks), replacement=False)


WAYS = {
    "Subset": lambda picks: DataLoader(Subset(files(), picks), 250),
    "Subset by a tensor, of a Subset": lambda picks: DataLoader(
        Subset(Subset(files(), range(SIZE)), torch.tensor(picks)), 250
    ),
    "wrapper": lambda picks: DataLoader(Transformed(Subset(files(), picks)), 250),
    "repeating wrapper": lambda picks: DataLoader(Twice(Subset(files(), picks)), 250),
    "own subset": lambda picks: DataLoader(Picked(files(), picks), 250),
    "own subset of an array": lambda picks: DataLoader(
        Picked(torch.arange(SIZE * 5.0).reshape(-1, 5), picks), 250
    ),
    "in a concatenation": lambda picks: DataLoader(ConcatDataset([Subset(files(), picks)]), 250),
    "of a concatenation": lambda picks: DataLoader(
        Subset(ConcatDataset([files(1300), files(SIZE - 1300, "more")]), picks), 250
    ),
    "SubsetRandomSampler": lambda picks: DataLoader(files(), 250, sampler=SubsetRandomSampler(picks)),
    "list as sampler": lambda picks: DataLoader(files(), 250, sampler=picks),
    "own sampler": lambda picks: DataLoader(files(), 250, sampler=Among(picks)),
    "weights of zero": lambda picks: DataLoader(files(), 250, sampler=weighted(picks)),
}


def fold(number, held_out=False):
    """Folds 3 and 4 train on the same first 1,500 rows."""
    return [index for index in range(SIZE) if (index // 500 == number) == held_out]


def said_in(stage, model, loader, host=None, **options):
    with seed_warnings() as said:
        getattr(host or trainer(), stage)(model, loader, verbose=False, **options)
    return said


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_knows_its_fold(way):
    make = WAYS[way]
    whole = fit(lambda: make(fold(3)), callbacks=[SaveEverywhere()], max_steps=2)
    assert_continues(whole, fit(lambda: make(fold(3)), ckpt=CHECKPOINT, max_steps=2), 1)
    with pytest.raises(SeedError, match="another split"):
        fit(lambda: make(fold(4)), ckpt=CHECKPOINT)
    assert said_in("test", Model(), make(fold(3, held_out=True)), ckpt_path=CHECKPOINT) == []
    [text] = said_in("test", Model(), make(fold(4, held_out=True)), ckpt_path=CHECKPOINT)
    assert "500 of its" in text


@pytest.mark.parametrize("case", range(12))
def test_property_the_leak_that_is_reported_is_the_real_one(case):
    rng = random.Random(case)
    train, test = (rng.sample(range(SIZE), rng.randint(16, 300)) for _ in "ab")
    ways = [
        WAYS[rng.choice(["Subset", "wrapper", "own subset", "own sampler", "list as sampler"])] for _ in "ab"
    ]
    L.seed_everything(case)
    trainer(max_steps=1).fit(model := Model(), ways[0](train))
    leaked = len(set(train) & set(test))
    said = said_in("validate", model, ways[1](test))
    assert [f"{leaked} of its {len(test)} rows" in text for text in said] == [True] * bool(leaked)


def test_two_datasets_over_one_file_list_are_the_same_rows_and_two_of_one_size_are_not():
    L.seed_everything(1)
    trainer(max_steps=1).fit(model := Model(), DataLoader(Subset(files(augment=True), fold(0)), 4))
    assert len(said_in("test", model, DataLoader(Subset(files(), fold(1, held_out=True)), 250))) == 1
    assert said_in("test", model, DataLoader(files(folder="test"), 500)) == []


class Texts(Files):
    """Its ids count its own rows, and point into nothing."""

    def __init__(self, names):
        super().__init__(names)
        self.ids, self.vocabulary = list(range(1, len(names) + 1)), [f"word {n}" for n in range(999)]


class AllBut(Among):
    def __len__(self):
        return SIZE - len(self.chosen)

    def __iter__(self):
        return iter(set(range(SIZE)) - set(self.chosen))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (
            lambda: DataLoader(Texts(files(80).names), 40),
            lambda: DataLoader(Texts(files(40, "test").names), 40),
        ),
        (
            lambda: DataLoader(files(), 4, sampler=AllBut(fold(0, True))),
            lambda: WAYS["Subset"](fold(0, True)),
        ),
    ],
)
def test_numbers_that_choose_no_rows_raise_no_alarm(train, test):
    L.seed_everything(1)
    trainer(max_steps=1).fit(model := Model(), train())
    assert said_in("test", model, test()) == []


def test_a_member_of_the_training_concatenation_is_not_held_out():
    L.seed_everything(1)
    trainer(max_steps=1).fit(model := Model(), DataLoader(ConcatDataset([files(9), files(8, "val")]), 4))
    assert "8 of its 8 rows" in said_in("validate", model, DataLoader(files(8, "val"), 4))[0]


@pytest.mark.parametrize("plugin", [True, False], ids=["weights only", "mixin only"])
def test_a_checkpoint_without_our_state_knows_its_split_too(plugin):
    saver = L.callbacks.ModelCheckpoint(".", "best", save_weights_only=plugin)
    fit(lambda: WAYS["Subset"](fold(3)), callbacks=[saver], max_epochs=1, plugin=plugin, mixin=True)
    for number, warnings in ((3, 0), (4, 1)):
        held_out = WAYS["Subset"](fold(number, held_out=True))
        assert len(said_in("test", Model(), held_out, ckpt_path="best.ckpt")) == warnings


def test_whatever_a_dataset_holds_its_inspection_ends_no_run():
    class Touchy(Transformed):
        def __len__(self):
            raise OSError("closed")

    dataset = Draws()
    dataset.graph, dataset.itself = torch.eye(12).to_sparse(), [dataset]
    assert fit(lambda: DataLoader(dataset, 4, shuffle=True)) == fit()
    dataset.store = Touchy(None)
    [run], [text] = warned(1, lambda: DataLoader(dataset, 4, shuffle=True))
    assert run == fit() and "not checked" in text


def test_the_next_fold_starts_a_new_record():
    L.seed_everything(1)
    model = Model()
    for number in range(2):
        (host := trainer(max_steps=1)).fit(model, WAYS["Subset"](fold(number)))
        assert said_in("test", model, WAYS["Subset"](fold(number, held_out=True)), host) == []
        assert len(said_in("test", model, WAYS["Subset"](fold(4, held_out=True)), host)) == 1
    # The first fold's weights may have been put back by hand.
    assert said_in("test", model, WAYS["Subset"](fold(0, held_out=True))) == []


@pytest.mark.parametrize(("picks", "warnings"), [(range(6, 12), 1), (range(4), 0), (range(8, 12), 0)])
def test_validation_within_a_fit_warns_once_of_a_partial_overlap(picks, warnings):
    def part(indices):
        return lambda: DataLoader(Subset(Draws(), indices), 4)

    assert len(warned(1, part(range(8)), part(picks), num_sanity_val_steps=1)[1]) == warnings


class Guarded(L.LightningDataModule):
    train = None

    def setup(self, stage):
        if self.train is None:
            self.train, self.test = random_split(files(100), [80, 20], **self.fixed())

    def fixed(self):
        return {}

    def train_dataloader(self):
        return DataLoader(self.train, 40)

    def test_dataloader(self):
        return DataLoader(self.test, 20)


class Seeded(SeededDataMixin, Guarded):
    pass


class Fixed(Seeded):
    def fixed(self):
        return {"generator": torch.Generator().manual_seed(0)}


def test_a_setup_that_was_called_by_hand_and_made_another_split():
    L.seed_everything(1)
    source = Seeded()
    source.setup("fit")
    trained = fit(datamodule=lambda: source, plugin={"seed": 7}, callbacks=[SaveEverywhere()])
    [text] = said_in("test", model := Model(), Seeded(), trainer({"seed": 7}), ckpt_path=CHECKPOINT)
    assert len(model.seen) == 1 and trained.seen
    assert f"{len(set(source.train.indices) & set(model.trainer.datamodule.test.indices))} of its 20" in text


@pytest.mark.parametrize(("source", "warnings"), [(Seeded, 1), (Guarded, 0), (Fixed, 0)])
def test_a_checkpoint_made_without_the_plugin_warns_only_if_we_make_the_split(source, warnings):
    fit(datamodule=Guarded, plugin=False, callbacks=[SaveEverywhere()])
    assert len(said_in("test", Model(), source(), ckpt_path=CHECKPOINT)) == warnings


def test_indices_that_a_hook_draws_anew_in_each_epoch_still_resume():
    class Resampling(Model):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.picks = np.random.permutation(40)[:8]

    options = {"train": lambda: DataLoader(Picked(Draws(40), range(1, 9)), 4), "model": Resampling}
    whole = fit(callbacks=[SaveEverywhere()], **options)
    assert_continues(whole, fit(ckpt="all/03-batch_end.ckpt", **options), 3)


def test_the_same_rows_in_another_order_resume_between_epochs_only():
    def train(picks):
        return lambda: DataLoader(Picked(Draws(20), picks), 4)

    fit(train(range(1, 9)), callbacks=[SaveEverywhere()])
    with pytest.raises(SeedError, match="in another order"):
        fit(train(range(8, 0, -1)), ckpt=CHECKPOINT)
    assert fit(train(range(8, 0, -1)), ckpt="all/02-epoch_end.ckpt").indices() == list(range(8, 0, -1))


def test_seed_loader_knows_its_fold_too():
    first, second = (seed_loader(WAYS["wrapper"](fold(number)), 1) for number in (3, 4))
    with pytest.raises(SeedError, match="another split"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("damage", [7, {"a": 7}, {"a": "not packed"}])
def test_a_damaged_record_is_refused(damage):
    fit(callbacks=[SaveEverywhere()])
    checkpoint = torch.load(CHECKPOINT, weights_only=True)
    checkpoint["callbacks"][KEY]["trained"] = damage
    torch.save(checkpoint, "damaged.ckpt")
    with pytest.raises(SeedError, match="damaged: 'trained'"):
        fit(ckpt="damaged.ckpt")


@dataclasses.dataclass
class Record:
    path: str


def swapped(items):
    """Rank 1 has two neighbours the other way round."""
    items = list(items)
    items[5:7] = items[5:7][:: -1 if rank() else 1]
    return items


def with_index(names):
    dataset = Draws(24)
    dataset.index = {"files": names}
    return dataset


NAMES = [f"data/{number}.png" for number in range(24)]
DIFFERENT = {
    "file list": lambda: Files(swapped(NAMES)),
    "records behind a Subset": lambda: Subset(Files(swapped(map(Record, NAMES))), range(24)),
    "files of several rows each": lambda: with_index(swapped(NAMES[:8])),
    "indices": lambda: Transformed(Subset(Draws(30), swapped(range(24)))),
    "tensor": lambda: Transformed(torch.full((24, 40), float(rank()))),
}


@pytest.mark.parametrize("kind", DIFFERENT)
@pytest.mark.parametrize("own_sampler", [False, True])
def test_ranks_whose_datasets_differ_get_one_warning(kind, own_sampler):
    def train():
        dataset = DIFFERENT[kind]()
        order = {"sampler": DistributedSampler(dataset)} if own_sampler else {"shuffle": True}
        return DataLoader(dataset, 4, **order)

    _, [text] = warned(2, train, train)
    assert "copies of its dataset differ: on rank 1, dataset." in text


class Caching(Files):
    def __getitem__(self, index):
        self.cache[index] = index
        return super().__getitem__(index)


def test_a_folder_or_a_cache_of_each_ranks_own_is_no_difference():
    datasets = []

    def train():
        if not datasets:
            datasets.append(Caching([f"/scratch/node{rank()}/{name}" for name in NAMES]))
            vars(datasets[0]).update(
                cache=[None] * 24, devices=[rank(), 7], tensors=TensorDataset(torch.ones(3))
            )
        return DataLoader(datasets[0], 4, shuffle=True)

    assert warned(2, train, reload_dataloaders_every_n_epochs=1)[1] == []
