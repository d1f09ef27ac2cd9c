"""Every use of torch's private names."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker

from lightning_seeds import versions
from lightning_seeds.generators.registry import package_of

MAKES_ITERATOR = "_get_iterator"
# These overrides only keep a position, or start the workers in turn, and we do that in their place.
_SUPERSEDED = {("torchdata", "__iter__"), ("torchdata", "_get_iterator"), ("litdata", "_get_iterator")}


# Every private name of torch's that the package uses, by its owner. A test compares this with the source.
NAMES = {
    "torch": (
        "_dynamo.config.optimize_ddp _foreach_copy_ Tensor._version cuda._is_in_bad_fork "
        "nn.modules.batchnorm._NormBase"
    ),
    "torch.nn.parallel": "DistributedDataParallel._get_ddp_logging_data",
    "torch.utils.data": (
        "DataLoader._get_iterator DataLoader._index_sampler _utils.collate.default_collate_fn_map "
        "_utils.worker._worker_info _utils.worker.WorkerInfo "
        "dataloader._MultiProcessingDataLoaderIter._shutdown_workers"
    ),
    "loader": "_iterator",
    "module": "_buffers _modules _non_persistent_buffers_set",
    "distributed": (
        "ProcessGroup._get_sequence_number_for_group distributed_c10d._get_default_store "
        "distributed_c10d._world.pg_map"
    ),
}
# Users set this on a module for DDP to read, so no object need have it.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"
# Only a compiled module has this. It is part of the keys of such a module's checkpoints, so it cannot change.
UNCOMPILED = "_orig_mod"


def check_names() -> None:
    """Raise a `SeedError` if the installed torch lacks one of `NAMES`."""
    roots = {"torch": torch, "loader": DataLoader(TensorDataset()), "module": torch.nn.Module()}
    if torch.distributed.is_available():
        roots["distributed"] = torch.distributed
    for name, root in roots.items():
        versions.require("torch", torch.__version__, name, root, NAMES)


def _home(loader: DataLoader[Any], name: str) -> type:
    return next(cls for cls in type(loader).__mro__ if name in vars(cls))


def overrides(loader: DataLoader[Any], name: str) -> bool:
    """Whether the loader's class has a method `name` of its own that must run."""
    home = _home(loader, name)
    return home is not DataLoader and (package_of(home), name) not in _SUPERSEDED


def has_stock_iterator(loader: DataLoader[Any]) -> bool:
    return _home(loader, "__iter__") is _home(loader, MAKES_ITERATOR) is DataLoader


def overrides_iterator(loader: DataLoader[Any]) -> bool:
    return overrides(loader, "_get_iterator")


def builds_own_iterator(loader: DataLoader[Any]) -> bool:
    """Whether its `_get_iterator` does not seem to call torch's. A pass shows whether it really does.

    This goes by the names that the method uses, because the answer is needed before the first pass, and it
    defines draws: such a loader is iterated as it is, under other keys than one whose batches we supply.
    """
    code = getattr(vars(_home(loader, "_get_iterator"))["_get_iterator"], "__code__", None)
    return overrides_iterator(loader) and not (code and "_get_iterator" in code.co_names)


def iterator_is_superseded(loader: DataLoader[Any]) -> bool:
    return _home(loader, "_get_iterator") is not DataLoader and not overrides_iterator(loader)


class _Base(DataLoader[Any]):
    """Goes between the user's class and DataLoader, so that `super()` there arrives here."""

    _seeds_pass: Callable[[], Iterator[Any]]
    _seeds_indices: Iterable[Any] | None

    def _get_iterator(self) -> Any:
        return self._seeds_pass()

    @property
    def _index_sampler(self) -> Any:
        return super()._index_sampler if self._seeds_indices is None else self._seeds_indices


