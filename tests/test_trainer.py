"""The callbacks, in a real transformers Trainer."""

import copy
import itertools
import pickle
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from torch.utils.data import IterableDataset

import normtools as nt
from normtools.integrations.transformers import MonitorCallback, RecalibrateCallback
from oracle import error
from support import logged, outputs, pictures, randomised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def exactly(data=None, **options):
    """The callback, set to give what the oracle does."""
    return RecalibrateCallback(data, **{"method": "exact"} | ({} if data is None else {"keep": 0}) | options)


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return randomised(transformers.ResNetForImageClassification(config))


def rows(x):
    return [{"pixel_values": image, "labels": number % 2} for number, image in enumerate(x)]


def train(model, data, callbacks, cls=transformers.Trainer, resume=None, **options):
    usual = {"max_steps": 5, "use_cpu": True, "report_to": [], "save_strategy": "no", "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(".", disable_tqdm=True, label_names=["labels"], **usual | options)
    trainer = cls(model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks)
    try:
        trainer.train(resume)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    return trainer


def assert_right(model, x, tolerance=1e-4):
    assert error(copy.deepcopy(model).eval(), [x]) < tolerance


@pytest.mark.parametrize("options", [{}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}])
def test_checkpoints_are_right_and_training_is_not_disturbed(options):
    x, plain, model = pictures(40, 32), resnet(), resnet()
    options = options | {"gradient_accumulation_steps": 2}
    train(plain, rows(x), [], **options)
    train(model, rows(x), [callback := exactly(when="validation")], save_strategy="steps", save_steps=2, **options)
    assert "recorded" not in str(callback.report)
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), rtol=0, atol=0)
    for each in (model, *(type(model).from_pretrained(f"checkpoint-{step}") for step in (2, 4, 5))):
        assert_right(each, x)


def test_evaluation_sees_them_and_so_does_the_best_model():
    class Checking(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, **given):
            checked.append(assert_right(model, other))

    x, other, model, checked = pictures(16, 32), pictures(12, 32) + 1, resnet(), []
    callbacks = [exactly(rows(other), when="validation"), Checking()]
    train(model, rows(x), callbacks, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)
    assert len(checked) == 3
    assert_right(model, other)


def test_every_adapter_is_saved_with_the_statistics_even_those_of_the_base():
    x, base, model = pictures(16, 32), resnet(), peft.get_peft_model(resnet(), lora())
    model.add_adapter("other", lora())
    model.set_adapter("other")
    nt.recalibrate(base, x, keep=0)
    nt.apply(model, nt.statistics(base), other_weights=True)
    model.save_pretrained("adapters")
    for folder in ("adapters", "adapters/other"):
        assert_right(peft.PeftModel.from_pretrained(resnet(), folder), x)


def test_by_default_the_training_data_replaces_the_statistics_whole():
    x, model = pictures(24, 32), resnet()
    train(model, rows(x), [callback := RecalibrateCallback()], max_steps=2)
    assert {layer.keep for layer in callback.report.layers} == {0}
    assert_right(model, x)


def test_what_cannot_work_fails_before_the_first_update():
    model = resnet()
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(nt.ArgumentError, match="matches no"):
        train(model, rows(pictures(8, 32)), [exactly(layers="head")])
    torch.testing.assert_close(list(model.parameters()), before)


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["convolution"], **options)


@pytest.mark.parametrize("saved_too", [["classifier"], ["classifier", "shortcut.normalization"]])
def test_a_lora_adapter_from_a_trainer_keeps_the_statistics(saved_too):
    x, model = pictures(24, 32), peft.get_peft_model(resnet(), lora(modules_to_save=saved_too))
    train(model, rows(x), [exactly(when="validation")], save_strategy="steps", save_steps=5)
    loaded = peft.PeftModel.from_pretrained(resnet(), "checkpoint-5")
    assert_right(loaded, x)
    assert torch.equal(outputs(loaded, x).logits, outputs(model, x).logits)


