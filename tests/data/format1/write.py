"""Wrote this folder's checkpoints, when run with gpu_ewc 0.1.0 (commit b7be900) on the path.

The tests import it for the models. `python write.py` writes the files, and
`python write.py RANK` on ranks 0 and 1 writes the sharded folder.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

from gpu_ewc import DriftMonitor, StreamingEWC
from gpu_ewc.torch import EWC, OnlineEWC

HERE = Path(__file__).parent


class Alarm:
    """A detector that fires at its 30th value."""

    seen, drift_detected = 0, False

    def update(self, value):
        self.seen += 1
        self.drift_detected = self.seen == 30


def ramp(like, start):
    return (start + torch.arange(like.numel()) / 8).view(like.shape).to(like)


def network(start=0.0):
    """With a tied weight, uneven shards, and a bias that leaves one of two ranks no shard."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    return filled(model, start)


@torch.no_grad()
def filled(model, start):
    for parameter in model.parameters():
        parameter.copy_(ramp(parameter, start))
    return model


def fisher(model):
    return {name: ramp(p, 1.0) for name, p in model.named_parameters()}


def stream(update, model, steps):
    """Steps with a loss that jumps at step 24. Returns the signals."""
    signals = []
    for step in steps:
        for parameter in filled(model, step / 16).parameters():
            parameter.grad = ramp(parameter, 0.5)
        signals.append(update(1.0 + step % 2 / 8 + 4 * (step >= 24)).value)
    return signals


def online(model):
    ewc = OnlineEWC(model, 2.0, fisher_alpha=0.5, detector=Alarm(), snapshot_every=8)
    return ewc, lambda value: (ewc.add_gradient(), ewc.update(value))[1]


def monitor(model):
    params = dict(model.named_parameters())
    ewc = StreamingEWC(params, 2.0, 0.5, hold_fisher=True)
    watcher = DriftMonitor(ewc, Alarm(), snapshot_every=8)

    def update(value):
        ewc.pre_update(params, {name: p.grad for name, p in params.items()})
        return watcher.update(params, value)

    return watcher, update


def write_files():
    model = network()
    ewc = EWC(model, 2.0, decay=0.5)
    ewc.consolidate(fisher=fisher(model))
    ewc.save(HERE / "ewc.safetensors")
    torch.save(ewc.state_dict(), HERE / "ewc_state_dict.pt")
    expected = {}
    for make in online, monitor:
        saved, update = make(model := network())
        stream(update, model, range(27))  # The loss has risen, and the alarm is yet to come.
        saved.save(HERE / f"{make.__name__}.safetensors")
        expected["signals"] = stream(update, model, range(27, 40))
    expected["penalty"] = saved.ewc.penalty(dict(model.named_parameters()))
    (HERE / "stream.json").write_text(json.dumps(expected) + "\n")


def write_folder(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=2)
    model = network()
    given = fisher(model)
    ewc = EWC(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), 2.0, decay=0.5)
    ewc.consolidate(fisher=given)
    ewc.save("sharded")  # Its index records the path, so this is run from within the folder.
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    write_folder(int(sys.argv[1])) if sys.argv[1:] else write_files()
