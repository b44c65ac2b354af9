"""A small subset of Python that compiles to machine code. The host function is written in it."""
