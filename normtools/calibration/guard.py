"""How much of a layer's stored statistics stays.

Users' data often holds a few classes. Replacing the statistics then subtracts what those classes have in common,
which is what the model knew them by. But a change of class mix moves a layer's statistics by less than one sample
differs from the whole, whereas damage and a new domain move some layers by more. So with d the distance from the
stored statistics to the measured ones, and s the distance of one sample, a guarded layer keeps

    keep = min(1, κ · s² / d²).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.calibration.stored import StoredStatistics
from normtools.engine.observers import Observer
from normtools.engine.tally import Tally
from normtools.reports.statistics import DEFAULT_EPS

_FAR = 3  # A d of so many s is beyond any class mix.
_NEAR = 0.5  # Similar samples have a small s, so their class alone can move a layer by such a d.
_EARLY = 0.5  # Of the depth.
_ONE_VALUE = 1.5  # s² of a single normal value. It stands in where there are too few samples to measure s.


class Guard(NamedTuple):
    """A strength of the guard: κ grows geometrically from the `first` layer to the `last`.

    A `blind` guard is for outputs that would not show harm, so it also allows for classes of very similar samples:
    early layers stay if they are near, and late layers unless d exceeds 3 s √κ.
    """

    name: str
    first: float
    last: float
    blind: bool = False


CAUTIOUS = Guard("cautious", 0.5, 3.0)  # Late layers hold the classes.
BLIND = CAUTIOUS._replace(blind=True)
BOLD = Guard("bold", 0.07, 0.07)
Rule = float | Guard  # A number is the share that every layer keeps.


class Blender(Observer):
    """Writes one site's measured statistics into its channels, blended with the stored ones.

    Args:
        depth: The layer's place in the model, from 0 to 1.
    """

    def __init__(self, layer: StoredStatistics, channels: Sequence[int], rule: Rule = 0.0, depth: float = 0.5) -> None:
        self.layer, self._rule, self._depth = layer, rule, depth
        self.channels = (
            slice(channels.start, channels.stop, channels.step) if isinstance(channels, range) else [*channels]
        )
        self.stored = [value[self.channels] for value in layer.values]

    def act(self, tally: Tally) -> None:
        self.layer.write(self.blend([tally.total.mean, tally.total.unbiased_var], self.keep(tally)), self.channels)

    def blend(self, measured: Sequence[Tensor], keep: float | Tensor) -> list[Tensor]:
        """Return the new mean and variance. Invalid stored values are never kept."""
        parts = zip(measured, self.stored, self.layer.valid, strict=True)
        return [new.lerp(old, keep).where(valid[self.channels], new) for new, old, valid in parts]

    def keep(self, tally: Tally) -> float | Tensor:
        """Return the share that stays. It is a tensor under the guard, so that a GPU need not wait."""
        if not isinstance(self._rule, Guard):
            return self._rule
        if self.layer.initial or self.layer.invalid:
            return 0.0
        eps, total, samples = self.layer.norm.eps or DEFAULT_EPS, tally.total, tally.samples
        old, new = self.stored[1] + eps, total.var + eps
        pooled = (old + new) / 2
        noise = tally.squared_noise(new) + _ONE_VALUE / samples.square()
        drift = ((total.mean - self.stored[0]).square() / pooled + ((new / old).log() / 2).square()).mean()
        drift = (drift - noise / samples).clamp_min(1e-12)  # Sampling alone explains that part.
        strength = self._rule.first * (self._rule.last / self._rule.first) ** self._depth
        keep: Tensor = (strength * noise / drift).clamp_max(1)
        if self._rule.blind and self._depth > _EARLY:
            return torch.ones_like(keep).where(drift < _FAR**2 * strength * noise, 0)
        if self._rule.blind:
            keep = keep.where(drift > _NEAR**2, 1)
        # A collapsed variance, as in faded pictures, makes samples look varied by their own scale. One class can
        # collapse that of a late layer or one without positions, so there it is weaker evidence of damage.
        beside_stored = tally.squared_noise(pooled) + _ONE_VALUE / samples.square()
        least = torch.where(total.size > 2 * samples, noise.minimum(beside_stored), noise)
        return keep.where(drift < _FAR**2 * least, 0)
