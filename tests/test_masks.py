"""Padding must not count."""

import pytest
import torch
from torch import nn

import normtools as nt
from support import DEVICES, Net, assert_statistics, randomised, received, unchanged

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
