"""Finds the packages, and builds the stub through which ONNX Runtime reaches compiled kernels."""

from setuptools import Extension, find_namespace_packages, setup

FOLDERS = {
    "onnxfuse": "onnxfuse",
    "onnxfuse.custom_ops": "custom_ops",
    "onnxfuse.patterns": "patterns",
}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{name}.{sub}" for name, at in FOLDERS.items() for sub in find_namespace_packages(at)),
    ],
    ext_modules=[
        Extension("onnxfuse.custom_ops._entry", ["custom_ops/entry.c"], py_limited_api=True)
    ],
    # The stub uses nothing of Python, so one wheel serves every supported version.
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
