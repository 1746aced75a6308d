"""Find statistics that are read where no hook or mode can see it, as in a torch.jit.script function."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from normtools.layers.operators import storage_of
from normtools.layers.walk import Norm
from normtools.running.process import same_random_state
from normtools.running.sandbox import isolated
from normtools.running.trees import tensors


def with_effect(model: nn.Module, run: Callable[[], object], norms: Sequence[Norm]) -> list[Norm]:
    """Return the norms whose statistics change the output of `run`. Call this inside a sandbox."""

    def outputs(changed: Sequence[Norm]) -> list[Tensor] | None:
        with isolated(model), same_random_state():
            for norm in norms:
                mean, var = norm.statistics
                mean.fill_(-3 if norm in changed else 0)  # A ReLU would hide a change that lowers the outputs.
                var.fill_(3 if norm in changed else 1)
            try:
                return [t for t in tensors(run()) if storage_of(t) is not None and not t.is_nested]
            except Exception:  # Made-up statistics may well be rejected.
                return None

    if not norms:
        return []
    plain = outputs(())
    if _same(plain, outputs(norms)) or not _same(plain, outputs(())):  # A random output shows nothing.
        return []
    return [norm for norm in norms if not _same(plain, outputs([norm]))]


def _same(a: list[Tensor] | None, b: list[Tensor] | None) -> bool:
    if a is None or b is None:
        return a is b
    alike = [(t.shape, t.dtype) for t in a] == [(t.shape, t.dtype) for t in b]
    return alike and all(torch.allclose(x, y, 1e-3, 1e-5, equal_nan=True) for x, y in zip(a, b, strict=True))
