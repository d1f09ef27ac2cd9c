"""`isolated`, which runs one transform on a random stream of its own.

The search does not enter the wrapper, so nothing in it affects the names or the seeds of other generators.
The wrapper finds its transform's generators by itself, seeds them for each call, and puts them back after it.
Pickles name `isolated` in this module, so it may not move.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils.module_tracker import ModuleTracker

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext, current_context
from lightning_seeds.generators.edges import Isolated
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.generators.settings import Settings

T = TypeVar("T", bound=Callable[..., Any])

_RULE = Rule("isolated", "sample")
_AUTOGRAD = ModuleTracker()  # Its `is_bw` is torch's public way to ask whether a backward pass is running.


def _in_path_order(ref: GeneratorRef) -> list[str]:
    return re.split(r"[.\[]", re.sub(r"\d+", lambda number: number[0].zfill(9), ref.path))


class _InnerContext(SeedContext):
    """The context of one call. `current_seeds` and generators that are made with no seed follow it."""

    def __init__(self, place: SeedContext, *key: str | int) -> None:
        super().__init__(place.what, place.scopes, lambda scope: place.tree(scope).child(*key))
        self.place = place


class _Stream:
    """Seeds one transform for each of its calls."""

    def __init__(self, name: str) -> None:
        self.name, self._warn = name, Warner()
        self._generators: GeneratorSet | None = None
        self._bound_to: list[GeneratorRef] = []  # The set's `refs` when the next two were made from them.
        self._refs: list[GeneratorRef] = []
        self._reseeder = Reseeder((), lambda ref: ())
        self._was_seeded = False  # The latest call was in a seeded place.

    def _bind(self, generators: GeneratorSet) -> None:
        """Give each generator its key. The transform's own are numbered by kind, in the order of their paths.

        So two transforms draw alike whatever they call their attributes. Linked generators share a number.
        """
        # A process-wide generator whose state cannot be put back is left alone, or later draws would change.
        self._refs = [ref for ref in generators.refs if ref.adapter.get_state or not ref.is_global]
        names, counts = dict[str, str](), Counter[object]()
        for ref in sorted((ref for ref in self._refs if not ref.is_global), key=_in_path_order):
            if ref.leader not in names:
                names[ref.leader] = f"held[{counts[ref.adapter]}]"
                counts[ref.adapter] += 1
            ref.name = names[ref.leader]
        self._reseeder, self._bound_to = Reseeder(self._refs, lambda ref: ()), generators.refs
        for text in generators.context.take_warnings():
            self._warn(f"In isolated(..., {self.name!r}): {text}")

    def _search(self, transform: Any) -> GeneratorSet:
        if (generators := self._generators) is None:
            context, roots = SearchContext(Settings(0)), {"transform": transform}
            generators = self._generators = GeneratorSet(
                context, roots, lambda ref: _RULE, "global", "modules"
            )
        generators.refresh()
        if generators.refs is not self._bound_to:
            self._bind(generators)
        return generators

    def call(self, transform: Any, args: Any, kwargs: Any) -> Any:
        if self._was_seeded and _AUTOGRAD.is_bw:
            raise SeedError(
                f"isolated(..., {self.name!r}) is called again during backward, as under activation "
                "checkpointing. It would draw other numbers than in the forward pass, and the gradients "
                "would be wrong. Call it outside the checkpointed part, or isolate that whole part."
            )
        context = current_context()
        self._was_seeded = context is not None
        if context is None:
            return transform(*args, **kwargs)
        # One isolated transform within another draws as it would by itself.
        place = context.place if isinstance(context, _InnerContext) else context
        generators = self._search(transform)
        inner = _InnerContext(place, "isolated", self.name, *place.next_call(self))
        seed = inner.tree(place.scopes[0]).seed(160)
        with Saved(self._refs), inner:
            self._reseeder.apply_spread((seed >> 128, seed % 2**128))
            activity = Activity(() if place.was_used else self._refs)
            result = transform(*args, **kwargs)
            place.was_used |= inner.was_used or bool(activity.moved())
        for ref in generators.refresh():
            # One that replaces another is the transform's own way to draw from a seed that it has chosen.
            if not (ref.is_global or any(ref.path == old.path for old in self._refs)):
                self._warn(
                    f"In isolated(..., {self.name!r}): {ref.path} was created during a call, so that call's "
                    "draws depend on which one comes first in a worker. Create it in __init__."
                )
        return result


def _is_special(name: str) -> bool:
    """Such a name belongs to the wrapper. With the transform's `__deepcopy__`, a copy would be unwrapped."""
    return name.startswith("__") or name in ("isolated", "_stream")


class _Wrapper(Isolated):
    """What the wrappers of a module and of any other callable have in common."""

    isolated: Any
    _stream: _Stream

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Pipelines ask `isinstance` whether a transform must also move the mask, or can be inverted. If they
        # got no for an answer, they would leave the labels behind in silence.
        return type(self.isolated)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return isolated, (self.isolated, self._stream.name)

    def __repr__(self) -> str:
        return f"isolated({self.isolated!r}, {self._stream.name!r})"

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._stream.call
        # The compiler must not trace the seeding, or move a draw out of it.
        return (torch.compiler.disable(call) if torch.compiler.is_compiling() else call)(
            self.isolated, args, kwargs
        )


class _IsolatedCallable(_Wrapper):
    def __init__(self, transform: Any, name: str) -> None:
        vars(self).update(isolated=transform, _stream=_Stream(name))

    __call__ = _Wrapper._call

    def __getattr__(self, name: str) -> Any:
        if _is_special(name):
            raise AttributeError(name)
        return getattr(self.isolated, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.isolated, name, value)


class _IsolatedModule(_Wrapper, torch.nn.Module):
    """The module becomes its child, so that it is moved, trained and saved with the rest of a model."""

    def __init__(self, transform: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.isolated, self._stream, self.training = transform, _Stream(name), transform.training

    forward = _Wrapper._call

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if _is_special(name) else getattr(self.isolated, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_special(name) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.isolated, name, value)


def isolated(transform: T, name: str) -> T:
    """Run a transform, a mask function or a module on a random stream of its own.

    Its draws depend on `name` and on the sample or step, and no other draw depends on it. So it can be added,
    removed or moved in an ablation, and all else stays the same.

        transform = Compose([isolated(RandomCrop(32), "crop"), isolated(ColorJitter(0.4), "colour")])

    Two wrappers with one name draw alike, which pairs an image with its label. One wrapper that is called
    twice draws anew, as for two views, so make each once, in `__init__` or `setup`.

    The result passes attributes on to `transform`, and is a module if that is one. Outside a seeded loader or
    step, it simply calls `transform`.
    """
    if not callable(transform) or isinstance(transform, type):
        raise SeedError(f"isolated got {repr(transform)[:80]}. Pass a function, or a transform's instance.")
    if not (isinstance(name, str) and name):
        raise SeedError(f"The name for isolated is {name!r}. Pass a text, such as 'crop'.")
    if isinstance(transform, torch.nn.Module):
        return cast(T, _IsolatedModule(transform, name))
    return cast(T, _IsolatedCallable(transform, name))
