"""What each rank checks. Every one also works out the answer of a single process."""

import contextlib
import copy
import functools
import itertools
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from gpu_ewc._checkpoint import files
from gpu_ewc.torch import EWC, AdamW, OnlineEWC, diagonal_fisher
from gpu_ewc.torch.fisher.sharded import ShardedTotals

from ..data.format1 import write
from ..standins import machine
from ..test_monitor import Alarms
from . import sharded_models
from .group import (
    ALL,
    DEVICE,
    FOLDER,
    KIND,
    OWN,
    RANK,
    TOKENS,
    WORLD,
    barrier,
    network,
    run,
    same,
    whole,
    with_adapters,
)
from .models import Net
from .training import step


def shard(model, inner=2, mesh=None, **options):
    if KIND == "cuda":
        torch.cuda.set_device(DEVICE)  # which FSDP2 needs, and DDP does not
    mesh = mesh or init_device_mesh(KIND, (WORLD,))
    fully_shard(model[inner], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def loss(model, i=0):
    return model(TOKENS[0].roll(i, 1)).square().mean()


def train(pairs, make, steps=2):
    for model, ewc in pairs:
        optimizer = make(model, ewc)
        with ewc.attach(optimizer):
            for i in range(steps):
                step(optimizer, loss(model, i))


def sgd(model, _):
    return optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def fused(model, ewc):
    return AdamW(model.parameters(), 0.01, eps=1e-3, ewc=ewc)


def against_one_process(wrap, mode):
    single, model = network(), wrap(network())
    pairs = (single, EWC(single, 5.0, mode=mode)), (model, EWC(model, 5.0, mode=mode))
    (_, theirs), (_, ours) = pairs
    for kind, make in ("exact", sgd), ("empirical", fused):
        theirs.consolidate(ALL, kind=kind), ours.consolidate(OWN, kind=kind)
        same(ours.fisher, theirs.fisher), same(ours.anchor, theirs.anchor)
        assert ours.fisher_info == theirs.fisher_info
        train(pairs, make)
        same(ours.model.state_dict(), single.state_dict())
    for each, ewc in pairs:
        each.zero_grad()
        (loss(each) + ewc.penalty()).backward()
    gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (ours.model, single)]
    same(*gradients), same(ours.penalty(), theirs.penalty())
    same(*(torch.tensor([row[1:] for row in ewc.report()]) for ewc in (ours, theirs)))
    return ours, theirs


def replicas():
    ours, _ = against_one_process(DistributedDataParallel, "online")
    ours.save(FOLDER / f"replicas-{WORLD}")
    inner = EWC(ours.model, 1.0)  # as under a Trainer, which keeps the wrapper to itself
    inner.consolidate(OWN)
    assert inner.fisher_info["samples"] == 9
    with pytest.raises(ValueError, match="label is 9"):
        ours.consolidate([(TOKENS[0], TOKENS[1] * 0 + 9 * (RANK == 0))], kind="empirical")
    online = OnlineEWC(ours.internals.wrapper, 1.0, detector=Alarms())
    online.update(float(RANK))
    assert online.state_dict()["values"].item() == pytest.approx((WORLD - 1) / 2)


def shards():
    ours, theirs = against_one_process(shard, "separate")
    for name, parameter in ours.model.named_parameters():
        assert ours.fisher[name].placements == ours.anchor[name].placements == parameter.placements
        assert ours.fisher[name].to_local().shape == parameter.to_local().shape

    for make in sgd, fused:
        optimizer = make(ours.model, ours)
        weights = copy.deepcopy(ours.model.state_dict())
        with ours.attach(optimizer), torch.profiler.profile() as profile:
            optimizer.step()
        assert not [e.name for e in profile.events() if "c10d" in e.name]
        ours.model.load_state_dict(weights)

    for _ in range(2):
        ours.save(FOLDER / f"shards-{WORLD}")
    assert len(list((FOLDER / f"shards-{WORLD}").iterdir())) == 2
    theirs.save(FOLDER / f"whole-{WORLD}")
    barrier()
    # Among these are the checkpoints of earlier runs, with other numbers of ranks.
    for path in [*sorted(FOLDER.glob("shards-*")), FOLDER / f"whole-{WORLD}"]:
        for model in ours.model, theirs.model:
            loaded = EWC(model, 0.0)
            loaded.load(path)
            same(loaded.fisher, theirs.fisher), same(loaded.penalty(), theirs.penalty())
    loaded = EWC(ours.model, 0.0)
    loaded.load_state_dict(ours.state_dict())
    assert loaded.penalty() == ours.penalty()
    state = ours.state_dict()
    state["fisher"]["1.bias"].to_local().fill_(-1 if RANK == 0 else 1)
    with pytest.raises(ValueError, match="negative"):
        loaded.load_state_dict(state)
    assert loaded.penalty() == ours.penalty()


