"""`assert_same_training` on the shims: programs that are right, planted faults, and its recordings."""

import copy
import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import compat
from compat.testing import RankError, assert_same_training
from tests.testing import scripts
from tests.testing.scripts import (
    adam,
    change_learning_rate,
    fsdp,
    lose_step_count,
    network,
    sharded_ddp,
    step,
    swap_moments,
)

slow = pytest.mark.slow
RECORDING = Path(__file__).with_name("recording-v1.pt")


def test_oss_with_a_scheduler_and_a_scaler_that_overflows():
    def build(library):
        model = network()
        model.insert(1, nn.Dropout(0.2))
        optimizer = library.optim.OSS(model.parameters(), torch.optim.AdamW, lr=0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        scaler = library.optim.grad_scaler.ShardedGradScaler(growth_interval=2)
        return library.nn.ShardedDataParallel(model, optimizer), optimizer, scheduler, scaler, torch.Generator()

    def scaled_step(model, optimizer, scheduler, scaler, generator, index):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 5, generator=generator) + dist.get_rank()).square().mean()
        scaler.scale(loss * (torch.inf if index == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        if index != 1:
            optimizer.clip_grad_norm(0.1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return {"loss": loss.item(), "scale": scaler.get_scale()}

    assert_same_training(build, scaled_step, world_size=3, steps=6, resume_at=3)


@slow
def test_several_models_of_different_kinds():
    def build(library):
        generator, optimizer = fsdp(library, mixed_precision=True, compute_dtype=torch.bfloat16)
        critic = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)))
        offset = nn.Parameter(torch.tensor(0.5))
        sharded = library.optim.OSS([*critic.parameters(), offset], lr=0.1, momentum=0.9)
        return SimpleNamespace(generator=generator, critic=critic, offset=offset, optimizers=[optimizer, sharded])

    def gan_step(run, index):
        for optimizer, sign in zip(run.optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            score = run.critic(run.generator(torch.randn(4, 5).bfloat16()).float()) + run.offset
            (sign * score.tanh().mean()).backward()
            optimizer.step()

    assert_same_training(build, gan_step)


@slow
def test_fsdp_unflattened_and_below_a_plain_root():
    def build(library):
        model = network()
        model[0] = library.nn.FullyShardedDataParallel(model[0], flatten_parameters=False)
        model[2] = library.nn.FullyShardedDataParallel(library.nn.checkpoint_wrapper(model[2]))
        return model, adam(model.parameters())

    assert_same_training(build, step, world_size=3)


def test_an_average_that_only_runs_without_gradients():
    def averaging_step(model, optimizer, average, index):
        step(model, optimizer, index)
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.5)
            return average(torch.ones(5))

    assert_same_training(lambda library: (*fsdp(library), fsdp(library)[0]), averaging_step)


def save_whole(model, optimizer, folder):
    saved = {"model": model.state_dict(), "optimizer": model.gather_full_optim_state_dict(optimizer)}
    if dist.get_rank() == 0:
        torch.save(saved, folder / "last.pt")


def load_whole(model, optimizer, folder):
    saved = torch.load(folder / "last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(model.get_shard_from_optim_state_dict(saved["optimizer"]))


def test_the_users_own_save_and_load():
    def build(library):
        return fsdp(library, nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Linear(7, 3)))

    assert_same_training(build, step, save=save_whole, load=load_whole)
    with pytest.raises(AssertionError, match=r"(?s)after loading.*optimizer\.state\.0\.weight is missing"):
        assert_same_training(
            build,
            step,
            save=save_whole,
            load=lambda model, _, folder: model.load_state_dict(torch.load(folder / "last.pt")["model"]),
        )


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """fairscale runs once for each kind of model."""
    return tmp_path_factory.mktemp("recordings")


@pytest.mark.parametrize("build", [sharded_ddp, pytest.param(fsdp, marks=slow)])
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (swap_moments, r"optimizer\.state\.(module\.)?0\.weight\.exp_avg differs, by up to 0\.\d+"),
        (lose_step_count, r"0\.weight\.step differs, by up to 2: it is 0\.0, not 2\.0"),
        (change_learning_rate, r"optimizer\.param_groups\.0\.lr is 0\.0100001, not 0\.01"),
    ],
)
def test_a_fault_in_loading_the_optimizer_is_caught(recordings, build, fault, named):
    def faulty(library):
        model, optimizer = build(library)

        def plant(optimizer, saved):
            saved = copy.deepcopy(saved)
            fault(saved)
            return saved

        optimizer.register_load_state_dict_pre_hook(plant)
        return model, optimizer

    with pytest.raises(AssertionError, match=rf"(?s)from fairscale's files.*after loading, before step 2:.*{named}"):
        assert_same_training(faulty, step, record=recordings / build.__name__)


