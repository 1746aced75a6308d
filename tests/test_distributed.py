"""Two real gloo processes on loopback. They run this file as a script."""

import copy
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import normtools as nt
from generated import ANY, SHARING, Generated, as_loader, generated_batches
from oracle import error
from support import assert_exact, assert_statistics, cnn, pictures, received, unchanged, write_images

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def share(x, rank, cut):
    return list((x[:cut], x[cut:])[rank].split(6)) if len((x[:cut], x[cut:])[rank]) else []


def unequal_shards(rank, cut=31, **options):
    model, x = cnn(), pictures()
    report = nt.recalibrate(model, share(x, rank, cut), method="exact", distributed=True, **options)
    assert (report.exact, report.samples, report.ranks) == (True, 40, 2)
    assert_exact(model, [x])


def empty_shard(rank):
    unequal_shards(rank, cut=0)
    unequal_shards(rank, cut=40)


def one_rank_short_of_memory(rank):
    unequal_shards(rank, memory=1 if rank else None)


def assert_ranks_agree(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def streaming_merges_the_ranks(rank):
    model, x = cnn(), pictures(400)
    own = share(x, rank, 130)
    report = nt.recalibrate(model, own, keep=0, distributed=True, memory=2**19 if rank else None)
    assert (report.method, report.samples, report.layers[2].values_per_channel) == ("streaming", 400, 400)
    assert_ranks_agree(model)
    assert_statistics(model[1], received(model, [x])["1"])
    assert error(model.eval(), [x]) < 0.2  # The worst channel. A single process gets 0.06 to 0.08 in such steps.


def the_default_decides_alike_on_all_ranks(rank):
    for cut in (0, 30):
        model, x = cnn(), pictures(100) * 4 + 5
        reports = [None, None]
        dist.all_gather_object(reports, nt.recalibrate(model, share(x, rank, cut), distributed=True).to_dict())
        assert reports[0] == reports[1] and reports[0]["changed"]
        assert_ranks_agree(model)


def ddp_with_sync_batch_norm(rank):
    model, x = cnn(), pictures()
    wrapped = nn.parallel.DistributedDataParallel(model)
    nt.sync(model)
    nt.recalibrate(wrapped, share(x, rank, 9), method="exact", distributed=True)
    assert_exact(model, [x])


def batchwise_methods(rank):
    for method in ("pooled", "average"):
        model, x = cnn(), pictures(36)
        alone = copy.deepcopy(model)
        nt.recalibrate(model, share(x, rank, 12), method=method, distributed=True)
        nt.recalibrate(alone, x.split(6), method=method)
        torch.testing.assert_close(model.state_dict(), alone.state_dict())


def validation(rank):
    model, x, y = cnn(), pictures(), torch.randint(4, (40,))
    alone = nt.recalibrate(copy.deepcopy(model), x, validate=[(x, y)])
    report = nt.recalibrate(model, share(x, rank, 9), validate=[(x[rank::2], y[rank::2])], distributed=True)
    # The guard's shares depend a little on the steps that the samples come in.
    split, whole = ([(t.keep, t.score) for t in r.validation.trials if not t.guard] for r in (report, alone))
    assert split == whole and report.validation.samples == 40
    assert_ranks_agree(model)


def generated_models(rank):
    for seed in range(4):
        torch.manual_seed(seed)
        model, batches = Generated(seed, SHARING if seed % 2 else ANY).eval(), generated_batches(seed)
        memory = 1 if rank and seed % 3 == 0 else None
        method = "exact" if seed % 2 else "auto"
        report = nt.recalibrate(
            model, as_loader(batches[rank::2], seed), method=method, keep=0, memory=memory, distributed=True
        )
        assert report.exact or method == "auto"
        assert not report.exact or error(model, batches) < 1e-4
        assert_ranks_agree(model)


def fsdp_is_refused_untouched(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, x, mesh = cnn(), pictures(8), init_device_mesh("cpu", (2,))
    plain = copy.deepcopy(model)
    fully_shard(model[3], mesh=mesh)
    fully_shard(model, mesh=mesh)
    for operation in (
        lambda: nt.recalibrate(model, [x], distributed=True),
        lambda: nt.drift(model, [x]),
        lambda: nt.inspect(model, example=x),
        lambda: nt.freeze(model),
    ):
        with pytest.raises(nt.ModelError, match="FSDP"):
            operation()
    if not hasattr(torch.cpu.Stream, "record_event"):  # This torch cannot run a sharded model on a CPU.
        return
    for each in (model, plain):
        with torch.no_grad():
            each(x)  # This leaves the root's parameters gathered, as plain tensors.
    with pytest.raises(nt.ModelError, match="FSDP"):
        nt.freeze(model[:2])
    for each in (model, plain):
        each(x).square().mean().backward()
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), plain[0].weight.grad)


