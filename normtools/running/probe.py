"""Measure what a module does to its input, whatever its class is called."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from normtools.formats.classes import FUSED
from normtools.layers.catalog import own_tensor, running_statistics, statistics_names
from normtools.reports.inspection import Behaviour, Kind
from normtools.running.devices import CPU
from normtools.running.sandbox import sandbox, set_mode, substitute
from normtools.running.trees import map_tensors, tensors

_LARGE = 1e3  # An input scale at which no usual eps matters.
_TOLERANCE = 2e-3
Result = TypeVar("Result")


def probe(module: nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> tuple[Behaviour, bool]:
    """Probe a scratch copy with inputs shaped like these arguments.

    Returns:
        The measurements, and whether the module is a norm: it normalises, or keeps running statistics.
    """
    with sandbox(module, CPU), CPU, torch.autocast("cpu", enabled=False):
        prober = _Prober(module, arguments)
        for shape in prober.shapes():
            if _attempt(partial(prober.accepts, shape)):
                found, normalises = _attempt(prober.measure) or (Behaviour(), False)
                return found, normalises or bool(found.running_state)
    return Behaviour(), False


def _attempt(step: Callable[[], Result]) -> Result | None:
    """Return the step's result, or None if it raises. Unknown code may reject any input that we invent."""
    try:
        return step()
    except Exception:
        return None


