"""Show what norms receive, whether their modules are called or only their statistics are used, as in a supernet."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from normtools.layers.catalog import running_statistics
from normtools.layers.operators import batch_norm_call, storage_of


@contextmanager
def watching_uses(norms: Collection[nn.Module], visit: Callable[[nn.Module, object], None]) -> Iterator[None]:
    """Unlike the engine's hooks this probes nothing, and takes a module's first argument for its input."""
    owners = {storage_of(pair[0]): norm for norm in norms if (pair := running_statistics(norm))}
    running: set[nn.Module] = set()

    def enter(norm: nn.Module, args: tuple[Any, ...]) -> None:
        running.add(norm)
        visit(norm, next(iter(args), None))

    class Operators(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            call = None if running else batch_norm_call(func, args, kwargs or {})
            if call and (norm := owners.get(storage_of(call.mean))) is not None:
                visit(norm, call.input)
            return func(*args, **(kwargs or {}))

    with ExitStack() as stack, Operators():
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(enter))
            stack.enter_context(norm.register_forward_hook(lambda norm, *_: running.discard(norm), always_call=True))
        yield
