"""`normtools inspect` against loading the file with safetensors and torch, each as a whole process.

python examples/benchmarks/inspect_speed.py model.safetensors
"""

import os
import statistics
import subprocess
import sys
import time

COMMANDS = {
    "normtools inspect": ["-m", "normtools_cli", "inspect"],
    "load_file": ["-c", "import sys, safetensors.torch; safetensors.torch.load_file(sys.argv[1])"],
}

medians = []
for label, command in COMMANDS.items():
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *command, sys.argv[1]], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - start)
        if status:
            sys.exit(f"{label} failed")
    medians.append(statistics.median(seconds))
    print(f"{label}: {medians[-1]:.3f} s, {usage.ru_maxrss / 1024:.0f} MB")
print(f"{medians[1] / medians[0]:.1f} times faster")
