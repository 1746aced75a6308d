"""Find the weights file that a path, folder or hub id means."""

import os
import re
from pathlib import Path

from normtools.errors import CheckpointError, brief, some
from normtools.formats.config import CONFIG, PROCESSOR_CONFIG
from normtools.formats.tensors import read_index

WEIGHTS = "model.safetensors"
_STANDARD_NAMES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".json")
_HUB_ID = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")

Source = str | os.PathLike[str]


def locate(source: Source) -> Path | None:
    """The weights file or shard index. None for a bare name, which only timm can resolve."""
    text = os.fspath(source).removeprefix("local-dir:")
    path = Path(text).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.is_file():
        return path
    if isinstance(source, str) and not text.lower().endswith(_SUFFIXES):
        if match := _HUB_ID.fullmatch(text):
            return _download(match[1], match[2])
        if re.fullmatch(r"\w[\w.-]*", text):
            return None
    raise CheckpointError(f"{text} does not exist; give a checkpoint file, a model folder, a hub id or a timm name")


def _in_folder(folder: Path) -> Path:
    for name in _STANDARD_NAMES:
        if (folder / name).is_file():
            return folder / name
    files = sorted(p for p in folder.iterdir() if p.suffix.lower() in _SUFFIXES and not p.name.startswith("."))
    found = [p for p in files if p.name.endswith(".index.json")] or [p for p in files if p.suffix != ".json"]
    if len(found) == 1:
        return found[0]
    if found:
        raise CheckpointError(f"{folder} holds several checkpoints ({some([p.name for p in found])}); name one")
    raise CheckpointError(f"{folder} holds no checkpoint such as {WEIGHTS}; name the file or its folder")


def _download(repo: str, revision: str | None) -> Path:
    """Fetch configs and one set of weights, and never a repository's code."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repo, name, revision=revision))
        except EntryNotFoundError:
            return None
        except Exception as error:  # The client's network errors share no base class.
            raise CheckpointError(
                f"{repo} is not a local path, and the hub did not provide it ({brief(error)}); "
                "check the name, your connection and your access"
            ) from None

    weights = next(filter(None, map(fetch, _STANDARD_NAMES)), None)
    if weights is None:
        raise CheckpointError(
            f"{repo} is not a local path, and no weights were found on the hub; check the name and your connection"
        )
    if (config := fetch(CONFIG)) and b"model_type" in config.read_bytes():
        fetch(PROCESSOR_CONFIG)
    if weights.suffix == ".json":
        read_index(weights, fetch)
    return weights
