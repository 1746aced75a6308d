"""Adam for a network that has lost its BatchNorm, with steps measured in deviations of each layer's output.

Plain Adam moves all of a row's weights at once. On inputs with a mean, such as a ReLU's, that shifts the output by
far more than it reshapes it, and no BatchNorm takes the shift out any more. So each weight is trained as if its
input were standardised, with the bias making up for the mean (LeCun et al., 1998, "Efficient BackProp", section 4.3).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from normtools.engine.moments import Moments, measure, merge
from normtools.surgery.linear_layers import feature_axis, is_plain, outputs_first, over_inputs, tied_modules

_WEIGHT_RATE, _VECTOR_RATE = 0.01, 0.003
_DAMPING = 0.1  # Of the mean variance, so that an input channel that is nearly dead gets no huge steps.


class _Whitened:
    """One linear layer's weight, and the `step` that Adam takes in its place."""

    def __init__(self, layer: Any, inputs: Moments, deviation: float) -> None:
        self._layer, weight = layer, outputs_first(layer, layer.weight.detach())
        power = inputs.var + inputs.mean.square() if layer.bias is None else inputs.var
        gain = deviation / (weight[0].numel() * (power + _DAMPING * power.mean())).sqrt()
        self._gain = over_inputs(layer, weight, gain.nan_to_num(0, 0, 0)) * (weight != 0)  # Pruned weights stay 0.
        self._mean = over_inputs(layer, weight, inputs.mean)
        self.step = torch.zeros_like(weight)

    def take_gradient(self) -> None:
        weight, bias = self._layer.weight, self._layer.bias
        self.step.zero_()
        self.step.grad = None
        if weight.grad is not None:
            self.step.grad = outputs_first(self._layer, weight.grad)
            if bias is not None:
                self.step.grad -= bias.grad.view(-1, *[1] * (weight.ndim - 1)) * self._mean

    def apply(self) -> None:
        change = self.step * self._gain
        outputs_first(self._layer, self._layer.weight).add_(change)
        if self._layer.bias is not None:
            self._layer.bias.sub_((change * self._mean).flatten(1).sum(1))


class WhitenedAdam:
    """Trains the `norms`, and the convolutions and linear layers that `run` calls. Use it inside a sandbox."""

    def __init__(self, model: nn.Module, norms: Iterable[nn.Module], run: Callable[[], object]) -> None:
        self._weights: list[_Whitened] = []
        rates: dict[Tensor, float] = {}
        trained: list[nn.Module] = []
        for layer, (inputs, outputs) in _measure_layers(model, run).items():
            deviation = float(outputs.var.sqrt().median())
            self._weights.append(_Whitened(layer, inputs, deviation))
            rates[self._weights[-1].step] = _WEIGHT_RATE
            rates |= {} if layer.bias is None else {layer.bias: _VECTOR_RATE * deviation}
            trained.append(layer)
        for norm in norms:
            sizes = {t: float(t.square().mean().sqrt()) for t in norm.parameters(recurse=False)}
            rates |= {tensor: _VECTOR_RATE * max(sizes.values()) for tensor in sizes}
            trained.append(norm)
        own = {parameter.requires_grad_() for module in trained for parameter in module.parameters(recurse=False)}
        self._parameters = {name: parameter for name, parameter in model.named_parameters() if parameter in own}
        self._rates = list(rates.values())
        self._adam = torch.optim.Adam([{"params": [tensor]} for tensor in rates], eps=1e-12)

    def step(self, loss: Tensor, rate: float) -> None:
        """Take one step down the loss, of `rate` times the full size."""
        loss.backward(inputs=list(self._parameters.values()))
        for weight in self._weights:
            weight.take_gradient()
        for group, full in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * full
        self._adam.step()
        for weight in self._weights:
            weight.apply()
        for parameter in self._parameters.values():
            parameter.grad = None
        torch.clear_autocast_cache()  # A surrounding autocast block would go on with the old weights.

    def values(self) -> dict[str, Tensor]:
        """Return a copy of the trained parameters on the host, by name."""
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self._parameters.items()}

    def restore(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(values[name])
        torch.clear_autocast_cache()


def _measure_layers(model: nn.Module, run: Callable[[], object]) -> dict[Any, list[Moments]]:
    """Return the moments of the input and output of each layer that `run` calls and that can be trained by itself."""
    seen: dict[nn.Module, list[list[Moments]]] = defaultdict(list)

    def note(layer: nn.Module, args: Any, output: Tensor) -> None:
        axis = feature_axis(layer)
        if args and output.numel():
            seen[layer].append([measure(t.movedim(axis, -1).reshape(-1, t.shape[axis])) for t in (args[0], output)])

    tied = tied_modules(model)
    with ExitStack() as stack:
        for layer in model.modules():
            if is_plain(layer) and "weight" in layer._parameters and layer not in tied:
                stack.enter_context(layer.register_forward_hook(note, prepend=True))
        run()
    return {layer: [merge(side) for side in zip(*calls, strict=True)] for layer, calls in seen.items()}
