"""Nothing else changes: not the user's batches, the rest of the model, or the process."""

import copy
import gc
import io
import random
import sys
import threading
import warnings
from collections import UserDict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.feature_extraction import create_feature_extractor

import normtools as nt
from normtools.running import sandbox
from support import Net, assert_exact, cnn, pictures, unchanged

OPERATIONS = {
    "recalibrate": lambda model, batches: nt.recalibrate(model, batches, keep=1),
    "drift": nt.drift,
    "inspect": lambda model, batches: nt.inspect(model, example=batches[0]),
    "swap": lambda model, batches: nt.swap(model, data=batches, layers="*4"),
    "fold": lambda model, batches: nt.fold(model, batches[0], layers="*4"),
}
every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


@every_operation
def test_batches_that_the_model_changes(operation):
    def forward(self, batch):
        batch["x"] = batch["x"].mul_(2)
        return self.body(batch["x"])

    model = Net(lambda self, x: forward(self, x.batch), body=cnn())
    holder = type("Holder", (), {})
    batches = [holder() for _ in range(5)]
    for batch, x in zip(batches, (original := pictures()).clone().split(8), strict=True):
        batch.batch = UserDict(x=x)
    operation(model, batches)
    assert torch.equal(torch.cat([batch.batch["x"] for batch in batches]), original)


@every_operation
@pytest.mark.parametrize("huge", [0, 2**30])
def test_a_large_weight_that_the_forward_clips(operation, huge, monkeypatch):
    def forward(self, x):
        self.table.data.clamp_(-0.1, 0.1)
        return self.body(x)

    monkeypatch.setattr(sandbox, "_HUGE_MODEL", huge)
    model = Net(forward, body=cnn(), table=nn.Parameter(torch.randn(100_000)))
    before, address = model.table.detach().clone(), model.table.data_ptr()
    operation(model, pictures().split(8))
    assert torch.equal(model.table, before) and model.table.data_ptr() == address


@every_operation
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_submodule(operation):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.drop = nn.Dropout()

        def forward(self, x):
            self.calls += 1
            return self.drop(x)

    model = nn.Sequential(torch.jit.script(Counting()), cnn()).train()
    operation(model, pictures().split(8))
    assert model[0].training and model[0].drop.training and model[0].calls == 0


@every_operation
def test_nested_containers_and_helpers(operation):
    class Meter:
        def __init__(self):
            self.count, self.history = 0, []

    def forward(self, x):
        self.log["sizes"].append(len(x))
        self.log["recent"][0].append(1)
        self.log["sums"][0].add_(1)
        self.meter.count += 1
        self.meter.history.append(1)
        return self.body(x)

    log = {"sizes": [], "recent": (deque([0], 2),), "sums": [torch.zeros(())]}
    model = Net(forward, body=cnn(), log=copy.deepcopy(log), meter=Meter())
    operation(model, pictures().split(8))
    assert (model.log, vars(model.meter)) == (log, {"count": 0, "history": []})


def test_a_flag_that_train_sets_is_off_during_the_work():
    class Noisy(nn.Sequential):
        def train(self, mode=True):
            self.noisy = mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(F.dropout(x, 0.5, self.noisy))

    model, x = Noisy(cnn()).train(), pictures()
    assert nt.recalibrate(model, x, method="exact").exact
    assert model.noisy and model.training
    assert_exact(model, [x])


def settings():
    cuda = torch.backends.cuda
    backends = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, cuda.flash_sdp_enabled()
    anomaly = torch.is_anomaly_enabled()
    return backends, torch.empty(0).device, torch.is_autocast_cache_enabled(), sys.stdout, id(warnings.filters), anomaly


LOCK = threading.Lock()


