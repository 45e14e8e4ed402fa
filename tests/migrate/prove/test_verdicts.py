"""What `prove` says of right programs, of faulty ones, and of those that prove nothing."""

import copy
import cProfile
import functools
import json
import os
import sys
import zipfile
from pathlib import Path

import fairscale
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

import compat
from compat.migrate.prove._verdict import ProofOutcome
from tests.migrate.prove.forked import prove
from tests.migrate.prove.programs import batch, fixed_network, recorded, train
from tests.testing.native_scripts import momentum, not_averaged, replicated, sharded, split_layers, whole_layers, zero
from tests.testing.scripts import adam, fsdp, network, sharded_ddp, without_randomness

slow = pytest.mark.slow
RECORDING = Path(__file__).with_name("recording-v1.zip")


def said(verdict):
    return "\n".join(verdict.lines())


def assert_passes(verdict, steps=3):
    assert (verdict.outcome, verdict.steps) == (ProofOutcome.SAME, steps), said(verdict)


def assert_proves_nothing(verdict, words):
    assert verdict.outcome is ProofOutcome.NOTHING_PROVED and words in said(verdict), said(verdict)


def test_a_recording_of_version_1_stands_in_for_fairscale(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    assert_passes(prove(None, lambda: train(*zero(fixed_network())), record=RECORDING))


def test_a_difference_has_its_step_and_its_parameter():
    def native():
        model, optimizer = replicated(fixed_network())
        train(model, optimizer, before_step=lambda index: index == 1 and model.module[2].bias.grad.mul_(1.1))

    report = prove(None, native, record=RECORDING).to_dict()
    assert (report["ok"], report["outcome"], report["step"], report["tensor"]) == (False, "different", 1, "2.bias")


def rewritten(change):
    def write(path):
        with zipfile.ZipFile(RECORDING) as source, zipfile.ZipFile(path, "w") as archive:
            for name in source.namelist():
                header = name.endswith("json") and json.dumps(json.loads(source.read(name)) | change)
                archive.writestr(name, header or source.read(name))

    return write


def flip_a_bit(path):
    content = bytearray(RECORDING.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (flip_a_bit, "damaged"),
        (Path.touch, "not a recording"),
        (Path.mkdir, "cannot be read"),
        (functools.partial(torch.save, {}), "not a recording"),
        (rewritten({"version": 2}), "Upgrade compat"),
        (rewritten({"world_size": 10**12}), "damaged"),
        (rewritten({"steps": 2}), "has only 2 steps"),
    ],
)
def test_a_recording_that_does_not_fit_is_refused_and_kept(tmp_path, make, words):
    make(path := tmp_path / "run.zip")
    before = path.stat()
    assert_proves_nothing(prove(None, record=path), words)
    assert path.stat().st_mtime_ns == before.st_mtime_ns


def test_a_recording_that_cannot_be_written_is_refused_before_any_run(tmp_path):
    (tmp_path / "file").touch()
    assert_proves_nothing(prove(None, record=tmp_path / "file" / "run.zip"), "cannot be written")


def test_a_program_that_is_not_repeatable_is_told_so_and_not_recorded(tmp_path):
    def program(library):
        torch.manual_seed(int.from_bytes(os.urandom(4), "big"))
        train(*sharded_ddp(library))

    verdict = prove(program, ranks=1, steps=1, record=tmp_path / "run.zip")
    assert verdict.outcome is ProofOutcome.NOT_REPEATABLE and not any(
        word in said(verdict) for word in ("compat", "shim")
    )
    assert list(tmp_path.iterdir()) == []


def standing_still(library):
    model, optimizer = fsdp(library)
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer)


def only_decaying(library):
    model, optimizer = fsdp(library)
    train(lambda inputs: 0 * model(inputs), optimizer)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda library: fsdp(library), "no optimizer step was seen in the run on fairscale"),
        (lambda library: train(*replicated()), "never used fairscale"),
        (standing_still, "no gradient moved a weight"),
        pytest.param(only_decaying, "no gradient moved a weight", marks=slow),
        pytest.param(lambda library: train(*fsdp(library), data=lambda index: batch(index) / 0), "NaN", marks=slow),
        pytest.param(lambda library: train(*fsdp(compat)), "on fairscale used compat's FullySharded", marks=slow),
        pytest.param(lambda library: train(*fsdp(fairscale)), "on compat used fairscale's FullySharded", marks=slow),
        pytest.param(lambda library: train(*fsdp(library), steps=1) + 1, "status 1, after 1 step", marks=slow),
    ],
)
def test_a_run_that_proves_nothing(program, words):
    assert_proves_nothing(prove(program, ranks=1), words)


