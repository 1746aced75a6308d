"""Weights in a zip, a tar or a plain pickle read as they were saved, run nothing, and are never saved over."""

import bz2
import contextlib
import gzip
import io
import os
import pickle
import struct
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import normtools as nt
from normtools.data.file_tensors import read_tensor
from normtools.formats.checkpoint import open_checkpoint
from support import cnn, tiny_timm


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def torch_file(content, zipped=True):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def zip_of(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, raw in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(raw)
    return file.getvalue()


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, raw in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(raw)
            archive.addfile(info, io.BytesIO(raw))
    return file.getvalue()


def agent(state, zipped=True):
    """The members that stable-baselines3 writes."""
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    contents = {
        "pytorch_variables.pth": {"log_ent_coef": torch.zeros(1)},
        "policy.pth": state,
        "policy.optimizer.pth": optimizer.state_dict(),
        "empty.pth": {},
    }
    members = {name: torch_file(content, zipped) for name, content in contents.items()}
    return zip_of({"data": b"{}", **members, "extra.pkl": pickle.dumps(Trap())})


def nemo(state):
    return tar_of({"./model_config.yaml": b"a: 1", "./model_weights.ckpt": torch_file(state), "./vocab.bin": b"abc"})


def zoo(state):
    return pickle.dumps({"model": {key: value.numpy() for key, value in state.items()}, "__author__": Trap()})


LAYOUTS = {
    "agent.zip": agent,
    "old_agent.zip": lambda state: agent(state, zipped=False),
    "tabnet.zip": lambda state: zip_of({"params.json": b"{}", "network.pt": torch_file(state)}, zipfile.ZIP_DEFLATED),
    "plain.nemo": nemo,
    "gzipped.nemo": lambda state: gzip.compress(nemo(state)),
    "arrays.pkl": zoo,
    "tensors.pkl": lambda state: pickle.dumps({"model": state}, 2),
    "arrays.tar": lambda state: tar_of({"../zoo.pkl": zoo(state)}),
}


def write(name, raw):
    Path(name).write_bytes(raw)
    return Path(name)


def read(raw, weights=None):
    tensors = open_checkpoint(write("file", raw)).weights(weights).tensors
    return {key: read_tensor(tensor, key) for key, tensor in tensors.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_container_reads_as_the_bare_state_dict_does(name):
    state = cnn().state_dict()
    state["1.running_var"][0] = -1
    write(name, LAYOUTS[name](state))
    torch.save(state, "bare.pt")
    torch.testing.assert_close(nt.load(name, model=cnn()).state_dict(), state, rtol=0, atol=0)
    ours, bare = nt.inspect(name), nt.inspect("bare.pt")
    assert len(ours.layers) == 3 and ours.layers == bare.layers and not ours.ok
    torch.save(cnn().state_dict(), "other.pt")
    assert nt.diff(name, "other.pt").layers == nt.diff("bare.pt", "other.pt").layers
    assert sorted(os.listdir()) == sorted([name, "bare.pt", "other.pt"])


def test_inspection_imports_only_what_the_file_needs():
    for name, make in LAYOUTS.items():
        write(name, make(cnn().state_dict()))
    torch.save(cnn().state_dict(), "bare.pt")
    script = (
        "import sys, normtools as nt; nt.inspect('bare.pt')\n"
        "assert not {'tarfile', 'gzip', 'normtools.formats.containers'} & set(sys.modules)\n"
        "for name in sys.argv[1:]: assert len(nt.inspect(name).layers) == 3; nt.diff(name, 'bare.pt')\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, *LAYOUTS]).returncode == 0


class Python2Pickler(pickle._Pickler):
    """Writes bytes and text with the opcodes of Python 2's str."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        if self.bin:
            self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)
        else:
            self.write(pickle.STRING + repr(raw)[1:].encode() + b"\n")

    dispatch = pickle._Pickler.dispatch | {bytes: save_string, str: save_string}


@pytest.mark.parametrize(
    ("pickler", "protocol"), [*((pickle.Pickler, n) for n in range(6)), *((Python2Pickler, n) for n in range(3))]
)
def test_arrays_read_as_numpy_reads_them(pickler, protocol):
    values = np.random.default_rng(0).uniform(0, 99, (2, 3, 4))
    arrays = {code: values.astype(code) for code in ("f2", "f4", "f8", ">f4", "i8", "u1", "?")}
    arrays |= {"fortran": values.T, "permuted": values.transpose(1, 2, 0), "strided": values[:, ::2]}
    arrays |= {"one": np.array(7), "none": np.ones((0, 3)), "every byte": np.arange(256, dtype="u1")}
    others = {"names": np.array(["a"]), "objects": np.array([None]), "score": np.float32(1)}
    pickler(file := io.BytesIO(), protocol).dump({"blobs": arrays | others})
    expected = pickle.loads(file.getvalue(), encoding="latin1")["blobs"]
    found, stored = read(file.getvalue()), open_checkpoint(Path("file")).weights().tensors
    assert found.keys() == arrays.keys()
    for key, tensor in found.items():
        assert tensor.tolist() == expected[key].tolist() and tensor.numpy().dtype.name == expected[key].dtype.name
        assert list(stored[key].values()) == expected[key].flatten().tolist()


@pytest.mark.parametrize("name", ["tabnet.zip", "plain.nemo"])
def test_a_shared_layer_counts_once_and_an_equal_one_again(name):
    shared = nn.BatchNorm1d(2)
    write(name, LAYOUTS[name](nn.Sequential(shared, shared, nn.BatchNorm1d(2)).state_dict()))
    assert [layer.name for layer in nt.inspect(name).layers] == ["0", "2"]


def test_several_members_with_weights_need_a_choice():
    actor, critic = cnn().state_dict(), cnn().state_dict()
    raw = zip_of({"actor.pt": torch_file(actor), "optimal.pt": torch_file(critic)})
    with pytest.raises(nt.CheckpointError, match=r"actor\.pt.*optimal\.pt.*--weights"):
        read(raw)
    torch.testing.assert_close(read(raw, "optimal.pt"), critic)


def test_a_damaged_member_is_named_and_not_passed_over():
    good = torch_file(cnn().state_dict())
    with pytest.raises(nt.CheckpointError, match=r"best\.pt is truncated"):
        read(tar_of({"first.pt": good, "best.pt": good[:-99]}))


@pytest.mark.parametrize("name", LAYOUTS)
def test_half_a_container_is_called_truncated(name):
    raw = LAYOUTS[name](nn.BatchNorm1d(2000).state_dict())
    with pytest.raises(nt.CheckpointError, match="truncated"):
        read(raw[: len(raw) // 2])


def test_a_zip_that_is_cut_after_a_member_is_not_taken_for_that_member():
    raw = agent(cnn().state_dict())
    with pytest.raises(nt.CheckpointError, match="truncated"):
        read(raw[: raw.index(b"policy.optimizer.pth")])


def test_a_sound_file_that_is_not_read_is_not_called_truncated():
    state = cnn().state_dict()
    member = {"model.pt": torch_file(state)}
    encrypted = bytearray(zip_of(member))
    encrypted[encrypted.rindex(b"PK\x01\x02") + 8] |= 1
    for raw, cause in [
        (zip_of({"notes.txt": b"a"}), "no weights"),
        (tar_of({"notes.txt": b"a"}), "no weights"),
        (zip_of({"inner.pt": zip_of(member)}), "archives inside it"),
        (tar_of({"inner.pth.tar": tar_of(member)}), "archives inside it"),
        (zip_of({"whole.pt": torch_file(cnn())}), "pickled module"),
        (zip_of(member, zipfile.ZIP_BZIP2), "deflate"),
        (encrypted, "encrypted"),
        (gzip.compress(member["model.pt"]), "no tar"),
        (bz2.compress(tar_of(member)), "bzip2"),
        (tar_of(dict.fromkeys(["sys_info", "pickle", "tensors", "storages"], b"")), "earliest torch"),
        (pickle.dumps(cnn()), "needs code"),
        (b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81" + bytes(9), "needs code"),
        (b"\x80\x02K\x00Q.", "needs code"),
        (b"some text", "neither"),
    ]:
        with pytest.raises(nt.CheckpointError, match=cause) as caught:
            read(raw)
        assert "truncated" not in str(caught.value) and "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("limits", "name", "cause"),
    [
        ({"containers.MAX_MEMBERS": 2}, "agent.zip", "2 members"),
        ({"containers.MAX_MEMBERS": 2}, "plain.nemo", "2 members"),
        ({"containers.MAX_CHECKPOINTS": 2}, "agent.zip", "2 checkpoints"),
        ({"containers.MAX_UNPACKED_BYTES": 999}, "tabnet.zip", "unpacks to more than 999"),
        ({"containers.FREE_BYTES": 0, "containers.MAX_RATIO": 1}, "gzipped.nemo", "unpacks to"),
        ({"unpickling.MAX_PLAIN_PICKLE_BYTES": 999}, "arrays.pkl", "999 bytes"),
    ],
)
def test_limits(limits, name, cause, monkeypatch):
    for limit, value in limits.items():
        monkeypatch.setattr(f"normtools.formats.{limit}", value)
    with pytest.raises(nt.CheckpointError, match=f"over a limit.*{cause}"):
        read(LAYOUTS[name](cnn().state_dict()))


def test_the_limit_on_unpacking_holds_for_all_members_together(monkeypatch):
    member = torch_file(cnn().state_dict())
    monkeypatch.setattr("normtools.formats.containers.MAX_UNPACKED_BYTES", len(member))
    assert read(zip_of({"a.pt": member}, zipfile.ZIP_DEFLATED))
    assert read(zip_of({"a.pt": member, "b.pt": member}), "a.pt")
    with pytest.raises(nt.CheckpointError, match="over a limit"):
        read(zip_of({"a.pt": member, "b.pt": member}, zipfile.ZIP_DEFLATED), "a.pt")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_container_is_never_saved_over_whatever_its_name(layout):
    raw = LAYOUTS[layout](cnn().state_dict())
    torch.save(cnn().state_dict(), "bare.pt")
    for name, options in [
        ("held.pt", {}),
        ("held.pt", {"like": "bare.pt"}),
        ("held.pt", {"like": "held.pt"}),
        ("held", {}),
        ("held", {"stats_only": True}),
        (layout, {"like": layout}),
    ]:
        write(name, raw)
        with pytest.raises(nt.CheckpointError, match=r"would lose what it holds|reads but does not write"):
            nt.save(cnn(), name, **options)
        assert Path(name).read_bytes() == raw
    with pytest.raises(nt.CheckpointError):
        nt.save(cnn(), "./", like=layout)
    assert Path(layout).read_bytes() == raw


def test_the_command_line_saves_the_weights_of_a_container_to_a_file_of_their_own(run):
    state = tiny_timm().state_dict()
    write("speech.nemo", nemo(state))
    nt.save(nt.load("speech.nemo", arch="test_resnet"), "own.safetensors")
    command = "apply speech.nemo own.safetensors --arch test_resnet -o"
    for output in ("copy.nemo", "copy/"):
        assert "does not write" in run(f"{command} {output} --keep-format", status=2).output
    run(f"{command} tuned.pt")
    torch.testing.assert_close(torch.load("tuned.pt"), state)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_fuzzed_containers(data):
    raw = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](nn.BatchNorm1d(2).state_dict())
    start, patch = data.draw(st.integers(0, len(raw))), data.draw(st.binary(min_size=1, max_size=4))
    with contextlib.suppress(nt.CheckpointError):
        assert str(nt.inspect(write("fuzzed", raw[:start] + patch + raw[start + len(patch) :])))
