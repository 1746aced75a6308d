"""The callbacks, in a real Trainer."""

import copy
import itertools

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from timm.data.loader import MultiEpochsDataLoader
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import normtools as nt
from normtools.integrations import recalibrator
from normtools.integrations.lightning import MonitorCallback, RecalibrateCallback
from oracle import error
from support import assert_exact, cnn, logged, pictures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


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
    model, x, callback = Classifier(), pictures(), RecalibrateCallback(when=when)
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


@pytest.mark.parametrize("when", ["end", "validation"])
@pytest.mark.parametrize("own", [None, "pairs", "inputs", "ours"])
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
    fit(model, [RecalibrateCallback(data, when=when)], Data())
    assert_right(model.net, x)


class Validating(Classifier):
    def validation_step(self, batch):
        self.seen.append(copy.deepcopy(self.net))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("use_buffers", [True, False])
def test_averaged_weights_are_right_wherever_they_are_validated_or_saved(order, use_buffers, tmp_path):
    model, x = Validating(), pictures()
    callbacks = [RecalibrateCallback(when="validation"), EMAWeightAveraging(decay=0.7, use_buffers=use_buffers)][
        ::order
    ]
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=4, save_top_k=-1)
    options = {"enable_checkpointing": True, "num_sanity_val_steps": 0}
    fit(model, [saver, *callbacks], loader(x), loader(x[:8]), **options).save_checkpoint("final.ckpt")
    saved = [nt.load(path, factory=cnn, weights="state_dict") for path in tmp_path.glob("*.ckpt")]
    assert (len(model.seen), len(saved)) == (2, 3)
    for net in (*model.seen, *saved, model.net):
        assert_right(net, x)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("average", [EMAWeightAveraging, lambda: StochasticWeightAveraging(0.1, 1)], ids=["ema", "swa"])
def test_a_checkpoint_after_the_end_is_right(order, average):
    model, x = Classifier(), pictures()
    fit(model, [RecalibrateCallback(), average()][::order], loader(x), max_epochs=3).save_checkpoint("final.ckpt")
    assert_right(model.net, x)
    assert_right(nt.load("final.ckpt", factory=cnn, weights="state_dict"), x)


def test_a_module_that_averages_by_itself():
    class Averaging(Validating):
        def on_validation_epoch_start(self):
            self.net[0].weight.data.mul_(2)

        on_train_end = on_validation_epoch_start

    model, x = Averaging(), pictures()
    fit(model, [RecalibrateCallback(when="validation")], loader(x), loader(x[:8]), num_sanity_val_steps=0)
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
    model, x, callback = StepsOnly(), pictures(), RecalibrateCallback()
    fit(model, [callback], loader(x))
    assert_right(model.net, x)
    assert callback.report.exact and callback.report.predictions_compared


@pytest.mark.parametrize("has_forward", [True, False])
def test_a_step_that_prepares_its_input(has_forward):
    cls = type("Module", (StepsOnly,), {"forward": lambda self, x: self.net(x)} if has_forward else {})
    model, x, callback = cls(lambda batch: (batch[0] - 128) / 50), pictures(), RecalibrateCallback()
    fit(model, [callback], loader(x * 50 + 128))
    assert_right(model.net, x)
    assert model.steps == 10 and callback.report.exact and "training_step" in str(callback.report)


@pytest.mark.parametrize("mode", [None, "min_size"])
def test_several_loaders(mode):
    model, a, b = StepsOnly(lambda batch: torch.cat([batch["a"][0], batch["b"][0]])), pictures(32), pictures(16) + 2
    loaders = {"a": loader(a), "b": loader(b)}
    fit(model, [RecalibrateCallback()], CombinedLoader(loaders, mode) if mode else loaders)
    assert_right(model.net, *((a[:16], b) if mode else (a, b, b)))


@pytest.mark.parametrize("workers", [0, 1])
def test_training_is_not_disturbed_in_the_middle_of_an_epoch(workers):
    x, trained = pictures(), []
    for callbacks in ([], [RecalibrateCallback(when="validation")]):
        model = (torch.manual_seed(0) and Validating()).train()
        data = loader(x, shuffle=True, generator=torch.Generator(), num_workers=workers, persistent_workers=workers > 0)
        fit(model, callbacks, data, loader(x[:8]), val_check_interval=3, num_sanity_val_steps=0, max_steps=9)
        trained.append(list(model.parameters()))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    for net in (*model.seen, model.net):
        assert_right(net, x)


