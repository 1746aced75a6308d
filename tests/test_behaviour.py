"""Probes and data flow. Every class here has a name that says nothing, or misleads."""

import importlib

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import normtools as nt
from support import Net, Whitener


class Thing(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.zeros(shape)) if shape else None

    def forward(self, x):
        return self.function(x) if self.w is None else self.function(x) * self.w


def standardise(axes, eps=1e-5, outside=False, correction=0):
    def function(x):
        var, mean = torch.var_mean(x, axes, correction=correction, keepdim=True)
        return (x - mean) / (var.sqrt() + eps if outside else (var + eps).sqrt())

    return function


def deep(layer, *shape):
    return nt.inspect(nn.Sequential(layer), example=torch.randn(shape))


def codes(report):
    return {finding.code for finding in report.findings} - {"untrained"}


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (Whitener(6), (4, 5, 6), ("batch", (0, 1), None, True, True, False, True, 1e-4, "inside")),
        (Thing(standardise((0, 2)), 6, 1), (4, 6, 5), ("batch", (0, 2), None, True, True, True, False, 1e-5, "inside")),
        (Thing(standardise(-1, 1e-6), 6), (1, 6, 6), ("layer", (2,), None, True, False, False, False, 1e-6, "inside")),
        (
            Thing(standardise(-1, 1e-6, True, 1), 6),
            (2, 5, 6),
            ("layer", (2,), None, True, False, False, False, 1e-6, "outside"),
        ),
        (
            Thing(lambda x: x * (x.square().mean(-1, True) + 1e-8).rsqrt(), 6),
            (2, 5, 6),
            ("rms", (2,), None, False, False, False, False, 1e-8, "inside"),
        ),
        (
            Thing(lambda x: x / (x.square().mean(-1, True).sqrt() + 1e-3), 6),
            (2, 6),
            ("rms", (1,), None, False, False, False, False, 1e-3, "outside"),
        ),
        (Thing(standardise(-1, 0), 6), (2, 6), ("layer", (1,), None, True, False, False, False, 0, None)),
        (
            Thing(standardise((1, 2)), 6, 6),
            (2, 6, 6),
            ("layer", (1, 2), None, True, False, False, False, 1e-5, "inside"),
        ),
        (
            Thing(standardise(1), 6, 1, 1),
            (2, 6, 6, 6),
            ("layer", (1,), None, True, False, False, False, 1e-5, "inside"),
        ),
        (
            Thing(standardise((1, 2, 3)), 6, 1, 1),
            (2, 6, 6, 6),
            ("group", (1, 2, 3), 1, True, False, False, False, 1e-5, "inside"),
        ),
        (
            Thing(lambda x: F.group_norm(x, 3)),
            (2, 6, 1, 1),
            ("group", (1, 2, 3), 3, True, False, False, False, 1e-5, "inside"),
        ),
        (Thing(standardise(2), 6, 1), (2, 6, 6), ("instance", (2,), None, True, False, False, False, 1e-5, "inside")),
        (
            Thing(lambda x: standardise(-1)(x).relu()),
            (2, 16),
            ("other", (1,), None, True, False, False, False, None, None),
        ),
    ],
)
def test_hand_written_norms(layer, shape, expected):
    (found,) = deep(layer, *shape).layers
    assert tuple(vars(found.behaviour).values()) == expected
    assert (found.kind, found.axes, found.eps) == (expected[0], expected[1], expected[7])


@pytest.mark.parametrize(
    "function",
    [
        torch.tanh,
        torch.sign,
        lambda x: x.softmax(-1),
        lambda x: x - x.mean(-1, True),
        lambda x: x.flip(-1),
        lambda x: x * 0,
        lambda x: x,
    ],
)
def test_other_things_called_norm_are_not_norms(function):
    assert deep(type("FancyNorm", (Thing,), {})(function, 6), 4, 6).layers == ()


def test_containers_are_not_norms():
    model = nn.Sequential(
        timm.layers.ConvNormAct(4, 4),
        type("LayerNorm", (Net,), {})(lambda s, x: s.inner(x), inner=Thing(standardise(1))),
    )
    assert [layer.name for layer in nt.inspect(model, example=torch.randn(8, 4, 5, 5)).layers] == ["0.bn", "1.inner"]


def test_what_a_probe_cannot_settle_is_unknown():
    class Picky(nn.LayerNorm):
        def forward(self, x):
            if len(x) != 1 or (self.training and x.std() > 0):
                raise ValueError
            return super().forward(x)

    (layer,) = deep(Picky(6), 1, 6).layers
    assert (layer.behaviour.kind, layer.behaviour.mixes_samples_in_eval, layer.axes, layer.centered) == (
        "unknown",
        None,
        None,
        None,
    )


