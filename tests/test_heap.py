"""Each case runs in a fresh process, since the CLI's tests tune the allocator of this one."""

import json
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is reused")

PRELUDE = """
import ctypes, json
libc = ctypes.CDLL(None)
libc.sbrk.restype = libc.malloc.restype = ctypes.c_void_p

def on_heap(address):
    return address < libc.sbrk(0)

def large_block_on_heap():
    address = libc.malloc(2**28)
    found = on_heap(address)
    libc.free(ctypes.c_void_p(address))
    return found
"""


def printed(code):
    done = subprocess.run([sys.executable, "-c", PRELUDE + code], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def test_a_reserve_grows_stays_within_the_budget_and_ends():
    found = printed("""
from normtools.engine.heap import Heap
found = []
for budget in (2**30, 2**27):
    heap = Heap(budget)
    for size in (2**26, 2**29, 2**26):
        heap.reserve(size)
        found.append(large_block_on_heap())
    heap.close()
    heap.close()
    found.append(large_block_on_heap())
print(json.dumps(found))
""")
    assert found == [False, True, True, False] + [False] * 4


def test_large_activations_use_the_heap_and_it_is_given_back_even_after_an_error():
    found = printed("""
import torch, normtools as nt
from normtools.engine.heap import Heap

class Broken(Exception):
    pass

def note(module, args, output):
    if len(output) == 8:  # A whole batch, of 32 MiB: too large for glibc to put on its heap by itself.
        seen.append(on_heap(output.data_ptr()))
        if fail:
            raise Broken

model = torch.nn.Sequential(torch.nn.Conv2d(1, 16, 1), torch.nn.BatchNorm2d(16))
model[0].register_forward_hook(note)
close, found = Heap.close, []
Heap.close = lambda heap: (close(heap), seen.append("closed"))
for fail in (False, True):
    seen = []
    try:
        nt.recalibrate(model, list(torch.randn(16, 1, 256, 256).split(8)))
    except Broken:
        seen.append("raised")
    found.append(seen)
print(json.dumps(found))
""")
    assert found[0][-3:] == [True, True, "closed"]
    assert found[1][-2:] == ["closed", "raised"]


def test_holes_are_given_back_once_they_pass_the_budget():
    found = printed("""
import psutil
from normtools.engine.heap import Heap
found = []
for budget in (2**30, 2**26):
    heap = Heap(budget)
    blocks = [libc.malloc(2**16) for _ in range(2**11)]
    for block in blocks:
        ctypes.memset(block, 1, 2**16)
    for block in sorted(blocks)[:-1]:
        libc.free(ctypes.c_void_p(block))
    before = psutil.Process().memory_info().rss
    heap.keep_within_budget()
    found.append(before - psutil.Process().memory_info().rss > 2**26)
    heap.close()
print(json.dumps(found))
""")
    assert found == [False, True]
