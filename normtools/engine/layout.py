"""Faster convolutions for micro-batches on a CPU, on a sandboxed model."""

from typing import Any

import torch
from torch import Tensor, nn


class FastConvolutions:
    """Makes each Conv2d work channels-last, which all that follows it then does too.

    Attributes:
        nbytes: The memory that the rearranged weights take.
    """

    def __init__(self, model: nn.Module) -> None:
        self._convolutions = [
            module
            for module in model.modules()
            if isinstance(module, nn.Conv2d)
            and type(module)._conv_forward is nn.Conv2d._conv_forward
            and "_conv_forward" not in vars(module)
        ]
        self.nbytes = sum(conv.weight.nbytes for conv in self._convolutions)
        for conv in self._convolutions:
            vars(conv)["_conv_forward"] = _Convolution(conv)

    def undo(self) -> None:
        for conv in self._convolutions:
            del vars(conv)["_conv_forward"]
        self._convolutions, self.nbytes = [], 0


class _Convolution:
    """torch repacks a weight for oneDNN in every call, which a small batch cannot amortise. This does it once.

    The operators for that are those of torch.compile and not public, so the first result is checked against
    the plain convolution, and any trouble falls back to it.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        self._conv, self._weight = conv, conv._parameters.get("weight")
        self._settings = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self._packed: Tensor | None = None
        self._tried = conv.padding_mode != "zeros" or not torch.backends.mkldnn.is_available()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        usual = x.dtype == weight.dtype == torch.float32 and x.is_cpu and x.ndim == 4 and x.numel() > 0
        usual = usual and weight is self._weight and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        # Its own checks make the plain convolution the one that rejects a wrong input.
        if usual and self._packed is not None and x.shape[1] == self._conv.in_channels and self._fits(x):
            return self._run(x, self._packed, bias)
        plain: Tensor = nn.Conv2d._conv_forward(self._conv, x, weight, bias)
        if usual and not self._tried:
            self._tried = True
            self._pack(x, weight, bias, plain)
        return plain

    def _fits(self, x: Tensor) -> bool:
        conv: Any = self._conv
        return all(x.shape[2 + i] + 2 * conv.padding[i] > conv.dilation[i] * (conv.kernel_size[i] - 1) for i in (0, 1))

    def _run(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = torch.ops.mkldnn._convolution_pointwise.default(x, packed, bias, *self._settings, "none", [], "")
        return y

    def _pack(self, x: Tensor, weight: Tensor, bias: Tensor | None, expected: Tensor) -> None:
        try:
            with torch._C.DisableTorchFunction():  # Not part of the model's data flow.
                packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._settings, list(x.shape))
                if torch.dist(self._run(x, packed, bias), expected) <= 1e-5 * expected.norm():
                    self._packed = packed
        except (AttributeError, RuntimeError, TypeError):
            pass
