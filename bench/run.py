"""Turns a request into jobs for the workers, and their outcomes into results."""

import datetime
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench.cases import HEAD_WIDTH, Case
from bench.providers import COPY, OURS, PROVIDERS
from bench.results import Figures, Measurement, Omission, Results
from bench.workers import Job, Outcome, Setting, run_jobs

# So few rows that a GPU keeps up with the host, yet enough for the two-launch backward.
HOST_CASE = Case("norm", (4096, HEAD_WIDTH))
HOST_LOSS_CASES = (
    Case("router", (512, 256)),
    Case("balance", (512, 256)),
    Case("mtp", (4096, 2), "fp32"),
)
FIRST_CALL_CASE = Case("norm", (2048, 4096))
_HOST_BASELINES = {"cuda": "torch", "triton": "liger"}  # what the targets compare each with
_COMPILE_SHARE = 0.3  # of the time that is left

_Entries = Iterator[Measurement | Omission]


@dataclass(frozen=True)
class Runner:
    """Where and for how long measurements run."""

    simulated: bool
    workers: int = 1
    deadline: float = float("inf")  # by `time.monotonic()`

    def run(
        self,
        title: str,
        jobs: Sequence[Job],
        *,
        parallel: bool = False,
        environment: dict[str, str] | None = None,
        **simulator: Any,
    ) -> list[Outcome]:
        workers = max(1, min(self.workers, len(jobs))) if parallel else 1
        variables = {"OMP_NUM_THREADS": "1", **(environment or {})}
        if parallel:
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        setting = Setting(simulator if self.simulated else None, variables)
        return run_jobs(jobs, setting, workers, self.deadline, _progress(title, len(jobs)))

    def time(self, title: str, jobs: Sequence[Job]) -> list[Outcome]:
        """Compiles on every core, then times in one process with the GPU to itself."""
        if self.workers > 1:
            # The two passes of a case compile the same kernels.
            distinct = {(job.arguments[:2], *job.rules.items()): job for job in jobs}
            compiling = [
                replace(job, function="timed.compile_only", arguments=job.arguments[:2])
                for job in distinct.values()
                if job.group != COPY
            ]
            now = time.monotonic()
            shorter = replace(self, deadline=now + (self.deadline - now) * _COMPILE_SHARE)
            shorter.run("compiling", compiling, parallel=True, caching_allocator=True)
        return self.run(title, jobs, caching_allocator=True)


def default_workers() -> int:
    """Each holds a CUDA context and one case's tensors."""
    return min(len(os.sched_getaffinity(0)), 12)


def benchmark(
    runner: Runner, kinds: Sequence[str], cases: Sequence[Case], providers: Sequence[str]
) -> Results:
    results = empty_results(runner)
    pairs = [
        (name, case)
        for case in cases
        for name in providers
        if case.operation in PROVIDERS[name].operations
    ]
    layers = [name for name in providers if PROVIDERS[name].has_layer]
    # Under a time limit, the quick measurements must not wait for the slow ones.
    if "host" in kinds and layers:
        results.add(_host(runner, layers))
    if "first-call" in kinds:
        results.add(_first_calls(runner, [name for name in layers if name in OURS]))
    if "counted" in kinds:
        jobs = _jobs("counted.measure", pairs)
        results.add(_entries("counted", pairs, runner.run("counted", jobs, parallel=True)))
        if heads := [(name, case) for name, case in pairs if case.is_cross_entropy]:
            jobs = _jobs("timed.measure_memory", heads)
            outcomes = runner.run("memory", jobs, parallel=True, caching_allocator=True)
            results.add(_entries("counted", heads, outcomes))
    if "timed" in kinds:
        results.add(_timed(runner, pairs, results.machine))
    if "first-call" in kinds:
        results.add(_first_calls(runner, [name for name in layers if name not in OURS]))
    return results


def empty_results(runner: Runner) -> Results:
    setting = Setting({} if runner.simulated else None)
    (outcome,) = run_jobs([Job("machine", "machine.describe")], setting)
    if outcome.reason:
        raise RuntimeError(f"the GPU cannot be used: {outcome.reason}")
    return Results(datetime.date.today().isoformat(), *outcome.value)


