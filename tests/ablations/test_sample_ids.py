"""With `sample_ids`, a row keeps its draws wherever it stands."""

import pickle
import random
import types
from pathlib import Path, PureWindowsPath

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, TensorDataset

from lightning_seeds import (
    SeedCallback,
    SeedError,
    SeedWarning,
    TraceCallback,
    current_seeds,
    diff,
    replay,
    seed_loader,
)
from lightning_seeds.tools.config import read_config
from tests.data import Named, Stream, all_distinct, file_of, row, rows_of, values_of
from tests.kit import Model, assert_continues, ddp, fit, on_ranks, trainer

IDS = {"sample_ids": "files"}


def draws(dataset, sample_ids="files", epoch=0, seed=1, stage="train", batch_size=4, **options):
    batches = DataLoader(dataset, batch_size, shuffle=True, **options)
    batches = seed_loader(batches, seed, sample_ids=sample_ids, stage=stage)
    batches.set_epoch(epoch)
    return {int(number): drawn for number, *drawn in rows_of(batches)}


def named(numbers=range(12), batch_size=4):
    return lambda: DataLoader(Named(numbers), batch_size, shuffle=True)


class Fold(Subset):
    pass


class Joined(ConcatDataset):
    pass


def arranged(rng, numbers, depth=3):
    """A dataset with just these rows, behind a drawn nest of subsets and concatenations."""
    numbers = rng.sample(numbers, len(numbers))
    kind = rng.choice([Subset, Fold, ConcatDataset, Joined]) if depth and len(numbers) > 1 else None
    if kind in (ConcatDataset, Joined):
        cut = rng.randrange(1, len(numbers))
        return kind([arranged(rng, part, depth - 1) for part in (numbers[:cut], numbers[cut:])])
    if kind:
        inner = arranged(rng, [*numbers, *rng.sample(range(100, 200), 3)], depth - 1)
        indices = [i for i in range(len(inner)) if int(inner[i][0]) in numbers]
        return kind(inner, rng.choice([list, np.array, torch.tensor])(indices))
    return Named(numbers)


@pytest.mark.parametrize("seed", range(25))
def test_rows_keep_their_draws_in_any_arrangement(seed):
    rng, whole = random.Random(seed), draws(Named(range(200)))
    numbers = rng.sample(range(90), rng.randint(2, 60))
    dataset = arranged(rng, numbers)
    found = draws(dataset, batch_size=rng.choice([1, 5, 32]), num_workers=2 * (seed % 10 == 0))
    assert found.keys() >= set(numbers) and found == {number: whole[number] for number in found}


def test_without_ids_added_rows_change_every_draw():
    before, after = draws(Named(range(80)), None), draws(Named(range(90)), None)
    assert not set(values_of(before.values())) & set(values_of(after.values()))


def test_draws_differ_by_id_generator_epoch_stage_and_seed():
    runs = [draws(Named(), **change) for change in ({}, {"epoch": 1}, {"stage": "val"}, {"seed": 2})]
    assert all_distinct(value for run in runs for drawn in run.values() for value in drawn)


def test_members_that_share_a_transform_draw_as_they_would_alone():
    first, second = Named(range(6)), Named(range(6, 12))
    first.other_name = second.transform
    assert draws(ConcatDataset([first, second]))[7] == draws(Named())[7]


def test_generators_that_were_seeded_alike_stay_in_step_in_each_member():
    class Paired(Named):
        def __getitem__(self, index):
            return row(self.numbers[index], [self.image.random(), self.label.random()])

    members, image, label = [Paired(range(3)), Paired(range(3, 6))], random.Random(5), random.Random(5)
    for member in members:
        member.image, member.label = image, label
    found = draws(ConcatDataset(members))
    assert all(a == b for a, b in found.values()) and all_distinct(a for a, _ in found.values())


def test_current_seeds_and_generators_with_no_seed_follow_the_id():
    class Explicit(Named):
        def __getitem__(self, index):
            return row(self.numbers[index], [current_seeds().seed(), np.random.default_rng().random()])

    whole = draws(Explicit())
    assert draws(Subset(Explicit(range(20, 0, -1)), [12, 15])) == {8: whole[8], 5: whole[5]}
    assert all_distinct(value for drawn in whole.values() for value in drawn)


@pytest.mark.parametrize(
    "column",
    [
        lambda files: list(map(Path, files)),
        lambda files: list(map(PureWindowsPath, files)),
        np.array,
        lambda files: dict(enumerate(files)),
        lambda files: pd.Series(files, index=range(11, -1, -1)),
    ],
)
def test_any_column_of_texts_or_paths(column):
    dataset = Named()
    dataset.table = types.SimpleNamespace(path=column(dataset.files))
    assert draws(dataset, "table.path") == draws(Named())


@pytest.mark.parametrize("column", [np.array, torch.tensor, tuple])
def test_any_column_of_integers(column):
    dataset = Named()
    dataset.ids = column(dataset.numbers)
    assert draws(dataset, "ids") == draws(Named(), "numbers") != draws(Named(), lambda d, i: str(i))


