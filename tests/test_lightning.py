"""The callbacks, in a real Trainer."""

import copy
import itertools

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from timm.data.loader import MultiEpochsDataLoader
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import normtools as nt
from normtools.integrations import recalibrator
from normtools.integrations.lightning import MonitorCallback, RecalibrateCallback
from normtools.integrations.results import weights_digest
from oracle import error
from support import assert_exact, cnn, logged, pictures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
HAS_AVERAGING = hasattr(lightning.pytorch.callbacks, "EMAWeightAveraging")


def moving_average(**options):
    if not HAS_AVERAGING:
        pytest.skip("this Lightning has no EMAWeightAveraging")
    return lightning.pytorch.callbacks.EMAWeightAveraging(**options)


def exactly(data=None, **options):
    """The callback, set to give what the oracle does."""
    return RecalibrateCallback(data, **{"method": "exact"} | ({} if data is None else {"keep": 0}) | options)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = cnn(), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        assert self.net[1].training
        return loss

    def validation_step(self, batch):
        self.seen.append(self.net[4].running_mean.clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("when", ["end", "validation"])
def test_the_trained_model_is_exact(when):
    model, x, callback = Classifier(), pictures(), exactly(when=when)
    loader = DataLoader(TensorDataset(x, torch.randint(4, (40,))), 8, shuffle=True)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(model, loader, loader)
    assert (trainer.global_step, callback.report.samples) == (10, 40)
    assert torch.equal(model.seen[-1], model.net[4].running_mean) == (when == "validation")
    assert_exact(model, [x])


def loader(x, **options):
    return DataLoader(TensorDataset(x, torch.arange(len(x)) % 4), 8, **options)


def fit(model, callbacks, *data, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(callbacks=callbacks, **{"max_epochs": 2, "accelerator": "cpu", **quiet} | options)
    trainer.fit(model, *data)
    return trainer


def assert_right(net, *batches):
    assert error(copy.deepcopy(net).eval(), batches) < 1e-4


@pytest.mark.parametrize(
    ("when", "own"), [("end", None), ("validation", None), ("validation", "pairs"), ("end", "inputs"), ("end", "ours")]
)
def test_batches_go_through_the_transfer_hooks_of_a_datamodule(when, own):
    x = pictures()

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader(x * 50 + 128)

        val_dataloader = train_dataloader

        def on_before_batch_transfer(self, batch, index):
            batch[0].sub_(128)
            return batch

        def on_after_batch_transfer(self, batch, index):
            training = self.trainer.training and self.trainer.lightning_module.training
            return batch[0] / (50 if training else 1), batch[1]

    np.savez("x.npz", x=x, y=np.zeros(40, int))
    data = {None: None, "pairs": list(loader(x * 50 + 128)), "inputs": x, "ours": nt.arrays("x.npz", cnn())}[own]
    model = Classifier()
    fit(model, [exactly(data, when=when)], Data())
    assert_right(model.net, x)


class Validating(Classifier):
    def validation_step(self, batch):
        self.seen.append(copy.deepcopy(self.net))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("use_buffers", [True, False])
def test_averaged_weights_are_right_wherever_they_are_validated_or_saved(order, use_buffers, tmp_path):
    model, x = Validating(), pictures()
    callbacks = [exactly(when="validation"), moving_average(decay=0.7, use_buffers=use_buffers)][::order]
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=4, save_top_k=-1)
    options = {"enable_checkpointing": True, "num_sanity_val_steps": 0}
    fit(model, [saver, *callbacks], loader(x), loader(x[:8]), **options).save_checkpoint("final.ckpt")
    saved = [nt.load(path, factory=cnn, weights="state_dict") for path in tmp_path.glob("*.ckpt")]
    assert (len(model.seen), len(saved)) == (2, 3)
    for net in (*model.seen, *saved, model.net):
        assert_right(net, x)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("average", [moving_average, lambda: StochasticWeightAveraging(0.1, 1)], ids=["ema", "swa"])
def test_a_checkpoint_after_the_end_is_right(order, average):
    model, x = Classifier(), pictures()
    fit(model, [exactly(), average()][::order], loader(x), max_epochs=3).save_checkpoint("final.ckpt")
    assert_right(model.net, x)
    assert_right(nt.load("final.ckpt", factory=cnn, weights="state_dict"), x)


def test_a_module_that_averages_by_itself():
    class Averaging(Validating):
        def on_validation_epoch_start(self):
            self.net[0].weight.data.mul_(2)

        on_train_end = on_validation_epoch_start

    model, x = Averaging(), pictures()
    fit(model, [exactly(when="validation")], loader(x), loader(x[:8]), num_sanity_val_steps=0)
    for net in (*model.seen, model.net):
        assert_right(net, x)


class StepsOnly(lightning.LightningModule):
    def __init__(self, prepare=lambda batch: batch[0]):
        super().__init__()
        self.net, self.prepare, self.steps = cnn(), prepare, 0

    def training_step(self, batch, batch_idx):
        loss, self.steps = self.net(self.prepare(batch)).square().mean(), self.steps + 1
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_without_forward_the_network_is_called_and_can_be_scored():
    model, x, callback = StepsOnly(), pictures(), exactly()
    fit(model, [callback], loader(x))
    assert_right(model.net, x)
    assert callback.report.exact and callback.report.predictions_compared and "recorded" not in str(callback.report)


@pytest.mark.parametrize("mode", [None, "min_size"])
def test_several_loaders(mode):
    model, a, b = StepsOnly(lambda batch: torch.cat([batch["a"][0], batch["b"][0]])), pictures(32), pictures(16) + 2
    loaders = {"a": loader(a), "b": loader(b)}
    fit(model, [exactly()], CombinedLoader(loaders, mode) if mode else loaders)
    assert_right(model.net, *((a[:16], b) if mode else (a, b, b)))


@pytest.mark.parametrize("workers", [0, 1])
def test_training_is_not_disturbed_in_the_middle_of_an_epoch(workers):
    x, trained = pictures(), []
    for callbacks in ([], [exactly(when="validation")]):
        model = (torch.manual_seed(0) and Validating()).train()
        data = loader(x, shuffle=True, generator=torch.Generator(), num_workers=workers, persistent_workers=workers > 0)
        fit(model, callbacks, data, loader(x[:8]), val_check_interval=3, num_sanity_val_steps=0, max_steps=9)
        trained.append(list(model.parameters()))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    for net in (*model.seen, model.net):
        assert_right(net, x)


def test_data_that_can_be_read_once():
    model, x = Classifier(), pictures()
    fit(model, [exactly(iter(loader(x)))], loader(x))
    assert_right(model.net, x)
    with pytest.raises(nt.ArgumentError, match="only once"):
        exactly(iter([]), when="validation")


class Manual(StepsOnly):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        optimiser = self.optimizers()
        optimiser.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimiser.step()
        self.schedule.step()

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimiser, 3)
        return optimiser


