"""The inert reader of torch files agrees with torch.load, runs nothing, and refuses files that lie."""

import argparse
import collections
import contextlib
import io
import json
import os
import pickle
import pickletools
import subprocess
import sys
import zipfile
from fractions import Fraction
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import normtools as nt
from normtools.data.file_tensors import read_tensor
from normtools.formats import torch_tensors, unpickling
from normtools.formats.checkpoint import open_checkpoint
from support import Whitener, cnn, outputs, pictures, randomised, tiny_timm

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
CONTAINERS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool]


def save(content, path="file.pt", zipped=True, protocol=2):
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return Path(path)


def read(path):
    return {key: read_tensor(t, key) for key, t in open_checkpoint(Path(path)).weights().tensors.items()}


def rezipped(path, change=lambda name, raw: raw, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, raw in members.items():
            new.writestr(name, change(name.partition("/")[2], raw))
    return path


def with_pickle(raw):
    return rezipped(save(cnn().state_dict()), lambda name, old: raw if name == "data.pkl" else old)


@in_one_folder
@given(st.data())
def test_any_view_of_any_storage_reads_as_torch_reads_it(data):
    base = (torch.randn(4, 5, 6) * 3).to(data.draw(st.sampled_from(DTYPES)))
    cuts = [slice(data.draw(st.integers(0, 4)), None, data.draw(st.integers(1, 3))) for _ in range(3)]
    view = base[tuple(cuts)].permute(data.draw(st.permutations(range(3))))
    state = {"view": view, "one": base[1, 2, 3], "repeated": base[0, 0].expand(3, -1), "base": base}
    path = save(state, zipped=data.draw(st.booleans()), protocol=data.draw(st.integers(2, 5)))
    torch.testing.assert_close(read(path), state, rtol=0, atol=0)
    for key, stored in open_checkpoint(path).weights().tensors.items():
        assert list(stored.values()) == state[key].flatten().tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_of_other_kinds():
    x = torch.randn(3, 4)
    tagged = nn.Parameter(x.clone())
    tagged.note = "kept"
    state = {
        "parameter": tagged,
        "complex": torch.randn(3, dtype=torch.complex64),
        "uint16": torch.arange(3).to(torch.uint16),
        "coo": x.relu().to_sparse(),
        "csr": x.relu().to_sparse_csr(),
        "quantised": torch.quantize_per_tensor(x, 0.1, 3, torch.quint8),
        "by channel": torch.quantize_per_channel(x, torch.rand(3) + 0.1, torch.zeros(3).long(), 0, torch.qint8),
    }
    torch.testing.assert_close(read(save(state)), state, rtol=0, atol=0)


class OnXla:
    """Pickles as torch did a tensor on an XLA device."""

    def __init__(self, tensor):
        self.array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        self.dtype = tensor.dtype

    def __reduce__(self):
        return torch._utils._rebuild_device_tensor_from_numpy, (self.array, self.dtype, "cpu", False)


@CONTAINERS
@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_saved_from_an_xla_device(zipped, protocol):
    state = {str(dtype): (torch.randn(2, 3) * 9).to(dtype) for dtype in DTYPES}
    state |= {"transposed": torch.randn(2, 3, 4).permute(2, 1, 0), "one": torch.tensor(7), "none": torch.ones(0)}
    path = save({key: OnXla(tensor) for key, tensor in state.items()}, zipped=zipped, protocol=protocol)
    torch.testing.assert_close(read(path), torch.load(path, weights_only=False), rtol=0, atol=0)
    for key, stored in open_checkpoint(path).weights().tensors.items():
        assert list(stored.values()) == state[key].flatten().tolist()


def test_an_xla_checkpoint_loads_but_is_not_written_back():
    model = cnn()
    save({key: OnXla(tensor) for key, tensor in model.state_dict().items()})
    torch.testing.assert_close(nt.load("file.pt", factory=cnn).state_dict(), model.state_dict())
    with pytest.raises(nt.CheckpointError, match="as a plain tensor"):
        nt.save(cnn(), "copy.pt", like="file.pt")
    with pytest.raises(nt.CheckpointError, match=r"XLA.*to the CPU"):
        nt.inspect(save({"weight": OnXla(torch.ones(2, dtype=torch.complex64))}))


def test_compressed_and_big_endian_files():
    state = {"a": torch.randn(5), "b": torch.randn(2, 3).t()}
    torch.testing.assert_close(read(rezipped(save(state), compression=zipfile.ZIP_DEFLATED)), state)

    def swap(name, raw):
        swapped = np.frombuffer(raw, "<f4").byteswap().tobytes() if name.startswith("data/") else raw
        return b"big" if name == "byteorder" else swapped

    torch.testing.assert_close(read(rezipped(save(state), swap)), torch.load("file.pt"))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


Pair = collections.namedtuple("Pair", "model epoch")


class Holder:
    def __init__(self, model):
        self.network = model


@CONTAINERS
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_foreign_objects_are_no_obstacle_and_nothing_runs(zipped, protocol, run):
    model, loop = cnn(), []
    loop.append(loop)
    foreign = [torch.optim.Adam, Fraction(1, 3), PureWindowsPath("C:/runs"), np.arange(4), {1, (2, 3)}, Trap(), loop]
    content = {"state_dict": model.state_dict(), "more": foreign, (1, 2): collections.defaultdict(list), 0.5: b"x"}
    save(content, zipped=zipped, protocol=protocol)
    assert len(nt.inspect("file.pt").layers) == 3
    torch.testing.assert_close(nt.load("file.pt", model=cnn()).state_dict(), model.state_dict())
    nt.save(cnn(), "copy.pt", like="file.pt")
    assert nt.diff("file.pt", "copy.pt").layers
    with pytest.raises(nt.DataError, match="not a numeric array"):
        nt.arrays("file.pt", model)
    assert sorted(os.listdir()) == ["copy.pt", "file.pt"]


def test_nothing_is_imported_not_even_torch():
    Path("marker.py").write_text("open('imported', 'w')")
    save({"model": cnn(), "extra": Fraction(1, 3)})
    rezipped("file.pt", lambda name, raw: raw.replace(b"cfractions\n", b"cmarker\n"))
    script = (
        "import sys, normtools as nt; assert len(nt.inspect('file.pt').layers) == 3; nt.diff('file.pt', 'file.pt')\n"
        "assert not {'torch', 'numpy', 'marker'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert not Path("imported").exists()


def test_only_the_norms_tensors_are_read(monkeypatch):
    from normtools.formats.storage import Storage

    sizes, original = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda self, at, size: sizes.append(size) or original(self, at, size))
    nt.inspect(save(nn.Sequential(nn.Linear(1000, 100), nn.BatchNorm1d(100)).state_dict()))
    assert 0 < sum(sizes) < 20_000


def zoo():
    shared = nn.BatchNorm2d(8, eps=1e-3, momentum=0.03)
    return randomised(
        nn.Sequential(
            shared, nn.GroupNorm(2, 8, eps=1e-4), nn.PReLU(8), nn.LayerNorm((4, 8)), nn.RMSNorm(8, 1e-6), shared,
            nn.InstanceNorm2d(8), torchvision.ops.FrozenBatchNorm2d(8), Whitener(8), tiny_timm("test_efficientnet"),
        )
    )  # fmt: skip


@CONTAINERS
def test_a_pickled_module_shows_what_the_live_one_shows(zipped):
    model = zoo()
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    nt.freeze(model[-1], layers="bn1")
    save({"model": model, "ema": None}, zipped=zipped)
    expected = [layer | {"requires_grad": None} for layer in nt.inspect(model).to_dict()["layers"]]
    found = nt.inspect("file.pt").to_dict()["layers"]
    hand_written = next(layer for layer in expected if layer["class_name"] == "Whitener")
    hand_written["weight_shape"] = None  # It is called gamma.
    assert found == expected
    torch.testing.assert_close(read("file.pt"), model.state_dict())


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, torch.compile, lambda m: nn.ModuleDict({"net": m})])
def test_a_pickled_modules_weights_eps_and_edits_load_into_a_model(wrap):
    model, x = cnn(), pictures()
    model[4].eps = model[9].eps = 0.1
    nt.swap(model, groups=2, layers="1")
    save(wrap(model))
    assert torch.equal(outputs(nt.load("file.pt", factory=cnn), x), outputs(model.cpu(), x))


