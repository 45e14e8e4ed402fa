"""`assert_same_checkpoint` on files that fairscale wrote, and on their conversions."""

import shutil
import tracemalloc

import pytest
import torch

from compat.checkpoint import CheckpointError, convert
from compat.testing import assert_same_checkpoint
from tests.testing.scripts import adam, change_learning_rate, lose_step_count, network, swap_moments, with_unused_layer


def plain():
    model = with_unused_layer()
    return model, adam(model.parameters())


def changed(files, tmp_path, change, name="native.pt"):
    saved = torch.load(files / name)
    change(saved)
    torch.save(saved, tmp_path / "changed.pt")
    return tmp_path / "changed.pt"


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors", "out"])
def test_a_conversion_equals_its_source_and_no_other_step(files, tmp_path, name):
    convert(files / "fsdp", tmp_path / name)
    for other in (files / "fsdp", files / "native.pt"):
        assert_same_checkpoint(other, tmp_path / name)
        assert_same_checkpoint(tmp_path / name, other)
    with pytest.raises(AssertionError, match=r"model\.0\.weight differs, by up to 0\.01"):
        assert_same_checkpoint(files / "earlier", tmp_path / name)


def test_an_output_inside_its_source(files, tmp_path):
    source = shutil.copytree(files / "fsdp", tmp_path / "run")
    shutil.copy(files / "native.pt", source / "native.pt")
    assert_same_checkpoint(source, source / "native.pt")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (swap_moments, r"optimizer\.state\.0\.weight\.exp_avg differs, by up to"),
        (lose_step_count, r"0\.weight\.step differs, by up to 2: it is 0\.0, not 2\.0"),
        (change_learning_rate, r"param_groups\.0\.lr is 0\.0100001, not 0\.01"),
        (lambda saved: saved["state"].pop("2.bias"), r"optimizer\.state\.2\.bias\.step differs"),
    ],
)
@pytest.mark.parametrize("name", ["out.pt", "out"])
def test_a_fault_in_the_optimizer_is_caught(files, tmp_path, fault, named, name):
    convert(changed(files, tmp_path, lambda saved: fault(saved["optimizer"])), tmp_path / name)
    with pytest.raises(AssertionError, match=named):
        assert_same_checkpoint(files / "fsdp", tmp_path / name)
    assert_same_checkpoint(files / "fsdp", tmp_path / name, weights_only=True)


def test_one_stale_shard_is_caught(files, tmp_path):
    mixed = shutil.copytree(files / "fsdp", tmp_path / "mixed")
    saved = torch.load(mixed / "rank1.pt")
    saved["model"]["0.flat_param_0"] = torch.load(files / "earlier" / "rank1.pt")["model"]["0.flat_param_0"]
    torch.save(saved, mixed / "rank1.pt")
    with pytest.raises(AssertionError) as caught:
        assert_same_checkpoint(files / "native.pt", mixed)
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:]] == ["model.0.weight", "model.0.bias"]


def test_positional_state_against_names_and_what_dcp_adds(files, tmp_path):
    def age(saved):
        for key in ("maximize", "foreach", "fused"):
            del saved["optimizer"]["param_groups"][0][key]

    old = changed(files, tmp_path, age, "oss.pt")
    convert(old, tmp_path / "out", model=plain)
    assert_same_checkpoint(old, tmp_path / "out")
    assert_same_checkpoint(tmp_path / "out", old, model=plain)
    assert_same_checkpoint(old, files / "oss.pt")
    swapped = changed(files, tmp_path, lambda saved: swap_moments(saved["optimizer"]), "oss.pt")
    with pytest.raises(AssertionError, match=r"optimizer\.state\.2\.weight\.exp_avg differs"):
        assert_same_checkpoint(swapped, tmp_path / "out")


def test_a_setting_that_one_side_lacks_must_be_neutral(files, tmp_path):
    lacking = changed(files, tmp_path, lambda saved: saved["optimizer"]["param_groups"][0].pop("maximize"))
    lacking = lacking.rename(tmp_path / "lacking.pt")
    maximizing = changed(files, tmp_path, lambda saved: saved["optimizer"]["param_groups"][0].update(maximize=True))
    with pytest.raises(AssertionError, match="maximize is True, not False"):
        assert_same_checkpoint(lacking, maximizing)