class Chained(StepsOnly):
    def __init__(self, detach=False):
        super().__init__()
        self.head, self.detach = torch.nn.BatchNorm1d(4), detach

    def training_step(self, batch, batch_idx):
        features, self.steps = self.net(batch[0]), self.steps + 1
        return self.head(features.detach() if self.detach else features).square().mean()


class Adversarial(StepsOnly):
    def training_step(self, batch, batch_idx):
        x = (batch[0] * 2).requires_grad_()
        return super().training_step([x + torch.autograd.grad(self.net(x).sum(), x)[0]], batch_idx)


def test_layers_that_training_keeps_in_eval_mode_stay():
    model, x, callback = Classifier(), pictures(), exactly()
    before = model.net[4].eval().running_var.clone()
    fit(model, [callback], loader(x))
    assert torch.equal(model.net[4].running_var, before) and "eval mode: net.4" in str(callback.report)
    assert [layer.name for layer in callback.report.layers] == ["net.1", "net.9"]


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (StepsOnly, {"layers": "head.*"}, "matches no"),
        (StepsOnly, {"keep": 2}, "keep is 2"),
        (StepsOnly, {"data": []}, "empty"),
        (StepsOnly, {"validate": [pictures(8)]}, "labels"),
        (lambda: StepsOnly(lambda batch: batch[0] * 2), {"data": [pictures(8)]}, "own data.*forward="),
        (lambda: StepsOnly(lambda batch: batch[0] * 2), {"validate": loader(pictures(8))}, "own data.*forward="),
        (lambda: StepsOnly(lambda batch: batch[0] * 2), {"memory": 1000}, "memory=.*forward="),
        (Chained, {}, "other layers.*forward="),
        (lambda: Chained(detach=True), {}, "other layers.*forward="),
        (Adversarial, {}, "forward="),
    ],
)
def test_what_cannot_work_fails_after_the_first_step(module, options, cause):
    model = module()
    with pytest.raises(nt.NormToolsError, match=cause):
        fit(model, [exactly(**options)], loader(pictures()))
    assert model.steps == 1 and "forward" not in vars(model)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(nt.ArgumentError, match="max_sample"):
        exactly(max_sample=8)


