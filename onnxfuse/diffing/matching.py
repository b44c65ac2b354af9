"""Pairs the items of two flows by structure.

Pairs start from what is certain: the interface, and items whose whole surroundings or whose
weights occur once on each side. They then spread along edges. The rules for spreading are
ranked, and a rule makes one pair only when all better rules have nothing left to do. So a guess
is followed through before the next is made, which keeps symmetric graphs consistent.

Hashes only choose the pairs. Whether a pair differs is decided exactly, elsewhere.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from onnxfuse.diffing.flow import INPUT, OUTPUT, Flow, Item, Link
from onnxfuse.diffing.weights import Weight

type Pairs = Iterator[tuple[Item, Item]]
type Rule = Callable[[Item, Item], Pairs]
type Way = Callable[[Item], list[Link]]
type Key = Callable[[Item], Hashable]

_SOURCES: Way = attrgetter("sources")
_USERS: Way = attrgetter("users")
_WAYS = (_SOURCES, _USERS)
_LABEL: Key = attrgetter("label")
_OP: Key = attrgetter("op")

# How many items past a difference are searched for the place where the graphs agree again.
_SEARCH = 48
# A smaller constant, such as a shape or a scale, may be alone in both models by chance.
_TELLING_SIZE = 8
# The links of an item with more than this many are not followed to tell it from others.
_WIDEST = 6


def match(a: Flow, b: Flow) -> dict[Item, Item]:
    """Each paired item's partner, in both directions."""
    return _Matcher(a, b).run()


class _Hashes:
    """For each item, a hash of all that lies before it, after it, and on both sides."""

    def __init__(self, items: list[Item], key: Key) -> None:
        self._items, self._key = items, key

    @cached_property
    def before(self) -> dict[Item, int]:
        return _fold(self._items, _SOURCES, self._key)

    @cached_property
    def after(self) -> dict[Item, int]:
        return _fold(reversed(self._items), _USERS, self._key)

    @cached_property
    def around(self) -> dict[Item, int]:
        return _fold(reversed(self._items), _USERS, self.before.__getitem__)


def _fold(items: Iterable[Item], way: Way, key: Key) -> dict[Item, int]:
    hashes: dict[Item, int] = {}
    for item in items:
        # A sum, since the order of users and of commutative operands means nothing.
        links = sum(
            [hash((hashes.get(other, 0), slot, output)) for other, slot, output in way(item)]
        )
        hashes[item] = hash((key(item), links))
    return hashes


