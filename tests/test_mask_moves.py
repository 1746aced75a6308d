"""A model may move its positions in ways that a mask does not follow. The result must then not be called exact."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normtools as nt
from support import DEVICES, Net, assert_statistics, precision

LENGTHS = torch.tensor([24, 9, 13, 16, 7, 20])
MASK = torch.arange(24) < LENGTHS[:, None]


def mixed(x):
    """With the padding in every position, no value is what it would be in a sample alone."""
    return x + x.flatten(2).mean(2).view(*x.shape[:2], *[1] * (x.ndim - 2))


def recalibrated(function, x, mask=MASK, name="attention_mask", **options):
    model = Net(lambda self, x: self.norm(function(x)), norm=nn.BatchNorm2d(4) if x.ndim == 4 else nn.BatchNorm1d(4))
    own = {} if name else {"mask": lambda _: mask}
    with precision():
        return nt.recalibrate(model, [{"x": x, name: mask} if name else x], **own, **options), model.norm


def sequences(channels=4):
    return (torch.randn(6, channels, 24) + 3) * MASK[:, None]


def backwards(x):
    return torch.arange(x.shape[-1] - 1, -1, -1, device=x.device)


def written(x):
    result = torch.zeros_like(x)
    result[..., :2], result[..., 2:] = x[..., -2:], x[..., :-2]
    return result


def copied(x):
    result = torch.zeros_like(x)
    result[..., :2].copy_(x[..., -2:])
    result[..., 2:].copy_(x[..., :-2])
    return result


def unseen(x):
    return torch.from_numpy(x.numpy()[..., ::-1].copy())


MOVES = {
    "index": lambda x: x[..., backwards(x)],
    "index from a list": lambda x: x[:, :, backwards(x).tolist()],
    "index of a graph": lambda x: torch.ops.aten.index.Tensor(x, [None, None, backwards(x)]),
    "index_select": lambda x: torch.index_select(x, dim=2, index=backwards(x)),
    "gather": lambda x: x.gather(-1, backwards(x).expand_as(x)),
    "scatter": lambda x: torch.zeros_like(x).scatter(2, backwards(x).expand_as(x), x),
    "roll": lambda x: x.roll(2, dims=-1),
    "roll of samples": lambda x: x.roll(1, 0),
    "sort": lambda x: x.sort().values,
    "halves swapped": lambda x: torch.cat(x.chunk(2, 2)[::-1], 2),
    "samples swapped": lambda x: torch.cat([x[2:], x[:2]]),
    "a loop backwards": lambda x: torch.stack(x.unbind(2)[::-1], 2),
    "a slice flipped": lambda x: F.pad(x[..., 1:].flip(2), (1, 0)),
    "written": written,
    "copied": copied,
    "a matrix": lambda x: x @ torch.eye(x.shape[2]).flip(0),
    "a view for a transpose": lambda x: x.mT.reshape(x.shape),
    "a view for a transpose, in two steps": lambda x: x.mT.flatten(1).view(x.shape),
    "interleaved": lambda x: x.unflatten(2, (2 - x.shape[2] % 2, -1)).mT.flatten(2),
    "half the channels flipped": lambda x: torch.cat([x[:, :2], x[:, 2:].flip(2)], 1),
    "outside torch": unseen,
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_behind_mixing_is_not_called_exact(name):
    report, _ = recalibrated(lambda x: MOVES[name](mixed(x)), sequences())
    assert not report.exact and "did not confirm" in report.notes[0]


def by_length(x):
    order = x[:, 0].ne(0).sum(1).argsort()
    return mixed(x)[order][order.argsort()]


def channels_written(x):
    result = torch.zeros_like(x)
    result[:, :2], result[:, 2:] = mixed(x)[:, 2:], x[:, :2]
    return result


def shifted(x):
    result = torch.zeros_like(x)
    result[..., 1:] = mixed(x)[..., :-1]
    return result


def cleared(x):
    result = mixed(x)
    result[x > 4] = 0
    return result


IN_PLACE = {
    "shifted as a decoder's input": shifted,
    "a token put in front": lambda x: mixed(torch.cat([x.new_ones(len(x), 4, 1), x], 2))[..., 1:],
    "some values cleared": cleared,
    "channels picked": lambda x: mixed(x)[:, [2, 0, 3, 1]],
    "channels rolled": lambda x: mixed(x).roll(1, 1).flip(1),
    "channels joined": lambda x: torch.cat([mixed(x)[:, 2:], x[:, :2]], 1),
    "channels written": channels_written,
    "channels shuffled": lambda x: mixed(x).unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
    "a constant matrix": lambda x: (mixed(x).mT @ x.new_ones(4, 4).tril()).mT,
    "flattened and back": lambda x: mixed(x).mT.flatten(0, 1).tanh().view(len(x), -1, 4).mT,
    "branches stacked": lambda x: torch.stack([mixed(x), x], 1).sum(1),
    "a residual": lambda x: mixed(x) + x.roll(1, 2),
    "flipped and back": lambda x: torch.cat([x[:, :2], mixed(x.flip(2)).flip(2)[:, 2:]], 1),
    "sorted and back": by_length,
    "a pick that is pooled": lambda x: mixed(x) * x.sort().values[..., -1, None],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", IN_PLACE)
def test_what_leaves_the_positions_in_place_stays_exact(name, device):
    x = sequences()
    report, norm = recalibrated(IN_PLACE[name], x, device=device)
    assert report.exact
    assert_statistics(norm, IN_PLACE[name](x).mT[MASK])


def each_reversed(x):
    steps, lengths = torch.arange(x.shape[2]), x[:, 0].ne(0).sum(1, keepdim=True)
    return x.gather(2, torch.where(steps < lengths, lengths - 1 - steps, steps)[:, None].expand_as(x))


@pytest.mark.parametrize(
    "move", [each_reversed, lambda x: torch.cat([x[..., :1], x[..., :-1]], 2), lambda x: unseen(unseen(x))]
)
def test_a_move_is_exact_if_the_samples_alone_give_the_same(move):
    x = sequences()
    report, norm = recalibrated(move, x)
    assert report.exact
    assert_statistics(norm, torch.cat([move(x[i : i + 1, :, :n])[0].T for i, n in enumerate(LENGTHS)]))


def test_channels_as_many_as_the_positions_are_no_move():
    def forward(self, ids):
        x = mixed(self.embed(ids).mT)
        return self.norm(torch.cat([x[:, 12:], x[:, :12]], 1))

    model = Net(forward, embed=nn.Embedding(9, 24), norm=nn.BatchNorm1d(24))
    assert nt.recalibrate(model, [{"ids": torch.randint(9, (6, 24)), "attention_mask": MASK}]).exact


def test_a_move_in_one_late_batch_is_checked():
    model = Net(lambda self, x: self.norm(mixed(x).roll(3, 2) if x.amax() > 50 else mixed(x)), norm=nn.BatchNorm1d(4))
    batches = [{"x": sequences() * scale, "attention_mask": MASK} for scale in [1] * 6 + [100]]
    assert nt.recalibrate(model, batches[:-1]).exact and not nt.recalibrate(model, batches).exact


@pytest.mark.parametrize("turn", [lambda x: x.mT, lambda x: x.rot90(1, (2, 3)), lambda x: x.roll(2, 3)])
@pytest.mark.parametrize("region", [True, False])
def test_square_pictures_that_are_turned(turn, region):
    mask = (torch.arange(8)[:, None] < 7) & (torch.arange(8) < torch.tensor([3, 4, 8])[:, None, None])
    x = (torch.randn(3, 4, 8, 8) + 3) * mask[:, None]
    given = (torch.rand(3, 8, 8) > 0.5, None) if region else (mask, "pixel_mask")
    assert recalibrated(lambda x: torch.cat(mixed(x).chunk(2, 1), 1), x, *given)[0].exact
    assert not recalibrated(lambda x: turn(mixed(x)), x, *given)[0].exact


def test_a_table_that_is_as_wide_as_every_batch_is_long_beside_an_empty_sample():
    mask = MASK & (torch.arange(6) != 1)[:, None]
    batch = {"ids": torch.randint(9, (6, 24)), "table": torch.randn(6, 24), "attention_mask": mask}
    assert not nt.recalibrate(nn.BatchNorm1d(24), [batch], forward=lambda model, b: model(b["table"])).exact
