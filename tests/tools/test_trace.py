"""Traces of real runs, and what `diff` says of them."""

import collections
import errno
import fcntl
import functools
import itertools
import json
import math
import os
import random
import resource
import shlex
import shutil
import signal
import tracemalloc
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_seeds import SeedError, SeedWarning, TraceCallback, diff, replay
from lightning_seeds.tools.cli import main
from lightning_seeds.tools.trace.digests import data_of
from tests.data import Draws
from tests.kit import ROOT, Model, ddp, fit, in_processes, loader, on_ranks, seed_warnings, trainer
from tests.plugin.test_resume import VAL, SaveEverywhere, cycling

GOLDEN = ROOT / "tests" / "fixtures" / "trace_v1"
CKPT, LAST = "all/03-batch_end.ckpt", "all/08-epoch_end.ckpt"


class Records(Dataset):
    """`spoiled` are the indices whose image is another."""

    def __init__(self, spoiled=()):
        self.spoiled = spoiled

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"image": torch.rand(3) + (index in self.spoiled), "label": index % 3, "name": f"{index}.png"}


class Stream(IterableDataset):
    def __init__(self, spoiled=(), order=range(16)):
        self.records, self.order = Records(spoiled), order

    def __iter__(self):
        return map(self.records.__getitem__, self.order)


class Data(L.LightningDataModule):
    def __init__(self, spoiled=(), batch_size=4, workers=0):
        super().__init__()
        self.spoiled, self.batch_size, self.workers = spoiled, batch_size, workers

    def train_dataloader(self):
        return DataLoader(Records(self.spoiled), self.batch_size, shuffle=True, num_workers=self.workers)


class Net(L.LightningModule):
    def __init__(self, lr=0.1, dropout=0.0, shift=0.0, shift_from=0):
        super().__init__()
        self.layer, self.lr, self.dropout = torch.nn.Linear(3, 8), lr, dropout
        self.shift, self.shift_from, self.seen, self.hooks = shift, shift_from, [], []

    def loss(self, batch):
        return torch.nn.functional.dropout(self.layer(batch["image"]), self.dropout).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + self.shift * (self.global_step >= self.shift_from)
        self.seen.append((batch["name"], loss.item(), {k: v.clone() for k, v in self.state_dict().items()}))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def traced(folder, data=(), model=(), ranks=1, every=(), callbacks=(), **options):
    options.setdefault("datamodule", None if "train" in options else lambda: Data(**dict(data)))
    tracer = TraceCallback(folder, **dict(every))
    return ddp(ranks, model=lambda: Net(**dict(model)), callbacks=[tracer, *callbacks], **options)[0]


@pytest.mark.parametrize("plugin", [True, False])
def test_equal_runs(plugin):
    for folder in "ab":
        traced(folder, model={"dropout": 0.5}, plugin=plugin)
    result = diff("a", "b")
    assert (result.equal, result.step, result.cause, result.indices) == (True, None, None, [])
    assert str(result) == "The runs are equal in steps 0 to 7."


@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("train", [loader(seed=0), loader(seed=0, num_workers=2, persistent_workers=True)])
def test_it_changes_no_draw(plugin, train):
    def run(*callbacks):
        def model():
            module = Model()
            module.generator.manual_seed(0)
            return module

        return fit(train, loader(4, 2, 0, False), model=model, plugin=plugin, callbacks=callbacks)

    assert run(TraceCallback("a")) == run()


@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_other_values_are_named_by_index_and_field(plugin, workers):
    names = [names for names, _, _ in traced("a", {"workers": workers}, plugin=plugin).seen]
    traced(
        "b", {"workers": workers, "spoiled": [index := int(names[2][1].removesuffix(".png"))]}, plugin=plugin
    )
    result = diff("a", "b")
    assert (result.step, result.cause, result.indices, result.fields) == (
        2,
        "data",
        [index],
        ["batch[image]"],
    )
    assert result.loss[0] != result.loss[1] and "apart" in str(result)


