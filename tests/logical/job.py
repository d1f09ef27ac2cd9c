"""One of two nodes, for torchrun."""

import os
import pickle
from pathlib import Path

from tests.logical.workloads import BatchNorm, exact, train

if __name__ == "__main__":
    tensors = train(BatchNorm, exact(4), strategy="ddp", num_nodes=2)
    Path(f"{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(tensors))
