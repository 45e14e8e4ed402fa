"""`prove` on real commands: launchers, the environment, the report, and the processes that must not be left."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import compat
from compat.migrate.cli import main
from compat.migrate.prove import _launch

slow = pytest.mark.slow
PROVE = [sys.executable, "-m", "compat.migrate", "prove"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

# It never ends by itself, seeds nothing, and leaves a process that has escaped from its family.
TRAINER = """
import multiprocessing, os, random, subprocess, sys
{imports}
import numpy, torch, torch.distributed as dist

def train(rank, store):
    dist.init_process_group("gloo", **(dict(init_method=store, rank=rank, world_size=2) if store else {{}}))
    subprocess.run("setsid sleep 600 & echo $! >> pids", shell=True)
    print(os.getpid(), file=open("pids", "a"))
    model = torch.nn.Linear(3, 2)
    {wrapping}
    while True:
        print("training")
        optimizer.zero_grad()
        noise = random.random() + numpy.random.rand() + hash("text") % 7 + dist.get_rank()
        model(torch.randn(4, 3) * noise).square().mean().backward()
        optimizer.step()

if __name__ == "__main__":
    out = sys.argv[1]
    assert os.listdir(out) == []
    if "RANK" in os.environ:
        train(None, None)
    for rank in range(2):
        multiprocessing.get_context(sys.argv[2]).Process(target=train, args=(rank, f"file://{{os.getcwd()}}/store")).start()
