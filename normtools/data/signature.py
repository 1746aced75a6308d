"""Match the parts of a batch to the parameters of a model's forward."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from normtools.data.counting import count_graphs, is_image
from normtools.data.model_info import first_layer
from normtools.errors import DataError, some
from normtools.layers.walk import unwrap
from normtools.running.trees import tensors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
LABEL_KEYS = ("labels", "label", "targets", "target", "y")
LABEL_MASK_KEYS = ("mask", "masks")  # Labels too, unless the forward takes them.
MASK_KEYS = ("pixel_mask", "attention_mask", "decoder_attention_mask")


class Signature:
    """What a model's forward takes.

    In the methods, `raw` is a batch as the loader gave it, and `head` is the part of it that holds the input.

    Attributes:
        names: Those of its parameters.
        required: The names of the positional parameters that have no default.
        channels: Those of its images, if its first layer is a 2d convolution.
    """

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(unwrap(model).forward).parameters.values()
        self.names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.required = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        main = next(iter(parameters), None)
        hints = f"{main.name} {main.annotation}".lower() if main else ""
        first = first_layer(model)
        self.channels = first.in_channels if isinstance(first, nn.Conv2d) else None
        self._declares_list = any(word in hints for word in ("list", "sequence", "batched_inputs"))
        self._names_images = "images" in hints and self.channels != 1

    def head(self, raw: Any) -> Any:
        """Return the first item of a tuple or list, or the whole batch if it is anything else or a list of images."""
        if not isinstance(raw, (list, tuple)) or not raw or isinstance(raw, PackedSequence):
            return raw
        return raw if self.takes_as_images(raw) else raw[0]

    def takes_as_images(self, items: Any) -> bool:
        """Return True for a list of images, or of records that begin with one, if the forward asks for such a list.

        Shapes alone cannot tell, since two images could also be (x, y).
        """
        if not (isinstance(items, (list, tuple)) and items and len(self.required) <= 1):
            return False
        images = [next(iter(tensors(item)), None) if isinstance(item, Mapping) else item for item in items]
        if self._declares_list and self.channels:
            return all(isinstance(image, Tensor) and image.ndim == 3 for image in images)
        return self._names_images and all(is_image(image, self.channels) for image in images)

    def arguments(self, raw: Any, head: Any) -> Arguments:
        """Return the arguments of the call that the batch stands for."""
        if isinstance(head, Mapping):
            return self._from_mapping(head)
        if len(self.required) <= 1:
            return (head,), {}
        if count_graphs(head) and all(hasattr(head, name) for name in self.required):  # As forward(x, edge_index).
            return (), {name: value for name in self.names if (value := getattr(head, name, None)) is not None}
        if not isinstance(raw, (list, tuple)):
            return (head,), {}
        nested = isinstance(head, (list, tuple)) and len(head) == len(self.required) and not isinstance(head[0], str)
        return tuple(head if nested else raw[: len(self.required)]), {}

    def by_name(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False))

    def withheld(self, raw: Any, head: Any, arguments: Arguments) -> set[str]:
        """Name the parts of the batch that the model is not given and may need, for a note on its error."""
        if isinstance(head, Mapping):
            return {key for key in LABEL_KEYS if key in head and key in self.names and key not in arguments[1]}
        cut = head is not raw and len(arguments[0]) < len(raw)
        return {"other images"} if cut and all(is_image(item, self.channels) for item in raw) else set()

    def _from_mapping(self, batch: Mapping[str, Any]) -> Arguments:
        unlabelled = {key: value for key, value in batch.items() if key in self.required or key not in LABEL_KEYS}
        named = {name: unlabelled[name] for name in self.names if name in unlabelled}  # The first counts the samples.
        if named.keys() >= set(self.required) and named.keys() - MASK_KEYS:
            return (), named
        rest = {key: value for key, value in batch.items() if tensors(value) and key not in LABEL_KEYS}
        if self._any_keyword and not self.required:
            return (), rest
        if self.names[:1] in (["batch"], ["batched_inputs"]):
            return (batch,), {}
        return (self._only_input(batch, rest),), {key: value for key, value in named.items() if key not in LABEL_KEYS}

    def _only_input(self, batch: Mapping[str, Any], rest: dict[str, Any]) -> Any:
        """Return the one entry that can be meant for a first parameter of another name, or refuse."""
        others = [value for key, value in rest.items() if key not in (*MASK_KEYS, *LABEL_MASK_KEYS, *self.names)]
        candidates = [value for value in others if isinstance(value, Tensor) and value.is_floating_point()] or others
        if len(candidates) != 1:
            raise DataError(
                f"cannot tell which of the batch's keys ({some(list(batch), 6)}) go to the model's "
                f"forward({', '.join(self.names[:4])}); rename them or pass forward=lambda model, batch: ..."
            )
        return candidates[0]
