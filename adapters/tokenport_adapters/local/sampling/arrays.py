"""Array operations that let one sampler work on NumPy arrays and on torch tensors.

Only the operations that the two libraries spell differently are here.
"""

import sys
from typing import Any

import numpy as np

from tokenport_adapters.protocol import TensorName, TensorPart

Array = Any


def array_module(array: Array) -> Any:
    """Return `numpy` or `torch`, whichever the array belongs to."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def on_device_of(array: Array, values: Any, dtype: str = "int64") -> Array:
    """Return the values as an array of the same library, and on the same device, as `array`."""
    xp = array_module(array)
    return xp.asarray(values, dtype=getattr(xp, dtype), device=array.device)


def as_column(like: Array, values: Any, dtype: str = "float64") -> Array:
    """Return one value for each row of `like`, on its device."""
    return on_device_of(like, values, dtype)[:, None]


def copy_as_float64(array: Array) -> Array:
    xp = array_module(array)
    return xp.asarray(array, dtype=xp.float64, copy=True)


def as_bytes(row: Array, dtype: str = "<f4") -> bytes:
    return np.asarray(row if isinstance(row, np.ndarray) else row.cpu(), dtype).tobytes()


def as_part(name: TensorName, start: int, array: Array) -> TensorPart:
    return TensorPart(name, start, tuple(array.shape), as_bytes(array))


def descending(row: Array) -> Array:
    if isinstance(row, np.ndarray):
        return np.sort(row)[::-1]
    return row.sort(descending=True).values


def largest(rows: Array, count: int) -> Array:
    """Return the columns of each row's `count` largest values, in no particular order."""
    if count == 1:
        return rows.argmax(-1)[..., None]
    if not isinstance(rows, np.ndarray):
        return rows.topk(count, dim=-1, sorted=False).indices
    return np.argpartition(rows, -count, axis=-1)[..., -count:]


def gather(rows: Array, columns: Array) -> Array:
    if isinstance(rows, np.ndarray):
        return np.take_along_axis(rows, columns, axis=-1)
    return rows.gather(-1, columns)


def log_softmax(rows: Array, temperature: float = 1.0) -> Array:
    xp = array_module(rows)
    shifted = rows - xp.amax(rows, axis=-1, keepdims=True)
    if temperature != 1:
        shifted /= temperature
    shifted -= xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
