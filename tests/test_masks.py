"""Padding must not count."""

import pytest
import torch
from torch import nn

import normtools as nt
from support import DEVICES, Net, assert_statistics, pictures, precision, randomised, received, unchanged

LENGTHS = torch.tensor([24, 9, 13, 16, 7, 20])


def padded(fill=float("nan")):
    mask = torch.arange(24) < LENGTHS[:, None]
    return (torch.randn(6, 3, 24) + 2).masked_fill(~mask[:, None], fill), mask


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["auto", "pooled"])
def test_real_positions_only(method, device):
    layer, (x, mask) = nn.BatchNorm1d(3), padded()
    report = nt.recalibrate(
        layer, list(zip(x.split(4), mask.split(4), strict=True)), mask=lambda b: b[1], method=method, device=device
    )
    assert_statistics(layer, x.transpose(1, 2)[mask])
    assert report.layers[0].values_per_channel == LENGTHS.sum()


@pytest.mark.parametrize(
    "shrink",
    [
        nn.Conv1d(3, 3, 1, stride=2),
        nn.Conv1d(3, 3, 3),
        nn.Conv1d(3, 3, 4, stride=3),
        nn.MaxPool1d(2),
        nn.Conv1d(3, 3, 2, 2, dilation=2),
        Net(lambda self, x: x[..., ::3]),
        nn.Upsample(scale_factor=2),
    ],
)
def test_a_stride_gives_what_unpadded_samples_would(shrink):
    model, (x, mask) = randomised(nn.Sequential(nn.BatchNorm1d(3), shrink, nn.BatchNorm1d(3))), padded(50)
    nt.recalibrate(model, [(x, mask)], mask=lambda batch: batch[1])
    for name, values in received(model, [x[i : i + 1, :, :n] for i, n in enumerate(LENGTHS)]).items():
        assert_statistics(model.get_submodule(name), values)


def test_flattened_tokens_and_pooled_samples():
    def forward(self, x):
        self.tokens(x.transpose(1, 2).flatten(0, 1))
        self.strided(x[..., ::2].transpose(1, 2).flatten(0, 1))
        return self.pooled(x[..., 0])

    model, (x, mask) = (
        Net(forward, tokens=nn.BatchNorm1d(3), strided=nn.BatchNorm1d(3), pooled=nn.BatchNorm1d(3)),
        padded(),
    )
    nt.recalibrate(model, [(x, mask)], mask=lambda batch: batch[1])
    assert_statistics(model.tokens, x.transpose(1, 2)[mask])
    assert_statistics(model.strided, x.transpose(1, 2)[:, ::2][mask[:, ::2]])
    assert_statistics(model.pooled, x[..., 0])


def test_a_pixel_mask_is_used_by_default_and_reported():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4))
    x, mask = torch.randn(4, 3, 16, 16) + 1, torch.zeros(4, 16, 16, dtype=torch.long)
    mask[:, :11, :8] = 1
    batch = {"pixel_values": x * mask[:, None], "pixel_mask": mask}
    report = nt.recalibrate(model, [batch])
    assert_statistics(model[1], received(model, [x[:, :, :11, :8]])["1"])
    assert report.mask == "pixel_mask"
    assert "pixel_mask" in str(report)
    assert nt.recalibrate(model, [batch], mask=False).layers[0].values_per_channel == 4 * 64


@pytest.mark.parametrize("shape", [(6, 17), (6, 29), (5, 24), (6, 24, 24)])
def test_a_mask_that_does_not_fit_names_the_layer(shape):
    model, x = Net(lambda self, x: self.odd(x), odd=nn.BatchNorm1d(3)), torch.randn(6, 3, 24)
    with unchanged(model), pytest.raises(nt.DataError, match="layer odd"):
        nt.recalibrate(model, [x], mask=lambda batch: torch.ones(shape, dtype=torch.bool))


def test_an_additive_mask_is_refused():
    x, mask = padded(0)
    with pytest.raises(nt.DataError, match="boolean"):
        nt.recalibrate(nn.BatchNorm1d(3), [{"input": x, "attention_mask": (~mask) * -1e4}])


class TwoTowers(nn.Module):
    """A text of 16 tokens, and a picture of 16 or 64 patches."""

    def __init__(self, fuse=None):
        super().__init__()
        self.embed, self.patches, self.fuse = nn.Embedding(20, 4), nn.Conv2d(3, 4, 2, 2), fuse
        self.text, self.map, self.image = nn.BatchNorm1d(4), nn.BatchNorm2d(4), nn.BatchNorm1d(4)
        self.fused, self.pooled = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, input_ids, pixel_values, attention_mask):
        image = self.image(self.map(self.patches(pixel_values.mul_(2))).flatten(2))
        text = self.text(self.embed(input_ids).transpose(1, 2))
        if self.fuse:
            text = self.fused(self.fuse(text, image))
        return self.pooled(text[..., 0] + image.mean(2))


def captioned(side):
    mask = torch.arange(16) < torch.randint(3, 17, (8, 1))
    ids = torch.randint(1, 20, (8, 16)) * mask
    return {
        "input_ids": ids,
        "pixel_values": pictures(8, side) + torch.arange(side)[:, None],
        "attention_mask": mask.long(),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", [8, 16])
def test_a_texts_mask_stays_off_the_picture(side, device):
    model, batches = randomised(TwoTowers()), [captioned(side) for _ in range(3)]
    with precision():
        report = nt.recalibrate(model, batches, device=device)
    assert (report.exact, report.passes) == (True, 1)
    seen = received(model, batches, lambda model, batch: model(**batch))
    seen["text"] = seen["text"][torch.cat([batch["attention_mask"] for batch in batches]).bool().flatten()]
    for name, values in seen.items():
        assert_statistics(model.get_submodule(name), values)


@pytest.mark.parametrize("fuse", [torch.add, lambda *parts: torch.cat(parts, 2)], ids=["added", "joined"])
def test_a_mask_on_what_two_inputs_give_is_not_called_exact(fuse):
    model, batches = TwoTowers(fuse), [captioned(8)]
    recalibrated = nt.recalibrate(model, batches)
    assert not recalibrated.exact
    for report in (recalibrated, nt.drift(model, batches)):
        assert "does not describe: fused." in " ".join(report.notes)


def test_the_users_own_mask_is_never_dropped_but_may_be_doubted():
    model, batches = TwoTowers(), [captioned(8)]
    options = {"mask": lambda batch: batch["attention_mask"]}
    assert nt.recalibrate(model, batches, layers=["text", "pooled"], **options).exact
    report = nt.recalibrate(model, batches, layers="image", **options)
    assert not report.exact and report.layers[0].values_per_channel == batches[0]["attention_mask"].sum()


def test_a_vector_for_each_sample_casts_no_doubt_on_a_mask():
    layer, (x, mask), speaker = nn.BatchNorm1d(3), padded(), torch.randn(6, 3)
    batch = {"x": x, "speaker": speaker, "attention_mask": mask}
    assert nt.recalibrate(layer, [batch], forward=lambda model, b: model(b["x"] + b["speaker"][..., None])).exact
    assert_statistics(layer, (x + speaker[..., None]).transpose(1, 2)[mask])