def test_a_pickle_of_the_first_release_is_read_without_running_it():
    from fixtures.network import build

    path = Path(__file__).parent / "fixtures/pickled-b7531d9.pt"
    held = torch.load(path, weights_only=False)
    loaded = nt.load(path, model=build(), weights="loaded")
    torch.testing.assert_close(outputs(loaded, held["x"]), held["y"][0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "hold",
    [lambda m: [m, {"lr": 1}], Holder, lambda m: argparse.Namespace(net={"a": m}), lambda m: {0: m},
     lambda m: Pair(m, 1), lambda m: {"models": [m], "best": torch.tensor(0.5)}],
)  # fmt: skip
def test_weights_inside_lists_and_objects(hold):
    model = cnn()
    save(hold(model))
    for options in ({"model": cnn()}, {"trust_pickle": True}):
        torch.testing.assert_close(nt.load("file.pt", **options).state_dict(), model.state_dict())


def test_trust_is_never_implied(run):
    save({"model": cnn(), "extra": Trap()})
    np.save("x.npy", pictures())
    assert "runs whatever code" in run("recalibrate file.pt --data x.npy -o out.pt --keep-format", status=1).stderr
    run("inspect file.pt --input-shape 3,8,8", status=1)
    with pytest.raises(nt.ArgumentError):
        nt.load("file.pt", trust_pickle="no")
    nt.load("file.pt", model=cnn(), trust_pickle=True)  # There is no need to.
    assert not Path("ran").exists()
    run("recalibrate file.pt --data x.npy --keep 0 -o out.pt --keep-format --trust-pickle")
    assert Path("ran").exists() and len(nt.diff("file.pt", "out.pt").layers) == 3


def test_missing_code_is_named():
    rezipped(save({"model": cnn(), "x": Fraction(1)}), lambda name, raw: raw.replace(b"cfractions\n", b"cabsent\n"))
    with pytest.raises(nt.CheckpointError, match=r"absent.*install"):
        nt.load("file.pt", trust_pickle=True)


class Forged:
    def __init__(self, *args):
        self.args = args

    def __reduce__(self):
        function, (storage, *_) = torch.ones(8).__reduce_ex__(2)
        return function, (storage, *self.args, False, {})


@CONTAINERS
@pytest.mark.parametrize(
    "args",
    [(1, (8,), (1,)), (0, (9,), (1,)), (0, (4,), (3,)), (-1, (2,), (1,)), (0, (2,), (-1,)), (0, (2**40,), (0,)),
     (0, (2, 2), (1,)), (0, "ab", (1, 1))],
)  # fmt: skip
def test_shapes_and_offsets_that_lie(args, zipped):
    with pytest.raises(nt.CheckpointError, match="does not fit its storage"):
        nt.inspect(save({"running_var": Forged(*args)}, zipped=zipped))


def test_storages_that_lie():
    with pytest.raises(nt.CheckpointError, match="shorter"):
        nt.inspect(rezipped(save(cnn().state_dict()), lambda name, raw: raw[:-4] if name == "data/0" else raw))
    path = save(cnn().state_dict(), zipped=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(nt.CheckpointError, match="truncated"):
        nt.inspect(path)


def doubled(module, times):
    return module if not times else doubled(nn.ModuleList([module, module]), times - 1)


def test_limits(monkeypatch):
    monkeypatch.setattr(unpickling, "MAX_OPCODES", 20_000)
    monkeypatch.setattr("normtools.formats.state_dicts.MAX_PLACES", 100_000)
    endless = nn.Linear(1, 1)
    endless._modules["me"] = endless
    for make, limit in [
        (lambda: with_pickle(b"\x80\x02" + b"N0" * 20_000 + b"N."), "objects"),
        (lambda: with_pickle(b"\x80\x02)" + b"\x85" * 2000 + b"."), "nested"),
        (lambda: with_pickle(b"\x80\x02" + b"(" * 2000), "nested"),
        (lambda: with_pickle(b"\x80\x02" + b"]" * 2000 + b"a" * 1999 + b"."), "nested"),
        (lambda: with_pickle(b"\x80\x04\x8e" + (2**50).to_bytes(8, "little")), "bytes"),
        (lambda: save(doubled(nn.Linear(1, 1), 40)), "places"),
        (lambda: save(endless), "hold themselves"),
    ]:
        with pytest.raises(nt.CheckpointError, match=f"over a limit.*{limit}"):
            nt.inspect(make())


@pytest.mark.parametrize("protocol", range(6))
def test_the_size_of_a_pickle_is_judged_exactly_and_before_anything_is_built(protocol, monkeypatch):
    raw = pickle.dumps([Fraction(1, 3), "." * 300, ".\n", b"..", 2**70, 2**9000, 0.5, 46, bytearray(3)], protocol)
    for limit, size in [("MAX_OPCODES", len(list(pickletools.genops(raw)))), ("MAX_PICKLE_BYTES", len(raw))]:
        with monkeypatch.context() as patch:
            patch.setattr(unpickling, limit, size)
            assert len(unpickling.unpickle(io.BytesIO(raw)).content) == 9
            patch.setattr(unpickling, limit, size - 1)
            patch.setattr(unpickling._Machine, "step", lambda *_: pytest.fail("a record was built"))
            with pytest.raises(unpickling.LimitError):
                unpickling.unpickle(io.BytesIO(raw))


def test_a_tensor_in_many_places_is_rebuilt_once(monkeypatch):
    rebuilt, original = [], torch_tensors._place
    monkeypatch.setattr(torch_tensors, "_place", lambda *args: rebuilt.append(args) or original(*args))
    assert len(open_checkpoint(save(doubled(nn.Linear(1, 1), 5))).weights().tensors) == 64
    assert len(rebuilt) == 2


def test_a_key_that_would_take_for_ever_to_hash():
    raw = b"\x80\x02})q\x00" + b"0h\x00h\x00\x86q\x00" * 200 + b"Ns."
    assert len(unpickling.unpickle(io.BytesIO(raw)).content) == 1


@pytest.mark.filterwarnings("ignore")
def test_other_archives_are_called_what_they_are():
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),)), "model.pt2")
    torch.jit.script(nn.Linear(2, 2)).save("script.pt")
    np.savez("arrays.npz", x=np.ones(2))
    for name, what in {"model.pt2": "torch.export", "script.pt": "TorchScript", "arrays.npz": "a zip"}.items():
        with pytest.raises(nt.CheckpointError, match=what):
            nt.inspect(name)


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(-9, 9), inner),
    max_leaves=8,
)


