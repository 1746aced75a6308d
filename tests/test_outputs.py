"""An output's name tells the truth, and saving loses nothing that is not ours."""

import errno
import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import normtools as nt
from normtools.formats.atomic import check_writable
from normtools_cli import main, results
from normtools_cli.commands import drift
from support import assert_exact, cnn, pictures, tiny_timm

OPTIONS = f"--factory {__name__}:watched --data x.npy"
MEANWHILE = []


def watched():
    """A network whose first forward lets another program act."""
    model = cnn()
    model.register_forward_pre_hook(lambda *_: MEANWHILE.pop()() and None if MEANWHILE else None)
    return model


@pytest.fixture(autouse=True)
def x(seeded_in_a_scratch_folder):
    MEANWHILE.clear()
    np.save("x.npy", data := pictures() + 2)
    torch.save({"state_dict": cnn().state_dict(), "epoch": 0}, "last.ckpt")
    nt.save(cnn(), "ours.safetensors")
    return data


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["new.pt", "new.PTH", "new.ckpt", "new.bin", "new.pth.tar"])
def test_a_torch_name_gives_a_copy_of_a_torch_source_or_else_a_state_dict(name, x, run):
    run(f"recalibrate last.ckpt {OPTIONS} --keep 0 -o copy-{name}")
    run(f"recalibrate ours.safetensors {OPTIONS} --keep 0 -o {name}")
    copied, model = torch.load(f"copy-{name}"), cnn()
    assert copied["epoch"] == 0
    for state in (copied["state_dict"], torch.load(name)):
        model.load_state_dict(state)
        assert_exact(model, [x])


def test_a_state_dict_keeps_its_layers_versions_without_the_wrappers_prefix():
    model = cnn()
    nt.save(nn.DataParallel(model), "plain.pt")
    assert torch.load("plain.pt")._metadata == model.state_dict()._metadata


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("recalibrate last.ckpt -o new.onnx", "does not write .onnx"),
        ("recalibrate last.ckpt --keep-format -o new.safetensors", "is a torch file"),
        ("recalibrate ours.safetensors --keep-format -o new.pt", "is safetensors"),
        ("recalibrate last.ckpt --stats-only -o new.pt", "statistics alone"),
        ("swap last.ckpt -o new.pt", "cannot record"),
        ("recalibrate frozen.safetensors --frozen -o new.pt", "cannot record"),
        ("recalibrate ours.safetensors -o last.ckpt", "would lose epoch"),
        ("recalibrate bare.pt -o last.ckpt", "would lose epoch"),
        ("recalibrate ours.safetensors -o tensor.pt", "would lose"),
        ("recalibrate ours.safetensors -o theirs.safetensors", "would lose head.weight"),
        ("recalibrate ours.safetensors --keep-format -o theirs.safetensors", "would lose head.weight"),
    ],
)
def test_refused_before_the_work(line, cause):
    nt.freeze(frozen := cnn())
    nt.save(frozen, "frozen.safetensors")
    torch.save(cnn().state_dict(), "bare.pt")
    torch.save(torch.ones(3), "tensor.pt")
    save_file(cnn().state_dict() | {"head.weight": torch.ones(2, 2)}, "theirs.safetensors")
    MEANWHILE.append(lambda: pytest.fail("the model ran"))
    before = contents()
    with pytest.raises(main.click.ClickException, match=cause):
        main.cli.main(f"{line} {OPTIONS} --force".split(), standalone_mode=False)
    assert contents() == before


def test_save_refuses_the_same_names():
    nt.swap(swapped := cnn())
    before = contents()
    for model, path, options in [
        (cnn(), "new.onnx", {}),
        (cnn(), "new.pt", {"stats_only": True}),
        (cnn(), "new.safetensors", {"like": "last.ckpt"}),
        (swapped, "new.pt", {}),
    ]:
        with pytest.raises(nt.CheckpointError):
            nt.save(model, path, **options)
    assert contents() == before


