"""What we read and write is what timm, torchvision, transformers, Opacus and accelerate read and write."""

import json
import os
from pathlib import Path

import accelerate
import numpy as np
import opacus
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import normtools as nt
from normtools.data.file_tensors import read_tensor
from normtools.formats.safetensors_file import read_header
from normtools.layers.versions import OLDEST_TRANSFORMERS
from support import assert_exact, cnn, outputs, pictures, randomised, tiny_timm, write_images


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *a, **k: pytest.fail("a download"))


def test_a_torchvision_classifier(tmp_path, run):
    model = randomised(torchvision.models.mobilenet_v3_small(num_classes=7)).eval()
    torch.save(model.state_dict(), "net.pth")
    loaded = nt.load("net.pth", arch="torchvision:mobilenet_v3_small")
    nt.save(loaded, "ours.safetensors")
    again, x = nt.load("ours.safetensors"), pictures(2, 32)
    assert torch.equal(again(x), model(x))
    write_images(tmp_path / "photos", 1)
    theirs = torchvision.models.MobileNet_V3_Small_Weights.DEFAULT.transforms()(Image.open("photos/000.png"))
    torch.testing.assert_close(nt.images("photos", again)[0][0], theirs)
    assert "mobilenet_v2" in run("inspect net.pth --arch torchvision:mobilenet2", status=1).stderr


def test_the_resize_of_every_torchvision_classifier():
    from normtools.checkpoints.torchvision_models import preprocessing

    for name in torchvision.models.list_models(torchvision.models):
        ours, theirs = preprocessing(name), torchvision.models.get_model_weights(name).DEFAULT.transforms()
        assert (ours.input_size[1], int(ours.input_size[1] / ours.crop_pct)) == (*theirs.crop_size, *theirs.resize_size)


@pytest.mark.parametrize("aux_loss", [True, False])
def test_a_torchvision_segmenter(aux_loss):
    name = "deeplabv3_mobilenet_v3_large"
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=5, aux_loss=aux_loss).eval()
    model.classifier[4], model.backbone["0"][0] = nn.Conv2d(256, 2, 1), nn.Conv2d(1, 16, 3, 2, 1, bias=False)
    torch.save({"model": model.state_dict()}, "net.pth")
    nt.save(nt.load("net.pth", arch=f"torchvision:{name}"), "ours.safetensors")
    x = pictures(1, 32)[:, :1]
    torch.testing.assert_close(nt.load("ours.safetensors")(x), model(x))


def test_a_torchvision_detector_keeps_its_frozen_layers():
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    state = torchvision.models.get_model(name, weights_backbone=None, num_classes=4).state_dict()
    old = {key.replace("conv.0.0.", "conv.").replace("_blocks.1.0.", "_blocks.1."): t for key, t in state.items()}
    assert len(old.keys() - state.keys()) == 6  # As in the published files.
    torch.save({key: value for key, value in old.items() if "tracked" not in key}, "net.pth")
    model = nt.load("net.pth", arch=f"torchvision:{name}")
    assert {layer.kind for layer in nt.inspect(model).layers} == {"frozen_batch"}
    assert model.roi_heads.box_predictor.cls_score.out_features == 4
    assert torch.equal(model.rpn.head.conv[0][0].weight, old["rpn.head.conv.weight"])
    assert not nt.save(model, "copy.pth", like="net.pth").changed


def test_factory_arguments(run):
    torch.save(nn.BatchNorm2d(5, affine=False).state_dict(), "net.pt")
    line = "inspect net.pt --json --factory torch.nn:BatchNorm2d --factory-arg num_features=5 --factory-arg"
    (layer,) = json.loads(run(f"{line} affine=false --factory-arg eps=1e-3 --factory-arg device=cpu").stdout)["layers"]
    assert (layer["channels"], layer["eps"]) == (5, 1e-3)
    assert "KEY=VALUE" in run(f"{line} affine", status=2).stderr
    assert "colour" in run(f"{line} colour=red", status=1).stderr
    assert "needs --factory" in run("inspect net.pt --factory-arg a=1", status=2).stderr


