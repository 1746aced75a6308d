"""Every way in which a model uses BatchNorm statistics."""

import copy
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.ao.quantization import MovingAverageMinMaxObserver
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import normtools as nt
from oracle import error
from support import Net, Whitener, assert_exact, assert_statistics, cnn, pictures, randomised, unchanged

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Please use quant"
)


replace = partial(nt.recalibrate, keep=0)


class Slimmable(nn.BatchNorm2d):
    def forward(self, x):
        held = (self.running_mean, self.running_var, self.weight, self.bias)
        return F.batch_norm(x, *(t[: x.shape[1]] for t in held), self.training)


def supernet():
    return randomised(
        nn.Sequential(nn.Conv2d(3, 5, 3), Slimmable(8), nn.ReLU(), nn.Conv2d(5, 2, 1), Slimmable(8))
    ).eval()


def assert_repaired_by_default_and_exactly(model, batches):
    """Make the statistics invalid, so that the default replaces them whole. It streams the data in several steps."""
    for options in ({"memory": 2**20}, {"method": "exact"}):
        for name, buffer in model.named_buffers():
            if name.endswith("running_var"):
                buffer.fill_(float("nan"))
        report = nt.recalibrate(model, batches, **options)
        assert report.changed and not report.skipped
        assert report.exact if "method" in options else report.waves > 1
        assert error(model, batches) < (1e-4 if report.exact else 0.3)


def with_a_shared_head():
    def forward(self, x):
        return [self.head(level) for level in (self.stem(x), self.stem(x)[..., ::2, ::2] * 2 + 1)]

    head = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    return Net(forward, stem=nn.Conv2d(3, 4, 3), head=head)


def hand_written():
    return randomised(nn.Sequential(nn.Linear(12, 6), Whitener(6), nn.ReLU(), nn.Linear(6, 5), Whitener(5)))


@pytest.mark.parametrize("build", [supernet, with_a_shared_head, hand_written])
def test_each_kind_of_site_is_repaired(build):
    assert_repaired_by_default_and_exactly(build().eval(), pictures(200).split(8))


@pytest.mark.parametrize("method", ["auto", "pooled", "ema"])
def test_only_the_slice_in_use_changes(method):
    model, batches = supernet(), pictures().split(8)
    model[1].running_var[7] = float("nan")
    before = copy.deepcopy(model)
    report = replace(model, batches, method=method)
    for index, width in ((1, 5), (4, 2)):
        old, new = before[index].running_var, model[index].running_var
        torch.testing.assert_close(new[width:], old[width:], rtol=0, atol=0, equal_nan=True)
        assert (new[:width] != old[:width]).all()
    assert report.exact == (method == "auto") == (error(model, batches) < 1e-4)
    assert all(0 < layer.distance < 10 for layer in report.layers)


def test_drift_of_a_slice_names_the_layers_own_channels():
    def forward(self, x):
        return F.batch_norm(x, self.wide.running_mean[4:7], self.wide.running_var[4:7])

    model, x = Net(forward, wide=nn.BatchNorm2d(8)).eval(), pictures(200)
    replace(model, x)
    model.wide.running_mean[[0, 5]] += 9
    (layer,) = nt.drift(model, x).layers
    assert (layer.drifted, layer.worst_channels[0].channel) == (True, 5)
    assert layer.worst_channels[1].distance < 1e-4


def test_slices_of_one_buffer_that_follow_each_other():
    def forward(self, x):
        for part in (slice(0, 6, 2), slice(1, 6, 2)):
            x = F.batch_norm(x, self.bank.running_mean[part], self.bank.running_var[part]).relu() * 3
        return x

    model, batches = Net(forward, bank=nn.BatchNorm2d(6)).eval(), pictures().split(8)
    assert replace(model, batches).exact
    assert error(model, batches) < 1e-4


