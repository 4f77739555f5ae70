"""Hugging Face's and Lightning's Trainers on two ranks, against one process."""

import contextlib
import copy
import functools
import importlib
import itertools
import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import gpu_ewc.lightning
from gpu_ewc.torch import EWC
from gpu_ewc.transformers import EWCCallback

from ..test_lightning import Classifier, fit, task
from .group import FOLDER, RANK, WORLD, barrier, run, whole
from .models import hugging_face
from .training import step

IDS = torch.randint(2, 11, (2, 24, 6), generator=torch.Generator().manual_seed(0))
OLD, NEW = [{"input_ids": ids, "labels": ids} for ids in IDS[0].split(4)], IDS[1]
SETTINGS = {"ewc_lambda": 0.5}, {"ewc_lambda": 5.0, "curvature": "kronecker"}
NAMES = itertools.count()


def language_model():
    torch.manual_seed(0)
    return hugging_face("llama")


def consolidated(options):
    (ewc := EWC(language_model(), **options)).consolidate(OLD, kind="empirical", process_group=None)
    return ewc


def alone(options):
    """Three steps on eight sequences each."""
    ewc = consolidated(options)
    ewc.attach(
        optimizer := torch.optim.AdamW(ewc.model.parameters(), 1e-2, eps=1e-2, weight_decay=0)
    )
    for ids in NEW.split(8):
        step(optimizer, ewc.model(ids, labels=ids).loss)
    return ewc.model.state_dict()


@contextlib.contextmanager
def as_on_gpus():
    """On CPUs, Accelerate would put DDP in the place of any other engine."""
    AcceleratorState._reset_state(True)
    choice = mock.patch.object(PartialState, "_prepare_backend")
    with choice as chosen, mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"):
        chosen.return_value = "gloo", DistributedType.MULTI_GPU
        yield


def train(model, callback, engine, folder=None, resume=None, steps=3):
    """The Trainer, after as many steps of two batches of two sequences on each rank."""
    AcceleratorState._reset_state(True)
    settings = {"learning_rate": 1e-2, "adam_epsilon": 1e-2, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"max_steps": steps, "max_grad_norm": 0, "save_steps": 2, "logging_steps": 1}
    settings |= {"train_sampling_strategy": "sequential", "disable_tqdm": True, "report_to": []}
    with as_on_gpus() if engine else contextlib.nullcontext():
        folder = folder or FOLDER / f"run-{next(NAMES)}"
        arguments = transformers.TrainingArguments(folder, use_cpu=not engine, **settings, **engine)
        data = [{"input_ids": ids, "labels": ids} for ids in NEW]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.train(resume and str(resume))
    return trainer


def weights(model):
    if not hasattr(next(model.parameters()), "ds_id"):
        return whole(model.state_dict())
    with importlib.import_module("deepspeed").zero.GatheredParameters(list(model.parameters())):
        return copy.deepcopy(model.state_dict())


def same(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=tolerance)


def under(engine, is_it):
    for options in SETTINGS:
        ewc = consolidated(options)
        trainer = train(ewc.model, EWCCallback(ewc), engine)
        assert is_it(trainer) and trainer.state.log_history[-2]["ewc_penalty"] > 0
        same(weights(ewc.model), alone(options))
    # The one line, with a budget on generated text, and then the same from its checkpoint.
    folder, results = FOLDER / f"resumed-{next(NAMES)}", []
    for resume in None, folder / "checkpoint-2":
        callback = EWCCallback(budget=1e-3, samples=8, length=6)
        trainer = train(model := language_model(), callback, engine, folder, resume, 9)
        results.append((weights(model), callback.ewc.report().history))
        barrier()
    same(results[0][0], results[1][0])
    assert results[0][1] and results[0][1][-1] == pytest.approx(results[1][1][-1], rel=1e-3)


def pytorch_ddp():
    under({}, lambda trainer: type(trainer.model_wrapped).__name__ == "DistributedDataParallel")


def pytorch_fsdp2():
    engine = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    under(engine, lambda trainer: type(trainer.model.model.layers[0]).__name__.startswith("FSDP"))


def deepspeed_stages():
    for stage in 1, 2, 3:
        config = dict.fromkeys(
            ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
        )
        config |= {"gradient_clipping": "auto", "zero_optimization": {"stage": stage}}
        under(
            {"deepspeed": config}, lambda x, n=stage: x.model_wrapped.zero_optimization_stage() == n
        )


class Sharded(Classifier):
    def configure_model(self):
        for module in self.net[0], self.net:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def pytorch_lightning():
    """Every rank gets the same batches, so that the mean gradient is one process's."""
    options = {"ewc_lambda": 30.0, "curvature": "kronecker"}
    (theirs := EWC(single := Classifier(), **options)).consolidate(task(0), process_group=None)
    theirs.attach(optimizer := single.configure_optimizers())
    for batch in 2 * task(1):
        step(optimizer, single.training_step(batch))
    fsdp2 = functools.partial(ModelParallelStrategy, WORLD, tensor_parallel_size=1)
    for kind, make in (Classifier, DDPStrategy), (Sharded, fsdp2):
        folder = FOLDER / f"lightning-{kind.__name__}"
        for resume in None, folder / "epoch=0.ckpt":
            callbacks = [gpu_ewc.lightning.EWCCallback(batches=task(0)[RANK::WORLD], **options)]
            callbacks += [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] * (not resume)
            settings = {"devices": WORLD, "use_distributed_sampler": False, "strategy": make()}
            fit(
                model := kind(),
                callbacks,
                task(1),
                2,
                resume,
                plugins=LightningEnvironment(),
                **settings,
            )
            same(weights(model), single.state_dict(), 1e-4)
            barrier()


run([pytorch_ddp, pytorch_fsdp2, pytorch_lightning, deepspeed_stages])
