"""Who shares an iterable dataset's generators when the user has not said, and the warnings about that."""

from collections.abc import Iterator

from lightning_seeds.generators.bank import Bank, Rule
from lightning_seeds.generators.search import Found
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.shuffles import global_shuffles

_ALLOWED = ("worker", "rank", "shared", "off")


def rule_for(found: Found, *, foreign: bool, reseeded: bool) -> Rule:
    """`reseeded`: the user's `worker_init_fn` has given it a state of its own."""
    if found.is_global:
        return Rule("augment", "shared" if foreign else "worker", _ALLOWED)
    if found.in_transform or reseeded:
        return Rule("augment", "worker", _ALLOWED)
    return Rule("order", "shared", _ALLOWED, guessed=True)


def shared_by_guess(bank: Bank) -> Iterator[str]:
    for path in (source.path for source in bank.sources if source.guessed):
        yield (
            f"{path} belongs to an iterable dataset, which may shuffle with it before sharding, so all ranks "
            f"and workers share its draws. If that is right, declare scopes={{{path!r}: 'shared'}}; if each "
            f"needs its own, scopes={{{path!r}: 'worker'}}."
        )


def shuffled_apart(bank: Bank, settings: Settings) -> Iterator[str]:
    for function_path, function in bank.search.own_code:
        for path in (f"global.{name}" for name in sorted(global_shuffles(function))):
            if settings.declaration([path]) is None:
                yield (
                    f"{function_path} shuffles with {path}, which differs for each rank and worker. If it "
                    f"shards after that, rows are lost: declare scopes={{{path!r}: 'shared'}}, or give the "
                    f"dataset a generator of its own. If it shards first, scopes={{{path!r}: 'worker'}}."
                )
