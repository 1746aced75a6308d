"""Rebalancing: standardise each channel inside the layer that feeds a norm, so that no channel dominates its group."""

import math

from torch import Tensor, nn

from normtools.running.devices import float64
from normtools.surgery.absorbing import scaled_weight

_ABOVE_EPS = 100


def balance(producer: nn.Module, mean: Tensor, var: Tensor, eps: float, signs: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that centre the producer's channels and make their deviations equal.

    Its weights keep their overall size, unless that would let eps weigh in the variance.
    """
    scale = (var + eps).rsqrt()
    size = float64(producer.get_parameter("weight")).norm() / scaled_weight(producer, scale).norm()
    scale = scale * size.to(scale).nan_to_num(1, 1).clamp_min(math.sqrt(_ABOVE_EPS * eps))
    scale = scale if signs is None else scale * signs
    return scale, -scale * mean


def cancelling_signs(rows: Tensor, groups: int) -> Tensor:
    """Return a sign for each channel, so that a group's sum varies little over these standardised (rows, C) values.

    One channel after another is flipped while that shrinks the sum.
    """
    columns: Tensor = rows.T.cpu().unflatten(0, (groups, -1))
    signs, total = columns.new_ones(columns.shape[:2]), columns.sum(1)
    for channel in [*range(columns.shape[1])] * 2:
        column = columns[:, channel]
        others = total - signs[:, channel, None] * column
        signs[:, channel] = 1 - 2 * ((others * column).sum(1) > 0).to(signs.dtype)
        total = others + signs[:, channel, None] * column
    return signs.flatten().to(rows.device)
