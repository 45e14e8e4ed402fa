"""What the rewriter points out in the files that it does not rewrite."""

import codecs
import json

import pytest


def places(output):
    return [line.split(" ")[0] for line in output.splitlines()[:-1]]


def notebook(*cells, **options):
    return json.dumps({"cells": list(cells), "nbformat": 4}, **options)


def code(*source, **rest):
    return {"cell_type": "code", "source": list(source), **rest}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("requirements.txt", "torch\nfairscale  # sharding\nfairscale-compat\n# fairscale\nfairscale_extras"),
        ("dev-requirements.in", "torch\r\nFairScale[all] >= 0.4 ; os_name == 'posix'\r\n"),
        ("requirements/extra.txt", "torch\ngit+https://example.org/owner/fairscale.git@main"),
        ("requirements-windows.txt", "torch\nfairscale==0.4.4\n".encode("utf-16")),
        ("pyproject.toml", 'description = "Built on fairscale"\ndependencies = ["torch", "fairscale>0.3"]'),
        ("setup.cfg", "install_requires =\n    fairscale\n"),
        ("setup.py", "setup(\n  install_requires=['fairscale'])"),
        ("hubconf.py", '"""Models for fairscale."""\ndependencies = ["torch", "fairscale"]'),
        ("train.py", '# /// script\r\n# dependencies = ["fairscale"]\r\n# # for fairscale\r\n# ///\r\n# fairscale'),
        ("environment.yml", "dependencies:\n  - fairscale=0.4.13"),
        ("pyproject.toml", '[tool.poetry.dependencies]\nfairscale = "^0.4"\n[tool.isort]\nknown = ["fairscale"]'),
        ("pyproject.toml", '[tool.poetry.dependencies]\n[tool.poetry.dependencies.fairscale]\nversion = "0.4"'),
        ("pyproject.toml", '[project.optional-dependencies]\nsharded = ["fairscale"]'),
        ("pyproject.toml", "dependencies = [  # pinned\r\n  'fairscale==0.4.6',\r\n]\r\nkeywords = ['fairscale']"),
        ("Pipfile", '[packages]\nfairscale = "*"'),
        ("setup.cfg", "[options.extras_require]\nsharded = fairscale>=0.4"),
        ("setup.cfg", "[options]\ninstall_requires = torch; fairscale"),
        ("tox.ini", "deps =\n    gpu: fairscale\n[isort]\nknown_third_party =\n    fairscale"),
        ("setup.py", 'NEEDED = """\nfairscale\n"""\nsetup(install_requires=NEEDED.split(), keywords=["fairscale"])'),
        ("setup.py", 'setup(extras_require={"fairscale":\n ["fairscale>=0.3"]})'),
        ("recipe/meta.yaml", "requirements:\n  run: [fairscale, torch]"),
        ("recipe/meta.yaml", "outputs:\n  - requirements: [fairscale]"),
        ("gpu.yaml", "dependencies:\n  - fairscale"),
        ("reqs-gpu.txt", "torch\nhttps://example.org/owner/fairscale/tarball/df7db85"),
        ("constraints.txt", "torch\nwheels/fairscale-0.4.4-py3-none-any.whl"),
        ("conf/optim.yaml", "name: sharded\n_target_: fairscale.optim.OSS\n# _target_: fairscale.optim.Adam"),
        ("config.json", '{"library": "fairscale",\n"optimizer": "fairscale.optim.OSS"}'),
        ("ops.pyx", "import fairscale_extras\nimport os, numpy as np, fairscale"),
        ("train.ipynb", '{"source": [\n "from fairscale.nn import wrap\\n"]}'),
    ],
)
def test_requirements_and_imports_are_pointed_out(rewrite, name, content):
    status, output = rewrite({name: content})
    assert (status, places(output)) == (1, [f"{name}:2:"])