def one_failure_rolls_all_back(rank):
    def loader(x):
        yield x
        if rank:
            raise OSError("disk gone")

    def explode(module, args):
        if rank:
            raise KeyboardInterrupt

    model, x = cnn(), pictures()
    attempts = [
        (OSError, {"data": loader(x)}),
        (nt.DataError, {"data": [x / (1 - rank) * 0 + x]}),
        (nt.ArgumentError, {"data": [x], "layers": "nothing" if rank else None}),
        (ZeroDivisionError, {"data": [x, x], "forward": lambda m, batch: m(batch) * (1 / (1 - rank))}),
        (KeyboardInterrupt, {"data": [x]}),
    ]
    for expected, options in attempts:
        if expected is KeyboardInterrupt:
            model[9].register_forward_pre_hook(explode)
        with unchanged(model), pytest.raises(expected if rank else nt.DistributedError):
            nt.recalibrate(model, distributed=True, **options)


def ranks_agree_on_enough_samples(rank):
    x = torch.randn(30000, 32)
    own = (x[:20000], x[20000:] + 3)[rank]
    layer, loader = nn.BatchNorm1d(32), torch.utils.data.DataLoader(own, 50, shuffle=True)
    report = nt.recalibrate(layer, loader, keep=0, max_samples="auto", distributed=True)
    assert 2500 < report.samples < 5000 and report.sampling_error == pytest.approx(0.02, rel=0.2)
    assert float(layer.running_mean.mean()) == pytest.approx(1, abs=0.02)  # Each rank gave its share.
    alone = nt.recalibrate(layer, [] if rank else loader, keep=0, max_samples="auto", distributed=True)
    assert alone.sampling_error == pytest.approx(0.02, rel=0.2) and "stopped early" in " ".join(alone.notes)
    with unchanged(layer), pytest.raises(nt.NormToolsError, match="random order"):
        nt.recalibrate(layer, [x] if rank else loader, keep=0, max_samples="auto", distributed=True)


def a_folder_for_each_rank(rank):
    with tempfile.TemporaryDirectory() as folder:
        for file in sorted(write_images(Path(folder), 20).glob("*.png"))[rank:4:2]:
            file.write_bytes(b"")
        model = cnn()
        data = nt.images(folder, model, input_size=12, mean=0.5, std=0.25, lazy=True)
        with pytest.warns(nt.NormToolsWarning, match="unreadable"):
            report = nt.recalibrate(model, data, distributed=True)
    assert report.samples == 36 and "Skipped 2 unreadable" in " ".join(report.notes)


def monitor_under_ddp(rank):
    model, twin, batches = (torch.manual_seed(0) and cnn()), (torch.manual_seed(0) and cnn()), pictures(96).split(8)
    for each in (twin, model):
        wrapped = nn.parallel.DistributedDataParallel(each)
        with nt.monitor(wrapped, guard=True) if each is model else nullcontext() as monitor:
            for x in batches[rank::2]:
                wrapped(x + 3 * rank).sum().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    # DDP overwrites rank 1's statistics before each step, which must not be taken for a batch's doing.
    with nt.monitor(twin) as alone:
        for x in batches[rank::2]:
            twin(x + 3 * rank)
    assert monitor.report().layers[0].variation == pytest.approx(alone.report().layers[0].variation, rel=1e-3)


