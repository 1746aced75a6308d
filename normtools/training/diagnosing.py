"""Turn the monitor's trace of a layer into curves and findings."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from normtools.errors import count
from normtools.inspection.findings import finding
from normtools.layers.walk import Norm
from normtools.reports.inspection import Finding
from normtools.reports.monitoring import MonitoredLayer, Point
from normtools.training.traces import WINDOW, Trace

_FEW_VALUES = 8
# Of n independent values, the mean varies by 1 / √n deviations and the log deviation by 1 / √(2n).
_MOST_VARIATION = math.sqrt(1.5 / _FEW_VALUES)
_MOST_LAG = 0.25


def diagnose(norm: Norm, trace: Trace, active: bool) -> tuple[MonitoredLayer, list[Finding]]:
    """Return a layer's summary and findings. If it is no longer `active`, only non-finite values are reported."""
    trace.flush()
    sums = trace.sums[: len(trace.spans)]
    rows = (sums[:, 0] / sums[:, 1]).sqrt().tolist()
    history = tuple(
        Point(span.last_step, _number(row[0]), _number(row[1]), _number(row[2]), span.fewest_values)
        for span, row in zip(trace.spans, rows, strict=True)
    )
    squares, latest = trace.measure(WINDOW)[0], list(trace.recent)[-WINDOW:]
    distance, variation, _ = map(_number, squares.where(squares.isfinite(), torch.nan).nanmean(0).sqrt().tolist())
    lag = _number(float(squares[-1, 2].sqrt()))
    now = torch.cat([tensor.detach().flatten() for tensor in norm.statistics]).to(latest[-1].after)
    if lag is not None and now.numel() == latest[-1].after.numel() and not now.equal(latest[-1].after.flatten()):
        lag = _number(trace.lag_of(now))  # They have been recalibrated or loaded since.
    values = max((call.values for call in latest if call.values is not None), default=None)
    steps = tuple(trace.broken_steps())
    summary = MonitoredLayer(
        norm.name, trace.calls, distance, variation, lag, values, int(trace.broken), steps, history
    )
    problems = [*_non_finite_findings(norm, trace, summary), *(_training_findings(trace, summary) if active else ())]
    return summary, [finding(code, norm.name, text, step) for code, step, text in problems]


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _non_finite_findings(norm: Norm, trace: Trace, now: MonitoredLayer) -> Iterator[tuple[str, int, str]]:
    sound = all(bool(tensor.isfinite().all()) for tensor in norm.statistics)
    if now.non_finite_steps:
        first = now.non_finite_steps[0]
        which = f"At step {first}, a batch"
        if now.non_finite_batches > 1:
            which = f"From step {first} on, {count(now.non_finite_batches, 'batch')}"
        remedy = (
            "Its statistics are sound. Check that the optimiser skipped such steps, as a GradScaler does."
            if sound
            else "Its statistics are now broken, and eval gives NaN. Recalibrate, and train with guard=True."
        )
        yield "non-finite-batch", first, f"{which} had NaN or infinite statistics. {remedy}"
    if not sound:
        yield "non-finite-statistics", trace.step, "Its statistics are NaN or infinite. Recalibrate."


def _training_findings(trace: Trace, now: MonitoredLayer) -> Iterator[tuple[str, int, str]]:
    if _lags(now):
        since = _since(trace, now.history, _lags)
        text = (
            f"Since step {since}, its running statistics lie {now.lag:.2g} deviations from what batches give, so eval "
            "differs from training. Raise its momentum, or recalibrate before evaluating."
        )
        yield "lagging-statistics", since, text
    if _too_few(now) or (_is_noisy(now) and trace.calls >= WINDOW // 2 and trace.noise() > _MOST_VARIATION):
        since = _since(trace, now.history, _is_noisy)
        facts = [f"give it {count(now.values_per_channel, 'value')} per channel"] if now.values_per_channel else []
        facts += [f"vary by {now.variation:.2g} deviations"] if now.variation else []
        text = (
            f"Since step {since}, batches {' and '.join(facts)}, so their statistics cannot be trusted. "
            "Use larger or better shuffled batches, nt.freeze or nt.swap."
        )
        yield "few-values", since, text
    # Networks that train in turns are frozen for a few calls at a time.
    if (start := trace.frozen_since) and trace.frozen_calls >= min(trace.calls, WINDOW):
        ends = (each.float().view(1, 2, -1) for each in (start.before, trace.recent[-1].after))
        if (moved := float(trace.distance(*ends).sqrt())) > 0:
            text = (
                f"Its parameters are frozen, but since step {start.step} its statistics have moved by {moved:.2g} "
                "deviations. Unless you mean that, as for a momentum teacher, nt.freeze(model) stops it."
            )
            yield "statistics-still-move", start.step, text


def _lags(state: Point | MonitoredLayer) -> bool:
    """Return True if the lag is well above what noise gives, which is about a quarter of the variation."""
    return state.lag is not None and state.lag > max(_MOST_LAG, state.variation or 0)


def _too_few(state: Point | MonitoredLayer) -> bool:
    return state.values_per_channel is not None and state.values_per_channel < _FEW_VALUES


def _is_noisy(state: Point | MonitoredLayer) -> bool:
    return _too_few(state) or (state.variation or 0) > _MOST_VARIATION


def _since(trace: Trace, history: Sequence[Point], holds: Callable[[Point], bool]) -> int:
    """Return the first step of the last stretch in which the condition holds. Short gaps do not end a stretch."""
    start = misses = 0
    for number, point in reversed(list(enumerate(history))):
        misses = 0 if holds(point) else misses + 1
        if misses > 3:
            break
        start = start if misses else number + 1
    return trace.spans[start - 1].first_step if start else list(trace.recent)[-WINDOW:][0].step
