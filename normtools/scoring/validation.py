"""Score the engine's model by the user's own measure: labelled data or a function. All ranks get the same score."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from normtools.engine.engine import Engine
from normtools.errors import ArgumentError
from normtools.running.devices import Device
from normtools.running.sandbox import sandbox
from normtools.scoring.labelled import Labelled
from normtools.scoring.tasks import MetricOption
from normtools.scoring.validator import Score, Validator

Validate = Iterable[Any] | Callable[[Any], Any] | torch.utils.data.Dataset[Any]


def validator_for(engine: Engine, validate: Validate, metric: MetricOption, data: object, home: Device) -> Validator:
    """Return the validator for data or a function. `home` is where a function expects the model."""
    if not callable(validate) or isinstance(validate, Iterable):
        return Labelled(engine, validate, data, metric)
    if metric is not None:
        raise ArgumentError("validate is a function, which does its own scoring; leave metric out, or give data")
    return _Function(engine, validate, home)


class _Function(Validator):
    def __init__(self, engine: Engine, function: Callable[[Any], Any], home: Device) -> None:
        self._engine, self._function, self._home = engine, function, home

    def score(self) -> Score:
        model, communicator = self._engine.runner.model, self._engine.communicator
        with sandbox(model, self._home):  # The function may call train(), and must not disturb the next trial.
            value = self._function(model)
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(
                f"validate returned {type(value).__name__}; return one number, higher for better"
            ) from None
        mean = sum(communicator.exchange(number)) / communicator.size
        return Score(-math.inf if math.isnan(mean) else mean)
