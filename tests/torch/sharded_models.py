"""Models whose Fisher has to come out the same when they are sharded, by the same routes."""

import functools

import torch
from torch import nn

from gpu_ewc.torch import diagonal_fisher

from .group import DEVICE, PARTS, RANK, same
from .models import Net, Scale, experts, hugging_face, shaken, sorted_rows


def _seeded(build):
    def seeded():
        torch.manual_seed(0)
        return shaken(build()).to(DEVICE)

    return seeded


def _language(name, checkpointed=False):
    model = hugging_face(name)
    if checkpointed:
        model.gradient_checkpointing_enable()
    return model


def _between(middle):
    """The `middle` has no module inside that only some batches would run."""
    return nn.Sequential(nn.Linear(4, 4), middle, nn.Flatten(), nn.Linear(12, 3))


def _stacked_experts():
    def run(self, x):
        parts = {k: functools.partial(nn.functional.linear, weight=getattr(self, k)) for k in "ab"}
        return experts(Net(None, gate=self.gate, **parts), x)

    return Net(run, gate=nn.Linear(4, 2), a=torch.randn(4, 4), b=torch.randn(4, 4))


def _chosen():
    """Only the last two samples, which are the second rank's, use `b`."""
    marks = _ROWS[7:, 0, 0]

    def run(self, x):
        out = torch.zeros_like(x)
        for weight, rows in (self.a, ~self.late), (self.b, self.late):
            if rows.any():
                out = out.index_put((rows,), nn.functional.linear(x[rows], weight))
        return out

    middle = Net(run, a=torch.randn(4, 4), b=torch.randn(4, 4))
    model = _between(middle)
    model.register_forward_pre_hook(
        lambda _, x: setattr(middle, "late", torch.isin(x[0][:, 0, 0], marks))
    )
    return model


_GENERATOR = torch.Generator().manual_seed(2)
_IDS = torch.randint(1, 11, (9, 5), generator=_GENERATOR).to(DEVICE)
_ROWS, _LABELS = torch.randn(9, 3, 4, generator=_GENERATOR).to(DEVICE), _IDS[:, 0] % 3


def _texts(part):
    return {"input_ids": _IDS[part], "labels": _IDS[part]}


def _rows(part):
    return _ROWS[part], _LABELS[part]


#: A constructor, the batch for a slice of nine samples, and the parameters that have no rule.
CASES = {
    "llama": (lambda: _language("llama"), _texts, set()),
    "checkpointed": (lambda: _language("llama", True), _texts, set()),
    "gpt2": (lambda: _language("gpt2"), _texts, set()),
    "experts": (lambda: _between(_stacked_experts()), _rows, set()),
    "one expert for each rank": (_chosen, _rows, set()),
    "sorted": (lambda: _between(Net(sorted_rows, a=nn.Linear(4, 4))), _rows, set()),
    "computed": (
        lambda: _between(Net(lambda s, x: x * (s.p * s.p), p=torch.randn(4))),
        _rows,
        set(),
    ),
    "no rule": (
        lambda: _between(Net(lambda s, x: Scale.apply(x, s.p), p=torch.randn(4, 4))),
        _rows,
        {"1.p"},
    ),
}
CASES = {name: (_seeded(build), *rest) for name, (build, *rest) in CASES.items()}


def compare(sharded, single, batch, alone):
    for kind in ["empirical"] + ["exact"] * (batch is _rows):
        ours = diagonal_fisher(sharded, map(batch, PARTS[RANK]), kind=kind)
        theirs = diagonal_fisher(single, [batch(slice(None))], kind=kind)
        same(ours, theirs)
        assert {name for name, route in ours.routes.items() if route == "per-sample"} == alone, (
            ours.routes
        )
