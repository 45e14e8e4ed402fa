"""What `audit` lists, and what it passes over. A line that ends in `# !` has to be listed, and no other."""

import json
import textwrap
from pathlib import Path

import pytest

from compat._tables.members import MEMBERS
from compat._tables.names import EXPORTS, OLD_PATHS, SHIMS
from compat._tables.replacements import REPLACEMENTS
from compat.migrate.cli import main


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    """Audits the given files in an empty folder, and returns the findings."""
    monkeypatch.chdir(tmp_path)

    def run(files):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(textwrap.dedent(content))
        status = main(["audit", ".", "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == int(bool(report["findings"])) == int(not report["ok"])
        return report["findings"]

    return run


def marked_places(files):
    places = set()
    for name, content in files.items():
        places |= {(name, number) for number, line in enumerate(content.split("\n"), 1) if line.endswith("# !")}
    return places


IMPORTS = """
    import @@  # !
    import @@.nn.model_parallel.initialize as mpu  # !
    from @@.nn import (
        checkpoint_wrapper,  # !
        wrap as shard,  # !
    )
    from @@.nn.pipe import *  # !
    def build(layers):
        from @@ import optim  # !
        mpu.initialize_model_parallel(2)  # !
        model = Pipe(checkpoint_wrapper(layers))  # !
        return optim.OSS, @@.optim.grad_scaler.GradScaler  # !
    if @@.__version__ >= "0.4":  # !
        importlib.import_module("@@.nn.wrap")  # !
"""

WRAPPERS = """
    import torch
    from torch.nn.parallel import DistributedDataParallel
    from @@.nn import FullyShardedDataParallel as FSDP  # !
    from @@.optim import OSS  # !

    class Sharded(FSDP):
        def describe(self):
            return self.world_size  # !

    class Trainer:
        def __init__(self, net, args):
            self.model = Sharded(net).to(args.device) if args.shard else net
            self.critic = DistributedDataParallel(net)
            self.optimizer: OSS = make(args.clip_grad_norm, args.world_size)

        def step(self, other):
            self.model.module  # !
            self.critic.module
            with self.critic.no_sync():
                torch.nn.utils.clip_grad_norm_(self.critic.parameters(), 1.0)
            with other.no_sync():  # !
                other.module
            if hasattr(self.optimizer, "clip_grad_norm"):  # !
                self.optimizer.consolidate_state_dict()  # !
"""

WITHOUT_IMPORTS = """
    def save(model, optimizer, args):
        model.local_state_dict()  # !
        (model
            .gather_full_optim_state_dict(optimizer))  # !
        optimizer.consolidate_state_dict(recipient_rank=0)  # !
        optimizer.clip_grad_norm(args.clip, 2)  # !
        model.clip_grad_norm_(args.max_param_norm)  # !
        with model.summon_full_params(recurse=False):  # !
            return [p for p in model.parameters() if getattr(p, "_is_sharded", False)]  # !
"""

LOOKED_FOR = """
    def clip(model, opt, args, cfg):
        if hasattr(opt, "clip_grad_norm") or hasattr(model, "clip_grad_norm_"):  # !
            bound = functools.partial(opt.clip_grad_norm, 1.0)  # !
        method = getattr(model, "clip_grad_norm_", None)  # !
        other = model.optimizer.clip_grad_norm  # !
        other(getattr(args, "clip_grad_norm", 0))
        if hasattr(cfg, "clip_grad_norm") and cfg.clip_grad_norm > 0 and args.sync_buffers:
            partial(scale, args.clip_grad_norm)
        limit = getattr(model.config, "clip_grad_norm", None)
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        hasattr(opt, "consolidate_state_dict"), gather(all_ranks=True)
        return opt.state_dict(all_ranks=True)  # !
"""

RECOGNISED = """
    def describe(model, optimizer, name, args):
        kind = model.__class__.__name__
        type(optimizer).__name__ == "OSS"  # !
        kind in ("DistributedDataParallel", "ShardedDataParallel")  # !
        "FullyShardedDataParallel" in str(type(model))  # !
        args.storage == "OSS"
        "flat_param" in name or name.endswith(".flat_param_0")  # !
        name.replace("_fsdp_wrapped_module.", "")  # !
        print("no flat_param is left", args["flat_params"], "my_flat_param")
"""

ACROSS_FILES = {
    "lib/build.py": """
        from @@.nn import FullyShardedDataParallel as FSDP  # !
        def shard(net):
            return FSDP(net)
        def replicate(net):
            return torch.nn.parallel.DistributedDataParallel(net)
    """,
    "lib/__init__.py": "from .build import replicate, shard",
    "loop.py": """
        import lib
        model, critic = None, None
        model = lib.shard(net)
        model.module.generate()  # !
        lib.replicate(net).module
    """,
    "engine.py": "def accumulate(model, accelerator):\n model.no_sync()  # !\n accelerator.no_sync(model)",
}

NAMESAKES = '''
    """This was on fairscale once: from fairscale.nn import wrap."""
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import enable_wrap, wrap
    from torch.nn.utils import clip_grad_norm_
    from . import utils

    def train(model, optimizer, accelerator, args):  # model.local_state_dict()
        with model.no_sync(), FSDP.summon_full_params(model), model.summon_full_params(model):
            model.clip_grad_norm_(args.clip_grad_norm)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            utils.clip_grad_norm(weights, 1.0)
        optimizer.consolidate_state_dict(to=0)
        optimizer.consolidate_state_dict()
        print("fairscale is gone", model.module, torch.__version__ > "2")
'''

TOOLS = """
    import compat
    import compat.testing
    from compat import checkpoint
    from compat.checkpoint import load
    compat.checkpoint.save("last", model)
    print(compat.__version__)
"""


@pytest.mark.parametrize("package", ["fairscale", "compat"])
@pytest.mark.parametrize(
    "files",
    [
        {"train.py": IMPORTS},
        {"train.py": WRAPPERS},
        {
            "train.py": "from @@.nn import FullyShardedDataParallel  # !",
            "save.py": WITHOUT_IMPORTS,
            "new.py": NAMESAKES,
        },
        {"conf.yaml": "optimizer:\n  _target_: @@.optim.OSS  # !", "job.sh": "python -c 'from @@ import nn'  # !"},
        {"train.py": "import @@.nn  # compat: ignore\nmodel.local_state_dict()  # compat: ignore"},
        ACROSS_FILES,
        {"a.py": "NAME = '@@.optim.OSS'  # !\nget_class(name='@@.nn.Pipe')  # !\ngetLogger('@@.nn')\nopen('@@.txt')"},
        {"a.gin": "opt = %@@.optim.OSS  # !", "b.json": '["a #", "@@.optim.OSS"]  # !'},
        {"train.py": "from @@.nn import ShardedDataParallel  # !", "ema.py": "def f(self): self.sync_buffers = True"},
    ],
    ids=["imports", "wrappers", "other files", "texts", "ignored", "built elsewhere", "strings", "configs", "setting"],
)
def test_under_either_name(audit, files, package):
    findings = audit({name: content.replace("@@", package) for name, content in files.items()})
    assert {(finding["file"], finding["line"]) for finding in findings} == marked_places(files)


@pytest.mark.parametrize(
    "files",
    [
        {"save.py": WITHOUT_IMPORTS},
        {"clip.py": LOOKED_FOR},
        {"names.py": RECOGNISED},
        {"new.py": NAMESAKES, "a.py": "'_fsdp_wrapped_module' in name", "b.py": "class OSS: x.__name__ == 'OSS'"},
        {"engine.py": "model.no_sync(), model.module", "vocab.json": '{"fairscale": 7}'},
        {"new.py": NAMESAKES, "clip.py": "model.clip_grad_norm_(1.0)"},
        {"new.py": TOOLS, "requirements.txt": "torch\nfairscale-compat"},
        {"new.py": "import torch", "requirements.txt": "torch\nfairscale-compat  # !"},
        {"new.py": f"{TOOLS}    from compat.optim import OSS  # !", "requirements.txt": "fairscale_compat  # !"},
        {
            "setup.py": "setup(install_requires=[\n'fairscale>=0.4'])  # !",
            "Dockerfile": "RUN pip install fairscale  # !",
        },
        {"run.sh": "torchrun -m compat.run train.py  # !", "a.py": "find_spec('fairscale')  # !\nfind_spec('compat')"},
        {"train.py": "from compat.optim import OSS\nOSS(p).refresh", "compat/__init__.py": "", "compat/optim.py": ""},
        {"tests/a.py": "from compat.utils import to_text\nfrom .compat import nn\nimport tensorflow.compat.nn"},
        {"a.py": "class Saver:\n def local_state_dict(self): ...", "b.py": "saver.local_state_dict()"},
        {"a.py": "test.run(FIXTURES / 'fairscale')\nos.system('pip install %s' % 'fairscale')  # !"},
        {"a.py": "p._is_sharded = True", "b.py": "hasattr(p, '_is_sharded')"},
        {"old.py": "import fairscale; print 'old'  # !", "older.py": "import compat; print 'older'"},
        {"a.ipynb": json.dumps({"cells": [{"cell_type": "markdown", "source": ["model.local_state_dict()"]}]})},
    ],
)
def test_only_what_stands_in_the_way(audit, files):
    assert {(finding["file"], finding["line"]) for finding in audit(files)} == marked_places(files)


def test_a_notebook(audit):
    cell = {"cell_type": "code", "source": ["from compat.optim import OSS\n", "model.local_state_dict()"]}
    findings = audit({"a.ipynb": json.dumps({"cells": [cell]}, indent=1)})
    assert [(finding["line"], finding["name"]) for finding in findings] == [
        (6, "compat.optim.OSS"),
        (7, "local_state_dict"),
    ]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("from fairscale.optim import OSS", "ZeroRedundancyOptimizer"),
        ("from compat.nn import FullyShardedDataParallel", "fully_shard"),
        ("from fairscale.nn.misc.checkpoint_activations import checkpoint_wrapper", "torch.utils.checkpoint"),
        ("from fairscale.nn.pipe.skip import skippable", "tuples"),
        ("from fairscale.nn.misc import OffloadModel", "CPUOffloadPolicy"),
        ("from fairscale.optim import Adam", "AdamW"),
        ("model.gather_full_optim_state_dict(optimizer)", "get_optimizer_state_dict"),
    ],
)
def test_the_advice_is_that_of_the_name(audit, code, words):
    [finding] = audit({"train.py": code})
    assert finding["name"].rpartition(".")[2] in code and words in finding["advice"]


