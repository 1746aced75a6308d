"""Keep the inputs of real training steps, and replay them."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from normtools.data.signature import Signature
from normtools.errors import ModelError
from normtools.integrations.steps import MOST_CALLS, Call
from normtools.layers.operators import storage_of
from normtools.running.trees import tensors

_MODULE = "#module"  # In a recorded batch, beside "#0", "#1" and so on, and the keywords. No keyword looks like these.


class _Step(NamedTuple):
    batches: list[dict[str, Any]]
    samples: int
    nbytes: int


class Recording:
    """Every n-th step of an epoch, where n doubles until the steps fit. Each epoch overwrites the one before.

    It is data for `recalibrate`, with one batch for each call, and `replay` is its `forward`.
    """

    def __init__(self, max_bytes: float, enough_samples: int, in_random_order: bool) -> None:
        self._max_bytes, self._max_samples = max_bytes, 2 * enough_samples  # Thinning halves them.
        self.in_random_order = in_random_order
        self._modules: list[nn.Module] = []
        self._steps: dict[int, _Step] = {}
        self._stride, self._samples, self._nbytes = 1, 0, 0

    def wants(self, index: int) -> bool:
        return index % self._stride == 0

    def add(self, index: int, calls: list[Call], batch: Any) -> None:
        """Record the step at this index of its epoch. Raise ModelError if a replay of it would mislead."""
        _require_independent_inputs(calls, batch)
        batches = [self._as_batch(call) for call in calls]
        samples = sum(len(first) for each in batches for first in tensors(each)[:1] if first.ndim)
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors(batches))
        if nbytes > self._max_bytes:
            raise ModelError(f"the inputs of one step take {nbytes:,} bytes, more than memory= allows to record")
        self._drop(index)
        self._steps[index] = _Step(batches, samples, nbytes)
        self._samples += samples
        self._nbytes += nbytes
        while len(self._steps) > 1 and (self._nbytes > self._max_bytes or self._samples > self._max_samples):
            self._stride *= 2
            for unwanted in [each for each in self._steps if not self.wants(each)]:
                self._drop(unwanted)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        steps = list(self._steps.values())
        random.Random(0).shuffle(steps)  # So that max_samples takes from all of the epoch.
        return (batch for step in steps for batch in step.batches)

    def replay(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        args = [value for name, value in batch.items() if name.startswith("#") and name != _MODULE]
        kwargs = {name: value for name, value in batch.items() if not name.startswith("#")}
        return self._modules[batch.get(_MODULE, 0)](*args, **kwargs)

    def _as_batch(self, call: Call) -> dict[str, Any]:
        """Flatten the arguments into one mapping, where `recalibrate` finds masks and can split the tensors."""
        if call.module not in self._modules:
            self._modules.append(call.module)
        names = dict(enumerate(Signature(call.module).by_name(tuple(call.args))))
        batch = {f"#{i}#{names.get(i, '')}": value for i, value in enumerate(call.args)} | call.kwargs
        if number := self._modules.index(call.module):
            batch[_MODULE] = number
        return batch

    def _drop(self, index: int) -> None:
        if step := self._steps.pop(index, None):
            self._samples -= step.samples
            self._nbytes -= step.nbytes


def _require_independent_inputs(calls: list[Call], batch: Any) -> None:
    """Refuse inputs that the model may have computed, since they go stale as its weights and statistics change."""
    if not 0 < len(calls) < MOST_CALLS:
        raise ModelError(f"the training step makes {'too many' if calls else 'no'} calls of modules that hold norms")
    from_data = {storage_of(tensor) for tensor in (*tensors(batch), *calls[0].inputs)}
    for call in calls:
        from_weights = any(tensor.grad_fn is not None for tensor in call.inputs)
        unknown = any(storage_of(tensor) not in from_data for tensor in call.inputs)
        if from_weights or (unknown and call.module is not calls[0].module):
            raise ModelError(
                f"the training step gives a {type(call.module).__name__} inputs that other layers may have computed, "
                "so they cannot be recorded"
            )
