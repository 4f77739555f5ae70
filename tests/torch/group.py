"""What the scripts that run on every rank share. They take rank, world, folder and device."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..standins import machine

RANK, WORLD, FOLDER, KIND = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
DEVICE = torch.device(KIND, RANK if KIND == "cuda" else None)
os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE=str(WORLD))
os.environ.update(LOCAL_WORLD_SIZE=str(WORLD), MASTER_ADDR="127.0.0.1")

TOKENS = torch.randint(7, (2, 9, 2), generator=torch.Generator().manual_seed(1)).to(DEVICE)
# From the third on, a rank has no batch at all.
PARTS = [[slice(0, 9)]] if WORLD == 1 else [[slice(0, 4), slice(4, 7)], [slice(7, 9)], [], []]
OWN, ALL = [tuple(TOKENS[:, part]) for part in PARTS[RANK]], [tuple(TOKENS)]


def network():
    """With tied weights, 7 rows (uneven shards) and 1 row (empty shards)."""
    torch.manual_seed(0)
    narrow = nn.Sequential(nn.Linear(5, 1), nn.Tanh(), nn.Linear(1, 5))
    model = nn.Sequential(nn.Embedding(7, 5), nn.LayerNorm(5), narrow, nn.Linear(5, 7))
    model[3].weight = model[0].weight
    return model.to(DEVICE)


def with_adapters(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0", "2.2", "3"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def barrier():
    dist.all_reduce(torch.zeros(1, device=DEVICE))  # The stand-ins have no `dist.barrier`.


def whole(tensors):
    return {
        n: t.to(DEVICE).full_tensor() if isinstance(t, DTensor) else t for n, t in tensors.items()
    }


def same(ours, theirs):
    if isinstance(ours, dict):  # ZeRO 3's are flat.
        ours = {name: x.reshape(theirs[name].shape) for name, x in whole(ours).items()}
    floor = 1e-6 if KIND == "cpu" else 1e-5  # Offloaded steps round as the CPU does.
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=floor, check_device=False)


def run(checks):
    torch.set_num_threads(1)
    if KIND == "cuda" and machine.served:  # FSDP2 needs it, but torch.compile cannot take it.
        torch.accelerator.current_stream = torch.cuda.current_stream
    backend = "gloo" if KIND == "cpu" else "cuda:gloo" if machine.served else "nccl"
    dist.init_process_group(
        backend, f"file://{FOLDER}/store-{WORLD}", timedelta(seconds=60), WORLD, RANK
    )
    for check in checks:
        if os.environ.get("CHECKS", check.__name__) in check.__name__:
            check()
    barrier()
    dist.destroy_process_group()
    print("passed", flush=True)
    # Device meshes keep gloo's threads alive. One that frees a tensor while Python is shutting down
    # aborts the process (https://github.com/pytorch/pytorch/pull/179291), so it does not shut down.
    os._exit(0)
