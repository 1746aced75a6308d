"""The monitor measures what batches really are, and changes nothing that it should not."""

import copy
import itertools
import json
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normtools as nt
from normtools.training import traces
from simulated_device import SimulatedDevice
from support import Net, Whitener, cnn, pictures, snapshot, tiny_timm


def train(model, batches, context=nullcontext):
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for x in batches:
        optimiser.zero_grad()
        with context():
            loss = model(x).float().square().mean()
        loss.backward()
        if all(p.grad is None or p.grad.isfinite().all() for p in model.parameters()):
            optimiser.step()
    return model


def found(report):
    return {(f.code, f.layer): f.step for f in report.findings}


def distance(a, b):
    (m0, v0), (m1, v1) = ((mean.double(), var.double() + 1e-5) for mean, var in (a, b))
    return ((m0 - m1) ** 2 / ((v0 + v1) / 2) + ((v1 / v0).log() / 2) ** 2).mean().sqrt().item()


def checkpointed(reentrant):
    def forward(self, x):
        return checkpoint(self.body, x.requires_grad_(), use_reentrant=reentrant)

    return Net(forward, body=nn.Sequential(*cnn()[:2]))


MODELS = {
    "plain": (cnn, nullcontext),
    "dropout": (lambda: tiny_timm("test_efficientnet", drop_rate=0.3).train(), nullcontext),
    "autocast": (cnn, lambda: torch.autocast("cpu")),
    "reentrant": (lambda: checkpointed(True), nullcontext),
    "checkpointed": (lambda: checkpointed(False), nullcontext),
    "compiled": (lambda: torch.compile(cnn(), backend="aot_eager", fullgraph=True), nullcontext),
}


@pytest.mark.parametrize(
    ("name", "momentum"), [*((name, 0.1) for name in MODELS), ("plain", None), ("reentrant", None)]
)
def test_bit_identical_training_and_curves_that_an_oracle_confirms(name, momentum):
    build, context = MODELS[name]
    batches, models, seen = pictures(160, 16).split(8), [], []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(build())
        norm = next(m for m in models[-1].modules() if isinstance(m, nn.BatchNorm2d))
        norm.momentum = momentum
    plain, model = models
    convolution, twin = (next(m for m in plain.modules() if isinstance(m, c)) for c in (nn.Conv2d, nn.BatchNorm2d))

    def noted(batches):
        for x in batches:
            with torch.no_grad(), context():
                var, mean = torch.var_mean(convolution(x).double(), (0, 2, 3))
            seen.append(((twin.running_mean.clone(), twin.running_var.clone()), (mean, var)))
            yield x

    torch.manual_seed(1)
    train(plain, noted(batches), context)
    torch.manual_seed(1)
    with nt.monitor(model, guard=True) as monitor:
        train(model, batches, context)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    report = monitor.report()
    history = report.layers[0].history
    assert report.steps == 20 and [point.step for point in history] == list(range(20))
    assert [p.distance for p in history] == pytest.approx([distance(*pair) for pair in seen], rel=5e-3)
    expected = [distance(a[1], b[1]) / 2**0.5 for a, b in itertools.pairwise(seen)]
    assert [p.variation for p in history[1:]] == pytest.approx(expected, rel=5e-3)
    size = convolution(batches[0])[:, 0].numel()
    assert history[0].values_per_channel == (None if name == "compiled" else size)


@pytest.mark.parametrize(
    ("name", "value"),
    [*((name, torch.inf) for name in MODELS if name != "dropout"), ("plain", torch.nan), ("plain", 1e30)],
)
def test_with_the_guard_a_bad_batch_is_as_if_it_had_not_come(name, value):
    build, context = MODELS[name]
    good, models = list(pictures(32).split(8)), []
    for batches in (good, [*good[:2], good[0] * value, *good[2:]]):
        torch.manual_seed(0)
        with nt.monitor(model := build(), guard=True) as monitor:
            train(model, batches, context)
        models.append(model)
    first = monitor.report().layers[0]
    assert (first.non_finite_batches, first.non_finite_steps) == (1, (2,))
    assert found(monitor.report())["non-finite-batch", first.name] == 2 and "are sound" in str(monitor.report())
    assert all(t.isfinite().all() for t in model.state_dict().values())
    if value != 1e30:  # There the layer gives zeros, which are a batch like any other to those behind it.
        torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)


