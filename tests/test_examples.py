import pytest

from .processes import ROOT, python


@pytest.mark.parametrize("seed", range(5))
def test_batch_ewc_clearly_wins(tmp_path, seed):
    script = ROOT / "examples" / "forgetting.py"
    output = python(script, "--seed", seed, cwd=tmp_path, OPENBLAS_NUM_THREADS="1").stdout
    none, streaming, batch = (float(x.split()[-1]) for x in output.splitlines() if " EWC " in x)
    assert batch > max(none + 15, streaming + 1, 85)
    assert streaming > none + 5
    assert (tmp_path / "forgetting.png").stat().st_size > 10_000
