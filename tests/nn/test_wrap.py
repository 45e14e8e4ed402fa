"""wrap, auto_wrap and their policies."""

import functools
import importlib

import pytest
from torch import nn

import compat.nn
from compat.fair_dev.testing.testing import DummyProcessGroup
from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn import auto_wrap, config_auto_wrap_policy, default_auto_wrap_policy, enable_wrap, wrap
from compat.nn.data_parallel import auto_wrap_bn

ALONE = DummyProcessGroup(0, 1)


class Marked(nn.Module):
    def __init__(self, module, **arguments):
        super().__init__()
        self.inner, self.arguments = module, arguments


def model():
    pair = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return nn.Sequential(nn.Linear(2, 2), pair, nn.ModuleList([nn.Linear(9, 9)]), nn.MultiheadAttention(8, 2))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_num_params": 1},
        {"min_num_params": 30},
        {"min_num_params": 100},
        {"min_num_params": 90, "skip_params_check_for_root": True, "force_leaf_modules": set()},
        {"min_num_params": 30, "exclude_wrap_modules": {nn.Linear}},
    ],
)
def test_auto_wrap_chooses_the_modules_that_fairscale_chooses(options):
    def wrapped_by(library):
        with library.enable_wrap(functools.partial(library.default_auto_wrap_policy, **options), wrapper_cls=Marked):
            return repr(library.auto_wrap(model()))

    assert wrapped_by(compat.nn) == wrapped_by(importlib.import_module("fairscale.nn"))


def test_nothing_is_wrapped_outside_the_context():
    plain = model()
    with pytest.raises(KeyError), enable_wrap(wrapper_cls=Marked):
        raise KeyError
    assert wrap(plain) is plain and auto_wrap(plain, lambda **_: True) is plain


def test_arguments_come_from_the_call_then_the_module_then_the_context():
    layer = nn.Linear(1, 1)
    layer.wrapper_config = {"b": "module", "c": "module"}
    with enable_wrap(config_auto_wrap_policy, wrapper_cls=Marked, a="context", b="context", c="context"):
        assert wrap(layer, c="call").arguments == {"a": "context", "b": "module", "c": "call"}
        assert [type(child) for child in auto_wrap(nn.Sequential(nn.Linear(1, 1), layer))] == [nn.Linear, Marked]


def test_a_factory_and_a_policy_without_module_is_root():
    def policy(module, recurse, unwrapped_params):
        return default_auto_wrap_policy(module, recurse, unwrapped_params, min_num_params=30)

    with enable_wrap(policy, wrapper_cls=functools.partial(FSDP, process_group=ALONE)):
        assert isinstance(auto_wrap(model())[1], FSDP)


def test_mistakes():
    with pytest.raises(TypeError, match="wrapper_cls"), enable_wrap():
        pass
    with enable_wrap(wrapper_cls=Marked):
        with pytest.raises(NotImplementedError, match="nested"), enable_wrap(wrapper_cls=Marked):
            pass
        with pytest.raises(AssertionError, match="0 is wrapped"):
            auto_wrap(nn.Sequential(wrap(nn.Linear(1, 1))))


def test_auto_wrap_bn_can_mark_now_and_wrap_later():
    marked = auto_wrap_bn(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), process_group=ALONE, wrap_it=False)
    assert isinstance(marked[1], nn.BatchNorm1d)
    with pytest.raises(AssertionError, match="wrapper_config already"):
        auto_wrap_bn(marked)
    with enable_wrap(config_auto_wrap_policy, wrapper_cls=FSDP, mixed_precision=True):
        linear, norm = auto_wrap(marked)
    assert isinstance(linear, nn.Linear)
    assert (norm.mixed_precision, norm.flatten_parameters, norm.reshard_after_forward) == (False, False, False)