@slow
def test_ranks_that_stop_at_different_steps_prove_nothing():
    def program(library):
        model = library.nn.checkpoint_wrapper(network())
        train(model, adam(model.parameters()), steps=1 + dist.get_rank())

    assert_proves_nothing(prove(program), "different numbers of steps: 1, 2")


@slow
def test_a_short_program_passes_only_if_both_sides_end_together(tmp_path):
    options = {"record": tmp_path / "run.zip"}
    verdict = prove(lambda library: train(*sharded_ddp(library), steps=2), **options)
    assert_passes(verdict, steps=2)
    assert "ended after 2 steps" in said(verdict)
    assert "took 3 steps, and fairscale 2" in said(prove(None, lambda: train(*zero()), **options))


@slow
def test_a_second_job_of_the_command_continues_the_count():
    assert_passes(prove(lambda library: train(*fsdp(library), steps=2), jobs=2))


@slow
def test_a_native_side_may_not_call_a_shim():
    def native():
        model = fixed_network()
        compat.nn.checkpoint_wrapper(model[2])
        train(*replicated(model))

    assert_proves_nothing(prove(recorded, native, record=RECORDING), "plain torch used compat's checkpoint_wrapper")


@slow
def test_a_missing_wrapper_cannot_hide_behind_the_seeds_that_all_ranks_share(tmp_path):
    def random_batch(index):
        return torch.randn(4, 5)

    def check(native):
        program = lambda library: train(*fsdp(library), data=random_batch)  # noqa: E731
        return prove(program, lambda: train(*native(), data=random_batch), record=tmp_path / "run.zip")

    assert_proves_nothing(check(not_averaged), "all ranks have the same data")
    assert_passes(verdict := check(sharded))
    assert "All ranks had the same losses" in said(verdict)


@slow
def test_other_initial_weights_are_told_from_a_fault_in_the_step():
    verdict = prove(None, lambda: train(*sharded()), record=RECORDING)
    assert (verdict.step, verdict.tensor) == (0, "0.weight")
    assert "before step 0" in verdict.message and "same initialisation" in said(verdict)


@slow
def test_the_step_with_which_torch_creates_state_does_not_count():
    def native():
        model, optimizer = sharded(fixed_network())
        weights, moments = get_state_dict(model, optimizer)
        for entry in moments["state"].values():
            entry["step"].zero_()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        train(model, optimizer)

    assert_passes(prove(None, native, record=RECORDING))


@slow
def test_a_frameworks_wrapper_and_a_closure_change_nothing():
    def native():
        model, optimizer = sharded(fixed_network())
        wrapper = nn.ModuleDict({"_forward_module": model, "loss": nn.MSELoss()})
        for index in range(9):
            optimizer.zero_grad()
            optimizer.step(lambda index=index: wrapper["_forward_module"](batch(index)).square().mean().backward())

    assert_passes(prove(None, native, record=RECORDING))


def two_optimizers(wrap, second_rate=0.01, average_share=0.5):
    """Two models with the same names take turns, and the first rank keeps a moving average of one."""
    first, second = DistributedDataParallel(network()), wrap(network())
    average = copy.deepcopy(first.module) if dist.get_rank() == 0 and average_share else nn.Identity()
    optimizers = [adam(first.parameters()), torch.optim.SGD(second.parameters(), lr=second_rate, momentum=0.9)]
    for index in range(9):
        first.zero_grad()
        second.zero_grad()
        (first(batch(index)) - second(batch(index))).square().mean().backward()
        optimizers[index % 2].step()
        for slow_weight, weight in zip(average.parameters(), first.parameters(), strict=False):
            slow_weight.detach().lerp_(weight.detach(), average_share)


@slow
def test_every_optimizer_and_every_model_is_watched(tmp_path):
    def check(steps=3, **changes):
        program = lambda library: two_optimizers(library.nn.FullyShardedDataParallel)  # noqa: E731
        return prove(program, lambda: two_optimizers(fully_shard, **changes), steps=steps, record=tmp_path / "run.zip")

    assert_passes(check())
    assert check(second_rate=0.02).step == 1
    assert "other_model.0.weight differs" in said(check(average_share=0.6))
    assert_proves_nothing(check(steps=1), "of class SGD took no step in the first 1")
    assert_proves_nothing(check(average_share=None), "no optimizer trains, and plain torch has none like it")


