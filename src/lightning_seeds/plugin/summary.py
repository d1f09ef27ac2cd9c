"""The few lines that rank 0 prints at the start."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from lightning_seeds.errors import printable
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.sources import Source

_MOST_ROWS = 16  # for one loader


def _rows(sources: list[Source]) -> Iterator[tuple[str, str]]:
    """One row a generator. The global ones share a row, as do the members of a long list."""
    sources = list({id(source.found.obj): source for source in reversed(sources)}.values())[::-1]
    process_wide: dict[tuple[str, str], list[str]] = {}
    held = [source for source in sources if not source.found.is_global]
    for source in (source for source in sources if source.found.is_global):
        prefix, _, name = source.path.rpartition(".")
        process_wide.setdefault((prefix, source.scope), []).append(name)
    for (prefix, scope), names in process_wide.items():
        yield f"{prefix} ({', '.join(names)})", scope
    rows: Counter[tuple[str, str]] = Counter()
    for source in held:
        row = (
            source.path,
            source.scope + ("" if source.name == source.path else f", in step with {source.name}"),
        )
        if len(held) > _MOST_ROWS:
            row = re.sub(r"\[\d+\]", "[*]", row[0]), re.sub(r"\[\d+\]", "[*]", row[1])
        rows[row] += 1
    for (path, scope), count in list(rows.items())[:_MOST_ROWS]:
        yield path + (f" ({count})" if count > 1 else ""), scope
    if len(rows) > _MOST_ROWS:
        yield f"and {len(rows) - _MOST_ROWS} more", ""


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
