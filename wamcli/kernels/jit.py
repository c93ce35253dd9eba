"""Common support for the Numba kernels: compile options, and vectorizable exp2 and max intrinsics."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import event
from numba.extending import intrinsic

LOG2_E = np.float32(1.4426950408889634)
# Least-squares fit of 2^x on [-0.5, 0.5] at Chebyshev nodes, highest power first; relative error 2e-7.
_EXP2_POLYNOMIAL = (1.3390863e-3, 9.6760319e-3, 5.5503571e-2, 2.4022107e-1, 6.9314719e-1, 1.0)


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use and cache it on disk. The fast-math flags preserve NaN and infinity."""
    # Without forced inlining, a callee is compiled twice with different rounding, and the run that compiles a kernel
    # calls a different version than the runs that load it from the cache.
    options = {
        "nogil": True,
        "forceinline": True,
        "fastmath": {"reassoc", "contract", "arcp", "nsz"},
        "error_model": "numpy",
    }
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the package directory nor the user's cache directory is writable.
        return numba.njit(function, **options)


class _FirstCompilationListener(event.Listener):
    def __init__(self, callback: Callable[[], None]) -> None:
        self._pending_callbacks = [callback]

    def on_start(self, _event: event.Event) -> None:
        while self._pending_callbacks:
            self._pending_callbacks.pop()()

    def on_end(self, _event: event.Event) -> None:
        pass


def register_compile_callback(callback: Callable[[], None]) -> None:
    """Call `callback` once, when the first kernel that is missing from the disk cache starts to compile."""
    event.register("numba:compile", _FirstCompilationListener(callback))


@intrinsic
def exp2(_context: Any, _value: Any) -> Any:
    """Return 2^x for float32 x <= 0 by a polynomial; a call to libm would prevent LLVM from vectorizing the loop.

    The result is clamped to at least 2^-60, so that products of a few results are never denormal, which is slow.
    """

    def generate_ir(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        float32, int32 = ir.FloatType(), ir.IntType(32)
        x = builder.select(builder.fcmp_ordered("<", arguments[0], float32(-60)), float32(-60), arguments[0])
        integer_part = builder.call(builder.module.declare_intrinsic("llvm.rint", [float32]), [x])
        fraction = builder.fsub(x, integer_part)
        result = float32(_EXP2_POLYNOMIAL[0])
        for coefficient in _EXP2_POLYNOMIAL[1:]:
            product = builder.fmul(result, fraction, flags=["contract"])
            result = builder.fadd(product, float32(coefficient), flags=["contract"])
        exponent = builder.shl(builder.fptosi(integer_part, int32), int32(23))
        return builder.bitcast(builder.add(builder.bitcast(result, int32), exponent), float32)

    return numba.float32(numba.float32), generate_ir


@intrinsic
def fmax(_context: Any, _first: Any, _second: Any) -> Any:
    """Return the maximum of two float32 values, in a form that LLVM can compile to a vector reduction."""

    def generate_ir(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        float32 = ir.FloatType()
        function = builder.module.declare_intrinsic(
            "llvm.maxnum", [float32], ir.FunctionType(float32, [float32, float32])
        )
        return builder.call(function, arguments, fastmath=["nnan", "nsz"])

    return numba.float32(numba.float32, numba.float32), generate_ir


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a contiguous float32 view or copy of a CPU tensor."""
    return tensor.detach().float().contiguous().numpy()
