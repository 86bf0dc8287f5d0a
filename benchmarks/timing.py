"""Timers."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np


def seconds(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def race(contenders, rounds=5, calls=1):
    """Each contender's cold time, best warm time and result. Rounds interleave them."""
    cold = {name: seconds(function) for name, function in contenders.items()}
    warm = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, function in contenders.items():
            total = sum(seconds(function)[0] for _ in range(calls))
            warm[name] = min(warm[name], total / calls)
    return {name: (cold[name][0], warm[name], cold[name][1]) for name in contenders}


def in_fresh_process(module, *arguments):
    """The JSON that a module prints last, from a process that has compiled nothing."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def in_peer_python(script, **task):
    """The JSON that a script prints last, run by PEER_PYTHON on a file of the task's arrays."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/task.npz", **task)
        path = Path(__file__).with_name(script)
        command = [os.environ["PEER_PYTHON"], path, f"{folder}/task.npz"]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])
