"""A shared library's way in: picks the build that suits the machine, and registers it.

This module is compiled for the oldest processors of an architecture, whatever the kernels need.
"""

from onnxfuse.custom_ops.host import ort, system
from onnxfuse.custom_ops.host.api import API_VERSION, FAIL, INVALID_ARGUMENT, Api, Library
from onnxfuse.custom_ops.native.language import Address, Struct, call, int32, libc, local, view

PROVIDER_KEY = b"onnxfuse.provider"
"""The session configuration entry that says whose regions to register."""


class Choice(Struct):
    """One domain's ops, for processors of at least some rank, and for one provider."""

    library: Library
    rank: int
    for_cuda: bool


class Catalog(Struct):
    """All that a shared library holds."""

    choices: list[Choice]
    """Highest rank first."""
    choice_count: int
    least_rank: int
    too_old: bytes
    """The message for a processor below `least_rank`."""
    cuda_provider: bytes
    driver: bytes
    """Null in a library without CUDA kernels."""


def register_best(
    options: Address, api_base: list[Address], catalog: Catalog, rank: int
) -> Address:
    """`RegisterCustomOps`, on a processor of this rank. It must not run in two threads at once."""
    api = view(list[Address], call(api_base[0], API_VERSION))
    if not api:
        return ort.outdated(api_base)
    if rank < catalog.least_rank:
        return call(api[Api.CreateStatus], FAIL, catalog.too_old)
    # ONNX Runtime closes a library with its options, while models loaded with them still run.
    system.keep_loaded(catalog)
    for_cuda = local(bool, 1)
    status = choose_provider(api, options, catalog, for_cuda)
    for number in range(catalog.choice_count):
        choice = catalog.choices[number]
        if not status and choice.rank <= rank and choice.for_cuda == for_cuda[0]:
            status = register_once(api, options, api_base, choice.library)
    return status


def register_once(
    api: list[Address], options: Address, api_base: list[Address], library: Library
) -> Address:
    """Options that are given a domain twice load no model, so an entry marks those they hold."""
    if has_entry(api, options, library.domain_name):
        return 0
    return ort.register(options, api_base, library) or call(
        api[Api.AddSessionConfigEntry], options, library.domain_name, b"registered"
    )


def has_entry(api: list[Address], options: Address, key: bytes) -> bool:
    """Whether the options' configuration has a key."""
    found = local(int, 1)
    found[0] = 0
    call(api[Api.ReleaseStatus], call(api[Api.HasSessionConfigEntry], options, key, found))
    return found[0] != 0


def choose_provider(
    api: list[Address], options: Address, catalog: Catalog, for_cuda: list[bool]
) -> Address:
    """Options do not show their providers. So unless told, this takes CUDA where it could work."""
    if not has_entry(api, options, PROVIDER_KEY):
        for_cuda[0] = (
            view(int, catalog.driver) != 0
            and has_provider(api, catalog.cuda_provider)
            and system.open_library(catalog.driver) != 0
        )
        return 0
    text, size = local(int, 1), local(int, 1)
    text[0], size[0] = 0, 8
    too_long = call(api[Api.GetSessionConfigEntry], options, PROVIDER_KEY, text, size)
    call(api[Api.ReleaseStatus], too_long)
    for_cuda[0] = not int32(libc("strcmp", text, b"cuda"))
    if for_cuda[0] and not catalog.driver:
        problem = b"this library has no CUDA kernels; run onnxfuse compile with --cuda"
        return call(api[Api.CreateStatus], INVALID_ARGUMENT, problem)
    if not for_cuda[0] and int32(libc("strcmp", text, b"cpu")):
        problem = b"the configuration entry onnxfuse.provider must be cpu or cuda"
        return call(api[Api.CreateStatus], INVALID_ARGUMENT, problem)
    return 0


def has_provider(api: list[Address], provider: bytes) -> bool:
    """Whether ONNX Runtime was built with a provider."""
    names, count, found = local(list[bytes], 1), local(int, 1), False
    status = call(api[Api.GetAvailableProviders], names, count)
    if not status:
        for number in range(int32(count[0])):
            found = found or not int32(libc("strcmp", names[0][number], provider))
        status = call(api[Api.ReleaseAvailableProviders], names[0], count[0])
    call(api[Api.ReleaseStatus], status)
    return found