def test_widths_that_overlap_are_pooled_and_not_exact():
    model = Net(lambda self, x: (self.norm(x), self.norm(x[:, :2] + 4)), norm=Slimmable(3)).eval()
    report = replace(model, [x := pictures()], method="exact")
    assert not report.exact
    assert "one subnet at a time" in str(report)
    torch.testing.assert_close(model.norm.running_mean, x.mean((0, 2, 3)) + torch.tensor([2, 2, 0]))


def test_a_layer_for_each_width():
    model = Net(lambda self, x: self.by_width[1](x), by_width=nn.ModuleList(map(nn.BatchNorm2d, (2, 3)))).eval()
    report = replace(model, batches := pictures().split(8))
    assert (report.exact, [s.name for s in report.skipped]) == (True, ["by_width.0"])
    assert error(model, batches) < 1e-4


def test_a_tracking_flag_that_is_off_while_eval_still_uses_the_buffers():
    model, batches = cnn().eval(), pictures().split(8)
    model[4].track_running_stats = False
    assert len(nt.drift(model, batches).layers) == 3
    assert replace(model, batches).exact
    assert not model[4].track_running_stats
    assert_exact(model, batches)


def test_layers_that_share_their_statistics():
    model = Net(lambda self, x: (self.a(x), self.b(x + 2)), a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3)).eval()
    model.b.running_mean, model.b.running_var = model.a.running_mean, model.a.running_var
    report = replace(model, batches := pictures().split(8), method="exact")
    assert report.exact and "shares the statistics of a" in report.skipped[0].reason
    assert error(model, batches) < 1e-4


class Graph:
    def __init__(self, graphs):
        self.edge_index, self.x, self.num_graphs = torch.zeros(2, 5).long(), torch.randn(7 * graphs, 3) + 2, graphs


class GraphNorm(nn.BatchNorm1d):
    def forward(self, graph):
        graph.x = super().forward(graph.x).relu()
        return graph


class GraphWhitener(Whitener):
    def forward(self, graph):
        graph.x = super().forward(graph.x)
        return graph


def test_layers_over_objects_which_they_change():
    model, batches = randomised(nn.Sequential(GraphNorm(3), GraphWhitener(3), GraphNorm(3))), [Graph(4), Graph(2)]
    features = torch.cat([graph.x for graph in batches])
    report = replace(model, batches, method="exact")
    assert (report.exact, report.samples, len(report.layers)) == (True, 6, 3)
    assert torch.equal(torch.cat([graph.x for graph in batches]), features)
    assert not nt.drift(model, batches).drifted
    whole = Graph(1)
    whole.x = features
    for layer in model.eval():
        assert_statistics(layer, whole.x)
        whole = layer(whole)


@pytest.mark.parametrize(
    ("form", "forward"),
    [
        (lambda images: images, None),
        (lambda images: (tuple(images), [{"labels": torch.ones(2)}] * len(images)), None),
        (lambda images: {"images": images}, None),
        (lambda images: [{"image": image} for image in images], lambda m, batch: m([r["image"] for r in batch])),
    ],
)
def test_lists_of_images_are_counted(form, forward):
    class Detector(Net):
        def forward(self, images):
            self.norm(self.conv(torch.stack([image[:, :8, :8] for image in images])))
            return [{"boxes": torch.zeros(0, 4)} for _ in images]  # It finds nothing.

    model = Detector(None, conv=nn.Conv2d(3, 4, 1), norm=nn.BatchNorm2d(4))
    batches = [form([torch.rand(3, 8 + i, 9) for i in range(size)]) for size in (5, 2)]
    report = replace(model, batches, forward=forward)
    assert (report.samples, report.layers[0].values_per_channel) == (7, 7 * 64)
    assert nt.drift(model, batches, forward=forward).samples == 7


def test_buffers_that_are_read_in_another_way_are_reported_as_such():
    def forward(self, x):
        return self.b((x - self.a.running_mean.view(3, 1, 1)) / self.a.running_var.view(3, 1, 1).sqrt())

    model, x = Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3), idle=nn.BatchNorm2d(3)), pictures()
    for report in (replace(model, x), nt.drift(model, x)):
        read, idle = report.skipped
        assert "read by other code" in read.reason and "not reached" in idle.reason
    assert [f.layer for f in nt.inspect(model, example=x).findings if f.code == "not-reached"] == ["idle"]


