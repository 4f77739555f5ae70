import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

from .kits import KITS, dtype_of, only, read, rounded
from .memory import traced_peak
from .processes import ROOT


def draw(kit, seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    shapes = {"w": (3, 5), 'a/"b"\n': (), "none": (0, 2)}
    return {key: kit(rounded(rng.normal(size=s), dtype), dtype) for key, s in shapes.items()}


def make(kit, mode, dtype="float32", strength=2.0):
    if mode in ("live", "held"):
        like = draw(kit, 0, dtype)
        return StreamingEWC(like, strength, 0.9, hold_fisher=mode == "held", **kit.options)
    decay = 0.5 if mode == "online" else 1
    return ElasticWeightConsolidation(strength, mode=mode, decay=decay, **kit.options)


def advance(kit, ewc, seeds, dtype="float32"):
    """Take a step for each seed, and return all that a user would see of it."""
    seen = []
    for seed in seeds:
        params, gradients = draw(kit, seed, dtype), draw(kit, 100 + seed, dtype)
        streaming = isinstance(ewc, StreamingEWC)
        result = (ewc.pre_update if streaming else ewc.add_gradient)(params, gradients)
        seen.append((ewc.penalty(params), [read(array).tobytes() for array in result.values()]))
        if streaming:
            ewc.post_update(params)
            seen.append(ewc.n_updates)
        if seed % 2:
            (ewc.set_anchor if streaming else ewc.consolidate)(params)
        elif not streaming:
            ewc.compute_fisher([draw(kit, seed, dtype)])
    return seen


MODES = ["live", "held", "replace", "online", "separate"]


@pytest.mark.parametrize("through", ["file", "dict"])
@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_is_identical(kit, tmp_path, mode, through):
    for stop in 0, 5:
        unbroken = make(kit, mode)
        advance(kit, unbroken, range(stop))
        unbroken.save(tmp_path / "state")
        state = unbroken.state_dict()
        expected = advance(kit, unbroken, range(stop, 9))
        resumed = make(kit, "live" if mode in MODES[:2] else "replace", strength=7.0)
        resumed.load(tmp_path / "state") if through == "file" else resumed.load_state_dict(state)
        assert advance(kit, resumed, range(stop, 9)) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("mode", ["held", "online"])
def test_a_file_moves_between_libraries(kit, tmp_path, mode, dtype):
    for source, target in (kit, KITS["numpy"]), (KITS["numpy"], kit):
        written, loaded = make(source, mode, dtype), make(target, mode, dtype)
        advance(source, written, range(4), dtype)
        written.save(tmp_path / "state")
        loaded.load(tmp_path / "state")
        expected = written.penalty(draw(source, 9, dtype))
        assert loaded.penalty(draw(target, 9, dtype)) == pytest.approx(expected, rel=1e-6)
        assert type(loaded.anchor["w"]) is type(target([0]))
        assert (dtype_of(loaded.anchor["w"]), loaded.backend) == (dtype, target.backend)


@only("torch")
def test_a_state_dict_survives_torch_save_with_its_ties_and_keys(kit, tmp_path):
    def tied():
        return dict.fromkeys([3, ("layer", 1)], torch.ones(2, 3).T)

    ewc = StreamingEWC(tied())
    ewc.pre_update(tied(), tied())
    ewc.save(tmp_path / "state")
    torch.save(ewc.state_dict(), buffer := io.BytesIO())
    first, second = StreamingEWC(tied()), StreamingEWC(tied())
    first.load(tmp_path / "state")
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert all(torch.equal(x.fisher["layer", 1], ewc.fisher[3]) for x in (first, second))


def rewrite(path, header=None, **tensors):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {"gpu_ewc": json.dumps(json.loads(file.metadata()["gpu_ewc"]) | (header or {}))}
    arrays = safetensors.numpy.load(path.read_bytes())
    for name, value in tensors.items():
        arrays[f"{name}/w"] = value
    safetensors.numpy.save_file({k: v for k, v in arrays.items() if v is not None}, path, metadata)


DAMAGE = {
    "truncated": lambda p: p.write_bytes(p.read_bytes()[:-3]),
    "not safetensors": lambda p: torch.save({"fisher": 1}, p),
    "damaged": lambda p: p.write_bytes(b""),
    "did not write it": lambda p: safetensors.numpy.save_file({"w": np.ones(1)}, p),
    "upgrade gpu_ewc": lambda p: rewrite(p, {"format_version": 3}),
    "state of 'Other'": lambda p: rewrite(p, {"class": "Other"}),
    "ewc_lambda must be": lambda p: rewrite(p, {"ewc_lambda": -1}),
    "must be a number": lambda p: rewrite(p, {"ewc_lambda": None}),
    r'fisher\["w"\] holds a negative': lambda p: rewrite(p, fisher=-np.ones((3, 5), "f4")),
    "non-finite": lambda p: rewrite(p, fisher=np.full((3, 5), np.inf, "f4")),
    r'anchor\["w"\] holds NaN': lambda p: rewrite(p, anchor=np.full((3, 5), np.nan, "f4")),
    "dtype I64": lambda p: rewrite(p, fisher=np.ones((3, 5), "i8")),
    "anchor/w": lambda p: rewrite(p, anchor=None),
    "shape": lambda p: rewrite(p, anchor=np.ones((5, 3), "f4")),
    r"\(5, 3\) in the checkpoint": lambda p: rewrite(
        p, fisher=np.ones((5, 3), "f4"), anchor=np.ones((5, 3), "f4")
    ),
}


@only("numpy")
@pytest.mark.parametrize("mode", ["held", "online"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_refused_whole(kit, tmp_path, mode, message):
    other, ewc, twin = make(kit, mode, strength=9.0), make(kit, mode), make(kit, mode)
    advance(kit, other, range(4))
    other.save(path := tmp_path / "state")
    DAMAGE[message](path)
    assert advance(kit, ewc, range(2)) == advance(kit, twin, range(2))
    with pytest.raises(ValueError, match=f"Cannot load .*state.*{message}"):
        ewc.load(path)
    assert advance(kit, ewc, range(2, 4)) == advance(kit, twin, range(2, 4))


def test_a_save_replaces_nothing_but_a_regular_file(tmp_path):
    (tmp_path / "folder").mkdir(), os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    for name in "folder", "pipe", "link":
        with pytest.raises(FileExistsError, match="not a regular file"):
            StreamingEWC(1).save(tmp_path / name)
    assert (tmp_path / "link").is_fifo() and len(os.listdir(tmp_path)) == 3


def test_missing_files_and_foreign_dicts(tmp_path):
    with pytest.raises(FileNotFoundError):
        StreamingEWC(1).load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        StreamingEWC(1).save(tmp_path / "absent" / "state")
    with pytest.raises(ValueError, match="no entry 'format_version'"):
        StreamingEWC(1).load_state_dict({"weight": np.ones(1)})
    with pytest.raises(ValueError, match="float64, but the state here is float32"):
        StreamingEWC(np.ones(1, "f4")).load_state_dict(StreamingEWC(1).state_dict())


@pytest.mark.parametrize("fate", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_a_failed_save_leaves_the_old_file(tmp_path, fate):
    StreamingEWC(3).save(path := tmp_path / "state")
    before = path.read_bytes()
    code = (
        "import resource, signal, sys, gpu_ewc;"
        f"signal.signal(signal.SIGXFSZ, signal.{fate});"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000));"
        "gpu_ewc.StreamingEWC(100_000).save(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-Bc", code, path], cwd=ROOT, capture_output=True)
    assert path.read_bytes() == before
    if fate == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert b"OSError: Cannot save" in done.stderr
        assert os.listdir(tmp_path) == ["state"]


def test_saving_and_loading_hold_no_second_copy(tmp_path):
    ewc = StreamingEWC(np.ones(8_000_000, np.float32))
    peak = traced_peak(lambda: (ewc.save(tmp_path / "state"), ewc.load(tmp_path / "state")))
    assert peak < ewc.fisher.nbytes / 2
