"""Load a model, and save it again in the same dtypes, for front ends such as the CLI."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from normtools.checkpoints.loading import open_model
from normtools.checkpoints.origins import origin_in
from normtools.checkpoints.saving import check_target, widen, write
from normtools.checkpoints.writing_back import check_write_back, write_back
from normtools.data.model_info import declared_example
from normtools.data.text_set import load_tokenizer
from normtools.data.transforms import record_preprocessing
from normtools.errors import DataError, warn
from normtools.formats.atomic import atomic
from normtools.formats.inventory import inventory
from normtools.formats.locate import WEIGHTS, Source, locate
from normtools.formats.overwriting import names_a_torch_file
from normtools.formats.sniff import sniff
from normtools.formats.stamps import require_unchanged
from normtools.layers.history import description_of
from normtools.layers.walk import Patterns, nothing_to_do, with_statistics
from normtools.reports.saving import SaveReport
from normtools.running.devices import Device, resolve_device


class LoadedModel:
    """A model from a checkpoint. One in half precision is worked on in float32, and saved in half precision.

    Args:
        device: Where the work is to be done. It is checked before the slow loading.
        inspecting: Keep the dtypes, and tolerate missing statistics.
        options: Those of `load`.
    """

    def __init__(self, source: Source, device: Device, *, inspecting: bool, **options: Any) -> None:
        resolve_device(device)
        self._source = source
        self.opened = open_model(source, model=None, lenient=inspecting, **options)
        self.model = self.opened.model
        self._saved_settings = None if options["arch"] else description_of(self.model).preprocessing
        self._dtypes = {} if inspecting else widen(self.model)

    def require_layers(self, layers: Patterns, verb: str, frozen: bool = True) -> None:
        """Raise an error if the operation has no layers to work on, before the slow listing of the data."""
        usable, skipped = with_statistics(self.model, layers, frozen, verb)
        if not usable and verb != "swap":  # A swap also takes layers that have no statistics.
            raise nothing_to_do(verb, skipped)

    def example(self, shape: tuple[int, ...] | None = None, samples: int = 2) -> Tensor | None:
        """Return random samples of this shape or the model's declared one. None if there is neither."""
        return declared_example(self.model, shape, samples)

    def adopt_preprocessing(self, options: dict[str, Any]) -> None:
        """Record the preprocessing options that the user gave, so that they are saved with the model."""
        record_preprocessing(self.model, options)

    def check_output(self, path: Source, *, keep_format: bool, stats_only: bool) -> None:
        """Raise the errors that `save` would, as far as they show before the work."""
        if self._copies_source(path, keep_format):
            check_write_back(self.model, path, self._source, self.opened.weights)
        else:
            check_target(self.model, path, stats_only)

    def save(self, path: Source, *, keep_format: bool, stats_only: bool, overwrite: bool) -> SaveReport | None:
        """Save the model in the format that `path` names. Return a report if the output is a copy of the source."""
        target, saved = Path(path).expanduser(), None
        if self._copies_source(path, keep_format):
            saved = write_back(self.model, path, self._source, self.opened.weights, overwrite)
        else:
            if origin := origin_in(self.model, target / WEIGHTS if target.is_dir() else target):
                require_unchanged(origin.stamps)  # In place, a newer epoch would be lost.
            write(self.model, path, stats_only, self._dtypes, overwrite)
            self._copy_tokenizer(target)
        recorded = target.is_dir() or inventory(target).ours
        if not recorded and self._saved_settings not in (None, description_of(self.model).preprocessing):
            warn(f"{path} has no place for preprocessing settings; use the ones that you gave with it")
        return saved

    @property
    def half_precision(self) -> bool:
        """True if saving rounds the weights to 16 bits, as the source has them."""
        return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in self._dtypes.values())

    def _copy_tokenizer(self, folder: Path) -> None:
        """Put the tokenizer of a source folder or hub id, if it has one, into an output folder that has none."""
        source = Path(self._source).expanduser()
        vocabulary = getattr(getattr(self.model, "config", None), "vocab_size", 0)
        if vocabulary and folder.is_dir() and not (source.is_file() or any(folder.glob("tokenizer*"))):
            with suppress(DataError):
                tokenizer = load_tokenizer(os.fspath(self._source), vocabulary)
                with atomic(folder) as scratch:
                    tokenizer.save_pretrained(scratch)

    def _copies_source(self, path: Source, keep_format: bool) -> bool:
        if keep_format or not names_a_torch_file(path):
            return keep_format
        original = locate(self._source)
        return original is not None and sniff(original) == "torch"
