"""Find a model's norm layers under the names that its checkpoint would give them."""

import gc
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from normtools.errors import ArgumentError, ModelError, some
from normtools.formats import classes
from normtools.formats.keys import join
from normtools.layers import catalog
from normtools.layers.graphs import exported_graph, graph_norms, is_holder
from normtools.layers.versions import require_supported_transformers
from normtools.reports.base import Skipped, grouped
from normtools.reports.inspection import Kind

Patterns = str | Sequence[str] | None
FROZEN_HINT = "A model that was fine-tuned behind frozen statistics usually needs them kept."
_FROZEN = f"frozen. {FROZEN_HINT} To include such layers, give --frozen (frozen=True in Python)"
_LISTING = "'normtools inspect' or nt.inspect lists its norms"
_FOR_LAYER_NORMS = {
    "swap": 'for its LayerNorms, give --source layer (source="layer" in Python) and swap to rms or batch',
    "fold": "to fold the weights of its layer and RMS norms, give --affine (affine=True in Python)",
}


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm module with every path that leads to it."""

    names: tuple[str, ...]
    module: nn.Module
    entry: classes.Entry

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def eps(self) -> float | None:
        return classes.eps_of(self.module, self.entry)

    @property
    def channels(self) -> int:
        return catalog.channels_of(self.module) or 0

    @property
    def channel_axis(self) -> int | None:
        """The axis of its input that holds the channels, or None if only probing can tell."""
        return None if self.entry.reduces is None else -1 if self.entry.reduces.endswith("last") else 1

    @property
    def size(self) -> int:
        """The length of its statistics, which a pruning tool may have cut without correcting `num_features`."""
        pair = catalog.running_statistics(self.module)
        return self.channels if pair is None else pair[0].numel()

    @property
    def is_plain_batch_norm(self) -> bool:
        """Whether its forward is known to pass its input straight to the batch_norm operator."""
        library = type(self.module).forward.__module__.partition(".")[0]
        known = self.entry.trusted and library in ("torch", "timm", "normtools")
        return known and isinstance(self.module, nn.modules.batchnorm._BatchNorm)

    @property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The running mean and variance, looked up each time because a sandbox puts copies in their place."""
        pair = catalog.running_statistics(self.module)
        if pair is None:
            raise ModelError(f"{self.name} has no running statistics; leave it out with layers=")
        return pair

    @property
    def fused_children(self) -> dict[str, nn.Module]:
        """The dropout and activation that the layer applies, leaving out those that do nothing."""
        children = {name: self.module._modules.get(name) for name in classes.FUSED if self.entry.fused}
        return {name: child for name, child in children.items() if child is not None and type(child) is not nn.Identity}

    @property
    def activation(self) -> str | None:
        return type(self.fused_children["act"]).__name__ if "act" in self.fused_children else None


def wrapped_child(module: nn.Module) -> str | None:
    """Return the name of the child that a DataParallel, DDP, torch.compile or Opacus wrapper holds."""
    if "_orig_mod" in module._modules:
        return "_orig_mod"
    if "_module" in module._modules and derives_from(module, "AbstractGradSampleModule"):
        return "_module"
    parallel = isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    private = "module" in module._modules and derives_from(module, "DifferentiallyPrivateDistributedDataParallel")
    return "module" if parallel or private else None


def derives_from(module: object, name: str) -> bool:
    """Return True if the object's class or a base has this name. The library then need not be imported."""
    return any(cls.__name__ == name for cls in type(module).__mro__)


def is_transformers(model: nn.Module) -> bool:
    return derives_from(unwrap(model), "PreTrainedModel")


def unwrap(module: nn.Module) -> nn.Module:
    while child := wrapped_child(module):
        module = module.get_submodule(child)
    return module


def trained_with(model: nn.Module, norm: Norm) -> nn.Module:
    """Return the norm itself or, if it has no parameters, the innermost module around it that has some."""
    if next(norm.module.parameters(), None) is not None:
        return norm.module
    around = [module for path, module in walk(model) if not path or f"{norm.name}.".startswith(f"{path}.")]
    return next((module for module in reversed(around) if next(module.parameters(), None) is not None), norm.module)


