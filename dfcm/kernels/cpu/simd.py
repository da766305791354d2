"""A SIMD vector type for numba, so that kernels read like scalar code and always vectorize.

A vector holds VECTOR_REGISTERS registers of consecutive values from one row of a 2-D array. Vectors
support `+ - * /`, comparisons and the functions below; a scalar operand is broadcast to the
vector's type. LLVM lowers them to the processor's native instructions.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dfcm.kernels.cpu.compilation import REGISTER_BYTES, VECTOR_REGISTERS

Vector = Any  # exists only inside compiled code
GROUP = 4  # array rows that a kernel processes at once


class VectorType(types.Type):
    def __init__(self, dtype: Any, is_mask: bool = False) -> None:
        self.dtype, self.is_mask = dtype, is_mask
        self.register_lanes = REGISTER_BYTES * 8 // dtype.bitwidth
        self.lanes = self.register_lanes * VECTOR_REGISTERS
        super().__init__(name=f"{'mask' if is_mask else 'vector'}({dtype})")

    def to_llvm(self, lanes: int | None = None) -> ir.VectorType:
        number = ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType()
        return ir.VectorType(ir.IntType(1) if self.is_mask else number, lanes or self.lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.to_llvm())


def _shuffle_lanes(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    order = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, order)


def _splat_scalar(builder: Any, number: Any, count: int) -> Any:
    empty = ir.VectorType(number.type, 1)(ir.Undefined)
    single = builder.insert_element(empty, number, ir.IntType(32)(0))
    return _shuffle_lanes(builder, single, single, [0] * count)


def _declare_function(builder: Any, name: str, signature: ir.FunctionType) -> ir.Function:
    return builder.module.globals.get(name) or ir.Function(builder.module, signature, name)


def call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    """Call the LLVM function that maps vectors to a vector of the same type."""
    vector = operands[0].type
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(vector, [vector] * len(operands))
    return builder.call(_declare_function(builder, name, signature), operands)


def _get_ptr(
    context: Any, builder: Any, numba_type: Any, array: Any, indices: Sequence[Any], pointee: Any
) -> Any:
    """A pointer to `pointee` at array[indices], with no bounds check."""
    array_struct = context.make_array(numba_type)(context, builder, array)
    position = builder.ptrtoint(array_struct.data, indices[0].type)
    for axis, index in enumerate(indices):
        stride = builder.extract_value(array_struct.strides, axis)
        if numba_type.layout == "C" and axis == numba_type.ndim - 1:
            stride = index.type(numba_type.dtype.bitwidth // 8)
        position = builder.add(position, builder.mul(index, stride))
    return builder.inttoptr(position, pointee.as_pointer())


def _to_vector(
    context: Any, builder: Any, value: Any, numba_type: Any, vector_type: VectorType
) -> Any:
    if isinstance(numba_type, VectorType):
        return value
    return _splat_scalar(
        builder, context.cast(builder, value, numba_type, vector_type.dtype), vector_type.lanes
    )


def register_elementwise(
    function: Any, arity: int, generate_ir: Callable[..., Any], is_mask: bool = False
) -> None:
    """Register `function` for vectors and scalars, as `generate_ir(builder, *vectors)`."""

    def typer(*numba_types: Any) -> VectorType | None:
        vector_types = [t for t in numba_types if isinstance(t, VectorType)]
        return VectorType(vector_types[0].dtype, is_mask) if vector_types else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = VectorType(signature.return_type.dtype)
        pairs = zip(values, signature.args, strict=True)
        return generate_ir(
            builder, *(_to_vector(context, builder, *pair, vector_type) for pair in pairs)
        )

    typers = {1: lambda a: typer(a), 2: lambda a, b: typer(a, b), 3: lambda a, b, c: typer(a, b, c)}
    type_callable(function)(lambda _: typers[arity])
    lower_builtin(function, VectorType, *[types.Any] * (arity - 1))(lower)
    if arity == 2:
        lower_builtin(function, types.Number, VectorType)(lower)


def where(mask: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Like numpy.where."""


