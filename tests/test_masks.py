"""Padding must not count."""

from types import SimpleNamespace

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn
from torch.nn import functional as F

import normtools as nt
from support import DEVICES, Net, assert_exact, assert_statistics, pictures, precision, randomised, received, unchanged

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
        assert "may not fit their positions: fused." in " ".join(report.notes)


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


def by_length(self, x):
    order = x[:, 0].ne(50).sum(1).argsort(descending=True)
    return self.norm(x[order])


def unsorted(undo):
    def forward(self, x):
        order = x[:, 0].ne(50).sum(1).argsort(descending=True)
        return self.norm(undo(x[order].tanh(), order))

    return lambda: Net(forward, norm=nn.BatchNorm1d(3))


def assigned(y, order):
    result = torch.zeros_like(y)
    result[order] = y
    return result


def after(function, *modules):
    return lambda: Net(lambda self, x: self.body(function(x)), body=nn.Sequential(*modules, nn.BatchNorm1d(3)))


def branches(self, x):
    return [norm(self.pool(conv(x))) for conv, norm in zip(self.convs, self.norms, strict=True)]


FOLLOWED = {
    "unsorted by gather": unsorted(lambda y, order: y.gather(0, order.argsort()[:, None, None].expand_as(y))),
    "unsorted by index_copy": unsorted(lambda y, order: torch.zeros_like(y).index_copy(0, order, y)),
    "unsorted by a list": unsorted(lambda y, order: y[order.argsort().tolist()]),
    "unsorted by assignment": unsorted(assigned),
    "rounded up": after(torch.tanh, nn.AvgPool1d(1, 2, ceil_mode=True), nn.MaxPool1d(1, 3, ceil_mode=True)),
    "steps of a loop": after(lambda x: torch.stack([x[..., t] for t in range(x.shape[2])], 2), nn.MaxPool1d(2)),
    "steps one below another": after(lambda x: torch.cat(x.unbind(2))),
    "reflected": after(torch.tanh, nn.ReflectionPad1d((1, 0)), nn.AvgPool1d(4, 2)),
    "padded before a stride": after(lambda x: F.pad(x, (2, 0)), nn.MaxPool1d(3, 2)),
    "subsampled beside frequency": lambda: Net(
        lambda self, x: self.norm(self.convs(x.transpose(1, 2)[:, None]).transpose(2, 3).flatten(1, 2)),
        convs=nn.Sequential(nn.Conv2d(1, 2, (3, 2), (2, 1)), nn.BatchNorm2d(2), nn.Conv2d(2, 2, (3, 1), (2, 1))),
        norm=nn.BatchNorm1d(4),
    ),
    "branches that reach one size": lambda: Net(
        branches,
        convs=nn.ModuleList(nn.Conv1d(3, 3, k) for k in (4, 5)),
        pool=nn.MaxPool1d(2),
        norms=nn.ModuleList(nn.BatchNorm1d(3) for _ in range(2)),
    ),
    "causal": lambda: Net(
        lambda self, x: self.norm(self.conv(x)[..., :-2]), conv=nn.Conv1d(3, 3, 3, padding=2), norm=nn.BatchNorm1d(3)
    ),
    "sorted by length": lambda: Net(by_length, norm=nn.BatchNorm1d(3)),
    "time first": lambda: Net(lambda self, x: self.norm(x.permute(2, 0, 1).reshape(-1, 3)), norm=nn.BatchNorm1d(3)),
    "reversed": lambda: Net(lambda self, x: self.norm(x.flip(-1)), norm=nn.BatchNorm1d(3)),
    "strided by a function": lambda: Net(lambda self, x: self.norm(F.max_pool1d(x, 2)), norm=nn.BatchNorm1d(3)),
    "written into a buffer": lambda: Net(
        lambda self, x: self.norm(torch.zeros(x.shape, device=x.device).copy_(x.flip(-1))), norm=nn.BatchNorm1d(3)
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FOLLOWED)
def test_each_sample_counts_as_it_would_alone(name, device):
    model, (x, mask) = FOLLOWED[name](), padded(50)
    with precision():
        report = nt.recalibrate(model, [{"x": x, "attention_mask": mask}], device=device)
    assert report.exact and not report.notes
    for layer, values in received(model, [x[i : i + 1, :, :n] for i, n in enumerate(LENGTHS)]).items():
        assert_statistics(model.get_submodule(layer), values)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.adaptive_max_pool1d(x, 4),
        lambda x: x.topk(2).values,
        lambda x: x @ torch.ones(x.shape[2], 4).tril(),
        lambda x: x[..., 0, None] * torch.arange(12),
        lambda x: x.mean(2, True) * torch.arange(48),
    ],
)
def test_once_the_positions_are_pooled_all_values_count(pool):
    model, (x, mask) = Net(lambda self, x: self.norm(pool(x)), norm=nn.BatchNorm1d(3)), padded(1)
    report = nt.recalibrate(model, [{"x": x, "attention_mask": mask}])
    assert report.exact and "all of them count: norm." in report.notes[0]
    assert_exact(model, [x])


