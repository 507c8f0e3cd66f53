"""Builds the compiled core where there is a compiler. All else is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# The stable ABI has had the buffer protocol since Python 3.11. Free-threaded builds have none.
IS_STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

core = Extension(
    "psvar._native.core",
    sources=sorted(glob("psvar/_native/*.c")),
    depends=sorted(glob("psvar/_native/*.h")),
    # A fused multiply-add rounds once where numpy rounds twice.
    extra_compile_args=[
        "-O3",
        "-std=gnu11",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fvisibility=hidden",
    ],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE else [],
    py_limited_api=IS_STABLE,
    libraries=["m"],
    optional=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {})
