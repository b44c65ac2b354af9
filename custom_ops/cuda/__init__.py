"""The CUDA back end: kernels as CUDA C++, compiled with the NVRTC that CuPy wraps."""
