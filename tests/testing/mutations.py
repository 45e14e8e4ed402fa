"""Plant faults by machine: every small change to the source of a right program, for the kit and `prove` to catch.

Neither judges what is a fault. A mutant is one if, on bare ranks and in float64, it ends elsewhere than the right
program. The kit gives a native model fairscale's initial weights, so another start is a fault only for `prove`.

    python -m tests.testing.mutations      tries all mutants, where the tests try a seeded few
"""

import ast
import collections
import copy
import functools
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

import compat
from compat.migrate.prove._verdict import ProofOutcome
from compat.testing import RankError, assert_same_training, run_ranks
from compat.testing._kit.runs import seed, seed_for_step
from compat.testing._snapshots.plain import plain
from tests.migrate.prove.forked import prove

STEPS = 4
NO_EFFECT = 1e-9  # a thousandth of the tolerance. Clipping twice stays below it

_COMMON = """
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

def network():
    return nn.Sequential(nn.Linear(5, 6), nn.LayerNorm(6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 3))

def loss_of(model):
    return model(torch.randn(4, 5)).square().mean()
"""

PROGRAMS = {
    "shims": """
def build(library):
    model = network()
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.001}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = library.optim.OSS(groups, torch.optim.AdamW, lr=0.0005, betas=(0.8, 0.9), eps=0.001)
    model = library.nn.ShardedDataParallel(model, optimizer)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)

def step(model, optimizer, scheduler, index):
    optimizer.zero_grad()
    with model.no_sync():
        (loss_of(model) / 2).backward()
    (loss_of(model) / 2).backward()
    optimizer.clip_grad_norm(0.9)
    optimizer.step()
    scheduler.step()
""",
    "native": """
def build():
    model = network()
    fully_shard(model[0])
    fully_shard(model)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.001}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.0005, betas=(0.8, 0.9), eps=0.001)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)

def step(model, optimizer, scheduler, index):
    optimizer.zero_grad()
    model.set_requires_gradient_sync(False)
    (loss_of(model) / 2).backward()
    model.set_requires_gradient_sync(True)
    (loss_of(model) / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.9)
    optimizer.step()
    scheduler.step()
""",
}
_OTHER_NAMES = {"AdamW": "Adam", "StepLR": "ExponentialLR", "clip_grad_norm_": "clip_grad_value_"}
_OTHER_NAMES |= {"matrices": "vectors", "vectors": "matrices"}


def _variants(node):
    """The nodes that may stand in place of this one."""
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield from (ast.Constant(node.value + change) for change in (-1, 1))
    elif isinstance(node, ast.Constant) and isinstance(node.value, float):
        yield from (ast.Constant(value) for value in (node.value * 1.01 or 0.001, node.value / 10) if value)
    elif isinstance(node, ast.BinOp):
        yield from (node.left, ast.BinOp(node.left, ast.Mult(), node.right))
    elif isinstance(node, ast.Compare):
        yield ast.Compare(node.left, [ast.NotEq()], node.comparators)
    elif isinstance(node, ast.Attribute) and node.attr in _OTHER_NAMES:
        yield ast.Attribute(node.value, _OTHER_NAMES[node.attr])
    elif isinstance(node, ast.Dict):
        yield ast.Dict(node.keys[:1], node.values[:1])
    elif isinstance(node, ast.List):
        yield ast.List(node.elts[:1])
    elif isinstance(node, ast.Call):
        for keyword in node.keywords:
            yield ast.Call(node.func, node.args, [other for other in node.keywords if other is not keyword])
    elif isinstance(node, ast.FunctionDef):
        for index, statement in enumerate(node.body):
            before, after = node.body[:index], node.body[index + 1 :]
            bodies = [
                before + after,
                [*before, statement, statement, *after],
                [*before, *after[:1], statement, *after[1:]],
            ]
            for body in bodies:
                variant = copy.copy(node)
                variant.body = body
                yield variant


class _Replacing(ast.NodeTransformer):
    def __init__(self, target, variant):
        self._target, self._variant = target, variant

    def visit(self, node):
        return self._variant if node is self._target else self.generic_visit(node)


def mutants(side):
    """The sources of all mutants of one side's program."""
    right = ast.parse(PROGRAMS[side])
    sources = []
    for position, node in enumerate(ast.walk(right)):
        for variant in _variants(node):
            tree = copy.deepcopy(right)
            sources.append(ast.unparse(_Replacing(list(ast.walk(tree))[position], variant).visit(tree)))
    return [source for source in dict.fromkeys(sources) if source != ast.unparse(right)]


def _functions(source):
    exec(_COMMON + source, scope := {})
    return SimpleNamespace(build=scope["build"], step=scope["step"])


def _train(source, *library):
    program = _functions(source)
    seed(0)
    built = program.build(*library)
    start = plain(list(built[0].parameters()), whole=True)
    for index in range(STEPS):
        seed_for_step(index, torch.distributed.get_rank())
        program.step(*built, index)
    return start, plain(list(built[0].parameters()), whole=True)


@functools.cache
def _start_and_end(side, source):
    """All ranks' weights before the first step and after the last, as two vectors. A program that fails has None."""

    def in_float64(rank):
        torch.set_default_dtype(torch.float64)
        moments = _train(source, compat) if side == "shims" else _train(source)
        return torch.stack([torch.nn.utils.parameters_to_vector(weights) for weights in moments])

    try:
        return torch.cat(run_ranks(in_float64, 2, timeout=30), dim=1)
    except RankError:
        return None


def effect_of(side, source):
    """Whether a mutant "crashes", has an "other start", is a "fault", or is "harmless"."""
    weights, right = _start_and_end(side, source), _start_and_end(side, PROGRAMS[side])
    if weights is None:
        return "crashes"
    if not torch.equal(weights[0], right[0]):
        return "other start"
    return "harmless" if torch.allclose(weights[1], right[1], rtol=0, atol=NO_EFFECT) else "fault"


def passes_the_kit(side, source, folder):
    right, mutant = _functions(PROGRAMS["shims"]), _functions(source)
    options = {"steps": STEPS, "record": folder / "kit.pt"}
    if not options["record"].exists():
        assert_same_training(right.build, right.step, **options)
    try:
        if side == "shims":
            assert_same_training(mutant.build, mutant.step, **options)
        else:
            assert_same_training(None, None, native=mutant.build, native_step=mutant.step, **options)
    except AssertionError:
        return False
    return True


def passes_prove(side, source, folder):
    def program(library):
        _train(source if library is compat else PROGRAMS["shims"], library)

    native = functools.partial(_train, source) if side == "native" else None
    return prove(program, native, steps=STEPS, record=folder / "prove.zip").outcome is ProofOutcome.SAME


def main():
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for side in PROGRAMS:
            for source in mutants(side):
                effect = effect_of(side, source)
                if effect == "crashes":
                    counts[side, effect] += 1
                    continue
                passes = passes_the_kit(side, source, Path(folder)), passes_prove(side, source, Path(folder))
                counts[side, effect, f"passes the kit: {passes[0]}, and prove: {passes[1]}"] += 1
                if effect == "fault" and any(passes):
                    print(side, effect, passes, source, sep="\n", flush=True)
    for case, count in sorted(counts.items()):
        print(count, *case)
    return any(case[1] == "fault" and "True" in case[2] for case in counts)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