def test_an_edit_in_place_keeps_the_metadata(run):
    save_file(cnn().state_dict(), "theirs.safetensors", {"license": "cc-by"})
    run("swap theirs.safetensors --factory support:cnn -o theirs.safetensors --force")
    assert safe_open("theirs.safetensors", "pt").metadata()["license"] == "cc-by"
    assert "1.running_mean" not in load_file("theirs.safetensors")


def test_a_backbone_does_not_replace_its_whole_network():
    nt.save(nn.ModuleDict({"backbone": (backbone := cnn()), "head": nn.Linear(2, 2)}), "whole.safetensors")
    with pytest.raises(nt.CheckpointError, match="would lose"):
        nt.save(backbone, "whole.safetensors")


def test_a_timm_config_keeps_its_other_fields():
    model, config = tiny_timm(num_classes=2), Path("config.json")
    descriptions = {"label_names": ["a", "b"], "label_descriptions": {"a": "an ant", "b": "a bee"}, "note": "mine"}
    timm.models._hub.save_for_hf(model, ".", model_config=descriptions, safe_serialization=True)
    old = json.loads(config.read_text())
    nt.save(nt.load("."), ".")
    new = json.loads(config.read_text())
    assert old.pop("pretrained_cfg").items() <= new["pretrained_cfg"].items()
    assert all(new[name] == value for name, value in old.items() if name != "model_args")
    assert torch.equal(timm.create_model("local-dir:.", pretrained=True).fc.weight, model.fc.weight)


def test_a_config_is_replaced_only_if_it_is_ours():
    nt.save(tiny_timm(num_classes=2), "run/")
    nt.save(tiny_timm(num_classes=3), "run/")
    assert json.loads(Path("run/config.json").read_text())["num_classes"] == 3
    Path("run/config.json").write_text('{"lr": 0.1}')
    Path("other").mkdir()
    Path("other/config.json").write_text('{"lr": 0.5}')
    torch.save(cnn().state_dict(), "other/weights.pt")
    before = contents()
    for model, like in ((tiny_timm(), None), (cnn(), "other")):
        with pytest.raises(nt.CheckpointError, match=r"config\.json"):
            nt.save(model, "run", like=like)
    assert contents() == before


def next_epoch():
    torch.save({"state_dict": cnn().state_dict(), "epoch": 1}, "last.ckpt")


@pytest.mark.parametrize("output", ["new.ckpt", "last.ckpt --force"])
def test_a_source_that_is_saved_again_during_the_run(output, run):
    MEANWHILE.append(next_epoch)
    assert "saved again" in run(f"recalibrate last.ckpt {OPTIONS} -o {output}", status=1).stderr
    assert torch.load("last.ckpt")["epoch"] == 1 and not Path("new.ckpt").exists()


def test_a_newer_epoch_in_safetensors_is_not_overwritten(run):
    MEANWHILE.append(lambda: save_file(cnn().state_dict(), "ours.safetensors", {"epoch": "1"}))
    line = f"recalibrate ours.safetensors {OPTIONS} -o ours.safetensors --force"
    assert "saved again" in run(line, status=1).stderr
    assert safe_open("ours.safetensors", "pt").metadata() == {"epoch": "1"}


def test_epochs_are_not_mixed_in_python_either(x):
    with pytest.raises(nt.CheckpointError, match="saved again"):
        nt.load("last.ckpt", factory=lambda: next_epoch() or cnn())
    model = nt.load("last.ckpt", factory=cnn)
    for _ in range(2):  # Our own saves do not count.
        model[0].weight.data += 1
        assert nt.save(model, "last.ckpt", like="last.ckpt").changed == ("0.weight",)
    next_epoch()
    with pytest.raises(nt.CheckpointError, match="saved again"):
        nt.save(model, "new.ckpt", like="last.ckpt")
    torch.save({"state_dict": model.state_dict(), "epoch": 2}, "last.ckpt")  # Nor do those of this very model.
    nt.recalibrate(model, x, keep=0)
    assert len(nt.save(model, "new.ckpt", like="last.ckpt").changed) == 6