def taking_turns(wrap, order, rate=0.1):
    """One backward pass serves three optimizers. Two share a model, and the third's has the same names."""
    first, second = wrap(network()), network()
    groups = [first[0].parameters(), first[2].parameters(), second.parameters()]
    optimizers = [torch.optim.SGD(group, lr=lr) for group, lr in zip(groups, (0.1, rate, 0.1), strict=True)]
    for index in range(9):
        (first(batch(index)) - second(batch(index))).square().mean().backward()
        for number in order:
            optimizers[number].step()
            optimizers[number].zero_grad()


@slow
def test_steps_without_a_backward_pass_between_them_may_come_in_any_order(tmp_path):
    def check(*changes):
        program = lambda library: taking_turns(library.nn.checkpoint_wrapper, (0, 1, 2))  # noqa: E731
        native = lambda: taking_turns(lambda model: model, *changes)  # noqa: E731
        return prove(program, native, ranks=1, steps=7, record=tmp_path / "run.zip")

    assert_passes(check((2, 1, 0)), steps=6)
    verdict = check((2, 1, 0), 0.2)
    assert (verdict.step, verdict.tensor) == (1, "2.weight") and "lr is 0.2, not 0.1" in said(verdict)


@slow
def test_an_optimizer_counts_although_its_model_is_frozen_until_its_turn():
    def program(library):
        generator = network().requires_grad_(False)
        waiting = adam(generator.parameters())
        train(*fsdp(library))
        waiting.step()

    assert_proves_nothing(prove(program, ranks=1), "of class AdamW took no step")


def averaged_by_hand(*, broadcasts):
    model, optimizer = not_averaged()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad.div_(2)))
        if broadcasts:
            dist.broadcast(parameter.detach(), 0)
    return model, optimizer


@slow
def test_a_lost_broadcast_cannot_hide_behind_the_seeds(tmp_path):
    def check(broadcasts):
        program = lambda library: train(*sharded_ddp(library))  # noqa: E731
        native = lambda: train(*averaged_by_hand(broadcasts=broadcasts))  # noqa: E731
        return prove(program, native, steps=1, record=tmp_path / "run.zip")

    assert_proves_nothing(check(broadcasts=False), "only because `prove` seeds them alike")
    assert_passes(check(broadcasts=True), steps=1)


def with_random_features(wrap, *, copies_early=False):
    """A model with a buffer that is drawn at random, a batch norm, and a copy that no optimizer trains."""
    model = nn.Sequential(nn.BatchNorm1d(5), network())
    model.register_buffer("features", torch.randn(5))
    teacher = copy.deepcopy(model)
    wrapped, optimizer = wrap(model)
    if not copies_early:
        teacher.load_state_dict(model.state_dict())
    train(wrapped, optimizer, data=lambda index: torch.randn(4, 5) * model.features)


@slow
def test_the_seeds_hide_no_lost_broadcast_of_a_buffer_or_an_untrained_model():
    def sending_only_weights(model):
        features = model.features.clone()
        wrapped = DistributedDataParallel(model, broadcast_buffers=False)
        model.features.copy_(features)
        return wrapped, adam(model.parameters())

    def check(wrap, **options):
        program = lambda library: with_random_features(functools.partial(sharded_ddp, library))  # noqa: E731
        return prove(program, lambda: with_random_features(wrap, **options), steps=1)

    assert_passes(check(replicated), steps=1)
    assert_proves_nothing(check(sending_only_weights), "the ranks differ in model.features")
    assert_proves_nothing(check(replicated, copies_early=True), "the ranks differ in other_model.1.0.weight")


@slow
def test_ranks_may_draw_their_own_weights_if_fairscales_do():
    def program(wrap):
        model = wrap(network())
        train(model, adam(model.parameters()), data=lambda index: torch.ones(4, 5))

    verdict = prove(lambda library: program(library.nn.checkpoint_wrapper), lambda: program(lambda model: model))
    assert_passes(verdict)


@slow
def test_a_warm_up_hides_no_wrong_gradient(tmp_path):
    def warming_up(model):
        train(model, torch.optim.SGD(model.parameters(), lr=2e-5), data=lambda index: batch(0) / 50 + 1)

    def check(native):
        return prove(lambda library: warming_up(fsdp(library)[0]), native, record=tmp_path / "run.zip")

    assert_passes(check(lambda: warming_up(sharded()[0])))
    verdict = check(lambda: warming_up(network()))
    assert verdict.step == 0 and all("the gradient of" in line for line in verdict.differences), said(verdict)


