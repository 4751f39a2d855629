"""What the driver refuses, and what it counts."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gpusim
from pytriton_ops import _C
from pytriton_ops.runtime.cuda import nvrtc
from tests.gpusim.kernels import (
    compile_cubin,
    floats,
    integers,
    kernel_source,
    launch,
    launch_through_driver,
    run,
)
from tests.support.processes import run_in_process

pytestmark = pytest.mark.simulator

FILL = kernel_source("float* x", "x[t] = 1;")


@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 65536, 1), (2**31, 1, 1)])
def test_an_empty_or_oversized_grid(grid):
    with pytest.raises(RuntimeError, match="a grid of"):
        launch(FILL, floats(32), grid=grid)


def test_a_block_over_the_kernels_bound():
    with pytest.raises(RuntimeError, match="bound of 64 threads"):
        launch(FILL.replace("planted", "__launch_bounds__(64) planted"), floats(96), threads=96)


def test_too_many_registers():
    body = """float a[96];
        _Pragma("unroll") for (int i = 0; i < 96; ++i) a[i] = ((volatile float*)x)[i];
        _Pragma("unroll") for (int i = 0; i < 96; ++i) ((volatile float*)x)[i] = a[95 - i];"""
    assert torch.equal(run(body, floats(96)), floats(96).flip(0))
    with pytest.raises(RuntimeError, match="too many registers"):
        run(body, floats(96), threads=1024)


def test_shared_memory_past_48_kib_needs_opting_in():
    launch_through_driver(FILL, floats(32), shared_bytes=48 << 10)()
    with pytest.raises(RuntimeError, match="has opted in to 49152"):
        launch_through_driver(FILL, floats(32), shared_bytes=(48 << 10) + 1)()
    launch(FILL, floats(32), shared_bytes=227 << 10)
    with pytest.raises(RuntimeError, match="the device has 232448"):
        launch(FILL, floats(32), shared_bytes=(227 << 10) + 1)


def test_a_cooperative_grid_is_resident_or_refused():
    body = """if (!t) { atomicAdd(x, 1); while (*(volatile int*)x < gridDim.x) {} }
        __syncthreads(); if (!t) atomicAdd(x + 1, *(volatile int*)x);"""
    source, x = kernel_source("int* x", body), integers(2) * 0
    launch_through_driver(source, x, blocks=5, threads=64, cooperative=True)()
    assert x.tolist() == [5, 25]
    with pytest.raises(RuntimeError, match="265 blocks, of which 264 can be resident"):
        launch_through_driver(source, x, blocks=265, threads=1024, cooperative=True)()


def test_a_thread_with_no_context():
    start = launch_through_driver(FILL, floats(32))
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="no current context"):
        pool.submit(start).result()


def test_a_kernel_of_another_device():
    start = launch_through_driver(FILL, floats(32))
    with torch.cuda.device(1), pytest.raises(RuntimeError, match="loaded on device 0"):
        start()


def test_a_cubin_without_its_ptx():
    with pytest.raises(RuntimeError, match="compile it with -lineinfo"):
        _C.Kernel(0, compile_cubin(FILL, options=()), "planted", 32, 0)


def test_offsets_past_two_to_the_31():
    x = torch.empty(2**31 + 32, device="cuda")
    assert run("x[(1ll << 31) + t] = t;", x)[-32:].tolist() == list(range(32))


def counted(body, x, **options):
    with gpusim.record() as record:
        run(body, x, **options)
    (only,) = record.launches
    return only


def test_a_launch_is_described():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        seen = counted("x[t] = 1;", floats(64), threads=64, grid=(2, 3, 1), shared_bytes=100 << 10)
    assert (seen.name, seen.grid, seen.block) == ("planted", (2, 3, 1), (64, 1, 1))
    assert (seen.device, seen.stream, seen.dependent) == (0, stream.cuda_stream, False)
    assert (seen.shared_bytes, seen.resident_blocks_per_sm, seen.stack_bytes) == (100 << 10, 2, 0)
    assert 0 < seen.registers <= 16
    assert seen.instructions == 32 * seen.warp_instructions
    assert seen.warp_instructions % 12 == 0 and 5 <= seen.warp_instructions // 12 <= 10


def test_the_stack_is_counted():
    body = "float a[256]; for (int i = 0; i < 256; ++i) a[i] = x[i]; x[t] = a[31 - t];"
    assert counted(body, floats(256)).stack_bytes == 1024


def test_bytes_are_counted_as_requested_and_by_sector():
    seen = counted("x[t] = x[32 + 16 * t];", floats(1024), grid=(3, 1, 1))
    assert (seen.requested_bytes_read, seen.bytes_read) == (3 * 128, 32 * 32)
    assert (seen.requested_bytes_written, seen.bytes_written) == (3 * 128, 128)


@pytest.mark.parametrize(("share_of_l2", "reads"), [(0.98, 1), (1.02, 2)])
def test_a_sector_is_counted_again_once_more_than_l2_has_passed(share_of_l2, reads):
    blocks = int(share_of_l2 * torch.cuda.get_device_properties(0).L2_cache_size) // (32 * 1024)
    x = torch.zeros(blocks * 1024 * 8, device="cuda")  # a sector for each thread
    body = "if (x[(blockIdx.x * 1024 + t) * 8] != 0) x[0] = 1;"
    seen = counted(body, x, threads=1024, grid=(blocks, 2, 1))
    assert (seen.bytes_read, seen.distinct_bytes_read) == (reads * x.nbytes, x.nbytes)


def test_writes_push_sectors_out_of_l2_and_each_use_keeps_one_in():
    blocks = torch.cuda.get_device_properties(0).L2_cache_size // (32 * 1024) + 1
    x = torch.zeros(((blocks + 1) * 1024 + 2) * 8, device="cuda")
    body = """
        const bool is_first_or_last = blockIdx.x == 0 || blockIdx.x == gridDim.x - 1;
        float value = x[0];
        if (is_first_or_last) value += x[8];
        if (blockIdx.x < gridDim.x - 1) x[(blockIdx.x * 1024 + t + 2) * 8] = value;
        else if (value != 0) x[0] = 1;"""
    assert counted(body, x, threads=1024, grid=(blocks + 2, 1, 1)).bytes_read == 3 * 32


@pytest.mark.parametrize(
    ("body", "loads"), [("x[t] = x[t] + x[t + 64] + x[t + 128];", 2), ("x[t] = x[x[x[t]]];", 1)]
)
def test_loads_are_in_flight_until_used(body, loads):
    assert counted(body, integers(192), threads=64).peak_load_bytes_in_flight == loads * 64 * 4


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (2, 1), (32, 31), (33, 0), (0, 0)])
def test_bank_conflicts(stride, conflicts):
    body = f"extern __shared__ float s[]; x[t] = s[{stride} * t];"
    assert counted(body, floats(32), shared_bytes=8192).bank_conflicts == conflicts


def test_records_nest():
    x = floats(32)
    with gpusim.record() as outer:
        launch(FILL, x)
        with gpusim.record() as inner:
            launch(FILL, torch.empty_like(x))
    launch(FILL, torch.empty_like(x))
    assert (len(outer.launches), len(inner.launches), inner.allocated_bytes) == (2, 1, 128)


def describe_and_try_a_dependent_launch():
    with pytest.raises(RuntimeError, match="needs sm_90"):
        launch(FILL, floats(32), dependent=True)
    found = torch.cuda.get_device_properties(1)
    return (
        found.major,
        found.minor,
        found.shared_memory_per_block_optin,
        found.multi_processor_count,
    )


def test_the_smaller_profile():
    found = run_in_process(describe_and_try_a_dependent_launch, profile="l40s", sm_count=4)
    assert found == (8, 9, 99 << 10, 4)


def load_modules_for(*targets):
    def loads(target):
        source = {"planted.cu": FILL}
        cubin = nvrtc().compile("planted.cu", source, [f"--gpu-architecture={target}", "-lineinfo"])
        try:
            _C.Kernel(0, cubin, "planted", 32, 0)
        except RuntimeError as error:
            assert f"a module for {target} cannot run on sm_109" in str(error)
            return False
        return True

    return list(filter(loads, targets))


def test_a_cubin_runs_on_later_minor_versions_unless_it_is_architecture_specific():
    targets = "sm_90", "sm_100", "sm_100a", "sm_103", "sm_120"
    assert run_in_process(load_modules_for, *targets, profile="sm_109") == ["sm_100", "sm_103"]


def test_the_command_line(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "from tests.gpusim.kernels import floats, run\n"
        "x = run('x[t] += 1;', floats(32))\n"
        "print(torch.cuda.get_device_name(), x[-1].item(), sys.argv[1:])\n"
        "sys.exit(3)\n"
    )
    command = [sys.executable, "-m", "gpusim", "--profile", "l40s", "--report", script, "-m", "a"]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(gpusim.__file__).parents[1]
    )
    assert (done.returncode, done.stdout) == (3, "Simulated L40S (gpusim) 32.0 ['-m', 'a']\n")
    assert done.stderr.splitlines()[-2].split()[:3] == ["1", "128", "128"]


def test_installing_too_late_or_wrongly():
    torch.cuda.init()
    with pytest.raises(RuntimeError, match="already in use"):
        gpusim.install()
    with pytest.raises(ValueError, match="expected one of h100, h200, a100, l40s"):
        gpusim.install("v100")