@pytest.mark.parametrize(
    ("change", "step", "cause", "fix"),
    [
        ({"seed": 2}, 0, "order", "same seed"),
        ({"plugin": {"streams": {"augment": 5}}}, 0, "data", "same streams"),
        ({"plugin": {"streams": {"model": 5}}}, 0, "draws", "same streams"),
        ({"seed": 2, "plugin": {"seed": 1}}, 0, "weights", "before you build the model"),
        ({"model": {"dropout": 0.5, "lr": 0.2}}, 0, "weights", "same optimizer0.lr"),
        ({"model": {"dropout": 0.5, "shift": 1e-3, "shift_from": 5}}, 5, "weights", "code has changed"),
        ({"plugin": False}, 0, "order", "Add SeedCallback"),
    ],
)
def test_each_cause(change, step, cause, fix):
    traced("a", model={"dropout": 0.5})
    traced("b", **{"model": {"dropout": 0.5}, **change})
    result = diff("a", "b")
    assert (result.equal, result.step, result.cause) == (False, step, cause) and fix in result.fix
    assert result.generators == ["model.global.torch"] * (cause == "draws")


def test_a_generator_that_the_model_never_draws_from_is_no_cause():
    traced("a")
    traced("b", plugin={"streams": {"model": 5}})
    assert diff("a", "b").equal and "streams" in diff("a", "b").settings


@pytest.mark.parametrize(
    "layout",
    [
        {"data": {"workers": 2}},
        {"data": {"batch_size": 2}, "ranks": 2},
        {"data": {"batch_size": 1}, "accumulate_grad_batches": 4},
    ],
    ids=["workers", "ranks", "accumulation"],
)
def test_other_layouts_compare_by_step_and_sample(layout):
    names = traced("a", model={"lr": 0.0}).seen[3][0]
    traced("b", model={"lr": 0.0}, **layout)
    assert diff("a", "b").equal, diff("a", "b")
    index = int(names[3].removesuffix(".png"))
    traced("c", model={"lr": 0.0}, **{**layout, "data": {**layout["data"], "spoiled": [index]}})
    result = diff("c", "a")
    assert (result.step, result.cause, result.indices, result.fields) == (
        3,
        "data",
        [index],
        ["batch[image]"],
    )


def test_dropout_under_another_world_size_is_explained():
    traced("a", model={"dropout": 0.5})
    traced("b", {"batch_size": 2}, {"dropout": 0.5}, ranks=2)
    result = diff("a", "b")
    assert result.cause == "draws" and "world_size" in result.fix and result.settings["world_size"] == (1, 2)


@pytest.mark.parametrize(
    ("stream", "step", "cause"),
    [(Stream([9]), 2, "data"), (Stream(order=[*range(4), *range(15, 3, -1)]), 1, "order")],
)
def test_an_iterable_dataset_has_no_indices(stream, step, cause):
    traced("a", train=lambda: DataLoader(Stream(), 4))
    traced("b", train=lambda: DataLoader(stream, 4))
    result = diff("a", "b")
    assert (result.step, result.cause, result.replay) == (step, cause, None)


def test_several_loaders():
    def train():
        return {**cycling(), "short": DataLoader(Draws(7, offset=1), 4, shuffle=True)}

    fit(cycling, VAL, callbacks=[TraceCallback("a")])
    fit(train, VAL, callbacks=[TraceCallback("b")])
    assert (diff("a", "b").cause, diff("a", "b").loader) == ("data", "short")


def test_the_costly_digests_can_be_rarer():
    traced("a", every={"data_every": 4, "weights_every": 4})
    traced("b", model={"lr": 0.2}, every={"weights_every": 3})
    traced("c")
    assert diff("a", "c").equal and diff("a", "b").step == 0
    assert Path("a/rank0.jsonl").read_text().count('"samples"') == 2


class Kill(L.Callback):
    def on_train_batch_start(self, host, *args):
        if host.global_step == 6:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_trace_survives_a_kill_and_goes_on_after_the_resume(accumulate):
    options = {"model": {"dropout": 0.5}, "accumulate_grad_batches": accumulate, "max_epochs": 4}
    traced("a", **options)
    if (child := os.fork()) == 0:
        try:
            traced("b", callbacks=[SaveEverywhere(), Kill()], **options)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    with open("b/rank0.jsonl", "a") as file:
        file.write('{"step":6,"epo')
    result = diff("a", "b")
    assert (result.equal, result.step, result.cause) == (False, 6, None) and "cut short" in str(result)
    assert diff("b", "b").equal and "cut short" in diff("b", "b").summary
    traced("b", ckpt=CKPT, **options)
    assert str(diff("a", "b")).startswith("The runs are equal") and not diff("a", "b").notes


