"""The private names of torch that compat relies on still exist, and the rest uses them only through `compat/_torch`.

The names are read from compat's source, so no list can fall behind it.
"""

import ast
import functools
import importlib
import inspect
import pickletools
import pkgutil
import re
import zipfile
from pathlib import Path

import pytest
import torch

import compat
from compat.checkpoint import save

PACKAGE, TORCH = Path(compat.__file__).parent, Path(torch.__file__).parent
FENCED = sorted(PACKAGE.glob("_torch/*.py"))
SHIMS = sorted(
    path for part in ("nn/**/*", "optim/*", "internal/*", "_collectives") for path in PACKAGE.glob(f"{part}.py")
)
CHECKPOINT = sorted(PACKAGE.glob("checkpoint/**/*.py"))

# Where in torch the attributes that a module of `compat/_torch` uses are defined. Any other module may use all of it.
HOMES = {
    "autograd.py": ["_tensor.py"],
    "tensors.py": ["_tensor.py", "nn/parameter.py"],
    "dtensor.py": ["distributed/tensor/**/*.py"],
    "fsdp1.py": ["distributed/fsdp/*.py"],
    "distributed.py": ["distributed/fsdp/**/*.py", "distributed/_composable/*.py", "nn/parallel/*.py"],
    "optim.py": ["optim/optimizer.py", "distributed/optim/zero_redundancy_optimizer.py", "amp/grad_scaler.py"],
    "modules.py": [
        "nn/modules/module.py",
        "_dynamo/eval_frame.py",
        "distributed/fsdp/*.py",
        "distributed/algorithms/_checkpoint/*.py",
    ],
}
# Not torch's: named tuples have the first three, and the shims put the others on parameters and layers.
OF_OTHERS = {"_fields", "_replace", "_asdict", "_is_sharded", "_orig_size", "_shard_count"}
OF_OTHERS |= {"_statistics_are_paused"}
OF_OTHERS |= {"_strip_protocol", "_fs_token", "_intrans"}  # fsspec's
OF_OTHERS |= {"_from_config", "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"}  # transformers'


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@functools.cache
def all_nodes(source):
    return list(ast.walk(ast.parse(source)))


def nodes_of(source, *kinds):
    return [node for node in all_nodes(source) if isinstance(node, kinds)]


def is_on(attribute, receiver):
    return ast.unparse(attribute.value) == receiver


def defined_names(source):
    """Those of functions, classes and variables, and the attributes that classes give their own instances."""
    names = {node.name for node in nodes_of(source, ast.FunctionDef, ast.ClassDef)}
    names |= {node.id for node in nodes_of(source, ast.Name) if isinstance(node.ctx, ast.Store)}
    stores = (node for node in nodes_of(source, ast.Attribute) if isinstance(node.ctx, ast.Store))
    return names | {node.attr for node in stores if is_on(node, "self")}


def read_names(source):
    reads = (node for node in nodes_of(source, ast.Attribute) if isinstance(node.ctx, ast.Load))
    return {node.attr for node in reads if not is_on(node, "super()")}


def whole_strings(source):
    """The string literals, without those that are only the start or the end of a name."""
    calls = [node for node in nodes_of(source, ast.Call) if ast.unparse(node.func).endswith(("startswith", "endswith"))]
    holders = [*calls, *nodes_of(source, ast.JoinedStr, ast.BinOp)]
    pieces = {node for holder in holders for node in ast.iter_child_nodes(holder)}
    return {node.value for node in nodes_of(source, ast.Constant) if isinstance(node.value, str) and node not in pieces}


def private_paths(source):
    """Dotted paths from `torch` with a private part: spelled out, imported, or in a string."""
    paths = {ast.unparse(node) for node in nodes_of(source, ast.Attribute)}
    paths |= {alias.name for node in nodes_of(source, ast.Import) for alias in node.names}
    paths |= {f"{node.module}.{alias.name}" for node in nodes_of(source, ast.ImportFrom) for alias in node.names}
    paths |= whole_strings(source)
    return {path for path in paths if re.fullmatch(r"torch(\.\w+)+", path) and any(map(is_private, path.split(".")))}


def private_attributes(source):
    """Private names on any other object, also in strings, and the private members of classes."""
    paths = private_paths(source)
    names = {node.attr for node in nodes_of(source, ast.Attribute) if ast.unparse(node) not in paths}
    names |= whole_strings(source)
    for member in (member for node in nodes_of(source, ast.ClassDef) for member in node.body):
        if isinstance(member, ast.FunctionDef):
            names.add(member.name)
        elif isinstance(member, ast.Assign):
            names.add(ast.unparse(member.targets[0]))
    return set(filter(is_private, names))


@functools.cache
def names_that_compat_reads():
    return set().union(*(read_names(path.read_text()) for path in (*FENCED, *SHIMS)))


@functools.cache
def names_in_torch(pattern):
    paths = list(TORCH.glob(pattern))
    assert paths, f"torch has no {pattern}"
    return {name for path in paths for name in re.findall(r"\b_[A-Za-z]\w*", path.read_text(encoding="utf-8"))}


def resolves(path):
    try:
        pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    return True


