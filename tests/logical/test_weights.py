"""The same weights on any number of devices: to rounding, and with exact_weights bit for bit."""

import functools
import pickle
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch

from tests.kit import free_port, on_ranks, rank, seed_warnings, trainer
from tests.logical import workloads as W
from tests.logical.workloads import distance, exact, fingerprint, train
from tests.plugin.test_launchers import started

ROUNDING = 1e-4


def strategy_for(model, devices):
    return {"strategy": "ddp_find_unused_parameters_true"} if model is W.Experts and devices > 1 else {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        W.Transformer,
        W.BatchNorm,
        W.Checkpointed,
        W.Diffusion,
        W.Experts,
        W.Codebook,
        W.MaskedLanguage,
        W.Kornia,
    ],
)
def test_any_number_of_devices_gives_the_weights_of_the_logical_ranks(model):
    model().train_dataloader()  # imports its libraries once, before the ranks are forked

    def job(devices):
        run = functools.partial(train, model, **strategy_for(model, devices))
        sizes = [size for size in (4, 6) if size % devices == 0]
        found = {size: run(exact(size)) for size in sizes}
        return found | {"plain": run(True), "rounded": run({"logical_ranks": sizes[0]})}

    runs = {devices: on_ranks(devices, functools.partial(job, devices)) for devices in (1, 2, 3, 4)}
    for size in (4, 6):
        assert len({fingerprint(run[size]) for ranks in runs.values() for run in ranks if size in run}) == 1
    real = runs[4][0]["plain"]
    assert distance(runs[1][0][4], real) < ROUNDING
    assert distance(runs[3][0]["rounded"], runs[1][0][6]) < ROUNDING
    for devices in (1, 2):
        assert distance(runs[devices][0]["rounded"], real) < ROUNDING
        assert distance(runs[devices][0]["plain"], real) > 100 * ROUNDING
    if model is not W.Experts:  # few of its sums have more than two terms
        assert len({fingerprint(runs[devices][0]["rounded"]) for devices in (1, 2, 4)}) > 1


@pytest.mark.parametrize(
    "options",
    [{"accumulate_grad_batches": 3}, {"precision": "bf16-mixed"}, {"precision": "bf16-true"}],
    ids=lambda options: str(*options.values()),
)
def test_bits_are_equal_under(options):
    job = functools.partial(train, W.BatchNorm, exact(4), **options)
    one, (two, _) = job(), on_ranks(2, job)
    assert fingerprint(one) == fingerprint(two)
    if "precision" not in options:
        assert distance(one, on_ranks(4, lambda: train(W.BatchNorm, True, **options))[0]) < ROUNDING


def test_bits_are_equal_under_a_loss_scaler():
    def job():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
        precision = L.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return fingerprint(train(W.Checkpointed, exact(4), plugins=[precision])), scaler.get_scale()

    assert on_ranks(2, job) == [one := job()] * 2
    assert one[1] < 2.0**20  # some steps overflowed, and were left out


def test_a_static_graph_is_no_obstacle():
    def job():
        plugins = ({"logical_ranks": 4}, exact(4))
        return [
            train(W.Transformer, p, strategy=L.strategies.DDPStrategy(static_graph=True)) for p in plugins
        ]

    (rounded, bitwise), one = on_ranks(2, job)[0], train(W.Transformer, exact(4))
    assert fingerprint(bitwise) == fingerprint(one) and distance(rounded, one) < ROUNDING


class Sharded(W.Transformer):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        self.whole = torch.cat([weight.full_tensor().flatten() for weight in self.parameters()]).detach()


def test_a_sharded_model_agrees_to_rounding():
    pytest.importorskip("torch", minversion="2.6")

    def job():
        L.seed_everything(1, verbose=False)
        strategy = L.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        trainer({"logical_ranks": 4}, strategy=strategy).fit(module := Sharded())
        return module.whole.numpy()

    L.seed_everything(1, verbose=False)
    trainer({"logical_ranks": 4}).fit(module := W.Transformer())
    whole = torch.cat([weight.flatten() for weight in module.parameters()]).detach().numpy()
    assert abs(on_ranks(2, job)[0] - whole).max() < ROUNDING


class TwiceAStep(W.Checkpointed):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.01, max_iter=2, tolerance_change=0)


def test_an_optimizer_that_calls_its_closure_twice():
    one = train(TwiceAStep, exact(2), max_epochs=1)
    real, bitwise = on_ranks(2, lambda: [train(TwiceAStep, p, max_epochs=1) for p in (True, exact(2))])[0]
    assert fingerprint(one) == fingerprint(bitwise) and distance(one, real) < ROUNDING


def saver(step):
    return L.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=step, save_top_k=-1)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3), (3, 2)])
def test_a_resume_within_an_epoch_may_change_the_devices(before, after):
    whole = on_ranks(before, lambda: train(W.Diffusion, exact(6), callbacks=[saver(4)]))[0]
    resumed = on_ranks(after, lambda: train(W.Diffusion, exact(6), "saved/step=4.ckpt"))
    assert {fingerprint(run) for run in resumed} == {fingerprint(whole)}


class SavesAtBatch(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 2):
            trainer.save_checkpoint("within.ckpt")


def test_a_resume_within_an_accumulation_may_change_the_devices():
    run = functools.partial(train, W.BatchNorm, exact(4), accumulate_grad_batches=2)
    whole = on_ranks(2, lambda: run(callbacks=[SavesAtBatch()]))[0]
    assert fingerprint(run("within.ckpt")) == fingerprint(whole)


def test_a_checkpoint_of_real_ranks_goes_on_under_logical_ones():
    whole = on_ranks(4, lambda: train(W.Transformer, True, callbacks=[saver(2)]))[0]
    assert distance(train(W.Transformer, {"logical_ranks": 4}, "saved/step=2.ckpt"), whole) < ROUNDING
    with pytest.raises(ValueError, match=r"pass SeedCallback\(logical_ranks=4\)"):
        train(W.Transformer, True, "saved/step=2.ckpt")


def test_exact_weights_alone_cures_the_drift_of_a_resume_on_three_ranks():
    def job():
        outcomes = []
        for plugin in ({"exact_weights": True}, True):
            with seed_warnings() as said:
                whole = train(W.Transformer, plugin, callbacks=[saver(4)], default_root_dir=".")
                resumed = train(W.Transformer, plugin, f"saved/step=4{'-v1' * (plugin is True)}.ckpt")
            outcomes.append((fingerprint(whole) == fingerprint(resumed), len(said)))
        return outcomes

    assert on_ranks(3, job)[0] == [(True, 0), (False, 1)]


@pytest.mark.slow
def test_two_nodes_give_the_bits_of_one_device():
    torchrun = ["torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    script = ["-m", "tests.logical.job"]
    with started(*torchrun, "--node-rank=0", *script) as a, started(*torchrun, "--node-rank=1", *script) as b:
        assert (a.wait(240), b.wait(240)) == (0, 0)
    nodes = {fingerprint(pickle.loads(Path(f"{node}.pickle").read_bytes())) for node in (0, 1)}
    assert nodes == {fingerprint(train(W.BatchNorm, exact(4)))}


def test_the_threads_of_the_launcher_do_not_matter():
    class Threads(W.BatchNorm):
        def on_train_start(self):
            seen.append(torch.get_num_threads())

    def job():
        torch.set_num_threads(2)
        train(Threads, exact(2), strategy="auto", devices=1) if not rank() else None
        return [*seen, torch.get_num_threads()]

    seen = []
    assert on_ranks(2, job)[0] == [1, 2]