@pytest.mark.parametrize("kind", [np.arange, torch.arange, range])
def test_a_batch_sampler_may_give_any_sequence_of_indices(kind):
    batches = DataLoader(Named(range(400)), batch_sampler=[kind(300, 330), kind(330, 333)])
    found, whole = rows_of(seed_loader(batches, 1, **IDS)), draws(Named(range(400)))
    assert [list(drawn[1:]) for drawn in found] == [whole[number] for number in range(300, 333)]


def test_a_method_a_function_and_a_spawned_worker():
    spawned = draws(Named(), file_of, num_workers=1, multiprocessing_context="spawn")
    assert draws(Named(), "file_of") == spawned == draws(Named())


def test_it_reads_no_sample_and_only_a_few_ids_ahead():
    asked = []
    dataset = Named(range(10_000))
    dataset.transform = lambda: asked.append("sample") or [0.0]
    next(iter(seed_loader(DataLoader(dataset, 4), 1, sample_ids=lambda d, i: asked.append(i) or i)))
    assert asked.count("sample") == 4 and len(asked) < 30


def test_an_index_that_comes_twice_and_a_second_loader_draw_anew():
    loaders = [seed_loader(DataLoader(Named(), 2, sampler=[3, 3]), 1, name=n, **IDS) for n in (0, 1)]
    assert all_distinct(values_of(drawn for each in loaders for drawn in rows_of(each)))


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_that_share_an_id_share_their_draws_with_a_warning(workers):
    dataset = ConcatDataset([Named([1, 2]), Named([3, 1])])
    with pytest.warns(SeedWarning, match=r"samples 0 and 3 have the same id, 'images/1.png'"):
        found = rows_of(seed_loader(DataLoader(dataset, 4, num_workers=workers), 1, **IDS))
    assert found[0] == found[3]


def test_a_dataset_that_is_joined_to_itself_gets_the_warning_beyond_its_first_batch():
    with pytest.warns(SeedWarning, match="samples 0 and 12 have the same id.*To oversample, use a sampler"):
        rows_of(seed_loader(DataLoader(ConcatDataset([Named()] * 3), 4), 1, **IDS))


def test_a_function_that_reads_the_row_leaves_its_draws_alone():
    assert draws(Named(), lambda dataset, index: int(dataset[index][0])) == draws(Named(), "numbers")


@pytest.mark.parametrize(
    ("dataset", "sample_ids", "message"),
    [
        (Named, "file", "no attribute 'file'.*Did you mean 'files'.*pass a function"),
        (
            lambda: ConcatDataset([Named(), TensorDataset(torch.ones(3))]),
            "files",
            "Give TensorDataset a list",
        ),
        (Named, "size", "does not have one id for each of its 12 samples"),
        (Named, "loaded", "does not have one id for each"),
        (Named, lambda d, i: (i, i), r"gives a tuple for index 0: \(0, 0\).*string, a path or an integer"),
        (Named, lambda d, i: i / 2, "gives a float"),
        (Named, lambda d, i: i > 2, "gives a bool"),
        (Named, ["a.png"], "Pass the name of the dataset's attribute"),
        (Named, "", "Pass the name of the dataset's attribute"),
        (Stream, "files", "needs a DataLoader over a map-style dataset.*Leave sample_ids out"),
    ],
)
def test_bad_ids_are_refused_before_any_batch(dataset, sample_ids, message):
    with pytest.raises(SeedError, match=message):
        seed_loader(DataLoader(dataset()), 1, sample_ids=sample_ids)


def test_a_bad_id_further_on_is_refused_from_a_worker():
    with pytest.raises(SeedError, match="gives a NoneType for index 11"):
        draws(Named(), lambda d, i: None if i == 11 else i, num_workers=1)


def test_all_ranks_refuse_a_missing_attribute():
    errors = on_ranks(2, lambda: fit(named(), plugin={"sample_ids": "paths"}), errors=True)
    assert all(isinstance(error, SeedError) and "no attribute 'paths'" in str(error) for error in errors)


def test_a_trainer_on_two_ranks_with_a_lambda():
    runs = ddp(2, named(range(16), 2), named(range(50, 54)), plugin={"sample_ids": lambda d, i: d.files[i]})
    found = {int(number): drawn for run in runs for number, *drawn in run.rows(epoch=1)}
    assert {n: found[n] for n in range(12)} == draws(Named(), epoch=1)
    assert list(runs[0].rows("val")[0][1:]) == draws(Named(range(60)), stage="val")[runs[0].indices("val")[0]]


def test_ranks_that_each_hold_their_own_dataset_draw_apart_and_keep_their_draws():
    def of_rank(rank, numbers):
        batches = DataLoader(Named(numbers), 2)
        return rows_of(seed_loader(batches, 1, rank=rank, world_size=2, shard=False, **IDS))

    assert all_distinct(values_of(of_rank(0, range(4)) + of_rank(1, range(4))))
    assert of_rank(1, [9, 8, 0, 1])[2:] == of_rank(1, range(2))


