"""A region as a custom op: registration, and the callbacks that ONNX Runtime makes."""

from onnxfuse.custom_ops.host import launches, plans, products, tiles
from onnxfuse.custom_ops.host.api import API_VERSION, FAIL, INVALID_ARGUMENT, Api, CustomOp, Library
from onnxfuse.custom_ops.host.shapes import LARGEST_SIZE, fail
from onnxfuse.custom_ops.host.tables import Layout, Run, Tensor
from onnxfuse.custom_ops.host.text import Text, add_shape, add_text
from onnxfuse.custom_ops.native.language import (
    Address,
    Struct,
    call,
    inline,
    int32,
    libc,
    local,
    poke,
    size_of,
    view,
)

HOST_INPUT = -2
"""`OrtMemTypeCPUInput`."""


class Node(Struct):
    """One node of one loaded model. Its name follows it in memory."""

    op: CustomOp
    allocator: Address
    memory_info: Address
    queue: launches.Queue = inline()


class Scratch(Struct):
    """What it takes to borrow memory during a run."""

    node: Node
    context: Address


def register(options: Address, api_base: list[Address], library: Library) -> Address:
    """`RegisterCustomOps`."""
    api = view(list[Address], call(api_base[0], API_VERSION))
    if not api:
        return outdated(api_base)
    library.shared.api, status, domain = api, 0, local(int, 1)
    if not library.domain:
        status = call(api[Api.CreateCustomOpDomain], library.domain_name, domain)
        library.domain = 0 if status else domain[0]
    if not library.is_added:
        for number in range(library.op_count):
            status = status or call(
                api[Api.CustomOpDomain_Add], library.domain, library.ops[number]
            )
        library.is_added = not status
    if status or library.is_attached:
        return status
    return call(api[Api.AddCustomOpDomain], options, library.domain)


def outdated(api_base: list[Address]) -> Address:
    """The status for an ONNX Runtime that lacks our version of the interface."""
    first_api = view(list[Address], call(api_base[0], 1))
    return call(first_api[Api.CreateStatus], FAIL, b"onnxfuse needs ONNX Runtime 1.24 or later")


def create_node(op: CustomOp, api: list[Address], info: Address, out: list[Address]) -> Address:
    """`CreateKernelV2`."""
    word = local(int, 1)
    status = call(api[Api.KernelInfo_GetNodeName], info, 0, word)
    node = view(Node, 0 if status else libc("calloc", 1, size_of(Node) + word[0]))
    if not node:
        return status or call(api[Api.CreateStatus], FAIL, b"onnxfuse ran out of memory")
    node.op = op
    status = call(api[Api.KernelInfo_GetNodeName], info, view(int, node) + size_of(Node), word)
    if op.on_cuda:
        status = status or open_device(node, info)
    if status:
        destroy_node(node)
    out[0] = 0 if status else view(int, node)
    return status


def open_device(node: Node, info: Address) -> Address:
    """Loads the node's kernels for the GPU that its provider allocates on."""
    api, word = node.op.shared.api, local(int, 1)
    status = call(api[Api.KernelInfoGetAllocator], info, 0, word)
    node.allocator = 0 if status else word[0]
    status = status or call(api[Api.AllocatorGetInfo], node.allocator, word)
    node.memory_info = word[0]
    status = status or call(api[Api.MemoryInfoGetId], node.memory_info, word)
    if status:
        return status
    problem = launches.load_image(
        node.op.shared.driver, node.op.program, int32(word[0]), node.queue
    )
    return problem and failure(node, FAIL, problem, view(list[Tensor], 0))


def destroy_node(node: Node) -> None:
    """`KernelDestroy`."""
    if node and node.allocator:
        call(node.op.shared.api[Api.ReleaseAllocator], node.allocator)
    libc("free", node)


