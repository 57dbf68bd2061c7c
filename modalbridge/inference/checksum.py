"""The checksum of a policy or encoder file, independent of the file's byte layout."""

import hashlib
import json
from collections.abc import Mapping

import torch
from torch import Tensor

# The names and their order are part of format 1: changing either invalidates stored checksums.
DTYPE_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def compute_checksum(header: str, weights: Mapping[str, Tensor]) -> str:
    """Return the hexadecimal SHA-256 of `header` and a canonical serialization of `weights`.

    Tensors are sorted by dtype, in the order of `DTYPE_NAMES`, and then by name. The hashed
    bytes, which equal those of format 1 as written with safetensors 0.8, are:

    1. `header` in UTF-8.
    2. The byte length of part 3, as a little-endian 64-bit integer.
    3. Compact JSON with each tensor's dtype, shape and offsets, space-padded to 8-byte alignment.
    4. Each tensor's data, in row-major order.

    Raises:
        TypeError: If a tensor's dtype is not in `DTYPE_NAMES`.
    """
    for name, tensor in weights.items():
        if tensor.dtype not in DTYPE_NAMES:
            raise TypeError(f"Tensor {name!r} has the unsupported dtype {tensor.dtype}.")
    dtypes = list(DTYPE_NAMES)
    names = sorted(weights, key=lambda name: (dtypes.index(weights[name].dtype), name))
    index, offset = {}, 0
    for name in names:
        tensor = weights[name]
        dtype, offsets = DTYPE_NAMES[tensor.dtype], [offset, offset + tensor.nbytes]
        index[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        offset += tensor.nbytes
    index_bytes = json.dumps(index, ensure_ascii=False, separators=(",", ":")).encode()
    index_bytes += b" " * (-len(index_bytes) % 8)
    digest = hashlib.sha256(header.encode() + len(index_bytes).to_bytes(8, "little") + index_bytes)
    for name in names:
        if weights[name].numel():
            digest.update(weights[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
