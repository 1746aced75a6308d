"""Edited models do what the report says, spare other models, and suit torch's own tools."""

import copy
import io
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, GroupNormAct
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.nn import functional as F
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import FrozenBatchNorm2d

import normtools as nt
from support import DEVICES, Net, cnn, outputs, pictures, randomised, tiny_timm, unchanged

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FIXTURES = Path(__file__).parent / "fixtures"
WRITING_EDITS = {
    "swap": lambda model, x: nt.swap(model, groups=2, data=x, rebalance=True),
    "fold": nt.fold,
}
every_writing_edit = pytest.mark.parametrize("edit", WRITING_EDITS.values(), ids=WRITING_EDITS)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def pair(forward):
    return Net(forward, conv=nn.Conv2d(3, 8, 1), norm=nn.BatchNorm2d(8))


@every_writing_edit
def test_a_layer_in_nested_tuples_is_replaced_there_too(edit):
    model = pair(lambda self, x: self.stages["a"][0][1](self.conv(x)))
    model.stages = {"a": ((model.conv, model.norm),)}
    assert edit(model, pictures()).layers
    assert model.stages["a"][0][1] is model.norm


@every_writing_edit
def test_a_layer_that_cannot_be_replaced_undoes_the_edit(edit):
    model = pair(lambda self, x: norm(self.conv(x)))
    norm = model.norm
    x = pictures()
    with unchanged(model), pytest.raises(nt.ModelError, match=r"still calls the old norm.*undone"):
        edit(model, x)


@every_writing_edit
def test_a_parent_may_read_num_features(edit):
    model = pair(lambda self, x: self.norm(self.conv(x))[:, : self.norm.num_features])
    assert edit(model, pictures()).layers
    assert outputs(model, pictures()).shape[1] == 8


@every_writing_edit
def test_a_crash_that_only_training_shows_undoes_the_edit(edit):
    model = pair(lambda self, x: self.norm(self.conv(x)) * (self.norm.momentum if self.training else 1))
    x = pictures()
    with unchanged(model), pytest.raises(nt.ModelError, match=r"fail in train mode.*momentum"):
        edit(model, x)


@every_writing_edit
@pytest.mark.parametrize("training", [False, True])
def test_a_silent_change_undoes_the_edit(edit, training):
    def forward(self, x):
        return self.norm(self.conv(x)) * (1 + (self.training == training and type(self.norm) is nn.BatchNorm2d))

    model, x = pair(forward), pictures()
    with unchanged(model), pytest.raises(nt.ModelError, match=f"outputs in {'train' if training else 'eval'} mode"):
        edit(model, x)


@every_writing_edit
def test_a_head_that_only_training_uses_is_spared(edit):
    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y), y.mean()) if self.training else self.norm(y)

    model, x = pair(forward).train(), pictures()
    expected = model(x)[1]
    assert "in training" in str(edit(model, x))
    assert torch.equal(model(x)[1], expected)


@every_writing_edit
def test_a_model_that_cannot_train_on_the_example_says_so(edit):
    def forward(self, x):
        assert not self.training, "targets are needed"
        return self.norm(self.conv(x))

    assert "targets are needed" in " ".join(edit(pair(forward), pictures()).notes)


@every_writing_edit
@pytest.mark.parametrize(
    "view",
    [
        lambda model: create_feature_extractor(model, ["1.1"]),
        lambda model: nn.Sequential(model[0], model[1][0], model[1][1]),
        lambda model: nn.Sequential(model[0], *model[1]),
    ],
)
@pytest.mark.parametrize("edit_the_view", [True, False])
def test_a_model_that_shares_layers_is_left_alone(edit, view, edit_the_view):
    first = nn.Sequential(nn.Conv2d(3, 8, 1))
    model = randomised(nn.Sequential(first, nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()))).eval()
    edited, other = (view(model), model) if edit_the_view else (model, view(model))
    x = pictures()
    with unchanged(other):
        report = edit(edited, x)
    assert len(report.layers) == 1
    assert "Another model holds" in " ".join(report.notes)


def test_a_shared_block_is_edited_for_both():
    model, x = randomised(nn.Sequential(cnn(), nn.ReLU())), pictures()
    expected = outputs(model, x)
    assert "shares with Sequential" in " ".join(nt.fold(model[:1], x).notes)
    assert_close(outputs(model, x), expected)


def thawed(model, x):
    model[1] = randomised(FrozenBatchNorm2d(8))
    nt.unfreeze(model)


def unsynced(model, x):
    model[1] = nn.SyncBatchNorm.convert_sync_batchnorm(model[1])
    nt.unsync(model)


