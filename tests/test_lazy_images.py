"""Image files that are decoded ahead of the work, and checked as they are met."""

import copy
import json
import os
import platform
import random
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import normtools as nt
from normtools.data.picture_files import Picture
from normtools.data.prefetch import prefetched
from support import assert_exact, cnn, unchanged, write_images

SETTINGS = {"input_size": 12, "mean": 0.5, "std": 0.25, "batch_size": 4}


@pytest.fixture
def reads(monkeypatch):
    names, read = [], Picture.read
    monkeypatch.setattr(Picture, "read", lambda picture: names.append(picture.name) or read(picture))
    return names


def spoil(folder, number):
    for i in range(number):
        (folder / f"bad{i}.jpg").write_bytes(b"\xff\xd8 not an image")


@pytest.mark.parametrize("max_samples", [None, 30])
def test_lazy_images_give_the_same_statistics_and_open_each_file_once(max_samples, reads):
    folder, model = write_images(Path("photos"), 40), cnn()
    spoil(folder, 2)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        eager = nt.images(folder, model, max_samples=max_samples, **SETTINGS)
    expected = torch.stack([image for image, _ in eager])
    reads.clear()
    lazy = nt.images(folder, model, max_samples=max_samples, lazy=True, **SETTINGS)
    assert not reads
    with pytest.warns(nt.NormToolsWarning, match=r"unreadable image: .*bad\d\.jpg"):
        report = nt.recalibrate(model, lazy, keep=0)
    assert report.samples == len(expected) and list(report.notes) == eager.notes != []
    assert len(reads) == len(set(reads))
    assert_exact(model, [expected])


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize(("good", "bad", "text"), [(20, 4, "4 of 24"), (0, 2, "2 of 2"), (30, 30, "30 of 60")])
def test_too_many_corrupt_files_leave_everything_unchanged(good, bad, text):
    model, folder = cnn(), write_images(Path("photos"), good)
    folder.mkdir(exist_ok=True)
    spoil(folder, bad)
    threads = threading.active_count()
    for operation in (nt.recalibrate, lambda model, data: nt.swap(model, groups=2, data=data)):
        with unchanged(model), pytest.raises(nt.DataError, match=text):
            operation(model, nt.images(folder, model, lazy=True, **SETTINGS))
    assert threading.active_count() == threads


@pytest.mark.filterwarnings("default::normtools.NormToolsWarning")
def test_the_command_skips_corrupt_files_and_writes_nothing_if_there_are_many(run, saved, reads):
    spoil(Path("photos/a"), 2)
    done = run("recalibrate model.safetensors --data photos -o out.safetensors --json")
    assert done.stderr.count("unreadable") == 2 and len(reads) == 26
    assert "Skipped 2 unreadable images" in json.loads(done.stdout)["notes"][-1]
    spoil(Path("photos/b"), 2)
    assert "4 of 28" in run("recalibrate model.safetensors --data photos -o bad.safetensors", 1).stderr
    assert not Path("bad.safetensors").exists()


@pytest.mark.filterwarnings("ignore:skipped")
def test_lazy_images_are_never_used_unchecked():
    model, folder = cnn(), write_images(Path("photos"), 20)
    with pytest.raises(nt.DataError, match="leave out lazy"):
        nt.recalibrate(model, DataLoader(nt.images(folder, model, lazy=True, **SETTINGS), 4))


def test_lazy_float_images_still_share_one_scale():
    folder, model = Path("floats"), cnn()
    folder.mkdir()
    for i in range(12):  # Alone, the first would be read as 0 to 1.
        Image.fromarray(np.random.default_rng(i).random((16, 16), np.float32) * (250 if i else 1)).save(
            folder / f"{i}.tif"
        )
    expected = torch.stack([image for image, _ in nt.images(folder, model, **SETTINGS)])
    nt.recalibrate(model, expected, keep=0)  # So that its first norm confirms that scale.
    for seed in range(4):
        nt.recalibrate(model, nt.images(folder, model, lazy=True, seed=seed, **SETTINGS), keep=0)
        assert_exact(model, [expected])


