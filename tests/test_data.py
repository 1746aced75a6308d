"""Images, labels and arrays as people have them."""

import dataclasses
import io
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import normtools as nt
from support import assert_exact, cnn, tiny_timm, write_images


@pytest.fixture
def model():
    return tiny_timm(num_classes=3)


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", 12, ("a", "b", "c"))


def stacked(dataset):
    return torch.stack([item[0] for item in dataset])


def labels(dataset):
    return [item[1] for item in dataset]


@pytest.mark.parametrize(
    "overrides",
    [{}, {"input_size": (3, 20, 28), "mean": (0.1, 0.2, 0.3), "crop_mode": "squash", "interpolation": "bilinear"}],
)
def test_preprocessing_is_timms(overrides, model, photos):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | overrides)
    expected = torch.stack([transform(Image.open(path)) for path in sorted(photos.glob("*/*"))])
    assert torch.equal(stacked(nt.images(photos, model, **overrides)), expected)


def test_models_with_one_channel_or_no_config(photos):
    assert nt.images(photos, tiny_timm(in_chans=1))[0][0].shape == (1, 32, 32)
    with pytest.raises(nt.DataError, match="input-size"):
        nt.images(photos, cnn())


def test_sampling_is_seeded_and_shards_do_not_overlap(model, photos):
    first, again, other = (stacked(nt.images(photos, model, max_samples=5, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    shards = [stacked(nt.images(photos, model, max_samples=5, seed=1, shard=(rank, 2))) for rank in range(2)]
    assert torch.equal(shards[0], first[0::2]) and torch.equal(shards[1], first[1::2])


def test_every_kind_of_image_gives_the_same_pixels(model):
    grey = np.random.default_rng(0).integers(0, 256, (40, 56), dtype=np.uint8)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    os.mkdir("set")
    image.convert("RGB").save("set/a café 1.PNG")
    image.save("set/grey.bmp")
    image.convert("P").save("set/palette.png")
    image.convert("RGBA").save("set/alpha.png")
    image.convert("LA").save("set/grey-alpha.png")
    image.convert("RGB").convert("CMYK").save("set/cmyk.TIF")
    Image.fromarray(grey.astype(np.uint16) * 257).save("set/deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save("set/float.tiff")
    image.transpose(Image.Transpose.ROTATE_90).save("set/rotated.png", exif=exif)
    image.save("set/misnamed.jpg", "PNG")
    x = stacked(nt.images("set", model))
    assert len(x) == 10 and (x == x[0]).all()


def test_clutter_and_links(model, photos, tmp_path):
    expected = stacked(nt.images(photos, model))
    for name in (".DS_Store", "a/._000.png", "Thumbs.db", "labels.csv", "__MACOSX/a/000.png", ".thumbnails/1.png"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("junk")
    shutil.move(photos / "c", tmp_path / "elsewhere")
    for link, target in {
        "c": tmp_path / "elsewhere",
        "a/loop": photos,
        "a/up": tmp_path,
        "0-alias": photos / "b",
        "self": photos / "self",
    }.items():
        (photos / link).symlink_to(target)
    dataset = nt.images(photos, model)
    assert torch.equal(stacked(dataset), expected)
    assert labels(dataset) == [0] * 4 + [1] * 4 + [2] * 4


def test_corrupt_images_are_named_and_counted_and_many_are_an_error(model, photos):
    buffer = io.BytesIO()
    Image.open(photos / "a/000.png").save(buffer, "JPEG", quality=95)
    (photos / "a/cut.jpg").write_bytes(buffer.getvalue()[:-300])
    with pytest.warns(nt.NormToolsWarning, match=r"1 unreadable image: .*cut\.jpg"):
        report = nt.recalibrate(model, nt.images(photos, model))
    assert report.samples == 12 and "cut.jpg" in " ".join(report.notes)
    for i in range(3):
        (photos / f"b/empty{i}.jpg").touch()
    with pytest.raises(nt.DataError, match="4 of 16"):
        nt.images(photos, model)


def test_too_many_pixels_are_refused_from_the_header(model):
    Path("huge.pgm").write_bytes(b"P5 13200 13200 255 ")
    with pytest.raises(nt.DataError, match="limit"):
        nt.images("huge.pgm", model)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_tar_shards_and_lists(suffix, model, photos):
    files, expected = sorted(photos.glob("*/*")), nt.images(photos, model)
    os.mkdir("shards")
    for shard in range(2):
        with tarfile.open(f"shards/{shard}.{suffix}", "w:gz" if "gz" in suffix else "w") as tar:
            for path in files[6 * shard : 6 * shard + 6]:
                Path("label").write_text(f"{'abc'.index(path.parent.name)}\r\n", ("utf-8", "utf-16")[shard])
                tar.add(path, path.name)
                tar.add("label", f"{path.stem}.cls")
    Path("list.txt").write_text("\n".join(str(path) for path in files))
    for source in ("shards", f"shards/*.{suffix}", "list.txt", files):
        dataset = nt.images(source, model)
        assert torch.equal(stacked(dataset), stacked(expected))
        assert labels(dataset) == labels(expected)


CSV = "path,label\nphotos/a/000.png,2\nphotos/b/001.png,0\nphotos/c/002.png,1\n"


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV,
        CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " "),
        CSV.upper(),
        "Validation set, March\n\n" + CSV.replace("\n", "\n,\n"),
        CSV.replace("/", "\\"),
        CSV.split("\n", 1)[1],
        CSV.encode("utf-16"),
        CSV.encode("utf-16-le"),
        f"Données de test\n{CSV}".encode("cp1252"),
        'id,Class,File\n7,2.0,"photos/a/000.png"\n8,0.00E+00,photos/b/001.png\n9,1.0,photos/c/002.png',
    ],
)
def test_label_files(text, model, photos):
    Path("labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    dataset = nt.images("labels.csv", model)
    assert labels(dataset) == [2, 0, 1]
    assert torch.equal(stacked(dataset), stacked(nt.images(photos, model))[::4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x,z\nphotos/a/000.png,1,2", "x, z"),
        ("photos/a/000.png,1\nphotos/b/001.png,", "line 2"),
        ("photos/a/000.png,7", "cannot match"),
        ("id,file\n1,photos/a/000.png", "no labels"),
    ],
)
def test_unclear_labels_are_named(text, message, model, photos):
    Path("labels.csv").write_text(text)
    with pytest.raises(nt.DataError, match=message):
        nt.recalibrate(model, nt.images(photos, model), validate=nt.images("labels.csv", model))


def test_a_code_page_is_not_guessed_where_it_matters(model, photos):
    Path("list.csv").write_bytes("photos/a/000.png,0\nphotos/café.png,1".encode("cp1252"))
    with pytest.raises(nt.DataError, match=r"line 2 .* Windows-1252.*as UTF-8"):
        nt.images("list.csv", model)
    Path("list.csv").write_bytes("photos/a/000.png,thé".encode("cp1252"))
    with pytest.raises(nt.DataError, match=r"line 1 .* Windows-1252"):
        nt.recalibrate(model, nt.images(photos, model), validate=nt.images("list.csv", model))


@pytest.mark.parametrize(
    ("folders", "head", "names", "expected"),
    [
        (("n01443537", "n15075141"), 1000, None, [1, 999]),
        (("Great_White_Shark", "goldfish"), 1000, None, [2, 1]),
        (("10", "2"), 1000, None, [10, 2]),
        (("bird", "cat", "plane"), 3, ["airplane", "bird", "cat"], [-1, -1, -1]),
        (("aeroplane", "bird", "cat"), 3, ["airplane", "bird", "cat"], [0, 1, 2]),
        (("Hund", "Katze"), 2, ["cat", "dog"], [-1, -1]),
        (("cat", "dog"), 2, ["LABEL_0", "LABEL_1"], [0, 1]),
        (("train/dog", "val/cat"), 2, None, [1, 0]),
        (("seg_test", "seg_train"), 2, None, [-1, -1]),
        (("boat", "train"), 2, None, [0, 1]),
        (("masks", "no_masks"), 2, None, [0, 1]),
        (("cat", "dog"), 2, ["dog", "cat"], [1, 0]),
        (("cat", "dog"), 2, None, [0, 1]),
        (("cat", "dog"), 3, None, [-1, -1]),
    ],
)
def test_class_folders(folders, head, names, expected, tmp_path):
    model = tiny_timm(num_classes=head)
    model.pretrained_cfg["label_names"] = names
    assert labels(nt.images(write_images(tmp_path / "set", len(folders), folders), model)) == expected


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.npy", lambda x, name: np.save(name, x.numpy().astype(">f8"))),
        ("x.npz", lambda x, name: np.savez(name, y=np.zeros(20), x=x)),
        ("x.safetensors", lambda x, name: save_file({"features": x}, name)),
        ("x.pt", torch.save),
        ("xy.pt", lambda x, name: torch.save((x, x[:, 0]), name)),
    ],
)
def test_array_files(name, write):
    model, x = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)), torch.randn(20, 5)
    write(x, name)
    nt.recalibrate(model, nt.arrays(name, model), keep=0)
    assert_exact(model, [x])


