"""A guess about preprocessing is used only if the first norm confirms it. What the user states is a saved fact."""

import json
import pickle
import shlex
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Subset

import normtools as nt
from support import assert_statistics, cnn, unchanged

MEAN, STD = (torch.tensor(each).view(3, 1, 1) for each in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
STATED = "--input-size 32 --crop-pct 1 --mean 0 --std 1"


def scenes(count=40, size=32):
    """Pictures from 0 to 1 in 8 bits, with detail at every scale."""
    sides = [size // 2**halvings for halvings in range(5)]
    detail = sum(F.interpolate(torch.randn(count, 1, side, side), size, mode="bilinear") for side in sides)
    return ((0.5 + 0.1 * detail + 0.05 * torch.randn(count, 3, 1, 1)).clamp(0, 1) * 255).round() / 255


def as_files(x, folder="images"):
    Path(folder).mkdir()
    for number, image in enumerate((x * 255).round().byte().permute(0, 2, 3, 1).numpy()):
        Image.fromarray(image).save(f"{folder}/{number:02}.png")


def trained_on(model, x):
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval()


def grey():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))


def declaring(x, **settings):
    overlay = {
        "input_size": (3, 32, 32),
        "crop_pct": 1.0,
        "mean": MEAN.flatten().tolist(),
        "std": STD.flatten().tolist(),
    }
    return trained_on(timm.create_model("test_resnet", pretrained_cfg_overlay=overlay | settings), x)


@pytest.mark.parametrize("arch", ["resnet10t", "torchvision:shufflenet_v2_x0_5"])
def test_an_architectures_size_is_refused_for_a_network_of_small_images(arch):
    name, x = arch.removeprefix("torchvision:"), scenes(8)
    model = timm.create_model(name) if name == arch else torchvision.models.get_model(name)
    torch.save(trained_on(model, (x - MEAN) / STD).state_dict(), "m.pth")
    as_files(x)
    loaded = nt.load("m.pth", arch=arch)
    with pytest.raises(nt.DataError, match=r"--input-size \d+,\d+ .*input_size="):
        nt.drift(loaded, nt.images("images", loaded))


@pytest.mark.filterwarnings("ignore:googlenet gets transform_input")
@pytest.mark.parametrize("transform_input", [True, False])
def test_transform_input_is_a_guess(transform_input):
    x = (scenes(8) - MEAN) / STD
    model = torchvision.models.googlenet(transform_input=transform_input, aux_logits=False, init_weights=False)
    torch.save(trained_on(model, x).state_dict(), "m.pth")
    with nullcontext() if transform_input else pytest.raises(nt.DataError, match="--factory-arg transform_input"):
        assert not nt.drift(nt.load("m.pth", arch="torchvision:googlenet"), x, layers="conv1*").drifted


@pytest.mark.parametrize("side", [80, 40])
def test_large_files_for_a_network_of_smaller_images(side):
    x = scenes(16, 160)
    as_files(x)
    model = timm.create_model("test_resnet")
    trained_on(model, torch.stack([image for image, _ in nt.images("images", model, input_size=side, crop_pct=1)]))
    with pytest.raises(nt.DataError, match="--input-size 160,160"):
        nt.drift(model, nt.images("images", model))


def test_images_of_the_models_size_are_cropped_only_if_that_is_stated():
    as_files(x := scenes(1))
    options = {"input_size": 32, "mean": 0, "std": 1}
    for model in (cnn(), timm.create_model("test_resnet")):
        torch.testing.assert_close(nt.images("images", model, **options)[0][0], x[0])
        assert not torch.allclose(nt.images("images", model, crop_pct=0.875, **options)[0][0], x[0], atol=0.01)


def test_pixels_of_another_size_than_the_model_states_need_theirs(run):
    x = scenes()
    nt.save(declaring((x - MEAN) / STD, input_size=(3, 96, 96)), "m.safetensors")
    np.save("x.npy", (x * 255).byte().numpy())
    assert "--input-size 32,32" in run("drift m.safetensors --data x.npy", 1).stderr
    assert "not resized" in run("drift m.safetensors --data x.npy --input-size 96", 1).stderr
    run("recalibrate m.safetensors --data x.npy --input-size 32 -o out.safetensors")
    run("drift out.safetensors --data x.npy")


