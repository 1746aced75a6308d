"""Damaged and hostile checkpoints get one clear line, and run nothing."""

import contextlib
import json
import os
import pickle
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import nn

import normtools as nt
from normtools.formats import manifest, safetensors_file
from normtools.formats.listing import read_listing
from support import cnn, pictures, tiny_timm

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def container(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, end, shape=(2,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


def with_manifest(text):
    return container({"__metadata__": {"normtools": text}})


class NeedsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


GOOD = save(nn.BatchNorm1d(4).state_dict())
BAD = {
    "empty": (b"", "is empty"),
    "truncated": (GOOD[:-5], "truncated"),
    "truncated header": (GOOD[:30], "truncated"),
    "padded": (GOOD + b"xx", "longer"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><title>403</title>", "web page"),
    "noise": (bytes(range(1, 200)), "neither"),
    "offsets past the end": (container({"a": entry(0, 8)}, b"1234"), "truncated"),
    "overlap": (container({"a": entry(0, 8), "b": entry(4, 12)}, bytes(12)), "overlap"),
    "wrong size": (container({"a": entry(0, 8, (10**12,))}, bytes(8)), "offsets"),
    "huge header": (struct.pack("<Q", 2**40) + b"{", "limit"),
    "deep header": (container(b'{"a":' + b"[" * 100_000), "nested"),
    "newer manifest": (with_manifest('{"version": 4}'), "upgrade"),
    "manifest without version": (with_manifest("{}"), "version"),
    "index in a code page": ('{"weight_map": {"é": "x"}}'.encode("cp1252"), "as UTF-8"),
    "manifest not json": (with_manifest("{"), "not valid JSON"),
    "manifest malformed": (with_manifest('{"version": 1, "edits": [{"op": "exec"}]}'), "edits[0].op"),
    "deep manifest": (with_manifest('{"a":' * 40 + "1" + "}" * 40), "nested"),
    "missing shard": (b'{"weight_map": {"a": "gone.safetensors"}}', "missing"),
    "shard above": (b'{"weight_map": {"a": "../x.safetensors"}}', "outside"),
    "absolute shard": (b'{"weight_map": {"a": "/x.safetensors"}}', "outside"),
    "pickle": (pickle.dumps(NeedsCode(), 2), "needs code"),
    "onnx": (b"\x08\x09\x12\x07pytorch", "ONNX"),
    "hdf5": (b"\x89HDF\r\n", "HDF5"),
    "truncated zip": (b"PK\x03\x04" + bytes(50), "truncated"),
}


@pytest.mark.parametrize("command", ["inspect bad.bin", "freeze bad.bin --arch test_resnet -o out.safetensors"])
@pytest.mark.parametrize("name", BAD)
def test_one_line_with_cause_and_remedy(name, command, run):
    content, cause = BAD[name]
    Path("bad.bin").write_bytes(content)
    (line,) = run(command, status=1).output.splitlines()
    assert cause in line and "; " in line and "--debug" not in line
    assert os.listdir() == ["bad.bin"]


def test_a_whole_pickled_model_is_not_unpickled_whatever_the_environment(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"model": cnn(), "extra": NeedsCode()}, "whole.pt")
    with pytest.raises(nt.CheckpointError, match=r"state_dict.*--trust-pickle"):
        nt.load("whole.pt")
    assert os.listdir() == ["whole.pt"]


def test_an_oversized_manifest_is_refused():
    with pytest.raises(nt.CheckpointError, match="limit"):
        manifest.read_manifest({"normtools": " " * (manifest.MAX_MANIFEST_BYTES + 1)}, "file")


def test_a_config_cannot_name_other_files_or_code():
    save_file(tiny_timm().state_dict(), "model.safetensors")
    Path("config.json").write_text(
        json.dumps({"architecture": "test_resnet", "model_args": {"checkpoint_path": "gone.pt", "pretrained": True}})
    )
    nt.load(".")
    Path("config.json").write_text(json.dumps({"architecture": "local-dir:."}))
    with pytest.raises(nt.CheckpointError, match="no architecture"):
        nt.load(".")


@pytest.mark.parametrize(
    "encode",
    [
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
        lambda t: t.replace("\n", "\r\n\r\n").encode(),
        lambda t: t.encode("utf-16-be"),
    ],
)
def test_a_config_as_editors_save_it(encode):
    save_file(tiny_timm().state_dict(), "model.safetensors")
    text = json.dumps({"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.1, 0.2, 0.3]}}, indent=1)
    Path("config.json").write_bytes(encode(text))
    assert nt.load(".").pretrained_cfg["mean"] == (0.1, 0.2, 0.3)


def test_names_stay_text(run):
    name = "\x1b[2J<script>x</script>[bold]\u202e\n"
    Path("odd.safetensors").write_bytes(
        container({f"{name}.running_mean": entry(0, 8), f"{name}.running_var": entry(8, 16)}, b"\xff" * 16)
    )
    lines = [
        run("inspect odd.safetensors --html page.html").stdout,
        run("freeze odd.safetensors --arch test_resnet -o x", status=1).stderr,
    ]
    for text in lines:
        assert "\\x1b[2J<script>" in text and "[bold]" in text
        assert text.replace("\n", "").isprintable()
    assert "<script" not in Path("page.html").read_text()
    assert json.loads(run("inspect odd.safetensors --json").stdout)["layers"][0]["name"] == name


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-1, 9)
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["F32", "BF16", "F8_E4M3", "swap", "fold", "freeze", "add_bias", "1", "3"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


def mutated(data, tree):
    """The JSON tree with one node replaced or removed."""
    if not (isinstance(tree, (dict, list)) and tree and data.draw(st.integers(0, 5))):
        return data.draw(json_values)
    key, copy = (data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree)))), tree.copy())
    copy[key] = mutated(data, tree[key])
    if not data.draw(st.integers(0, 9)):
        del copy[key]
    return copy


