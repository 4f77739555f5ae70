"""What 0.1.0 wrote opens whole. `data/format1/write.py` has the models."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC
from gpu_ewc.torch import EWC

from .data.format1 import write
from .data.format1.write import HERE


def test_the_core_classes():
    batch, stream = ElasticWeightConsolidation(0), StreamingEWC([np.zeros(2)])
    batch.load(HERE / "batch_v1.safetensors")
    stream.load(HERE / "streaming_v1.safetensors")
    # Two tasks at λ = 2, with F = (1, 4) at θ* = (0, 0) and F = (9, 0) at θ* = (1, 1).
    assert batch.penalty({"w": np.array([2.0, 3.0])}) == pytest.approx(4 + 36 + 9)
    assert (batch.mode, batch.fisher_info["samples"]) == ("separate", 1)
    assert (stream.penalty([np.array([2.0, 2.0])]), stream.n_updates) == (3 / 2 * (2 + 8), 1)


@pytest.mark.parametrize("name", ["ewc.safetensors", "ewc_state_dict.pt", "sharded"])
def test_ewc(name):
    ewc = EWC(model := write.network(5.0), 0.0)
    model[1].running_mean += 3
    if name.endswith(".pt"):
        ewc.load_state_dict(torch.load(HERE / name, weights_only=True))
    else:
        ewc.load(HERE / name)
    torch.testing.assert_close(ewc.fisher, write.fisher(model), rtol=0, atol=0)
    torch.testing.assert_close(ewc.anchor, dict(write.network().named_parameters()), rtol=0, atol=0)
    assert (ewc.ewc_lambda, ewc.state_dict()["decay"], ewc.fisher_info["method"]) == (
        2,
        0.5,
        "given",
    )
    assert not model.train()[1].training and model[1].running_mean.tolist() == [3] * 3


@pytest.mark.parametrize("saved", ["online", "monitor"])
@pytest.mark.parametrize("make", [write.online, write.monitor])
def test_a_stream_goes_on_as_it_would_have(saved, make):
    resumed, update = make(model := write.network())
    resumed.load(HERE / f"{saved}.safetensors")
    expected = json.loads((HERE / "stream.json").read_text())
    # The drift is the same one, but it now waits until the rise has lasted.
    signals = write.stream(update, model, range(27, 40))
    assert signals.count("drift") == expected["signals"].count("drift") == 1
    online = make is write.online
    penalty = resumed.penalty() if online else resumed.ewc.penalty(dict(model.named_parameters()))
    assert penalty == pytest.approx(expected["penalty"])


@pytest.mark.parametrize("prefix", ["_forward_module.", "_forward_module.module."])
def test_the_names_that_fabrics_wrapper_gave(prefix):
    state = torch.load(HERE / "ewc_state_dict.pt", weights_only=True)
    for section in "fisher", "anchor":
        state[section] = {prefix + name: x for name, x in state[section].items()}
    (ewc := EWC(model := write.network(), 0.0)).load_state_dict(state)
    torch.testing.assert_close(ewc.fisher, write.fisher(model), rtol=0, atol=0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("file", [".metadata", "__1_0.distcp"])
@pytest.mark.parametrize("damage", ["code", "cut", "gone"])
def test_a_damaged_folder_is_refused_and_none_of_it_is_run(tmp_path, file, damage):
    (target,) = Path(shutil.copytree(HERE / "sharded", tmp_path / "copy")).glob(f"*/{file}")
    if damage == "gone":
        target.unlink()
    else:
        code = pickle.dumps(Trap(tmp_path / "ran"), 2)
        target.write_bytes(code if damage == "code" else target.read_bytes()[:2000])
    ewc = EWC(write.network(), 1.0)
    with pytest.raises(ValueError, match=r"Cannot load .*damaged"):
        ewc.load(tmp_path / "copy")
    assert not ewc.is_active and not (tmp_path / "ran").exists()
