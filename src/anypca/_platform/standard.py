"""Types for the part of the Array API standard that is used here.

The standard publishes none. Whatever passes the type checker against these is in the
standard, so they are also the list of what a library must provide.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import EllipsisType
from typing import Protocol, TypeAlias

DType: TypeAlias = Hashable
Flag: TypeAlias = bool  # Inside `Namespace`, the attribute `bool` hides Python's type.
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = int | slice | EllipsisType | None
Operand: TypeAlias = "Array | float"


class Array(Protocol):
    shape: Shape
    ndim: int
    size: int
    dtype: DType
    mT: Array

    def __add__(self, other: Operand, /) -> Array: ...
    def __radd__(self, other: Operand, /) -> Array: ...
    def __sub__(self, other: Operand, /) -> Array: ...
    def __rsub__(self, other: Operand, /) -> Array: ...
    def __mul__(self, other: Operand, /) -> Array: ...
    def __rmul__(self, other: Operand, /) -> Array: ...
    def __truediv__(self, other: Operand, /) -> Array: ...
    def __rtruediv__(self, other: Operand, /) -> Array: ...
    def __pow__(self, other: Operand, /) -> Array: ...
    def __rpow__(self, other: Operand, /) -> Array: ...
    def __lt__(self, other: Operand, /) -> Array: ...
    def __le__(self, other: Operand, /) -> Array: ...
    def __gt__(self, other: Operand, /) -> Array: ...
    def __ge__(self, other: Operand, /) -> Array: ...
    def __and__(self, other: Operand, /) -> Array: ...
    def __or__(self, other: Operand, /) -> Array: ...
    def __eq__(self, other: Operand, /) -> Array: ...  # type: ignore[override]
    def __ne__(self, other: Operand, /) -> Array: ...  # type: ignore[override]
    def __matmul__(self, other: Array, /) -> Array: ...
    def __neg__(self) -> Array: ...
    def __invert__(self) -> Array: ...
    def __float__(self) -> float: ...
    def __getitem__(self, key: Index | tuple[Index, ...], /) -> Array: ...
    def __setitem__(self, key: tuple[Index, ...], value: Array, /) -> None: ...


class Reduction(Protocol):
    def __call__(
        self, x: Array, /, *, axis: int | Shape | None = ..., keepdims: bool = ...
    ) -> Array: ...


class Linalg(Protocol):
    eigh: Callable[[Array], tuple[Array, Array]]
    qr: Callable[[Array], tuple[Array, Array]]
    svd: Callable[[Array], tuple[Array, Array, Array]]
    eigvalsh: Callable[[Array], Array]
    cholesky: Callable[[Array], Array]
    inv: Callable[[Array], Array]
    solve: Callable[[Array, Array], Array]


class Namespace(Protocol):
    __name__: str
    float32: DType
    float64: DType
    int8: DType
    uint8: DType
    int32: DType
    bool: DType

    abs: Callable[[Array], Array]
    conj: Callable[[Array], Array]
    exp: Callable[[Array], Array]
    floor: Callable[[Array], Array]
    isfinite: Callable[[Array], Array]
    isnan: Callable[[Array], Array]
    log: Callable[[Array], Array]
    log2: Callable[[Array], Array]
    ones_like: Callable[[Array], Array]
    round: Callable[[Array], Array]
    sign: Callable[[Array], Array]
    sin: Callable[[Array], Array]
    sqrt: Callable[[Array], Array]
    zeros_like: Callable[[Array], Array]
    copysign: Callable[[Array, Array], Array]
    maximum: Callable[[Array, Array], Array]
    minimum: Callable[[Array, Array], Array]
    where: Callable[[Array, Operand, Operand], Array]
    broadcast_to: Callable[[Array, Shape], Array]
    permute_dims: Callable[[Array, Shape], Array]
    reshape: Callable[[Array, Shape], Array]
    stack: Callable[[Sequence[Array]], Array]
    isdtype: Callable[[DType, str | tuple[str, ...]], Flag]

    all: Reduction
    any: Reduction
    argmax: Reduction
    count_nonzero: Reduction
    max: Reduction
    mean: Reduction
    min: Reduction

    def arange(self, *span: float, dtype: DType, device: object) -> Array: ...
    def argsort(self, x: Array, /, *, axis: int, stable: Flag) -> Array: ...
    def asarray(self, values: object, /, *, dtype: DType, device: object) -> Array: ...
    def astype(self, x: Array, dtype: DType, /, *, copy: Flag = ...) -> Array: ...
    def clip(self, x: Array, /, min: float = ..., max: float = ...) -> Array: ...
    def concat(self, arrays: Sequence[Array], /, *, axis: int) -> Array: ...
    def cumulative_sum(
        self, x: Array, /, *, axis: int = ..., include_initial: Flag = ...
    ) -> Array: ...
    def empty(self, shape: Shape, *, dtype: DType, device: object) -> Array: ...
    def eye(self, order: int, /, *, dtype: DType, device: object) -> Array: ...
    def flip(self, x: Array, /, *, axis: int = ...) -> Array: ...
    def full(self, shape: Shape, x: float, *, dtype: DType, device: object) -> Array: ...
    def sum(
        self,
        x: Array,
        /,
        *,
        axis: int | Shape | None = ...,
        dtype: DType = ...,
        keepdims: Flag = ...,
    ) -> Array: ...
    def sort(self, x: Array, /, *, axis: int) -> Array: ...
    def take(self, x: Array, indices: Array, /, *, axis: int) -> Array: ...
    def take_along_axis(self, x: Array, indices: Array, /, *, axis: int) -> Array: ...


def lacking(xp: object) -> list[str]:
    """List the names that a library does not provide. Float64 and complex numbers are optional."""
    names = {*Namespace.__annotations__, *vars(Namespace)} - {"float64", "conj"}
    return sorted(x for x in names if not (x.startswith("_") or hasattr(xp, x)))
