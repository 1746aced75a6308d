"""Import the functions that options name, and give --factory its --factory-arg values."""

import ast
import inspect
import pkgutil
from typing import Any

import click

from normtools import ArgumentError
from normtools.errors import brief


def imported(spec: str, option: str) -> Any:
    """Return the callable that an option names as module:callable."""
    try:
        found = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(f"cannot import {spec} ({brief(error)}); write {option} package.module:callable") from None
    if not callable(found):
        raise ArgumentError(f"{spec} is not callable; write {option} package.module:callable")
    return found


def factory_from(spec: str, arguments: tuple[str, ...]) -> Any:
    factory = imported(spec, "--factory")
    values = dict(map(_argument, arguments))
    try:
        inspect.signature(factory).bind(**values)
    except TypeError as error:
        raise ArgumentError(f"cannot call {spec}: {error}; give its arguments as --factory-arg KEY=VALUE") from None
    except ValueError:  # It has no signature to check against.
        pass

    def build() -> Any:
        try:
            return factory(**values)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{spec} failed ({brief(error)}); check it, and any --factory-arg") from error

    return build


def _argument(text: str) -> tuple[str, object]:
    """Parse KEY=VALUE. The value is a Python literal, JSON's true, false or null, or else text."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip().isidentifier()):
        raise click.UsageError(f"--factory-arg {text} is not KEY=VALUE, as in num_classes=10")
    try:
        return key.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError):
        return key.strip(), {"true": True, "false": False, "null": None}.get(value, value)
