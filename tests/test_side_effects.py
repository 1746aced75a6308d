"""Nothing else changes: not the user's batches, the rest of the model, or the process."""

import copy
import gc
import io
import queue
import random
import sys
import threading
import warnings
import weakref
from collections import UserDict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from normtools.engine.plan import Plan
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.feature_extraction import create_feature_extractor

import normtools as nt
from normtools.data.batches import Batch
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
    assert nt.recalibrate(model, x).exact
    assert model.noisy and model.training
    assert_exact(model, [x])


def settings():
    cuda = torch.backends.cuda
    backends = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, cuda.flash_sdp_enabled()
    anomaly = torch.is_anomaly_enabled()
    return backends, torch.empty(0).device, torch.is_autocast_cache_enabled(), sys.stdout, id(warnings.filters), anomaly


LOCK, SEMAPHORE = threading.Lock(), threading.Semaphore()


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
        lambda: locked(SEMAPHORE),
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
    assert nt.recalibrate(model, batches).exact
    assert (settings(), entered) == (before, [])
    assert_exact(model, batches)


class Flags:
    scale = 1


LOCAL, CONFIG, SCALE = threading.local(), {"scale": 1}, 1
LOCAL.scale = 1


def by_class(value):
    before, Flags.scale = Flags.scale, value
    return before


def by_thread(value):
    before, LOCAL.scale = LOCAL.scale, value
    return before


def by_key(value):
    before, CONFIG["scale"] = CONFIG["scale"], value
    return before


def by_global(value):
    global SCALE
    before, SCALE = SCALE, value
    return before


UNSET, NESTED = threading.local(), SimpleNamespace(model=SimpleNamespace(backbone=SimpleNamespace(scale=1)))


def by_default(value):
    before, UNSET.scale = getattr(UNSET, "scale", 1), value
    return before


def by_nesting(value):
    before, NESTED.model.backbone.scale = NESTED.model.backbone.scale, value
    return before


def by_backend(value):
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, value == 1
    return 1 if before else 3


def by_lock(value):
    assert LOCK.acquire(timeout=5) if value == 3 else LOCK.release() is None
    return 1


@pytest.mark.parametrize("operation", [nt.recalibrate, nt.drift])
@pytest.mark.parametrize(
    "switch", [by_class, by_thread, by_key, by_global, by_default, by_nesting, by_backend, by_lock]
)
def test_what_a_forward_sets_and_puts_back_without_finally(switch, operation):
    def forward(self, x):
        before = switch(3)
        y = self.body(x * before)
        switch(before)
        return y

    model, batches = Net(forward, body=cnn()), pictures().split(8)
    vars(UNSET).clear()
    report = operation(model, batches)
    assert {Flags.scale, LOCAL.scale, CONFIG["scale"], SCALE, NESTED.model.backbone.scale, *vars(UNSET).values()} == {1}
    assert torch.backends.cudnn.enabled and not LOCK.locked()
    if operation is nt.recalibrate:
        assert report.exact
        assert_exact(model, batches)


def test_objects_that_a_forward_builds_are_not_touched_half_built():
    class Proxy:
        __slots__ = ("inner",)

        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert nt.recalibrate(Net(lambda self, x: self.body(Proxy(x).clone()), body=cnn()), pictures().split(8)).exact


def test_generated_code_that_has_no_hash():
    def forward(self, x):
        return self.body(x)

    forward.__code__ = forward.__code__.replace(co_consts=(*forward.__code__.co_consts, {}))  # As a compiler makes it.
    assert nt.recalibrate(Net(forward, body=cnn()), pictures().split(8)).passes == 1


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_ensemble_whose_members_are_forked():
    def forward(self, x):
        return sum(map(torch.jit.wait, [torch.jit.fork(member, x) for member in self.members]))

    model, batches = Net(forward, members=nn.ModuleList([cnn(), cnn()])), pictures().split(8)
    assert nt.recalibrate(model, batches).exact
    assert_exact(model, batches)