"""
ON_FAIRSCALE = TRAINER.format(
    imports="from fairscale.nn import ShardedDataParallel\nfrom fairscale.optim import OSS",
    wrapping="optimizer = OSS(model.parameters(), lr=0.01); model = ShardedDataParallel(model, optimizer)",
)
ON_TORCH = TRAINER.format(
    imports="import compat, sitecustomize; assert compat.IS_OURS and sitecustomize.IS_OURS",
    wrapping="optimizer = torch.optim.SGD(model.parameters(), 0.01); "
    "model = torch.nn.parallel.DistributedDataParallel(model)",
)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(compat.__file__).parents[1]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.fixture
def prove(capfd):
    """Runs the command, and returns its status, its report and what it wrote to stderr."""

    def run(*words):
        status = main(["prove", "--json", *map(str, words)])
        report, progress = capfd.readouterr()
        return status, json.loads(report), progress

    return run


def still_running():
    running = {each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != psutil.STATUS_ZOMBIE}
    return sorted(running.intersection(map(int, Path("pids").read_text().split())))


@slow
def test_a_script_that_starts_its_own_ranks(prove):
    Path("train.py").write_text(ON_FAIRSCALE)
    status, report, progress = prove("--steps", 2, "--", sys.executable, "train.py", "{out}", "fork")
    assert (status, report["ok"], report["steps"], report["notes"]) == (0, True, 2, []), progress
    assert "fairscale has taken 2 of 2 steps" in progress and "compat has taken 2 of 2 steps" in progress
    assert not Path("store").exists()
    assert len(Path("pids").read_text().split()) == 8 and still_running() == []


@slow
def test_a_module_under_torchrun_against_plain_torch_with_its_own_compat_and_sitecustomize(prove, monkeypatch):
    for name, text in {
        "train.py": ON_FAIRSCALE,
        "new code/train.py": ON_TORCH,
        "new code/compat.py": "IS_OURS = True",
        "site/sitecustomize.py": "IS_OURS = True",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    native = f"cd 'new code' && ln -sf ../pids && {sys.executable} train.py {{out}} spawn"
    words = ["--native", native, "--record", "run.zip", "--", *TORCHRUN, "--nproc-per-node=2", "-m", "train", "{out}"]
    status, report, progress = prove(*words)
    assert (status, report["steps"]) == (0, 5), progress
    assert len(Path("pids").read_text().split()) == 12 and still_running() == []
    assert Path("run.zip").exists()


SHARING = """
import multiprocessing, fairscale, torch
torch.multiprocessing.set_sharing_strategy("file_system")
batch, lock = torch.ones(4).share_memory_(), multiprocessing.get_context("spawn").Lock()
print(batch.untyped_storage()._share_filename_cpu_()[1].decode(), "/sem." + lock._semlock.name[1:])
torch.optim.SGD([torch.ones(1)]).step()
"""


@slow
def test_no_shared_memory_outlives_a_program_that_is_ended(prove):
    Path("train.py").write_text(SHARING)
    progress = prove("--steps", 1, "--", sys.executable, "train.py")[2]
    names = next(line for line in progress.splitlines() if line.startswith("/torch_")).split()
    assert [name for name in names if os.path.exists(f"/dev/shm{name}")] == []


SHORT = """
import multiprocessing, os, sys, torch, torch.multiprocessing
def train(rank=0):
    torch.optim.SGD([torch.ones(1)]).step()
    {ending}
{start}
"""


@slow
@pytest.mark.parametrize(
    ("start", "ending", "words"),
    [
        ("train()", "1 / 0", "crashed with ZeroDivisionError: division by zero, after 1 step"),
        ("train()", "sys.exit(3)", "crashed with exit status 3"),
        ("train()", "os.kill(os.getpid(), 9)", "a rank that was killed"),
        ("torch.multiprocessing.start_processes(train, start_method='fork')", "1 / 0", "with ZeroDivisionError"),
        ("multiprocessing.get_context('fork').Process(target=train).start()", "1 / 0", "with exit status 1"),
        ("torch.multiprocessing.start_processes(train, start_method='fork')", "sys.exit()", "never used fairscale"),
    ],
)
def test_a_crash_counts_although_a_pipe_hides_its_status(prove, start, ending, words):
    Path("train.py").write_text(SHORT.format(start=start, ending=ending))
    status, report, _ = prove("--", "sh", "-c", f"{sys.executable} train.py | cat")
    assert status == 1 and words in report["message"]


def test_a_run_that_takes_no_step_for_long_gets_a_hint(prove, monkeypatch):
    monkeypatch.setattr(_launch, "_SECONDS_BEFORE_A_HINT", -1)
    assert prove("--", "sleep", "0.2")[2].count("If it hangs") == 1


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["./missing.py"], "cannot be started"),
        ([sys.executable, "-c", "exit(3)"], "crashed with exit status 3"),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], "crashed with exit status 137"),
        ([sys.executable, "-c", "print('{}')"], "no optimizer step was seen"),
        (["./lr=0.1/missing.sh"], "cannot be started"),
        (["PYTHONPATH=.", sys.executable, "-c", "pass"], "not replace it"),
    ],
)
def test_a_command_that_does_not_train_proves_nothing(prove, command, words):
    status, report, _ = prove("--", *command)
    assert (status, report["ok"], report["steps"]) == (1, False, 0) and words in json.dumps(report)


@slow
def test_the_first_run_may_not_be_under_compat_run(prove):
    Path("train.py").write_text(ON_FAIRSCALE)
    status, report, _ = prove("--", sys.executable, "-m", "compat.run", "train.py", "{out}", "fork")
    assert status == 1 and "the run on fairscale used compat's OSS" in report["message"]


@slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGHUP, 130), (signal.SIGKILL, -9)]
)
def test_no_process_outlives_an_interrupted_proof(tmp_path, number, status):
    def with_ctrl_c():  # a background job ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    (scratch := tmp_path / "scratch").mkdir()
    command = [*PROVE, "--", "sh", "-c", "(setsid sleep 600 & echo $! $$ > draft); mv draft pids; sleep 600"]
    with subprocess.Popen(command, preexec_fn=with_ctrl_c, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        while not Path("pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
    while number == signal.SIGKILL and still_running():  # nothing is left to wait for the keeper
        time.sleep(0.05)
    assert (process.returncode, still_running()) == (status, [])
    assert number == signal.SIGKILL or list(scratch.glob("compat-*")) == []


@pytest.mark.parametrize("words", ["", "--steps 0 -- x", "--atol nan -- x", "--rtol -1 -- x", "--native= -- x"])
def test_usage_errors(words):
    with pytest.raises(SystemExit, match="2"):
        main(["prove", *words.split()])
