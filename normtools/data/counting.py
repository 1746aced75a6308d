"""Count the samples of batches that do not hold one on each row of a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from normtools.layers.trees import tensors


def graph_count(node: Any) -> int | None:
    """How many graphs or point clouds a batch joins. Its axis 0 counts their nodes instead."""
    if isinstance(node, Mapping):
        owners = node.get("batch") if "edge_index" in node else None
        return int(owners.max()) + 1 if isinstance(owners, Tensor) and owners.numel() else None
    for name in ("num_graphs", "batch_size"):  # As in PyTorch Geometric; as in DGL and spconv.
        if isinstance(number := getattr(node, name, None), int):
            return number
    return 1 if hasattr(node, "edge_index") else None


def sample_lengths(node: Any) -> Tensor | None:
    """The nodes of each graph, or the steps of each packed sequence."""
    if isinstance(node, PackedSequence):
        steps = node.batch_sizes
        return (steps[:, None] > torch.arange(int(steps[0]), device=steps.device)).sum(0)
    if not (graphs := graph_count(node)):
        return None
    owners = node.get("batch") if isinstance(node, Mapping) else getattr(node, "batch", None)
    if isinstance(owners, Tensor) and owners.ndim == 1 and owners.dtype == torch.long:
        return owners.bincount(minlength=graphs)
    return None


def listed_samples(node: Any) -> int | None:
    """In a list of records, texts, pictures or sequences of several lengths, or in the first column that is one."""
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0])
    if isinstance(node, Mapping):
        return _in_columns(list(node.values()))
    if isinstance(node, np.ndarray):  # Of strings or objects, since numbers have become tensors.
        return len(node) if node.ndim else None
    if not isinstance(node, (list, tuple)) or not node:
        return None
    alike = len(set(map(_kind, node))) == 1
    if alike and isinstance(node[0], Tensor):  # Two may as well be an input and its target.
        return len(node) if len({t.shape[:1] for t in node}) > 1 and len(node) > 2 else None
    if alike and isinstance(node[0], (list, tuple)):
        ragged = len(set(map(len, node))) > 1
        if (ragged and not tensors(node)) or (not ragged and any(map(_is_record, node))):
            return len(node)
    elif alike and not tensors(node):
        return len(node)
    return _in_columns(node)


def _in_columns(columns: Sequence[Any]) -> int | None:
    """One with tensors is the surer guide, since a list of numbers may as well be a size."""
    lists = (column for column in columns if isinstance(column, (list, tuple, np.ndarray)))
    return listed_samples(next((column for column in columns if tensors(column)), next(lists, None)))


def _is_record(item: Sequence[Any]) -> bool:
    """One sample's fields. Not a column, which holds one kind, nor a batch, whose fields have one length."""
    lengths = set(map(_length, item))
    return len(set(map(_kind, item))) > 1 and (len(lengths) > 1 or () in lengths)


def _length(field: object) -> tuple[int, ...]:
    """Empty if it has none."""
    if isinstance(field, Mapping):
        field = next(iter(tensors(field)), None)
    if isinstance(field, Tensor):
        return tuple(field.shape[:1])
    return (len(field),) if isinstance(field, (list, tuple)) else ()


def _kind(item: object) -> object:
    """PIL has a class for each file format."""
    return (item.ndim, item.dtype) if isinstance(item, Tensor) else hasattr(item, "getbands") or type(item)
