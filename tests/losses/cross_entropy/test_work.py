"""What the kernels cost: counted on the simulator, and read from their machine code."""

import pytest
import torch

from pytriton_ops import cross_entropy
from tests.losses.cross_entropy.compiled import binaries
from tests.losses.cross_entropy.reference import inputs, step
from tests.losses.test_machine_code import assert_no_spills, load_batches
from tests.norm.compiled import (
    DEVICES,
    assert_waits_before_it_touches_memory,
    machine_code,
    resources,
)
from tests.support.device import record
from tests.support.long import long_except


@pytest.mark.parametrize("arch", long_except(DEVICES, 90))
def test_the_hungriest_variants_do_not_spill(backend, arch):
    """tests/long has all the others."""
    assert_no_spills(binaries(backend, arch))


@pytest.mark.parametrize("arch", long_except(DEVICES, 90))
@pytest.mark.parametrize("with_more", long_except([False, True], True))
def test_a_cap_and_the_entropy_do_not_spill(backend, arch, with_more):
    others = {"smoothing": with_more, "argmax": with_more}
    found = binaries(backend, arch, transformed=True, entropy=True, **others)
    assert_no_spills(found)
    assert not any("TANH" in line for binary in found for line in machine_code(binary))


@pytest.mark.simulator
def test_a_cap_and_the_entropy_cost_no_traffic(backend):
    logits, labels, _ = inputs(8, 65536, dtype=torch.bfloat16)
    options = {"softcap": 30.0, "logit_scale": 0.5, "return_entropy": True, "backend": backend}
    with record() as seen:
        results = cross_entropy(logits.requires_grad_(), labels.abs(), **options)
        torch.autograd.grad(results, logits, results)
    moved = sum(launch.bytes_read + launch.bytes_written for launch in seen.launches)
    assert len(seen.launches) == 3 and 6 <= moved / logits.numel() <= 6.1


def test_64_kib_are_in_flight_per_sm_in_both_passes(backend):
    """The simulator counts loads in PTX's order, which for Triton is not the machine's."""
    scan, _, backward = binaries(backend, 90, smoothing=False, argmax=False)
    for binary in scan, backward:
        (loads,) = load_batches(machine_code(binary), ".128")
        registers = -(-resources(binary)["REG"] // 8) * 8
        blocks_per_sm = 2**16 // (registers * binary.threads)
        assert blocks_per_sm * binary.threads * loads * 16 >= 64 * 1024, binary.name
    assert any("STG.E.128" in line for line in machine_code(backward))


def test_the_finish_starts_early_and_waits_before_it_reads(backend):
    scan, finish, _ = binaries(backend, 90)
    assert "PREEXIT" in machine_code(scan)
    assert_waits_before_it_touches_memory(finish)


@pytest.mark.simulator
def test_an_odd_vocabulary_keeps_its_wide_accesses(backend):
    def warp_instructions(words):
        with record() as seen:
            step(*inputs(8, words, dtype=torch.bfloat16), backend=backend)
        return sum(launch.warp_instructions for launch in seen.launches)

    assert warp_instructions(50257) < 1.05 * warp_instructions(50264)


@pytest.mark.simulator
def test_ignored_rows_are_not_read(backend):
    logits, labels, loss_grad = inputs(8, 32768, dtype=torch.bfloat16)
    with record() as seen:
        step(logits, labels.fill_(-100), loss_grad, backend=backend)
    assert sum(launch.bytes_read for launch in seen.launches) < logits.nbytes / 100