@pytest.fixture
def edited():
    model = cnn()
    nt.swap(model, data=pictures(), rebalance=True, layers="1")
    nt.freeze(model)
    nt.save(model, "good.safetensors")
    raw = Path("good.safetensors").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    return json.loads(raw[8 : 8 + length]), raw[8 + length :]


def survives(content):
    """Either it works, or the error is one of ours."""
    Path("fuzzed.safetensors").write_bytes(content)
    with contextlib.suppress(nt.CheckpointError):
        for report in (nt.inspect("fuzzed.safetensors"), nt.diff("good.safetensors", "fuzzed.safetensors")):
            assert str(report) and report.to_html() and json.dumps(report.to_dict(), allow_nan=False)
    with contextlib.suppress(nt.NormToolsError):
        nt.load("fuzzed.safetensors", model=cnn())


@in_one_folder
@given(st.data())
def test_fuzzed_headers_and_manifests(edited, data):
    header, body = edited
    survives(container(mutated(data, header), body))
    described = mutated(data, json.loads(header["__metadata__"]["normtools"]))
    survives(container(header | {"__metadata__": {"normtools": json.dumps(described)}}, body))


@in_one_folder
@given(st.data())
def test_fuzzed_bytes(edited, data):
    raw = container(*edited)
    start = data.draw(st.integers(0, len(raw)))
    patch = data.draw(st.binary(max_size=64))
    survives(raw[:start] + patch + raw[start + len(patch) :])


@in_one_folder
@given(st.data())
def test_fuzzed_configs_and_indexes(edited, data):
    config = {
        "architecture": "x",
        "num_classes": 2,
        "label_names": ["a"],
        "model_args": {},
        "pretrained_cfg": {"input_size": [3, 8, 8], "std": [1]},
    }
    Path("config.json").write_text(
        json.dumps(mutated(data, data.draw(st.sampled_from([config, {"model_type": "x", "architectures": ["X"]}]))))
    )
    survives(GOOD)
    survives(json.dumps(mutated(data, {"weight_map": {"1.weight": "good.safetensors"}})).encode())


@in_one_folder
@pytest.mark.filterwarnings("ignore::normtools.NormToolsWarning")
@given(
    st.lists(
        st.binary(max_size=3)
        | st.sampled_from([b"a.jpg", b",", b";", b"\n", b"\r", b'"', b"label", b" ", b"/", b"\xff\xfe", b"x" * 300])
    )
)
def test_fuzzed_listings(parts):
    Path("list.csv").write_bytes(b"".join(parts))
    with contextlib.suppress(nt.DataError):
        listing = read_listing(Path("list.csv"))
        assert len(listing.cells) == len(listing.paths)
        assert listing.problem or all(len(own) == 1 for own in listing.cells)


@in_one_folder
@given(
    st.lists(st.floats(width=32, allow_nan=False), max_size=9),
    st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]),
)
def test_our_reader_agrees_with_safetensors(values, dtype):
    save_file({"pad": torch.ones(3, dtype=torch.uint8), "a": torch.tensor(values, dtype=dtype)}, "a.safetensors")
    ours = safetensors_file.read_header(Path("a.safetensors")).tensors["a"]
    with safe_open("a.safetensors", "pt") as file:
        assert list(ours.values()) == file.get_tensor("a").tolist()
