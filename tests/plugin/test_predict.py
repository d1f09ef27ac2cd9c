"""Several calls of predict, as for Monte Carlo dropout and test-time augmentation."""

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader

from tests.data import Draws, Stream, all_distinct
from tests.kit import seed_warnings, trainer


class Passing(L.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout, self.weight = dropout, torch.nn.Parameter(torch.ones(()))

    def predict_step(self, batch, batch_idx):
        return torch.nn.functional.dropout(batch, self.dropout) if self.dropout else batch


SOURCES = {
    "the model": (0.5, lambda: DataLoader(torch.ones(8, 16), 4)),
    "the dataset": (0, lambda: DataLoader(Draws(8), 4, num_workers=1)),
    "an iterable": (0, lambda: DataLoader(Stream(8), 4)),
}


def passes(dropout, loader, **plugin):
    L.seed_everything(1)
    model, host = Passing(dropout), trainer({"scopes": {"dataset.rng": "shared"}, **plugin})
    with seed_warnings() as said:
        results = [str(torch.cat(host.predict(model, loader())).tolist()) for _ in range(3)]
    return results, said


@pytest.mark.parametrize("source", SOURCES)
def test_passes_repeat_with_a_warning_or_vary_repeatably(source):
    fixed, said = passes(*SOURCES[source])
    assert len(set(fixed)) == 1 and len(said) == 2 and "vary_predict=True" in said[0]
    varied, said = passes(*SOURCES[source], vary_predict=True)
    assert all_distinct(varied) and varied[0] == fixed[0] and said == []
    assert passes(*SOURCES[source], vary_predict=True)[0] == varied


def test_passes_that_draw_nothing_are_not_warned_about():
    assert passes(0, SOURCES["the model"][1])[1] == []


def test_passes_vary_when_each_runs_in_new_processes():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *args):
            with open(f"rank{trainer.global_rank}.txt", "a") as file:
                print(prediction.tolist(), file=file)

    L.seed_everything(1)
    model, host = Passing(0.5), trainer({"vary_predict": True}, [Writer()], devices=2, strategy="ddp_fork")
    for _ in range(2):
        host.predict(model, DataLoader(torch.ones(8, 16), 4), return_predictions=False)
    with open("rank0.txt") as first, open("rank1.txt") as second:
        assert len({*first, *second}) == 4
