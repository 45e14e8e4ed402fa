"""One script on real fairscale and on compat."""

import io
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.optim.harness import (
    Net,
    Scenarios,
    assert_close,
    assert_same_state_dict,
    library,
    loss_of,
    two_groups,
)

scenario = Scenarios()


class Run:
    def __init__(self, name, rank, *, sharded, frozen=False, **options):
        OSS, ShardedDataParallel = library(name)
        self.rank = rank
        model = nn.Sequential(nn.BatchNorm1d(5), Net(seed=rank))
        model[1].first.requires_grad_(not frozen)
        # A large eps makes Adam notice gradients of the wrong scale.
        self.optimizer = OSS(two_groups(model), torch.optim.AdamW, lr=0.01, eps=1e-3, **options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)
        if sharded:
            self.model = ShardedDataParallel(model, self.optimizer, reduce_buffer_size=0)
        else:
            self.model = DistributedDataParallel(model)
        self.norms = []

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            with self.model.no_sync():
                loss_of(self.model, step, self.rank).backward()
            loss_of(self.model, step + 50, self.rank).backward()
            self.norms.append(self.optimizer.clip_grad_norm(0.3))
            self.optimizer.step()
            self.scheduler.step()
        return self

    def save(self):
        file = io.BytesIO()
        optimizer = self.optimizer.state_dict(all_ranks=True)
        torch.save([self.model.state_dict(), optimizer, self.scheduler.state_dict()], file)
        return torch.load(io.BytesIO(file.getvalue()))

    def load(self, saved):
        for part, state_dict in zip((self.model, self.optimizer, self.scheduler), saved, strict=True):
            part.load_state_dict(state_dict)
        return self


def assert_same_files(actual, expected):
    assert list(actual[0]) == list(expected[0])
    assert_close(actual[0], expected[0])
    assert_same_state_dict(actual[1], expected[1])


@scenario
def same_training_and_files_go_both_ways(rank):
    for sharded, frozen in itertools.product((False, True), repeat=2):
        options = {"sharded": sharded, "frozen": frozen}
        theirs, ours = (Run(name, rank, **options).train(range(3)) for name in ("fairscale", "compat"))
        their_file, our_file = theirs.save(), ours.save()
        assert_same_files(our_file, their_file)
        assert_close(ours.norms, theirs.norms)
        assert_same_state_dict(ours.optimizer.optim.state_dict(), theirs.optimizer.optim.state_dict())

        expected = theirs.train(range(3, 6)).save()
        assert_same_files(Run("compat", rank, **options).load(their_file).train(range(3, 6)).save(), expected)
        assert_same_files(Run("fairscale", rank, **options).load(our_file).train(range(3, 6)).save(), expected)


@scenario
def same_partition(rank):
    partitions = []
    for name in ("fairscale", "compat"):
        model = Net()
        model.middle.weight.requires_grad_(False)
        optimizer = library(name)[0]([*model.first.parameters(), *model.middle.parameters()], lr=0.1)
        optimizer.add_param_group({"params": [*model.last.parameters(), model.gain], "lr": 0.2})
        names = {parameter: name for name, parameter in model.named_parameters()}
        partition = []
        for owner, groups in enumerate(optimizer.partition_parameters()):
            for group in groups:
                partition.append((owner, group["lr"], [names[parameter] for parameter in group["params"]]))
        partitions.append(partition)
    assert partitions[0] == partitions[1]


@scenario
def broadcast_fp16_rounds_on_every_rank(rank):
    weights = []
    for name in ("fairscale", "compat"):
        model = Net()
        optimizer = library(name)[0](model.parameters(), lr=0.1)
        optimizer.broadcast_fp16 = True  # as Lightning sets it
        loss_of(model, 0, 0).backward()
        optimizer.step()
        weights.append(list(model.parameters()))
    assert_close(weights[1], weights[0])
    assert all(torch.equal(weight, weight.half().float()) for weight in weights[1])


@scenario
def sharded_ddp_with_two_optimizers_and_freezing(rank):
    warnings.simplefilter("ignore")
    weights = []
    for name in ("fairscale", "compat"):
        OSS, ShardedDataParallel = library(name)
        model = Net(seed=rank)
        model.unused = nn.Linear(3, 3)
        parameters = list(model.parameters())
        optimizers = [OSS(part, lr=0.1, momentum=0.9, weight_decay=0.1) for part in (parameters[:3], parameters[3:])]
        wrapper = ShardedDataParallel(model, optimizers, reduce_buffer_size=0)
        for step in range(5):
            model.middle.requires_grad_(step not in (1, 2))
            model.zero_grad()
            loss_of(wrapper, step, rank).backward()
            for optimizer in optimizers:
                optimizer.step()
        weights.append(wrapper.state_dict())
    assert_close(weights[1], weights[0])


@pytest.mark.parametrize("name", scenario.functions)
def test_parity(name):
    scenario.check(name)
