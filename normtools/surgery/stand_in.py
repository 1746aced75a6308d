"""Compute what a swapped layer will, without replacing it yet."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normtools.engine.moments import widened
from normtools.reports.statistics import DEFAULT_EPS
from normtools.surgery.planning import Step
from normtools.surgery.replace import build_replacement, inherited_affine


class Fitted(NamedTuple):
    """The new values of one layer.

    Attributes:
        balance: The scale and shift for its producer.
        statistics: The running mean and variance, for a swap to BatchNorm.
    """

    weight: Tensor | None
    bias: Tensor | None
    balance: tuple[Tensor, Tensor] | None = None
    statistics: tuple[Tensor, Tensor] | None = None


class StandIn:
    """Computes what a layer's replacement will."""

    def __init__(self, step: Step, fitted: Fitted | None = None) -> None:
        self.step, self.norm = step, step.norm
        self.normalise = build_replacement(step.norm, step.edit)
        self.normalise._parameters.update(weight=None, bias=None)
        copied = Fitted(*inherited_affine(step.norm, step.edit))
        self.weight, self.bias, self.balance, self.statistics = fitted or copied
        self._after = list(step.norm.fused_children.values())
        self._axis = step.norm.channel_axis or 1
        self.eps = step.norm.eps or DEFAULT_EPS

    def take_over(self) -> None:
        """Inside a sandbox, run in place of the layer's forward."""
        vars(self.norm.module)["forward"] = self.forward

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        y = _affine(self.normalised(x.movedim(self._axis, 1)), self.weight, self.bias).to(x.dtype)
        y = y if self._axis == 1 else y.movedim(1, self._axis).contiguous()
        for child in self._after:
            y = child(y)
        return y

    def normalised(self, x: Tensor) -> Tensor:
        """Return the input, with its channels on axis 1, as the new layer has it before its weight and bias."""
        x = widened(x)
        if self.step.edit.to == "batch":
            mean, var = self.statistics or (x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]))
            return F.batch_norm(x, mean.to(x), var.to(x), eps=self.eps)
        x = _affine(x, *self.balance) if self.balance else x
        z: Tensor = self.normalise(x.movedim(1, self._axis))
        return z.movedim(self._axis, 1)


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    if scale is not None and shift is not None:
        return torch.addcmul(shift.to(x).view(shape), x, scale.to(x).view(shape))
    return x * scale.to(x).view(shape) if scale is not None else x if shift is None else x + shift.to(x).view(shape)
