import json
import re
import tomllib

import pytest
import tokenizers
import torch
import transformers

from .processes import ROOT, python, script
from .torch.models import hugging_face
from .torch.training import step

FORGETTING = ROOT / "examples" / "forgetting.py"


def assert_batch_ewc_clearly_wins(output):
    none, streaming, batch = (float(x.split()[-1]) for x in output.splitlines() if " EWC " in x)
    assert batch > max(none + 15, streaming + 1, 85)
    assert streaming > none + 5


@pytest.mark.parametrize("seed", range(5))
def test_forgetting(tmp_path, seed):
    output = python(FORGETTING, "--seed", seed, cwd=tmp_path, OPENBLAS_NUM_THREADS="1").stdout
    assert_batch_ewc_clearly_wins(output)
    assert (tmp_path / "forgetting.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.gpu("cupy")
@pytest.mark.standin
def test_forgetting_on_cupy_needs_no_more_than_its_extra(tmp_path):
    code = f"""
        import runpy
        from tests import standins
        standins.install(tensors=False)
        runpy.run_path({str(FORGETTING)!r}, run_name="__main__")
        print(*(launch.name for launch in standins.machine.launches), file=open("kernels", "w"))
        print(open("/proc/self/maps").read(), file=open("maps", "w"))
    """
    output = script(code, cwd=tmp_path, OPENBLAS_NUM_THREADS="1").stdout
    assert "Arrays: cupy. Backend: cuda." in output
    assert_batch_ewc_clearly_wins(output)
    kernels = (tmp_path / "kernels").read_text()
    assert (kernels.count("ewc_held_step"), kernels.count("ewc_batch")) == (3000, 4)
    parts = "cudart|nvrtc|cublas|cufft|curand|cusolver|cusparse|nvjitlink"
    loaded = set(re.findall(f"/lib({parts})", (tmp_path / "maps").read_text().lower()))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for extra in "cuda12", "cuda13":
        assert "cublas" in loaded <= set(re.findall(parts, " ".join(extras[extra])))


def test_online_ewc_finds_the_changes_and_remembers(tmp_path):
    lines = python(ROOT / "examples" / "drifting_stream.py", cwd=tmp_path).stdout.splitlines()
    changes, detections = (json.loads(x.partition(":")[2]) for x in lines if x.endswith("]"))
    assert all(0 <= b - a < 200 for a, b in zip(changes, detections, strict=True))
    none, online = (float(x.split()[-1]) for x in lines if x.startswith(("no EWC", "OnlineEWC")))
    assert online > none + 8
    assert (tmp_path / "drifting_stream.png").exists()


def test_fine_tuning_forgets_less_with_ewc(tmp_path):
    texts = {"old": "the cat sat on a mat and ", "new": "a dog and the mat sat "}
    words = {word: i for i, word in enumerate(sorted(set("".join(texts.values()).split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    torch.manual_seed(0)
    model, ids = hugging_face("llama"), torch.tensor([tokenizer.encode(texts["old"] * 9).ids])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(15):
        step(optimizer, model(ids, labels=ids).loss)
    model.save_pretrained(tmp_path)
    for name, text in texts.items():
        (tmp_path / name).write_text(text * 150)
    options = "--model", tmp_path, "--steps", 30, "--learning-rate", 1e-2, "--ewc-lambda", 100
    output = python(
        ROOT / "examples" / "finetune_lm.py", "old", "new", *options, cwd=tmp_path
    ).stdout
    start, plain, ewc = ([*map(float, x.split()[-2:])] for x in output.splitlines()[-5:-2])
    assert ewc[0] - start[0] < (plain[0] - start[0]) / 2 and ewc[1] < start[1]
    assert (tmp_path / "finetune_lm.png").exists()
