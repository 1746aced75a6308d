"""Record one layer's statistics through training, in bounded memory and on the layer's own device.

BatchNorm sets  after = (1 - rate) * before + rate * batch,  so  batch = before + (after - before) / rate.
A batch's statistics thus cost no pass over the activations. Calls are worked on several at a time.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.reports.statistics import DEFAULT_EPS

WINDOW = 16  # Calls over which the lag is taken. A power of 2.
MOST_WAITING = 128
MOST_POINTS = 256
_LEAST_FOR_LAG = 8
_KEPT_STEPS = 8
_MOST_KINDS = 6
_RESOLUTION = 1e-5
_MEAN_BY_MEDIAN = 1.44  # For a sum of two squared normal errors: 1 / ln 2.
_NEVER = 2**62


class Update(NamedTuple):
    """One call's change to a layer. `before` and `after` hold the running mean and variance, joined on axis 0."""

    step: int
    before: Tensor
    after: Tensor
    rate: float | Tensor
    values: int | None
    frozen: bool


class Span(NamedTuple):
    """Consecutive calls that share a point of the curves."""

    first_step: int
    last_step: int
    fewest_values: int | None


class Trace:
    """A layer's latest updates, and curves of all of them. When points run out, neighbours are merged.

    Attributes:
        sums: Shaped (MOST_POINTS, 2, 3). For distance, variation and lag: the sum of squares, and the count.
        broken: How many calls made finite statistics NaN or infinite. `broken_steps` has the first few.
        frozen_since: The first of the latest calls that were all made with frozen parameters, and `frozen_calls`
            how many those are.
    """

    def __init__(self, eps: float | None) -> None:
        self._eps = eps or DEFAULT_EPS
        self.recent: deque[Update] = deque(maxlen=WINDOW + MOST_WAITING)
        self.spans: list[Span] = []
        self.calls = self.frozen_calls = self._summed = 0
        self._width = 1
        self.step = -1
        self.sums = torch.zeros(MOST_POINTS, 2, 3, dtype=torch.float32, device="cpu")
        self.broken = torch.zeros((), dtype=torch.long, device="cpu")
        self._broken_steps = torch.full((_KEPT_STEPS,), _NEVER, device="cpu")
        self.frozen_since: Update | None = None

    def add(self, call: Update) -> None:
        last = self.recent[-1].before if self.recent else call.before
        if last.device != call.before.device or last.shape != call.before.shape:  # Moved, or pruned.
            self.flush()
            self.recent.clear()
            self.frozen_since = None
        self.recent.append(call)
        self.calls, self.step = self.calls + 1, call.step
        self.frozen_since = (self.frozen_since or call) if call.frozen else None
        self.frozen_calls = self.frozen_calls + 1 if call.frozen else 0
        if self.calls - self._summed == MOST_WAITING:
            self.flush()

    def broken_steps(self) -> list[int]:
        return sorted({step for step in self._broken_steps.tolist() if step != _NEVER})

    def flush(self) -> None:
        """Add the updates that are still waiting to the curves."""
        waiting = list(self.recent)[len(self.recent) - (self.calls - self._summed) :]
        if not waiting:
            return
        squares, broken = self.measure(len(waiting))
        device = squares.device
        points = self._place(waiting)
        point, step = torch.tensor([points, [call.step for call in waiting]], device="cpu").to(
            device, non_blocking=True
        )
        rows = torch.stack((squares.nan_to_num(0, 0, 0), squares.isfinite().float()), 1)
        self.sums = _moved(self.sums, device).index_add(0, point, rows)
        self.broken = _moved(self.broken, device) + broken.sum()
        steps = torch.cat((_moved(self._broken_steps, device), step.where(broken, _NEVER)))
        self._broken_steps, self._summed = steps.sort().values[:_KEPT_STEPS], self.calls

    def measure(self, latest: int) -> tuple[Tensor, Tensor]:
        """Return the latest calls' squared distance, variation and lag (or NaN), and whether each broke the layer."""
        before, after, batches = self._recovered(latest + WINDOW)
        # Each batch's noise is in the distance between two twice.
        variation = self.distance(batches[:-1], batches[1:]) / 2
        variation = torch.cat((before.new_full((1,), torch.nan), variation))
        squares = torch.stack((self.distance(before, batches), variation, self._lag(before, batches)), 1)
        return squares[-latest:], (_finite(before) & ~_finite(after))[-latest:]

    def noise(self) -> float:
        """Return the variation among like batches. A layer may get several kinds in turn, as real and generated.

        The medians pass over an epoch's short last batch, and over sparse channels, which some batches leave at 0.
        """
        batches = self._recovered(WINDOW + 1)[2]
        periods = range(1, min(_MOST_KINDS, len(batches) // 2) + 1)
        gaps = [self._squares(batches[:-n], batches[n:]).median(1).values * _MEAN_BY_MEDIAN for n in periods]
        return min((float(each.nan_to_num(0, 0).median() / 2) ** 0.5 for each in gaps), default=0.0)

    def _recovered(self, latest: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the running statistics before and after each call, and those of its batch."""
        calls = list(self.recent)[-latest:]
        before = torch.cat([call.before for call in calls]).float().view(len(calls), 2, -1)
        after = torch.cat([call.after for call in calls]).float().view_as(before)
        rates = [call.rate for call in calls]
        if all(isinstance(rate, float) and rate == rates[0] for rate in rates):
            batches = before + (after - before) / rates[0]
        else:
            each = [rate if isinstance(rate, Tensor) else before.new_full((), rate) for rate in rates]
            batches = before + (after - before) / torch.stack(each).view(-1, 1, 1)
        # Behind a huge batch, the rounding of the running variance swamps that of later ones.
        batches[:, 1] = torch.maximum(batches[:, 1], before[:, 1] * _RESOLUTION)
        return before, after, batches

    def _lag(self, before: Tensor, batches: Tensor) -> Tensor:
        """Return each call's squared lag. It compares means over a window of batches, in which their noise cancels."""
        valid = _finite(batches).view(-1, 1, 1)
        sizes = _window_sums(valid.float())
        centre = before[-1].nan_to_num(0, 0, 0)  # Sums of differences from it round less.
        means = [_window_sums((side - centre).where(valid, 0)) / sizes + centre for side in (before, batches)]
        return self.distance(*means).where(sizes.flatten() >= _LEAST_FOR_LAG, torch.nan)

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the squared distance that `Shift` measures, for statistics shaped (calls, 2, channels)."""
        return self._squares(a, b).mean(1)

    def lag_of(self, statistics: Tensor) -> float:
        """Return the lag that these running statistics have behind the latest batches."""
        batches = self._recovered(WINDOW)[2]
        average = batches[_finite(batches)].mean(0, keepdim=True)
        return float(self.distance(statistics.to(average).view_as(average), average).sqrt())

    def _squares(self, a: Tensor, b: Tensor) -> Tensor:
        first, second = (side[:, 1].clamp_min(0) + self._eps for side in (a, b))
        means = (a[:, 0] - b[:, 0]).square() * 2 / (first + second)
        return means + (second / first).log().square() / 4

    def _place(self, waiting: list[Update]) -> list[int]:
        """Return the point of the curves to which each waiting call belongs, merging points to make room."""
        while self.calls > self._width * MOST_POINTS:
            halved = self.sums.view(-1, 2, 2, 3).sum(1)
            self.sums, self._width = torch.cat((halved, torch.zeros_like(halved))), 2 * self._width
            self.spans = [_joined(self.spans[i : i + 2]) for i in range(0, len(self.spans), 2)]
        points = [number // self._width for number in range(self._summed, self.calls)]
        for point, call in zip(points, waiting, strict=True):
            span = Span(call.step, call.step, call.values)
            self.spans[point:] = [_joined([self.spans[point], span]) if point < len(self.spans) else span]
        return points


def _window_sums(rows: Tensor) -> Tensor:
    """Return each row plus the WINDOW - 1 before it. A running sum would carry one huge batch's rounding on."""
    sums, width = torch.cat((rows.new_zeros(WINDOW - 1, *rows.shape[1:]), rows)), 1
    while width < WINDOW:
        sums, width = sums[width:] + sums[:-width], 2 * width
    return sums


def _finite(statistics: Tensor) -> Tensor:
    return (statistics * 0).sum((1, 2)) == 0


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type != "cpu")


def _joined(spans: list[Span]) -> Span:
    first, last = spans[0], spans[-1]
    if first.fewest_values is None or last.fewest_values is None:
        return Span(first.first_step, last.last_step, None)
    return Span(first.first_step, last.last_step, min(first.fewest_values, last.fewest_values))
