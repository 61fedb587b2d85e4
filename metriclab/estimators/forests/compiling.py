"""How the forests' loops are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.extending import overload, register_jitable

from metriclab.compiling import compiled

# Without numba's runtime (`_nrt`) a kernel cannot allocate, and so needs no reference counts, which
# threads that share an array would fight over at every call.
_OPTIONS: Any = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop that Python calls."""
    # numba would notice changes to the kernel's own file only, and not to the code that it calls.
    function.__qualname__ += f"_{_SOURCES:08x}"
    return compiled(**_OPTIONS)(function)


def jitable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`."""
    return register_jitable(**_OPTIONS)(function)


def method(name: str) -> Callable[..., Any]:
    """A function with which kernels call the method `name` of a named tuple, its first argument."""

    def call(owner: Any, *arguments: Any) -> Any:
        return getattr(owner, name)(*arguments)

    @overload(call, jit_options=_OPTIONS, strict=False)
    def choose(owner: Any, *arguments: Any) -> Callable[..., Any]:
        return getattr(owner.instance_class, name)

    return call
