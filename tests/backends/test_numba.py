import queue
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC
from gpu_ewc._backends.numba import threads

from ..memory import traced_peak
from ..processes import ROOT, script

each_library = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])


def results(convert, size=3_000_001):
    params, gradients = convert(np.random.default_rng(0).normal(size=(2, size)).astype(np.float32))
    stream, batch = StreamingEWC(params), ElasticWeightConsolidation(1.0)
    stream.set_anchor(gradients)
    stream.pre_update(params, gradients)
    batch.compute_fisher(params[1:].reshape(-1, 10))
    return stream.penalty(params), *(
        hash(np.asarray(x).tobytes()) for x in (batch.fisher, gradients)
    )


@each_library
def test_results_do_not_depend_on_the_thread_count(monkeypatch, convert):
    seen = set()
    for count in 1, 2, 5:
        monkeypatch.setattr(threads, "limit", lambda _, count=count: count)
        seen.add(results(convert))
    assert len(seen) == 1


@each_library
def test_calls_from_several_threads(convert, monkeypatch):
    monkeypatch.setattr(threads, "limit", lambda _: 2)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(results, [convert] * 8)) == {results(convert)}


def test_fork_and_shutdown_work_and_torch_keeps_its_threads():
    code = """
        import os, threading, numpy as np, torch, gpu_ewc
        def step():
            ewc = gpu_ewc.StreamingEWC(2_000_000, fisher_alpha=0.5)
            ewc.pre_update(np.ones(2_000_000), np.ones(2_000_000))
            on_tensors.pre_update(*tensors)
            print(ewc.fisher.sum(), torch.get_num_threads(), flush=True)
        torch.set_num_threads(3)
        tensors = torch.ones(2, 2_000_000)
        on_tensors = gpu_ewc.StreamingEWC(tensors[0])
        step()
        if not os.fork():
            step()
            os._exit(0)
        os.wait()
        threading.Thread(target=lambda: (threading.main_thread().join(), step())).start()
    """
    assert script(code, NUMBA_NUM_THREADS="2").stdout.splitlines() == ["1000000.0 3"] * 3


def test_the_cache_is_used_follows_the_formulas_and_is_optional(tmp_path):
    shutil.copytree(ROOT / "gpu_ewc", tmp_path / "gpu_ewc", ignore=lambda *_: ["__pycache__"])
    code = """
        import numpy as np, gpu_ewc
        ewc = gpu_ewc.StreamingEWC(1, fisher_alpha=0.0)
        ewc.pre_update([0], np.array([3.0]))
        print("F =", ewc.fisher)
    """

    def run(**environment):
        return script(code, cwd=tmp_path, NUMBA_DEBUG_CACHE="1", **environment).stdout

    assert "data saved" in run()
    assert "data loaded" in run()
    formulas = tmp_path / "gpu_ewc" / "_ops" / "formulas.py"
    formulas.write_text(formulas.read_text().replace("gradients * gradients", "gradients"))
    assert "F = [3.]" in run()
    shutil.rmtree(cache := tmp_path / "gpu_ewc" / "_backends" / "numba" / "__pycache__")
    cache.touch()  # No folder can be made at a file's place, even by root.
    assert run(XDG_CACHE_HOME=str(cache), HOME=str(cache)) == "F = [3.]\n"


def test_a_step_needs_no_scratch_memory():
    params, gradients = np.ones((2, 3000, 2000), np.float32)
    ewc = StreamingEWC([params, params[:1].copy()])
    given = [params, params[:1].copy()], [np.asfortranarray(gradients), gradients[:1]]
    ewc.set_anchor(given[0])
    assert traced_peak(lambda: (ewc.pre_update(*given), ewc.penalty(given[0]))) < 100_000


def test_a_pool_that_is_slow_to_wake_keeps_no_array_alive(monkeypatch):
    unread, params = queue.SimpleQueue(), np.ones(2_000_000)
    monkeypatch.setattr(threads, "_pool", lambda _: unread)
    monkeypatch.setattr(threads, "limit", lambda _: 2)
    gradients = weakref.ref(StreamingEWC(params).pre_update(params, params.copy()))
    assert gradients() is None and not unread.empty()


def test_reversed_unaligned_and_broadcast_arrays():
    gradients = np.frombuffer(bytearray(4 * 100 + 1), np.float32, offset=1)[::-1]
    gradients[:] = np.arange(100)
    ewc = StreamingEWC(np.zeros(100, np.float32), 1.0, 0.0)
    ewc.set_anchor(np.zeros(100, np.float32))
    ewc.pre_update(np.broadcast_to(np.float32(2), 100), gradients)
    assert gradients.tolist() == [g + 2 * g * g for g in range(100)]


def test_autograd_notices_the_write():
    params, gradients = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (params * gradients).sum()
    ewc = StreamingEWC(params)
    ewc.set_anchor(params)
    ewc.pre_update(params, gradients)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_may_move_to_shared_memory():
    ewc = StreamingEWC(torch.zeros(1000), fisher_alpha=0.5)
    ewc.pre_update(torch.zeros(1000), torch.full((1000,), 2.0))
    ewc.fisher.share_memory_()
    ewc.pre_update(torch.zeros(1000), torch.full((1000,), 2.0))
    assert ewc.fisher.unique().tolist() == [3]