def test_the_timing_of_the_decoders_changes_nothing(monkeypatch):
    folder, model = write_images(Path("photos"), 120), cnn()
    twin, read, delays = copy.deepcopy(model), Picture.read, random.Random(0)
    options = {"memory": 2**20, "keep": 0}
    first = nt.recalibrate(twin, nt.images(folder, model, lazy=True, **SETTINGS), **options)
    monkeypatch.setattr(Picture, "read", lambda picture: time.sleep(delays.random() / 500) or read(picture))
    second = nt.recalibrate(model, nt.images(folder, model, lazy=True, **SETTINGS), **options)
    assert first.waves == second.waves > 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_decoding_ahead_is_bounded_by_the_size_of_the_largest_result(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    done = []
    sizes = [50, 100] * 200
    results = prefetched(lambda size: done.append(size) or size, sizes, 2000, lambda size: size)
    assert next(results) == 50
    deadline = time.monotonic() + 10
    while sum(done) < 1800 and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.05)
    assert 1800 <= sum(done) <= 2000 + 300  # The chunk that is being used no longer waits.
    assert list(results) == sizes[1:]


def test_an_error_in_the_model_stops_the_decoders():
    model, threads = nn.Sequential(cnn(), nn.Linear(5, 1)), threading.active_count()
    data = nt.images(write_images(Path("photos"), 200), model, lazy=True, **SETTINGS)
    with pytest.raises(RuntimeError, match="shapes") as caught:
        nt.recalibrate(model, data, memory=2**18)
    assert caught.traceback and threading.active_count() == threads


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(("environment", "kept"), [({}, True), ({"MALLOC_ARENA_MAX": "2"}, False)])
def test_the_command_keeps_freed_memory_unless_the_user_has_tuned_the_allocator(environment, kept):
    code = """
import psutil
from normtools_cli.allocator import keep_freed_memory
keep_freed_memory()
block = bytes(1) * 2**26
del block
print(psutil.Process().memory_info().rss > 2**26)
"""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    done = subprocess.run([sys.executable, "-c", code], env=own | environment, capture_output=True, text=True)
    assert done.stdout.strip() == str(kept), done.stderr


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_first_part_is_not_judged_as_if_it_were_the_whole_folder():
    model, folder = cnn(), write_images(Path("photos"), 60)
    spoil(folder, 6)
    for seed in range(20):
        data = nt.images(folder, model, lazy=True, seed=seed, **SETTINGS)
        assert sum(len(labels) for _, labels in data.batches(limit=13)) == 13


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("max_samples", [None, 25])
def test_lazy_and_checked_images_give_the_same_batches(max_samples):
    model, folder, filters = cnn(), write_images(Path("photos"), 40), list(warnings.filters)
    spoil(folder, 2)
    for seed in range(4):
        checked, lazy = (
            nt.images(folder, model, max_samples=max_samples, seed=seed, lazy=lazy, **SETTINGS)
            for lazy in (False, True)
        )
        torch.testing.assert_close(list(lazy.batches()), list(checked.batches()), rtol=0, atol=0)
        assert lazy.notes == checked.notes and lazy.identities == checked.identities
    assert warnings.filters == filters


def test_a_first_part_of_a_mostly_corrupt_folder_is_an_error():
    model, folder = cnn(), write_images(Path("photos"), 30)
    spoil(folder, 30)
    with pytest.warns(nt.NormToolsWarning, match="skipped"), pytest.raises(nt.DataError, match="30 of 60"):
        list(nt.images(folder, model, lazy=True, **SETTINGS).batches(limit=13))


def test_every_lazy_shard_knows_the_whole_folder():
    model, folder = cnn(), write_images(Path("photos"), 20)
    spoil(folder, 1)
    with pytest.warns(nt.NormToolsWarning, match="bad0"):
        shards = [nt.images(folder, model, shard=(rank, 2), lazy=True, **SETTINGS) for rank in range(2)]
    assert [sum(len(x) for x, _ in shard.batches()) for shard in shards] == [10, 10]
    assert shards[0].notes == shards[1].notes != [] and len(shards[0].identities) == 20


def test_a_file_that_breaks_after_the_check_is_an_error():
    model, folder = cnn(), write_images(Path("photos"), 4)
    data = nt.images(folder, model, **SETTINGS)
    (folder / "002.png").write_bytes(b"")
    with unchanged(model), pytest.raises(nt.DataError, match=r"002\.png any more"):
        nt.recalibrate(model, data)
