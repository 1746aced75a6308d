"""What a model's own train() and eval() do besides setting flags."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from normtools.layers.catalog import running_statistics
from normtools.layers.operators import METADATA, operator_name, storage_of
from normtools.layers.walk import Norm, walk
from normtools.reports.base import Skipped
from normtools.running.sandbox import isolated, set_mode
from normtools.running.trees import tensors
from normtools.running.undo import FunctionMode

_READ_BY_EVAL = "the model's train() or eval() computes with its statistics, which would undo or miss new ones"


class ModeSwitch(NamedTuple):
    """What a switch to eval mode means for a model's norms.

    Attributes:
        skipped: The norms whose statistics the switch computes with. The others are `usable`.
        still_training: The paths of the modules that it leaves in training mode.
    """

    usable: list[Norm]
    skipped: list[Skipped]
    still_training: list[str]


def watch_mode_switch(model: nn.Module, norms: Sequence[Norm]) -> ModeSwitch:
    """Inside a sandbox, watch train() and eval(). Ghost BatchNorm, for one, averages its statistics in eval()."""
    if all(getattr(module.train, "__func__", None) is nn.Module.train for module in model.modules()):
        return ModeSwitch(list(norms), [], [])
    read: set[object] = set()

    class Recorder(FunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator_name(func) not in METADATA:
                read.update(map(storage_of, tensors((args, kwargs))))
            return func(*args, **(kwargs or {}))

    with isolated(model):
        storages = {norm: set(map(storage_of, norm.statistics)) for norm in norms}
        with Recorder():
            model.train(True)
            model.train(False)
        return ModeSwitch(
            [norm for norm in norms if not storages[norm] & read],
            [Skipped(norm.name, _READ_BY_EVAL) for norm in norms if storages[norm] & read],
            [path for path, module in walk(model) if module.training],
        )


def train_but_for_statistics(model: nn.Module) -> None:
    """Inside a sandbox, switch to training mode, except for the layers with running statistics.

    Batch statistics of a few samples would amplify rounding beyond any comparison.
    """
    set_mode(model, training=True)
    for module in model.modules():
        if running_statistics(module):
            module.training = False