@in_one_folder
@given(plain_values, st.integers(0, 5))
def test_plain_values_read_as_pickle_reads_them(value, protocol):
    assert unpickling.unpickle(io.BytesIO(pickle.dumps(value, protocol))).content == value


def survives(path):
    """Either it works, or the error is one of ours."""
    with contextlib.suppress(nt.CheckpointError):
        for report in (nt.inspect(path), nt.diff(path, path)):
            assert str(report) and json.dumps(report.to_dict(), allow_nan=False)
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.GroupNorm(1, 2))
    for attempt in (lambda: nt.save(model, "copy.pt", like=path), lambda: nt.load(path, model=model)):
        with contextlib.suppress(nt.NormToolsError):
            attempt()


@in_one_folder
@pytest.mark.filterwarnings("ignore")
@given(st.data())
def test_fuzzed_torch_files(data):
    def damaged(raw):
        for _ in range(data.draw(st.integers(1, 2))):
            start = data.draw(st.integers(0, len(raw)))
            patch = data.draw(st.binary(min_size=1, max_size=2))
            raw = raw[:start] + patch + raw[start + data.draw(st.sampled_from([0, *[len(patch)] * 3])) :]
        return raw

    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.GroupNorm(1, 2))
    content = data.draw(st.sampled_from([model, {"model": model.state_dict()}]))
    path = save(content, zipped=(zipped := data.draw(st.booleans())), protocol=data.draw(st.sampled_from([2, 4])))
    if zipped and data.draw(st.booleans()):
        rezipped(path, lambda name, raw: damaged(raw) if name == "data.pkl" else raw)
    else:
        path.write_bytes(damaged(path.read_bytes()))
    survives(path)


