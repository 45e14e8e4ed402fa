"""Write checkpoints as fairscale does, from the format's description and without compat, and compare outputs."""

import math
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

from compat.checkpoint import CheckpointError, InternalError, convert
from compat.migrate.cli import main
from tests.checkpoint import fixture_models as models

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = models.__file__
LAYERS = ["", "layers.0", "layers.1", "layers.2"]


def seeds(quick, all_of_them):
    """The first seeds run in the default suite, and the rest with the slow tests."""
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, all_of_them))]


def trained(model, optimizer=None, steps=2, seed=0):
    """With random gradients, so that every moment differs from every other."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        optimizer.step()
    return model, optimizer


def language(steps=2, seed=0):
    torch.manual_seed(seed)
    return trained(models.Language(), steps=steps, seed=seed)


def owner_of(name, wrappers):
    return max((path for path in wrappers if not path or name.startswith(path + ".")), key=len)


def shard_of(tensors, rank, world_size):
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    size = math.ceil(flat.numel() / world_size)
    shard = flat[rank * size : (rank + 1) * size]
    return torch.cat([shard, shard.new_zeros(size - shard.numel())]), size - shard.numel()


def module_record(model, wrappers, inserted):
    record = OrderedDict()
    for name, _ in model.named_modules():
        parts, key = name.split(".") if name else [], []
        for depth, part in enumerate(parts):
            key += [*inserted, part] if ".".join(parts[:depth]) in wrappers else [part]
        for count in range(len(inserted) + 1 if name in wrappers else 1):
            record[".".join(key + inserted[:count])] = {"version": 1}
    return record


def fsdp_rank(model, optimizer, wrappers, rank, world_size, unflattened=()):
    """What one rank saves: local_state_dict(), local_metadata_dict() and its optimizer's state_dict()."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    everything = list(model.named_parameters(remove_duplicate=False))
    units, entries = {}, []
    for path in wrappers:
        skip = len(path) + bool(path)
        own = [p for p, name in names.items() if owner_of(name, wrappers) == path]
        groups = {names[p][skip:]: [p] for p in own} if path in unflattened else {"flat_param_0": own} if own else {}
        units |= {f"{path}.{key}".lstrip("."): members for key, members in groups.items()}
        aliases = [(names[p], name) for name, p in everything if name != names[p] and owner_of(name, wrappers) == path]
        entries.append(
            {
                "fsdp_path": path,
                "params": {
                    key: {
                        "names": [names[p][skip:] for p in members],
                        "shapes": [p.shape for p in members],
                        "numels": [p.numel() for p in members],
                        "padding": shard_of(members, rank, world_size)[1],
                    }
                    for key, members in groups.items()
                },
                "no_broadcast_optim_state": False,
                "shared_param_info": [] if path in unflattened else [(a[skip:], b[skip:]) for a, b in aliases],
            }
        )
    weights = OrderedDict()
    for path, module in model.named_modules():
        own = [(f"{path}.{name}".lstrip("."), p) for name, p in module.named_parameters(recurse=False)]
        if (key := f"{path}.flat_param_0".lstrip(".")) in units:
            weights[key] = shard_of(units[key], rank, world_size)[0]
        for name, p in (pair for pair in own if names[pair[1]] in units):
            weights[name] = weights.get(names[p], shard_of([p], rank, world_size)[0])
        buffers = (f"{path}.{name}".lstrip(".") for name, _ in module.named_buffers(recurse=False))
        weights |= {name: model.state_dict()[name].clone() for name in buffers if name in model.state_dict()}
    weights._metadata = module_record(model, wrappers, ["_fpw_module"])
    saved = {"model": weights, "meta": {"param_metadata": entries, "buffer_names": [*dict(model.named_buffers())]}}
    if optimizer is not None:
        ids, state = [units[key] for key in weights if key in units], {}
        for index, members in ((i, m) for i, m in enumerate(ids) if m[0] in optimizer.state):
            state[index] = {
                key: value.clone()
                if key in ("step", "mu_product")
                else shard_of([optimizer.state[p][key] for p in members], rank, world_size)[0]
                for key, value in optimizer.state[members[0]].items()
            }
        group = {**optimizer.state_dict()["param_groups"][0], "params": list(range(len(ids)))}
        saved["optimizer"] = {"state": state, "param_groups": [group]}
    return saved