def shifted(x: torch.Tensor, mean: torch.Tensor, var: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, mean, var)


@pytest.mark.parametrize("method", ["auto", "pooled"])
def test_buffers_that_a_scripted_function_reads_are_not_called_unreached(method):
    scripted = torch.jit.script(shifted)

    def forward(self, x):
        return self.b(F.dropout(scripted(x, self.a.running_mean, self.a.running_var), 1e-9))

    model, x = Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3), idle=nn.BatchNorm2d(3)), pictures()
    before = copy.deepcopy(model)
    for report in (replace(model, x, method=method), nt.drift(model, x)):
        read, idle = report.skipped
        assert "read by other code" in read.reason and "not reached" in idle.reason
    assert [f.layer for f in nt.inspect(model, example=x).findings if f.code == "not-reached"] == ["idle"]
    assert all(
        map(torch.equal, [*model.a.buffers(), *model.idle.buffers()], [*before.a.buffers(), *before.idle.buffers()])
    )


def rectified(x: torch.Tensor, mean: torch.Tensor, var: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, mean, var).relu()


def test_a_relu_does_not_hide_a_scripted_read():
    scripted = torch.jit.script(rectified)

    def forward(self, x):
        return scripted(self.a(x).tanh() - 1, self.b.running_mean, self.b.running_var)

    report = replace(Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3)), pictures())
    assert "read by other code" in report.skipped[0].reason


def test_a_branch_of_cond_that_only_a_later_batch_takes_is_not_called_unreached():
    def forward(self, x):
        return torch.cond(x.mean() > 5, self.late, self.early, (self.stem(x),))

    model = Net(forward, **{name: nn.BatchNorm2d(3) for name in ("stem", "early", "late", "idle")})
    early, late, idle = replace(model, [pictures(8), pictures(8) + 10]).skipped
    assert "torch.cond" in early.reason and "torch.cond" in late.reason and "not reached" in idle.reason


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_a_layer_that_is_also_called_inside_cond_is_not_exact(method):
    def forward(self, x):
        return self.last(self.shared(x) + torch.cond(x.mean() > 5, self.shared, torch.zeros_like, (x + 3,)))

    model = Net(forward, shared=nn.BatchNorm2d(3), last=nn.BatchNorm2d(3))
    assert replace(model, [pictures(8), pictures(8)], method=method).exact
    report = replace(model, [pictures(8), pictures(8) + 10], method=method)
    assert not report.exact and "cannot be measured: shared." in " ".join(report.notes)


@torch.enable_grad()
def input_gradient(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(checkpoint(self.body, x, use_reentrant=False).sum(), x)[0]


def test_a_forward_that_takes_a_gradient_through_a_checkpoint():
    body = randomised(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.BatchNorm2d(4)))
    model, batches = Net(input_gradient, body=body), pictures().split(8)
    replace(model, batches)
    assert_exact(body, batches)
    assert not nt.drift(model, batches).drifted
    assert len(nt.swap(model, groups=2, data=batches).layers) == 2


def test_inspection_of_a_layer_under_a_transform():
    model = Net(lambda self, x: torch.func.grad(lambda x: self.norm(x).sum())(x), norm=nn.BatchNorm2d(3))
    (layer,) = nt.inspect(model, example=pictures(2)).layers
    assert layer.calls == 1 and layer.input_shape is None


def test_an_output_that_is_random_blames_no_idle_layer():
    model = Net(lambda self, x: self.b(x) + secrets.randbelow(2**20), b=nn.BatchNorm2d(3), idle=nn.BatchNorm2d(3))
    assert "not reached" in replace(model, pictures()).skipped[0].reason


