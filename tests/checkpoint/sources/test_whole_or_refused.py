"""Any sign that something is missing is a refusal, and `partial=True` takes the files as they are."""

import hashlib
import os
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from compat.checkpoint import MismatchError, convert, find, inspect, load, verify
from compat.checkpoint.stores.local import LocalStore
from tests.checkpoint import support
from tests.checkpoint.sources.test_tensor_parallel import llama, model_of
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, refusal, save_all

PLAN = {"up.weight": 0, "down.weight": 1, "*": "replicated"}


def random(shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def mlp_parts(count):
    whole = random({"up.weight": (12, 4), "down.weight": (4, 12), "norm.weight": (4,)})
    cut = [
        {name: whole[name].chunk(count, PLAN[name])[part].clone() for name in list(PLAN)[:2]} for part in range(count)
    ]
    return whole, [whole | part for part in cut]


def assert_only_partial(source, expected, folder, words="missing", **options):
    message = refusal(source, folder, **options)
    assert words in message and "partial=True" in message
    output, report = converted(source, folder, partial=True, **options)
    assert_same_bits(output["model"], expected)
    assert report.partial and any("partial" in notice for notice in report.notices)
    convert(source, folder / "partial.safetensors", partial=True, overwrite=True, **options)
    assert verify(source, folder / "partial.safetensors", partial=True, **options)


def deny(monkeypatch, *names):
    def listed(store, folder):
        if folder.name in names:
            raise PermissionError(13, "Permission denied")
        return os.listdir(folder)

    monkeypatch.setattr(LocalStore, "names", listed)


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("gone", range(3))
def test_files_that_divide_the_keys(gone, has_index, tmp_path):
    whole = random({f"layers.{number}.weight": (4, 4) for number in range(3)})
    save_all(tmp_path, [whole], "whole.pt")
    convert(tmp_path / "whole.pt", source := tmp_path / "source", max_shard_size=70)
    if not has_index:
        (source / "model.safetensors.index.json").unlink()
    files = sorted(source.glob("*.safetensors"))
    assert not converted(source, tmp_path)[1].partial
    files.pop(gone).unlink()
    del whole[f"layers.{gone}.weight"]
    for named in (source, files[0]):
        assert_only_partial(named, whole, tmp_path, "exist" if has_index else "missing")


def test_one_part_of_a_known_model(tmp_path):
    parts = llama(3)[1]
    assert_only_partial(save_all(tmp_path / "source", parts[:1], "consolidated.{:02}.pth"), parts[0], tmp_path)


def test_parts_that_lie_beside_those_that_are_named(tmp_path):
    whole, parts = mlp_parts(3)
    paths = save_all(tmp_path / "source", parts, "mp_rank_{:02}/model.pt")
    assert "mp_rank_02" in refusal(paths[:2], tmp_path, tensor_parallel=PLAN)
    assert_same_bits(converted(paths[0].parent, tmp_path, tensor_parallel=PLAN)[0]["model"], whole)


@pytest.mark.parametrize("gate", ["gate.wg.weight", "gate.weight", "router.weight", "router.gate.weight"])
@pytest.mark.parametrize(
    "experts", [{"experts.w_in": (2, 3, 6)}, {"experts.0.weight": (6, 3), "experts.1.weight": (6, 3)}]
)
def test_one_ranks_experts(gate, experts, tmp_path):
    shared = random({"embed.weight": (8, 3), f"moe.{gate}": (4, 3)})
    ranks = [shared | random({f"moe.{name}": shape for name, shape in experts.items()}) for _ in range(2)]
    paths = save_all(tmp_path / "run", ranks, "model_rank{}.pt")
    assert inspect(paths[0], keep_experts=True).tensors == len(shared) + 2 * len(experts)
    paths[1].unlink()
    assert_only_partial(paths[0], ranks[0], tmp_path, "2 of 4 in moe")


def test_a_gate_with_a_column_for_each_expert(tmp_path):
    weights = random({"moe.router.weight": (16, 4), "moe.experts.w_in": (4, 16, 12)})
    assert_same_bits(converted(save_all(tmp_path, [weights], "last.pt"), tmp_path)[0]["model"], weights)


def test_a_named_file_whose_sibling_has_other_values_is_only_taken_for_whole(tmp_path):
    paths = save_all(tmp_path, [{"model": random({"w_q": (3, 6)})} for _ in range(2)], "model_rank{}.pt")
    assert "tensor_parallel=" in " ".join(converted(paths[0], tmp_path)[1].assumed)


@pytest.mark.parametrize(
    "damage",
    [{"model.embed_tokens.weight": (20,)}, {"model.norm.weight": (0,)}, {"fc.weight": (0,)}, {"fc.bias": (0,)}],
)
def test_flat_slices_under_real_names(damage, tmp_path):
    weights = random({"model.embed_tokens.weight": (8, 4), "model.norm.weight": (4,), "fc.weight": (4, 4)} | damage)
    save_file(weights, source := tmp_path / "model.safetensors")
    assert_only_partial(source, weights, tmp_path, "flat slices")
    model = model_of({name: tensor.shape for name, tensor in weights.items()})
    assert not converted(source, tmp_path, model=model)[1].partial


def test_a_folder_that_could_hold_a_part_and_cannot_be_listed(tmp_path, monkeypatch):
    whole, parts = mlp_parts(3)
    paths = save_all(source := tmp_path / "source", parts, "mp_rank_{:02}/model.pt")
    for name in ("lost+found", "private"):
        (source / name).mkdir()
    deny(monkeypatch, "lost+found", "private")
    output, report = converted(source, tmp_path, tensor_parallel=PLAN)
    assert_same_bits(output["model"], whole)
    assert [notice for notice in report.notices if "listed" in notice] == [
        f"{source}/private cannot be listed, and is passed over."
    ]
    deny(monkeypatch, "mp_rank_02")
    for named in (source, paths[0], find(source)[0]):
        assert "mp_rank_02: cannot be listed" in refusal(named, tmp_path, tensor_parallel=PLAN)


def test_a_part_whose_own_folder_cannot_be_listed(tmp_path, monkeypatch):
    whole, parts = mlp_parts(2)
    paths = save_all(tmp_path / "site", parts, "consolidated.{:02}.pth")
    known, single = llama(3, 1)
    lone = save_all(tmp_path / "small", single, "consolidated.{:02}.pth")
    deny(monkeypatch, "site", "small")
    assert_only_partial(paths[0], parts[0], tmp_path, "cannot be listed")
    assert_same_bits(converted(paths, tmp_path, tensor_parallel=PLAN)[0]["model"], whole)
    assert_matches(converted(lone, tmp_path)[0], known)


def with_checklist(folder, parts, line="{md5}  {name}\n"):
    paths = save_all(folder, parts, "consolidated.{:02}.pth")
    (folder / "params.json").write_text("{}")
    lines = [line.format(md5=hashlib.md5(path.read_bytes()).hexdigest(), name=path.name) for path in folder.iterdir()]
    (folder / "checklist.chk").write_text("".join(lines))
    (folder / "params.json").write_text('{"edited": true}')
    return paths


@pytest.mark.parametrize("line", ["{md5}  {name}\n", "{md5} *{name}\r\n", "{md5}  ./{name}\n\n"])
def test_the_checklist_shows_a_part_of_another_model(line, tmp_path):
    model, parts = llama(3)
    paths = with_checklist(source := tmp_path / "source", parts, line)
    assert_matches(converted(source, tmp_path)[0], model)
    parts[1]["output.weight"] += 1
    torch.save(parts[1], paths[1])
    assert inspect(source).parts == 2
    assert refusal(paths[0], tmp_path).startswith(f"{paths[1]}: does not have the MD5")
    convert(source, tmp_path / "converted.pt", checklist=False)
    assert verify(source, tmp_path / "converted.pt", checklist=False)
    with pytest.raises(MismatchError, match="MD5"):
        verify(source, tmp_path / "converted.pt")


def test_the_checklist_shows_a_missing_part_to_every_reader(tmp_path):
    paths = with_checklist(source := tmp_path / "source", mlp_parts(3)[1])
    paths[2].unlink()
    assert refusal(source, tmp_path, tensor_parallel=PLAN).startswith(f"{paths[2]}: is missing")
    with pytest.raises(Exception, match=r"checklist\.chk lists it"):
        load(source, nn.Linear(1, 1), tensor_parallel=PLAN)
    other = save_all(source, [random({"a.weight": (2, 2)})], "tuned.pt")
    assert inspect(other).tensors == 1
    (source / "checklist.chk").write_text("<html>")
    assert "line 1" in refusal(paths[0], tmp_path, tensor_parallel=PLAN)


@pytest.mark.parametrize("pattern", ["shard{}.pt", "{}.pt", "consolidated.{:02}.pth"])
def test_exchanged_names_show_in_the_zip(pattern, tmp_path):
    paths = save_all(tmp_path / "source", mlp_parts(3)[1], pattern)
    for old, new in ((paths[0], tmp_path / "aside"), (paths[2], paths[0]), (tmp_path / "aside", paths[2])):
        old.rename(new)
    assert "names were exchanged" in refusal(tmp_path / "source", tmp_path, tensor_parallel=PLAN)


@pytest.mark.parametrize(
    "saved_as", [["tmp4711", "tmp4702", "tmp4800"], ["old_rank4", "old_rank5", "old_rank6"], "cab"]
)
def test_other_recorded_names_are_no_evidence(saved_as, tmp_path):
    whole, parts = mlp_parts(3)
    for number, (name, part) in enumerate(zip(saved_as, parts, strict=True)):
        torch.save(part, tmp_path / f"{name}.pt")
        (tmp_path / f"{name}.pt").rename(tmp_path / f"shard{number}.pt")
    assert_same_bits(converted(tmp_path, tmp_path, tensor_parallel=PLAN)[0]["model"], whole)


@pytest.mark.parametrize("name", ["w_q", "head.qweight"])
def test_a_tensor_that_differs_between_ranks_is_no_buffer(name, tmp_path):
    dtype = torch.int8 if "qweight" in name else torch.float32
    ranks = [{"norm.weight": torch.ones(4), name: torch.full((4, 4), rank + 1, dtype=dtype)} for rank in range(2)]
    paths = save_all(tmp_path / "source", ranks, "model_rank{}.pt")
    for source in (tmp_path / "source", paths[0]):
        assert f"{name} differs" in refusal(source, tmp_path)


@pytest.mark.parametrize("name", ["norm.running_mean", "norm.num_batches_tracked"])
def test_buffers_may_differ_between_replicas_and_not_between_parts(name, tmp_path):
    whole, parts = mlp_parts(2)
    save_all(
        tmp_path / "parts",
        [part | {name: torch.full((4,), 100.0 + n)} for n, part in enumerate(parts)],
        "mp_rank_{}.pt",
    )
    assert f"{name} should be replicated" in refusal(tmp_path / "parts", tmp_path, tensor_parallel=PLAN)
    save_all(tmp_path / "ranks", [whole | {name: torch.full((4,), float(rank))} for rank in range(2)])
    assert name in converted(tmp_path / "ranks", tmp_path)[1].notices[0]


def test_moments_of_a_replicated_weight_must_agree(tmp_path):
    parts = []
    for seed, part in enumerate(mlp_parts(2)[1]):
        model = model_of({name: tensor.shape for name, tensor in part.items()})
        optimizer = support.trained(model, torch.optim.Adam(model.named_parameters()), seed=seed)[1]
        parts.append({"model": part, "optimizer": optimizer.state_dict()})
    save_all(tmp_path, parts, "mp_rank_{}.pt")
    assert "exp_avg of norm.weight" in refusal(tmp_path, tmp_path, tensor_parallel=PLAN)


def test_parts_that_divide_the_experts(tmp_path):
    shared = random({"moe.gate.weight": (4, 3), "head.weight": (3, 3)})
    experts = [random({f"moe.experts.{number}.weight": (6, 3)}) for number in range(4)]
    paths = save_all(
        tmp_path, [shared | experts[2 * part] | experts[2 * part + 1] for part in range(2)], "mp_rank_{}.pt"
    )
    output, _ = converted(paths, tmp_path, tensor_parallel={"*": "replicated"})
    assert_same_bits(output["model"], shared | experts[0] | experts[1] | experts[2] | experts[3])


@pytest.mark.parametrize("blocks", [[8, 2, 2], [4, 1, 1]])
def test_fused_blocks_of_unequal_size(blocks, tmp_path):
    whole = torch.randn(24, 4)
    parts = [
        {"qkv.weight": torch.cat([block.chunk(2)[part] for block in whole.split([16, 4, 4])])} for part in range(2)
    ]
    paths, plan = save_all(tmp_path / "source", parts, "mp_rank_{}.pt"), {"*": {"dim": 0, "blocks": blocks}}
    assert torch.equal(converted(paths, tmp_path, tensor_parallel=plan)[0]["model"]["qkv.weight"], whole)
    convert(paths, tmp_path / "cut", tensor_parallel=plan, keep_layout=True, parts=2)
    for path, part in zip(sorted((tmp_path / "cut").iterdir()), parts, strict=True):
        assert_same_bits(torch.load(path), part)
    assert "blocks [5, 1, 1]" in refusal(paths, tmp_path, tensor_parallel={"*": {"dim": 0, "blocks": [5, 1, 1]}})


def test_a_tie_that_loses_its_first_name_takes_its_state_along(tmp_path):
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in ("embed", "body", "head")})
    model.head.weight = model.embed.weight
    model, optimizer = support.trained(model, torch.optim.Adam(model.named_parameters()))
    source = save_all(tmp_path, [{"model": model.state_dict(), "optimizer": optimizer.state_dict()}], "last.pt")
    output, _ = converted(source, tmp_path, exclude=["embed.*"])
    assert output["optimizer"]["param_groups"][0]["param_names"] == ["body.weight", "head.weight"]
    assert torch.equal(output["optimizer"]["state"][1]["exp_avg"], optimizer.state[model.head.weight]["exp_avg"])


