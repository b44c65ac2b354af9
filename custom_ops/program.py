"""Compiles a region's body to a `Program`: tables for the host function, and kernels."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from onnxfuse.custom_ops import tensors
from onnxfuse.custom_ops.body import Role
from onnxfuse.custom_ops.cpu.products import product_sources
from onnxfuse.custom_ops.cpu.source import cpu_source
from onnxfuse.custom_ops.cuda.source import boxes_per_launch, cuda_lanes
from onnxfuse.custom_ops.expr import Expr, in_order
from onnxfuse.custom_ops.host import tables
from onnxfuse.custom_ops.host.tables import NONE, Program, RuleKind
from onnxfuse.custom_ops.lowering import SPACE, Destination, Lowered, Site, step_of
from onnxfuse.custom_ops.native.data import Symbol
from onnxfuse.custom_ops.native.machine import Processor
from onnxfuse.custom_ops.tensors import ABSENT, Input, Shape


@dataclass(frozen=True)
class Compiled:
    """A program, and the LLVM assembly of the symbols that it points to."""

    program: Program
    sources: dict[str, str]


def compile_program(lowered: Lowered, processor: Processor | None) -> Compiled:
    """A region's program, with a CPU kernel unless `processor` is None."""
    program = _tables(lowered)
    if processor is None:
        return Compiled(program, {})
    sources = {}

    def link(text: str) -> Symbol:
        name = "onnxfuse_" + hashlib.sha256(repr((text, processor)).encode()).hexdigest()[:32]
        sources[name] = text.replace("@kernel(", f"@{name}(")
        return Symbol(name)

    if lowered.is_product:
        symbols: dict[str, Any] = {name: link(text) for name, text in product_sources().items()}
        program.product = tables.Product(**symbols)
    else:
        source = cpu_source(lowered.kernel, processor)
        program.cpu_kernel, program.cpu_lanes = link(source.text), source.lanes
        program.cpu_cost, program.cpu_carried = source.cost, source.carried
    return Compiled(program, sources)


def reusable_input(lowered: Lowered) -> int | None:
    """An input whose memory output 0 may take, should the two be equally large.

    Each of its elements must be read only where the output's is written, and before it.
    """
    if lowered.is_product or not (first := lowered.destinations[0]).is_whole:
        return None
    if boxes_per_launch(lowered) > 1:
        return None
    readings = Counter(number for number, _ in lowered.loads)
    for number, site in sorted(lowered.loads, key=lambda load: load[0]):
        is_direct = site is not None and not site.operands and site in first.sites_read
        if (
            is_direct
            and readings[number] == 1
            and lowered.inputs[number].dtype is lowered.outputs[0].dtype
        ):
            return number
    return None


def _tables(lowered: Lowered) -> Program:
    kernel, destinations = lowered.kernel, lowered.destinations
    users: Counter[Site] = Counter()
    for store, destination in enumerate(destinations):
        users.update(dict.fromkeys(in_order(destination.sites_read), 1 << store))
        users.update(dict.fromkeys(in_order([destination.site]), 1 << 32 + store))
    sites: dict[Site | None, int] = {site: number for number, site in enumerate(in_order(users))}
    parameters = [*lowered.inputs, *lowered.outputs]
    rules = lowered.rules
    numbers: dict[Expr | None, int] = {shape: number for number, shape in enumerate(rules)}
    numbers |= {None: NONE, ABSENT: NONE, SPACE: tables.SPACE}

    def port(tensor: int, site: Site | None, mask: int) -> tables.Port:
        size = lowered.body.stored(parameters[tensor].dtype).size
        return tables.Port(tensor=tensor, size=size, site=sites.get(site, NONE), users=mask)

    def counted(name: str, items: list[Any]) -> dict[str, Any]:
        return {f"{name}s": items, f"{name}_count": len(items)}

    def rule(shape: Shape) -> tables.Rule:
        kind, given = tensors.parts_of(shape)
        operands = [numbers[operand] for operand in shape.operands]
        if kind is RuleKind.LITERAL:
            given = tuple(max(min(item, 2**63 - 1), -(2**63)) for item in given)
        return tables.Rule(
            kind=kind, **counted("operand", operands), **counted("number", list(given))
        )

    def step(site: Site) -> tables.Site:
        frame, shape = step_of(site)
        return tables.Site(
            parent=sites[site.operands[0]] if site.operands else NONE,
            frame=numbers[frame],
            shape=numbers[shape],
            users=users[site],
            window=lowered.windows.index(site) if site in lowered.windows else NONE,
        )

    def outlet(destination: Destination, result: Expr, per_row: bool) -> tables.Store:
        copies = sum(1 << load for load in kernel.copied_loads(result))
        return tables.Store(space=numbers[destination.space], per_row=per_row, copies=copies)

    def parameter(tensor: tensors.Tensor) -> tables.Parameter:
        role = tensor.role if isinstance(tensor, Input) else None
        return tables.Parameter(
            dtype=(stored := lowered.body.stored(tensor.dtype)),
            declared=tensor.dtype,
            size=stored.size,
            shape=numbers[tensor.shape],
            is_scalar=role is Role.SCALAR,
            on_host=role is Role.HOST,
        )

    loads = [
        port(number, site, sum(1 << s for s, d in enumerate(destinations) if site in d.sites_read))
        for number, site in lowered.loads
    ]
    stores = [
        port(len(lowered.inputs) + d.output, d.site, 1 << 32 + s)
        for s, d in enumerate(destinations)
    ]
    return Program(
        parameters=[parameter(tensor) for tensor in parameters],
        input_count=len(lowered.inputs),
        output_count=len(lowered.outputs),
        **counted("rule", [rule(shape) for shape in rules]),
        **counted("site", [step(site) for site in in_order(users)]),
        ports=loads + stores,
        load_count=len(loads),
        **counted(
            "store", list(map(outlet, destinations, kernel.results, kernel.per_row, strict=False))
        ),
        **counted("sum", [numbers[shape] for shape in lowered.sums]),
        reduction_count=len(kernel.reductions),
        has_pieces=kernel.has_pieces,
        stage_count=0 if lowered.is_product else len(kernel.stages(keep=False, reload=True)),
        boxes_per_launch=boxes_per_launch(lowered),
        cuda_lanes=0 if lowered.is_product else cuda_lanes(kernel),
    )