class _Matcher:
    def __init__(self, a: Flow, b: Flow) -> None:
        self.a, self.b = a, b
        self.partners: dict[Item, Item] = {}
        self.made: list[tuple[Item, Item]] = []
        self.numbers: dict[Item, int] = {}
        self.enclosed: set[Item] = set()
        self.pins: dict[Item, int] = {}
        items = a.items + b.items
        self.exact = _Hashes(items, lambda item: (item.label, self.pins.get(item, 0)))
        self.rough = _Hashes(items, lambda item: (item.op, self.pins.get(item, 0)))
        self.windows = {way: _Windows(way, 3) for way in _WAYS}
        self.rules: list[Rule] = []
        self.seen: list[int] = []

    def run(self) -> dict[Item, Item]:
        for a, b in ((self.a.inputs, self.b.inputs), (self.a.outputs, self.b.outputs)):
            self.take(_pair_up(a, b, attrgetter("name")))
            self.take(zip(self.free(a), self.free(b), strict=False))
        self.pins.update(self.numbers)

        self.anywhere(lambda item: self.exact.around[item])
        self.spread(self.beside(_LABEL), self.beside(lambda i: self.exact.around[i], guess=True))
        self.anywhere(lambda item: self.rough.around[item])
        self.anywhere(lambda item: self.exact.before[item])
        self.anywhere(lambda item: self.exact.after[item])
        self.anywhere(lambda item: item.label if _has_weights(item) else None)
        self.spread(
            self.beside(self.footing),
            self.beside(lambda item: self.exact.before[item]),
            self.beside(self.surroundings),
            self.beside(_output_name),
            self.beside(self.windows[_USERS].__getitem__),
            self.beside(self.windows[_SOURCES].__getitem__),
            self.beside(lambda item: (self.footing(item), self.surroundings(item)), guess=True),
            self.beside(lambda item: self.exact.before[item], guess=True),
            self.past_difference,
            self.beside(_OP),
        )
        self.anywhere(_output_name)
        self.spread(self.beside(_LABEL, guess=True), self.beside(_OP, guess=True))
        self.follow(self.leftovers(lambda item: self.exact.around[item]), len(self.rules))
        self.spread(self.in_same_place)
        return self.partners

    @property
    def finished(self) -> bool:
        return len(self.made) == min(len(self.a.items), len(self.b.items))

    def free(self, items: Iterable[Item]) -> list[Item]:
        return [item for item in items if item not in self.partners]

    def loose(self, links: list[Link]) -> list[Link]:
        """The links to unpaired items. Add(x, x) has the same one twice."""
        found = [link for link in links if link.item not in self.partners]
        return found if len(found) < 2 else list(dict.fromkeys(found))

    def pair(self, a: Item, b: Item) -> bool:
        if a in self.partners or b in self.partners:
            return False
        self.partners[a], self.partners[b] = b, a
        self.made.append((a, b))
        self.numbers[a] = self.numbers[b] = len(self.made)
        return True

    def take(self, pairs: Iterable[tuple[Item, Item]]) -> None:
        for a, b in pairs:
            self.pair(a, b)

    def follow(self, pairs: Pairs, better: int) -> None:
        """Makes pairs one at a time, letting the `better` best rules spread from each."""
        for a, b in pairs:
            if self.pair(a, b):
                self.settle(better)

    def settle(self, count: int) -> None:
        for rank, rule in enumerate(self.rules[:count]):
            while self.seen[rank] < len(self.made) and not self.finished:
                self.seen[rank] += 1
                a, b = self.made[self.seen[rank] - 1]
                if a not in self.enclosed and self.may_spread(a, b):
                    self.follow(rule(a, b), rank)

    def may_spread(self, a: Item, b: Item) -> bool:
        """Whether both have an unpaired neighbour on the same side. If not, they never will."""
        if not any(self.loose(way(a)) and self.loose(way(b)) for way in _WAYS):
            self.enclosed.add(a)
        return a not in self.enclosed

    def spread(self, *rules: Rule) -> None:
        self.rules += rules
        self.seen += [0] * len(rules)
        self.settle(len(self.rules))

    def anywhere(self, key: Key) -> None:
        """Pairs the items whose key occurs once on each side."""
        if not self.finished:
            self.take(_pair_up(self.free(self.a.items), self.free(self.b.items), key))

    def leftovers(self, key: Key) -> Pairs:
        a, b = self.free(self.a.items), self.free(self.b.items)
        return _pair_up(a, b, key, self.partners.__contains__)

    def beside(self, key: Key, guess: bool = False) -> Rule:
        """The rule that pairs a pair's neighbours with equal keys, if alone or by a `guess`."""
        partners = self.partners
        taken = (lambda link: link.item in partners) if guess else None

        def link_key(link: Link) -> Hashable:
            found = key(link.item)
            return None if found is None else (link.slot, link.output, link.item.op, found)

        def rule(a: Item, b: Item) -> Pairs:
            for way in _WAYS:
                if (left := self.loose(way(a))) and (right := self.loose(way(b))):
                    for first, second in _pair_up(left, right, link_key, taken):
                        yield first.item, second.item

        return rule

    def surroundings(self, item: Item) -> Hashable:
        return self.windows[_SOURCES][item], self.windows[_USERS][item]

    def footing(self, item: Item) -> Hashable:
        """An item's label, and the pairs that it reads from."""
        links = item.sources if len(item.sources) <= _WIDEST else []
        return item.label, sum(hash((self.numbers.get(n.item, 0), n.slot)) for n in links)

    def past_difference(self, a: Item, b: Item) -> Pairs:
        """Pairs the nearest equal items beyond a pair whose neighbours differ."""
        for way in _WAYS:
            if not ((left := self.nearby(a, way)) and (right := self.nearby(b, way))):
                continue
            found = []
            for rank, key in enumerate((self.windows[way].__getitem__, _LABEL)):
                nearest: dict[Hashable, list[Item]] = {}
                for item in right:
                    nearest.setdefault(key(item), []).append(item)
                found += [
                    ((max(left[x], right[y]), rank, self.drift(x, y, way)), x, y)
                    for x in left
                    for y in nearest.get(key(x), ())[:4]
                ]
            yield from ((x, y) for _, x, y in sorted(found, key=lambda entry: entry[0]))

    def nearby(self, start: Item, way: Way) -> dict[Item, int]:
        """The distance to the closest items that are reached through unpaired ones."""
        distances = {start: 0}
        queue = deque([start])
        while queue and len(distances) <= _SEARCH:
            item = queue.popleft()
            for other, _, _ in way(item) if item is start else way(item)[:_SEARCH]:
                if other not in distances and other not in self.partners:
                    distances[other] = distances[item] + 1
                    queue.append(other)
        return dict(itertools.islice(distances.items(), 1, _SEARCH))

    @cached_property
    def reach(self) -> dict[Way, dict[Item, int]]:
        """The longest path from each item, each way."""
        items = self.a.items + self.b.items
        reach: dict[Way, dict[Item, int]] = {way: {} for way in _WAYS}
        for way, order in ((_SOURCES, items), (_USERS, items[::-1])):
            for item in order:
                reach[way][item] = 1 + max(
                    (reach[way].get(n.item, 0) for n in way(item)), default=0
                )
        return reach

    def drift(self, a: Item, b: Item, way: Way) -> int:
        return abs(self.reach[way][a] - self.reach[way][b])

    def in_same_place(self, a: Item, b: Item) -> Pairs:
        """Pairs nodes of different operators that have the same sources and a user in common."""

        def place(link: Link) -> Hashable:
            sources = {(self.numbers.get(item), output) for item, _, output in link.item.sources}
            if link.item.node is None or any(number is None for number, _ in sources):
                return None
            return link.slot, link.output, frozenset(sources)

        left, right = self.loose(a.sources), self.loose(b.sources)
        return ((first.item, second.item) for first, second in _pair_up(left, right, place))