def test_torchs_distributed_sampler_keeps_the_draws_of_one_device():
    batches = DataLoader(Named(), 2, sampler=DistributedSampler(range(12), 2, 1))
    found = rows_of(seed_loader(batches, 1, rank=1, world_size=2, **IDS))
    assert len(found) == 6 and all(list(drawn) == draws(Named())[number] for number, *drawn in found)


def test_repeated_augmentation_over_ranks_still_draws_apart():
    class Repeating(DistributedSampler):
        def __iter__(self):
            return iter(range(4))

    def of_rank(rank):
        batches = DataLoader(Named(), 2, sampler=Repeating(range(4), 2, rank))
        return rows_of(seed_loader(batches, 1, rank=rank, world_size=2, **IDS))

    assert all_distinct(values_of(of_rank(0) + of_rank(1)))


def test_a_loader_may_have_ids_of_its_own_under_a_trainer():
    def val():
        return seed_loader(DataLoader(Named(range(20, 24)), 4), 1, sample_ids="numbers", stage="val")

    run = fit(named(), val, plugin=IDS, max_epochs=1)
    assert list(run.rows("val")[0][1:]) == draws(Named(range(30)), "numbers", stage="val")[20]


def checkpointed(plugin, *callbacks):
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1)
    return fit(named(), plugin=plugin, callbacks=[saver, *callbacks])


@pytest.mark.parametrize("sample_ids", ["files", file_of])
def test_a_resume_is_exact(sample_ids):
    whole = checkpointed(plugin := {"sample_ids": sample_ids})
    assert_continues(whole, fit(named(), plugin=plugin, ckpt="step=4.ckpt"), 4)


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("files", None, "its sample_ids was 'files', and this run's is None"),
        (None, "files", "its sample_ids was None"),
        ("files", "numbers", "this run's is 'numbers'"),
        (lambda d, i: d.files[i], lambda d, i: d.numbers[i], "have other ids than before"),
    ],
)
def test_a_resume_under_other_ids_is_refused(before, after, message, step):
    checkpointed({"sample_ids": before})
    with pytest.raises(SeedError, match=message):
        fit(named(), plugin={"sample_ids": after}, ckpt=f"step={step}.ckpt")


def test_the_state_of_a_plain_loader():
    batches = seed_loader(named()(), 1, **IDS)
    rest = iter(batches)
    next(rest)
    again, state = seed_loader(named()(), 1, **IDS), batches.state_dict()
    again.load_state_dict(state)
    assert rows_of(pickle.loads(pickle.dumps(again))) == rows_of(again) == rows_of(rest)
    with pytest.raises(SeedError, match="its sample_ids was 'files'"):
        seed_loader(named()(), 1).load_state_dict(state)


@pytest.mark.parametrize("source", [{"checkpoint": "step=6.ckpt"}, {"trace": "trace"}])
def test_replay_knows_a_name_and_asks_for_a_function(source):
    expected = checkpointed(IDS, TraceCallback("trace")).steps()[4].rows
    assert rows_of([replay(named(), step=4, **source)[0].data]) == expected
    Path("step=6.ckpt").unlink()
    checkpointed({"sample_ids": file_of}, TraceCallback("trace"))
    with pytest.raises(SeedError, match=r"was a function. Pass it again: replay\(..., sample_ids"):
        replay(named(), step=4, **source)
    assert rows_of([replay(named(), step=4, sample_ids=file_of, **source)[0].data]) == expected


def test_replay_of_one_sample():
    [sample] = replay(named(range(5, 9)), seed=1, epoch=2, index=1, **IDS)
    assert sample.data[1:].tolist() == draws(Named(), epoch=2)[6]


def test_diff_names_the_setting():
    for name, plugin in (("a", IDS), ("b", True)):
        fit(named(), plugin=plugin, callbacks=[TraceCallback(name)])
    assert "Use the same sample_ids." in str(diff("a", "b"))


@pytest.mark.parametrize(("text", "expected"), [("files", "files"), ("tests.data.file_of", file_of)])
def test_in_a_config(text, expected):
    callback = f"{{class_path: lightning_seeds.SeedCallback, init_args: {{sample_ids: {text}}}}}"
    Path("config.yaml").write_text(f"trainer:\n  callbacks: [{callback}]\n")
    assert read_config("config.yaml").options.sample_ids == expected


def test_the_summary_repeats_it_and_claims_no_link(capsys):
    L.seed_everything(1)
    batches = DataLoader(Subset(Named(), [0, 1]), 2)
    trainer(False, [pickle.loads(pickle.dumps(SeedCallback(**IDS)))]).fit(Model(), batches)
    said = capsys.readouterr().out
    assert "SeedCallback(sample_ids='files')" in said and "in step with" not in said