def test_an_endless_stream(monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((image, 0) for image in itertools.cycle(x))

    monkeypatch.setattr(recalibrator, "STREAM_SAMPLES", 80)
    model, x, callback = Classifier(), pictures(), RecalibrateCallback()
    fit(model, [callback], DataLoader(Stream(), 8), max_steps=3)
    assert_right(model.net, x, x)
    assert callback.report.samples == 80 and "no length" in str(callback.report)


def test_data_that_can_be_read_once():
    model, x = Classifier(), pictures()
    fit(model, [RecalibrateCallback(iter(loader(x)))], loader(x))
    assert_right(model.net, x)
    with pytest.raises(nt.ArgumentError, match="only once"):
        RecalibrateCallback(iter([]), when="validation")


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


class Adversarial(StepsOnly):
    def training_step(self, batch, batch_idx):
        x = (batch[0] * 2).requires_grad_()
        return super().training_step([x + torch.autograd.grad(self.net(x).sum(), x)[0]], batch_idx)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + self.random.normal() * 1e-6, 0


def test_manual_optimisation_schedulers_and_a_datasets_own_generator_are_not_disturbed():
    x, trained = pictures(), []
    for callbacks in ([], [RecalibrateCallback()]):
        model, data = torch.manual_seed(0) and Manual(), Noisy(x / 2)
        model.prepare, data.random = lambda batch: batch[0] * 2, np.random.default_rng(0)
        fit(model, callbacks, DataLoader(data, 8))
        trained.append([*model.parameters(), torch.tensor([model.schedule.last_epoch, data.random.normal()])])
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert_right(model.net, x)


def test_layers_that_training_keeps_in_eval_mode_stay():
    model, x, callback = Classifier(), pictures(), RecalibrateCallback()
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
        (lambda: StepsOnly(lambda batch: batch[0] * 2), {"keep": "auto"}, "forward="),
        (Adversarial, {}, "forward="),
    ],
)
def test_what_cannot_work_fails_before_the_first_step(module, options, cause):
    model = module()
    with pytest.raises(nt.NormToolsError, match=cause):
        fit(model, [RecalibrateCallback(**options)], loader(pictures()))
    assert model.steps == 0


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(nt.ArgumentError, match="max_sample"):
        RecalibrateCallback(max_sample=8)


def test_the_monitor_writes_to_tensorboard_and_warns():
    def prepare(batch):
        return batch[0] * (torch.inf if model.steps == 3 else 1)

    class Skipping(StepsOnly):
        def training_step(self, batch, batch_idx):
            return loss if (loss := super().training_step(batch, batch_idx)).isfinite() else None

    model, callback, logger = Skipping(prepare), MonitorCallback(guard=True, per_layer=True), TensorBoardLogger(".")
    with pytest.warns(nt.NormToolsWarning) as caught:
        fit(model, [callback, RecalibrateCallback()], loader(pictures()), logger=logger, log_every_n_steps=4)
    assert sum("non-finite-batch" in str(each.message) for each in caught) == 1
    report, scalars = callback.report, logged(logger.log_dir)
    assert (report.steps, report.layers[0].calls, report.layers[0].non_finite_steps) == (10, 10, (3,))
    assert list(scalars["batchnorm/non_finite_batches"].items()) == [(3, 1), (7, 1), (9, 1)]
    assert scalars["batchnorm/distance"][9] == pytest.approx(max(layer.distance for layer in report.layers))
    assert scalars["batchnorm_variation/net.4"][9] == pytest.approx(report.layers[1].variation)
    assert not model.net[1]._forward_hooks


@pytest.mark.parametrize("others", [list, lambda: [EMAWeightAveraging()]])
def test_a_later_recalibration_is_what_a_checkpoint_gets(others):
    model, other = Classifier(), pictures() + 2
    trainer = fit(model, [RecalibrateCallback(), *others()], loader(pictures()))
    nt.recalibrate(model, other)
    trainer.save_checkpoint("final.ckpt")
    assert_right(nt.load("final.ckpt", factory=cnn, weights="state_dict"), other)


class Normalising(Classifier):
    def on_after_batch_transfer(self, batch, index):
        x, y = batch
        return (x - 128) / 50, y


@pytest.mark.parametrize("forward", [lambda m, b: m((b[0] - 128) / 50), lambda m, b: m(b[0])])
def test_a_forward_that_does_the_hooks_work_does_not_get_it_twice(forward):
    model, x = Normalising(), pictures()
    fit(model, [RecalibrateCallback(forward=forward)], loader(x * 50 + 128))
    assert_right(model.net, x)


def test_own_data_that_the_hooks_cannot_take():
    model, x = Normalising(), pictures()
    with pytest.warns(nt.NormToolsWarning, match="used as it is"):
        fit(model, [RecalibrateCallback(DataLoader(TensorDataset(x), 8))], loader(x))
    assert_right(model.net, x)


def test_validation_data_is_prepared_as_for_validation():
    class Telling(Classifier):
        def on_after_batch_transfer(self, batch, index):
            told.add((len(batch[0]), self.trainer.training))
            return batch

    told = set()
    fit(Telling(), [RecalibrateCallback(validate=loader(pictures(5)))], loader(pictures()))
    assert told == {(8, True), (5, False)}