@pytest.mark.parametrize(
    "stretch", [lambda x: x.repeat(1, 1, 2), lambda x: x.unflatten(2, (2, 12)).mT.flatten(2)[..., :12]]
)
def test_a_size_that_nothing_explains_is_not_called_exact(stretch):
    model, (x, mask) = Net(lambda self, x: self.norm(stretch(x)), norm=nn.BatchNorm1d(3)), padded(1)
    report = nt.recalibrate(model, [{"x": x, "attention_mask": mask}])
    assert not report.exact and "by size alone" in report.notes[0]


@pytest.mark.parametrize("fused", [True, False])
def test_a_decoder_of_the_same_length_has_its_own_mask(fused):
    def forward(model, batch):
        source, target = model["encoder"](batch["x"]).mT, batch["decoder_x"].mT
        attended = F.scaled_dot_product_attention(target, source, source) if fused else target @ source.mT @ source
        seen.append(attended)
        return model["decoder"](attended.mT)

    model, (x, mask), seen = nn.ModuleDict({name: nn.BatchNorm1d(3) for name in ("encoder", "decoder")}), padded(1), []
    batch = {"x": x, "attention_mask": mask, "decoder_x": x.roll(1, 0), "decoder_attention_mask": mask.roll(1, 0)}
    assert nt.recalibrate(model, [batch], forward=forward).exact == fused
    assert_statistics(model["encoder"], x.mT[mask])
    if fused:
        with torch.no_grad():
            forward(model.eval(), batch)
        assert_statistics(model["decoder"], seen[-1][mask.roll(1, 0)])


def test_a_default_mask_without_padding_fits_any_layer():
    model, x = Net(lambda self, x: self.norm(x[..., :17]), norm=nn.BatchNorm1d(3)), torch.randn(6, 3, 24)
    assert nt.recalibrate(model, [{"x": x, "attention_mask": torch.ones(6, 24)}]).exact
    assert_exact(model, [x])


@pytest.mark.parametrize("length", [24, 3])  # The second could be the channels'.
def test_a_picture_that_a_text_scales_is_not_masked(length):
    def forward(model, batch):
        return model(batch["picture"] * batch["x"].mean(2)[..., None, None])

    layer, (x, mask) = nn.BatchNorm2d(3), padded(1)
    batch = {
        "x": x[..., -length:],
        "attention_mask": mask[:, -length:] | (torch.arange(length) < 1),
        "picture": pictures(6, 8),
    }
    assert nt.recalibrate(layer, [batch], forward=forward).exact
    assert_exact(layer, [batch], call=forward)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 3, 1), (5, 3, 2)])
def test_pooling_that_rounds_up(kernel, stride, padding):
    pool, (x, mask) = nn.MaxPool1d(kernel, stride, padding, ceil_mode=True), padded(-50)
    model = nn.Sequential(pool, nn.BatchNorm1d(3))
    assert nt.recalibrate(model, [{"input": x, "attention_mask": mask}]).exact
    assert_exact(model, [x[i : i + 1, :, :n] for i, n in enumerate(LENGTHS)])


def test_time_stays_on_its_axis_when_frequency_has_an_earlier_length():
    model = nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.BatchNorm2d(1))
    x, lengths = torch.randn(4, 1, 8, 16) + torch.arange(16), torch.tensor([16, 4, 10, 6])
    assert nt.recalibrate(model, [x], mask=lambda _: torch.arange(16) < lengths[:, None]).exact
    assert_exact(model, [x[i : i + 1, ..., :n] for i, n in enumerate(lengths)])


