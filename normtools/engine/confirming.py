"""Confirm a guess about preprocessing by the first norm, whose statistics remember how training data was prepared.

A new domain moves those statistics too. So they can confirm a guess, but neither refute it nor choose another.
"""

import math
from contextlib import suppress

from torch import Tensor
from torch.nn import functional as F

from normtools.data.batches import Batch
from normtools.data.source import BatchSource
from normtools.data.transforms import model_guesses
from normtools.engine.engine import Engine
from normtools.engine.moments import as_statistics
from normtools.engine.observers import Observer, Observers
from normtools.engine.streaming import stream
from normtools.errors import DataError
from normtools.layers.walk import Norm, with_statistics
from normtools.reports.statistics import Shift

# Rightly prepared images of any classes lay 0.1 to 0.5 deviations off. Another mean or range gave 0.8 or more.
_CONFIRMED = 0.65
# A wrong size may move them by only 0.3. But images of a quarter the size then had under 0.6 of that distance, where
# at the right size they had over 0.8. Half the size tells nothing, since training crops zoom.
_SHRUNK, _CLEARLY_CLOSER = 1 / 4, 0.7
_SAMPLES = 64


class Unconfirmed(DataError):
    """A guess about how to prepare the data may be wrong."""


def confirm_guesses(engine: Engine, source: BatchSource | None = None) -> None:
    """Raise an error unless all that was guessed in opening the data is confirmed. Call it before the first pass."""
    source = source or engine.source
    source.head(1)  # Lazy images show what they are only when they are read.
    if not (guesses := engine.communicator.union([*source.guesses, *model_guesses(engine.runner.model)])):
        return
    guessed = " and ".join(guess.what for guess in guesses)
    if doubt := _doubt(engine, engine.sample(_SAMPLES, source), any(guess.of_size for guess in guesses)):
        remedies = "; and ".join(dict.fromkeys(guess.remedy for guess in guesses))
        raise Unconfirmed(f"nothing states how to prepare the data. The guess is {guessed}, but {doubt}; {remedies}")
    engine.notes.append(f"The first norm's statistics confirm the guess {guessed}.")


def _doubt(engine: Engine, batches: list[Batch], of_size: bool) -> str | None:
    """Return why the first norm does not confirm that the batches are prepared as in training, if it does not."""
    norm = _first_norm(engine)
    distance = math.inf if norm is None else _distance(engine, norm, batches)
    if norm is None or not math.isfinite(distance):
        return "the model has no trained statistics in a first norm to confirm it"
    if distance > _CONFIRMED:
        return f"the first norm's statistics are {distance:.2f} deviations off, so it is wrong or this is a new domain"
    with suppress(RuntimeError, AssertionError, ValueError):  # A model that takes one size only confirms it so.
        if of_size and _distance(engine, norm, [batch.map(_shrunk) for batch in batches]) < _CLEARLY_CLOSER * distance:
            return "much smaller images suit the first norm's statistics better"
    return None


def _distance(engine: Engine, norm: Norm, batches: list[Batch]) -> float:
    """Return how far the batches are from the norm's statistics. It is infinite for initial or invalid ones."""
    mean, var = (t.flatten() for t in norm.statistics)
    if (mean == 0).all() and (var == 1).all():
        return math.inf
    found = stream(engine, Observers([norm], lambda _: Observer()), batches, "Confirming", acting=False)
    for site, tally in found.tallies.items():
        stored = as_statistics(mean[list(site.channels)], var[list(site.channels)])
        return Shift(stored, as_statistics(tally.total.mean, tally.total.var), norm.eps).summary()[0]
    return math.inf


def _shrunk(tensor: Tensor) -> Tensor:
    is_images = tensor.ndim == 4 and tensor.is_floating_point()
    return F.interpolate(tensor, scale_factor=_SHRUNK, mode="bicubic", antialias=True) if is_images else tensor


def _first_norm(engine: Engine) -> Norm | None:
    norms = with_statistics(engine.runner.model, None, True, "measure")[0]
    numbers = {norm.module: number for number, norm in enumerate(norms)}
    called = engine.communicator.union(numbers[module] for module in engine.shortcuts.called if module in numbers)
    return norms[called[0]] if called else next(iter(norms), None)
