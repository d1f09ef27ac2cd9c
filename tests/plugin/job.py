"""A training script for real launchers: python -m tests.plugin.job NAME NODES DEVICES."""

import os
import pickle
import sys
import time
from pathlib import Path

import lightning.pytorch as L

from tests.kit import fit, loader

TRAIN = loader(24, 2, num_workers=1)


class Stall(L.Callback):
    """Says when the job is well into its second epoch, and waits there to be killed."""

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 9:
            Path(f"stalled-{trainer.global_rank}").touch()
            time.sleep(300)


if __name__ == "__main__":
    name, nodes, devices = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    callbacks = [L.callbacks.ModelCheckpoint("saved", every_n_train_steps=4, save_last=True)]
    callbacks += [Stall()] if name == "killed" else []
    ckpt = "last" if name == "resumed" else None
    run = fit(TRAIN, strategy="ddp", num_nodes=nodes, devices=devices, callbacks=callbacks, ckpt=ckpt)
    Path(f"{name}-{os.environ.get('RANK', os.environ['LOCAL_RANK'])}.pickle").write_bytes(pickle.dumps(run))
