"""A pass of the kit means something: faults that a few steps hide, and runs that prove nothing."""

import collections
import decimal
import sys
from pathlib import Path

import fairscale.nn
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import compat.nn
from compat.testing import RankError, assert_same_training
from compat.testing._comparison.differences import differ
from compat.testing._snapshots.plain import plain, plain_result
from tests.testing.native_scripts import check_recorded_groups, grouped, not_averaged, replicated, sharded
from tests.testing.scripts import Report, fsdp, network, step, with_unused_layer

slow = pytest.mark.slow
WITH_GROUPS = Path(__file__).with_name("recording-with-groups.pt")


@pytest.fixture
def without_fairscale(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)


def test_each_parameter_keeps_its_settings_however_the_groups_are_ordered(without_fairscale):
    with pytest.warns(UserWarning, match="does not say which gradients"):
        check_recorded_groups(WITH_GROUPS, lambda model: grouped(model, 1e-3, 0.0)[::-1])
        with pytest.raises(AssertionError, match=r"weight_decay is 0\.0, not 0\.001, for 0\.weight and 1 more"):
            check_recorded_groups(WITH_GROUPS, lambda model: grouped(model, 0.0, 1e-3))


@slow
def test_an_early_recording_of_groups_and_objects_still_proves_and_says_what_it_lacks(tmp_path):
    content = torch.load(WITH_GROUPS)
    for snapshots in content["ranks"]:
        for snapshot in snapshots:
            del snapshot["members"], snapshot["losses"], snapshot["peers"]
            snapshot["result"] = snapshot["result"] and "<Report>"
    torch.save(content, tmp_path / "run.pt")
    with pytest.warns(UserWarning, match="does not say which parameters each group has"):
        check_recorded_groups(tmp_path / "run.pt", lambda model: grouped(model, 1e-3, 0.0)[::-1])
        with pytest.raises(AssertionError, match=r"weight_decay is 0\.002, not 0\.001"):
            check_recorded_groups(tmp_path / "run.pt", lambda model: grouped(model, 2e-3, 0.0))


@slow
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_decay_of_an_unused_parameter_is_found_below_the_tolerance(optimizer):
    def trained(model):
        return model, optimizer(model.parameters(), lr=1e-3, weight_decay=1e-6)

    with pytest.raises(
        AssertionError, match=r"(?s)decay to the unused 2\.unused\.weight on fairscale only.*0 \* param"
    ):
        assert_same_training(
            lambda library: trained(fsdp(library, with_unused_layer())[0]),
            step,
            native=lambda: trained(replicated(with_unused_layer(), find_unused_parameters=True)[0]),
        )


def recomputed(library):
    model = network()
    model[2] = library.nn.checkpoint_wrapper(model[2])
    return replicated(model)


@pytest.mark.parametrize(
    ("build", "native", "words"),
    [
        (lambda library: recomputed(fairscale), None, "given compat, and used fairscale's checkpoint_wrapper"),
        (lambda library: replicated(), None, "used nothing of fairscale"),
        pytest.param(recomputed, lambda: recomputed(compat), "used compat's checkpoint_wrapper", marks=slow),
        pytest.param(lambda library: replicated(library.nn.wrap(network())), None, "used nothing of", marks=slow),
    ],
)
def test_a_side_has_to_use_its_own_library(build, native, words):
    with pytest.raises(AssertionError, match=words):
        assert_same_training(build, step, native=native)


@slow
def test_a_shim_that_only_the_native_step_calls_is_found():
    def native_step(model, optimizer, index):
        compat.nn.moe.top2gate.top2gating(torch.zeros(4, 2))

    with pytest.raises(RankError, match="used compat's top2gating, so it is not plain torch"):
        assert_same_training(fsdp, step, native=sharded, native_step=native_step)


@slow
def test_a_missing_wrapper_cannot_hide_behind_the_same_data(tmp_path):
    def same_data_step(model, optimizer, index):
        torch.manual_seed(index)
        return step(model, optimizer, index)

    options = {"record": tmp_path / "run.pt"}
    assert_same_training(fsdp, same_data_step, native=replicated, **options)
    with pytest.raises(AssertionError, match=r"(?s)proves nothing.*gradient of 0\.weight.*same data"):
        assert_same_training(fsdp, same_data_step, native=not_averaged, **options)


@slow
def test_a_warm_up_hides_no_wrong_gradient(tmp_path):
    def warming_up(model):
        return model, torch.optim.SGD(model.parameters(), lr=1e-5)

    def clipping_step(model, optimizer, index):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 5)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        return loss

    def check(native, **options):
        build = lambda library: warming_up(fsdp(library)[0])  # noqa: E731
        assert_same_training(build, step, native=lambda: warming_up(native()[0]), record=tmp_path / "run.pt", **options)

    check(replicated)
    with pytest.raises(AssertionError, match=r"(?s)after step 0.*the gradient of model\.0\.weight.*Average the"):
        check(not_averaged)
    with pytest.raises(AssertionError, match=r"(?s)after step 0.*the gradient of model\.0\.weight.*clipped"):
        check(replicated, native_step=clipping_step)


@slow
def test_a_kernel_that_overwrites_the_gradients_is_no_difference():
    def nesterov(model, foreach):
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, foreach=foreach)

    assert_same_training(
        lambda library: nesterov(fsdp(library)[0], False), step, native=lambda: nesterov(replicated()[0], True)
    )


@slow
def test_gradients_may_be_averaged_by_hand():
    def native():
        model, optimizer = not_averaged()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad.div_(2)))
        return model, optimizer

    assert_same_training(fsdp, step, native=native)


@slow
def test_a_constant_buffer_is_compared_as_built_and_a_random_or_empty_one_is_given(tmp_path):
    def with_buffer(value):
        model = network()
        model.register_buffer("scale", value)
        model.register_forward_hook(lambda module, inputs, output: output * module.scale)
        return model

    def check(value):
        def native():
            return replicated(with_buffer(value()))

        assert_same_training(build, step, native=native, record=tmp_path / "run.pt")

    def build(library):
        return fsdp(library, with_buffer(torch.full((3,), 2.0)))

    check(lambda: torch.rand(3))
    check(lambda: torch.empty(3))
    with pytest.raises(AssertionError, match=r"other constant buffers.*\n  model\.scale differs, by up to 1"):
        check(lambda: torch.full((3,), 3.0))


class Slotted:
    __slots__ = ("loss",)

    def __init__(self, loss):
        self.loss = loss


@pytest.mark.parametrize(
    "container", [Report, Slotted, complex, decimal.Decimal, lambda x: {x}, lambda x: collections.deque([x])]
)
def test_the_contents_of_any_result_are_compared(container):
    assert not differ(plain_result(container(1.5)), plain_result(container(1.5)))
    assert differ(plain_result(container(1.5)), plain_result(container(3.0)))


def test_a_result_without_contents_to_compare_is_refused():
    cyclic = Report(1.5)
    cyclic.itself = cyclic
    assert plain_result(cyclic)["loss"] == 1.5
    for opaque in (lambda: 1.5, (loss for loss in [1.5]), DistributedDataParallel.__new__(DistributedDataParallel)):
        assert plain([opaque]) == [f"<{type(opaque).__name__}>"]
        with pytest.raises(ValueError, match="cannot be compared"):
            plain_result(Report(opaque))
