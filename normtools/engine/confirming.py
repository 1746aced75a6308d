"""Confirm a guess about preprocessing by the first norm, whose statistics remember how training data was prepared.

A new domain moves those statistics too. So they can confirm a guess, but neither refute it nor choose another.
"""

import itertools
import math
from contextlib import suppress
from functools import partial
from statistics import fmean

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
# A wrong size may move them by only 0.3. But smaller images then fit clearly better: a quarter of the size had under
# 0.6 of the first norm's distance, and half the size under 0.7 of all norms'. At the right size these were 0.8 and 1.
_SIZE_TRIALS = ((1 / 4, slice(1), 0.7), (1 / 2, slice(None), 0.8))
_SAMPLES = 64


class Unconfirmed(DataError):
    """A guess about how to prepare the data may be wrong."""


def confirm_guesses(engine: Engine, source: BatchSource | None = None) -> None:
    """Raise an error unless all that was guessed in opening the data is confirmed. Call it before the first pass."""
    source = source or engine.source
    source.head(1)  # Lazy images show what they are only when they are read.
    if not (guesses := engine.communicator.union([*source.guesses, *model_guesses(engine.runner.model)])):
        return
    guessed, norms = " and ".join(guess.what for guess in guesses), _trained_norms(engine)
    if not norms and all(guess.is_users_word for guess in guesses):
        return
    doubt = next((guess.doubt for guess in guesses if guess.doubt), None)
    if doubt := doubt or _doubt(engine, norms, engine.sample(_SAMPLES, source), any(g.of_size for g in guesses)):
        remedies = "; and ".join(dict.fromkeys(guess.remedy for guess in guesses))
        raise Unconfirmed(f"nothing states how to prepare the data. The guess is {guessed}, but {doubt}; {remedies}")
    engine.notes.append(f"The first norm's statistics confirm the guess {guessed}.")


def _doubt(engine: Engine, norms: list[Norm], batches: list[Batch], of_size: bool) -> str | None:
    """Return why the norms do not confirm that the batches are prepared as in training, if they do not."""
    if not norms:
        return "the model has no trained statistics in a first norm to confirm it"
    own = _distances(engine, norms if of_size else norms[:1], batches)
    if own[0] > _CONFIRMED:
        return f"the first norm's statistics are {own[0]:.2f} deviations off, so it is wrong or this is a new domain"
    for factor, layers, share in _SIZE_TRIALS if of_size else ():
        smaller = [batch.map(partial(_shrunk, factor)) for batch in batches]
        with suppress(RuntimeError, AssertionError, ValueError):  # A model that takes one size only confirms it so.
            if fmean(_distances(engine, norms[layers], smaller)) < share * fmean(own[layers]):
                return "smaller images suit the stored statistics better"
    return None


def _distances(engine: Engine, norms: list[Norm], batches: list[Batch]) -> list[float]:
    """Return how far the batches are from the statistics of each norm that they reach."""
    found = stream(engine, Observers(norms, lambda _: Observer()), batches, "Confirming", acting=False)
    distances = []
    for site, tally in found.tallies.items():
        norm = norms[site.layer]
        stored = as_statistics(*(t.flatten()[list(site.channels)] for t in norm.statistics))
        distances.append(Shift(stored, as_statistics(tally.total.mean, tally.total.var), norm.eps).summary()[0])
    return distances or [math.inf]


def _shrunk(factor: float, tensor: Tensor) -> Tensor:
    is_images = tensor.ndim == 4 and tensor.is_floating_point()
    return F.interpolate(tensor, scale_factor=factor, mode="bicubic", antialias=True) if is_images else tensor


def _trained_norms(engine: Engine) -> list[Norm]:
    """Return the norms in the order of their calls, up to the first whose statistics are initial or invalid."""
    norms = with_statistics(engine.runner.model, None, True, "measure")[0]
    called = engine.call_order([norm.module for norm in norms])
    return list(itertools.takewhile(_is_trained, [norms[number] for number in called] or norms))


def _is_trained(norm: Norm) -> bool:
    mean, var = norm.statistics
    return bool((mean + var.sqrt()).isfinite().all() and (mean.any() or (var != 1).any()))
