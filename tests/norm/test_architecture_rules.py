"""Eviction hints and dependent launch, which the rules turn on for each architecture."""

import re

import pytest
import torch

from pytriton_ops import add_rms_norm
from pytriton_ops.runtime.launch import compile_variant
from tests.norm.compiled import DEVICES, assert_waits_before_it_touches_memory, machine_code, steps
from tests.norm.inputs import BF16, MANY_ROWS, random_inputs
from tests.support.accuracy import assert_same_bits
from tests.support.long import long_except

EVERYWHERE = tuple(range(80, 130))
ON = {"evict_first_on": EVERYWHERE, "dependent_launch_on": EVERYWHERE}
OFF = {"evict_first_on": (), "dependent_launch_on": ()}


@pytest.mark.parametrize("rows", long_except([5, MANY_ROWS], MANY_ROWS))
def test_they_change_no_bit_of_a_chain_of_norms(backend, rows, change_rules):
    """Each kernel reads what the one before it wrote, so a missing wait would show."""

    def chain():
        x, weight, dy = random_inputs(rows, 1088)
        y, stream = x.requires_grad_(), dy
        weight.requires_grad_()
        for _ in range(4):
            y, stream = add_rms_norm(y, stream, weight, backend=backend)
        return y, stream, *torch.autograd.grad((y, stream), (x, weight), (dy, dy))

    change_rules(**OFF)
    expected = chain()
    change_rules(**ON)
    for pair in zip(chain(), expected, strict=True):
        assert_same_bits(*pair)


def test_only_a_listed_architecture_that_has_dependent_launch_gets_it(backend, change_rules):
    change_rules(dependent_launch_on=(89, 100))
    dependent = {a: [step.dependent for step in steps(backend, a, 128, BF16)] for a in DEVICES}
    assert dependent[89] == [False] * 4
    assert dependent[90] == [False, False, False, True]
    assert dependent[100] == [True] * 4


@pytest.mark.parametrize("arch", long_except([90, 100], 90))
def test_a_dependent_launch_reads_nothing_before_its_wait(backend, arch, change_rules):
    change_rules(**ON)
    for step in steps(backend, arch, 4096, BF16, add=True):
        assert_waits_before_it_touches_memory(compile_variant(step.kernel, arch))


@pytest.mark.parametrize("arch", long_except([90, 100], 90))
def test_no_access_takes_half_of_a_descriptor(backend, arch, change_rules):
    """A descriptor is an even pair of registers. A hinted cp.async was compiled with an odd one."""
    change_rules(**ON)
    for step in steps(backend, arch, 4096, BF16, add=True):
        code = " ".join(machine_code(compile_variant(step.kernel, arch)))
        descriptors = {int(number) for number in re.findall(r"desc\[UR(\d+)\]", code)}
        assert descriptors and all(number % 2 == 0 for number in descriptors)


def test_only_what_is_read_once_is_marked_for_eviction(backend, change_rules):
    def marked(arch, hidden):
        kernels = [step.kernel for step in steps(backend, arch, hidden, BF16)]
        return [kernel.name for kernel in kernels if dict(kernel.constants).get("evict_first")]

    change_rules(evict_first_on=(90,))
    assert marked(90, 4096) == ["rms_norm_forward"]
    assert marked(90, 20000) == marked(100, 4096) == []
    # A cubin holds its PTX as text.
    assert b"evict_first" in compile_variant(steps(backend, 90, 4096, BF16)[0].kernel, 90).cubin
