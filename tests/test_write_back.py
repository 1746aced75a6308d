"""A copy of the user's own checkpoint, in which only the changed tensors differ."""

import json
import os
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import normtools as nt
from support import cnn, pictures, tiny_timm, write_images

STATISTICS = [f"{layer}.running_{moment}" for layer in (1, 4, 9) for moment in ("mean", "var")]


def load(path):
    return torch.load(path, weights_only=False)


def copied(model, prefix="", dtype=None):
    state = model.state_dict()
    return {prefix + k: v.to(dtype if v.is_floating_point() else None, copy=True) for k, v in state.items()}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_everything_else_keeps_its_bytes(zipped, dtype):
    model = cnn()
    optimiser = torch.optim.Adam(model.parameters())
    model(pictures()).sum().backward()
    optimiser.step()
    state = copied(model, "model.module.", dtype) | {"loss.weight": torch.ones(4, 4)}
    content = {"state_dict": state, "optimizer": optimiser.state_dict(), "share": Fraction(1, 3)}
    torch.save(content, "old.ckpt", _use_new_zipfile_serialization=zipped)
    with pytest.warns(nt.NormToolsWarning, match="loss.weight"):
        nt.load("old.ckpt", model=model)
    nt.recalibrate(model, pictures(), keep=0)
    report = nt.save(model, "new.ckpt", like="old.ckpt")
    assert report.changed == tuple(f"model.module.{key}" for key in STATISTICS)
    new = load("new.ckpt")
    torch.testing.assert_close(new["state_dict"], state | copied(model, "model.module.", dtype), rtol=0, atol=0)
    torch.testing.assert_close(new["optimizer"]["state"], content["optimizer"]["state"], rtol=0, atol=0)
    assert new["share"] == Fraction(1, 3)
    before, after = (np.fromfile(name, np.uint8) for name in ("old.ckpt", "new.ckpt"))
    assert 0 < (before != after).sum() <= 2 * 36 * dtype.itemsize + 8 * len(STATISTICS)
    assert not zipped or zipfile.ZipFile("new.ckpt").testzip() is None


def test_a_file_without_checksums_gets_them():
    pytest.importorskip("torch.utils.serialization", reason="this torch has no config for saving")
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(cnn().state_dict(), "old.pt")
    nt.save(cnn(), "new.pt", like="old.pt")
    assert zipfile.ZipFile("new.pt").testzip() is None