def test_uint8_and_channels_last_are_converted_or_refused(model):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - mean) / std
    for array in (pixels, pixels.transpose(0, 3, 1, 2), expected.permute(0, 2, 3, 1)):
        np.save("x.npy", array)
        torch.testing.assert_close(stacked(nt.arrays("x.npy", model)), expected)
    refused = [
        (pixels, cnn(), "mean and std"),
        (pixels[:, :3], model, "first or last"),
        (pixels[..., :2], model, "shaped"),
        (pixels.astype(int), model, "floats"),
        (np.array([{}]), model, "numeric"),
    ]
    for array, target, message in refused:
        np.save("x.npy", array)
        with pytest.raises(nt.DataError, match=message):
            nt.arrays("x.npy", target)


def test_two_splits_in_one_file_are_refused(model):
    np.savez("x.npz", x_train=np.zeros((5, 3, 8, 8)), x_test=np.zeros((2, 3, 8, 8)))
    with pytest.raises(nt.DataError, match="x_train: 5"):
        nt.arrays("x.npz", model)


def test_samples_are_counted_in_the_first_parameter_whatever_the_order_of_the_keys():
    class Boxed(torch.nn.BatchNorm2d):
        def forward(self, x, boxes):
            return super().forward(x)

    assert nt.recalibrate(Boxed(3), [{"boxes": torch.rand(20, 5), "x": torch.randn(6, 3, 4, 4)}]).samples == 6