def test_a_default_is_still_a_guess_after_saving_and_a_statement_is_not(run):
    x = scenes()
    nt.save(trained_on(timm.create_model("test_resnet"), x), "m.safetensors")
    as_files(x)
    run("freeze m.safetensors -o frozen.safetensors")
    for command in ("recalibrate m.safetensors -o out.safetensors", "swap frozen.safetensors -o out.safetensors"):
        assert "--input-size" in run(f"{command} --data images", 1).stderr
    assert "--mean" in run("drift m.safetensors --data images --input-size 32", 1).stderr
    assert not Path("out.safetensors").exists()
    run(f"recalibrate m.safetensors --data images {STATED} -o out.safetensors")
    as_files(x / 4, "dark")
    notes = " ".join(json.loads(run("drift out.safetensors --data dark --json").stdout)["notes"])
    assert "size 32,32" in notes and "mean 0,0,0 and std 1,1,1" in notes and "guess" not in notes


def test_a_right_default_is_confirmed_and_shown_by_every_operation():
    model, x = timm.create_model("test_resnet"), scenes(12, 160)
    as_files(x)
    trained_on(model, torch.stack([image for image, _ in nt.images("images", model)]))
    for operation in (nt.drift, nt.recalibrate, lambda model, data: nt.swap(model, groups=1, data=data)):
        said = " ".join(operation(model, nt.images("images", model)).notes)
        assert "Images were read with size 160,160" in said and "confirm the guess --input-size 160,160" in said


@pytest.mark.parametrize(
    "wrapped",
    [lambda data: data, lambda data: DataLoader(Subset(data, range(30)), 8), lambda data: ConcatDataset([data] * 2)],
    ids=["as it is", "a loader of a subset", "joined"],
)
def test_imagenets_mean_is_used_only_if_it_is_confirmed(wrapped):
    x = scenes()
    as_files(x)
    right, wrong = trained_on(cnn(), (x - MEAN) / STD), trained_on(cnn(), x)
    data = wrapped(nt.images("images", right, input_size=32, crop_pct=1))
    assert not nt.drift(right, data).drifted
    with unchanged(wrong), pytest.raises(nt.DataError, match=r"--mean 0.485,0.456,0.406 --std .*deviations off"):
        nt.recalibrate(wrong, data, keep=0)


@pytest.mark.parametrize("spoil", [nn.BatchNorm2d.reset_running_stats, lambda norm: norm.running_var.fill_(torch.nan)])
def test_initial_or_invalid_statistics_confirm_nothing(spoil):
    as_files(x := scenes())
    model = trained_on(cnn(), (x - MEAN) / STD)
    spoil(model[1])
    with pytest.raises(nt.DataError, match="no trained statistics"):
        nt.recalibrate(model, nt.images("images", model, input_size=32))


def test_validation_data_is_confirmed_too():
    x = scenes()
    model = declaring((x - MEAN) / STD)
    np.savez("labelled.npz", x=x.numpy(), y=np.zeros(len(x), int))
    with pytest.raises(nt.DataError, match="--pixel-max"):
        nt.recalibrate(model, (x - MEAN) / STD, validate=nt.arrays("labelled.npz", model))


@pytest.mark.parametrize("white", [1, 255])
def test_raw_floats_need_the_value_of_white_once(white, run):
    x = scenes()
    nt.save(model := declaring((x - MEAN) / STD), "m.safetensors")
    np.save("x.npy", x.numpy() * white)
    assert "--pixel-max" in run("recalibrate m.safetensors --data x.npy -o a.safetensors", 1).stderr
    run(f"recalibrate m.safetensors --data x.npy --pixel-max {white} -o a.safetensors")
    run("recalibrate a.safetensors --data x.npy --keep 0 -o b.safetensors")
    assert_statistics(nt.load("b.safetensors").conv1[1], model.conv1[0]((x - MEAN) / STD).movedim(1, -1).flatten(0, 2))


