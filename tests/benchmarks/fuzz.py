"""Coverage-guided fuzzing of the readers: anything but a result or a refusal is a finding, and so is an InternalError.

    pip install atheris
    python -m tests.benchmarks.fuzz CORPUS_FOLDER -max_total_time=600

The first byte of an input picks what the rest is: a whole file, the pickle inside a sound zip, whose checksum would
otherwise stop nearly every change, or the `.metadata` of a dcp folder. The seeds are the project's fixtures.
"""

import io
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["compat"]):
    from compat.checkpoint import CheckpointError, InternalError
    from compat.checkpoint.commands.conversion import convert
    from compat.checkpoint.policy import limits

FIXTURES = Path(__file__).parents[1] / "fixtures"
LEGACY, OUTPUTS = FIXTURES / "legacy", FIXTURES / "outputs/0.5.0"
TARGETS = [  # a file, and whether only its pickle changes
    (LEGACY / "fsdp-0.4.6-frozen/input/local.rank0.pt", True),
    (LEGACY / "fsdp-0.4.6-frozen/input/meta.rank0.pt", True),
    (LEGACY / "fsdp-0.4.6-frozen/input/optim.rank0.pt", True),
    (LEGACY / "gathered-0.4.5-torch1.12.1/input/optimizer.pt", True),
    (LEGACY / "oss-0.1.4/input/optimizer.pt", True),
    (LEGACY / "lightning/input/last.ckpt", True),
    (LEGACY / "sharded-ddp-0.3.5/input/model.pt", False),
    (LEGACY / "oss-0.1.7-torch1.5.1/input/model.pt", False),
    (OUTPUTS / "sharded/model-00001-of-00003.safetensors", False),
    (OUTPUTS / "dcp/.metadata", False),
]


def with_pickle(original, data):
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name.endswith("data.pkl") else old.read(name))
    return out.getvalue()


def write_seeds(corpus):
    corpus.mkdir(exist_ok=True)
    for number, (file, only_pickle) in enumerate(TARGETS):
        data = file.read_bytes()
        if only_pickle:
            with zipfile.ZipFile(file) as archive:
                data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        (corpus / f"seed{number}").write_bytes(bytes([number]) + data)


def convert_one(data, scratch):
    number = data[0] % len(TARGETS) if data else 0
    file, only_pickle = TARGETS[number]
    source = scratch / str(number)
    (source / file.name).write_bytes(with_pickle(file, data[1:]) if only_pickle else data[1:])
    options = [{"format": "pt"}, {"format": "dcp"}, {"format": "safetensors"}, {"keep_layout": True}][len(data) % 4]
    try:
        convert(source, scratch / "output", overwrite=True, **options)
    except CheckpointError as error:
        assert not isinstance(error, InternalError) and "read back" not in error.cause, error


def main():
    write_seeds(Path(sys.argv[1]))
    limits.EXPANDED_TENSOR_BYTES = 2**20
    with tempfile.TemporaryDirectory() as scratch:
        for number, (file, _) in enumerate(TARGETS):
            shutil.copytree(file.parent, Path(scratch, str(number)))
        atheris.Setup(sys.argv, lambda data: convert_one(data, Path(scratch)))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
