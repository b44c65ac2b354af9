"""An op that is a Python function: gathers a call's tensors, and enters Python once with them."""

from onnxfuse.custom_ops.host.api import FAIL, Api, CustomOp
from onnxfuse.custom_ops.host.ort import read_tensor
from onnxfuse.custom_ops.host.tables import NONE, Tensor
from onnxfuse.custom_ops.native.language import (
    WORD,
    Address,
    Struct,
    call,
    inline,
    int32,
    libc,
    local,
    peek,
    size_of,
    view,
)

REQUIRED, OPTIONAL, VARIADIC = range(3)
"""`OrtCustomOpInputOutputCharacteristic`."""
HEADER_WORDS = 2


class Overload(Struct):
    """A Python op for one provider and one choice of types."""

    op: CustomOp = inline()
    characteristics: list[int]
    is_homogeneous: bool
    opener: Address
    """The Python function that gives a new node its kernel."""
    interrupt: Address
    """`KeyboardInterrupt`."""


class Node(Struct):
    """One node of one loaded model."""

    kernel: Address
    """A Python function, of which this is a counted reference."""
    overload: Overload


class Invocation(Struct):
    """One run of a node."""

    api: list[Address]
    context: Address
    status: Address
    """Why an output could not be allocated."""


def enter(overload: Overload, function: Address, words: list[int], count: int) -> Address:
    """Calls a Python function that takes words, as bytes, and returns a problem or empty bytes."""
    lock, problem = libc("PyGILState_Ensure"), b"a Python op was interrupted"
    argument = libc("PyBytes_FromStringAndSize", words, count * WORD)
    result = argument and libc("PyObject_CallOneArg", function, argument)
    if result:
        problem = libc("PyBytes_AsString", result)
    else:
        was_interrupted = int32(libc("PyErr_ExceptionMatches", overload.interrupt))
        libc("PyErr_Clear")
        if was_interrupted:  # so that Ctrl-C still arrives, once ONNX Runtime has returned
            libc("PyErr_SetInterrupt")
    api = overload.op.shared.api
    status = peek(view(int, problem), 1) and call(api[Api.CreateStatus], FAIL, problem)
    libc("Py_DecRef", argument)
    libc("Py_DecRef", result)
    libc("PyGILState_Release", lock)
    return status


def create_node(
    overload: Overload, api: list[Address], info: Address, out: list[Address]
) -> Address:
    """`CreateKernelV2`. Python gets the overload, the API, the node's description and the node."""
    node, words = view(Node, libc("calloc", 1, size_of(Node))), local(Address, 4)
    if not node:
        return call(api[Api.CreateStatus], FAIL, b"onnxfuse ran out of memory")
    node.overload = overload
    words[0], words[1], words[2], words[3] = overload, api, info, node
    status = enter(overload, overload.opener, words, 4)
    if status:
        destroy_node(node)
    out[0] = 0 if status else view(int, node)
    return status


def destroy_node(node: Node) -> None:
    """`KernelDestroy`, which may come while the interpreter exits."""
    if node and int32(libc("Py_IsInitialized")):
        lock = libc("PyGILState_Ensure")
        libc("Py_DecRef", node.kernel)
        libc("PyGILState_Release", lock)
    libc("free", node)


def compute(node: Node, context: Address) -> Address:
    """`KernelComputeV2`.

    Python gets the invocation and the stream. Then, for each input, it gets the type (0 if the
    input is omitted), the address, the rank and the dimensions.
    """
    api, word = node.overload.op.shared.api, local(int, 1)
    status = call(api[Api.KernelContext_GetInputCount], context, word)
    count, size = 0 if status else word[0], HEADER_WORDS
    tensors, types = local(Tensor, count), local(int, count)
    for number in range(count):
        tensor = tensors[number]
        tensor.data, tensor.rank, word[0] = 0, 0, 0
        status = status or call(api[Api.KernelContext_GetInput], context, number, word)
        if word[0]:
            status = status or read_tensor(api, word[0], tensor, word)
        types[number] = word[0]
        size += 3 + tensor.rank
    status = status or call(api[Api.KernelContext_GetGPUComputeStream], context, word)
    if status:
        return status
    invocation, words, at = local(Invocation, 1)[0], local(int, size), HEADER_WORDS
    invocation.api, invocation.context, invocation.status = api, context, 0
    words[0], words[1] = view(int, invocation), word[0]
    for number in range(count):
        tensor = tensors[number]
        words[at], words[at + 1], words[at + 2] = types[number], tensor.data, tensor.rank
        for axis in range(tensor.rank):
            words[at + 3 + axis] = tensor.dims[axis]
        at += 3 + tensor.rank
    status = enter(node.overload, node.kernel, words, size)
    if invocation.status:
        call(api[Api.ReleaseStatus], status)
    return invocation.status or status


def allocate(invocation: Invocation, number: int, dims: list[int], rank: int) -> int:
    """An output's address. It is NONE if the node omits the output, or if the run has failed."""
    api, context, word = invocation.api, invocation.context, local(int, 1)
    status = invocation.status or call(api[Api.KernelContext_GetOutputCount], context, word)
    if not status and number >= word[0]:
        return NONE
    status = status or call(api[Api.KernelContext_GetOutput], context, number, dims, rank, word)
    if not status and not word[0]:
        return NONE
    invocation.status = status or call(api[Api.GetTensorMutableData], word[0], word)
    return NONE if invocation.status else word[0]


def input_characteristic(overload: Overload, number: int) -> int:
    """`GetInputCharacteristic`."""
    return overload.characteristics[number]


def is_homogeneous(overload: Overload) -> bool:
    """`GetVariadicInputHomogeneity`."""
    return overload.is_homogeneous
