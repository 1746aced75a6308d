"""What the monitoring callbacks of all trainers share."""

from torch import nn

from normtools.errors import warn
from normtools.layers.walk import Patterns
from normtools.reports.base import label
from normtools.reports.monitoring import MonitorReport
from normtools.training.monitoring import Monitor, monitor


class RunMonitor:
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
        """Return the worst layer's measures. With `tell`, each kind of finding is also a warning, once."""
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
        messages += [(s.code, f"{s.name}: {s.reason}") for s in report.skipped if s.code == "unseen"]
        for code, message in messages:
            if code not in self._told:
                self._told.add(code)
                warn(f"[{code}] {message}")
