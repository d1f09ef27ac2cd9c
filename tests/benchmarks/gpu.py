"""Training on a GPU, against stock. Each case has a process of its own, so that this one can still fork."""

import time

import lightning.pytorch as L
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader

from tests.benchmarks import pipelines as P
from tests.benchmarks.measures import Figure
from tests.kit import in_processes, trainer


class Timed(L.LightningModule):
    """With `reseeds`, each step seeds the GPU's generator and does nothing else of the plugin's."""

    def __init__(self, net, reseeds):
        super().__init__()
        self.net, self.reseeds, self.times = net, reseeds, []

    def on_train_epoch_start(self):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def training_step(self, batch, batch_idx):
        if self.reseeds:
            torch.cuda.manual_seed(batch_idx)
        outputs = self.net(batch if torch.is_tensor(batch) else batch[0])
        return (outputs if torch.is_tensor(outputs) else outputs[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def mlp():
    net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 10))
    return net, DataLoader(torch.rand(25_600, 256), 256, shuffle=True)


def lstm():
    net = nn.LSTM(256, 256, 2, dropout=0.3, batch_first=True)
    return net, DataLoader(torch.rand(3200, 35, 256), 32, shuffle=True)


def resnet():
    options = {"num_workers": 8, "pin_memory": True, "persistent_workers": True}
    return torchvision.models.resnet18(num_classes=10), DataLoader(P.Cifar(25_600), 256, True, **options)


def gpt2():
    import transformers

    net = transformers.GPT2Model(transformers.GPT2Config())
    return net, DataLoader(torch.randint(50_000, (400, 512)), 16, shuffle=True)


def step_times(make, rivals):
    """In ms, for the best epoch after the first."""
    times = {name: [] for name in rivals}
    for name in rivals * 2:
        net, loader = make()
        options = {"accelerator": "gpu", "max_epochs": 4, "precision": "bf16-mixed" if make is gpt2 else 32}
        trainer(name == "ours" and {"seed": 1}, **options).fit(
            model := Timed(net, name == "reseeded"), loader
        )
        times[name] += [(b - a) / len(loader) for a, b in zip(model.times[1:], model.times[2:], strict=False)]
    return {name: min(values) * 1e3 for name, values in times.items()}


def gpu():
    if not in_processes(1, torch.cuda.is_available)[0]:
        return
    cases = {
        mlp: ("an MLP", 1.05),
        lstm: ("an LSTM", 1.05),
        resnet: ("ResNet-18", 1.02),
        gpt2: ("GPT-2", 1.01),
    }
    for make, (title, goal) in cases.items():
        rivals = ["stock", "ours", *["reseeded"] * (make is lstm)]
        [times] = in_processes(1, lambda make=make, rivals=rivals: step_times(make, rivals))
        yield Figure(f"A step of {title} on a GPU", times["ours"], times["stock"], "ms", "stock", goal)
        if "reseeded" in times:  # which makes cuDNN rebuild its dropout state
            work = "Peer: that LSTM with `manual_seed` in each step"
            yield Figure(work, times["reseeded"], times["stock"], "ms", "stock", peer=True)
