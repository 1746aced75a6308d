"""Change a model in a transaction: all of the changes happen, or none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from normtools.running.process import exclusive, without_gradients
from normtools.running.snapshot import Slot, Snapshot, slots, stores
from normtools.running.undo import undoing


class Transaction:
    """Changes to a model that all happen, or are all undone when the block raises.

    Attributes and children of the model's modules may be set freely inside the block. Tensors must be
    changed through the methods.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self._snapshot = model, Snapshot(model)
        self._holders: dict[nn.Module, list[Slot]] | None = None
        self._values: list[tuple[Tensor, Tensor]] = []
        self._flags: list[tuple[Tensor, bool]] = []

    def write(self, tensor: Tensor, value: Tensor) -> None:
        """Copy the value into the tensor, so that optimisers and compiled code keep the same object."""
        self.remember(tensor)
        _copy(tensor, value)

    def remember(self, tensor: Tensor) -> None:
        """Save the values of a tensor that other code is about to overwrite."""
        self._values.append((tensor, tensor.detach().to("cpu", copy=True)))

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Replace a module wherever the model holds it: as a child, or in a list, tuple, dict or helper object."""
        if self._holders is None:  # Found once, so that many edits take linear time.
            self._holders = {}
            for slot in slots(self.model, (nn.Module, tuple)):
                for module in slot.held(nn.Module):
                    self._holders.setdefault(module, []).append(slot)
        self._holders[new] = self._holders.pop(old, [])
        for slot in self._holders[new]:
            slot.convert(nn.Module, lambda module: new if module is old else module)

    def replace_shared(self, copies: Mapping[nn.Module, nn.Module]) -> None:
        """Replace modules by their copies. Another model holds them too, so their own contents stay as they are."""
        theirs = {id(store) for module in copies for store in stores(module)}
        for slot in slots(self.model, (nn.Module, tuple)) if copies else ():
            if id(slot.store) not in theirs:
                slot.convert(nn.Module, lambda module: copies.get(module, module))
        self._holders = None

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
    """Yield a transaction on the model, and undo its changes if the block raises."""
    finished = False

    def undo_unless_finished() -> None:
        if not finished:
            changes._undo()
        torch.clear_autocast_cache()  # A surrounding autocast block would go on with the old weights.

    with exclusive(model), without_gradients():
        changes = Transaction(model)
        with undoing(undo_unless_finished):
            yield changes
            finished = True


@contextmanager
def rehearsal(model: nn.Module) -> Iterator[Transaction]:
    """Inside a sandbox, yield a transaction that is always undone."""
    with transaction(model) as changes:
        yield changes
        changes._undo()


def _copy(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode() if tensor.is_inference() else nullcontext(), torch.no_grad():
        tensor.copy_(value.reshape(tensor.shape).to(tensor.dtype))