class _Prober:
    def __init__(self, module: nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self.module, self.arguments = module, arguments
        self.seen = tensors(arguments)[0]
        # Not float64 by default: torch's RMSNorm takes its default eps from the dtype.
        self.dtype = torch.float64 if self.seen.dtype == torch.float64 else torch.float32
        self.generator = torch.Generator().manual_seed(0)
        substitute(module, lambda t: t.to(self.dtype) if t.is_floating_point() else t)
        for name, child in module.named_children():
            if name in FUSED or type(child).__module__.endswith((".activation", ".dropout")):
                module._modules[name] = nn.Identity()
        # Trained values can hide behaviour: a weight of zero hides all of it.
        self.affine = [*module.parameters(), *(b for name, b in module.named_buffers() if name == "weight")]
        for tensor in self.affine:
            tensor.fill_(1)
        for name, value in (("running_mean", 0), ("running_var", 1)):
            if (statistic := own_tensor(module, name)) is not None:
                statistic.fill_(value)
        self.x = torch.empty(0, device=CPU)

    def shapes(self) -> Iterator[tuple[int, ...]]:
        """Yield input shapes to try, with few samples. An axis of size 1 shows nothing, so larger ones go first."""
        seen = tuple(self.seen.shape)
        if len(seen) > 1:
            samples = 3 if math.prod(seen[1:]) > 512 else 8
            yield (samples, *(3 if size == 1 and axis else size for axis, size in enumerate(seen[1:])))
            yield (samples, *seen[1:])
        yield seen

    def accepts(self, shape: tuple[int, ...]) -> bool:
        self.x = torch.randn(shape, generator=self.generator, dtype=self.dtype, device=CPU)
        return self.run(self.x, train=False).shape == shape

    def run(self, x: Tensor, train: bool = True) -> Tensor:
        return self._call(x, train)[0]

    def _call(self, x: Tensor, train: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the module's tensors as the call left them."""

        def fill(tensor: Tensor) -> Tensor:
            if tensor is self.seen:
                return x.clone()
            shape = x.shape if tensor.shape == self.seen.shape else tensor.shape  # A gate, for example.
            return torch.ones(shape, dtype=self.dtype if tensor.is_floating_point() else tensor.dtype, device=CPU)

        with sandbox(self.module):
            set_mode(self.module, training=train)
            torch.default_generator.manual_seed(0)  # The same noise in every call, if it draws any.
            args, kwargs = map_tensors(fill, self.arguments)
            output = tensors(self.module.forward(*args, **kwargs))[0]
            plain_attribute = vars(self.module).get(statistics_names(self.module)[0])
            return output, tensors([*self.module.parameters(), *self.module.buffers(), plain_attribute])

    def reach(self, train: bool) -> Tensor:
        """Return which outputs react to the first input element, with either sign, since a ReLU hides one."""
        reached = torch.zeros_like(self.x, dtype=torch.bool)
        for x in (self.x, -self.x):
            poked = x.clone()
            poked.view(-1)[0] += math.sqrt(x.numel()) + 1
            reached |= (self.run(poked, train) - self.run(x, train)).abs() > 1e-6
        return reached

    def measure(self) -> tuple[Behaviour, bool]:
        def mixes(reached: Tensor | None) -> bool | None:
            return None if reached is None or self.x.ndim < 2 or len(self.x) < 2 else bool(reached[1:].any())

        reached = _attempt(lambda: self.reach(train=True))
        found = Behaviour(mixes_samples_in_train=mixes(reached), mixes_samples_in_eval=mixes(self.reach(train=False)))
        if reached is None:
            return found, False
        # A counter ends up the same whatever the input, and statistics do not.
        first, second = (self._call(x, train=True)[1] for x in (self.x + 1, 2 * self.x + 3))
        found = replace(found, running_state=not all(map(torch.equal, first, second)))
        return _attempt(lambda: self._classify(found, reached)) or (found, False)

    def _classify(self, found: Behaviour, reached: Tensor) -> tuple[Behaviour, bool]:
        """Find the axes and groups from the outputs that one input reaches, which share its statistics."""
        extents = [int(reached.movedim(a, 0).reshape(n, -1).any(1).sum()) for a, n in enumerate(reached.shape)]
        axes = tuple(axis for axis, extent in enumerate(extents) if extent > 1)
        if not axes:
            return self._elementwise(found)
        split = [a for a in axes if extents[a] < reached.shape[a]]
        groups = None
        if len(split) == 1 and reached.shape[split[0]] % extents[split[0]] == 0:
            groups = reached.shape[split[0]] // extents[split[0]]

        # A norm ignores the scale of its input, and one that centres ignores a shift too.
        big = self.x * _LARGE
        output = self.run(big)
        normalises = _close(self.run(big * 2), output) and _close(self.run(self.x * 30), output, 0.2)
        centered = _close(self.run(big + _LARGE), output) and bool(output.std() > 0)
        found = replace(found, kind="other", axes=axes, groups=groups, centered=centered)
        if not normalises or (split and not groups):
            return replace(found, groups=groups if normalises or self._tiled(split, extents) else None), normalises

        return self._identify(found, split[0] if groups else None, math.prod(extents)), True

    def _identify(self, found: Behaviour, grouped: int | None, values: int) -> Behaviour:
        """Name the kind and measure eps, if the layer is a plain standardisation of so many values at a time."""
        axes, groups, centered = found.axes or (), found.groups, bool(found.centered)
        standardise = partial(_standardise, axes=axes, grouped=grouped, groups=groups or 1, centered=centered)
        # An input off centre tells a root mean square from a standard deviation.
        off_centre = self.x * _LARGE + _LARGE / 2
        gain = _gain(self.run(off_centre), standardise(off_centre))
        if gain is None:
            return found
        bessel = math.sqrt(1 - 1 / values)  # The gain of a layer that divides by the unbiased deviation.
        unbiased = values < 10_000 and abs(gain / max(round(gain), 1) - bessel) < 0.1 / values
        kind = self._kind(axes, groups, centered)
        eps, placement = self._eps(standardise(self.x) * (bessel if unbiased else 1))
        groups = 1 if kind == "group" and not groups else groups
        return replace(found, kind=kind, groups=groups, eps=eps, eps_placement=placement)

    def _tiled(self, split: list[int], extents: list[int]) -> bool:
        """Return True if the groups do not overlap, as the sliding windows of a local response norm do."""
        if len(split) != 1:
            return False
        axis, poked = split[0], self.x.clone()
        poked.select(axis, extents[axis] - 1).add_(10)
        return bool((self.run(poked) - self.run(self.x)).select(axis, extents[axis]).abs().max() <= 1e-6)

    def _kind(self, axes: tuple[int, ...], groups: int | None, centered: bool) -> Kind:
        rank = self.x.ndim
        if 0 in axes and len(axes) == rank - 1:
            return "batch" if centered and not groups else "other"
        if groups:
            return "group" if centered else "other"
        varied = self._affine_axes()
        if varied is None:  # Without an affine, only a map's two or more spatial axes suggest an instance norm.
            varied = {1} if rank > 3 and axes == tuple(range(2, rank)) else set(axes)
        if varied and not varied & set(axes):
            return "instance" if centered else "other"
        if not centered:
            return "rms"
        return "group" if varied and len(varied) < len(axes) else "layer"

    def _affine_axes(self) -> set[int] | None:
        """Return the axes along which the affine values differ: one changed value touches one index of each."""
        vectors = [tensor for tensor in self.affine if tensor.numel() > 1]
        if not vectors:
            return None
        before = self.run(self.x)
        first = (0,) * vectors[0].ndim
        vectors[0][first] += 1
        touched = (self.run(self.x) != before).nonzero()
        vectors[0][first] -= 1
        return {a for a, size in enumerate(self.x.shape) if size > 1 and len(touched[:, a].unique()) == 1}

    def _eps(self, unit: Tensor) -> tuple[float | None, Literal["inside", "outside"] | None]:
        """Measure eps and its place, by shrinking an input of deviation 1 until the response fades.

        At scale s the response is s / sqrt(s² + eps) with eps inside the root, and s / (s + eps) outside.
        """
        rest = (self.run(unit * _LARGE) + self.run(unit * -_LARGE)) / 2
        full = (self.run(unit * _LARGE) - rest).double()

        def response(scale: float) -> float:
            return float(((self.run(unit * scale) - rest) * full).sum() / full.square().sum())

        low, high = -16.0, 2.0
        if response(10**low) > 0.99:
            return 0.0, None
        for _ in range(6):
            middle = (low + high) / 2
            low, high = (middle, high) if response(10**middle) < 0.5 else (low, middle)
        points = [(s, response(s)) for s in (10**low / 2, 10**high * 2)]
        if all(0 < r < 1 for _, r in points):
            inside, outside = ([s * s * (1 / r**2 - 1) for s, r in points], [s * (1 / r - 1) for s, r in points])
            if math.isclose(*inside, rel_tol=0.02):
                return float(f"{inside[0]:.3g}"), "inside"
            if math.isclose(*outside, rel_tol=0.02):
                return float(f"{outside[0]:.3g}"), "outside"
        return None, None

    def _elementwise(self, found: Behaviour) -> tuple[Behaviour, bool]:
        """Describe a module in which no input affects another: a frozen BatchNorm, or no norm at all."""
        statistics = running_statistics(self.module)
        if statistics is None:
            return found, False
        mean, var = statistics
        centred_before = self.run(self.x)
        mean.fill_(1)
        centered = _close(self.run(self.x + 1), centred_before)
        mean.fill_(0)

        def slope(variance: float) -> float:
            var.fill_(variance)
            return float((self.run(self.x.abs()) - self.run(self.x * 0)).double().mean())

        # 1 / slope² is linear in the variance with eps inside the root, and crosses zero at -eps.
        a, b, c = (slope(v) ** -2 for v in (1e-12, 1e-4, 1.0))
        eps = max(a / (c - a) - 1e-12, 0.0)
        inside = math.isclose(b / c, (1e-4 + eps) / (1 + eps), rel_tol=1e-3)
        found = replace(found, kind="frozen_batch", axes=(), centered=centered)
        if inside:
            found = replace(found, eps=float(f"{eps:.3g}") if eps > 1e-15 else 0.0, eps_placement="inside")
        return found, True


def _close(a: Tensor, b: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return bool((a - b).norm() <= tolerance * (b - b.mean()).norm())


def _standardise(x: Tensor, axes: tuple[int, ...], grouped: int | None, groups: int, centered: bool) -> Tensor:
    z = x
    if grouped is not None:
        z = x.unflatten(grouped, (groups, -1))
        axes = tuple(axis + (axis >= grouped) for axis in axes)
    if centered:
        z = z - z.mean(axes, keepdim=True)
    return (z / z.square().mean(axes, keepdim=True).sqrt()).reshape(x.shape)


def _gain(y: Tensor, z: Tensor) -> float | None:
    """Return the a for which y = a z + b, if there is one."""
    y, z = y.double() - y.double().mean(), z.double() - z.double().mean()
    gain = float((y * z).sum() / z.square().sum())
    return gain if gain and _close(gain * z, y) else None
