"""Files that old fairscale releases and real frameworks wrote."""

import pytest
import torch

from tests.checkpoint.support import FIXTURES, MODELS, assert_same_bits, converted, refusal

LEGACY = FIXTURES / "legacy"
CASES = {
    "fairseq": None,
    "fsdp-0.3.0": "Net",
    "fsdp-0.3.4": "Net",
    "fsdp-0.3.7-nested": None,
    "fsdp-0.3.8-noflat": None,
    "fsdp-0.4.0-torch1.12.1-nested": None,
    "fsdp-0.4.6-frozen": None,
    "gathered-0.3.3": None,
    "gathered-0.4.5-torch1.12.1": None,
    "lightning": None,
    "oss-0.0.1": None,
    "oss-0.0.2": None,
    "oss-0.1.4": None,
    "oss-0.1.7-torch1.5.1": None,
    "sharded-ddp-0.3.5": None,
}
WITH_MODEL = {name: "net_with_groups" if name.startswith("oss") else "Net" for name in CASES if "-0." in name}


@pytest.mark.parametrize(("case", "model"), sorted({*CASES.items(), *WITH_MODEL.items()}, key=str))
def test_the_release_converts_to_the_bit(case, model, tmp_path):
    output, _ = converted(LEGACY / case / "input", tmp_path, model=model and f"{MODELS}:{model}")
    expected = torch.load(LEGACY / case / "expected.pt")
    assert_same_bits(output["model"], expected["model"])
    assert ("optimizer" in output) == ("optimizer" in expected)
    if "optimizer" in expected:
        groups, state = output["optimizer"]["param_groups"], {}
        assert [group["lr"] for group in groups] == expected["optimizer"]["lr"] or not expected["optimizer"]["lr"]
        for group, names in zip(groups, expected["optimizer"]["groups"], strict=True):
            if model or not case.startswith(("oss", "lightning")):
                assert group.get("param_names", group["params"]) == names
            state |= {
                name: output["optimizer"]["state"].get(key) for key, name in zip(group["params"], names, strict=True)
            }
        assert {name for name, entry in state.items() if entry} == expected["optimizer"]["state"].keys()
        for name, entry in expected["optimizer"]["state"].items():
            assert_same_bits(state[name], entry)


@pytest.mark.parametrize("case", ["fsdp-0.3.0", "fsdp-0.3.4"])
def test_files_without_metadata_ask_for_the_model(case, tmp_path):
    assert "model=" in refusal(LEGACY / case / "input", tmp_path)


def test_the_model_supplies_ties_that_old_metadata_lacks(tmp_path):
    _, report = converted(LEGACY / "fsdp-0.3.7-nested" / "input", tmp_path)
    assert any("tied" in notice and "model=" in notice for notice in report.notices)
