"""Progress bars, on stderr and only on request."""

from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the call.


def progress_bar(enabled: bool, description: str, total: int | None) -> "tqdm[Any]":
    layout = (
        "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else "{desc}: {n:.0f} samples, {elapsed}"
    )
    return _Bar(desc=description, total=total, disable=not enabled, leave=False, bar_format=layout)
