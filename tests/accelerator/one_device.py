"""Check the shims on one GPU, beside plain torch and real fairscale.

Each program runs on one rank over NCCL, and on two that share the device over gloo. The command needs no network, and
starts no program after eight minutes. The exit status is 1 unless every program passes.
"""

import argparse
import dataclasses
import sys
import time

import torch

from tests.accelerator import simulation
from tests.random_programs.judge import Judge, Outcome
from tests.random_programs.program import Block, Program, Step

_SECONDS_IN_ALL = 8 * 60

_PLAIN_BLOCKS = [Block("layernorm"), Block("embedding")]
_WRAPPED_BLOCKS = [Block("layernorm", wrap={}), Block("embedding", wrap={"flatten_parameters": False})]
_STAYING_BLOCKS = [Block("layernorm", wrap={"reshard_after_forward": False})]
_RECOMPUTED_BLOCKS = [Block("dropout", wrap={}, recompute="inside"), Block("counter_in_place", recompute="inside")]
_STEPS = [Step("simple", clip="2"), Step("no_sync"), Step("simple")]
_OFFLOAD, _MIXED = {"move_params_to_cpu": True}, {"mixed_precision": True}
_NO_BUCKETS = {"reduce_buffer_size": 0}  # fairscale's buckets train wrongly under torch's zero_grad()


def _fsdp(blocks=_WRAPPED_BLOCKS, steps=_STEPS, optimizer="adamw", **fields):
    return Program("fsdp", optimizer=optimizer, blocks=blocks, steps=steps, **fields)


def _with_oss(kind, steps=_STEPS, **fields):
    return Program(kind, optimizer="adamw", blocks=_PLAIN_BLOCKS, steps=steps, **fields)


PROGRAMS = {
    "OSS under DistributedDataParallel": _with_oss("oss", [*_STEPS, Step("reload"), Step("simple")]),
    "ShardedDataParallel": _with_oss("sdp", [*_STEPS, Step("kept_gradient")], options=_NO_BUCKETS),
    "ShardedDataParallel with sharded gradients and a scaler": _with_oss(
        "sdp", options={**_NO_BUCKETS, "shard_gradients": True}, extras=["scaler"]
    ),
    "ShardedDataParallel with unused parameters": _with_oss("sdp", [Step("simple", "by_pass", "model")] * 3),
    "FSDP": _fsdp(steps=[*_STEPS, Step("write"), Step("evaluate"), Step("scaled_micro_batch")]),
    "FSDP with uneven calls": _fsdp(_STAYING_BLOCKS, [Step("uneven_rollout", variant=1), Step("uneven_micro_batches")]),
    "FSDP with checkpoint_wrapper": _fsdp(_RECOMPUTED_BLOCKS, extras=["offload_activations"]),
    "FSDP in mixed precision": _fsdp(steps=[Step("simple")] * 3, optimizer="sgd", options=_MIXED),
    "FSDP with offload": _fsdp(steps=[Step("simple"), Step("reload", variant=1), Step("simple")], options=_OFFLOAD),
    "FSDP with offload, fused Adam and a scaler": _fsdp(
        steps=[Step("simple")] * 3, optimizer="fused", options=_OFFLOAD, extras=["scaler"]
    ),
    "FSDP with offload in mixed precision": _fsdp(steps=[Step("simple")] * 3, options={**_OFFLOAD, **_MIXED}),
    "save FSDP as dcp, and load into ShardedDataParallel": _fsdp(move=("dcp", "sdp")),
    "save offloaded FSDP as one file, and load into a plain model": _fsdp(
        steps=[Step("simple")], options=_OFFLOAD, move=("pt", "plain")
    ),
    "load fairscale's shards into FSDP": _fsdp(move=("fairscale", "fsdp")),
    "load fairscale's OSS state into ZeroRedundancyOptimizer": _with_oss("oss", move=("fairscale", "zero")),
    "Pipe with skips": Program(
        "pipe",
        blocks=[Block("batchnorm")],
        options={"cuts": [2, 3], "chunks": 2, "skips": 1, "deferred_batch_norm": True},
    ),
    "experts": Program("experts", options={"local_experts": 2, "balancing": 0.5}),
    "AdaScale on FSDP": Program("adascale", blocks=[Block(), Block()], options={"wrapper": "fsdp"}),
    "tensor parallelism": Program("tensor_parallel", options={"recompute": True}),
}


def check(device_type):
    """Print the verdict on each program at each number of ranks, and return the titles of those that did not pass."""
    deadline, problems = time.monotonic() + _SECONDS_IN_ALL, []
    for ranks in (1, 2):
        with Judge(device_type, always_asks_fairscale=True) as judge:
            for name, program in PROGRAMS.items():
                title = f"{name}, on {'one rank' if ranks == 1 else 'two ranks'}"
                if time.monotonic() > deadline:
                    print(f"{title}: not run, because the time is up")
                    problems.append(title)
                    continue
                verdict = judge(dataclasses.replace(program, ranks=ranks))
                print(f"{title}: {verdict}", flush=True)
                if verdict.outcome is not Outcome.PASSED:
                    problems.append(title)
    return problems


def main():
    parser = argparse.ArgumentParser(prog="scripts/test-one-gpu", description=__doc__)
    devices = ["cuda", simulation.DEVICE_TYPE, "cpu"]
    parser.add_argument("--device", choices=devices, default="cuda", help="the last two try the command without a GPU")
    device_type = parser.parse_args().device
    if device_type == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")
    print(f"torch {torch.__version__}, on {torch.cuda.get_device_name(0) if device_type == 'cuda' else device_type}")
    problems = check(device_type)
    print(f"{2 * len(PROGRAMS) - len(problems)} of {2 * len(PROGRAMS)} passed")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
