"""Make running statistics travel with a PEFT adapter.

PEFT saves only the adapter's own tensors. But it loads whatever its file holds, so the statistics are added to that.
"""

import copy
import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from normtools.formats.atomic import atomic
from normtools.layers.catalog import statistics_keys
from normtools.layers.walk import derives_from

_PREFIX = "base_model.model."
State = dict[str, torch.Tensor]


def keep_statistics_in_adapters(model: nn.Module) -> None:
    """Make `save_pretrained` store the model's present statistics with the adapters that are active now."""
    for module in model.modules():
        if derives_from(module, "PeftModel") or vars(module).get("_hf_peft_config_loaded"):
            save = vars(module).setdefault("save_pretrained", _Save(module, {}))
            if isinstance(save, _Save):
                save.remember()


class _Save:
    """Stands in for one model's `save_pretrained`. It remembers the statistics of each adapter."""

    def __init__(self, model: Any, by_adapter: dict[str, State]) -> None:
        self._model, self._by_adapter = model, by_adapter

    def remember(self) -> State:
        active, statistics = self._model.active_adapters, _statistics(self._model)
        self._by_adapter |= dict.fromkeys(active() if callable(active) else active, statistics)
        return statistics

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, original = self._model, type(self._model).save_pretrained
        result = original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        names = given.get("selected_adapters") or getattr(model, "peft_config", ())
        if names and given.get("is_main_process", True):
            folder, current = Path(given["save_directory"]), self.remember()
            for name in names:
                if name != "default" and (folder / name).is_dir():
                    _add(self._by_adapter.get(name, current), folder / name)
                else:  # transformers' own method saves just the active adapter, whatever its name.
                    _add(self._by_adapter.get(name, current) if derives_from(model, "PeftModel") else current, folder)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Save":
        return _Save(copy.deepcopy(self._model, memo), dict(self._by_adapter))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._model).save_pretrained, self._model)  # A pickle must not need normtools.


def _statistics(model: nn.Module) -> State:
    state = model.state_dict()
    statistics = statistics_keys(model, state)
    return {
        key if key.startswith(_PREFIX) else _PREFIX + key: tensor.detach().to("cpu", copy=True)
        for key, tensor in state.items()
        # PEFT saves the copies in `modules_to_save` itself.
        if key in statistics and not {"modules_to_save", "original_module"} & set(key.split("."))
    }


def _add(statistics: State, folder: Path) -> None:
    if (file := folder / "adapter_model.safetensors").is_file():
        with atomic(file) as scratch:
            save_file(load_file(file) | statistics, scratch, {"format": "pt"})
    if (file := folder / "adapter_model.bin").is_file():
        with atomic(file) as scratch:
            torch.save(torch.load(file, weights_only=True) | statistics, scratch)
