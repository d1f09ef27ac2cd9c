"""Small pipelines. Each `FAULTY` one names the finding that it must get; `SOUND` ones must be clean.

A faulty one is run with no more than its fault needs: `runs` names the runs beyond the first and the
reference, and the other options are those of `audit`.
"""

import collections
import dataclasses
import functools
import itertools
import os
import random
import time
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

from lightning_seeds import SeededDataMixin, current_seeds, seed_loader
from lightning_seeds.tools.audit.run import NO_WORKERS, SECOND, STOCK
from tests.data import shard
from tests.kit import data

FAULTY, SOUND = {}, {}
SIZE = 32


def faulty(kind, path=None, across=None, runs=(), **options):
    def register(target):
        FAULTY[target.__name__] = target, (kind, path, across), runs, options
        return target

    return register


def sound(target=None, **options):
    if target is None:
        return lambda target: sound(target, **options)
    SOUND[target.__name__] = target, options
    return target


class Rows(Dataset):
    def __init__(self, transform=lambda index: 0.0, size=SIZE):
        self.transform, self.size = transform, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, self.transform(index)


class Mask:
    """Draws more for later samples, so that no two workers ever come to the same state."""

    def __init__(self, rng):
        self.rng = rng

    def __call__(self, index):
        return index + sum(self.rng.random() for _ in range(1 + 3 * index))


def shuffled(dataset, **options):
    return DataLoader(dataset, 4, shuffle=True, **options)


class Iterated(IterableDataset):
    def __init__(self, indices, transform=lambda index: np.random.random(), rng=None):
        self.indices, self.transform, self.rng = indices, transform, rng

    def __iter__(self):
        return ((int(index), self.transform(index)) for index in self.indices(self))


def my_share(items):
    mine, count = shard()
    return items[mine::count]


