"""The benchmarks' machinery, at toy sizes. Nothing here depends on a timing."""

import json
import sys

import numpy as np
import pytest
import torch

from bench import (
    architectures,
    budget,
    contest,
    core,
    drift,
    gpu,
    host,
    layers,
    mnist,
    peers,
    permuted_mnist,
    report,
    runner,
    split_mnist,
    split_mnist_time,
    targets,
    ten_permutations,
    tradeoffs,
)

from .processes import python


@pytest.mark.slow
@pytest.mark.gpu
def test_the_gpu_run_completes_at_toy_sizes(tmp_path):
    python("-m", "bench", "gpu", "--quick", "--output", tmp_path / "gpu.json")
    results = json.loads((tmp_path / "gpu.json").read_text())
    unfinished = [stage["stage"] for stage in results["stages"] if stage["status"] != "passed"]
    assert (unfinished, results["failures"]) == (["compute-sanitizer"], [])
    timed = [(r["operation"], r["contestant"]) for r in results["records"]]
    assert timed[0] == ("pre_update", "gpu_ewc") and results["machine"]["gpu"]
    assert {("penalty", "cupy.fuse"), ("compute_fisher", "einsum")} <= set(timed)
    assert ("sampled Fisher", peers.LOOP) in timed


@pytest.mark.slow
@pytest.mark.parametrize(
    "suite", ["core", "optimizer", "fisher", "kronecker", "measuring", "sweep", "jax", "sharded"]
)
def test_a_cpu_suite_completes_at_toy_sizes(tmp_path, suite):
    python("-m", "bench", suite, "--quick", "--output", tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())["records"]


@pytest.mark.parametrize(("free", "flat"), [(84e9, "1e9"), (23e9, "2e8"), (7.5e9, "5e7")])
def test_gpu_cases_are_sized_from_the_free_memory(monkeypatch, free, flat):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free, free))
    names = core.cases("cuda", quick=False)
    assert f"pre_update flat {flat}" in names
    assert ("pre_update Llama 1B bfloat16" in names) == (flat == "1e9")


@pytest.mark.gpu
@pytest.mark.standin
def test_the_fisher_seldom_waits_for_the_device():
    first, *later = host.waits()
    assert first <= 60 and 0 < max(later) <= 10


def test_a_wrong_contestant_is_not_timed_and_the_run_goes_on(tmp_path):
    def case(answer):
        return lambda: runner.Case(
            "add", str(answer), {"ours": lambda: 1.0, "peer": lambda: answer}
        )

    results = runner.run({"bad": case(1.1), "good": case(1.0)}, "cpu", tmp_path / "out", True)
    assert [failure["case"] for failure in results["failures"]] == ["add, 1.1: peer"]
    assert [record["contestant"] for record in results["records"]] == ["ours", "ours", "peer"]


def test_the_layers_are_timed_beside_a_plain_gradient_and_the_loop(tmp_path):
    results = runner.run(layers.cases("cpu", quick=True), "cpu", tmp_path / "out", quick=True)
    timed = [record["contestant"] for record in results["records"]]
    assert timed[:3] == [runner.OURS, contest.PLAIN, peers.LOOP] and not results["failures"]
    assert isinstance(results["records"][0]["trials"]["vmap"], float)


def test_every_architecture_has_a_target():
    special = {"toy", architectures.OPAQUE, architectures.LONG}
    assert architectures.ARCHITECTURES.keys() - special == targets.PASSES.keys()


def forgets_the_scale(task, kind):
    add = peers.per_sample_loop(task, kind)
    return lambda totals, batch: add([torch.zeros_like(totals[0]), *totals[1:]], batch)


def test_a_peer_that_is_wrong_or_raises_is_left_out_with_the_reason():
    candidates = {
        "right": peers.per_sample_loop,
        "wrong": forgets_the_scale,
        "broken": lambda task, kind: {}["weight"],
    }
    task = architectures.architecture("toy", count=2)
    right, trials = contest.try_out(candidates, task, "empirical", "cpu")
    assert list(right) == ["right"]
    assert trials["wrong"] == "is 100% off on `log_std`"
    assert trials["broken"] == "raises KeyError: 'weight'"


def test_a_disagreement_with_the_plain_loop_fails_the_case():
    task = architectures.architecture("toy", count=1)
    with pytest.raises(peers.Unable, match="log_std"):
        contest.try_out({peers.LOOP: forgets_the_scale}, task, "empirical", "cpu")


def test_every_long_call_is_a_timed_round():
    calls = []
    case = runner.Case("add", "", {"ours": lambda: calls.append(0) or 1.0}, rounds=3, long=True)
    (record,) = runner.measure(case, "cpu", False, None)
    assert len(calls) == record["rounds"] == 3


@pytest.mark.parametrize(
    ("code", "seconds", "status"),
    [("exit(1)", 60, "failed"), ("import time; time.sleep(60)", 0.1, "out of time")],
)
def test_a_stage_reports_trouble(code, seconds, status):
    assert gpu.stage("stage", [sys.executable, "-c", code], seconds)["status"] == status


@pytest.mark.parametrize(
    "module", [split_mnist_time, permuted_mnist, drift, split_mnist, ten_permutations, budget]
)
def test_the_mnist_experiments_run(module, tmp_path, monkeypatch, rng):
    images, labels = rng.integers(256, size=(100, 28, 28), dtype=np.uint8), np.arange(100) % 10
    np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    monkeypatch.setattr(mnist, "in_parallel", lambda f, jobs: [job | f(**job) for job in jobs])
    runs = module.main(tmp_path / "mnist.npz", "cpu", quick=True)["runs"]
    scores = [run.get("accuracy", run.get("score")) for run in runs]
    assert len(runs) > 1 and np.isfinite(scores).all()


def test_methods_are_compared_only_where_both_were_measured():
    ours, theirs = [(2.0, 0.4), (3.0, 0.1)], [(2.5, 0.4), (2.7, 0.9), (3.5, 0.1)]
    assert tradeoffs.drift_ratio(ours, theirs) == pytest.approx(0.5)
    assert tradeoffs.drift_ratio(ours, [(3.1, 0.1), (4.0, 0.01)]) is None
    assert (tradeoffs.loss_at(ours, 0.2), tradeoffs.loss_at(ours, 0.5)) == (
        pytest.approx(2.5),
        None,
    )


@pytest.mark.parametrize("page", report.pages(), ids=lambda page: page.name)
def test_the_docs_show_the_committed_results(page):
    assert report.filled(page) == page.read_text("utf-8"), "run: python -m bench report"