def _pair_up[T](
    left: Sequence[T],
    right: Sequence[T],
    key: Callable[[T], Hashable],
    taken: Callable[[T], bool] | None = None,
) -> Iterator[tuple[T, T]]:
    """Pairs entries whose key is not None and occurs once on each side.

    With `taken`, keys may repeat, and entries are paired in order unless taken in the meantime.
    """
    if not (left and right):
        return
    groups: dict[Hashable, tuple[list[T], list[T]]] = {}
    for side, entries in enumerate((left, right)):
        for entry in entries:
            groups.setdefault(key(entry), ([], []))[side].append(entry)
    groups.pop(None, None)
    for first, second in groups.values():
        if taken:
            waiting = (itertools.filterfalse(taken, group) for group in (first, second))
            yield from zip(*waiting, strict=False)
        elif len(first) == len(second) == 1:
            yield first[0], second[0]


class _Windows(dict[Item, int]):
    """For each item asked about, a hash of the labels within `radius` items of it, one way."""

    def __init__(self, way: Way, radius: int) -> None:
        self._way = way
        self._inner = _Windows(way, radius - 1) if radius > 1 else None

    def __missing__(self, item: Item) -> int:
        links, inner = self._way(item), self._inner
        beyond = 0
        if inner is not None and len(links) <= _WIDEST:
            beyond = sum([hash((slot, inner[other])) for other, slot, _ in links])
        return self.setdefault(item, hash((item.label, beyond)))


def _has_weights(item: Item) -> bool:
    return any(
        isinstance(w, Weight) and w.tensor.size >= _TELLING_SIZE for _, w, _ in item.operands
    )


def _output_name(item: Item) -> Hashable:
    """Exporters number their values, so a name settles only what structure leaves open."""
    if item.op[0] in (INPUT, OUTPUT):
        return None
    return item.op, item.node.outputs[0].name if item.node and item.node.outputs else item.name
