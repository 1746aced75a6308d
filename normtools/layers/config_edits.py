"""Keep a transformers model's edits in its config, which every Trainer checkpoint includes."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from normtools.formats.manifest import KEY, Manifest, version_for
from normtools.layers.history import all_edits
from normtools.layers.records import record
from normtools.layers.walk import is_transformers, norms, unwrap

# from_pretrained would build BatchNorm again, without statistics. It alone reads `fusion_config`, and it raises an
# error that quotes any key that it does not know.
_GUARD, _MESSAGE = "fusion_config", "this model's norm layers were replaced, so open it with normtools.load"


def note_edits(model: nn.Module) -> None:
    """Inside a transaction, after any edit."""
    model = unwrap(model)
    if not is_transformers(model):
        for child in model.children():
            note_edits(child)
        return
    old: Any = model.config
    edits = all_edits(model)
    records = tuple(replace(record(norm), recalibrated=None) for norm in norms(model)) if edits else ()
    settings = with_edits(vars(old), Manifest(version_for(edits), norms=records, edits=edits))
    if all(settings.get(name) == vars(old).get(name) for name in (KEY, _GUARD)):
        return
    new = copy.copy(old)  # Another model may have been built from the same config.
    vars(new).clear()
    vars(new).update(settings)
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new


def with_edits(config: dict[str, Any], manifest: Manifest | None) -> dict[str, Any]:
    """A config's settings with these edits in place of any others."""
    settings = {name: value for name, value in config.items() if name != KEY}
    if isinstance(fusions := settings.get(_GUARD), dict) and _MESSAGE in fusions:
        del settings[_GUARD]
        if others := {name: value for name, value in fusions.items() if name != _MESSAGE}:
            settings[_GUARD] = others
    if manifest and manifest.edits:
        settings[KEY] = Manifest(manifest.version, norms=manifest.norms, edits=manifest.edits).dumps()
        if manifest.changes_tensors:
            settings[_GUARD] = (settings.get(_GUARD) or {}) | {_MESSAGE: True}
    return settings
