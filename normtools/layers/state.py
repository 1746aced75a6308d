"""The two guards that keep a model safe: a sandbox for running it, and a transaction for changing it."""

import itertools
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normtools.errors import ArgumentError, brief
from normtools.layers.walk import unwrap, wrapped_child

Device = str | torch.device | None
_SMALL = 1 << 16


class _Snapshot:
    """Every module's attributes, and the contents of those that are containers.

    That covers modes, children, parameters, buffers, hooks, and caches such as LeViT's attention biases.
    """

    def __init__(self, model: nn.Module) -> None:
        held = (value for module in model.modules() for value in (vars(module), *vars(module).values()))
        self._containers: list[Any] = [value for value in held if isinstance(value, (dict, list, set))]
        self._contents = [_flat(container) for container in self._containers]

    def restore(self) -> None:
        for container, contents in zip(self._containers, self._contents, strict=True):
            if list(map(id, _flat(container))) != list(map(id, contents)):  # Some are read-only.
                container.clear()
                items = zip(contents[::2], contents[1::2], strict=True) if isinstance(container, dict) else contents
                (container.extend if isinstance(container, list) else container.update)(items)


def _flat(container: Any) -> tuple[Any, ...]:
    return tuple(itertools.chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _to_the_end(undo: Callable[[], None]) -> None:
    """Finish a rollback even if Ctrl-C is pressed during it."""
    try:
        undo()
    except KeyboardInterrupt:
        _to_the_end(undo)
        raise


class RandomState:
    """The global generators of torch, numpy and Python."""

    def __init__(self) -> None:
        self._torch, self._numpy, self._python = (torch.get_rng_state(), np.random.get_state(), random.getstate())
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)
        torch.cuda.set_rng_state_all(self._cuda)


@contextmanager
def same_random_state() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


def resolve_device(device: Device, model: nn.Module | None = None) -> torch.device:
    """The device asked for, checked; or else the one that the model starts on."""
    if device is None:
        first = next(iter([*model.parameters(), *model.buffers()]), None) if model is not None else None
        return torch.device("cpu") if first is None else first.device
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ArgumentError(f"{device!r} is not a device; use cpu, cuda or cuda:N") from None
    if device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"the device {device} is not supported; use cpu, cuda or cuda:N")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ArgumentError("CUDA was asked for, but torch finds no GPU; use the device cpu")
    try:
        return torch.empty(0, device=device).device
    except RuntimeError as error:
        raise ArgumentError(f"the device {device} is not usable ({brief(error)}); choose another") from None


@contextmanager
def sandbox(model: nn.Module, device: Device = None, *, copy_all: bool = False) -> Iterator[None]:
    """Let the model run in eval mode without gradients, and undo everything afterwards.

    Inside, modules hold scratch copies of their buffers and small parameters, so whatever a forward pass
    or an operation writes never reaches the real tensors. Large weights are shared unless they move.
    """
    target = None if device is None else resolve_device(device)
    snapshot = _Snapshot(model)
    with ExitStack() as stack:
        stack.callback(_to_the_end, snapshot.restore)
        stack.enter_context(same_random_state())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Compiled code never fires hooks added after its first call.
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        def scratch(module: nn.Module, tensor: Tensor) -> Tensor:
            renormalised = getattr(module, "max_norm", None) is not None  # Embedding rewrites its weight.
            shared = isinstance(tensor, nn.Parameter) and tensor.numel() > _SMALL and not (copy_all or renormalised)
            return tensor.detach().to(target or tensor.device, copy=not shared)

        substitute(model, scratch)
        for module in model.modules():
            # Not eval(): overrides of train() may pin modes or rewrite weights.
            module.training = False
            if wrapped_child(module):  # Replicas and buffer broadcasts would get in the way.
                vars(module)["forward"] = unwrap(module).__call__
        yield


def substitute(model: nn.Module, convert: Callable[[nn.Module, Tensor], Tensor]) -> None:
    """Inside a sandbox, give every module converted tensors. Tied tensors stay tied."""
    done: dict[Tensor, Tensor] = {}
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, vars(module))
        for store in stores:
            for name, tensor in list(store.items()):
                if isinstance(tensor, Tensor):
                    if tensor not in done:
                        new = convert(module, tensor)
                        wrap = isinstance(tensor, nn.Parameter) and not isinstance(new, nn.Parameter)
                        done[tensor] = nn.Parameter(new, requires_grad=False) if wrap else new
                    store[name] = done[tensor]


class Transaction:
    """Changes to a model that all happen, or are all undone when the block raises.

    Attributes and children of the model's modules may be set freely inside the block. Tensors must be
    changed through the methods.
    """

    def __init__(self, model: nn.Module) -> None:
        self._snapshot = _Snapshot(model)
        self._values: list[tuple[Tensor, Tensor]] = []
        self._flags: list[tuple[Tensor, bool]] = []

    def write(self, tensor: Tensor, value: Tensor) -> None:
        """Copy in place, so that optimisers and compiled code keep the same object."""
        self.remember(tensor)
        _copy(tensor, value)

    def remember(self, tensor: Tensor) -> None:
        """For a tensor that other code is about to overwrite."""
        self._values.append((tensor, tensor.detach().to("cpu", copy=True)))

    def set_requires_grad(self, tensor: Tensor, flag: bool) -> None:
        self._flags.append((tensor, tensor.requires_grad))
        tensor.requires_grad_(flag)

    def _undo(self) -> None:
        self._snapshot.restore()
        for tensor, value in reversed(self._values):
            _copy(tensor, value)
        for tensor, flag in reversed(self._flags):
            tensor.requires_grad_(flag)


@contextmanager
def transaction(model: nn.Module) -> Iterator[Transaction]:
    changes = Transaction(model)
    try:
        with torch.inference_mode(False), torch.no_grad():  # Tensors made here must be able to train.
            yield changes
    except BaseException:
        _to_the_end(changes._undo)
        raise


def _copy(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(value.reshape(tensor.shape))
