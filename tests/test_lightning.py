"""Lightning's Trainer and Fabric, against a plain loop."""

import copy
import csv

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn, optim

from gpu_ewc.lightning import EWCCallback
from gpu_ewc.torch import EWC, AdamW, OnlineEWC, diagonal_fisher, fisher_from_optimizer

from .torch.training import shift

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
SETTINGS = {
    "diagonal": {"ewc_lambda": 30.0},
    "kronecker": {"ewc_lambda": 30.0, "curvature": "kronecker"},
    "budget": {"budget": 1e-3},
}
each_setting = pytest.mark.parametrize("options", SETTINGS.values(), ids=list(SETTINGS))


def task(seed, count=8):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 16, 6, generator=generator)
    return [(batch, batch[:, seed : seed + 3].argmax(1)) for batch in x]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), 0.02, eps=1e-3)


def fit(model, callbacks, data, epochs, resume=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    options = quiet | {"accelerator": "cpu", "enable_checkpointing": saves} | options
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **options)
    loaders = (torch.utils.data.DataLoader(x, None) for x in (data, data[:1]))
    trainer.fit(model, *loaders, ckpt_path=resume)
    return trainer


def protected(options, inner=False):
    model = Classifier()
    (ewc := EWC(model.net if inner else model, **options)).consolidate(task(0))
    return model, ewc


def same(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


@each_setting
@pytest.mark.parametrize("inner", [False, True])
def test_a_fit_with_accumulation_and_clipping_equals_a_plain_loop(options, inner):
    (model, ewc), (twin, theirs) = protected(options, inner), protected(options, inner)
    fit(model, [EWCCallback(ewc)], task(1), 2, accumulate_grad_batches=2, gradient_clip_val=0.1)
    theirs.attach(optimizer := twin.configure_optimizers())
    for i, batch in enumerate(task(1) * 2):
        (twin.training_step(batch) / 2).backward()
        if i % 2:
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            optimizer.step(), optimizer.zero_grad()
    same(model, twin, 1e-5)
    assert ewc.penalty() > 0


@each_setting
@pytest.mark.parametrize("form", ["empty", "consolidated", "own"])
def test_a_resumed_fit_equals_an_unbroken_one(tmp_path, options, form):
    model, ewc = protected(options)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(model, [EWCCallback(ewc), saver], task(1), 3)
    resumed, other = protected(options)
    if form == "empty":
        other.reset()
    callback = EWCCallback(batches=task(2), **options) if form == "own" else EWCCallback(other)
    fit(resumed, [callback], task(1), 3, tmp_path / "epoch=0.ckpt")
    same(model, resumed)
    assert callback.ewc.ewc_lambda == ewc.ewc_lambda and callback.ewc.penalty() == ewc.penalty()


@pytest.mark.parametrize("options", [*SETTINGS.values(), {"ewc_lambda": 3, "mode": "separate"}])
def test_a_fit_from_a_checkpoint_keeps_a_task_that_was_consolidated_since(tmp_path, options):
    model = Classifier()
    callback, path = EWCCallback(ewc := EWC(model, **options)), None
    with pytest.warns(UserWarning, match="protects nothing yet"):
        for index in range(3):
            anchor = copy.deepcopy(ewc.anchor)
            trainer = fit(model, [callback], task(index), index + 1, path)
            if index:
                torch.testing.assert_close(ewc.anchor, anchor)
            trainer.save_checkpoint(path := tmp_path / f"{index}.ckpt")
            ewc.consolidate(task(index))


def test_a_checkpoint_that_was_only_validated_is_not_resumed(tmp_path):
    model, ewc = protected(SETTINGS["diagonal"])
    trainer = fit(model, [callback := EWCCallback(ewc)], task(1), 1)
    trainer.save_checkpoint(path := tmp_path / "state.ckpt")
    trainer.validate(model, torch.utils.data.DataLoader(task(1), None), path, verbose=False)
    ewc.consolidate(task(1))
    shift(model)
    fisher = ewc.fisher
    fit(model, [callback], task(2), 1)
    torch.testing.assert_close(ewc.fisher, fisher)


def test_a_checkpoint_without_the_state(tmp_path):
    fit(Classifier(), [], task(1), 1).save_checkpoint(path := tmp_path / "plain.ckpt")
    model, ewc = protected(SETTINGS["diagonal"])
    with pytest.warns(UserWarning, match="holds no EWC state, so the current one stays"):
        fit(model, [EWCCallback(ewc)], task(1), 2, path)
    with pytest.raises(ValueError, match="holds no EWC state"):
        fit(model, [EWCCallback(EWC(model, 1.0))], task(1), 2, path)


def test_it_makes_its_own_and_logs(tmp_path):
    model, callback = Classifier(), EWCCallback(batches=task(0), budget=1e-3)
    trainer = fit(model, [callback], task(1), 2, logger=CSVLogger(tmp_path), log_every_n_steps=4)
    rows = list(csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()))
    assert [row["step"] for row in rows] == ["3", "7", "11", "15"]
    expected = callback.ewc.penalty().item(), callback.ewc.report().history[-1].drift
    assert (float(rows[-1]["ewc_penalty"]), float(rows[-1]["ewc_drift"])) == pytest.approx(expected)
    assert trainer.callback_metrics["ewc_lambda"] == pytest.approx(callback.ewc.ewc_lambda)
    assert not callback.ewc.internals.is_attached(trainer.optimizers[0])


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.other, self.automatic_optimization = nn.Linear(6, 3), False

    def training_step(self, batch):
        if self.training:
            for optimizer, part in zip(self.optimizers(), (self.net, self.other)):
                optimizer.zero_grad()
                self.manual_backward(nn.functional.cross_entropy(part(batch[0]), batch[1]))
                optimizer.step()

    def configure_optimizers(self):
        return [optim.SGD(part.parameters(), 0.1) for part in (self.net, self.other)]


