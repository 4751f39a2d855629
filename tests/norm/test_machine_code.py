"""What the compilers made of the kernels, for properties that running them cannot show."""

import pytest

from pytriton_ops.runtime.launch import compile_variant
from tests.norm.compiled import (
    DEVICES,
    assert_waits_before_it_touches_memory,
    info,
    opcodes_of,
    resources,
    steps,
)
from tests.norm.inputs import BF16, FP32
from tests.support.long import long_except

# The heaviest variants of each shape of kernel. `make test-long` compiles many more.
REPRESENTATIVE = {
    "8192 bf16": (8192, BF16, {}),
    "2112 bf16 rounded before the weight": (2112, BF16, {"rounding": "before_weight"}),
    "16384 bf16 with add": (16384, BF16, {"add": True}),
    "8192 fp32 with add": (8192, FP32, {"add": True}),
    "127 unaligned, three levels": (127, BF16, {"add": True, "offset": 1, "gaps": True}),
}


def assert_no_spills(backend, arch, hidden, dtype, variant):
    for step in steps(backend, arch, hidden, dtype, **variant):
        binary = compile_variant(step.kernel, arch)
        used = resources(binary)
        assert (used["STACK"], used["LOCAL"]) == (0, 0), binary.name
        assert used["REG"] * binary.threads <= 65536
        # The reported static size includes the KiB that the system reserves, if there is any.
        assert binary.shared_bytes + max(used["SHARED"] - 1024, 0) <= DEVICES[arch].shared_bytes


@pytest.mark.parametrize("arch", long_except(DEVICES, 90))
@pytest.mark.parametrize("case", long_except(REPRESENTATIVE, *list(REPRESENTATIVE)[::2]))
def test_no_spills(backend, arch, case):
    assert_no_spills(backend, arch, *REPRESENTATIVE[case])


def opcodes(step):
    return opcodes_of(compile_variant(step.kernel, 90))


def row_loop(step):
    """From the wait for a tile to the last store before the finish is let go."""
    code = opcodes(step)
    start = code.index("DEPBAR.LE")
    return code[start : code.index("PREEXIT", start)]


@pytest.mark.parametrize("hidden", long_except([128, 2880, 4096, 5120, 7168, 8192], 2880))
def test_rows_move_in_128_bit_accesses_and_nothing_divides(backend, hidden):
    forward, _, persistent, _ = steps(backend, 90, hidden, BF16)
    loads = [code for code in opcodes(forward) if code.startswith("LDG")]
    assert loads and all(".128" in code for code in loads)
    narrow_stores = [code for code in opcodes(forward) if code in ("STG.E", "STG.E.U16")]
    assert narrow_stores == ["STG.E"]  # rstd

    loop = row_loop(persistent)
    assert {code for code in loop if code.startswith("STG")} == {"STG.E.128"}
    assert not any(code.startswith("LDG.") for code in loop)  # every load comes through the ring
    assert "LDGSTS.E.BYPASS.128" in opcodes(persistent)
    assert not any(code.startswith(("MUFU.RCP", "CALL")) for code in opcodes(forward) + loop)


@pytest.mark.parametrize("arch", [90, 100, 120])
def test_the_finish_reads_nothing_before_its_wait(backend, arch):
    assert_waits_before_it_touches_memory(
        compile_variant(steps(backend, arch, 8192, BF16)[-1].kernel, arch)
    )


def test_the_finish_reads_the_accumulation_buffer_with_the_partial_sums(backend):
    plain, accumulating = (
        opcodes(steps(backend, 90, 4096, BF16, into=into)[-1])
        for into in (None, info((4096,), FP32))
    )
    plain_loads, loads = (
        [i for i, opcode in enumerate(code) if opcode.startswith("LDG")]
        for code in (plain, accumulating)
    )
    barrier = next(i for i, opcode in enumerate(accumulating) if opcode.startswith("BAR"))
    assert len(loads) > len(plain_loads) and max(loads) < barrier


@pytest.mark.parametrize("hidden", [4096, 7168, 8192, 16384])
@pytest.mark.parametrize("add", [False, True])
def test_short_lived_cuda_blocks_share_an_sm(hidden, add):
    """A lone block could not overlap its loads with its stores."""
    for step in steps("cuda", 90, hidden, BF16, add=add)[:2]:
        binary = compile_variant(step.kernel, 90)
        assert 2 * resources(binary)["REG"] * binary.threads <= 65536, binary.name
