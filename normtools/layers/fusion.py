"""Let torch.ao.quantization.fuse_modules take our BatchNorm classes, which it looks up by exact type."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

_TORCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def teach_fuse_modules(*classes: type[nn.Module]) -> None:
    """Add patterns for these classes to torch's private table of fusions. No existing pattern changes."""
    with suppress(ImportError):  # torch is moving its quantisation to torchao.
        from torch.ao.quantization.fuser_method_mappings import _DEFAULT_OP_LIST_TO_FUSER_METHOD as METHODS

        for pattern, method in list(METHODS.items()):
            if len(pattern) > 1 and pattern[1] in _TORCH_NORMS:
                for cls in classes:
                    ours = (pattern[0], cls, *pattern[2:])
                    METHODS[ours] = partial(_fuse, method, pattern[1])


def _fuse(method: Callable[..., Any], plain: Any, is_qat: bool, layer: nn.Module, norm: Any, *rest: nn.Module) -> Any:
    if not all(isinstance(child, nn.Identity) for child in norm.children()):
        raise NotImplementedError("fuse_modules would lose the activation inside this norm; use normtools.fold")
    twin = plain(norm.num_features, norm.eps, norm.momentum, norm.weight is not None).train(norm.training)
    twin._parameters.update(norm._parameters)
    twin._buffers.update({name: buffer for name, buffer in norm._buffers.items() if buffer is not None})
    if is_qat and not isinstance(norm, nn.BatchNorm2d):
        raise NotImplementedError(
            "fusing for QAT would thaw a frozen norm; unfreeze it, fuse, and then apply torch's freeze_bn_stats"
        )
    return method(is_qat, layer, twin, *rest)
