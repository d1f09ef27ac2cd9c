"""fastMRI's own DataModule, untouched."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from fastmri.data.subsample import RandomMaskFunc
from fastmri.data.transforms import VarNetDataTransform
from fastmri.pl_modules import FastMriDataModule

from tests.data import all_distinct
from tests.kit import on_ranks, trainer

pytestmark = pytest.mark.slow

WIDTH, SLICES = 256, 4
SIZE = f"<matrixSize><x>8</x><y>{WIDTH}</y><z>1</z></matrixSize>"
HEADER = f"""<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace>{SIZE}</encodedSpace><reconSpace>{SIZE}</reconSpace><encodingLimits><kspace_encoding_step_1>
<center>{WIDTH // 2}</center><maximum>{WIDTH - 1}</maximum>
</kspace_encoding_step_1></encodingLimits></encoding></ismrmrdHeader>"""


def write_volumes():
    for part in ("train", "val"):
        Path(f"singlecoil_{part}").mkdir()
        for number in range(2):
            with h5py.File(f"singlecoil_{part}/{part}{number}.h5", "w") as file:
                file["kspace"] = np.ones((SLICES, 8, WIDTH), dtype=np.complex64)
                file["reconstruction_esc"] = np.ones((SLICES, 8, 8), dtype=np.float32)
                file["ismrmrd_header"] = HEADER
                file.attrs["max"] = 1.0


def knee(workers=2, **options):
    train = VarNetDataTransform(RandomMaskFunc([0.04], [4]), use_seed=False)
    val = VarNetDataTransform(RandomMaskFunc([0.04], [4]), use_seed=True)
    options.update(combine_train_val=True, use_dataset_cache_file=False, num_workers=workers)
    return FastMriDataModule(Path(), "singlecoil", train, val, val, **options)


class Masks(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {"train": [], "val": []}

    def note(self, stage, batch):
        self.seen[stage].append((batch.fname[0], int(batch.slice_num), batch.mask.numpy().tobytes()))
        return self.weight * batch.masked_kspace.mean()

    def training_step(self, batch):
        return self.note("train", batch)

    def validation_step(self, batch):
        self.note("val", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run(plugin, **options):
    def job():
        pl.seed_everything(1, workers=True)
        model = Masks()
        trainer(plugin, pl=pl).fit(model, datamodule=knee(**options))
        return model.seen

    return on_ranks(2, job)


@pytest.mark.parametrize("distributed_sampler", [False, True])
def test_masks_never_repeat_and_do_not_depend_on_the_worker_count(distributed_sampler):
    write_volumes()
    options = {"distributed_sampler": distributed_sampler}
    a, b = ranks = run(True, **options)
    train, val = a["train"] + b["train"], a["val"] + b["val"]
    assert len(train) == 2 * 4 * SLICES and len({sample[:2] for sample in train}) == 4 * SLICES
    assert all_distinct(mask for _, _, mask in train)
    assert ranks == run(True, workers=0, **options)
    assert len({(name, mask) for name, _, mask in val}) == len({mask for _, _, mask in val}) == 2


def test_without_the_plugin_masks_depend_on_the_worker_count_and_on_os_entropy():
    write_volumes()
    assert run(False) != run(False, workers=0) != run(False, workers=0)
