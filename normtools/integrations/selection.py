"""Which norms a callback recalibrates: those that training updates, and those of their averages."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from normtools.integrations.results import weights_digest
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import norms, unwrap
from normtools.running.trees import map_tensors


class _Twin(NamedTuple):
    """A network that training does not call, built like the `source`, which it calls."""

    module: nn.Module
    source: nn.Module
    first_digest: str


class Selection:
    """Follows the modes of a model's BatchNorms, and finds averages such as `self.ema`.

    An average is a twin of a trained child whose weights change although training never calls it.

    Attributes:
        names: The path of each BatchNorm.
        trained: Those that were in train mode after some step.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.names = {
            n.module: n.name for n in norms(model) if n.entry.kind == "batch" and running_statistics(n.module)
        }
        self.trained: set[nn.Module] = set()
        self._twins: list[_Twin] = []

    def note_modes(self) -> None:
        self.trained.update(norm for norm in self.names if norm.training)

    def find_twins(self, called: Collection[nn.Module]) -> None:
        children = [unwrap(child) for child in self._model.children()]
        used = [child for child in children if any(module in called for module in child.modules())]
        for module in (module for child in children if child not in used for module in child.modules()):
            sources = [child for child in used if type(child) is type(module) and _shapes(child) == _shapes(module)]
            if len(sources) == 1:
                self._twins.append(_Twin(module, sources[0], weights_digest(module.state_dict())))

    @contextmanager
    def with_averages(self) -> Iterator[set[nn.Module]]:
        """In the block, each call of a source also calls its averages. Yield the norms that train or are averaged."""
        chosen = set(self.trained)
        with ExitStack() as hooks:
            for twin in self._twins:
                if weights_digest(twin.module.state_dict()) != twin.first_digest:
                    chosen.update(self.names.keys() & twin.module.modules())
                    hook = partial(_also_call, twin.module)
                    hooks.enter_context(twin.source.register_forward_pre_hook(hook, with_kwargs=True))
            yield chosen


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in module.parameters()]


def _also_call(average: nn.Module, source: nn.Module, args: Any, kwargs: Any) -> None:
    args, kwargs = map_tensors(torch.clone, (args, kwargs))
    average(*args, **kwargs)