def test_statistics_under_other_names_are_reported():
    class Domain(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("day_mean", torch.zeros(3))
            self.register_buffer("day_var", torch.ones(3))

        def forward(self, x):
            return F.batch_norm(x, self.day_mean, self.day_var)

    report = replace(nn.Sequential(Domain(), nn.BatchNorm2d(3)), pictures())
    assert [(s.name, "running_mean" in s.reason) for s in report.skipped] == [("0.day_mean", True)]


def test_a_layer_that_uses_batch_statistics_in_eval_mode_is_left_alone():
    def forward(self, x):
        return self.b(F.batch_norm(x, self.a.running_mean, self.a.running_var, training=True))

    model, batches = Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3)), pictures().split(8)
    before = model.a.running_mean.clone()
    assert "each batch's own" in replace(model, batches).skipped[0].reason
    assert torch.equal(model.a.running_mean, before)


def test_a_transformer_encoder_keeps_its_fast_path(request):
    torch.set_warn_always(True)  # An earlier test may have used up the warning.
    request.addfinalizer(lambda: torch.set_warn_always(False))

    def forward(self, x):
        padding = (torch.arange(6) >= 4).expand(len(x), 6)
        return self.norm(self.encoder(x, src_key_padding_mask=padding).mean(1))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model, batches = Net(forward, encoder=encoder, norm=nn.BatchNorm1d(8)), torch.randn(24, 6, 8).split(8)
    with pytest.warns(UserWarning, match="nested"):
        assert replace(model, batches).exact
        assert_exact(model, batches)


def exported(model, x):
    return torch.export.export(model, (x,), strict=False)


GRAPHS = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "exported": lambda model, x: exported(model, x).module(),
    "decomposed": lambda model, x: exported(model, x).run_decompositions().module(),
    "unflattened": lambda model, x: torch.export.unflatten(exported(model, x)),
}


@pytest.mark.parametrize("form", GRAPHS)
def test_graph_modules(form):
    x, eager = pictures(), cnn().eval()
    model = GRAPHS[form](copy.deepcopy(eager), x)
    with unchanged(model):
        found, drifted = nt.inspect(model, example=x), nt.drift(model, [x])
    expected = nt.inspect(eager, example=x).layers
    for field in ("name", "kind", "eps", "axes", "momentum", "mode", "calls", "input_shape"):
        assert [getattr(layer, field) for layer in found.layers] == [getattr(layer, field) for layer in expected]
    distances = [layer.distance for layer in nt.drift(eager, [x]).layers]
    assert [layer.distance for layer in drifted.layers] == pytest.approx(distances, 1e-4)
    assert_repaired_by_default_and_exactly(model, pictures(200).split(40))


def test_an_exported_graph_refuses_surgery():
    with pytest.raises(nt.ModelError, match="before export"):
        nt.freeze(exported(cnn().eval(), pictures()).module())


def float_model():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*layers, nn.Dropout()).train()


def eager_qat(x):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *float_model())
    model.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(
        quantization.fuse_modules_qat(model, [["1", "2", "3"], ["4", "5", "6"]])
    ), nn.Module.eval


def fx_qat(x):
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    return quantize_fx.prepare_qat_fx(float_model(), get_default_qat_qconfig_mapping(), (x,)), nn.Module.eval


def pt2e_qat(x):
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return prepare_qat_pt2e(exported(float_model(), x).module(), quantizer), move_exported_model_to_eval


@pytest.mark.parametrize("prepare", [eager_qat, fx_qat, pt2e_qat])
def test_after_qat_the_ranges_stay_and_what_remains_is_measured(prepare):
    model, to_eval = prepare(pictures(8))
    with torch.no_grad():
        for _ in range(300):  # The quantisers' ranges settle slowly.
            model(torch.randn(8, 3, 12, 12))
    before, batches = copy.deepcopy(model.state_dict()), (torch.randn(64, 3, 12, 12) * 1.1 + 0.2).split(8)
    with unchanged(model):
        assert len(nt.drift(model, batches).layers) == 2
    assert len(nt.recalibrate(model, batches).layers) == 2
    report = nt.recalibrate(model, batches, method="exact")
    moved = [key for key, value in model.state_dict().items() if not torch.equal(value, before[key])]
    assert len(moved) == 4 and all("running_" in key for key in moved)
    for module in to_eval(model).modules():
        getattr(module, "disable_observer", lambda: None)()
    remaining = error(model, batches)
    assert remaining < (1e-4 if report.exact else 0.03)
    assert report.exact or report.remaining_error == pytest.approx(remaining, abs=1e-3)


