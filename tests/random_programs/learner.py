"""A program's model and optimizer, wrapped for one side."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.random_programs.models import OPTIMIZERS, Net


class Learner:
    """`kind` is the program's, or "plain", or "fully_shard" or "zero" for torch's own classes.

    With `options`, it is what a checkpoint is loaded into, and ignores how the program wraps its blocks.
    """

    def __init__(self, program, kind, side, seed, options=None):
        torch.manual_seed(seed)
        self.program, self.kind, self._side = program, kind, side
        self.net = Net(program)
        if not (options is None and side.library and program.options.get("move_params_to_cpu")):
            self.net.to(side.device)
        self.other_ranks_buffers = {}  # in plain torch: for each rank, the tables of all modules
        if side.library is None:
            for rank in range(1, program.ranks):
                self.other_ranks_buffers[rank] = copy.deepcopy([module._buffers for module in self.net.modules()])
        self.flat_units = self._find_flat_units() if side.library is None else []
        self.separate_blocks = self._find_separate_blocks()
        self.late_block = None  # frozen and outside the optimizer until `add_late_group`
        if program.does("add_group") and self.separate_blocks and "bare_root" not in program.extras:
            self.late_block = self.separate_blocks[-1]
        for index in self.separate_blocks:
            self.net.blocks[index].requires_grad_(not (index == self.late_block or program.blocks[index].frozen))
        if kind != "plain":
            self._wrap_blocks(options)
        self._wrap_model(self._arguments(program.options) if options is None else options)
        if "hooks" in program.extras:
            for parameter in self.trainable():
                parameter.register_hook(lambda gradient: None if gradient is None else gradient * 0.5)

    def _find_separate_blocks(self):
        """The blocks that can be frozen by themselves, or have a parameter group of their own."""
        is_flat = self.program.kind == "fsdp" and self.program.options.get("flatten_parameters", True)
        separate = []
        for index, block in enumerate(self.program.blocks):
            if block.layer != "no_parameters" and (block.wrap is not None or not is_flat):
                separate.append(index)
        return separate

    def _find_flat_units(self):
        """The lists of parameters that the shims flatten together, and that so have gradients together."""
        units, in_root = [], dict.fromkeys(self.net.parameters())
        for block, module in zip(self.program.blocks, self.net.blocks, strict=True):
            if block.wrap is not None:
                for parameter in module.parameters():
                    del in_root[parameter]
                if block.wrap.get("flatten_parameters", True):
                    units.append(list(module.parameters()))
        if self.program.kind == "fsdp" and self.program.options.get("flatten_parameters", True):
            units.append(list(in_root))
        return units

    def _arguments(self, options):
        """A shim's arguments, from the names that a program has for some values."""
        arguments = dict(options)
        if "compute_dtype" in arguments:
            arguments["compute_dtype"] = getattr(torch, arguments["compute_dtype"])
        if arguments.get("move_params_to_cpu"):
            arguments["compute_device"] = self._side.device
        if self._side.name == "fairscale":
            arguments.pop("shard_gradients", None)
        elif "hybrid" in self.program.extras:
            arguments["process_group"] = self._side.hybrid_groups
        return arguments

    def _wrap_blocks(self, options):
        blocks, shims = self.net.blocks, self._side.library.nn
        for index, block in enumerate(self.program.blocks):
            if self.kind == "fully_shard":
                fully_shard(blocks[index], mesh=self._mesh)
            elif options is None:
                blocks[index] = self._wrapped_as_drawn(index, block)
            elif self.kind == "fsdp" and index in self.separate_blocks:
                blocks[index] = shims.FullyShardedDataParallel(blocks[index], **options)

    def _wrapped_as_drawn(self, index, block):
        module, shims = self.net.blocks[index], self._side.library.nn
        if "compile" in self.program.extras and index == 0:
            module.compile(backend="eager")
        if block.recompute == "inside":
            module = shims.checkpoint_wrapper(module, "offload_activations" in self.program.extras)
        if block.wrap is not None and self.kind == "fsdp":
            shared = {name: value for name, value in self.program.options.items() if name in _OPTIONS_OF_ALL_WRAPPERS}
            module = shims.FullyShardedDataParallel(module, **self._arguments({**shared, **block.wrap}))
        elif block.wrap is not None:
            module = shims.FlattenParamsWrapper(module)
        if block.recompute == "outside":
            module = shims.checkpoint_wrapper(module)
        elif block.recompute in ("reentrant", "non_reentrant"):
            self.net.is_reentrant[index] = block.recompute == "reentrant"
        return module

    def _wrap_model(self, arguments):
        self.model = self.net
        if self.kind == "fsdp":
            self.model = self._side.library.nn.FullyShardedDataParallel(self.net, **arguments)
        elif self.kind == "fully_shard":
            fully_shard(self.net, mesh=self._mesh)
        elif self.kind in ("oss", "zero"):
            self.wrap_in_ddp()
        self.optimizer = self._build_optimizer()
        if self.kind == "sdp":
            self.model = self._side.library.nn.ShardedDataParallel(self.net, self.optimizer, **arguments)

    @functools.cached_property
    def _mesh(self):
        return DeviceMesh.from_group(dist.group.WORLD, self._side.device.type)

    def wrap_in_ddp(self):
        """DistributedDataParallel averages what is trainable when it is built."""
        self.model = nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)

    def _build_optimizer(self):
        optimizer_class, settings = OPTIMIZERS[self.program.optimizer]
        slower = []
        if "groups" in self.program.extras and self.separate_blocks[:1] not in ([], [self.late_block]):
            slower = list(self.net.blocks[self.separate_blocks[0]].parameters())
        late = [] if self.late_block is None else self.net.blocks[self.late_block].parameters()
        elsewhere = {*slower, *late}
        usual = [parameter for parameter in self.model.parameters() if parameter not in elsewhere]
        groups = [{"params": usual}, {"params": slower, "lr": settings["lr"] / 2}]
        groups = [group for group in groups if group["params"]]
        if self.kind in ("oss", "sdp"):
            return self._side.library.optim.OSS(groups, optimizer_class, **settings)
        if self.kind == "zero":
            return ZeroRedundancyOptimizer(groups, optimizer_class, **settings)
        return optimizer_class(groups, **settings)

    def add_late_group(self):
        if self.late_block is not None:
            block = self.net.blocks[self.late_block].requires_grad_(True)
            self.optimizer.add_param_group({"params": list(block.parameters()), "lr": 0.01})
            self.late_block = None

    def trainable(self):
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def no_sync(self):
        return contextlib.nullcontext() if self.kind == "plain" else self.model.no_sync()

    def summoned(self):
        return self.model.summon_full_params() if self.kind == "fsdp" else contextlib.nullcontext()

    @contextlib.contextmanager
    def frozen(self, parameters=None):
        """A context in which these trainable parameters, or else all, are frozen."""
        parameters = self.trainable() if parameters is None else parameters
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
        for parameter in parameters:
            parameter.requires_grad_(True)

    def zero(self, how):
        if how == "by_hand":
            for parameter in self.model.parameters():
                parameter.grad = None
        elif how == "model":
            self.model.zero_grad(set_to_none=False)
        else:
            self.optimizer.zero_grad(set_to_none=how == "none")

    def fill_flat_gradients(self):
        """In plain torch, give an unused parameter the zeros that it has as part of a flat one."""
        for unit in self.flat_units:
            if any(parameter.grad is not None for parameter in unit):
                for parameter in unit:
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)

    def clip(self, norm_type):
        if self.kind == "fsdp":
            return self.model.clip_grad_norm_(0.3, norm_type)
        if self.kind in ("oss", "sdp"):
            return self.optimizer.clip_grad_norm(0.3, norm_type)
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.3, norm_type)

    @property
    def state_holder(self):
        """The module whose state dict has the plain model's keys."""
        return self.model if self.kind == "fsdp" else self.net

    def weights(self):
        weights = {}
        for key, value in self.state_holder.state_dict().items():
            weights[key] = (value.full_tensor() if hasattr(value, "full_tensor") else value).clone()
        return weights


_OPTIONS_OF_ALL_WRAPPERS = ("mixed_precision", "compute_dtype", "fp32_reduce_scatter", "move_params_to_cpu")
