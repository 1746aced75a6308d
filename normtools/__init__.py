"""Inspect, recalibrate and replace the normalisation layers of PyTorch models.

Only the names in `__all__` are public. They load on first use, so importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from normtools._version import __version__
from normtools.errors import (
    ArgumentError,
    CheckpointError,
    DataError,
    DistributedError,
    ModelError,
    NormToolsError,
    NormToolsWarning,
)

if TYPE_CHECKING:
    from normtools.calibration.recalibration import recalibrate
    from normtools.checkpoints.applying import apply
    from normtools.checkpoints.loading import load
    from normtools.checkpoints.running_statistics import RunningStatistics, statistics
    from normtools.checkpoints.saving import save
    from normtools.data.array_set import arrays
    from normtools.data.image_set import images
    from normtools.data.text_set import texts
    from normtools.inspection.diffing import diff
    from normtools.inspection.drifting import drift
    from normtools.inspection.inspecting import inspect
    from normtools.layers.catalog import register
    from normtools.reports.calibration import ApplyReport, CalibrationReport
    from normtools.reports.diagnosis import DiffReport, DriftReport
    from normtools.reports.inspection import InspectionReport
    from normtools.reports.monitoring import MonitorReport
    from normtools.reports.saving import SaveReport
    from normtools.reports.surgery import SurgeryReport
    from normtools.surgery.folding import fold
    from normtools.surgery.freezing import freeze, sync, unfreeze, unsync
    from normtools.surgery.swapping import swap
    from normtools.training.monitoring import Monitor, monitor

_EXPORTS = {
    "calibration.recalibration": ("recalibrate",),
    "inspection.diffing": ("diff",),
    "inspection.inspecting": ("inspect",),
    "checkpoints.loading": ("load",),
    "checkpoints.saving": ("save",),
    "checkpoints.applying": ("apply",),
    "checkpoints.running_statistics": ("RunningStatistics", "statistics"),
    "data.array_set": ("arrays",),
    "data.image_set": ("images",),
    "data.text_set": ("texts",),
    "inspection.drifting": ("drift",),
    "layers.catalog": ("register",),
    "reports.calibration": ("ApplyReport", "CalibrationReport"),
    "reports.diagnosis": ("DiffReport", "DriftReport"),
    "reports.inspection": ("InspectionReport",),
    "reports.monitoring": ("MonitorReport",),
    "reports.saving": ("SaveReport",),
    "reports.surgery": ("SurgeryReport",),
    "surgery.freezing": ("freeze", "sync", "unfreeze", "unsync"),
    "surgery.folding": ("fold",),
    "surgery.swapping": ("swap",),
    "training.monitoring": ("Monitor", "monitor"),
}

__all__ = [
    "ApplyReport", "ArgumentError", "CalibrationReport", "CheckpointError", "DataError", "DiffReport",
    "DistributedError", "DriftReport", "InspectionReport", "ModelError", "Monitor", "MonitorReport", "NormToolsError",
    "NormToolsWarning", "RunningStatistics", "SaveReport", "SurgeryReport", "__version__", "apply", "arrays", "diff",
    "drift", "fold", "freeze", "images", "inspect", "load", "monitor", "recalibrate", "register", "save", "statistics",
    "swap", "sync", "texts", "unfreeze", "unsync",
]  # fmt: skip

if not TYPE_CHECKING:  # Hidden, so that type checkers still report a misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
