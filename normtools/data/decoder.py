"""Give the decoder of a transformers encoder-decoder model an input, where a batch has none."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from normtools.layers.walk import is_transformers, unwrap

_OWN_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")


def with_decoder_input(model: nn.Module, inputs: Any, labels: object) -> tuple[dict[str, Any], str] | None:
    """Return the inputs with `decoder_input_ids` added, and a note that says what those are.

    Returns None if the batch has a decoder input already, or the model declares no start token.
    """
    core: Any = unwrap(model)
    if not (is_transformers(core) and core.config.is_encoder_decoder):
        return None
    start = getattr(core.config, "decoder_start_token_id", None)
    named = {core.main_input_name: inputs} if isinstance(inputs, Tensor) else inputs
    if start is None or not isinstance(named, Mapping) or any(key in named for key in _OWN_INPUTS):
        return None
    main, added = named.get(core.main_input_name), {}
    if not isinstance(main, Tensor):
        return None
    if isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point():
        tokens, what = labels, "and then the labels"
    elif core.main_input_name == "input_ids":
        tokens, what = main, "and then the encoder's tokens"
        added = {"decoder_attention_mask": named["attention_mask"]} if "attention_mask" in named else {}
    else:
        tokens, what = main.new_zeros(len(main), 1), "alone"
    shifted = tokens.long().roll(1, dims=1)
    shifted[:, 0] = start
    shifted[shifted < 0] = getattr(core.config, "pad_token_id", None) or 0  # Labels mark padding with -100.
    note = f"The decoder got its start token {what}. To choose its input, put decoder_input_ids in the data."
    return {**added, **named, "decoder_input_ids": shifted}, note