class Manager(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = cnn()

    def train(self, trainer=None, **options):
        pytest.fail("a training run began")


def test_a_wrapper_that_is_not_the_network_gets_a_hint():
    torch.save(cnn().state_dict(), "net.pt")
    learner = type("Learner", (), {})()
    learner.net = cnn()
    for attempt, hint in [
        (lambda: nt.recalibrate(Manager(), pictures()), "model"),
        (lambda: nt.swap(Manager(), data=pictures()), "model"),
        (lambda: nt.load("net.pt", factory=Manager), "model"),
        (lambda: nt.save(Manager(), "copy.pt", like="net.pt"), "model"),
        (lambda: nt.diff(Manager(), "net.pt"), "model"),
        (lambda: nt.inspect(learner), "net"),
        (lambda: nt.load("net.pt", factory=lambda: learner), "net"),
    ]:
        with pytest.raises(nt.NormToolsError, match=rf"its \.{hint}"):
            attempt()


@pytest.mark.parametrize("in_chans", [3, 4])
def test_a_saved_timm_folder_is_adapted_as_timms_own_are(in_chans):
    model = tiny_timm(num_classes=3, in_chans=in_chans)
    nt.save(model, "ours/")
    for options in ({}, {"num_classes": 10}):
        loaded = timm.create_model("local-dir:ours", pretrained=True, **options)
        assert torch.equal(loaded.conv1[0].weight, model.conv1[0].weight)
        assert len(loaded.fc.weight) == 10 if options else torch.equal(loaded.fc.weight, model.fc.weight)
    if in_chans == 3:
        grey = timm.create_model("local-dir:ours", pretrained=True, in_chans=1)
        torch.testing.assert_close(grey.conv1[0].weight, model.conv1[0].weight.sum(1, keepdim=True))


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    return randomised(transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes))).eval()


def test_published_keys_on_save_load_diff_and_write_back():
    model, x = segformer(), pictures(4, 32)
    model.save_pretrained("published")
    published = load_file("published/model.safetensors")
    if published.keys() == model.state_dict().keys():
        pytest.skip("this transformers does not rename SegFormer's keys")
    loaded = nt.load("published")
    nt.save(loaded, "ours")
    nt.save(loaded, "own-keys.safetensors")
    torch.testing.assert_close(load_file("ours/model.safetensors"), published)
    assert load_file("own-keys.safetensors").keys() == model.state_dict().keys()
    for source in ("published", "ours", "own-keys.safetensors"):
        assert not nt.diff("published", source).layers and not nt.diff(source, model).layers
        for given in (None, segformer()):
            assert torch.equal(nt.load(source, model=given)(x).logits, model(x).logits)
    assert nt.inspect("ours").layers == nt.inspect("own-keys.safetensors").layers
    nt.recalibrate(loaded, x)
    assert len(nt.save(loaded, "kept", like="published").changed) == 2
    assert torch.equal(type(model).from_pretrained("kept")(x).logits, loaded(x).logits)
    nt.swap(loaded, groups=2)
    loaded.save_pretrained("trained")
    assert torch.equal(nt.load("trained")(x).logits, loaded(x).logits)
    assert all(layer.weight_shape for layer in nt.inspect("trained").layers)


