"""Deep images, folders of arrays and numeric labels are read as their owners mean them."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import normtools as nt
from support import assert_exact, tiny_timm

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def network(classes=2, channels=1):
    return nn.Sequential(nn.Conv2d(channels, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(128, classes))


def pixels(*arrays, source=".", **options):
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(f"{number}.tif")
    data = nt.images(source, network(), input_size=8, mean=0, std=1, crop_pct=1, **options)
    return np.stack([data[i][0][0] for i in range(len(data))])


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_one_scale_serves_the_folder(white):
    shares = np.stack([RAMP, RAMP * 0.003, RAMP * 1.02])
    np.testing.assert_allclose(pixels(*(shares * white).astype(np.float32)), shares.clip(0, 1), atol=0.003)


def test_a_stated_white_is_used_and_clipping_is_named():
    np.testing.assert_allclose(pixels((RAMP * 4095).astype(np.uint16), pixel_max=4095)[0], RAMP, atol=0.003)
    with pytest.warns(nt.NormToolsWarning, match="becomes white"):
        pixels(pixel_max=1023)


def test_negative_values_and_deep_colour():
    with pytest.raises(nt.DataError, match=r"negative.*\.npy"):
        pixels((RAMP * 2 - 1).astype(np.float32))

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in RAMP * 4095)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    with pytest.raises(nt.DataError, match="16-bit colour"):
        nt.recalibrate(network(), nt.images("a.png", network(), input_size=8, mean=0, std=1))


def test_pixel_max_on_the_command_line(run):
    model = tiny_timm(in_chans=1)
    nt.save(model, "model.safetensors")
    for number in range(2):
        Image.fromarray((RAMP * 4095).astype(np.uint16)).save(f"{number}.png")
    run("recalibrate model.safetensors --data *.png --pixel-max 4095 --keep 0 -o out.safetensors")
    assert_exact(nt.load("out.safetensors"), [nt.images(".", model, pixel_max=4095)[0][0].repeat(2, 1, 1, 1)])
    assert "pixel_max" in run("drift model.safetensors --data . --pixel-max 0", status=1).stderr


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray((RAMP * 255).astype(np.uint8)).save(f"a.{suffix}", exif=exif)
    np.testing.assert_allclose(pixels()[0] * 255, ImageOps.exif_transpose(Image.open(f"a.{suffix}")), atol=0.01)


def test_bad_exif_does_not_stop_a_run():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 3) + struct.pack("<HHI4s", 0x011A, 2, 4, b"odd\0")
    image = Image.fromarray((RAMP * 255).astype(np.uint8))
    image.save("a.png", exif=b"II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    image.save("b.png", exif=b"not EXIF at all")
    np.testing.assert_allclose(pixels(), [RAMP[::-1, ::-1], RAMP], atol=0.005)


@pytest.mark.parametrize("shapes", [[(4, 5, 6)] * 4, [(1, 4, 5, 6), (1, 5, 5, 5)] * 2, [(4, 5, 6, 1)] * 4])
def test_a_folder_of_volumes(shapes, run):
    def build():
        return nn.Sequential(
            nn.Conv3d(1, 2, 3), nn.BatchNorm3d(2), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(2, 2)
        )

    volumes = [np.random.default_rng(number).normal(number, 1, shape) for number, shape in enumerate(shapes)]
    for number, volume in enumerate(volumes):
        Path("scans", "ab"[number // 2]).mkdir(parents=True, exist_ok=True)
        np.save(f"scans/{'ab'[number // 2]}/{number}.npy", volume)
    torch.save(build(), "net.pt")
    report = run("recalibrate net.pt --trust-pickle --data scans --method exact --keep-format -o out.pt --json").stdout
    assert json.loads(report)["samples"] == 4
    assert_exact(
        torch.load("out.pt", weights_only=False), [torch.tensor(v).squeeze().float()[None, None] for v in volumes]
    )
    assert [int(label) for _, label in nt.arrays("scans", build())] == [0, 0, 1, 1]
    Path("scans/a/broken.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(nt.DataError, match=r"broken\.npy"):
        nt.arrays("scans", build())


def test_deep_arrays_take_pixel_max():
    np.save("x.npy", (RAMP * 4095).astype(np.uint16)[None, None])
    with pytest.raises(nt.DataError, match="pixel_max"):
        nt.arrays("x.npy", network())
    np.save("x.npy", np.load("x.npy")[0])
    with pytest.warns(nt.NormToolsWarning, match="0 to 4095, not 0 to 255"):
        nt.arrays("x.npy", network(), pixel_max=255, mean=0, std=1)
    (x,) = nt.arrays("x.npy", network(), pixel_max=4095, mean=0.5, std=2)[0]
    np.testing.assert_allclose(x[0], (RAMP - 0.5) / 2, atol=1e-3)


def labels_of(source, classes, **options):
    """The labels, once an operation has accepted them."""
    data = nt.images(source, network(classes), input_size=8, mean=0, std=1, **options)
    nt.recalibrate(network(classes), torch.rand(4, 1, 8, 8), validate=data, metric="top1", keep=0)
    return [data[i][1] for i in range(len(data))]


def class_folders(names):
    for name in names:
        Path("set", str(name)).mkdir(parents=True)
        Image.new("L", (8, 8)).save(f"set/{name}/a.png")
    return sorted(map(str, names))


@pytest.mark.parametrize("header", ["label", "y_train", "Train Labels"])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (range(1, 12), range(11)),
        ([f"{n:.0E}" for n in range(11)], range(11)),
        ([f"{n:.2E}" for n in range(1, 12)], range(11)),
        (range(-25, 30, 5), range(11)),
        ([2, 11], [1, 10]),
        ([2, 10], [2, 10]),
    ],
)
def test_numeric_labels_keep_numeric_order(written, expected, header):
    Image.new("L", (8, 8)).save("a.png")
    Path("list.csv").write_text(f"path,width,{header}\n" + "".join(f"a.png,8,{label}\n" for label in written))
    assert labels_of("list.csv", 11) == list(expected)


@pytest.mark.parametrize(
    ("names", "classes", "trained_with"),
    [
        (range(11), 11, {"numeric": range(11), "text": sorted(map(str, range(11)))}),
        (range(1, 12), 11, {"from-1": range(1, 12), "text": sorted(map(str, range(1, 12)))}),
        ([2, 10], 12, {"numeric": range(12), "from-1": range(1, 13), "text": sorted(map(str, range(12)))}),
        ([1, 2, 3], 5, {"numeric": range(5), "from-1": range(1, 6)}),
        ([5, 20, 100], 3, {"numeric": [5, 20, 100], "text": [100, 20, 5]}),
    ],
)
def test_numbered_folders_with_several_readings_need_the_users_choice(names, classes, trained_with):
    listed = class_folders(names)
    with pytest.raises(nt.DataError, match="--label-order"):
        labels_of("set", classes)
    for order, outputs in trained_with.items():
        assert labels_of("set", classes, label_order=order) == [list(map(str, outputs)).index(x) for x in listed]


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [([f"{n:02}" for n in range(1, 12)], 11, range(11)), ([0, 3], 10, [0, 3]), ([1, 2, 3], 3, range(3))],
)
def test_numbered_folders_with_one_reading_need_none(names, classes, expected):
    class_folders(names)
    assert labels_of("set", classes) == list(expected)


def test_y_train_is_labels():
    x = np.zeros((3, 1, 8, 8), np.float32)
    np.savez("train.npz", x_train=x, y_train=np.arange(3))
    assert [int(label) for _, label in nt.arrays("train.npz", network())] == [0, 1, 2]
    np.savez("both.npz", x_train=x, y_train=np.arange(3), x_test=x, y_test=np.arange(3))
    with pytest.raises(nt.DataError, match="one split"):
        nt.arrays("both.npz", network())


def test_one_bad_cell_among_numeric_labels():
    Image.new("L", (8, 8)).save("a.png")
    Path("list.csv").write_text("".join(f"a.png,{label}\n" for label in ("n/a", *range(2, 12))))
    with pytest.raises(nt.DataError, match="but not n/a"):
        labels_of("list.csv", 11)


@pytest.mark.parametrize(
    ("cells", "message"), [(["0.5", "n/a", "2"], "but not n/a"), (['"1,250"', "7", "9"], "thousands")]
)
def test_unclear_targets_are_named(cells, message):
    Image.new("L", (8, 8)).save("a.png")
    Path("list.csv").write_text("".join(f"a.png,{cell}\n" for cell in cells))
    data = nt.images("list.csv", network(1), input_size=8, mean=0, std=1)
    with pytest.raises(nt.DataError, match=message):
        nt.recalibrate(network(1), torch.rand(4, 1, 8, 8), validate=data)