def as_under_torchrun(rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    # The process group exists already, so the address is never used.
    place |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.chdir(sys.argv[1])


def lightning_trainer(rank):
    import test_lightning as on
    from normtools.integrations.lightning import MonitorCallback, RecalibrateCallback

    as_under_torchrun(rank)
    model, x, callback = on.Validating(), pictures(48), RecalibrateCallback(when="validation", method="exact")
    averaging = [on.moving_average(decay=0.7)] if on.HAS_AVERAGING else []
    callbacks = [callback, *averaging, monitor := MonitorCallback(guard=True)]
    options = {"strategy": "ddp", "devices": 2, "num_sanity_val_steps": 0}
    on.fit(model, callbacks, on.loader(x, shuffle=True), on.loader(x[:16]), **options).save_checkpoint("last.ckpt")
    assert (callback.report.ranks, callback.report.samples, monitor.report.steps) == (2, 48, 6)
    for net in (*model.seen, model.net, nt.load("last.ckpt", factory=cnn, weights="state_dict")):
        on.assert_right(net, x)


def transformers_trainer(rank):
    import test_trainer as on
    from normtools.integrations.transformers import MonitorCallback, RecalibrateCallback

    as_under_torchrun(rank)
    model, x, callback = on.resnet(), pictures(50, 32), RecalibrateCallback(when="validation", method="exact")
    on.train(model, on.rows(x), [callback, monitor := MonitorCallback()], save_strategy="steps", save_steps=2)
    assert (callback.report.ranks, callback.report.samples, monitor.report.steps) == (2, 50, 5)
    for each in (model, type(model).from_pretrained("checkpoint-2")):
        on.assert_right(each, x)


SCENARIOS = [
    unequal_shards, empty_shard, one_rank_short_of_memory, ddp_with_sync_batch_norm, streaming_merges_the_ranks,
    the_default_decides_alike_on_all_ranks,
    batchwise_methods, validation, generated_models, fsdp_is_refused_untouched, one_failure_rolls_all_back,
    ranks_agree_on_enough_samples, a_folder_for_each_rank, monitor_under_ddp, lightning_trainer, transformers_trainer,
]  # fmt: skip


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, __file__, folder], env=os.environ | LOOPBACK, check=True)
    return [(folder / f"{rank}.log").read_text() for rank in range(2)]


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_both_ranks(name, logs):
    for log in logs:
        assert f"passed {name}" in log, "\n".join(logs)


@pytest.mark.filterwarnings("ignore:skipped")
def test_the_cli_under_torchrun_shards_the_files_and_writes_once(saved, run):
    Path("photos/a/000.png").unlink()
    Path("photos/a/bad.png").touch()
    Path("photos/a/bad2.png").touch()
    line = "recalibrate model.safetensors --data photos --method exact --json -o"
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [sys.executable, *f"{launcher} -m normtools_cli {line} two.safetensors".split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, env=os.environ | LOOPBACK)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["samples"], report["ranks"]) == (23, 2)
    assert "Skipped 2 unreadable images" in " ".join(report["notes"])
    run(f"{line} one.safetensors")
    torch.testing.assert_close(load_file("two.safetensors"), load_file("one.safetensors"), rtol=1e-3, atol=1e-5)


def run_rank(rank, folder):
    sys.stdout = sys.stderr = (folder / f"{rank}.log").open("w", buffering=1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=60), 2, rank)
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        scenario(rank)
        print("passed", scenario.__name__)
    dist.destroy_process_group()


if __name__ == "__main__":
    # The imports take longer than the scenarios, so the ranks are forked after them.
    for name in ("test_lightning", "test_trainer", "torch.distributed.fsdp", "normtools.integrations.transformers"):
        importlib.import_module(name)
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(150)
        process.kill()
