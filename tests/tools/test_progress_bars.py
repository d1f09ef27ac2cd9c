"""Our progress bars stay out of a job's log: they show only on a terminal."""

from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_seeds import audit
from tests.data import Stream
from tests.kit import assert_continues, fit, loader


def test_a_resume_reads_an_iterable_dataset_again_quietly(capsys):
    def train():
        return DataLoader(Stream(14), 3)

    plugin = {"scopes": {"dataset.rng": "shared"}}
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=3)
    whole = fit(train, plugin=plugin, callbacks=[saver])
    assert_continues(whole, fit(train, plugin=plugin, ckpt="step=3.ckpt"), 3)
    assert "Replaying" not in capsys.readouterr().err


def test_an_audit_is_quiet(capsys):
    audit(loader(4), ranks=1, workers=0, epochs=1)
    assert "Auditing" not in capsys.readouterr().err
