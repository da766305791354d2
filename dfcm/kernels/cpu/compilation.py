"""Compile kernels for this processor on first use, and keep them in numba's disk cache."""

import functools
import hashlib
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding
from numba import config
from numba.extending import intrinsic, register_jitable


def _get_cpu_features() -> list[str]:
    if config.CPU_FEATURES is not None:
        return sorted(name[1:] for name in config.CPU_FEATURES.split(",") if name.startswith("+"))
    enabled = sorted(name for name, is_on in binding.get_host_cpu_features().items() if is_on)
    return [name for name in enabled if config.ENABLE_AVX or not name.startswith("avx")]


_TRIPLE, _FEATURES = binding.get_process_triple(), _get_cpu_features()
PROCESSOR = (_TRIPLE, config.CPU_NAME or binding.get_host_cpu_name(), *_FEATURES)

REGISTER_BYTES = 64 if "avx512f" in _FEATURES else 32 if {"avx", "avx2"} & {*_FEATURES} else 16
# Four accumulator vectors and their operands must fit in 32 registers, or 16 before AVX-512.
VECTOR_REGISTERS = 2 if _TRIPLE.startswith("x86") and REGISTER_BYTES < 64 else 4
VECTOR_BYTES = REGISTER_BYTES * VECTOR_REGISTERS


_LOCK = threading.Lock()


def stage[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function so that compiled kernels can call it."""
    return cast(Function, register_jitable(error_model="numpy", no_cpython_wrapper=True)(function))


@intrinsic
def borrow_arrays(_: Any, arguments: Any) -> Any:
    """Return `arguments` with non-owning arrays, which is safe while the caller holds references.

    Otherwise each call of a stage updates its arrays' reference counts with atomic instructions.
    """

    def clear_meminfo(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
        if isinstance(numba_type, numba.types.Array):
            meminfo = context.data_model_manager[numba_type].get_field_position("meminfo")
            return builder.insert_value(value, value.type.elements[meminfo](None), meminfo)
        for i, item_type in enumerate(
            numba_type if isinstance(numba_type, numba.types.BaseTuple) else ()
        ):
            inner = clear_meminfo(context, builder, item_type, builder.extract_value(value, i))
            value = builder.insert_value(value, inner, i)
        return value

    return arguments(arguments), lambda c, builder, _, v: clear_meminfo(c, builder, arguments, v[0])


@functools.cache
def get_kernel(build_loop: Callable[..., Any], dtype: np.dtype, *stages: Any) -> Callable[..., Any]:
    """`build_loop(*stages)`, compiled lazily for the argument types of its first call.

    If the first argument is an array, it may be read-only and, if 2-D, have any strides.
    """
    compiled = None

    def call_kernel(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            with _LOCK:
                compiled = compiled or _compile_kernel(
                    build_loop, _infer_signature(arguments), dtype, stages
                )
        return compiled(*arguments)

    return call_kernel


def _infer_signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    first, *others = map(numba.typeof, arguments)
    if isinstance(first, numba.types.Array):
        first = first.copy(layout="A" if first.ndim == 2 else "C", readonly=True)
    return first, *others


@functools.cache
def _compile_kernel(
    build_loop: Callable[..., Any],
    signature: tuple[Any, ...],
    dtype: np.dtype,
    stages: tuple[Any, ...],
) -> Any:
    function = build_loop(*stages)
    jit = functools.partial(numba.njit, [signature], nogil=True, error_model="numpy")
    if not all(map(_is_cacheable, stages)):
        return jit()(function)

    # numba's cache tracks one source file only, and processes that cache different code under one
    # name can load each other's. So the name includes the processor, dtype, stages and sources.
    files = {*Path(__file__).parents[1].rglob("*.py"), *(Path(inspect.getfile(s)) for s in stages)}
    names = [(s.__module__, s.__qualname__, s.__code__.co_firstlineno) for s in stages]
    digest = hashlib.sha256(repr([PROCESSOR, numba.__version__, names]).encode())
    for file in sorted(files):
        digest.update(file.read_bytes())
    function.__qualname__ = f"{function.__name__}_{dtype}_{digest.hexdigest()[:12]}"
    try:
        return jit(cache=True)(function)
    except RuntimeError, OSError:  # no writable cache directory
        return jit()(function)


def _is_cacheable(function: Any) -> bool:
    """Whether a source file determines the stage's code.

    False for a stage from stdin, a notebook or `exec`, and for a closure, whose captured values
    are compiled in as constants.
    """
    return (
        inspect.isfunction(function)
        and function.__closure__ is None
        and Path(inspect.getfile(function)).is_file()
    )
