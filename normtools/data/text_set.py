"""Datasets from a text file, for a model that takes tokens."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from normtools.data.samples import BATCH_SIZE, Samples, require_positive, shard_of, shuffled
from normtools.errors import DataError, brief, count
from normtools.formats.locate import Source
from normtools.layers.walk import is_transformers, unwrap

_NAME_ONE = "name its folder or hub id with --tokenizer (tokenizer= in Python), or save token ids in an .npz"


def texts(
    path: Source,
    model: nn.Module,
    *,
    tokenizer: Source | None = None,
    max_samples: int | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    shard: tuple[int, int] = (0, 1),
) -> "TextSet":
    """Open a UTF-8 file with one text on each line as a Dataset of tokens, for a transformers model.

    Blank lines are skipped, and texts are cut to the model's length. The other options are those of `images`.

    Args:
        tokenizer: The folder or hub id of the model's tokenizer. A model from `from_pretrained` names its own.

    Example:
        >>> data = nt.texts("sentences.txt", text_model, tokenizer="tokenizer")
    """
    require_positive("max_samples", max_samples)
    core: Any = unwrap(model)
    if not is_transformers(core) or core.main_input_name != "input_ids":
        raise DataError(f"{type(core).__name__} is not a text model of transformers; save its inputs in an .npz")
    file = Path(path).expanduser()
    lines = _read_lines(file)
    chosen = shuffled(len(lines), seed)[:max_samples]
    name, vocabulary = os.fspath(tokenizer or core.name_or_path), core.get_input_embeddings().num_embeddings
    tokenize = load_tokenizer(name, vocabulary)
    limit = min(tokenize.model_max_length, getattr(core.config, "max_position_embeddings", None) or 2**31)
    rows = [tokenize(lines[index], truncation=True, max_length=limit)["input_ids"] for index in shard_of(chosen, shard)]
    if any(token >= vocabulary for row in rows for token in row):
        raise DataError(f"the tokenizer in {name} gives ids beyond the model's {vocabulary:,} tokens; {_NAME_ONE}")
    dataset = TextSet(rows, tokenize.pad_token_id or 0, seed, batch_size)
    dataset.identities = {lines[index] for index in chosen}
    dataset.label_problem = f"{file} has no labels; save token ids and labels in an .npz"
    if cut := sum(len(row) == limit for row in rows):
        dataset._notes.append(
            f"{count(cut, 'text')} of {file.name} reached the limit of {limit} tokens and ended there."
        )
    return dataset


def _read_lines(file: Path) -> list[str]:
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise DataError(f"cannot read {file} ({brief(error)}); check the path, and save it as UTF-8") from None
    if not lines:
        raise DataError(f"{file} is empty; write one text on each line")
    return lines


def load_tokenizer(name: str, vocabulary: int) -> Any:
    """Return the tokenizer in a folder or hub repository, for a model with so many tokens."""
    import transformers

    if not name:
        raise DataError(f"the model does not say where its tokenizer is; {_NAME_ONE}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception as error:  # Its backends' errors share no base class.
        raise DataError(f"found no tokenizer in {name} ({brief(error)}); {_NAME_ONE}") from None
    # Given a config alone, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) < vocabulary / 2:
        raise DataError(f"found no tokenizer for the model's {vocabulary:,} tokens in {name}; {_NAME_ONE}")
    return tokenizer


class TextSet(Samples):
    """Tokenised texts. Each batch is padded on the right, to its longest text."""

    def __init__(self, rows: list[list[int]], padding: int, seed: int, batch_size: int) -> None:
        super().__init__(seed, batch_size)
        self._rows, self._padding = rows, padding

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self._rows[index], dtype=torch.long, device="cpu")

    def collate(self, items: list[Tensor]) -> dict[str, Tensor]:
        return {
            "input_ids": pad_sequence(items, batch_first=True, padding_value=self._padding),
            "attention_mask": pad_sequence([torch.ones_like(item) for item in items], batch_first=True),
        }