@pytest.mark.parametrize(
    ("parts", "listed"),
    [
        ({"prelu1": nn.PReLU(8)}, False),
        ({"act": nn.PReLU(8)}, False),
        ({"loss_fn": nn.CrossEntropyLoss(torch.ones(8))}, False),
        ({"0": nn.BatchNorm1d(8), "1": nn.PReLU(8)}, False),
        ({"final": nn.RMSNorm(8)}, True),
        ({"0": nn.BatchNorm1d(8), "act_norm": nn.RMSNorm(8)}, True),
    ],
)
def test_a_prelu_is_no_norm(parts, listed):
    model, name = nn.ModuleDict(parts), list(parts)[-1]
    nn.init.uniform_(model[name].weight)
    assert (name in [layer.name for layer in nt.inspect(save(model.state_dict())).layers]) == listed


def test_diff_trusts_the_side_that_knows_a_prelu():
    model = nn.ModuleDict({"slope": nn.PReLU(8), "norm": nn.BatchNorm1d(8)})
    assert len(nt.inspect(save(model.state_dict())).layers) == 1  # Its slopes are still as initialised.
    nn.init.uniform_(model["slope"].weight)
    assert not nt.diff(save(model.state_dict()), model).layers


@pytest.mark.parametrize(
    ("variance", "eps", "dtype", "broken"),
    [(0, 0, torch.float32, True), (1e-9, 0, torch.float16, True), (6e-45, 0, torch.float32, True),
     (1e-9, 0, torch.float32, False), (0, 1e-5, torch.float32, False)],
)  # fmt: skip
def test_a_zero_variance_without_eps_is_an_error(variance, eps, dtype, broken):
    norm = randomised(torchvision.ops.FrozenBatchNorm2d(4, eps))
    norm.running_var[1], norm.weight = variance, norm.weight.to(dtype)
    for subject in (norm, save(norm)):
        assert [f.code for f in nt.inspect(subject).findings if f.severity == "error"] == ["zero-variance"] * broken


