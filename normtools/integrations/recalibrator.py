"""What the recalibrating callbacks of all trainers share."""

import glob
import hashlib
import inspect
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normtools.calibration.recalibration import recalibrate
from normtools.data.order import require_random_order
from normtools.engine.communicator import Communicator
from normtools.engine.observers import NonFinite
from normtools.errors import ArgumentError, DistributedError, NormToolsWarning, some, warn
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.integrations.loaders import Batches
from normtools.layers.catalog import running_statistics
from normtools.layers.operators import packed_parts
from normtools.layers.process import same_random_state
from normtools.layers.state import sandbox, transaction
from normtools.layers.trees import map_tensors
from normtools.layers.walk import Norm, norms
from normtools.reports.base import label
from normtools.reports.calibration import CalibrationReport

STREAM_SAMPLES = 4096
_TRIAL_BATCHES = 2
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg)|Ema|EMA|[Aa]verage")


def is_distributed(world_size: int) -> bool:
    return world_size > 1 and dist.is_initialized()


class Recalibrator:
    """Recalibrates with fixed options, and remembers for which weights.

    Attributes:
        statistics: The latest result, under its state dict keys.
    """

    def __init__(self, data: Any, when: str, options: dict[str, Any]) -> None:
        if when not in ("end", "validation"):
            raise ArgumentError(f"when is {when!r}; choose 'end' or 'validation'")
        try:
            inspect.signature(recalibrate).bind(None, None, **options)
        except TypeError as error:
            raise ArgumentError(f"the callback {error}; give it the options of nt.recalibrate") from None
        if isinstance(data, Iterator) and when == "validation":
            raise ArgumentError("the data can be read only once, but is needed at each validation; give a loader")
        self.options = options
        self.report: CalibrationReport | None = None
        self.statistics: dict[str, Tensor] = {}
        self._digest: str | None = None
        self._norms: list[Norm] = []
        self._trained: set[str] = set()
        self._reached: set[str] = set()
        self._has_stepped = False
        self._averages: dict[str, str] = {}

    def run(
        self, model: nn.Module, data: Batches, notes: Iterable[str] = (), faithful: bool = True, **more: Any
    ) -> None:
        """Unless the model is run `faithful` to its training, the result is not called exact."""
        options, notes = self._options(more), list(notes)
        if self._spares_pinned and self._has_stepped:
            options |= self._sparing_pinned(notes)
        notes += data.notes
        capped = data.length is None and options.get("max_samples") is None
        if capped:
            options["max_samples"] = STREAM_SAMPLES
        with ExitStack() as stack:
            for average, source in self._averages.items():
                follow = partial(_also_call, model.get_submodule(average))
                stack.enter_context(model.get_submodule(source).register_forward_pre_hook(follow, with_kwargs=True))
            report = recalibrate(model, data, **options)
        if capped and report.samples >= STREAM_SAMPLES:
            notes.append(f"The data has no length, so reading stopped at {STREAM_SAMPLES:,} samples; see max_samples.")
        self.report = replace(report, exact=report.exact and faithful, notes=(*report.notes, *notes))
        self.remember(model)

    def remember(self, model: nn.Module) -> None:
        """Take the model's statistics as the result for its present weights."""
        state = model.state_dict()
        self.statistics = {key: t.detach().to("cpu", copy=True) for key, t in state.items() if key.endswith(STATISTICS)}
        self._digest = weights_digest(state)

    def _sparing_pinned(self, notes: list[str]) -> dict[str, Any]:
        """Options that select the layers that train, and their averages. It adds to the notes."""
        names = [norm.name for norm in self._norms]
        chosen = self._trained | {name for name in names if name.partition(".")[0] in self._averages}
        if self._trained and not chosen & self._reached:  # In eval mode, the model calls an average instead.
            chosen |= self._reached
        if not (pinned := [label(name) for name in names if name not in chosen]):
            return {}
        notes.append(
            f"Left as they were, since training keeps them in eval mode: {some(pinned)}. frozen=True includes them."
        )
        return {"layers": [glob.escape(name) for name in sorted(chosen)]} if chosen else {"keep": 1, "validate": None}

    def try_out(self, model: nn.Module, data: Batches, **more: Any) -> None:
        """On a few batches and a scratch copy, so that what cannot work fails before the training."""
        options = self._options(more | {"progress": False})
        if options.get("max_samples") == "auto":
            require_random_order(data)
            if options.get("method") != "ema":  # That pair is an error, which must show now.
                del options["max_samples"]
        with same_random_state(), sandbox(model), warnings.catch_warnings():
            warnings.simplefilter("ignore", NormToolsWarning)
            validate = options.pop("validate", None)
            if not (validate is None or callable(validate) or isinstance(validate, Iterator)):
                options["validate"] = list(itertools.islice(Batches(validate), 1))
            try:
                report = recalibrate(model, list(itertools.islice(data, _TRIAL_BATCHES)), **options)
                unreached = {layer.name for layer in report.skipped if "reached" in layer.reason}
                self._averages = _averages(model, unreached)
                self._reached = {norm.name for norm in self._norms} - unreached
            except (NonFinite, DistributedError) as error:  # Untrained weights may overflow where trained ones do not.
                if "NaN or infinite" not in str(error):
                    raise

    def begin(self, model: nn.Module) -> None:
        self.report, self._digest, self._trained, self._has_stepped = None, None, set(), False
        self._norms = [norm for norm in norms(model) if norm.entry.kind == "batch" and running_statistics(norm.module)]

    def note_modes(self) -> None:
        """After a step of training."""
        self._trained.update(norm.name for norm in self._norms if norm.module.training)
        if self._norms and self._spares_pinned and not (self._trained or self._has_stepped):
            warn("training keeps every BatchNorm in eval mode, so the callback leaves them; frozen=True includes them")
        self._has_stepped = True

    @property
    def _spares_pinned(self) -> bool:
        return self.options.get("layers") is None and not self.options.get("frozen")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_norms": []}

    def restore(self, model: nn.Module, distributed: bool) -> bool:
        """Give the model the latest result, if that belongs to its weights."""
        state = model.state_dict(keep_vars=True)
        if not self.is_current(state, distributed):
            return False
        with transaction(model) as changes:
            for key, value in self.statistics.items():
                changes.write(state[key], value)
        return True

    def is_current(self, state: Mapping[str, Any], distributed: bool) -> bool:
        """Whether the latest result belongs to these weights, on every rank."""
        return all(Communicator(distributed).exchange(self._digest == weights_digest(state)))

    def _options(self, more: dict[str, Any]) -> dict[str, Any]:
        return self.options | more | {key: self.options[key] for key in ("distributed",) if key in self.options}