def test_a_tolerance_covers_values_and_not_counts_or_settings(files, tmp_path):
    nudged = changed(files, tmp_path, lambda saved: saved["model"]["2.bias"].mul_(1 + 1e-4))
    for tolerance in ({"atol": 1e-4}, {"rtol": 2e-4}):
        assert_same_checkpoint(files / "fsdp", nudged, **tolerance)
    for tolerance in ({}, {"atol": 1e-7}, {"rtol": 5e-5}):
        with pytest.raises(AssertionError, match=r"model\.2\.bias differs"):
            assert_same_checkpoint(files / "fsdp", nudged, **tolerance)
    for fault in (
        lambda saved: lose_step_count(saved["optimizer"]),
        lambda saved: change_learning_rate(saved["optimizer"]),
        lambda saved: saved["extra"].update(epoch=4),
        lambda saved: saved["model"]["2.bias"].fill_(torch.nan),
        lambda saved: saved["model"].update({"2.bias": saved["model"]["2.bias"].double()}),
    ):
        with pytest.raises(AssertionError, match="differs from"):
            assert_same_checkpoint(files / "fsdp", changed(files, tmp_path, fault), atol=10)


@pytest.mark.parametrize(("key", "option"), [("optimizer", {"weights_only": True}), ("extra", {"extra": False})])
def test_a_lost_part_fails_unless_it_is_left_out(files, tmp_path, key, option):
    lacking = changed(files, tmp_path, lambda saved: saved.pop(key))
    for pair in ((files / "fsdp", lacking), (lacking, files / "fsdp")):
        with pytest.raises(AssertionError, match="pass {}={}".format(*option, *option.values())):
            assert_same_checkpoint(*pair)
        assert_same_checkpoint(*pair, **option)


def test_a_key_picks_on_the_side_that_has_a_choice(tmp_path):
    torch.save({"student": network().state_dict(), "teacher": network().state_dict()}, tmp_path / "two.pt")
    convert(tmp_path / "two.pt", tmp_path / "one.pt", key="teacher")
    assert_same_checkpoint(tmp_path / "two.pt", tmp_path / "one.pt", key="teacher")
    with pytest.raises(AssertionError, match=r"model\.0\.weight differs"):
        assert_same_checkpoint(tmp_path / "one.pt", tmp_path / "two.pt", key="student")
    with pytest.raises(CheckpointError, match="teacher"):
        assert_same_checkpoint(tmp_path / "one.pt", tmp_path / "one.pt", key="teacher")


def test_equal_damage_on_both_sides_is_refused(files, tmp_path):
    content = bytearray((files / "native.pt").read_bytes())
    content[content.index(torch.load(files / "native.pt")["model"]["0.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "flipped.pt").write_bytes(content)
    with pytest.raises(CheckpointError):
        assert_same_checkpoint(tmp_path / "flipped.pt", tmp_path / "flipped.pt")


def test_nothing_to_compare_does_not_pass(tmp_path):
    torch.save({"model": {}, "extra": {}}, tmp_path / "empty.pt")
    with pytest.raises((AssertionError, CheckpointError)):
        assert_same_checkpoint(tmp_path / "empty.pt", tmp_path / "empty.pt")


def test_tensors_are_streamed(tmp_path):
    weight = torch.zeros(2**24)
    torch.save({"model": {"weight": weight}}, tmp_path / "zeros.pt")
    weight[-1] = 0.25
    torch.save({"model": {"weight": weight}}, tmp_path / "nearly.pt")
    tracemalloc.start()
    try:
        with pytest.raises(AssertionError, match=r"model\.weight differs, by up to 0\.25"):
            assert_same_checkpoint(tmp_path / "zeros.pt", tmp_path / "nearly.pt", atol=0.1)
        assert 0 < tracemalloc.get_traced_memory()[1] < weight.nbytes
    finally:
        tracemalloc.stop()