def test_one_stale_shard_in_compats_own_files_is_caught(recordings):
    def faulty(library):
        model, optimizer = fsdp(library)
        if library is compat and dist.get_rank() == 1:
            stale, save = model.local_state_dict()["0.flat_param_0"].clone(), torch.save

            def save_stale(saved, path):
                if Path(path).name == "rank1.pt":
                    saved["parts"]["model"]["0.flat_param_0"] = stale
                save(saved, path)

            torch.save = save_stale  # in this rank only
        return model, optimizer

    with pytest.raises(AssertionError, match=r"from its own files.*before step 2") as caught:
        assert_same_training(faulty, step, record=recordings / "fsdp")
    named = [line.split(" differs")[0].strip() for line in str(caught.value).splitlines()[1:-1]]
    assert named == ["rank 1: model.0.weight", "rank 1: model.0.bias"]


def test_the_first_step_that_differs_is_named(recordings):
    def faulty(library):
        model, optimizer = fsdp(library)
        if library is compat:
            calls = iter([1.0, 0.5, 0.5, 0.5])
            model.register_forward_hook(lambda module, inputs, output: output * next(calls))
        return model, optimizer

    with pytest.raises(
        AssertionError, match=r"(?s)^compat first differs from fairscale after step 1:.*2\.bias.*shims do"
    ):
        assert_same_training(faulty, step, record=recordings / "fsdp")


def test_a_run_that_proves_nothing_fails():
    with pytest.raises(AssertionError, match="moves no weight"):
        assert_same_training(fsdp, lambda model, optimizer, index: None)
    with pytest.raises(AssertionError, match="ends in NaN"):
        assert_same_training(fsdp, lambda model, optimizer, index: step(lambda x: model(x / 0), optimizer, index))
    with pytest.raises(RankError, match="given fairscale, and used compat's"):
        assert_same_training(lambda library: fsdp(compat), step)
    with pytest.raises(RankError, match="at least one model and one optimizer"):
        assert_same_training(lambda library: network(), step)


@pytest.mark.parametrize(
    "options", [{"steps": 1}, {"resume_at": 4}, {"save": print}, {"native_step": print}, {"atol": float("inf")}]
)
def test_senseless_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        assert_same_training(fsdp, step, **options)


def test_the_user_is_told_when_fairscale_loses_state():
    def build(library):
        model = network()
        model[0].requires_grad_(False)
        optimizer = library.optim.OSS([*model[0].parameters(), model[2].weight], lr=0.1)
        model.requires_grad_(True)
        optimizer.add_param_group({"params": [model[2].bias]})
        return model, optimizer

    with pytest.raises(RankError, match="fairscale is no reference for this run"):
        assert_same_training(build, step)


def test_the_alias_of_compat_run_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", SimpleNamespace(_IS_ALIAS=True))
    with pytest.raises(RuntimeError, match="compared with itself"):
        assert_same_training(fsdp, step)


def test_a_recording_of_version_1_stands_in_for_fairscale(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    assert torch.load(RECORDING)["version"] == 1
    scripts.check_recorded(RECORDING)
    with pytest.raises(ImportError, match="Install fairscale"):
        scripts.check_recorded(tmp_path / "absent.pt")


def flip_a_bit(path):
    content = bytearray(RECORDING.read_bytes())
    content[content.index(torch.load(RECORDING)["files"]["rank0.pt"].numpy().tobytes()) + 100] ^= 1
    path.write_bytes(content)


def rewrite(path, **changes):
    torch.save({**torch.load(RECORDING), **changes}, path)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (flip_a_bit, "damaged"),
        (Path.touch, "not a recording"),
        (functools.partial(rewrite, version=2), "Upgrade compat"),
        (functools.partial(rewrite, settings={"steps": 9}), "recorded with steps=9"),
        (functools.partial(rewrite, files={"../rank0.pt": torch.zeros(1)}), "outside its own folder"),
    ],
)
def test_a_recording_that_does_not_fit_is_refused_and_kept(tmp_path, make, words):
    path = tmp_path / "run.pt"
    make(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=words):
        scripts.check_recorded(path)
    assert path.read_bytes() == before
