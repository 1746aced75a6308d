"""Swap, freeze, sync and fold."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d, Conv2dSame, StdConv2d
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import normtools as nt
from support import (
    DEVICES,
    Net,
    Whitener,
    cnn,
    outputs,
    pictures,
    precision,
    randomised,
    snapshot,
    tiny_timm,
    unchanged,
)

BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def by_hand(x, to, groups, eps):
    if to in ("layer", "rms"):
        centred = x - x.mean(1, keepdim=True) if to == "layer" else x
        return centred / (centred.square().mean(1, keepdim=True) + eps).sqrt()
    z = x.reshape(len(x), groups, -1)
    return ((z - z.mean(2, keepdim=True)) / (z.var(2, correction=0, keepdim=True) + eps).sqrt()).view(x.shape)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@pytest.mark.parametrize("to", ["group", "layer", "instance", "rms"])
def test_swap_computes_the_named_norm_with_the_same_parameters(to, rank):
    model = randomised(nn.Sequential(BATCH_NORMS[rank](8, eps=1e-3))).double().eval()
    weight, bias, x = model[0].weight, model[0].bias, torch.randn(3, 8, *[4] * (rank - 2), dtype=torch.float64)
    nt.swap(model, to, groups=4, example=x)
    groups = 2 if rank == 2 else 8 if to == "instance" else 4
    shape = (-1, *[1] * (rank - 2))
    torch.testing.assert_close(model(x), by_hand(x, to, groups, 1e-3) * weight.view(shape) + bias.view(shape))
    assert model[0].weight is weight and model[0].bias is bias
    assert not any(module.training for module in model.modules())
    assert model(x).is_contiguous()


def test_an_untrained_model_gets_torchs_class_with_up_to_32_groups():
    model = nn.Sequential(nn.BatchNorm2d(72), nn.BatchNorm2d(88), nn.BatchNorm2d(64))
    report = nt.swap(model)
    assert [layer.groups for layer in report.layers] == [layer.num_groups for layer in model] == [24, 22, 32]
    assert {type(layer) for layer in model} == {nn.GroupNorm}
    assert "22" in str(report)
    assert all((layer.weight == 1).all() and not layer.bias.any() for layer in model)


@pytest.mark.parametrize("to", ["group", "layer", "instance", "rms"])
@pytest.mark.parametrize(("layer", "shape"), [(nn.BatchNorm1d(4), (5, 4)), (nn.BatchNorm2d(32), (5, 32, 1, 1))])
def test_no_group_is_degenerate(to, layer, shape):
    model, x = nn.Sequential(copy.deepcopy(layer)), torch.randn(shape)
    nt.swap(model, to, example=x if len(shape) == 4 else None)
    assert (model(x) - model(x + 0.1 * torch.randn(shape))).abs().mean() > 0.01
    assert model(x[:1]).shape == x[:1].shape


def test_a_declared_input_size_reveals_pooled_maps():
    report = nt.swap(timm.create_model("mobilenetv4_conv_small_050"), "instance", dry_run=True)
    assert report.layers[-1].after == "GroupNormAct"
    assert report.layers[0].after == "InstanceNormAct"


def test_swap_keeps_settings_aliases_and_hooks():
    shared, no_bias, calls = nn.BatchNorm2d(4), nn.BatchNorm2d(4), []
    no_bias.bias = None
    shared.weight.requires_grad_(False)
    handle = shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.BatchNorm2d(4, affine=False).eval(), no_bias, shared)
    assert len(nt.swap(model, data=torch.randn(20, 4, 3, 3)).layers) == 3
    assert model[0] is model[3] and isinstance(model[0], nn.GroupNorm)
    assert (model[1].weight, model[1].bias, model[2].bias) == (None, None, None)
    assert (model[0].weight.requires_grad, model[0].bias.requires_grad) == (False, True)
    assert (model[0].training, model[1].training) == (True, False)
    calls.clear()
    model(torch.randn(2, 4, 3, 3)).sum().backward()
    handle.remove()
    model(torch.randn(2, 4, 3, 3))
    assert len(calls) == 2


def test_dry_run_changes_nothing():
    model, x = cnn(), pictures()
    with unchanged(model):
        plan = nt.swap(model, groups=32, data=x, dry_run=True)
    assert (
        [layer.groups for layer in plan.layers]
        == [layer.groups for layer in nt.swap(model, groups=32, data=x).layers]
        == [8, 16, 3]
    )


def test_what_is_not_understood_is_skipped_until_registered():
    class Noisy(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    class Verbose(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x)

    class Renamed(nn.BatchNorm2d):
        pass

    pruned = prune.l1_unstructured(nn.BatchNorm2d(4), "weight", 0.5)
    model = nn.Sequential(Noisy(4), Verbose(4), Whitener(4), pruned, Renamed(4))
    assert [s.name for s in nt.swap(model).skipped] == ["0", "1", "2", "3"]
    nt.register(Noisy, "batch")
    nt.register(Verbose, "batch")
    assert [layer.name for layer in nt.swap(model).layers] == ["1"]


def test_quantisation_aware_layers_are_left_alone():
    from torch.ao.nn.intrinsic.qat import ConvBn2d

    model = nn.Sequential(ConvBn2d(3, 4, 1, qconfig=torch.ao.quantization.get_default_qat_qconfig()), nn.BatchNorm2d(4))
    assert [s.name for s in nt.swap(model).skipped] == ["0.bn"]


def frozen_layers():
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    fused = timm.layers.norm_act.FrozenBatchNormAct2d(8)
    return randomised(nn.Sequential(torchvision.ops.FrozenBatchNorm2d(8, eps=1e-3), DetrFrozenBatchNorm2d(8), fused))


def test_frozen_layers_of_other_libraries():
    x = torch.randn(10, 8, 4, 4)
    for edit in (nt.unfreeze, lambda model: nt.swap(model, data=x)):
        model = frozen_layers().eval()
        before = model(x)
        assert len(edit(model).layers) == 3
        assert model(x).min() == 0
        if edit is nt.unfreeze:
            torch.testing.assert_close(model(x), before)
            assert type(model[0]) is nn.BatchNorm2d
            model.train()(x).sum().backward()


def norm_outputs(model, x):
    seen = []
    handles = [
        model[i].register_forward_hook(lambda _, __, y: seen.append(y.double().movedim(1, -1).flatten(0, -2).clone()))
        for i in (1, 4, 9)
    ]
    outputs(model, x)
    for handle in handles:
        handle.remove()
    return seen


def each_left_out(x):
    """The ways to hold out one sample, which is a fifth of up to nine."""
    return [(torch.cat([x[:i], x[i + 1 :]]), x[i : i + 1]) for i in range(len(x))]


@pytest.mark.parametrize(
    ("to", "rebalance", "device"),
    [("group", False, "cpu"), ("group", True, "cuda"), ("layer", True, "cpu"), ("rms", True, "cpu")],
)
def test_the_fit_matches_each_channels_moments(to, rebalance, device):
    model, x = cnn(), pictures(9)
    nt.recalibrate(model, pictures() * 1.2, keep=0)
    original = copy.deepcopy(model)
    with precision():
        report = nt.swap(model, to, groups=2, data=iter(x.split(3)), rebalance=rebalance, device=device)

    def first_gap(samples):
        return norm_outputs(original, samples)[0] - norm_outputs(model, samples)[0]

    fitted, held = min(each_left_out(x), key=lambda split: first_gap(split[0]).mean(0).norm())
    for old, new in zip(norm_outputs(original, fitted), norm_outputs(model, fitted), strict=True):
        torch.testing.assert_close(new.mean(0), old.mean(0), atol=2e-3, rtol=0)
        torch.testing.assert_close(new.std(0), old.std(0), atol=0, rtol=2e-3)
    for i in (1, 4, 9):  # A channel that is flipped in the layer before is flipped back by its weight.
        flips = (model[i - 1].weight * original[i - 1].weight).flatten(1).sum(1).sign()
        assert torch.equal(model[i].weight.sign() * flips, original[i].weight.sign())
        assert model[i - 1].weight.norm().item() == pytest.approx(original[i - 1].weight.norm().item(), rel=1e-4)

    old, new = outputs(original, held), outputs(model, held)
    assert (report.samples, report.agreement.samples) == (8, 1)
    assert report.agreement.top1 == (old.argmax(1) == new.argmax(1)).double().mean()
    assert report.agreement.relative_error == pytest.approx(((old - new).norm() / old.norm()).item(), rel=1e-2)
    spread = norm_outputs(original, fitted)[0].var(0).mean()
    assert report.layers[0].error == pytest.approx((first_gap(held).square().mean() / spread).sqrt().item(), rel=1e-2)


def test_rebalancing_leaves_channels_centred_equal_and_far_above_eps():
    model, x = cnn(), pictures(4)  # Too few to hold any out.
    model[0].weight.data *= torch.logspace(-1, 1, 8).view(8, 1, 1, 1)
    nt.swap(model, data=x)
    var, mean = torch.var_mean(model[0](x), (0, 2, 3))
    assert mean.abs().max() < 1e-3 * var.min().sqrt()
    assert var.max() / var.min() < 1.01
    assert var.min() > 100 * model[1].eps


@pytest.mark.parametrize("options", [{}, {"memory": 1}])
def test_a_fifth_is_held_out_of_a_single_batch_and_of_many(options):
    data = pictures(50).split(5 if options else 50)
    report = nt.swap(cnn(), data=data, rebalance=True, **options)
    assert (report.samples, report.agreement.samples) == (40, 10)


@pytest.fixture
def efficientnet():
    return tiny_timm("test_efficientnet", num_classes=3)


@pytest.mark.parametrize("edit", [nt.freeze, nt.sync, "fold", nt.swap])
def test_fused_activations_survive(edit, efficientnet):
    x, calls = pictures(2, 64), []
    for module in efficientnet.modules():
        if isinstance(module, nn.SiLU):
            module.register_forward_hook(lambda *_: calls.append(1))
    before, expected = efficientnet(x), len(calls)
    norms = sum(isinstance(module, BatchNormAct2d) for module in efficientnet.modules())
    report = nt.fold(efficientnet, x) if edit == "fold" else edit(efficientnet)
    calls.clear()
    after = efficientnet(x)
    assert (len(report.layers), len(calls)) == (norms, expected) and expected
    if edit is not nt.swap:
        torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_swapped_efficientnet_trains_under_opacus(efficientnet):
    from opacus import PrivacyEngine

    x = pictures(4, 32)
    nt.swap(efficientnet)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(4) % 3), 4)
    optimiser, before = torch.optim.SGD(efficientnet.parameters(), 0.1), efficientnet.bn1.weight.clone()
    model, optimiser, loader = PrivacyEngine().make_private(
        module=efficientnet.train(), optimizer=optimiser, data_loader=loader, noise_multiplier=0.0, max_grad_norm=1.0
    )
    x, y = next(iter(loader))
    F.cross_entropy(model(x), y).backward()
    assert efficientnet.bn1.weight.grad_sample.shape == (len(x), len(before))
    optimiser.step()
    assert efficientnet.bn1.weight.isfinite().all()
    assert not torch.equal(efficientnet.bn1.weight, before)


@pytest.mark.parametrize("to", ["group", "layer", "instance", "rms"])
def test_swapped_models_suit_func_compile_export_and_pickle(to):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 1), BatchNormAct2d(8), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
        pictures(5),
    )
    nt.swap(model, to, example=x)
    torch.compiler.reset()
    expected = model(x)
    torch.testing.assert_close(
        torch.func.vmap(lambda sample: model(sample[None])[0])(x), expected, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), expected)


@pytest.mark.parametrize(
    ("layer", "rank"),
    [(nn.BatchNorm1d(4), 2), (nn.BatchNorm1d(4), 3), (BatchNormAct2d(4), 4), (nn.BatchNorm3d(4, affine=False), 5)],
)
def test_freeze_is_exact_survives_train_and_is_reversible(layer, rank):
    layer = randomised(copy.deepcopy(layer))
    layer.momentum, layer.num_batches_tracked = 0.03, torch.tensor(17)
    model, x = nn.Sequential(layer), torch.randn(5, 4, *[3] * (rank - 2))
    expected, before, keys = outputs(model, x), snapshot(model), list(model.state_dict())
    nt.freeze(model, parameters=True)
    assert torch.equal(model.train()(x), expected)
    assert list(model.state_dict()) == keys
    assert not any(p.requires_grad for p in model.parameters())
    assert [s.reason for s in nt.freeze(model).skipped] == ["already frozen"]
    nt.unfreeze(model)
    assert snapshot(model) == before


def test_unfreeze_after_a_move_and_a_copy():
    model, x = cnn(), pictures().double()
    nt.freeze(model, layers="1")
    assert model[1].weight.requires_grad
    model = copy.deepcopy(model.double())
    expected = outputs(model, x)
    nt.unfreeze(model)
    assert torch.equal(outputs(model, x), expected)


def test_sync_and_unsync():
    model, x = cnn(), pictures()
    before, expected = snapshot(model), outputs(model, x)
    nt.sync(model)
    assert type(model[1]) is nn.SyncBatchNorm
    nt.unsync(model)
    assert snapshot(model) == before
    for foreign in (
        nn.SyncBatchNorm.convert_sync_batchnorm(model),
        timm.layers.convert_sync_batchnorm(tiny_timm("test_efficientnet")),
    ):
        expected = outputs(foreign, x)
        nt.unsync(foreign)
        assert not any(isinstance(module, nn.SyncBatchNorm) for module in foreign.modules())
        assert torch.equal(outputs(foreign, x), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layer", "rank"),
    [
        (nn.Linear(4, 4), 2),
        (nn.Conv1d(4, 4, 3, bias=False), 3),
        (nn.Conv2d(4, 4, 3, groups=2, padding=1, padding_mode="reflect"), 4),
        (nn.Conv3d(4, 4, 2), 5),
        (nn.ConvTranspose1d(4, 4, 3), 3),
        (nn.ConvTranspose2d(4, 4, 3, groups=2), 4),
        (nn.ConvTranspose3d(4, 6, 2, groups=2, bias=False), 5),
        (Conv2dSame(4, 4, 3, stride=2), 4),
    ],
)
def test_fold_keeps_outputs(layer, rank, device):
    norm = BATCH_NORMS[rank](getattr(layer, "out_channels", 4))
    model = randomised(nn.Sequential(copy.deepcopy(layer), norm)).to(device, torch.float64)
    example, x = torch.randn(2, 3, 4, *[5] * (rank - 2), dtype=torch.float64, device=device)
    expected, weight = outputs(model, x), model[0].weight
    assert nt.fold(model, example).layers[0].into == "0"
    assert type(model[1]) is nn.Identity and model[0].weight is weight
    torch.testing.assert_close(model(x), expected)


def test_fold_follows_data_not_attribute_order_or_tracing():
    def forward(self, x):
        y = self.norm(self.second(self.first(x)).flatten(0, 1))
        return y if y.sum().item() != 0 else -y

    model, x = (
        Net(forward, first=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), second=nn.Linear(4, 4)),
        torch.randn(2, 3, 4),
    )
    expected = outputs(model, x)
    assert nt.fold(model, x).layers[0].into == "second"
    torch.testing.assert_close(model(x), expected)


def stores(self, x):
    self.feature = self.conv(x)
    return self.norm(self.feature)


class IgnoresBias(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


@pytest.mark.parametrize(
    ("forward", "conv", "reason"),
    [
        (lambda s, x: s.conv(x) + s.norm(x), None, "does not come straight"),
        (lambda s, x: s.norm(s.conv(x).relu_()), None, "does not come straight"),
        (lambda s, x: s.norm(y := s.conv(x)) + y, None, "used elsewhere"),
        (lambda s, x: (s.norm(y := s.conv(x)), y[:, :1]), None, "used elsewhere"),
        (stores, None, "used elsewhere"),
        (lambda s, x: s.norm(s.conv(x)) + s.conv(x), None, "without this norm"),
        (lambda s, x: s.norm(s.conv(x)) * s.conv.weight.sum(), None, "without this norm"),
        (lambda s, x: s.norm(s.conv(x)) + s.norm(x), None, "does not come straight"),
        (lambda s, x: s.norm(s.conv(x)) + s.norm.running_var[0], None, "reads its"),
        (lambda s, x: s.norm(s.conv(x)) + s.norm.weight[0], None, "reads its"),
        (lambda s, x: s.norm(s.conv(x).transpose(1, 2)), None, "another axis"),
        (lambda s, x: s.norm(s.conv(x)), lambda: nn.Linear(4, 4), "another axis"),
        (lambda s, x: s.norm(s.conv(x)), lambda: StdConv2d(4, 4, 1), "computes its weights"),
        (lambda s, x: s.norm(s.conv(x)), lambda: IgnoresBias(4, 4, 1, bias=False), "computes its weights"),
        (
            lambda s, x: s.norm(s.conv(x)),
            lambda: prune.l1_unstructured(nn.Conv2d(4, 4, 1), "weight", 0.5),
            "computes its weights",
        ),
        (lambda s, x: s.conv(x), None, "not reached"),
    ],
)
def test_unsafe_pairs_are_not_folded(forward, conv, reason):
    model, x = (
        Net(forward, conv=conv() if conv else nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4)),
        torch.randn(2, 4, 4, 4),
    )
    with unchanged(model):
        assert reason in nt.fold(model, x).skipped[0].reason


def test_fold_rolls_back_when_outputs_differ():
    model = Net(
        lambda s, x: s.norm(s.conv(x)) * isinstance(s.norm, nn.BatchNorm2d),
        conv=nn.Conv2d(3, 4, 1, bias=False),
        norm=nn.BatchNorm2d(4),
    )
    x = pictures(2)
    with unchanged(model), pytest.raises(nt.ModelError, match="undone"):
        nt.fold(model, x)


def test_a_bare_norm_or_no_norm_is_an_error():
    with pytest.raises(nt.ModelError, match="Sequential"):
        nt.freeze(nn.BatchNorm2d(4))
    with pytest.raises(nt.ModelError, match="no BatchNorm"):
        nt.swap(nn.Sequential(nn.LayerNorm(4)))


def test_inplace_is_switched_off_only_where_that_is_safe_and_enough():
    def build(forward):
        return Net(forward, conv=nn.Conv2d(3, 3, 1), norm=nn.BatchNorm2d(3), act=nn.ReLU(inplace=True))

    def plain(s, x):
        return s.act(s.norm(s.conv(x)))

    def relies_on_it(s, x):
        s.act(y := s.norm(s.conv(x)))
        return y

    def residual(s, x):
        return s.act(s.norm(s.conv(x).add_(x)))

    for forward, options, inplace in [
        (plain, {}, False),
        (plain, {"keep_inplace": True}, True),
        (relies_on_it, {}, True),
        (residual, {}, True),
    ]:
        model = build(forward)
        nt.swap(model, example=pictures(2), **options)
        nt.save(model, "model.safetensors")
        assert model.act.inplace is nt.load("model.safetensors", model=build(forward)).act.inplace is inplace


@pytest.mark.parametrize("edit", [nt.swap, nt.unfreeze])
def test_a_frozen_layer_with_eps_zero_can_train_afterwards(edit):
    model = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(4, eps=0.0))
    edit(model)
    assert model.train()(torch.zeros(2, 4, 3, 3)).isfinite().all()


def test_a_swap_of_a_model_whose_forward_takes_a_gradient():
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.energy(x).sum(), x)[0]

    model = Net(forward, energy=cnn())
    assert len(nt.swap(model, groups=2, data=pictures().split(8)).layers) == 3
    assert outputs(model, pictures(2)).abs().sum() > 0


def test_a_fold_of_a_model_whose_output_holds_a_graph():
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)[0]

    model, x = Net(torch.enable_grad()(forward), energy=cnn()), pictures(4)
    expected = outputs(model, x)
    assert len(nt.fold(model, x).layers) == 3
    torch.testing.assert_close(outputs(model, x), expected)


def test_a_swap_whose_groups_hold_equal_values_is_judged_and_not_refused():
    model = Net(lambda self, z: self.norm(z[..., None, None].expand(-1, -1, 12, 12)), norm=nn.BatchNorm2d(8))
    nn.init.zeros_(model.norm.bias)
    batches = list(torch.randn(5, 8, 8))
    nt.recalibrate(model, batches)
    assert nt.swap(model, groups=8, data=batches).agreement.relative_error > 0.5


def test_a_fold_inside_an_autocast_block_holds_at_once():
    model, x = randomised(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))).eval(), torch.randn(4, 8)
    with torch.autocast("cpu"):
        expected = model(x)
        nt.fold(model, x)
        assert (model(x) - expected).norm() < 0.02 * expected.norm()


def test_a_forward_with_its_own_autocast_is_checked_at_that_precision():
    model, x = Net(torch.autocast("cpu")(lambda self, x: self.body(x)), body=cnn()), pictures()
    expected = outputs(model.body, x)
    assert len(nt.fold(model, x).layers) == 3
    torch.testing.assert_close(outputs(model.body, x), expected)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_nothing_is_folded_into_packed_weights(config):
    from torchao import quantization

    model = randomised(
        nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4), nn.BatchNorm1d(4))
    )
    quantization.quantize_(model, getattr(quantization, config)(), lambda module, name: name == "0")
    report = nt.fold(model, torch.randn(4, 32))
    assert [layer.name for layer in report.layers] == ["4"] and "quantisation" in report.skipped[0].reason


def test_a_blank_example_for_a_layer_that_is_mostly_switched_off():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))
    model[1].weight.data[:10] = 0
    nt.swap(model, example=torch.ones(2, 3, 12, 12))
    assert isinstance(model[1], nn.GroupNorm)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_folding_into_a_layer_that_was_pruned_without_correcting_out_channels(kind, bias):
    model, x = randomised(nn.Sequential(kind(3, 6, 3, groups=3, bias=bias), nn.BatchNorm2d(6))), pictures()
    model[0].out_channels = 12
    expected = outputs(model, x)
    assert len(nt.fold(model, x).layers) == 1
    torch.testing.assert_close(outputs(model, x), expected)


@pytest.mark.parametrize("size", [6, 8])
def test_layers_that_were_pruned_without_correcting_num_features(size):
    model, x = randomised(nn.Sequential(nn.Conv2d(3, size, 3), nn.BatchNorm2d(size))), pictures()
    model[1].num_features = 16
    frozen, expected = copy.deepcopy(model), outputs(model, x)
    nt.freeze(frozen)
    torch.testing.assert_close(outputs(frozen, x), expected)
    (layer,) = nt.swap(model, groups=4, data=x).layers
    assert layer.channels == model[1].num_channels == model[1].num_features == size
