"""What `diagonal_fisher` costs the host on a GPU: waits for the device, and time to launch.

On the stand-ins the timed kernels do nothing, so the time lacks the driver's share of each launch.
"""

import contextlib
import itertools

import torch
import transformers

from gpu_ewc.torch import diagonal_fisher
from gpu_ewc.torch.fisher.terms import Dense, Lookup, Outer
from gpu_ewc.torch.fisher.totals import Totals
from gpu_ewc.torch.fisher.uses import Part
from tests.standins import machine

from .runner import OURS, Case
from .workloads import fitting, llama_config, shapes

BATCH, TOKENS = 8, 2  # The stand-ins do run the embedding's sort of the tokens.


def waits():
    """How often the host waits in each of three batches of a narrow Llama with 16 layers."""
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32}
    model = transformers.LlamaForCausalLM(llama_config("Llama 1B", **sizes)).cuda()
    ids, counts = torch.randint(64, (BATCH, 16)), [machine.state().waits]

    def batches():
        for _ in range(3):
            yield {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
            counts.append(machine.state().waits)

    diagonal_fisher(model, batches(), progress=False)
    return [after - before for before, after in itertools.pairwise(counts)]


def squaring(name):
    """The squares of one batch's gradients, from each layer's input and its output's gradient."""

    def rows(width):
        return torch.zeros(BATCH, TOKENS, width, device="cuda", dtype=torch.bfloat16)

    like = torch.empty((), device="cuda")
    totals = Totals({str(i): like.expand(shape) for i, shape in enumerate(shapes(name))})
    terms = [[(Outer if len(s) == 2 else Dense)(*map(rows, s))] for s in shapes(name)]
    ids = torch.randint(len(totals.sums["0"]), (BATCH, TOKENS), device="cuda")
    terms[0].append(Lookup(ids, terms[0][0].right))  # The head is tied to the embedding.

    parts = [Part(name, 0, total.shape) for name, total in totals.sums.items()]

    def square():
        with machine.setting("dry", True) if machine.served else contextlib.nullcontext():
            for pair in zip(parts, terms):
                totals.add(*pair)

    notes = {}
    if machine.served:
        machine.launches.clear(), square()
        notes = {"launches": len(machine.launches), "waits": waits()}
    workload = f"{name}, batch {BATCH}"
    options = {"yardsticks": (OURS,), "host_only": True, "notes": notes}
    return Case("host time of the squaring", workload, {OURS: square}, **options)


def cases(device, quick):
    name = "toy Llama" if quick else fitting(["Llama 1B", "Llama 135M"], 5, device)
    return {"host time of the squaring": lambda: squaring(name)}