def test_a_run_that_fails_at_once_does_not_pass_for_the_folders_earlier_one():
    traced("a"), traced("b")
    with pytest.raises(ZeroDivisionError):
        fit(loader(collate_fn=lambda rows: 1 // 0), callbacks=[TraceCallback("b")])
    assert not diff("a", "b").equal


def test_the_last_weights_are_compared_however_rare_their_digests():
    last_step = L.callbacks.LambdaCallback(
        on_train_batch_end=lambda host, module, *_: host.global_step == 8 and module.layer.bias.data.zero_()
    )
    traced("a", every={"weights_every": 5})
    traced("b", every={"weights_every": 5}, callbacks=[last_step])
    assert (diff("a", "b").step, diff("a", "b").cause) == (7, "weights")


def test_a_hook_that_peeks_at_the_loader_moves_no_index():
    peek = L.callbacks.LambdaCallback(on_train_batch_end=lambda host, *_: next(iter(host.train_dataloader)))
    traced("a", train=lambda: DataLoader(Records(), 4), plugin=False, callbacks=[peek])
    traced("b", train=lambda: DataLoader(Records([9]), 4), plugin=False, callbacks=[peek])
    assert diff("a", "b").indices == [9]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (n * torch.eye(3)).to_sparse(),
        lambda n: (n * torch.eye(3)).to_sparse_csr(),
        lambda n: torch.full((3, 4), n)[:, -1],
        lambda n: np.array([(n, "a")] * 3, dtype=[("a", int), ("b", object)]),
        lambda n: (tuple(torch.full((3, 2, 2), n) for _ in range(3)), ({"boxes": torch.ones(3, 4)},) * 3),
    ],
    ids=["sparse", "compressed", "a column", "records", "detection"],
)
def test_unusual_batches_are_read_by_sample(make):
    first, second = (data_of(make(n), [0, 1, 2]) for n in (1, 2))
    assert not (first.unread or first.whole) and not set(first.samples.split()) & set(second.samples.split())
    assert data_of(torch.ones(1, 4)[:, -1], [0]).samples == data_of(torch.ones(1), [0]).samples


def test_an_empty_trace_is_not_equal():
    traced("a", limit_train_batches=0)
    assert not diff("a", "a").equal and "empty" in diff("a", "a").summary


