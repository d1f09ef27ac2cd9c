"""What training has frozen or thawed. A checkpoint has no word on that, and a new process starts as built."""

import torch

_TRACKS = "track_running_stats"  # fine-tuning switches it off for a frozen BatchNorm


def _switches(module: torch.nn.Module) -> dict[str, bool]:
    tracking = {
        f"{path}.{_TRACKS}": vars(m)[_TRACKS] for path, m in module.named_modules() if _TRACKS in vars(m)
    }
    return {name: bool(on) for name, on in tracking.items()} | {
        n: p.requires_grad for n, p in module.named_parameters()
    }


class Switches:
    """Only changes are kept, so that a user may build the model with other layers frozen for a resume."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._as_built = module, _switches(module)
        self._noted: dict[str, bool] = {}

    def _changes(self) -> dict[str, bool]:
        return {
            name: on for name, on in _switches(self._module).items() if self._as_built.get(name, on) != on
        }

    def note(self) -> None:
        """Call it where no hook is running. One may freeze a model for a moment, and save it meanwhile."""
        self._noted = self._changes()

    def changed(self) -> dict[str, bool]:
        return self._noted | {name: on for name, on in self._changes().items() if on}

    def set(self, changed: dict[str, bool]) -> None:
        weights, modules = dict(self._module.named_parameters()), dict(self._module.named_modules())
        for name, on in changed.items():
            if name in weights:
                weights[name].requires_grad_(on)
            elif name in self._as_built:
                setattr(modules[name.rpartition(".")[0]], _TRACKS, on)
        self.note()
