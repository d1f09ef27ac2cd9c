"""annbatch, in its own environment: it needs Python 3.12."""

import annbatch
import anndata
import numpy as np
import pytest
import torch
from annbatch.samplers import DistributedSampler, RandomSampler
from torch.utils.data import DataLoader

from lightning_seeds import audit, seed_loader
from tests.kit import ddp

ROWS, CHUNK, BATCH = 128, 4, 8


def cells():
    sampler = RandomSampler(chunk_size=CHUNK, preload_nchunks=2, batch_size=BATCH, drop_last=True)
    if torch.distributed.is_initialized():
        sampler = DistributedSampler(sampler, dist_info="torch")
    matrix = np.arange(ROWS, dtype=np.float32)[:, None].repeat(2, axis=1)
    return annbatch.Loader(batch_sampler=sampler, preload_to_gpu=False, to=None).add_adata(
        anndata.AnnData(matrix)
    )


def values(batch):
    return torch.as_tensor(batch["X"]).double()


def loader(workers=2):
    return DataLoader(cells(), batch_size=None, num_workers=workers, collate_fn=values)


def pattern(step):
    """How a batch was shuffled, whichever chunks it holds."""
    return tuple(int(row[0]) % CHUNK for row in step.rows)


@pytest.mark.parametrize("plugin", [True, False], ids=["holds", "fails-without"])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 2), (2, 0)])
def test_every_row_once_shuffled_independently_from_the_seed(ranks, workers, plugin):
    def run(seed=1):
        return ddp(ranks, lambda: loader(workers), plugin=plugin, seed=seed)

    runs = run()
    assert all(sorted(i for r in runs for i in r.indices(epoch=e)) == list(range(ROWS)) for e in (0, 1))
    openings = [tuple(map(pattern, r.steps(epoch=e)[w::2])) for r in runs for e in (0, 1) for w in (0, 1)]
    assert (len(set(openings)) == len(openings) and runs == run() != run(2)) == plugin


def test_torchs_global_state_does_not_matter():
    def run(torch_seed):
        torch.manual_seed(torch_seed)
        return [batch.tolist() for batch in seed_loader(loader(), 1)]

    assert run(0) == run(1)


def test_the_audit_finds_its_fault_and_not_with_the_plugin():
    assert {"unrepeatable", "repeated"} <= {f.kind for f in audit(loader, progress=False).findings}
    report = audit(loader, with_plugin=True, progress=False)
    assert report.clean, report
