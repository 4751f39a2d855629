"""Worker processes. A peer that crashes, hangs or corrupts its CUDA context takes only its own."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import queue
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from bench.providers import Unavailable

RuleValue = float | Sequence[int]  # a number, or the architectures on which something is used

OUT_OF_TIME = "the run reached its time limit"
_JOB_SECONDS = 1800  # past this, a job is taken to hang
_FAILURES_PER_GROUP = 3  # each costs a new process


@dataclass(frozen=True)
class Setting:
    """How a worker starts. `simulator` holds the arguments of `gpusim.install`, if it is used."""

    simulator: Mapping[str, Any] | None
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    title: str
    function: str  # within bench.measure, such as "counted.measure"
    arguments: tuple[Any, ...] = ()
    group: str = ""  # after a few failures in a group, its other jobs are not tried
    rules: Mapping[str, RuleValue] = field(default_factory=dict)  # changes to the launch rules


class Outcome(NamedTuple):
    value: Any = None
    reason: str | None = None  # why there is no value
    failed: bool = False


def run_jobs(
    jobs: Sequence[Job],
    setting: Setting,
    workers: int = 1,
    deadline: float = float("inf"),
    report: Callable[[Job, Outcome], None] = lambda *_: None,
) -> list[Outcome]:
    """Starts them in order. Those that `time.monotonic()` reaches `deadline` on have no value."""
    pool = [_Worker(setting) for _ in range(workers)]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in pool:
        idle.put(worker)
    failures: Counter[str] = Counter()

    def run(job: Job) -> Outcome:
        if time.monotonic() >= deadline:
            return Outcome(reason=OUT_OF_TIME)
        if failures[job.group] >= _FAILURES_PER_GROUP:
            return Outcome(reason=f"not tried after {_FAILURES_PER_GROUP} failures", failed=True)
        worker = idle.get()
        try:
            outcome = worker.run(job, deadline)
        finally:
            idle.put(worker)
        failures[job.group] += outcome.failed
        report(job, outcome)
        return outcome

    threads = ThreadPoolExecutor(workers)
    try:
        return list(threads.map(run, jobs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in pool:
            worker.stop(patience_s=3)


class _Worker:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._started: tuple[BaseProcess, Connection] | None = None

    def run(self, job: Job, deadline: float) -> Outcome:
        process, connection = self._started or self._start()
        seconds = min(deadline - time.monotonic(), _JOB_SECONDS)
        try:
            connection.send(job)
            if connection.poll(max(seconds, 0)):
                outcome = connection.recv()
            elif seconds < _JOB_SECONDS:
                outcome = Outcome(reason=OUT_OF_TIME)
            else:
                outcome = Outcome(reason=f"it ran for over {_JOB_SECONDS} s", failed=True)
        except (EOFError, OSError):
            process.join(10)
            outcome = Outcome(reason=f"its process died with code {process.exitcode}", failed=True)
        if outcome.failed or outcome.reason == OUT_OF_TIME:
            self.stop()
        return outcome

    def stop(self, patience_s: float = 0) -> None:
        started, self._started = self._started, None
        if started:
            process, connection = started
            connection.close()  # at which an idle worker ends by itself
            process.join(patience_s)
            process.kill()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, self._setting))
        process.start()
        theirs.close()
        self._started = process, ours
        return self._started


def _work(connection: Connection, setting: Setting) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the tables
    os.environ.update(setting.environment)
    if setting.simulator is not None:
        import gpusim

        gpusim.install(**setting.simulator)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.send(_attempt(connection.recv()))


def _attempt(job: Job) -> Outcome:
    import torch

    from pytriton_ops.norm import rules
    from pytriton_ops.runtime.operator import forget_prepared_calls

    current = rules.RULES
    try:
        rules.RULES = replace(current, **job.rules)  # type: ignore[arg-type]
        forget_prepared_calls()
        module, _, name = job.function.partition(".")
        value = getattr(importlib.import_module(f"bench.measure.{module}"), name)(*job.arguments)
        gc.collect()  # autograd graphs hold gigabytes, and CUDA graphs must not die in a capture
        gc.freeze()  # so that the next collection does not walk through every import again
        torch.cuda.empty_cache()
        return Outcome(value)
    except Unavailable as reason:
        return Outcome(reason=str(reason))
    except torch.OutOfMemoryError:
        return Outcome(reason="the GPU has too little free memory")
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return Outcome(reason=f"{type(error).__name__}: {first_line}", failed=True)
    finally:
        rules.RULES = current
