"""`monitor`: hooks that record how each call in the user's own training loop moves the running statistics."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.module_tracker import ModuleTracker

from normtools.errors import some, warn
from normtools.formats.keys import COUNTER
from normtools.layers.catalog import own_tensor, running_statistics
from normtools.layers.walk import Norm, Patterns, batch_norms, is_frozen, nothing_to_do, trained_with, unwrap
from normtools.reports.base import Skipped, label
from normtools.reports.monitoring import MonitorReport
from normtools.training.diagnosing import diagnose
from normtools.training.traces import WINDOW, Trace, Update

_UNSEEN = (
    "it counts updates that the monitor cannot see, as in compiled code, after loading a checkpoint or by method ema; "
    "start the monitor after loading, on the model that torch.compile(model) returns"
)
_NO_MOMENTUM = (
    "only non-finite batches are noticed, since others cannot be recovered from a hand-written layer, or from "
    "half-precision buffers that round its updates away; keep those in float32"
)
_REPLACED = "it was replaced, and the monitor cannot see its successor; start a new one"
_IDLE = "it was not called in train mode, or does not update"
_MOST_ROUNDING = 0.1  # Of an update.
_TRACKER = ModuleTracker()  # Never entered. It is the public way to ask whether a backward pass is running.


def monitor(model: nn.Module, *, guard: bool = False, layers: Patterns = None) -> "Monitor":
    """Watch the model's BatchNorm layers while you train it, until the `with` block ends or `close` is called.

    Training gives the same bits with and without it. Steps count the model's calls in train mode, from 0.

    Args:
        guard: Undo any update that would make a layer's running statistics NaN or infinite.
        layers: Glob patterns over dotted paths.

    Example:
        >>> with nt.monitor(model, guard=True) as monitor:
        ...     for batch in loader:
        ...         _ = model(batch)
        >>> monitor.report().steps
        5
    """
    return Monitor(model, guard, layers)


class Monitor:
    """Watches a model's BatchNorm layers through hooks. Use `monitor` to make one."""

    def __init__(self, model: nn.Module, guard: bool, layers: Patterns) -> None:
        found, self._skipped = batch_norms(model, layers, "monitor", lazy=True)
        norms = [norm for norm in found if running_statistics(norm.module)]
        self._skipped += [Skipped(norm.name, "it tracks no statistics") for norm in found if norm not in norms]
        if not norms:
            raise nothing_to_do("monitor", self._skipped)
        self._model, self._guard, self._hooks = model, guard, ExitStack()
        self._layers = [_Layer(norm, trained_with(model, norm)) for norm in norms]
        self._order: list[_Layer] = []  # Of their first calls.
        self._step: int | None = None
        self._counting, self._inside = True, False
        self._unseen: list[_Layer] | None = None
        self._attach(model)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.close(quietly=error is not None)

    def close(self, quietly: bool = False) -> None:
        """Remove the hooks. The report stays available."""
        if self._unseen is not None:
            return
        self._hooks.close()
        self._unseen = self._find_unseen()
        if self._guard and self._unseen and not quietly:
            warn(f"the guard did not cover {some([label(each.norm.name) for each in self._unseen])}: {_UNSEEN}")

    def set_step(self, step: int) -> None:
        """Number the calls from now on as your trainer does, instead of counting them."""
        self._step, self._counting = step, False

    def report(self) -> MonitorReport:
        """Return what has been seen so far. On a GPU, this waits for the device."""
        steps = max([-1 if self._step is None else self._step, *(each.trace.step for each in self._order)]) + 1
        present = set(self._model.modules())
        gone = [layer for layer in self._layers if layer.norm.module not in present]
        described = [
            diagnose(layer.norm, layer.trace, layer not in gone and not self._has_stopped(layer))
            for layer in self._order
        ]
        return MonitorReport(
            steps=steps,
            guard=self._guard,
            layers=tuple(summary for summary, _ in described),
            findings=tuple(sorted((f for _, found in described for f in found), key=lambda f: f.step or 0)),
            skipped=(*self._skipped, *self._blind_spots(gone)),
        )

    def _blind_spots(self, gone: list["_Layer"]) -> list[Skipped]:
        unseen = self._find_unseen() if self._unseen is None else self._unseen
        causes = [
            (_UNSEEN, "unseen", unseen),
            (_NO_MOMENTUM, "unsupported", [layer for layer in self._order if not layer.recoverable]),
            (_REPLACED, "unseen", gone),
            (_IDLE, "unreached", [layer for layer in self._layers if layer not in (*self._order, *unseen, *gone)]),
        ]
        return [Skipped(layer.norm.name, reason, code) for reason, code, layers in causes for layer in layers]

    def _has_stopped(self, layer: "_Layer") -> bool:
        return self._step is not None and self._step - layer.trace.step > WINDOW

    def _find_unseen(self) -> list["_Layer"]:
        return [layer for layer in self._layers if layer.has_unseen_updates()]

    def _attach(self, model: nn.Module) -> None:
        # Compiled code ignores hooks or bakes them in, so its layers are watched from outside, all at once.
        compiled = [module for module in model.modules() if "_orig_mod" in module._modules]
        whole = compiled[0] if compiled and unwrap(compiled[0]) is unwrap(model) else unwrap(model)
        self._hook(whole, self._enter)
        rest = list(self._layers)
        for wrapper in compiled:
            inside = set(wrapper.modules())
            self._watch(wrapper, [layer for layer in rest if layer.norm.module in inside])
            rest = [layer for layer in rest if layer.norm.module not in inside]
        for layer in rest:
            self._watch(layer.norm.module, [layer])
        self._hook_after(whole, self._leave)

    def _watch(self, module: nn.Module, layers: Sequence["_Layer"]) -> None:
        def before(args: tuple[Any, ...]) -> None:
            for layer in layers:
                layer.begin(args if layer.norm.module is module else None)

        def after(args: tuple[Any, ...]) -> None:
            for layer in layers:
                if self._called_by_itself(layer):
                    self._step = layer.trace.step + 1
                if layer.end(self._step, self._guard) and layer.trace.calls == 1:
                    self._order.append(layer)

        self._hook(module, before)
        self._hook_after(module, after)

    def _hook_after(self, module: nn.Module, action: Callable[[tuple[Any, ...]], None]) -> None:
        # Gradient checkpointing ends a repeated forward with an exception, which may come after the update.
        self._hooks.enter_context(_hidden_from_copies(module._forward_hooks))
        self._hooks.enter_context(module.register_forward_hook(_Hook(module, action), always_call=True))

    def _hook(self, module: nn.Module, action: Callable[[tuple[Any, ...]], None]) -> None:
        self._hooks.enter_context(_hidden_from_copies(module._forward_pre_hooks))
        self._hooks.enter_context(module.register_forward_pre_hook(_Hook(module, action)))

    def _enter(self, args: tuple[Any, ...]) -> None:
        self._inside = True
        if self._counting and any(layer.updates for layer in self._layers) and not _TRACKER.is_bw:
            self._step = 0 if self._step is None else self._step + 1

    def _leave(self, args: tuple[Any, ...]) -> None:
        self._inside = False

    def _called_by_itself(self, layer: "_Layer") -> bool:
        """Return True if the layer runs again outside the whole model, so that the loop has begun a new step."""
        if self._inside or not self._counting or layer.trace.step != self._step:
            return False
        return layer.updates and not _TRACKER.is_bw