def _timed(runner: Runner, pairs: list[tuple[str, Case]], machine: dict[str, Any]) -> _Entries:
    norms = dict.fromkeys(case for _, case in pairs if case.operation == "norm")
    cases = list(dict.fromkeys(case for _, case in pairs))

    def turn(pair: tuple[str, Case]) -> int:
        """A time limit should cut the slow providers' last cases first."""
        return (cases.index(pair[1]) + 1) * PROVIDERS[pair[0]].lag

    pairs = sorted(pairs, key=turn)
    jobs = [
        Job("copy bandwidth", "timed.measure_copy", (None,), COPY),
        *(Job(f"copy, {case}", "timed.measure_copy", (case,), COPY) for case in norms),
        *_jobs("timed.measure", pairs),
    ]
    ceiling, *outcomes = runner.time("timed", jobs)
    if ceiling.value and (copy := ceiling.value["forward"])["device_us"]:
        machine["copy_bytes_per_second"] = round(1e6 * copy["moved_bytes"] / copy["device_us"])
    return _entries("timed", [(COPY, case) for case in norms] + pairs, outcomes)


def _host(runner: Runner, providers: list[str]) -> _Entries:
    baselines = [_HOST_BASELINES[name] for name in providers if name in _HOST_BASELINES]
    names = list(dict.fromkeys([*providers, "torch", *baselines]))
    pairs = [(name, HOST_CASE) for name in names]
    pairs += [(name, case) for case in HOST_LOSS_CASES for name in names if name in OURS]
    job = Job(", ".join(names), "host.measure_chains", (pairs,))
    (outcome,) = runner.run("host", [job], timing_only=True)
    for index, (name, case) in enumerate(pairs):
        found = outcome.reason or outcome.value[index]
        if isinstance(found, str):
            yield Omission("host", name, case, found, outcome.failed)
        else:
            yield Measurement("host", name, case, "both", found)


def _first_calls(runner: Runner, providers: list[str]) -> _Entries:
    for name in providers:
        job = Job(name, "host.measure_first_calls", (name, FIRST_CALL_CASE))
        figures: Figures = {}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            caches = {
                variable: os.path.join(folder, variable)
                for variable in (
                    "PYTRITON_OPS_CACHE_DIR",
                    "TRITON_CACHE_DIR",
                    "TORCHINDUCTOR_CACHE_DIR",
                    "CUDA_CACHE_PATH",
                    "QUACK_CACHE_DIR",
                )
            }
            for state in ("cold", "warm"):
                title = f"first call, {state}"
                (outcome,) = runner.run(title, [job], environment=caches, timing_only=True)
                if outcome.reason:
                    yield Omission(
                        "first-call", name, FIRST_CALL_CASE, outcome.reason, outcome.failed
                    )
                    break
                figures |= {f"{state}_{key}": value for key, value in outcome.value.items()}
            else:
                yield Measurement("first-call", name, FIRST_CALL_CASE, "both", figures)


def _jobs(function: str, pairs: Sequence[tuple[str, Case]]) -> list[Job]:
    return [
        Job(f"{name}, {case}", function, (name, case), f"{name} {case.operation}")
        for name, case in pairs
    ]


def _entries(kind: str, pairs: Sequence[tuple[str, Case]], outcomes: Sequence[Outcome]) -> _Entries:
    for (name, case), outcome in zip(pairs, outcomes, strict=True):
        if outcome.reason:
            yield Omission(kind, name, case, outcome.reason, outcome.failed)
        else:
            yield from (Measurement(kind, name, case, *item) for item in outcome.value.items())


def _progress(title: str, total: int) -> Callable[[Job, Outcome], None]:
    done = itertools.count(1)

    def report(job: Job, outcome: Outcome) -> None:
        note = f": {outcome.reason}" if outcome.reason else ""
        sys.stderr.write(f"[{title} {next(done)}/{total}] {job.title}{note}\n")
        sys.stderr.flush()

    return report
