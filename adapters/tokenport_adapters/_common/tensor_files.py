"""A reader of safetensors files that validates them and reads small ones, without torch."""

import os
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec import Raw, Struct
from numpy.typing import NDArray

from tokenport_adapters.errors import LoadError

Shapes = dict[str, list[int]]

_LONGEST_HEADER = 100_000_000
_CHUNK_BYTES = 2**24
# A float is NaN or infinite if its exponent is all ones. NumPy itself has no bfloat16.
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}


class _Tensor(Struct):
    """One tensor's entry in a safetensors header."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_shapes(files: list[Path], scan: bool = False) -> Shapes:
    """Return each tensor's shape. With `scan`, also check that all values are finite."""
    shapes: Shapes = {}
    for file in files:
        try:
            with file.open("rb") as stream:
                tensors = _read_header(stream, file)
                if scan:
                    _scan(stream, tensors, file)
        except OSError as error:
            raise LoadError(f"'{file}' cannot be read: {error.strerror}") from error
        shapes |= {name: tensor.shape for name, tensor in tensors.items()}
    return shapes


def read_floats(file: Path) -> dict[str, NDArray[np.float32]]:
    """Return all of a small file's tensors in float32. They must be finite."""
    read_shapes([file], scan=True)
    with file.open("rb") as stream:
        tensors, data = _read_header(stream, file), stream.read()
    arrays = {}
    for name, tensor in tensors.items():
        if tensor.dtype not in _EXPONENTS:
            raise LoadError(f"'{file}' holds {name} as {tensor.dtype}, not F32, F16 or BF16")
        try:
            bits = np.frombuffer(data[slice(*tensor.data_offsets)], _EXPONENTS[tensor.dtype][0])
            bits = bits.reshape(tensor.shape)
        except ValueError:
            raise LoadError(f"'{file}' gives {name} a shape that its data does not fit") from None
        # A bfloat16 is the upper half of a float32.
        bits = bits.astype("<u4") << 16 if tensor.dtype == "BF16" else bits
        arrays[name] = bits.view(f"<f{bits.itemsize}").astype(np.float32)
    return arrays


def _read_header(stream: BinaryIO, file: Path) -> dict[str, _Tensor]:
    length = int.from_bytes(stream.read(8), "little")
    try:
        header = stream.read(length) if length <= _LONGEST_HEADER else b""
        entries = msgspec.json.decode(header, type=dict[str, Raw])
        entries.pop("__metadata__", None)
        tensors = {name: msgspec.json.decode(raw, type=_Tensor) for name, raw in entries.items()}
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise LoadError(f"'{file}' is not a safetensors file, or is cut short") from None
    size = os.fstat(stream.fileno()).st_size
    whole = 8 + length + max((each.data_offsets[1] for each in tensors.values()), default=0)
    if size != whole:
        raise LoadError(f"'{file}' has {size} of its {whole} bytes. Is it still being written?")
    return tensors


def _scan(stream: BinaryIO, tensors: dict[str, _Tensor], file: Path) -> None:
    base = stream.tell()
    for name, tensor in sorted(tensors.items(), key=lambda pair: pair[1].data_offsets):
        if tensor.dtype not in _EXPONENTS:
            continue
        (kind, exponent), (start, end) = _EXPONENTS[tensor.dtype], tensor.data_offsets
        stream.seek(base + max(start, 0))
        for at in range(start, end, _CHUNK_BYTES):
            data = stream.read(min(_CHUNK_BYTES, end - at))
            bits = np.frombuffer(data, kind, len(data) // np.dtype(kind).itemsize)
            if ((bits & exponent) == exponent).any():
                raise LoadError(f"'{file}' holds NaN or infinity, in {name}")
