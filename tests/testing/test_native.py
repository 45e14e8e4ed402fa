"""`assert_same_training(..., native=)`: moves to plain torch that are right, and faults planted in them."""

import functools
import io
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compat
from compat.checkpoint import load
from compat.testing import RankError, assert_same_training
from tests.testing import native_scripts, scripts
from tests.testing.native_scripts import (
    momentum,
    not_averaged,
    parallelized,
    replicated,
    sharded,
    split_layers,
    token_step,
    whole_layers,
    zero,
)
from tests.testing.scripts import adam, fsdp, network, sharded_ddp, step, with_unused_layer

slow = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """A folder in which fairscale's run is kept, so that it runs once for each kind of model."""
    return tmp_path_factory.mktemp("recordings")


def as_first_released(path):
    """Takes out of a recording what the first release did not write."""
    content = torch.load(path)
    for snapshots in content["ranks"]:
        snapshots[:] = [{key: each[key] for key in ("weights", "buffers", "state", "result")} for each in snapshots]
    for name, data in content["files"].items():
        saved = torch.load(io.BytesIO(data.numpy().tobytes()), weights_only=False)
        del saved["metadata"]
        torch.save(saved, file := io.BytesIO())
        content["files"][name] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    torch.save(content, path)


def prove_with_both_recordings(folder, *arguments, **options):
    assert_same_training(*arguments, **options, record=folder / "run.pt")
    as_first_released(folder / "run.pt")
    assert_same_training(*arguments, **options, record=folder / "run.pt")


@pytest.mark.parametrize(
    ("build", "native"),
    [
        (fsdp, sharded),
        (sharded_ddp, zero),
        pytest.param(fsdp, zero, marks=slow),
        pytest.param(sharded_ddp, sharded, marks=slow),
        pytest.param(sharded_ddp, replicated, marks=slow),
    ],
)
def test_data_parallel_moves(recordings, build, native):
    assert_same_training(build, step, native=native, record=recordings / build.__name__)


def test_the_released_recording_proves_the_move(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    native = native_scripts.recorded_native
    assert_same_training(None, scripts.recorded_step, native=native, steps=2, record=HERE / "recording-v1.pt")


def test_a_recording_with_layouts_proves_the_move_to_tensor_parallelism(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    native_scripts.check_recorded_split(HERE / "recording-with-layouts.pt")


def test_an_early_recording_of_split_layers_has_to_be_made_again(tmp_path):
    path = Path(shutil.copy(HERE / "recording-with-layouts.pt", tmp_path))
    as_first_released(path)
    with pytest.raises(ValueError, match=r"does not say how the ranks' pieces of 0\.weight.*record it again"):
        native_scripts.check_recorded_split(path)


def clipping_step(clip):
    def clipped(model, optimizer, index):
        optimizer.zero_grad()
        model(torch.randn(4, 5)).square().mean().backward()
        norm = clip(model)
        optimizer.step()
        return norm

    return clipped


@pytest.mark.parametrize("native", [replicated, pytest.param(sharded, marks=slow)])
def test_clipping_needs_a_step_of_its_own(tmp_path, native):
    old = clipping_step(lambda model: model.clip_grad_norm_(0.05))
    options = {"native": native, "record": tmp_path / "run.pt"}
    with pytest.raises(RankError, match=r"(?s)on plain torch.*clip_grad_norm_.*pass `native_step`"):
        assert_same_training(fsdp, old, **options)
    new = clipping_step(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05))
    assert_same_training(fsdp, old, native_step=new, **options)
    too_wide = clipping_step(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.06))
    with pytest.raises(AssertionError, match=r"(?s)after step 0:.*0\.weight\.exp_avg differs.*clipped"):
        assert_same_training(fsdp, old, native_step=too_wide, **options)


