"""Turn whatever a loader yields into calls of the model."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from normtools.data.traits import first_layer
from normtools.errors import DataError, some
from normtools.layers.devices import CPU, copy_to
from normtools.layers.trees import leaves, map_tensors, tensors
from normtools.layers.walk import unwrap

Forward = Callable[[Any, Any], Any]
Mask = Callable[[Any], Tensor | None] | Literal[False] | None
LABEL_KEYS = ("labels", "label", "targets", "target", "y")
MASK_KEYS = ("pixel_mask", "attention_mask")


@dataclass(frozen=True, eq=False)
class Batch:
    """A batch, or a slice of one.

    Attributes:
        index: Its position in the data.
        payload: What the user's `forward` takes, or else the model's (args, kwargs).
        masks: Real positions, by where the mask came from.
        sliceable: Every tensor has one entry per sample on axis 0.
        start: The position of its first sample in the data.
    """

    index: int
    payload: Any
    samples: int
    masks: dict[str, Tensor]
    labels: Tensor | None
    sliceable: bool
    start: int = 0

    @property
    def contents(self) -> tuple[Any, ...]:
        return self.payload, self.masks, self.labels

    @property
    def nbytes(self) -> int:
        return sum(t.numel() * t.element_size() for t in tensors((self.payload, self.masks))) or self.samples

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(t.shape for t in tensors(self.payload))

    @property
    def other_values(self) -> tuple[str, ...]:
        """What it holds besides tensors, such as the name of a domain."""
        return tuple(repr(leaf) for leaf in leaves(self.payload) if not isinstance(leaf, Tensor))

    def slice(self, start: int, stop: int) -> "Batch":
        part = self.map(lambda t: t[start:stop])
        return replace(part, samples=min(stop, self.samples) - start, start=self.start + start)

    def copied(self) -> "Batch":
        return self.map(lambda t: t.detach().clone())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        payload, masks, labels = map_tensors(function, self.contents)
        return replace(self, payload=payload, masks=masks, labels=labels)

    def split(self, size: int | None) -> list["Batch"]:
        if size is None or not self.sliceable or self.samples <= size:
            return [self]
        return [self.slice(start, start + size) for start in range(0, self.samples, size)]


class ModelRunner:
    """Adapts batches to one model, and runs them on its device."""

    def __init__(
        self, model: nn.Module, device: torch.device, forward: Forward | None = None, mask: Mask = None
    ) -> None:
        self.model, self.device, self._forward, self._mask = model, device, forward, mask
        parameters = inspect.signature(unwrap(model).forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._dtype = next((t.dtype for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()), None)
        main = next(iter(parameters), None)
        hints = f"{main.name} {main.annotation}".lower() if main else ""
        self._takes_list = any(word in hints for word in ("images", "list", "sequence", "batched_inputs"))
        first = first_layer(model)
        self._image_channels = first.in_channels if isinstance(first, nn.Conv2d) else None

    def adapt(self, index: int, raw: Any) -> Batch:
        raw = map_tensors(lambda t: t, raw, _from_numpy)
        only_images = self._required <= 1 and self._is_image_list(raw, strict=True)
        head = raw[0] if isinstance(raw, (list, tuple)) and raw and not only_images else raw
        payload = raw if self._forward else self._arguments(raw, head)
        inputs = tensors(payload)
        listed = _graphs(head) or self._listed_images(head)
        if listed:
            samples = listed
        elif inputs and inputs[0].ndim:
            samples = len(inputs[0])
        elif self._forward:
            samples = len(head) if isinstance(head, (list, tuple)) else 1
        else:
            raise DataError(f"batch {index} is a {type(raw).__name__} with no batch of tensors in it; pass forward=")
        masks = self._masks(raw, head)
        labels = next((raw[key] for key in LABEL_KEYS if key in raw), None) if isinstance(raw, Mapping) else None
        if head is raw and _graphs(raw) and not isinstance(raw, Mapping):
            labels = getattr(raw, "y", None)
        elif head is not raw and len(raw) > max(1, 0 if self._forward else self._required):
            labels = next((t for t in raw[1:][::-1] if isinstance(t, Tensor) and t.ndim == 1), raw[-1])
        sliceable = (
            bool(inputs)
            and not listed
            and all(
                leaf.shape[:1] == (samples,) and leaf.layout == torch.strided
                if isinstance(leaf, Tensor)
                else leaf is None
                for leaf in leaves((payload, masks))
            )
        )
        usable = isinstance(labels, Tensor) and labels.shape[:1] == (samples,)
        return Batch(index, payload, samples, masks, labels if usable else None, sliceable)

    def __call__(self, batch: Batch, context: AbstractContextManager[object] | None = None) -> Any:
        """Inputs are copied, because models may change them in place and batches are run again."""
        main = None if self._forward else next(iter(tensors(batch.payload)), None)

        def place(tensor: Tensor) -> Tensor:
            unsupported = tensor.dtype == torch.float64 and self.device.type == "mps"
            cast = (tensor is main and tensor.is_floating_point()) or unsupported
            return copy_to(tensor.detach(), self.device, self._dtype if cast else None)

        payload = map_tensors(place, batch.payload)
        with context or nullcontext():
            return self._forward(self.model, payload) if self._forward else self.model(*payload[0], **payload[1])

    def _listed_images(self, node: Any) -> int | None:
        """Detectors take a list of images of different sizes, perhaps under a key or beside its targets."""
        if isinstance(node, Mapping):
            node = next((value for value in node.values() if tensors(value)), None)
        elif isinstance(node, (list, tuple)) and node and isinstance(node[0], (list, tuple)):
            node = node[0]
        return len(node) if self._is_image_list(node, strict=False) else None

    def _is_image_list(self, node: Any, strict: bool) -> bool:
        """Of images, or of records that begin with one. `strict` rules out an (input, target) pair."""
        if not isinstance(node, (list, tuple)) or not node or self._image_channels is None:
            return False
        images = [image for item in node if isinstance(item, (Tensor, Mapping)) for image in tensors(item)[:1]]
        if len(images) != len(node) or any(image.ndim != 3 for image in images):
            return False
        alike = all(len(x) == self._image_channels and x.dtype == images[0].dtype for x in images)
        if not strict:
            return alike or self._takes_list
        # One or two items may as well be (x,) or (x, y), for a model that adds the channel axis itself.
        self._takes_list |= alike and len(node) > 2
        return alike and self._takes_list

    def _arguments(self, raw: Any, head: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named_attributes = self._required > 1 and all(hasattr(head, name) for name in self._names[: self._required])
        if named_attributes and _graphs(head) and not isinstance(head, Mapping):  # As forward(x, edge_index).
            return (), {name: value for name in self._names if (value := getattr(head, name, None)) is not None}
        if isinstance(raw, (list, tuple)) and self._required > 1 and not isinstance(head, Mapping):
            nested = isinstance(head, (list, tuple)) and len(head) == self._required
            return tuple(head if nested else raw[: self._required]), {}
        if not isinstance(head, Mapping):
            return (head,), {}
        named = {key: value for key, value in head.items() if key in self._names}
        if not self._required or all(name in named for name in self._names[: self._required]):
            required = self._names[: self._required]
            inputs = {key: value for key, value in named.items() if key in required or key not in LABEL_KEYS}
            if inputs.keys() - MASK_KEYS:
                return (), inputs
        rest = {key: value for key, value in head.items() if tensors(value) and key not in LABEL_KEYS}
        if self._any_keyword and not self._required:
            return (), rest
        if self._names and self._names[0] in ("batch", "batched_inputs"):
            return (head,), {}
        candidates = [key for key in rest if key not in MASK_KEYS and key not in named]
        candidates = [
            key for key in candidates if isinstance(rest[key], Tensor) and rest[key].is_floating_point()
        ] or candidates
        if len(candidates) != 1:
            raise DataError(
                f"cannot tell which of the batch's keys ({some(list(head), 6)}) go to the model's "
                f"forward({', '.join(self._names[:4])}); rename them or pass forward=lambda model, batch: ..."
            )
        return (head[candidates[0]],), {key: value for key, value in named.items() if key not in LABEL_KEYS}

    def _masks(self, raw: Any, head: Any) -> dict[str, Tensor]:
        if self._mask is False:
            return {}
        if self._mask is None:
            given = {key: head[key] for key in MASK_KEYS if isinstance(head, Mapping) and key in head}
        else:
            given = {"mask": self._mask(raw)}
        masks = {
            name: mask if isinstance(mask, Tensor) else torch.tensor(mask, device=CPU)
            for name, mask in given.items()
            if mask is not None
        }
        for name, mask in masks.items():
            if mask.ndim < 2 or (mask.dtype != torch.bool and not bool(((mask == 0) | (mask == 1)).all())):
                raise DataError(
                    f"{name} has shape {tuple(mask.shape)} and dtype {mask.dtype}; give a boolean (N, L) or "
                    "(N, H, W) mask that is true for real positions, or mask=False for none"
                )
        return {name: mask.bool() for name, mask in masks.items()}


def _graphs(node: Any) -> int | None:
    """How many graphs or point clouds a batch joins. Its axis 0 counts their nodes instead."""
    if isinstance(node, Mapping):
        owners = node.get("batch") if "edge_index" in node else None
        return int(owners.max()) + 1 if isinstance(owners, Tensor) and owners.numel() else None
    for name in ("num_graphs", "batch_size"):  # As in PyTorch Geometric; as in DGL and spconv.
        if isinstance(number := getattr(node, name, None), int):
            return number
    return 1 if hasattr(node, "edge_index") else None


def _from_numpy(leaf: object) -> object:
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"
    return torch.from_numpy(np.array(leaf, order="C")) if numeric else leaf


def example_call(model: nn.Module, example: Any, device: torch.device, forward: Forward | None) -> Callable[[], Any]:
    """A function that runs the model on one example batch."""
    runner = ModelRunner(model, device, forward, False)
    batch = runner.adapt(0, example)
    return lambda: runner(batch)
