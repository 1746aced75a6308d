"""Find the layer and RMS norms that end in a weight and bias for each channel, by what they do to random input."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.formats.classes import PER_POSITION_KINDS, USUAL, Entry
from normtools.formats.manifest import Edit
from normtools.layers import history
from normtools.layers.walk import Norm, norms, paths, require_eager, require_values
from normtools.reports.inspection import Kind
from normtools.running.devices import CPU, float64
from normtools.running.sandbox import sandbox, substitute
from normtools.running.transaction import Transaction

_LARGE = 100  # An input scale at which no usual eps matters.
_FORMULAS: dict[Kind, Callable[..., Tensor]] = {"layer": F.layer_norm, "rms": F.rms_norm}
_LAYOUTS = ((3, -1), (4, 1), (4, -1))  # The rank of the input, and its channel axis.


class Affine(NamedTuple):
    """How a norm ends: it multiplies by `offset + weight`, and adds any `bias`. Gemma's offset is 1, and most are 0."""

    offset: int

    def scale_and_shift(self, module: Any) -> tuple[Tensor, Tensor]:
        scale, bias = float64(module.weight) + self.offset, module._parameters.get("bias")
        return scale, torch.zeros_like(scale) if bias is None else float64(bias)

    def reset(self, changes: Transaction, module: Any) -> Any:
        """Leave the module only normalising, and return it.

        It keeps its class and its tensors, so that the library or runtime that opened the model still does.
        """
        for name, parameter in module.named_parameters():
            changes.write(parameter, torch.full_like(parameter, 1 - self.offset if name == "weight" else 0))
        if history.edits_of(module)[-1:] != (Edit("fold_affine"),):
            history.add_edit(module, Edit("fold_affine"))
        return module


def find_affines(model: nn.Module) -> dict[Norm, Affine | None]:
    """Return the model's layer and RMS norms, hand-written ones too, each with its affine if it has one."""
    require_eager(model)
    require_values(model)
    known, found = {norm.module: norm for norm in norms(model)}, dict[Norm, Affine | None]()
    for module, names in paths(model).items():
        if (norm := known.get(module)) and norm.entry.kind not in PER_POSITION_KINDS:
            continue
        if seen := _observe(module):
            found[Norm(tuple(names), module, replace(seen[0], fused=bool(norm and norm.entry.fused)))] = seen[1]
        elif norm:
            found[norm] = None
    return found


def _observe(module: Any) -> tuple[Entry, Affine] | None:
    """Return what the module normalises and how it ends, or None unless it is a layer or RMS norm with a weight."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if shapes.keys() - {"bias"} != {"weight"} or len(shapes["weight"]) != 1:
        return None
    with sandbox(module, CPU), CPU, torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        substitute(module, lambda t: torch.rand(t.shape) + 0.5 if isinstance(t, nn.Parameter) else t)
        for rank, axis in _LAYOUTS:
            rows = _LARGE * (torch.randn(*[3] * (rank - 1), *shapes["weight"]) + 1)
            with suppress(Exception):  # It takes another layout, or is no norm.
                actual = module.forward(rows.movedim(-1, axis).clone()).movedim(axis, -1)
                for (kind, normalise), offset in product(_FORMULAS.items(), (0, 1)):
                    scale, shift = Affine(offset).scale_and_shift(module)
                    if torch.allclose(actual.double(), normalise(rows, shapes["weight"]) * scale + shift, 1e-4, 1e-4):
                        return replace(USUAL[kind], reduces="last" if axis == -1 else "C"), Affine(offset)
    return None
