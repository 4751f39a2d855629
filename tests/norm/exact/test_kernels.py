"""What the exact kernels cost, and the limits of their plans."""

import pytest
import torch

import gpusim
from pytriton_ops import ExactSum, rms_norm_backward
from pytriton_ops.norm.exact.digits import MAX_ROWS_PER_FLUSH
from pytriton_ops.runtime.launch import compile_variant
from tests.norm.compiled import DEVICES, machine_code, resources
from tests.norm.exact.compiled import exact_steps
from tests.norm.exact.rational import HIDDEN, assert_correctly_rounded, sum_as_terms, wild
from tests.support.device import record
from tests.support.long import long_except

BF16 = torch.bfloat16


@pytest.mark.simulator
@pytest.mark.parametrize(("hidden", "kind"), [(128, "normal"), (128, "wild"), (1024, "wild")])
def test_traffic_at_8192_rows(backend, hidden, kind):
    """Narrow rows are the worst case: they take the most shares, each with its own flush."""
    rows = 8192
    torch.manual_seed(0)
    x, dy = torch.randn(2, rows, hidden)
    if kind == "wild":  # every block fills every bin
        dy *= 2.0 ** torch.randint(-126, 120, dy.shape)
    x, dy, weight = x.to(BF16).cuda(), dy.to(BF16).cuda(), torch.ones(hidden, dtype=BF16).cuda()
    rstd, total = torch.ones(rows, device="cuda"), ExactSum(hidden, device="cuda")
    with record() as activity:
        rms_norm_backward(dy, x, rstd, weight, weight_grad_into=total, backend=backend)
    rows_kernel, columns_kernel = activity.launches
    # Each atomic counts as a read and a write, as if no cache merged any of them.
    moved = rows_kernel.bytes_read + rows_kernel.bytes_written
    moved += columns_kernel.bytes_read + 2 * columns_kernel.requested_bytes_written
    print(f"{backend}, {hidden}, {kind}: {moved / (3 * x.nbytes):.3f} times the floor")
    assert 5 / 3 < moved / (3 * x.nbytes) <= 1.8


@pytest.mark.simulator
def test_neither_bins_nor_rows_cause_bank_conflicts():
    with record() as activity:
        sum_as_terms(torch.zeros(1, HIDDEN), "cuda")
        sum_as_terms(wild(500), "cuda")
    one_row, many_rows = activity.launches[1::2]
    assert many_rows.bank_conflicts == many_rows.grid[1] * one_row.bank_conflicts  # the flushes'


@pytest.mark.simulator
def test_the_order_of_blocks_and_warps_does_not_matter(backend):
    terms = wild(1100)
    with gpusim.schedule("reverse"):
        assert_correctly_rounded(sum_as_terms(terms, backend).value(), terms)


@pytest.mark.usefixtures("much_memory")
def test_offsets_past_32_bits(backend):
    terms = wild(3)
    storage = torch.empty(3, 2**31, device="cuda", dtype=BF16)
    dy, x = storage[:, :HIDDEN].copy_(terms), storage[:, HIDDEN : 2 * HIDDEN].fill_(1)
    total, rstd = ExactSum(HIDDEN, device="cuda"), torch.ones(3, device="cuda")
    rms_norm_backward(dy, x, rstd, x[0], weight_grad_into=total, backend=backend)
    assert_correctly_rounded(total.value(), terms.to(BF16).float())


@pytest.mark.parametrize("hidden", [1, 4096, 2**22])
@pytest.mark.parametrize("rows", [1, 8192, 2**23 + 1, 2**32, 2**38])
def test_no_block_takes_more_rows_than_its_bins_hold(backend, rows, hidden):
    strips, shares = exact_steps(backend, 90, (rows, hidden), BF16)[-1].grid
    assert rows <= shares * MAX_ROWS_PER_FLUSH
    assert 1 <= shares < 2**16
    assert 1 <= strips < 2**31


@pytest.mark.parametrize(("rows", "backend", "warps"), [(1024, "cuda", 15), (4096, "triton", 9)])
def test_few_rows_still_give_every_sm_many_warps(rows, backend, warps):
    step = exact_steps(backend, 90, (rows, 4096), BF16)[-1]
    threads = step.grid[0] * step.grid[1] * compile_variant(step.kernel, 90).threads
    assert threads >= warps * 32 * DEVICES[90].sm_count


def test_the_cuda_kernel_requests_a_tile_ahead_of_the_one_it_uses():
    binary = compile_variant(exact_steps("cuda", 90, (8192, 4096), BF16)[-1].kernel, 90)
    code = machine_code(binary)
    wait = code.index("DEPBAR.LE SB0, 0x1")
    wide_copies = sum("LDGSTS.E.BYPASS.128" in line for line in code[:wait])
    assert wide_copies == 2 * 2 * 2  # tiles, tensors, and runs of four rows
    assert not any("LDG." in line for line in code)  # rstd comes through the ring too


@pytest.mark.parametrize(("arch", "blocks"), [(80, 3), (89, 2), (90, 4), (120, 2)])
def test_cuda_blocks_share_an_sm(arch, blocks):
    binary = compile_variant(exact_steps("cuda", arch, (8192, 4096), BF16)[-1].kernel, arch)
    reserved = 1024  # by the system, for each block
    assert blocks * (binary.shared_bytes + reserved) <= DEVICES[arch].shared_bytes + reserved
    assert blocks * binary.threads * resources(binary)["REG"] <= 65536


@pytest.mark.parametrize("arch", long_except(DEVICES, 90))
def test_no_spills(backend, arch):
    """With misaligned fp32 rows in three levels, which need the most registers."""
    step = exact_steps(backend, arch, (2048, 2, 2, 1001), torch.float32, offset=1, gaps=True)[-1]
    assert resources(compile_variant(step.kernel, arch))["STACK"] == 0


@pytest.mark.parametrize("arch", long_except(DEVICES, 90))
def test_the_cuda_kernel_does_not_spill_with_the_most_copies_for_a_tile(arch):
    step = exact_steps("cuda", arch, (2048, 2, 2, 1001), BF16, offset=1, gaps=True)[-1]
    assert resources(compile_variant(step.kernel, arch))["STACK"] == 0


@pytest.mark.parametrize(
    ("dy_dtype", "x_dtype", "dy_offset", "x_offset"),
    [
        (BF16, BF16, 4, 2),
        (BF16, BF16, 0, 1),
        (torch.float32, BF16, 1, 0),
        (BF16, torch.float32, 0, 2),
    ],
)
def test_tiles_of_any_dtypes_and_alignments(backend, dy_dtype, x_dtype, dy_offset, x_offset):
    rows, hidden = 75, 72  # the last tile and the last strip are cut short
    generator = torch.Generator().manual_seed(0)
    dy, x = torch.randn(2, rows, hidden + 8, generator=generator)
    dy = dy.to(dy_dtype).cuda()[:, dy_offset : dy_offset + hidden]
    x = x.to(x_dtype).cuda()[:, x_offset : x_offset + hidden]
    rstd, total = torch.rand(rows, generator=generator).cuda(), ExactSum(hidden, device="cuda")
    rms_norm_backward(dy, x, rstd, x[0].clone(), weight_grad_into=total, backend=backend)
    assert_correctly_rounded(total.value(), (dy.float() * (x.float() * rstd[:, None])).cpu())
