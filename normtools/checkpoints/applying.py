"""`apply`: put saved running statistics into a model, pooling several sets if there are several."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from normtools.calibration.commit import commit, require_representable, shifts
from normtools.checkpoints.running_statistics import (
    RunningStatistics,
    is_matrix,
    layers_with_statistics,
    weights_digest,
)
from normtools.checkpoints.weights import match_keys, read_state
from normtools.engine.moments import Moments, merge
from normtools.errors import ArgumentError, CheckpointError, some
from normtools.formats.checkpoint import open_checkpoint
from normtools.formats.keys import COUNTER, STATISTICS, join
from normtools.formats.locate import Source, locate
from normtools.formats.manifest import Manifest
from normtools.layers.walk import Norm, require_values
from normtools.reports.calibration import ApplyReport, LayerMove
from normtools.running.undo import interruptible

_REMEDY = "apply it to the model that it was measured on"


Statistics = RunningStatistics | Source


@interruptible
def apply(model: nn.Module, source: Statistics | Sequence[Statistics], *, other_weights: bool = False) -> ApplyReport:
    """Overwrite the model's running statistics with those from `statistics`, or from `save(..., stats_only=True)`.

    They must cover exactly the model's layers. Several are pooled by their counts, with the variance between them.
    Only the first layer is then exact.

    Args:
        other_weights: Accept statistics that were measured with other weights, as those of federated clients are.

    Example:
        >>> nt.save(model, "night.safetensors", stats_only=True)
        >>> report = nt.apply(model, "night.safetensors")
    """
    layers = layers_with_statistics(model)
    require_values(model)
    sets = [_matched(each, layers) for each in _given(source, layers)]
    name, notes = some([each._file or "memory" for each in sets], 8), list[str]()
    same = _same_weights(model, sets)
    if not (same or other_weights):
        raise CheckpointError(
            f"the statistics from {name} were measured with other weights, or in another precision, and could ruin "
            "this model; recalibrate it, or give --other-weights (other_weights=True) if that is intended"
        )
    new = {norm: _pair(sets[0], norm) for norm in layers} if len(sets) == 1 else _pooled(sets, layers, notes)
    for norm, pair in new.items():
        require_representable(norm, pair)
    moves, counts = shifts(new), {norm: _total_counts(sets, norm.name) for norm in layers}
    commit(model, new, fresh=new if all(each._recalibrated for each in sets) else (), steps={}, counts=counts)
    moved = tuple(LayerMove(n.name, *move.summary(), counts[n][0]) for n, move in zip(new, moves, strict=True))
    return ApplyReport(name, moved, same, tuple(moves), tuple(notes))


def _given(source: Statistics | Sequence[Statistics], layers: Sequence[Norm]) -> list[RunningStatistics]:
    given: list[Any] = list(source) if isinstance(source, (list, tuple)) else [source]
    if not given or not all(isinstance(each, (RunningStatistics, str, os.PathLike)) for each in given):
        raise ArgumentError("source must be what nt.statistics returns, a path, or a list of those; give at least one")
    return [each if isinstance(each, RunningStatistics) else _read(each, layers) for each in given]


def _same_weights(model: nn.Module, sets: Sequence[RunningStatistics]) -> bool:
    """Return True unless a set was taken with other weights. Files hash all weights, and values a sample."""
    digests = {(each._digest, each._file is None) for each in sets if each._digest}
    same_digests = all(digest == weights_digest(model, sampled) for digest, sampled in digests)
    return same_digests and all(_same_matrices(model, each._matrices) for each in sets if each._matrices)


def _same_matrices(model: nn.Module, stored: Mapping[str, Tensor]) -> bool:
    """Compare the weight matrices that both the model and the file have, in the coarser of their dtypes."""
    own = {name: t.detach() for name, t in model.named_parameters() if is_matrix(t)}
    for name, key in _match_either_way(stored, own).items():
        a, b = own[name].cpu(), stored[key]
        coarser = max(a.dtype, b.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        if not torch.equal(a.to(coarser).float(), b.to(coarser).float()):
            return False
    return True


def _match_either_way(stored: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Map the model's keys to the file's. The model may be the one with the prefix, as under PEFT."""
    return match_keys(stored, own) or {name: key for key, name in match_keys(own, stored).items()}


def _total_counts(sets: Sequence[RunningStatistics], layer: str) -> tuple[int | None, int]:
    """Return a layer's total values per channel, or None unless every set has them, and its total batches."""
    values = sum(each.values[layer] for each in sets) if all(layer in each.values for each in sets) else None
    return values, sum(each.batches.get(layer, 0) for each in sets)


