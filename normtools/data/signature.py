"""Match the parts of a batch to the parameters of a model's forward."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from normtools.data.counting import graph_count
from normtools.data.model_info import first_layer
from normtools.errors import DataError, some
from normtools.layers.walk import unwrap
from normtools.running.trees import tensors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
LABEL_KEYS = ("labels", "label", "targets", "target", "y")
MASK_KEYS = ("pixel_mask", "attention_mask", "decoder_attention_mask")


class Signature:
    """What a model's forward takes.

    In the methods, `raw` is a batch as the loader gave it, and `head` is the part of it that holds the input.

    Attributes:
        required: The names of the positional parameters that have no default.
    """

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(unwrap(model).forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.required = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        main = next(iter(parameters), None)
        hints = f"{main.name} {main.annotation}".lower() if main else ""
        first = first_layer(model)
        self._image_channels = first.in_channels if isinstance(first, nn.Conv2d) else None
        self._takes_list = any(word in hints for word in ("list", "sequence", "batched_inputs"))
        self._takes_list |= "images" in hints and self._image_channels != 1
        self._adds_channels = False

    def head(self, raw: Any) -> Any:
        """The first item of a sequence, unless the whole sequence is a list of images."""
        if not isinstance(raw, (list, tuple)) or not raw or isinstance(raw, PackedSequence):
            return raw
        if len(self.required) > 1 or not (images := self._images(raw)):
            return raw[0]
        # A few may as well be (x, y) or a triplet, in a batch as large as the channels that the model adds itself.
        self._adds_channels |= not self._alike(images)
        self._takes_list |= not self._adds_channels and len(images) + (len({t.shape for t in images}) > 1) > 3
        return raw if self._takes_list and not self._adds_channels else raw[0]

    def listed_pairs(self, raw: Any) -> int | None:
        """In a list of (image, target), or of dicts. One or two tuples of images may as well be columns."""
        if isinstance(raw, list) and all(isinstance(record, Mapping) for record in raw):
            images = self._images(raw)
            return len(raw) if images and self._alike(images) and not self._adds_channels else None
        if not (isinstance(raw, list) and all(isinstance(pair, tuple) and pair for pair in raw)):
            return None
        if not (images := self._images([pair[0] for pair in raw])) or not self._alike(images):
            return None
        fields = self._images(raw[0])
        return None if len(raw) <= 2 and fields and self._alike(fields) else len(raw)

    def listed_images(self, head: Any) -> int | None:
        """Detectors take a list of images of different sizes, perhaps under a key or beside its targets."""
        if isinstance(head, Mapping):
            head = next((value for value in head.values() if tensors(value)), None)
        elif isinstance(head, (list, tuple)) and head and isinstance(head[0], (list, tuple)):
            head = head[0]
        images = self._images(head)
        return len(images) if images and (self._takes_list or self._alike(images)) else None

    def arguments(self, raw: Any, head: Any) -> Arguments:
        if isinstance(head, Mapping):
            return self._from_mapping(head)
        if len(self.required) <= 1:
            return (head,), {}
        if graph_count(head) and all(hasattr(head, name) for name in self.required):  # As forward(x, edge_index).
            return (), {name: value for name in self._names if (value := getattr(head, name, None)) is not None}
        if not isinstance(raw, (list, tuple)):
            return (head,), {}
        nested = isinstance(head, (list, tuple)) and len(head) == len(self.required) and not isinstance(head[0], str)
        return tuple(head if nested else raw[: len(self.required)]), {}

    def by_name(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False))

    def withheld(self, batch: Mapping[str, Any], arguments: Arguments) -> set[str]:
        """The labels that the forward takes, and is not given."""
        return {key for key in LABEL_KEYS if key in batch and key in self._names and key not in arguments[1]}

    def _from_mapping(self, batch: Mapping[str, Any]) -> Arguments:
        unlabelled = {key: value for key, value in batch.items() if key in self.required or key not in LABEL_KEYS}
        named = {name: unlabelled[name] for name in self._names if name in unlabelled}  # The first counts the samples.
        if named.keys() >= set(self.required) and named.keys() - MASK_KEYS:
            return (), named
        rest = {key: value for key, value in batch.items() if tensors(value) and key not in LABEL_KEYS}
        if self._any_keyword and not self.required:
            return (), rest
        if self._names[:1] in (["batch"], ["batched_inputs"]):
            return (batch,), {}
        return (self._only_input(batch, rest),), {key: value for key, value in named.items() if key not in LABEL_KEYS}

    def _only_input(self, batch: Mapping[str, Any], rest: dict[str, Any]) -> Any:
        """The one entry that can be meant for a first parameter of another name."""
        others = [value for key, value in rest.items() if key not in MASK_KEYS and key not in self._names]
        candidates = [value for value in others if isinstance(value, Tensor) and value.is_floating_point()] or others
        if len(candidates) != 1:
            raise DataError(
                f"cannot tell which of the batch's keys ({some(list(batch), 6)}) go to the model's "
                f"forward({', '.join(self._names[:4])}); rename them or pass forward=lambda model, batch: ..."
            )
        return candidates[0]

    def _images(self, items: Any) -> list[Tensor]:
        """Those of a list of images, or of records that begin with one. Empty for anything else."""
        if not isinstance(items, (list, tuple)) or self._image_channels is None:
            return []
        images = [image for item in items if isinstance(item, (Tensor, Mapping)) for image in tensors(item)[:1]]
        return images if len(images) == len(items) and all(image.ndim == 3 for image in images) else []

    def _alike(self, images: list[Tensor]) -> bool:
        fitting = any(all(image.shape[axis] == self._image_channels for image in images) for axis in (0, -1))
        return fitting and all(image.dtype == images[0].dtype for image in images)