def test_mixup_in_the_step_is_left_out():
    model, x, callback = (
        StepsOnly(lambda b: b[0].lerp(b[0].flip(0), torch.rand(()) / 2)),
        pictures(),
        RecalibrateCallback(),
    )
    fit(model, [callback], loader(x))
    assert_right(model.net, x)
    assert "at random" in str(callback.report) and not callback.report.exact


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
    for callbacks in ([], [RecalibrateCallback(when="validation")]):
        model = torch.manual_seed(0) and Classifier()
        fit(model, callbacks, make(x), loader(x[:8]), val_check_interval=3, max_epochs=1)
        trained.append(list(model.parameters()))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert_right(model.net, x)


def test_an_average_that_the_module_holds():
    model, x = Classifier(), pictures()
    model.ema = torch.optim.swa_utils.AveragedModel(cnn()).eval()
    fit(model, [RecalibrateCallback()], loader(x))
    for net in (model.net, model.ema.module):
        assert_right(net, x)


def test_the_modules_own_validation_hooks_see_the_new_statistics():
    class Bank(Classifier):
        def on_validation_start(self):
            banks.append(copy.deepcopy(self.net))

    x, banks = pictures(), []
    fit(Bank(), [RecalibrateCallback(when="validation")], loader(x), loader(x[:8]), num_sanity_val_steps=0)
    assert len(banks) == 2
    for net in banks:
        assert_right(net, x)


def test_a_step_that_updates_a_teacher_and_a_hook_that_counts():
    class Distilling(StepsOnly):
        def on_after_batch_transfer(self, batch, index):
            self.batches += 1
            return batch

        def training_step(self, batch, batch_idx):
            self.teacher[0].weight.data.lerp_(self.net[0].weight.data, 0.1)
            return super().training_step(batch, batch_idx) + self.teacher(batch[0]).mean().detach()

    model, x, callback = Distilling(), pictures(), RecalibrateCallback()
    model.teacher, model.batches = cnn(), 0
    fit(model, [callback], loader(x))
    assert_right(model.net, x)
    assert model.batches == 10 and [each.name for each in callback.report.skipped][:1] == ["teacher.1"]


def test_a_step_that_writes_to_the_logger_itself():
    def prepare(batch):
        model.logger.log_metrics({"size": len(batch[0])}, model.steps + 100 * (not model.training))
        return batch[0] * 50

    model, logger = StepsOnly(prepare), TensorBoardLogger(".")
    fit(model, [RecalibrateCallback()], loader(pictures()), logger=logger)
    assert list(logged(logger.log_dir)["size"]) == list(range(10))


def test_a_step_that_relies_on_its_hooks_and_the_trainer():
    class Scheduled(StepsOnly):
        def on_train_epoch_start(self):
            self.rates = [0.9] * 10

        def training_step(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= self.rates[self.global_step]
            return super().training_step([batch[0] * 50], batch_idx)

    model, x = Scheduled(), pictures()
    trainer = fit(model, [RecalibrateCallback()], loader(x / 50))
    assert_right(model.net, x)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**10)