def _read(source: Source, layers: Sequence[Norm]) -> RunningStatistics:
    path = locate(source)
    if path is None:
        raise CheckpointError(f"{source} does not exist; give a file saved with --stats-only")
    checkpoint = open_checkpoint(path)
    try:
        weights = checkpoint.weights()
    except CheckpointError:  # Its remedy would choose among the model's sets, not among these.
        raise CheckpointError(
            f"{source} holds several state dicts; load the one that you mean, and save it with stats_only=True"
        ) from None
    state, manifest = read_state(checkpoint, weights), checkpoint.manifest or Manifest()
    counters = {key.rpartition(".")[0]: int(t) for key, t in state.items() if key.endswith(COUNTER) and t.numel() == 1}
    # A registered name such as `mean` may also be that of other tensors, so the layer's path must match too.
    registered = set(_match_either_way(state, _all_keys(layers)).values())
    keys = [key for key in state if manifest.content == "statistics" or key.endswith(STATISTICS) or key in registered]

    def as_stored(counts: Mapping[str, int]) -> dict[str, int]:
        return {manifest.published.get(name, name): number for name, number in counts.items()}

    return RunningStatistics(
        {key: state[key].clone() for key in keys},
        as_stored(manifest.values),
        counters | as_stored(manifest.batches),
        bool(manifest.norms) and all(norm.recalibrated for norm in manifest.norms),
        manifest.weights_digest,
        os.fspath(source),
        {key: tensor for key, tensor in state.items() if is_matrix(tensor)},
    )


def _matched(given: RunningStatistics, layers: Sequence[Norm]) -> RunningStatistics:
    """Check the statistics against the layers, and return them under the model's own keys."""
    source = given._file or "the set of statistics"
    keys = _keys(given, layers, source)
    paths = {norm.name: keys[join(norm.name, norm.entry.statistics[0])].rpartition(".")[0] for norm in layers}
    values, batches = ({n: c[path] for n, path in paths.items() if path in c} for c in (given.values, given.batches))
    tensors = {own: given.tensors[key] for own, key in keys.items()}
    found = replace(given, tensors=tensors, values=values, batches=batches)
    for norm in layers:
        _require_usable(norm, _pair(found, norm), source)
    return found


def _keys(given: RunningStatistics, layers: Sequence[Norm], source: str) -> dict[str, str]:
    """Map each of the model's statistics keys to the matching key in `given`."""
    own = [join(norm.name, leaf) for norm in layers for leaf in norm.entry.statistics]
    matches = _match_either_way(given.tensors, _all_keys(layers))
    missing, extra = [key for key in own if key not in matches], sorted(given.tensors.keys() - matches.values())
    if missing or extra:
        problem = f"lacks {some(missing)}" if missing else f"has {some(extra)} to spare"
        raise CheckpointError(f"{source} does not fit the model: it {problem}; {_REMEDY}")
    return {key: matches[key] for key in own}


def _all_keys(layers: Sequence[Norm]) -> list[str]:
    """Return the keys of the layers' statistics, under every alias."""
    return [join(name, leaf) for norm in layers for name in norm.names for leaf in norm.entry.statistics]


def _require_usable(norm: Norm, pair: list[Tensor], source: str) -> None:
    mean, var = pair
    if not mean.shape == var.shape == norm.statistics[0].shape:
        raise CheckpointError(
            f"{source} does not fit the model: {norm.name} has {mean.numel()} channels in it, "
            f"not {norm.channels}; {_REMEDY}"
        )
    if not (mean.isfinite().all() and var.isfinite().all() and (var >= 0).all()):
        raise CheckpointError(f"{source} has NaN, infinite or negative statistics for {norm.name}; measure them again")


def _pair(given: RunningStatistics, norm: Norm) -> list[Tensor]:
    return [given.tensors[join(norm.name, leaf)] for leaf in norm.entry.statistics]


def _pooled(sets: Sequence[RunningStatistics], layers: Sequence[Norm], notes: list[str]) -> dict[Norm, list[Tensor]]:
    new, by_batches = {}, list[str]()
    for norm in layers:
        pairs = [[tensor.double().flatten() for tensor in _pair(each, norm)] for each in sets]
        sizes = [each.values.get(norm.name, 0) for each in sets]
        # A counter says nothing about statistics that were measured after it had counted.
        batches = [0 if norm.name in each.values else each.batches.get(norm.name, 0) for each in sets]
        if all(sizes):  # The stored variances are unbiased, and only biased ones add up.
            total = merge([Moments(n, mean, var * (n - 1) / n) for n, (mean, var) in zip(sizes, pairs, strict=True)])
            pair = [total.mean, total.unbiased_var]
        elif all(torch.equal(torch.stack(each), torch.stack(pairs[0])) for each in pairs):  # As in a frozen layer.
            pair = pairs[0]
        elif min(batches) > 0:
            by_batches.append(norm.name)
            total = merge([Moments(share, *each) for share, each in zip(batches, pairs, strict=True)])
            pair = [total.mean, total.var]
        else:
            raise CheckpointError(
                f"the sets have no comparable counts for {norm.name or 'the layer'}, so their shares are unknown; "
                "recalibrate each with --keep 0 (keep=0), which records its count"
            )
        new[norm] = [tensor.view(norm.statistics[0].shape) for tensor in pair]
    notes += _pooling_notes(len(sets), by_batches)
    return new


def _pooling_notes(sets: int, by_batches: Sequence[str]) -> list[str]:
    if not by_batches:
        return [
            f"Pooled {sets} sets. Only the first layer is exact, since each set's later layers were measured "
            "behind its own earlier statistics. With method average, not even the first is."
        ]
    return [
        f"Pooled {sets} sets. The result is approximate, since not all say how many values they saw.",
        f"Weighted by their batch counters, which include any pretraining: {some(by_batches)}.",
    ]
