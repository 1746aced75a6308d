"""Layers for the cases that no torch class covers.

Each applies the `drop` and `act` of the layer it replaced, under the same names as timm's fused layers,
so state dict keys do not change. Pickled models name these classes, so they keep their names and module.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.layers.fusion import teach_fuse_modules


class _Fused(nn.Module):
    """Adds the children `drop` and `act` to a norm class. List it first among the bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.drop: nn.Module = nn.Identity()
        self.act: nn.Module = nn.Identity()

    def _finish(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(self.drop(x))
        return y


class GroupNormAct(_Fused, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return self._finish(F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps))


class InstanceNormAct(GroupNormAct):
    """An instance norm of any rank: a GroupNorm with one channel in each group."""


class ChannelLayerNorm(_Fused, nn.LayerNorm):
    """LayerNorm over axis 1 at each position, for inputs of any rank."""

    def forward(self, input: Tensor) -> Tensor:
        x = F.layer_norm(input.movedim(1, -1), self.normalized_shape, self.weight, self.bias, self.eps)
        return self._finish(_channels_first(x, input))


class ChannelRMSNorm(_Fused):
    """RMSNorm over axis 1 at each position. Unlike torch's, it has a bias to hold a BatchNorm's."""

    def __init__(self, num_channels: int, eps: float) -> None:
        super().__init__()
        self.num_channels, self.eps = num_channels, eps
        self.weight: Tensor | None = nn.Parameter(torch.ones(num_channels))
        self.bias: Tensor | None = nn.Parameter(torch.zeros(num_channels))

    def forward(self, input: Tensor) -> Tensor:
        x = F.rms_norm(input.movedim(1, -1), [self.num_channels], self.weight, self.eps)
        if self.bias is not None:
            x = x + self.bias
        return self._finish(_channels_first(x, input))

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}"


class BiasedRMSNorm(_Fused, nn.RMSNorm):
    """RMSNorm over the last axis, with a bias to hold a LayerNorm's."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)
        self.bias: Tensor | None = nn.Parameter(torch.zeros(size))

    def forward(self, input: Tensor) -> Tensor:
        x = F.rms_norm(input, self.normalized_shape, self.weight, self.eps)
        if self.bias is not None:
            x = x + self.bias
        return self._finish(x)


def _channels_first(x: Tensor, like: Tensor) -> Tensor:
    """Move the channels back to axis 1, in the input's layout, since code after a BatchNorm may call view()."""
    x = x.movedim(-1, 1)
    return x.contiguous() if like.is_contiguous() else x


torch.fx.wrap("_channels_first")  # A trace cannot branch on the layout.


class FrozenBatchNorm(_Fused):
    """A BatchNorm of any rank that uses its stored statistics in both modes.

    It is no torch BatchNorm, so code that resets or converts those passes it by.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float) -> None:
        super().__init__()
        self.num_features, self.eps = num_features, eps
        self.momentum: float | None = None
        self.weight: Tensor | None = nn.Parameter(torch.ones(num_features))
        self.bias: Tensor | None = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, input: Tensor) -> Tensor:
        x = F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return self._finish(x)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


class AnyRankBatchNorm(_Fused, nn.BatchNorm2d):
    """Stands in for a layer whose input rank is unknown, as SyncBatchNorm's is."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(self._normalise(input))

    def _normalise(self, input: Tensor) -> Tensor:
        # Written out, since TorchScript has no super().
        mean, var, counter, momentum = self.running_mean, self.running_var, self.num_batches_tracked, self.momentum
        rate = 0.0 if momentum is None else momentum
        if self.training and self.track_running_stats and counter is not None:
            counter.add_(1)
            if momentum is None:
                rate = 1 / float(counter)
        stored = not self.training or self.track_running_stats
        by_batch = self.training or mean is None
        return F.batch_norm(
            input, mean if stored else None, var if stored else None, self.weight, self.bias, by_batch, rate, self.eps
        )


class LastAxisBatchNorm(AnyRankBatchNorm):
    """A BatchNorm whose channels are on the last axis, as a transformer's features are."""

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(self._normalise(input.reshape(-1, input.shape[-1])).reshape(input.shape))


class SyncBatchNormAct(_Fused, nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        return self._finish(super().forward(input))


teach_fuse_modules(FrozenBatchNorm, AnyRankBatchNorm)
