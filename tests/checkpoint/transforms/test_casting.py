"""`--dtype` gives torch's bits, without importing torch."""

import itertools
import subprocess
import sys

import pytest
import torch

from compat.checkpoint import convert, verify
from tests.checkpoint.support import converted

TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def hard_values(dtype):
    """Every 16-bit value, and in wider types the points halfway between those, with their neighbours."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    narrow = [patterns.view(short).to(torch.float64) for short in TYPES[:2]]
    halfway = [(values[1:] + values[:-1]) / 2 for values in narrow]
    values = torch.cat([*narrow, *halfway]).to(dtype)
    bits = values.view(INTEGERS[dtype.itemsize])
    return torch.cat([bits - 1, bits, bits + 1, bits + 2**28]).view(dtype)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("source", "target"), [(a, b) for a, b in itertools.product(TYPES, TYPES[:3]) if a != b])
def test_the_bits_are_torchs(source, target, tmp_path):
    values = hard_values(source)
    values = values[values.to(target).isfinite() | ~values.isfinite()]  # an overflow is refused
    torch.save({"weight": values}, tmp_path / "in.pt")
    got, want = converted(tmp_path / "in.pt", tmp_path, dtype=target)[0]["model"]["weight"], values.to(target)
    is_nan, bits = want.isnan(), INTEGERS[target.itemsize]
    assert is_nan.any() and torch.equal(got.isnan(), is_nan)
    assert torch.equal(got[~is_nan].view(bits), want[~is_nan].view(bits))


def test_a_cast_does_not_import_torch(tmp_path):
    torch.save({"weight": torch.rand(5)}, tmp_path / "in.pt")
    script = "import sys, compat.checkpoint as c; c.convert('in.pt', 'out.pt', dtype='bfloat16'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "numpy" in done.stdout.split() and "torch" not in done.stdout.split()


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_verify_takes_any_nan_for_one_that_was_cast(name, tmp_path):
    def output_with(*bits):
        values = torch.tensor(bits, dtype=torch.int16).view(torch.bfloat16)
        torch.save({"weight": values}, tmp_path / "cast.pt")
        convert(tmp_path / "cast.pt", tmp_path / name, overwrite=True)
        return tmp_path / name

    source = tmp_path / "in.pt"
    torch.save({"weight": torch.tensor([torch.nan, 0.0])}, source)
    assert verify(source, output_with(-1, 0), dtype="bfloat16").ok
    assert not verify(source, output_with(-1, -(2**15)), dtype="bfloat16").ok
    assert not verify(source, output_with(0, 0), dtype="bfloat16").ok
