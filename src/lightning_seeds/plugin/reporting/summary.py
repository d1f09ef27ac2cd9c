"""The few lines that rank 0 prints at the start."""

from collections import Counter
from collections.abc import Iterator, Mapping

from lightning_seeds.errors import any_member, printable
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import Settings
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import Options

_MOST_ROWS = 16  # for one loader


def _rows(refs: list[GeneratorRef]) -> Iterator[tuple[str, str]]:
    """One row a generator. The global ones share a row, as do a library's and a long list's."""
    refs = list({id(ref.obj): ref for ref in reversed(refs)}.values())[::-1]
    process_wide: dict[tuple[str, str], list[str]] = {}
    held = [ref for ref in refs if not ref.is_global]
    for ref in (ref for ref in refs if ref.is_global):
        prefix, _, name = ref.path.rpartition(".")
        process_wide.setdefault((prefix, ref.scope), []).append(name)
    for (prefix, scope), names in process_wide.items():
        yield f"{prefix} ({', '.join(names)})", scope
    rows: Counter[tuple[str, str]] = Counter()
    inside = Counter(ref.library for ref in held if ref.library)
    folded = [ref for ref in held if inside[ref.library] > 1]
    held = [ref for ref in held if inside[ref.library] < 2]
    scopes_inside: dict[str, list[str]] = {}
    for ref in folded:
        scopes_inside.setdefault(ref.library, []).append(ref.scope)
    for library, scopes in scopes_inside.items():
        path = any_member(library) if len(scopes_inside) > _MOST_ROWS else library
        rows[f"{path} ({len(scopes)} generators inside)", ", ".join(dict.fromkeys(scopes))] += 1
    for ref in held:
        partner = ref.name + (f" of loader {ref.loader!r}" if ref.loader else "")
        row = ref.path, ref.scope + ("" if partner == ref.path else f", in step with {partner}")
        if len(held) > _MOST_ROWS:
            row = any_member(row[0]), any_member(row[1])
        rows[row] += 1
    for (path, scope), count in list(rows.items())[:_MOST_ROWS]:
        yield path + (f" ({count})" if count > 1 else ""), scope
    if len(rows) > _MOST_ROWS:
        yield f"and {len(rows) - _MOST_ROWS} more", ""


def _repeat_line(settings: Settings, options: Options) -> str:
    """All that decides the run's draws. The weights' first values are left to `seed_everything`."""
    given = {
        "seed": options.seed,
        "streams": dict(settings.streams) or None,
        "scopes": options.scopes or None,
        "logical_ranks": options.logical_ranks,
        "logical_workers": options.logical_workers,
        "exact_weights": options.exact_weights or None,
        "pad_eval": None if options.pad_eval else False,
        "vary_eval": options.vary_eval or None,
        "vary_predict": True if options.predictions else None,
    }
    arguments = ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
    calls = [f"seed_everything({settings.seed})"] if options.seed is None else []
    calls += [f"SeedCallback({arguments})"] if arguments else []
    return f"lightning-seeds: repeat this run with {' and '.join(calls)}"


def summary(
    settings: Settings, options: Options, layout: Layout, sections: Mapping[str, list[GeneratorRef]]
) -> str:
    lines = [_repeat_line(settings, options)]
    if layout.ranks_per_device > 1:
        lines += [
            f"  each device plays {layout.ranks_per_device} logical ranks, each with a batch of batch_size"
        ]
    tables = {title: list(_rows(refs)) for title, refs in sections.items()}
    width = min(60, max((len(path) for rows in tables.values() for path, _ in rows), default=0))
    for title, rows in tables.items():
        lines += [f"  {title}", *(f"    {path:<{width}}  {scope}".rstrip() for path, scope in rows)]
    return printable("\n".join(lines))
