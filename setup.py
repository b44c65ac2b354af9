"""Builds the stub library through which ONNX Runtime reaches kernels compiled at run time."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("onnxfuse.custom_ops._entry", ["custom_ops/entry.c"], py_limited_api=True)
    ],
    # The stub uses nothing of Python, so one wheel serves every supported version.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