def minimum(a: Vector, b: Vector) -> Vector:
    """The smaller value in each lane; `b` where either is NaN."""


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger value in each lane; `b` where either is NaN."""


def absolute(a: Vector) -> Vector:
    """Like numpy.absolute."""


def sqrt(a: Vector) -> Vector:
    """Like numpy.sqrt."""


def _create_arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _create_comparison(predicate: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(predicate, a, b)


def _create_extremum(predicate: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(predicate, a, b), a, b)


for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    register_elementwise(getattr(operator, _name), 2, _create_arithmetic(_code))
    register_elementwise(getattr(operator, f"i{_name}"), 2, _create_arithmetic(_code))
for _name, _code in {"lt": "<", "gt": ">", "eq": "=="}.items():
    register_elementwise(getattr(operator, _name), 2, _create_comparison(_code), is_mask=True)
register_elementwise(where, 3, lambda builder, mask, a, b: builder.select(mask, a, b))
register_elementwise(minimum, 2, _create_extremum("<"))
register_elementwise(maximum, 2, _create_extremum(">"))
register_elementwise(absolute, 1, lambda builder, a: call_llvm(builder, "fabs", a))
register_elementwise(sqrt, 1, lambda builder, a: call_llvm(builder, "sqrt", a))


@intrinsic
def count_lanes(_: Any, array: Any) -> Any:
    """The number of lanes in a vector of `array`'s dtype."""
    count = VectorType(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def broadcast(_: Any, array: Any, number: Any) -> Any:
    """A vector of `array`'s dtype with `number` in every lane."""
    vector_type = VectorType(array.dtype)

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _to_vector(context, builder, values[1], number, vector_type)

    return vector_type(array, number), generate_ir


@intrinsic
def load(_: Any, array: Any, row: Any, start: Any) -> Any:
    """array[row, start : start + lanes]"""
    vector_type = VectorType(array.dtype)

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = _get_ptr(context, builder, array, values[0], values[1:], vector_type.to_llvm())
        return builder.load(pointer, align=1)

    return vector_type(array, types.intp, types.intp), generate_ir


@intrinsic
def store(_: Any, array: Any, row: Any, start: Any, value: Any) -> Any:
    """array[row, start : start + lanes] = value, a vector or a scalar."""
    vector_type = VectorType(array.dtype)

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = _get_ptr(context, builder, array, values[0], values[1:3], vector_type.to_llvm())
        builder.store(_to_vector(context, builder, values[3], value, vector_type), pointer, align=1)

    return types.none(array, types.intp, types.intp, value), generate_ir


@intrinsic
def load_scalar(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column], without numba's test for negative indices."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        number = context.get_value_type(array.dtype)
        return builder.load(
            _get_ptr(context, builder, array, values[0], values[1:], number), align=1
        )

    return array.dtype(array, types.intp, types.intp), generate_ir


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """The sum of a vector's lanes, as float64."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        reduced = values[0]
        while (half := reduced.type.count // 2) > 0:
            halves = [
                _shuffle_lanes(builder, reduced, reduced, range(i, i + half)) for i in (0, half)
            ]
            reduced = builder.fadd(*halves)
        number = builder.extract_element(reduced, ir.IntType(32)(0))
        return context.cast(builder, number, vector.dtype, types.float64)

    return types.float64(vector), generate_ir


@intrinsic
def reduce_all(_: Any, mask: Any) -> Any:
    """Whether a comparison holds in every lane."""

    def generate_ir(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = ir.IntType(mask.lanes)
        return builder.icmp_signed("==", builder.bitcast(values[0], bits), bits(-1))

    return types.boolean(mask), generate_ir


@intrinsic
def prefetch(_: Any, position: Any) -> Any:
    """Prefetch the address `position` into the L2 cache. Never faults."""

    def generate_ir(_: Any, builder: Any, __: Any, values: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = _declare_function(builder, "llvm.prefetch.p0", signature)
        builder.call(function, [builder.inttoptr(values[0], pointer), *map(number, (0, 2, 1))])

    return types.none(types.intp), generate_ir


@intrinsic
def mask_to_bits(_: Any, mask: Any) -> Any:
    def generate_ir(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), generate_ir


@intrinsic
def find_first_bit(_: Any, bits: Any) -> Any:
    def generate_ir(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate_ir


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


def _offset_row(builder: Any, indices: Any, offset: int) -> list[Any]:
    return [builder.add(indices[0], indices[0].type(offset)), indices[1]]


@intrinsic
def transpose_square(
    _: Any, source: Any, row: Any, column: Any, target: Any, to_row: Any, to_column: Any
) -> Any:
    """Transpose the square, one register wide, at source[row, column] into `target`."""
    vector_type = VectorType(target.dtype)
    side = vector_type.register_lanes
    register = vector_type.to_llvm(side)
    zipped = [lane // 2 + side * (lane % 2) for lane in range(2 * side)]

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> None:
        def get_row_pointer(numba_type: Any, array: Any, indices: Any, i: int) -> Any:
            return _get_ptr(
                context, builder, numba_type, array, _offset_row(builder, indices, i), register
            )

        rows = [
            builder.load(get_row_pointer(source, values[0], values[1:3], i), align=1)
            for i in range(side)
        ]
        for _round in range(side.bit_length() - 1):
            rows = [
                _shuffle_lanes(builder, rows[i], rows[i + side // 2], half)
                for i in range(side // 2)
                for half in (zipped[:side], zipped[side:])
            ]
        for i, vector in enumerate(rows):
            builder.store(vector, get_row_pointer(target, values[3], values[4:6], i), align=1)

    index = types.intp
    return types.none(source, index, index, target, index, index), generate_ir


@intrinsic
def add_dot_products(
    _: Any, left: Any, j: Any, right: Any, f: Any, start: Any, stop: Any, sums: Any
) -> Any:
    """sums[j + a, f + b] += left[j + a, start:stop] · right[f + b, start:stop]

    for a < GROUP and b < VECTOR_REGISTERS. Reads whole registers, and accumulates in registers.
    """
    vector_type = VectorType(left.dtype)
    register = vector_type.to_llvm(vector_type.register_lanes)

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> None:
        left_array, left_row, right_array, right_row, start, stop, sums_array = values

        def load_rows(numba_type: Any, array: Any, first: Any, count: int) -> list[Any]:
            positions = [_offset_row(builder, [first, column], i) for i in range(count)]
            pointers = [
                _get_ptr(context, builder, numba_type, array, indices, register)
                for indices in positions
            ]
            return [builder.load(pointer, align=1) for pointer in pointers]

        entry = builder.block
        loop, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        column = builder.phi(stop.type)
        accumulators = [builder.phi(register) for _ in range(GROUP * VECTOR_REGISTERS)]
        rights = load_rows(right, right_array, right_row, VECTOR_REGISTERS)
        pairs = [(a, b) for a in load_rows(left, left_array, left_row, GROUP) for b in rights]
        dots = [
            call_llvm(builder, "fmuladd", *ab, s) for ab, s in zip(pairs, accumulators, strict=True)
        ]
        next_column = builder.add(column, stop.type(register.count))
        for phi, value in zip([column, *accumulators], [next_column, *dots], strict=True):
            phi.add_incoming(start if phi is column else phi.type(None), entry)
            phi.add_incoming(value, loop)
        builder.cbranch(builder.icmp_signed("<", next_column, stop), loop, done)

        builder.position_at_end(done)
        folded = _reduce_registers(builder, dots)
        for a in range(GROUP):
            row_lanes = range(a * VECTOR_REGISTERS, (a + 1) * VECTOR_REGISTERS)
            position = _offset_row(builder, [left_row, right_row], a)
            row_sums = _shuffle_lanes(builder, folded, folded, row_lanes)
            _add_to_memory(context, builder, sums, sums_array, position, row_sums)

    index = types.intp
    return types.none(left, index, right, index, index, index, sums), generate_ir


@intrinsic
def add_vector(_: Any, sums: Any, row: Any, start: Any, vector: Any) -> Any:
    """sums[row, start : start + lanes] += vector, where `sums` may have a wider dtype."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> None:
        _add_to_memory(context, builder, sums, values[0], values[1:3], values[3])

    return types.none(sums, types.intp, types.intp, vector), generate_ir


@intrinsic
def add_multiple(
    _: Any, sums: Any, row: Any, terms: Any, term_row: Any, column: Any, factor: Any
) -> Any:
    """sums[row, column:] += factor · terms[term_row, column:], for one register of float64."""
    vector_type = VectorType(types.float64)
    register = vector_type.to_llvm(vector_type.register_lanes)

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> None:
        sums_array, row, terms_array, term_row, column, factor = values
        pointer = _get_ptr(context, builder, terms, terms_array, [term_row, column], register)
        factors = _splat_scalar(builder, factor, register.count)
        product = builder.fmul(builder.load(pointer, align=1), factors)
        _add_to_memory(context, builder, sums, sums_array, [row, column], product)

    index = types.intp
    return types.none(sums, index, terms, index, index, types.float64), generate_ir


def _add_to_memory(
    context: Any, builder: Any, numba_type: Any, array: Any, indices: Any, vector: Any
) -> None:
    target = VectorType(numba_type.dtype).to_llvm(vector.type.count)
    pointer = _get_ptr(context, builder, numba_type, array, indices, target)
    vector = vector if vector.type == target else builder.fpext(vector, target)
    builder.store(builder.fadd(builder.load(pointer, align=1), vector), pointer, align=1)


def _reduce_registers(builder: Any, registers: list[Any]) -> Any:
    """One vector that holds the sum of each register's lanes."""
    vectors = registers
    while len(vectors) > 1:  # concatenate pairs
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_shuffle_lanes(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    (vector,) = vectors
    while (count := vector.type.count) > len(registers):  # add adjacent lanes
        halves = [_shuffle_lanes(builder, vector, vector, range(i, count, 2)) for i in (0, 1)]
        vector = builder.fadd(*halves)
    return vector
