"""Groups the requests of an access log into visits, and reports on them."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

REQUEST = re.compile(r'(\S+) - \S+ \[([\d-]+):([\d:]+)\] "(\w+) (\S+) [^"]*" (\d+) (\d+)')


class Request:
    def __init__(self, line: str) -> None:
        found = REQUEST.match(line)
        if not found:
            raise ValueError(line)
        address, self.date, clock, self.method, target, status, size = found.groups()
        self.network = tuple(int(part) for part in address.split(".")[:3])
        hours, minutes, seconds = map(int, clock.split(":"))
        self.time = 3600 * hours + 60 * minutes + seconds
        self.path, _, query = target.partition("?")
        self.query = dict(pair.split("=") for pair in query.split("&") if pair)
        self.status, self.size = int(status), int(size)

    @property
    def failed(self) -> bool:
        return self.status >= 400

    def __lt__(self, other: "Request") -> bool:
        return (self.network, self.time) < (other.network, other.time)


class Folder:
    def __init__(self) -> None:
        self.children: dict[str, Folder] = defaultdict(Folder)
        self.size = 0

    def add(self, names: list[str], size: int) -> None:
        self.size += size
        if names:
            self.children[names[0]].add(names[1:], size)

    def lines(self, depth: int = 0) -> Iterator[str]:
        for name, child in sorted(self.children.items(), key=lambda item: -item[1].size)[:12]:
            yield f"{'  ' * depth}{name:<20}{child.size / 1024:10.1f} KiB"
            yield from child.lines(depth + 1)


def visits(requests: list[Request]) -> Iterator[list[Request]]:
    for _, group in itertools.groupby(sorted(requests), key=lambda request: request.network):
        visit: list[Request] = []
        for request in group:
            if visit and request.time - visit[-1].time > 4 * 3600:
                yield visit
                visit = []
            visit.append(request)
        yield visit


def summary(visit: list[Request]) -> dict[str, object]:
    mean = sum(request.size for request in visit) / len(visit)
    try:
        first_failure = next(request.path for request in visit if request.failed)
    except StopIteration:
        first_failure = ""
    return {
        "network": ".".join(map(str, visit[0].network)),
        "spread": round(sum((request.size - mean) ** 2 for request in visit) ** 0.5, 2),
        "keys": sorted({key.upper() for request in visit for key in request.query}),
        "failure": first_failure,
    }


def report(log: str) -> str:
    requests, root = [Request(line) for line in log.splitlines()], Folder()
    for request in requests:
        root.add(request.path.strip("/").split("/"), request.size)
    busiest = Counter((request.date[:7], request.method) for request in requests).most_common(20)
    text = json.dumps([summary(visit) for visit in visits(requests)][::2], indent=1)
    return "\n".join([*root.lines(), repr(busiest), str(len(json.loads(text))), text])