@slow
def test_a_profiler_hides_no_call_and_a_debugger_is_refused():
    def profiled(library):
        with cProfile.Profile():
            recorded(library)

    def debugged():
        sys.settrace(lambda *_: None)
        train(*zero(fixed_network()))

    assert_passes(prove(profiled, ranks=1))
    assert_proves_nothing(prove(recorded, lambda: profiled(fairscale), record=RECORDING), "used fairscale's Fully")
    assert_proves_nothing(prove(recorded, debugged, record=RECORDING), "hid which library it calls")


@slow
def test_the_shims_with_two_optimizers_and_models_that_stay_gathered():
    def program(library):
        teacher = fsdp(library, mixed_precision=True, compute_dtype=torch.bfloat16)[0]
        with torch.no_grad():
            teacher(batch(0).bfloat16())
        two_optimizers(library.nn.FullyShardedDataParallel)

    assert_passes(verdict := prove(program))
    assert verdict.notes == []


@slow
def test_a_fault_on_one_rank_of_the_shims_is_found():
    def program(library):
        model, optimizer = fsdp(library)
        if library is compat and dist.get_rank() == 1:
            optimizer.param_groups[0]["eps"] *= 2
        train(model, optimizer)

    verdict = prove(program)
    assert verdict.outcome is ProofOutcome.DIFFERENT and verdict.differences[0].startswith(
        "rank 1: optimizer.param_groups"
    )


def attention(wrap, scale, eps=1e-8):
    """The keys' bias has no true gradient."""
    layer = wrap(nn.TransformerEncoderLayer(4, 1, 8, dropout=0))
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3, eps=eps)
    train(lambda inputs: layer(inputs[:, :4])[:, 0] * scale / 3, optimizer)


@slow
def test_rounding_that_adam_magnifies_is_assumed_and_a_small_fault_is_not(tmp_path):
    def check(scale, **options):
        program = lambda library: attention(library.nn.FullyShardedDataParallel, 3)  # noqa: E731
        return prove(program, lambda: attention(fully_shard, scale), record=tmp_path / "run.zip", **options)

    assert_passes(verdict := check(3 + 4e-7))
    assert "Assumed to be rounding" in said(verdict) and "in_proj_bias" in said(verdict)
    assert check(3 + 4e-7, atol=0, rtol=0).outcome is ProofOutcome.DIFFERENT
    assert check(3.001).outcome is ProofOutcome.DIFFERENT


@slow
def test_adascale_and_a_flat_model():
    def program(library):
        model = DistributedDataParallel(network())
        train(model, library.optim.AdaScale(library.optim.OSS(model.parameters(), lr=0.1, momentum=0.9)))

    assert_passes(prove(program))
    flat = lambda library: train(*momentum(library.nn.FlattenParamsWrapper(network())))  # noqa: E731
    assert_passes(prove(flat, lambda: train(*momentum(network())), ranks=1))


@slow
def test_model_parallel_ranks_may_become_one_process():
    def tokens(index):
        return (torch.arange(6) * 3 + index) % 10

    def program(library):
        model, whole = split_layers(library), without_randomness(whole_layers())
        for (name, part), weight in zip(model.named_parameters(), whole.parameters(), strict=True):
            dim = {"0.weight": 0, "1.weight": 0, "1.bias": 0, "3.weight": 1}.get(name)
            part.detach().copy_(weight.detach() if dim is None else weight.detach().chunk(2, dim)[dist.get_rank()])
        del whole
        train(*momentum(model), data=tokens)

    native = lambda: train(*momentum(without_randomness(whole_layers())), data=tokens)  # noqa: E731
    assert_passes(prove(program, native, native_ranks=1, atol=1e-5))


@slow
def test_a_pipe_may_become_a_process_for_each_stage():
    inputs = torch.arange(20.0).sin().view(4, 5)

    def program(library):
        model = library.nn.Pipe(network(), [2, 1], devices=["cpu", "cpu"], chunks=2)
        train(*momentum(model), data=lambda index: inputs)

    def native():
        rank = dist.get_rank()
        model, optimizer = momentum(network()[2 * rank : 2 + rank])
        schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
        while True:
            optimizer.zero_grad()
            schedule.step(inputs) if rank == 0 else schedule.step(target=torch.zeros(4, 3))
            optimizer.step()

    assert_passes(prove(program, native, ranks=1, native_ranks=2))
