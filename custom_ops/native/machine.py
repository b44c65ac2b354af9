"""Turns LLVM assembly into object code, and loads object code into this process."""

import ctypes
import functools
import os
import threading
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.native.data import Block

type Objects = dict[tuple[str, ...], bytes]
"""Object files, each under the symbols that it defines."""

EFFORT = 2
"""LLVM's optimization level."""
_linking = threading.Lock()
_addresses: dict[str, int] = {}


@dataclass(frozen=True)
class Processor:
    """What CPU code is compiled for, in LLVM's terms."""

    triple: str
    name: str
    features: str = ""

    def has(self, feature: str) -> bool:
        """Whether `feature` is switched on by name."""
        return f"+{feature}" in self.features.split(",")


@functools.cache
def this_processor() -> Processor:
    """The processor that this process runs on."""
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _machine(processor: Processor, effort: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=effort, reloc="pic", codemodel="small"
    )


def assemble(source: str, processor: Processor, *, effort: int = EFFORT) -> bytes:
    """An object file for LLVM assembly, from the cache if it is there."""

    def build() -> bytes:
        machine = _machine(processor, effort)
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        # Sources come already vectorised and hoisted; LLVM's full pipeline triples the time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))

    return cache.remember(_key(source, processor, effort), build)


def is_assembled(source: str, processor: Processor) -> bool:
    """Whether the cache has an entry for `assemble`."""
    return os.path.exists(cache.path_of(_key(source, processor, EFFORT)))


def _key(source: str, processor: Processor, effort: int) -> object:
    return "object", llvmlite.__version__, processor, effort, source


@functools.cache
def _linker() -> Any:
    return keep_forever(
        llvm.create_lljit_compiler(_machine(this_processor(), EFFORT), use_jit_link=True)
    )


def keep_forever(resource: Any) -> Any:
    """Keeps an object alive until the process ends."""
    # ONNX Runtime calls into loaded code until its last object dies, even at interpreter exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def load_code(objects: Objects) -> None:
    """Links the object files that are not loaded yet."""
    with _linking:
        missing = {names: code for names, code in objects.items() if names[0] not in _addresses}
        if not missing:
            return
        builder = llvm.JITLibraryBuilder().add_current_process()
        symbols = [name for names in missing for name in names]
        for code in missing.values():
            builder.add_object_img(code)
        for name in symbols:
            builder.export_symbol(name)
        library = keep_forever(builder.link(_linker(), f"onnxfuse{len(_addresses)}"))
        _addresses.update((name, library[name]) for name in symbols)


def address_of(symbol: str) -> int:
    """Where loaded code is."""
    return _addresses[symbol]


def load_block(block: Block) -> int:
    """Copies a block into memory that is never freed, and returns its address."""
    memory = keep_forever(ctypes.create_string_buffer(block.data, len(block.data)))
    start = ctypes.addressof(memory)
    for offset, target in block.pointers.items():
        address = start + target if isinstance(target, int) else address_of(target)
        ctypes.c_uint64.from_buffer(memory, offset).value = address
    return start
