"""Run a model in a sandbox, which undoes whatever the run does to it."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import numpy as np
import torch
from torch import Tensor, nn

from normtools.formats.keys import STATISTICS
from normtools.layers.graphs import exported_graph, run_as_in_eval
from normtools.layers.operators import fills_its_storage, packed_parts, storage_of
from normtools.layers.walk import require_network, unwrap, wrapped_child
from normtools.running.devices import Device, resolve_device
from normtools.running.process import GENERATORS, exclusive, running_eagerly, without_gradients
from normtools.running.snapshot import Snapshot, slots
from normtools.running.undo import undoing

_HUGE_MODEL = 2**30  # Bytes of weights.
_LARGEST_ARRAY = 2**24  # A larger array is data rather than state.


@contextmanager
def sandbox(model: nn.Module, device: Device = None) -> Iterator[None]:
    """Let the model run in eval mode without gradients, and undo everything afterwards.

    Inside, it holds scratch copies of its tensors, so whatever a forward pass or an operation writes never
    reaches the real ones.
    """
    require_network(model)
    target = None if device is None else resolve_device(device)
    with (
        exclusive(model),
        _borrowing(target, model),
        undoing(Snapshot(model).restore),
        running_eagerly(),
        without_gradients(),
        _scratch_copies(model, target),
    ):
        for module in model.modules():
            if wrapped_child(module):  # Replicas and buffer broadcasts would get in the way.
                vars(module)["forward"] = unwrap(module).__call__
            if exported_graph(module):
                run_as_in_eval(module)
            if "observer_enabled" in module._buffers:  # A fake quantiser moves its range in eval mode too.
                for flag in module._buffers.keys() & {"observer_enabled", "static_enabled"}:
                    module.get_buffer(flag).zero_()
        set_mode(model, training=False)
        yield


def _borrowing(device: torch.device | None, model: nn.Module) -> AbstractContextManager[None]:
    """Return a context that gives back torch's cached memory, if the model only visits this GPU."""
    visits = device is not None and device.type == "cuda" and device != resolve_device(None, model)
    return undoing(torch.cuda.empty_cache) if visits else nullcontext()