def test_floats_go_as_they_are_where_nothing_speaks_against_it():
    x = scenes()
    np.save("faded.npy", x.numpy() / 5)
    np.save("normalised.npy", 3 * (x.numpy() - 0.5))
    np.save("x.npy", x.numpy())
    untrained = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    cases = [
        (untrained, "faded"),
        (trained_on(cnn(), x), "x"),
        (declaring(x, mean=(0,) * 3, std=(1,) * 3), "faded"),
        (declaring(x), "normalised"),
    ]
    for model, name in [*cases, (declaring(x), "x")]:
        assert "as they are" in " ".join(nt.drift(model, nt.arrays(f"{name}.npy", model)).notes)


@pytest.mark.parametrize("white", [1, 255])
def test_raw_floats_are_doubted_without_a_declaration_and_the_printed_remedy_keeps_them(white, run):
    x = scenes()
    torch.save(trained_on(model := cnn(), (x - MEAN) / STD).state_dict(), "m.pth")
    np.save("x.npy", white * x.numpy())
    command = "recalibrate m.pth --factory support:cnn --data x.npy --keep 0 -o out.safetensors"
    remedy = run(command, 1).stderr.partition("With ")[2].partition(",")[0]
    run([*shlex.split(command), *remedy.split()])
    assert_statistics(nt.load("out.safetensors", factory=cnn)[1], model[0](white * x).movedim(1, -1).flatten(0, 2))


def test_the_mean_that_is_given_for_arrays_is_saved(run):
    x = scenes()
    torch.save((model := cnn()).state_dict(), "m.pth")
    np.save("x.npy", (x * 255).round().byte().numpy())
    run("recalibrate m.pth --factory support:cnn --data x.npy --mean 0.1,0.2,0.3 --std 2 -o a.safetensors")
    run("recalibrate a.safetensors --factory support:cnn --data x.npy --keep 0 -o b.safetensors")
    prepared = (x - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 2
    assert_statistics(nt.load("b.safetensors", factory=cnn)[1], model[0](prepared).movedim(1, -1).flatten(0, 2))


@pytest.mark.parametrize(("dtype", "usual", "odd"), [(np.uint16, 65535, 4095), (np.float32, 1, 20)])
def test_the_range_of_deep_images_is_a_guess(dtype, usual, odd):
    x = scenes()[:, :1]
    model, options = trained_on(grey(), x), {"input_size": 32, "crop_pct": 1, "mean": 0, "std": 1}
    for white in (usual, odd):
        Path(str(white)).mkdir()
        for number, image in enumerate(x.numpy() * white):
            Image.fromarray(image[0].astype(dtype)).save(f"{white}/{number}.tif")
    assert not nt.drift(model, nt.images(str(usual), model, lazy=True, **options)).drifted
    assert not nt.drift(model, nt.images(str(odd), model, pixel_max=odd, **options)).drifted
    with pytest.raises(nt.DataError, match="pixel_max="):
        nt.drift(model, nt.images(str(odd), model, lazy=True, **options))


def test_the_first_page_of_a_volume_is_a_guess():
    x = scenes(4)[:, :1]
    pages = [Image.fromarray(page) for page in (x[:, 0] * 255).byte().numpy()]
    Image.new("L", (32, 32)).save("volume.tif", save_all=True, append_images=pages)
    model = trained_on(grey(), x)
    with pytest.raises(nt.DataError, match=r"first page of volume\.tif.*split"):
        nt.recalibrate(model, nt.images("volume.tif", model, input_size=32, mean=0, std=1))


def test_a_loaders_workers_get_no_copy_of_a_mapped_array():
    np.save("x.npy", x := np.random.default_rng(0).normal(size=(50, 3, 32, 32)))
    pickled = pickle.dumps(nt.arrays("x.npy", cnn()))
    assert len(pickled) < x.nbytes / 100
    np.testing.assert_array_equal(pickle.loads(pickled)[7][0], x[7])