def test_the_command(capsys):
    traced("run a")
    traced("b", {"spoiled": range(16)})
    assert main(["diff", "b", "b"]) == 0 and "equal" in capsys.readouterr().out
    assert main(["diff", "run a", "b", "--json", "--plot", "loss.png"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["cause"] == "data" and Path("loss.png").read_bytes().startswith(b"\x89PNG")
    assert main(shlex.split(result["replay"])[1:]) == 0 and "epoch 0, batch 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no trace in"),
        (lambda path: path.write_text("hello"), "damaged in line 1"),
        (lambda path: path.write_text(path.read_text().replace('"trace":1', '"trace":2')), "Upgrade"),
        (
            lambda path: path.write_text(path.read_text().replace('"epoch":0', '"epoch"0', 1)),
            "damaged in line 2",
        ),
        (lambda path: path.write_text(path.read_text().replace('"batches"', '"other"')), "damaged in line 2"),
        (
            lambda path: path.write_text(path.read_text().replace('"ranks":1', '"ranks":2')),
            "rank1.jsonl is missing",
        ),
        (lambda path: path.write_text(path.read_text().partition("\n")[2]), "lacks its first line"),
        (lambda path: path.write_text(path.read_text(), "utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_trace_gets_one_line_and_status_2(damage, message, capsys):
    traced("a")
    damage(Path("a/rank0.jsonl"))
    assert main(["diff", "a", "a"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_trace_that_git_has_given_other_line_ends_reads_the_same():
    traced("a")
    Path("b").mkdir()
    Path("b/rank0.jsonl").write_bytes(
        b"\xef\xbb\xbf" + Path("a/rank0.jsonl").read_bytes().replace(b"\n", b"\r\n")
    )
    assert diff("a", "b").equal


def test_a_folder_that_cannot_be_written_is_refused_on_all_ranks():
    Path("file").touch()
    errors = on_ranks(2, lambda: fit(callbacks=[TraceCallback("file/a")]), errors=True)
    assert all(isinstance(error, SeedError) and "cannot write" in str(error) for error in errors)


class Exact(Net):
    """Whole numbers, so that its trace is the same on any machine."""

    def __init__(self):
        super().__init__(lr=1.0)
        torch.nn.init.ones_(self.layer.weight), torch.nn.init.zeros_(self.layer.bias)

    def loss(self, batch):
        return (self.layer((batch["image"] * 8).floor()) * torch.randint(3, (8,))).sum()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.stat().st_size}


def at_step(step, action):
    return L.callbacks.LambdaCallback(
        on_train_batch_start=lambda host, *_: host.global_step == step and action()
    )


def refusals(ranks, folder, **options):
    """What each rank's run raises. The folder must stay as it is."""
    before = contents(folder)
    options = {"model": Net, "datamodule": lambda: Data(batch_size=4 // ranks), **options}
    errors = in_processes(ranks, lambda: fit(callbacks=[TraceCallback(folder)], **options), errors=True)
    assert all(isinstance(error, SeedError) for error in errors) and contents(folder) == before
    return [str(error) for error in errors]


def test_a_folder_in_use_is_refused_on_all_ranks_and_in_the_same_process():
    said, model = [], Net()

    def intrude():
        diff("a", "b")  # some kinds of lock are lost when their process closes the file anywhere
        said.extend(refusals(2, "b"))
        with pytest.raises(SeedError, match="still recording"):
            trainer(False, [TraceCallback("b")]).fit(model, Data())

    traced("a")
    traced("b", callbacks=[at_step(2, intrude)])
    assert ["still recording" in text for text in said] == [True, True] and os.listdir("b") == ["rank0.jsonl"]
    assert str(diff("a", "b")) == "The runs are equal in steps 0 to 7."


def test_without_locks_a_run_records_and_diff_refuses_a_mix(monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    traced("a"), traced("a")
    traced("b", callbacks=[at_step(2, lambda: in_processes(1, lambda: traced("b", seed=2)))])
    assert diff("a", "a").equal
    with pytest.raises(SeedError, match="two runs write at once"):
        diff("a", "b")


def test_a_worker_that_outlives_its_killed_run_does_not_hold_the_folder():
    wait, release = os.pipe()

    def die():
        ready, tell = os.pipe()
        if os.fork() == 0:
            os.close(release), os.write(tell, b"x"), os.read(wait, 1), os._exit(0)
        os.read(ready, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            traced("a", callbacks=[at_step(2, die)])
        finally:
            os._exit(1)
    try:
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        traced("a")
    finally:
        os.close(wait), os.close(release)
    assert str(diff("a", "a")) == "The runs are equal in steps 0 to 7."


@pytest.mark.parametrize(
    ("ours", "theirs", "ranks"),
    [({}, {"model": {"lr": 0.2}}, 2), ({"plugin": False}, {"plugin": False, "seed": 2}, 1)],
    ids=["another rate", "stock"],
)
def test_a_resume_into_another_runs_folder_is_refused(ours, theirs, ranks):
    traced("a", callbacks=[SaveEverywhere()], **ours)
    traced("b", **theirs)
    assert all("of another run" in text for text in refusals(ranks, "b", ckpt=CKPT, **ours))
    before = contents("b")
    traced("b", ckpt=LAST, **ours)  # it has no step left
    assert contents("b") == before
    traced("b", **ours)  # a new run takes the place of all
    assert str(diff("a", "b")) == "The runs are equal in steps 0 to 7."


def test_a_checkpoint_or_a_trace_that_does_not_name_its_run_is_judged_by_the_seed():
    shutil.copytree(GOLDEN, "old")
    traced("new", seed=2)
    fit(datamodule=Data, model=Exact, callbacks=[SaveEverywhere()])
    assert "of another run" in refusals(1, "new", ckpt=CKPT)[0]
    fit(datamodule=Data, model=Exact, callbacks=[TraceCallback("old")], ckpt=CKPT)
    assert str(diff(GOLDEN, "old")).startswith("The runs are equal in steps 0 to 7.")
    shutil.copytree(GOLDEN, "other")
    fit(datamodule=Data, model=Exact, callbacks=[SaveEverywhere()], seed=2)
    assert "of another run" in refusals(1, "other", ckpt=CKPT, seed=2)[0]


def test_a_run_goes_on_in_its_folder_on_other_devices_and_in_a_further_fit():
    traced("a", model={"lr": 0.0}, max_epochs=3)
    traced("b", model={"lr": 0.0}, callbacks=[SaveEverywhere()])

    def job():
        L.seed_everything(1, verbose=False)
        host, model = trainer(callbacks=[TraceCallback("b")]), Net(lr=0.0)
        host.fit(model, Data(batch_size=2), ckpt_path=CKPT)
        host.fit_loop.max_epochs = 3
        host.fit(model, Data(batch_size=2))

    on_ranks(2, job)
    assert str(diff("a", "b")).startswith("The runs are equal in steps 0 to 11.\n")


def test_a_file_that_is_no_trace_is_left_alone_and_a_damaged_trace_can_be_recorded_again():
    Path("a").mkdir()
    Path("a/rank0.jsonl").write_text('{"loss": 0.5}\n')
    assert "is not a trace" in refusals(1, "a")[0]
    Path("a/rank0.jsonl").write_bytes((GOLDEN / "rank0.jsonl").read_bytes() + b"\0\xff\n")
    traced("a")
    assert diff("a", "a").equal


def with_room_for(size, folder, full=(0,), **options):
    """A run whose files cannot grow beyond `size` on the ranks that are `full`. The last write is partial."""

    def limit(soft):
        if int(os.environ["LOCAL_RANK"]) in full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, resource.RLIM_INFINITY))

    limit(size)
    with seed_warnings() as said:
        run = fit(model=Net, datamodule=Data, callbacks=[TraceCallback(folder)], **options)
    limit(resource.RLIM_INFINITY)
    return run.weights, said


@pytest.mark.parametrize("full", [(1,), (0, 1)])
def test_a_full_disk_stops_the_trace_with_a_warning_and_not_the_training(full):
    whole = traced("a", ranks=2)
    size = len(b"".join(Path("a/rank1.jsonl").read_bytes().splitlines(keepends=True)[:3])) + 50
    weights, said = zip(*on_ranks(2, lambda: with_room_for(size, "b", full)), strict=True)
    assert weights == (whole.weights,) * 2 and "stops here" in said[1][0]
    assert list(map(len, said)) == [0 in full, 1]
    result = diff("a", "b")
    assert (result.step, result.cause) == (2, None) and "cut short" in str(result)


def test_an_earlier_run_does_not_pass_for_one_that_had_no_room(monkeypatch):
    traced("a"), traced("b")
    [(_, said)] = in_processes(1, lambda: with_room_for(10, "b"))
    assert len(said) == 1 and not diff("a", "b").equal

    def mkdir(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", mkdir)
    with pytest.warns(SeedWarning, match="No space left"):
        assert len(traced("c").seen) == 8


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**30,
    10**400,
    0.5,
    math.nan,
    math.inf,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [None],
    {},
]
ODD += [{"x": {}}, {"x": 1}, ["x", 1], json.loads("[" * 400 + "]" * 400)]


def places(value):
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(member) if isinstance(member, (dict, list)) else ()


def damaged(content, rng):
    """The file with one value, line or stretch of bytes changed."""
    lines, at = content.splitlines(keepends=True), rng.randrange(len(content))
    line = rng.choice([0, 1, rng.randrange(len(lines))])
    if (kind := rng.random()) < 0.1:
        return (
            content[:at] + rng.choice([b"", rng.randbytes(2), b"[" * 5000]) + content[at + rng.randrange(9) :]
        )
    if kind < 0.2:
        lines[line : line + 1] = rng.sample(lines, rng.randrange(3))
    else:
        holder, key = rng.choice(list(places(entry := json.loads(lines[line]))))
        holder[key] = rng.choice(ODD)
        if kind < 0.3:
            del holder[key]
        lines[line] = json.dumps(entry).encode() + b"\n"
    return b"".join(lines)


def test_property_a_damaged_trace_gets_a_result_or_a_seed_error():
    traced("a", {"batch_size": 1}, {"dropout": 0.5}, plugin={"logical_ranks": 2}, accumulate_grad_batches=2)
    traced("other", {"spoiled": range(16)})
    files, outcomes = contents("a"), collections.Counter()

    def report(*folders):
        result = diff(*folders)
        return str(result), json.dumps(result.to_dict()), dict(result.losses)

    calls = [lambda: replay(Data(batch_size=1), trace="b", step=0)]
    calls += [functools.partial(report, *pair) for pair in (("b", "a"), ("b", "other"), ("other", "b"))]
    for seed in range(int(os.environ.get("TRACE_EDITS", 300))):
        rng = random.Random(seed)
        shutil.copytree("a", "b", dirs_exist_ok=True)
        name = rng.choice(["rank0.jsonl", *sorted(files)])
        Path("b", name).write_bytes(damaged(files[name], rng))
        for call in calls:
            try:
                with seed_warnings():
                    call()
                outcomes["result"] += 1
            except SeedError:
                outcomes["refusal"] += 1
            except Exception as error:
                raise AssertionError(f"Edit {seed} raises {error!r}") from error
    assert min(outcomes["result"], outcomes["refusal"]) > 200


def lengthen(source, folder, steps):
    """Write a trace of `steps` that repeats those of `source`."""
    Path(folder).mkdir()
    for path in Path(source).iterdir():
        start, *lines, end = path.read_text().splitlines(keepends=True)
        rests = itertools.cycle(line.partition(",")[2] for line in lines)
        with Path(folder, path.name).open("w") as file:
            file.writelines([start, *(f'{{"step":{step},{next(rests)}' for step in range(steps)), end])


def test_a_long_trace_takes_no_more_memory_and_still_has_its_losses():
    losses, peaks = [loss for _, loss, _ in traced("a").seen], []
    for steps in (1100, 4400):
        lengthen("a", folder := str(steps), steps)
        tracemalloc.start()
        result = diff(folder, "a")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    short = diff("a", "a")
    traced("a", seed=2)
    assert peaks[1] < 1.1 * peaks[0] and (result.step, result.cause) == (8, None)
    assert short.losses == {step: (loss, loss) for step, loss in enumerate(losses)}
    assert (len(result.losses), result.losses[7], result.losses[4399]) == (
        4400,
        (losses[7],) * 2,
        (losses[7], None),
    )


def test_a_committed_trace_is_a_golden_file():
    fit(datamodule=Data, model=Exact, callbacks=[TraceCallback("new")])
    assert diff(GOLDEN, "new").equal, diff(GOLDEN, "new")
    fit(datamodule=lambda: Data([5]), model=Exact, callbacks=[TraceCallback("other")])
    assert diff(GOLDEN, "other").indices == [5]


@pytest.mark.parametrize("seed", range(20))
def test_property_any_changed_element_shows_in_its_sample_and_field_alone(seed):
    rng, size = random.Random(seed), random.Random(seed).randint(1, 5)
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
    arrays = [torch.zeros(size, 7, 3, dtype=dtype).transpose(1, 2), np.zeros((size, 2)), torch.zeros(size)]
    batch, indices = {"pair": arrays[:2], "last": arrays[2], "text": ["a"] * size}, list(range(size))
    before, which, row = data_of(batch, indices), rng.randrange(3), rng.randrange(size)
    arrays[which][(row, *(rng.randrange(n) for n in arrays[which].shape[1:]))] = 1
    after = data_of(batch, indices)
    assert [a != b for a, b in zip(before.samples.split(), after.samples.split(), strict=True)] == [
        n == row for n in indices
    ]
    assert [a != b for a, b in zip(before.fields.values(), after.fields.values(), strict=True)] == [
        n == which for n in range(4)
    ]


def test_replay_takes_all_from_a_trace_and_checks_its_batch():
    names = traced("a", {"batch_size": 2}, ranks=2, accumulate_grad_batches=2).seen
    batches = replay(Data(batch_size=2), trace="a", step=3)
    assert [batch.data["name"] for batch in batches] == [names[6][0], names[7][0]]
    with pytest.raises(SeedError, match=r"other values in batch\[image\]"):
        replay(Data(range(16), 2), trace="a", step=3, rank=1)
    with pytest.raises(SeedError, match="other samples"):
        replay(Data(batch_size=2), trace="a", step=3, seed=2)
    with pytest.raises(SeedError, match="steps 0 to 3"):
        replay(Data(batch_size=2), trace="a", step=4)


def test_a_steps_loss_can_be_computed_again():
    options = {"datamodule": lambda: Data(batch_size=2), "model": lambda: Net(dropout=0.5)}
    for rank, run in enumerate(ddp(2, callbacks=[TraceCallback("a")], **options)):
        _, loss, weights = run.seen[5]
        (model := Net(dropout=0.5)).load_state_dict(weights)
        [batch], state = replay(Data(batch_size=2), trace="a", step=5, rank=rank), torch.get_rng_state()
        with batch.model_seeds(model):
            assert model.loss(batch.data).item() == loss
        assert torch.equal(state, torch.get_rng_state()) and model.loss(batch.data).item() != loss