INSTALLS = [
    ("Dockerfile", "FROM python\nRUN pip install fairscale==0.4.6\n"),
    ("docker/Dockerfile.gpu", "RUN pip3 install --no-cache-dir \\\n  FairScale \\\n  torch"),
    ("Containerfile", "WORKDIR /\nRUN git clone https://example.org/owner/fairscale.git"),
    (".github/workflows/test.yml", "- run: >\n    pip install 'fairscale>=0.4'"),
    ("Jenkinsfile", "// pip install fairscale\nsh 'uv pip install fairscale[all]'"),
    ("Makefile", "setup:\n\t$(PIP) install -U fairscale"),
    ("scripts/setup", "#!/usr/bin/env bash\npoetry add fairscale@^0.4"),
    ("install.sh", "set -e\nfor name in torch fairscale; do\n pip install $name\ndone"),
    ("job.sbatch", "#SBATCH -N 1\npip install wheels/fairscale-0.4.4-py3-none-any.whl"),
    ("install.bat", "REM pip install fairscale\npip.exe install fairscale"),
    ("tox.ini", "[testenv]\ncommands = pip install fairscale"),
    ("demo.ipynb", '{"cells": [{"cell_type": "code",\n"source": "import os\\n%pip install -q fairscale"}]}'),
]


@pytest.mark.parametrize(("name", "content"), INSTALLS)
def test_commands_that_install_fairscale_are_pointed_out(rewrite, name, content):
    for data in (content.encode(), content.replace("\n", "\r\n").encode()):
        status, output = rewrite({name: data})
        assert (status, places(output)) == (1, [f"{name}:2:"]) and "Install fairscale-compat" in output
    assert rewrite({name: content.replace("fairscale", "fairscale-compat").replace("FairScale", "torch")})[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("Dockerfile", "RUN pip install \\\n  torch \\\n  # sharding\n\n  fairscale", 5),
        ("install.ps1", "# é\r\npip install fairscale\r\n".encode("utf-16"), 2),
        ("demo.ipynb", codecs.BOM_UTF8 + notebook(code("# 日本語\n", "!pip install fairscale"), indent=1).encode(), 7),
        ("demo.ipynb", notebook(code("import torch\n", "!pip install fairscale\n")), 1),
        ("demo.ipynb", notebook(code("import fairscale", metadata={"": 1})), 1),
        ("demo.ipynb", '<<<<<<< HEAD\n{"source": ["import fairscale"]}', 1),
        ("check.sh", 'pip install torch\npython -c "import fairscale"', 2),
        ("app.py", 'import os\nos.system("pip install fairscale")', 2),
        ("app.py", 'subprocess.run([sys.executable, "-m", "pip", "install",\n "fairscale"])', 2),
        ("noxfile.py", 'session.install("torch", "fairscale")', 1),
    ],
)
def test_the_line_is_found_in_files_as_people_keep_them(rewrite, name, content, line):
    status, output = rewrite({name: content})
    assert (status, places(output)) == (1, [f"{name}:{line}:"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pyproject.toml", '[tool.isort]\nknown_third_party = [\n    "fairscale", "torch",\n]\n'),
        ("pyproject.toml", '[project]\ndependencies = [\n"torch"]\nkeywords = ["fairscale"]'),
        (
            "pyproject.toml",
            '[[tool.mypy.overrides]]\nmodule = ["fairscale"]\n[tool.ruff.lint.isort]\nx = ["fairscale"]',
        ),
        ("setup.cfg", "[options]\ninstall_requires =\n  torch\n[isort]\nknown_third_party =\n  fairscale\n  torch"),
        ("setup.py", 'extras["fairscale"] = ["fairscale-compat"]\nsetup(keywords=["fairscale"], name="fairscale")'),
        ("install.sh", "# pip install fairscale\npip install fairscale_extras fairscale-compat  # fairscale"),
        ("install.sh", "pip uninstall -y fairscale  # compat: ignore"),
        ("demo.ipynb", notebook({"cell_type": "markdown", "source": ["pip install fairscale\n", "import fairscale"]})),
        ("demo.ipynb", notebook(code("# !pip install fairscale", outputs=[{"text": ["pip install fairscale"]}]))),
        ("app.py", 'raise ImportError("Run pip install fairscale")'),
        (".tox/py/install.sh", "pip install fairscale"),
        (".github/scripts/release.py", "import fairscale"),
    ],
)
def test_other_mentions_are_no_findings(rewrite, name, content):
    assert rewrite({name: content}, ".", "--check") == (0, "Would rewrite 0 files.\n")
