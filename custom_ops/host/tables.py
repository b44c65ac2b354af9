"""The data that describes a region to the host function, and a box of work to a kernel."""

import enum

from onnxfuse.custom_ops.native.language import Address, Struct, filled_at_run_time, inline

MAX_RANK = 32
"""The most dimensions that an operand may have."""
BOX_RANK = 6
"""The most loops in a box. Work that needs more is cut into several boxes."""
MAX_STORES = 31
MAX_WINDOWS = 31
MAX_SUMS = 4
"""How many differently shaped tensors one region may sum."""
STRIP = 64
"""The columns of a product that are computed together. Its weights are at least that each way."""
NONE = -1
SPACE = -2
"""In place of a shape: the one that the current launch iterates over."""


class RuleKind(enum.IntEnum):
    """How a list of integers, mostly a shape, follows from earlier ones.

    A comment gives a rule's operands, then its numbers. An operand in brackets may be NONE.
    """

    SHAPE_OF = enum.auto()  # ; input
    ITEMS_OF = enum.auto()  # ; input
    DIMENSIONS = enum.auto()  # x; start, end
    PICK = enum.auto()  # items, indices
    JOIN = enum.auto()  # lists of items
    ADD = enum.auto()  # items, items
    MULTIPLY = enum.auto()  # items, items
    LITERAL = enum.auto()  # ; the items
    BROADCAST = enum.auto()  # shapes
    RESHAPE = enum.auto()  # x, target; whether 0 means 0
    FLATTEN = enum.auto()  # x; axis
    SQUEEZE = enum.auto()  # x, [axes]
    UNSQUEEZE = enum.auto()  # x, axes
    ALIGN = enum.auto()  # vector, x; axis
    SPLICE = enum.auto()  # x, the dimensions that replace one; axis
    REDUCE = enum.auto()  # x, [axes]; the first axis, when there is no list
    PRODUCT = enum.auto()  # x, weights
    TRANSPOSE = enum.auto()  # x, [permutation]
    UNTRANSPOSE = enum.auto()  # x, [permutation]
    SLICE = enum.auto()  # x, starts, ends, [axes], [steps]; indices that must exist
    SPLIT = enum.auto()  # x, [sizes]; axis, part, parts
    PAD = enum.auto()  # x, pads, [axes]; an `Outside`
    CONCAT = enum.auto()  # parts; axis
    WINDOW = enum.auto()  # the whole, then the parts up to this one; axis
    PLACE = enum.auto()  # the same


class Outside(enum.IntEnum):
    """What a view shows beyond its window. The last three are Pad's modes."""

    NO_WINDOW = 0
    NOTHING = 1
    EDGE = 2
    REFLECT = 3
    WRAP = 4


class Rule(Struct):
    """One step of a region's shape arithmetic. Its result is numbered like the rule."""

    kind: int
    operands: list[int]
    operand_count: int
    numbers: list[int]
    number_count: int


class Site(Struct):
    """One step from the position in a launch to a position in some tensor.

    Positions are flat. This step takes the `parent` site's position, in a tensor of shape `frame`,
    to the position that is broadcast there from a tensor of shape `shape`. Without a frame it
    follows the strides of the rule `shape`. A site with no parent starts from the launch.
    """

    parent: int
    frame: int
    shape: int
    users: int
    """Bit s: store s loads through this site. Bit 32 + s: it stores through it."""
    window: int
    """The bit that tells a kernel whether the position is inside the rule's window, or NONE."""


class Port(Struct):
    """A tensor that a kernel reads or writes. Inputs are numbered first, then outputs."""

    tensor: int
    size: int
    site: int
    """NONE for a scalar."""
    users: int


class Store(Struct):
    """An output, or a part of one. Stores whose spaces are equal share a launch."""

    space: int
    per_row: bool
    copies: int
    """If it only passes elements on, a bit for each load that they may come from."""


class Parameter(Struct):
    """An input or output of the region."""

    dtype: int
    declared: int
    """Its type in the model, which differs from `dtype` where ONNX Runtime widens it."""
    size: int
    shape: int
    is_scalar: bool
    on_host: bool


