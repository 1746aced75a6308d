"""File and module level inspection, and diff."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from timm import layers
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import normtools as nt
from support import Net, cnn, pictures, randomised, tiny_timm, unchanged


def codes(report):
    return {f.code: f.severity for f in report.findings if f.severity != "info"}


def as_file(model, name="plain.safetensors", drop=()):
    save_file({k: v for k, v in model.state_dict().items() if not k.endswith(drop)}, name)
    return name


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            nn.BatchNorm2d(8, eps=1e-3, momentum=0.2),
            {"kind": "batch", "axes": [0, 2, 3], "eps": 1e-3, "momentum": 0.2, "mode": "train", "weight_shape": [8]},
        ),
        (nn.BatchNorm1d(8, affine=False), {"kind": "batch", "axes": None, "weight_shape": None, "bias_shape": None}),
        (nn.InstanceNorm2d(8, track_running_stats=True), {"kind": "instance", "axes": [2, 3]}),
        (nn.GroupNorm(4, 8), {"kind": "group", "groups": 4, "centered": True, "buffers": None}),
        (nn.LayerNorm((5, 8)), {"kind": "layer", "reduces": "last 2", "weight_shape": [5, 8]}),
        (nn.RMSNorm(8), {"kind": "rms", "centered": False, "eps": None}),
        (FrozenBatchNorm2d(8), {"kind": "frozen_batch", "channels": 8, "axes": []}),
        (layers.LayerNorm2d(8), {"kind": "layer", "axes": [1]}),
        (layers.BatchNormAct2d(8), {"kind": "batch", "activation": "ReLU"}),
        (layers.EvoNorm2dB0(8), {"kind": "other", "centered": False}),
        (
            type("Mine", (nn.LayerNorm,), {"forward": lambda self, x: x})(8),
            {"kind": "layer", "reduces": None, "centered": None},
        ),
    ],
)
def test_module_level(layer, expected):
    (found,) = nt.inspect(nn.Sequential(layer)).to_dict()["layers"]
    assert {key: found[key] for key in expected} == expected


def test_register():
    class Scale(nn.Module):
        tiny = 1e-7

    model = nn.Sequential(Scale())
    assert not nt.inspect(model).layers
    nt.register(Scale, "rms", eps="tiny")
    (layer,) = nt.inspect(model).layers
    assert (layer.kind, layer.eps, layer.centered) == ("rms", 1e-7, False)
    with pytest.raises(nt.ArgumentError, match="choose from"):
        nt.register(Scale, "odd")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_file_gives_the_same_figures_as_its_module(dtype):
    model = cnn().to(dtype)
    from_file = nt.inspect(as_file(model))
    assert [layer.buffers for layer in from_file.layers] == [layer.buffers for layer in nt.inspect(model).layers]
    assert from_file.layers[1].buffers.var_max == model[4].running_var.max().item()
    assert (from_file.layers[0].eps, codes(from_file)) == (None, {})


@pytest.mark.parametrize(
    ("tensor", "value", "expected"),
    [
        ("running_mean", float("nan"), {"non-finite-statistics": "error"}),
        ("running_var", float("inf"), {"non-finite-statistics": "error"}),
        ("running_var", -1, {"negative-variance": "error"}),
        ("weight", float("nan"), {"non-finite-affine": "error"}),
        ("running_var", 70000, {"fp16-overflow": "warning"}),
        ("running_var", 1e-44, {}),
    ],
)
def test_bad_values(tensor, value, expected, run):
    model = cnn()
    getattr(model[4], tensor).data[2] = value
    assert codes(nt.inspect(model)) == codes(nt.inspect(as_file(model))) == expected
    result = run("inspect plain.safetensors --check --json", status=3 if "error" in expected.values() else 0)
    assert json.loads(result.stdout, parse_constant=pytest.fail) == nt.inspect("plain.safetensors").to_dict()


def test_never_updated_only_beside_trained_weights():
    model = cnn()
    model[4].reset_running_stats()
    assert codes(nt.inspect(as_file(model))) == {"never-updated": "warning"}
    assert codes(nt.inspect(nn.Sequential(nn.BatchNorm2d(4)))) == {}


def test_few_batches_until_recalibrated():
    model = cnn()
    for _ in range(10):
        model(pictures(4))
    for report in (nt.inspect(model), nt.inspect(as_file(model))):
        assert codes(report) == {"few-batches": "warning"}
        assert "0.349" in report.findings[0].message
    nt.recalibrate(model, pictures(), keep=0)
    nt.save(model, "fresh.safetensors")
    assert codes(nt.inspect(model)) == codes(nt.inspect("fresh.safetensors")) == {}


def test_frozen_parameters_do_not_freeze_statistics():
    model = cnn().requires_grad_(False)
    assert codes(nt.inspect(model)) == {"statistics-still-move": "warning"}
    assert codes(nt.inspect(model.eval())) == {}


def test_parameters_alone_against_the_architecture(run):
    save_file(dict(tiny_timm().named_parameters()), "parameters.safetensors")
    assert codes(nt.inspect("parameters.safetensors", arch="test_resnet")) == {"missing-buffers": "error"}
    run("inspect parameters.safetensors --arch test_resnet --check", status=3)
    with pytest.raises(nt.CheckpointError, match="lacks running statistics"):
        nt.load("parameters.safetensors", arch="test_resnet")


def test_half_missing_or_mismatched_tensors():
    model = cnn()
    assert codes(nt.inspect(as_file(model, drop=("running_var",)))) == {"missing-buffers": "error"}
    model[1].running_mean = torch.zeros(5)
    assert codes(nt.inspect(as_file(model))) == {"mismatched-shapes": "error"}


def test_no_counter():
    as_file(tiny_timm(), drop=("num_batches_tracked",))
    assert {layer.kind for layer in nt.inspect("plain.safetensors").layers} == {"batch"}
    assert nt.load("plain.safetensors", arch="test_resnet").bn1.num_batches_tracked == 0


def test_a_bare_file_does_not_guess_but_a_config_can_tell():
    (layer,) = nt.inspect(as_file(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)))).layers
    assert (layer.kind, layer.eps, layer.axes) == ("unknown", None, None)
    assert {"layer", "group"} <= set(layer.candidates)
    Path("config.json").write_text(json.dumps({"model_type": "bert", "layer_norm_eps": 1e-12}))
    (layer,) = nt.inspect("plain.safetensors").layers
    assert (layer.kind, layer.eps) == ("layer", 1e-12)


def test_shards_and_torch_files():
    model = tiny_timm()
    items = list(model.state_dict().items())
    for i in range(2):
        save_file(dict(items[i::2]), f"part{i}.safetensors")
    Path("model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {k: f"part{i % 2}.safetensors" for i, (k, _) in enumerate(items)}})
    )
    expected = nt.inspect(as_file(model)).layers
    torch.save({"state_dict": model.state_dict()}, "model.pth")
    assert nt.inspect(".").layers == nt.inspect("model.pth").layers == expected
    torch.testing.assert_close(nt.load(".", arch="test_resnet").state_dict(), model.state_dict())


def test_a_deep_pass_in_train_mode_changes_nothing():
    model, x = nn.Sequential(nn.Dropout(), cnn(), nn.utils.spectral_norm(nn.Linear(4, 4))), pictures(8)
    with unchanged(model):
        assert nt.inspect(model, example=x).level == "behaviour"


def test_two_hundred_layers_fit_in_80_columns():
    model = nn.ModuleDict(
        {f"block{i}" + "_long" * (i % 25): nn.BatchNorm2d(4 + i, eps=1e-5 * (1 + i % 2)) for i in range(200)}
    )
    lines = str(nt.inspect(model.requires_grad_(False))).splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[0].startswith("200 norm layers (200 batch): 0 errors, 200 warnings.")
    assert sum("statistics-still-move" in line for line in lines) == 1


def test_diff():
    model = cnn()
    as_file(model, "a.safetensors")
    assert nt.diff("a.safetensors", model).layers == ()
    model[1].running_mean += 2 * (model[1].running_var + 1e-5).sqrt()
    model[4].bias.data += 0.25
    model[9] = nn.LayerNorm(12)
    model.append(nn.BatchNorm1d(4))
    for after in (model, as_file(model, "b.safetensors")):
        found = {layer.name: layer for layer in nt.diff("a.safetensors", after).layers}
        assert {name: layer.changes[0] for name, layer in found.items()} == {
            "1": "statistics",
            "4": "affine",
            "9": "kind",
            "12": "added",
        }
        assert (found["1"].distance, found["4"].bias_change, found["4"].weight_change) == pytest.approx(
            (2, 0.25, 0), rel=1e-4
        )


class Fixed(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class Passing(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(nn.BatchNorm2d, {}), (nn.BatchNorm2d, {"momentum": 0}), (nn.BatchNorm2d, {"momentum": None}),
     (nn.BatchNorm2d, {"track_running_stats": False}), (Fixed, {}), (Passing, {})],
)  # fmt: skip
def test_statistics_are_said_to_move_only_where_they_do(cls, settings):
    norm = randomised(cls(3)).requires_grad_(False)
    vars(norm).update(settings)
    with unchanged(norm):
        said = "statistics-still-move" in codes(nt.inspect(norm))
    before = norm.running_mean.clone()
    norm(pictures().flatten(2) if cls is Passing else pictures())
    assert said == (not torch.equal(before, norm.running_mean))


@pytest.mark.parametrize("switches", [True, False])
def test_an_example_shows_whether_forward_holds_a_backbone_still(switches):
    model = Net(lambda self, x: (self.body.eval() if switches else self.body)(x), body=cnn().requires_grad_(False))
    x = pictures()
    with unchanged(model):
        said = "statistics-still-move" in codes(nt.inspect(model, example=x))
    assert said != switches


@pytest.mark.parametrize("frozen", [True, False])
def test_a_norm_without_parameters_is_frozen_if_its_block_is(frozen):
    block = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, affine=False)).requires_grad_(not frozen)
    model = nn.Sequential(block, nn.Conv2d(4, 2, 1))
    assert ("statistics-still-move" in codes(nt.inspect(model))) == frozen
    with nt.monitor(model) as monitor:
        model(pictures())
    assert ("statistics-still-move" in codes(monitor.report())) == frozen


@pytest.mark.parametrize(("momentum", "found"), [(0.9, True), (0.997, True), (0.5, False), (1.0, False), (None, False)])
def test_a_momentum_from_keras(momentum, found):
    norm = randomised(nn.BatchNorm2d(3, momentum=momentum))
    nt.save(norm, "norm.safetensors")
    for subject in (norm, "norm.safetensors"):
        assert codes(nt.inspect(subject)) == ({"high-momentum": "warning"} if found else {})