@pytest.mark.parametrize("how", ["safetensors", "bin", "named", "built in"])
def test_an_adapter_keeps_them_after_a_plain_call(how):
    x, name = pictures(24, 32), "night" if how == "named" else "default"
    resnet().save_pretrained("base")
    model = transformers.ResNetForImageClassification.from_pretrained("base")
    model = (model.add_adapter(lora()) or model) if how == "built in" else peft.get_peft_model(model, lora(), name)
    keys = list(model.state_dict())
    nt.recalibrate(model, x, keep=0)
    assert list(model.state_dict()) == keys and b"normtools.layers" not in pickle.dumps(vars(model)["save_pretrained"])
    copy.deepcopy(model).save_pretrained("adapter", **({"safe_serialization": False} if how == "bin" else {}))
    folder = "adapter/night" if how == "named" else "adapter"
    assert_right(peft.PeftModel.from_pretrained(resnet(), folder), x)
    if how != "bin":  # transformers itself opens only safetensors adapters.
        assert_right(transformers.AutoModelForImageClassification.from_pretrained(folder), x)


def test_the_monitor_writes_to_tensorboard():
    callback = MonitorCallback()
    trainer = train(resnet(), rows(pictures(40, 32)), [callback], report_to=["tensorboard"], logging_steps=2)
    scalars, report = logged(next(Path("runs").iterdir())), callback.report
    assert report.steps == 5 and list(scalars["train/batchnorm/variation"]) == [2, 4, 5]
    assert scalars["train/batchnorm/distance"][5] == pytest.approx(max(layer.distance for layer in report.layers))
    assert trainer.state.log_history[0]["batchnorm/values_per_channel"] == 8 * 4 * 4


@pytest.mark.parametrize("method", ["training_step", "_prepare_inputs", "compute_loss"])
def test_wherever_a_trainer_prepares_its_inputs(method):
    def scaled(inputs):
        return {**inputs, "pixel_values": inputs["pixel_values"] * 20}

    base = getattr(transformers.Trainer, method)

    def with_model(self, model, inputs, num_items_in_batch):
        return base(self, model, scaled(inputs), num_items_in_batch=num_items_in_batch)

    own = (lambda self, inputs: base(self, scaled(inputs))) if method == "_prepare_inputs" else with_model
    model, x = resnet(), pictures(40, 32)
    train(
        model,
        rows(x / 20),
        [exactly(max_samples="auto")],
        type("Own", (transformers.Trainer,), {method: own}),
    )
    assert_right(model, x)


def test_each_adapter_is_saved_with_its_own_statistics():
    config, x = peft.LoraConfig(r=2, target_modules=["convolution"]), pictures(16, 32)
    model = peft.get_peft_model(resnet(), config, adapter_name="day")
    nt.recalibrate(model, [{"pixel_values": x}], keep=0)
    model.add_adapter("night", config)
    model.set_adapter("night")
    nt.recalibrate(model, [{"pixel_values": x / 5}], keep=0)
    model.save_pretrained("adapters")
    for name, data in (("day", x), ("night", x / 5)):
        assert_right(peft.PeftModel.from_pretrained(resnet(), f"adapters/{name}").get_base_model(), data)


class Logarithm(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(inputs["pixel_values"].log_(), labels=inputs["labels"]).loss


def test_a_loss_that_takes_a_logarithm_in_accumulated_steps():
    x, model = pictures(32, 32) / 4, resnet()
    train(model, rows(x.exp()), [exactly()], Logarithm, gradient_accumulation_steps=2, max_steps=2)
    assert_right(model, x)
    with pytest.raises(nt.ModelError, match="forward="):
        train(model, rows(x.exp()), [exactly(rows(x.exp()))], Logarithm)


def test_an_endless_stream_in_mixed_precision():
    class Stream(IterableDataset):
        def __iter__(self):
            return itertools.cycle(rows(x))

    x, model, callback = pictures(24, 32), resnet(), exactly()
    train(model, Stream(), [callback], bf16=True, max_steps=3)
    assert callback.report.samples == 24
    assert error(model.eval(), [x]) < 1e-2


def test_a_resumed_run_says_that_it_could_not_check_the_call_on_own_data():
    x, other, model = pictures(16, 32), pictures(12, 32) + 1, resnet()
    train(model, rows(x), [], save_strategy="steps", save_steps=1, max_steps=1)
    with pytest.warns(nt.NormToolsWarning, match="not compared"):
        train(model, rows(x), [callback := exactly(rows(other))], resume="checkpoint-1", max_steps=2)
    assert_right(model, other)
    assert not callback.report.exact
