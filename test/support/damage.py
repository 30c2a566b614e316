"""Seeded damage to files and messages, and the property that every parser must have under it."""

import copy
import os
import random
import re
import time
import tracemalloc
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from jsk_dl_perception import DetectorError
from support.machine import peak_memory

# JSK_DL_TEST_ROUNDS=50 runs fifty times as many seeds.
SCALE = int(os.environ.get("JSK_DL_TEST_ROUNDS", "1"))
NUMBERS = [b"0", b"-1", b"1", b"2", b"3", b"7", b"0.5", b"255", b"4096", b"65536", b"2147483647", b"-2147483648"]
NUMBERS += [b"1e30", b"1e400", b"nan", b"9" * 5000, b"", "²".encode()]
SYNTAX = [
    b"[",
    b"]",
    b"{",
    b"}",
    b":",
    b"=",
    b",",
    b"\n",
    b'"',
    b"'",
    b"\\",
    b"#",
    b"\0",
    b"\xff",
    b"*a",
    b"&a ",
    b"- ",
]
SYNTAX += [b"[" * 2000, b"a{" * 2000, b'"\\U99999999"', b"!!python/object:os.system "]
VALUES = [None, True, -1, 0, 1, 2.5, 4096, 10**9, 10**400, float("nan"), float("inf"), "", "x", "\0", "/", [], [[]], {}]
VALUES += [[0, 0], [-1, 5], [10**6, 10**6], {"a": 1}]


def damaged_bytes(data, seed):
    rng = random.Random(seed)
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and tables lie at the two ends.
        at = rng.choice([rng.randrange(len(data) + 1), rng.randrange(200), max(0, len(data) - rng.randrange(200))])
        size = rng.choice([1, 1, 1, 2, 4, 50])
        changes = [rng.randbytes(size), b"\xff" * size, bytes(size), b"", data[at : at + size] * 2]
        if rng.random() < 0.1:
            del data[at:]
        else:
            data[at : at + size] = rng.choice(changes)
    return bytes(data)


def damaged_text(data, seed):
    rng = random.Random(seed)
    tokens = re.findall(rb"[\w.]+|[^\w.]", data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        numbers = [index for index, token in enumerate(tokens) if token[:1].isdigit()]
        at = rng.randrange(len(tokens))
        how = rng.randrange(7)
        if how < 3 and numbers:
            tokens[rng.choice(numbers)] = rng.choice(NUMBERS)
        elif how < 5:
            tokens[at] = rng.choice([rng.choice(SYNTAX), rng.choice(tokens)])
        elif how == 5:
            tokens[at : at + rng.choice([1, 9, 9999])] = [b""]
        else:
            tokens[at:at] = tokens[at : at + rng.choice([4, 30, 99])] * rng.choice([1, 20])
    return b"".join(tokens)


def damaged_fields(fields, seed):
    """A copy of nested dicts and lists in which one value is another, or is gone."""
    rng = random.Random(seed)
    fields = copy.deepcopy(fields)

    def places(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            yield parent, key
            if isinstance(parent[key], dict | list):
                yield from places(parent[key])

    parent, key = rng.choice(list(places(fields)))
    parent[key] = rng.choice(VALUES)
    if rng.random() < 0.15:
        del parent[key]
    return fields


def assert_withstands(read, seeds, mebibytes=64):
    """`read(seed)` returns, or raises the package's own error. Both must happen, or the damage proves nothing.

    Memory is what Python and NumPy ask for, or the growth of the process's peak if that is more. The limit on
    processor time only tells a parser that has run away.
    """
    outcomes = Counter()
    worst = (0, 0)
    ours = psutil.Process()
    tracemalloc.start()
    try:
        for seed in range(seeds * SCALE):
            tracemalloc.reset_peak()
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
            began = time.process_time()
            held = tracemalloc.get_traced_memory()[0]
            resident = peak_memory(ours)
            try:
                read(seed)
                outcomes["read"] += 1
            except DetectorError:
                outcomes["refused"] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed} gave {type(error).__name__}") from error
            taken = max(tracemalloc.get_traced_memory()[1] - held, peak_memory(ours) - resident)
            cost = time.process_time() - began, taken / 2**20
            assert cost[0] < 20 and cost[1] < mebibytes, f"seed {seed} took {cost[0]:.1f} s and {cost[1]:.0f} MiB"
            worst = tuple(map(max, worst, cost))
    finally:
        tracemalloc.stop()
    print(f"measured: {dict(outcomes)}; at most {worst[0]:.2f} s and {worst[1]:.1f} MiB")
    assert len(outcomes) == 2
