"""Remember statistics with the weights that they belong to, so that no weights are recalibrated twice."""

import hashlib
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normtools.engine.communicator import Communicator
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.layers.catalog import statistics_keys
from normtools.layers.operators import packed_parts
from normtools.running.transaction import transaction


class LatestResult:
    """The statistics of the latest recalibration, under their state dict keys."""

    def __init__(self) -> None:
        self.statistics: dict[str, Tensor] = {}
        self._digest: str | None = None

    def remember(self, model: nn.Module) -> None:
        """Take the model's statistics as the result for its present weights."""
        state = model.state_dict()
        keys = statistics_keys(model, state)
        self.statistics = {key: t.detach().to("cpu", copy=True) for key, t in state.items() if key in keys}
        self._digest = weights_digest(state, keys)

    def belongs_to(self, state: Mapping[str, Any], distributed: bool) -> bool:
        """Return True if the result is for these weights, on every rank."""
        return all(Communicator(distributed).exchange(self._digest == weights_digest(state, self.statistics)))

    def restore(self, model: nn.Module, distributed: bool) -> bool:
        """Give the model the result and return True, if it belongs to the model's weights."""
        state = model.state_dict(keep_vars=True)
        if not self.belongs_to(state, distributed):
            return False
        with transaction(model) as changes:
            for key, value in self.statistics.items():
                changes.write(state[key], value)
        return True


def weights_digest(state: Mapping[str, Any], statistics: Container[str] = ()) -> str:
    """Hash a state dict without its running statistics: those under the usual names, and the keys in `statistics`."""
    digest = hashlib.sha256()
    for key, value in state.items():
        is_weight = key not in statistics and not key.endswith((*STATISTICS, COUNTER))
        if is_weight and isinstance(value, Tensor) and value.layout == torch.strided:
            for part in _unpacked(value):
                digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _unpacked(tensor: Tensor) -> list[Tensor]:
    if parts := packed_parts(tensor):
        return [inner for part in parts for inner in _unpacked(part)]
    return [tensor.dequantize() if tensor.is_quantized else tensor]