def a_save_removes_only_its_own():
    path = FOLDER / f"mixed-{WORLD}"
    ewc = EWC(shard(write.network().to(DEVICE), inner=3), 0.0)
    own = ["shards-train/000.tar", "shards-0123456789abcdef/rank-0.safetensors", "notes"]
    if RANK == 0:
        shutil.copytree(write.HERE / "sharded", path)
        own.append(f"{next(path.glob('shards-*')).name}/notes")
        for name in own:
            (path / name).parent.mkdir(exist_ok=True), (path / name).write_text("mine")
        (path / "other").mkdir(), (path / "other" / "gpu_ewc.json").write_text("mine")
    barrier()
    ewc.model[1].running_mean += 1  # A layer that has seen no data would not be held.
    ewc.load(path)  # as 0.1.0 wrote it, on two ranks
    for _ in range(2):
        ewc.save(path), ewc.load(path)
    same(ewc.fisher, write.fisher(write.network()))
    assert not ewc.model.train()[1].training
    for target in "notes", "other":
        with pytest.raises(OSError, match="Cannot save"):
            ewc.save(path / target)
    if RANK == 0:
        left = [file for file in path.rglob("*") if file.is_file()]
        assert sum(file.read_bytes() == b"mine" for file in left) == len(own) + 1
        assert len(left) == len(own) + 2 + WORLD


def a_failed_save_leaves_no_copy():
    path, ewc = FOLDER / f"failing-{WORLD}", EWC(shard(network()), 1.0)
    ewc.consolidate(fisher={n: torch.ones(p.shape) for n, p in ewc.model.named_parameters()})
    ewc.save(path)

    def contents():
        barrier()
        found = sorted(path.rglob("*"))
        barrier()
        return found

    before, full = contents(), OSError(28, "No space left on device")
    failures = {"pathlib.Path.write_text": 0, "safetensors.numpy.save_file": WORLD - 1}
    for target, rank in failures.items():
        broken = mock.patch(target, side_effect=full) if rank == RANK else contextlib.nullcontext()
        with broken, pytest.raises(OSError, match="No space") as caught:
            ewc.save(path)
        assert str(caught.value).count("Cannot save") == 1
        assert contents() == before

    killed, write_file = FOLDER / f"killed-{WORLD}", files.write

    def interrupt(*arguments):
        write_file(*arguments), barrier()
        if RANK == 0:
            shutil.copytree(path, killed)  # which is what a kill would leave
        raise KeyboardInterrupt

    with mock.patch.object(files, "write", interrupt), pytest.raises(KeyboardInterrupt):
        ewc.save(path)
    assert contents() == before
    if RANK == 0:
        (unfinished,) = (x for x in killed.glob("shards-*") if not (path / x.name).exists())
        (unfinished / ".0123456789abcdef.gpu_ewc.tmp").touch(), (unfinished / ".tmpAb3dE9").touch()
    ewc.load(killed), ewc.save(killed)
    assert len(list(killed.rglob("*"))) == len(before)

    write_atomically = files.write_atomically

    def fail_after_the_header(file, fill):
        write_atomically(file, fill)
        if file.name == "gpu_ewc.json":
            raise MemoryError

    broken = mock.patch.object(files, "write_atomically", fail_after_the_header)
    with broken, pytest.raises(MemoryError if RANK == 0 else RuntimeError):
        ewc.save(path)
    after = contents()
    assert after != before and len(after) == len(before)
    ewc.load(path)