def missing_from_torch(source, file_name):
    patterns = HOMES.get(file_name) or [pattern for home in HOMES.values() for pattern in home]
    existing = {*dir(torch.Tensor), *dir(torch.UntypedStorage)}.union(*map(names_in_torch, patterns))
    own = defined_names(source) & names_that_compat_reads()  # what compat defines and never reads is for torch to call
    gone = {path for path in private_paths(source) if not resolves(path)}
    return sorted(gone | (private_attributes(source) - own - existing))


@pytest.mark.parametrize("path", FENCED, ids=lambda path: path.name)
def test_each_private_name_still_exists(path):
    assert missing_from_torch(path.read_text(), path.name) == []


@pytest.mark.parametrize(
    ("file_name", "name"),
    [
        ("autograd.py", "_current_graph_task_id"),  # called
        ("autograd.py", "_backward_hooks"),  # read
        ("optim.py", "_sync_params"),  # overridden
        ("optim.py", "_default_device"),  # set
        ("dtensor.py", "_st_info"),  # in a string
    ],
)
def test_the_check_sees_a_name_that_is_gone(file_name, name):
    source = (PACKAGE / "_torch" / file_name).read_text().replace(name, f"{name}_gone")
    assert [path.rpartition(".")[2] for path in missing_from_torch(source, file_name)] == [f"{name}_gone"]


def shim_classes():
    for path in SHIMS:
        module = importlib.import_module(
            ".".join(("compat", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__")
        )
        yield from (
            item for item in vars(module).values() if inspect.isclass(item) and item.__module__ == module.__name__
        )


def overrides(cls):
    """Each private method that one of compat's classes puts in the place of torch's: its class, ours and torch's."""
    of_torch = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "torch"]
    for base in (base for base in cls.__mro__ if base.__module__.startswith("compat.")):
        for name in [name for name in vars(base) if is_private(name) and inspect.isfunction(getattr(base, name))]:
            if theirs := next((getattr(other, name) for other in of_torch if hasattr(other, name)), None):
                yield base, getattr(base, name), theirs


def test_overrides_are_fenced_and_take_what_torch_passes():
    found = {override for cls in shim_classes() for override in overrides(cls)}
    assert len(found) > 8
    for base, ours, theirs in found:
        assert base.__module__.startswith("compat._torch."), f"{ours} overrides a private name of torch"
        inspect.signature(ours).bind(*dict.fromkeys(["self", *inspect.signature(theirs).parameters]))


def unfenced_names(source):
    return sorted(
        private_paths(source) | (private_attributes(source) - defined_names(source) - names_that_shims_define())
    )


@functools.cache
def names_that_shims_define():
    """The private names that one shim may use of another. One that a module, tensor or optimizer has is torch's."""
    layer = torch.nn.Linear(1, 1)
    of_torch = {*dir(layer), *dir(layer.weight), *dir(torch.optim.SGD(layer.parameters()))}
    of_torch |= names_in_torch("distributed/optim/zero_redundancy_optimizer.py")
    return OF_OTHERS | (set().union(*(defined_names(path.read_text()) for path in (*FENCED, *SHIMS))) - of_torch)


def test_the_shims_use_no_private_name_of_torch():
    found = {str(path.relative_to(PACKAGE)): unfenced_names(path.read_text()) for path in SHIMS}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch._foreach_zero_(gradients)",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "module._parameters.clear()",
        "getattr(state, '_metadata', None)",
        "self._sync_param_groups(one, other)",
    ],
)
def test_the_check_sees_a_private_name_in_a_shim(source):
    assert unfenced_names(source)


def called_names(source):
    """The private names that code uses. Other strings in `checkpoint` are what files hold, which no release changes."""
    lookups = [
        node for node in nodes_of(source, ast.Call) if ast.unparse(node.func) in ("getattr", "hasattr", "setattr")
    ]
    looked_up = {node.args[1].value for node in lookups if isinstance(node.args[1], ast.Constant)}
    attributes = {node.attr for node in nodes_of(source, ast.Attribute) if not is_on(node, "self")}
    paths = private_paths(source) - whole_strings(source)
    return paths | set(filter(is_private, looked_up | attributes))


def test_the_checkpoint_code_uses_no_private_name_of_torch():
    layer = torch.nn.Linear(1, 1)
    of_torch = {*dir(layer), *dir(layer.weight), *dir(layer.state_dict()), *dir(torch.optim.SGD(layer.parameters()))}
    own = OF_OTHERS | (set().union(*(defined_names(path.read_text()) for path in CHECKPOINT)) - of_torch)
    found = {str(path.relative_to(PACKAGE)): called_names(path.read_text()) - own for path in CHECKPOINT}
    assert {path: names for path, names in found.items() if names} == {}
    for source in ("state._metadata = {}", "getattr(state, '_metadata', None)", "from torch._utils import rebuild"):
        assert called_names(source) - own


def test_the_private_names_that_outputs_hold_still_exist(tmp_path):
    """torch looks them up when it opens an output."""
    model = torch.nn.Linear(2, 2)
    model.register_buffer("codes", torch.zeros(2, dtype=torch.uint16))
    save(tmp_path / "last.pt", model)
    save(tmp_path / "last", model)
    with zipfile.ZipFile(tmp_path / "last.pt") as archive:
        pickles = [archive.read(archive.namelist()[0]), (tmp_path / "last/.metadata").read_bytes()]
    named = [argument for data in pickles for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"]
    private = {name.replace(" ", ":") for name in named if re.match(r"torch.*[. ]_", name)}
    assert len(private) >= 5 and [name for name in private if not resolves(name)] == []
