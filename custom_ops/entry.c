/* ONNX Runtime takes custom ops only from a library path. This library forwards the call to the
   registration function that onnxfuse compiled at run time. */

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
void *PyInit__entry(void) { return 0; } /* setuptools asks the Windows linker for this name */
#else
#define EXPORT __attribute__((visibility("default")))
#endif

EXPORT void *(*onnxfuse_register)(void *options, const void *api_base, void *argument);
EXPORT void *onnxfuse_argument;

EXPORT void *RegisterCustomOps(void *options, const void *api_base) {
    return onnxfuse_register ? onnxfuse_register(options, api_base, onnxfuse_argument) : 0;
}
