"""Stores other than S3. After an accident at any moment, a reader finds the old output or the whole new one."""

import contextlib
import io
import itertools
import os
import shutil
import uuid

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from compat.checkpoint import (
    CheckpointError,
    DamagedError,
    DestinationError,
    FairscaleReader,
    MissingError,
    convert,
    find,
    inspect,
    load,
    save,
    verify,
)
from compat.checkpoint.commands.conversion import convert_on
from compat.checkpoint.options import Reading, Writing
from compat.checkpoint.outputs import readback, writer
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.ranks.group_team import GroupTeam
from compat.checkpoint.stores import locate, uploads
from compat.migrate.cli import main
from compat.testing import run_ranks
from tests.checkpoint import support
from tests.checkpoint.live.harness import assert_same, net, target
from tests.checkpoint.stores import drivers
from tests.checkpoint.stores.drivers import InPlace, OnClose

REPLACING = ["renaming", "onclose"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that a small file takes several requests."""
    monkeypatch.setattr(uploads, "_LEAST_PART", 2**11)
    monkeypatch.setattr(uploads, "_PART_STEP", 1)


@pytest.fixture
def memory():
    fs, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    yield fs, root
    with contextlib.suppress(FileNotFoundError):
        fs.rm(root, recursive=True)


def holds(source, seed):
    load(source, model := net(50))
    return all(map(torch.equal, model.state_dict().values(), net(seed).state_dict().values()))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("protocol", [*REPLACING, "file"])
def test_an_output_has_the_bytes_of_a_local_one(saved, tmp_path, protocol):
    outputs = {"a.pt": {}, "b.safetensors": {}, "several": {"max_shard_size": 2000}}
    for name, options in outputs.items():
        convert(saved[0], tmp_path / "local" / name, **options)
        convert(f"{protocol}://{saved[0]}", f"{protocol}://{tmp_path}/remote/{name}", **options)
        assert verify(f"{protocol}://{saved[0]}/shard*.pt", f"{protocol}://{tmp_path}/remote/{name}").ok
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_memory(saved, memory):
    (folder, model, optimizer), (fs, root) = saved, memory
    fs.put(str(folder), f"{root}/shards", recursive=True)
    for source in (f"{root}/shards/", f"{root}/shards/shard2.pt", f"{root}/**/shard?.pt"):
        assert convert(source, f"{root}/out.pt", overwrite=True).destination == f"{root}/out.pt"
        support.assert_matches(torch.load(io.BytesIO(fs.cat(f"{root}/out.pt"))), model, optimizer)
    assert inspect([folder / "shard0.pt"]).weights == inspect(f"{root}/shards").weights
    assert sorted(map(os.path.basename, fs.ls(root, detail=False))) == ["out.pt", "shards"]
    with pytest.raises(DestinationError, match="already exists"):
        convert(folder, f"{root}/out.pt")
    with pytest.raises(DestinationError, match="would replace the source"):
        convert(f"{root}/shards", f"{root}/shards/shard1.pt", overwrite=True)
    with pytest.raises(MissingError, match=f"{root}/nothing: does not exist"):
        inspect(f"{root}/nothing")
    state = {"model": {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}}
    dcp.load(state, storage_reader=FairscaleReader(f"{root}/shards"), no_dist=True)
    support.assert_same_bits(state["model"], model.state_dict())


def test_a_whole_run(memory, capsys):
    fs, root = memory
    for step in (1, 2):
        save(f"{root}/run/step{step}", net(step))
    command = ["convert", f"{root}/run", "--all", "-o", f"{root}/out/{{name}}.safetensors"]
    assert main(command) == 0
    fs.rm(f"{root}/out/step2.safetensors")
    assert main(command) == 0
    for step in (1, 2):
        assert_same(safetensors.torch.load(fs.cat(f"{root}/out/step{step}.safetensors")), net(step).state_dict())
    found = find(f"{root}/run")
    save(f"{root}/run/step2", net(3))
    assert holds(found[0], 1) and holds(found[1], 3)


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
@pytest.mark.parametrize("protocol", REPLACING)
def test_a_stop_before_any_request(tmp_path, monkeypatch, protocol, name):
    """What is on the disk before a request is what a kill at that moment would leave."""
    live, copies = tmp_path / "live", (tmp_path / str(number) for number in itertools.count())
    save(f"{protocol}://{live}/{name}", net(0))
    taken = []
    with monkeypatch.context() as patch:
        patch.setattr(InPlace, "before_change", lambda: taken.append(shutil.copytree(live, next(copies))))
        save(f"{protocol}://{live}/{name}", net(1))
    states = [holds(copy / name, 1) for copy in (*taken, live)]
    assert len(taken) > 5 and states == sorted(states) and states[-1]
    assert all(holds(copy / name, 0) for copy, is_new in zip(taken, states, strict=False) if not is_new)
    assert os.listdir(live) == [name]
    assert name == "saved.pt" or len(os.listdir(live / name)) == 2


@pytest.mark.parametrize("protocol", REPLACING)
@pytest.mark.parametrize(("name", "options"), [("a.pt", {}), ("dcp", {}), ("several", {"max_shard_size": 300})])
def test_a_new_output_opens_only_when_it_is_whole(tmp_path, monkeypatch, protocol, name, options):
    live, copies = tmp_path / "live", (tmp_path / str(number) for number in itertools.count())
    live.mkdir()
    save(tmp_path / "source.pt", net(1))
    taken = []
    monkeypatch.setattr(InPlace, "before_change", lambda: taken.append(shutil.copytree(live, next(copies))))
    convert(tmp_path / "source.pt", f"{protocol}://{live}/{name}", **options)
    assert holds(live / name, 1)
    for copy in taken:
        with contextlib.suppress(CheckpointError):
            assert inspect(copy / name).weights.keys() == net(1).state_dict().keys()
            assert holds(copy / name, 1)


@pytest.mark.parametrize("protocol", REPLACING)
@pytest.mark.parametrize("name", ["out.pt", "dcp"])
def test_a_late_refusal_leaves_nothing(saved, tmp_path, protocol, name):
    shutil.copytree(saved[0], tmp_path / "shards")
    data = bytearray((tmp_path / "shards/shard3.pt").read_bytes())
    data[data.index(torch.load(saved[0] / "shard3.pt")["optimizer"]["state"][3]["exp_avg"].numpy().tobytes())] ^= 1
    (tmp_path / "shards/shard3.pt").write_bytes(data)
    with pytest.raises(DamagedError, match="checksum"):
        convert(tmp_path / "shards", f"{protocol}://{tmp_path}/new/folder/{name}")
    assert os.listdir(tmp_path) == ["shards"]


def test_what_cannot_be_replaced_in_one_step_is_refused_before_the_work(saved, tmp_path, monkeypatch):
    several = {"max_shard_size": 2000}
    for name, options in (("a.pt", {}), ("dcp", {}), ("several", several)):
        convert(saved[0], tmp_path / name, **options)
    before = contents(tmp_path)
    monkeypatch.setattr("compat.checkpoint.ranks.writing.write_alone", None)
    for url, options, reason in [
        (f"inplace://{tmp_path}/a.pt", {}, "neither rename nor copy"),
        (f"inplace://{tmp_path}/dcp", {}, "neither rename nor copy"),
        (f"onclose://{tmp_path}/dcp", {"format": "pt"}, "a file and a folder"),
        (f"onclose://{tmp_path}/a.pt", {"format": "dcp"}, "a file and a folder"),
    ]:
        with pytest.raises(DestinationError, match=f"{url}: .*{reason}"):
            convert(saved[0], url, overwrite=True, **options)
    assert contents(tmp_path) == before


def test_two_runs_at_once_do_not_mix(tmp_path, monkeypatch):
    def save_meanwhile(*arguments):
        monkeypatch.undo()
        report = convert(tmp_path / "second.pt", url, overwrite=True)
        assert any("Another run is writing here too" in notice for notice in report.notices)
        assert holds(url, 2)
        readback.require_as_planned(*arguments)

    url = f"renaming://{tmp_path}/saved"
    save(url, net(0))
    save(tmp_path / "second.pt", net(2))
    monkeypatch.setattr(readback, "require_as_planned", save_meanwhile)
    save(url, net(1))
    assert holds(url, 1)
    assert len(os.listdir(tmp_path / "saved")) == 2 and sorted(os.listdir(tmp_path)) == ["saved", "second.pt"]


def test_a_source_that_is_replaced_meanwhile(tmp_path, monkeypatch):
    def replace_source(*arguments):
        safetensors.torch.save_file({"weight": torch.zeros(2**16)}, tmp_path / "in.safetensors")
        return real(*arguments)

    safetensors.torch.save_file({"weight": torch.ones(2**16)}, tmp_path / "in.safetensors")
    os.utime(tmp_path / "in.safetensors", (1, 1))
    real = writer.write_files
    monkeypatch.setattr(writer, "write_files", replace_source)
    with pytest.raises(DamagedError, match=r"in\.safetensors: changed while it was being read"):
        convert(f"inplace://{tmp_path}/in.safetensors", tmp_path / "out.pt")
    assert os.listdir(tmp_path) == ["in.safetensors"]


@pytest.mark.parametrize(("name", "damaged"), [("saved", ".distcp"), ("saved", "new/.metadata"), ("saved.pt", ".pt")])
@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:99] + b"?" + data[100:]])
def test_a_damaged_upload_never_replaces_the_older_output(tmp_path, monkeypatch, name, damaged, damage):
    def show(self, path, data):
        real(self, path, damage(data) if path.endswith(damaged) else data)

    save(url := f"onclose://{tmp_path}/{name}", net(0))
    before, real = contents(tmp_path), OnClose.show
    monkeypatch.setattr(OnClose, "show", show)
    with pytest.raises(DestinationError, match="does not read back"):
        save(url, net(1))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("bad_copies", [1, 100])
def test_a_damaged_copy_is_made_again_or_removed(tmp_path, monkeypatch, bad_copies):
    def show(self, path, data):
        real(self, path, data[::-1] if path.endswith("/saved.pt") and next(counter) < bad_copies else data)

    real, counter = OnClose.show, itertools.count()
    monkeypatch.setattr(OnClose, "show", show)
    with (
        pytest.raises(DestinationError, match="The new file is whole at")
        if bad_copies > 1
        else contextlib.nullcontext()
    ):
        save(f"onclose://{tmp_path}/saved.pt", net(1))
    (whole,) = tmp_path.rglob("*.pt")
    assert holds(whole, 1) and (whole.parent == tmp_path) == (bad_copies == 1)


def test_a_second_run_gives_way_to_a_commit_of_several_files(tmp_path, monkeypatch):
    def convert_meanwhile():
        if list(tmp_path.glob("out/model-*")) and not refusals:
            with pytest.raises(DestinationError) as raised:
                convert(tmp_path / "2.pt", url, **options)
            refusals.append(raised.value)

    url, options, refusals = f"onclose://{tmp_path}/out", {"max_shard_size": 300, "overwrite": True}, []
    for seed in (1, 2):
        save(tmp_path / f"{seed}.pt", net(seed))
    monkeypatch.setattr(InPlace, "before_change", convert_meanwhile)
    convert(tmp_path / "1.pt", url, **options)
    assert "another run" in refusals[0].cause and f"delete onclose://{tmp_path}/.out.partial/" in refusals[0].advice
    assert holds(url, 1)
    convert(tmp_path / "2.pt", url, **options)
    assert holds(url, 2) and sorted(os.listdir(tmp_path)) == ["1.pt", "2.pt", "out"]


def test_a_query_never_goes_into_a_name(saved, memory):
    with pytest.raises(DestinationError, match="has a query"):
        convert(saved[0], f"{memory[1]}/out?region=here")
    assert not memory[0].exists(memory[1])


@pytest.mark.slow
def test_ranks_save_and_load(tmp_path):
    def work(rank):
        drivers.register()
        for protocol, name in itertools.product(REPLACING, ["dcp", "one.pt"]):
            for seed in (0, 1):
                save(f"{protocol}://{tmp_path}/{protocol}/{name}", target("shim", seed=seed)[0])
            load(f"{protocol}://{tmp_path}/{protocol}/{name}", model := target("shim", seed=5)[0])
            assert_same(model.state_dict(), net(1).state_dict())
        with pytest.raises(DestinationError, match="the same destination"):
            save("memory://of-each-process/saved", model)

    run_ranks(work, 3)
    for protocol in REPLACING:
        assert sorted(os.listdir(tmp_path / protocol)) == ["dcp", "one.pt"]
        assert len(os.listdir(tmp_path / protocol / "dcp")) == 4
        state = {"model": net(5).state_dict()}
        dcp.load(state, checkpoint_id=tmp_path / protocol / "dcp", no_dist=True)
        assert_same(state["model"], net(1).state_dict())


def test_a_zip_is_read_through_a_chain(saved, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", saved[0].parent)
    output, _ = support.converted(f"zip://shards::file://{archive}", tmp_path)
    support.assert_matches(output, *saved[1:])


@pytest.mark.slow
def test_ranks_convert(saved, tmp_path):
    def work(rank):
        drivers.register()
        for name in ("out.pt", "dcp"):
            output = Output.choose(locate(f"renaming://{tmp_path}/{name}"), Writing())
            convert_on(GroupTeam([torch.distributed.group.WORLD]), f"inplace://{saved[0]}", Reading(), output)

    run_ranks(work, 2)
    assert sorted(os.listdir(tmp_path)) == ["dcp", "out.pt"]
    assert all(verify(saved[0], output).ok for output in tmp_path.iterdir())
