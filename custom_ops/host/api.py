"""The parts of ONNX Runtime's C interface that the host function uses."""

import enum

from onnxfuse.custom_ops.host.launches import Driver
from onnxfuse.custom_ops.host.plans import SLOT_BITS
from onnxfuse.custom_ops.host.tables import Program
from onnxfuse.custom_ops.native.language import Address, Struct, filled_at_run_time, inline

API_VERSION = 24
FAIL, INVALID_ARGUMENT = 1, 2


class Api(enum.IntEnum):
    """Positions in `OrtApi`, a table of functions that only ever grows."""

    CreateStatus = 0
    GetErrorMessage = 2
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
    GetTensorMutableData = 51
    CreateTensorTypeAndShapeInfo = 57
    SetTensorElementType = 58
    SetDimensions = 59
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetSymbolicDimensions = 63
    MemoryInfoGetId = 72
    AllocatorFree = 76
    AllocatorGetInfo = 77
    GetAllocatorWithDefaultOptions = 78
    KernelInfoGetAttribute_float = 85
    KernelInfoGetAttribute_int64 = 86
    KernelInfoGetAttribute_string = 87
    KernelContext_GetInputCount = 88
    KernelContext_GetOutputCount = 89
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseValue = 96
    ReleaseTensorTypeAndShapeInfo = 99
    GetAvailableProviders = 125
    ReleaseAvailableProviders = 126
    AddSessionConfigEntry = 130
    ReleaseAllocator = 132
    KernelInfoGetAttributeArray_float = 162
    KernelInfoGetAttributeArray_int64 = 163
    KernelContext_GetGPUComputeStream = 193
    KernelInfoGetAttribute_tensor = 236
    HasSessionConfigEntry = 237
    GetSessionConfigEntry = 238
    KernelInfo_GetNodeName = 244
    ShapeInferContext_GetInputCount = 267
    ShapeInferContext_GetInputTypeShape = 268
    ShapeInferContext_SetOutputTypeShape = 270
    SetSymbolicDimensions = 271
    KernelContext_ParallelFor = 274
    KernelContext_GetScratchBuffer = 277
    KernelInfoGetAllocator = 278
    GetKeyValuePairs = 298
    ReleaseKeyValuePairs = 300
    GetSessionOptionsConfigEntries = 379
    GetTensorElementTypeAndShapeDataReference = 414


class Callbacks(Struct):
    """`OrtCustomOp`."""

    version: int = API_VERSION
    CreateKernel: Address = 0
    GetName: Address
    GetExecutionProviderType: Address
    GetInputType: Address
    GetInputTypeCount: Address
    GetOutputType: Address
    GetOutputTypeCount: Address
    KernelCompute: Address = 0
    KernelDestroy: Address
    GetInputCharacteristic: Address
    GetOutputCharacteristic: Address
    GetInputMemoryType: Address
    GetVariadicInputMinArity: Address
    GetVariadicInputHomogeneity: Address
    GetVariadicOutputMinArity: Address
    GetVariadicOutputHomogeneity: Address
    CreateKernelV2: Address
    KernelComputeV2: Address
    InferOutputShapeFn: Address
    GetStartVersion: Address
    GetEndVersion: Address
    GetMayInplace: Address = 0
    ReleaseMayInplace: Address = 0
    GetAliasMap: Address = 0
    ReleaseAliasMap: Address = 0


class Shared(Struct):
    """What the ops of a library have in common."""

    driver: Driver
    api: list[Address] = filled_at_run_time()
    is_withdrawn: bool = filled_at_run_time()
    """ONNX Runtime cannot unregister an op, so a withdrawn one answers to a name of no node."""
    unknown_dims: list[int] = inline(1)


class CustomOp(Struct):
    """A region on one provider. ONNX Runtime hands every callback a pointer to this."""

    callbacks: Callbacks = inline()
    name: bytes
    withdrawn_name: bytes
    provider: bytes
    on_cuda: bool
    program: Program
    shared: Shared
    plans: list[int] = inline(1 << SLOT_BITS)


class Library(Struct):
    """The ops of one domain."""

    shared: Shared = inline()
    domain_name: bytes
    ops: list[Address]
    op_count: int
    domain: Address = filled_at_run_time()
    """The `OrtCustomOpDomain` that holds the ops."""
    is_added: bool = filled_at_run_time()
    """Whether the domain holds them already."""
    is_attached: bool = filled_at_run_time()
    """Whether the options that are about to be registered on hold the domain already."""