@pytest.mark.parametrize("hold", [list, lambda axes: {"axes": axes}, torch.tensor])
def test_the_probe_tells_apart_layers_that_differ_in_a_private_attribute(hold):
    class Norm(nn.Module):
        def __init__(self, axes):
            super().__init__()
            self._held = hold(axes)

        def forward(self, x):
            axes = list(map(int, self._held["axes"] if isinstance(self._held, dict) else self._held))
            return (x - x.mean(axes, keepdim=True)) / (x.var(axes, keepdim=True) + 1e-5).sqrt()

    report = nt.inspect(nn.Sequential(Norm([1, 2]), Norm([2, 3])), example=torch.randn(4, 6, 5, 5))
    assert [layer.axes for layer in report.layers] == [(1, 2), (2, 3)]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_last_batch_of_one_spectrogram_is_no_list_of_images(labelled):
    model = Net(lambda self, x: self.norm(self.conv(x.unsqueeze(1))), conv=nn.Conv2d(1, 4, 1), norm=nn.BatchNorm2d(4))
    x = torch.randn(9, 8, 8)
    assert replace(model, DataLoader(TensorDataset(*[x] * (1 + labelled)), 4)).samples == 9
    assert_exact(model, [x])


@pytest.mark.parametrize(("channels", "fields", "size"), [(1, 1, 4), (1, 3, 4), (1, 3, 1), (3, 3, 3), (3, 4, 6)])
def test_batches_as_large_as_the_channels_that_a_model_adds(channels, fields, size):
    def forward(self, images):
        return self.norm(self.conv(images[:, None].expand(-1, channels, -1, -1)))

    model, x = Net(forward, conv=nn.Conv2d(channels, 4, 1), norm=nn.BatchNorm2d(4)), torch.randn(9, 8, 8)
    model = nn.Sequential(model) if size == 3 else model  # The name `images` would decide that one.
    assert replace(model, DataLoader(TensorDataset(*[x] * fields), size)).samples == 9


def test_a_domain_that_the_forward_function_sets_on_the_model():
    def forward(model, batch):
        model.domain = batch[1]
        return model(batch[0])

    def branch(self, x):
        x = self.stem(x)
        return getattr(self, self.domain)(x)

    model = Net(branch, stem=nn.BatchNorm2d(3), day=nn.BatchNorm2d(3), night=nn.BatchNorm2d(3))
    batches = [(pictures(32, 4) - 3, "night") if i == 3 else (pictures(32, 4), "day") for i in range(8)]
    assert replace(model, batches, forward=forward, method="exact").exact
    assert_exact(model, batches, call=forward)


def test_a_call_in_another_thread_is_reported():
    with ThreadPoolExecutor(1) as pool:

        def forward(self, x):
            return self.both(x) + pool.submit(lambda: self.both(self.other(x))).result()

        report = replace(Net(forward, both=nn.BatchNorm2d(3), other=nn.BatchNorm2d(3)), pictures())
    assert not report.exact
    assert [(s.name, "another thread" in s.reason) for s in report.skipped] == [("other", True)]


def test_statistics_that_eval_recomputes_are_left_alone():
    class Ghost(nn.BatchNorm2d):
        def train(self, mode=True):
            if self.training and not mode:
                self.running_mean = self.running_mean.view(2, -1).mean(0).repeat(2)
            return super().train(mode)

    model = nn.Sequential(nn.Conv2d(3, 4, 1), Ghost(4), nn.BatchNorm2d(4))
    report = replace(model, pictures())
    assert ([m.name for m in report.layers], [s.name for s in report.skipped]) == (["2"], ["1"])
    assert nt.drift(model, pictures()).skipped == report.skipped


