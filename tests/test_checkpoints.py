"""Saving and loading, in every form that people have."""

import argparse
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import normtools as nt
from support import Net, cnn, outputs, pictures, randomised, tiny_timm, unchanged, write_images


def assert_same(a, b, x=None):
    x = pictures(3, 32) if x is None else x
    assert torch.equal(outputs(a, x), outputs(b, x))


def manifest(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["normtools"])


STEPS = {
    "swap": lambda model, x: nt.swap(model, groups=5),
    "fit": lambda model, x: nt.swap(model, data=x, rebalance=True),
    "layer": lambda model, x: nt.swap(model, "layer", layers="blocks.0"),
    "rms": lambda model, x: nt.swap(model, "rms", layers="blocks.1"),
    "instance": lambda model, x: nt.swap(model.blocks[2], "instance"),
    "freeze": lambda model, x: nt.freeze(model, parameters=True),
    "unfreeze": lambda model, x: nt.unfreeze(model, layers="bn1"),
    "sync": lambda model, x: nt.sync(model),
    "fold": nt.fold,
}


@pytest.mark.parametrize("steps", ["fit", "sync freeze unfreeze", "freeze layer rms instance fold", "sync swap"])
def test_any_sequence_of_edits_comes_back(steps):
    model, x = tiny_timm("test_efficientnet", num_classes=5), pictures(10, 64)
    for step in steps.split():
        STEPS[step](model, x)
    nt.save(model, "edited.safetensors")
    for given in (None, tiny_timm("test_efficientnet", num_classes=5), model):
        loaded = nt.load("edited.safetensors", model=given)
        assert repr(loaded) == repr(model)
        assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]
        assert_same(loaded, model, x)
    described = [
        [(x.name, x.kind, x.eps, x.groups) for x in nt.inspect(source).layers]
        for source in (model, "edited.safetensors")
    ]
    assert described[0] == described[1]


def test_a_new_process_loads_it_and_plain_timm_too(saved):
    x = pictures(10, 32)
    saved.bn1.eps, saved.bn1.momentum = 1e-2, None
    nt.freeze(saved, layers="bn1")
    nt.save(saved, "frozen.safetensors")
    assert timm.create_model("test_resnet", num_classes=3, checkpoint_path="frozen.safetensors").bn1.running_var.equal(
        saved.bn1.running_var
    )
    nt.swap(saved, layers="layer*")
    nt.save(saved, "swapped.safetensors")
    torch.save((x, outputs(saved, x)), "expected.pt")
    script = (
        "import torch, normtools as nt; x, y = torch.load('expected.pt'); m = nt.load('swapped.safetensors')\n"
        "assert torch.equal(m(x), y); nt.unfreeze(m); assert m.bn1.momentum is None"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "rename",
    [
        lambda k: f"module.{k}",
        lambda k: f"_orig_mod.module.{k}",
        lambda k: k.replace("layer2.", "layer2._orig_mod."),
        lambda k: f"model.backbone.{k}",
    ],
)
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
def test_prefixes_and_wrappers(rename, wrapper):
    model = tiny_timm(num_classes=7, in_chans=1)
    state = {rename(key): value for key, value in model.state_dict().items()}
    torch.save(
        {wrapper: state, "epoch": 3, "best": np.float64(0.5), "loss": torch.tensor(1.0)} if wrapper else state,
        "weights.safetensors",
    )
    assert_same(nt.load("weights.safetensors", arch="test_resnet"), model, torch.randn(2, 1, 32, 32))


def test_legacy_files_files_from_cuda_and_any_extension(monkeypatch):
    model = tiny_timm()
    torch.save(model.state_dict(), "legacy.pth", _use_new_zipfile_serialization=False)
    save_file(model.state_dict(), "really-safetensors.pth")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(model.state_dict(), "cuda.bin")
    assert b"cuda:0" in Path("cuda.bin").read_bytes()
    for name in ("legacy.pth", "really-safetensors.pth", "cuda.bin"):
        assert_same(nt.load(name, arch="test_resnet"), model)


