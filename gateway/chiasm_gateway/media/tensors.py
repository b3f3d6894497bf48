"""Reads and writes arrays as safetensors and .npy, two formats that cannot carry code."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from chiasm_core.errors import RequestError

Array = NDArray[Any]

NPY = b"\x93NUMPY"
PICKLES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # torch.save writes a zip
# numpy has no bfloat16, so an array of it is held as its bits.
BFLOAT16 = np.dtype("<u2")
DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": BFLOAT16.str, "I64": "<i8", "I32": "<i4"}
FORMATS = "Send the base64 of a safetensors file, or of a .npy file as numpy.save writes it."


def read_arrays(data: bytes) -> dict[str, Array]:
    """Return a file's arrays by name, with bfloat16 widened to float32. A .npy file's array is named ""."""
    try:
        if data.startswith(NPY):
            return {"": read_npy(data)}
        tensors = safetensors.deserialize(data)
    except (ValueError, safetensors.SafetensorError) as error:
        # This check comes last, because a valid safetensors file can begin with the bytes of a pickle.
        if data.startswith(PICKLES):
            fault = "this is a pickle or a zip, as torch.save writes. A pickle can run code, so none is read"
            raise RequestError(f"{fault}. {FORMATS}") from None
        raise RequestError(f"this file cannot be read ({error!s:.200}). {FORMATS}") from None
    arrays = {}
    for name, tensor in tensors:
        if (kind := tensor["dtype"]) not in DTYPES:
            raise RequestError(f"a tensor is {kind}. Send one of {', '.join(DTYPES)}.")
        array = np.frombuffer(tensor["data"], DTYPES[kind]).reshape(tensor["shape"])
        arrays[name] = (array.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else array
    return arrays


def read_npy(data: bytes) -> Array:
    """Read a .npy file. numpy.load would first allocate whatever shape its header claims."""
    file = io.BytesIO(data)
    is_old = np.lib.format.read_magic(file) == (1, 0)
    read_header: Any = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
    try:
        shape, by_columns, dtype = read_header(file)
    except Exception as error:  # it evaluates the header as a Python literal, which fails in many ways
        raise ValueError(f"its header is damaged: {error}") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects as a pickle, which can run code")
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if by_columns else "C")


def write_safetensors(arrays: Mapping[str, Array]) -> bytes:
    """Serialize contiguous arrays as a safetensors file."""

    def spec(array: Array) -> safetensors.TensorSpec:
        dtype = "bfloat16" if array.dtype == BFLOAT16 else array.dtype.name
        return safetensors.TensorSpec(
            dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )

    return bytes(safetensors.serialize({name: spec(array) for name, array in arrays.items()}))