def of_lengths(*lengths):
    masks = (torch.arange(n) < torch.tensor([n, 1, 2, 2, 1, 2])[:, None] for n in lengths)
    return [{"x": torch.randn(6, 3, mask.shape[1]), "attention_mask": mask} for mask in masks]


def test_other_batches_settle_one_that_is_as_long_as_it_is_large():
    model = Net(lambda self, x: self.norm(x.mT.flatten(0, 1)), norm=nn.BatchNorm1d(3))
    assert not nt.recalibrate(model, of_lengths(6)).exact
    batches = of_lengths(6, 7)
    assert nt.recalibrate(model, batches).exact
    assert_statistics(model.norm, torch.cat([batch["x"].mT[batch["attention_mask"]] for batch in batches]))


def test_lengths_that_are_a_pooled_size_or_the_width_by_chance():
    model = Net(lambda self, x: self.norm(F.adaptive_max_pool1d(x, 4)), norm=nn.BatchNorm1d(3))
    assert not nt.recalibrate(model, of_lengths(9, 4)).exact
    assert not nt.recalibrate(model, of_lengths(4), mask=lambda batch: batch["attention_mask"]).exact
    batches = of_lengths(9, 3)
    assert nt.recalibrate(model, batches).exact
    assert_exact(model, [batch["x"] for batch in batches])


@pytest.mark.parametrize("name", ["attention_mask_b", "mask2"])
def test_a_second_text_with_a_mask_of_its_own_is_not_called_exact(name):
    layer, (x, mask) = nn.BatchNorm1d(3), padded(1)
    batch = {"x": x, "attention_mask": mask, "x_b": x.roll(1, 0), name: mask.roll(1, 0)}
    assert not nt.recalibrate(layer, [batch], forward=lambda model, batch: model(batch["x_b"])).exact


def test_labels_beside_a_mapping_of_several_inputs():
    model, batch = TwoTowers(), captioned(8)
    report = nt.recalibrate(model, [batch], keep=0, validate=[(captioned(8), torch.randint(4, (8,)))])
    assert report.validation.samples == 8


