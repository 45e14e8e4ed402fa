"""One side's run of a data-parallel program: its models, its batches, and the trace of what it has computed."""

import contextlib

import torch

from tests.random_programs.learner import Learner
from tests.random_programs.models import ROWS, WIDTH, pack, side_losses, unpack
from tests.random_programs.program import Step


class Run:
    """A library computes its own rank's batches. Plain torch computes those of all ranks, in one process."""

    def __init__(self, program, side):
        self.program, self.side = program, side
        self.ranks = [side.rank] if side.library else list(range(program.ranks))
        self.step, self.place, self.passes, self.trace = Step("simple"), "start", 0, {}
        kind = program.kind if side.library else "plain"
        self.main = Learner(program, kind, side, program.seed)
        self.critic = Learner(program, kind, side, program.seed + 1) if program.does("gan") else None
        self.teacher = self.scheduler = self.scaler = None
        if program.does("moving_average"):
            self.teacher = Learner(program, "fsdp" if kind == "fsdp" else "plain", side, program.seed)
            self.teacher.model.eval()
        if "scheduler" in program.extras and self.main.late_block is None:
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.main.optimizer, 1, 0.8)
        if "scaler" in program.extras and side.library:  # a power of two changes no bit
            self.scaler = side.library.optim.grad_scaler.ShardedGradScaler(init_scale=64.0)

    def note(self, name, rank, value):
        self.trace[f"{self.place}, pass {self.passes}: {name} on rank {rank}"] = value.detach().cpu().double().tolist()

    def note_weights(self, place):
        self.place = place
        for title, learner in (("model", self.main), ("critic", self.critic)):
            if learner is None:
                continue
            buffers = {name.rpartition(".")[2] for name, _ in learner.net.named_buffers()}
            for key, value in learner.weights().items():
                for rank in self.ranks:
                    if rank == 0 or key.rpartition(".")[2] not in buffers:
                        self.note(f"{title}.{key}", rank, value)

    def batch(self, rank):
        generator = torch.Generator().manual_seed(1000 * self.passes + rank)
        batch = torch.randn(ROWS, WIDTH, generator=generator).to(self.side.device)
        return batch.requires_grad_("input_needs_gradient" in self.program.extras and torch.is_grad_enabled())

    def call(self, learner, batch, rank, *, module=None, **keywords):
        """The output of the learner's model, or of another `module` of it, as this rank computes it."""
        inputs = pack(batch, "dataclass" if "boxed_input" in self.program.extras else "tensor")
        torch.manual_seed(1000 * self.passes + rank)
        with self.as_rank(learner, rank):
            return unpack((module or learner.model)(inputs, self._route(rank), **keywords)).float()

    def _route(self, rank):
        route = list(range(len(self.program.blocks)))
        if self.step.route == "twice":
            route.append(0)
        elif self.step.route != "all" and len(route) > 1:
            offset = rank if self.step.route == "by_rank" else 0
            del route[(self.passes + offset) % len(route)]
        return route

    @contextlib.contextmanager
    def as_rank(self, learner, rank):
        """A context in which the model has this rank's buffers. Plain torch's own are those of the first rank."""
        if self.side.library or rank == 0:
            yield
            return
        tables = learner.other_ranks_buffers[rank]
        _exchange_buffers(learner.net, tables)
        try:
            yield
        finally:
            _exchange_buffers(learner.net, tables)

    def loss(self, function=None, among=None):
        """The loss of a new batch: `function(batch, rank)`, or the usual one. Only the ranks `among` compute it."""
        self.passes += 1
        total = 0
        for rank in self.ranks:
            if among is None or rank in among:
                side_losses.clear()
                loss = (function or self.usual_loss)(self.batch(rank), rank) + 0.1 * sum(side_losses)
                self.note("loss", rank, loss)
                total = total + loss / len(self.ranks)
        return total

    def usual_loss(self, batch, rank, **keywords):
        return (self.call(self.main, batch, rank, **keywords) - batch.detach().flip(1)).square().mean()

    def backward(self, loss, **keywords):
        if torch.is_tensor(loss):  # a rank that has no part in a loss has a plain 0
            (self.scaler.scale(loss) if self.scaler else loss).backward(**keywords)

    def update(self, learner):
        """Clip if the step asks for it, and step the optimizer."""
        learner.fill_flat_gradients()
        if self.scaler:
            self.scaler.unscale_(learner.optimizer)
        if self.step.clip:
            norm = learner.clip(float(self.step.clip))
            for rank in self.ranks:
                self.note("norm", rank, norm)
        if self.scaler:
            self.scaler.step(learner.optimizer)
            self.scaler.update()
        else:
            learner.optimizer.step()


def _exchange_buffers(net, tables):
    for index, module in enumerate(net.modules()):
        module._buffers, tables[index] = tables[index], module._buffers