def test_a_real_child_called_module_survives():
    def build():
        return Net(
            lambda s, x: s.norm(s.module.norm(x)),
            norm=nn.BatchNorm2d(3),
            module=nn.ModuleDict({"norm": nn.BatchNorm2d(3)}),
        )

    model = build()
    nt.save(nn.DataParallel(model), "ours.safetensors")
    assert load_file("ours.safetensors").keys() == model.state_dict().keys()
    torch.save(nn.DataParallel(model).state_dict(), "theirs.pt")
    for name in ("ours.safetensors", "theirs.pt"):
        assert_same(nt.load(name, model=build()), model.cpu())
        assert_same(nt.load(name, model=nn.DataParallel(build())).module.cpu(), model)


def test_channels_last_tied_and_shared():
    def build():
        norm, first, second = nn.BatchNorm2d(3), nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)
        second.weight = first.weight
        return randomised(nn.Sequential(first, norm, second, norm))

    model = build()
    save_model(model, "without-aliases.safetensors")
    assert_same(nt.load("without-aliases.safetensors", model=build()), model)
    nt.freeze(model.to(memory_format=torch.channels_last))
    nt.save(model, "model.safetensors")
    loaded = nt.load("model.safetensors", factory=build).to(memory_format=torch.channels_last)
    assert loaded[1] is loaded[3] and loaded[0].weight is loaded[2].weight
    assert_same(loaded, model)


def test_a_training_checkpoint_with_an_average_needs_a_choice():
    live, averaged = tiny_timm(), tiny_timm()
    optimiser = torch.optim.SGD(live.parameters(), 0.1).state_dict()
    torch.save(
        {
            "args": argparse.Namespace(lr=0.1),
            "state_dict": live.state_dict(),
            "state_dict_ema": averaged.state_dict(),
            "optimizer": optimiser,
        },
        "last.pth.tar",
    )
    with pytest.raises(nt.CheckpointError, match="--weights"):
        nt.load("last.pth.tar", arch="test_resnet")
    for other in ({"loss": {"weight": torch.ones(3)}}, {"model": live.state_dict()}):  # No choice to make.
        torch.save({"state_dict": live.state_dict()} | other, "one.pt")
        with pytest.warns(nt.NormToolsWarning, match="took state_dict"):
            assert_same(nt.load("one.pt", arch="test_resnet"), live)
    for choice, model in {"model": live, "state_dict": live, "ema": averaged}.items():
        assert_same(nt.load("last.pth.tar", arch="test_resnet", weights=choice), model)
    with pytest.raises(nt.CheckpointError, match="state_dict_ema, state_dict"):
        nt.load("last.pth.tar", arch="test_resnet", weights="best")


def test_timm_folders_both_ways():
    model = tiny_timm(num_classes=4, global_pool="max")
    timm.models._hub.save_for_hf(model, ".", model_config={"label_names": list("abcd")})
    nt.save(nt.load("."), "ours/")
    assert manifest("ours/model.safetensors")["labels"] == list("abcd")
    assert_same(nt.load("ours"), model)
    assert_same(timm.create_model("local-dir:ours", pretrained=True), model)


def test_a_hub_id_fetches_configs_and_weights_only(monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    model, asked = tiny_timm(), []
    timm.models._hub.save_for_hf(model, ".", safe_serialization=True)

    def download(repo, name, revision):
        asked.append((repo, name, revision))
        if not Path(name).exists():
            raise EntryNotFoundError(name)
        return os.path.abspath(name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same(nt.load("someone/net@v2"), model)
    assert asked == [("someone/net", "model.safetensors", "v2"), ("someone/net", "config.json", "v2")]


@pytest.mark.parametrize(
    "options",
    [{"output_stride": 8}, {"features_only": True}, {"act_layer": "gelu"}, {"aa_layer": timm.layers.BlurPool2d}],
)
def test_an_architecture_that_would_rebuild_differently_is_not_recorded(options):
    nt.save(tiny_timm(**options), "model.safetensors")
    with pytest.raises(nt.CheckpointError, match="model="):
        nt.load("model.safetensors")
    nt.load("model.safetensors", model=tiny_timm(**options))


def test_a_replaced_head_and_training_settings_do_not_hide_the_architecture():
    model = tiny_timm(drop_path_rate=0.2, drop_rate=0.1, global_pool="max")
    model.fc = nn.Linear(model.fc.in_features, 2)
    nt.save(torch.compile(model), "model.safetensors")
    assert_same(nt.load("model.safetensors"), model)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.pop("layer4.0.conv1.weight"),
        lambda s: s.update(extra=torch.ones(1)),
        lambda s: s.update({"bn1.bias": torch.ones(3)}),
    ],
)
def test_loading_is_strict(change):
    model, state = tiny_timm(), tiny_timm().state_dict()
    change(state)
    save_file(state, "odd.safetensors")
    with unchanged(model), pytest.raises(nt.CheckpointError, match="does not fit"):
        nt.load("odd.safetensors", model=model)


