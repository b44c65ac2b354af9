"""A small subset of Python that compiles to machine code, in which the host functions are written."""