def test_the_monitor_writes_to_tensorboard_and_warns():
    def prepare(batch):
        return batch[0] * (torch.inf if model.steps == 3 else 1)

    class Skipping(StepsOnly):
        def training_step(self, batch, batch_idx):
            return loss if (loss := super().training_step(batch, batch_idx)).isfinite() else None

    model, callback, logger = Skipping(prepare), MonitorCallback(guard=True, per_layer=True), TensorBoardLogger(".")
    with pytest.warns(nt.NormToolsWarning) as caught:
        fit(model, [callback, exactly()], loader(pictures()), logger=logger, log_every_n_steps=4)
    assert sum("non-finite-batch" in str(each.message) for each in caught) == 1
    report, scalars = callback.report, logged(logger.log_dir)
    assert (report.steps, report.layers[0].calls, report.layers[0].non_finite_steps) == (10, 10, (3,))
    assert list(scalars["batchnorm/non_finite_batches"].items()) == [(3, 1), (7, 1), (9, 1)]
    assert scalars["batchnorm/distance"][9] == pytest.approx(max(layer.distance for layer in report.layers))
    assert scalars["batchnorm_variation/net.4"][9] == pytest.approx(report.layers[1].variation)
    assert not model.net[1]._forward_hooks


@pytest.mark.parametrize("others", [list, lambda: [moving_average()]])
def test_a_later_recalibration_is_what_a_checkpoint_gets(others):
    model, other = Classifier(), pictures() + 2
    trainer = fit(model, [exactly(), *others()], loader(pictures()))
    nt.recalibrate(model, other, keep=0)
    trainer.save_checkpoint("final.ckpt")
    assert_right(nt.load("final.ckpt", factory=cnn, weights="state_dict"), other)


class Normalising(Classifier):
    def on_after_batch_transfer(self, batch, index):
        x, y = batch
        return (x - 128) / 50, y


def test_validation_data_is_prepared_as_for_validation():
    class Telling(Classifier):
        def on_after_batch_transfer(self, batch, index):
            told.add((len(batch[0]), self.trainer.training))
            return batch

    told = set()
    fit(Telling(), [exactly(validate=loader(pictures(5)))], loader(pictures()))
    assert told == {(8, True), (5, False)}


class Prefetcher:
    def __init__(self, x):
        self.loader = loader(x, num_workers=1, persistent_workers=True)

    def __iter__(self):
        yield from self.loader

    def __len__(self):
        return len(self.loader)


@pytest.mark.parametrize(
    "make", [Prefetcher, lambda x: MultiEpochsDataLoader(TensorDataset(x, x[:, 0, 0, 0].long() * 0), 8)]
)
def test_loaders_that_keep_an_iterator(make):
    x, trained = pictures(), []
    for callbacks in ([], [exactly(when="validation", forward=lambda model, batch: model(batch[0]))]):
        model = torch.manual_seed(0) and Classifier()
        fit(model, callbacks, make(x), loader(x[:8]), val_check_interval=3, max_epochs=1)
        trained.append(list(model.parameters()))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert_right(model.net, x)


