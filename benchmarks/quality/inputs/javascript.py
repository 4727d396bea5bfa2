"""JavaScript programs: generated data, followed by a script that works on it."""

import json
from pathlib import Path

from .prose import Prose


def _program(script: str, rows: object) -> str:
    return (
        f"var rows = JSON.parse({json.dumps(json.dumps(rows))});\n"
        + Path(__file__).with_name(script).read_text()
    )


def search() -> str:
    """A search engine: tokenising, indexing, ranking and formatting."""
    r, count = Prose("articles"), 500
    rows = [
        {
            "title": r.words(2, 5),
            "body": " ".join(r.sentence() for _ in range(3)),
            "links": [r.popular(count) - 1 for _ in range(r.popular(8))],
        }
        for _ in range(count)
    ]
    return _program("search.js", rows)


def delivery() -> str:
    """A delivery planner: parsing, shortest paths and reports."""
    r = Prose("parcels")
    rows = [
        {
            "label": f"{r.name()}; {r.words(1, 3)}; {r.date()}",
            "weight": r.popular(300) / 10,
            "from": r.popular(25),
            "to": r.randrange(400),
        }
        for _ in range(1500)
    ]
    return _program("delivery.js", rows)
