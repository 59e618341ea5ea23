"""Declare the packages, and the optional C++ library of the CPU platform."""

from glob import glob

from setuptools import Extension, find_packages, setup

setup(
    # vllm_plugin/patches is a link to patches/, so that a checkout imports as an install does.
    packages=find_packages(include=["vllm_plugin*"]),
    package_data={"vllm_plugin.cli": ["templates/*"]},
    ext_modules=[
        # A plain shared library, loaded with ctypes. It picks its instruction set at run time.
        Extension(
            "vllm_plugin.devices.cpu._kernels",
            sources=sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            language="c++",
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden"],
            extra_link_args=["-fopenmp"],
            # GPU users need no compiler.
            optional=True,
        )
    ],
)