def test_views_of_one_storage_and_channels_last():
    model = cnn().to(memory_format=torch.channels_last)
    state = copied(model)
    interleaved = torch.stack([state["1.running_mean"], state["1.bias"]], 1)
    state["1.running_mean"], state["1.bias"] = interleaved.unbind(1)
    torch.save(state, "old.pt")
    nt.recalibrate(model, pictures(), keep=0)
    model[0].weight.data.mul_(2)
    nt.save(model, "old.pt", like="old.pt")
    torch.testing.assert_close(load("old.pt"), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("tie", [lambda s: s["1.bias"], lambda s: torch.zeros(1).expand(8)])
def test_tensors_that_the_file_ties_cannot_come_apart(tie):
    state = copied(cnn())
    torch.save(state | {"1.running_mean": tie(state)}, "old.pt")
    model = nt.load("old.pt", model=cnn())
    nt.recalibrate(model, pictures(), keep=0)
    with pytest.raises(nt.CheckpointError, match="stores"):
        nt.save(model, "new.pt", like="old.pt")
    assert os.listdir() == ["old.pt"]


def test_the_report_says_which_set_changed():
    live, averaged = cnn(), cnn()
    state = copied(live)
    torch.save({"model": state, "best": dict(state), "model_ema": copied(averaged)}, "old.pt")
    nt.recalibrate(averaged, pictures(), keep=0)
    report = nt.save(averaged, "new.pt", like="old.pt")
    assert (report.weights, report.also_changed, report.unchanged) == ("model_ema", (), ("model", "best"))
    assert "model_ema" in str(report)
    torch.testing.assert_close(load("new.pt")["model"], state)
    nt.recalibrate(live, pictures(), keep=0)
    with pytest.raises(nt.CheckpointError, match="weights="):
        nt.save(live, "new.pt", like="old.pt")
    report = nt.save(live, "new.pt", like="old.pt", weights="model")
    assert (report.also_changed, report.unchanged) == (("best",), ("model_ema",))
    assert torch.equal(load("new.pt")["best"]["1.running_var"], live[1].running_var)


def test_a_rounded_model_does_not_round_the_file():
    model = cnn()
    torch.save(copied(model), "old.pt")
    assert not nt.save(model.bfloat16(), "new.pt", like="old.pt").changed


def test_a_variance_that_overflows_the_files_dtype():
    model = cnn()
    torch.save(copied(model, dtype=torch.float16), "old.pt")
    model[1].running_var.fill_(1e6)
    with pytest.raises(nt.ModelError, match="overflows"):
        nt.save(model, "new.pt", like="old.pt")


EDITS = {
    "swap": nt.swap,
    "fold": lambda model: nt.fold(model, pictures()),
    "freeze": nt.freeze,
    "eps": lambda model: setattr(model[1], "eps", 0.1),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("source", ["pickled.pt", "ours.safetensors", "bare.pt"])
def test_edits_that_the_container_cannot_hold(edit, source):
    model = cnn()
    torch.save(model, "pickled.pt")
    torch.save(model.state_dict(), "bare.pt")
    nt.save(model, "ours.safetensors")
    EDITS[edit](model)
    if source == "bare.pt" and edit == "freeze":
        with pytest.raises(nt.CheckpointError, match="does not record"):
            nt.save(model, "new.pt", like=source)
        nt.save(nt.load(source, model=model), "new.pt", like=source)  # Its owner makes the edits before loading.
    elif (source, edit) != ("bare.pt", "eps"):
        with pytest.raises(nt.CheckpointError, match=r"without --keep-format.*recipe"):
            nt.save(model, "new.pt", like=source)
        assert not Path("new.pt").exists()


def test_safetensors_keeps_its_metadata_and_a_manifest_stays_true():
    model = cnn()
    model[1].num_batches_tracked.fill_(2)
    save_file(copied(model, "net."), "theirs.safetensors", {"author": "a lab"})
    nt.save(model, "ours.safetensors")
    assert "few-batches" in str(nt.inspect("ours.safetensors"))
    nt.recalibrate(model, pictures(), keep=0)
    for name in ("theirs.safetensors", "ours.safetensors"):
        nt.save(model, name, like=name)
    torch.testing.assert_close(load_file("theirs.safetensors"), copied(model, "net."))
    torch.testing.assert_close(load_file("ours.safetensors"), copied(model))
    assert safe_open("theirs.safetensors", "pt").metadata() == {"author": "a lab"}
    assert "few-batches" not in str(nt.inspect("ours.safetensors"))


def test_a_folder_of_shards():
    model, folder = cnn(), Path("old")
    folder.mkdir()
    shards = {key: f"part{key[0] > '3':d}.bin" for key in model.state_dict()}
    for name in set(shards.values()):
        torch.save({key: t for key, t in model.state_dict().items() if shards[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "trainer_state.json").write_text("{}")
    nt.recalibrate(model, pictures(), keep=0)
    nt.save(model, "new", like="old")
    assert sorted(os.listdir("new")) == sorted(os.listdir("old"))
    torch.testing.assert_close(load("new/part0.bin") | load("new/part1.bin"), dict(model.state_dict()))
    with pytest.raises(nt.CheckpointError, match="name a folder"):
        nt.save(model, "new.bin", like="old")


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    torch.save(cnn().state_dict(), "old.pt")
    before = Path("old.pt").read_bytes()

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("normtools.checkpoints.writing_back.repair_checksums", full)
    with pytest.raises(nt.CheckpointError, match="No space"):
        nt.save(cnn(), "old.pt", like="old.pt")
    assert Path("old.pt").read_bytes() == before and os.listdir() == ["old.pt"]


@pytest.fixture
def checkpoint(tmp_path):
    models = tiny_timm(), tiny_timm()
    torch.save({"state_dict": copied(models[0]), "state_dict_ema": copied(models[1])}, "last.ckpt")
    write_images(tmp_path / "photos", 4)
    return "last.ckpt --arch test_resnet --weights model"


def test_the_command_line(checkpoint, run):
    line = f"recalibrate {checkpoint} --data photos --input-size 32 --mean 0.5 --std 0.5"
    saved = json.loads(run(f"{line} --keep-format -o new.ckpt --json").stdout)["saved"]
    assert (saved["weights"], saved["unchanged"]) == ("state_dict", ["state_dict_ema"])
    run(f"{line} --stats-only -o stats.safetensors")
    assert "unchanged: state_dict_ema" in run(f"apply {checkpoint} stats.safetensors --keep-format -o same.ckpt").stdout
    assert Path("same.ckpt").read_bytes() == Path("new.ckpt").read_bytes()
    assert "recipe" in run(f"swap {checkpoint} --keep-format -o other.ckpt", status=2).stderr


@pytest.mark.parametrize(
    "line",
    [
        "recalibrate model.safetensors --data x.npy --stats-only -o model.safetensors",
        "recalibrate model.safetensors --data x.npy --stats-only -o link.safetensors",
        "recalibrate model.safetensors --data x.npy -o x.npy",
        "recalibrate model.safetensors --data photos --validate x.pt -o x.pt",
        "recalibrate model.safetensors --data list.csv -o list.csv",
        "apply model.safetensors stats.safetensors -o stats.safetensors",
        "freeze . -o config.json",
        "drift model.safetensors --data x.npy --html x.npy",
        "drift model.safetensors --data list.csv --html photos/000.png",
        "inspect . --html list.csv",
        "recalibrate last.ckpt --edits model.safetensors --data x.npy --keep-format -o model.safetensors",
        "inspect . --html model.safetensors",
        "diff model.safetensors last.ckpt --html last.ckpt",
    ],
)
def test_an_output_never_replaces_an_input_of_another_kind(line, checkpoint, run):
    model = tiny_timm()
    nt.save(model, "./")
    nt.save(model, "stats.safetensors", stats_only=True)
    os.symlink("model.safetensors", "link.safetensors")
    np.save("x.npy", pictures(4, 32))
    torch.save(pictures(4, 32), "x.pt")
    Path("list.csv").write_text("photos/000.png\n")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    result = run(f"{line} --force", status=1 if "--stats-only" in line else 2)
    assert "would" in result.stderr and before == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_statistics_replace_statistics_but_no_model():
    model = nn.BatchNorm1d(3)
    nt.save(model, "model.safetensors")
    for _ in range(2):
        nt.save(model, "stats.safetensors", stats_only=True)
    with pytest.raises(nt.CheckpointError, match="holds a model"):
        nt.save(model, "model.safetensors", stats_only=True)


def test_tensors_that_the_model_does_not_use_stay():
    model = cnn()
    torch.save(copied(model) | {"aux.weight": torch.ones(2, 2)}, "old.pt")
    nt.recalibrate(model, pictures(), keep=0)
    assert nt.save(model, "new.pt", like="old.pt").changed == tuple(STATISTICS)
    assert "aux.weight" in load("new.pt")


def test_a_network_and_its_average_in_one_state_dict():
    live, averaged = cnn(), cnn()
    torch.save({"state_dict": copied(live, "model.") | copied(averaged, "ema.")}, "old.pt")
    with pytest.raises(nt.CheckpointError, match="--weights"):
        nt.load("old.pt", factory=cnn)
    for name, expected in {"ema": averaged, "model.": live}.items():
        torch.testing.assert_close(nt.load("old.pt", factory=cnn, weights=name).state_dict(), expected.state_dict())
    nt.recalibrate(live, pictures(), keep=0)
    nt.save(live, "new.pt", like="old.pt", weights="model.")
    torch.testing.assert_close(load("new.pt")["state_dict"], copied(live, "model.") | copied(averaged, "ema."))


def test_older_weights_may_not_outrank_the_copy():
    Path("old").mkdir()
    torch.save(cnn().state_dict(), "old/pytorch_model.bin")
    Path("new").mkdir()
    nt.save(cnn(), "new/model.safetensors")
    with pytest.raises(nt.CheckpointError, match="instead of pytorch_model"):
        nt.save(cnn(), "new", like="old")


def test_a_state_dict_does_not_replace_a_training_checkpoint():
    torch.save({"model": cnn().state_dict(), "epoch": 3}, "last.ckpt")
    with pytest.raises(nt.CheckpointError, match="--keep-format"):
        nt.save(cnn(), "last.ckpt")


@pytest.mark.parametrize(("source", "output"), [("model.safetensors", "new.safetensors"), ("timm", "new/")])
def test_a_copy_records_the_preprocessing_that_was_stated(source, output, saved, run):
    Path("timm").mkdir()
    timm.models._hub.save_for_hf(saved, "timm", safe_serialization=True)
    run(f"recalibrate {source} --data photos --mean 0.25 --std 0.5 --keep-format -o {output}")
    assert nt.images("photos", nt.load(output)).preprocessing.mean == (0.25,) * 3
