"""The plain swap keeps a model working, with data or without, and the command line protects its source."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normtools as nt
from support import Net, cnn, outputs, pictures, randomised, tiny_timm, unchanged


def by_formula(norm, groups):
    """The derived weight and bias, channel by channel in float64."""
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    mean, var, gamma, beta = (t.detach().double().numpy() for t in tensors)
    var, width, rows = var + norm.eps, len(mean) // groups, []
    for c in range(len(mean)):
        group = slice(c // width * width, (c // width + 1) * width)
        m = mean[group].mean()
        v = (var[group] + (mean[group] - m) ** 2).mean()
        rows.append((gamma[c] * np.sqrt(v / var[c]), beta[c] + gamma[c] * (m - mean[c]) / np.sqrt(var[c])))
    return torch.tensor(rows).float().unbind(1)


@pytest.mark.parametrize(
    ("options", "groups"),
    [({}, 1), ({"groups": 4}, 4), ({"to": "layer"}, 1), ({"to": "instance"}, 12)],
    ids=["default", "a stated count", "layer", "instance"],
)
def test_without_data_weight_and_bias_follow_from_the_statistics(options, groups):
    model = randomised(nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12, eps=0.05)))
    expected, x = by_formula(model[1], groups), pictures(2)
    with unchanged(model[0]):
        report = nt.swap(model, rebalance=False, example=x, **options)
    torch.testing.assert_close((model[1].weight, model[1].bias), expected)
    assert getattr(model[1], "num_groups", groups) == groups
    assert (report.fitted, report.outcome) == (False, "unknown")


@pytest.mark.parametrize("to", ["group", "layer", "rms"])
@pytest.mark.parametrize("rebalance", [True, False])
def test_an_input_with_just_the_stored_statistics_gives_the_same_output(to, rebalance):
    model = randomised(nn.Sequential(nn.Conv1d(256, 256, 1, groups=256), nn.BatchNorm1d(256))).eval()
    model[0].weight.data.uniform_(0.5, 2)
    x = torch.randn(4, 256, 512)
    model[1].running_var, model[1].running_mean = torch.var_mean(outputs(model[0], x), (0, 2))
    expected = outputs(model, x)
    nt.swap(model, to, rebalance=rebalance, example=x)
    # A group's moments are known to 0.2% from these values, and one position's to 6% from its 256 channels.
    assert (outputs(model, x) - expected).norm() < (0.01 if to == "group" else 0.1) * expected.norm()


def assert_rebalanced(before, after, norm, x):
    """The layer now gives what it gave, standardised by the stored statistics, times one factor for all channels."""
    standard = F.batch_norm(outputs(before, x), norm.running_mean, norm.running_var, eps=norm.eps)
    actual = outputs(after, x)
    torch.testing.assert_close(actual * standard.norm() / actual.norm(), standard, rtol=1e-3, atol=1e-4)


def mlp():
    return randomised(nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)))


def test_an_example_shows_what_to_rebalance_and_lends_no_values():
    model, x = mlp(), torch.randn(6, 5)
    original, twin = copy.deepcopy(model), copy.deepcopy(model)
    nt.swap(model, example=x)
    assert_rebalanced(original[0], model[0], original[1], x)
    torch.testing.assert_close([*model[1].parameters()], [*original[1].parameters()], rtol=1e-3, atol=1e-6)
    nt.swap(twin, example=torch.randn(3, 5) * 9 + 4)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("build", "conv", "norm"), [(tiny_timm, "conv1.0", "conv1.1"), (cnn, "0", "1")])
def test_a_model_of_images_is_rebalanced_without_an_example(build, conv, norm):
    model = build()
    original = copy.deepcopy(model)
    assert not any(layer.note for layer in nt.swap(model).layers)
    before, after = original.get_submodule(conv), model.get_submodule(conv)
    assert_rebalanced(before, after, original.get_submodule(norm), pictures(2))


def test_where_the_wiring_is_unknown_the_values_are_derived_and_the_report_asks_for_a_shape():
    model = mlp()
    expected = by_formula(model[1], 1)
    with unchanged(model[0]):
        assert "--input-shape" in " ".join(nt.swap(model).notes)
    torch.testing.assert_close((model[1].weight, model[1].bias), expected)


def test_a_layer_that_the_data_does_not_reach_gets_derived_values():
    model = Net(lambda self, x: self.body(x), body=cnn(), auxiliary=nn.BatchNorm2d(8))
    expected = by_formula(model.auxiliary, 2)
    assert "derived" in nt.swap(model, groups=2, data=pictures()).layers[-1].note
    torch.testing.assert_close((model.auxiliary.weight, model.auxiliary.bias), expected)


def test_nothing_is_derived_from_broken_statistics():
    model = cnn()
    model[4].running_var[0] = torch.nan
    with unchanged(model), pytest.raises(nt.ModelError, match="recalibrate"):
        nt.swap(model)


def test_without_data_a_trained_model_gets_one_group_and_an_untrained_one_32():
    def groups(model):
        return [layer.groups for layer in nt.swap(model).layers]

    def build():
        return nn.Sequential(nn.Conv2d(3, 64, 1, 32), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64))

    tuned = build()
    randomised(tuned[1])  # A pretrained backbone with a new head.
    assert (groups(build()), groups(randomised(build())), groups(tuned)) == ([32, 32], [1, 1], [1, 1])


def colours():
    """A classifier of the strongest colour. One channel in each group erases what it goes by."""
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.append(nn.Linear(12, 3, bias=False))
    model[0].weight.data = torch.eye(3).repeat(4, 1)[..., None, None]
    model[4].weight.data = torch.eye(3).repeat(1, 4)
    model[0].bias.data.zero_()
    model[1].running_var.fill_(0.5)
    model[1].bias.data[::3] = 0.1
    return model.eval()


def coloured(count=150):
    y = torch.arange(count) % 3
    return F.one_hot(y)[..., None, None] + 0.3 * torch.randn(count, 3, 4, 4), y


def test_with_data_the_most_groups_that_keep_the_predictions_are_chosen():
    model, (x, y) = colours(), coloured()
    report = nt.swap(model, data=x)
    assert {trial.groups: trial.chosen for trial in report.trials} == {1: False, 4: True, 8: False}
    assert (model[1].num_groups, report.outcome) == (4, "same")
    assert torch.equal(outputs(model, x).argmax(1), y)


def test_a_swap_without_data_is_saved_reloaded_and_valid_for_opacus(saved, run):
    from opacus.validators import ModuleValidator

    assert not ModuleValidator.is_valid(saved.train())
    assert run("swap model.safetensors -o private.safetensors").stderr == "Wrote private.safetensors\n"
    nt.swap(saved)
    loaded, x = nt.load("private.safetensors"), pictures(2, 32)
    assert torch.equal(outputs(loaded, x), outputs(saved, x))
    assert ModuleValidator.validate(loaded.train()) == []


@pytest.fixture
def files():
    """Saves the classifier, sound and with stale statistics, and labelled samples. Returns the option to build it."""
    model, (x, y) = colours(), coloured()
    nt.save(model, "sound.safetensors")
    model[1].running_mean[::3] = 5
    nt.save(model, "stale.safetensors")
    np.save("x.npy", coloured()[0])
    np.savez("labelled.npz", x=x, y=y)
    return f"--factory {__name__}:colours"


@pytest.mark.filterwarnings("ignore:.*made the model worse")
@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("recalibrate stale.safetensors --data x.npy --validate labelled.npz", "better"),
        ("swap sound.safetensors --data x.npy", "same"),
        ("swap sound.safetensors --validate labelled.npz", "same"),
        ("swap sound.safetensors", "unknown"),
        ("swap sound.safetensors --data x.npy --groups 12", "worse"),
    ],
)
def test_check_passes_only_better_and_same(line, outcome, files, run):
    passes = outcome in ("better", "same")
    result = run(f"{line} {files} --check --json -o out.safetensors", status=0 if passes else 3)
    assert json.loads(result.stdout)["outcome"] == outcome
    assert Path("out.safetensors").exists() == passes


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:.*made the model worse")
@pytest.mark.parametrize(
    "line",
    [
        "swap sound.safetensors --groups 12 -o sound.safetensors",
        "swap sound.safetensors --groups 12 -o link.safetensors",
        "swap ours --groups 12 -o ours/model.safetensors",
        "swap ours/model.safetensors --groups 12 -o ours/",
        "swap theirs --groups 12 -o theirs",
        "recalibrate sound.safetensors --keep 0 -o sound.safetensors",
        "recalibrate theirs --keep 0 --keep-format -o theirs/pytorch_model.bin",
        "recalibrate theirs/pytorch_model.bin --keep 0 --keep-format -o theirs",
    ],
)
def test_a_worse_result_never_replaces_its_own_source(line, files, run):
    Path("link.safetensors").symlink_to("sound.safetensors")
    for folder in ("ours", "theirs"):
        Path(folder).mkdir()
    nt.save(colours(), "ours/model.safetensors")
    torch.save(colours().state_dict(), "theirs/pytorch_model.bin")
    x, _ = coloured()
    x[::50] += 300  # Outliers, which inflate the variances until the bias alone decides.
    np.save("outliers.npy", x)
    before, data = contents(), "x.npy" if line.startswith("swap") else "outliers.npy"
    result = run(f"{line} {files} --data {data} --force", status=3)
    assert result.stdout.startswith("WORSE") and "never replaces its own source" in result.stderr
    assert contents() == before


@pytest.mark.filterwarnings("ignore:.*made the model worse")
def test_a_worse_result_goes_to_another_file_and_an_unknown_one_may_replace_its_source(files, run):
    assert run(f"swap sound.safetensors {files} --data x.npy --groups 12 -o out.safetensors").stdout.startswith("WORSE")
    run(f"swap sound.safetensors {files} -o sound.safetensors --force")
    assert [nt.inspect(name).layers[0].groups for name in ("out.safetensors", "sound.safetensors")] == [12, 1]
