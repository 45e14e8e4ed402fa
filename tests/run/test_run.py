"""`python -m compat.run` and `install()`, in real interpreters. Few of them load torch, which is slow."""

import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

import compat

RUN = [sys.executable, "-m", "compat.run"]
PROBE = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("fairscale") and importlib.metadata.version("fairscale") == "0.4.13"
import fairscale.utils.testing, compat
assert fairscale.utils.testing is compat.utils.testing and fairscale.__version__ == "0.4.13"
"""


@pytest.fixture
def start(tmp_path):
    """Writes files into an empty folder and runs a command there."""

    def run(files, *command, path=(), status=0):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(content))
        search = [*(str(tmp_path / entry) for entry in path), str(Path(compat.__file__).parents[1])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"], ["-m", "app"]])
def test_a_program_sees_what_python_would_show_it(start, program):
    code = """
        import atexit, json, sys
        atexit.register(lambda: print(json.dumps(vars(sys.modules["__main__"]) is globals())))
        spec = __spec__ and __spec__.name
        print(json.dumps([__name__, __file__, __package__, spec, sys.argv, sys.path[0]]))
        sys.exit(7)
    """
    files = {"app/__init__.py": "", "app/main.py": code, "app/__main__.py": code}
    words = [*program, "-m", "--help", "--", "a b", ""]
    ours, pythons = (start(files, *prefix, *words, status=7).stdout for prefix in (RUN, RUN[:1]))
    assert ours == pythons and ours.endswith("]\ntrue\n")


def test_folders_archives_and_commands(start, tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", f"{PROBE}print('ok')")
    (tmp_path / "job.sh").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\n')
    (tmp_path / "job.sh").chmod(0o755)
    (tmp_path / "env").mkdir()  # it must not hide the command
    for words in (["app"], ["app.zip"], ["env", sys.executable, "app"], [sys.executable, "app"], ["./job.sh", "app"]):
        assert start({"app/__main__.py": f"{PROBE}print('ok')"}, *RUN, *words).stdout == "ok\n"


@pytest.mark.parametrize(
    "words",
    ["", "-m", "missing.py", "--colour train.py", "app", "job.sh", "-m missing", "-m app", "-m app.x.y", "-m train.py"],
)
def test_usage_errors(start, words):
    files = {"train.py": "", "app/__init__.py": "", "job.sh": "#!/bin/sh\n"}
    error = start(files, *RUN, *words.split(), status=2).stderr
    assert "usage:" in error and "Traceback" not in error


def test_the_rank_from_torchs_old_launcher_reaches_the_script(start):
    done = start({"train.py": "import sys; print(*sys.argv)"}, *RUN, "--local-rank=1", "train.py", "x")
    assert done.stdout == "train.py --local-rank=1 x\n"


@pytest.mark.parametrize("rival", [None, "site", "."])
def test_it_holds_in_children(start, rival):
    code = """
        import multiprocessing, subprocess, sys

        def child():
            import probe

        if __name__ == "__main__":
            for method in ("spawn", "forkserver", "fork"):
                process = multiprocessing.get_context(method).Process(target=child)
                process.start()
                process.join()
                assert process.exitcode == 0, method
            subprocess.run([sys.executable, "probe.py"], check=True)
            import probe
    """
    files = {"train.py": code, "probe.py": PROBE}
    if rival:
        files[f"{rival}/fairscale/__init__.py"] = "raise RuntimeError('the real one')"
        files["site/fairscale-0.4.0.dist-info/METADATA"] = "Name: fairscale\nVersion: 0.4.0\n"
    # Without site-packages, no fairscale is installed at all.
    start(files, sys.executable, *([] if rival else ["-S"]), *RUN[1:], "train.py", path=["site"])


def test_children_keep_their_own_sitecustomize_and_compat(start):
    files = {
        "site/sitecustomize.py": "MARK = 1",
        "tool/compat.py": "MARK = 2",
        "tool/main.py": "import compat, sitecustomize; print(sitecustomize.MARK, compat.MARK); import fairscale",
    }
    done = start(files, *RUN, "env", sys.executable, "tool/main.py", path=["site"], status=1)
    assert done.stdout == "1 2\n" and "hides the compat package" in done.stderr
    assert "tool/compat.py" in start({"tool/main.py": PROBE}, *RUN, "tool/main.py").stderr


@pytest.mark.slow
def test_both_names_give_the_same_objects(start):
    code = """
        import importlib, importlib.util, pickle, pytest
        import compat.run
        compat.run.install()
        import fairscale
        compat.run.install()
        from compat._tables.names import EXPORTS, OLD_PATHS, SHIMS

        assert fairscale.optim.oss.OSS is compat.optim.OSS is pickle.loads(b"cfairscale.optim.oss\\nOSS\\n.")
        for path in [*SHIMS, *EXPORTS, *OLD_PATHS]:
            assert importlib.util.find_spec(f"fairscale.{path}")
            module = importlib.import_module(f"fairscale.{path}")
            assert module is importlib.import_module(f"compat.{path}") and module.__spec__.name.startswith("compat.")
        from fairscale.nn import wrap
        from fairscale.nn.wrap import auto_wrap
        assert callable(wrap) and callable(auto_wrap) and compat.__version__ != fairscale.__version__

        absent = ["from fairscale.nn import PipeRPCWrapper", "import fairscale.nn.pipe.rpc", "fairscale.experimental"]
        for statement in absent:
            with pytest.raises(ImportError, match="torch.distributed.pipelining"):
                exec(statement)
        assert not hasattr(fairscale, "checkpoint") and importlib.util.find_spec("fairscale.nn.misspelt") is None
    """
    start({"notebook.py": code}, sys.executable, "notebook.py")


def test_install_refuses_to_mix_with_real_fairscale(start):
    files = {"fairscale/__init__.py": "", "late.py": "import fairscale, compat.run; compat.run.install()"}
    assert "already imported" in start(files, sys.executable, "late.py", status=1).stderr


@pytest.mark.parametrize(
    ("outside", "inside"),
    [pytest.param([], RUN[1:], id="inside"), pytest.param(RUN[1:], [], id="around", marks=pytest.mark.slow)],
)
def test_torchrun(start, tmp_path, outside, inside):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    code = f"{PROBE}import os; open(os.environ['RANK'] + '.done', 'w').close()"
    start({"train.py": code}, sys.executable, *outside, *torchrun, *inside, "train.py")
    assert sorted(path.name for path in tmp_path.glob("*.done")) == ["0.done", "1.done"]
