"""Chooses a model's regions for both providers, and records why other nodes are left out.

CUDA gains from more than the CPU does, so its regions are chosen first. The CPU's are then chosen
inside each of them, and among the nodes that are left.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfuse.custom_ops import table
from onnxfuse.custom_ops.body import CPU, CUDA, Body, UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.functions import TRANSFORM_KEY
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.patterns import catalog, products
from onnxfuse.patterns.biases import MovedBias, move_biases
from onnxfuse.patterns.cost import Costs
from onnxfuse.patterns.editing import Editor, Names, graphs_within, is_named, subgraphs
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.growth import Group, Grower, Layout
from onnxfuse.patterns.matcher import Match, NamedPattern, find_matches
from onnxfuse.patterns.naming import name_region
from onnxfuse.patterns.reserved import reserved
from onnxfuse.patterns.shape_operands import take_in_dimensions
from onnxfuse.patterns.steps import Kind, Part, Source, Step, body_of, boundary, read_step

BIASES, CLEANUP = "biases", "cleanup"
PROVIDERS = (CPU, CUDA)


@dataclass(frozen=True)
class Choices:
    """What the user asked for."""

    enabled: Collection[str]
    """The names of patterns, the kinds of op that regions may grow over, and the other stages."""
    skipped: Collection[str] = ()
    """The patterns whose matches stay unfused."""
    keep: Collection[str] = ()
    patterns: Sequence[NamedPattern] = ()
    """The user's own. Each match is a region as it is."""
    formulas: Mapping[ir.Node, NamedPattern] = field(default_factory=dict)
    """The nodes that spell out the user's formulas. Each use of one has an entry of its own."""


@dataclass(eq=False)
class Region:
    """Steps that become one node."""

    name: str
    idioms: tuple[str, ...]
    steps: list[Step]
    inputs: list[Source]
    outputs: list[ir.Value]
    body: Body
    position: float
    providers: set[str]
    bytes_saved: int
    """By plausible shapes."""
    inner: list[Region] = field(default_factory=list)
    """The CPU's regions, where this one is for CUDA alone."""
    arithmetic: dict[ir.Node, Part] = field(default_factory=dict)
    """The nodes that make its shape operands, which its body repeats before its steps."""


@dataclass(frozen=True)
class Refusal:
    """Why a node that has a kernel is in no region, on one provider."""

    node: ir.Node
    provider: str
    reason: str


@dataclass
class GraphPlan:
    """The regions of one graph. Its biases have been moved already."""

    editor: Editor
    regions: list[Region]
    biases: list[MovedBias]
    refusals: list[Refusal]


def plan(
    model: ir.Model, roots: Iterable[ir.Graph], facts: Facts, choices: Choices
) -> Iterator[GraphPlan]:
    """A plan for each of `roots` (main graphs or functions' bodies) and for their subgraphs."""
    costs = {provider: Costs(provider, facts, model.graph) for provider in PROVIDERS}
    for root in roots:
        names = Names(root)
        for graph in list(graphs_within(root)):
            editor = Editor(model, root, graph, facts, names, choices.keep)
            with _arguments_bound(graph, facts):
                found = _Planner(editor, choices, costs).run()
            yield found


@contextlib.contextmanager
def _arguments_bound(graph: ir.Graph, facts: Facts) -> Iterator[None]:
    """While a function is planned, its attributes have the values that all its callers give."""
    references = {
        node: list(node.attributes.values())
        for node in (graph if facts.arguments else ())
        if any((node, name) in facts.arguments for name in node.attributes)
    }
    for node, attributes in references.items():
        for name in (a.name for a in attributes if (node, a.name) in facts.arguments):
            if (given := facts.arguments[node, name]) is None:
                del node.attributes[name]
            else:
                node.attributes[name] = ir.Attr(name, given.type, given.value)
    yield
    for node, attributes in references.items():
        node.attributes.clear()
        node.attributes.update((attribute.name, attribute) for attribute in attributes)