class Image(Struct):
    """A region's compiled CUDA kernels, for GPUs from `capability` (90 for 9.0) on."""

    capability: int
    is_portable: bool
    """Whether it also serves later major versions, as PTX does."""
    code: bytes
    kernels: list[int] = inline(4)


class Product(Struct):
    """A matrix product's kernels, from `cpu.products`."""

    tile: Address
    stream: Address
    total: Address
    threads: int = filled_at_run_time()
    """The most that have worked on it at once. This and `runs` are hints, and threads may race."""
    runs: int = filled_at_run_time()


class Program(Struct):
    """A region, as the host function sees it."""

    parameters: list[Parameter]
    input_count: int
    output_count: int
    rules: list[Rule]
    rule_count: int
    sites: list[Site]
    site_count: int
    ports: list[Port]
    load_count: int
    stores: list[Store]
    store_count: int
    """The ports after the loads are the stores."""
    sums: list[int]
    """The shapes of the tensors that are summed."""
    sum_count: int
    reduction_count: int
    has_pieces: bool
    stage_count: int
    boxes_per_launch: int

    cpu_kernel: Address = 0
    cpu_lanes: int = 0
    cpu_cost: int = 0
    """Roughly, the instructions that one vector takes."""
    cpu_carried: int = 0
    """The bytes of scratch memory that a kernel needs for each element of a row."""
    product: Product = filled_at_run_time()
    """Null, unless the region is a matrix product."""

    cuda_lanes: int
    images: list[Image] = filled_at_run_time()
    image_count: int = 0


class Tensor(Struct):
    """An input or output of one run. Null strides mean row-major order; they count elements."""

    data: int
    rank: int
    dims: list[int]
    strides: list[int]


class Layout(Struct):
    """A rule's result: a shape and, for a view, where its elements are in the tensor beneath."""

    rank: int
    dims: list[int]
    size: int
    offset: int
    outside: int
    """An `Outside`. In a window, only the indices from `low` up to `high` have elements beneath."""
    own_dims: list[int] = inline(2 * MAX_RANK)
    strides: list[int] = inline(MAX_RANK)
    low: list[int] = inline(MAX_RANK)
    high: list[int] = inline(MAX_RANK)


class Run(Struct):
    """One execution of a region."""

    program: Program
    tensors: list[Tensor]
    layouts: list[Layout]
    row_rank: int
    """How many trailing axes are reduced."""
    problem: bytes
    """Why the run fails, or null."""
    device: Address
    """What `launch` needs besides the boxes."""
    launch: Address
    reach: int
    """The most bytes by which one of a box's outer loops may move a port."""
    plan: Address
    """The one that is being recorded."""


class Box(Struct):
    """Nested loops, innermost first, followed in memory by one `Strided` for each port."""

    rank: int
    row_rank: int
    """How many of the loops make up a row that is reduced."""
    length: int
    """The elements in a row."""
    count: int
    """The number of rows, or of elements when nothing is reduced."""
    windows: int
    summed: list[int] = inline(MAX_SUMS)
    """The row length of each summed tensor, before any broadcast."""
    extent: list[int] = inline(BOX_RANK)

    # The rest is for CUDA kernels. A divisor is a multiplier, with a shift in its upper half.
    divisor: list[int] = inline(BOX_RANK)
    shares: int = filled_at_run_time()
    tiles: list[int] = inline(2)
    tile_divisor: list[int] = inline(2)
    row_shift: int = filled_at_run_time()
    splits: int = filled_at_run_time()
    phase: int = filled_at_run_time()
    partials: int = filled_at_run_time()


class Strided(Struct):
    """Where one port's elements are. Strides count bytes; a null address is not used."""

    address: int
    mode: int
    stride: list[int] = inline(BOX_RANK)


class Mode(enum.IntEnum):
    """How a CUDA thread reaches a port's elements."""

    UNUSED = 0
    VECTOR = 1
    SPLAT = 2
    EACH = 3
    """One element at a time, which takes the kernel for single elements."""