def test_layers_that_share_part_of_their_buffers_are_not_called_exact():
    model = randomised(nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)))
    model[2].running_mean, model[2].running_var = model[0].running_mean[1:], model[0].running_var[1:]
    report = replace(model, pictures())
    assert not report.exact
    assert "parts of the same buffers" in report.notes[0]


def test_dropout_that_eval_leaves_on_is_not_called_exact():
    class MonteCarlo(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].train()
            return self

    report = replace(MonteCarlo(nn.Dropout(), nn.BatchNorm2d(3)), pictures())
    assert not report.exact
    assert "leaves these in training mode" in report.notes[0]


def test_a_view_of_the_statistics_follows_them():
    model = Net(lambda self, x: self.b(self.a(x) + self.view), a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3))
    model.view, batches = model.a.running_mean.view(3, 1, 1), (pictures() + 2).split(8)
    assert replace(model, batches).exact
    assert_exact(model, batches)


def test_slices_that_a_supernet_keeps_are_its_statistics():
    model, x = Net(lambda self, x: F.batch_norm(x, *self.active), wide=nn.BatchNorm2d(8)), pictures()
    model.active = model.wide.running_mean[2:5], model.wide.running_var[2:5]
    assert replace(model, x.split(8)).exact
    torch.testing.assert_close(model.active[1], x.double().var((0, 2, 3)).float())


def cached(self, x):
    if not hasattr(self, "picked"):
        self.picked = self.norm.running_mean[[0, 1, 2]], self.norm.running_var[[0, 1, 2]]
    return F.batch_norm(x, *self.picked)


def on_copies_too(self, x):
    return self.norm(x) + F.batch_norm(x * 2, self.norm.running_mean.clone(), self.norm.running_var.clone())


def picked_by_variance(self, x):
    index = self.norm.running_var.topk(2).indices
    return F.batch_norm(x[:, index] / 9, self.norm.running_mean[index], self.norm.running_var[index])


@pytest.mark.parametrize(("forward", "scales"), [(cached, [1]), (on_copies_too, [1, 2])])
def test_uses_of_copies_of_the_statistics_are_measured(forward, scales):
    model, x = Net(forward, norm=nn.BatchNorm2d(3)), pictures(20)
    assert replace(model, x.split(8)).exact
    assert_statistics(model.norm, torch.cat([x * scale for scale in scales]).movedim(1, -1).flatten(0, 2))


def test_channels_that_are_picked_by_their_own_statistics_are_not_called_exact():
    model = Net(picked_by_variance, norm=nn.BatchNorm2d(3))
    model.norm.running_var.copy_(torch.tensor([5.0, 4, 3]))
    assert not replace(model, pictures(20).split(8)).exact


def test_statistics_that_are_only_logged_stay_exact():
    def forward(self, x):
        return self.norm(x.to(self.norm.running_mean)), (self.norm.running_mean - x.mean((0, 2, 3))).norm()

    assert replace(Net(forward, norm=nn.BatchNorm2d(3)), pictures().split(8)).exact


def test_a_border_that_is_filled_with_what_the_layer_makes_of_zero():
    def forward(self, x):
        y = F.pad(self.a(x), (1, 0))
        y[..., 0] = (self.a.bias - self.a.running_mean * self.a.running_var.rsqrt()).view(3, 1)
        return self.b(y)

    model, batches = Net(forward, a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3)), (pictures() + 2).split(8)
    assert replace(model, batches).exact
    assert_exact(model, batches)


def test_a_learnable_quantiser_does_not_observe():
    quantiser = _LearnableFakeQuantize(MovingAverageMinMaxObserver, 0, 15, dtype=torch.quint8)
    model, batches = nn.Sequential(quantiser, nn.BatchNorm2d(3)), pictures().split(8)
    model(batches[0] / 3)
    assert replace(model, batches).exact
    assert_statistics(
        model[1], quantiser.toggle_observer_update(False)(torch.cat(batches)).movedim(1, -1).flatten(0, 2)
    )


