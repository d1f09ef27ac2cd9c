"""The warning for an inexact resume names a remedy that works for its cause."""

from lightning.pytorch.callbacks import ModelCheckpoint

from tests.kit import seed_warnings
from tests.plugin.drawn_resumes import differences, fit
from tests.plugin.test_resume_property import case_of


def test_gradients_that_dataloader_iter_carries_call_for_an_epoch_end_checkpoint():
    case = case_of(21, "reads one", accumulate_grad_batches=2, max_epochs=2)
    savers = [
        ModelCheckpoint("job", "{step}", save_top_k=-1, every_n_train_steps=3),
        ModelCheckpoint("job", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    with seed_warnings():
        whole = fit(case, last=savers)
    with seed_warnings() as said:
        fit(case, ckpt="job/step=3.ckpt")
    assert len(said) == 1 and "dataloader_iter" in said[0] and "at the end of an epoch," in said[0]

    with seed_warnings() as said:
        resumed = fit(case, ckpt="job/epoch=0.ckpt")
    assert not said and not differences(whole, resumed)
