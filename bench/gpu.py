"""Everything that needs a GPU, offline and within a time limit: timings, tests, sanitizer."""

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

from gpu_ewc._backends import why_unusable

from . import runner

ROOT = Path(__file__).parent.parent
SECONDS = 460
#: The cases behind the README's figures.
HEADLINES = {"core": "pre_update (flat|GPT-2)", "fisher": "empirical (distilgpt2|toy)"}
#: Each stage, and its share of the time that is left when its turn comes.
STAGES = {
    "core headlines": 0.25,
    "fisher headlines": 0.2,
    "tests": 0.35,
    "core": 0.45,
    "optimizer": 0.35,
    "host": 0.3,
    "fisher": 0.35,
    "layers": 0.4,
    "kronecker": 0.5,
    "measuring": 0.4,
    "compute-sanitizer": 0.6,
    "sweep": 1.0,
}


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


def command_of(name, rehearse, output):
    """A stage's command, or None if it cannot run here."""
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-m", "gpu", "--require-gpu"]
    if name == "tests":
        if rehearse:
            return [*pytest, "-k", "reference_traces", "tests/test_streaming.py"]
        return pytest + ["-n", "8"] * bool(importlib.util.find_spec("xdist"))
    if name == "compute-sanitizer":
        chosen = ["-k", "gpu-cupy and not array_api and (layout or wide_and_tall or match)"]
        files = ["tests/test_streaming.py", "tests/test_consolidation.py"]
        usable = shutil.which(name) and not rehearse
        return [name, "--error-exitcode=1", *pytest, *chosen, *files] if usable else None
    suite, _, headlines = name.partition(" ")
    only = HEADLINES[suite] if headlines else f"^(?!{HEADLINES.get(suite, '$')})"
    command = [sys.executable, *["-m", "tests.standins"] * rehearse, "-m", "bench", suite]
    return [*command, "--device", "cuda", "--only", only, "--output", output] + [
        "--quick"
    ] * rehearse


def main(path, rehearse):
    """With `rehearse`, the stages run at toy sizes, and on the stand-ins if there is no GPU."""
    if not rehearse and (reason := why_unusable("cuda")):
        return f"This needs a GPU, but {reason}. --quick rehearses it without one."
    deadline, stages = time.monotonic() + SECONDS, []
    results = {"stages": stages, "records": [], "failures": []}
    for name, share in STAGES.items():
        with tempfile.TemporaryDirectory() as folder:
            part = Path(folder, "results.json")
            if command := command_of(name, rehearse, str(part)):
                seconds = SECONDS if rehearse else share * (deadline - time.monotonic())
                stages.append(stage(name, command, seconds))
            else:
                stages.append({"stage": name, "status": "not run", "seconds": 0})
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
    outcomes = {each["stage"]: each["status"] for each in stages}
    return outcomes["tests"] != "passed" or "failed" in outcomes.values()
