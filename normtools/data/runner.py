"""Turn whatever a loader yields into calls of the model."""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from normtools.data.batches import Batch
from normtools.data.counting import Count, count, count_fields, count_graphs
from normtools.data.decoder import with_decoder_input
from normtools.data.masks import Offered, agrees, given_masks, names_lengths, names_padding, with_offered
from normtools.data.signature import LABEL_KEYS, LABEL_MASK_KEYS, MASK_KEYS, Signature
from normtools.errors import DataError, some
from normtools.running.devices import copy_to
from normtools.running.process import without_compiling
from normtools.running.trees import leaves, map_tensors, named_tensors, tensors

Forward = Callable[[Any, Any], Any]
Mask = Callable[[Any], Tensor | None] | Literal[False] | None
_WITHHELD = "normtools did not give the model the batch's {}; if it needs them, pass forward=lambda model, batch: ..."


class PlainCall(NamedTuple):
    """A `forward` that makes the usual call, but of one part of the model."""

    module: nn.Module

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        runner = ModelRunner(self.module, tensors(batch)[0].device, None, False)
        return runner(runner.adapt(0, batch))


class ModelRunner:
    """Adapts batches to one model, and runs them on its device.

    Attributes:
        notes: What a report should say about inputs that were added to the batches.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, forward: Forward | None = None, mask: Mask = None
    ) -> None:
        self.model, self.device, self._forward, self._mask = model, device, forward, mask
        self._signature = Signature(forward.module if isinstance(forward, PlainCall) else model)
        self._withheld: set[str] = set()
        self.notes: set[str] = set()
        self._dtype = next((t.dtype for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()), None)

    def adapt(self, index: int, raw: Any) -> Batch:
        """Turn the loader's batch of this number into the model's arguments, masks and labels."""
        raw = self._completed(map_tensors(lambda t: t, raw, _from_numpy))
        head = self._signature.head(raw)
        payload = raw if self._forward else self._signature.arguments(raw, head)
        masks, labels = self._masks(raw, head, payload), self._labels(raw, head)
        if (counted := self._count(raw, head, payload)) is None:
            raise DataError(f"batch {index} is a {type(raw).__name__} with no batch of tensors in it; pass forward=")
        samples, by_rows, lengths = counted
        sliceable = by_rows and _one_row_each((payload, masks), samples)
        labels = labels if isinstance(labels, Tensor) and labels.shape[:1] == (samples,) else None
        if not self._forward:
            self._withheld |= self._signature.withheld(raw, head, payload)
        return Batch(payload, [index] * samples, masks, labels, sliceable, lengths)

    def __call__(self, batch: Batch) -> Any:
        return self.call(self.place(batch))

    def place(self, batch: Batch) -> Any:
        """Return a copy of the payload on the device, since models may change their input and batches run again."""
        main = None if self._forward else next(iter(tensors(batch.payload)), None)

        def placed(tensor: Tensor) -> Tensor:
            unsupported = tensor.dtype == torch.float64 and self.device.type == "mps"
            cast = (tensor is main and tensor.is_floating_point()) or unsupported
            return copy_to(tensor.detach(), self.device, self._dtype if cast else None)

        return map_tensors(placed, batch.payload, _own_copy)

    def call(self, payload: Any) -> Any:
        with without_compiling():  # An earlier forward may have loaded the compiler.
            try:
                return self._forward(self.model, payload) if self._forward else self.model(*payload[0], **payload[1])
            except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
                if self._withheld and hasattr(error, "add_note"):  # Since Python 3.11.
                    error.add_note(_WITHHELD.format(some(sorted(self._withheld))))
                raise

    def _completed(self, raw: Any) -> Any:
        """Return the batch with an input for the model's decoder, if it needs one."""
        if self._forward or "decoder_input_ids" not in self._signature.names:
            return raw
        head = self._signature.head(raw)
        if (found := with_decoder_input(self.model, head, self._labels(raw, head))) is None:
            return raw
        inputs, note = found
        self.notes.add(note)
        return inputs if head is raw else (inputs, *raw[1:])

    def _count(self, raw: Any, head: Any, payload: Any) -> Count | None:
        """Count the samples in what the user's `forward` gets, or else in the model's arguments."""
        channels = self._signature.channels
        if self._signature.takes_as_images(head):
            return Count(len(head))
        if self._forward:
            return count(raw, channels) or Count(1)
        if graphs := count_graphs(head):
            return graphs
        args, kwargs = payload
        if isinstance(head, (list, tuple)) and head is not raw and len(args) == 1:  # Labels may show its length.
            return count_fields(raw, channels)
        return count_fields([*args, *kwargs.values()], channels)

    def _labels(self, raw: Any, head: Any) -> object:
        if isinstance(raw, Mapping):
            keys = (*LABEL_KEYS, *(key for key in LABEL_MASK_KEYS if key not in self._signature.names))
            return next((raw[key] for key in keys if key in raw), None)
        if head is raw:
            return getattr(raw, "y", None) if count_graphs(raw) else None
        inputs = 1 if self._forward or isinstance(head, Mapping) else max(1, len(self._signature.required))
        if len(raw) <= inputs:
            return None
        return next((item for item in reversed(raw[1:]) if isinstance(item, Tensor) and item.ndim == 1), raw[-1])

    def _masks(self, raw: Any, head: Any, payload: Any) -> dict[str, Tensor]:
        """Return the real positions. An optional argument that has shown them is added to the payload."""
        if self._mask is not None:
            return given_masks({"mask": self._mask(raw)}) if self._mask else {}
        masks = given_masks({key: head[key] for key in MASK_KEYS if isinstance(head, Mapping) and key in head})
        offered = self._offered(raw, payload)
        inputs = (t for name, t in named_tensors(payload) if t.ndim > 1 and not name.endswith("mask"))
        masks = with_offered(masks, offered, next(inputs, None))
        for name, tensor, optional in () if self._forward else offered:
            if optional and name in masks and agrees(tensor, masks[name]):
                payload[1][name] = tensor
        return masks

    def _offered(self, raw: Any, payload: Any) -> list[Offered]:
        """Return the batch's tensors that the model's forward takes or, under the user's `forward`, may take."""
        args, kwargs = ((), {}) if self._forward else payload
        passed = _with_tensors(self._signature.by_name(args) | kwargs)
        raw = _with_tensors(raw)
        offered = [Offered(*each) for each in named_tensors(passed)]
        for name, tensor in named_tensors(raw):
            name = name.rpartition("#")[2]  # The callbacks put a position before it.
            may_be_taken = names_padding(name, tensor) or name in self._signature.names
            if name.endswith(MASK_KEYS) or (self._forward and may_be_taken):
                offered.append(Offered(name, tensor))
        items = list(raw) if isinstance(raw, (list, tuple)) else []
        places = list(self._signature.by_name(tuple(items)).items())
        # Lengths often come last, behind the labels.
        places += [(name, item) for name in filter(names_lengths, self._signature.names) for item in items[1:]]
        for number, (name, item) in enumerate(places):
            if name not in passed and isinstance(item, Tensor):
                sure = name in self._signature.required and number < min(len(items), len(self._signature.names))
                offered.append(Offered(name, item, optional=not sure))
        return offered


