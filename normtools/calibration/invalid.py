"""Stored statistics that are NaN, infinite or negative, and that a model may refuse to run with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from normtools.engine.communicator import Communicator
from normtools.engine.observers import NonFinite, StoredStatistics
from normtools.errors import ModelError, brief, some
from normtools.reports.base import label


class CannotRunAsStored(ModelError):
    """The model failed while it held invalid statistics."""


@contextmanager
def running_as_stored(communicator: Communicator, layers: Sequence[StoredStatistics]) -> Iterator[None]:
    """If the block fails and some statistics are invalid, every rank's error names those."""
    names = communicator.union(label(layer.norm.name) for layer in layers if not layer.all_valid)
    try:
        with communicator.together():
            yield
    except Exception as error:
        if not names or not (communicator.failure.kind == "unknown" or isinstance(error, NonFinite)):
            raise
        message = (
            f"the stored statistics of {some(names)} are NaN, infinite or negative, and the model fails with them "
            f"({brief(error)}); first recalibrate with a number for keep and no validation, which replaces them"
        )
        raise communicator.reraise(CannotRunAsStored(message)) from error