def test_without_the_guard_it_only_tells():
    model = nn.Sequential(Whitener(3), nn.BatchNorm1d(3))
    with nt.monitor(model) as monitor:
        for scale in (1, torch.nan, 1):
            model(torch.randn(64, 3) * scale)
    steps = {"non-finite-batch": 1, "non-finite-statistics": 2}
    assert found(monitor.report()) == {(code, layer): step for code, step in steps.items() for layer in "01"}
    assert model[0].running_var.isnan().all() and "guard=True" in str(monitor.report())
    assert monitor.report().layers[0].distance is None and "cannot be recovered" in str(monitor.report())


def watch(norm, batches):
    with nt.monitor(norm) as monitor:
        for x in batches:
            norm(x)
    return monitor.report()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("momentum", [0.01, 0.1, 0.5])
def test_a_healthy_layer_has_no_findings(seed, momentum):
    torch.manual_seed(seed)
    assert not watch(nn.BatchNorm1d(16, momentum=momentum), torch.randn(70, 16, 16)).findings


def test_lag_is_found_when_it_begins_and_not_once_it_is_over():
    batches = torch.randn(160, 64, 8)
    batches[80:] += 2
    report = watch(nn.BatchNorm1d(8, momentum=0.001), batches)
    ((where, step),) = found(report).items()
    assert where == ("lagging-statistics", "") and 80 <= step <= 84
    assert report.layers[0].lag == pytest.approx(1.86, abs=0.05)
    assert not watch(nn.BatchNorm1d(8), batches).findings


def test_small_batches_are_found_but_not_a_short_last_one():
    assert found(watch(nn.BatchNorm1d(8), [*torch.randn(30, 64, 8), *torch.randn(30, 3, 8)])) == {
        ("few-values", ""): 30
    }
    assert not watch(nn.BatchNorm1d(8), [*torch.randn(30, 64, 8), torch.randn(2, 8)]).findings
    alike = torch.randn(30, 2, 8, 1) + 0.3 * torch.randn(30, 2, 8, 100)  # Many values, but of only two samples.
    assert ("few-values", "") in found(watch(nn.BatchNorm1d(8), alike))


def test_a_frozen_backbone():
    model = cnn()
    with nt.monitor(model) as monitor:
        train(model, pictures(96).split(32))
        model[:5].requires_grad_(False)
        model[4].eval()
        train(model, pictures(512).split(32))
    assert [(f.layer, f.step) for f in monitor.report().findings if f.code == "statistics-still-move"] == [("1", 3)]


def test_memory_is_bounded_and_early_events_are_kept(monkeypatch):
    monkeypatch.setattr(traces, "MOST_POINTS", 32)
    norm = nn.BatchNorm1d(2)
    with nt.monitor(norm, guard=True) as monitor:
        for step in range(700):
            norm(torch.randn(400, 2) * (torch.nan if step in (5, 333) else 1))
            if step in (40, 41, 130):
                monitor.report()
    (layer,) = monitor.report().layers
    assert [point.step for point in layer.history] == [*range(31, 700, 32), 699]
    assert layer.non_finite_steps == (5, 333)
    assert [point.variation for point in layer.history] == pytest.approx([(1.5 / 400) ** 0.5] * 22, rel=0.4)
    assert len(monitor._layers[0].trace.recent) <= traces.WINDOW + traces.MOST_WAITING


def test_no_step_waits_for_the_device():
    with SimulatedDevice() as simulated, nt.monitor(model := cnn().cuda(), guard=True) as monitor:
        for x in pictures(280).cuda().split(4):
            model(x)
        assert simulated.reads == 0
        assert monitor.report().layers[0].distance > 0 and simulated.reads > 0


@pytest.mark.parametrize("eager_calls", [0, 1])
def test_compiled_code_that_hides_its_layers_is_named(eager_calls):
    model = cnn()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.warns(nt.NormToolsWarning, match="guard did not cover"), nt.monitor(model, guard=True) as monitor:
        train(model, [pictures(8)] * eager_calls)
        train(compiled, pictures(16).split(8))
    assert [s.name for s in monitor.report().skipped if "cannot see" in s.reason] == ["1", "4", "9"]