class _Unannounced:
    """Goes first, so that a class which registers its subclasses does not hear of ours."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def derive(cls: type, *, before: tuple[type, ...] = (), after: tuple[type, ...] = (), **members: Any) -> type:
    """A subclass of a user's class, for objects that share the attributes of one of theirs.

    Such an object has no `__del__`: the user's own object runs that, once.
    """
    members = {"__del__": lambda _: None, "__module__": cls.__module__, "__doc__": cls.__doc__, **members}
    bases = (_Unannounced, *before, cls, *after)
    return types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(members))


@functools.lru_cache(maxsize=256)
def _class_over_base(cls: type) -> type:
    members: dict[str, Any] = {"__slots__": ("_seeds_pass", "_seeds_indices")}
    # Persistent workers are ours. With this, torch's `__iter__` asks for a new iterator each time.
    members["persistent_workers"] = property(lambda _: False)
    for name in ("__iter__", "_get_iterator"):
        if (package_of(next(base for base in cls.__mro__ if name in vars(base))), name) in _SUPERSEDED:
            members[name] = getattr(_Base, name)
    return derive(cls, after=(_Base,), **members)


def over_our_batches(
    loader: DataLoader[Any], start_pass: Callable[[], Iterator[Any]], indices: Iterable[Any] | None
) -> DataLoader[Any]:
    """The user's loader, with its own methods and attributes, in which torch's iterator is `start_pass()`.

    An iterator that the class builds by itself reads `indices`.
    """
    cls: type = type(loader)
    view: Any = object.__new__(_class_over_base(cls))
    held = {"__dict__": vars(loader), "_seeds_pass": start_pass, "_seeds_indices": indices}
    for name, value in held.items():
        object.__setattr__(view, name, value)
    return view  # type: ignore[no-any-return]


def end_workers(loader: DataLoader[Any], iterator: object) -> None:
    """End the processes of an iterator of `loader`, persistent or not."""
    if shut_down := getattr(iterator, "_shutdown_workers", None):
        shut_down()
    loader._iterator = None


class _WatchedInfo(_worker.WorkerInfo):
    """A logical worker's info, which records whether the dataset has asked how many workers there are.

    The rows alone cannot show that all workers read the same ones. A field that is equal in two shards may be
    the id of an augmented row, or a counter in a dataset that shards properly. The warning is therefore given
    only if the dataset has not read `num_workers` either. The class is ours, and changes no draw.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "num_workers":
            object.__setattr__(self, "_count_is_unread", False)
        return super().__getattribute__(name)


def worker_info(number: int, count: int, dataset: Any) -> Any:
    """What `get_worker_info()` gives in worker `number` of `count`. Its seed is still to be set."""
    info = _WatchedInfo(id=number, num_workers=count, seed=0, dataset=dataset)
    object.__setattr__(info, "_count_is_unread", True)
    return info


@contextlib.contextmanager
def as_worker(info: Any) -> Iterator[None]:
    outer, _worker._worker_info = _worker._worker_info, info
    try:
        yield
    finally:
        _worker._worker_info = outer


def worker_count() -> int:
    """Of the running worker. `has_read_worker_count` does not count this look."""
    count: int = object.__getattribute__(_worker._worker_info, "num_workers")
    return count


def has_read_worker_count() -> bool:
    """False within a `worker_info` whose `num_workers` nobody has looked at."""
    return not getattr(_worker._worker_info, "_count_is_unread", False)


def collates_as_shipped() -> bool:
    """Whether nobody has taught torch's collate function a way of their own."""
    ways = _collate.default_collate_fn_map.values()
    return all(getattr(way, "__module__", None) == _collate.__name__ for way in ways)


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far(apart: object = None) -> int:
    """How many operations this process has made in all of its process groups, but for the group `apart`."""
    groups: Iterable[Any] = (
        torch.distributed.distributed_c10d._world.pg_map if torch.distributed.is_available() else ()
    )
    count = 0
    for group in groups:
        with contextlib.suppress(RuntimeError):  # Some backends, such as MPI's, keep no count.
            count += 0 if group is apart else group._get_sequence_number_for_group()
    return count


def compiling_whole_graphs() -> contextlib.AbstractContextManager[object]:
    """Within this block, `torch.compile` does not cut a graph at DDP's buckets."""
    config: Any = torch._dynamo.config
    cuts = config.optimize_ddp in (True, "ddp_optimizer")
    return config.patch(optimize_ddp=False) if cuts else contextlib.nullcontext()


def writes_to(tensor: torch.Tensor) -> int:
    """A number that grows whenever `tensor` is changed in place."""
    return tensor._version


def copy_all(targets: list[Any], sources: list[Any]) -> None:
    """Copies many tensors, on a GPU with few kernels."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that the user has told DDP to leave alone."""
    return set(getattr(module, IGNORED_BY_DDP, ()))


def wrapped_module(wrapper: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a wrapper of `torch.compile`, DDP or Fabric."""
    inner = (getattr(wrapper, name, None) for name in (UNCOMPILED, "module"))
    return next((module for module in inner if isinstance(module, torch.nn.Module)), None)


def comm_hook_of(ddp: DistributedDataParallel) -> str | None:
    """The name of the communication hook that is registered on the wrapper, also if it is a built-in one."""
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")
    return name


def free_buckets(ddp: DistributedDataParallel) -> None:
    """Free the wrapper's copy of the gradients, after which it reduces none. All ranks must call this.

    The reducer owns that memory, and the logger keeps the reducer alive. Lightning and users still call the
    wrapper, which needs both. So it gets those of a model with a single weight.
    """
    model = torch.nn.ParameterList([torch.zeros(1, device=ddp.device)])
    small = DistributedDataParallel(model, process_group=ddp.process_group)
    ddp.reducer, ddp.logger = small.reducer, small.logger


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def buffers_of(owner: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Its own, and also those that are still None."""
    return owner._buffers


def is_saved_buffer(owner: torch.nn.Module, name: str) -> bool:
    return name not in owner._non_persistent_buffers_set
