"""Small files that hold only running statistics, one for each domain."""

import hashlib
import os

import torch
from torch import nn

from normtools.calibration.commit import commit, require_representable, shifts
from normtools.checkpoints.weights import State, match_keys, read_state
from normtools.errors import CheckpointError, ModelError, some, warn
from normtools.formats.checkpoint import open_checkpoint
from normtools.formats.keys import STATISTICS, join
from normtools.formats.locate import Source, locate
from normtools.formats.manifest import Manifest, version_for
from normtools.layers.catalog import running_statistics
from normtools.layers.records import record
from normtools.layers.walk import Norm, norms, require_values
from normtools.reports.calibration import ApplyReport, LayerMove


def apply(model: nn.Module, source: Source) -> ApplyReport:
    """Overwrite the model's running statistics with those in a file from `save(..., stats_only=True)`.

    The file must cover exactly the model's layers. If it was saved with other weights, there is a warning.

    Example:
        >>> nt.save(model, "night.safetensors", stats_only=True)
        >>> report = nt.apply(model, "night.safetensors")
    """
    path = locate(source)
    if path is None:
        raise CheckpointError(f"{source} does not exist; give a file saved with --stats-only")
    checkpoint, layers = open_checkpoint(path), _layers(model)
    require_values(model)
    state = {
        key: tensor for key, tensor in read_state(checkpoint, checkpoint.weights()).items() if key.endswith(STATISTICS)
    }
    wanted = [join(name, leaf) for norm in layers for name in norm.names for leaf in STATISTICS]
    matches = match_keys(state, wanted)
    unfit = f"{source} does not fit the model"
    remedy = "apply it to the model that it was measured on"
    missing = [key for norm in layers for leaf in STATISTICS if (key := join(norm.name, leaf)) not in matches]
    if missing or (extra := sorted(state.keys() - matches.values())):
        raise CheckpointError(
            f"{unfit}: it {f'lacks {some(missing)}' if missing else f'has {some(extra)} to spare'}; {remedy}"
        )
    new = {norm: [state[matches[join(norm.name, leaf)]].clone() for leaf in STATISTICS] for norm in layers}
    for norm, (mean, var) in new.items():
        if not mean.shape == var.shape == norm.statistics[0].shape:
            raise CheckpointError(
                f"{unfit}: {norm.name} has {mean.numel()} channels in it, not {norm.channels}; {remedy}"
            )
        if not (mean.isfinite().all() and var.isfinite().all() and (var >= 0).all()):
            raise CheckpointError(
                f"{source} has NaN, infinite or negative statistics for {norm.name}; measure them again"
            )
        require_representable(norm, (mean, var))
    manifest = checkpoint.manifest
    same = manifest is None or manifest.weights_digest in (None, _digest(model))
    if not same:
        warn(f"{source} was saved with other weights, so its statistics may not suit these; recalibrate to be sure")
    moves = shifts(new)
    commit(model, new, fresh=bool(manifest and all(norm.recalibrated for norm in manifest.norms)), steps={})
    layers_moved = tuple(LayerMove(norm.name, *move.summary()) for norm, move in zip(new, moves, strict=True))
    return ApplyReport(os.fspath(source), layers_moved, same, tuple(moves))


def statistics_file(model: nn.Module, state: State) -> tuple[Manifest, State]:
    layers = _layers(model)
    manifest = Manifest(version_for(), "statistics", norms=tuple(map(record, layers)), weights_digest=_digest(model))
    pairs = [(join(norm.name, leaf), t) for norm in layers for leaf, t in zip(STATISTICS, norm.statistics, strict=True)]
    return manifest, {key: state[key] if key in state else tensor.detach().cpu().clone() for key, tensor in pairs}


def _layers(model: nn.Module) -> list[Norm]:
    layers = [norm for norm in norms(model) if running_statistics(norm.module)]
    if not layers:
        raise ModelError("the model has no running statistics; use a model with BatchNorm layers")
    return layers


def _digest(model: nn.Module) -> str:
    """Of the weight matrices and kernels, which neither freezing nor a wrapper changes."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            digest.update(parameter.detach().to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()
