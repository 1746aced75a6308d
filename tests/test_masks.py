"""Padding must not count: the statistics are those of the samples run alone, at their real length."""

from types import SimpleNamespace

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import normtools as nt
from support import DEVICES, Net, assert_exact, assert_statistics, pictures, precision, randomised, received, unchanged

LENGTHS = torch.tensor([24, 9, 13, 16, 7, 20])


def padded(fill=50, lengths=LENGTHS):
    mask = torch.arange(24) < lengths[:, None]
    return (torch.randn(len(mask), 3, 24) + 2).masked_fill(~mask[:, None], fill), mask


def alone(x, lengths=LENGTHS):
    return [x[i : i + 1, ..., :n] for i, n in enumerate(lengths)]


def by_keyword(model, batch):
    return model(**batch)


def was_resized(report):
    return any("mask was resized" in note for note in report.notes)


def conformer():
    """Return a tiny speech model, two padded batches, and their samples without padding."""
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerForCTC

    config = Wav2Vec2ConformerConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16,
        conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3), feat_extract_norm="layer",
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, conv_depthwise_kernel_size=7, initializer_range=0.3,
    )  # fmt: skip
    samples, batches = [], []
    for lengths in ([400, 130, 255, 130], [90, 333, 201]):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        x = (torch.randn(mask.shape) + torch.randn(len(mask), 1)) * mask
        batches.append({"input_values": x, "attention_mask": mask.long()})
        samples += [{"input_values": sample} for sample in alone(x, lengths)]
    return randomised(Wav2Vec2ConformerForCTC(config)).eval(), batches, samples


