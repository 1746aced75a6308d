"""Record the data flow of one real forward pass, which works where torch.fx cannot trace.

Values are tracked by storage, so a view counts as the tensor that it views.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from normtools.layers.operators import FIRST_ARGUMENT_ONLY, METADATA, operator_name, storage_of
from normtools.running.trees import map_tensors, tensors
from normtools.running.undo import FunctionMode


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride())


def same_axis(a: Layout, a_axis: int, b: Layout, b_axis: int) -> bool:
    """Return True if these axes of two views of one tensor run over the same values."""
    size = a.shape[a_axis]
    return size == b.shape[b_axis] and (size == 1 or a.strides[a_axis] == b.strides[b_axis])


@dataclass(eq=False)
class Value:
    """The result of one operation, or a tensor from outside, such as an input or a weight.

    Attributes:
        module: The innermost module that was running when it was made.
        ancestors: A bit for each value that it depends on, itself included.
        kept: Something still held it after the pass: it is an output, or was stored.
    """

    op: str | None
    inputs: list["Value"]
    module: nn.Module | None
    layout: Layout
    clock: int
    ancestors: int
    users: list["Value"] = field(default_factory=list)
    kept: bool = False

    def depends_on(self, other: "Value") -> bool:
        return bool(self.ancestors >> other.clock & 1)


@dataclass(eq=False)
class Call:
    """One call of a watched module.

    Attributes:
        arguments: Shapes only: the tensors are on the meta device.
    """

    input: Value
    layout: Layout
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    output: Value | None = None
    output_layout: Layout | None = None


class Flow(FunctionMode):
    """The values and module calls of one forward pass. Use `trace` to make one.

    Attributes:
        overwrites: For each in-place operation, the value before and after it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[nn.Module, list[Call]] = {}
        self.stack: list[nn.Module] = []
        self._values: dict[StorageWeakRef, Value] = {}
        self._count = 0
        self.overwrites: list[tuple[Value, Value]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = operator_name(func)
        if op in METADATA:
            return func(*args, **kwargs)
        given = _dense(args[:1] if op in FIRST_ARGUMENT_ONLY else (args, kwargs))
        inputs, versions = [self._value(t) for t in given], [_version(t) for t in given]
        result = func(*args, **kwargs)
        if "dropout" in op and kwargs.get("p", args[1] if len(args) > 1 else 0) and isinstance(result, Tensor):
            result = result.clone()  # In eval mode it returns its input, which would hide it.
        self._record(op, given, inputs, versions, _dense(result))
        return result

    def _record(
        self, op: str, given: list[Tensor], inputs: list[Value], versions: list[int], outputs: list[Tensor]
    ) -> None:
        """Add one operation. `inputs` and `versions` are those of the `given` tensors before it ran."""
        storages = {_storage(t) for t in given}
        for tensor in outputs:
            if (storage := _storage(tensor)) not in storages:
                self._values[storage] = self._new(op, inputs, Layout.of(tensor))
        for tensor, old, version in zip(given, inputs, versions, strict=True):
            if _version(tensor) != version:
                new = self._values[_storage(tensor)] = self._new(op, inputs, Layout.of(tensor))
                self.overwrites.append((old, new))
        if not outputs:  # item(), numpy() and the like still use the values.
            self._new(op, inputs, Layout((), ()))

    def known(self, tensor: Tensor) -> Value | None:
        """Return the tensor's value, or None if it took no part in the pass."""
        return self._values.get(_storage(tensor)) if _dense(tensor) else None

    def _value(self, tensor: Tensor) -> Value:
        storage = _storage(tensor)
        if storage not in self._values:
            self._values[storage] = self._new(None, [], Layout.of(tensor))
        return self._values[storage]

    def _new(self, op: str | None, inputs: list[Value], layout: Layout) -> Value:
        value = Value(op, inputs, self.stack[-1] if self.stack and op else None, layout, self._count, 1 << self._count)
        self._count += 1
        for source in inputs:
            source.users.append(value)
            value.ancestors |= source.ancestors
        return value


def trace(model: nn.Module, run: Callable[[], object], watched: Collection[nn.Module]) -> Flow:
    """Call `run`, which runs the model inside a sandbox, and record the calls of the watched modules."""
    flow, watched = Flow(), set(watched)
    open_calls: list[Call | None] = []

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        flow.stack.append(module)
        call = None
        if module in watched and (given := _dense((args, kwargs))):
            arguments = map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs))
            call = Call(flow._value(given[0]), Layout.of(given[0]), arguments)
            flow.calls.setdefault(module, []).append(call)
        open_calls.append(call)

    def leave(module: nn.Module, args: object, output: object) -> None:
        flow.stack.pop()
        if (call := open_calls.pop()) and (results := _dense(output)):
            call.output, call.output_layout = flow._value(results[0]), Layout.of(results[0])

    with ExitStack() as stack:
        for module in _hookable(model):
            # Innermost, so that what the user's own hooks do counts as happening outside the module.
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, prepend=True))
        with flow:
            output = run()
    if any(t.requires_grad for t in tensors(output)):  # Its graph would keep every activation.
        output = map_tensors(Tensor.detach, output)
    for storage, value in flow._values.items():
        value.kept = not storage.expired()
    del output
    return flow


def _hookable(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule))


def _dense(tree: object) -> list[Tensor]:
    return [t for t in tensors(tree) if storage_of(t) is not None and not (t.is_nested or t.is_meta)]


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
