"""The same script on real fairscale and on compat: equal results, equal files, and each resumes the other's."""

import contextlib
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.nn.data_parallel.fsdp.harness import (
    CLOSE,
    Model,
    adam,
    assert_same,
    from_first_rank,
    library,
    loss,
    on_ranks,
    snapshot,
    wrapped,
)


@dataclasses.dataclass
class Scenario:
    options: dict = dataclasses.field(default_factory=dict)
    change: object = None  # of the plain model, given the library
    micro_batches: int = 1
    no_sync: bool = False
    forwards: int = 1
    clip: tuple = ()
    gathers: bool = True  # fairscale gathers optimizer state only for flattened wrappers


def freeze_a_block(lib, model):
    model.blocks[1].requires_grad_(False)


def checkpoint_blocks(lib, model):
    for block in model.blocks:
        lib.checkpoint_wrapper(block)


def add_unused(lib, model):
    model.unused = nn.Linear(2, 2)


def widen_the_scalar(lib, model):
    model.scale = nn.Parameter(torch.tensor([0.7]))


def add_batch_norm(lib, model):
    model.blocks[0].norm = nn.BatchNorm1d(5)


def tie_under_another_name(lib, model):
    model.blocks[2].up.table = model.blocks[2].down.weight


UNFLATTENED = {"flatten_parameters": False}
SCENARIOS = {
    "nested": Scenario(),
    "unflattened": Scenario(UNFLATTENED, gathers=False),
    "unflattened blocks": Scenario({"inner": UNFLATTENED}, gathers=False),
    "unflattened root": Scenario({**UNFLATTENED, "inner": {"flatten_parameters": True}}, gathers=False),
    "no resharding": Scenario({"reshard_after_forward": False}),
    "root reshards": Scenario({"disable_reshard_on_root": False}),
    "mixed precision": Scenario({"mixed_precision": True}),
    "float32 reduction": Scenario({"mixed_precision": True, "fp32_reduce_scatter": True}),
    "bfloat16": Scenario({"mixed_precision": True, "compute_dtype": torch.bfloat16}),
    "predivided": Scenario({"gradient_predivide_factor": 3}),
    "frozen": Scenario(change=freeze_a_block),
    "checkpointed": Scenario(change=checkpoint_blocks),
    "unused": Scenario(change=add_unused),
    "batch norm": Scenario(change=add_batch_norm),
    "no 0-dim parameter": Scenario(change=widen_the_scalar),
    "renamed tie": Scenario(change=tie_under_another_name),
    "accumulation": Scenario(micro_batches=2),
    "no_sync": Scenario(micro_batches=3, no_sync=True),
    "two forwards": Scenario(forwards=2),
    "clipped": Scenario(clip=(0.5,)),
    "clipped by maximum": Scenario(clip=(0.1, float("inf"))),
}

QUICK = ("nested", "unflattened", "mixed precision", "renamed tie", "no_sync", "clipped")
SLOW = tuple(title for title in SCENARIOS if title not in QUICK)
TITLES = [*QUICK, *(pytest.param(title, marks=pytest.mark.slow) for title in SLOW)]


def build(lib, scenario, seed=0):
    plain = Model(seed)
    if scenario.change:
        scenario.change(lib, plain)
    model = wrapped(lib.FullyShardedDataParallel, plain, **scenario.options)
    return model, adam(model.parameters())


def train(model, optimizer, scenario, steps):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for batch in range(scenario.micro_batches):
            is_deferred = scenario.no_sync and batch < scenario.micro_batches - 1
            with model.no_sync() if is_deferred else contextlib.nullcontext():
                seeds = [100 * step + 10 * batch + forward for forward in range(scenario.forwards)]
                sum(loss(model, seed, dist.get_rank()) for seed in seeds).backward()
        if scenario.clip:
            norms.append(model.clip_grad_norm_(*scenario.clip))
        optimizer.step()
    return norms


def save(name, titles, rank):
    lib, results = library(name), {}
    for title in titles:
        scenario = SCENARIOS[title]
        model, optimizer = build(lib, scenario)
        results[title] = saved = {"norms": train(model, optimizer, scenario, range(2))}
        saved["parameters"] = [(n, type(p).__name__, p._is_sharded, p._orig_size) for n, p in model.named_parameters()]
        saved["local"] = snapshot(model.local_state_dict())
        saved["metadata"] = model.local_metadata_dict()
        saved["optimizer"] = snapshot(optimizer.state_dict())
        saved["whole"] = model.state_dict()
        if scenario.gathers:
            twin = adam(model.parameters())  # fairscale spoils the optimizer that it gathers
            twin.load_state_dict(snapshot(saved["optimizer"]))
            saved["gathered"] = from_first_rank(model.gather_full_optim_state_dict(twin))
        train(model, optimizer, scenario, range(2, 4))
        saved["final"] = model.state_dict()
    return results


RESUMED = [
    "nested",
    "no 0-dim parameter",
    "unflattened",
    "unflattened blocks",
    "mixed precision",
    "frozen",
    "renamed tie",
]


def resume(name, files, rank):
    lib, results = library(name), {}
    for title in RESUMED:
        scenario, saved = SCENARIOS[title], files[title][rank]
        for kind in ("local", "whole"):
            model, optimizer = build(lib, scenario, seed=1)
            if kind == "local":
                model.state_dict()  # fairscale cannot load shards into inner wrappers that never gathered
                model.load_local_state_dict(saved["local"])
            else:
                model.load_state_dict(saved["whole"])
            # fairscale cannot shard the gathered moments of a 0-dim parameter.
            if kind == "whole" and scenario.gathers and (name == "compat" or title == "no 0-dim parameter"):
                optimizer.load_state_dict(model.get_shard_from_optim_state_dict(snapshot(saved["gathered"])))
            else:
                optimizer.load_state_dict(snapshot(saved["optimizer"]))
            train(model, optimizer, scenario, range(2, 4))
            results[title, kind] = model.state_dict()
    return results


@functools.cache
def saved_together(name, titles):
    return on_ranks(functools.partial(save, name, titles))


def files_of(name, title):
    """What each rank of a library has saved in one scenario. The quick and the slow ones each share their ranks."""
    return [results[title] for results in saved_together(name, QUICK if title in QUICK else SLOW)]


@pytest.mark.parametrize("title", TITLES)
def test_training_and_saved_dicts_equal_fairscales(title):
    assert_same(files_of("compat", title), files_of("fairscale", title))


@pytest.mark.parametrize(("writer", "reader"), [("fairscale", "compat"), ("compat", "fairscale")])
@pytest.mark.slow
def test_each_side_resumes_from_the_others_files(writer, reader):
    files = {title: files_of(writer, title) for title in RESUMED}
    for rank, results in enumerate(on_ranks(functools.partial(resume, reader, files))):
        for (title, kind), weights in results.items():
            expected = dict(files[title][rank]["final"])
            torch.testing.assert_close(dict(weights), expected, msg=f"{title}, from {kind} files", **CLOSE)


@pytest.mark.parametrize("title", TITLES)
def test_consolidating_fairscales_shards_gives_its_whole_state_dict(title):
    ranks = files_of("fairscale", title)
    consolidate = library("compat").FullyShardedDataParallel.consolidate_shard_weights
    whole = consolidate([saved["local"] for saved in ranks], [saved["metadata"] for saved in ranks])
    torch.testing.assert_close(whole, dict(ranks[0]["whole"]), rtol=0, atol=0)
