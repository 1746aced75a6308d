"""Find the weights file that a path, folder or hub id means."""

import os
import re
from pathlib import Path

from normtools.errors import CheckpointError, brief, some, warn
from normtools.formats.config import COMBINED_CONFIG, CONFIG, PROCESSOR_CONFIG
from normtools.formats.tensors import read_index

WEIGHTS = "model.safetensors"
STANDARD_NAMES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".json")
_OTHER_SUFFIXES = (".onnx", ".pt2")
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
    if isinstance(source, str) and not text.lower().endswith(_SUFFIXES + _OTHER_SUFFIXES):
        if match := _HUB_ID.fullmatch(text):
            return _download(match[1], match[2])
        if re.fullmatch(r"\w[\w.-]*", text):
            return None
    raise CheckpointError(f"{text} does not exist; give a checkpoint file, a model folder, a hub id or a timm name")


def names_a_folder(path: Source) -> bool:
    """For an output."""
    return Path(path).expanduser().is_dir() or os.fspath(path).endswith(("/", os.sep))


def require_not_outranked(folder: Path, name: str) -> None:
    """Before weights are written to a folder under this name."""
    preferred = STANDARD_NAMES[: STANDARD_NAMES.index(name)] if name in STANDARD_NAMES else ()
    if older := [other for other in preferred if (folder / other).is_file()]:
        raise CheckpointError(
            f"{folder} holds {older[0]}, which loaders would take instead of {name}; remove it, or name another folder"
        )


def _in_folder(folder: Path) -> Path:
    for name in STANDARD_NAMES:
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
    hub = _Repository(repo, revision)
    weights = next(filter(None, map(hub.fetch, STANDARD_NAMES)), None)
    if weights is None:
        raise hub.failure("no weights were found on the hub; check the name")
    hub.unreachable.clear()
    config = hub.fetch(CONFIG)
    if config and b"model_type" in config.read_bytes() and any([*map(hub.fetch, (COMBINED_CONFIG, PROCESSOR_CONFIG))]):
        hub.unreachable.clear()
    if hub.unreachable:
        warn(f"the hub could not be reached, and {some(hub.unreachable)} of {repo} is not in the cache, if it has one")
    if weights.suffix == ".json":
        read_index(weights, hub.require)
    return weights


class _Repository:
    """Tells a file that the hub does not have from one that it could not be asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self.unreachable: list[str] = []

    def fetch(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self._name, file, revision=self._revision))
        except LocalEntryNotFoundError:
            if try_to_load_from_cache(self._name, file, revision=self._revision) is None:  # Else known to be absent.
                self.unreachable.append(file)
            return None
        except EntryNotFoundError:
            return None
        except Exception as error:  # The client's network errors share no base class.
            raise CheckpointError(
                f"{self._name} is not a local path, and the hub did not provide it ({brief(error)}); "
                "check the name, your connection and your access"
            ) from None

    def require(self, file: str) -> None:
        self.unreachable.clear()
        if self.fetch(file) is None:
            raise self.failure(f"it lacks the shard {file}; ask its owner")

    def failure(self, otherwise: str) -> CheckpointError:
        outage = "the hub could not be reached, nor is the model in its cache; check the connection and HF_HUB_OFFLINE"
        return CheckpointError(f"{self._name} is not a local path, and {outage if self.unreachable else otherwise}")