def shards_after_a_skipped_step():
    single, model = network(), shard(network())
    for each in single, model:
        ewc, optimizer = EWC(each, 5.0), sgd(each, None)
        ewc.consolidate(fisher={n: torch.ones(p.shape) for n, p in each.named_parameters()})
        ewc.attach(optimizer)
        for i in range(4):
            each.zero_grad(set_to_none=i == 3)
            loss(each, i).backward()
            ewc.add_gradient() if i == 1 else optimizer.step()
    same(model.state_dict(), single.state_dict())


def offloaded():
    wrap = functools.partial(shard, offload_policy=CPUOffloadPolicy(pin_memory=KIND == "cuda"))
    ours, _ = against_one_process(wrap, "online")
    assert {f.to_local().device.type for f in ours.fisher.values()} == {"cpu"}
    ours.save(FOLDER / f"offloaded-{WORLD}")
    loaded = EWC(ours.model, 0.0)
    loaded.load(FOLDER / f"offloaded-{WORLD}")
    assert loaded.penalty() == ours.penalty()
    sharded_lora(wrap)


def replicas_keep_to_their_own_gpu():
    ewc = EWC(network(), 1.0)
    ewc.consolidate(OWN, process_group=dist.group.WORLD)
    assert ewc.fisher_info["samples"] == 9
    assert not machine.served or machine.state().contexts == 1 << RANK


def sharded_after_consolidating():
    single, model = network(), network()
    pairs = [(each, EWC(each, 5.0)) for each in (single, model)]
    for _, ewc in pairs:
        ewc.consolidate(ALL)
    shard(model)
    train(pairs, sgd, 3)
    same(model.state_dict(), single.state_dict())


def sharded_lora(wrap=shard):
    def build():
        model = network()
        model[3].weight = nn.Parameter(model[0].weight.detach().clone())
        return with_adapters(model)

    single, model = build(), wrap(build())
    pairs = (single, EWC(single, 5.0)), (model, EWC(model, 5.0))
    (_, theirs), (_, ours) = pairs
    theirs.consolidate(ALL), ours.consolidate(OWN)
    same(ours.fisher, theirs.fisher)
    train(pairs, sgd, 3)
    same(model.state_dict(), single.state_dict()), same(ours.penalty(), theirs.penalty())


def kronecker(cases=((DistributedDataParallel, False), (shard, False), (shard, True))):
    """Under DDP and FSDP2, with a tie, a diagonal, a parameter with no rule, and adapters."""

    def build(lora):
        model = network()
        model[2][1] = Net(lambda s, x: s.a(x, x).tanh(), a=nn.Bilinear(1, 1, 1).to(DEVICE))
        return with_adapters(model) if lora else model

    for wrap, lora in cases:
        models = build(lora), wrap(build(lora))
        pairs = [(model, EWC(model, 5.0, curvature="kronecker")) for model in models]
        (single, theirs), (_, ours) = pairs
        for kind, make in ("exact", sgd), ("empirical", fused):
            theirs.consolidate(ALL, kind=kind), ours.consolidate(OWN, kind=kind)
            assert ours.fisher_info == theirs.fisher_info
            same(ours.fisher.diagonal, theirs.fisher.diagonal)
            for block, factors in theirs.fisher.blocks.items():
                same(*([x.dense() for x in each] for each in (ours.fisher.blocks[block], factors)))
            train(pairs, make)
            same(ours.model.state_dict(), single.state_dict())
        same(*(torch.tensor([row[1:] for row in ewc.report()]) for ewc in (ours, theirs)))
        ours.save(path := FOLDER / f"kronecker-{WORLD}-{wrap is shard}-{lora}")
        barrier()
        for model in ours.model, single:
            (loaded := EWC(model, 0.0, curvature="kronecker")).load(path)
            same(loaded.penalty(), theirs.penalty())
        ours.load_state_dict(ours.state_dict())
        same(ours.penalty(), theirs.penalty())


