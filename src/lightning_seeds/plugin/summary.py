"""What a run says of its seeds at the start: the few lines that rank 0 prints, and what loggers get."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from lightning_seeds.errors import any_member, printable
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.sources import Source

_MOST_ROWS = 16  # for one loader


def _rows(sources: list[Source]) -> Iterator[tuple[str, str]]:
    """One row a generator. The global ones share a row, as do a library's and a long list's."""
    sources = list({id(source.found.obj): source for source in reversed(sources)}.values())[::-1]
    process_wide: dict[tuple[str, str], list[str]] = {}
    held = [source for source in sources if not source.found.is_global]
    for source in (source for source in sources if source.found.is_global):
        prefix, _, name = source.path.rpartition(".")
        process_wide.setdefault((prefix, source.scope), []).append(name)
    for (prefix, scope), names in process_wide.items():
        yield f"{prefix} ({', '.join(names)})", scope
    rows: Counter[tuple[str, str]] = Counter()
    inside = Counter(source.found.library for source in held if source.found.library)
    folded = [source for source in held if inside[source.found.library] > 1]
    held = [source for source in held if inside[source.found.library] < 2]
    scopes_inside: dict[str, list[str]] = {}
    for source in folded:
        scopes_inside.setdefault(source.found.library, []).append(source.scope)
    for library, scopes in scopes_inside.items():
        path = any_member(library) if len(scopes_inside) > _MOST_ROWS else library
        rows[f"{path} ({len(scopes)} generators inside)", ", ".join(dict.fromkeys(scopes))] += 1
    for source in held:
        twin = source.name + (f" of loader {source.loader!r}" if source.loader else "")
        row = source.path, source.scope + ("" if twin == source.path else f", in step with {twin}")
        if len(held) > _MOST_ROWS:
            row = any_member(row[0]), any_member(row[1])
        rows[row] += 1
    for (path, scope), count in list(rows.items())[:_MOST_ROWS]:
        yield path + (f" ({count})" if count > 1 else ""), scope
    if len(rows) > _MOST_ROWS:
        yield f"and {len(rows) - _MOST_ROWS} more", ""


def hyperparameters(settings: Settings) -> dict[str, int]:
    """A pattern's brackets and stars become underscores, since MLflow refuses them in a name."""
    streams = {re.sub(r"[^\w.-]", "_", name): seed for name, seed in settings.streams.items()}
    return {
        "lightning_seeds/seed": settings.seed,
        **{f"lightning_seeds/streams/{k}": v for k, v in streams.items()},
    }


def summary(settings: Settings, explicit: bool, sections: Mapping[str, list[Source]]) -> str:
    arguments = [f"seed={settings.seed}"] if explicit else []
    arguments += [f"streams={dict(settings.streams)}"] if settings.streams else []
    repeat = [] if explicit else [f"seed_everything({settings.seed})"]
    repeat += [f"SeedCallback({', '.join(arguments)})"] if arguments else []
    lines = [f"lightning-seeds: repeat this run with {' and '.join(repeat)}"]
    tables = {title: list(_rows(sources)) for title, sources in sections.items()}
    width = min(60, max((len(path) for rows in tables.values() for path, _ in rows), default=0))
    for title, rows in tables.items():
        lines += [f"  {title}", *(f"    {path:<{width}}  {scope}".rstrip() for path, scope in rows)]
    return printable("\n".join(lines))