EDITS = {
    **{to: lambda model, x, to=to: nt.swap(model, to, example=x) for to in ("group", "layer", "instance", "rms")},
    "fold": nt.fold,
    "freeze": lambda model, x: nt.freeze(model),
    "thawed": thawed,
    "unsynced": unsynced,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_models_trace_script_and_export(edit):
    model, x = cnn(), pictures()
    model[4] = randomised(BatchNormAct2d(16))  # Between two plain layers.
    edit(model, x)
    expected = outputs(model.eval(), x)
    exported = torch.export.export(model, (x,)).module()
    for converted in (torch.fx.symbolic_trace(model), torch.jit.script(model), torch.jit.trace(model, x), exported):
        assert_close(converted(x), expected)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_an_unsynced_layer_trains_as_torchs_does(momentum):
    layer = randomised(nn.BatchNorm2d(3, momentum=momentum))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(layer)))
    nt.unsync(model)
    model = torch.jit.script(model.train())
    for x in pictures().split(8):
        assert_close(model(x), layer.train()(x))
    assert_close(list(model.buffers()), list(layer.buffers()))


@pytest.mark.parametrize("name", ["freeze", "thawed", "unsynced"])
def test_batch_norms_still_go_through_fuse_modules(name):
    model, x = cnn(), pictures()
    EDITS[name](model, x)
    fused = fuse_modules(model.eval(), [["0", "1", "2"], ["3", "4"], ["8", "9"]])
    assert not nt.inspect(fused).layers
    assert_close(fused(x), model(x))


def test_a_pickle_of_torchs_classes_needs_no_normtools():
    class WithoutNormtools(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("normtools")
            return super().find_class(module, name)

    nt.save(tiny_timm(), "model.safetensors")
    model, x = nt.load("model.safetensors"), pictures(8, 32)
    nt.recalibrate(model, x)
    nt.fold(model, x, layers="layer1")
    nt.swap(model, groups=2, data=x)
    twin = WithoutNormtools(io.BytesIO(pickle.dumps(model))).load()
    nt.save(twin, "twin.safetensors")
    assert torch.equal(outputs(nt.load("twin.safetensors"), x), outputs(model, x))


SOURCES = {
    "instance": lambda: nn.InstanceNorm2d(8, affine=True),
    "bare instance": lambda: nn.InstanceNorm2d(8),
    "group": lambda: nn.GroupNorm(2, 8),
    "fused group": lambda: GroupNormAct(8, 2),
    "untracked": lambda: nn.BatchNorm2d(8, track_running_stats=False),
}


def per_sample_model(source):
    last = nn.GroupNorm(4, 8) if hasattr(source(), "act") else source()  # The moments are those before any activation.
    return randomised(nn.Sequential(nn.Conv2d(3, 8, 1), source(), nn.Conv2d(8, 8, 1), last)).eval()


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_swap_to_batch_keeps_each_channels_moments_and_allows_tiles(source, device):
    model, x = per_sample_model(source), pictures(4)  # Too few to hold any out.
    expected = torch.var_mean(outputs(model, x), (0, 2, 3))
    assert len(nt.swap(model.to(device), "batch", data=x).layers) == 2
    whole = outputs(model.cpu(), x)
    torch.testing.assert_close(torch.var_mean(whole, (0, 2, 3)), expected, rtol=1e-2, atol=1e-3)
    assert_close(outputs(model, x[:1, :, :5]), whole[:1, :, :5])
    nt.save(model, "model.safetensors")
    assert torch.equal(outputs(nt.load("model.safetensors", model=per_sample_model(source)), x), whole)
    assert len(nt.fold(model, x).layers) == 2


def test_a_saved_swap_to_batch_still_opens():
    model = nt.load(FIXTURES / "batch-v2.safetensors", model=nn.Sequential(nn.InstanceNorm1d(2, affine=True)))
    assert type(model[0]) is nn.BatchNorm1d
    assert model[0].running_mean.tolist() == [1.0, 5.0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [(cnn, {"data": pictures()}, "no instance, group or untracked"), (cnn, {}, "needs data")],
)
def test_a_swap_to_batch_that_cannot_work(model, options, message):
    with pytest.raises(nt.NormToolsError, match=message):
        nt.swap(model(), "batch", **options)


def concatenating(forward):
    return Net(forward, a=nn.Conv2d(3, 3, 1, bias=False), b=nn.Conv2d(3, 5, 3, padding=1), norm=nn.BatchNorm2d(8))


def before(layer, between=lambda y: y):
    return Net(
        lambda self, x: self.layer(between(self.norm(x.repeat(1, 2, 1, 1)))), norm=nn.BatchNorm2d(6), layer=layer
    )


@pytest.mark.parametrize(
    ("build", "into"),
    [
        (lambda: concatenating(lambda s, x: s.norm(torch.cat([s.b(x), s.a(x)], 1))), "b, a"),
        (lambda: before(nn.Conv2d(6, 4, 3, stride=2, bias=False)), "layer"),
        (lambda: before(nn.Conv2d(6, 12, 3, groups=3, padding="valid")), "layer"),
        (lambda: before(nn.Linear(6, 4), lambda y: y.permute(0, 2, 3, 1)), "layer"),
        (lambda: before(nn.Linear(6 * 36, 4), lambda y: y.flatten(1)), "layer"),
    ],
)
def test_further_folds(build, into):
    model, x, other = build(), pictures(4, 6), pictures(4, 6)
    expected = outputs(model, other)
    assert [layer.into for layer in nt.fold(model, x).layers] == [into]
    assert_close(outputs(model, other), expected)
    nt.save(model, "model.safetensors")
    assert_close(outputs(nt.load("model.safetensors", model=build()), other), expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda: concatenating(lambda s, x: s.norm(torch.cat([y := s.a(x), s.b(x)], 1)) + y.sum()),
        lambda: concatenating(lambda s, x: s.norm(torch.cat([s.a(x).relu(), s.b(x)], 1))),
        lambda: Net(
            lambda s, x: s.norm(torch.cat([s.a(x), s.b(x)], 2)),
            a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(3, 8, 1), norm=nn.BatchNorm2d(8),
        ),
        lambda: before(nn.Conv2d(6, 4, 3, padding=1)),
        lambda: before(nn.Conv2d(6, 4, 3, padding="same")),
        lambda: before(nn.ConvTranspose2d(6, 4, 2)),
        lambda: before(nn.Conv2d(6, 4, 1), F.relu),
        lambda: before(nn.Conv2d(6, 4, 1), lambda y: F.dropout(y, 0.5, False)),
        lambda: before(nn.Linear(6, 4)),  # Over the width, which is as long as the channels.
        lambda: before(nn.Conv2d(3, 4, 1), lambda y: y[:, :3]),
    ],
)  # fmt: skip
def test_further_folds_that_are_unsafe(build):
    model, x = build(), pictures(4, 6)
    with unchanged(model):
        (skipped,) = nt.fold(model, x).skipped
    assert "did not keep the outputs" not in skipped.reason


