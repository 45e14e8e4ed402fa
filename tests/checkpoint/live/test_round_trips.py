"""Whatever `save` accepts comes back from `load`, whole and with its types. What it refuses costs no checkpoint."""

import argparse
import collections
import enum
import os
import pathlib
import random

import numpy as np
import pytest
import torch
from torch import nn

from compat.checkpoint import CheckpointError, UnsupportedError, convert, load, save
from tests.checkpoint import support
from tests.checkpoint.support import assert_same_bits, snapshot

# The reader looks for most of these in other people's files.
WORDS = [
    *("model", "optimizer", "extra", "state", "param_groups", "params", "param_metadata", "buffer_names", "weight"),
    *("flat_param_0", "_flat_param", "module.bias", "_extra_state", "_metadata", "shard_info", "ds_version", "rank"),
    *("step", "optimizer_history", "classy_state_dict", "type", "shards", "a", "a.b", "7", "-1", "", " (whole)", "é\n"),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64]
ATOMS = [None, True, 0, -1, 2**31, -(2**70), 0.1, -0.0, float("nan"), float("inf"), 1j, b"", b"\xff\0", "\ud800"]


def random_tensor(rng):
    generator = torch.Generator().manual_seed(rng.randrange(100))
    tensor = (9 * torch.rand(rng.choice([(), (0,), (3,), (2, 3), (2, 0, 1)]), generator=generator)).to(
        rng.choice(DTYPES)
    )
    return rng.choice(
        [
            tensor,
            tensor.conj(),
            tensor.expand(2, *tensor.shape),
            tensor.permute(*range(tensor.dim())[::-1]) if tensor.dim() else tensor,
        ]
    )


def random_key(rng):
    return rng.choice([*WORDS, *WORDS, 0, 7, -1, None, 1.5, b"k", (), (1, "a"), torch.float16])


def random_value(rng, depth):
    def members():
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]

    leaves = [
        lambda: rng.choice(ATOMS),
        lambda: random_key(rng),
        lambda: random_tensor(rng),
        lambda: rng.choice([torch.Size([2, 3]), torch.Size([]), bytearray(b"ab"), bytearray()]),
        lambda: {random_key(rng) for _ in range(rng.randrange(3))},
        lambda: collections.Counter(rng.choices(WORDS, k=rng.randrange(3))),
    ]
    branches = [
        members,
        lambda: tuple(members()),
        lambda: [random_value(rng, depth - 1)] * 2,
        lambda: random_dict(rng, depth - 1),
        lambda: random_dict(rng, depth - 1),
        lambda: rng.choice(structures()),
    ]
    return rng.choice(leaves + 2 * branches if depth else leaves)()


def random_dict(rng, depth):
    return {random_key(rng): random_value(rng, depth) for _ in range(rng.randrange(5))}


