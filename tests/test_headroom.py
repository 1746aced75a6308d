"""Headroom in fp16, against plain hooks and norms that really compute in fp16."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import normtools as nt
from support import cnn, pictures, unchanged
from text_models import tiny_t5


class HandRMS(nn.Module):
    def forward(self, x):
        return x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt()


def hooked(model, names, call):
    """Each named layer's largest input, by plain hooks."""
    seen = {name: [] for name in names}
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, own=own: own.append(x[0].abs().max().item()))
        for name, own in seen.items()
    ]
    with torch.no_grad():
        call()
    for hook in hooks:
        hook.remove()
    return pytest.approx({name: max(values) for name, values in seen.items()}, rel=1e-4)


def largest(report):
    return {layer.name: layer.largest_input for layer in report.layers}


def found(report, code="fp16-input-overflow"):
    return [finding.layer for finding in report.findings if finding.code == code]


def first_overflow(rows, centres):
    """Take a norm's steps in real fp16, and name the first whose result is infinite."""
    x = rows.half()
    centred = x - x.mean(-1, keepdim=True) if centres else x
    steps = {"input": x, "square": centred * centred, "uncentred-square": x * x, "sum": (centred * centred).sum(-1)}
    return next((name for name, values in steps.items() if not values.isfinite().all()), None)


@pytest.mark.parametrize(
    ("norm", "as_rows", "centres"),
    [
        (nn.LayerNorm(6), lambda x: x, True),
        (HandRMS(), lambda x: x, False),
        (nn.GroupNorm(2, 4), lambda x: x.reshape(3, 2, -1), True),
    ],
)
def test_it_overflows_where_real_fp16_does(norm, as_rows, centres):
    base, ways = torch.rand(3, 4, 6) * 2 - 1, set()
    for scale, shift in [(1, 0), (60, 0), (170, 0), (400, 0), (1, 250), (1, 260), (1e5, 0)]:
        x = base * scale + shift
        report = nt.inspect(nn.Sequential(norm), example=x)
        way = first_overflow(as_rows(x), centres)
        assert report.layers[0].overflow == way
        assert found(report) == list(report.keep_in_float32) == ([] if way in (None, "sum") else ["0"])
        assert found(report, "fp16-sum-overflow") == (["0"] if way == "sum" else [])
        ways.add(way)
    assert ways >= {None, "sum", "square", "input"} and ("uncentred-square" in ways) == centres
    edge = base * nt.inspect(norm, example=base).layers[0].headroom
    assert first_overflow(as_rows(edge * 0.99), centres) in (None, "sum")
    assert first_overflow(as_rows(edge * 1.01), centres) in ("square", "uncentred-square")


def test_the_listed_layers_in_float32_repair_a_half_precision_model():
    model = nn.Sequential(
        nn.Linear(8, 8), nn.ReLU(), HandRMS(), nn.Linear(8, 8), HandRMS(), nn.Linear(8, 8), HandRMS()
    ).eval()
    x = torch.randn(4, 8)
    model[0].weight.data *= 1e5
    model[3].weight.data *= 1e3
    report = nt.inspect(model, example=x * 3)
    assert report.keep_in_float32 == ("0", "1", "2", "4")
    assert report.to_text().count("[fp16-input-overflow]") == 2  # One paragraph for each way.

    def error(keep):
        y = x * 3
        for name, layer in model.named_children():
            dtype = torch.float32 if name in keep else torch.float16
            y = torch.func.functional_call(layer, {k: p.to(dtype) for k, p in layer.named_parameters()}, y.to(dtype))
        return (y - model(x * 3)).abs().max()

    assert error(report.keep_in_float32) < 0.02
    assert not any(error(set(report.keep_in_float32) - {name}) < 0.02 for name in report.keep_in_float32)