def compute(node: Node, context: Address) -> Address:
    """`KernelComputeV2`."""
    program, run = node.op.program, local(Run, 1)[0]
    run.program, run.problem = program, view(bytes, 0)
    run.tensors = local(Tensor, program.input_count + program.output_count)
    run.layouts = local(Layout, program.rule_count)
    status = read_inputs(node, context, run)
    if status:
        return status
    plan = view(plans.Plan, 0) if run.problem else plans.take(node.op.plans, run)
    if not plan:
        return failure(node, INVALID_ARGUMENT, run.problem, run.tensors)
    status = allocate_outputs(node, context, run)
    status = status or (
        on_gpu(node, context, run, plan) if node.op.on_cuda else on_cpu(node, context, run, plan)
    )
    plans.put_back(run, plan)
    return status or (run.problem and failure(node, FAIL, run.problem, run.tensors))


def read_inputs(node: Node, context: Address, run: Run) -> Address:
    """Fills in the run's input tensors."""
    api, word = node.op.shared.api, local(int, 1)
    for number in range(run.program.input_count):
        status = call(api[Api.KernelContext_GetInput], context, number, word)
        if not status and not word[0]:
            return failure(node, INVALID_ARGUMENT, b"an input is missing", view(list[Tensor], 0))
        status = status or read_tensor(api, word[0], run.tensors[number], word)
        if status:
            return status
        if word[0] != run.program.parameters[number].dtype:
            fail(run, b"it was fused for operands of another type")
    return 0


def read_tensor(api: list[Address], value: Address, tensor: Tensor, dtype: list[int]) -> Address:
    """Fills in a tensor, and its type, from an `OrtValue`."""
    words = local(int, 4)
    start, describe = view(int, words), api[Api.GetTensorElementTypeAndShapeDataReference]
    status = call(describe, value, start + 8, start + 16, start + 24)
    status = status or call(api[Api.GetTensorMutableData], value, words)
    tensor.data, dtype[0], tensor.rank = words[0], int32(words[1]), words[3]
    tensor.dims, tensor.strides = view(list[int], words[2]), view(list[int], 0)
    return status


def allocate_outputs(node: Node, context: Address, run: Run) -> Address:
    """Gives the run's output tensors their memory."""
    api, program, word = node.op.shared.api, run.program, local(int, 1)
    for output in range(program.output_count):
        tensor = run.tensors[program.input_count + output]
        status = call(
            api[Api.KernelContext_GetOutput], context, output, tensor.dims, tensor.rank, word
        )
        if not status and not word[0]:
            return failure(node, INVALID_ARGUMENT, b"an output is missing", run.tensors)
        status = status or call(api[Api.GetTensorMutableData], word[0], word)
        if status:
            return status
        tensor.data, tensor.strides = word[0], view(list[int], 0)
    return 0


def on_cpu(node: Node, context: Address, run: Run, plan: plans.Plan) -> Address:
    """Computes the outputs on ONNX Runtime's threads."""
    pool = local(tiles.Pool, 1)[0]
    pool.parallel_for, pool.context = node.op.shared.api[Api.KernelContext_ParallelFor], context
    run.device, run.launch, run.reach = pool, tiles.launch, LARGEST_SIZE
    if run.program.product:
        products.multiply(run, pool)
    else:
        plans.follow(run, plan)
    return 0


def on_gpu(node: Node, context: Address, run: Run, plan: plans.Plan) -> Address:
    """Puts the kernels on ONNX Runtime's stream."""
    queue, scratch, stream = local(launches.Queue, 1)[0], local(Scratch, 1)[0], local(int, 1)
    status = call(node.op.shared.api[Api.KernelContext_GetGPUComputeStream], context, stream)
    scratch.node, scratch.context = node, context
    queue.driver, queue.image, queue.stream = node.queue.driver, node.queue.image, stream[0]
    queue.allocate, queue.release, queue.owner = allocate_scratch, release_scratch, scratch
    run.device, run.launch, run.reach = queue, launches.launch, launches.REACH
    if not status:
        plans.follow(run, plan)
    return status


