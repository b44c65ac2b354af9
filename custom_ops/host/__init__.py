"""The host function: native code that takes a run from its input shapes to its kernel launches.

Everything here is written in the subset of `native.language`, and compiled once for all regions.
What differs between regions is data, a `tables.Program`.

    ort       the custom-op interface: inputs, outputs, errors, registration
    callouts  an op that is a Python function
    shapes    works out every shape, and checks it
    boxes     cuts the work into boxes in which every operand has plain strides
    plans     remembers both, for shapes that recur
    ports     reads a finished box
    tiles     runs boxes on the CPU
    copies    moves a tile from one layout to another
    products  runs a matrix product on the CPU, without boxes
    launches  runs boxes on a GPU
    entry     picks what a shared library registers
    system    loads libraries, on each operating system
"""