def test_a_lock_that_the_caller_holds_costs_nothing():
    model = Net(lambda self, x: self.body(x), body=cnn())
    model.lock = threading.Lock()
    with model.lock:
        assert nt.recalibrate(model, pictures().split(8)).passes == 1


def test_a_forward_that_writes_to_a_view_of_its_buffer():
    def forward(self, x):
        self.current.copy_(x.mean((0, 2, 3)))
        return self.norm(x * self.history[0].view(3, 1, 1))

    model, x = Net(forward, norm=nn.BatchNorm2d(3)), pictures() + 2
    model.register_buffer("history", torch.zeros(2, 3))
    model.current = model.history[0]
    assert nt.recalibrate(model, [x]).exact and not model.history.any()
    assert_exact(model, [x])


def test_state_that_only_later_batches_change_costs_nothing():
    def forward(self, x):
        meter.last = len(x)
        return self.body(x)

    meter = SimpleNamespace(last=8)
    assert nt.recalibrate(Net(forward, body=cnn()), pictures(20).split(8)).passes == 1


def test_a_lock_that_another_thread_holds_for_a_moment_costs_nothing():
    def forward(self, x):
        self.lock.acquire()
        threading.Timer(0.01, self.lock.release).start()
        return self.body(x)

    model = Net(forward, body=cnn())
    model.lock = threading.Lock()
    assert nt.recalibrate(model, pictures(16).split(8)).passes == 1


def test_a_counter_on_a_class_costs_nothing():
    class Calls:
        count = 0

    entered = []

    def forward(self, x):
        Calls.count += bool(entered)
        entered.append(None)
        return self.body(x)

    assert nt.recalibrate(Net(forward, body=cnn()), pictures().split(8)).passes == 1


def test_a_lock_that_is_not_held_across_a_norm_costs_nothing():
    def forward(self, x):
        with LOCK:
            x = x + 1
        return self.body(x)

    assert nt.recalibrate(Net(forward, body=cnn()), pictures().split(8)).passes == 1


def test_two_calls_that_overlap_in_threads():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()

    def waiting(arrived, proceed):
        def forward(self, x):
            torch.rand(3)
            arrived.set()
            assert proceed.wait(20)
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
    assert compiled(torch.zeros(())) == 1


def test_a_loader_that_refills_one_buffer():
    model, x, buffer = cnn(), pictures(), torch.empty(8, 3, 12, 12)
    assert nt.recalibrate(model, DataLoader(x, 8, collate_fn=lambda items: torch.stack(items, out=buffer))).exact
    assert_exact(model, [x])


@pytest.mark.skipif(sys.platform != "linux", reason="counts /proc/self/fd")
def test_held_batches_hold_no_file_descriptors():
    model, counts = nn.Sequential(nn.BatchNorm1d(3)), []
    model.register_forward_pre_hook(lambda *_: counts.append(len(list(Path("/proc/self/fd").iterdir()))))
    nt.recalibrate(model, DataLoader(TensorDataset(torch.randn(400, 3)), 4, num_workers=1))
    assert max(counts) < len(list(Path("/proc/self/fd").iterdir())) + 30


@pytest.mark.parametrize("operation", [nt.recalibrate, nt.drift, lambda *args: nt.swap(args[0], data=args[1])])
def test_dense_outputs_are_not_kept(operation):
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Conv2d(4, 9, 1), nn.Upsample(scale_factor=4))
    storages, alive = [], []

    def track(module, args, output):
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(output.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in storages))

    model.register_forward_hook(track)
    operation(model, pictures(80).split(2))
    assert max(alive) <= 2


def test_dense_outputs_count_against_the_budget():
    def waves(scale):
        model = nn.Sequential(nn.BatchNorm2d(3), nn.Upsample(scale_factor=scale))
        return nt.recalibrate(model, pictures(64).split(8), memory=2**21).waves

    assert waves(1) == 1 < waves(12)


