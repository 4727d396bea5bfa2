"""Indexes, compresses, corrects and reflows a text."""

import difflib
import heapq
import re
import textwrap
from collections import Counter, defaultdict


class Node:
    def __init__(self, weight: int, word: str = "", children: tuple["Node", ...] = ()) -> None:
        self.weight, self.word, self.children = weight, word, children

    def __lt__(self, other: "Node") -> bool:
        return self.weight < other.weight

    def codes(self, prefix: str = "") -> dict[str, str]:
        if not self.children:
            return {self.word: prefix}
        left, right = self.children
        return left.codes(prefix + "0") | right.codes(prefix + "1")


def huffman_code(counts: Counter[str]) -> dict[str, str]:
    heap = [Node(count, word) for word, count in counts.items()]
    heapq.heapify(heap)
    while len(heap) > 1:
        pair = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, Node(sum(node.weight for node in pair), children=pair))
    return heap[0].codes()


def distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for i, letter in enumerate(first, 1):
        diagonal, row[0] = row[0], i
        for j, other in enumerate(second, 1):
            diagonal, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, diagonal + (letter != other))
    return row[-1]


def corrections(counts: Counter[str]) -> dict[str, str]:
    """For each rare word, the nearest common one that starts alike."""
    common = defaultdict(list)
    for word, _ in counts.most_common(200):
        common[word[:2]].append(word)
    return {
        word: min((distance(word, other), other) for other in common[word[:2]])[1]
        for word, count in counts.items()
        if count == 1 and word[:2] in common
    }


def report(text: str) -> str:
    words = re.findall(r"[a-z]+", text.lower())
    counts = Counter(words)
    code, better = huffman_code(counts), corrections(counts)
    packed = int("".join(code[word] for word in words), 2) % (10**40 + 121)
    corrected = re.sub(r"[a-z]+", lambda found: better.get(found[0], found[0]), text)
    before, after = (
        [line for paragraph in each.split("\n\n") for line in textwrap.wrap(paragraph, 72)]
        for each in (text, corrected)
    )
    index = defaultdict(set)
    for number, line in enumerate(after):
        for word in line.split():
            index[word.strip(".,*_`").title()].add(number // 40)
    entries = (f"{word}: {sorted(pages)}" for word, pages in sorted(index.items()))
    return "\n".join([f"{packed:x}", *difflib.unified_diff(before, after), *entries])
