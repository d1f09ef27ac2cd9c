"""Decides who shares each generator of an iterable dataset if the user has not said, and warns of a guess."""

from collections.abc import Iterable, Iterator

from lightning_seeds.errors import any_member
from lightning_seeds.generators.generator_set import GeneratorSet, Rule
from lightning_seeds.generators.ref import GeneratorRef

_ALLOWED = ("worker", "rank", "shared", "off")


def rule_for(ref: GeneratorRef, *, is_opaque: bool, reseeded: bool) -> Rule:
    """The stream and the scope of `ref` where none is declared.

    A generator that the dataset holds may shuffle before it shards. Seeding that apart would lose rows, so
    the safe guess is to share it. `reseeded` says that the user's `worker_init_fn` has given it a state of
    its own.
    """
    if ref.is_global and not ref.in_module:
        return Rule("augment", "shared" if is_opaque else "worker", _ALLOWED)
    if ref.in_transform or reseeded:
        return Rule("augment", "worker", _ALLOWED)
    return Rule("order", "shared", _ALLOWED, guessed=True)


def shared_by_guess(refs: Iterable[GeneratorRef], workers: int) -> Iterator[str]:
    """One warning for all the generators whose scope is the safe guess."""
    # If the user seeded it by rank, the only guess left is whether a rank's workers share it.
    guessed = [ref for ref in refs if ref.guessed and (ref.rank is None or workers > 1)]
    if not guessed:
        return
    paths = [ref.path for ref in guessed]
    paths = sorted(set(map(any_member, paths))) if len(paths) > 1 else paths
    now = guessed[0].scope

    def line(scope: str) -> str:
        return f"scopes={dict.fromkeys(paths, scope)}"

    yield (
        f"{' and '.join(paths)} may shuffle this iterable dataset before it shards, so "
        f"{'all ranks and workers' if now == 'shared' else 'the workers of a rank'} share its draws. If that "
        f"is right, declare {line(now)}; if each needs its own, {line('worker')}; if it decides which rows "
        f"are held out, {line('off')}."
    )


def undeclared_apart(generators: GeneratorSet) -> list[GeneratorRef]:
    """The generators that differ between workers only because nobody has declared a scope for them."""
    return [
        ref
        for ref in generators.refs
        if ref.scope == "worker" and ref.pattern is None and ref.declared is None
    ]