def test_two_callbacks_and_two_optimizers_stay_apart(tmp_path):
    def callbacks(model):
        parts = {"net": (model.net, 1e9), "other": (model.other, 1e-3)}
        return [EWCCallback(EWC(*arguments), name=name) for name, arguments in parts.items()]

    first = callbacks(model := TwoOptimizers())
    for callback in first:
        callback.ewc.consolidate(task(0))
    fit(model, first, task(1), 1).save_checkpoint(tmp_path / "state.ckpt")
    distances = [max(row.distance for row in x.ewc.report()) for x in first]
    assert distances[0] < 1e-4 < 1e-2 < distances[1]
    second = callbacks(resumed := TwoOptimizers())
    fit(resumed, second, task(1), 1, tmp_path / "state.ckpt")
    assert [x.ewc.penalty() for x in second] == [x.ewc.penalty() for x in first]


@each_setting
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_low_precision_is_protected(options, precision):
    def change(**options):
        model, ewc = protected(options)
        before = copy.deepcopy(model).eval()(task(0)[0][0])
        fit(model, [EWCCallback(ewc)], task(1), 4, precision=precision)
        return (model.float().eval()(task(0)[0][0]) - before).norm()

    assert change(**options) < change(ewc_lambda=1e-9) / 2


def test_bad_arguments():
    ewc = EWC(nn.Linear(2, 2), 1.0)
    for arguments, options, message in [
        ([], {"budget": 0.02}, "batches="),
        ([ewc], {"budget": 0.02}, "either an EWC"),
        ([ewc.model], {}, "must be a gpu_ewc.torch.EWC"),
        ([], {"batches": []}, "either a budget"),
    ]:
        with pytest.raises(TypeError, match=message):
            EWCCallback(*arguments, **options)
    ewc.consolidate([torch.randn(3, 2)])
    with pytest.raises(ValueError, match="none of the model's parameters"):
        fit(Classifier(), [EWCCallback(ewc)], task(1), 1)


# ---- Fabric


@each_setting
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_fabrics_wrappers_work_as_plain_ones_do(tmp_path, options, precision):
    fabric, results = lightning.Fabric(accelerator="cpu", precision=precision), []
    for wrapped in True, False:
        plain = Classifier().net
        model, optimizer = fabric.setup(plain, inner := optim.Adam(plain.parameters(), 0.02))
        ewc = EWC(model if wrapped else plain, **options)
        ewc.consolidate(task(0))
        ewc.attach(optimizer if wrapped else inner)
        for x, y in task(1):
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
        results.append((plain, ewc))
    (first, ours), (second, theirs) = results
    same(first, second)
    assert ours.model is first and ours.anchor.keys() == dict(first.named_parameters()).keys()
    fabric.save(tmp_path / "state", {"ewc": ours})
    theirs.reset()
    fabric.load(tmp_path / "state", {"ewc": theirs})
    assert theirs.penalty() == ours.penalty() > 0


def test_the_other_calls_take_fabrics_wrappers():
    fabric, plain = lightning.Fabric(accelerator="cpu", precision="bf16-mixed"), Classifier().net
    online = OnlineEWC(model := fabric.setup(plain), 1.0)
    online.attach(optimizer := fabric.setup_optimizers(AdamW(plain.parameters())))
    fabric.backward(model(task(0)[0][0]).square().mean())
    optimizer.step()
    online.consolidate()
    torch.testing.assert_close(diagonal_fisher(model, task(0)), diagonal_fisher(plain, task(0)))
    assert fisher_from_optimizer(model, optimizer).keys() == online.anchor.keys()
