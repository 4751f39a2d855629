"""Counting what runs on the simulated GPU, and choosing the order that it runs in."""

import ctypes
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpusim import driver


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Every figure is counted, as docs/development/simulator.md defines."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # static and dynamic, for each block
    registers: int
    stack_bytes: int  # spills and local arrays, for each thread
    device: int
    stream: int  # as torch's `Stream.cuda_stream`
    sm_count: int  # that it may run on: the device's, or a green context's
    dependent: bool
    cooperative: bool
    bytes_read: int  # of global memory, in 32-byte sectors, through a cache of L2's size
    bytes_written: int
    distinct_bytes_read: int  # each sector once, as if that cache were endless
    distinct_bytes_written: int
    requested_bytes_read: int  # summed over every thread's every access
    requested_bytes_written: int
    instructions: int  # PTX instructions, summed over threads
    warp_instructions: int
    peak_load_bytes_in_flight: int  # for one block
    resident_blocks_per_sm: int
    bank_conflicts: int  # passes through shared memory beyond the fewest possible


class Record:
    """What all threads did inside `record()`. It may be read inside the block, too."""

    def __init__(self) -> None:
        self.torch_ops: list[str] = []  # the operators that did device work, such as "aten::add"
        self._launches: list[Launch] = []
        self._start = _totals()
        self._end: tuple[int, int] | None = None

    @property
    def launches(self) -> list[Launch]:
        _collect_launches()
        return self._launches

    @property
    def synchronisations(self) -> int:
        return (self._end or _totals())[0] - self._start[0]

    @property
    def allocated_bytes(self) -> int:
        """The sum of all device allocations, freed or not: of tensors, unless torch caches."""
        return (self._end or _totals())[1] - self._start[1]


_open_records: list[Record] = []


@contextmanager
def record() -> Iterator[Record]:
    _collect_launches()
    opened = Record()
    _open_records.append(opened)
    driver.library().gpusim_set_recording(True)
    try:
        yield opened
    finally:
        _collect_launches()
        opened._end = _totals()
        _open_records.remove(opened)
        driver.library().gpusim_set_recording(bool(_open_records))


@contextmanager
def schedule(order: str) -> Iterator[None]:
    """Runs blocks, and the warps of each, in "forward" or "reverse" order."""
    if order not in ("forward", "reverse"):
        raise ValueError(f"order is {order!r}, expected 'forward' or 'reverse'")
    before = driver.library().gpusim_exchange_reverse(order == "reverse")
    try:
        yield
    finally:
        driver.library().gpusim_exchange_reverse(before)


def note_torch_op(name: str) -> None:
    for opened in _open_records:
        opened.torch_ops.append(name)


def _collect_launches() -> None:
    for line in driver.library().gpusim_take_launch_log().splitlines():
        fields = json.loads(line)
        launch = Launch(**fields | {"grid": tuple(fields["grid"]), "block": tuple(fields["block"])})
        for opened in _open_records:
            opened._launches.append(launch)


def _totals() -> tuple[int, int]:
    synchronisations, allocated_bytes = ctypes.c_uint64(), ctypes.c_uint64()
    driver.library().gpusim_read_totals(
        ctypes.byref(synchronisations), ctypes.byref(allocated_bytes)
    )
    return synchronisations.value, allocated_bytes.value
