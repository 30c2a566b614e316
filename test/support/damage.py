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
ROUNDS = int(os.environ.get("JSK_DL_TEST_ROUNDS", "1"))
NUMBERS = [
    *(b"0", b"-1", b"1", b"2", b"3", b"7", b"0.5", b"255", b"4096", b"65536", b"2147483647", b"-2147483648"),
    *(b"1e30", b"1e400", b"nan", b"9" * 5000, b"", "²".encode()),
]
SYNTAX = [
    *(b"[", b"]", b"{", b"}", b":", b"=", b",", b"\n", b'"', b"'", b"\\", b"#", b"\0", b"\xff", b"*a", b"&a ", b"- "),
    *(b"[" * 2000, b"a{" * 2000, b'"\\U99999999"', b"!!python/object:os.system "),
]
VALUES = [
    *(None, True, -1, 0, 1, 2.5, 4096, 10**9, 10**400, float("nan"), float("inf"), "", "x", "\0", "/"),
    *([], [[]], {}, [0, 0], [-1, 5], [10**6, 10**6], {"a": 1}),
]
LENGTHS = [0, 1, 2, 255, 8192, 10**6, 10**8, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]
# It only tells a parser that has run away.
_MAX_CPU_SECONDS = 20


def damaged_bytes(data, seed):
    """Return binary data that is cut off, or has a few stretches overwritten, removed or doubled."""
    rng = random.Random(seed)
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and tables lie at the two ends.
        start = rng.choice([rng.randrange(len(data) + 1), rng.randrange(200), max(0, len(data) - rng.randrange(200))])
        size = rng.choice([1, 1, 1, 2, 4, 50])
        replacements = [rng.randbytes(size), b"\xff" * size, bytes(size), b"", data[start : start + size] * 2]
        if rng.random() < 0.1:
            del data[start:]
        else:
            data[start : start + size] = rng.choice(replacements)
    return bytes(data)


def damaged_message(data, seed):
    """Return a serialized message that is damaged, or has a number such as a length replaced, or random bytes."""
    rng = random.Random(seed)
    kind = rng.choice(["bytes", "bytes", "number", "number", "random"])
    if kind == "bytes":
        return damaged_bytes(data, seed)
    if kind == "random":
        return data[: rng.choice([0, 4, 12])] + rng.randbytes(rng.choice([0, 1, 8, 40, 400]))
    start = 4 * rng.randrange(min(len(data), rng.choice([80, len(data)])) // 4)
    return data[:start] + rng.choice(LENGTHS).to_bytes(4, "little") + data[start + 4 :]


def random_text(data, seed):
    """Return random bytes, or a text's own lines or tokens in a random order."""
    rng = random.Random(seed)
    kind = rng.choice(["bytes", "tokens", "lines", "lines"])
    if kind == "bytes":
        return rng.randbytes(rng.choice([0, 1, 10, 1000]))
    if kind == "tokens":
        return b"".join(rng.choices([*re.findall(rb"[\w.]+|[^\w.]", data), *SYNTAX, *NUMBERS], k=rng.choice([3, 300])))
    lines = data.splitlines(keepends=True)
    for _ in range(rng.choice([1, 2, 30])):
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    return b"".join(lines)


def damaged_text(data, seed):
    """Return the bytes of a text in which a few tokens are replaced, removed or repeated."""
    rng = random.Random(seed)
    tokens = re.findall(rb"[\w.]+|[^\w.]", data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        numbers = [index for index, token in enumerate(tokens) if token[:1].isdigit()]
        start = rng.randrange(len(tokens))
        damage = rng.choice(["number", "number", "number", "token", "token", "remove", "repeat"])
        if damage == "number" and numbers:
            tokens[rng.choice(numbers)] = rng.choice(NUMBERS)
        elif damage == "remove":
            tokens[start : start + rng.choice([1, 9, 9999])] = [b""]
        elif damage == "repeat":
            tokens[start:start] = tokens[start : start + rng.choice([4, 30, 99])] * rng.choice([1, 20])
        else:
            tokens[start] = rng.choice([rng.choice(SYNTAX), rng.choice(tokens)])
    return b"".join(tokens)


def damaged_fields(fields, seed):
    """Return a copy of nested dicts and lists in which one value is replaced or removed."""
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
    """Assert that `read(seed)` returns or raises the package's own error, within limits on time and memory.

    Both outcomes must occur, or the damage proves nothing.
    """
    outcomes = Counter()
    most_seconds = 0
    most_memory = 0
    tracemalloc.start()
    try:
        for seed in range(seeds * ROUNDS):
            outcome, seconds, memory = _measure(read, seed)
            assert seconds < _MAX_CPU_SECONDS, f"seed {seed} took {seconds:.1f} s"
            assert memory < mebibytes, f"seed {seed} took {memory:.0f} MiB"
            outcomes[outcome] += 1
            most_seconds = max(most_seconds, seconds)
            most_memory = max(most_memory, memory)
    finally:
        tracemalloc.stop()
    print(f"measured: {dict(outcomes)}; at most {most_seconds:.2f} s and {most_memory:.1f} MiB")
    assert set(outcomes) == {"read", "refused"}


def _measure(read, seed):
    """Return the outcome of `read(seed)`, its processor seconds, and its memory in MiB.

    Memory is what Python and NumPy ask for, or the growth of the process's peak if that is more.
    """
    process = psutil.Process()
    tracemalloc.reset_peak()
    with suppress(OSError):
        # This resets the process's peak.
        Path("/proc/self/clear_refs").write_text("5")
    start = time.process_time()
    traced_before, _ = tracemalloc.get_traced_memory()
    resident_before = peak_memory(process)
    try:
        read(seed)
        outcome = "read"
    except DetectorError:
        outcome = "refused"
    except Exception as error:
        raise AssertionError(f"seed {seed} gave {type(error).__name__}") from error
    _, traced_peak = tracemalloc.get_traced_memory()
    memory = max(traced_peak - traced_before, peak_memory(process) - resident_before)
    return outcome, time.process_time() - start, memory / 2**20