def test_padding_as_in_tensorflow_is_matched_by_size():
    model, (x, mask) = nn.Sequential(Conv2dSame(1, 2, 3, 2), Conv2dSame(2, 2, 3, 2), nn.BatchNorm2d(2)), padded(0)
    report = nt.recalibrate(model, [{"input": x[:, None], "pixel_mask": mask[:, None].expand(-1, 3, -1)}])
    assert not report.exact and report.layers[0].values_per_channel == (-(-LENGTHS // 4)).sum()


@pytest.mark.parametrize("any_size", [True, False])
def test_an_exported_graph_follows_the_mask_as_its_model_does(any_size):
    pool = nn.AvgPool1d(2, 1) if any_size else nn.MaxPool1d(2)  # Exporting the latter fixes the length.
    model, (x, mask) = nn.Sequential(nn.Conv1d(3, 3, 3, 2), pool, nn.BatchNorm1d(3)).eval(), padded(50)
    sizes = [dict.fromkeys((0, 2), torch.export.Dim.AUTO)] if any_size else None
    graph = torch.export.export(model, (x,), dynamic_shapes=sizes).module()
    assert nt.recalibrate(graph, [x], mask=lambda _: mask).exact == any_size
    model.load_state_dict(graph.state_dict())
    assert_exact(model, [x[i : i + 1, :, :n] for i, n in enumerate(LENGTHS)])


def each_step(self, x):
    return [self.norm(step) for step in x.unbind(2)]


UNFORESEEN = {
    "rolled": lambda self, x: self.norm(x.roll(1, 2)),
    "gathered backwards": lambda self, x: self.norm(x[..., torch.arange(x.shape[2] - 1, -1, -1)]),
    "another axis of that length": lambda self, x: self.norm(
        x[..., 0, None] * torch.arange(24).to(x) + x.mean(2, True)
    ),
    "time mixed into as many features": lambda self, x: self.norm(F.linear(x, x.new_ones(24, 24).tril())),
    "a call for each step": each_step,
    "one length only, and a stride": lambda self, x: self.norm(F.max_pool1d(x + x.new_ones(24), 2)),
    "one length only, and a prefix": lambda self, x: self.norm(
        torch.cat([x.new_ones(len(x), 3, 2), x + x.new_ones(24)], 2)[..., :24]
    ),
    "one length only, and a move": lambda self, x: self.norm((x + x.new_ones(24)).roll(1, 2)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", UNFORESEEN)
def test_what_unpadded_samples_do_not_confirm_is_not_called_exact(name, device):
    model, (x, mask) = Net(UNFORESEEN[name], norm=nn.BatchNorm1d(3)), padded(1)
    batches = [{"x": x, "attention_mask": mask}]
    recalibrated = nt.recalibrate(model, batches, method="exact", device=device)
    assert not recalibrated.exact
    for report in (recalibrated, nt.drift(model, batches, device=device), nt.swap(model, data=batches)):
        assert "did not confirm which positions count at these layers: norm." in " ".join(report.notes)


def test_a_late_batch_whose_length_is_by_chance_another_is_checked():
    model = Net(lambda self, x: self.norm(x.flip(2) if x.shape[2] != 6 else x.roll(2, 2)), norm=nn.BatchNorm1d(3))
    assert nt.recalibrate(model, of_lengths(*[9] * 8)).exact
    assert not nt.recalibrate(model, of_lengths(*[9] * 8, 6, 9)).exact


def test_a_model_of_one_length_that_moves_nothing_is_exact():
    model = Net(lambda self, x: self.norm(self.conv(x + self.positions)), conv=nn.Conv1d(3, 3, 3, padding=1))
    model.norm, model.positions, (x, mask) = nn.BatchNorm1d(3), nn.Parameter(torch.randn(3, 24)), padded(0)
    assert nt.recalibrate(model, [{"x": x, "attention_mask": mask}]).exact
    assert_statistics(model.norm, model.conv(x + model.positions).detach().mT[mask])


def test_the_users_own_mask_is_taken_at_its_word_at_a_layer_of_its_size():
    model, (x, mask) = nn.Sequential(nn.MaxPool1d(2), nn.Upsample(scale_factor=2), nn.BatchNorm1d(3)), padded(0)
    assert not nt.recalibrate(model, [{"input": x, "attention_mask": mask}]).exact
    assert nt.recalibrate(model, [x], mask=lambda _: mask).exact
    assert_statistics(model[2], model[:2](x).mT[mask])


def test_lengths_that_round_differently_are_checked_however_late_they_come():
    model = nn.Sequential(nn.MaxPool1d(2), nn.Upsample(scale_factor=2), nn.BatchNorm1d(3))
    masks = [(torch.arange(24) < length).expand(32, -1) for length in (4, 8, 12, 13)]
    batches = [{"input": torch.randn(32, 3, 24), "attention_mask": mask} for mask in masks]
    assert nt.recalibrate(model, batches[:-1]).exact and not nt.recalibrate(model, batches).exact


def test_the_check_of_a_large_batch_runs_a_few_of_its_samples():
    def forward(model, batch):
        sizes.append(len(batch["x"]))
        return model(batch["x"])

    sizes, mask = [], torch.arange(300) < torch.randint(1, 300, (256, 1))
    batch = {"x": torch.randn(256, 3, 300), "attention_mask": mask}
    assert nt.recalibrate(nn.BatchNorm1d(3), [batch], forward=forward).exact
    assert len(sizes) < 40


def test_a_slices_own_step_counts_and_not_what_the_sizes_suggest():
    model, (x, mask) = Net(lambda self, x: self.norm(x[..., ::10]), norm=nn.BatchNorm1d(3)), padded()
    assert nt.recalibrate(model, [{"x": x, "attention_mask": mask}]).exact
    assert_statistics(model.norm, x[..., ::10].mT[mask[:, ::10]])


@pytest.mark.parametrize("lengths", [LENGTHS.roll(1), LENGTHS - 2, torch.full((6,), 24)])
def test_a_second_input_with_lengths_of_its_own(lengths):
    def forward(model, batch):
        return model["first"](batch["x"]), model["second"](batch["other"])

    model, (x, mask) = nn.ModuleDict({name: nn.BatchNorm1d(3) for name in ("first", "second")}), padded(0)
    own = torch.arange(24) < lengths[:, None]
    batch = {"x": x, "attention_mask": mask, "other": torch.randn(6, 3, 24) * own[:, None]}
    assert "positions: second." in nt.recalibrate(model, [batch], forward=forward).notes[0]
    if not own.all():
        assert nt.recalibrate(model, [batch | {"decoder_attention_mask": own}], forward=forward).exact
        assert_statistics(model["first"], x.mT[mask])
        assert_statistics(model["second"], batch["other"].mT[own])


@pytest.mark.parametrize("summary", [lambda x: x[..., -1:], lambda x: F.max_pool1d(x, x.shape[2])])
def test_a_summary_of_the_source_does_not_settle_a_targets_positions(summary):
    x, mask = padded(0)
    batch = {"x": x, "attention_mask": mask, "other": x.roll(1, 0)}
    assert not nt.recalibrate(nn.BatchNorm1d(3), [batch], forward=lambda m, b: m(b["other"] + summary(b["x"]))).exact


def test_attention_over_all_pairs_does_not_settle_a_targets_positions():
    x, mask = padded(0)
    batch = {"x": x, "attention_mask": mask, "other": x.roll(1, 0)}
    options = {"forward": lambda model, b: model((b["other"][..., None] + b["x"][:, :, None]).tanh().sum(3))}
    assert not nt.recalibrate(nn.BatchNorm1d(3), [batch], **options).exact


def test_an_own_mask_is_not_trusted_where_time_may_have_come_first():
    model = Net(lambda self, x: self.norm(x.permute(2, 1, 0)), norm=nn.BatchNorm1d(3))
    assert not nt.recalibrate(model, of_lengths(6), mask=lambda batch: batch["attention_mask"]).exact


def test_a_second_mask_in_a_tuple():
    mask = padded()[1]
    batch = torch.randn(6, 3, 24), mask, torch.randn(6, 3, 24), mask.roll(1, 0)
    assert not nt.recalibrate(nn.BatchNorm1d(3), [batch], forward=lambda m, b: m(b[2]), mask=lambda b: b[1]).exact


@pytest.mark.parametrize("own", [True, False])
def test_a_horizon_as_long_as_the_fixed_history(own):
    model = Net(lambda self, x: self.norm((x + x.new_ones(24)).mean(2, True).repeat(1, 1, 24)), norm=nn.BatchNorm1d(3))
    x, mask = padded(0)
    assert not nt.recalibrate(model, [{"x": x, "attention_mask": mask}], mask=(lambda _: mask) if own else None).exact


def test_side_inputs_cast_no_doubt():
    def forward(model, batch):
        scale = torch.tensor([len(name) for name in batch["languages"]])[:, None, None]
        return model(batch["x"] * scale + F.embedding(batch["fields"], table).sum(1)[..., None])

    layer, table, (x, mask) = nn.BatchNorm1d(3), torch.randn(9, 3), padded(0)
    batch = {"x": x - x.mean(2, True), "attention_mask": mask, "fields": torch.randint(9, (6, 2))}
    batch |= {"times": torch.rand(6, 24) * mask, "languages": ["en"] * 6}
    assert nt.recalibrate(layer, [batch], forward=forward).exact
    assert_statistics(layer, forward(torch.clone, batch).mT[mask])


def test_time_first_batches_of_which_one_is_as_long_as_it_is_large():
    layer, batches = nn.BatchNorm1d(3), of_lengths(6, 7)
    given = [(batch["x"].permute(2, 0, 1), batch["attention_mask"]) for batch in batches]
    assert nt.recalibrate(layer, given, forward=lambda m, b: m(b[0].permute(1, 2, 0)), mask=lambda b: b[1]).exact
    assert_statistics(layer, torch.cat([batch["x"].mT[batch["attention_mask"]] for batch in batches]))


@pytest.mark.parametrize("blank", [True, False])
def test_a_spectrogram_beside_an_input_of_just_the_masks_shape(blank):
    layer, (x, mask) = nn.BatchNorm2d(1), padded(0)
    x = (x if blank else x + torch.rand(x.shape))[:, None]
    batch = {"x": x, "frames": torch.randint(1, 9, (6, 24)) * mask, "attention_mask": mask}
    assert nt.recalibrate(layer, [batch], forward=lambda model, batch: model(batch["x"])).exact == blank
    if blank:
        assert_statistics(layer, x[:, 0].mT[mask].reshape(-1, 1))


def test_the_head_of_a_model_that_takes_one_length_needs_no_confirming():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(72, 4), nn.BatchNorm1d(4))
    x, mask = padded(0)
    assert nt.recalibrate(model, [{"input": x, "attention_mask": mask}]).exact
    assert_statistics(model[0], x.mT[mask])


@pytest.mark.parametrize("layout", ["time first", "as long as it is wide", "squeezed", "padded on the left"])
def test_samples_are_cut_out_of_other_layouts(layout):
    x, mask = padded(0)
    x, mask = (x.flip(2), mask.flip(1)) if layout == "padded on the left" else (x, mask)
    x = x.repeat(1, 8, 1) if layout == "as long as it is wide" else x
    given, back = {
        "time first": (x.permute(2, 0, 1), lambda t: t.permute(1, 2, 0)),
        "as long as it is wide": (x.mT, lambda t: t.mT),
        "squeezed": (x[..., None], torch.squeeze),
    }.get(layout, (x, torch.clone))
    layer = nn.BatchNorm1d(x.shape[1])
    report = nt.recalibrate(layer, [given], forward=lambda model, t: model(back(t)), mask=lambda _: mask)
    assert report.exact == (layout != "as long as it is wide")  # No other batch shows which axis is time.
    assert_statistics(layer, x.mT[mask])


def test_a_region_of_interest_is_taken_at_its_word():
    layer, x, mask = nn.BatchNorm2d(3), pictures(4, 8), torch.rand(4, 8, 8) > 0.5
    assert nt.recalibrate(layer, [x], mask=lambda _: mask).exact
    assert_statistics(layer, x.movedim(1, -1)[mask])


@pytest.mark.parametrize(
    "drop",
    [
        lambda x, n: nn.utils.rnn.pack_padded_sequence(x.mT, n, batch_first=True, enforce_sorted=False).data,
        lambda x, n: x.mT.flatten(0, 1)[(torch.arange(x.shape[2]) < n[:, None]).flatten()],
    ],
    ids=["packed", "picked"],
)
def test_a_model_may_drop_the_padding_itself(drop):
    layer, (x, mask) = nn.BatchNorm1d(3), padded()
    report = nt.recalibrate(layer, [(x, LENGTHS)], forward=lambda model, b: model(drop(*b)), mask=lambda _: mask)
    assert report.exact
    assert_statistics(layer, x.mT[mask])


def test_a_text_shorter_than_a_kernel_still_counts_once_it_is_pooled():
    def forward(self, x):
        return self.norm(torch.cat([conv(x).amax(2) for conv in self.convs], 1))

    model = Net(forward, convs=nn.ModuleList(nn.Conv1d(3, 2, k) for k in (10, 11, 12)), norm=nn.BatchNorm1d(6))
    x, mask = padded(0)
    assert nt.recalibrate(model, [{"x": x, "attention_mask": mask}]).exact
    assert_exact(model, [x])


@pytest.mark.parametrize("other", [None, "features", "age"])
def test_a_sample_without_real_positions_counts_if_it_has_other_inputs(other):
    def pooled(batch):
        return batch["x"].sum(2) / batch["lengths"].clamp_min(1)[:, None] + (batch[other].view(6, -1) if other else 0)

    layer, (x, mask) = nn.BatchNorm1d(3), padded(0)
    mask[0], x[0] = False, 0
    batch = {"x": x, "features": torch.randn(6, 3), "age": torch.randn(6), "lengths": mask.sum(1)}
    report = nt.recalibrate(layer, [batch | {"attention_mask": mask}], forward=lambda model, b: model(pooled(b)))
    assert report.exact
    assert_statistics(layer, pooled(batch)[0 if other else 1 :])


def test_a_table_that_is_as_wide_as_one_batch_is_long_is_not_called_exact():
    batches = [batch | {"table": torch.randn(6, 7)} for batch in of_lengths(7, 9)]
    batches[0]["attention_mask"][1] = False
    assert not nt.recalibrate(nn.BatchNorm1d(7), batches, forward=lambda model, b: model(b["table"])).exact


@pytest.mark.parametrize(
    ("reorder", "exact"),
    [
        (lambda x: x.flip(-1), False),
        (lambda x: torch.stack([x[row] for row in LENGTHS.argsort()]), False),
        (lambda x: x.flip(1), True),
    ],
    ids=["flipped", "stacked in order of length", "channels flipped"],
)
def test_a_mask_of_frames_is_doubted_if_the_signal_is_reordered_before_it_is_framed(reorder, exact):
    model, (x, mask) = nn.Sequential(nn.AvgPool1d(4), nn.BatchNorm1d(3)), padded(0)
    signal = x.repeat_interleave(4, -1)
    assert nt.recalibrate(model, [signal], forward=lambda m, x: m(reorder(x)), mask=lambda _: mask).exact == exact


def test_a_time_first_input_that_is_always_as_long_as_the_batch_is_large():
    model = Net(lambda self, ids: self.norm(self.table(ids).mT), table=nn.Embedding(9, 3), norm=nn.BatchNorm1d(3))
    ids = torch.randint(1, 9, (6, 6)) * (torch.arange(6) < torch.tensor([2, 6, 1, 4, 6, 3])[:, None])
    assert not nt.recalibrate(model, [ids.T], mask=lambda _: ids > 0).exact
    assert nt.recalibrate(model, [ids], mask=lambda _: ids > 0).exact


@pytest.mark.parametrize("reorder", [lambda t: t.flip(-1), lambda t: t[LENGTHS.argsort()]], ids=["flipped", "sorted"])
def test_a_mask_for_a_later_layer_keeps_its_order_and_is_doubted(reorder):
    layer, (x, mask) = nn.BatchNorm1d(3), padded()
    own = reorder(mask[:, ::2])
    report = nt.recalibrate(layer, [x], forward=lambda model, x: model(reorder(x[..., ::2])), mask=lambda _: own)
    assert not report.exact  # It might as well be in the batch's order.
    assert_statistics(layer, reorder(x[..., ::2]).mT[own])


def test_a_time_first_input_behind_a_table():
    layer, (x, mask) = nn.BatchNorm1d(1), padded(50)
    batch = {"table": torch.randn(6, 9), "signal": x[:, 0].T, "attention_mask": mask}
    assert nt.recalibrate(layer, [batch], forward=lambda model, b: model(b["signal"].T[:, None])).exact
    assert_statistics(layer, x[:, 0][mask, None])


class TakesMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x, attention_mask):
        return self.norm(x)


@pytest.mark.parametrize(
    ("pack", "forward"),
    [
        (lambda x, mask: [x, mask, LENGTHS], None),
        (lambda x, mask: [x, mask, LENGTHS], lambda model, b: model(*b[:2])),
        (lambda x, mask: (x, {"attention_mask": mask}), lambda model, b: model.norm(b[0])),
        (lambda x, mask: SimpleNamespace(x=x, attention_mask=mask), lambda model, b: model.norm(b.x)),
        (lambda x, mask: {"x": x, "doc_attention_mask": mask}, lambda model, b: model.norm(b["x"])),
    ],
    ids=["positional", "through forward", "nested", "field", "prefixed"],
)
def test_a_mask_that_is_not_applied_is_named(pack, forward):
    model, (x, mask) = TakesMask(), padded(0)
    for operation in (nt.drift, nt.recalibrate):
        assert any(
            "attention_mask, that was not applied" in n
            for n in operation(model, [pack(x, mask)], forward=forward).notes
        )
    assert_statistics(model.norm, x.mT.flatten(0, 1))
    for batch, option in [(pack(x, mask), False), (pack(x, mask), lambda _: mask), (pack(x, mask | True), None)]:
        assert "not applied" not in " ".join(nt.drift(model, [batch], forward=forward, mask=option).notes)
    assert "not applied" not in " ".join(nt.drift(model, [{"x": x, "attention_mask": mask}]).notes)


def test_an_optional_mask_in_a_tuple_is_named_and_labels_in_its_place_are_not():
    class Optional(TakesMask):
        def forward(self, x, attention_mask=None):
            return self.norm(x)

    x, mask = padded(0)
    assert "not applied" in " ".join(nt.drift(Optional(), [(x, mask.long(), LENGTHS)]).notes)
    for labels in (LENGTHS % 2, mask * 7, nn.functional.one_hot(LENGTHS)):
        assert not nt.drift(Optional(), [(x, labels)]).notes


def test_a_sparse_tensor_is_no_padding_mask():
    x, mask = padded(0)
    batch = {"x": x, "attention_mask": mask, "graph_attention_mask": torch.eye(5).to_sparse()}
    assert nt.recalibrate(TakesMask(), [batch]).layers[0].values_per_channel == mask.sum()


def test_a_batch_that_comes_packed():
    def forward(self, packed):
        return self.norm(nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0].mT)

    model, (x, mask) = Net(forward, norm=nn.BatchNorm1d(3)), padded(0)
    packed = nn.utils.rnn.pack_padded_sequence(x.mT, LENGTHS, batch_first=True, enforce_sorted=False)
    assert nt.recalibrate(model, [packed], mask=lambda _: mask).exact
    assert_statistics(model.norm, x.mT[mask])


def test_padding_before_a_convolution_keeps_a_region_in_place():
    model = nn.Sequential(
        nn.ZeroPad2d(2), nn.Conv2d(3, 3, 5), nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(3)
    )
    x, mask = pictures(4, 8), torch.rand(4, 8, 8) > 0.5
    assert nt.recalibrate(model, [x], mask=lambda _: mask).exact
    assert_statistics(model[3], model[:3](x).detach().movedim(1, -1)[mask])


@pytest.mark.parametrize("widen", [nn.ZeroPad1d((2, 0)), nn.Conv1d(3, 3, 3, padding=2)])
def test_a_mask_that_is_padded_on_the_left_widens_as_its_samples_do(widen):
    model, (x, mask) = nn.Sequential(widen, nn.BatchNorm1d(3)), padded(0)
    x, mask = x.flip(2), mask.flip(1)
    assert nt.recalibrate(model, [{"input": x, "attention_mask": mask}]).exact
    assert_exact(model, [x[i : i + 1, :, -n:] for i, n in enumerate(LENGTHS)])


def test_a_layer_that_the_mask_empties_is_not_called_unreached():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Conv1d(3, 3, 5), nn.BatchNorm1d(3))
    report = nt.recalibrate(model, [padded(0)[0]], mask=lambda _: (torch.arange(24) < 3).expand(6, -1))
    assert [skip.reason for skip in report.skipped] == ["the mask leaves none of its positions"]


