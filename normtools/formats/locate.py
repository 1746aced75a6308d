"""Find the weights file that a path, folder or hub id means."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from normtools.errors import CheckpointError, brief, some, warn
from normtools.formats.config import COMBINED_CONFIG, CONFIG, GENERATION_CONFIG, PROCESSOR_CONFIG
from normtools.formats.safetensors_file import read_index

WEIGHTS = "model.safetensors"
STANDARD_NAMES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".json")
_OTHER_SUFFIXES = (".onnx", ".pt2", ".zip", ".nemo", ".pkl", ".gz", ".tgz")
_HUB_ID = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")

Source = str | os.PathLike[str]


def locate(source: Source) -> Path | None:
    """Return the weights file or shard index, or None for a bare name, which only timm can resolve."""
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
    """Return True if an output path is an existing folder or ends in a slash."""
    return Path(path).expanduser().is_dir() or os.fspath(path).endswith(("/", os.sep))


def require_not_outranked(folder: Path, name: str) -> None:
    """Raise CheckpointError if the folder holds weights that loaders would prefer to a file of this name."""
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
    """Fetch the configs and one set of weights from the hub, and return the weights file or shard index.

    snapshot_download would fetch every format that matches, and it draws progress bars even for a cached model.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    unreachable = []

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repo, file, revision=revision))
        except LocalEntryNotFoundError:
            if try_to_load_from_cache(repo, file, revision=revision) is None:  # Else it is known to be absent.
                unreachable.append(file)
        except EntryNotFoundError:
            pass
        except Exception as error:  # The client's network errors share no base class.
            raise CheckpointError(
                f"{repo} is not a local path, and the hub did not provide it ({brief(error)}); "
                "check the name, your connection and your access"
            ) from None
        return None

    def first_of(files: Sequence[str]) -> Path:
        unreachable.clear()
        if found := next(filter(None, map(fetch, files)), None):
            return found
        if unreachable:
            problem = "the hub could not be reached, nor is it in the cache; check the connection and HF_HUB_OFFLINE"
        else:
            problem = f"the hub has no {files[0]} for it; check the name"
        raise CheckpointError(f"{repo} is not a local path, and {problem}")

    weights = first_of(STANDARD_NAMES)
    if weights.suffix == ".json":
        read_index(weights, lambda shard: first_of([shard]))
    unreachable.clear()
    config = fetch(CONFIG)
    optional = (COMBINED_CONFIG, PROCESSOR_CONFIG, GENERATION_CONFIG)
    if config and b"model_type" in config.read_bytes() and any(list(map(fetch, optional))):
        unreachable.clear()
    if unreachable:
        warn(f"the hub could not be reached, and {some(unreachable)} of {repo} is not in the cache, if it has one")
    return weights
