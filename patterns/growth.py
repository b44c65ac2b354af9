"""Grows regions: from the outputs backwards, each step joins its users wherever that is a gain.

Every group of steps has a position among the graph's nodes. Two groups merge only if the result
can stand after all that it reads and before all that reads it. So no region is part of a cycle,
and other nodes keep their order. The rule also holds against each member's own place, which lets
any group dissolve later without disturbing the rest.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from onnxfuse.custom_ops.body import Role, UnsupportedError
from onnxfuse.patterns.cost import Costs, instructions
from onnxfuse.patterns.legality import check_views
from onnxfuse.patterns.steps import Kind, Source, Step, body_of

MOST_STEPS = 64
MOST_OPERANDS = 32
MOST_OUTPUTS = 8
MOST_USES = 256
"""A value with more users than this stays where it is, which keeps planning linear."""
_node_of = operator.attrgetter("node")


@dataclass(eq=False, slots=True)
class Group:
    """Steps that would be one kernel."""

    steps: list[Step]
    position: float
    inputs: dict[Source, None]
    outputs: list[ir.Value]
    makers: set[ir.Node | None]
    """The nodes that make its inputs."""
    is_elementwise: bool
    work: int
    """Instructions for each element."""
    widest: int
    """The elements of the largest tensor that is reduced."""
    unfused: float
    fused: float = math.inf
    is_closed: bool = False
    obstacle: str = ""
    """Why the last merge that was tried did not happen."""

    @property
    def cost(self) -> float:
        """The better of its two times."""
        return min(self.unfused, self.fused)

    def absorb(self, part: Group) -> None:
        """Adds all that another group has, reads and makes."""
        self.steps += part.steps
        self.inputs |= part.inputs
        self.outputs += part.outputs
        self.makers |= part.makers
        self.position = max(self.position, part.position)
        self.is_elementwise &= part.is_elementwise
        self.work += part.work
        self.widest = max(self.widest, part.widest)
        self.unfused += part.unfused


class Layout:
    """Where the nodes of one graph, or of one region, stand."""

    def __init__(self, places: Mapping[ir.Node, int], pinned: Mapping[ir.Value, int]) -> None:
        self.places = places
        """A node inside a subgraph has the place of the node that holds it."""
        self.pinned = pinned
        """Values that a subgraph returns directly, and its place."""
        self.groups: dict[ir.Node | None, Group] = {}

    def span(self, node: ir.Node | None, default: float) -> tuple[float, float]:
        """The earliest and latest that a node may end up."""
        place = self.places.get(node, default)  # type: ignore[arg-type]
        position = self.groups[node].position if node in self.groups else place
        return (place, position) if place < position else (position, place)


class Grower:
    """Makes the groups of some steps, for one provider."""

    def __init__(self, steps: Iterable[Step], layout: Layout, costs: Costs) -> None:
        self.layout, self.costs = layout, costs
        self.steps = {step.node: step for step in steps}
        self._places = {step: layout.places[node] for node, step in self.steps.items()}
        for step in self.steps.values():
            layout.groups[step.node] = self._single(step)

    def groups(self) -> list[Group]:
        """The groups as they are now."""
        return self._groups_of(self.steps)

    def seed(self, nodes: Iterable[ir.Node], *, close: bool) -> Group | None:
        """Makes one group of some nodes, whatever it costs. A closed group takes no others."""
        group = self._merge(self._groups_of(nodes), lambda *_: True)
        if group is not None:
            group.is_closed = close
        return group

    def grow(self) -> None:
        """Joins steps to their users, and then groups that read the same tensor to each other."""
        groups = self.layout.groups
        for node, step in reversed(self.steps.items()):
            readers = [user for v in step.outputs for user, _ in islice(v.uses(), MOST_USES)]
            users = [group for group in self._groups_of(readers) if group is not groups[node]]
            users.sort(key=lambda group: group.position)
            if len(users) > 1 and self._merge([groups[node], *users], self._is_gain):
                continue
            for user in users[:MOST_OUTPUTS]:
                self._merge([groups[node], user], self._is_gain)
        self._merge_siblings()

    def _merge_siblings(self) -> None:
        last_reader: dict[Source, ir.Node] = {}
        for group in sorted(self.groups(), key=lambda group: group.position):
            node = group.steps[0].node
            for source in group.inputs:
                if source[1].role is Role.TENSOR:
                    pair = self._groups_of([last_reader.get(source, node), node])
                    if len(pair) == 2:
                        self._merge(pair, self._is_gain)
                    last_reader[source] = node

    def _groups_of(self, nodes: Iterable[ir.Node]) -> list[Group]:
        return list({self.layout.groups[node]: None for node in nodes if node in self.steps})

    def _single(self, step: Step) -> Group:
        costs, inputs = self.costs, dict.fromkeys(step.sources())
        outputs = [value for value in step.outputs if value.uses() or value.is_graph_output()]
        widest = costs.elements(step.sources()[0][0]) if step.kind is Kind.REDUCTION else 0
        work = instructions(step.alone, costs.provider)
        unfused = costs.unfused(step, work, widest or costs.elements(outputs[0]))
        is_elementwise = step.kind is Kind.ELEMENTWISE
        place, makers = self._places[step], {value.producer() for value, _ in inputs}
        group = Group([step], place, inputs, outputs, makers, is_elementwise, work, widest, unfused)
        group.fused = self._estimate(group)
        return group

    def _estimate(self, group: Group) -> float:
        sizes = {max(self.costs.elements(value), group.widest) for value in group.outputs}
        # Boxes of several shapes share a launch only in a kernel with views and no reduction.
        launches = len(sizes) if group.is_elementwise or group.widest else 1
        extra = self.costs.turned(group.steps) if group.widest else 0
        extra -= 0 if group.is_elementwise else self.costs.unread(group.steps, group.inputs)
        return self.costs.fused(
            group.inputs, group.outputs, extra, group.work * sum(sizes), launches
        )

    def _is_gain(self, merged: Group, parts: Sequence[Group]) -> bool:
        if merged.fused < sum([part.cost for part in parts]):
            return True
        return all(step.is_alias for step in merged.steps) and len(merged.outputs) == 1

    def _merge(
        self, parts: Sequence[Group], wanted: Callable[[Group, Sequence[Group]], bool]
    ) -> Group | None:
        try:
            merged = self._combine(parts)
            if not wanted(merged, parts):
                raise UnsupportedError("together they would move more data, or repeat more work")
        except UnsupportedError as error:
            for part in parts:
                part.obstacle = str(error)
            return None
        self.layout.groups.update(dict.fromkeys(map(_node_of, merged.steps), merged))
        return merged

    def _combine(self, parts: Sequence[Group]) -> Group:
        merged = Group([], -math.inf, {}, [], set(), True, work=0, widest=0, unfused=0)
        for part in parts:
            if part.is_closed:
                raise UnsupportedError(
                    "its neighbour is the match of a pattern, which stays as it is"
                )
            merged.absorb(part)
        if len(steps := merged.steps) > MOST_STEPS:
            raise UnsupportedError(f"a region holds at most {MOST_STEPS} nodes")
        self._place(merged, parts)
        inputs, outputs = merged.inputs, merged.outputs
        if len(outputs) > MOST_OUTPUTS or len(inputs) + len(outputs) > MOST_OPERANDS:
            raise UnsupportedError(
                f"a region has at most {MOST_OPERANDS} operands and {MOST_OUTPUTS} outputs"
            )
        steps.sort(key=self._places.__getitem__)
        if not merged.is_elementwise:
            check_views(steps, self.costs.facts)
            sources = list({s: None for step in steps for s in step.sources() if s in inputs})
            merged.work = instructions(body_of(steps, sources, outputs), self.costs.provider)
        merged.fused = self._estimate(merged)
        return merged

    def _place(self, merged: Group, parts: Sequence[Group]) -> None:
        """Drops the inputs and outputs that stay within `parts`, and finds a place."""
        layout, groups = self.layout, self.layout.groups
        made, merged.outputs = merged.outputs, []
        earliest, latest = -1.0, math.inf
        for value in made:
            if len(uses := value.uses()) > MOST_USES:
                raise UnsupportedError(f"a result has more than {MOST_USES} users")
            is_needed = value.is_graph_output()
            for user, _ in uses:
                if groups.get(user) not in parts:
                    is_needed, latest = True, min(latest, layout.span(user, math.inf)[0])
            if is_needed:
                latest = min(latest, layout.pinned.get(value, math.inf))
                merged.outputs.append(value)
        inner = set(made)
        for source in [source for source in merged.inputs if source[0] in inner]:
            del merged.inputs[source]
        merged.makers = {node for node in merged.makers if groups.get(node) not in parts}
        for node in merged.makers:
            earliest = max(earliest, layout.span(node, -1)[1])
        if not earliest < merged.position < latest:
            merged.position = latest - min(latest - earliest, 1) / 2
        if not earliest < merged.position < latest:
            raise UnsupportedError("a node that cannot be fused stands between them")