def test_a_far_off_mean_is_not_folded_forwards():
    model = before(nn.Conv2d(6, 4, 1))
    model.norm.running_mean[0] = 2000
    assert "lose precision" in nt.fold(model, pictures()).skipped[0].reason


def test_a_norm_before_padding_that_only_odd_sizes_get_is_not_folded():
    model = before(nn.Conv2d(6, 4, 2, 2), lambda y: F.pad(y, (0, 1, 0, 1)) if y.shape[-1] % 2 else y)
    assert not nt.fold(model, pictures(4, 6)).layers


def test_a_forward_fold_that_fails_does_not_cost_the_others():
    def forward(self, x):
        return self.body(self.first(x)) * self.first.eps

    model = Net(forward, first=nn.BatchNorm2d(3), body=nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))
    report = nt.fold(model, pictures())
    assert ([layer.name for layer in report.layers], [s.name for s in report.skipped]) == (["body.1"], ["first"])


@every_writing_edit
@pytest.mark.parametrize("convert", [torch.jit.trace, lambda model, x: torch.jit.script(model)])
def test_a_traced_copy_is_left_alone(edit, convert):
    model, x = cnn().eval(), pictures()
    twin = convert(model, x)
    expected = twin(x)
    edit(model, x)
    assert_close(twin(x), expected)


@every_writing_edit
@pytest.mark.parametrize("held", [True, False])
def test_noise_from_another_generator_does_not_fail_the_check(edit, held):
    generator = torch.Generator()

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator if held else generator) if self.training else 0
        return self.norm(self.conv(x + noise))

    model = pair(forward)
    model.generator = torch.Generator()
    state = model.generator.get_state()
    assert ("not checked" in str(edit(model, pictures()))) != held
    assert torch.equal(model.generator.get_state(), state)


def test_dropout_in_place_is_switched_off_for_opacus():
    model = nn.Sequential(*cnn(), nn.Dropout(inplace=True))
    nt.swap(model, data=pictures())
    assert not model[-1].inplace


def test_repvgg_blocks_point_to_timm():
    model = timm.create_model("repvgg_a0").stages[0]
    assert "reparameterize_model" in nt.fold(model, torch.randn(2, 48, 8, 8)).skipped[0].reason


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("to", ["group", "instance", "layer", "rms", "freeze"])
def test_opacus_works_with_the_setting_that_the_report_gives(to):
    from opacus import PrivacyEngine

    def step(model, **settings):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 4)
        private, optimiser, _ = PrivacyEngine().make_private(
            module=model.train(), optimizer=torch.optim.SGD(model.parameters(), 0.1), data_loader=loader,
            noise_multiplier=0.0, max_grad_norm=1.0, poisson_sampling=False, **settings,
        )  # fmt: skip
        private(x).square().mean().backward()
        optimiser.step()

    model, x = tiny_timm(), pictures(4, 64)
    if to == "freeze":
        twin = copy.deepcopy(model)
        notes = " ".join(nt.freeze(twin).notes)
        assert "parameters=True" in notes and "Opacus" in notes
        with pytest.raises(NotImplementedError, match="buffers"):
            step(twin)
        nt.freeze(model, parameters=True)
        step(model)
        return
    notes = " ".join(nt.swap(model, to, example=x).notes)
    with pytest.raises(RuntimeError, match="inplace"):
        step(copy.deepcopy(model))
    assert 'grad_sample_mode="ew"' in notes
    with pytest.raises(RuntimeError) if "cannot train" in notes else nullcontext():
        step(model, grad_sample_mode="ew")
    without_residuals = tiny_timm("test_efficientnet")
    assert "grad_sample_mode" not in str(nt.swap(without_residuals, to, example=x))
    step(without_residuals)