def is_frozen(module: nn.Module) -> bool:
    """Return True if the module has parameters, and none of them trains."""
    if any(each is not None and each.requires_grad for each in module._parameters.values()):
        return False  # The usual case, spared the slow parameters().
    flags = [each.requires_grad for each in module.parameters()]
    return bool(flags) and not any(flags)


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every module at every path, aliases included, with wrappers left out."""
    module = unwrap(module)
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, join(path, name))


def paths(model: nn.Module) -> dict[nn.Module, list[str]]:
    found: dict[nn.Module, list[str]] = {}
    for path, module in walk(model):
        found.setdefault(module, []).append(path)
    return found


def live_modules(cls: type[nn.Module]) -> list[nn.Module]:
    """Return all instances of the class, from the garbage collector, since modules do not know their parents."""
    kinds = _subclasses(cls)
    return [each for each in gc.get_objects() if type(each) in kinds]


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def norms(model: nn.Module) -> list[Norm]:
    require_module(model)
    in_graphs = {node.module: node for node in graph_norms(model)}
    found = []
    for module, names in paths(model).items():
        entry = catalog.lookup(module)
        if (node := in_graphs.get(module)) and (entry or is_holder(module)):
            entry = node.entry
        if entry:
            found.append(Norm(tuple(names), module, entry))
    return found


def fused_for_qat(model: nn.Module) -> set[nn.Module | None]:
    """Return the norms whose quantisation-aware convolution reads their buffers as well as calling them."""
    return {m._modules.get("bn") for m in model.modules() if any(map(_is_qat, type(m).__mro__))}


def _is_qat(cls: type) -> bool:
    return cls.__module__.startswith("torch.ao.nn.intrinsic.qat")


def require_module(model: object) -> None:
    if isinstance(model, torch.export.ExportedProgram):
        raise ModelError("the model is an exported program, which cannot be called; pass its module()")
    if not isinstance(model, nn.Module):
        remedy = network_inside(model) or "nt.load(source) opens a checkpoint"
        raise ModelError(f"expected a torch.nn.Module, not {type(model).__name__}; {remedy}")
    for path, module in walk(model):
        if isinstance(module, torch.jit.ScriptModule):
            held = (name.rpartition(".")[2] for name, _ in module.named_buffers())
            if not path or "running_mean" in held:
                raise ModelError(
                    f"{path or 'the model'} is TorchScript, whose layers are sealed; "
                    "use the model from before scripting"
                )
        if _is_sharded(module):
            raise ModelError(
                f"{path or 'the model'} is sharded across ranks, as by FSDP; work on the model before sharding it, "
                "or on a plain copy with the full state dict, and then copy its buffers back"
            )


def network_inside(wrapper: object) -> str | None:
    """Return advice that names the module inside the object, or None if it holds none."""
    held = getattr(wrapper, "_modules", None) or getattr(wrapper, "__dict__", {})
    names = [name for name, value in held.items() if isinstance(value, nn.Module)]
    return f"use the network inside it, its .{'model' if 'model' in names else names[0]}" if names else None


def require_network(model: nn.Module) -> None:
    """Refuse a module that only manages a network: it has no forward, and its train() starts a training run."""
    mode = next(iter(inspect.signature(model.train).parameters.values()), None)
    sets_mode = mode is not None and (mode.default is mode.empty or isinstance(mode.default, bool))
    if not sets_mode and type(model).forward is nn.Module.forward and (remedy := network_inside(model)):
        raise ModelError(f"{type(model).__name__} is a wrapper and not the network itself; {remedy}")


def _is_sharded(module: nn.Module) -> bool:
    """Return True if FSDP manages the module. It breaks if parameters are copied or restored behind its back."""
    types = [*type(module).__mro__, *map(type, module._parameters.values())]
    # While its parameters are gathered, only this private mark tells a child of a sharded module.
    managed = vars(module).get("_is_fsdp_managed_module", False)
    return managed or any(cls.__name__ in ("FSDPModule", "FullyShardedDataParallel", "DTensor") for cls in types)


def require_eager(model: nn.Module) -> None:
    """Refuse a model whose layers cannot be replaced or rebuilt: an exported graph, or one of an old transformers."""
    require_module(model)
    for path, module in walk(model):
        if derives_from(module, "PreTrainedModel"):
            require_supported_transformers()
        if exported_graph(module):
            raise ModelError(
                f"{path or 'the model'} is an exported graph, whose layers are gone; use the model from before export"
            )


def require_values(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ModelError(f"{name} is lazy and has no values yet; run one forward pass first")
        if tensor.is_meta:
            raise ModelError(f"{name} is on the meta device and has no values; load the weights first")


def select(found: Sequence[Norm], patterns: Patterns) -> list[Norm]:
    """Return the norms that match a glob, or lie inside a module that does."""
    if patterns is None:
        return list(found)
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    if not patterns:
        raise ArgumentError("layers is empty; give glob patterns such as 'layer4.*', or None for all layers")
    chosen = set()
    for pattern in patterns:
        matches = {
            n for n in found for name in n.names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not matches:
            names = some([norm.name for norm in found], 4)
            raise ArgumentError(
                f"the pattern {pattern!r} matches none of the layers to work on, which have names like {names}"
            )
        chosen |= matches
    return [norm for norm in found if norm in chosen]


def with_batch_statistics(model: nn.Module) -> list[Norm]:
    """Return the layers that keep or use batch statistics."""
    return [
        norm
        for norm in norms(model)
        if norm.entry.kind in classes.BATCH_KINDS or catalog.own_tensor(norm.module, "running_var") is not None
    ]


def batch_norms(
    model: nn.Module, patterns: Patterns, verb: str, lazy: bool = False
) -> tuple[list[Norm], list[Skipped]]:
    """Return the selected layers that keep or use batch statistics, and those of them that must be left alone."""
    if not (found := with_batch_statistics(model)):
        has_others = any(norm.entry.kind in classes.PER_POSITION_KINDS for norm in norms(model))
        remedy = _FOR_LAYER_NORMS.get(verb, _LISTING) if has_others else _LISTING
        raise ModelError(f"the model has no BatchNorm layers to {verb}; {remedy}")
    if not lazy:
        require_values(model)
    usable, skipped = [], []
    for norm in select(found, patterns):
        if norm.entry.kind not in classes.BATCH_KINDS:
            skipped.append(Skipped(norm.name, f"{type(norm.module).__name__} keeps statistics but is no BatchNorm"))
        elif norm.entry.untouchable:
            skipped.append(Skipped(norm.name, norm.entry.untouchable))
        else:
            usable.append(norm)
    return usable, skipped


def without_fixed_statistics(model: nn.Module, patterns: Patterns, kinds: Sequence[Kind]) -> list[Norm]:
    """Return the selected norms of these kinds that use their input's own statistics in eval mode."""
    found = [norm for norm in norms(model) if norm.entry.kind in kinds]
    if not (found := [norm for norm in found if catalog.running_statistics(norm.module) is None]):
        *others, last = ("untracked batch" if kind == "batch" else kind for kind in kinds)
        names = f"{', '.join(others)} or {last}" if others else last
        raise ModelError(
            f"the model has no {names} norms to swap; name another kind with --source (source= in Python), or a class "
            f"of your own with nt.register. {_LISTING}"
        )
    require_values(model)
    return select(found, patterns)


def with_statistics(model: nn.Module, layers: Patterns, frozen: bool, verb: str) -> tuple[list[Norm], list[Skipped]]:
    """Return the selected layers whose statistics can be written, and the others with their reasons."""
    found, skipped = batch_norms(model, layers, verb)
    usable = []
    for norm in found:
        if catalog.running_statistics(norm.module) is None:
            skipped.append(Skipped(norm.name, "it tracks no statistics (track_running_stats=False)"))
        elif norm.entry.kind == "frozen_batch" and not frozen and layers is None:
            skipped.append(Skipped(norm.name, _FROZEN))
        else:
            usable.append(norm)
    return usable, skipped


def nothing_to_do(verb: str, skipped: Sequence[Skipped]) -> ModelError:
    reasons = " ".join(grouped([(s.name, s.reason) for s in skipped])[:3])
    return ModelError(f"there is no layer to {verb}. {reasons}")
