"""What the callbacks of all trainers share."""

import copy
import glob
import hashlib
import inspect
import itertools
import random
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from normtools.calibration.recalibration import recalibrate
from normtools.data.source import as_batches
from normtools.engine.communicator import Communicator
from normtools.engine.observers import NonFinite
from normtools.errors import ArgumentError, DistributedError, NormToolsWarning, some, warn
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.layers.catalog import running_statistics
from normtools.layers.process import same_random_state
from normtools.layers.state import sandbox, transaction
from normtools.layers.trees import map_tensors
from normtools.layers.walk import Norm, Patterns, norms
from normtools.reports.base import label
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport
from normtools.training.monitoring import Monitor, monitor

STREAM_SAMPLES = 4096
_ENDLESS = 10**7  # A loader that claims more batches than this is as good as endless.
_TRIAL_BATCHES = 2
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg)|Ema|EMA|[Aa]verage")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
Original = TypeVar("Original")


class Batches:
    """A loader that can be read again and again without disturbing the trainer, which may be in the middle of it."""

    def __init__(self, data: Any, prepare: Callable[[Any, int], Any] | None = None) -> None:
        self._data, self._prepare = data, prepare
        self.length = length_of(as_batches(data))

    def __iter__(self) -> Iterator[Any]:
        # Some samplers have a length and yet never end.
        for number, batch in enumerate(itertools.islice(unshared(as_batches(self._data)), self.length)):
            yield self._prepare(batch, number) if self._prepare else batch


def length_of(loader: Any) -> int | None:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
    return length if length < _ENDLESS else None


def unshared(loader: Iterable[Any]) -> Iterable[Any]:
    """With workers, samplers and random generators of its own."""
    loader = getattr(loader, "base_dataloader", loader)  # accelerate's wrapper tells the trainer when it ends.
    if not isinstance(loader, DataLoader):  # It may wrap one, as a prefetcher does.
        inner = {name: unshared(v) for name, v in getattr(loader, "__dict__", {}).items() if isinstance(v, DataLoader)}
        return _twin(loader, inner) if inner else loader
    own = {"persistent_workers": False, "_iterator": None, "dataset": _with_own_generators(loader.dataset)}
    parts = {name: vars(loader).get(name) for name in ("sampler", "batch_sampler", "generator")}
    with suppress(TypeError, RuntimeError):  # One that cannot be copied has to be shared.
        own |= copy.deepcopy(parts, {id(loader.dataset): loader.dataset})
        if getattr(own["batch_sampler"], "even_batches", False):  # accelerate would pad the ranks with repeats.
            vars(own["batch_sampler"])["even_batches"] = False
    twin = _twin(loader, own)
    # Some loaders keep one endless iterator, to spare starting their workers in each epoch.
    kept = [name for name, value in vars(twin).items() if isinstance(value, Iterator)]
    vars(twin).update({name: DataLoader.__iter__(twin) for name in kept})
    return twin


def _twin(original: Original, changes: dict[str, Any]) -> Original:
    """Not copy.copy, since a DataLoader refuses some assignments, and a wrapper may forward its lookups."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original) | changes)
    return twin


def _with_own_generators(dataset: Any) -> Any:
    """If it draws from random generators that it holds, a copy that leaves those as they are."""
    own = {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, _GENERATORS):
            own[name] = copy.deepcopy(value)
        elif isinstance(value, Dataset) and (inner := _with_own_generators(value)) is not value:
            own[name] = inner
    return _twin(dataset, own) if own else dataset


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
        self._averages: dict[str, str] = {}

    def run(self, model: nn.Module, data: Batches, notes: Iterable[str] = (), **more: Any) -> None:
        options, notes = self._options(more), list(notes)
        if self._trained:
            self._trained |= {norm.name for norm in self._norms if norm.name.partition(".")[0] in self._averages}
        pinned = [label(norm.name) for norm in self._norms if norm.name not in self._trained]
        if pinned and self._trained and options.get("layers") is None and not options.get("frozen"):
            options["layers"] = [glob.escape(name) for name in sorted(self._trained)]
            notes.append(
                f"Left as they were, since training keeps them in eval mode: {some(pinned)}. frozen=True includes them."
            )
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
        self.report = replace(report, notes=(*report.notes, *notes))
        state = model.state_dict()
        self.statistics = {key: t.detach().to("cpu", copy=True) for key, t in state.items() if key.endswith(STATISTICS)}
        self._digest = weights_digest(state)

    def try_out(self, model: nn.Module, data: Batches, **more: Any) -> None:
        """On a few batches and a scratch copy, so that what cannot work fails before the training."""
        options = self._options(more | {"progress": False})
        with same_random_state(), sandbox(model), warnings.catch_warnings():
            warnings.simplefilter("ignore", NormToolsWarning)
            validate = options.pop("validate", None)
            if not (validate is None or callable(validate) or isinstance(validate, Iterator)):
                options["validate"] = list(itertools.islice(Batches(validate), 1))
            try:
                report = recalibrate(model, list(itertools.islice(data, _TRIAL_BATCHES)), **options)
                self._averages = _averages(model, {layer.name for layer in report.skipped if "reached" in layer.reason})
            except (NonFinite, DistributedError) as error:  # Untrained weights may overflow where trained ones do not.
                if "NaN or infinite" not in str(error):
                    raise

    def begin(self, model: nn.Module) -> None:
        self.report, self._digest, self._trained = None, None, set()
        self._norms = [norm for norm in norms(model) if norm.entry.kind == "batch" and running_statistics(norm.module)]

    def note_modes(self) -> None:
        """After a step of training."""
        self._trained.update(norm.name for norm in self._norms if norm.module.training)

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
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Watcher:
    """A monitor for the length of one training run."""

    def __init__(self, guard: bool, layers: Patterns, per_layer: bool) -> None:
        self._guard, self._layers, self._per_layer = guard, layers, per_layer
        self._monitor: Monitor | None = None
        self._final: MonitorReport | None = None
        self._told: set[str] = set()

    @property
    def report(self) -> MonitorReport | None:
        return self._monitor.report() if self._monitor else self._final

    def start(self, model: nn.Module) -> None:
        self.stop()
        self._monitor, self._told = monitor(model, guard=self._guard, layers=self._layers), set()

    def set_step(self, step: int) -> None:
        if self._monitor:
            self._monitor.set_step(step)

    def stop(self) -> None:
        if self._monitor:
            self._monitor.close(quietly=True)
            self._final, self._monitor = self._monitor.report(), None

    def scalars(self, tell: bool) -> dict[str, float]:
        """The worst layer's measures. With `tell`, each kind of finding is also a warning, once."""
        report = self.report
        if report is None:
            return {}
        if tell:
            self._tell(report)
        found = {}
        for name in ("distance", "variation", "lag", "values_per_channel", "non_finite_batches"):
            known = {x.name: float(value) for x in report.layers if (value := getattr(x, name)) is not None}
            if known:
                found[f"batchnorm/{name}"] = (min if name == "values_per_channel" else max)(known.values())
            if self._per_layer:
                found |= {f"batchnorm_{name}/{layer}": value for layer, value in known.items()}
        return found

    def _tell(self, report: MonitorReport) -> None:
        messages = [(f.code, f"{label(f.layer or '')}: {f.message}") for f in report.findings]
        messages += [("unseen", f"{s.name}: {s.reason}") for s in report.skipped if "cannot see" in s.reason]
        for code, message in messages:
            if code not in self._told:
                self._told.add(code)
                warn(f"[{code}] {message}")
