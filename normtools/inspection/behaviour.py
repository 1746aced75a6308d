"""Behavioural inspection: one traced pass, and a probe of everything that might be a norm."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from normtools.data.batches import Batch
from normtools.data.runner import ModelRunner
from normtools.engine.hidden_reads import with_effect
from normtools.errors import some
from normtools.formats import classes
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.inspection.call_sites import shared_statistics
from normtools.inspection.findings import finding
from normtools.inspection.placement import dropout_before, origin, placements
from normtools.layers import catalog
from normtools.layers.graphs import exported_graph
from normtools.layers.operators import BATCH_NORMS
from normtools.layers.walk import Norm, paths
from normtools.reports.inspection import Behaviour, Finding, LayerInfo
from normtools.running.devices import Device
from normtools.running.flow import Call, Value, trace
from normtools.running.probe import probe
from normtools.running.sandbox import sandbox
from normtools.running.trees import tensors

_FEW_VALUES = 8
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_RESET_BUFFERS = (*STATISTICS, COUNTER, "weight", "bias")
_NEVER_INSIDE_A_NORM = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)


@dataclass
class Observation:
    """What one traced pass and the probes showed about a model's norms."""

    norms: list[Norm]
    names: dict[nn.Module, list[str]]
    calls: dict[nn.Module, list[Call]]
    behaviour: dict[nn.Module, Behaviour]
    readers: dict[nn.Module, list[Value]]  # The operations that read each layer's running variance.
    read_unseen: list[Norm]  # No operation shows it, but the output depends on their statistics.
    shared: dict[nn.Module, str]  # For each layer whose calls see different distributions, what to tell the user.

    def __post_init__(self) -> None:
        self._modules = {norm.module for norm in self.norms}
        self._placements = placements({m: self.calls[m][0] for m in self._modules if m in self.calls})

    def uses(self, norm: Norm) -> bool:
        """Return True if the pass called the norm, or used its statistics in some other way."""
        return norm.module in self.calls or bool(self.readers.get(norm.module)) or norm in self.read_unseen

    def complete(self, norm: Norm, info: LayerInfo) -> tuple[LayerInfo, list[Finding]]:
        """Return a norm's description with the observations added, and the findings that they give."""
        if not self.uses(norm):
            message = "The example never reached it in eval mode, so it is unused or for training only."
            return replace(info, calls=0), [finding("not-reached", norm.name, message)]
        shared = (
            [finding("shared-statistics", norm.name, self.shared[norm.module])] if norm.module in self.shared else []
        )
        if norm.module not in self.calls:
            return self._used_without_a_call(info, self.readers.get(norm.module, [])), shared
        call, seen = self.calls[norm.module][0], self.behaviour[norm.module]
        shape, source = call.layout.shape, origin(call.input)
        info = replace(
            info,
            axes=classes.axes_of(norm.module, norm.entry, len(shape), norm.channels or None),
            input_shape=shape,
            calls=len(self.calls[norm.module]),
            fed_by=self._describe(source.module, source.op),
            placement=self._placements.get(norm.module),
            behaviour=seen,
        )
        problems = list(_disagreements(info, seen)) if norm.entry.trusted else []
        info = _with_measurements(info, seen, overrule=bool(problems) or not norm.entry.trusted)
        if info.channels:
            info = replace(info, values_per_channel=math.prod(shape) // info.channels)
        problems += [*_hazards(info, shape), *_unnamed_statistics(norm, seen)]
        if info.kind == "batch" and dropout_before(call.input, self._modules):
            problems.append(
                (
                    "dropout-before-batchnorm",
                    "Dropout feeds it, so training records a larger variance than eval sees. "
                    "Recalibrate after training.",
                )
            )
        return info, [finding(code, norm.name, message) for code, message in problems] + shared

    def feeders(self, norm: Norm) -> list[str]:
        """Return the paths of the modules that make a norm's input, back to the nearest one with parameters."""
        found = []
        for call in self.calls.get(norm.module, []):
            value = origin(call.input)
            while value.module is not None:
                found.append(self.names[value.module][0] if value.module in self.names else "")
                if list(value.module.parameters()) or not value.inputs:
                    break
                value = origin(value.inputs[0])
        return [name for name in reversed(found) if name]

    def _used_without_a_call(self, info: LayerInfo, readers: list[Value]) -> LayerInfo:
        """Describe a norm whose buffers are used without calling it, as in an exported graph or a supernet."""
        uses = [reader for reader in readers if reader.op in BATCH_NORMS]
        if not uses:
            return replace(info, calls=0)
        if len(uses[0].layout.shape) < 2:  # A transform such as torch.func.grad hides the input.
            return replace(info, calls=len(uses))
        shape, source = uses[0].layout.shape, origin(uses[0].inputs[0])
        return replace(
            info,
            axes=(0, *range(2, len(shape))) if info.kind == "batch" else info.axes,
            input_shape=shape,
            calls=len({use.inputs[0] for use in uses}),
            fed_by=self._describe(source.module, source.op),
            values_per_channel=math.prod(shape) // max(shape[1], 1),
        )

    def _describe(self, module: nn.Module | None, op: str | None) -> str:
        if op is None:
            return "input"
        name = self.names[module][0] if module in self.names else ""
        leaf = module is not None and (module in self._modules or not module._modules)
        return name if name and leaf else f"{op.strip('_')} in {name}" if name else op.strip("_")


def observe(runner: ModelRunner, known: Sequence[Norm], batch: Batch, device: Device) -> Observation:
    model = runner.model
    names, by_module = paths(model), {norm.module: norm for norm in known}
    inside_norms = {child for norm in known for child in norm.module.modules()}
    strangers = [m for m in names if m not in inside_norms and _could_be_norm(m, by_module)]
    with sandbox(model, device):
        run = partial(runner, batch)
        flow = trace(model, run, [m for m in (*by_module, *strangers) if not exported_graph(m)])
        calls, held = flow.calls, {module: catalog.own_tensor(module, "running_var") for module in by_module}
        readers = {m: value.users for m, var in held.items() if var is not None and (value := flow.known(var))}
        idle = [norm for norm in known if norm.module not in calls and not readers.get(norm.module)]
        read_unseen = with_effect(model, run, [norm for norm in idle if catalog.running_statistics(norm.module)])
        repeated = [norm for norm in known if _is_repeated(calls.get(norm.module, []), readers.get(norm.module, []))]
        shared = shared_statistics(model, run, batch.samples, repeated)

    behaviour, discovered = _probe_all(calls, by_module)
    by_module |= {m: Norm(tuple(names[m]), m, classes.Entry("unknown", trusted=False)) for m in discovered}
    # A wrapper around a norm behaves like one, but it is the inner module that normalises.
    wrappers = {m for m in discovered if any(inner in by_module for inner in m.modules() if inner is not m)}
    found = [by_module[m] for m in names if m in by_module and m not in wrappers]
    return Observation(found, names, calls, behaviour, readers, read_unseen, shared)


def _is_repeated(calls: list[Call], readers: list[Value]) -> bool:
    return len(calls) > 1 or sum(reader.op in BATCH_NORMS for reader in readers) > 1


def _probe_all(
    calls: dict[nn.Module, list[Call]], known: Container[nn.Module]
) -> tuple[dict[nn.Module, Behaviour], list[nn.Module]]:
    """Probe the called modules. Return each one's behaviour, and the unknown modules that normalise."""
    behaviour, discovered = dict[nn.Module, Behaviour](), []
    probed: dict[str, tuple[Behaviour, bool]] = {}
    for module, (call, *_) in calls.items():
        if module in known or (call.output_layout and call.output_layout.shape == call.layout.shape):
            key = _signature(module, call)
            if key not in probed:
                probed[key] = probe(module, call.arguments)
            behaviour[module], normalises = probed[key]
            if normalises and module not in known:
                discovered.append(module)
    return behaviour, discovered


def _could_be_norm(module: nn.Module, known: dict[nn.Module, Norm]) -> bool:
    if type(module).__module__.startswith("torch."):
        return False
    return not any(isinstance(m, _NEVER_INSIDE_A_NORM) or m in known for m in module.modules())


def _signature(module: nn.Module, call: Call) -> str:
    """Return a key that is equal only for modules that must behave alike, so that each sort is probed once."""
    parts: list[object] = [call.arguments]
    for name, each in module.named_modules():
        settings = {key: value for key, value in vars(each).items() if key not in _REGISTRIES}
        # The probe sets these tensors itself, so only their shapes count.
        reset = {key: t for key, t in each._buffers.items() if key in _RESET_BUFFERS} | each._parameters
        other = {key: t for key, t in each._buffers.items() if key not in reset}
        shapes = {key: None if t is None else t.shape for key, t in reset.items()}
        parts.append((name, id(type(each)), shapes, _exactly(settings), _exactly(other)))
    return repr((parts, [t.dtype for t in tensors(call.arguments)]))


def _exactly(value: object, depth: int = 4) -> object:
    """Return a key with plain values as they are and others by identity, since a repr may leave things out."""
    if isinstance(value, dict) and depth:
        return [_exactly(item, depth - 1) for item in value.items()]
    if isinstance(value, (list, tuple, set, frozenset)) and depth:
        return [_exactly(item, depth - 1) for item in value]
    return value if isinstance(value, (int, float, str, type(None))) else (type(value), id(value))


def _with_measurements(info: LayerInfo, seen: Behaviour, overrule: bool) -> LayerInfo:
    """Fill the description's gaps with the probe's measurements, or with `overrule` prefer those."""
    if overrule and (seen.kind not in ("unknown", "other") or info.kind == "unknown"):
        info = replace(info, kind=seen.kind)
    for field in ("axes", "centered", "eps", "groups"):
        measured = getattr(seen, field)
        if measured is not None and (overrule or getattr(info, field) is None):
            info = replace(info, **{field: measured})
    return info


def _disagreements(info: LayerInfo, seen: Behaviour) -> Iterator[tuple[str, str]]:
    # Where the catalog says "other", a probe's plainer name may be just as right.
    wrong = [] if info.kind == "other" or seen.kind in ("unknown", info.kind) or _same_thing(info, seen) else ["kind"]
    wrong += [f for f in ("axes", "centered") if None not in (a := getattr(info, f), b := getattr(seen, f)) and a != b]
    if info.groups and seen.groups and info.groups != seen.groups:
        wrong.append("groups")
    if info.eps is not None and seen.eps is not None and not math.isclose(info.eps, seen.eps, rel_tol=0.05):
        wrong.append("eps")
    if wrong and not _degenerate(info, seen):
        said = ", ".join(f"{f} {getattr(seen, f)} rather than {getattr(info, f)}" for f in wrong)
        yield (
            "catalog-mismatch",
            f"It does not do what its class suggests: measured {said}. Check its forward or nt.register.",
        )


def _unnamed_statistics(norm: Norm, seen: Behaviour) -> Iterator[tuple[str, str]]:
    """Yield a finding if the probe shows running statistics, but the catalog does not know where they are."""
    fixed_in_eval = seen.kind == "batch" and seen.mixes_samples_in_eval is False
    if (seen.running_state or fixed_in_eval) and catalog.own_tensor(norm.module, *STATISTICS) is None:
        buffers = some([name for name, _ in norm.module.named_buffers()])
        yield (
            "catalog-mismatch",
            "It keeps running statistics under unknown names, so they are neither checked nor recalibrated. "
            f'If they are a mean and a variance, name them: nt.register({type(norm.module).__name__}, "batch", '
            f"statistics=(mean, variance)).{f' Its buffers are {buffers}.' if buffers else ''}",
        )


def _same_thing(info: LayerInfo, seen: Behaviour) -> bool:
    """Return True if the probe's kind differs only in name: one group is a layer norm, for example."""
    per_sample = {"group", "layer", "instance"}
    return (
        info.kind in per_sample
        and seen.kind in per_sample
        and (info.weight_shape is None or info.groups == info.channels)
    )


def _degenerate(info: LayerInfo, seen: Behaviour) -> bool:
    """Return True if the probe missed only axes of size 1, along which it can see nothing."""
    hidden = set(info.axes or ()) - set(seen.axes or ())
    return bool(hidden) and all(info.input_shape and info.input_shape[axis] == 1 for axis in hidden)


def _hazards(info: LayerInfo, shape: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    values = math.prod(shape[axis] for axis in info.axes or ())
    if info.kind == "batch":
        yield from _batch_hazards(shape, values if info.axes else _values_per_channel(shape, info.channels))
    elif info.kind in ("group", "instance", "layer", "rms") and info.axes is not None:
        grouped = info.kind == "group" and 1 in info.axes
        yield from _small_groups(values // (info.groups or 1) if grouped else values, bool(info.centered))
    if info.kind in ("layer", "rms") and info.axes == (len(shape) - 1,):
        yield from _ambiguous_axis(shape)


def _values_per_channel(shape: tuple[int, ...], channels: int | None) -> int | None:
    """Return the number of values in each channel, or None if no axis of the input has the layer's channels."""
    return math.prod(shape) // channels if channels and channels in shape[1:] else None


def _batch_hazards(shape: tuple[int, ...], values: int | None) -> Iterator[tuple[str, str]]:
    if values is not None and values < _FEW_VALUES:
        yield (
            "few-values",
            f"At this batch size of {shape[0]}, training would normalise it over {values} per channel. "
            "Use larger batches, freeze it or swap it.",
        )
    if len(shape) == 3:
        yield (
            "padding-may-count",
            "It runs over sequences, so any padding counts in its statistics. Recalibrate with a mask.",
        )


def _small_groups(values: int, centered: bool) -> Iterator[tuple[str, str]]:
    message = "It normalises groups of {}, so its output {}. Use fewer groups or another norm."
    if values == 1:
        yield "one-value-groups", message.format(values, "ignores its input")
    elif values <= 2 and centered:
        yield "few-values", message.format(values, "keeps little but a sign")


def _ambiguous_axis(shape: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    *others, size = shape
    if size > 1 and size in others[1:]:
        yield (
            "ambiguous-axis",
            f"It reduces axis {len(others)}, but axis {others.index(size, 1)} also has size {size}, so a wrong layout "
            "would raise no error. Check which one holds the features.",
        )
