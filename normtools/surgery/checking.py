"""Run the edited model itself, in eval and train mode, and compare it with what the edit was meant to give."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normtools.errors import ModelError, brief
from normtools.layers.catalog import own_tensor
from normtools.layers.walk import Norm
from normtools.running.devices import float64, float_bytes, resolve_device, uses_tf32
from normtools.running.modes import train_but_for_statistics
from normtools.running.sandbox import sandbox
from normtools.running.trees import map_tensors, tensors
from normtools.scoring.comparison import Comparison
from normtools.surgery.linear_layers import LINEAR_LAYERS

# The relative L2 distance that rounding can explain, by the bytes of the narrowest float in the model.
_TOLERANCE = {2: 5e-2, 4: 1e-3, 8: 1e-6}
_TF32_TOLERANCE = 1e-2  # Switching TF32 off for the check would change it for other threads too.
_LAYER_SLACK = 4  # Dividing by a group's own deviation magnifies the rounding of its input.
_UNDONE = "so it was undone; select the other layers with layers="


class CheckFailed(ModelError):
    """The edited model does not do what it should."""


class _Record(NamedTuple):
    outputs: Any
    calls: deque[tuple[int, Tensor]]


class EditCheck:
    """Records what the edited model should output, and verifies that afterwards. Make it before the edit.

    Each run starts from the same random state, so dropout drops the same values.

    Args:
        run: Runs the model on an example.
        prepare: Called inside a sandbox, makes the unedited model compute what the edited one should.
        layers: Their outputs are compared too, and the edited model goes on from the expected ones. Otherwise
            a deep model can amplify the rounding in each new layer beyond any tolerance.

    Attributes:
        expected: The outputs in eval mode.
        notes: What could not be checked.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[], object],
        device: torch.device | None,
        prepare: Callable[[], object] = lambda: None,
        layers: Sequence[nn.Module] = (),
    ) -> None:
        self._model, self._run, self._device = model, run, device
        self._tolerance = rounding_tolerance(model, device or resolve_device(None, model))
        self._expected = {False: self._record(False, prepare, layers)}
        self.expected = self._expected[False].outputs
        self.notes: list[str] = []
        try:
            first, second = self._record(True, prepare, layers), self._record(True, prepare, ())
        except Exception as error:  # The model's own, since nothing has been edited yet.
            self.notes.append(f"Train mode was not checked, since it does not run on this input ({brief(error)}).")
        else:
            if not comparable(first.outputs) or same_outputs(first.outputs, second.outputs, self._tolerance):
                self._expected[True] = first
            else:
                self.notes.append("Train mode was not checked, since it gives other outputs on every run.")
        for training, expected in list(self._expected.items()):
            if not comparable(expected.outputs):
                del self._expected[training]
                self.notes.append(f"{_mode(training).capitalize()} was not checked, since it gives NaN or no tensors.")

    def verify(self, edit: str, replaced: Iterable[Norm], layers: Sequence[nn.Module] = ()) -> Any:
        """Return the edited model's outputs in eval mode, or raise CheckFailed. Call inside the edit's transaction."""
        with ExitStack() as stack:
            for norm in replaced:  # No sandbox reaches them any more, so they must not run.
                vars(norm.module)["forward"] = partial(_still_called, norm.name)
                stack.callback(vars(norm.module).pop, "forward")
            return self._verify(edit, layers)

    def _verify(self, edit: str, layers: Sequence[nn.Module]) -> Any:
        found = {}
        for training, expected in self._expected.items():
            found[training], agreed = require_running(partial(self._replay, training, layers), edit, training)
            if not (agreed and same_outputs(expected.outputs, found[training], self._tolerance)):
                raise CheckFailed(
                    f"{edit} changed the outputs in {_mode(training)} other than planned, as when the model "
                    f"tests a layer's class, {_UNDONE}, or try another example if all its values are equal"
                )
        return found.get(False)

    def _record(self, training: bool, prepare: Callable[[], object], layers: Sequence[nn.Module]) -> _Record:
        calls: deque[tuple[int, Tensor]] = deque()
        outputs = self._outputs(training, prepare, layers, lambda index, y: calls.append((index, y.detach().clone())))
        return _Record(outputs, calls)

    def _replay(self, training: bool, layers: Sequence[nn.Module]) -> tuple[Any, bool]:
        calls, agreed = self._expected[training].calls.copy(), list[bool]()

        def compare(index: int, output: Tensor) -> None:
            number, expected = calls.popleft() if calls else (None, output)
            agreed.append(number == index and _same_from(layers[index], expected, output, self._tolerance))
            if agreed[-1]:
                output.data.copy_(expected)  # Unseen by autograd, since the forward may take a gradient.

        return self._outputs(training, lambda: None, layers, compare), all(agreed) and not calls

    def _outputs(
        self,
        training: bool,
        prepare: Callable[[], object],
        layers: Sequence[nn.Module],
        visit: Callable[[int, Tensor], None],
    ) -> Any:
        with sandbox(self._model, self._device):
            prepare()
            if training:
                train_but_for_statistics(self._model)
            for module in self._model.modules():
                if isinstance(module, LINEAR_LAYERS):
                    module.register_forward_pre_hook(self._notice_autocast)
            for index, layer in enumerate(layers):
                layer.register_forward_hook(lambda _, __, y, index=index: visit(index, y), prepend=True)
            return map_tensors(torch.clone, self._run())

    def _notice_autocast(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Widen the tolerance if a layer runs under autocast, which the forward may switch on by itself."""
        if any(torch.is_autocast_enabled(t.device.type) for t in tensors(args)):
            self._tolerance = _TOLERANCE[2]


def _still_called(name: str, *args: object, **kwargs: object) -> None:
    raise ModelError(f"it still calls the old {name}, which it keeps where it cannot be replaced, as in a closure")


def require_running(run: Callable[[], object], edit: str, training: bool = False) -> Any:
    """Return what `run` does, and turn its errors into a CheckFailed that blames the edit."""
    try:
        return run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {brief(error)}"
        raise CheckFailed(f"{edit} made the model fail in {_mode(training)} ({cause}), {_UNDONE}") from error


def rounding_tolerance(model: nn.Module, device: torch.device) -> float:
    """Return the relative distance between two outputs of the model that rounding can explain."""
    size = float_bytes(model, device)
    return _TF32_TOLERANCE if size == 4 and uses_tf32(device) else _TOLERANCE[size]


def comparable(outputs: object) -> bool:
    """Return True if the outputs hold tensors, and no NaN."""
    return bool(tensors(outputs)) and not any(t.to_dense().isnan().any() for t in tensors(outputs))


def _mode(training: bool) -> str:
    return "train mode" if training else "eval mode"


def _same_from(layer: nn.Module, expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    """Return True if a layer's outputs agree, relative to their own size or else to the layer's weight.

    A group of equal values is normalised to mere rounding, which is small only beside the weight.
    """
    if same_outputs(expected, actual, _LAYER_SLACK * tolerance):
        return True
    weight = own_tensor(layer, "weight")
    scale = float(weight.detach()[weight != 0].abs().median()) if weight is not None and weight.any() else 1.0
    return expected.shape == actual.shape and float((expected - actual.detach()).abs().max()) <= tolerance * scale


def same_outputs(expected: Any, actual: Any, limit: float) -> bool:
    """Return True if each tensor agrees on its own, so that a large one cannot hide a change in a small one."""
    old, new = tensors(expected), tensors(actual)
    if [t.shape for t in old] != [t.shape for t in new]:
        return False
    pairs = list(zip(old, new, strict=True))
    floats = [pair for pair in pairs if pair[0].is_floating_point()] or [(float64(a), float64(b)) for a, b in pairs]
    errors = [Comparison().add(a, b, 1).result().relative_error for a, b in floats]
    return all(error is not None and error <= limit for error in errors)
