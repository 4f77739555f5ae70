"""Everything that needs a GPU, offline and within a time limit: tests, sanitizer, timings."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

from . import runner

ROOT = Path(__file__).parent.parent
SECONDS = 460
#: Each timing suite, and its share of the time that is left when its turn comes.
SUITES = {"core": 0.45, "optimizer": 0.35, "fisher": 0.7, "sweep": 1.0}


def stage(name, command, seconds):
    """Run a command until it ends or its time is up, and describe how it went."""
    start = time.monotonic()
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = "out of time"
        log.seek(0)
        output = log.read()[-6000:]
    print(f"{name}: {status}", flush=True)
    return {"stage": name, "status": status, "seconds": time.monotonic() - start, "output": output}


def main(path, rehearse):
    """With `rehearse`, the same stages run on the CPU at toy sizes."""
    deadline = time.monotonic() + SECONDS
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    tests = (
        ["-k", "reference_traces and emulated-cupy"] if rehearse else ["-m", "gpu", "--require-gpu"]
    )
    tests += ["tests/test_streaming.py"] * rehearse
    workers = ["-n", "8"] if importlib.util.find_spec("xdist") and not rehearse else []
    stages = [stage("tests", [*pytest, *tests, *workers], 110)]
    if (sanitizer := shutil.which("compute-sanitizer")) and not rehearse:
        chosen = ["-k", "gpu-cupy and not array_api and (layout or wide_and_tall or match)"]
        files = ["tests/test_streaming.py", "tests/test_consolidation.py"]
        command = [sanitizer, "--error-exitcode=1", *pytest, *tests, *chosen, *files]
        stages.append(stage("compute-sanitizer", command, 50))
    else:
        stages.append({"stage": "compute-sanitizer", "status": "not run", "seconds": 0})
    results = {"stages": stages, "records": [], "failures": []}
    for suite, share in SUITES.items():
        with tempfile.TemporaryDirectory() as folder:
            part = Path(folder, "results.json")
            options = ["--quick"] if rehearse else ["--device", "cuda"]
            command = [sys.executable, "-m", "bench", suite, *options, "--output", str(part)]
            stages.append(stage(suite, command, share * (deadline - time.monotonic())))
            for key, value in (json.loads(part.read_text()) if part.exists() else {}).items():
                results[key] = results[key] + value if isinstance(value, list) else value
        runner.write(path, results)
    print()
    for _, records in groupby(results["records"], lambda r: (r["operation"], r["workload"])):
        print(runner.line(list(records)))
    for failure in results["failures"]:
        print(f"{failure['case']}: FAILED: {failure['error']:.200}")
    print()
    for each in stages:
        print(f"{each['stage']:<20}{each['status']:<14}{each['seconds']:5.0f} s")
    print(f"Wrote {path}")
    # Timing suites put the cases with targets first, and keep what they have when time is up.
    return stages[0]["status"] != "passed" or any(each["status"] == "failed" for each in stages)