def test_other_norms_in_an_exported_graph_are_listed():
    layers = nn.GroupNorm(3, 3, eps=0.1), nn.LayerNorm(12), nn.InstanceNorm2d(3, track_running_stats=True)
    graph = torch.export.export(nn.Sequential(*layers).eval(), (pictures(),)).module()
    found = {layer.name: (layer.kind, layer.groups, layer.eps) for layer in nt.inspect(graph).layers}
    assert found == {"0": ("group", 3, 0.1), "1": ("layer", None, 1e-5), "2": ("instance", None, 1e-5)}


def test_vmap_in_a_forward():
    model = Net(lambda self, x: self.body(torch.vmap(torch.sin)(x)), body=cnn())
    batches = pictures().split(8)
    assert replace(model, batches).exact
    assert_exact(model, batches)


@pytest.mark.parametrize("inner", [nn.BatchNorm1d(3), Whitener(12)], ids=["torch", "hand-written"])
def test_a_layer_under_vmap_is_skipped_and_the_rest_is_exact(inner):
    model, x = Net(lambda self, x: self.body(torch.vmap(self.inner, 2, 2)(x)), inner=inner, body=cnn()), pictures()
    report = replace(model, x.split(8))
    assert report.exact and [(each.name, "vmap" in each.reason) for each in report.skipped] == [("inner", True)]
    assert_exact(model.body, [torch.vmap(model.inner.eval(), 2, 2)(x).detach()])


@pytest.mark.parametrize("method", ["auto", "pooled"])
@pytest.mark.parametrize("index", [torch.arange(8) < 3, torch.tensor([6, 0, 3]), torch.tensor([2, 0, 1])], ids=str)
def test_channels_that_a_mask_or_an_index_picks(index, method):
    class Picking(nn.BatchNorm2d):
        def forward(self, x):
            return F.batch_norm(x, self.running_mean[index].contiguous(), self.running_var[index].contiguous())

    width = 3 if index.tolist() == [2, 0, 1] else 8
    model, x = nn.Sequential(Picking(width), nn.BatchNorm2d(3)), pictures()
    report = replace(model, x.split(8), method=method)
    var, mean = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(model[0].running_mean[index], mean.float())
    torch.testing.assert_close(model[0].running_var[index], var.float())
    assert (model[0].running_var == 1).sum() == width - 3
    assert report.exact == (method == "auto") and not nt.drift(model, x).drifted


@pytest.mark.parametrize("pick", [lambda t, i: t[i], lambda t, i: t.data.gather(0, i).clone()])
def test_a_wrapper_that_picks_the_channels_of_a_plain_layer(pick):
    def forward(self, x):
        mean, var = (pick(t, index) for t in (self.wide.running_mean, self.wide.running_var))
        return self.last(F.batch_norm(x, mean, var))

    model, x, index = Net(forward, wide=nn.BatchNorm2d(8), last=nn.BatchNorm2d(3)), pictures(), torch.tensor([5, 1, 2])
    report = replace(model, x.split(8))
    assert report.exact and not report.skipped
    torch.testing.assert_close(model.wide.running_var[index], x.double().var((0, 2, 3)).float())
    torch.testing.assert_close(model.last.running_var, torch.ones(3), atol=1e-3, rtol=0)


def test_picked_statistics_that_are_then_changed_are_not_measured():
    def forward(self, x):
        return F.batch_norm(x, self.wide.running_mean[[0, 1, 2]].mul_(2), self.wide.running_var[[0, 1, 2]])

    model = nn.Sequential(nn.BatchNorm2d(3), Net(forward, wide=nn.BatchNorm2d(8)))
    assert "read by other code" in replace(model, pictures()).skipped[0].reason


def test_a_layer_that_replaces_its_buffers_is_not_called_exact():
    class Rebinding(nn.BatchNorm2d):
        def forward(self, x):
            y = super().forward(x)
            self.running_mean, self.running_var = self.running_mean.clone(), self.running_var.clone()
            return y

    assert not replace(Rebinding(3), pictures().split(8)).exact


