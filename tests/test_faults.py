"""All or nothing: in memory and on disk."""

import copy
import errno
import gc
import itertools
import linecache
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import normtools as nt
from normtools.layers import history
from normtools.running import transaction
from support import assert_exact, cnn, pictures, randomised, snapshot, unchanged

RUNNING = {
    "recalibrate": lambda model, x: nt.recalibrate(model, x.split(8), progress=True),
    "recalibrate in passes": lambda model, x: nt.recalibrate(model, x.split(8), method="exact", memory=1),
    "ema": lambda model, x: nt.recalibrate(model, x.split(8), method="ema"),
    "validate": lambda model, x: nt.recalibrate(model, x, validate=[(x, torch.zeros(len(x)))], keep=0.5),
    "swap": lambda model, x: nt.swap(model, data=x.split(8), rebalance=True),
    "fold": nt.fold,
    "drift": lambda model, x: nt.drift(model, x.split(8)),
    "inspect": lambda model, x: nt.inspect(model, example=x),
}
EDITING = {
    **{name: RUNNING[name] for name in ("ema", "fold")},
    "swap": lambda model, x: nt.swap(model, groups=2, example=x),
    "recalibrate": lambda model, x: nt.recalibrate(model, x, keep=0),
    "freeze": lambda model, x: nt.freeze(model, parameters=True),
    "unfreeze": lambda model, x: nt.unfreeze(model),
    "sync": lambda model, x: nt.sync(model),
    "unsync": lambda model, x: nt.unsync(model),
    "load": lambda model, x: nt.load("swapped.safetensors", model=model),
    "apply": lambda model, x: nt.apply(model, "statistics.safetensors"),
}


class Injected(Exception):
    pass


@pytest.mark.parametrize("error", [Injected, KeyboardInterrupt])
@pytest.mark.parametrize("name", RUNNING)
def test_a_failure_at_any_layer_leaves_nothing_behind(name, error):
    model, x = cnn().to(memory_format=torch.channels_last), pictures(24)
    model[4].eval()
    activations, threads = weakref.WeakSet(), threading.active_count()
    model[0].register_forward_hook(lambda module, args, output: activations.add(output))

    def fail(*_):
        raise error

    for layer in model[::3]:
        with layer.register_forward_hook(fail), unchanged(model), pytest.raises(error):
            RUNNING[name](model, x)
    gc.collect()
    assert not activations
    assert threading.active_count() == threads
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("name", EDITING)
def test_a_failure_at_any_step_of_a_commit_is_rolled_back(name, monkeypatch):
    depth = 5 if name in ("swap", "fold") else None  # These take many steps a layer, and are repeated for each.
    model, x, other = cnn()[:depth], pictures(24), cnn()[:depth]
    nt.save(model, "statistics.safetensors", stats_only=True)
    nt.swap(other, groups=2, example=x)
    nt.save(other, "swapped.safetensors")
    nt.recalibrate(model, x * 2, keep=0.5)
    if name.startswith("un"):
        EDITING[name[2:]](model, x)
    countdown = [0]

    def failing(function):
        def wrapper(*args):
            function(*args)
            countdown[0] -= 1
            if countdown[0] == 0:
                raise KeyboardInterrupt

        return wrapper

    monkeypatch.setattr(transaction, "_copy", failing(transaction._copy))
    monkeypatch.setattr(history, "set_edits", failing(history.set_edits))
    model.register_load_state_dict_post_hook(failing(lambda *_: None))
    for steps in itertools.count(1):
        countdown[0] = steps
        before = snapshot(model)
        try:
            EDITING[name](model, x)
        except KeyboardInterrupt:
            assert snapshot(model) == before
        else:
            break
    assert steps > 3
    assert snapshot(model) != before


@pytest.mark.parametrize("method", ["auto", "pooled"])
def test_bad_data_names_the_cause(method):
    def loader():
        yield from x.split(8)[:3]
        raise Injected

    model, x = cnn(), pictures()
    poisoned = x.clone()
    poisoned[25, 0, 3, 3] = float("nan")
    cases = [
        ([], nt.DataError, "empty"),
        (loader(), Injected, None),
        (poisoned.split(8), nt.DataError, "batch 3 .* layer 1;"),
    ]
    for data, error, message in cases:
        with unchanged(model), pytest.raises(error, match=message):
            nt.recalibrate(model, data, method=method)