def _with_tensors(fields: Any) -> Any:
    """Return a batch's fields with tensors in place of lists of whole numbers, in which lengths may come."""

    def converted(field: Any) -> Any:
        whole = isinstance(field, (list, tuple)) and field and all(type(item) is int for item in field)
        return torch.tensor(field, device="cpu") if whole and max(map(abs, field)) < 2**62 else field

    if type(fields) in (list, tuple):
        return list(map(converted, fields))
    return {key: converted(value) for key, value in fields.items()} if isinstance(fields, Mapping) else fields


def _one_row_each(contents: Any, samples: int) -> bool:
    """Return True if the contents are nothing but dense tensors with an entry for each sample."""
    found = [leaf for leaf in leaves(contents) if leaf is not None]
    return all(isinstance(t, Tensor) and t.shape[:1] == (samples,) and t.layout == torch.strided for t in found)


def _own_copy(leaf: object) -> object:
    """Return a copy of a leaf such as a set. A hashable one stays itself, since the model may use it as a key."""
    if not isinstance(leaf, Hashable):
        with suppress(TypeError, RecursionError):  # It cannot be copied.
            twin = copy.copy(leaf)
            for name, value in getattr(twin, "__dict__", {}).items():
                if isinstance(value, (list, dict, set)):
                    vars(twin)[name] = copy.copy(value)
            return twin
    return leaf


def _from_numpy(leaf: object) -> object:
    if not (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"):
        return leaf
    return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