@pytest.mark.filterwarnings("ignore::normtools.NormToolsWarning")
def test_dense_scores_leave_less_for_a_wave_and_do_not_depend_on_the_budget(monkeypatch):
    def noting(plan, size):
        kept.append(besides(plan, size))
        return kept[-1]

    kept, besides, x = [], Plan._kept_besides, pictures(48, 40)
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 21, 1))
    monkeypatch.setattr(Plan, "_kept_besides", noting)
    small, large = (nt.recalibrate(copy.deepcopy(model), x, keep="auto", memory=memory) for memory in (2**26, 2**32))
    assert small.validation.trials == large.validation.trials
    assert max(kept) > 4 * x.nbytes


def test_dense_labels_count_against_the_budget():
    def waves(labels):
        return nt.recalibrate(cnn(), list(zip(pictures(64).split(8), labels.split(8), strict=True)), memory=2**22).waves

    assert waves(torch.zeros(64)) == 1 < waves(torch.zeros(64, 100, 100, dtype=torch.long))


def test_what_a_swap_holds_out_fits_the_budget_and_leaves_less_for_a_wave(monkeypatch):
    def noting(plan, size):
        kept.append(besides(plan, size))
        return kept[-1]

    kept, besides, x = [], Plan._kept_besides, pictures(400)
    for module in ("engine", "plan"):
        monkeypatch.setattr(f"normtools.engine.{module}.ALWAYS_KEPT", 1)
    monkeypatch.setattr(Plan, "_kept_besides", noting)
    report = nt.swap(cnn(), groups=1, data=x.split(8), memory=4 * x[:36].nbytes)
    assert report.agreement.samples == 32
    assert max(kept) > x[:36].nbytes  # The sample alone is no larger than that.


def test_a_lock_that_only_later_batches_take():
    lock = threading.Lock()

    def forward(self, x):
        with locked(lock) if x.shape[-1] > 12 else nullcontext():
            return self.body(x)

    assert nt.recalibrate(Net(forward, body=cnn()), [pictures(), pictures(8, 14), pictures(8, 14)]).exact


def test_a_helpers_lock_that_only_later_batches_take():
    def forward(self, x):
        blocked.append(self.helper.lock.locked())
        with locked(self.helper.lock) if x.shape[-1] > 12 else nullcontext():
            return self.body(x)

    model, blocked = Net(forward, body=cnn(), helper=SimpleNamespace(lock=threading.Lock())), []
    assert nt.recalibrate(model, [pictures(), pictures(8, 14), pictures(8, 14)]).exact
    assert not any(blocked)


def test_a_forward_that_borrows_from_a_pool_never_waits():
    def forward(self, x):
        starved.append(self.pool.empty())
        item = self.pool.get_nowait()
        try:
            return self.body(x)
        finally:
            self.pool.put(item)

    model, starved = Net(forward, body=cnn(), pool=queue.Queue()), []
    model.pool.put(0)
    model.pool.put(1)
    assert nt.recalibrate(model, pictures().split(8)).exact
    assert (any(starved), model.pool.qsize()) == (False, 2)


def test_a_model_that_shares_a_weight_with_one_in_use_is_refused():
    def batches():
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(nt.recalibrate, b, pictures()).exception())
        yield pictures()

    a, b, errors = cnn(), cnn(), []
    b[0].weight = a[0].weight
    nt.recalibrate(a, batches())
    assert "another thread" in str(errors[0])


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "operation",
    [
        nt.recalibrate,
        nt.drift,
        lambda model, data: nt.recalibrate(model, data, keep="auto"),
        lambda model, data: nt.swap(model, groups=1, data=data),
    ],
)
def test_no_batch_waits_for_the_garbage_collector(operation, fails, monkeypatch):
    def noting(batch, *args, **kwargs):
        make(batch, *args, **kwargs)
        alive.add(batch)

    def batches():
        yield from pictures(64).split(8)
        if fails:
            raise OSError

    alive, make, model = weakref.WeakSet(), Batch.__init__, cnn()
    monkeypatch.setattr(Batch, "__init__", noting)
    gc.disable()
    try:
        with suppress(OSError):
            operation(model, batches())
        assert len(alive) <= 2  # A swap keeps its examples.
    finally:
        gc.enable()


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
    assert nt.recalibrate(model, batches).exact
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
    assert nt.recalibrate(model, [batch], forward=forward).exact
    assert (batch["tags"], batch["meta"]) == ({"new"}, SimpleNamespace(scale=1, log=[]))
    assert_exact(model, [2 * x])