class _Hook:
    """A hook that acts only for its own module, and not in that module's replicas or in compiled code."""

    def __init__(self, module: nn.Module, action: Callable[[tuple[Any, ...]], None]) -> None:
        self._module, self._action = module, action

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: object = None) -> None:
        if not is_compiling() and module is self._module:
            self._action(args)


@contextmanager
def _hidden_from_copies(hooks: Any) -> Iterator[None]:
    """Make deepcopy and pickle leave the monitor's hooks out of a module's dict of hooks."""

    def reduce(protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter([item for item in hooks.items() if not isinstance(item[1], _Hook)])

    vars(hooks)["__reduce_ex__"] = reduce
    try:
        yield
    finally:
        if not any(isinstance(hook, _Hook) for hook in hooks.values()):
            vars(hooks).pop("__reduce_ex__", None)


class _Layer:
    """Records one norm's updates. It reads no value from a device, which would make the step wait."""

    def __init__(self, norm: Norm, block: nn.Module) -> None:
        self.norm, self.trace, self._block = norm, Trace(norm.eps), block
        self._module: Any = norm.module
        self.recoverable = isinstance(norm.module, nn.modules.batchnorm._BatchNorm)
        self._plain = norm.is_plain_batch_norm
        counter = own_tensor(norm.module, COUNTER)
        self._first_count = None if counter is None else counter.clone()
        self._seen: int | Tensor = 0
        self._pending: tuple[Tensor, Tensor | None, int | None] | None = None

    @property
    def updates(self) -> bool:
        module = self._module
        tracks = getattr(module, "track_running_stats", True) and self.norm.entry.kind == "batch"
        return bool(module.training and tracks)

    def has_unseen_updates(self) -> bool:
        counter = own_tensor(self._module, COUNTER)
        return (
            counter is not None
            and self._first_count is not None
            and int(counter - self._seen) > self._first_count.item()
        )

    def begin(self, args: tuple[Any, ...] | None) -> None:
        """Note the statistics before a call. `args` is None if the call is of compiled code around the layer."""
        if not self.updates:
            return
        module, values, counter = self._module, None, None
        if args and isinstance(args[0], Tensor):
            values = args[0].numel() // max(getattr(module, self.norm.entry.statistics[0]).numel(), 1) * self._ranks()
        # A plain layer with a momentum updates once in each call. For any other, its counter tells.
        if args is None or not self._plain or module.momentum is None:
            counter = getattr(module, COUNTER, None)
        self._pending = self._statistics(), None if counter is None else counter.clone(), values

    def end(self, step: int | None, guard: bool) -> bool:
        """Record the update that the call made, undoing a non-finite one under `guard`. Return True if recorded."""
        if self._pending is None:
            return False
        (before, count, values), self._pending = self._pending, None
        after, rate = self._statistics(), self._rate(count, before.dtype)
        self._seen = self._seen + (1 if count is None else getattr(self._module, COUNTER) - count)
        if guard:
            self._undo_if_broken(before, after, count)
        if _TRACKER.is_bw or values == 0:  # Gradient checkpointing shows the same batch again.
            return False
        frozen = is_frozen(self._block) and getattr(self._module, "momentum", None) != 0
        self.trace.add(Update(self.trace.calls if step is None else step, before, after, rate, values, frozen))
        return True

    def _statistics(self) -> Tensor:
        buffers = self._module._buffers  # A module's attribute look-up is slow, and this runs twice in each call.
        if self._plain and "running_mean" in buffers:
            return torch.cat((buffers["running_mean"], buffers["running_var"]))
        return torch.stack(self.norm.statistics).detach()

    def _ranks(self) -> int:
        if isinstance(self._module, nn.SyncBatchNorm) and torch.distributed.is_initialized():
            return torch.distributed.get_world_size(self._module.process_group)
        return 1

    def _rate(self, count: Tensor | None, dtype: torch.dtype) -> float | Tensor:
        """Return the share of the running statistics that the call replaced, or 0 if that cannot be known."""
        if not self.recoverable:
            return 0.0
        momentum, counter = self._module.momentum, getattr(self._module, COUNTER, None) if count is not None else None
        if dtype.itemsize < 4 and torch.finfo(dtype).eps > _MOST_ROUNDING * (momentum or 0):
            self.recoverable = False
            return 0.0
        if count is None or counter is None:
            return float(momentum or 0)
        updates = (counter - count).float()
        rate: Tensor = updates / counter.clamp_min(1) if momentum is None else 1 - (1 - momentum) ** updates
        return rate

    def _undo_if_broken(self, before: Tensor, after: Tensor, count: Tensor | None) -> None:
        if after.is_cpu and math.isfinite(after.sum()):  # There, looking costs no wait.
            return
        module, buffers = self._module, self.norm.statistics
        broken = (after - after).sum().isnan()
        # Through .data, since autograd has saved these buffers and would refuse a changed version.
        for buffer, values in zip(buffers, torch.where(broken, before, after).view(2, *buffers[0].shape), strict=True):
            buffer.data.copy_(values)
        if (counter := getattr(module, COUNTER, None)) is not None:
            counter.data.copy_(torch.where(broken, counter - 1 if count is None else count, counter))
