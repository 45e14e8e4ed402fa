"""What the import rewriter changes, and what it leaves."""

import codecs
import os
import subprocess
import sys
from pathlib import Path

import pytest

from compat._tables import names
from compat._tables.arguments import ARGUMENTS
from compat._tables.fates import refused
from compat._tables.replacements import REPLACEMENTS

BEFORE, AFTER = b"from fairscale.optim import OSS\n", b"from compat.optim import OSS\n"


def check_rewrite(rewrite, before, after):
    assert rewrite({"code.py": before})[0] == 0
    assert Path("code.py").read_bytes() == after
    assert rewrite({}, ".", "--check") == (0, "Would rewrite 0 files.\n")


# In these, @@ is fairscale before and compat after.
@pytest.mark.parametrize(
    "code",
    [
        "from @@.optim import OSS as O, GradScaler  # fairscale",
        "from @@.nn import (\n\twrap,  # from fairscale\n\tauto_wrap,\n)\n",
        "from @@ import nn\nnn.wrap(m)\ndef f():\n from torch import nn\n nn.Linear\n",
        "from @@.nn.wrap import *\nwrap(m)\n",
        "import os, @@.optim.oss as oss, @@ as fs, fairscale_extras\nfs.optim.OSS.step\n",
        "import @@\nimport @@.nn\nclass A(@@.optim.oss.OSS): x: @@.optim.OSS = o.fairscale(fairscale=1)\n",
        "try:\n  import @@\nexcept ImportError:\n  @@ = None\ndef f():\n  if @@ is None: raise E('fairscale')\n",
        "import @@\nprint(f'fairscale {@@.__version__.split()}', @@.__file__)\n",
        "import @@, compat.checkpoint\ncompat.checkpoint.load(@@.nn.wrap)\n",
        "from @@.nn.misc.checkpoint_activations import checkpoint_wrapper\nimport @@.utils.testing as t\n",
        "from @@.nn.model_parallel.layers import _initialize_affine_weight, copy_to_model_parallel_region\n",
        "import @@.nn.model_parallel.initialize as i\ni._MODEL_PARALLEL_GROUP = None\n",
        "compat = 1\nfrom @@.optim import OSS\nOSS(p, optim=Adam, lr=1)\n",
        "from torch import nn\nnn.Linear\nfrom @@ import nn, optim\nnn.wrap\noptim = optim.OSS(p)\noptim.step()\n",
        "from @@.nn import wrap, ShardedDataParallel as S\nclass S(S): pass\nS(m, own=1)\ndef f(): S(m, own=1)\n",
        "import @@\nclass A(Mixin, @@.nn.ShardedDataParallel):\n def __init__(self): super().__init__(own=1)\n",
        "from \\\n  @@ . \\\n optim import OSS; import \\\n @@; @@.nn\n",
        "\f\nx = '\f\x1c\x85\u2028'\n\fimport @@\n",
        "é = '日本語😀'; import @@; é = ('ü', @@.nn)\n",
        "import @@\nx = '\\d' + " + " + ".join(["1"] * 900),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_only_the_name_changes(rewrite, code, line_end):
    code = code.replace("\n", line_end)
    check_rewrite(rewrite, code.replace("@@", "fairscale").encode(), code.replace("@@", "compat").encode())


@pytest.mark.parametrize(
    "code",
    [
        codecs.BOM_UTF8 + "x = 'é'; import @@\r\n@@.nn\n".encode(),
        "# é -*- coding: latin-1 -*-\nx = 'éé'; import @@\n".encode("latin-1"),
        "#!/bin/python\r# coding: gbk\rx = '中文'; import @@\r".encode("gbk"),
        b"# coding: cp932\nx = '\xed\x40\xfa\x5c'; import @@\n",  # two spellings of one character
    ],
)
def test_encodings_stay(rewrite, code):
    check_rewrite(rewrite, code.replace(b"@@", b"fairscale"), code.replace(b"@@", b"compat"))


@pytest.mark.parametrize(
    "rest",
    [
        "compat = 3",
        "from . import compat",
        "import tensorflow.compat as compat",
        "def f(compat): return fairscale.nn",
        "from tensorflow import *\ncompat.v1",
        "def f(fairscale): return fairscale.OffloadModel",
        "def f():\n global fairscale\n fairscale = 1",
        "class Options:\n fairscale = True",
        "def f(x: 'fairscale.optim.OSS'): pass",
        "__all__ = ['fairscale']",
        "found = 'fairscale' in globals()",
        "globals().get('fairscale')",
        "cast('fairscale.optim.OSS', x)",
        "f'{fairscale.__version__=}'",
    ],
)
def test_the_old_name_is_kept_where_renaming_could_change_the_meaning(rewrite, rest):
    code = f"import @@\nfairscale.optim.oss.OSS\n{rest}\n"
    before, after = (code.replace("@@", name).encode() for name in ("fairscale.optim.oss", "compat as fairscale"))
    check_rewrite(rewrite, before, after)


def test_rewritten_code_runs(rewrite):
    code = 'import fairscale.optim.oss\nfound = f"""\n é {\nfairscale.optim.oss.OSS.__module__}"""\n'
    assert rewrite({"free.py": code, "taken.py": f"compat = 1\n{code}assert compat == 1"})[0] == 0
    for name in ("free.py", "taken.py"):
        namespace = {}
        exec(Path(name).read_text(encoding="utf-8"), namespace)
        assert namespace["found"].endswith(" compat.optim.oss")


def test_a_function_gets_no_second_import_of_compat(rewrite):
    code = b"import compat\ndef f():\n compat.nn\n import %s\n"
    check_rewrite(rewrite, code % b"fairscale", code % b"compat as fairscale")


@pytest.mark.parametrize(
    ("code", "is_kept"),
    [
        ("from lib.optional import fairscale", True),
        ("from everything import *\nfairscale.nn", True),
        ("import lib.optional\nlib.optional.fairscale.nn", True),
        ("import lib.optional as o\no.fairscale.nn", True),
        ("mock.patch('lib.optional.fairscale')", True),
        ("from lib.optional import *\noptions.fairscale", False),
    ],
)
def test_a_name_that_other_modules_use_is_kept(rewrite, code, is_kept):
    assert rewrite({"lib/optional.py": "import fairscale", "user.py": code})[0] == 0
    assert Path("lib/optional.py").read_text() == ("import compat as fairscale" if is_kept else "import compat")


def test_a_package_keeps_the_name_of_its_own_compat_module(rewrite):
    assert rewrite({"lib/__init__.py": "import fairscale", "lib/compat.py": ""})[0] == 0
    assert Path("lib/__init__.py").read_text() == "import compat as fairscale"


def test_a_copy_of_fairscale_is_reported_once_and_stays(rewrite):
    copy = [f"vendor/fairscale/{name}.py" for name in ("__init__", "optim/oss", "nn/data_parallel/sharded_ddp")]
    status, output = rewrite(dict.fromkeys([*copy, "plugins/fairscale/__init__.py"], BEFORE))
    assert status == 1 and output.count("vendor/") == 1 and f"{copy[0]}:1: This folder is a copy" in output
    assert {Path(name).read_bytes() for name in copy} == {BEFORE}
    assert Path("plugins/fairscale/__init__.py").read_bytes() == AFTER


@pytest.mark.parametrize(
    "code",
    [
        '"""import fairscale"""\n# import fairscale\nprint("fairscale.nn", "from fairscale import nn")\n',
        "import fairscale_extras, not_fairscale, my.fairscale\nfrom fairscale2 import x\nfrom . import fairscale\n",
        "from .fairscale import OffloadModel\nfairscale = 1\nfairscale.real\nraise ImportError('fairscale')\n",
        "name = 'fairscale'\nprint(name)\ndef f(name): import_module(name)\nfor name in name: name = [name]\n",
        "if options.backend == 'fairscale' or options.plugin.startswith('fairscale'): print(type(model))\n",
        "print 'does not parse, and has nothing to rewrite'\n",
    ],
)
def test_look_alikes_stay(rewrite, code):
    check_rewrite(rewrite, code.encode(), code.encode())


FSDP = "from fairscale.nn import FullyShardedDataParallel as FSDP, enable_wrap\n"


@pytest.mark.parametrize(
    ("code", "line", "words"),
    [
        ("from fairscale.nn.misc import (\n checkpoint_wrapper,\n OffloadModel)", 3, "CPUOffloadPolicy"),
        ("try:\n import fairscale.nn.misc.offload\nexcept ImportError: pass", 2, "CPUOffloadPolicy"),
        ("import fairscale as fs\n\nfs.experimental.nn.data_parallel.SlowMoBaseAlgorithm.SGP", 3, "model_averaging"),
        ("def f():\n global nn\n from fairscale import nn\nnn.misc.offload.OffloadModel", 4, "CPUOffloadPolicy"),
        ("def f():\n global nn\n from fairscale import nn\nnn = None\nf()\nnn.misc.offload", 6, "CPUOffloadPolicy"),
        ("try: from fairscale import nn\nexcept ImportError: nn = object\nnn.misc.OffloadModel", 3, "CPUOffloadPolicy"),
        ("from fairscale import nn\nnn = nn.misc.OffloadModel(m)", 2, "CPUOffloadPolicy"),
        ("import fairscale\nlayers = fairscale.nn\nlayers.misc.OffloadModel", 3, "CPUOffloadPolicy"),
        ("from fairscale.optim.grad_scaler import *\nOptState.READY", 2, "torch.amp"),
        ("from fairscale.nn.misc import offload\noffload.OffloadModel.forward(m)", 1, "CPUOffloadPolicy"),
        ("import fairscale\nfairscale.experimental.nn.OffloadModel(m)", 2, "CPUOffloadPolicy"),
        ("from fairscale.nn.misc.offload import *", 1, "CPUOffloadPolicy"),
        ("from fairscale.checkpoint import load", 1, "no shim for fairscale.checkpoint.load"),
        (FSDP + "FSDP(m,\n verbose=True)", 3, "verbose=True. Be quiet."),
        (FSDP + "FSDP(m, verbose=args.verbose)", 2, "unless it is False"),
        (FSDP + "FSDP(m, **{'verbose': True})", 2, "Be quiet."),
        (FSDP + "FSDP(m" + ", None" * 17 + ", True)", 2, "Be quiet."),
        (FSDP + "functools.partial(FSDP, **dict(verbose=True))", 2, "Be quiet."),
        (FSDP + "enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=p, verbose=True)", 2, "Be quiet."),
        (FSDP + "class A(FSDP):\n def __init__(self, m):\n  super().__init__(m, verbose=True)", 4, "Be quiet."),
        (FSDP + "FSDP(m, verbose=False, colour='red')", 2, "no argument 'colour'"),
        ("import fairscale\nprint 'old'\n", 2, "does not parse"),
        (b"import fairscale\n\n# \xe9\n", 3, "not valid utf-8"),
        ("# coding: unheard-of\nimport fairscale\n", 1, "unknown encoding"),
        ("import fairscale\n".encode("utf-16"), 1, "does not parse"),
    ],
)
def test_a_file_that_needs_a_person_is_reported_and_stays(rewrite, monkeypatch, code, line, words):
    monkeypatch.setitem(ARGUMENTS["FullyShardedDataParallel"], "verbose", refused("Be quiet.", unless=(False,)))
    code = code.encode() if isinstance(code, str) else code
    status, output = rewrite({"code.py": code, "other.py": BEFORE})
    [finding] = [text for text in output.splitlines() if text.startswith("code.py:")]
    assert status == 1 and finding.startswith(f"code.py:{line}: ") and words in finding
    assert (Path("code.py").read_bytes(), Path("other.py").read_bytes()) == (code, AFTER)


@pytest.mark.parametrize(
    "check",
    [
        "new = fairscale.__version__ >= '0.4.5'",
        "print('new' if parse(fs.__version__) > old else 'old')",
        "version = fairscale.__version__",
        "require(f'{fairscale.__version__}')",
        "from fairscale import __version__ as FAIRSCALE_VERSION",
        "getattr(fairscale, '__version__', '0')",
        "for module in (torch, fairscale): check(module)",
    ],
)
def test_a_file_that_may_check_the_version_stays(rewrite, check):
    code = f"import fairscale, fairscale as fs\n{check}\n"
    status, output = rewrite({"code.py": code})
    assert (status, Path("code.py").read_text()) == (1, code) and "code.py:2: fairscale's version" in output


@pytest.mark.parametrize("user", ["from lib.optional import fairscale", "from lib import optional"])
def test_a_file_stays_whose_import_another_checks(rewrite, user):
    owner = "fairscale" if user.endswith("fairscale") else "optional.fairscale"
    status, output = rewrite({"lib/optional.py": "import fairscale", "user.py": f"{user}\n{owner}.__version__ > '0'"})
    assert (status, Path("lib/optional.py").read_text()) == (1, "import fairscale") and "user.py:2: " in output


def test_the_rewriter_accepts_exactly_what_imports(rewrite):
    old = {path: names.SHIMS[today] for path, today in names.OLD_PATHS.items()}
    others = dict.fromkeys(names.SHIMS, ("torch", "Any", "misspelt"))
    paths = list(REPLACEMENTS)
    for table in (names.SHIMS, names.EXPORTS, old, others):
        for module, listed in table.items():
            paths += [module, *(f"{module}.{name}" for name in listed)]
    statements = ["from {} import {}".format(*f"compat.{path}".rsplit(".", 1)) for path in paths]
    rewrite({f"{number}.py": text.replace("compat", "fairscale", 1) for number, text in enumerate(statements)})

    def works(statement):
        try:
            exec(statement, {})
        except ImportError:
            return False
        return True

    accepted = {text for number, text in enumerate(statements) if Path(f"{number}.py").read_text() == text}
    assert accepted == set(filter(works, statements))


@pytest.mark.parametrize(
    "code",
    [
        "importlib.import_module('fairscale.nn')",
        "importlib.import_module(name=f'fairscale.{part}')",
        "__import__('fairscale.{}'.format(part))",
        "_is_package_available('fairscale')",
        "require_version('fairscale>=0.3')",
        "mock.patch('fairscale.optim.OSS')",
        "'fairscale' in sys.modules",
        "sys.modules.get('fairscale')",
        "exec('import fairscale')",
        "for name in ['torch', 'fairscale']: importlib.import_module(name)",
        "NEEDED = ('fairscale',); missing = [name for name in NEEDED if not find_spec(name)]",
        "NAME: str = 'fairscale'\ndef f(): return __import__(f'{NAME}.nn')",
        "from importlib import import_module as load; load('fairscale.nn')",
        "LazyLoader('nn', globals(), 'fairscale.nn')",
        "config = {'_target_': 'fairscale.optim.OSS'}",
        "config = dict(class_path='fairscale.optim.OSS')",
        "OPTIMIZER = 'fairscale.optim.OSS'",
        "type(model).__module__.startswith('fairscale.')",
        "is_sharded = 'fairscale' in str(type(model))",
        "package = kind.__module__.split('.')[0]; package in ('apex', 'fairscale')",
    ],
)
def test_dynamic_imports_are_pointed_out(rewrite, code):
    status, output = rewrite({"code.py": BEFORE + code.encode()})
    assert status == 1 and "code.py:2: " in output
    assert Path("code.py").read_bytes() == AFTER + code.encode()


@pytest.mark.parametrize(
    ("files", "argument", "hidden"),
    [
        (["train.py", "compat.py"], "train.py", True),
        (["train.py", "compat/__init__.py"], ".", True),
        (["scripts/train.py", "compat.py"], ".", True),
        (["library/model.py", "library/__init__.py", "compat.py"], "library", True),
        (["library/main.py", "library/__init__.py", "library/compat.py"], ".", True),
        (["library/model.py", "library/__init__.py", "library/compat.py"], ".", False),
        (["train.py", "tools/compat.py"], ".", False),
    ],
)
def test_a_module_that_would_hide_the_package(rewrite, files, argument, hidden):
    rest = b"if __name__ == '__main__': pass\n" if "main" in files[0] else b""
    status, output = rewrite({**dict.fromkeys(files, ""), files[0]: BEFORE + rest}, argument)
    assert (status, f"{files[-1]} would hide" in output) == (hidden, hidden)
    assert Path(files[0]).read_bytes() == (BEFORE if hidden else AFTER) + rest


def test_which_files_are_searched(rewrite):
    searched = ["a/b/c.py", "types.pyi", "bin/train", os.fsdecode(b"caf\xe9.py")]
    left = ["notes.md", ".git/hook.py", "env/lib/x.py", "x/site-packages/y.py"]
    header = b"#!/usr/bin/env python3\n"
    os.mkfifo("pipe.py")
    os.symlink(".", "loop")
    os.symlink("nowhere", "dangling.py")
    assert rewrite({**dict.fromkeys([*searched, *left], header + BEFORE), "env/pyvenv.cfg": ""})[0] == 0
    assert [name for name in (*searched, *left) if Path(name).read_bytes() == header + AFTER] == searched
    assert rewrite({}, "env", "env/lib/x.py") == (0, "rewrote env/lib/x.py\nRewrote 1 file.\n")


def test_links_and_modes_stay(rewrite):
    rewrite(dict.fromkeys(["code/real.py", "code/locked.py", "outside.py"], BEFORE), ".", "--check")
    os.symlink("real.py", "code/link.py")
    os.symlink("../outside.py", "code/far.py")
    os.link("code/real.py", "code/twin.py")
    os.chmod("code/real.py", 0o750)
    os.chmod("code/locked.py", 0o444)
    status, output = rewrite({}, "code")
    assert status == 1 and "code/locked.py:1: It is read-only" in output and "code/far.py:1: It links to" in output
    assert Path("code/link.py").is_symlink() and os.path.samefile("code/real.py", "code/twin.py")
    assert os.stat("code/real.py").st_mode & 0o777 == 0o750
    assert [Path(name).read_bytes() for name in ("code/real.py", "code/locked.py", "outside.py")] == [AFTER] + [
        BEFORE
    ] * 2


def test_it_does_not_import_torch():
    code = "import sys; from compat.migrate import audit, imports, prove; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