def test_copies_pickles_evaluation_and_our_own_operations_go_unrecorded():
    model, x = cnn(), pictures()
    hooks = {name: value[3] for name, value in snapshot(model).items() if len(value) == 5}
    with nt.monitor(model, guard=True) as monitor:
        model(x)
        raw = pickle.dumps(model)
        for twin in (copy.deepcopy(model), pickle.loads(raw)):
            assert not any(m._forward_hooks or m._forward_pre_hooks for m in twin.modules())
        nt.inspect(model, example=x)
        nt.recalibrate(model, x)
        model.eval()(x)
    assert b"normtools.training" not in raw and not vars(model[1]._forward_hooks)
    assert hooks == {name: value[3] for name, value in snapshot(model).items() if len(value) == 5}
    assert monitor.report().steps == 1 and [layer.calls for layer in monitor.report().layers] == [1, 1, 1]


def test_a_model_that_is_called_in_parts_and_its_page():
    model = nn.ModuleDict({"<b>": nn.BatchNorm1d(4), "idle": nn.BatchNorm1d(4)})
    with nt.monitor(model, guard=True) as monitor:
        assert "0 layers over 0 steps" in str(monitor.report())
        for step in range(12):
            model["<b>"](torch.randn(32, 4) * (torch.inf if step == 7 else 1))
    report = monitor.report()
    page = report.to_html()
    assert found(report) == {("non-finite-batch", "<b>"): 7} and [s.name for s in report.skipped] == ["idle"]
    assert page.count("<svg") == page.count("red: non-finite batch") == 4 and "<b>" not in page
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["layers"][0]["history"][7]["distance"] is None


def test_networks_that_train_in_turns_on_batches_of_two_kinds():
    with nt.monitor(norm := nn.BatchNorm1d(8)) as monitor:
        for step in range(60):
            norm.requires_grad_(step % 2 == 0)(torch.randn(128, 8) + step % 2)
    assert monitor.report().layers[0].variation > 0.5 and not monitor.report().findings


def test_a_recalibration_is_no_movement_of_a_frozen_layer():
    with nt.monitor(norm := nn.BatchNorm1d(4, momentum=0).requires_grad_(False)) as monitor:
        norm(torch.randn(32, 4))
        nt.recalibrate(norm, torch.randn(32, 4) + 3)
        norm(torch.randn(32, 4))
    assert not monitor.report().findings


def test_buffers_that_round_updates_away_give_no_false_curves():
    report = watch(nn.BatchNorm1d(4, momentum=0.01).bfloat16(), (torch.randn(200, 256, 4) + 4).bfloat16())
    assert report.layers[0].lag is None and not report.findings and "float32" in report.skipped[0].reason


def test_a_finding_ends_with_its_remedy():
    with nt.monitor(model := cnn()) as monitor:
        train(model, pictures(40).split(4))
        assert ("few-values", "9") in found(monitor.report())
        nt.freeze(model, layers="9")
    assert ("few-values", "9") not in found(monitor.report()) and "replaced" in monitor.report().skipped[0].reason


def test_sparse_features_and_one_huge_batch_are_not_few_values():
    layer = nn.BatchNorm1d(60)
    with nt.monitor(layer) as monitor:
        for step in range(120):
            x = torch.cat([nn.functional.one_hot(torch.randint(50, (128,)), 50), torch.randn(128, 10)], 1)
            layer(x * (1e15 if step == 80 else 1))
            if step == 79:
                assert not monitor.report().findings
    assert [finding.code for finding in monitor.report().findings] == ["lagging-statistics"]


def test_recalibrating_ends_the_lag():
    layer, x = nn.BatchNorm1d(4, momentum=0.001), torch.randn(64, 4) + 3
    with nt.monitor(layer) as monitor:
        for _ in range(30):
            layer(x)
        assert monitor.report().layers[0].lag > 2
        nt.recalibrate(layer, [x], keep=0)
        assert monitor.report().layers[0].lag < 0.01 and not monitor.report().findings


def test_steps_go_on_when_the_loop_turns_to_parts_of_the_model():
    model, x = cnn(), pictures(8)
    with nt.monitor(model) as monitor:
        model(x)
        for step in range(1, 6):
            model[3:](model[:3](x * (torch.inf if step == 4 else 1)))
    assert (monitor.report().steps, monitor.report().findings[0].step) == (6, 4)