def budget(wraps=(DistributedDataParallel, shard)):
    """The ranks keep the same samples and agree on λ, whatever their own batches are."""
    for wrap in wraps:
        models = network(), wrap(network())
        pairs = [(model, EWC(model, budget=1e-4, kept_samples=7)) for model in models]
        (single, theirs), (model, ours) = pairs
        theirs.consolidate(ALL), ours.consolidate(OWN)
        train(pairs, fused, 9)
        # So small a KL has few digits in float32, and λ follows it.
        torch.testing.assert_close(
            whole(ours.model.state_dict()), single.state_dict(), rtol=0, atol=1e-4
        )
        assert ours.report().history[-1] == pytest.approx(theirs.report().history[-1], rel=1e-2)
        ours.save(path := FOLDER / f"budget-{WORLD}-{wrap is shard}")
        barrier()
        for each in ours.model, single:
            (loaded := EWC(each, budget=1.0)).load(path)
            assert loaded.drift() == pytest.approx(theirs.drift(), rel=2e-2)
        ours.load_state_dict(ours.state_dict())
        ours.consolidate(OWN)
        optimizer = fused(model, ours)
        for _ in range(5):
            step(optimizer, model(TOKENS[0].repeat(1 + RANK, 1)).square().mean())
        histories = [None] * WORLD
        dist.all_gather_object(histories, ours.report().history)
        assert histories[0] and histories == [histories[0]] * WORLD


def other_engines():
    model = FullyShardedDataParallel(network(), device_id=TOKENS.device)
    for target in model, model.module:
        with pytest.raises(TypeError, match="FSDP1"):
            EWC(target, 1.0)


def fishers():
    for build, batches, alone in sharded_models.CASES.values():
        model, mesh = build(), init_device_mesh(KIND, (WORLD,))
        blocks = [
            m for m in model.modules() if type(m).__name__.endswith(("Block", "DecoderLayer"))
        ]
        for module in *(blocks or model[:2]), model:
            fully_shard(module, mesh=mesh)
        sharded_models.compare(model, build(), batches, alone)


def shards_refuse_what_one_process_does():
    mixing = network()
    mixing[2][1] = Net(lambda _, x: x - x.mean(0))
    for model, curvature in itertools.product([shard(mixing)], ("diagonal", "kronecker")):
        with pytest.raises(ValueError, match="affect each other"):
            EWC(model, 1.0, curvature=curvature).consolidate(OWN)
    for model, curvature in itertools.product(
        [network(), shard(network())], ("diagonal", "kronecker")
    ):
        with pytest.raises(TypeError):
            EWC(model, 1.0, curvature=curvature).consolidate([*ALL, None, *ALL], process_group=None)


def one_layers_whole_fisher_at_a_time():
    def reduce(totals, names):
        pending.append(len(totals.sums))
        original(totals, names)

    model = nn.Sequential(nn.Embedding(7, 5), *(nn.Linear(5, 5) for _ in range(6))).to(DEVICE)
    mesh, pending, original = init_device_mesh(KIND, (WORLD,)), [], ShardedTotals.reduce
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    with mock.patch.object(ShardedTotals, "reduce", reduce):
        diagonal_fisher(model, OWN, kind="exact")
    assert max(pending) == (2 if OWN else 0)  # a weight and its bias


def on_a_mesh_of_replicas_and_shards():
    mesh = init_device_mesh(KIND, (2, 2), mesh_dim_names=("replicas", "shards"))
    ours, theirs = against_one_process(functools.partial(shard, mesh=mesh), "separate")
    ours.save(FOLDER / "mesh")
    for model in ours.model, theirs.model, shard(network()):
        (loaded := EWC(model, 0.0)).load(FOLDER / "mesh")
        same(loaded.fisher, theirs.fisher)
    kronecker([(functools.partial(shard, mesh=mesh), False)])
    budget([functools.partial(shard, mesh=mesh)])


def tensor_parallelism_is_refused():
    mesh = init_device_mesh(KIND, (2, 2), mesh_dim_names=("shards", "tensors"))
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    parallelize_module(model, mesh["tensors"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    with pytest.raises(TypeError, match="tensor parallelism"):
        EWC(fully_shard(model, mesh=mesh["shards"]), 1.0).consolidate(ALL)


CHECKS = [replicas, shards, sharded_after_consolidating, sharded_lora, kronecker, budget]
CHECKS += [a_save_removes_only_its_own, a_failed_save_leaves_no_copy, shards_after_a_skipped_step]
CHECKS += [other_engines] if KIND == "cpu" else [offloaded]
CHECKS += [fishers, shards_refuse_what_one_process_does, one_layers_whole_fisher_at_a_time]
if WORLD == 4:
    CHECKS = [on_a_mesh_of_replicas_and_shards, tensor_parallelism_is_refused]
run([replicas_keep_to_their_own_gpu] * (KIND == "cuda") + CHECKS)
