"""Recognise the batch_norm operator in its several spellings, and the statistics that a call of it uses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# These read a tensor's shape or type but not its values.
METADATA = {
    *("__get__", "__len__", "size", "dim", "ndimension", "numel", "stride", "is_contiguous", "is_complex"),
    *("is_floating_point", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty"),
    *("new_full", "new_tensor", "untyped_storage", "sym_size", "_assert_tensor_metadata"),
}
INFERENCE_ONLY = "_native_batch_norm_legit_no_training"
BATCH_NORMS = {"batch_norm", "native_batch_norm", "_native_batch_norm_legit_functional", INFERENCE_ONLY}
LINEAR_OPERATORS = {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
FIRST_ARGUMENT_ONLY = {"reshape_as", "view_as", "expand_as", "type_as", "to"}  # Of the others, only the metadata.
_FUNCTIONAL_ORDER = ("input", "running_mean", "running_var", "weight", "bias", "training")
_ATEN_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training")


class BatchNormCall(NamedTuple):
    input: Tensor
    mean: Tensor
    var: Tensor
    training: bool


def operator_name(function: object) -> str:
    """Return the name without the overload, so that torch.add and aten.add.Tensor are both `add`."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def is_aten(function: object) -> bool:
    return str(getattr(function, "__module__", "")).endswith("ops.aten")


def batch_norm_call(function: object, args: Any, kwargs: dict[str, Any]) -> BatchNormCall | None:
    """Return the arguments of a batch_norm call with running statistics, or None for any other call."""
    name = operator_name(function)
    if name not in BATCH_NORMS:
        return None
    given = dict(zip(_FUNCTIONAL_ORDER if function is F.batch_norm else _ATEN_ORDER, args, strict=False)) | kwargs
    if given.get("running_mean") is None or given.get("running_var") is None:
        return None
    training = name != INFERENCE_ONLY and bool(given.get("training"))
    return BatchNormCall(given["input"], given["running_mean"], given["running_var"], training)


def packed_parts(tensor: Tensor) -> list[Tensor]:
    """Return the tensors inside a wrapper such as torchao's quantised weight, by the protocol of compilers."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage, which is the same object for a tensor and all its views."""
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):  # Sparse tensors, and those inside vmap, have none.
        return None


def fills_its_storage(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and tensor.nbytes == storage.nbytes()


def used_channels(part: Tensor, whole: Tensor) -> range | None:
    """Return the entries of the contiguous `whole` that `part` views, or None if it is no such view."""
    if storage_of(part) is not storage_of(whole) or part.ndim != 1 or not whole.is_contiguous():
        return None
    start, step = int(part.storage_offset() - whole.storage_offset()), part.stride(0) if len(part) > 1 else 1
    return range(start, start + len(part) * step, step) if step else None
