"""No decision of the estimator needs results that repeat exactly, and TF32 does not reach it."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from gpu_ewc.torch import diagonal_fisher
from gpu_ewc.torch.fisher import terms

from ..standins import machine
from .models import Net, classifier, hugging_face
from .reference import assert_matches, loop, rows, slow
from .test_fisher import both_kinds, check, data


def jitter(values, size):
    return values * (1 + size * (2 * torch.rand_like(values) - 1))


def unrepeatable(x, size):
    """`x`, whose gradient comes back a little different each time."""
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda delta: jitter(delta, size))
    return x


@both_kinds
@pytest.mark.parametrize("size", [2, 5])
def test_a_noisy_backward_pass_keeps_right_rows_fast_and_finds_wrong_ones(device, kind, size):
    model = classifier("linear", "flattened", "time-major", "shared rows")
    model.insert(-1, Net(lambda _, x: unrepeatable(x, 0.03)))
    fisher = diagonal_fisher(model.to(device), [data(size, 4, 5)], kind=kind)
    assert {name.partition(".")[0] for name in slow(fisher)} == {"4"}


def test_one_faint_row_in_the_place_of_another_samples_is_found(device):
    def run(self, x):
        order = torch.tensor([0, 1, 5, 3, 4, 2], device=x.device) if len(x) == 2 else slice(None)
        rows = self.a(x.flatten(0, 1)[order])[order].view(len(x), 3, 3)
        return rows[:, :2].sum(1) + 0.01 * rows[:, 2]

    check(Net(run, a=nn.Linear(5, 3)), *data(2, 3, 5), 2, "exact", device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_bfloat16_model_on_a_gpu_keeps_its_fast_rules(name):
    batch = torch.randint(11, (4, 64)) if name == "llama" else torch.randn(4, 3, 32, 32)
    model = hugging_face(name).to("cuda", torch.bfloat16)
    assert not slow(diagonal_fisher(model, [batch], kind="sampled"))


class WithLoss(nn.Module):
    def __init__(self, shift, finish):
        super().__init__()
        self.table, self.shift, self.finish = nn.Embedding(7, 7), shift, finish

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return {"logits": logits}
        aligned = logits[:, : logits.shape[1] - self.shift].mT, labels[:, self.shift :]
        return {"logits": logits, "loss": self.finish(functional.cross_entropy(*aligned))}


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    "finish",
    [lambda loss: jitter(loss, 1e-3), lambda loss: 0.01 * loss + 3, torch.Tensor.bfloat16],
    ids=["noisy", "weighted", "rounded"],
)
def test_the_shift_of_the_labels_is_read_from_an_inexact_loss(device, shift, finish):
    model, (ids, labels) = WithLoss(shift, finish), torch.randint(7, (2, 3, 900))
    samples = [
        (lambda m, i=i: m(ids[[i]])["logits"][0, : 900 - shift], labels[i, shift:])
        for i in range(3)
    ]
    expected, batch = loop(model, samples), {"input_ids": ids, "labels": labels}
    assert_matches(diagonal_fisher(model.to(device), [batch], kind="empirical"), expected)


def precisions():
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    return [x.fp32_precision for x in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)]


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_for_the_estimate_alone(device, request, target, name, value):
    def convolve(self, x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=torch.backends.cudnn.allow_tf32):
            return self.a(x)  # as wav2vec2 does, which fails if the old and new switches disagree

    request.addfinalizer(functools.partial(setattr, target, name, getattr(target, name)))
    setattr(target, name, value)
    model = nn.Sequential(Net(convolve, a=nn.Conv1d(4, 4, 1)), nn.Conv1d(4, 4, 1), classifier())
    (x, y), before = data(6, 4, 5), precisions()
    expected = loop(model, rows(x, y))
    assert_matches(diagonal_fisher(model.to(device), [(x, y)], kind="empirical"), expected, 1e-5)
    assert precisions() == before and getattr(target, name) == value


def test_a_later_change_of_precision_still_reaches_matrix_products(request):
    request.addfinalizer(functools.partial(setattr, torch.backends, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.fp32_precision = "ieee"
    diagonal_fisher(nn.Linear(4, 3), [torch.randn(2, 4)])
    torch.backends.fp32_precision = "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.gpu
@pytest.mark.standin
def test_a_larger_model_gets_larger_tiles(monkeypatch):
    monkeypatch.setattr(terms, "_TILE", {False: 64})
    term, launches = terms.Outer(*torch.rand(2, 4, 3, 32, device="cuda")), []
    for model_size in 1, 16 * 4 * 32 * 32:
        machine.launches.clear()
        terms.add_squares(total := torch.zeros(32, 32, device="cuda"), [term], model_size)
        torch.testing.assert_close(total, (term.left.mT @ term.right).square().sum(0))
        launches.append(len(machine.launches))
    assert launches == [0, 1]  # Tiles of one sample need no kernel of ours.
