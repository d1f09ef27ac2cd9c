"""Other libraries' loaders and loggers."""

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import RandomSampler

from tests.data import all_distinct, row
from tests.integrations.test_meaning import lit
from tests.kit import Model, assert_continues, ddp, fit, global_steps
from tests.plugin.test_resume import SaveEverywhere, failures_from_every_checkpoint

pytestmark = pytest.mark.slow


def pyg(kind, batch_size, **options):
    from torch_geometric.data import Data
    from torch_geometric.loader import LinkLoader, NodeLoader
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    none = torch.zeros(0, dtype=torch.long)

    class NoNeighbours(BaseSampler):
        def sample_from_nodes(self, index):
            return SamplerOutput(index.node, none, none, None, metadata=(index.input_id, None))

        def sample_from_edges(self, index, neg_sampling=None):
            pairs = torch.stack([index.row, index.col])
            return SamplerOutput(index.row, none, none, None, metadata=(index.input_id, pairs, None, None))

    ring = torch.arange(16)
    graph = Data(x=ring.double()[:, None], edge_index=torch.stack([ring, ring.roll(1)]))
    cls = NodeLoader if kind == "nodes" else LinkLoader
    return cls(graph, NoNeighbours(), batch_size=batch_size, shuffle=True, **options)


class Graphs(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch.x.repeat(1, 2), batch_idx)


@pytest.mark.parametrize("kind", ["nodes", "links"])
def test_pygs_loaders_are_dealt_out_and_resume(kind):
    a, b = runs = ddp(2, lambda: pyg(kind, 2, num_workers=1), model=Graphs)
    assert sorted(a.indices(epoch=1) + b.indices(epoch=1)) == list(range(16))
    assert global_steps(runs) == global_steps([fit(lambda: pyg(kind, 4), model=Graphs)])
    assert failures_from_every_checkpoint(
        pattern="*batch_end*", train=lambda: pyg(kind, 4), model=Graphs
    ) == [[]]


LOADED = []


def noted(index):
    LOADED.append(index)
    return row(index, [0])


def litdata_loader(kind, workers=0):
    import litdata

    parts = [lit(name, {"plain": 24, "combined": 12, "parallel": 40}[kind]) for name in "ab"]
    for part in parts:
        part.transform = noted
    if kind == "parallel":
        dataset = litdata.ParallelStreamingDataset(parts, 16, transform=lambda pair: pair[0])
    else:
        dataset = parts[0] if kind == "plain" else litdata.CombinedStreamingDataset(parts)
    return litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "limit"), [("plain", None), ("plain", 3), ("combined", None), ("parallel", None)]
)
def test_litdata_resumes_from_every_step(kind, workers, limit):
    options = {"train": lambda: litdata_loader(kind, workers), "limit_train_batches": limit, "max_epochs": 3}
    assert failures_from_every_checkpoint(pattern="*_end.ckpt", **options) == [[]]


def test_litdata_goes_on_from_its_own_position_without_reading_the_epoch_again():
    whole = fit(lambda: litdata_loader("plain"), callbacks=[SaveEverywhere()], max_epochs=1)
    LOADED.clear()
    assert_continues(
        whole, fit(lambda: litdata_loader("plain"), ckpt="all/04-batch_end.ckpt", max_epochs=1), 4
    )
    assert whole.indices()[12:] == LOADED


@pytest.mark.filterwarnings("ignore:.*is not a DataLoader")
@pytest.mark.parametrize("limit", [None, 2])
def test_torchdata_nodes_resumes_from_every_step(limit):
    from torch.utils.data import DistributedSampler
    from torchdata import nodes

    for sampler in (lambda: DistributedSampler(range(12), 1, 0), lambda: RandomSampler(range(12))):

        def train(sampler=sampler):
            rows = nodes.Mapper(nodes.SamplerWrapper(sampler()), noted)
            return nodes.Loader(nodes.Mapper(nodes.Batcher(rows, 4), torch.stack))

        options = {"train": train, "limit_train_batches": limit, "max_epochs": 3}
        run = fit(**options)
        assert all_distinct(tuple(run.indices(epoch=epoch)) for epoch in range(3))
        assert failures_from_every_checkpoint(pattern="*_end.ckpt", **options) == [[]]


def columns(logger):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    events = EventAccumulator(logger.log_dir).Reload()
    if "hparams" not in events.ActivePlugins():
        return set()
    record = events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
    table = metadata.parse_experiment_plugin_data(record)
    return {info.name for info in table.hparam_infos} | {info.name.tag for info in table.metric_infos}


@pytest.mark.parametrize(
    ("hook", "autolog", "expected"),
    [
        ("on_train_start", True, {"width", "accuracy", "lightning_seeds/seed"}),
        ("on_train_end", True, {"width", "accuracy", "lightning_seeds/seed"}),
        ("on_train_start", False, {"width", "accuracy"}),
        ("never", True, {"lightning_seeds/seed", "hp_metric"}),
        ("never", False, set()),
    ],
)
def test_tensorboard_shows_the_seed_beside_the_users_hyperparameters(hook, autolog, expected):
    model = type(
        "Logging", (Model,), {hook: lambda self: self.logger.log_hyperparams({"width": 7}, {"accuracy": 0})}
    )
    fit(model=model, logger=(logger := TensorBoardLogger("logs")), enable_autolog_hparams=autolog)
    assert columns(logger) == expected