@pytest.mark.parametrize(
    ("outputs", "file"),
    [
        ("-o new.safetensors", "new.safetensors"),
        ("-o new.ckpt", "new.ckpt"),
        ("-o new.ckpt --html page.html", "page.html"),
    ],
)
def test_an_output_that_appears_meanwhile_needs_force(outputs, file, run):
    MEANWHILE.append(lambda: Path(file).write_text("another result"))
    assert "--force" in run(f"recalibrate last.ckpt {OPTIONS} {outputs}", status=1).stderr
    assert Path(file).read_text() == "another result"


def test_pages_hold_no_absolute_paths(tmp_path, run, monkeypatch):
    Path("Jane Doe").mkdir()
    model = Path("ours.safetensors").rename(tmp_path / "Jane Doe/net.safetensors")
    run(["drift", str(model), "--factory", "support:cnn", "--data", str(tmp_path / "x.npy"), "--html", "page.html"])
    page = Path("page.html").read_text()
    assert "&#x27;Jane Doe/net.safetensors&#x27;" in page and "--data x.npy" in page and tmp_path.name not in page
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    page = nt.diff(model, "../last.ckpt").to_html()
    assert ".../net.safetensors against ../last.ckpt" in page and "Doe" not in page
    report = nt.SaveReport(r"C:\Users\Jane Doe\new.pt", r"\\server\Jane\old.pt", "model", ())
    assert "Jane" not in report.to_html() and "old.pt" in report.to_html()


@pytest.mark.parametrize("name", ["写真\u3000データ.npy", "10\u202fAM\u00a0x.npy", "زمین\u200cشن.npy"])
def test_a_suggested_command_runs_as_printed(name, run):
    Path("x.npy").rename(name)
    printed = run(["drift", "ours.safetensors", "--factory", "support:cnn", "--data", name]).stdout
    run(shlex.split(printed.partition("Try next:\n")[2].splitlines()[0])[1:])
    assert Path("recalibrated.safetensors").exists()


def test_windows_gets_double_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    line = results.command_line(drift.command, {"model": r"C:\nets\a.pt", "data": ("my photos\\", "R&D", "d/*.png")})
    assert line == r'normtools drift C:\nets\a.pt --data "my photos\\" --data "R&D" --data "d/*.png"'


def test_click_expands_no_wildcards_on_windows(monkeypatch):
    given = {}
    monkeypatch.setattr(main.cli, "main", lambda **options: given.update(options))
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    monkeypatch.setattr(main, "keep_freed_memory", lambda: None)
    main.main()
    assert given["windows_expand_args"] is False


def test_the_scratch_folder_on_windows_is_tried_once_and_inherits_its_rights(monkeypatch):
    modes = []

    def denied(path, mode):
        modes.append(mode)
        raise PermissionError(errno.EACCES, "Access is denied")

    with monkeypatch.context() as patch, pytest.raises(nt.CheckpointError, match="Access is denied"):
        patch.setattr(sys, "platform", "win32")
        patch.setattr(Path, "mkdir", denied)
        check_writable(Path("new.safetensors"))
    assert modes == [0o777]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_no_file_is_mapped_when_it_is_replaced(library, run, monkeypatch):
    def replace_as_windows(source, target, replace=os.replace):
        if str(target) in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    if library == "timm":
        nt.save(tiny_timm(), "net/")
    else:
        import transformers

        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        transformers.ResNetModel(config).save_pretrained("net")
    monkeypatch.setattr(os, "replace", replace_as_windows)
    run("freeze net -o net --force")
    nt.save(model := nt.load("net"), "net")
    held = load_file("net/model.safetensors")
    with pytest.raises(nt.CheckpointError, match="close whatever has it open"):
        nt.save(model, "net")
    del held
