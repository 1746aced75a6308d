"""Run the original and the swapped model on the same samples, and compare them at each swapped layer."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normtools.data import padding
from normtools.data.batches import Batch
from normtools.engine.engine import Engine
from normtools.engine.moments import Moments, as_statistics, measure, merge, widened
from normtools.layers.walk import Norm
from normtools.reports.statistics import DEFAULT_EPS, Shift
from normtools.reports.surgery import Agreement
from normtools.running.sandbox import isolated, substitute
from normtools.running.snapshot import Snapshot
from normtools.running.transaction import transaction
from normtools.running.trees import tensors
from normtools.scoring.comparison import Comparison
from normtools.surgery.fitting import Target
from normtools.surgery.proposal import Proposal

# Gets a layer, the original's output, the new layer's output and its input. Channels are on axis 1, without padding.
Visit = Callable[[Norm, Tensor, Tensor, Tensor], None]


class LayerError(NamedTuple):
    """The two models at one layer.

    Attributes:
        distance: Between their outputs, in the original's deviations.
        input: The moments of the new layer's input.
    """

    distance: float
    shift: Shift
    input: Moments


class SideBySide:
    """The original and the swapped model, which take turns in the engine's modules. Make it with `side_by_side`.

    Between calls, the engine's model is the swapped one.

    Attributes:
        layers: The new layer for each norm.
    """

    def __init__(self, engine: Engine, proposal: Proposal, targets: Mapping[Norm, Target]) -> None:
        self._engine, self._targets, model = engine, targets, engine.runner.model
        self._on_call: Callable[[Norm, Tensor, Tensor], None] | None = None
        norms = [step.norm for step in proposal.steps]
        for norm in norms:
            self._watch(norm)
        self._original = Snapshot(model)
        substitute(model, lambda tensor: tensor.clone() if isinstance(tensor, nn.Parameter) else tensor)
        with transaction(model) as changes:
            self.layers = dict(zip(norms, proposal.carry_out(changes), strict=True))
            proposal.write_distilled(changes)
        self._swapped = Snapshot(model)

    def run(self, batch: Batch, visit: Visit) -> tuple[Any, Any]:
        """Return the outputs of both models. Only the swapped one records gradients, if those are on."""
        waiting: dict[Norm, deque[Tensor]] = defaultdict(deque)
        padded = padding.is_padded(batch)

        def pair(norm: Norm, x: Tensor, y: Tensor) -> None:
            # A layer behind a choice, as in a detector's head, may get other inputs in the two models.
            if waiting[norm] and (original := waiting[norm].popleft()).shape == y.shape and y.numel():
                found = [t.movedim(norm.channel_axis or 1, 1) for t in (original, y, x)]
                if padded and (mask := padding.resized(batch.masks, found[0], norm.name)) is not None:
                    found = [t.movedim(1, -1)[mask.to(t.device)] for t in found]
                visit(norm, *found)

        try:
            self._original.restore()
            self._on_call = lambda norm, _, y: waiting[norm].append(y.clone())
            with torch.no_grad():
                expected = self._engine.runner(batch)
            self._swapped.restore()
            self._on_call = pair
            return expected, self._engine.runner(batch)
        finally:
            self._on_call = None

    def compare(self, batches: Sequence[Batch]) -> tuple[dict[Norm, LayerError], Agreement]:
        """Return the error of each fitted layer that the batches reach, and the agreement of the outputs."""
        comparison, seen = Comparison(), dict[Norm, list[list[Moments]]]()

        def visit(norm: Norm, original: Tensor, swapped: Tensor, x: Tensor) -> None:
            with torch.no_grad():  # The forward may be recording a graph.
                parts = [measure(t) for t in (original, swapped, widened(original) - swapped, x)]
            seen.setdefault(norm, []).append(parts)

        def add(batch: Batch) -> None:
            comparison.add(*self.run(batch, visit), batch.samples)

        self._engine.each(batches, add)
        errors = {n: _error(n, parts, self._targets[n]) for n, parts in seen.items() if n in self._targets}
        return errors, comparison.result()

    def _watch(self, norm: Norm) -> None:
        """Hook the layer's input, and its output before any fused activation. The new layer inherits the hooks."""
        inputs: list[Tensor] = []

        def finish(output: Tensor) -> None:
            x = inputs.pop()
            if self._on_call:
                self._on_call(norm, x, output)

        norm.module.register_forward_pre_hook(lambda _, *given: inputs.append(tensors(given)[0]), with_kwargs=True)
        if name := next(iter(norm.fused_children), None):
            own = norm.module._modules[name] = nn.Sequential(norm.fused_children[name])  # Others may share the child.
            own.register_forward_pre_hook(lambda _, args: finish(args[0]))
        else:
            norm.module.register_forward_hook(lambda _, __, output: finish(output), prepend=True)


@contextmanager
def side_by_side(engine: Engine, proposal: Proposal, targets: Mapping[Norm, Target]) -> Iterator[SideBySide]:
    """Yield both models. Afterwards the engine's model is the original again."""
    with isolated(engine.runner.model):
        yield SideBySide(engine, proposal, targets)


def _error(norm: Norm, parts: list[list[Moments]], target: Target) -> LayerError:
    old, new, gap, x = (merge(side) for side in zip(*parts, strict=True))
    distance = ((gap.var + gap.mean.square()).sum() / target.output.var.sum().clamp_min(1e-30)).sqrt()
    shift = Shift(as_statistics(old.mean, old.var), as_statistics(new.mean, new.var), norm.eps or DEFAULT_EPS)
    return LayerError(float(distance), shift, x)
