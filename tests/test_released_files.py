"""Files that earlier releases wrote still open. The fixtures must never be regenerated."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import normtools as nt
from fixtures.network import build, build_v3
from support import outputs

FIXTURES = Path(__file__).parent / "fixtures"


def manifest(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["normtools"])


def test_manifest_version_1_still_opens():
    """The fixtures hold every kind of edit, and must never be regenerated."""
    model, expected = (
        nt.load(FIXTURES / "v1.safetensors", model=build()),
        load_file(FIXTURES / "v1-expected.safetensors"),
    )
    torch.testing.assert_close(outputs(model, expected["x"]), expected["y"], atol=1e-4, rtol=1e-4)
    assert nt.apply(model, FIXTURES / "v1-statistics.safetensors").same_weights
    assert [layer.kind for layer in nt.inspect(FIXTURES / "v1.safetensors").layers] == [
        layer.kind for layer in nt.inspect(model).layers
    ]


def test_manifest_version_3_still_opens():
    """Its layer norms were folded, swapped for both kinds of RMSNorm, and given fixed statistics."""
    model, expected = (
        nt.load(FIXTURES / "v3.safetensors", model=build_v3()),
        load_file(FIXTURES / "v3-expected.safetensors"),
    )
    torch.testing.assert_close(outputs(model, expected["x"]), expected["y"], atol=1e-4, rtol=1e-4)
    assert [layer.kind for layer in nt.inspect(FIXTURES / "v3.safetensors").layers] == ["rms", "rms", "batch", "layer"]
    pickled = torch.load(FIXTURES / "pickled-v3.pt", weights_only=False)
    torch.testing.assert_close(outputs(pickled, expected["x"]), expected["y"], atol=1e-4, rtol=1e-4)
    rebuilt = nt.load(FIXTURES / "pickled-v3.pt", model=build_v3())
    torch.testing.assert_close(rebuilt.state_dict(), model.state_dict())


@pytest.mark.parametrize("release", ["b7531d9", "35a362a"])
def test_pickled_models_still_open(release):
    """Each fixture holds every layer class of ours, and the attributes that its release left on modules."""
    path = FIXTURES / f"pickled-{release}.pt"
    held = torch.load(path, weights_only=False)
    for name, expected in zip(("loaded", "edited"), held["y"], strict=True):
        torch.testing.assert_close(outputs(held[name], held["x"]), expected, atol=1e-4, rtol=1e-4)
        without_unpickling = nt.inspect(path, weights=name)
        assert [x.kind for x in without_unpickling.layers] == [x.kind for x in nt.inspect(held[name]).layers]
    rebuilt = nt.load(path, weights="loaded", model=build())
    torch.testing.assert_close(outputs(rebuilt, held["x"]), held["y"][0], atol=1e-4, rtol=1e-4)
    nt.save(held["loaded"], "again.safetensors")
    old_edits = manifest(FIXTURES / "v1.safetensors")["edits"]
    assert manifest("again.safetensors")["edits"] == [edit | {"drop_bias": False} for edit in old_edits]
    assert [layer.after for layer in nt.unfreeze(held["edited"]).layers] == ["BatchNormAct2d"]


@pytest.mark.parametrize("name", ["pickled-described-b7531d9.pt", "pickled-35a362a.pt"])
def test_a_pickled_model_keeps_what_its_checkpoint_said_about_it(name):
    held = torch.load(FIXTURES / name, weights_only=False)
    nt.save(held["loaded"] if isinstance(held, dict) else held, "again.safetensors")
    saved = manifest("again.safetensors")
    assert saved["labels"] == list("abcd") and saved["preprocessing"]["std"] == [0.25] * 4


def test_a_pickled_model_keeps_its_record_of_recalibration():
    model = torch.load(FIXTURES / "pickled-35a362a.pt", weights_only=False)["edited"]
    assert nt.inspect(model).layers[8].recalibrated
    assert nt.statistics(model).values["8"] == 16 * 6 * 6


@pytest.mark.parametrize("folder", ["transformers-35a362a", "transformers-saved-35a362a"])
def test_edited_transformers_folders_still_open(folder):
    """save_pretrained wrote the first, which has its edits only in config.json. nt.save wrote the second."""
    model, expected = nt.load(FIXTURES / folder), load_file(FIXTURES / "transformers-expected.safetensors")
    torch.testing.assert_close(outputs(model, expected["x"]).logits, expected["y"], atol=1e-4, rtol=1e-4)
    for subject in (model, FIXTURES / folder):
        assert [layer.kind for layer in nt.inspect(subject).layers] == ["group", "frozen_batch", "batch"]
