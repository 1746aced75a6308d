"""Count the samples of batches that do not hold one on each row of a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from normtools.running.trees import tensors


def graph_count(node: Any) -> int | None:
    """How many graphs or point clouds a batch joins. Its axis 0 counts their nodes instead."""
    owners = _owners(node)
    owned = int(owners.max()) + 1 if owners is not None and owners.numel() else None
    if isinstance(node, Mapping):  # Some answer to any attribute.
        # As in OpenPCDet. Elsewhere it may be the loader's setting, which a last batch falls short of.
        number = node.get("batch_size") if isinstance(node, dict) else None
        return number if isinstance(number, int) and _length(node) > (number,) else owned
    for name in ("num_graphs", "batch_size"):  # As in PyTorch Geometric; as in DGL and spconv.
        if isinstance(number := getattr(node, name, None), int):
            return number
    return owned or (1 if hasattr(node, "edge_index") else None)


def leading_graph(node: Any) -> Any:
    """The batch of graphs that comes before any other tensor, or None."""
    if graph_count(node):
        return node
    columns = node.values() if isinstance(node, Mapping) else node if isinstance(node, (list, tuple)) else ()
    return next((leading_graph(column) for column in columns if graph_count(column) or tensors(column)), None)


def sample_lengths(node: Any) -> Tensor | None:
    """The nodes of each graph, or the steps of each packed sequence."""
    if isinstance(node, PackedSequence):
        steps = node.batch_sizes
        return (steps[:, None] > torch.arange(int(steps[0]), device=steps.device)).sum(0)
    graphs, owners = graph_count(node), _owners(node)
    return owners.bincount(minlength=graphs) if graphs and owners is not None else None


def _owners(node: Any) -> Tensor | None:
    """The number of each node's graph."""
    if isinstance(node, Mapping):
        found = [node.get("batch")] if "edge_index" in node else []
    elif isinstance(node, (list, tuple)):  # As (x, edge_index, batch).
        nodes = _length(node[0]) if len(node) > 2 and _is_index(node[1], 2) and len(node[1]) == 2 else ()
        found = [t for t in node[2:] if _is_index(t, 1) and t.shape == nodes > (2,) and (t.diff() >= 0).all()]
    else:
        found = [getattr(node, "batch", None)]
    return next((t for t in found if _is_index(t, 1)), None)


def _is_index(value: object, ndim: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == ndim and value.dtype in (torch.long, torch.int)


def listed_samples(node: Any) -> int | None:
    """In a list of records, texts, pictures or sequences of several lengths, or in the first column that is one."""
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0])
    if isinstance(node, Mapping):
        return in_columns(list(node.values()))
    if isinstance(node, np.ndarray):  # Of strings or objects, since numbers have become tensors.
        return len(node) if node.ndim else None
    if not isinstance(node, (list, tuple)) or not node:
        return None
    alike = len(set(map(_kind, node))) == 1
    if alike and isinstance(node[0], Tensor):  # Two may as well be an input and its target.
        return len(node) if len({t.shape[:1] for t in node}) > 1 and len(node) > 2 else None
    if alike and isinstance(node[0], (list, tuple)):
        ragged = len(set(map(len, node))) > 1
        rows = type(node) is type(node[0]) is list and len(node) > 2  # Collating gives columns as tuples.
        if ((ragged or rows) and not tensors(node)) or (not ragged and any(map(_is_record, node))):
            return len(node)
    elif alike and (not tensors(node) or _are_records(node) or _are_graphs(node)):
        return len(node)
    return in_columns(node)


def in_columns(columns: Sequence[Any]) -> int | None:
    """One with tensors is the surer guide, since a list of numbers may as well be a size.

    A list that is as long as the labels beside it holds samples, whatever their shapes.
    """
    lists = (column for column in columns if isinstance(column, (list, tuple, np.ndarray)))
    first = next((column for column in columns if tensors(column)), next(lists, None))
    labels = filter(_holds_labels, columns)
    if type(first) in (list, tuple) and any(each is not first and _length(each) == _length(first) for each in labels):
        return _length(first)[0] or None
    pictures = {len(column) for column in columns if isinstance(column, Tensor) and column.ndim > 3}
    names = (column for column in columns if type(column) in (list, tuple) and len(column) in pictures)
    # Boxes may come first, as in the batches of Ultralytics. The pictures' file names then tell.
    return listed_samples(next((column for column in names if column and isinstance(column[0], str)), first))


def _holds_labels(column: object) -> bool:
    numbers = isinstance(column, (list, tuple)) and all(isinstance(item, (int, float)) for item in column)
    return numbers or isinstance(column, Tensor)


def _are_graphs(items: Sequence[Any]) -> bool:
    """Rather than batches that happen to hold one each."""
    single = isinstance(items, list) and all(graph_count(item) == 1 for item in items)
    return single and (len(items) > 2 or not hasattr(type(items[0]), "num_graphs"))


def _is_record(item: Sequence[Any]) -> bool:
    """One sample's fields. Not a column, which holds one kind, nor a batch, whose fields have one length."""
    lengths = set(map(_length, item))
    return len(set(map(_kind, item))) > 1 and (len(lengths) > 1 or () in lengths)


def _are_records(items: Sequence[Any]) -> bool:
    """Dicts of one sample each. In batches, all fields would have one length."""
    if len(items) <= 2 or not isinstance(items[0], Mapping):
        return False
    lengths = {_length(field) for item in items for field in item.values()}
    return len(lengths) > 1 or () in lengths


def _length(field: object) -> tuple[int, ...]:
    """Empty if it has none."""
    if isinstance(field, Mapping):
        field = next(iter(tensors(field)), None)
    if isinstance(field, Tensor):
        return tuple(field.shape[:1])
    return (len(field),) if isinstance(field, (list, tuple)) else ()


def _kind(item: object) -> object:
    """PIL has a class for each file format."""
    return (item.ndim, item.dtype) if isinstance(item, Tensor) else hasattr(type(item), "getbands") or type(item)