def test_counters_in_a_file_of_their_own(tmp_path):
    model, optimizer = support.language()
    roles = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "other": {"epoch": 3, "scaler": {"scale": 2}},
    }
    for role, saved in roles.items():
        save_all(tmp_path / "epoch3", [saved], f"consolidated.00-of-01.{role}.pth")
    save_all(tmp_path / "epoch3", [{"epoch": 9}], "metrics.pt")
    assert converted(tmp_path / "epoch3", tmp_path)[0]["extra"] == roles["other"]


def as_version_7(archive):
    """The oldest format has no magic in its headers."""
    data = bytearray(archive.read_bytes())
    with tarfile.open(archive) as opened:
        for start in [member.offset for member in opened]:
            data[start + 257 : start + 265], data[start + 148 : start + 156] = bytes(8), b" " * 8
            data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
    archive.write_bytes(data)


def test_archives_as_people_make_them(tmp_path):
    model, optimizer, ranks = support.language_ranks(2)
    save_all(tmp_path / "run/step_1", ranks)
    with tarfile.open(archive := tmp_path / "run.tar", "w", format=tarfile.USTAR_FORMAT) as opened:
        opened.add(tmp_path / "run", arcname=".")
    shutil.rmtree(tmp_path / "run")
    as_version_7(archive)
    for source in (archive / "step_1", tmp_path / "*.tar/step_1", f"tar://step_1::file://{archive}"):
        assert_matches(converted(source, tmp_path)[0], model, optimizer)


def test_a_hard_link_in_an_archive_keeps_the_file_of_its_time(tmp_path):
    best, later = (random({"a.weight": (2, 2)}) for _ in range(2))
    torch.save(best, tmp_path / "last.pt")
    os.link(tmp_path / "last.pt", tmp_path / "best.pt")
    torch.save(later, tmp_path / "later.pt")
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        for name, stored_as in (("last.pt", "last.pt"), ("best.pt", "best.pt"), ("later.pt", "last.pt")):
            archive.add(tmp_path / name, stored_as)
    assert_same_bits(converted(tmp_path / "run.tar/best.pt", tmp_path)[0]["model"], best)
    assert_same_bits(converted(tmp_path / "run.tar/last.pt", tmp_path)[0]["model"], later)