@contextmanager
def _scratch_copies(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Give the model copies of its tensors, arrays and random generators. A `Snapshot` puts the real ones back."""
    huge = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters()) > _HUGE_MODEL
    # Module.to() would not move a tensor in a list either.
    movable = {id(value) for m in model.modules() for value in (*vars(m).values(), *_registered(m))}
    by_memory: dict[object, Tensor] = {}
    generators: dict[int, object] = {}
    redirected: list[tuple[Tensor, Tensor]] = []

    def convert(tensor: Tensor) -> Tensor:
        target = device if id(tensor) in movable else None
        if not _is_plain(tensor):
            return _scratch(tensor, target, huge)
        # Tensors over the very same memory keep sharing it.
        key = (tensor.data_ptr(), tensor.numel(), tensor.dtype, target) if tensor.is_contiguous() else id(tensor)
        if key in by_memory:
            scratch = by_memory[key].view(tensor.shape)
        else:
            scratch = by_memory[key] = _scratch(tensor, target, huge)
        if isinstance(tensor, nn.Parameter) and scratch.device == tensor.device:
            # A hook's closure may still hold the real parameter, and clip it.
            redirected.append((tensor, tensor.data))
            tensor.data = scratch
        return scratch

    def undo() -> None:
        for tensor, data in redirected:
            tensor.data = data

    with undoing(undo):
        substitute(model, convert)
        for slot in slots(model, (np.ndarray, *GENERATORS)):
            slot.convert(np.ndarray, lambda array: array.copy() if array.nbytes <= _LARGEST_ARRAY else array)
            with suppress(NotImplementedError):  # A SystemRandom has no state.
                slot.convert(
                    GENERATORS, lambda generator: generators.setdefault(id(generator), copy.deepcopy(generator))
                )
        yield


def _is_plain(tensor: Tensor) -> bool:
    special = nn.parameter.is_lazy(tensor) or tensor.is_inference() or tensor.is_quantized or tensor.is_meta
    return not special and type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _registered(module: nn.Module) -> list[Tensor | None]:
    return [*module._parameters.values(), *module._buffers.values()]


def _scratch(tensor: Tensor, device: torch.device | None, huge: bool) -> Tensor:
    if huge and isinstance(tensor, nn.Parameter) and device in (None, tensor.device):
        # Copy on write, for which torch has no public name. It refuses memory that torch does not own.
        with suppress(AttributeError, RuntimeError):
            return torch._lazy_clone(tensor.detach())
    if packed_parts(tensor):  # Some refuse the argument `copy`.
        return tensor.detach().clone().to(device or tensor.device)
    return tensor.detach().to(device or tensor.device, copy=True)


def set_mode(model: nn.Module, *, training: bool) -> None:
    """Inside a sandbox, set every module's mode. An overridden train() may set its own flags, or pin children."""
    model.train(training)
    for module in model.modules():
        module.training = training


def substitute(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Inside a sandbox, give the model converted tensors wherever it holds one. Tied tensors stay tied.

    A view of a buffer, such as the slice that a supernet keeps, stays a view, unless it is a layer's statistic.
    """
    done: dict[Tensor, Tensor] = {}
    buffers = [(name, t) for name, t in model.named_buffers() if type(t) is Tensor and not t.is_nested]
    whole = {storage_of(t): t for _, t in reversed(buffers) if fills_its_storage(t)}
    statistics = {id(t) for name, t in buffers if name.endswith(STATISTICS)}

    def as_view(value: Tensor) -> Tensor | None:
        plain = type(value) is Tensor and not value.is_nested and id(value) not in statistics
        base = whole.get(storage_of(value), value) if plain else value
        if base is value or base.dtype != value.dtype or value.is_conj() or value.is_neg() or not _is_plain(base):
            return None
        new = converted(base)
        if new is base or new.stride() != base.stride():
            return value if new is base else None
        return new.as_strided(value.shape, value.stride(), new.storage_offset() + value.storage_offset())

    def converted(value: Tensor) -> Tensor:
        if value not in done:
            new = view if (view := as_view(value)) is not None else convert(value)
            done[value] = value if new is value else _like(value, new)
        return done[value]

    for slot in slots(model, (Tensor, tuple)):
        slot.convert(Tensor, converted)


def set_kernel_layout(model: nn.Module, layout: torch.memory_format) -> None:
    """Inside a sandbox, lay out the kernels of 2d convolutions, which decide the layout of their outputs."""
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    kernels = {weight for module in convolutions for weight in module.parameters() if weight.ndim == 4}
    substitute(model, lambda t: t.to(memory_format=layout) if t in kernels else t)


def _like(original: Tensor, new: Tensor) -> Tensor:
    """Return `new` with the original's class and attributes, where pruning and quantisation tools keep their data."""
    plain = type(new) is Tensor
    if isinstance(original, nn.Parameter) and not isinstance(new, nn.Parameter):
        new = nn.Parameter(new, requires_grad=False)  # Otherwise autocast would cache its cast, past any edit.
        if plain:
            new.__class__ = type(original)
    if plain:
        vars(new).update(vars(original))
    return new


@contextmanager
def isolated(model: nn.Module, shared: Collection[Tensor] = ()) -> Iterator[None]:
    """Inside a sandbox, undo what the block does to attributes and buffers, apart from the `shared` tensors."""
    buffers, memory = set(model.buffers()) - set(shared), {storage_of(tensor) for tensor in shared}

    def is_state(tensor: Tensor) -> bool:
        own = type(tensor) is Tensor and storage_of(tensor) not in memory
        return tensor in buffers or (own and tensor.numel() * tensor.element_size() <= _LARGEST_ARRAY)

    with undoing(Snapshot(model).restore):
        substitute(model, lambda tensor: tensor.clone() if is_state(tensor) else tensor)
        yield
