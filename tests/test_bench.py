"""The benchmarks' machinery, at toy sizes. Nothing here depends on a timing."""

import json
import sys

import pytest

from bench import gpu, runner

from .processes import python


def test_the_gpu_run_rehearses_on_a_cpu(tmp_path):
    python("-m", "bench", "gpu", "--quick", "--output", tmp_path / "gpu.json")
    results = json.loads((tmp_path / "gpu.json").read_text())
    passed = [stage["stage"] for stage in results["stages"] if stage["status"] == "passed"]
    assert (passed, results["failures"]) == (["tests", *gpu.SUITES], [])
    assert {"pre_update", "penalty", "compute_fisher"} <= {
        r["operation"] for r in results["records"]
    }


def test_a_wrong_contestant_is_not_timed_and_the_run_goes_on(tmp_path):
    def case(answer):
        return lambda: runner.Case(
            "add", str(answer), {"ours": lambda: 1.0, "peer": lambda: answer}
        )

    results = runner.run({"bad": case(1.1), "good": case(1.0)}, "cpu", tmp_path / "out", True)
    assert [failure["case"] for failure in results["failures"]] == ["add, 1.1: peer"]
    assert [record["contestant"] for record in results["records"]] == ["ours", "ours", "peer"]


@pytest.mark.parametrize(
    ("code", "seconds", "status"),
    [("exit(1)", 60, "failed"), ("import time; time.sleep(60)", 0.1, "out of time")],
)
def test_a_stage_reports_trouble(code, seconds, status):
    assert gpu.stage("stage", [sys.executable, "-c", code], seconds)["status"] == status
