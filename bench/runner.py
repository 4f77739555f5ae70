"""Checks that contestants agree, times them in turns, and records the results."""

import ctypes
import dataclasses
import datetime
import gc
import importlib
import json
import operator
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from gpu_ewc.__main__ import versions

RESULTS = Path(__file__).parent / "results"
OURS = "gpu_ewc"


@dataclasses.dataclass
class Case:
    """One job. Each contestant does it when called, and returns arrays or a number to compare."""

    operation: str
    workload: str
    contestants: dict[str, Callable]
    #: The fewest bytes that the job has to move, where that is its floor.
    floor_bytes: int | None = None
    #: Called before each check (with True) and each round, to undo what contestants change.
    reset: Callable = lambda checking: None
    tolerance: float = 1e-5
    #: Contestants that do a different job, as a yardstick, and are not compared.
    yardsticks: tuple[str, ...] = ()
    rounds: int = 15
    #: Whether calls take seconds, and the contestants are warm. The call that is checked then also
    #: gives the peak memory and counts as the first round, and no round is skipped.
    long: bool = False
    #: Whether to leave out the wait for the device.
    host_only: bool = False
    #: Further entries for the first contestant's record.
    notes: dict = dataclasses.field(default_factory=dict)


def wait(device):
    if device == "cuda":
        torch.cuda.synchronize()


def _sample(result):
    """At most about 10,000 elements of each array, in float64 on the host."""
    items = result.values() if isinstance(result, dict) else result
    parts = []
    for item in items if isinstance(result, dict | list | tuple) else [result]:
        flat = torch.as_tensor(item).detach().reshape(-1)
        parts.append(flat[:: 1 + len(flat) // 10_000].double().cpu())
    return torch.cat(parts)


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_extra_bytes(call, device):
    """How far one call raises the memory in use. On the host this needs Linux."""
    if device == "cuda":
        import cupy

        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + pool.total_bytes()
        call()
        return torch.cuda.max_memory_allocated() + pool.total_bytes() - before
    if platform.libc_ver()[0] != "glibc":
        call()
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    call()
    return max(0, _status("VmHWM") - before)


def timed(call, device):
    """The result of one call, and its seconds."""
    wait(device)
    start = time.perf_counter()
    result = call()
    wait(device)
    return result, time.perf_counter() - start


def _first_call(call, device, with_memory):
    """The result of one call, its seconds and, if asked for, its peak memory."""
    if not with_memory:
        return *timed(call, device), None
    outcome = []
    peak = peak_extra_bytes(lambda: outcome.extend(timed(call, device)), device)
    return *outcome, peak


def _seconds(call, repeats, device, host_only=False):
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if not host_only:
        wait(device)
    return (time.perf_counter() - start) / repeats


def measure(case, device, quick, failed):
    """One record for each contestant. One that raises or disagrees goes to `failed`, untimed."""
    scales = {}
    if (case.floor_bytes or 0) >= 10**8:
        # The memory's own speed, timed in the same rounds, and scaled to the bytes of this job.
        size = min(case.floor_bytes // 12, 2 * 10**8)
        a, b = torch.rand(2, size, device=device)
        probes = {"memory: copy": lambda: a.copy_(b), "memory: a += b": lambda: a.add_(b)}
        scales = {name: case.floor_bytes / (n * size) for name, n in zip(probes, (8, 12))}
        case.contestants |= probes
        case.yardsticks += tuple(probes)
    repeats, first, peaks, reference = {}, {}, {}, None
    for name, call in list(case.contestants.items()):
        try:
            case.reset(True)
            result, first[name], peaks[name] = _first_call(call, device, case.long)
            if name not in case.yardsticks:
                answer = _sample(result)
                reference = answer if reference is None else reference
                if not (error := (answer - reference).norm() / reference.norm()) <= case.tolerance:
                    raise AssertionError(f"its answer is {error:.1e} off")
            del result
        except Exception as error:
            if not repeats:  # The first contestant is ours.
                raise
            failed(f"{case.operation}, {case.workload}: {name}", error)
            del case.contestants[name]
            continue
        case.reset(False)
        if quick or case.long:
            repeats[name] = 1
        else:  # The first call is no guide, as it may have compiled something.
            repeats[name] = int(np.clip(0.02 / _seconds(call, 1, device), 1, 200))
    times = {name: [first[name]] * case.long for name in case.contestants}
    budget, spent = case.rounds / 10 * len(times), 0.0
    fewest = case.rounds if case.long else min(case.rounds - 1, max(4, case.rounds - 15))
    for turn in range(case.long, 1 if quick else case.rounds):
        if turn >= fewest and spent > budget:
            break
        for name, call in case.contestants.items():
            case.reset(False)
            # PyTorch's idle threads spin for some milliseconds, on the next contestant's cores.
            until = time.perf_counter() + 0.02 * (device == "cpu" and not quick)
            while time.perf_counter() < until:  # Sleeping would let the core slow down.
                pass
            times[name].append(_seconds(call, repeats[name], device, case.host_only))
            spent += times[name][-1] * repeats[name]
    records = []
    for name, call in case.contestants.items():
        case.reset(False)
        low, median, high = np.quantile(times[name], [0.25, 0.5, 0.75]) * scales.get(name, 1)
        records.append(
            {
                "operation": case.operation,
                "workload": case.workload,
                "contestant": name,
                "seconds": median,
                "quartiles": [low, high],
                "rounds": len(times[name]),
                "first_call_seconds": first[name],
                "gb_per_s": case.floor_bytes and case.floor_bytes / median / 1e9,
                "peak_extra_bytes": peaks[name] if case.long else peak_extra_bytes(call, device),
            }
        )
    records[0] |= case.notes
    return records


def machine(device):
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "date": datetime.date.today().isoformat(),
        "cpu": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": versions(),
    }


def write(path, results):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = [
        f'"{key}": [\n' + ",\n".join(map(json.dumps, value)) + "\n]"
        if isinstance(value, list)
        else f'"{key}": {json.dumps(value)}'
        for key, value in rounded.items()
    ]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def line(records):
    """One case: our time, and every other contestant's as a multiple of it."""
    ours, *others = records
    rate = f" ({ours['gb_per_s']:.0f} GB/s)" if ours["gb_per_s"] else ""
    ratios = ", ".join(f"{r['contestant']} {r['seconds'] / ours['seconds']:.2f}×" for r in others)
    return (
        f"{ours['operation']}, {ours['workload']}: {ours['seconds'] * 1e3:.4g} ms{rate}; {ratios}"
    )


def run(cases, device, path, quick=False, only=""):
    """Time `cases`, a dict of names and functions that build a Case. Goes on past a failure."""
    results = {"machine": machine(device), "records": [], "failures": []}
    if only and Path(path).exists():  # The other cases keep their results.
        results["records"] = json.loads(Path(path).read_text())["records"]

    def failed(name, error):
        results["failures"].append({"case": name, "error": repr(error)[:2000]})
        print(f"{name}: FAILED: {error!r:.300}", flush=True)

    for name, build in cases.items():
        if not re.search(only, name):
            continue
        try:
            torch.compiler.reset()
            records = measure(build(), device, quick, failed)
            key = operator.itemgetter("operation", "workload")
            old = results["records"]
            at = next((i for i, r in enumerate(old) if key(r) == key(records[0])), len(old))
            old[at:] = records + [r for r in old[at:] if key(r) != key(records[0])]
            print(line(records), flush=True)
        except Exception as error:
            failed(name, error)
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()
        write(path, results)
    return results
