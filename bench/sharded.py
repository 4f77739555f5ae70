"""Sharded models on two CPU ranks of one thread each: the Fisher, and a step of DeepSpeed's."""

import functools
import importlib.util
import os
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gpu_ewc.torch import EWC, diagonal_fisher

from . import runner
from .architectures import of_next_tokens
from .contest import PLAIN
from .kronecker import BARE
from .runner import OURS, Case

RANKS, VOCABULARY = 2, 4096


def language_model(name, quick):
    torch.manual_seed(0)
    width, sizes = 8 if quick else 384, {"vocab_size": VOCABULARY, "num_hidden_layers": 4}
    sizes |= {"hidden_size": width, "num_attention_heads": 2 if quick else 6}
    if name == "GPT-2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    config = transformers.LlamaConfig(**sizes, intermediate_size=width * 8 // 3)
    return transformers.LlamaForCausalLM(config).eval()


def texts(count, length):
    generator = torch.Generator().manual_seed(dist.get_rank())
    ids = torch.randint(VOCABULARY, (count, 8, length), generator=generator)
    return [{"input_ids": batch, "labels": batch} for batch in ids]


def fisher(name, length, quick):
    model, mesh = language_model(name, quick), init_device_mesh("cpu", (RANKS,))
    layers = model.transformer.h if name == "GPT-2" else model.model.layers
    for module in *layers, model:
        fully_shard(module, mesh=mesh)
    batches = texts(2 if quick else 8, length)

    def plain():
        for batch in batches:
            of_next_tokens(model, batch).sum().backward()
        model.zero_grad()

    ours = functools.partial(diagonal_fisher, model, batches, kind="sampled", progress=False)
    ours(max_samples=8)
    contestants = {OURS: ours, PLAIN: plain}
    options = {"yardsticks": tuple(contestants), "rounds": 3, "long": True}
    return Case("FSDP2 Fisher", f"{name}, 8 × {length} tokens", contestants, **options)


def steps(stage, quick):
    import deepspeed

    (batch,) = texts(1, 64)

    def contestant(**options):
        model = language_model("Llama", quick)
        config = {"train_micro_batch_size_per_gpu": 8, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 5_000_000}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if options:
            (ewc := EWC(engine, 1.0, **options)).consolidate([batch], progress=False)
            ewc.attach(engine)

        def step():
            engine.backward(-of_next_tokens(engine, batch).mean())
            engine.step()

        step(), step()
        return step

    contestants = {OURS: contestant(curvature="diagonal"), BARE: contestant()}
    contestants["with Kronecker curvature"] = contestant(curvature="kronecker")
    options = {"yardsticks": tuple(contestants), "rounds": 7, "long": True}
    return Case("DeepSpeed step", f"Llama, 8 × 64 tokens, ZeRO {stage}", contestants, **options)


def _rank(rank, folder, path, quick, only):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    sizes = [("Llama", 4)] if quick else [("Llama", 64), ("Llama", 16), ("GPT-2", 64)]
    cases = {f"Fisher {x}": functools.partial(fisher, *x, quick) for x in sizes}
    for stage in (1, 2, 3) if importlib.util.find_spec("deepspeed") else ():
        cases[f"step {stage}"] = functools.partial(steps, stage, quick)
    results = runner.run(cases, "cpu", f"{folder}/unused" if rank else path, quick, only)
    dist.barrier()
    os._exit(bool(results["failures"]))  # Gloo's threads may abort an orderly exit.


def main(path, quick, only):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, path, quick, only), RANKS)
