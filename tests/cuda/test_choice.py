"""Whether the CUDA backend is usable, and which build of CuPy `./run` installs."""

import os
import shutil
import subprocess

import pytest
import torch

from gpu_ewc import StreamingEWC, _backends
from gpu_ewc.__main__ import self_check

from ..processes import ROOT


@pytest.fixture
def undecided():
    _backends.choose.cache_clear()
    yield
    _backends.choose.cache_clear()


@pytest.mark.gpu("cupy")
def test_the_self_check():
    assert self_check("cuda") < 1e-6


@pytest.mark.gpu
def test_without_cupy_cuda_tensors_warn_once_and_name_the_extra(monkeypatch, undecided):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.warns(UserWarning, match='"cuda12" or "cuda13" extra') as caught:
        assert {StreamingEWC(torch.ones(1).cuda()).backend for _ in range(2)} == {"array_api"}
    assert len(caught) == 1


@pytest.mark.standin
def test_a_card_that_nvrtc_has_dropped_is_named(monkeypatch):
    monkeypatch.setattr("tests.standins.for_cupy.capability", [6, 1])
    with pytest.raises(ValueError, match=r'compute capability 6\.1.*"cuda12" extra'):
        StreamingEWC(1, backend="cuda")


@pytest.mark.parametrize(
    ("cards", "command"),
    [
        ("", ".venv: .[examples]"),
        ("No devices were found", ".venv: .[examples]"),
        ("610.12, 12.0", ".venv: .[examples,cuda13]"),
        ("580.65.06, 7.5", ".venv: .[examples,cuda13]"),
        ("575.57.08, 9.0", ".venv-cuda12: .[examples,cuda12]"),
        ("580.65.06, 8.6\n580.65.06, 6.1", ".venv-cuda12: .[examples,cuda12]"),
        ("470.256.02, 8.0", ".venv: .[examples]"),
    ],
)
def test_the_example_gets_the_build_that_suits_the_driver_and_the_cards(tmp_path, cards, command):
    programs = {"nvidia-smi": f"echo '{cards}'"}
    for folder in ".venv", ".venv-cuda12":
        programs[f"{folder}/bin/pip"] = f'echo "{folder}: $4"'
        programs[f"{folder}/bin/python"] = 'echo "$1"'
    for name, text in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run = shutil.copy(ROOT / "run", tmp_path), "example"
    lines = subprocess.check_output(run, env=environment, text=True).splitlines()
    assert lines[-2:] == [command, "examples/forgetting.py"]
