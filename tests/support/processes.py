"""Running a function in other processes, each with a simulator of its own.

Importing torch takes seconds, so children are forked from a server that has imported it but has
not used CUDA. Functions must be defined at the top of a module, and results come back on the CPU.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import gpusim

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.support.fork_server"])


def run_in_process(
    fn, *args, profile="h100", caching_allocator=False, sm_count=None, env=None, timeout=300
):
    """Returns `fn(*args)`. With `env`, which imports may read, the child starts from nothing."""
    device = {"profile": profile, "caching_allocator": caching_allocator, "sm_count": sm_count}
    return _run_all([(fn, args)], device, env, timeout)[0]


def run_ranks(
    fn, world_size, *args, caching_allocator=False, env=None, timeout=300, compile_at_once=False
):
    """Returns each rank's `fn(rank, world_size, *args)`, called in a gloo group on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        common = world_size, folder, timeout, compile_at_once, args
        calls = [(_as_rank, (fn, rank, *common)) for rank in range(world_size)]
        return _run_all(calls, {"caching_allocator": caching_allocator}, env, timeout)


def _as_rank(fn, rank, world_size, folder, timeout, compile_at_once, args):
    import torch.distributed as dist

    from tests.support.compiling import compile_in_turns
    from tests.support.gloo import add_coalesced_all_reduce

    if not compile_at_once:
        compile_in_turns(f"{folder}/compiling")
    add_coalesced_all_reduce()
    # gloo's socket thread spins on a lock whose holder it has just preempted, unless a thread
    # that wakes has to wait its turn. Sandboxes such as gVisor refuse this.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Every rank uses device 0, so that one GPU is enough.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world_size)
    )
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
    )
    return fn(rank, world_size, *args)


def _run_all(calls, device, env, timeout):
    context = _SERVER if env is None else multiprocessing.get_context("spawn")
    setting = (device if gpusim.is_active() else None, {**os.environ, **(env or {})})
    children = {}
    try:
        for call in calls:
            ours, theirs = context.Pipe()
            child = context.Process(target=_child, args=(theirs, *setting, _pack(call)))
            child.start()
            theirs.close()
            children[ours] = child
        return _collect(children, timeout)
    finally:
        for connection, child in children.items():
            child.kill()
            child.join()
            connection.close()


def _collect(children, timeout):
    deadline = time.monotonic() + timeout
    results = {}
    while pending := [connection for connection in children if connection not in results]:
        ready = wait(pending, max(deadline - time.monotonic(), 0))
        if not ready:
            raise TimeoutError(f"{len(pending)} of {len(children)} processes ran past {timeout} s")
        for connection in ready:
            name = f"process {list(children).index(connection)}"
            try:
                failure, results[connection] = pickle.loads(connection.recv_bytes())
            except (EOFError, ConnectionResetError):
                children[connection].join()
                failure = f"it died with exit code {children[connection].exitcode}"
            if failure:
                raise RuntimeError(f"{name} failed: {failure}")
    return [results[connection] for connection in children]


def _child(connection, device, environment, call):
    try:
        os.environ.clear()
        os.environ.update(environment)
        if device is not None:
            gpusim.install(**device)
        fn, args = pickle.loads(call)  # only now, since it imports the test's module
        reply = _pack((None, fn(*args)), to_cpu=True)
    except BaseException:
        reply = _pack((traceback.format_exc(), None))
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send_bytes(reply)
    # Stay until killed: other ranks may still be reading from this one.
    wait([connection, multiprocessing.parent_process().sentinel])
    os._exit(0)


def _pack(value, to_cpu=False):
    """Plain pickling: multiprocessing's own would share tensors' memory between processes."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, item):
            if to_cpu and getattr(item, "is_cuda", None) is True:
                return item.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            return NotImplemented

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()
