"""Timers."""

import json
import resource
import subprocess
import sys
import time

import jax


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
