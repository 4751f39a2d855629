"""Kernels are compiled once, and no state of our disk cache gives a wrong one."""

import ctypes
import os

import pytest
import torch
import torch.distributed as dist

from pytriton_ops.runtime import disk_cache, launch
from tests.norm.inputs import Worked, assert_equals, random_inputs, run
from tests.support.processes import run_in_process, run_ranks


def worked_example(folder):
    os.environ["PYTRITON_OPS_CACHE_DIR"] = str(folder)
    result = run(*Worked.inputs(), "cuda", Worked.eps)
    assert_equals(result.y, Worked.y)
    assert_equals(result.dx, Worked.dx)
    assert_equals(result.dweight, Worked.dweight)


def worked_example_at_once(_rank, _world_size, folder):
    torch.cuda.init()
    dist.barrier()
    worked_example(folder)


def truncate(entries):
    assert entries
    for path, content in entries.items():
        path.write_bytes(content[: len(content) // 2])


def test_eight_processes_on_an_empty_cache_and_then_truncated_entries(tmp_path):
    run_ranks(worked_example_at_once, 8, tmp_path, compile_at_once=True)
    entries = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert [path.suffix for path in entries] == [".bin", ".bin"]

    truncate(entries)
    run_in_process(worked_example, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == entries


def obey_file_permissions():
    """Root ignores them, until it gives up its capabilities."""
    version_3, this_thread = 0x20080522, 0
    header, no_capabilities = (ctypes.c_uint32 * 2)(version_3, this_thread), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, no_capabilities) == 0


def worked_example_without_writing(folder):
    obey_file_permissions()
    with pytest.raises(OSError):
        (folder / "entry").touch()
    worked_example(folder)


@pytest.mark.parametrize("obstacle", ["read-only", "a file in the way"])
def test_a_folder_that_cannot_be_written(tmp_path, obstacle):
    folder = tmp_path / "cache"
    if obstacle == "read-only":
        folder.mkdir(0o555)
    else:
        folder.touch()
    run_in_process(worked_example_without_writing, folder)


def test_an_entry_is_reused_only_for_its_own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTRITON_OPS_CACHE_DIR", str(tmp_path))
    assert disk_cache.read_or_build("kernel", "a", lambda: b"first") == b"first"
    assert disk_cache.read_or_build("kernel", "a", lambda: b"second") == b"first"
    assert disk_cache.read_or_build("kernel", "b", lambda: b"third") == b"third"


def test_a_new_row_count_compiles_nothing(backend):
    for rows in (2, 2000):
        run(*random_inputs(rows, 128), backend)
    loaded = launch.load.cache_info().misses
    for rows in (1, 15, 16, 17, 1000, 8193):
        run(*random_inputs(rows, 128), backend)
    assert launch.load.cache_info().misses == loaded
