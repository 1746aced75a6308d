"""Follow a batch's padding masks through a forward pass, to the layers whose input they describe."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from normtools.data.signature import LABEL_KEYS, MASK_KEYS
from normtools.engine.padding import Padding, joined, window_of
from normtools.engine.padding_rules import ATTENTION, after_operator
from normtools.errors import DataError, some
from normtools.layers.operators import FIRST_ARGUMENT_ONLY, METADATA, operands, operator_name, storage_of
from normtools.layers.trees import tensors
from normtools.layers.walk import Norm
from normtools.reports.base import label

Remark = Literal["masked", "time first", "tie", "guessed", "unmasked"] | None

_FLATTENED: dict[bool | None, Remark] = {False: "masked", True: "time first", None: "tie"}
_REMARKS = {
    "guessed": "The mask was matched by size alone at these layers, and may not fit their positions: {}. "
    "To be sure, take them separately with layers= and a mask of their size, or mask=False.",
    "unmasked": "The mask does not describe the positions at these layers, so all of them count: {}.",
}


def remark_on(kind: str, remarks: Collection[tuple[str, int]], norms: Sequence[Norm]) -> list[str]:
    """A note on the layers that are `guessed` or `unmasked`, if any are.

    Lengths that are equal by chance in one batch show in the others, which then treat the layer differently.
    """
    layers: dict[str, set[int]] = defaultdict(set)
    for remark, layer in remarks:
        layers[remark].add(layer)
    masked = layers["masked"] | layers["time first"]
    layers["guessed"] |= (layers["tie"] - layers["masked"]) | (masked & layers["unmasked"])
    layers["unmasked"] -= layers["guessed"]
    names = [label(norms[layer].name) for layer in sorted(layers[kind])]
    return [_REMARKS[kind].format(some(names))] if names else []


class Masks(TorchFunctionMode):
    """One forward's masks. Each activation inherits its `Padding` from those that it is computed from."""

    def __init__(self, given: dict[str, Tensor], payload: object, device: torch.device) -> None:
        super().__init__()
        unpadded = all(name in MASK_KEYS and mask.all() for name, mask in given.items())
        self._given = {} if unpadded else {name: mask.to(device) for name, mask in given.items()}
        # For an activation that has left torch on its way, as through a scripted function.
        self._anywhere = Padding({tuple(mask.shape[1:]): mask for mask in self._given.values()})
        self._by_tensor = WeakIdKeyDictionary()
        self._by_storage: WeakKeyDictionary[Any, Padding] = WeakKeyDictionary()  # For what is written through a view.
        inputs = [(key, t) for key, t in _keyed(payload) if t.ndim > 1 and not t.is_nested] if self._given else []
        inputs = [(key, t) for key, t in inputs if storage_of(t) is not None and not _is_mask(t, given)]
        described = {name: _described(name, mask, inputs) for name, mask in self._given.items()}
        for index, (_, t) in enumerate(inputs):
            names = frozenset(name for name in self._given if index in described[name])
            masks = {tuple(self._given[name].shape[1:]): self._given[name] for name in sorted(names)}
            vector = t.ndim == 2 and t.is_floating_point()  # Such as a speaker's embedding.
            rivals = (other for key, other in inputs if "attention_mask" in key)  # As for the second text of a pair.
            guessed = any(other.shape[1:] in masks for other in rivals)
            self._set(t, Padding(masks, names, mixed=not (masks or vector), guessed=guessed))

    def following(self) -> AbstractContextManager[object]:
        return self if self._given else nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        result = func(*args, **kwargs)
        made = operands([args[0] if name == "__setitem__" else result], {})
        if made and (name not in METADATA or name == "__get__"):
            given = operands(args[:1], {}) if name in FIRST_ARGUMENT_ONLY else operands(args, kwargs)
            if name in ATTENTION and self._get(given[0]):  # The result has the query's positions.
                given = given[:1]
            window = window_of(name, args, kwargs)
            if parts := [padding for t in given if (padding := self._get(t))] or ([self._anywhere] if window else []):
                padding = joined(parts)
                for t in made:
                    live = padding.masks and not (t.is_nested or given[0].is_nested)
                    new = after_operator(padding, name, (*args, *kwargs.values()), given, t) if live else padding
                    self._set(t, new.through(window, given[0].shape, t.shape) if live and window else new)
        return result

    def match(self, x: Tensor, layer: str, unmasked_before: bool) -> tuple[Tensor | None, Remark]:
        """A mask for x, whose channels are on axis 1, or None if all of x counts.

        Positions seem to last if this batch's length is by chance that of another axis. Then `unmasked_before` tells.
        """
        if not self._given:
            return None, None
        padding, size = self._get(x) or self._anywhere, tuple(x.shape[2:])
        # The user's own mask may be meant for any layer, and is taken at its word where it has that layer's size.
        own = not self._given.keys() & MASK_KEYS
        if own and not padding.masks and (found := self._anywhere.match(x)) and found.axes:
            return found.mask, "guessed"
        if own and padding.pooled and size in self._anywhere.masks:
            padding = replace(padding, pooled=False)
        found = padding.match(x) if padding.masks else None
        if found and found.axes:
            if found.guessed or (padding.mixed and not (own and size in self._anywhere.masks)):
                return found.mask, "guessed"
            return found.mask, "masked" if size else _FLATTENED[padding.time_first]
        if found or padding.pooled or not padding.masks:
            mask = found.mask if found and not padding.mixed else None
            return mask, "unmasked" if len(x) * x[0, 0].numel() > self._anywhere.samples else None
        picture = padding.mixed and size and all(len(known) != len(size) for known in padding.masks)
        if picture or unmasked_before:
            return None, "unmasked"
        name, mask = next(iter(self._given.items()))
        raise DataError(
            f"{name} of shape {tuple(mask.shape)} cannot be matched to the input {tuple(x.shape)} of layer {layer}; "
            "give mask= a mask of that size, leave the layer out with layers=, or pass mask=False"
        )

    def _get(self, tensor: Tensor) -> Padding | None:
        storage = storage_of(tensor)
        padding: Padding | None = self._by_tensor.get(tensor)
        return padding or (None if storage is None else self._by_storage.get(storage))

    def _set(self, tensor: Tensor, padding: Padding) -> None:
        self._by_tensor[tensor] = padding
        if (storage := storage_of(tensor)) is not None:
            self._by_storage[storage] = padding


