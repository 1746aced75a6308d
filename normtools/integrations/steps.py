"""Watch which modules a real training step calls, and with what."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from normtools.running.process import without_compiling
from normtools.running.trees import map_tensors, tensors

MOST_CALLS = 64  # In one step. The limit also removes hooks that an error has left behind.
_TRACKER = ModuleTracker()  # Never entered. It is the public way to ask whether a backward pass is running.


class Call(NamedTuple):
    """A call of a module that holds norms, from outside all such modules.

    Attributes:
        args: Copies on the CPU, like `kwargs`.
        inputs: The tensors that were passed, not copied.
        trains: One of the module's norms was in train mode.
    """

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    trains: bool


class StepWatcher:
    """Collects the calls between `start` and `stop`.

    Attributes:
        calls: The outermost calls of the latest watched step.
        called: Each module with norms that any watched step has called, at any depth.
    """

    def __init__(self, model: nn.Module, norms: Collection[nn.Module]) -> None:
        self._model = model
        held = {module: [each for each in module.modules() if each in norms] for module in model.modules()}
        self._norms_in = {module: own for module, own in held.items() if own}
        self._hooks = ExitStack()
        self._depth = 0
        self.calls: list[Call] = []
        self.called: set[nn.Module] = set()

    def start(self) -> None:
        self.stop()
        self.calls, self._depth = [], 0
        self._hooks.enter_context(without_compiling())
        self._wrap_forward()
        for module in self._norms_in.keys() - {self._model}:
            # Lambdas, since a deep copy of the module would copy the object behind a method.
            self._hooks.enter_context(module.register_forward_pre_hook(lambda *a: self._enter(*a), with_kwargs=True))
            self._hooks.enter_context(module.register_forward_hook(lambda m, *_: self._leave(m), always_call=True))

    def stop(self) -> None:
        self._hooks.close()

    def _wrap_forward(self) -> None:
        """Watch the model itself. A hook would miss `self.forward(x)`, and see the steps that DDP routes through it."""
        forward, attributes = self._model.forward, vars(self._model)
        function = getattr(forward, "__func__", lambda _, *args, **kwargs: forward(*args, **kwargs))

        @wraps(function)
        def watched(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._enter(model, args, kwargs)
            try:
                return function(model, *args, **kwargs)
            finally:
                self._leave(model)

        if "forward" in attributes:
            self._hooks.callback(attributes.update, forward=forward)
        else:
            self._hooks.callback(attributes.pop, "forward")
        attributes["forward"] = MethodType(watched, self._model)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module not in self._norms_in:  # A copy that was made during a step.
            return
        self.called.add(module)
        self._depth += 1
        if self._depth == 1 and not _TRACKER.is_bw:  # Gradient checkpointing calls modules again in the backward pass.
            trains = any(norm.training for norm in self._norms_in[module])
            self.calls.append(Call(module, cpu_copy(args), cpu_copy(kwargs), tensors((args, kwargs)), trains))
            if len(self.calls) == MOST_CALLS:
                self.stop()

    def _leave(self, module: nn.Module) -> None:
        if module in self._norms_in:
            self._depth -= 1


def cpu_copy(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)