TIMM = [
    name
    for name in dir(timm.layers)
    if name.startswith(
        (
            "LayerNorm",
            "RmsNorm",
            "SimpleNorm",
            "EvoNorm",
            "FilterResponse",
            "GroupNorm",
            "BatchNormAct",
            "GlobalResponseNorm",
            "SyncBatch",
        )
    )
    and not name.endswith("Mlp")
]


@pytest.mark.parametrize(
    "build",
    [
        *(getattr(timm.layers, name) for name in TIMM),
        timm.layers.norm_act.FrozenBatchNormAct2d,
        timm.layers.SplitBatchNorm2d,
        nn.BatchNorm2d,
        nn.InstanceNorm2d,
        nn.LayerNorm,
        nn.RMSNorm,
        lambda n: nn.LayerNorm((4, n)),
        lambda n: nn.GroupNorm(1, n),
        lambda n: nn.GroupNorm(n, n),
        lambda n: nn.LocalResponseNorm(3),
    ],
)
def test_probes_agree_with_the_catalog(build):
    split = isinstance(build(64), timm.layers.SplitBatchNorm2d)
    report = deep(build(8), 8, 8, 4, 4) if split else deep(build(64), 2, 64, 4, 64)
    layer = report.layers[0]
    assert "catalog-mismatch" not in codes(report)
    assert layer.kind == nt.inspect(build(64)).layers[0].kind
    assert layer.behaviour.axes is not None


def test_a_wrong_registration_is_noticed():
    class Liar(Thing):
        pass

    nt.register(Liar, "rms", eps=1e-5)
    report = deep(Liar(standardise(-1), 6), 2, 6)
    assert (codes(report), report.layers[0].kind) == ({"catalog-mismatch"}, "layer")


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        ("t5.T5LayerNorm", {}, ("rms", (3,), False, 1e-6)),
        ("llama.LlamaRMSNorm", {"eps": 1e-5}, ("rms", (3,), False, 1e-5)),
        ("gemma.GemmaRMSNorm", {}, ("rms", (3,), False, 1e-6)),
        ("qwen2.Qwen2RMSNorm", {}, ("rms", (3,), False, 1e-6)),
        ("convnext.ConvNextLayerNorm", {"data_format": "channels_first"}, ("layer", (1,), True, 1e-6)),
        ("convnext.ConvNextLayerNorm", {}, ("layer", (3,), True, 1e-6)),
        ("detr.DetrFrozenBatchNorm2d", {}, ("frozen_batch", (), True, 1e-5)),
    ],
)
def test_transformers_norms(path, options, expected):
    family, name = path.split(".")
    layer = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(8, **options)
    seen = deep(layer, 2, 8, 8, 8).layers[0].behaviour
    assert (seen.kind, seen.axes, seen.centered, seen.eps) == expected


def test_gpt2_is_pre_norm_and_bert_is_post_norm():
    gpt2 = transformers.GPT2Model(
        transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
    )
    bert = transformers.BertModel(
        transformers.BertConfig(
            num_hidden_layers=2, hidden_size=16, num_attention_heads=2, intermediate_size=8, vocab_size=9
        )
    )
    example = {"input_ids": torch.randint(9, (2, 5))}
    assert [layer.placement for layer in nt.inspect(gpt2, example=example).layers] == ["pre"] * 4 + ["final"]
    assert [layer.placement for layer in nt.inspect(bert, example=example).layers] == [None] + ["post"] * 4


def test_shapes_calls_and_producers():
    model = Net(
        lambda s, x: s.norm(s.norm(s.conv(x))), conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), idle=nn.BatchNorm2d(4)
    )
    report = nt.inspect(model, example=torch.randn(2, 3, 7, 7))
    used, idle = report.layers
    assert (used.input_shape, used.values_per_channel, used.calls, used.fed_by, used.placement) == (
        (2, 4, 5, 5),
        50,
        2,
        "conv",
        None,
    )
    assert (idle.calls, codes(report)) == (0, {"not-reached"})


@pytest.mark.parametrize(
    ("code", "bad", "bad_shape", "good", "good_shape"),
    [
        ("few-values", nn.BatchNorm1d(4), (2, 4), None, (32, 4)),
        ("one-value-groups", nn.GroupNorm(4, 4), (2, 4, 1, 1), None, (2, 4, 3, 3)),
        ("ambiguous-axis", nn.LayerNorm(6), (2, 6, 6), None, (6, 5, 6)),
        ("padding-may-count", nn.BatchNorm1d(4), (8, 4, 9), None, (8, 4)),
        (
            "dropout-before-batchnorm",
            nn.Sequential(nn.Dropout(), nn.Linear(4, 4), nn.BatchNorm1d(4)),
            (8, 4),
            nn.Sequential(nn.Dropout(0), nn.BatchNorm1d(4), nn.Dropout()),
            (8, 4),
        ),
    ],
)
def test_hazards_and_their_controls(code, bad, bad_shape, good, good_shape):
    assert codes(deep(bad, *bad_shape)) == {code}
    assert codes(deep(good or bad, *good_shape)) == set()
