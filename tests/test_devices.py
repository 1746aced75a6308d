"""What differs off the CPU. Where a device is absent, these run on a simulated one."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

import normtools as nt
from normtools.engine import memory
from normtools.engine.communicator import Communicator
from simulated_device import SimulatedDevice, allows_tf32
from support import Net, Whitener, assert_statistics, cnn, outputs, pictures, precision, randomised, received

ACCELERATORS = ["cuda", "mps"]

pytestmark = pytest.mark.filterwarnings("ignore:The outputs do not look like logits")  # They come from a norm.


def masked(model, x, device):
    return nt.recalibrate(model, x.split(8), mask=lambda batch: batch[:, 0] > -1, device=device)


OPERATIONS = {
    "streaming": lambda model, x, device: nt.recalibrate(model, x.double().split(8), keep=0.5, device=device),
    "passes": lambda model, x, device: nt.recalibrate(model, x.split(8), method="exact", memory=1, device=device),
    "ema": lambda model, x, device: nt.recalibrate(model, x.split(8), method="ema", device=device),
    "masked": masked,
    "guarded": lambda model, x, device: nt.recalibrate(model, x, device=device),
    "drift": lambda model, x, device: nt.drift(model, x.split(8), device=device),
    "inspect": lambda model, x, device: nt.inspect(model, example=x, device=device),
    "swap": lambda model, x, device: nt.swap(model, groups=2, data=x.split(10), rebalance=True, device=device),
    "fold": lambda model, x, device: nt.fold(model, x),
}


def assert_same_result(operation, place, device, context):
    model, x = nn.Sequential(*cnn(), randomised(Whitener(4))), pictures()
    twin = copy.deepcopy(model)
    expected = operation(twin, x, None).to_dict()
    with precision(), context:
        actual = operation(model.to(place), x, device).to_dict()
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict(), rtol=2e-3, atol=1e-4)
    for key in ("name", "kind", "axes", "eps"):
        assert [layer.get(key) for layer in actual["layers"]] == [layer.get(key) for layer in expected["layers"]]


@pytest.mark.parametrize("device", ["mps"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_model_on_a_device_without_float64(name, device):
    assert_same_result(OPERATIONS[name], device, None, torch.no_grad())


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_default_device(name):
    with SimulatedDevice() as simulated:

        @contextmanager
        def by_default():
            simulated.default = "cuda"
            yield
            simulated.default = None

        assert_same_result(OPERATIONS[name], "cuda", None, by_default())


@pytest.mark.parametrize("device", ACCELERATORS)
def test_the_command_line(device, saved, run):
    with precision():
        run(f"recalibrate model.safetensors --data photos --device {device} -o there.safetensors")
    run("recalibrate model.safetensors --data photos -o here.safetensors")
    here, there = (nt.load(f"{name}.safetensors").state_dict() for name in ("here", "there"))
    torch.testing.assert_close(there, here, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("device", ["cuda"])
def test_fold_under_tf32(device):
    model = randomised(
        nn.Sequential(
            *(layer for _ in range(12) for layer in (nn.Linear(8, 8, False), nn.BatchNorm1d(8, affine=False)))
        )
    )
    for norm in model[1::2]:
        norm.running_mean.zero_()
    x = torch.randn(16, 8)
    expected = outputs(model, x)
    with precision("tf32", "tf32"):
        report = nt.fold(model.to(device), x)
        assert allows_tf32(torch.backends.cuda.matmul) and torch.backends.cudnn.enabled
    assert report.agreement.relative_error > 1e-3  # More than float32 is allowed.
    torch.testing.assert_close(outputs(model.cpu(), x), expected)


@pytest.mark.parametrize("device", ACCELERATORS)
def test_a_scoring_function_gets_the_model_where_it_was(device):
    model, x = cnn(), pictures()
    report = nt.recalibrate(
        model, x, keep=0, validate=lambda m: -m[:2](x).mean((0, 2, 3)).sub(m[1].bias).norm(), device=device
    )
    assert report.changed


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_other_ways_in_which_cuda_runs_out_of_memory(message):
    def forward(self, x):
        if len(x) > 10:
            raise RuntimeError(message)
        return self.body(x)

    model, x = Net(forward, body=cnn()), pictures()
    report = nt.recalibrate(model, x.split(8), keep=0)
    assert report.samples == 40 and "Memory ran out" in str(report)
    assert_statistics(model.body[1], received(model, x.split(8))["body.1"])


def test_batches_are_kept_within_the_hosts_memory(monkeypatch):
    class Counted:
        readings = 0

        def __iter__(self):
            self.readings += 1
            return iter(x.split(8))

    on_device = memory.free_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda device: on_device(device) if device.type == "cuda" else 2**16)
    monkeypatch.setattr("normtools.engine.engine._ALWAYS_KEPT", 1)
    data, x = Counted(), pictures()
    with SimulatedDevice(free=2**36):
        nt.recalibrate(cnn(), data, keep=0.5, validate=lambda model: 0, method="exact", device="cuda")
    assert data.readings > 1


def test_the_host_does_not_wait_for_the_device_at_each_layer_of_each_step():
    def reads(batches, layers):
        model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers)))
        with SimulatedDevice() as simulated:
            report = nt.recalibrate(model, torch.randn(batches, 32, 4).unbind(), keep=0, device="cuda", memory=2**12)
        assert report.waves >= batches
        return simulated.reads

    assert reads(12, layers=6) - reads(4, layers=6) == reads(12, layers=1) - reads(4, layers=1)


@pytest.mark.parametrize("backend", ["nccl", "undefined"])  # The second, if init_process_group was given none.
def test_nccl_exchanges_on_the_models_device(backend, monkeypatch):
    current = []

    @contextmanager
    def selected(device):
        current.append(device)
        yield
        current.pop()

    communicator = Communicator(False)
    communicator.size, communicator.device = 2, torch.device("cuda", 3)
    monkeypatch.setattr(dist, "get_backend", lambda: backend)
    monkeypatch.setattr(torch.cuda, "device", selected)
    monkeypatch.setattr(dist, "all_gather_object", lambda found, _: found.__setitem__(slice(None), current * 2))
    assert communicator.exchange(None) == [torch.device("cuda", 3)] * 2


def test_a_copy_to_a_gpu_goes_through_a_side_stream_that_the_model_waits_for():
    with SimulatedDevice() as device:
        nt.recalibrate(cnn(), [pictures(8, 32)], method="pooled", device="cuda")
    steps = ["pinned", "copied on side", "main waits for side", "kept for main"]
    assert device.log and device.log == steps * (len(device.log) // 4)


def test_a_copy_to_the_second_gpu_makes_no_context_on_the_first():
    with SimulatedDevice() as device:
        nt.recalibrate(cnn(), [pictures(8, 32)], method="pooled", device="cuda:1")
    assert device.contexts == {torch.device("cuda", 1)}


def test_the_random_numbers_of_an_apple_gpu_go_on_where_they_were(monkeypatch):
    generator, model = torch.Generator().manual_seed(7), cnn()
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    for ours, theirs in [("manual_seed",) * 2, ("get_rng_state", "get_state"), ("set_rng_state", "set_state")]:
        monkeypatch.setattr(torch.mps, ours, getattr(generator, theirs))
    model[2].register_forward_hook(lambda _, __, output: output + 0 * torch.rand((), generator=generator))
    before = generator.get_state()
    nt.recalibrate(model, pictures())
    nt.swap(model, groups=2, data=pictures())
    assert torch.equal(generator.get_state(), before)


@pytest.mark.parametrize(("place", "times"), [("cpu", 1), ("cuda", 0)])
def test_the_memory_of_a_gpu_that_the_model_only_visits_is_given_back(place, times, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with SimulatedDevice():
        nt.recalibrate(cnn().to(place), pictures(), keep=0, device="cuda")
    assert len(emptied) == times