def _averages(model: nn.Module, unreached: set[str]) -> dict[str, str]:
    """Children that hold the averaged weights of another, which training never calls; each with that other's name."""

    def shapes(child: nn.Module) -> list[torch.Size]:
        return [parameter.shape for parameter in child.parameters()]

    idle = {name.partition(".")[0] for name in unreached}
    found: dict[str, str] = {}
    for name, child in model.named_children():
        if name in idle and _AVERAGED.search(f"{name} {type(child).__name__}"):
            sources = [n for n, other in model.named_children() if n not in idle and shapes(other) == shapes(child)]
            found |= {name: sources[0]} if len(sources) == 1 else {}
    return found


def _also_call(average: nn.Module, source: nn.Module, args: Any, kwargs: Any) -> None:
    args, kwargs = map_tensors(torch.clone, (args, kwargs))
    average(*args, **kwargs)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values()))


def weights_digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for key, value in state.items():
        if isinstance(value, Tensor) and value.layout == torch.strided and not key.endswith((*STATISTICS, COUNTER)):
            for part in _plain(value):
                digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(tensor: Tensor) -> list[Tensor]:
    if parts := packed_parts(tensor):
        return [inner for part in parts for inner in _plain(part)]
    return [tensor.dequantize() if tensor.is_quantized else tensor]