def detr():
    """Return a tiny detector with frozen layers, two padded batches, and their pictures without padding."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    config = DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=4, num_labels=3, encoder_layers=1, decoder_layers=1,
        encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=16, decoder_ffn_dim=16,
    )  # fmt: skip
    samples, batches = [], []
    for sizes in ([(48, 33), (29, 48), (40, 40)], [(25, 48), (48, 37)]):
        x, mask = pictures(len(sizes), 48), torch.zeros(len(sizes), 48, 48, dtype=torch.long)
        for i, (height, width) in enumerate(sizes):
            mask[i, :height, :width] = 1
            samples.append({"pixel_values": x[i : i + 1, :, :height, :width]})
        batches.append({"pixel_values": x * mask[:, None], "pixel_mask": mask})
    return randomised(DetrForObjectDetection(config)).eval(), batches, samples


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize("build", [conformer, detr])
def test_published_architectures_get_the_statistics_of_their_samples_alone(build, method):
    model, batches, samples = build()
    report = nt.recalibrate(model, batches, method=method, keep=0, frozen=True)
    assert report.samples == len(samples) and not report.skipped and not was_resized(report)
    seen = received(model, samples, by_keyword)
    assert {layer.name: layer.values_per_channel for layer in report.layers} == {k: len(x) for k, x in seen.items()}
    assert report.exact or method == "auto"
    for name in list(seen)[: None if report.exact else 1]:
        assert_statistics(model.get_submodule(name), seen[name])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["auto", "pooled"])
def test_real_positions_only(method, device):
    layer, (x, mask) = nn.BatchNorm1d(3), padded(float("nan"))
    batches = list(zip(x.split(4), mask.split(4), strict=True))
    report = nt.recalibrate(layer, batches, mask=lambda b: b[1], method=method, keep=0, device=device)
    assert_statistics(layer, x.mT[mask])
    assert report.layers[0].values_per_channel == LENGTHS.sum()


def before_a_norm(function, **parts):
    return lambda: Net(lambda self, x: self.norm(function(self, x)), norm=nn.BatchNorm1d(3), **parts)


def layers(*modules):
    return lambda: randomised(nn.Sequential(nn.BatchNorm1d(3), *modules, nn.BatchNorm1d(3)))


MODELS = {
    "strided": layers(nn.Conv1d(3, 3, 4, stride=3)),
    "padding that a convolution mixes in": layers(nn.Conv1d(3, 3, 5, padding=2)),
    "pooled, rounding up": layers(nn.MaxPool1d(3, 2, ceil_mode=True)),
    "down and up again": layers(nn.MaxPool1d(2), nn.Upsample(scale_factor=2)),
    "pooled away": layers(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
    "pooled to a fixed length": layers(nn.AdaptiveMaxPool1d(4)),
    "tokens": before_a_norm(lambda self, x: x.mT.flatten(0, 1)),
    "tokens, time first": before_a_norm(lambda self, x: x.permute(2, 0, 1).flatten(0, 1)),
    "reversed": before_a_norm(lambda self, x: x.flip(-1)),
    "rolled": before_a_norm(lambda self, x: x.roll(1, 2)),
    "repeated": before_a_norm(lambda self, x: x.repeat(1, 1, 2)),
    "sorted by length": before_a_norm(lambda self, x: x[x[:, 0].ne(50).sum(1).argsort(descending=True)]),
    "attention": before_a_norm(lambda self, x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT).mT),
    "a call for each step": lambda: Net(lambda self, x: [*map(self.norm, x.unbind(2))], norm=nn.BatchNorm1d(3)),
    "a spectrogram, padded as in TensorFlow": lambda: Net(
        lambda self, x: self.norm(self.conv(x[:, None])), conv=Conv2dSame(1, 2, 3, 2), norm=nn.BatchNorm2d(2)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_sample_counts_as_it_would_alone(name):
    model, (x, mask) = MODELS[name](), padded()
    report = nt.recalibrate(model, [{"x": x, "attention_mask": mask}], keep=0)
    assert report.exact and not report.notes
    assert_exact(model, alone(x))
    assert max(layer.distance for layer in nt.drift(model, [{"x": x, "attention_mask": mask}]).layers) < 0.15


@pytest.mark.parametrize("device", DEVICES)
def test_batches_that_are_padded_to_different_lengths(device):
    model, (x, mask) = layers(nn.Conv1d(3, 3, 3, 2, 1))(), padded()
    batches = [(x[:2], mask[:2]), (x[2:5, :, :16], mask[2:5, :16]), (x[5:, :, :20], mask[5:, :20])]
    with precision():
        assert nt.recalibrate(model, iter(batches), mask=lambda b: b[1], method="exact", device=device).exact
    assert_exact(model, alone(x))


def test_many_padded_samples_stream_close_to_their_statistics_alone():
    lengths = torch.randint(5, 25, (300,)).sort().values
    model, (x, mask) = layers(nn.Conv1d(3, 3, 3, padding=1), nn.ReLU())(), padded(lengths=lengths)
    batches = list(zip(x.split(20), mask.split(20), strict=True))
    report = nt.recalibrate(model, batches, mask=lambda b: b[1], keep=0, memory=2**17)
    assert (report.method, report.layers[1].values_per_channel) == ("streaming", lengths.sum())
    seen = received(model, alone(x, lengths))
    assert_statistics(model[0], seen["0"])
    torch.testing.assert_close(model[3].running_var.double(), seen["3"].var(0), rtol=0.08, atol=0)


def test_padding_on_the_left():
    model, (x, mask) = layers(nn.Conv1d(3, 3, 3, 2))(), padded()
    assert nt.recalibrate(model, [{"input": x.flip(2), "attention_mask": mask.flip(1)}], keep=0).exact
    assert_exact(model, [sample.flip(2) for sample in alone(x)])


def test_a_pixel_mask_is_used_by_default_and_reported():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4))
    x, mask = torch.randn(4, 3, 16, 16) + 1, torch.zeros(4, 16, 16, dtype=torch.long)
    mask[:, :11, :8] = 1
    batch = {"pixel_values": x * mask[:, None], "pixel_mask": mask}
    report = nt.recalibrate(model, [batch])
    assert_exact(model, [x[:, :, :11, :8]])
    assert report.mask == "pixel_mask" and "pixel_mask" in str(report)
    assert nt.recalibrate(model, [batch], mask=False, keep=0).layers[0].values_per_channel == 4 * 64


def test_a_sample_without_real_positions_is_left_out():
    model, (x, mask) = layers(nn.Conv1d(3, 3, 3))(), padded()
    mask[0] = False
    assert nt.recalibrate(model, [{"input": x, "attention_mask": mask}], keep=0).exact
    assert_exact(model, alone(x)[1:])


def test_a_default_mask_without_padding_fits_any_layer():
    model, x = before_a_norm(lambda self, x: x[..., :17])(), torch.randn(6, 3, 24)
    assert nt.recalibrate(model, [{"x": x, "attention_mask": torch.ones(6, 24)}], keep=0).exact
    assert_exact(model, [x])


@pytest.mark.parametrize("any_size", [True, False])
def test_an_exported_graph_is_exact_if_it_takes_any_length(any_size):
    model, (x, mask) = nn.Sequential(nn.Conv1d(3, 3, 1, 2), nn.BatchNorm1d(3)).eval(), padded()
    sizes = [dict.fromkeys((0, 2), torch.export.Dim.AUTO)] if any_size else None
    graph = torch.export.export(model, (x,), dynamic_shapes=sizes).module()
    assert nt.recalibrate(graph, [x], mask=lambda _: mask, keep=0).exact == any_size
    model.load_state_dict(graph.state_dict())
    assert_exact(model, alone(x))


class Recogniser(nn.Module):
    """As DeepSpeech 2: it needs batches sorted by length, and its output is as long as their longest sample."""

    def __init__(self):
        super().__init__()
        self.conv, self.rnn = nn.Conv2d(1, 2, 3, 2, 1), nn.GRU(4, 3, batch_first=True)
        self.spectrum, self.steps = nn.BatchNorm2d(2), nn.BatchNorm1d(3)

    def forward(self, x, lengths):
        x = self.spectrum(self.conv(x[:, None])).flatten(1, 2).mT
        x = pad_packed_sequence(self.rnn(pack_padded_sequence(x, (lengths + 1) // 2, True))[0], True)[0]
        return self.steps(x.flatten(0, 1)).view(x.shape)


def test_a_model_that_packs_sorted_sequences():
    lengths = LENGTHS.sort(descending=True).values
    model, (x, mask) = randomised(Recogniser()), padded(0, lengths)
    assert nt.recalibrate(model, [(x, lengths)], mask=lambda _: mask, keep=0).exact
    assert_exact(model, alone(x, lengths), call=lambda model, x: model(x, torch.tensor(x.shape[2:])))


class TwoTowers(nn.Module):
    """A text of 16 tokens, and a picture of 16 or 64 patches."""

    def __init__(self):
        super().__init__()
        self.embed, self.patches = nn.Embedding(20, 4), nn.Conv2d(3, 4, 2, 2)
        self.text, self.map, self.image = nn.BatchNorm1d(4), nn.BatchNorm2d(4), nn.BatchNorm1d(4)
        self.joined, self.pooled = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, input_ids, pixel_values, attention_mask):
        image = self.image(self.map(self.patches(pixel_values.mul_(2))).flatten(2))
        text = self.text(self.embed(input_ids).mT)
        return self.pooled(self.joined(torch.cat([text, image], 2)).amax(2))


def captioned(side):
    mask = torch.arange(16) < torch.randint(3, 17, (8, 1))
    ids = torch.randint(1, 20, (8, 16)) * mask
    return {"input_ids": ids, "pixel_values": pictures(8, side), "attention_mask": mask.long()}


@pytest.mark.parametrize("side", [8, 16])
def test_a_texts_mask_stays_off_the_picture(side):
    model, batch = randomised(TwoTowers()), captioned(side)
    assert nt.recalibrate(model, [batch], keep=0).exact
    texts = alone(batch["input_ids"], batch["attention_mask"].sum(1))
    samples = zip(texts, batch["pixel_values"].split(1), strict=True)
    assert_exact(model, samples, call=lambda model, sample: model(*sample, None))


def test_labels_beside_a_mapping_of_several_inputs():
    report = nt.recalibrate(TwoTowers(), [captioned(8)], keep=0, validate=[(captioned(8), torch.randint(4, (8,)))])
    assert report.validation.samples == 8


def test_a_decoder_of_the_same_length_has_its_own_mask():
    def forward(model, batch):
        source = model["encoder"](batch["x"]).mT
        return model["decoder"](F.scaled_dot_product_attention(batch["decoder_x"].mT, source, source).mT)

    model, (x, mask) = nn.ModuleDict({name: nn.BatchNorm1d(3) for name in ("encoder", "decoder")}), padded()
    batch = {"x": x, "attention_mask": mask, "decoder_x": x.roll(1, 0), "decoder_attention_mask": mask.roll(1, 0)}
    assert nt.recalibrate(model, [batch], forward=forward, keep=0).exact
    samples = [{"x": alone(x)[i], "decoder_x": alone(x)[i - 1]} for i in range(6)]
    assert_exact(model, samples, call=forward)


def test_inputs_that_are_blank_at_the_padding_are_cut_along_and_others_stay_whole():
    def forward(model, batch):
        return model(batch["x"] + batch["times"][:, None] + batch["speaker"][..., None])

    layer, (x, mask) = nn.BatchNorm1d(3), padded()
    batch = {"x": x, "attention_mask": mask, "times": torch.rand(6, 24) * mask, "speaker": torch.randn(6, 3)}
    assert nt.recalibrate(layer, [batch], forward=forward, keep=0).exact
    assert_statistics(layer, forward(torch.clone, batch).mT[mask])


def test_a_second_sequence_with_lengths_of_its_own_is_not_called_exact():
    x, mask = padded(0)
    batch = {"x": x, "attention_mask": mask, "x_b": x.roll(1, 0), "attention_mask_b": mask.roll(1, 0)}
    report = nt.recalibrate(nn.BatchNorm1d(3), [batch], forward=lambda model, batch: model(batch["x_b"]), keep=0)
    assert not report.exact and was_resized(report)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_of_one_length_gets_the_mask_resized(device):
    def forward(self, x):
        x = x + self.positions
        return self.whole(x), self.halved(x[..., ::2]), self.tokens(x.mT.flatten(0, 1)), self.pooled(x[..., 0])

    norms = {name: nn.BatchNorm1d(3) for name in ("whole", "halved", "tokens", "pooled")}
    model, (x, mask) = Net(forward, positions=nn.Parameter(torch.randn(3, 24)), **norms), padded()
    batches = [{"x": x, "attention_mask": mask}]
    report = nt.recalibrate(model, batches, method="exact", device=device)
    assert not report.exact and was_resized(report) and was_resized(nt.drift(model, batches, device=device))
    x = (x + model.positions).detach().mT
    assert_statistics(model.whole, x[mask])
    assert_statistics(model.halved, x[:, ::2][mask[:, ::2]])
    assert_statistics(model.tokens, x[mask])
    assert_statistics(model.pooled, x[:, 0])


def test_a_sample_that_is_shorter_than_a_kernel_still_counts():
    model, (x, mask) = before_a_norm(lambda self, x: self.conv(x).amax(2), conv=nn.Conv1d(3, 3, 10))(), padded(0)
    report = nt.recalibrate(model, [{"x": x, "attention_mask": mask}], keep=0)
    assert not report.exact and was_resized(report)
    assert_exact(model, [x])


def test_a_mask_with_holes_selects_its_positions():
    layer, x, mask = nn.BatchNorm2d(3), pictures(4, 8), torch.rand(4, 8, 8) > 0.5
    assert was_resized(nt.recalibrate(layer, [x], mask=lambda _: mask))
    assert_statistics(layer, x.movedim(1, -1)[mask])


def test_a_mask_of_frames_beside_a_waveform():
    model, (x, mask) = nn.Sequential(nn.AvgPool1d(4), nn.BatchNorm1d(3)), padded()
    assert was_resized(nt.recalibrate(model, [x.repeat_interleave(4, -1)], mask=lambda _: mask))
    assert_statistics(model[1], x.mT[mask])


@pytest.mark.parametrize("samples", [6, 24])
def test_an_input_with_time_first(samples):
    layer, (x, mask) = nn.BatchNorm1d(3), padded(lengths=torch.randint(1, 25, (samples,)))
    nt.recalibrate(layer, [x.permute(2, 0, 1)], forward=lambda m, x: m(x.permute(1, 2, 0)), mask=lambda _: mask)
    assert_statistics(layer, x.mT[mask])


def test_a_batch_that_comes_packed():
    model, (x, mask) = before_a_norm(lambda self, packed: pad_packed_sequence(packed, True)[0].mT)(), padded(0)
    packed = pack_padded_sequence(x.mT, LENGTHS, batch_first=True, enforce_sorted=False)
    nt.recalibrate(model, [packed], mask=lambda _: mask, keep=0)
    assert_statistics(model.norm, x.mT[mask])


def test_a_batch_with_names_and_other_things_that_cannot_be_cut():
    layer, (x, mask) = nn.BatchNorm1d(3), padded()
    batch = {"x": x, "attention_mask": mask, "files": ["a.wav"] * 6, "graph_attention_mask": torch.eye(5).to_sparse()}
    assert was_resized(nt.recalibrate(layer, [batch], forward=lambda model, batch: model(batch["x"])))
    assert_statistics(layer, x.mT[mask])


def test_a_swap_does_not_depend_on_what_fills_the_padding():
    def swapped(fill):
        torch.manual_seed(0)
        model, (x, mask) = layers(nn.Conv1d(3, 3, 3, padding=1))(), padded(fill, LENGTHS.repeat(8))
        nt.swap(model, groups=1, data=[{"input": x, "attention_mask": mask}])
        return model.state_dict()

    torch.testing.assert_close(swapped(0), swapped(50), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", [(5, 24), (6, 24, 24)])
def test_a_mask_that_does_not_fit_names_the_layer(shape):
    model, x = before_a_norm(lambda self, x: x)(), torch.randn(6, 3, 24)
    with unchanged(model), pytest.raises(nt.DataError, match="layer norm"):
        nt.recalibrate(model, [x], mask=lambda batch: (torch.arange(24) < 20).expand(shape))


def test_an_additive_mask_is_refused():
    x, mask = padded(0)
    with pytest.raises(nt.DataError, match="boolean"):
        nt.recalibrate(nn.BatchNorm1d(3), [{"input": x, "attention_mask": (~mask) * -1e4}])


def test_a_layer_that_the_mask_empties_is_not_called_unreached():
    model, mask = layers(nn.Conv1d(3, 3, 5, 8))(), ((torch.arange(24) - 2).abs() < 2).expand(6, -1)
    report = nt.recalibrate(model, [padded(0)[0]], mask=lambda _: mask, keep=0)
    assert [skip.reason for skip in report.skipped] == ["the mask leaves none of its positions"]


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
    ],
    ids=["positional", "through forward", "nested", "field"],
)
def test_an_attention_mask_is_applied_wherever_it_is(pack, forward):
    model, (x, mask) = TakesMask(), padded(0)
    nt.recalibrate(model, [pack(x, mask)], forward=forward, keep=0)
    assert_statistics(model.norm, x.mT[mask])


def taking(parameter):
    """A model whose forward has this second parameter."""
    names = {}
    exec(f"def forward(self, x, {parameter}): return self[0](x)", names)
    return type("Taking", (nn.Sequential,), names)(nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    ("parameter", "mark"),
    [
        ("attention_mask=None", lambda mask: mask.long()),
        ("src_key_padding_mask", lambda mask: ~mask),
        ("lengths", lambda mask: mask.sum(1)),
        ("input_lens=None", lambda mask: mask.sum(1)),
        ("lengths=None", lambda mask: mask.float().mean(1)),
    ],
)
@pytest.mark.parametrize("longest", [24, 21])
@pytest.mark.parametrize("as_mapping", [False, True])
def test_masks_and_lengths_of_a_certain_convention_are_applied(parameter, mark, longest, as_mapping):
    model, (x, mask) = taking(parameter), padded(0, LENGTHS.clamp_max(longest))
    batch = {"x": x, parameter.partition("=")[0]: mark(mask)} if as_mapping else (x, mark(mask))
    assert nt.recalibrate(model, [batch], keep=0).exact
    assert_statistics(model[0], x.mT[mask])


@pytest.mark.parametrize(
    ("parameter", "mark"),
    [
        ("padding_mask", lambda mask: ~mask),
        ("mask=None", lambda mask: mask),
        ("x_mask", lambda mask: mask[:, None].float()),
        ("lengths", lambda mask: mask.sum(1) // 2),
    ],
)
@pytest.mark.parametrize("forward", [None, lambda model, batch: model(*batch)])
def test_others_need_the_users_word(parameter, mark, forward):
    model, (x, mask) = taking(parameter), padded(0)
    data, options = [(x, mark(mask))], {"forward": forward, "keep": 0}
    with unchanged(model), pytest.raises(nt.DataError, match=r"may mark padding.*mask=False"):
        nt.recalibrate(model, data, **options)
    nt.recalibrate(model, data, mask=lambda _: mask, **options)
    assert_statistics(model[0], x.mT[mask])
    nt.recalibrate(model, data, mask=False, **options)
    assert_statistics(model[0], x.mT.flatten(0, 1))


@pytest.mark.parametrize("pack", [lambda x, y: (x, y, LENGTHS), lambda x, y: (x, LENGTHS.tolist(), y)])
@pytest.mark.parametrize("forward", [None, lambda model, batch: model(batch[0])])
def test_lengths_behind_the_labels_or_in_a_list(pack, forward):
    model, (x, mask) = taking("input_sizes=None"), padded(0)
    nt.recalibrate(model, [pack(x, LENGTHS % 3)], forward=forward, keep=0)
    assert_statistics(model[0], x.mT[mask])


def test_a_second_mask_is_not_dropped():
    x, mask = padded(0)
    batch = {"x": x, "attention_mask": mask, "doc_attention_mask": mask.roll(1, 0)}
    with pytest.raises(nt.DataError, match="doc_attention_mask"):
        nt.drift(TakesMask(), [batch])


@pytest.mark.parametrize("parameter", ["attention_mask=None", "lengths=None"])
def test_labels_in_the_place_of_an_optional_mask_or_lengths_are_left_alone(parameter):
    x, mask = padded(0)
    for labels in (LENGTHS % 2, LENGTHS % 5 + 4, mask * 7, nn.functional.one_hot(LENGTHS), torch.rand(6)):
        assert nt.recalibrate(taking(parameter), [(x, labels)]).mask is None


def test_relative_lengths_cover_all_of_a_cut_sample():
    class Speaker(nn.BatchNorm1d):
        def forward(self, x, lengths):
            real = torch.arange(x.shape[2]) < (lengths * x.shape[2]).round()[:, None, None]
            return super().forward((x * real).sum(2) / real.sum(2))

    model, (x, _) = Speaker(3), padded(0)
    nt.recalibrate(model, [(x, LENGTHS / 24)], keep=0)
    assert_statistics(model, torch.cat([sample.mean(2) for sample in alone(x)]))
