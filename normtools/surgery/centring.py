"""Centre what writes to a residual stream, so that a LayerNorm has no mean to subtract, and equals an RMSNorm.

This is the conversion of Jiang et al. (2023), "Pre-RMSNorm and Pre-CRMSNorm Transformers". The writers are found from
gradients, which follow the data flow through any operation. Subtracting a tensor's mean along an axis leaves a result
alone if the result's gradient sums to zero along that axis. A writer is a tensor for which that holds of the model's
outputs, but not of the means that the norms subtract.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normtools.engine.moments import widened
from normtools.errors import count, some
from normtools.formats.keys import join
from normtools.layers.catalog import lookup
from normtools.layers.operators import packed_parts
from normtools.layers.walk import Norm, paths
from normtools.running.devices import float64, resolve_device
from normtools.running.flow import Flow, Value, trace
from normtools.running.process import same_random_state
from normtools.running.sandbox import isolated, sandbox
from normtools.running.transaction import Transaction, rehearsal, transaction
from normtools.running.trees import map_tensors, tensors
from normtools.surgery.absorbing import absorb_after
from normtools.surgery.checking import rounding_tolerance, same_outputs
from normtools.surgery.linear_layers import is_plain, tied_modules

_DENSE = 0.8  # Tables of sines and padded embeddings have some zeros too.


class Held(NamedTuple):
    """A tensor by its place, since a sandbox puts a copy there."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        found: Tensor = getattr(self.module, self.name)
        return found


@dataclass
class Centring:
    """Changes that keep a model's outputs, and take the mean out of its LayerNorms' inputs.

    Attributes:
        writers: The tensors to centre, each with its axis.
        scales: For a writing layer whose channels are then scaled, as by LayerScale, that scale. It moves into the
            layer first, since it would otherwise bring the mean back.
        inexact: The norms that still have a mean to subtract, and why.
        original: The outputs for the example before any change.
    """

    writers: list[tuple[Held, int]] = field(default_factory=list)
    scales: dict[nn.Module, Held] = field(default_factory=dict)
    inexact: dict[Norm, str] = field(default_factory=dict)
    original: object = None
    notes: list[str] = field(default_factory=list)

    def modules(self) -> set[nn.Module]:
        """Return the modules whose tensors change."""
        return {held.module for held in (*self.scales.values(), *(held for held, _ in self.writers))}

    def carry_out(self, changes: Transaction, own: Callable[[nn.Module], nn.Module] = lambda module: module) -> None:
        """Write the new values. `own` gives the module that stands for a shared one."""
        for layer, (module, name) in self.scales.items():
            scale = getattr(own(module), name)
            absorb_after(changes, own(layer), float64(scale), torch.zeros_like(scale))
            changes.write(scale, torch.ones_like(scale))
        for (module, name), axis in self.writers:
            values = float64(tensor := getattr(own(module), name))
            changes.write(tensor, values - values.mean(axis, keepdim=True))


def plan_centring(model: nn.Module, norms: Sequence[Norm], run: Callable[[], object]) -> Centring:
    """Return what can be centred for these LayerNorms. `run` runs the model on an example."""
    with sandbox(model):
        tolerance = rounding_tolerance(model, resolve_device(None, model))

        def rerun() -> object:
            with isolated(model), same_random_state():
                return run()

        plan = Centring(
            scales=_channel_scales(model, trace(model, rerun, ())), original=map_tensors(torch.clone, rerun())
        )
        with rehearsal(model) as changes:
            plan.carry_out(changes)
            plan.writers, unreached = _find_writers(changes, norms, run, tolerance)
        writing = {held.module for held, _ in plan.writers}
        plan.scales = {layer: scale for layer, scale in plan.scales.items() if layer in writing}
        with transaction(model) as changes:
            plan.carry_out(changes)
        with _watching_means(norms) as means:
            if not same_outputs(plan.original, rerun(), tolerance):
                return Centring(inexact=dict.fromkeys(norms, "centring the layers before it changed the outputs"))
        inexact = [n for n in norms if not all(mean.square().mean().sqrt() <= tolerance for mean in means[n])]
        if inexact:
            flow, tied = trace(model, rerun, [norm.module for norm in inexact]), tied_modules(model) - writing
            for norm in inexact:
                plan.inexact[norm] = _why_inexact(model, [call.input for call in flow.calls[norm.module]], tied)
    if plan.writers:
        scales = f", and {count(len(plan.scales), 'scale')} of channels moved into them" if plan.scales else ""
        plan.notes.append(f"The weights of {count(len(writing), 'layer')} before the norms were centred{scales}.")
    if unreached and len(plan.inexact) < len(norms):
        names = some([join(paths(model)[module][0], name) for module, name in unreached])
        plan.notes.append(f"The example did not use {names}. For inputs that do, the swap may not be exact.")
    return plan