@contextmanager
def locked(lock):
    assert lock.acquire(timeout=5)  # Fails rather than hangs.
    try:
        yield
    finally:
        lock.release()


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.backends.cudnn.flags(enabled=False),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu", enabled=False, cache_enabled=False),
        lambda: redirect_stdout(io.StringIO()),
        warnings.catch_warnings,
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: locked(LOCK),
    ],
)
def test_a_context_around_a_norm_neither_leaks_nor_blocks(context):
    entered = []

    def forward(self, x):
        entered.append(None)
        with context():
            entered.pop()
            return self.body(x)

    model, batches, before = Net(forward, body=cnn()), pictures().split(8), settings()
    assert nt.recalibrate(model, batches, method="exact").exact
    assert (settings(), entered) == (before, [])
    assert_exact(model, batches)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_ensemble_whose_members_are_forked():
    def forward(self, x):
        return sum(map(torch.jit.wait, [torch.jit.fork(member, x) for member in self.members]))

    model, batches = Net(forward, members=nn.ModuleList([cnn(), cnn()])), pictures().split(8)
    assert nt.recalibrate(model, batches, method="exact").exact
    assert_exact(model, batches)


def test_a_forward_that_writes_to_a_view_of_its_buffer():
    def forward(self, x):
        self.current.copy_(x.mean((0, 2, 3)))
        return self.norm(x * self.history[0].view(3, 1, 1))

    model, x = Net(forward, norm=nn.BatchNorm2d(3)), pictures() + 2
    model.register_buffer("history", torch.zeros(2, 3))
    model.current = model.history[0]
    assert nt.recalibrate(model, [x], method="exact").exact and not model.history.any()
    assert_exact(model, [x])


def test_two_calls_that_overlap_in_threads():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()

    waits = []

    def waiting(arrived, proceed):
        def forward(self, x):
            torch.rand(3)
            arrived.set()
            waits.append(proceed.wait(20))
            return self.body(x)

        return Net(forward, body=cnn())

    a, b, x = waiting(first_in, second_in), waiting(second_in, first_out), pictures(8)
    with unchanged(a), unchanged(b), ThreadPoolExecutor(2) as pool:
        first = pool.submit(nt.drift, a, [x])
        first_in.wait(20)
        with pytest.raises(nt.ModelError, match="another thread"):
            nt.freeze(a)
        second = pool.submit(nt.drift, b, [x])
        first.result()
        first_out.set()
        second.result()
    assert all(waits) and compiled(torch.zeros(())) == 1


def test_a_loader_that_refills_one_buffer():
    model, x, buffer = cnn(), pictures(), torch.empty(8, 3, 12, 12)
    loader = DataLoader(x, 8, collate_fn=lambda items: torch.stack(items, out=buffer))
    assert nt.recalibrate(model, loader, method="exact").exact
    assert_exact(model, [x])


@pytest.mark.skipif(sys.platform != "linux", reason="counts /proc/self/fd")
def test_held_batches_hold_no_file_descriptors():
    model, counts = nn.Sequential(nn.BatchNorm1d(3)), []
    model.register_forward_pre_hook(lambda *_: counts.append(len(list(Path("/proc/self/fd").iterdir()))))
    nt.recalibrate(model, DataLoader(TensorDataset(torch.randn(400, 3)), 4, num_workers=1))
    assert max(counts) < len(list(Path("/proc/self/fd").iterdir())) + 30


@pytest.mark.parametrize(
    "operation", [nt.recalibrate, nt.drift, lambda m, x, memory: nt.swap(m, data=x, memory=memory)]
)
def test_dense_outputs_are_not_kept(operation):
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Conv2d(4, 9, 1), nn.Upsample(scale_factor=4))
    storages, alive = [], []

    def track(module, args, output):
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(output.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in storages))

    model.register_forward_hook(track)
    operation(model, pictures(80).split(2), memory=2**18)
    assert len(alive) > 12 and max(alive) <= 3  # The first check compares three outputs.


def test_a_model_that_shares_a_weight_with_one_in_use_is_refused():
    def batches():
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(nt.recalibrate, b, pictures()).exception())
        yield pictures()

    a, b, errors = cnn(), cnn(), []
    b[0].weight = a[0].weight
    nt.recalibrate(a, batches())
    assert "another thread" in str(errors[0])


@every_operation
def test_a_weight_that_a_closure_clips(operation):
    model = cnn()
    weight = model[0].weight
    before, pointer = weight.clone(), weight.data_ptr()
    model.register_forward_pre_hook(lambda *_: weight.data.clamp_(-0.05, 0.05) is None or None)
    operation(model, pictures().split(8))
    assert torch.equal(weight, before)
    assert weight.data_ptr() == pointer