def allocate_scratch(scratch: Scratch, size: int) -> int:
    """Memory that belongs to the run's stream, or null."""
    api, word = scratch.node.op.shared.api, local(int, 1)
    status = call(
        api[Api.KernelContext_GetScratchBuffer],
        scratch.context,
        scratch.node.memory_info,
        size,
        word,
    )
    call(api[Api.ReleaseStatus], status)
    return 0 if status else word[0]


def release_scratch(scratch: Scratch, memory: int) -> None:
    """Gives scratch memory back."""
    api = scratch.node.op.shared.api
    call(api[Api.ReleaseStatus], call(api[Api.AllocatorFree], scratch.node.allocator, memory))


def failure(node: Node, code: int, problem: bytes, inputs: list[Tensor]) -> Address:
    """A status that names the node, the problem and the input shapes, if there are any."""
    text = local(Text, 1)[0]
    text.length = 0
    add_text(text, b"onnxfuse cannot run ")
    add_text(text, node.op.name)
    add_text(text, b" node '")
    add_text(text, view(bytes, view(int, node) + size_of(Node)))
    add_text(text, b"': ")
    add_text(text, problem)
    for number in range(node.op.program.input_count if inputs else 0):
        add_text(text, b", " if number else b"; its input shapes are ")
        add_shape(text, inputs[number].rank, inputs[number].dims)
    return call(node.op.shared.api[Api.CreateStatus], code, text)


def name(op: CustomOp) -> bytes:
    """`GetName`."""
    return op.withdrawn_name if op.shared.is_withdrawn else op.name


def provider(op: CustomOp) -> bytes:
    """`GetExecutionProviderType`."""
    return op.provider


def input_count(op: CustomOp) -> int:
    """`GetInputTypeCount`."""
    return op.program.input_count


def output_count(op: CustomOp) -> int:
    """`GetOutputTypeCount`."""
    return op.program.output_count


def input_type(op: CustomOp, number: int) -> int:
    """`GetInputType`."""
    return op.program.parameters[number].dtype


def output_type(op: CustomOp, number: int) -> int:
    """`GetOutputType`."""
    return op.program.parameters[op.program.input_count + number].dtype


def declared_input_type(op: CustomOp, number: int) -> int:
    """`GetInputType`, of the op that only declares a widened region."""
    return op.program.parameters[number].declared


def declared_output_type(op: CustomOp, number: int) -> int:
    """`GetOutputType`, of the same."""
    return op.program.parameters[op.program.input_count + number].declared


def input_memory(op: CustomOp, number: int) -> int:
    """`GetInputMemoryType`."""
    return HOST_INPUT if op.on_cuda and op.program.parameters[number].on_host else 0


def zero() -> int:
    """For callbacks whose answer is always 0."""
    return 0


def one() -> int:
    """For callbacks whose answer is always 1."""
    return 1


def last_version() -> int:
    """`GetEndVersion`."""
    return 0x7FFFFFFF


def offer_input(number: int, inputs: list[int], outputs: list[int]) -> int:
    """Says that output 0 may take the memory of one input."""
    inputs[0] = libc("calloc", 2, 4)
    outputs[0] = inputs[0] + 4
    if inputs[0]:
        poke(inputs[0], 4, number)
    return inputs[0] != 0


def release_offer(inputs: int) -> None:
    """`ReleaseMayInplace`."""
    libc("free", inputs)


# `GetMayInplace` is not told which op is asking, so there is one for each answer.
def offer_first(inputs: list[int], outputs: list[int]) -> int:
    """`GetMayInplace`, for input 0."""
    return offer_input(0, inputs, outputs)


def offer_second(inputs: list[int], outputs: list[int]) -> int:
    """`GetMayInplace`, for input 1."""
    return offer_input(1, inputs, outputs)


def offer_third(inputs: list[int], outputs: list[int]) -> int:
    """`GetMayInplace`, for input 2."""
    return offer_input(2, inputs, outputs)
