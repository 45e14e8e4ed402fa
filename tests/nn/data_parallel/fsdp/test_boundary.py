"""What a model does with the tensors that enter and leave a wrapper, although the wrapper swaps them for aliases."""

import torch
from compat.utils.testing import DummyProcessGroup
from torch import nn

from compat.nn import FullyShardedDataParallel as FSDP
from tests.nn.data_parallel.fsdp.harness import CLOSE, assert_same_weights, on_ranks


class Inner(nn.Linear):
    def __init__(self, habit):
        super().__init__(3, 3)
        self.habit, self.kept = habit, []

    def forward(self, hidden):
        if self.habit in ("hook on the input", "removed hook"):
            self.handle = hidden.register_hook(lambda gradient: gradient * 0.1)
        if self.habit == "retain_grad":
            hidden.retain_grad()
        hidden.seen_by_inner = 2.0
        output = super().forward(hidden * hidden.scale)  # a view, since the input has three dimensions
        output.penalty = output.abs().mean()
        self.kept[:] = hidden, output
        return output


class Outer(nn.Module):
    def __init__(self, habit, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner = nn.Linear(3, 3), wrap(Inner(habit))

    def forward(self, inputs):
        hidden = self.first(inputs)
        hidden.scale = 0.25
        output = self.inner(hidden)
        if self.inner.habit == "removed hook":
            self.inner.handle.remove()
        if self.inner.habit == "loss on a kept output":
            return self.inner.kept[1].square().mean()
        return (output + hidden * hidden.seen_by_inner).square().mean() + output.penalty


def test_attributes_hooks_and_kept_tensors_work_as_without_wrappers():
    def scenario(rank):
        inputs = torch.linspace(-1, 1, 12).view(2, 2, 3)
        for habit in ("attributes alone", "hook on the input", "removed hook", "retain_grad", "loss on a kept output"):
            model, plain = FSDP(Outer(habit, FSDP)), Outer(habit, lambda layer: layer)
            for trained in (model, plain):
                trained(inputs).backward()
                torch.optim.SGD(trained.parameters(), lr=0.5).step()
            assert_same_weights(model, plain)
            if habit == "retain_grad":
                torch.testing.assert_close(model.inner.kept[0].grad, plain.inner.kept[0].grad, **CLOSE)

    on_ranks(scenario, 2)


def test_mixed_precision_casts_the_members_of_a_set_as_fairscale_does():
    class Reporting(nn.Linear):
        def forward(self, members):
            return {member.dtype for member in members}

    members = {torch.ones(1), torch.ones(1, dtype=torch.int64)}
    assert FSDP(Reporting(1, 1), DummyProcessGroup(0, 1), mixed_precision=True)(members) == {torch.float16, torch.int64}
    assert {member.dtype for member in members} == {torch.float32, torch.int64}