def graphs(count):
    owners = torch.arange(count).repeat_interleave(4)
    return SimpleNamespace(x=torch.zeros(len(owners), 2), edge_index=torch.zeros(2, 3).long(), batch=owners)


FIVE_SAMPLES = {
    "pairs": [(torch.zeros(3, 4, 4), {"boxes": torch.zeros(2, 4)})] * 5,
    "records": [("text", 1)] * 5,
    "dicts": [{"audio": torch.zeros(9), "text": "a"}] * 5,
    "views and their names": [[torch.zeros(5, 2)] * 2, [("left",) * 5, ("right",) * 5]],
    "column": {"id": 7, "text": ["a"] * 5},
    "texts": (("a",) * 5, torch.zeros(5)),
    "array": np.array(["a"] * 5),
    "sequences": [torch.zeros(n) for n in range(1, 6)],
    "sequences of one length": ((torch.zeros(9, 2),) * 5, (0,) * 5),
    "rows": ([[0.5, 0.5]] * 5, [0] * 5),
    "tokens": [[1, 2]] * 5,
    "packed": (nn.utils.rnn.pack_sequence([torch.zeros(n, 2) for n in range(1, 6)], False), torch.zeros(5)),
    "triplet": [torch.zeros(5, 2)] * 3,
    "views": [{"x": torch.zeros(5, 2)}] * 2,
    "zipped": [[torch.zeros(5, 2), torch.zeros(5)]] * 2,
    "size": {"size": [8, 8], "x": torch.zeros(5, 2)},
    "boxes first": {"boxes": torch.zeros(9, 4), "files": ("a",) * 5, "pictures": torch.zeros(5, 3, 4, 4)},
    "graphs under a key": {"id": 7, "graph": graphs(5), "y": torch.zeros(5)},
    "two batches of graphs": ([graphs(5), graphs(5)], torch.zeros(5)),
    "single graphs": [graphs(1)] * 5,
    "points": {"points": torch.zeros(40, 4), "batch_size": 5},
}


@pytest.mark.parametrize("batch", FIVE_SAMPLES.values(), ids=FIVE_SAMPLES)
def test_other_lists_are_counted(batch):
    x = pictures(5)
    assert replace(cnn(), [batch] * 2, forward=lambda model, _: model(x)).samples == 10


def test_file_names_that_the_model_never_gets_leave_a_batch_divisible():
    loader = DataLoader([(x, 0, "a.png") for x in pictures(20)], 16)
    assert replace(cnn(), loader, max_samples=10).samples == 10


def test_a_nominal_batch_size_and_two_captions_do_not_mislead():
    batches = [{"x": x, "batch_size": 8} for x in pictures(20).split(8)]
    assert replace(cnn(), batches).samples == 20

    class Captioned(nn.BatchNorm2d):
        def forward(self, texts, images):
            return super().forward(images)

    assert replace(Captioned(3), DataLoader([("a", x) for x in pictures(6)], 4)).samples == 6


@pytest.mark.parametrize("lookup", [dict.get, dict.__getitem__])
def test_a_dict_whose_keys_are_attributes(lookup):
    batch = type("Batch", (dict,), {"__getattr__": lookup, "__copy__": lambda self: type(self)(self)})(x=pictures(5))
    assert replace(cnn(), [batch]).samples == 5


def test_a_short_last_list_of_records_is_counted_like_the_others():
    x, record = pictures(5), {"audio": torch.zeros(9), "text": "a"}
    assert replace(cnn(), [[record] * 5, [record] * 2], forward=lambda model, _: model(x)).samples == 7


@pytest.mark.parametrize("form", [np.asarray, Image.fromarray])
def test_lists_of_unprocessed_pictures_are_counted(form):
    def forward(model, batch):
        return model(torch.stack([torch.tensor(np.asarray(image).tolist()) for image in batch]).movedim(-1, 1) / 255)

    batches = [[form(np.random.default_rng(i).integers(255, size=(8, 8, 3), dtype="uint8")) for i in range(5)]] * 3
    assert replace(cnn(), batches, forward=forward).samples == 15
