"""Files that torch's first FSDP writes on CPU ranks convert to what it gathers itself."""

import itertools
import warnings
from dataclasses import replace

import pytest
import torch

from compat.checkpoint import load
from compat.testing import run_ranks
from tests.checkpoint.sources.torch_fsdp import nets
from tests.checkpoint.sources.torch_fsdp.expectations import assert_as_gathered
from tests.checkpoint.sources.torch_fsdp.runs import Run, save_all, state_of, wrap
from tests.checkpoint.support import FIXTURES, assert_same_bits, converted, refusal

NESTED = ("blocks.0.up", "blocks.0.norm", "blocks.0", "blocks.1.down", "blocks", "")
VARIANTS = {
    "plain": {},
    "root-only": {"wrapped": ("",)},
    "nested": {"wrapped": NESTED, "apart": True},
    "bf16": {"bf16": True},
    "checkpointed": {"checkpointed": True, "apart": True},
    "frozen": {"frozen": ("blocks.0",)},
    "frozen-left-out": {"frozen": ("blocks.1",), "optimizer": nets.trainable_sgd},
    "ignored": {"frozen": ("blocks.1.up.bias",), "ignored": ("blocks.1.up.bias",)},
    "param-names": {"optimizer": nets.with_names},
}
ONLY_WITH_ORIG_PARAMS = {
    "groups": {"optimizer": nets.two_groups, "apart": True},
    "partly-frozen": {"frozen": ("blocks.0.norm", "blocks.1.up.weight"), "optimizer": nets.trainable_sgd},
}


KINDS = (("sharded", False), ("dtensor", False), ("sharded", True), ("dtensor", True), ("local", False))


def runs_of(variants, kinds, **common):
    """`kinds` has the type of each state dict, and whether the optimizer state has names."""
    runs = {}
    for (kind, named), variant, orig in itertools.product(kinds, variants, (False, True)):
        if (orig or variant in VARIANTS) and not (named and variant == "param-names"):
            name = "-".join([kind, variant, "orig" if orig else "flat", "named" if named else "own"])
            runs[name] = Run(kind, orig, named, **(VARIANTS | ONLY_WITH_ORIG_PARAMS)[variant], **common)
    return runs


def check(run, case, folder):
    source, plain = case / "input", run.plain()
    assert_as_gathered(converted(source, folder, model=run.plain_with_optimizer)[0], case, plain)
    if run.optimizer is nets.two_groups and not run.named:
        assert "model=" in refusal(source, folder, model=run.plain)
    else:
        output = converted(source, folder, model=run.plain)[0]
        assert_as_gathered(output, case, plain)
        assert list(output["model"]) == list(plain.state_dict())
    if run.kind == "local":
        assert "model=" in refusal(source, folder, weights_only=True)
    elif run.named or (run.orig and run.optimizer is nets.with_names):
        output, report = converted(source, folder)
        if run.ignored:
            assert any("order" in notice for notice in report.notices)
        else:
            assert_as_gathered(output, case, plain)
    else:
        assert "weights_only=" in refusal(source, folder)
        assert_as_gathered(converted(source, folder, weights_only=True)[0], case, plain, with_optimizer=False)


EVERY_VARIANT = [*VARIANTS, *ONLY_WITH_ORIG_PARAMS]


@pytest.mark.parametrize(
    ("world_size", "runs"),
    [
        pytest.param(2, runs_of(["nested"], KINDS[::4]), id="2"),
        pytest.param(3, runs_of(EVERY_VARIANT, KINDS[::2]), id="3", marks=pytest.mark.slow),
        # torch cannot make a local state dict under hybrid sharding.
        pytest.param(4, runs_of(["nested"], KINDS[:4], hybrid=True), id="hybrid", marks=pytest.mark.slow),
        pytest.param(7, runs_of(["nested"], KINDS[1::3]), id="7", marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_save(world_size, runs, tmp_path):
    save_all(runs, world_size, tmp_path)
    (tmp_path / "output").mkdir()
    failures = []
    for name, run in runs.items():
        try:
            check(run, tmp_path / name, tmp_path / "output")
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{name}: {type(error).__name__}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 3])
def test_whole_weights_beside_each_ranks_optimizer(world_size, tmp_path):
    """On one rank, every type of state dict has whole tensors."""
    kinds = ["full"] if world_size > 1 else ["local", "dtensor"]
    runs = {f"{kind}-{orig}": Run(kind, orig, apart=True) for kind in kinds for orig in (False, True)}
    save_all(runs, world_size, tmp_path)
    for name, run in runs.items():
        source = tmp_path / name / "input"
        assert_as_gathered(converted(source, tmp_path, model=run.plain)[0], tmp_path / name, run.plain())
        if world_size > 1:
            (source / "optim_world_size_3_rank_2.pt").unlink()
            assert "missing" in refusal(source, tmp_path, model=run.plain)


@pytest.mark.slow
def test_a_student_and_a_teacher_that_are_wrapped_apart(tmp_path):
    """As in dinov2: the root is no wrapper, and the optimizer has only the student."""
    run = Run("local", orig=True, wrapped=("student.blocks.0", "student", "teacher.blocks.1", "teacher"))
    run = replace(run, model=nets.Pair, optimizer=lambda model: nets.two_groups(model.student))
    save_all({"pair": run}, 5, tmp_path)
    output, _ = converted(tmp_path / "pair/input", tmp_path, model=run.plain_with_optimizer)
    assert_as_gathered(output, tmp_path / "pair", run.plain())


@pytest.mark.parametrize("name", ["dinov2", "verl-hybrid"])
@pytest.mark.slow
def test_loads_into_fsdp_on_other_ranks(name):
    run = Run("full", orig=True, optimizer=nets.two_groups) if name == "dinov2" else Run("full", wrapped=NESTED)

    def work(rank):
        warnings.simplefilter("ignore")  # it is deprecated
        model = wrap(run)
        load(FIXTURES / "torch_fsdp" / name / "input", model, optimizer := run.optimizer(model))
        return state_of(model, optimizer, "full", named=True)

    got, want = run_ranks(work, 2)[0], torch.load(FIXTURES / "torch_fsdp" / name / "expected.pt")
    assert_same_bits(got["model"], want["model"])
    for key, entry in want["optimizer"]["state"].items():
        assert_same_bits(got["optimizer"]["state"][key], entry)
