"""Keep a transformers model's edits in its config, which every Trainer checkpoint includes."""

import copy
import sys
from dataclasses import replace
from typing import Any

from torch import nn

from normtools.formats.manifest import KEY, Manifest
from normtools.layers.history import all_edits
from normtools.layers.records import record
from normtools.layers.versions import require_supported_transformers
from normtools.layers.walk import live_modules, norms, unwrap

# from_pretrained would build BatchNorm again, without statistics. It alone reads `fusion_config`, and it raises an
# error that quotes any key that it does not know.
_GUARD, _MESSAGE = "fusion_config", "this model's norm layers were replaced, so open it with normtools.load"


def note_edits(model: nn.Module) -> None:
    """Write the edits into the config of each transformers model in or around this one. Call it last in an edit."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not Manifest(1, edits=all_edits(model)).changes_tensors:
        return
    parts, core = set(model.modules()), unwrap(model)
    # A class of the user's own may make the edits in its constructor, and then needs no help.
    known = (
        each for each in live_modules(library.PreTrainedModel) if type(each).__module__.startswith("transformers.")
    )
    owners = [each for each in known if "_modules" in vars(each) and (each in parts or core in each.modules())]
    inner = {module for owner in owners for module in owner.modules() if module is not owner}
    for owner in owners:
        if owner not in inner:
            _note(owner)


def _note(model: nn.Module) -> None:
    require_supported_transformers()
    old: Any = model.config
    edits = all_edits(model)
    records = tuple(replace(record(norm), recalibrated=None) for norm in norms(model))
    settings = with_edits(vars(old), Manifest(norms=records, edits=edits))
    if all(settings.get(name) == vars(old).get(name) for name in (KEY, _GUARD)):
        return
    new = copy.copy(old)  # Another model may have been built from the same config.
    vars(new).clear()
    vars(new).update(settings)
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new


def with_edits(config: dict[str, Any], manifest: Manifest | None) -> dict[str, Any]:
    """Return a config's settings with the manifest's edits in place of any others."""
    settings = {name: value for name, value in config.items() if name != KEY}
    if isinstance(fusions := settings.get(_GUARD), dict) and _MESSAGE in fusions:
        del settings[_GUARD]
        if others := {name: value for name, value in fusions.items() if name != _MESSAGE}:
            settings[_GUARD] = others
    # Other edits would outlive a plain from_pretrained, which undoes them, and no key would show that.
    if manifest and manifest.changes_tensors:
        settings[KEY] = Manifest(manifest.version, norms=manifest.norms, edits=manifest.edits).dumps()
        settings[_GUARD] = (settings.get(_GUARD) or {}) | {_MESSAGE: True}
    return settings