class Split(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = self.split()

    def split(self):
        return random_split(Rows(), [24, 8])

    def train_dataloader(self):
        return shuffled(self.train)

    def val_dataloader(self):
        return DataLoader(self.val, 2)


@faulty("repeated", "dataset.transform.rng", ("workers", "ranks", "epochs"))
def mask_function():
    return shuffled(Rows(Mask(np.random.RandomState(0))))


@faulty("repeated", "dataset.transform.rng", ("workers", "ranks"))
def mask_function_in_persistent_workers():
    return shuffled(Rows(Mask(random.Random(0))), num_workers=1, persistent_workers=True)


@faulty("unrepeatable", "dataset.transform.rng", runs=[SECOND], workers=0)
def generator_from_entropy():
    return shuffled(Rows(Mask(np.random.default_rng())))


@faulty("unrepeatable", runs=[SECOND], workers=0)
def generator_inside_getitem():
    return shuffled(Rows(lambda index: np.random.default_rng().random()))


@faulty("repeated", "global.numpy", ("ranks", "epochs"))
def seeded_by_worker_id():
    return shuffled(Rows(lambda index: np.random.random()), worker_init_fn=np.random.seed)


@faulty("repeated", "global.python", ("epochs",))
def seeded_by_index():
    return shuffled(Rows(lambda index: random.seed(index) or random.random()))


@faulty("repeated", "global.torch", ("ranks",), workers=0)
def ranks_without_workers():
    return shuffled(Rows(lambda index: torch.rand(())))


@faulty("repeated", "collate_fn.rng", ("workers", "ranks", "epochs"))
def collate_function():
    return shuffled(Rows(), collate_fn=CollateMask(np.random.default_rng(0)))


class CollateMask(Mask):
    def __call__(self, rows):
        return [index + self.rng.random() for index, _ in rows]


@faulty("unsharded", across=("workers", "ranks"), epochs=1)
def iterable_that_nothing_shards():
    return DataLoader(Iterated(lambda self: range(SIZE)), 4)


@faulty("unsharded", across=("ranks",), epochs=1)
def iterable_sharded_by_worker_only():
    def indices(self):
        info = get_worker_info()
        return range(SIZE)[info.id :: info.num_workers] if info else range(SIZE)

    return DataLoader(Iterated(indices), 4)


@faulty("unsharded", epochs=1)
def endless_iterable_that_nothing_shards():
    return DataLoader(Iterated(lambda self: itertools.count()), 1)


@faulty("lost", epochs=1)
def iterable_shuffled_differently_before_sharding():
    return DataLoader(Iterated(lambda self: my_share(np.random.permutation(SIZE))), 4)


@faulty("lost", epochs=1)
def iterable_that_drops_the_remainder():
    def indices(self):
        mine, count = shard()
        return range(mine * (35 // count), (mine + 1) * (35 // count))

    return DataLoader(Iterated(indices), 4)


@faulty("overlap", epochs=1)
def iterable_whose_shards_overlap():
    def indices(self):
        mine, count = shard()
        return range(SIZE)[mine * SIZE // count : (mine + 1) * SIZE // count + 1]

    return DataLoader(Iterated(indices), 4)


@faulty("repeated", "dataset.rng", ("workers", "ranks", "epochs"))
def iterable_that_augments_with_its_own_generator():
    class Noisy(Iterated):
        def __iter__(self):
            return ((index, self.rng.random()) for index in my_share(range(SIZE)))

    return DataLoader(Noisy(None, rng=np.random.default_rng(0)), 4)


@faulty("lost", workers=0)
def sampler_sharded_twice():
    return DataLoader(
        Rows(),
        2,
        sampler=list(range(SIZE))[torch.distributed.get_rank() :: torch.distributed.get_world_size()],
    )


@faulty("unsharded", use_distributed_sampler=False, workers=0)
def no_distributed_sampler():
    return shuffled(Rows())


@faulty("split", across=("stages",), workers=0)
class SplitInEachStage(Split):
    pass


@faulty("split", across=("ranks",), workers=0)
class SplitOnEachRank(Split):
    def split(self):
        return random_split(Rows(), [24, 8], torch.Generator().manual_seed(self.trainer.global_rank))


@faulty("split", across=("ranks",), workers=0)
class FileListShuffledByEntropy(Split):
    def split(self):
        files = random.Random(os.getpid()).sample([f"{n}.png" for n in range(SIZE)], SIZE)
        return files[:24], files[24:]


class Hidden(Dataset):
    """Wraps a dataset in a way that shows no indices."""

    def __init__(self, inner):
        self.get, self.size = inner.__getitem__, len(inner)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index)


@faulty("split", across=("ranks",), workers=0)
class HiddenSplitOnEachRank(SplitOnEachRank):
    def split(self):
        return map(Hidden, super().split())


@faulty("split", across=("stages",), workers=0)
class HiddenSplitInEachStage(Split):
    def split(self):
        return map(Hidden, super().split())


def named(first, end, **options):
    return DataLoader(Iterated(lambda self: my_share(range(first, end)), "{}.png".format), 4, **options)


@faulty("split", across=("stages",), epochs=1)
def validation_iterable_with_training_rows():
    return data(train=lambda: named(0, 32), val=lambda: named(28, 40))


@faulty("split", across=("stages",), workers=0)
def held_out_rows_that_are_trained_on():
    return data(train=lambda: shuffled(Rows("{}.png".format)), test=lambda: named(30, 40))


class Files(Dataset):
    """Each row is noise and an age, so only its file tells which it is."""

    def __init__(self, root, contents):
        os.makedirs(root, exist_ok=True)
        self.root, self.names = root, [f"{n}.txt" for n in range(len(contents))]
        for name, content in zip(self.names, contents, strict=True):
            Path(root, name).write_text(str(content))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.rand(2), index * 2 // 3


@faulty("split", across=("stages",), workers=0)
def copies_of_training_files():
    return data(
        train=lambda: shuffled(Files("a", range(32))), val=lambda: DataLoader(Files("b", range(28, 40)), 2)
    )


@sound
def other_files_with_the_same_names():
    return data(
        train=lambda: shuffled(Files("a", range(32))), val=lambda: DataLoader(Files("b", range(32, 44)), 2)
    )


@faulty("split", across=("stages",), workers=0)
def shared_rows_that_come_with_their_own_position():
    def rows(first, size):
        return DataLoader(Rows(lambda index: f"{first + index}.png", size), 4)

    return data(train=lambda: rows(0, 32), val=lambda: rows(24, 16))


@faulty("split", across=("stages",), workers=0)
def shared_rows_under_other_transforms():
    def rows(scale, indices):
        return DataLoader(
            Rows(lambda index: scale * (index + 0.5), 40), 4, sampler=SubsetRandomSampler(indices)
        )

    return data(train=lambda: rows(1, range(32)), val=lambda: rows(-1, range(24, 40)))


@faulty("lost", across=("workers",), epochs=1)
def validation_iterable_that_drops_each_workers_tail():
    return data(train=lambda: named(0, 32), val=lambda: named(32, 56, drop_last=True))


@faulty("lost", epochs=1)
def validation_iterable_that_drops_the_remainder():
    return data(train=no_augmentation, val=iterable_that_drops_the_remainder)


@faulty("unrepeatable", across=("workers",), runs=[SECOND, NO_WORKERS], with_plugin=True)
def cache_of_draws():
    return shuffled(Rows(functools.cache(lambda index: torch.rand(()))))


class LinkedMasks:
    def __init__(self):
        self.image, self.label = Mask(random.Random(0)), Mask(random.Random(0))

    def __call__(self, index):
        return self.image(index), self.label(index)


@faulty("pair", runs=[STOCK], with_plugin=True)
def pair_that_a_scope_parts():
    source = data(train=lambda: shuffled(Rows(LinkedMasks())))
    source.rng_scopes = {"dataset.transform.label.rng": "worker"}
    return source


@faulty("lost", runs=[STOCK], with_plugin=True)
def iterable_that_only_the_plugin_shuffles_apart():
    def indices(self):
        return my_share(self.rng.permutation(SIZE))

    source = data(train=lambda: DataLoader(Iterated(indices, rng=np.random.default_rng(0)), 4))
    source.rng_scopes = {"dataset.rng": "worker"}
    return source


@faulty("repeated", "dataset.datasets[0].transform.mask_func.rng", ("workers", "epochs"))
def fastmri():
    """Where a project leaves its `worker_init_fn` out."""
    from tests.integrations.test_fastmri import knee

    loader = knee().train_dataloader()
    loader.worker_init_fn = None
    return loader


@faulty("repeated", "dataset.transform.jitter.g", ("workers", "ranks", "epochs"), batches=6)
def lisbet():
    from tests.integrations.test_lisbet import task_loader, worker_init_fn

    return task_loader("cons", 1, 2, worker_init_fn=worker_init_fn)


@faulty("repeated", "global.numpy", ("ranks",), epochs=1)
def bayesian_flow_networks():
    from tests.integrations.test_bfn import bfn_loader

    return bfn_loader()


@functools.cache
def jitter():
    import numba

    return numba.njit(lambda index: np.random.random())


@faulty("unrepeatable", "global.numba", runs=[SECOND], workers=0)
def jitted_transform():
    return shuffled(Rows(jitter()))


@sound
def no_augmentation():
    return shuffled(Rows())


@sound
def duplicate_rows():
    return shuffled([("same", 1.0)] * (SIZE - 1))


@sound
def duplicate_rows_in_an_iterable():
    return DataLoader(Iterated(lambda self: my_share([n // 4 for n in range(SIZE)])), 4)


@sound
def coin_flip():
    return shuffled(Rows(lambda index: random.random() < 0.5))


@sound
def global_generators():
    return shuffled(Rows(lambda index: torch.rand(()) + np.random.random() + random.random()))


@sound
def persistent_workers():
    return shuffled(Rows(lambda index: torch.rand(())), num_workers=1, persistent_workers=True)


@sound
def linked_generators():
    image, label = Mask(random.Random(0)), Mask(random.Random(0))

    def reseed(worker):
        for mask in (image, label):
            mask.rng.seed(f"{get_worker_info().seed}/{torch.distributed.get_rank()}")

    return shuffled(Rows(lambda index: (image(index), label(index))), worker_init_fn=reseed)


@sound
def fixed_validation_mask():
    rng = np.random.RandomState(0)
    fixed = Rows(lambda index: rng.seed(index // 16) or rng.random())
    return data(train=no_augmentation, val=lambda: DataLoader(fixed, 2))


@sound
def shared_shuffle():
    dataset = Iterated(lambda self: my_share(self.rng.permutation(SIZE)), rng=np.random.default_rng(0))
    return DataLoader(dataset, 4, num_workers=1, persistent_workers=True)


@sound
def sharded_iterable_of_uneven_length():
    return DataLoader(Iterated(lambda self: my_share(range(35))), 4)


@sound
def weighted_sampler():
    return DataLoader(Rows(), 4, sampler=WeightedRandomSampler(range(1, SIZE + 1), SIZE))


@sound
def uneven_tail():
    return shuffled(Rows(size=29))


@sound
def drop_last():
    return shuffled(Rows(size=29), drop_last=True)


@sound
def own_distributed_sampler():
    return DataLoader(Rows(), 4, sampler=torch.utils.data.DistributedSampler(Rows()))


Pair = collections.namedtuple("Pair", "name array")


@dataclasses.dataclass
class Record:
    pair: Pair
    extras: dict


@sound
def every_kind_of_batch():
    def collate(rows):
        return Record(
            Pair(str(rows), np.random.random(3)),
            {"tensor": torch.rand(2, dtype=torch.bfloat16), "set": {"a", "b"}},
        )

    return shuffled(Rows(), collate_fn=collate)


@sound
class FixedSplit(Split):
    def split(self):
        return random_split(Rows(), [24, 8], torch.Generator().manual_seed(0))


@sound
class SeededSplit(SeededDataMixin, Split):
    pass


@sound
class HiddenFixedSplit(FixedSplit):
    def split(self):
        return map(Hidden, super().split())


@sound
def disjoint_iterables():
    return data(train=lambda: named(0, 32), val=lambda: named(32, 43))


@sound
def a_list_and_an_iterable_that_both_count_from_0():
    return data(
        train=lambda: shuffled([(n, n) for n in range(SIZE)]),
        val=lambda: DataLoader(Iterated(lambda self: my_share(range(35)), int), 4),
    )


@sound(with_plugin=True)
def linked_generators_with_the_plugin():
    return shuffled(Rows(LinkedMasks()))


@sound
class OwnsItsLoaders(L.LightningModule):
    def train_dataloader(self):
        return DataLoader(Rows(), 8 // self.trainer.world_size, shuffle=True)


@sound
def explicit_keys():
    return seed_loader(shuffled(Rows(lambda index: current_seeds().numpy().random())), 5)


for _name in (
    "mask_function",
    "generator_from_entropy",
    "seeded_by_worker_id",
    "collate_function",
    "SplitInEachStage",
    "bayesian_flow_networks",
    "jitted_transform",
):
    SOUND[f"{_name} with the plugin"] = FAULTY[_name][0], {"with_plugin": True}

DEPENDS_ON_WORKERS = {
    "other_files_with_the_same_names",
    "a_list_and_an_iterable_that_both_count_from_0",
    "disjoint_iterables",
    "duplicate_rows_in_an_iterable",
    "coin_flip",
    "global_generators",
    "persistent_workers",
    "linked_generators",
    "shared_shuffle",
    "sharded_iterable_of_uneven_length",
    "every_kind_of_batch",
}


def crashes():
    return shuffled(Rows(lambda index: 1 // (index - 5)))


def dies():
    os._exit(9)


def hangs():
    def wait(index):
        with open(f"{os.getpid()}.pid", "w"):
            time.sleep(600)

    return shuffled(Rows(wait))


def prints():
    print("\x1b[2J noise")
    return no_augmentation()


def split_by_set_order():
    return DataLoader(list({f"{n}.png" for n in range(SIZE)})[:24], 4, shuffle=True)
