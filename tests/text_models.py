"""A tiny text model with a tokenizer."""

from pathlib import Path

WORDS = ["<pad>", "</s>", "<unk>", "the", "cat", "sat", "on", "a", "mat", "café"]


def tiny_t5(folder):
    """Return a T5 in which "mat" is large, and save it with its tokenizer. Also write sentences.txt."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=6)
    tokenizer.save_pretrained(folder)
    config = transformers.T5Config(
        vocab_size=len(WORDS), d_model=12, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.shared.weight.data[WORDS.index("mat"), 0] = 900
    model.save_pretrained(folder)
    Path("sentences.txt").write_bytes("\ufeffthe cat sat\r\n\r\ncafé on a mat sat the cat\r\n".encode())
    return model