def test_a_feature_extractor_keeps_its_training_graph():
    network = Net(lambda self, x: F.dropout(self.body(x), 0.5, self.training), body=cnn())
    model, x = create_feature_extractor(network, ["dropout"]).train(), pictures()
    nt.drift(model, x)
    assert (model(x)["dropout"] == 0).any()


def test_a_wave_is_let_go_before_the_next_is_read(monkeypatch):
    def taking(plan, *arguments):
        alive.append(sum(batch() is not None for batch in seen))
        taken = take(plan, *arguments)
        seen.extend(map(weakref.ref, taken))
        return taken

    take, seen, alive = Plan._take, [], []
    monkeypatch.setattr(Plan, "_take", taking)
    waves = nt.recalibrate(cnn(), pictures(400).split(4), memory=2**22, keep=1).waves
    assert len(seen) / waves > 20 and waves > 1
    assert max(alive) <= 1  # The first batch of all.


def test_what_attention_holds_is_allowed_for_whichever_lengths_come_first():
    def forward(self, x):
        scores = x.mT @ x
        return self.norm(x) + scores.mean(1, keepdim=True)

    batches = [torch.randn(2, 3, length) for length in range(10, 200, 10)]
    model = Net(forward, norm=nn.BatchNorm1d(3))
    rising, falling = (nt.recalibrate(model, data, memory=2**21).waves for data in (batches, batches[::-1]))
    assert rising > 1 and falling > 1


def test_drift_compares_only_as_many_batches_as_fit(monkeypatch):
    monkeypatch.setattr("normtools.engine.engine.ALWAYS_KEPT", 1)
    x = pictures(200)
    assert nt.drift(cnn(), x.split(8), memory=4 * x[:36].nbytes).batch_agreement.samples == 32


def test_a_models_own_python_generators():
    def forward(self, x):
        return self.norm(x + self.seeded.random() + 0 * self.system.random())

    model = Net(forward, norm=nn.BatchNorm2d(3))
    model.seeded, model.system = random.Random(0), random.SystemRandom()
    nt.recalibrate(model, pictures())
    assert model.seeded.random() == random.Random(0).random()


def test_images_that_the_model_resizes_cost_what_they_become():
    def waves(first):
        batches = [pictures(4, first), *pictures(200, 6).split(4)]
        return nt.recalibrate(nn.Sequential(nn.Upsample(32), cnn()), batches, memory=2**24).waves

    assert waves(40) >= waves(6) > 1


def test_a_small_first_image_that_the_model_resizes_does_not_make_the_others_dear():
    batches = [pictures(1, 2), *pictures(40, 32).split(4)]
    assert nt.recalibrate(nn.Sequential(nn.Upsample(32), cnn()), batches, memory=2**24).waves == 1


def test_a_cost_for_each_forward_counts_when_later_batches_are_smaller():
    def forward(self, x):
        prototypes = torch.ones(2**16, 4)
        return self.norm(x) @ prototypes[:3].T

    batches = [torch.randn(256, 4), *torch.randn(80, 4).split(2)]
    assert nt.recalibrate(Net(forward, norm=nn.BatchNorm1d(4)), batches, memory=2**24).waves >= 3


def test_texts_cost_by_their_length():
    def forward(model, texts):
        return model(torch.arange(float(len(texts[0]))).repeat(len(texts), 64, 1))

    def waves(lengths):
        batches = [["a" * length] * 4 for length in lengths]
        return nt.recalibrate(nn.BatchNorm1d(64), batches, forward=forward, memory=2**22).waves

    assert waves([4] * 10) == 1 < waves([4, *[1000] * 9])
