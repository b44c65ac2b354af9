"""The CPU back end: kernels as explicit LLVM vectors."""