@pytest.mark.parametrize(
    ("name", "asked"), [("upscaler", "upscaler"), ("optimized_model", "optimized_model"), ("net_ema", "ema")]
)
def test_names_of_weights_are_matched_by_word(name, asked):
    model = cnn()
    save({"semantic_net": cnn().state_dict(), name: model.state_dict()})
    torch.testing.assert_close(nt.load("file.pt", factory=cnn, weights=asked).state_dict(), model.state_dict())


def test_a_pickled_module_that_is_another_network():
    model = cnn()
    model[0].stride, model[2] = (2, 2), nn.GELU()
    save(nn.ModuleDict({"net": model}))
    with pytest.raises(nt.CheckpointError, match=r"0 has the stride \(2, 2\), 2 is a GELU"):
        nt.load("file.pt", factory=cnn)


class Versioned(nn.BatchNorm1d):
    def get_extra_state(self):
        return {"note": 1}

    def set_extra_state(self, state):
        pass

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_layers_with_versions_and_extra_state():
    model = randomised(Versioned(3))
    with pytest.warns(nt.NormToolsWarning, match="_extra_state"):
        loaded = nt.load(save(model.state_dict()), model=Versioned(3))
    assert torch.equal(loaded.running_var, model.running_var)
    assert not nt.save(loaded, "copy.pt", like="file.pt").changed


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_per_channel_quantisers_take_their_size_from_the_file():
    def build():
        model = cnn()
        model[0].qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(model)

    model = build()
    model(pictures())
    torch.testing.assert_close(nt.load(save(model.state_dict()), factory=build).state_dict(), model.state_dict())


def test_recalibration_does_not_make_a_zero_variance_without_eps():
    model = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3, 0.0))
    with pytest.raises(nt.ModelError, match="eps of 0"):
        nt.recalibrate(model, pictures() * torch.tensor([1, 0, 1])[:, None, None], frozen=True)


def test_bare_keys_cannot_show_a_norm_without_tensors():
    model = nn.Sequential(nn.InstanceNorm2d(3), nn.BatchNorm2d(3))
    assert not nt.diff(save(model.state_dict()), model, weights="ema").layers


class OwnNorm(nn.BatchNorm1d):
    pass


def test_the_eps_of_an_unknown_class_loads_and_trust_picks_the_module():
    model = OwnNorm(3, eps=0.1)
    save({"state_dict": model.state_dict(), "model": model})
    assert nt.load("file.pt", factory=lambda: OwnNorm(3), weights="model").eps == 0.1
    assert nt.load("file.pt", trust_pickle=True).eps == 0.1