def _keyed(tree: object, key: object = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, (Mapping, list, tuple)):
        for inner, value in tree.items() if isinstance(tree, Mapping) else ((key, item) for item in tree):
            yield from _keyed(value, inner)
    else:
        yield from ((str(key), t) for t in tensors(tree))


def _is_mask(tensor: Tensor, masks: dict[str, Tensor]) -> bool:
    return any(tensor.shape == mask.shape and tensor.equal(mask.to(tensor)) for mask in masks.values())


def _described(name: str, mask: Tensor, inputs: list[tuple[str, Tensor]]) -> set[int]:
    """The inputs that have the mask's shape, give or take a channel axis, or else its length on one axis."""
    default = name in MASK_KEYS
    shapes = {i: t.shape for i, (key, t) in enumerate(inputs) if not default or _of_decoder(key) == _of_decoder(name)}
    fitting = {i for i, shape in shapes.items() if mask.shape in (shape, shape[:-1], shape[:1] + shape[2:])}
    loosely = {i for i, shape in shapes.items() if mask.ndim == 2 and shape[1:].count(mask.shape[1]) == 1}
    return (fitting if default and fitting else fitting | loosely) or set(list(shapes)[:1])


def _of_decoder(key: str) -> bool:
    """By the names of transformers, which makes a decoder's input from the labels."""
    return key.startswith("decoder_") or key in LABEL_KEYS
