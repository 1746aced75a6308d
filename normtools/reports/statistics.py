"""Per-channel statistics, and the one measure of how far two sets of them lie apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from normtools.reports.view import Scatter

DEFAULT_EPS = 1e-5
_PLOTTED_CHANNELS = 1500


class Statistics(NamedTuple):
    mean: Sequence[float]
    var: Sequence[float]


class Shift(NamedTuple):
    """Two sets of statistics of one layer. eps is added so that dead channels do not dominate."""

    before: Statistics
    after: Statistics
    eps: float | None

    def channels(self) -> list[tuple[float, float]]:
        """For each channel, the move of the mean in deviations and the log ratio of the deviations:

            a = (m₁ − m₀) / √((v₀ + v₁) / 2),    b = ½ ln(v₁ / v₀).

        The first is Cohen's d. The distance of a layer is √(mean of a² + b² over its channels).
        """
        eps = self.eps or DEFAULT_EPS
        moves = []
        for m0, v0, m1, v1 in zip(*self.before, *self.after, strict=True):
            v0, v1 = v0 + eps, v1 + eps
            if v0 > 0 and v1 > 0 and math.isfinite(m0 + m1 + v0 + v1):
                moves.append(((m1 - m0) / math.sqrt((v0 + v1) / 2), (math.log(v1) - math.log(v0)) / 2))
            else:
                moves.append((math.inf, math.inf))
        return moves

    def summary(self) -> tuple[float, float, float]:
        """The distance, then its mean and scale parts, each a root mean square over channels."""
        moves = self.channels()
        mean, scale = rms([m for m, _ in moves]), rms([s for _, s in moves])
        return math.hypot(mean, scale), mean, scale


def rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)


def scatters(shifts: Sequence[Shift], before: str, after: str) -> list[Scatter]:
    """Means and deviations of an even sample of all channels."""
    rows = [(*row, s.eps or DEFAULT_EPS) for s in shifts for row in zip(*s.before, *s.after, strict=True)]
    rows = rows[:: len(rows) // _PLOTTED_CHANNELS + 1]
    means = [(m0, m1) for m0, _, m1, _, _ in rows]
    spreads = [(math.sqrt(v0 + e), math.sqrt(v1 + e)) for _, v0, _, v1, e in rows if v0 >= 0 and v1 >= 0]
    return [
        Scatter("Channel means", before, after, means),
        Scatter("Channel standard deviations", before, after, spreads, log=True),
    ]
