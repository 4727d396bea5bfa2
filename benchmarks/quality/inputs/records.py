"""Nested records, written as JSON or XML."""

import json
from collections.abc import Callable
from xml.etree import ElementTree

from .prose import Prose

Record = dict[str, object]

DEPLOYMENT_QUERIES = """
//containers[@memory > 2000]/ports[@protocol = 'TCP']
/records/record[@replicas >= 3 and labels/@tier != 'web']
count(//environment[starts-with(@name, 'A') or contains(value, 'er')])
sum(/records/record/containers/@memory)
//ports[last()]/parent::*/image
//record[not(@paused = 'true')]/containers[1] | //note[string-length(.) > 60]
"""
TICKET_QUERIES = """
/records/record[@state = 'open' and count(comments) > 2]/title
//comments[contains(body, 'tion')]/author/@id
sum(//record[@priority < 3]/@hours)
//author[starts-with(email, 's')]/ancestor::record
count(//comments[position() > 1][@likes != 0])
//record[reporter/@id = comments/author/@id or tags = 'in']
"""


def _deployment(r: Prose) -> Record:
    """Configuration: short strings and numbers."""

    def container() -> Record:
        return {
            "image": f"registry.example/{r.words(1, 2, '/')}:{r.popular(9)}.{r.popular(30)}",
            "memory": 128 * r.popular(40),
            "cpu": r.popular(16) / 4,
            "arguments": [f"--{r.words(1, 2, '-')}" for _ in range(r.randrange(4))],
            "ports": [
                {"port": r.popular(9000), "protocol": r.choice(("TCP", "UDP"))}
                for _ in range(r.popular(3))
            ],
            "environment": [
                {
                    "name": r.words(1, 2, "_").upper(),
                    "value": r.choice((r.url(), r.word(), r.name())),
                }
                for _ in range(r.randrange(6))
            ],
        }

    return {
        "name": r.words(1, 3, "-"),
        "replicas": r.popular(8),
        "paused": r.random() < 0.2,
        "labels": {"tier": r.choice(("web", "batch", "store")), "owner": r.email()},
        "note": r.choice((None, r.sentence(), f'{r.sentence()}\nSee "{r.word()}" & {r.url()}')),
        "containers": [container() for _ in range(r.popular(4))],
    }


def _ticket(r: Prose) -> Record:
    """An issue tracker's data: longer text, more of it escaped."""

    def person() -> Record:
        return {"id": r.popular(300), "name": r.name(), "email": r.email()}

    def comment() -> Record:
        body = r.choice(" \n").join(r.sentence() for _ in range(r.popular(4)))
        return {"author": person(), "day": r.date(), "likes": r.popular(6) - 1, "body": body}

    return {
        "id": r.getrandbits(40),
        "title": r.choice((r.sentence(), f'"{r.word()}" fails if {r.word()} < {r.popular(99)}')),
        "state": r.choice(("open", "closed", "closed")),
        "priority": r.popular(5),
        "hours": r.popular(80) / 2,
        "locked": r.random() < 0.05,
        "reporter": person(),
        "tags": [r.word() for _ in range(r.randrange(5))],
        "comments": [comment() for _ in range(r.popular(7) - 1)],
    }


def _records(make: Callable[[Prose], Record]) -> list[Record]:
    r = Prose(make.__name__)
    return [make(r) for _ in range(1000)]


def _json(records: list[Record]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _add_xml(parent: ElementTree.Element, name: str, value: object) -> None:
    """Numbers and short strings become attributes, and the items of a list repeated elements."""
    if isinstance(value, list):
        for item in value:
            _add_element(parent, name, item)
    elif isinstance(value, dict) or name in ("image", "value", "note", "title", "body", "email"):
        _add_element(parent, name, value)
    else:
        parent.set(name, value if isinstance(value, str) else json.dumps(value))


def _add_element(parent: ElementTree.Element, name: str, value: object) -> None:
    element = ElementTree.SubElement(parent, name)
    if isinstance(value, dict):
        for key, item in value.items():
            _add_xml(element, key, item)
    elif value is not None:
        element.text = str(value)


def _xml(queries: str, records: list[Record], per_document: int) -> str:
    documents = []
    for start in range(0, len(records), per_document):
        root = ElementTree.Element("records")
        _add_xml(root, "record", records[start : start + per_document])
        ElementTree.indent(root)
        documents.append(ElementTree.tostring(root, encoding="unicode"))
    return queries.lstrip() + "\n" + "\f".join(documents)


def deployments_json() -> str:
    """Deployments, one JSON document a line."""
    return _json(_records(_deployment))


def tickets_json() -> str:
    """Tickets, one JSON document a line."""
    return _json(_records(_ticket))


def deployments_xml() -> str:
    """XPath queries, and small documents of deployments."""
    return _xml(DEPLOYMENT_QUERIES, _records(_deployment), 20)


def tickets_xml() -> str:
    """XPath queries, and larger documents of tickets."""
    return _xml(TICKET_QUERIES, _records(_ticket), 100)
