"""What each rank checks under DeepSpeed. Each also works out the answer of a single process."""

import copy
import itertools

import deepspeed
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from gpu_ewc.torch import EWC, OnlineEWC, diagonal_fisher

from . import sharded_models
from .group import ALL, FOLDER, OWN, RANK, TOKENS, WORLD, barrier, network, run, same, with_adapters
from .models import Net

STAGES = 1, 2, 3


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [{"params": trained[:-2]}, {"params": trained[-2:], "lr": 0.05, "weight_decay": 0.0}]


def sgd(model):
    return optim.SGD(groups(model), 0.1, momentum=0.9, weight_decay=0.1)


def adam(model):
    return optim.AdamW(groups(model), 0.01, eps=1e-3)


def schedule(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def engine_for(model, stage, make=adam, zero=(), **config):
    # Without these, ZeRO 3 would keep so small a model whole.
    options = dict.fromkeys(["stage3_param_persistence_threshold", "stage3_max_reuse_distance"], 0)
    options |= {"stage3_prefetch_bucket_size": 8, "sub_group_size": 20, "reduce_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, **options, **dict(zero)},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    } | config
    optimizer = make(model)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule(optimizer), config=config
    )[0]


def loss(model, step, rank):
    return model(TOKENS[0].roll(step, 1)[rank : rank + 4]).float().square().mean()


def train(engine, steps=3):
    for step in range(2 * steps):
        engine.backward(loss(engine, step, RANK))
        engine.step()


def train_alone(model, optimizer, scheduler, steps=3, before_step=lambda: None):
    for step in range(steps):
        optimizer.zero_grad()
        for part, rank in itertools.product(range(2), range(WORLD)):
            (loss(model, 2 * step + part, rank) / (2 * WORLD)).backward()
        before_step()
        optimizer.step(), scheduler.step()


def weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().clone() for name, p in model.named_parameters()}


def pair(stage, make, build=network, engine_options=(), **options):
    """Ours under an engine, theirs alone, and a function that trains both."""
    single, engine = build(), engine_for(build(), stage, make, **dict(engine_options))
    theirs, ours = EWC(single, **options), EWC(engine.module, **options)
    theirs.attach(optimizer := make(single)), ours.attach(engine)
    scheduler = schedule(optimizer)

    def both(steps=3):
        train(engine, steps), train_alone(single, optimizer, scheduler, steps)

    return ours, theirs, both


def tasks(ours, theirs, both):
    for kind in "exact", "empirical":
        theirs.consolidate(ALL, kind=kind), ours.consolidate(OWN, kind=kind)
        assert ours.fisher_info == theirs.fisher_info, ours.fisher_info
        both()
        same(weights(ours.model), weights(theirs.model))
        same(ours.penalty(), theirs.penalty()), same(ours.anchor, theirs.anchor)
    same(*(torch.tensor([row[1:] for row in ewc.report()]) for ewc in (ours, theirs)))


