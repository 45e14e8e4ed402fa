"""The command for a machine with one GPU, as far as it runs without one."""

import pytest

from tests.accelerator import build, one_device, simulation


@pytest.mark.slow
@pytest.mark.skipif(not build.has_compiler(), reason="the simulated accelerator needs a C++ compiler")
def test_its_programs_pass_on_the_simulated_accelerator():
    build.built_extension()
    assert one_device.check(simulation.DEVICE_TYPE) == []