def test_other_groups_are_not_loaded_in_silence():
    nt.save(nn.Sequential(nn.GroupNorm(2, 8)), "model.safetensors")
    with pytest.raises(nt.CheckpointError, match="2 groups"):
        nt.load("model.safetensors", model=nn.Sequential(nn.GroupNorm(4, 8)))


@pytest.mark.parametrize("dtypes", [(torch.bfloat16,) * 2, (torch.float16, torch.float32)])
def test_the_cli_keeps_bytes_and_dtypes(dtypes, saved, run):
    before = {k: v.to(dtypes["running" in k]) if v.is_floating_point() else v for k, v in saved.state_dict().items()}
    save_file(before, "half.safetensors")
    stated = "--arch test_resnet --input-size 32 --mean 0.5 --std 0.5"
    run(f"recalibrate half.safetensors {stated} --data photos --keep 0 -o out.safetensors")
    after = load_file("out.safetensors")
    assert {k: v.dtype for k, v in after.items()} == {k: v.dtype for k, v in before.items()}
    assert {k for k in before if not torch.equal(before[k], after[k])} == {k for k in before if "running" in k}
    assert nt.load("out.safetensors").fc.weight.dtype == dtypes[0]


def test_modes_and_links():
    previous = os.umask(0o027)
    try:
        nt.save(cnn(), "model.safetensors")
    finally:
        os.umask(previous)
    os.symlink("model.safetensors", "latest.safetensors")
    nt.save(model := cnn(), "latest.safetensors")
    assert Path("latest.safetensors").is_symlink()
    assert stat.S_IMODE(os.stat("model.safetensors").st_mode) == 0o640
    assert_same(nt.load("model.safetensors", model=cnn()), model)


def test_statistics_alone(saved):
    nt.recalibrate(saved, pictures(10, 32))
    nt.save(saved, "night.safetensors", stats_only=True)
    assert os.path.getsize("night.safetensors") < os.path.getsize("model.safetensors") / 20
    base = nt.load("model.safetensors")
    assert nt.apply(base, "night.safetensors").same_weights
    assert_same(base, saved)
    with pytest.raises(nt.CheckpointError, match="other weights"):
        nt.apply(tiny_timm(), "night.safetensors")
    with pytest.raises(nt.CheckpointError, match="does not fit"):
        nt.apply(cnn(), "night.safetensors")
    with pytest.raises(nt.CheckpointError, match="apply"):
        nt.load("night.safetensors")


@pytest.fixture
def hf_folder(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label={0: "b", 1: "a"})
    randomised(transformers.ResNetForImageClassification(config)).save_pretrained("hf")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, image_mean=[0.1, 0.2, 0.3]).save_pretrained("hf")
    return write_images(tmp_path / "photos", 8, ("a", "b"))


def test_transformers_round_trip(hf_folder, run):
    from PIL import Image

    run("recalibrate hf --data photos -o tuned")
    tuned = transformers.AutoModelForImageClassification.from_pretrained("tuned")
    processor = transformers.AutoImageProcessor.from_pretrained("tuned")
    x = processor([Image.open(path) for path in sorted(hf_folder.glob("*/*"))], return_tensors="pt")["pixel_values"]
    stem = tuned.resnet.embedder.embedder
    torch.testing.assert_close(stem.normalization.running_mean, stem.convolution(x).mean((0, 2, 3)), atol=1e-3, rtol=0)
    assert nt.images("photos", tuned)[0][1] == 1
    run("swap tuned --data photos -o swapped.safetensors")
    assert {
        layer["kind"] for layer in json.loads(run("inspect swapped.safetensors --deep --json").stdout)["layers"]
    } == {"group"}


def test_remote_code_is_never_run(hf_folder):
    config = json.loads(Path("hf/config.json").read_text())
    Path("hf/custom.py").write_text("open('ran', 'w')")
    Path("hf/config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModel": "custom.Net"}, "architectures": ["Net"]})
    )
    with pytest.raises(nt.CheckpointError, match="remote code"):
        nt.load("hf")
    assert not Path("ran").exists()