def test_every_name_is_listed_with_something_of_torchs(audit):
    paths = [*OLD_PATHS, *REPLACEMENTS]
    for table in (SHIMS, EXPORTS):
        for module, names in table.items():
            paths += [module, *(f"{module}.{name}" for name in names)]
    for package in ("fairscale", "compat"):
        known = [path for path in paths if path != "version" or package == "fairscale"]
        findings = audit({"all.py": "\n".join(f"import {package}.{path}" for path in known)})
        assert len(findings) == len(known)
        assert [finding for finding in findings if "torch" not in finding["advice"]] == []
    assert all("torch" in member.successor.replacement for member in MEMBERS.values())


def test_a_saved_report_is_no_finding(audit):
    findings = audit({"train.py": "from fairscale.optim import OSS"})
    assert audit({"train.py": "", "report.json": json.dumps({"ok": False, "findings": findings})}) == []


def test_a_missing_path_is_refused_in_json_too(tmp_path, capsys):
    assert main(["audit", str(tmp_path), str(tmp_path / "nosuch"), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["type"], report["file"]) == (False, "MissingError", str(tmp_path / "nosuch"))


def test_the_report_is_text(tmp_path, capsys):
    (tmp_path / "a\x1b[31m.py").write_text("\nimport fairscale.optim.oss")
    assert main(["audit", str(tmp_path)]) == 1
    finding, summary = capsys.readouterr().out.splitlines()
    assert (
        finding.startswith(rf"{tmp_path}/a\x1b[31m.py:2: fairscale.optim.oss: Use torch.")
        and summary == "1 finding in 1 file."
    )
