"""What training has frozen or thawed. A checkpoint has no word on that, and a new process starts as built."""

import torch

_MODE = "training"
_OF_MODULES = (_MODE, "track_running_stats")  # fine-tuning switches the latter off for a frozen BatchNorm


def _flags(module: torch.nn.Module) -> dict[str, bool]:
    own = (
        (f"{path}.{name}", vars(m).get(name)) for path, m in module.named_modules() for name in _OF_MODULES
    )
    weights = {name: weight.requires_grad for name, weight in module.named_parameters()}
    return {name: on for name, on in own if isinstance(on, bool)} | weights


def _is_mode(name: str) -> bool:
    return name.endswith(f".{_MODE}")


class TrainingFlags:
    """Only changes are kept, so that a user may build the model with other layers frozen for a resume."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._as_built = module, _flags(module)
        self._noted: dict[str, bool] = {}

    def _changes(self) -> dict[str, bool]:
        return {name: on for name, on in _flags(self._module).items() if self._as_built.get(name, on) != on}

    def note(self, *, modes: bool = True) -> None:
        """Call it outside the user's hooks. One may freeze a model for a moment, and save it."""
        kept = {name: on for name, on in self._noted.items() if _is_mode(name) and not modes}
        self._noted = kept | {name: on for name, on in self._changes().items() if modes or not _is_mode(name)}

    def changed(self) -> dict[str, bool]:
        return self._noted | {name: on for name, on in self._changes().items() if on and not _is_mode(name)}

    def set(self, changed: dict[str, bool]) -> None:
        weights, modules = dict(self._module.named_parameters()), dict(self._module.named_modules())
        for name, on in changed.items():
            if name in weights:
                weights[name].requires_grad_(on)
            elif name in self._as_built:
                path, _, attribute = name.rpartition(".")
                setattr(modules[path], attribute, on)
        self.note()
