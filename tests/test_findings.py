"""Statistics under registered names, and findings that must appear only where they are true."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import normtools as nt
from normtools.integrations.results import LatestResult
from support import Net, Whitener, cnn, pictures, unchanged

NAMES = ("ra_mean", "ra_var")


def renorm(statistics=NAMES, corrected=False):
    """A layer of a new class, so that registering it reaches no other test."""

    class Renorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.eps, self.weight = 1e-3, nn.Parameter(torch.rand(4) + 0.5)
            self.register_buffer("ra_mean", torch.randn(4))
            self.register_buffer("ra_var", torch.rand(4) + 0.5)

        def forward(self, x):
            mean, var = self.ra_mean.clone(), self.ra_var.clone()
            if self.training:
                self.ra_mean.lerp_(x.detach().mean(0), 0.1)
                self.ra_var.lerp_(x.detach().var(0), 0.1)
                if not corrected:  # Batch renormalisation corrects the batch's statistics back to the stored ones.
                    mean, var = x.mean(0), x.var(0, correction=0)
            return (x - mean) * (var + self.eps).rsqrt() * self.weight

    if statistics:
        nt.register(Renorm, "batch", statistics=statistics)
    return Renorm()


def around(norm):
    return nn.Sequential(nn.Linear(4, 4), norm, nn.ReLU(), nn.Linear(4, 3)).eval()


def found(report):
    return {f.code: f for f in report.findings if f.code != "untrained"}


def test_registered_statistics_drift_and_are_recalibrated():
    model, x = around(renorm()), torch.randn(200, 4) * 3 + 2
    assert nt.drift(model, x).layers[0].drifted
    nt.recalibrate(model, x, keep=0)
    var, mean = torch.var_mean(model[0](x).double(), 0)
    torch.testing.assert_close((model[1].ra_mean, model[1].ra_var), (mean.float(), var.float()))
    assert not nt.drift(model, x).layers[0].drifted


def test_registered_statistics_are_checked_in_a_model_and_in_its_file():
    model = around(renorm())
    nt.save(model, "sound.safetensors")
    assert not found(nt.inspect("sound.safetensors")) and not found(nt.inspect(model, example=torch.randn(16, 4)))
    model[1].ra_var[0] = torch.nan
    nt.save(model, "broken.safetensors")
    assert list(found(nt.inspect(model))) == list(found(nt.inspect("broken.safetensors"))) == ["non-finite-statistics"]
    assert nt.diff("sound.safetensors", model).layers[0].changes == ("statistics",)
    assert nt.load("sound.safetensors", model=model)[1].ra_var.isfinite().all()


def test_registered_statistics_are_saved_and_applied():
    model = around(renorm())
    before, kept = copy.deepcopy(model.state_dict()), nt.statistics(model)
    assert list(kept.tensors) == ["1.ra_mean", "1.ra_var"]
    for _ in range(2):  # The second replaces the first.
        nt.save(model, "statistics.safetensors", stats_only=True)
    torch.save(before | {"input.ra_mean": torch.zeros(3)}, "whole.pt")
    for source in (kept, "statistics.safetensors", "whole.pt"):
        model[1].ra_mean += 1
        nt.apply(model, source)
        torch.testing.assert_close(model.state_dict(), before)


def test_the_callbacks_restore_registered_statistics():
    model, latest = around(renorm()), LatestResult()
    before = model[1].ra_mean.clone()
    latest.remember(model)
    model[1].ra_mean += 1
    assert latest.restore(model, distributed=False) and model[1].ra_mean.equal(before)


def test_the_monitor_guards_registered_statistics():
    model = around(renorm()).train()
    with nt.monitor(model, guard=True) as monitor:
        model(torch.randn(16, 4))
        before = copy.deepcopy(model.state_dict())
        model(torch.full((16, 4), torch.nan))
    assert found(monitor.report())["non-finite-batch"].step == 1
    torch.testing.assert_close(model.state_dict(), before)


def test_edits_of_a_layer_with_registered_statistics():
    model, x = around(renorm()), torch.randn(16, 4)
    with unchanged(model):
        assert "rename its ra_mean and ra_var" in nt.freeze(model).skipped[0].reason
    folded, swapped = copy.deepcopy(model), copy.deepcopy(model)
    nt.fold(folded, x)
    assert isinstance(folded[1], nn.Identity)
    torch.testing.assert_close(folded(x), model(x))
    nt.swap(swapped, "layer")
    nt.save(swapped, "swapped.safetensors")
    torch.testing.assert_close(nt.load("swapped.safetensors", model=model)(x), swapped(x))


def test_wrong_names_of_statistics_change_nothing():
    for names in ("mv", ("mean",), ("mean", "mean"), (0, 1)):
        with pytest.raises(nt.ArgumentError, match="name the mean and the variance"):
            renorm(names)
    with pytest.raises(nt.ModelError, match="no ra_std, but holds ra_mean, ra_var"):
        nt.inspect(around(renorm(("ra_mean", "ra_std"))))
    model = around(renorm(NAMES[::-1]))
    model[1].ra_mean.abs_()
    x = torch.randn(64, 4)
    with unchanged(model), pytest.warns(nt.NormToolsWarning, match="probing found no axis"):
        nt.recalibrate(model, x, keep=0)


@pytest.mark.parametrize("corrected", [False, True])
def test_unregistered_statistics_are_pointed_out(corrected):
    model = around(renorm(None, corrected))
    assert "with an example" in nt.inspect(model).notes[0]
    report = nt.inspect(model, example=torch.randn(16, 4))
    assert [layer.name for layer in report.layers] == ["1"] and list(found(report)) == ["catalog-mismatch"]
    assert "statistics=" in report.findings[0].message and "ra_mean, ra_var" in report.findings[0].message


def test_a_step_counter_is_no_statistic():
    counter = Net(lambda self, x: x + 0 * self.steps.add_(1))
    counter.register_buffer("steps", torch.zeros(()))
    assert nt.inspect(around(counter), example=torch.randn(16, 4)).layers == ()


def test_unsync_replaces_a_registered_class_unless_it_trains_otherwise():
    class Sync(nn.BatchNorm1d):
        def forward(self, x):
            if self.training:
                torch.distributed.all_reduce(x.sum(0))
            return super().forward(x)

    class Alone(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x)

    class Ghost(nn.BatchNorm1d):
        def forward(self, x):
            return torch.cat([nn.BatchNorm1d.forward(self, part) for part in x.split(128)])

    model, x = nn.Sequential(Sync(4), Alone(4), Ghost(4), nn.BatchNorm1d(4)).eval(), torch.randn(16, 4)
    assert "few-values" not in found(nt.inspect(model[:1], example=x))
    assert "over 2 per channel" in found(nt.inspect(model[:1], example=x[:2]))["few-values"].message
    assert "nt.register" in nt.unsync(model).skipped[0].reason
    for cls in (Sync, Alone, Ghost):
        nt.register(cls, "batch")
    assert [layer.name for layer in nt.unsync(model).layers] == ["0", "1"]
    torch.testing.assert_close(model[0].train()(x), F.batch_norm(x, None, None, training=True))


def test_aliases_in_a_file_count_once():
    norm = nn.BatchNorm1d(4)
    model = nn.ModuleDict({"z": norm, "a": norm, "equal": nn.BatchNorm1d(4)})
    torch.save(model.state_dict(), "shared.pt")
    assert [(x.name, x.aliases) for x in nt.inspect("shared.pt").layers] == [("equal", ()), ("z", ("a",))]
    assert nt.diff("shared.pt", model).layers == ()


def test_statistics_set_to_none_are_no_damaged_checkpoint():
    model = cnn()
    model[1].running_mean = None
    assert "checkpoint" not in found(nt.inspect(model))["missing-buffers"].message
    model[1].running_var = None
    torch.save(model, "pickled.pt")
    for report in (nt.inspect(model), nt.inspect(model, example=pictures()), nt.inspect("pickled.pt")):
        assert list(found(report)) == ["no-running-statistics"]


def test_a_layer_that_is_never_called_is_not_sent_to_recalibrate():
    model, x = Net(lambda self, x: self.used(x), used=nn.BatchNorm1d(4)), torch.randn(16, 4)
    model.used.num_batches_tracked += 1000
    model.spare = nn.BatchNorm1d(4)
    save_file(model.state_dict(), "plain.safetensors")
    for subject in (model, "plain.safetensors"):
        assert "may never call it" in found(nt.inspect(subject))["never-updated"].message
    assert list(found(nt.inspect(model, example=x))) == ["not-reached"]
    model.spare.running_var[0] = torch.nan
    assert "recalibrate" not in found(nt.inspect(model, example=x))["non-finite-statistics"].message
    model.spare.reset_running_stats()
    model.function = lambda self, x: self.spare(self.used(x))
    assert "recalibrate" in found(nt.inspect(model, example=x))["never-updated"].message


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, Whitener])
@pytest.mark.parametrize("change", [lambda x: x + 2, lambda x: x * 4])
def test_unlike_calls_of_one_layer_are_a_finding(norm, change):
    model = Net(lambda self, x: self.norm(x) + self.norm(change(x)), norm=norm(16))
    x = torch.randn(64, 16)
    with unchanged(model):
        report = nt.inspect(model, example=x)
    assert found(report)["shared-statistics"].layer == "norm"


def test_the_advice_for_shared_statistics_closes_the_gap_between_train_and_eval():
    norm, x = nn.BatchNorm1d(8), torch.randn(256, 4) * 5 + 5
    model = nn.Sequential(nn.Linear(4, 8), norm, nn.ReLU(), nn.Linear(8, 8), norm)

    def gap():
        nt.recalibrate(model, x, keep=0)
        return (copy.deepcopy(model).train()(x) - model.eval()(x)).square().mean()

    assert gap() > 0.3 and "own copy" in found(nt.inspect(model, example=x))["shared-statistics"].message
    model[4] = copy.deepcopy(norm)
    assert gap() < 0.001 and "shared-statistics" not in found(nt.inspect(model, example=x))


@pytest.mark.parametrize("samples", [1, 2, 4, 32])
def test_a_siamese_encoder_shares_statistics_rightly(samples):
    # All of a sample's tokens and channels move together, which is the worst case for sampling noise.
    model = Net(lambda self, x: [self.norm(side.flatten(0, 1)) for side in x.unbind(1)], norm=nn.BatchNorm1d(4))
    for _ in range(5):
        pairs = torch.randn(samples, 2, 1, 1) + 0.1 * torch.randn(samples, 2, 50, 4)
        assert "shared-statistics" not in found(nt.inspect(model, example=pairs))