def test_parameters_keep_their_class_and_attributes_and_serve_as_keys():
    class Scaled(nn.Parameter):
        def effective(self):
            return self * self.scale

    def forward(self, x):
        return self.body(x * self.gain.effective() + self.offsets[self.gain])

    model, batches = Net(forward, body=cnn()), pictures().split(8)
    model.gain = Scaled(torch.ones(1))
    model.gain.scale, model.offsets = 3.0, {model.gain: 2.0}
    assert nt.recalibrate(model, batches, method="exact").exact
    assert_exact(model, batches)


def test_state_in_nested_tuples_arrays_and_callable_helpers():
    class Meter:
        calls = 0

        def __call__(self):
            self.calls += 1

    def forward(self, x):
        self.named.count.add_(1)
        self.nested[0][0].add_(1)
        self.array += 1
        self.meter()
        return self.body(x)

    named = namedtuple("State", "count")(torch.zeros(1))
    model = Net(forward, body=cnn(), named=named, nested=((torch.zeros(1),),), array=np.zeros(1), meter=Meter())
    nt.recalibrate(model, pictures())
    assert (model.named.count, model.nested[0][0], model.array[0], model.meter.calls) == (0, 0, 0, 0)


def test_a_batch_with_slots_is_copied():
    class Holder:
        __slots__ = ("x",)

    batch, x = Holder(), pictures()
    batch.x = x.clone()
    nt.drift(Net(lambda self, batch: self.body(batch.x.mul_(2)), body=cnn()), [batch])
    assert torch.equal(batch.x, x)


def test_sets_and_namespaces_in_a_batch_are_copied_and_keys_keep_their_identity():
    def forward(model, batch):
        batch["tags"].add("seen")
        batch["meta"].log.append(batch["meta"].scale)
        batch["meta"].scale *= 2
        return heads[batch["task"]](batch["x"] * batch["meta"].scale)

    model, task, x = cnn(), type("Task", (), {})(), pictures()
    heads, batch = {task: model}, {"x": x, "tags": {"new"}, "meta": SimpleNamespace(scale=1, log=[]), "task": task}
    assert nt.recalibrate(model, [batch], forward=forward, method="exact").exact
    assert (batch["tags"], batch["meta"]) == ({"new"}, SimpleNamespace(scale=1, log=[]))
    assert_exact(model, [2 * x])


def test_a_feature_extractor_keeps_its_training_graph():
    network = Net(lambda self, x: F.dropout(self.body(x), 0.5, self.training), body=cnn())
    model, x = create_feature_extractor(network, ["dropout"]).train(), pictures()
    nt.drift(model, x)
    assert (model(x)["dropout"] == 0).any()


def test_drift_compares_only_as_many_batches_as_fit(monkeypatch):
    monkeypatch.setattr("normtools.engine.engine._ALWAYS_KEPT", 1)
    x = pictures(200)
    assert nt.drift(cnn(), iter(x.split(8)), memory=4 * x[:32].nbytes).batch_agreement.samples == 32


def test_a_models_own_python_generators():
    def forward(self, x):
        return self.norm(x + self.seeded.random() + 0 * self.system.random())

    model = Net(forward, norm=nn.BatchNorm2d(3))
    model.seeded, model.system = random.Random(0), random.SystemRandom()
    nt.recalibrate(model, pictures())
    assert model.seeded.random() == random.Random(0).random()


def test_what_a_swap_holds_out_fits_the_budget(monkeypatch):
    monkeypatch.setattr("normtools.engine.engine._ALWAYS_KEPT", 1)
    x = pictures(400)
    assert 0 < nt.swap(cnn(), groups=1, data=x.split(8), memory=4 * x[:36].nbytes).agreement.samples <= 44


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("operation", [nt.recalibrate, nt.drift, lambda model, data: nt.swap(model, data=data)])
def test_no_batch_waits_for_the_garbage_collector(operation, fails):
    def batches():
        yield from pictures(64, 13).split(8)
        if fails:
            raise OSError

    model = cnn()
    gc.disable()
    try:
        with suppress(OSError):
            operation(model, batches())
        alive = [t for t in gc.get_objects(0) if type(t) is torch.Tensor and t.shape[1:] == (3, 13, 13)]
    finally:
        gc.enable()
    assert len(alive) <= 2  # A swap keeps its examples.
