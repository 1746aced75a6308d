"""Check a lockstep pass against whole batches on the plain model, with no shortcut installed."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.engine.executors import ObservedModel, Run, run_sequentially
from normtools.engine.moments import Moments, measure, merge
from normtools.engine.observers import Input, Observer, Observers
from normtools.engine.sites import Site
from normtools.layers.devices import float_bytes
from normtools.layers.trees import tensors
from normtools.reports.statistics import DEFAULT_EPS

_ONE_IN = 16  # Batches replayed from across the data.
_SHAPES_ONE_IN = 4  # At most this share goes to further input shapes.
_OUTPUT_SLACK = 10  # Outputs are only scored, so they need not be as close.


def tolerance(model: ObservedModel) -> float:
    """The largest gap that rounding explains. Kernels round differently for other batch sizes and layouts."""
    return 1e-4 if float_bytes(model.runner.model, model.runner.device) > 2 else 1e-2


def gap(actual: Moments, expected: Moments, spread: Tensor | None = None) -> float:
    """The worst channel's difference: of means in deviations, or of variances relatively.

    `spread` is the variance over all the data, for when one batch has too few values to give a scale.
    """
    var = (expected.var if spread is None else torch.maximum(expected.var, spread)) + DEFAULT_EPS
    gaps = torch.maximum((actual.mean - expected.mean).abs() / var.sqrt(), (actual.var - expected.var).abs() / var)
    return float(gaps.nan_to_num(math.inf, math.inf).max()) if actual.size == expected.size else math.inf


@dataclass
class Trace:
    """What the forwards of one batch did: there is one for each micro-batch."""

    runs: list[Run] = field(default_factory=list)
    moments: dict[Site, list[Moments]] = field(default_factory=lambda: defaultdict(list))
    outputs: list[Moments] = field(default_factory=list)

    def end(self, run: Run, output: object) -> None:
        self.runs.append(run)
        for t in tensors(output):
            if t.is_floating_point() and t.layout == torch.strided and not t.is_nested and t.ndim and t.numel():
                self.outputs.append(measure(_thinned(t).reshape(-1, 1).nan_to_num(0, 0, 0)))


def _thinned(output: Tensor) -> Tensor:
    """Dense outputs are large, so every third position along each axis stands for all."""
    return output[tuple(slice(None, None, 3 if axis > 1 else 1) for axis in range(output.ndim))]


class Sampler:
    """Chooses the batches to replay, over all the waves of a sweep."""

    def __init__(self) -> None:
        self.shapes: Counter[object] = Counter()  # Of the batches read so far.
        self._replayed_shapes: set[object] = set()
        self._replayed_paths: Counter[int] = Counter()

    def may_split(self, batch: Batch) -> bool:
        """Each shape that is split must be replayed, which only pays for a common one."""
        return self.shapes[batch.shapes] >= _SHAPES_ONE_IN

    def choose(self, batches: Sequence[Batch], traces: Mapping[int, Trace], stateful: bool) -> list[Batch]:
        """`traces` are by the number of the batch."""
        branches = any(run.watch.branches for trace in traces.values() for run in trace.runs)
        if branches or stateful or len({batch.other_values for batch in batches}) > 1:
            return list(batches)  # Any batch may be the one that the model treats differently.
        chosen: list[Batch] = []
        for batch in reversed(batches):
            paths = [run.watch.path for run in traces[batch.index].runs]
            split = len(paths) > 1
            shape = (batch.shapes, split)
            affordable = len(self._replayed_shapes) < 2 + self.shapes.total() // _SHAPES_ONE_IN
            # Two forwards of each path, since the last to overwrite some shared state still reads its own.
            new_path = any(self._replayed_paths[path] < 2 for path in paths)
            new_shape = shape not in self._replayed_shapes and (split or affordable)
            if new_path or new_shape or batch.index % _ONE_IN == 0:
                chosen.append(batch)
                self._replayed_shapes.add(shape)
                self._replayed_paths.update(paths)
        return chosen[::-1]


def replay(
    model: ObservedModel,
    observers: Observers[Observer],
    batches: Sequence[Batch],
    traces: Mapping[int, Trace],
    totals: Mapping[Site, Moments],
) -> tuple[bool, bool]:
    """Whether each batch calls every site as in its trace and gives it the same, and whether its outputs agree too."""
    plain: dict[int, Trace] = defaultdict(Trace)
    gaps, output_gaps = [0.0], [0.0]

    def visit(run: Run, site: Site, given: Input) -> None:
        if site in traces[run.batch.index].moments:
            plain[run.batch.index].moments[site].append(observers[site].measure(given))

    def compare(run: Run, output: object) -> None:
        fast, own = traces[run.batch.index], plain.pop(run.batch.index, Trace())
        own.end(run, output)
        if any(Counter(each.watch.calls) != Counter(run.watch.calls) for each in fast.runs):
            gaps.append(math.inf)
        gaps.extend(
            gap(merge(fast.moments[site]), merge(parts), totals[site].var) for site, parts in own.moments.items()
        )
        count = len(own.outputs)
        if len(fast.outputs) != count * len(fast.runs):
            output_gaps.append(math.inf)
        else:
            output_gaps.extend(gap(merge(fast.outputs[i::count]), own.outputs[i]) for i in range(count))

    run_sequentially(model, batches, visit, compare)
    return max(gaps) <= tolerance(model), max(output_gaps) <= _OUTPUT_SLACK * tolerance(model)
