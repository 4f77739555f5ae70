import copy
import shutil

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from gpu_ewc.torch import EWC, AdamW
from gpu_ewc.transformers import EWCCallback

from .torch.conftest import device, seeded  # noqa: F401
from .torch.models import hugging_face
from .torch.training import Twins, shift, step

IDS = torch.randint(2, 11, (32, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_accelerator():
    AcceleratorState._reset_state(True)


def protected(name="llama"):
    model = hugging_face(name)
    ewc = EWC(model, 0.5)
    ewc.consolidate([IDS])
    shift(model, 0.02)
    return model, ewc


def trainer(model, folder, kind=transformers.Trainer, options=None, **settings):
    defaults = {"max_steps": 4, "max_grad_norm": 0, "learning_rate": 1e-2, "adam_epsilon": 1e-2}
    defaults |= {"save_strategy": "no", "use_cpu": True, "logging_steps": 1, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, report_to=[], **{"per_device_train_batch_size": 2} | defaults | settings
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With more, the Trainer uses DataParallel.
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    return kind(model, arguments, train_dataset=data, **options or {})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"gradient_checkpointing": True},
        {"bf16": True},
        pytest.param({"fp16": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_update_equals_that_of_a_penalised_loss(tmp_path, device, settings):  # noqa: F811
    if "fp16" in settings and device == "cpu":
        pytest.skip("the Trainer scales losses only on a GPU")
    model, ewc = protected()
    twin, fisher, anchor = copy.deepcopy(model), ewc.fisher, ewc.anchor

    class Penalised(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            named = twin.named_parameters()
            terms = ((fisher[n].to(p) * (p - anchor[n].to(p)) ** 2).sum() for n, p in named)
            share = self.args.gradient_accumulation_steps
            return super().compute_loss(*args, **kwargs) + 0.25 * sum(terms) / share

    settings = {**settings, "use_cpu": device == "cpu"}
    ours = trainer(model, tmp_path, options={"callbacks": [EWCCallback(ewc)]}, **settings)
    ours.train()
    trainer(twin, tmp_path, Penalised, **settings).train()
    tolerance = 1e-3 if {"bf16", "fp16"} & set(settings) else 1e-6
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=tolerance, rtol=0)
    assert not ewc.internals.is_attached(ours.optimizer)


def test_loggers_see_the_penalty(tmp_path):
    seen = []

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(logs.get("ewc_penalty"))

    model, ewc = protected()
    run = trainer(model, tmp_path, options={"callbacks": [Logger(), EWCCallback(ewc)]})
    run.train()
    assert seen[3] == run.state.log_history[3]["ewc_penalty"] == ewc.penalty().item()


def test_two_callbacks_keep_their_states_apart(tmp_path):
    model, first = protected()
    (second := EWC(model, 7.0)).consolidate([IDS])
    settings = {"save_strategy": "steps", "save_steps": 2}
    options = {"callbacks": [EWCCallback(first), EWCCallback(second)]}
    (run := trainer(model, tmp_path, options=options, **settings)).train()
    total = (first.penalty() + second.penalty()).item()
    assert run.state.log_history[3]["ewc_penalty"] == pytest.approx(total)
    first.ewc_lambda = second.ewc_lambda = 0
    run.train(str(tmp_path / "checkpoint-2"))
    assert (first.ewc_lambda, second.ewc_lambda) == (0.5, 7.0)


def test_our_adamw_in_the_trainer(tmp_path):
    model, ewc = protected()
    twin_ewc = copy.deepcopy(ewc)
    optimizers = AdamW(model.parameters(), ewc=ewc), torch.optim.AdamW(twin_ewc.model.parameters())
    for each, optimizer in zip((ewc, twin_ewc), optimizers):
        options = {"callbacks": [EWCCallback(each)], "optimizers": (optimizer, None)}
        trainer(each.model, tmp_path, options=options).train()
    torch.testing.assert_close(model.state_dict(), twin_ewc.model.state_dict())


@pytest.mark.parametrize("lora", [False, True])
def test_checkpoints_link_one_copy_and_resume_from_anywhere(tmp_path, lora):
    def build():
        torch.manual_seed(0)
        if not lora:
            return hugging_face("llama")
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(hugging_face("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))

    model, fresh = build(), build()
    ewc, empty = EWC(model, 50.0), EWC(fresh, 0.0)
    ewc.consolidate([IDS])
    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 3}
    trainer(model, tmp_path / "a", options={"callbacks": [EWCCallback(ewc)]}, **settings).train()
    files = sorted((tmp_path / "a").rglob("*ewc*"))
    assert (len(files), len({file.stat().st_ino for file in files})) == (3, 1)
    moved = shutil.move(tmp_path / "a" / "checkpoint-2", tmp_path / "moved")
    options = {"callbacks": [EWCCallback(empty)]}
    trainer(fresh, tmp_path / "b", options=options, **settings).train(str(moved))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), atol=0, rtol=0)
    (moved / "ewc.safetensors").unlink()
    empty.reset()
    with pytest.raises(ValueError, match="holds no EWC state"):
        trainer(fresh, tmp_path / "c", options=options).train(str(moved))


def test_a_changed_state_is_saved_again(tmp_path):
    model, ewc = protected()

    class Stronger(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            ewc.ewc_lambda = 1 + state.global_step // 2

    options = {"callbacks": [EWCCallback(ewc), Stronger()]}
    trainer(model, tmp_path, options=options, save_strategy="steps", save_steps=1).train()
    for number, strength in enumerate([1, 1, 2, 2], 1):
        ewc.load(tmp_path / f"checkpoint-{number}" / "ewc.safetensors")
        assert ewc.ewc_lambda == strength


def test_an_accelerate_prepared_optimizer():
    t, accelerator = Twins(), Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, ours = accelerator.prepare(t.model, torch.optim.Adam(t.model.parameters()))
    t.ewc.attach(ours)
    for i in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(t.loss(model, i))
            ours.step()
    loss = (t.loss(t.twin, 0) + t.loss(t.twin, 1)) / 2 + t.penalty(t.twin)
    step(torch.optim.Adam(t.twin.parameters()), loss)
    t.assert_equal()


def adapted():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(hugging_face("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize("bf16", [False, True])
def test_a_budget_is_one_line_and_resumes(tmp_path, bf16):
    def train(resume=None):
        AcceleratorState._reset_state(True)
        callback = EWCCallback(budget=1e-3, samples=32, length=6)
        settings = {"max_steps": 100, "save_strategy": "steps", "save_steps": 60, "bf16": bf16}
        settings |= {
            "learning_rate": 3e-3,
            "adam_epsilon": 1e-8,
            "logging_steps": 50,
            "lr_scheduler_type": "constant",
        }
        settings |= {"per_device_train_batch_size": 32}
        run = trainer(adapted(), tmp_path, options={"callbacks": [callback]}, **settings)
        run.train(resume)
        return run, callback.ewc

    (run, ewc), (resumed, _) = train(), train(str(tmp_path / "checkpoint-60"))
    assert 2e-4 < ewc.drift() < 1.5e-3 and ewc.model is run.model
    logs = run.state.log_history[1]
    assert (logs["ewc_drift"], logs["ewc_lambda"]) == (
        ewc.report().history[-1].drift,
        ewc.ewc_lambda,
    )
    torch.testing.assert_close(resumed.model.state_dict(), run.model.state_dict(), atol=0, rtol=0)


def test_the_callback_takes_old_batches_and_keeps_its_anchor(tmp_path):
    callback = EWCCallback(ewc_lambda=3.0, batches=iter([IDS]))
    run = trainer(hugging_face("llama"), tmp_path, options={"callbacks": [callback]})
    anchor = copy.deepcopy(dict(run.model.named_parameters()))
    run.train(), run.train()
    assert callback.ewc.fisher_info["samples"] == len(IDS)
    torch.testing.assert_close(callback.ewc.anchor, anchor)
    assert "ewc_drift" not in run.state.log_history[0]


def test_the_callbacks_options_are_checked_at_once():
    with pytest.raises(TypeError, match="either a budget"):
        EWCCallback()
    with pytest.raises(TypeError, match="either an EWC, or the options"):
        EWCCallback(protected()[1], budget=0.1)
    with pytest.raises(TypeError, match="budgets"):
        EWCCallback(budgets=0.1)


def test_a_kill_just_after_the_trainers_own_save_loses_nothing(tmp_path):
    class Killed(EWCCallback):
        def on_save(self, *args, **kwargs):
            raise KeyboardInterrupt

    model, ewc = protected()
    settings = {"save_strategy": "steps", "save_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        trainer(model, tmp_path, options={"callbacks": [Killed(ewc)]}, **settings).train()
    empty = EWC(model, 0.0)
    trainer(model, tmp_path, options={"callbacks": [EWCCallback(empty)]}, **settings).train(True)
    torch.testing.assert_close(empty.fisher, ewc.fisher)


def test_a_checkpoint_from_before_the_first_task_keeps_the_current_state(tmp_path):
    model, ewc = protected()
    first = {"callbacks": [EWCCallback(EWC(model, 0.0))]}
    with pytest.warns(UserWarning, match="protects nothing"):
        trainer(model, tmp_path, options=first, save_strategy="steps", max_steps=1).train()
    trainer(model, tmp_path, options={"callbacks": [EWCCallback(ewc)]}).train(True)
    assert ewc.is_active
