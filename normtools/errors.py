"""The errors and the warning that normtools raises."""

import sys
import traceback
import unicodedata
import warnings
from collections.abc import Sequence


class NormToolsError(Exception):
    """Base of every error of normtools. The model is as it was before the call."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ArgumentError(NormToolsError, ValueError):
    """An argument has a value that cannot work."""


class ModelError(NormToolsError):
    """The model does not support the operation."""


class DataError(NormToolsError):
    """The data is empty, unreadable, non-finite or does not fit the model."""


class NonFinite(DataError):
    """The data gave a layer NaN or infinite values."""


class CheckpointError(NormToolsError):
    """A checkpoint cannot be found, read, matched or written."""


class DistributedError(NormToolsError):
    """Another rank failed, so this one stopped too."""


class NormToolsWarning(UserWarning):
    """The operation went ahead, but the result may not be what you expect."""


def warn(message: str, depth: int = 0) -> None:
    """Warn, and name the line outside normtools that made the call."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, name in enumerate(callers, 1) if name.partition(".")[0] != "normtools"), 1)
    warnings.warn(printable(message), NormToolsWarning, stacklevel=level)


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if _is_writing(c) else c.encode("unicode_escape").decode() for c in text)


def _is_writing(character: str) -> bool:
    """Return True for a printable character, and for the spaces and joiners of other scripts."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200b\u200c\u200d"


def some(names: Sequence[object], limit: int = 3) -> str:
    """The first few of a list that may be long."""
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def capitalised(text: str) -> str:
    """str.capitalize would also lower the rest, as in IoU."""
    return text[:1].upper() + text[1:]


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "ss")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def brief(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 240 else text[:237] + "..."
