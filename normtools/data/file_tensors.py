"""Make torch tensors of those in a file, and the bytes of changed ones."""

import sys
from typing import Any

import torch
from torch import Tensor

from normtools.errors import CheckpointError, brief
from normtools.formats.storage import Packed, Place, StoredTensor

_COMPRESSED = ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")


def read_tensor(stored: StoredTensor, what: str) -> Tensor:
    """On the CPU, in memory of its own. `what` names it in errors."""
    try:
        if isinstance(stored.place, Place):
            return _view(stored.place, bytearray(stored.place.read()))
        return _unpacked(stored, stored.place or Packed(stored.dtype), what)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise CheckpointError(f"cannot read {what} ({brief(error)}); save it again as a plain tensor") from None


def overwritten(place: Place, raw: bytes, value: Tensor) -> bytes:
    """The bytes of a place's span with new values. Those between its strides belong to other tensors, and stay."""
    span = bytearray(place.reordered(raw))
    _view(place, span).copy_(value)
    return place.reordered(bytes(span))


def _view(place: Place, span: bytearray) -> Tensor:
    if sys.byteorder != "little":
        raise CheckpointError("torch files can only be read on a little-endian machine; use safetensors")
    dtype = getattr(torch, place.dtype)
    if not span:
        return torch.empty(place.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(span, dtype=dtype).as_strided(place.shape, place.strides)


def _unpacked(stored: StoredTensor, packed: Packed, what: str) -> Tensor:
    parts: list[Any] = [read_tensor(p, what) if isinstance(p, StoredTensor) else p for p in packed.parts]
    match packed.form, parts:
        case "meta", _:
            return torch.empty(stored.shape, device="meta")
        case "numpy", [values]:
            return torch.as_tensor(values, dtype=getattr(torch, stored.dtype), device="cpu")
        case "sparse_coo", [indices, values]:
            return torch.sparse_coo_tensor(indices, values, stored.shape, device="cpu", check_invariants=True)
        case layout, [compressed, plain, values] if layout in _COMPRESSED:
            return torch.sparse_compressed_tensor(
                compressed, plain, values, stored.shape, layout=getattr(torch, layout), check_invariants=True
            )
        # torch has no public way to make a quantised tensor from its integers.
        case "quantised", [integers, scale, zero_point]:
            return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
        case "quantised", [integers, scales, zero_points, axis]:
            return torch._make_per_channel_quantized_tensor(integers, scales, zero_points, axis)
    raise CheckpointError(f"{what} is a {packed.form} tensor, which cannot be read; save it as a plain one")
