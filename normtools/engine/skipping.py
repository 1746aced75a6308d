"""Say why a pass did not measure some layers."""

from collections.abc import Sequence

from normtools.engine.engine import Engine
from normtools.engine.hidden_reads import with_effect
from normtools.engine.sites import Sites
from normtools.reports.base import Skipped, label

_READ_ELSEWHERE = "its buffers are read by other code than the layer or batch_norm, so their input is unknown"
_OTHER_NAMES = "batch_norm uses it, but it is not named running_mean; give its name to nt.register as statistics="


def skipped_layers(engine: Engine, sites: Sites, layers: Sequence[int]) -> list[Skipped]:
    """Return the reason for each of these layers. One counts as unreached only if its statistics change no output."""
    runner, example = engine.runner, engine.example
    idle = [sites.norms[layer] for layer in layers if sites.owner(layer) == layer and layer not in sites.unmeasured]
    found = with_effect(runner.model, lambda: runner(example), idle) if example else []
    read = engine.communicator.union(norm.name for norm in found)

    def skipped(layer: int) -> Skipped:
        name, owner = sites.norms[layer].name, sites.norms[sites.owner(layer)].name
        if owner != name:
            return Skipped(name, f"it shares the statistics of {label(owner)}", "shared")
        if layer in sites.unmeasured or name in read:
            return Skipped(name, sites.unmeasured.get(layer, _READ_ELSEWHERE))
        return Skipped(name, "not reached by the data in eval mode", "unreached")

    return [*map(skipped, layers), *(Skipped(name, _OTHER_NAMES) for name in sorted(sites.unknown))]
