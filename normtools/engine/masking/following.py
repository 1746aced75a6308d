"""Follow a batch's padding masks through a forward pass, to the layers whose input they describe."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from normtools.data.signature import MASK_KEYS
from normtools.engine.masking.inputs import described_inputs, position_axes, sample_axis, seems_time_first
from normtools.engine.masking.log import MaskLog, Remark
from normtools.engine.masking.moves import PRODUCTS, SPREAD, Move, Moves
from normtools.engine.masking.padding import Match, Padding, combined, window_of
from normtools.engine.masking.rules import ATTENTION, after_operator
from normtools.errors import DataError
from normtools.layers.operators import FIRST_ARGUMENT_ONLY, METADATA, operands, operator_name, storage_of

_FLATTENED: dict[bool | None, Remark] = {False: "masked", True: "time first", None: "tie"}
_SUMS = ("add", "add_")


class Placement(NamedTuple):
    """Where the real positions of a layer's input are.

    Attributes:
        mask: None if all of the input counts.
        lengths: The samples', if the model has dropped the padding itself, as a PackedSequence does.
        moves: The mask is right only if none of these has moved samples or positions.
    """

    mask: Tensor | None = None
    lengths: Tensor | None = None
    moves: frozenset[Move] = frozenset()


class Masks(TorchFunctionMode):
    """One forward's masks. Each activation inherits its `Padding` from those that it is computed from.

    Attributes:
        way: How they have been applied so far. Batches that agree in it are right or wrong together.
    """

    def __init__(self, given: dict[str, Tensor], payload: object, device: torch.device, log: MaskLog) -> None:
        super().__init__()
        self._log, self.way = log, set[Hashable]()
        unpadded = all(name in MASK_KEYS and mask.all() for name, mask in given.items())
        self._given = {} if unpadded else {name: mask.to(device) for name, mask in given.items()}
        # For an activation that has left torch on its way, as through a scripted function.
        sized = {tuple(mask.shape[1:]): mask for mask in self._given.values()}
        self._anywhere, self._moves = Padding(sized, moves=frozenset([Move("unseen", ())])), Moves()
        self._by_tensor = WeakIdKeyDictionary()
        self._by_storage: WeakKeyDictionary[Any, Padding] = WeakKeyDictionary()  # For what is written through a view.
        inputs = described_inputs(given, payload) if self._given else []
        # Then features and positions, or samples and positions, cannot be told apart.
        axes = [position_axes(each.tensor, given[name]) for each in inputs for name in each.names]
        self._square = bool(axes) and all(len(choices) > 1 for choices in axes)
        self._square |= any(seems_time_first(each.tensor, given[name]) for each in inputs for name in each.names)
        for t, names, doubtful, perhaps in inputs:
            masks = {tuple(self._given[name].shape[1:]): self._given[name] for name in sorted(names)}
            vector = t.ndim == 1 or (t.ndim == 2 and (t.is_floating_point() or len(t) == 1))  # As for a speaker.
            fixed = bool(masks) and not any(position_axes(t, mask) for mask in masks.values())
            padding = Padding(masks, names, joined=not masks, mixed=not (masks or vector), fixed=fixed)
            packed = fixed and sample_axis(t, padding.samples) is None
            self._set(t, replace(padding, doubtful=doubtful, perhaps=perhaps and not vector, packed=packed))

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
            if padding := self._inherited(name, given, made[0]) or (self._anywhere if window else None):
                moves = self._moves.made_by(func, args, kwargs, result, self._get)
                if padding.pooled or (name in ATTENTION and not self._get(given[0])):
                    moves.add(SPREAD)
                for t in made:
                    new = padding
                    if padding.masks and not (t.is_nested or given[0].is_nested):
                        new = after_operator(padding, name, (*args, *kwargs.values()), given, t).after(moves, padding)
                        new = new.through(window, given[0].shape, t.shape) if window else new
                    elif padding.mixed and not padding.masks and _is_vector(t, self._anywhere.samples):
                        new = replace(padding, mixed=False)
                    self._set(t, new)
        return result

    def _inherited(self, name: str, given: list[Tensor], result: Tensor) -> Padding | None:
        """From all of an operation's operands."""
        known = [(t, padding) for t in given if (padding := self._get(t))]
        if not known:
            return None
        terms = [padding for t, padding in known if name in _SUMS and _same_shape(t, result)]
        padding = combined([padding for _, padding in known], terms)
        doubts = [part for _, part in known if part.doubtful and part.masks]
        # An operand that is sure of its positions settles it. But a product may have either factor's positions.
        either = name.strip("_") in PRODUCTS and not all(part.pooled for part in doubts)
        doubtful = bool(doubts) and (either or not any(part.settles(t, result) for t, part in known))
        return padding if doubtful == padding.doubtful else replace(padding, doubtful=doubtful)

    def at_layer(self, x: Tensor, layer: int, name: str) -> Placement:
        """For an input whose channels are on axis 1."""
        if not self._given:
            return Placement()
        padding = self._get(x) or self._anywhere
        found = padding.match(x) if padding.masks else None
        rows = (
            mask.flatten(1).sum(1) for mask in padding.masks.values() if x.ndim == 2 and (not found or found.guessed)
        )
        lengths = next((each for each in rows if each.sum() == len(x)), None)
        mask, remark = self._match(x, padding, found, layer, name) if lengths is None else (None, "masked")
        if remark:
            self._log.remarks.add((remark, layer))
        known = tuple(x.shape[2:]) in padding.masks
        moves = padding.moves if mask is not None and found and found.axes and not padding.fixed else frozenset()
        movers = frozenset((move.operator, move.axis) for move in moves)
        self.way.add((layer, remark, known, movers, *(length in self._anywhere.lengths for length in x.shape)))
        return Placement(mask, lengths, moves)

    def _match(
        self, x: Tensor, padding: Padding, found: Match | None, layer: int, name: str
    ) -> tuple[Tensor | None, Remark | None]:
        size = tuple(x.shape[2:])
        # The user's own mask may be meant for any layer, and is taken at its word where it has that layer's size.
        own = not self._given.keys() & MASK_KEYS
        if own and not padding.masks and (by_size := self._anywhere.match(x)) and by_size.axes:
            return by_size.mask, "guessed"
        if own and padding.pooled and size in self._anywhere.masks:
            padding = replace(padding, pooled=False)
            found = padding.match(x)
        if found and found.axes:
            if found.guessed or padding.doubtful or (padding.mixed and not (own and size in self._anywhere.masks)):
                return found.mask, "guessed"
            if self._square:
                return found.mask, "tie"
            return found.mask, "masked" if size else _FLATTENED[padding.time_first]
        if found or padding.pooled or not padding.masks:
            mask = found.mask if found and not padding.mixed else None
            if len(x) * x[0, 0].numel() > self._anywhere.samples:
                return mask, "perhaps" if padding.perhaps and not padding.masks else "unmasked"
            if mask is None or padding.joined:
                return mask, "apart"
            return mask, None if mask.all() else "without empty"
        picture = padding.mixed and size and all(len(known) != len(size) for known in padding.masks)
        # Positions seem to last if this batch's length is by chance another axis's. Then the other batches tell.
        if picture or ("unmasked", layer) in self._log.remarks:
            return None, "unmasked"
        key, mask = next(iter(self._given.items()))
        raise DataError(
            f"{key} of shape {tuple(mask.shape)} cannot be matched to the input {tuple(x.shape)} of layer {name}; "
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


def _is_vector(t: Tensor, samples: int) -> bool:
    """For each sample, with no positions."""
    dense = t.is_floating_point() and not t.is_nested
    return dense and t.shape[:1] == (samples,) and sum(length > 1 for length in t.shape[1:]) <= 1


def _same_shape(one: Tensor, other: Tensor) -> bool:
    return not (one.is_nested or other.is_nested) and one.shape == other.shape