def language_ranks(world_size=4, **training):
    model, optimizer = language(**training)
    return model, optimizer, [fsdp_rank(model, optimizer, LAYERS, rank, world_size) for rank in range(world_size)]


def whole_state(model, wrappers):
    """FSDP's state_dict(): ties are separate copies, and only `_metadata` shows the wrappers."""
    weights = OrderedDict((name, tensor.clone()) for name, tensor in model.state_dict().items())
    weights._metadata = module_record(model, wrappers, ["_fsdp_wrapped_module", "_fpw_module"])
    return weights


def gathered_state(model, optimizer, wrappers):
    shares = [[p for name, p in model.named_parameters() if owner_of(name, wrappers) == path] for path in wrappers]
    members = [(p, index) for index, share in enumerate(filter(None, shares)) for p in share]
    state = {
        i: {**optimizer.state[p], "step": optimizer.state[p]["step"].item()}
        for i, (p, _) in enumerate(members)
        if p in optimizer.state
    }
    return {
        "state": state,
        "param_groups": [{**optimizer.state_dict()["param_groups"][0], "params": list(range(len(members)))}],
        "param_id_map": {i: index if i in state else None for i, (_, index) in enumerate(members)},
        "uncollected_local_ids": [],
    }


def oss_ranks(optimizer, world_size, frozen_cost=1):
    """Each rank's inner state dict. With `frozen_cost=None`, frozen parameters count in full, as before 0.1.2."""
    loads = [0] * world_size
    ranks = [{"state": {}, "param_groups": []} for _ in loads]
    for group in optimizer.param_groups:
        for saved in ranks:
            saved["param_groups"].append({**group, "params": []})
        for parameter in group["params"]:
            rank = loads.index(min(loads))
            loads[rank] += parameter.numel() if parameter.requires_grad or frozen_cost is None else frozen_cost
            index = sum(len(own["params"]) for own in ranks[rank]["param_groups"])
            ranks[rank]["param_groups"][-1]["params"].append(index)
            if parameter in optimizer.state:
                ranks[rank]["state"][index] = optimizer.state[parameter]
    return ranks


def save_all(folder, ranks, pattern="shard{}.pt", **options):
    paths = [folder / pattern.format(rank) for rank in range(len(ranks))]
    for path, saved in zip(paths, ranks, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved, path, **options)
    return paths


def converted(source, folder, **options):
    """The pt output as `torch.load` gives it with its defaults, and the report."""
    report = convert(source, folder / "converted.pt", overwrite=True, **options)
    output = torch.load(folder / "converted.pt")
    (folder / "converted.pt").unlink()
    return output, report


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def migrate(*words):
    """Run a command that has to succeed."""
    assert main(list(map(str, words))) == 0


def refusal(source, folder, name="refused.pt", **options):
    """The message. Nothing in the folder may change, and the message must give a next step."""
    before = snapshot(folder)
    with pytest.raises(CheckpointError) as raised:
        convert(source, folder / name, **options)
    assert snapshot(folder) == before
    assert raised.value.file and raised.value.advice
    assert not isinstance(raised.value, InternalError), raised.value.__cause__
    assert " --" not in raised.value.advice, "a caller in Python is told keywords"
    return str(raised.value)


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        bits = [t.detach().contiguous().reshape(-1).clone().view(torch.uint8) for t in (got[name], tensor)]
        assert torch.equal(*bits), name


def assert_matches(output, model, optimizer=None):
    assert_same_bits(output["model"], model.state_dict())
    if optimizer is None:
        assert "optimizer" not in output
        return
    names = {parameter: name for name, parameter in model.named_parameters()}
    state = {}
    for got, want in zip(output["optimizer"]["param_groups"], optimizer.param_groups, strict=True):
        listed = got.get("param_names", got["params"])
        assert all(isinstance(key, int) for key in listed) or listed == [names[p] for p in want["params"]]
        assert {k: v for k, v in got.items() if k not in ("params", "param_names")} == {
            key: value for key, value in want.items() if key != "params"
        }
        state |= {key: optimizer.state.get(p) for key, p in zip(got["params"], want["params"], strict=True)}
    assert output["optimizer"]["state"].keys() == {key for key, entry in state.items() if entry}
    for key, entry in output["optimizer"]["state"].items():
        assert_same_bits(entry, state[key])