def test_an_error_that_happens_once_is_raised_or_does_no_harm():
    """The check of shortcuts, and a step in channels-last, may fail: the work then goes on without them."""

    def fail_once(*_):
        if next(calls) == 0:
            raise Injected

    x, raised = pictures(), 0
    for call in range(8):
        model, calls = cnn(), itertools.count(-call)
        before = snapshot(model)
        try:
            with model[3].register_forward_hook(fail_once):
                nt.recalibrate(model, x.split(8), method="exact")
        except Injected:
            raised += 1
            assert snapshot(model) == before
        else:
            assert_exact(model, [x])
    assert 0 < raised < 8


def interrupted(operation, stops_here):
    """Run the operation, with Ctrl-C at the first line that `stops_here` picks. Return the error, if any."""

    def trace(frame, event, argument):
        # A trace can strike between a block and the release of its lock, where Python delivers no signal.
        if event == "line" and stops_here(frame) and "lock:" not in linecache.getline(*place(frame)):
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        operation()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(previous)


def place(frame):
    return frame.f_code.co_filename, frame.f_lineno


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From half-built objects of torch's.
@pytest.mark.parametrize("name", ["recalibrate", "drift", "swap"])
def test_ctrl_c_where_a_block_is_entered_or_left_is_all_or_nothing(name):
    def call(model):
        return partial(nt.swap, model, groups=2, data=x) if name == "swap" else partial(getattr(nt, name), model, x)

    x, original = pictures(8, 4), randomised(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))
    call(finished := copy.deepcopy(original))()
    lines = []
    interrupted(call(copy.deepcopy(original)), lambda frame: lines.append(place(frame)))
    files = ("contextlib.py", "overrides.py", "grad_mode.py", "undo.py", "process.py", "transaction.py")
    risky, generator, struck = sorted({line for line in lines if line[0].endswith(files)}), random.Random(0), 0
    for line in generator.sample(risky, 24):
        model, visits = copy.deepcopy(original), itertools.count(-generator.randrange(lines.count(line)))
        before = snapshot(model)
        error = interrupted(call(model), lambda frame: place(frame) == line and next(visits) >= 0)  # noqa: B023
        struck += error is not None
        for _ in range(2):  # While the error is held, as in a notebook, and once it is freed.
            assert torch.is_grad_enabled() and not torch.overrides._get_current_function_mode_stack(), line
            if snapshot(model) != before:  # Only once the commit has ended.
                assert name != "drift" and model.training, line
                torch.testing.assert_close(model.state_dict(), finished.state_dict(), rtol=0, atol=0)
            error = None
            gc.collect(1)
    assert struck > 16


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("step", ["os.fsync", "os.replace"])
def test_a_failed_write_keeps_the_old_file(step, error, monkeypatch):
    def fail(*_):
        raise error

    nt.save(cnn(), "model.safetensors")
    old = Path("model.safetensors").read_bytes()
    monkeypatch.setattr(step, fail)
    with pytest.raises((KeyboardInterrupt, nt.CheckpointError)):
        nt.save(cnn(), "model.safetensors")
    assert os.listdir() == ["model.safetensors"]
    assert Path("model.safetensors").read_bytes() == old


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits")
def test_a_disk_that_fills_up_while_the_output_is_the_input(saved, run):
    import resource

    old, limits = Path("model.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))
    try:
        result = run("freeze model.safetensors -o model.safetensors --force", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write model.safetensors" in result.stderr
    assert Path("model.safetensors").read_bytes() == old
    assert sorted(os.listdir()) == ["model.safetensors", "photos"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_kill_in_the_middle_of_a_write_keeps_the_old_file():
    Path("model.safetensors").write_text("old")
    script = (
        "import os, pathlib; from normtools.formats.atomic import atomic\n"
        "with atomic(pathlib.Path('model.safetensors')) as scratch:\n"
        "    scratch.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert Path("model.safetensors").read_text() == "old"


def test_lazy_and_meta_models_are_refused():
    for model, word in [(nn.Sequential(nn.LazyBatchNorm2d()), "lazy"), (cnn().to("meta"), "meta")]:
        assert nt.inspect(model).layers[0].kind == "batch"
        with pytest.raises(nt.ModelError, match=word):
            nt.recalibrate(model, pictures())