def test_stored_statistics_square_nothing():
    model, x = cnn().eval(), pictures(8) * 2000
    report = nt.inspect(model, example=x)
    assert largest(report) == hooked(model, largest(report), lambda: model(x))
    assert max(largest(report).values()) > 256 and model.half()(x.half()).isfinite().all()
    assert not found(report) and "Real inputs may be larger" in report.notes[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_all_the_data_counts_in_any_dtype(dtype):
    model, x = nn.Sequential(nn.Identity(), nn.LayerNorm(8)).to(dtype), torch.randn(70, 8)
    x[66, 2] = -1024
    with unchanged(model):
        report = nt.inspect(
            model, data=({"rows": part} for part in x.split(8)), forward=lambda m, b: m(b["rows"].to(dtype))
        )
    assert largest(report) == {"1": 1024} and found(report) == ["1"] and report.ok
    assert "70 samples" in report.notes[0]
    assert "5 samples" in nt.inspect(model, data=x, max_samples=5).notes[0]


def test_an_output_that_is_not_finite_names_the_first_norm_to_receive_such_values():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.LayerNorm(8), nn.Linear(8, 2))
    model[1].weight.data = torch.eye(8) * 6e4
    x = torch.randn(4, 8)
    assert nt.inspect(model, example=x).ok
    report = nt.inspect(model.half(), example=x)
    assert found(report, "non-finite-output") == ["2"] and not report.ok
    assert "<svg" in report.to_html()
    model.float()[4].bias.data[0] = torch.nan
    assert found(nt.inspect(model, example=x), "non-finite-output") == [None]
    model[4].bias.data[0] = -torch.inf  # A masked logit.
    assert nt.inspect(model, example=x).ok


def test_an_encoder_decoder_on_texts_and_token_ids(run):
    model = tiny_t5("t5")
    ids = torch.tensor([[3, 4, 5, 0, 0, 0], [9, 6, 7, 8, 5, 3]])
    np.savez("ids.npz", input_ids=ids, attention_mask=ids > 0)
    for data in ("sentences.txt", "ids.npz"):
        report = json.loads(run(f"inspect t5 --data {data} --json --html page.html --force").stdout)
        sizes = {layer["name"]: layer["largest_input"] for layer in report["layers"]}
        masks = {"attention_mask": ids > 0, "decoder_attention_mask": ids > 0}
        assert sizes == hooked(model, sizes, lambda masks=masks: model(ids, labels=ids, **masks))
        assert report["keep_in_float32"] == [name for name, size in sizes.items() if size > 256] != []
        assert any("then the encoder's tokens" in note for note in report["notes"])
        assert any("1 text" in note for note in report["notes"]) == (data == "sentences.txt")
    assert re.search("Headroom in fp16.*?encoder.final_layer_norm: -1.8", Path("page.html").read_text(encoding="utf-8"))
    assert "Real inputs may be larger" in " ".join(run("inspect t5 --deep").stdout.split())
    assert "checks for overflow" in run("inspect t5").stdout

    labels = torch.tensor([[4, -100], [8, 5]])
    for batch in ({"input_ids": ids, "labels": labels}, {"input_ids": ids, "decoder_input_ids": labels.clamp(min=0)}):
        report = nt.inspect(model, data=batch)
        assert largest(report) == hooked(model, sizes, lambda batch=batch: model(**batch))


def test_texts_that_cannot_be_tokenised_are_refused():
    model = tiny_t5("t5")
    model.config.save_pretrained("bare")
    Path("utf16.txt").write_text("the cat", encoding="utf-16")
    Path("blank.txt").write_text(" \n\n", encoding="utf-8")
    for file, network, tokenizer, message in [
        ("sentences.txt", model, None, "where its tokenizer is"),
        ("sentences.txt", cnn(), "t5", "not a text model"),
        ("utf16.txt", model, "t5", "save it as UTF-8"),
        ("blank.txt", model, "t5", "is empty"),
    ]:
        with pytest.raises(nt.DataError, match=message):
            nt.texts(file, network, tokenizer=tokenizer)
    for vocabulary, tokenizer, message in [(4, "t5", "ids beyond"), (1000, "bare", "found no tokenizer")]:
        model.set_input_embeddings(nn.Embedding(vocabulary, 12))
        with pytest.raises(nt.DataError, match=message):
            nt.texts("sentences.txt", model, tokenizer=tokenizer)


def test_a_speech_model_declares_its_input(run):
    import transformers

    sizes = {f"{part}_{key}": 2 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=9, num_mel_bins=5, d_model=12, max_source_positions=10, **sizes, **tokens
    )
    transformers.WhisperModel(config).save_pretrained("whisper")
    report = json.loads(run("inspect whisper --deep --json").stdout)
    assert {tuple(layer["input_shape"]) for layer in report["layers"]} == {(8, 10, 12), (8, 1, 12)}
    assert "start token alone" in report["notes"][1]