def structures():
    """What the reader would take for the checkpoint, anywhere else."""
    unit = {"names": ["weight"], "shapes": [torch.Size([4])], "numels": [4], "padding": 0}
    return [
        {"weight": torch.ones(2, 2), "bias": torch.ones(2)},
        {"flat_param_0": torch.ones(2)},
        {"state": {0: {"step": 1, "exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1, "params": [0]}]},
        {"param_metadata": [{"fsdp_path": "", "params": {"flat_param_0": unit}}], "buffer_names": []},
    ]


def assert_same(got, want, where="the value"):
    assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        assert_same_bits({where: got}, {where: want.resolve_conj()})
    elif isinstance(want, dict):
        assert list(map(repr, got)) == list(map(repr, want)), where
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        for position, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
    else:
        assert got == want if isinstance(want, set | frozenset) else repr(got) == repr(want), where


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def batches(quick, all_of_them):
    return [range(quick), pytest.param(range(quick, all_of_them), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", batches(8, 120), ids=len)
@pytest.mark.parametrize("format", ["pt", "dcp"])
def test_random_extra_and_module_state(format, seeds, tmp_path):
    for seed in seeds:
        rng = random.Random(seed)
        extra, state = random_dict(rng, 3), random_value(rng, 3)
        model, optimizer = support.trained(nn.Sequential(Stateful(state)))
        save(tmp_path / "last", model, optimizer if seed % 2 else None, extra=extra, format=format)
        convert(tmp_path / "last", tmp_path / "other", format="pt" if format == "dcp" else "dcp", overwrite=True)
        for name in ("last", "other"):
            fresh, fresh_optimizer = support.trained(nn.Sequential(Stateful()))
            assert_same(load(tmp_path / name, fresh, fresh_optimizer if seed % 2 else None), extra, f"{seed}: extra")
            assert_same(fresh[0].state, state, f"{seed}: the state in {name}")
            assert_same_bits(dict(fresh.named_parameters()), dict(model.named_parameters()))


@pytest.mark.parametrize("seeds", batches(8, 120), ids=len)
def test_random_module_state_that_torch_saved(seeds, tmp_path):
    for seed in seeds:
        state = random_value(random.Random(seed), 3)
        saved = {"model": Stateful(state).state_dict()}
        torch.save(saved, tmp_path / "last.pt", _use_new_zipfile_serialization=bool(seed % 2))
        load(tmp_path / "last.pt", fresh := Stateful())
        assert_same(fresh.state, state, f"{seed}: the state")


def test_safetensors_takes_the_weights_and_warns_of_any_extra(tmp_path):
    for seed in range(5):
        model, extra = nn.Linear(2, 2), {"step": 1, **random_dict(random.Random(seed), 3)}
        with pytest.warns(UserWarning, match="holds only weights"):
            save(tmp_path / "last.safetensors", model, extra=extra)
        fresh = nn.Linear(2, 2)
        assert load(tmp_path / "last.safetensors", fresh) == {}
        assert_same_bits(fresh.state_dict(), model.state_dict())


class Phase(enum.Enum):
    WARM, HOT = "warm", "hot"


class Folder(os.PathLike):
    def __fspath__(self):
        return "runs/a"


Range = collections.namedtuple("Range", "low high")

# The state of a fresh module, and that of a trained one.
TYPED = [
    (collections.deque(maxlen=2), collections.deque([1, 2], maxlen=2)),
    (collections.defaultdict(list), collections.defaultdict(list, {3: [1]})),
    (collections.OrderedDict(), collections.OrderedDict(b=1, a=2)),
    ({0: 0}, {0: 1, "7": 2, (1, 2): 3}),
    ({"phase": Phase.WARM, "range": Range(0, 0)}, {"phase": Phase.HOT, "range": Range(1, 2)}),
    ({Phase.WARM: 0}, {Phase.WARM: 1, Phase.HOT: 2}),
    ([np.zeros(2, np.int16), np.float32(0)], [np.arange(3, dtype=np.int16), np.float32(0.5)]),
    (argparse.Namespace(at=pathlib.Path()), argparse.Namespace(at=pathlib.Path("a/b"))),
    ((frozenset(), torch.device("cpu")), (frozenset({1}), torch.device("cpu", 0))),
    ({"phase": Phase.WARM, "range": Range(0, 0)}, {"phase": None, "range": None}),
]


@pytest.mark.parametrize(("fresh", "trained"), TYPED, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("route", ["torch", "old container", "pt", "dcp"])
def test_module_state_keeps_the_types_of_python_and_numpy(route, fresh, trained, tmp_path):
    path = tmp_path / "last"
    if route in ("pt", "dcp") and isinstance(trained, collections.deque):  # `save` refuses one
        torch.save(Stateful(trained).state_dict(), tmp_path / "stock.pt")
        convert(tmp_path / "stock.pt", path, format=route)
    elif route in ("pt", "dcp"):
        save(path, Stateful(trained), format=route)
    else:
        torch.save(Stateful(trained).state_dict(), path, _use_new_zipfile_serialization=route == "torch")
    load(path, model := Stateful(fresh))
    assert_same(model.state, trained)


def test_save_says_which_module_state_became_plain_data(tmp_path, caplog):
    model = nn.ModuleDict({"plain": Stateful({"n": [1, (2,)]}), "typed": Stateful([Range(1, 2)])})
    save(tmp_path / "last.pt", model)
    assert "typed._extra_state" in caplog.text and "plain._extra_state" not in caplog.text


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (Folder(), "runs/a"),
        (np.arange(3, dtype=">i4"), torch.arange(3, dtype=torch.int32)),
        (np.arange(6.0).reshape(2, 3).T[::-1], torch.arange(6.0).double().reshape(2, 3).T.flip(0)),
        (np.array(True), torch.tensor(True)),
        (nn.Parameter(torch.ones(2)) * 2, torch.full([2], 2.0)),
        (torch.tensor([1j]).conj().imag, torch.tensor([-1.0])),
        ({np.int64(1): np.str_("a")}, {1: "a"}),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("name", ["last.pt", "last"])
def test_values_that_extra_holds_in_a_plain_form(name, given, expected, tmp_path):
    save(tmp_path / name, model := nn.Linear(2, 2), extra={"value": given})
    assert_same(load(tmp_path / name, model), {"value": expected})


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def containing_itself():
    value = []
    value.append(value)
    return value


UNSAVEABLE = {
    "deep": lambda: nested(150),
    "deeper than Python recurses": lambda: nested(5000),
    "cycle": containing_itself,
    "huge integer": lambda: 2**3000,
    "long key": lambda: {tuple(range(2000)): 1},
    "many dimensions": lambda: torch.zeros([1] * 33),
    "no values": lambda: torch.empty(2, device="meta"),
    "long double": lambda: np.longdouble(1) / 3,
    "date": lambda: np.datetime64("2020-01-01T00:00:00.000000000"),
    "object": object,
}


@pytest.mark.parametrize("kind", UNSAVEABLE)
@pytest.mark.parametrize("name", ["last.pt", "last"])
def test_what_would_not_load_again_replaces_no_checkpoint(name, kind, tmp_path):
    save(tmp_path / name, model := nn.Linear(2, 2), extra={"step": 1})
    before = snapshot(tmp_path)
    for arguments in (
        {"model": model, "extra": {"value": UNSAVEABLE[kind]()}},
        {"model": Stateful(UNSAVEABLE[kind]())},
    ):
        with pytest.raises(CheckpointError) as raised:
            save(tmp_path / name, **arguments)
        assert isinstance(raised.value, UnsupportedError) and "again" not in raised.value.advice, raised.value
        assert snapshot(tmp_path) == before
