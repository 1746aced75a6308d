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
from normtools.formats.keys import STATISTICS

_PREFIX = "base_model.model."


def keep_statistics_in_adapters(model: nn.Module) -> None:
    for module in model.modules():
        is_peft = any(cls.__name__ == "PeftModel" for cls in type(module).__mro__)
        if (is_peft or vars(module).get("_hf_peft_config_loaded")) and "save_pretrained" not in vars(module):
            vars(module)["save_pretrained"] = _Save(module)


class _Save:
    """Stands in for one model's `save_pretrained`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, original = self._model, type(self._model).save_pretrained
        result = original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        if given.get("is_main_process", True):
            folder = Path(given["save_directory"])
            for name in given.get("selected_adapters") or model.peft_config:
                _add_statistics(model, folder / name if name != "default" and (folder / name).is_dir() else folder)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Save":
        return _Save(copy.deepcopy(self._model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._model).save_pretrained, self._model)  # A pickle must not need normtools.


def _add_statistics(model: nn.Module, folder: Path) -> None:
    statistics = {
        key if key.startswith(_PREFIX) else _PREFIX + key: tensor.detach().to("cpu", copy=True)
        for key, tensor in model.state_dict().items()
        # PEFT saves the copies in `modules_to_save` itself.
        if key.endswith(STATISTICS) and not {"modules_to_save", "original_module"} & set(key.split("."))
    }
    if (file := folder / "adapter_model.safetensors").is_file():
        with atomic(file) as scratch:
            save_file(load_file(file) | statistics, scratch, {"format": "pt"})
    if (file := folder / "adapter_model.bin").is_file():
        with atomic(file) as scratch:
            torch.save(torch.load(file, weights_only=True) | statistics, scratch)
