import doctest
import importlib
import pkgutil
import re
import runpy
import shutil
import zipfile

import pytest

import gpu_ewc
from gpu_ewc import __main__ as diagnosis

from .processes import ROOT, python, script
from .standins import machine


def test_the_public_names():
    assert set(gpu_ewc.__all__) == {
        "ContinualStrategy",
        "DriftMonitor",
        "DriftSignal",
        "LayerReport",
        "ElasticWeightConsolidation",
        "StreamingEWC",
    }


def test_importing_is_silent_and_loads_nothing_heavy():
    heavy = "{'numba', 'cupy', 'torch', 'transformers', 'safetensors', 'tqdm'}"
    done = script(f"import sys, gpu_ewc; assert not {heavy} & set(sys.modules)")
    assert done.stdout + done.stderr == ""


def test_the_core_works_without_the_extras():
    done = script("""
        import runpy, sys
        sys.modules.update(dict.fromkeys(["cupy", "torch", "jax", "river", "matplotlib"]))
        runpy.run_module("gpu_ewc", run_name="__main__")
    """)
    assert re.search(r"cuda +not usable: CuPy is not installed.*extra", done.stdout)
    assert (done.stdout.count("self-check passed"), done.stderr) == (2, "")


def test_the_self_check_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(gpu_ewc.StreamingEWC, "penalty", lambda *_: float("nan"))
    assert diagnosis.main() == 1
    assert "FAILED" in capsys.readouterr().out


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(gpu_ewc.__path__, "gpu_ewc.")]
    results = [doctest.testmod(importlib.import_module(n)) for n in names if "._" not in n]
    assert sum(r.failed for r in results) == 0 < sum(r.attempted for r in results)


PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if machine.served:  # With two GPUs the Trainer would use DataParallel, which needs real ones.
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    namespace = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(snippet, str(page), "exec"), namespace)


def test_an_installed_wheel_runs_the_quick_start_and_finds_its_kernels(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__py*")
    )
    script("import setuptools.build_meta as b; b.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for shipped, original in ("gpu_ewc/_kernels", "kernels"), ("gpu_ewc", "gpu_ewc"):
        for path in (source / original).rglob("*.*"):
            assert (site / shipped / path.relative_to(source / original)).exists()
    snippets = re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    )
    code = "".join(snippets) + "from gpu_ewc._backends import cuda_source as s; print(s.FOLDER)"
    assert str(site) in python("-c", code, cwd=site, PYTHONPATH="").stdout


def test_the_api_reference_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs" / "reference.py"))["pages"]():
        assert path.read_text("utf-8") == text, "run: python docs/reference.py"


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda x: x.name
)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], file