@contextmanager
def _watching_means(norms: Sequence[Norm]) -> Iterator[dict[Norm, list[Tensor]]]:
    """Yield the means that each norm subtracts in each call, scaled to be about 1 for random channels."""
    means: dict[Norm, list[Tensor]] = {norm: [] for norm in norms}

    def note(norm: Norm, arguments: object) -> None:
        x = widened(tensors(arguments)[0]).movedim(norm.channel_axis or 1, -1)
        means[norm].append(x.sum(-1) / x.detach().norm(dim=-1).clamp_min(1e-30))

    with ExitStack() as stack:
        for norm in norms:
            hook = norm.module.register_forward_pre_hook(lambda _, *given, n=norm: note(n, given), with_kwargs=True)
            stack.enter_context(hook)
        yield means


def _find_writers(
    changes: Transaction, norms: Sequence[Norm], run: Callable[[], object], tolerance: float
) -> tuple[list[tuple[Held, int]], list[Held]]:
    """Return the tensors to centre with their axes, and the tensors of a norm's width that the example left out."""
    widths = {norm.size for norm in norms}
    places = {held.tensor: held for held in _saved_tensors(changes.model) if widths & set(held.tensor.shape)}
    for tensor in places:
        changes.set_requires_grad(tensor, True)
    with torch.enable_grad(), _watching_means(norms) as means:
        outputs = tensors(run())
        of_outputs = _gradient_sums(outputs, places)
        of_means = _gradient_sums(tensors(list(means.values())), places)
    writers = [
        (places[tensor], axis)
        for tensor, sums in of_outputs.items()
        for axis, size in enumerate(tensor.shape)
        if size in widths and tensor in of_means and sums[axis] <= tolerance < of_means[tensor][axis]
        if not _is_pruned(tensor)
    ]
    return writers, [held for tensor, held in places.items() if tensor not in of_outputs]


def _is_pruned(tensor: Tensor) -> bool:
    """Return True for a weight with many zeros among its values, which centring would fill in."""
    return tensor.ndim > 1 and 0 < int(tensor.count_nonzero()) < _DENSE * tensor.numel()


def _saved_tensors(model: nn.Module) -> Iterator[Held]:
    """Yield the float tensors that a checkpoint keeps, other than those of norms."""
    for module in (module for module in paths(model) if not lookup(module)):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if (
                tensor.is_floating_point()
                and not packed_parts(tensor)
                and name not in module._non_persistent_buffers_set
            ):
                yield Held(module, name)


def _gradient_sums(results: list[Tensor], leaves: Collection[Tensor]) -> dict[Tensor, list[float]]:
    """Return how large each leaf's gradient sums are along each axis: about 1 in general, and 0 where they cancel."""
    generator, found = torch.Generator().manual_seed(0), {}

    def note(leaf: Any) -> None:
        gradient, leaf.grad = float64(leaf.grad.to_dense()), None  # All gradients together are as large as the model.
        found[leaf] = [float(gradient.sum(axis).norm() / gradient.norm()) for axis in range(leaf.ndim)]

    def mixture(result: Tensor) -> Tensor:
        values = widened(result).nan_to_num(0, 0, 0)
        weights = torch.randn(values.shape, generator=generator, device="cpu").to(values)
        return (values * weights).sum() / torch.clamp_min(values.detach().norm(), 1e-30)

    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(leaf.register_post_accumulate_grad_hook(note))
        if parts := [mixture(result) for result in results if result.requires_grad]:
            torch.autograd.backward(parts, inputs=list(leaves), retain_graph=True)
    return found


def _channel_scales(model: nn.Module, flow: Flow) -> dict[nn.Module, Held]:
    """Return each linear layer whose output is only multiplied by a vector without other uses, and that vector."""
    found: dict[nn.Module, Held] = {}
    for held in _saved_tensors(model):
        scale = flow.known(held.tensor)
        if held.tensor.ndim != 1 or scale is None or [user.op for user in scale.users] not in (["mul"], ["mul_"]):
            continue
        value = next((other for other in scale.users[0].inputs if other is not scale), scale)
        while value.op == "dropout" and len(value.users) == 1:
            value = value.inputs[0]
        layer = value.module
        if not (isinstance(layer, nn.Linear) and is_plain(layer) and len(layer.weight) == len(held.tensor)):
            continue
        if len(value.users) == 1 and not value.kept and len(value.inputs[1].users) == 1:
            found[layer] = held
    return found


def _why_inexact(model: nn.Module, inputs: Iterable[Value], tied: Collection[nn.Module]) -> str:
    """Name what keeps a mean in a norm's inputs, by following them back to the layers that wrote them."""
    waiting, sources = list(inputs), dict[Value, None]()
    layers: list[nn.Module] = []
    while waiting:
        if (value := waiting.pop()) not in sources:
            sources[value], module = None, value.module
            if module and (lookup(module) or "weight" in module._parameters):
                layers.append(module)
            else:
                waiting += value.inputs
    if any(map(lookup, layers)):
        return "another norm's output is part of its input, as in a post-norm network"
    if blocked := [layer for layer in layers if layer in tied]:
        weight = blocked[0].get_parameter("weight")
        holders = [names[0] for module, names in paths(model).items() if module._parameters.get("weight") is weight]
        return f"{' and '.join(holders)} have one tied weight, which would have to be centred for only one of them"
    return "something that writes to its input has an activation, other uses, or pruned or depthwise weights"