def test_the_modules_own_validation_hooks_see_the_new_statistics():
    class Bank(Classifier):
        def on_validation_start(self):
            banks.append(copy.deepcopy(self.net))

    x, banks = pictures(), []
    fit(Bank(), [exactly(when="validation")], loader(x), loader(x[:8]), num_sanity_val_steps=0)
    assert len(banks) == 2
    for net in banks:
        assert_right(net, x)


class Conditioned(Classifier):
    """Its step and its forward agree up to the first norm."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, gain=1):
        return self.net[3:](self.net[:3](x) * gain)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.step(self, batch[0], batch_idx), batch[1])


class Sliced(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.BatchNorm2d(5)

    def forward(self, x):
        statistics = self.wide.running_mean[:3], self.wide.running_var[:3]
        return torch.nn.functional.batch_norm(x, *statistics, self.wide.weight[:3], training=self.training)


def test_a_step_that_prepares_the_input_of_a_supernet():
    class Supernet(Classifier):
        def training_step(self, batch):
            return self(batch[0] / 9 - 1).square().mean()

    model, x, callback = Supernet(), pictures(), exactly()
    model.net = Sliced()
    fit(model, [callback], loader(x))
    assert callback.report.exact
    torch.testing.assert_close(model.net.wide.running_mean[:3], (x / 9 - 1).mean((0, 2, 3)))


def test_packed_weights_have_a_digest_of_their_values():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layers = [torch.nn.Linear(32, 32, bias=False) for _ in range(2)]
    layers.append(copy.deepcopy(layers[0]))
    for layer in layers:
        quantize_(layer, Int8WeightOnlyConfig())
    first, other, twin = (weights_digest(layer.state_dict()) for layer in layers)
    assert first == twin != other


def test_weights_only_checkpoints_and_exports_at_the_end(tmp_path):
    class Exporting(lightning.Callback):
        def on_train_end(self, trainer, model):
            self.net = copy.deepcopy(model.net)

    x, saver = pictures(), ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1, save_weights_only=True)
    trainer = fit(Classifier(), [exactly(when="validation"), saver], loader(x), enable_checkpointing=True)
    files = list(tmp_path.glob("*.ckpt"))
    assert len(files) == 3 and "save_checkpoint" not in vars(trainer.strategy)
    for file in files:
        assert_right(Classifier.load_from_checkpoint(file).net, x)
    fit(Classifier(), [exactly(), exporting := Exporting()], loader(x))
    assert_right(exporting.net, x)


def test_validating_an_average_after_fitting():
    model, x = Classifier(), pictures()
    trainer = fit(model, [moving_average(decay=0.9), exactly()], loader(x))
    trainer.validate(model, loader(x), verbose=False)
    assert torch.equal(model.seen[-1], model.net[4].running_mean)
    assert_right(model.net, x)


def test_a_backbone_that_is_pinned_whole_stays():
    class Probe(Classifier):
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    model, callback = Probe().eval(), exactly(when="validation")
    before = model.net[4].running_var.clone()
    with pytest.warns(nt.NormToolsWarning, match="every BatchNorm in eval mode"):
        fit(model, [callback], loader(pictures()), loader(pictures()))
    assert torch.equal(model.net[4].running_var, before) and callback.report is None


def test_a_stream_that_shuffles_in_place_with_a_transforms_generator_is_not_disturbed():
    class Jitter:
        def __init__(self):
            self.random = np.random.default_rng(0)

    class Stream(IterableDataset):
        def __init__(self):
            self.order, self.steps = list(range(40)), [Jitter()]

        def __iter__(self):
            self.steps[0].random.shuffle(self.order)
            return ((x[i], i % 4) for i in self.order)

    x, trained = pictures(), []
    for callbacks in ([], [exactly()]):
        fit(model := torch.manual_seed(0) and Classifier(), callbacks, DataLoader(Stream(), 8))
        trained.append(list(model.parameters()))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert_right(model.net, x)


def test_auto_samples_need_a_shuffling_loader():
    x = pictures()
    fit(model := Classifier(), [exactly(max_samples="auto")], loader(x, shuffle=True))
    assert_right(model.net, x)
    with pytest.raises(nt.DataError, match="random order"):
        fit(Classifier(), [exactly(max_samples="auto")], loader(x))


@pytest.mark.parametrize("has_forward", [True, False])
def test_a_step_that_takes_a_logarithm_and_adds_noise_is_replayed(has_forward):
    def prepare(batch):
        given.append(batch[0].log() + 0.01 * torch.randn_like(batch[0]))
        return given[-1]

    cls = type("Module", (StepsOnly,), {"forward": lambda self, x: self.net(x)} if has_forward else {})
    model, given, callback = cls(prepare), [], exactly()
    fit(model, [callback], loader((pictures() / 4).exp()))
    assert_right(model.net, *given[5:])
    assert model.steps == 10 and callback.report.predictions_compared and "recorded" in str(callback.report)


def test_a_step_that_prepares_its_input_in_place():
    model, x = StepsOnly(lambda batch: batch[0].mul_(3)), pictures()
    fit(model, [exactly()], loader(x))
    assert_right(model.net, x * 3)


def test_a_recording_fits_in_memory_and_spans_the_epoch():
    model, x, callback = StepsOnly(lambda batch: batch[0] * 2), pictures(64), exactly(memory=5 * 8 * 3 * 12 * 12 * 4)
    fit(model, [callback], loader(x))
    assert callback.report.samples == 32
    assert_right(model.net, *(x * 2).split(8)[::2])


@pytest.mark.parametrize(("options", "samples"), [({}, 32), ({"forward": lambda model, batch: model(batch[0])}, 16)])
def test_an_endless_stream(options, samples, monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((image, 0) for image in itertools.cycle(x))

    monkeypatch.setattr(recalibrator, "STREAM_SAMPLES", 16)
    model, x, callback = Classifier(), pictures(), exactly(**options)
    fit(model, [callback], DataLoader(Stream(), 8), max_steps=7)
    assert_right(model.net, *((x[:16],) if options else (x[:24], x[32:])))
    assert callback.report.samples == samples and ("no length" in str(callback.report)) == bool(options)


@pytest.mark.parametrize("step", [lambda m, x, i: m(x, 5), lambda m, x, i: m(x, gain=5 if m.current_epoch else 1)])
def test_a_step_with_another_argument_from_the_start_or_in_later_epochs(step):
    x, model = pictures(), Conditioned(step)
    fit(model, [exactly()], loader(x))
    assert_exact(model, [x], call=lambda model, batch: model(batch, 5))


def test_a_late_step_that_cannot_be_followed_ends_the_recalibration_and_not_the_training():
    x, trained = pictures(), []
    with pytest.warns(nt.NormToolsWarning, match="stops recalibrating"):
        for callbacks in ([], [exactly(x)]):
            model = torch.manual_seed(0) and Conditioned(lambda m, x, i: m(x * (1 + m.current_epoch)))
            fit(model, callbacks, loader(x))
            trained.append(model.state_dict())
    torch.testing.assert_close(*trained, rtol=0, atol=0)


def test_two_views_through_a_forward_that_is_called_by_name():
    x, model = pictures(), Conditioned(lambda m, x, i: m.forward(x) + m.forward(x * 3))
    fit(model, [exactly()], loader(x))
    assert_right(model.net, x, x * 3)


def test_calls_that_gradient_checkpointing_repeats_do_not_count():
    class Checkpointed(Classifier):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False)

    model, x = Checkpointed(), pictures()
    fit(model, [exactly(x + 1)], loader(x))
    assert_right(model.net, x + 1)


def test_a_compiled_module():
    model, x = StepsOnly(lambda batch: batch[0] * 2), pictures()
    model.net = torch.compile(model.net, backend="eager")
    fit(model, [exactly()], loader(x))
    assert_right(model.net._orig_mod, x * 2)


@pytest.mark.parametrize("pinned", [True, False])
def test_a_teacher_is_recalibrated_only_if_it_runs_in_train_mode(pinned):
    class Distilling(StepsOnly):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.teacher(batch[0]).mean().detach()

    model, x = Distilling(), pictures()
    model.teacher = cnn().train(not pinned)
    before = model.teacher[4].running_var.clone()
    fit(model, [exactly()], loader(x))
    assert torch.equal(model.teacher[4].running_var, before) == pinned
    for net in (model.net,) if pinned else (model.net, model.teacher):
        assert_right(net, x)


def test_layers_that_start_to_train_later():
    class Thawing(StepsOnly):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.train(self.global_step > 6)

    model, x = Thawing(), pictures()
    with pytest.warns(nt.NormToolsWarning, match="every BatchNorm in eval mode"):
        fit(model, [exactly()], loader(x))
    assert_right(model.net, x)


def test_a_twin_is_an_average_if_its_weights_change_whatever_its_name():
    class Averaging(Classifier):
        def on_train_batch_end(self, *_):
            self.shadow.update_parameters(self.net)

    model, x = Averaging(), pictures()
    model.shadow, model.ema = torch.optim.swa_utils.AveragedModel(cnn()).eval(), cnn().eval()
    before = copy.deepcopy(model.ema.state_dict())
    fit(model, [exactly()], loader(x))
    for net in (model.net, model.shadow.module):
        assert_right(net, x)
    torch.testing.assert_close(model.ema.state_dict(), before, rtol=0, atol=0)


def test_forward_gets_batches_after_the_transfer_hooks():
    model, x = Normalising(), pictures()
    fit(model, [exactly(forward=lambda module, batch: module(batch[0] * 2))], loader(x * 50 + 128))
    assert_right(model.net, x * 2)


def test_manual_optimisation_and_the_random_state_of_all_devices_are_not_disturbed(monkeypatch):
    class Jittering(Manual):
        def on_after_batch_transfer(self, batch, index):
            mps["draws"] += 1
            return batch[0] + 1e-6 * torch.randn(()), batch[1]

    x, trained, mps = pictures(), [], {}
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: mps["draws"])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda draws: mps.update(draws=draws))
    monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: mps.update(draws=seed))
    for callbacks in ([], [exactly()]):
        fit(model := torch.manual_seed(0) and Jittering(), callbacks, loader(x, shuffle=True))
        trained.append([*model.parameters(), torch.rand(1), torch.tensor([model.schedule.last_epoch, mps["draws"]])])
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert_right(model.net, x)


@pytest.mark.parametrize("gain", [1, 2], ids=["read again", "replayed"])
@pytest.mark.parametrize("when", ["end", "validation"])
def test_by_default_the_training_data_replaces_the_statistics_whole(gain, when):
    model, x, callback = Conditioned(lambda m, x, i: m(x * gain)), pictures(), RecalibrateCallback(when=when)
    fit(model, [callback], loader(x), loader(x[:8]))
    assert {layer.keep for layer in callback.report.layers} == {0}
    assert_right(model.net, x * gain)


def test_by_default_other_data_is_guarded():
    model, x, callback = Classifier(), pictures(), RecalibrateCallback(pictures(16))
    fit(model, [callback], loader(x))
    assert callback.report.layers[0].keep > 0.5


def test_under_the_pytorch_lightning_package():
    class Module(pytorch_lightning.LightningModule):
        training_step, configure_optimizers = Classifier.training_step, Classifier.configure_optimizers

        def forward(self, x):
            return self.net(x)

        def on_after_batch_transfer(self, batch, index):
            return batch[0] * (2 if self.trainer.training else 9), batch[1]

    class Saver(pytorch_lightning.callbacks.ModelCheckpoint):
        def on_train_epoch_end(self, trainer, model):
            self.net = copy.deepcopy(model.net)

    model, x, saver, monitor = Module(), pictures(), Saver("."), MonitorCallback()
    model.net = cnn()
    callbacks = [saver, exactly(), monitor]
    pytorch_lightning.Trainer(callbacks=callbacks, max_epochs=1, accelerator="cpu", logger=False).fit(model, loader(x))
    assert_right(saver.net, x * 2)
    assert monitor.report.steps == 5