class _Planner:
    def __init__(self, editor: Editor, choices: Choices, costs: dict[str, Costs]) -> None:
        self.editor, self.facts, self.choices, self.costs = editor, editor.facts, choices, costs
        self.reasons: dict[str, dict[ir.Node, str]] = {provider: {} for provider in PROVIDERS}
        self.matches: defaultdict[ir.Node, list[Match]] = defaultdict(list)
        self.families = [named for named in catalog.FAMILIES if named.name in choices.enabled]
        self.products: dict[ir.Node, Step] = {}
        """No region grows over these."""
        self.first_of_kind: dict[object, Region] = {}
        self.models: dict[Region, Region] = {}
        """For each region, the first that is like it. A deep model repeats a few."""

    def run(self) -> GraphPlan:
        graph = self.editor.graph
        biases = move_biases(self.editor) if BIASES in self.choices.enabled else []
        self.bias_adds = {moved.add: moved for moved in biases}
        steps = self.read_steps()
        matches = itertools.chain.from_iterable(self.matches.values())
        for provider, reasons in reserved(graph, steps, self.facts, matches).items():
            self.reasons[provider] |= reasons
        layout = _layout_of(graph)
        regions = self.regions(steps.values(), layout, CUDA)
        taken = {step.node for region in regions for step in region.steps}
        for region in regions:
            self.choose_for_cpu(region)
        for node in steps.keys() - taken:
            layout.groups.pop(node, None)
        regions += self.regions(
            [step for step in steps.values() if step.node not in taken], layout, CPU
        )
        regions += list(self.product_regions(regions, layout))
        for region in regions if CLEANUP in self.choices.enabled else ():
            take_in_dimensions(region, self.editor, layout.places)
        refusals = [
            Refusal(node, provider, self.reasons[provider][node])
            for node in graph
            for provider in PROVIDERS
            if node in self.reasons[provider] and node not in self.bias_adds
        ]
        return GraphPlan(self.editor, regions, biases, refusals)

    def refuse(self, node: ir.Node, reason: str) -> None:
        for reasons in self.reasons.values():
            reasons[node] = reason

    def read_steps(self) -> dict[ir.Node, Step]:
        choices, steps = self.choices, {}
        for node in self.editor.graph:
            if table.find(node.domain, node.op_type) is None:
                continue
            try:
                if is_named(node, choices.keep):
                    raise UnsupportedError("it is kept visible, as asked")
                if TRANSFORM_KEY in node.metadata_props:
                    raise UnsupportedError("it became a product, whose result verify must see")
                steps[node] = read_step(node, self.editor.opset, self.facts)
            except UnsupportedError as error:
                self.refuse(node, str(error))
        self.products = {n: steps.pop(n) for n in list(steps) if steps[n].kind is Kind.PRODUCT}
        matched: set[ir.Node] = set()
        skipped: dict[ir.Node, str] = {}
        # Unless they choose nodes, the families only name regions, and are looked for there.
        grows = Kind.ELEMENTWISE in choices.enabled
        families = [p for p in catalog.FAMILIES if p.name in choices.skipped or not grows]
        for match in find_matches(
            steps, (*choices.patterns, *families, *catalog.IDIOMS), self.facts
        ):
            if match.pattern.name in choices.skipped:
                skipped |= dict.fromkeys(match.nodes, match.pattern.name)
            elif match.pattern.name in choices.enabled:
                self.matches[match.nodes[0]].append(match)
                matched.update(match.nodes)
                for node, position in match.coefficients:
                    steps[node].with_coefficient(position, self.facts)
        spelled: defaultdict[NamedPattern, list[ir.Node]] = defaultdict(list)
        for node in filter(choices.formulas.__contains__, reversed(steps)):
            spelled[choices.formulas[node]].append(node)
        for named, nodes in spelled.items():
            self.matches[nodes[0]].insert(0, Match(named, tuple(nodes), {}, (), self.facts))
        for node, step in list(steps.items()):
            if node in skipped:
                self.refuse(node, f"it matches {skipped[node]}, which is skipped")
            elif step.kind not in choices.enabled and node not in matched:
                self.refuse(node, f"it matches no chosen pattern, and fusing {step.kind} is off")
            else:
                continue
            del steps[node]
        return steps

    def product_regions(self, others: Sequence[Region], layout: Layout) -> Iterator[Region]:
        on_cpu = (part for r in others for part in ([r] if CPU in r.providers else r.inner))
        fused = {step.node for part in on_cpu for step in part.steps}
        obstacles = products.obstacles(self.products, self.editor, fused)
        for node, step in self.products.items():
            self.reasons[CUDA][node] = "on CUDA, ONNX Runtime runs all products"
            if Kind.PRODUCT not in self.choices.enabled:
                self.reasons[CPU][node] = f"fusing {Kind.PRODUCT} is off"
            elif node in obstacles:
                self.reasons[CPU][node] = obstacles[node]
            else:
                place = layout.places[node]
                yield Region("Product", (), [step], *boundary([step]), step.alone, place, {CPU}, 0)

    def regions(self, steps: Iterable[Step], layout: Layout, provider: str) -> list[Region]:
        reasons, costs = self.reasons[provider], self.costs[provider]
        grower = Grower((step for step in steps if step.node not in reasons), layout, costs)
        closed: dict[Group | None, str] = {}
        for node in reversed(grower.steps):
            for match in self.matches.get(node, ()):
                is_users = match.pattern in self.choices.patterns
                if (is_users or match.pattern in catalog.INDIVISIBLE) and all(
                    n in grower.steps and len(layout.groups[n].steps) == 1 for n in match.nodes
                ):
                    closed[grower.seed(match.nodes, close=is_users)] = match.pattern.name
        grower.grow()
        regions = []
        for group in grower.groups():
            try:
                if not (group.is_closed or self.pays(group, provider)):
                    raise UnsupportedError(_why_not(group))
                regions.append(
                    self.region(group, provider, closed[group] if group.is_closed else None)
                )
            except UnsupportedError as error:
                reasons.update((step.node, str(error)) for step in group.steps)
        return regions

    def pays(self, group: Group, provider: str) -> bool:
        moved = self.bias_adds.get(group.steps[0].node)
        # ONNX Runtime adds a Conv's bias on CUDA with a slow kernel of cuDNN's.
        is_conv_bias = moved is not None and moved.product.op_type == "Conv" and provider == CUDA
        return is_conv_bias or self.costs[provider].pays(
            group.steps, group.unfused, group.fused, group.inputs, group.outputs
        )

    def region(self, group: Group, provider: str, name: str | None) -> Region:
        steps, costs, place = group.steps, self.costs[CUDA], group.position
        inputs, outputs = boundary(steps)
        body = body_of(steps, inputs, outputs)
        if self.costs[provider].widens(steps, inputs, outputs):
            _check_widening(inputs, self.facts)
            body = body._replace(is_widened=True)
        kind = (body, provider, name, *self.surroundings(steps, inputs))
        if (first := self.first_of_kind.get(kind)) is None:
            lower(body)
            matches = (match for step in steps for match in self.matches.get(step.node, ()))
            found, idioms = name_region(steps, matches, self.families, self.facts)
            saved = max(sum(map(costs.unfused_traffic, steps)) - costs.traffic(inputs, outputs), 0)
        else:
            found, idioms, saved = first.name, first.idioms, first.bytes_saved
        region = Region(
            name or found, idioms, steps, inputs, outputs, body, place, {provider}, saved
        )
        self.models[region] = self.first_of_kind.setdefault(kind, region)
        return region

    def surroundings(self, steps: Sequence[Step], inputs: Sequence[Source]) -> Iterator[object]:
        """With its body, all that a region's name and the choice inside it depend on."""
        places = {step.node: place for place, step in enumerate(steps)}
        yield from map(self.reasons[CPU].get, places)
        for v in [value for value, _ in inputs] + [v for step in steps for v in step.outputs]:
            yield (
                self.facts.shape(v),
                self.facts.is_constant(v),
                v.is_graph_input(),
                v.is_graph_output(),
                v.is_graph_output() and any(user not in places for user in v.consumers()),
            )
        for node in filter(self.matches.__contains__, places):
            yield from ((m.pattern, *map(places.get, m.nodes)) for m in self.matches[node])

    def repeat_choice(self, first: Region, region: Region) -> None:
        twins, reasons = dict(zip(first.steps, region.steps, strict=True)), self.reasons[CPU]
        reasons.update((twins[s].node, reasons[s.node]) for s in first.steps if s.node in reasons)
        region.providers |= first.providers
        region.body = first.body
        for part in first.inner:
            inputs, outputs = boundary(steps := [twins[step] for step in part.steps])
            region.inner.append(replace(part, steps=steps, inputs=inputs, outputs=outputs))

    def choose_for_cpu(self, region: Region) -> None:
        if (first := self.models[region]) is not region:
            self.repeat_choice(first, region)
            return
        layout = Layout({step.node: place for place, step in enumerate(region.steps)}, {})
        inner = self.regions(region.steps, layout, CPU)
        if inner and len(inner[0].steps) == len(region.steps):
            region.providers.add(CPU)
            region.body = region.body._replace(is_widened=inner[0].body.is_widened)
        else:
            region.inner = inner


def _layout_of(graph: ir.Graph) -> Layout:
    places: dict[ir.Node, int] = {}
    pinned: dict[ir.Value, int] = {}
    for place, node in enumerate(graph):
        places[node] = place
        for held in subgraphs(node):
            for inner in graphs_within(held):
                places.update(dict.fromkeys(inner, place))
                for value in inner.outputs:
                    pinned.setdefault(value, place)
    return Layout(places, pinned)


def _check_widening(inputs: Sequence[Source], facts: Facts) -> None:
    """ONNX Runtime widens a node by casting its float16 inputs."""
    halves = [value for value, operand in inputs if operand.dtype is DType.float16]
    if not halves:
        raise UnsupportedError("it would round to float16 where ONNX Runtime does not")
    if any(value.is_initializer() and not facts.is_constant(value) for value in halves):
        raise UnsupportedError("ONNX Runtime 1.24 crashes on widening an input that has a default")


def _why_not(group: Group) -> str:
    if len(group.steps) > 1:
        return "a kernel for it and its neighbours would save too little"
    if group.obstacle:
        return f"alone it gains nothing, and it cannot join its neighbours: {group.obstacle}"
    return "alone it gains nothing, and no node beside it can be fused"