def test_odd_things_beside_the_input_do_no_harm():
    @dataclasses.dataclass
    class Lazy:
        later: int = dataclasses.field(init=False, repr=False)

    class Pair(tuple):
        def __new__(cls, a, b):
            return super().__new__(cls, (a, b))

    x, layer = np.arange(24, dtype=">f4").reshape(8, 3), torch.nn.BatchNorm1d(3)
    nt.recalibrate(layer, [(x, Lazy(), Pair(1, 2))], keep=0, forward=lambda model, batch: model(batch[0]))
    assert layer.running_mean.tolist() == x.mean(0).tolist()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(torch.stack([image[:, :8, :8] for image in x])))


class NamedDetector(Detector):
    def forward(self, images):
        return super().forward(images)


class AnnotatedDetector(Detector):
    def forward(self, x: list[torch.Tensor]):
        return super().forward(x)


@pytest.mark.parametrize(
    ("cls", "forward"), [(NamedDetector, None), (AnnotatedDetector, None), (Detector, lambda model, x: model(x))]
)
def test_a_list_of_images_goes_whole_to_a_forward_that_asks_for_it(cls, forward):
    model, batches = cls(), [[torch.rand(3, 8 + i, 9) for i in range(size)] for size in (2, 5, 1)]
    assert nt.recalibrate(model, batches, method="exact", forward=forward).samples == 8
    assert_exact(model, batches)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs notes on exceptions")
def test_a_list_of_images_that_the_forward_does_not_ask_for_names_the_remedy():
    with pytest.raises(IndexError, match=r"other images.*forward="):
        nt.recalibrate(Detector(), [[torch.rand(3, 8, 9)] * 5])
