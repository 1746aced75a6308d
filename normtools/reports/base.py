"""The base class of reports, and helpers for their notes."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from normtools.errors import some
from normtools.reports import text
from normtools.reports.view import View


class Report:
    """A result that prints as text, displays in a notebook and converts to JSON data."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `json.dumps`. Numbers that are not finite become None."""
        data: dict[str, Any] = plain(self)
        return data

    def to_text(self, *, all_layers: bool = False) -> str:
        """What `print` shows. Of a long table that is the layers that matter, unless you ask for all."""
        return text.render(self._view(), all_layers)

    def to_html(self) -> str:
        """One self-contained page."""
        from normtools.reports import markup

        return markup.page(self._view())

    def _repr_html_(self) -> str:
        from normtools.reports import markup

        return markup.fragment(self._view())

    def __repr__(self) -> str:
        return self.to_text()

    def _view(self) -> View:
        raise NotImplementedError


@dataclass(frozen=True)
class Skipped:
    """A layer that an operation left alone, and why: `reason` is for people, and `code` for programs."""

    name: str
    reason: str
    code: str = "unsupported"


def plain(value: object) -> Any:
    """JSON data for a record. Fields that start with an underscore only feed the pictures."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.name[0] != "_"}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def label(name: str) -> str:
    return name or "(the model itself)"


def grouped(pairs: Sequence[tuple[str, str]]) -> list[str]:
    """One line for each distinct remark in (layer, remark) pairs."""
    layers: dict[str, list[str]] = {}
    for name, remark in pairs:
        layers.setdefault(remark, []).append(label(name))
    return [f"{some(names)}: {remark}." for remark, names in layers.items()]


def skipped_notes(skipped: Sequence[Skipped]) -> list[str]:
    return [f"Skipped {line}" for line in grouped([(s.name, s.reason) for s in skipped])]