class Tied(nn.Module):
    """A tie, a buffer, a bias of one value, and a child with the name that wrappers give theirs."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)
        self.module = nn.Sequential(nn.BatchNorm1d(5, affine=False), nn.Dropout(0.2), nn.Linear(5, 1))
        self.last.weight = self.first.weight

    def forward(self, batch):
        return self.module(self.last(self.first(batch).tanh()))


@slow
@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("wrap", [fully_shard, DistributedDataParallel])
def test_ties_buffers_and_a_scheduler_on_three_ranks(tmp_path, flatten, wrap):
    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return {"net": model, "sgd": optimizer, "decay": torch.optim.lr_scheduler.StepLR(optimizer, 3)}

    def build(library):
        model = Tied()
        model.module = library.nn.FullyShardedDataParallel(model.module, flatten_parameters=flatten)
        return trained(library.nn.FullyShardedDataParallel(model, flatten_parameters=flatten))

    def scheduled_step(run, index):
        loss = step(run["net"], run["sgd"], index)
        run["decay"].step()
        return loss

    prove_with_both_recordings(tmp_path, build, scheduled_step, native=lambda: trained(wrap(Tied())), world_size=3)


def test_a_buffer_that_all_ranks_shared_is_compared_on_each():
    def counting(counts):
        def count(module, inputs):
            module.passes += counts

        model = network()
        model.register_buffer("passes", torch.tensor(0))
        model.register_forward_pre_hook(count)
        return model

    with pytest.raises(AssertionError, match=r"after step 0:\n  rank 1: model\.passes differs[^\n]*$"):
        assert_same_training(
            lambda library: fsdp(library, counting(True)), step, native=lambda: sharded(counting(dist.get_rank() == 0))
        )


def test_a_pipe_becomes_the_plain_model():
    def build(library):
        model = library.nn.Pipe(network(), [2, 1], devices=["cpu", "cpu"], chunks=2)
        return model, adam(model.parameters())

    assert_same_training(build, step, native=not_averaged, world_size=1)


@slow
def test_fsdp_below_a_plain_root(tmp_path):
    def build(library):
        model = network()
        model[0] = library.nn.FullyShardedDataParallel(model[0], flatten_parameters=False)
        model[2] = library.nn.FullyShardedDataParallel(library.nn.checkpoint_wrapper(model[2]))
        return model, adam(model.parameters())

    def native():
        model = network()
        model[2] = checkpoint_wrapper(model[2])
        return sharded(model)

    prove_with_both_recordings(tmp_path, build, step, native=native)


@slow
def test_a_scaler_an_average_and_a_parameter_outside_the_models(tmp_path):
    def run(model, make_optimizer, scaler):
        offset = nn.Parameter(torch.rand(()))
        optimizer = make_optimizer([{"params": list(model.parameters())}, {"params": [offset], "lr": 0.05}])
        return SimpleNamespace(model=model, average=network(), offset=offset, optimizer=optimizer, scaler=scaler)

    def build(library):
        make = functools.partial(library.optim.OSS, optim=torch.optim.AdamW, lr=0.01)
        return run(DistributedDataParallel(network()), make, library.optim.grad_scaler.ShardedGradScaler())

    def native():
        torch.manual_seed(1)
        make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.01)
        return run(DistributedDataParallel(network()), make, torch.amp.GradScaler("cpu"))

    def scaled_step(run, index):
        run.optimizer.zero_grad()
        loss = run.model(torch.randn(4, 5)).square().mean() + run.offset.square()
        run.scaler.scale(loss * (torch.inf if index == 1 else 1)).backward()
        run.scaler.step(run.optimizer)
        run.scaler.update()
        for average, current in zip(run.average.parameters(), run.model.parameters(), strict=True):
            average.detach().lerp_(current.detach(), 0.5)
        return loss

    prove_with_both_recordings(tmp_path, build, scaled_step, native=native)


@slow
@pytest.mark.parametrize("second", ["fsdp", "ddp"])
def test_one_optimizer_for_two_models_with_the_same_names(tmp_path, second):
    def together(*models):
        return *models, adam([parameter for model in models for parameter in model.parameters()])

    def build(library):
        return together(fsdp(library)[0], fsdp(library)[0] if second == "fsdp" else DistributedDataParallel(network()))

    def joint_step(first, second, optimizer, index):
        return step(lambda batch: first(batch) - second(batch), optimizer, index)

    options = {"native": lambda: together(sharded()[0], replicated()[0]), "record": tmp_path / "run.pt"}
    assert_same_training(build, joint_step, **options)
    if second == "fsdp":
        as_first_released(tmp_path / "run.pt")
        with pytest.raises(ValueError, match=r"to which model the state of .* belongs.*record it again"):
            assert_same_training(build, joint_step, **options)


@slow
@pytest.mark.parametrize("inside", ["fsdp", "oss"])
def test_two_dimensions(inside):
    def build(library):
        model = split_layers(library)
        group = library.nn.model_parallel.get_data_parallel_group()
        if inside == "fsdp":
            return momentum(library.nn.FullyShardedDataParallel(model, process_group=group))
        optimizer = library.optim.OSS(model.parameters(), group=group, lr=0.1, momentum=0.9)
        return DistributedDataParallel(model, process_group=group), optimizer

    def native():
        model, mesh = parallelized()
        return momentum(fully_shard(model, mesh=mesh))

    assert_same_training(build, token_step, native=native, world_size=4, atol=1e-5)


@slow
def test_hybrid_sharding():
    def mesh():
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def same_batch_step(model, optimizer, index):
        torch.manual_seed(index * 2 + dist.get_rank() % 2)  # fairscale does not average over the replicas
        return step(model, optimizer, index)

    def build(library):
        group = mesh().get_group("shard")
        return fsdp(library, process_group=group, process_group_reduce_scatter=group)

    assert_same_training(build, same_batch_step, native=lambda: sharded(mesh=mesh()), world_size=4)


@slow
def test_layers_with_a_stride_become_one_process():
    def build(library):
        model, parallel = split_layers(library), library.nn.model_parallel
        model[1] = parallel.ColumnParallelLinear(6, 8, gather_output=False, stride=2)
        model[3] = parallel.RowParallelLinear(8, 6, True, True, nn.init.xavier_normal_, 2)
        return momentum(model)

    assert_same_training(build, token_step, native=lambda: momentum(whole_layers()))


@slow
def test_a_model_parallel_group_with_different_data_is_told_so():
    def own_tokens_step(model, optimizer, index):
        return step(lambda batch: model(torch.randint(10, (4,))) - batch[:, :1], optimizer, index)

    with pytest.raises(AssertionError, match=r"(?s)after step 0.*They need the same data"):
        assert_same_training(
            lambda library: momentum(split_layers(library)), own_tokens_step, native=lambda: momentum(parallelized()[0])
        )


@slow
def test_the_users_own_files_are_loaded_into_the_native_model(tmp_path):
    def save(model, optimizer, folder):
        saved = {"model": model.local_state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, folder / f"shard{dist.get_rank()}.pt")

    options = {"native": sharded, "save": save, "record": tmp_path / "run.pt"}
    assert_same_training(fsdp, step, load=lambda model, optimizer, folder: load(folder, model, optimizer), **options)
    with pytest.raises(AssertionError, match=r"(?s)files, first.*after loading.*state\.0\.weight is missing.*loading"):
        assert_same_training(fsdp, step, load=lambda model, optimizer, folder: load(folder, model), **options)


def other_settings():
    model = sharded()[0]
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)


def other_names():
    return sharded(nn.Sequential(nn.Linear(5, 7), nn.Sequential(nn.Tanh(), nn.Linear(7, 3))))


def other_width():
    return sharded(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)))


def other_activation():
    return sharded(nn.Sequential(nn.Linear(5, 7), nn.Sigmoid(), nn.Linear(7, 3)))


def summed_gradients():
    model, optimizer = replicated()
    model.module[2].bias.register_hook(lambda gradient: gradient * dist.get_world_size())
    return model, optimizer


def optimizer_before_sharding():
    model = network()
    stale = list(model[0].parameters())
    fully_shard(model[0])
    fully_shard(model[2])
    return model, adam([*stale, *model[2].parameters()])


def exhausted_generator():
    model = DistributedDataParallel(network())
    groups = [{"params": model.module[0].parameters()}, {"params": list(model.module[2].parameters())}]
    return model, ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)


def late_fault():
    model, optimizer = sharded()
    factors = iter([1, 1, 1.01, 1])
    model.register_forward_hook(lambda module, inputs, output: output * next(factors))
    return model, optimizer


def lossy_resume():
    model, optimizer = replicated()
    optimizer.register_load_state_dict_pre_hook(lambda optimizer, saved: scripts.lose_step_count(saved))
    return model, optimizer


@pytest.mark.parametrize(
    ("native", "moment", "named", "advice"),
    [
        (other_names, "before step 0", "model.2.weight is missing", "same names"),
        (not_averaged, "after step 0", "model.2.weight differs", "Average the gradients"),
        (summed_gradients, "after step 0", "optimizer.state.2.bias.exp_avg differs", "averaged, scaled"),
        (lossy_resume, "before step 2", "optimizer.state.0.weight.step differs", "saving or the loading"),
        pytest.param(exhausted_generator, "after step 0", "state.0.weight is missing", "not a generator", marks=slow),
        pytest.param(
            other_settings,
            "before step 0",
            "optimizer.param_groups.0.weight_decay is 0, not 0.01",
            "same groups",
            marks=slow,
        ),
        pytest.param(late_fault, "after step 2", "result differs", "forward pass", marks=slow),
        pytest.param(other_width, "before step 0", "model.0.weight is float32[8, 5]", "shapes", marks=slow),
        pytest.param(other_activation, "after step 0", "result differs", "forward pass", marks=slow),
        pytest.param(optimizer_before_sharding, "before step 0", "params.0 is not expected", "after", marks=slow),
    ],
)
def test_a_planted_fault_is_named_with_advice_that_fits(recordings, native, moment, named, advice):
    with pytest.raises(AssertionError) as caught:
        assert_same_training(fsdp, step, native=native, record=recordings / "fsdp")
    headline, *lines = str(caught.value).splitlines()
    assert headline.startswith("plain torch") and headline.endswith(f"{moment}:")
    assert any(line.startswith("  rank") and named in line for line in lines)
    [given] = [line for line in lines if not line.startswith(("  rank", "fairscale's run is from"))]
    assert advice in given


@slow
def test_state_that_oss_saved_by_position_reaches_the_wrong_parameter():
    def twins():
        return nn.Sequential(nn.Linear(5, 5, bias=False), nn.Tanh(), nn.Linear(5, 5, bias=False))

    def build(library):
        model = DistributedDataParallel(twins())
        return model, library.optim.OSS(model.parameters(), torch.optim.AdamW, lr=0.01)

    def native():
        model = DistributedDataParallel(twins())
        return model, adam(list(model.parameters())[::-1])

    with pytest.raises(AssertionError, match=r"(?s)after loading.*0\.weight\.exp_avg differs.*in the same order"):
        assert_same_training(build, step, native=native)


@slow
def test_an_unused_parameter_matters_only_with_weight_decay():
    def check(decay):
        def trained(model):
            return model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=decay)

        assert_same_training(
            lambda library: trained(fsdp(library, with_unused_layer())[0]),
            step,
            native=lambda: trained(replicated(with_unused_layer(), find_unused_parameters=True)[0]),
        )

    check(0)
    with pytest.raises(AssertionError, match=r"(?s)unused\.weight differs.*get no gradient"):
        check(0.1)


@slow
def test_rounding_that_adam_magnifies_is_told_from_a_fault():
    def check(eps):
        def trained(wrap):
            model = wrap(nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)))
            return model, torch.optim.Adam(model.parameters(), lr=0.01, eps=eps)

        def scaled_step(model, optimizer, index):
            return step(lambda batch: model(batch) * 3 / 3, optimizer, index)

        assert_same_training(
            lambda library: trained(library.nn.FullyShardedDataParallel),
            step,
            native=lambda: trained(fully_shard),
            native_step=scaled_step,
        )

    with pytest.raises(AssertionError, match=r"(?s)model\.0\.bias differs.*eps=1e-3"):
        check(1e-8)
    check(1e-3)


@slow
def test_mixed_precision(tmp_path):
    def build(library):
        return fsdp(library, mixed_precision=True, compute_dtype=torch.bfloat16, fp32_reduce_scatter=True)

    def low_step(model, optimizer, index):
        return step(lambda batch: model(batch.bfloat16()), optimizer, index)

    def check(reduce_dtype):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
        assert_same_training(build, low_step, native=lambda: sharded(mp_policy=policy), record=tmp_path / "run.pt")

    check(torch.float32)
    with pytest.raises(AssertionError, match=r"(?s)after step 0.*Prove the move in float32 first"):
        check(torch.bfloat16)


@pytest.mark.parametrize(
    ("native", "words"),
    [
        (lambda: fsdp(compat), "used compat's FullyShardedDataParallel, so it is not plain torch"),
        (lambda: (*replicated(), torch.Generator()), "`native` returned model, optimizer, Generator"),
    ],
)
def test_a_native_side_that_cannot_be_compared_is_refused(recordings, native, words):
    with pytest.raises(RankError, match=words):
        assert_same_training(fsdp, step, native=native, record=recordings / "fsdp")
