"""Interpreting a program for Pipe, experts, AdaScale or tensor parallelism. Their only judge is fairscale."""

import contextlib
import importlib
import itertools

import torch
from torch import nn

from tests.random_programs.models import OPTIMIZERS, ROWS, WIDTH, Residual


def _train(model, optimizer, side, loss_of, *, passes=1, no_sync=contextlib.nullcontext, measure=None):
    """The trace of three steps. `loss_of()` draws a batch, and `measure(step)` is noted before each step."""
    trace = {}
    for step in range(3):
        optimizer.zero_grad()
        for index in range(passes):
            torch.manual_seed(100 * step + 10 * index + side.rank)
            with no_sync() if index < passes - 1 else contextlib.nullcontext():
                loss = loss_of() / passes
                loss.backward()
            trace[f"step {step}, pass {index}: loss on rank {side.rank}"] = loss.item()
        if measure is not None:
            trace[f"step {step}: gain on rank {side.rank}"] = measure(step)
        optimizer.step()
    for key, value in model.state_dict().items():
        trace[f"at the end: {key} on rank {side.rank}"] = value.cpu().double().tolist()
    return trace


def _optimizer(program, parameters):
    optimizer_class, settings = OPTIMIZERS[program.optimizer]
    return optimizer_class(parameters, **settings)


def _batch(side, *shape):
    return torch.randn(*shape, WIDTH).to(side.device)


def _skip_layers(side):
    """A pair of layers with a skip between them, in a namespace of its own."""
    skip = importlib.import_module(f"{side.name}.nn.pipe.skip")

    @skip.skippable(stash=["level"])
    class Down(nn.Linear):
        def forward(self, inputs):
            yield skip.stash("level", super().forward(inputs))
            return inputs.tanh()

    @skip.skippable(pop=["level"])
    class Up(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) + (yield skip.pop("level")).sin()

    namespace = skip.Namespace()
    return Down(WIDTH, WIDTH).isolate(namespace), Up(WIDTH, WIDTH).isolate(namespace)


def pipe(program, side):
    options = dict(program.options)
    layers = [Residual(block.layer).requires_grad_(not block.frozen) for block in program.blocks]
    for depth in range(options.pop("skips", 0)):
        down, up = _skip_layers(side)
        layers = [*layers[:depth], down, *layers[depth:], up]
    layers = [nn.Linear(WIDTH, WIDTH), *layers, nn.Linear(WIDTH, WIDTH)]
    cuts = sorted({0, len(layers), *(cut % len(layers) for cut in options.pop("cuts", ()))})
    balance = [stop - start for start, stop in itertools.pairwise(cuts)]
    rows = options.pop("rows", ROWS)
    model = side.library.nn.Pipe(nn.Sequential(*layers), balance, devices=[side.device] * len(balance), **options)
    optimizer = _optimizer(program, model.parameters())
    return _train(model, optimizer, side, lambda: model(_batch(side, rows)).square().mean())


def experts(program, side):
    options, shims = program.options, side.library.nn
    count = 2 if program.ranks == 1 else options.get("local_experts", 1)  # the gate chooses two
    gate = shims.Top2Gate(WIDTH, count * program.ranks)
    torch.manual_seed(side.rank)
    local = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]
    if options.get("recompute"):
        shims.checkpoint_wrapper(local[0])
    layer = shims.MOELayer(gate, nn.ModuleList(local) if count > 1 else local[0]).to(side.device)

    def loss_of():
        return layer(_batch(side, 4, ROWS)).square().mean() + options.get("balancing", 0.0) * layer.l_aux

    return _train(layer, _optimizer(program, layer.parameters()), side, loss_of)


def adascale(program, side):
    """fairscale always runs under DistributedDataParallel, where its gain is the true one."""
    options, library = dict(program.options), side.library
    wrapper, new_scale = options.pop("wrapper", "ddp"), options.pop("new_scale", None)
    if side.name == "fairscale" and wrapper != "oss":
        wrapper = "ddp"
    net = model = nn.Sequential(*(Residual(block.layer) for block in program.blocks)).to(side.device)
    if wrapper == "fsdp":
        for index, block in enumerate(net):
            net[index] = library.nn.FullyShardedDataParallel(block)
        net = model = library.nn.FullyShardedDataParallel(net)
    groups = net.parameters()
    if "groups" in program.extras:
        groups = [{"params": list(net[index].parameters())} for index in range(len(program.blocks))]
    inner = (library.optim.OSS if wrapper in ("oss", "sdp") else torch.optim.SGD)(groups, lr=0.02, momentum=0.9)
    passes = options.pop("passes", 2)
    optimizer = library.optim.AdaScale(inner, num_gradients_to_accumulate=passes, **options)
    if wrapper == "sdp":
        model = library.nn.ShardedDataParallel(net, inner, shard_gradients=True)
    elif wrapper != "fsdp":
        model = nn.parallel.DistributedDataParallel(net)

    def gain(step):
        if step == 1 and new_scale:
            optimizer.set_scale(new_scale)
        return float(optimizer.gain())

    def loss_of():
        return model(_batch(side, ROWS)).square().mean()

    no_sync = model.no_sync if "no_sync" in program.extras else contextlib.nullcontext
    return _train(net, optimizer, side, loss_of, passes=passes, no_sync=no_sync, measure=gain)


def tensor_parallel(program, side):
    options, parallel = program.options, importlib.import_module(f"{side.name}.nn.model_parallel")
    if not parallel.initialize.model_parallel_is_initialized():
        parallel.initialize_model_parallel(program.ranks)
    width, vocabulary = 6, 12
    gathers, has_bias = options.get("gather_output", False), options.get("bias", True)
    stride = 1 if gathers else options.get("stride", 1)
    model = nn.Sequential(
        getattr(parallel.layers, options.get("embedding", "VocabParallelEmbedding"))(vocabulary, width),
        parallel.ColumnParallelLinear(width, 2 * width, has_bias, gather_output=gathers, stride=stride),
        nn.Tanh(),
        parallel.RowParallelLinear(2 * width, width, has_bias, input_is_parallel=not gathers, stride=stride),
        parallel.ColumnParallelLinear(width, vocabulary, gather_output=False),
    ).to(side.device)
    if options.get("recompute"):
        side.library.nn.checkpoint_wrapper(model[3])
    generator = torch.Generator().manual_seed(program.seed)  # all ranks have the same batches

    def loss_of():
        tokens = torch.randint(vocabulary, (ROWS,), generator=generator).to(side.device)
        return parallel.vocab_parallel_cross_entropy(model(tokens), tokens.flip(0)).mean()

    return _train(model, _optimizer(program, model.parameters()), side, loss_of)


INTERPRETERS = {"pipe": pipe, "experts": experts, "adascale": adascale, "tensor_parallel": tensor_parallel}
