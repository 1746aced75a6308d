"""The result of writing a model back into a copy of its checkpoint."""

from dataclasses import dataclass

from normtools.errors import count, some
from normtools.reports.base import Report
from normtools.reports.view import View, table


@dataclass(frozen=True, repr=False)
class SaveReport(Report):
    """Which tensors differ between `path` and `source`.

    Attributes:
        weights: The set of weights that was written.
        changed: The keys in it whose values differ.
        also_changed: Other sets that changed with it, because the file stores their tensors only once.
        unchanged: The file's remaining sets.
    """

    path: str
    source: str
    weights: str
    changed: tuple[str, ...]
    also_changed: tuple[str, ...] = ()
    unchanged: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        text = f"A copy of {self.source}, with {count(len(self.changed), 'tensor')} of {self.weights} changed."
        if self.also_changed:
            text += f" Changed with it, since the file stores their tensors once: {some(self.also_changed)}."
        return text + (f" Left unchanged: {some(self.unchanged)}." if self.unchanged else "")

    def _view(self) -> View:
        return View(f"{self.path}: {self.summary}", table(self.path, [], []))