def stages():
    for stage, curvature, make in itertools.product(
        (0, *STAGES), ("diagonal", "kronecker"), (sgd, adam)
    ):
        ours, theirs, both = pair(stage, make, ewc_lambda=5.0, curvature=curvature)
        tasks(ours, theirs, both)
        if stage == 3:
            assert not any(p.numel() for p in ours.model.parameters())
            sizes = [x.to_local().numel() for x in ours.anchor.values()]
            assert sizes and all(
                n <= -(-x.numel() // WORLD) for n, x in zip(sizes, ours.anchor.values())
            )


def checkpoints():
    """Among them are those of earlier runs, with other numbers of ranks."""
    for curvature in "diagonal", "kronecker":
        ours, theirs, _ = pair(
            3, adam, lambda: scaled(network()), ewc_lambda=5.0, curvature=curvature
        )
        theirs.consolidate(ALL), ours.consolidate(OWN)
        ours.save(FOLDER / f"zero-{curvature}-{WORLD}")
        theirs.save(FOLDER / f"zero-{curvature}-whole-{RANK}")
        barrier()
        moved = [scaled(network(), 2.0) for _ in range(3)]
        engine_for(moved[0], 3), engine_for(moved[1], 2)
        (expected := EWC(moved[2], 0.0)).load_state_dict(theirs.state_dict())
        for path, model in itertools.product(sorted(FOLDER.glob(f"zero-{curvature}-*")), moved):
            (loaded := EWC(model, 0.0)).load(path)
            same(loaded.penalty(), expected.penalty()), same(loaded.anchor, expected.anchor)
        (loaded := EWC(moved[0], 0.0)).load_state_dict(theirs.state_dict())
        same(loaded.penalty(), expected.penalty())
        barrier()


def scaled(model, factor=1.0):
    """With a parameter that has no axes."""
    model = Net(lambda s, x: s.a(x) * s.p, a=model, p=torch.tensor(1.5))
    for parameter in model.parameters():
        parameter.data *= factor
    return model


def consolidated_before_or_given():
    for stage, curvature in itertools.product(STAGES, ("diagonal", "kronecker")):
        single, model = network(), network()
        theirs, ours = (EWC(each, 5.0, curvature=curvature) for each in (single, model))
        theirs.consolidate(ALL), ours.consolidate(ALL, process_group=None)
        ours.attach(engine := engine_for(model, stage)), theirs.attach(optimizer := adam(single))
        train(engine), train_alone(single, optimizer, schedule(optimizer))
        same(weights(model), weights(single))
        if curvature == "diagonal":
            ours.consolidate(fisher=diagonal_fisher(engine, OWN)), theirs.consolidate(ALL)
            same(ours.fisher, theirs.fisher)


def clipping_comes_after_the_penalty():
    for stage in STAGES:
        single, engine = network(), engine_for(network(), stage, gradient_clipping=0.05)
        theirs, ours = EWC(single, 50.0), EWC(engine, 50.0)
        theirs.consolidate(ALL), ours.consolidate(OWN), ours.attach(engine)

        def clip(single=single, theirs=theirs):
            theirs.add_gradient()
            assert nn.utils.clip_grad_norm_(single.parameters(), 0.05) > 0.05

        train(engine), train_alone(single, optimizer := adam(single), schedule(optimizer), 3, clip)
        same(weights(engine.module), weights(single))


def offloaded_optimizers_and_unused_layers():
    def build():
        return Net(lambda s, x: s.a(x), idle=network()[2], a=network())

    offload = {"zero": {"offload_optimizer": {"device": "cpu"}}}
    for stage, options in itertools.product(STAGES, ({}, offload)):
        ours, theirs, both = pair(stage, adam, build, options, ewc_lambda=5.0)
        fisher = {name: torch.ones(p.shape) for name, p in theirs.model.named_parameters()}
        ours.consolidate(fisher=fisher), theirs.consolidate(fisher=fisher)
        both(4)
        same(weights(ours.model), weights(theirs.model))


def narrow_floats():
    """They round, so the yardstick is how far the penalty moves the result."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # PyTorch has it on every CPU.
    for stage, kind in itertools.product(STAGES, ("bf16", "fp16")):
        config = {kind: {"enabled": True} | ({"loss_scale": 128} if kind == "fp16" else {})}
        results = []
        for strength in 0.0, 5.0:
            ours, theirs, both = pair(
                stage, sgd, network, config, ewc_lambda=strength, curvature="kronecker"
            )
            theirs.consolidate(ALL), ours.consolidate(OWN)
            both(4)
            results += (
                torch.cat([*map(torch.flatten, weights(x.model).values())]) for x in (ours, theirs)
            )
        _, free, narrow, wide = results
        error = (narrow - wide).norm() / (free - wide).norm()
        assert narrow.itemsize == 2 and error < 0.1, (stage, kind, error)


def adapters():
    def build():
        return with_adapters(network())

    for stage in 2, 3:
        tasks(*pair(stage, sgd, build, ewc_lambda=5.0, curvature="kronecker"))
    untied = network()
    untied[3].weight = nn.Parameter(untied[0].weight.detach().clone())
    with pytest.raises(TypeError, match=r'ZeRO 3.*curvature="kronecker"'):
        EWC(engine_for(with_adapters(untied), 3), 1.0)


def budget():
    for stage in STAGES:
        ours, theirs, both = pair(stage, adam, budget=1e-4, kept_samples=7)
        theirs.consolidate(ALL), ours.consolidate(OWN)
        both(9)
        # So small a KL has few digits in float32, and λ follows it.
        torch.testing.assert_close(weights(ours.model), weights(theirs.model), rtol=0, atol=1e-4)
        assert ours.report().history[-1] == pytest.approx(theirs.report().history[-1], rel=1e-2)
        assert ours.drift() == pytest.approx(theirs.drift(), rel=2e-2)


def fishers():
    for stage, (build, batches, alone) in itertools.product((2, 3), sharded_models.CASES.values()):
        engine, single = engine_for(build(), stage), build()
        sharded_models.compare(engine, single, batches, alone)


def a_model_that_was_made_in_shards_stays_in_them():
    with deepspeed.zero.Init(dtype=torch.float32):
        model = nn.Sequential(nn.Embedding(7, 5), *(nn.Linear(5, 5) for _ in range(6)))
    with pytest.raises(RuntimeError, match=r"after deepspeed\.initialize"):
        EWC(model, 1.0).consolidate(OWN)
    engine, gathered, alive = engine_for(model, 3), [], []

    def note(layer, *_):
        gathered.append(
            torch.multiprocessing.reductions.StorageWeakRef(layer.weight.untyped_storage())
        )
        alive.append(sum(not each.expired() for each in gathered))

    for layer in model:
        layer.register_forward_pre_hook(note)
    assert set(diagonal_fisher(engine, OWN).routes.values()) == {"embedding", "linear"}
    assert max(alive) <= 2


def refusals():
    for stage in STAGES:
        ewc = EWC(model := network(), 1.0)
        ewc.consolidate(ALL, process_group=None)
        ewc.attach(early := adam(model))
        engine = engine_for(model, stage, lambda _, early=early: early)
        with pytest.raises(ValueError, match=r"attach\(engine\)"):
            train(engine, 1)
        engine = engine_for(network(), stage)
        (ewc := EWC(engine.module, 1.0)).consolidate(OWN)
        for optimizer in engine.optimizer, engine.basic_optimizer:
            with pytest.raises(TypeError, match=r"attach\(engine\)"):
                ewc.attach(optimizer)
        for call in ewc.add_gradient, ewc.penalty().backward:
            with pytest.raises(RuntimeError, match=r"attach\(engine\)"):
                call()
        with pytest.raises(TypeError, match="nor DeepSpeed"):
            OnlineEWC(engine, 1.0)
        with ewc.attach(engine), pytest.raises(RuntimeError, match="attached already"):
            ewc.attach(engine)
        with pytest.raises(ValueError, match="none of the model's parameters"):
            EWC(network(), 1.0).attach(engine)
    assert diagonal_fisher(engine, [TOKENS[0]]).info["kind"] == "exact"  # with no labels to go by
    with pytest.raises(ValueError, match="returns probabilities"):
        diagonal_fisher(engine_for(nn.Sequential(network(), nn.Sigmoid()), 3), ALL)
    deepspeed.utils.set_z3_leaf_modules(model := network(), [nn.LayerNorm])
    with pytest.raises(TypeError, match="LayerNorm is a leaf module"):
        diagonal_fisher(engine_for(model, 3), ALL)
    with pytest.raises(TypeError, match="Use save"):
        ewc.state_dict()
    for stage, config, message in [
        (0, {"bf16": {"enabled": True}}, "FP16_UnfusedOptimizer"),
        (
            1,
            {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
            "BF16_Optimizer",
        ),
    ]:
        engine = engine_for(network(), stage, **config)
        with pytest.raises(TypeError, match=message):
            EWC(engine, 1.0).attach(engine)
    inner = Net(
        lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=True), a=network(), b=nn.Linear(7, 7)
    )
    with pytest.raises(TypeError, match="use_reentrant=False"):
        diagonal_fisher(engine_for(copy.deepcopy(inner), 2), ALL)


CHECKS = [stages, checkpoints, consolidated_before_or_given, clipping_comes_after_the_penalty]
CHECKS += [
    offloaded_optimizers_and_unused_layers,
    narrow_floats,
    adapters,
    budget,
    fishers,
    refusals,
]
run(
    [*CHECKS, a_model_that_was_made_in_shards_stays_in_them]
    if WORLD == 2
    else [stages, checkpoints]
)