def test_a_size_that_is_an_earlier_one_in_later_batches_only_is_checked_there():
    model = nn.Sequential(nn.MaxPool1d(1, 2), nn.MaxPool1d(1, 2), nn.Upsample(scale_factor=2), nn.BatchNorm1d(3))
    masks = [torch.arange(n) < torch.randint(5, n, (32, 1)) for n in (18, 20)]
    batches = [{"input": torch.randn(32, 3, mask.shape[1]), "attention_mask": mask} for mask in masks]
    assert nt.recalibrate(model, batches[:1]).exact and not nt.recalibrate(model, batches).exact


@pytest.mark.parametrize("as_list", [True, False])
def test_unpacking_cuts_a_batch_to_its_longest_sample(as_list):
    def forward(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch[0].mT, batch[1], batch_first=True, enforce_sorted=False)
        return model(nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0].mT)

    layer, (x, mask) = nn.BatchNorm1d(3), padded(0)
    batch = F.pad(x, (0, 7)), LENGTHS.tolist() if as_list else LENGTHS
    assert nt.recalibrate(layer, [batch], forward=forward, mask=lambda _: F.pad(mask, (0, 7))).exact
    assert_statistics(layer, x.mT[mask])


@pytest.mark.parametrize("shape", [(24,), (1, 24)])
def test_position_ids_and_adjacency_are_cut_along_with_a_sample(shape):
    def forward(model, batch):
        return model(batch["x"] @ batch["adjacency"] + batch["position_ids"])

    layer, (x, mask) = nn.BatchNorm1d(3), padded(0)
    others = {"adjacency": torch.eye(24).expand(6, -1, -1), "position_ids": torch.arange(24).view(shape)}
    assert nt.recalibrate(layer, [{"x": x, "attention_mask": mask, **others}], forward=forward).exact
    assert_statistics(layer, (x + torch.arange(24)).mT[mask])
