"""The models and optimizers that programs train."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, ROWS = 4, 6

# A large eps makes Adam notice gradients of the wrong scale, and keeps rounding errors small.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1}),
    "momentum": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.02, "eps": 1e-2}),
    "fused": (torch.optim.Adam, {"lr": 0.02, "eps": 1e-2, "fused": True}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.005, "eps": 1e-2}),
}

side_losses = []  # those that leave a model by a side door, as the balancing loss of experts does


class PlantedError(Exception):
    """What a pass raises when the program asks it to fail."""


@dataclass
class Boxed:
    value: torch.Tensor


def pack(value, container):
    return {"tensor": value, "tuple": (value, None), "dict": {"value": value}, "dataclass": Boxed(value)}[container]


def unpack(output):
    if isinstance(output, tuple | list):
        return output[0]
    if isinstance(output, dict):
        return output["value"]
    return output.value if isinstance(output, Boxed) else output


class Residual(nn.Module):
    """The block that a `Block` describes: a linear layer, and one peculiarity that `layer` names."""

    def __init__(self, layer, output="tensor"):
        super().__init__()
        self._layer, self._output = layer, output
        if layer != "no_parameters":
            self.linear = nn.Linear(WIDTH, WIDTH)
        if layer == "weight_norm":
            nn.utils.parametrizations.weight_norm(self.linear)
        elif layer == "old_weight_norm":
            nn.utils.weight_norm(self.linear)
        elif layer == "spectral_norm":
            nn.utils.parametrizations.spectral_norm(self.linear)
        elif layer.startswith("counter"):
            self.register_buffer("count", torch.zeros(()))
        elif layer in _EXTRA_MEMBERS:
            self.extra = _EXTRA_MEMBERS[layer]()
        if layer == "tied":
            self.extra.weight = self.linear.weight

    def forward(self, inputs):
        hidden = inputs.sin() if self._layer == "no_parameters" else self.linear(inputs)
        return pack((self._peculiarity(hidden) + inputs).view(-1, WIDTH), self._output)

    def _peculiarity(self, hidden):
        match self._layer:
            case "inplace":
                return hidden.relu_().clone().mul_(0.5)
            case "conv":
                images = hidden.view(-1, 2, 2, 1).contiguous(memory_format=torch.channels_last)
                return self.extra(images).reshape(-1, WIDTH)
            case "batchnorm" | "layernorm" | "tied":
                return self.extra(hidden.tanh())
            case "gru" | "lstm":
                return self.extra(hidden)[0]
            case "scalar":
                return hidden * self.extra
            case "embedding":
                return hidden + self.extra(torch.arange(len(hidden), device=hidden.device))
            case "attention":
                return self.extra(hidden, hidden, hidden)[0]
            case "dropout":
                return nn.functional.dropout(hidden, 0.3, self.training)
            case "side_loss":
                side_losses.append(hidden.square().mean())
            case "counter_replaced" | "counter_in_place" | "counter_through_data":
                hidden = hidden * (self.count.cos() + 2) / 3
                if self.training and torch.is_grad_enabled():
                    self._count()
        return hidden

    def _count(self):
        if self._layer == "counter_replaced":
            self.count = self.count + 1
        else:
            (self.count if self._layer == "counter_in_place" else self.count.data).add_(1)


_EXTRA_MEMBERS = {
    "conv": lambda: nn.Conv2d(2, 2, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last),
    "batchnorm": lambda: nn.BatchNorm1d(WIDTH),
    "layernorm": lambda: nn.LayerNorm(WIDTH),
    "gru": lambda: nn.GRU(WIDTH, WIDTH),
    "lstm": lambda: nn.LSTM(WIDTH, WIDTH),
    "scalar": lambda: nn.Parameter(torch.tensor(0.7)),
    "embedding": lambda: nn.Embedding(2 * ROWS + 1, WIDTH),
    "attention": lambda: nn.MultiheadAttention(WIDTH, 2),
    "tied": lambda: nn.Linear(WIDTH, WIDTH),
    "half_unused": lambda: nn.Linear(WIDTH, WIDTH),
}
LAYERS_WITH_STATE = ["batchnorm", "spectral_norm", "counter_replaced", "counter_in_place", "counter_through_data"]
LAYERS = sorted(
    {"linear", "inplace", "weight_norm", "old_weight_norm", "dropout", "side_loss", "no_parameters"}
    | {*_EXTRA_MEMBERS, *LAYERS_WITH_STATE}
)


class Net(nn.Module):
    """A stem, the program's blocks, and a head."""

    def __init__(self, program):
        super().__init__()
        is_bare = "bare_root" in program.extras
        self.stem = nn.Identity() if is_bare else nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Residual(block.layer, block.output) for block in program.blocks)
        self.head = nn.Identity() if is_bare else nn.Linear(WIDTH, WIDTH)
        self.is_reentrant = {}  # for each block that runs under torch's own checkpoint
        self._output = program.output
        if "tie" in program.extras and not is_bare:
            self.head.weight = self.stem.weight

    def forward(self, inputs, route, fail=None):
        """Run the blocks whose indices `route` lists. `fail` makes the "forward" or the "backward" pass raise."""
        hidden = unpack(inputs)
        if isinstance(self.stem, nn.Linear):
            hidden = self.stem(hidden.to(self.stem.weight.dtype))
        for index in route:
            if index in self.is_reentrant and torch.is_grad_enabled():
                hidden = hidden if hidden.requires_grad else hidden.clone().requires_grad_()
                hidden = checkpoint(self.blocks[index], hidden, use_reentrant=self.is_reentrant[index])
            else:
                hidden = self.blocks[index](hidden)
            hidden = unpack(hidden).tanh()
            if fail == "forward":
                _raise_planted()
            if fail == "backward" and hidden.requires_grad:
                hidden.register_hook(_raise_planted)
                fail = None
        return pack(self.head(hidden), self._output)


def _raise_planted(*_):
    raise PlantedError