def test_published_keys_that_only_transformers_can_convert():
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    model = transformers.BertModel(config)
    nn.init.normal_(model.embeddings.LayerNorm.weight)
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in model.state_dict().items()
    }
    save_file(old, "old.safetensors")
    loaded = nt.load("old.safetensors", model=transformers.BertModel(config))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def resnet_folder(processor=None):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    randomised(transformers.ResNetForImageClassification(config)).save_pretrained("hf")
    if processor:
        Path("hf/processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict(), "other": 1}))
    return write_images(Path("photos"), 4)


@pytest.mark.parametrize("processor", ["ConvNextImageProcessor", "ViTImageProcessor", "MobileViTImageProcessor", None])
def test_a_processor_config_follows_the_input_size(processor, run):
    resnet_folder(processor and getattr(transformers, processor)(image_mean=[0.1, 0.2, 0.3]))
    assert not processor or nt.images("photos", nt.load("hf"))[0][0].shape[1] in (224, 256, 384)
    run(f"recalibrate hf --data photos --input-size 28 {'' if processor else '--mean 0.4 --std 0.2'} -o hf --force")
    saved = transformers.AutoImageProcessor.from_pretrained("hf")
    assert not processor or type(saved).__name__.startswith(processor)
    theirs = saved(Image.open("photos/000.png"), return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(theirs, nt.images("photos", nt.load("hf"))[0][0], atol=0.05, rtol=0)
    assert theirs.shape == (3, 28, 28)


def test_a_processor_config_without_a_class_means_the_usual_one_for_its_model():
    resnet_folder()
    Path("hf/preprocessor_config.json").write_text(json.dumps({"size": 32, "image_mean": [0.1, 0.2, 0.3]}))
    theirs = transformers.AutoImageProcessor.from_pretrained("hf")(Image.open("photos/000.png"), return_tensors="pt")
    torch.testing.assert_close(nt.images("photos", nt.load("hf"))[0][0], theirs["pixel_values"][0], atol=0.05, rtol=0)


def test_no_hub_look_up_for_a_model_without_a_name(monkeypatch):
    resnet_folder()
    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", lambda *a, **k: pytest.fail("a look-up"))
    nt.save(nt.load("hf"), "ours")


def test_a_hub_outage_is_not_a_missing_file(monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def from_cache(repo, name, revision):
        if not Path(name).exists():
            raise LocalEntryNotFoundError("no connection")
        return os.path.abspath(name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", from_cache)
    with pytest.raises(nt.CheckpointError, match="could not be reached"):
        nt.inspect("someone/net")
    torch.save(cnn().state_dict(), "pytorch_model.bin")
    with pytest.warns(nt.NormToolsWarning, match=r"could not be reached.*config\.json"):
        assert nt.inspect("someone/net").layers


def test_opacus_wrappers():
    model, x = tiny_timm(), pictures(4, 32)
    nt.swap(model)
    expected, private = outputs(model, x), opacus.GradSampleModule(model.train())
    nt.save(private, "ours.safetensors")
    torch.save(private.state_dict(), "theirs.pt")
    assert torch.equal(nt.load("ours.safetensors")(x), expected)
    assert torch.equal(nt.load("theirs.pt", edits="ours.safetensors")(x), expected)
    nt.load("ours.safetensors", model=private)
    assert not nt.diff(private, "theirs.pt").layers and nt.inspect(private).layers[0].name == "conv1.1"


def test_a_model_that_opacus_wraps_still_trains_after_our_work():
    model, x = cnn(), pictures(8)
    nt.swap(model, groups=2, example=x, layers=["1", "4"])
    nt.freeze(model, parameters=True)
    private = opacus.GradSampleModule(model, strict=False)
    assert nt.recalibrate(private, x, layers="9").exact
    private(x).sum().backward()
    assert len(model[0].weight.grad_sample) == 8


@pytest.mark.parametrize("how", ["hooks", "removed", "mixed precision"])
def test_accelerate(how):
    model, x = tiny_timm(), pictures(8, 32)
    if how == "mixed precision":
        accelerate.state.AcceleratorState._reset_state(True)
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
        accelerate.state.AcceleratorState._reset_state(True)
    else:
        accelerate.hooks.attach_align_device_hook(model, torch.device("cpu"))
    if how == "removed":
        accelerate.hooks.remove_hook_from_submodules(model)
    report = nt.recalibrate(model, x, keep=0)
    assert not report.notes
    if how != "mixed precision":
        assert_exact(model, [x])
    nt.swap(model, layers="bn1")
    assert hasattr(model.bn1, "_hf_hook") == (how == "hooks")
    assert not nt.fold(model, x).skipped
    nt.save(model, "model.safetensors")
    torch.testing.assert_close(nt.load("model.safetensors")(x), model(x), atol=0.1 * ("mixed" in how), rtol=0)


@pytest.mark.parametrize("name", ["MobileViTImageProcessor", "EfficientNetImageProcessor", "SegformerImageProcessor"])
def test_a_processors_own_size_changes_nothing(name):
    resnet_folder(getattr(transformers, name)())
    model = nt.load("hf")
    own = nt.images("photos", model)[0][0]
    assert torch.equal(nt.images("photos", model, input_size=own.shape[1:])[0][0], own)
    np.save("red.npy", np.array(Image.new("RGB", (8, 8), "red"))[None])
    if name == "MobileViTImageProcessor":
        with pytest.raises(nt.DataError, match="reorders"):
            nt.arrays("red.npy", model)
    else:
        expected = getattr(transformers, name)()(Image.new("RGB", (8, 8), "red"), return_tensors="pt")["pixel_values"]
        torch.testing.assert_close(nt.arrays("red.npy", model)[0][0][:, 0, 0], expected[0, :, 0, 0], atol=1e-4, rtol=0)


def test_transformers_opens_a_saved_timm_folder():
    model, x = tiny_timm(num_classes=3), pictures(2, 32)
    nt.save(model, "ours/")
    torch.testing.assert_close(transformers.AutoModelForImageClassification.from_pretrained("ours")(x).logits, model(x))


def test_a_hubs_cached_folder_is_not_written_to():
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    nt.save(cnn(), "blobs/1a")
    os.symlink("../blobs/1a", "snapshot/model.safetensors")
    with pytest.raises(nt.CheckpointError, match="cache"):
        nt.save(tiny_timm(), "snapshot")


def test_from_pretrained_refuses_an_edited_model():
    resnet_folder()
    model = nt.load("hf")
    nt.swap(model, groups=2)
    with pytest.warns(nt.NormToolsWarning, match="a config cannot describe"):
        nt.save(model, "ours")
    model.save_pretrained("theirs")
    for folder in ("ours", "theirs"):
        with pytest.raises(ValueError, match=r"open it with normtools\.load"):
            type(model).from_pretrained(folder)


@pytest.mark.parametrize("version", ["4.57.6", "5.5.4"])
def test_an_old_transformers_is_refused(version, monkeypatch, run):
    resnet_folder()
    model = nt.load("hf")
    monkeypatch.setattr("transformers.__version__", version)
    monkeypatch.setattr(type(model), "forward", lambda *a, **k: pytest.fail("the work began"))
    assert f"transformers {version} is too old" in run("recalibrate hf --data photos -o out", status=1).stderr
    for attempt in (
        lambda: nt.save(model, "out"),
        lambda: nt.save(model, "out", like="hf"),
        lambda: nt.swap(model, groups=2, data=pictures(4, 32)),
        lambda: nt.load("hf", factory=lambda: nn.Sequential(model)),
    ):
        with pytest.raises(nt.ModelError, match="too old"):
            attempt()
    assert not Path("out").exists()
    monkeypatch.setattr("transformers.__version__", "5.10.0.dev0")
    nt.load("hf")


def test_the_extra_asks_for_the_oldest_transformers_that_is_accepted():
    major, minor = OLDEST_TRANSFORMERS
    assert f'"transformers>={major}.{minor}"' in (Path(__file__).parent.parent / "pyproject.toml").read_text()


def test_a_timm_model_gets_images_of_the_size_that_it_was_built_for(tmp_path):
    model = timm.create_model("test_vit", img_size=96)
    write_images(tmp_path / "photos", 1)
    nt.save(model, "ours.safetensors")
    for each in (model, nt.load("ours.safetensors")):
        assert nt.images("photos", each)[0][0].shape == (3, 96, 96)


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_the_narrow_floats_of_safetensors(dtype):
    raw = torch.arange(1, 7, dtype=torch.uint8).reshape(2, 3)
    try:
        narrow = raw.view(getattr(torch, dtype))
        save_file({"scales": narrow}, "narrow.safetensors")
    except (AttributeError, KeyError, ValueError):
        pytest.skip(f"this torch or safetensors has no {dtype}")
    read = read_tensor(read_header(Path("narrow.safetensors")).tensors["scales"], "scales")
    assert read.dtype == narrow.dtype and torch.equal(read.view(torch.uint8), raw)

    model = cnn()
    model.register_buffer("scales", torch.zeros_like(raw).view(narrow.dtype))
    save_file(cnn().state_dict() | {"scales": narrow}, "net.safetensors")
    nt.load("net.safetensors", model=model)
    nt.recalibrate(model, pictures(), keep=0)
    nt.save(model, "ours.safetensors")
    assert "scales" not in nt.save(model, "copy.safetensors", like="net.safetensors").changed
    for name in ("ours.safetensors", "copy.safetensors"):
        assert torch.equal(load_file(name)["scales"].view(torch.uint8), raw)


@pytest.mark.parametrize("name", ["levit_128s", "tiny_vit_5m_224", "efficientvit_m0"])
def test_a_timm_folder_with_buffers_that_are_no_longer_saved(name):
    model = timm.create_model(name, num_classes=3)
    old = {key: buffer for key, buffer in model.named_buffers() if key.endswith("attention_bias_idxs")}
    assert old and not old.keys() & model.state_dict().keys()
    save_file(model.state_dict() | old, "model.safetensors")
    Path("config.json").write_text(json.dumps({"architecture": name, "num_classes": 3}))
    torch.testing.assert_close(nt.load(".").state_dict(), model.state_dict())