class Conditioned(Classifier):
    """Its step and its forward agree up to the first norm."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, gain=1):
        return self.net[3:](self.net[:3](x) * gain)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.step(self, batch[0], batch_idx), batch[1])


@pytest.mark.parametrize("step", [lambda m, x, i: m(x, 5), lambda m, x, i: m(x, 5 if m.current_epoch else 1)])
def test_a_step_that_differs_behind_the_first_norm_or_in_later_epochs(step):
    x, model, callback = pictures(), Conditioned(step), RecalibrateCallback()
    fit(model, [callback], loader(x))
    assert callback.report.exact
    assert_exact(model, [x], call=lambda model, batch: model(batch, 5))
    fit(model, [callback := RecalibrateCallback(validate=loader(x / 2))], loader(x))
    assert not callback.report.exact and "other inputs" in str(callback.report)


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

    model, x, callback = Supernet(), pictures(), RecalibrateCallback()
    model.net = Sliced()
    fit(model, [callback], loader(x))
    assert callback.report.exact
    torch.testing.assert_close(model.net.wide.running_mean[:3], (x / 9 - 1).mean((0, 2, 3)))


@pytest.mark.parametrize("fault", ["fails behind a supernet", "clips weights"])
def test_a_step_that_cannot_be_followed_is_refused_before_training(fault):
    class Module(Classifier):
        def training_step(self, batch):
            if fault == "clips weights":
                self.net[0].weight.data.clamp_(-0.01, 0.01)
            loss = self(batch[0] * 9 - 5).square().mean()
            assert self.training or fault == "clips weights"
            return loss

    model = Module()
    model.net = cnn() if fault == "clips weights" else Sliced()
    with pytest.raises(nt.ModelError, match="forward="):
        fit(model, [RecalibrateCallback()], loader(pictures()))
    assert model.trainer.global_step == 0


def test_random_changes_to_one_input_do_not_hide_the_preparation_of_another():
    class TwoInputs(Classifier):
        def forward(self, x):
            return self.net[0](x[:, :3]).mean() + self.net[1](x[:, 3:]).mean()

        def training_step(self, batch):
            image, table = batch[0].split(3, 1)
            return self(torch.cat([image + 0.1 * torch.randn_like(image), table * 9 - 50], 1))

    model, x = TwoInputs(), torch.randn(40, 6)
    model.net = torch.nn.ModuleList(torch.nn.BatchNorm1d(3) for _ in range(2))
    fit(model, [RecalibrateCallback()], loader(x))
    torch.testing.assert_close(model.net[1].running_mean, (x[:, 3:] * 9 - 50).mean(0))


def test_a_step_that_cannot_be_tried_is_not_called_exact():
    class OnlyTrains(Classifier):
        def training_step(self, batch):
            assert self.training
            return super().training_step(batch)

    callback = RecalibrateCallback()
    fit(OnlyTrains(), [callback], loader(pictures()))
    assert not callback.report.exact and "could not be tried" in " ".join(callback.report.notes)


def test_packed_weights_have_a_digest_of_their_values():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layers = [torch.nn.Linear(32, 32, bias=False) for _ in range(2)]
    layers.append(copy.deepcopy(layers[0]))
    for layer in layers:
        quantize_(layer, Int8WeightOnlyConfig())
    first, other, twin = (recalibrator.weights_digest(layer.state_dict()) for layer in layers)
    assert first == twin != other


def test_a_step_with_two_views_is_not_called_exact():
    fit(Conditioned(lambda m, x, i: m(x) + m(x * 3)), [callback := RecalibrateCallback()], loader(pictures()))
    assert not callback.report.exact and callback.report.layers[2].values_per_channel == 80


def test_the_rest_of_a_step_may_need_gradients_now_and_then():
    def step(model, x, index):
        scores = model(x.requires_grad_(), 5)
        return scores + (torch.autograd.grad(scores.sum(), x, retain_graph=True)[0].mean() if index == 3 else 0)

    x, model = pictures(), Conditioned(step)
    fit(model, [RecalibrateCallback()], loader(x))
    assert_exact(model, [x], call=lambda model, batch: model(batch, 5))


def test_weights_only_checkpoints_and_exports_at_the_end(tmp_path):
    class Exporting(lightning.Callback):
        def on_train_end(self, trainer, model):
            self.net = copy.deepcopy(model.net)

    x, saver = pictures(), ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1, save_weights_only=True)
    trainer = fit(Classifier(), [RecalibrateCallback(when="validation"), saver], loader(x), enable_checkpointing=True)
    files = list(tmp_path.glob("*.ckpt"))
    assert len(files) == 3 and "save_checkpoint" not in vars(trainer.strategy)
    for file in files:
        assert_right(Classifier.load_from_checkpoint(file).net, x)
    fit(Classifier(), [RecalibrateCallback(), exporting := Exporting()], loader(x))
    assert_right(exporting.net, x)


def test_validating_an_average_after_fitting():
    model, x = Classifier(), pictures()
    trainer = fit(model, [EMAWeightAveraging(decay=0.9), RecalibrateCallback()], loader(x))
    trainer.validate(model, loader(x), verbose=False)
    assert torch.equal(model.seen[-1], model.net[4].running_mean)
    assert_right(model.net, x)


def test_a_backbone_that_is_pinned_whole_stays():
    class Probe(Classifier):
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    model, callback = Probe().eval(), RecalibrateCallback(when="validation")
    before = model.net[4].running_var.clone()
    with pytest.warns(nt.NormToolsWarning, match="every BatchNorm in eval mode"):
        fit(model, [callback], loader(pictures()), loader(pictures()))
    assert torch.equal(model.net[4].running_var, before) and not callback.report.changed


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
    for callbacks in ([], [RecalibrateCallback()]):
        fit(model := torch.manual_seed(0) and Classifier(), callbacks, DataLoader(Stream(), 8))
        trained.append(list(model.parameters()))
    torch.testing.assert_close(*trained, rtol=0, atol=0)


def test_auto_samples_need_a_shuffling_loader():
    x = pictures()
    fit(model := Classifier(), [RecalibrateCallback(max_samples="auto")], loader(x, shuffle=True))
    assert_right(model.net, x)
    with pytest.raises(nt.DataError, match="random order"):
        fit(Classifier(), [RecalibrateCallback(max_samples="auto")], loader(x))
