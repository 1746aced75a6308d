"""Bring a model's structure and norm settings to what a manifest describes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from torch import nn

from normtools.errors import CheckpointError
from normtools.formats import classes
from normtools.formats.keys import join, unwrapped
from normtools.formats.manifest import Edit, Manifest
from normtools.layers import catalog, history
from normtools.layers.config_edits import note_edits
from normtools.layers.walk import Norm, norms, unwrap, walk
from normtools.reports.inspection import NormRecord
from normtools.running.transaction import Transaction
from normtools.surgery.inplace import switch_off
from normtools.surgery.linear_layers import LINEAR_LAYERS
from normtools.surgery.replace import add_bias, apply_edit, can_edit

_REMEDY = "pass the architecture that it was saved from, without edits of its own"


def replay(changes: Transaction, model: nn.Module, manifest: Manifest, *, momentum: bool) -> None:
    """Make the manifest's edits on the model, and restore each norm's eps and, if asked, its momentum."""
    manifest = _under_own_paths(model, manifest)
    chains: dict[str, list[Edit]] = {}
    for edit in manifest.edits:
        chains.setdefault(edit.layer, []).append(replace(edit, layer=""))
    modules = dict(walk(model))
    for name, chain in chains.items():
        if name not in modules:
            raise CheckpointError(f"the checkpoint edits {name}, which the model does not have; {_REMEDY}")
        module = modules[name]
        done = list(history.edits_of(module))
        if done != chain[: len(done)]:
            raise CheckpointError(f"{name} has been edited differently from the checkpoint; {_REMEDY}")
        for edit in chain[len(done) :]:
            module = _step(changes, model, name, module, edit)
    for norm, record in _recorded_norms(model, manifest):
        _require_same_kind(norm, record)
        _restore_settings(norm, record, momentum)
    note_edits(model)


def _recorded_norms(model: nn.Module, manifest: Manifest) -> list[tuple[Norm, NormRecord]]:
    """Pair the model's norms with their records. A class that is not registered in this process is left out."""
    found = {name: norm for norm in norms(model) for name in norm.names}
    return [(found[record.name], record) for record in manifest.norms if record.name in found]


def _require_same_kind(norm: Norm, record: NormRecord) -> None:
    """Raise CheckpointError if kind or groups differ. Frozen and plain BatchNorm count as the same kind."""
    groups, kinds = classes.groups_of(norm.module, norm.entry), {norm.entry.kind, record.kind}
    other_kind = len(kinds) > 1 and kinds != set(classes.BATCH_KINDS)
    if record.kind != "unknown" and (other_kind or groups != record.groups):
        saved, built = _in_words(record.kind, record.groups), _in_words(norm.entry.kind, groups)
        raise CheckpointError(f"{record.name} was saved as a {saved}, but the model has a {built}; {_REMEDY}")


def _in_words(kind: str, groups: int | None) -> str:
    return f"{kind} norm with {groups} groups" if groups else f"{kind} norm"


def _restore_settings(norm: Norm, record: NormRecord, momentum: bool) -> None:
    if record.eps not in (None, norm.eps) and (attribute := classes.eps_attribute(norm.module, norm.entry)):
        setattr(norm.module, attribute, record.eps)
    if momentum and isinstance(vars(norm.module).get("momentum", ""), (int, float, type(None))):
        vars(norm.module)["momentum"] = record.momentum
    if record.recalibrated:
        history.mark_recalibrated(norm.module)


def same_structure(model: nn.Module, manifest: Manifest) -> bool:
    """Return True if the model has the manifest's edits, and its norms the same settings."""
    manifest = _under_own_paths(model, manifest)
    for norm, record in _recorded_norms(model, manifest):
        same_kind = norm.entry.kind == record.kind and classes.groups_of(norm.module, norm.entry) == record.groups
        if not (same_kind or record.kind == "unknown") or record.eps not in (None, norm.eps):
            return False
    return Counter(history.all_edits(model)) == Counter(manifest.edits)


def _under_own_paths(model: nn.Module, manifest: Manifest) -> Manifest:
    """Return the manifest with the model's layer paths. Either network may sit inside a wrapper."""
    names = {record.name for record in manifest.norms} | {edit.layer for edit in manifest.edits}
    paths = {path for path, _ in walk(model)}
    if names <= paths:
        return manifest
    bare = {name: unwrapped(name) for name in names}
    fitting = [choice for choice in _relocations(bare, paths) if paths.issuperset(choice.values())]
    if len(fitting) != 1 and bare not in fitting:
        return manifest
    own = bare if bare in fitting else fitting[0]
    return replace(
        manifest,
        norms=tuple(replace(record, name=own[record.name]) for record in manifest.norms),
        edits=tuple(replace(edit, layer=own[edit.layer]) for edit in manifest.edits),
    )


def _relocations(names: dict[str, str], paths: set[str]) -> Iterator[dict[str, str]]:
    """Yield ways to rename the layers: into each module of the model, and then without each shared prefix."""
    for path in sorted(paths):
        yield {name: join(path, short) for name, short in names.items()}
    for outer in accumulate(f"{part}." for part in min(names.values()).split(".")[:-1]):
        if all(short.startswith(outer) for short in names.values()):
            yield {name: short.removeprefix(outer) for name, short in names.items()}


def _step(changes: Transaction, model: nn.Module, name: str, module: nn.Module, edit: Edit) -> nn.Module:
    if edit.op == "add_bias" and isinstance(module, LINEAR_LAYERS):
        if module.bias is None:
            add_bias(module)
        return module
    if edit.op == "out_of_place" and hasattr(module, "inplace"):
        switch_off(module)
        return module
    if edit.op == "fold_affine":  # It changed only values, and those are loaded.
        history.add_edit(module, edit)
        return module
    entry = catalog.lookup(module)
    if entry is None or not (entry.trusted and can_edit(entry.kind, edit)) or module is unwrap(model):
        raise CheckpointError(
            f"the checkpoint's {edit.op} cannot be replayed on {name}, a {type(module).__name__}; "
            f"{_REMEDY}, and call nt.register first for your own norm classes"
        )
    return apply_edit(changes, Norm((name,), module, entry), edit)
