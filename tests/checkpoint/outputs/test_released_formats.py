"""What each release wrote still opens, whole. These fixtures are never written again."""

import pytest
import torch

from compat.checkpoint import load, verify
from compat.testing import run_ranks
from tests.checkpoint.support import FIXTURES


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors", "dcp", "sharded", "own-layout.pt"])
def test_what_the_first_release_wrote_still_opens(name):
    source = FIXTURES / "legacy" / ("fairseq" if name == "own-layout.pt" else "fsdp-0.4.0-torch1.12.1-nested") / "input"
    assert verify(source, FIXTURES / "outputs/0.5.0" / name).differences == []


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((name, "legacy/fsdp-0.4.0-torch1.12.1-nested") for name in ("bare.pt", "bare.safetensors", "bare-dcp")),
        *((name, "architectures/llama2") for name in ("transformers", "meta")),
        ("own-layout-parts", "architectures/opt-flat-2-parts"),
    ],
)
def test_what_the_second_release_wrote_still_opens(name, source):
    assert verify(FIXTURES / source / "input", FIXTURES / "outputs/0.6.0" / name).differences == []


def test_the_second_release_took_no_file_from_beside_the_config(tmp_path):
    output = FIXTURES / "outputs/0.6.0/transformers"
    (tmp_path / "config.json").write_bytes((output / "config.json").read_bytes())
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    assert verify(FIXTURES / "architectures/llama2/input", output, config=tmp_path / "config.json").differences == []


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((name, "legacy/fsdp-0.3.7-nested") for name in ("out.pt", "dcp")),
        *((name, "architectures/llama2") for name in ("transformers", "meta")),
    ],
)
def test_what_the_third_release_wrote_still_opens(name, source):
    assert verify(FIXTURES / source / "input", FIXTURES / "outputs/0.7.0" / name).differences == []


def test_each_ranks_extra_from_the_third_release():
    def resume(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        extras = [load(FIXTURES / "outputs/0.7.0" / name, model) for name in ("rank-extras.pt", "rank-extras")]
        return extras, model.module.weight.tolist()

    assert run_ranks(resume, 2) == [([{"position": position}] * 2, [[1.0, 1.0]]) for position in (10, 11)]
