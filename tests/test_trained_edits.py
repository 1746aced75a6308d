"""A swapped or folded model comes back from the user's own training, with normtools or without."""

import ast
import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from timm.layers import BatchNormAct2d
from torch import nn

import normtools as nt
from normtools.data.model_info import class_names
from support import cnn, outputs, pictures, randomised, tiny_timm, unchanged

STEPS = {
    "group": lambda model, x: nt.swap(model, groups=2, data=x, rebalance=True),
    "layer": lambda model, x: nt.swap(model, "layer", data=x),
    "rms": lambda model, x: nt.swap(model, "rms", example=x),
    "instance": lambda model, x: nt.swap(model, "instance", example=x, layers=["*1"]),
    "batch": lambda model, x: nt.swap(model, "batch", data=x),
    "freeze": lambda model, x: nt.freeze(model, parameters=True),
    "sync": lambda model, x: nt.sync(model),
    "fold": nt.fold,
}


def odd():
    shared = nn.BatchNorm2d(4, affine=False)
    return randomised(
        nn.Sequential(nn.Conv2d(3, 4, 1), shared, nn.Conv2d(4, 4, 1), shared, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    )


def fused():
    return randomised(nn.Sequential(nn.Conv2d(3, 8, 3, 2), BatchNormAct2d(8), nn.Conv2d(8, 4, 1), BatchNormAct2d(4)))


def edit_from(run, source):
    code, names = run(["recipe", source]).stdout, {}
    assert {n.module for n in ast.walk(ast.parse(code)) if isinstance(n, (ast.Import, ast.ImportFrom))} == {"torch"}
    exec(code, names)
    return names["edit"]


@pytest.mark.parametrize("build", [cnn, odd, fused])
@pytest.mark.parametrize("steps", ["group", "layer", "rms", "instance", "group batch", "freeze", "sync", "fold"])
def test_the_recipe_makes_the_same_model(build, steps, run):
    model, x = build(), pictures(10)
    for step in steps.split():
        STEPS[step](model, x)
    nt.save(model, "edited.safetensors")
    plain = edit_from(run, "edited.safetensors")(build())
    plain.load_state_dict(load_file("edited.safetensors"))
    assert not any("normtools" in type(module).__module__ for module in plain.modules())
    assert [p.requires_grad for p in plain.parameters()] == [p.requires_grad for p in model.parameters()]
    for training in (False, True):
        torch.testing.assert_close(plain.train(training)(x), model.train(training)(x))
    torch.testing.assert_close(plain.state_dict(), model.state_dict())


def test_names_stay_data_in_a_recipe(run):
    name = "a'\"\n); open('ran', 'w'); (\x1b\u202e{0}\\"

    def build():
        return nn.ModuleDict({name: nn.BatchNorm2d(4)})

    model = build()
    nt.swap(model)
    nt.save(model, "odd.safetensors")
    assert run("recipe odd.safetensors").stdout.replace("\n", "").isprintable()
    assert isinstance(edit_from(run, "odd.safetensors")(build())[name], nn.GroupNorm) and not Path("ran").exists()
    raw = Path("odd.safetensors").read_bytes()
    Path("odd.safetensors").write_bytes(raw.replace(b"GroupNorm", b"exit(123)"))
    assert "does not say" in run("recipe odd.safetensors", status=1).stderr


def test_a_file_without_edits_has_no_recipe(run):
    nt.save(cnn(), "plain.safetensors")
    torch.save(cnn().state_dict(), "bare.pt")
    for name in ("plain.safetensors", "bare.pt"):
        assert "no edits" in run(f"recipe {name}", status=1).stderr


@pytest.mark.parametrize("step", ["group", "rms", "fold"])
def test_edits_from_the_file_that_we_saved(step, run):
    model, x = tiny_timm(), pictures(10, 32)
    STEPS[step](model, x)
    nt.save(model, "edited.safetensors")
    model.reset_classifier(3)
    trained = nn.ModuleDict({"model": model})
    torch.save({"state_dict": trained.state_dict()}, "last.ckpt")
    with pytest.raises(nt.CheckpointError, match="--edits"):
        nt.load("last.ckpt", arch="test_resnet")
    assert torch.equal(nt.load("last.ckpt", edits="edited.safetensors")(x), outputs(model, x))
    around = nt.load("last.ckpt", model=nn.ModuleDict({"model": tiny_timm(num_classes=3)}), edits="edited.safetensors")
    assert torch.equal(outputs(around["model"], x), outputs(model, x))
    assert "batch" not in run("inspect last.ckpt --edits edited.safetensors --check").stdout
    with pytest.raises(nt.CheckpointError, match="records no edits"):
        nt.load("last.ckpt", arch="test_resnet", edits="last.ckpt")


def resnet(config=None):
    config = config or transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return randomised(transformers.ResNetForImageClassification(config)).eval()


@pytest.mark.parametrize("step", ["group", "fold"])
def test_edits_travel_in_a_trainers_checkpoints(step, run):
    model, x = resnet(), pictures(8, 32)
    STEPS[step](model, x)
    arguments = transformers.TrainingArguments(".", max_steps=2, save_steps=2, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=[{"pixel_values": each, "labels": 1} for each in x]).train()
    expected = outputs(model, x).logits
    assert torch.equal(nt.load("checkpoint-2")(x).logits, expected)
    assert torch.equal(nt.load("checkpoint-2", model=resnet())(x).logits, expected)
    plain = edit_from(run, "checkpoint-2")(resnet(transformers.AutoConfig.from_pretrained("checkpoint-2")))
    plain.load_state_dict(load_file("checkpoint-2/model.safetensors"))
    assert torch.equal(plain(x).logits, expected)
    assert [each.kind for each in nt.inspect("checkpoint-2").layers] == [each.kind for each in nt.inspect(model).layers]
    with pytest.warns(nt.NormToolsWarning, match="with normtools"):
        nt.save(nt.load("checkpoint-2"), "ours")
    for folder in ("checkpoint-2", "ours"):
        with pytest.raises(ValueError, match=r"normtools\.load"):
            transformers.AutoModelForImageClassification.from_pretrained(folder)


def test_freezing_leaves_the_config_alone():
    model = resnet()
    before = model.config.to_dict()
    nt.freeze(model)
    assert model.config.to_dict() == before


@pytest.mark.parametrize("part", ["resnet", "resnet.encoder"])
def test_edits_of_a_part_reach_the_whole_models_config(part):
    model, x = resnet(), pictures(2, 32)
    nt.swap(model.get_submodule(part))
    assert model.config is model.resnet.config
    model.save_pretrained("trained")
    assert torch.equal(nt.load("trained")(x).logits, model(x).logits)


def test_another_model_with_the_same_config_is_left_alone():
    model = resnet()
    twin, before = resnet(model.config), model.config.to_dict()
    with unchanged(model):
        nt.swap(model, dry_run=True)
    nt.swap(model)
    assert twin.config.to_dict() == before
    resnet(model.config).save_pretrained("unedited")
    assert "normtools" in json.loads(Path("unedited/config.json").read_text())
    assert {layer.kind for layer in nt.inspect(nt.load("unedited")).layers} == {"batch"}


def test_edits_bring_class_names_and_never_contradict_the_file():
    model = tiny_timm(num_classes=2)
    model.pretrained_cfg["label_names"] = ["z", "a"]
    other = copy.deepcopy(model)
    for each, groups in ((model, 2), (other, 4)):
        nt.swap(each, groups=groups)
        nt.save(each, f"{groups}.safetensors")
    torch.save(model.state_dict(), "epoch.pt")
    assert class_names(nt.load("epoch.pt", edits="2.safetensors")) == ("z", "a")
    with pytest.raises(nt.CheckpointError, match="leave out --edits"):
        nt.load("4.safetensors", edits="2.safetensors")
