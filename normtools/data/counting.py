"""Count the samples in a batch.

They are the rows of its first tensor, unless a batch of graphs, a packed sequence or a list of samples comes first.
A wrong count changes the report's count, the sampling error and `max_samples`, but not the statistics of the data read.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from normtools.running.trees import tensors


class Count(NamedTuple):
    """How many samples a batch holds.

    Attributes:
        by_rows: Each sample is one row of a tensor.
        lengths: The nodes of each graph, or the steps of each packed sequence.
    """

    samples: int
    by_rows: bool = False
    lengths: Tensor | None = None


def count(batch: Any, channels: int | None) -> Count | None:
    """Count a batch, or a part of one. `channels` are those of the model's images, if it takes any."""
    if isinstance(batch, PackedSequence):
        steps = batch.batch_sizes
        lengths = (steps[:, None] > torch.arange(int(steps[0]), device=steps.device)).sum(0)
        return Count(len(lengths), lengths=lengths)
    if isinstance(batch, (Tensor, np.ndarray)):
        return Count(len(batch), by_rows=isinstance(batch, Tensor)) if batch.ndim else None
    if graphs := count_graphs(batch):
        return graphs
    if not isinstance(batch, (list, tuple)):
        return count_fields(list(batch.values()) if isinstance(batch, Mapping) else tensors(batch), channels)
    if batch and (all(_is_one_sample(item, channels) for item in batch) or _are_sequences(batch)):
        return Count(len(batch))
    return count_fields(batch, channels)


def count_fields(fields: Sequence[Any], channels: int | None) -> Count | None:
    """Count the first field that holds tensors, or else the first list. Pictures go first, since boxes may too."""
    pictures = [field for field in fields if isinstance(field, Tensor) and field.ndim > 3]
    lists = [field for field in fields if isinstance(field, (list, tuple, np.ndarray))]
    first = next(iter([*pictures, *(field for field in fields if tensors(field)), *lists]), None)
    labels = (field for field in fields if field is not first and _holds_labels(field))
    if type(first) in (list, tuple) and _length(first) in map(_length, labels):
        return Count(_length(first) or 0)
    return None if first is None else count(first, channels)


def count_graphs(batch: Any) -> Count | None:
    """Count the graphs or point clouds that a batch joins, or return None if it is no such batch."""
    if isinstance(batch, Mapping):
        owners, stated = batch.get("batch") if "edge_index" in batch else None, batch.get("batch_size")
        # As in OpenPCDet. Elsewhere it may be the loader's setting, which a last batch falls short of.
        if not (isinstance(stated, int) and (_length(next(iter(tensors(batch)), None)) or 0) > stated):
            stated = None
    else:  # As in PyTorch Geometric; as in DGL and spconv.
        owners, stated = getattr(batch, "batch", None), getattr(batch, "num_graphs", getattr(batch, "batch_size", None))
    if isinstance(owners, Tensor) and owners.ndim == 1 and owners.dtype in (torch.long, torch.int):
        nodes = owners.bincount(minlength=stated if isinstance(stated, int) else 0)
        return Count(len(nodes), lengths=nodes)
    if isinstance(stated, int):
        return Count(stated)
    return Count(1) if not isinstance(batch, Mapping) and hasattr(batch, "edge_index") else None


def is_image(item: object, channels: int | None) -> bool:
    """Return True for one image with the model's channels first or last."""
    return isinstance(item, Tensor) and item.ndim == 3 and channels in (item.shape[0], item.shape[-1])


def _is_one_sample(item: Any, channels: int | None) -> bool:
    """Return True for an image, a text, a graph or a record, and False for what may be a field of a batch."""
    if isinstance(item, Tensor):  # With one channel, a last batch of one spectrogram would look like an image.
        return item.ndim == 0 or (channels != 1 and is_image(item, channels))
    if isinstance(item, tuple) and len(set(map(type, item))) == 1:  # A field, as zip(*samples) makes them.
        return False
    if graphs := count_graphs(item):
        return graphs.samples == 1
    if isinstance(item, (Mapping, list, tuple)):  # In a batch, all fields would have one length.
        fields = list(item.values() if isinstance(item, Mapping) else item)
        lengths = set(map(_length, fields))
        pictured = isinstance(item, Mapping) and channels != 1 and any(is_image(field, channels) for field in fields)
        return pictured or len(lengths) > 1 or None in lengths
    return not tensors(item)


def _are_sequences(items: Sequence[Any]) -> bool:
    """Return True for tensors that differ in their length and in nothing else."""
    if not all(isinstance(item, Tensor) for item in items):
        return False
    return len({(item.shape[1:], item.dtype) for item in items}) == 1 and len(set(map(_length, items))) > 1


def _holds_labels(field: object) -> bool:
    numbers = isinstance(field, (list, tuple)) and all(isinstance(item, (int, float)) for item in field)
    return numbers or isinstance(field, Tensor)


def _length(field: Any) -> int | None:
    return len(field) if isinstance(field, (list, tuple)) or (isinstance(field, Tensor) and field.ndim) else None
