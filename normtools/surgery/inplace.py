"""Activations that overwrite a layer's output, which the backward hooks of Opacus cannot allow."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

from normtools.formats.manifest import Edit
from normtools.layers import history
from normtools.running.flow import trace
from normtools.running.modes import train_but_for_statistics
from normtools.running.sandbox import isolated, sandbox
from normtools.running.trees import map_tensors, tensors


def overwriting_activations(model: nn.Module, run: Callable[[], object]) -> list[nn.Module] | None:
    """Return the in-place modules that overwrite the output of a layer with parameters.

    Return None if switching them off would leave other such writes, or change the model's outputs.
    """
    with sandbox(model):
        before: list[object] = []
        flow = trace(model, lambda: before.append(map_tensors(torch.clone, run())), ())
        overwrites = flow.overwrites
        with isolated(model), suppress(Exception):  # Dropout writes only in training, which may need targets.
            train_but_for_statistics(model)
            overwrites += trace(model, run, ()).overwrites
        writers = {
            value.module
            for old, value in overwrites
            if old.module
            and list(old.module.parameters(recurse=False))
            and value.module not in set(old.module.modules())
        }
        switchable = [m for m in model.modules() if m in writers and getattr(m, "inplace", None) is True]
        if len(switchable) < len(writers):
            return None
        if not switchable:
            return []
        for module in switchable:
            switch_off(module)
        old, new = tensors(before), tensors(run())
        same = len(old) == len(new) and all(
            a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-6) for a, b in zip(old, new, strict=True)
        )
        return switchable if same else None


def switch_off(module: nn.Module) -> None:
    """Make the module work out of place, and record that. Call inside a transaction or a sandbox."""
    vars(module)["inplace"] = False
    history.add_edit(module, Edit("out_of_place"))
