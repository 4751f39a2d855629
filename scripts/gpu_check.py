#!/usr/bin/env python3
"""Does everything on a GPU machine, offline and within a time limit.

It builds the package, checks every kernel's results once and times the main shapes. Then it runs
the tests beside compute-sanitizer, the whole benchmark and the sweep of the launch rules. Run it
with a Python that has torch, triton, pip, setuptools, pybind11, pytest, pytest-xdist and
hypothesis. It changes neither that Python nor any GPU setting.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
import venv
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / "build" / "gpu-check"
PYTHON = str(ENVIRONMENT / "bin" / "python")

# In the order in which they run: what matters most comes first, since time may run short.
STAGES = ("build", "kernels", "main-shapes", "tests", "sanitizer", "benchmark", "sweep")
# These would use any amount of time, so each leaves the rest to the stages that follow it.
SHARE_OF_TIME_LEFT = {"main-shapes": 0.2, "tests": 0.7, "sanitizer": 0.7, "benchmark": 0.7}
MAIN_SHAPES = ("8192x4096", "8192x7168", "2048x4096")
MAIN_PROVIDERS = ("cuda", "triton", "torch", "compile")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
MAX_TEST_WORKERS = 12  # each holds a CUDA context, and some start several ranks
GRACE_SECONDS = 8  # for a command to write what it has
PASSED, FAILED, CUT_SHORT, NOT_RUN = "passed", "FAILED", "cut short", "not run"
NOT_INSTALLED = "not installed"  # the one ending besides PASSED that is no failure


@dataclass
class Step:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    prints_tables: bool = False
    status: str = NOT_RUN
    note: str = ""
    seconds: float = 0
    output: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def run(self, deadline: float, log: IO[str]) -> None:
        start = time.monotonic()
        if start >= deadline:
            self.note = "no time was left"
            return
        print(f"{self.name}: started", flush=True)
        log.write(f"[{self.name}] $ {shlex.join(self.command)}\n")
        process = subprocess.Popen(
            self.command,
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **self.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        readers = [
            threading.Thread(target=self._copy_lines, args=(*stream, log), daemon=True)
            for stream in ((process.stdout, self.output), (process.stderr, self.errors))
        ]
        for reader in readers:
            reader.start()
        try:
            self.status = FAILED if process.wait(deadline - start) else PASSED
        except subprocess.TimeoutExpired:
            self.status = CUT_SHORT
        finally:
            stop(process)
        for reader in readers:
            reader.join(GRACE_SECONDS)
        self.seconds = time.monotonic() - start
        if self.status != PASSED or not self.prints_tables:
            last_lines = self.errors if self.prints_tables else self.output or self.errors
            self.note = "".join(last_lines[-1:]).strip("= \n")[:100]
        print(f"{self.name}: {self.status} in {self.seconds:.0f} s", flush=True)

    def _copy_lines(self, stream: IO[str], lines: list[str], log: IO[str]) -> None:
        """Each line is on disk at once, so that a run that is killed keeps its failures."""
        with stream:
            for line in stream:
                lines.append(line)
                log.write(f"[{self.name}] {line.rstrip()}\n")
                log.flush()


def stop(process: subprocess.Popen[str]) -> None:
    """With all that it started, none of which may share the GPU with a later timing."""
    if process.poll() is None:
        process.send_signal(signal.SIGINT)  # pytest then prints its summary
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def make_environment() -> None:
    """A virtual environment to install into, which also sees every package of this Python."""
    venv.create(ENVIRONMENT, symlinks=True)
    (site_packages,) = ENVIRONMENT.glob("lib/python{}.{}/site-packages".format(*sys.version_info))
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
    (site_packages / "outer.pth").write_text("".join(lines))
    te_library, link = Path(sys.prefix, "te-core"), ENVIRONMENT / "te-core"
    link.unlink(missing_ok=True)
    if te_library.exists():
        link.symlink_to(te_library)


class Check:
    def __init__(self, options: argparse.Namespace, log: IO[str]) -> None:
        self.options = options
        self.log = log
        self.end = time.monotonic() + 60 * options.minutes - GRACE_SECONDS
        self.steps: list[Step] = []

    def run(self) -> None:
        if not self.together({"build": [self.build()]}):
            return
        self.together({"kernels": self.kernels()})
        self.together({"main-shapes": [self.main_shapes()]})
        # Neither is timed, so they may share the GPU.
        self.together({"tests": [self.tests()], "sanitizer": self.sanitizers()})
        filters = shlex.split(self.options.bench_args)
        self.together({"benchmark": [self.measure("benchmark", "bench", *filters)]})
        rules = shlex.split(self.options.sweep_args)
        self.together({"sweep": [self.measure("sweep", "bench.sweep", *rules)]})

    def together(self, stages: Mapping[str, list[Step]]) -> bool:
        """Returns whether every step that was asked for passed."""
        chosen = [
            (step, self.deadline(stage))
            for stage, steps in stages.items()
            if stage in self.options.stage
            for step in steps
        ]
        self.steps += [step for step, _ in chosen]
        with ThreadPoolExecutor(max(1, len(chosen))) as threads:
            started = [threads.submit(s.run, end, self.log) for s, end in chosen if s.command]
            for running in started:
                running.result()
        self.write_summary()
        return all(step.status == PASSED for step, _ in chosen)

    def deadline(self, stage: str) -> float:
        later = set(STAGES[STAGES.index(stage) + 1 :]) - {"sanitizer"}  # it runs beside the tests
        share = SHARE_OF_TIME_LEFT.get(stage, 1) if later & set(self.options.stage) else 1
        now = time.monotonic()
        return now + (self.end - now) * share

    def build(self) -> Step:
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--check-build-dependencies"]
        install = ["-m", "pip", "install", *offline, "--ignore-installed", "--editable", "."]
        return Step("build", [PYTHON, *install])

    def module(self, *arguments: str) -> list[str]:
        simulator = ["-m", "gpusim"] if self.options.rehearse else []
        return [PYTHON, *simulator, "-m", *arguments]

    def kernels(self) -> list[Step]:
        return [
            Step("self-check", self.module("pytriton_ops")),
            *(
                Step(f"{backend} kernels", self.module("bench.every_kernel", backend))
                for backend in ("cuda", "triton")
            ),
        ]

    def main_shapes(self) -> Step:
        shapes = ["24x512"] if self.options.rehearse else MAIN_SHAPES
        filters = ["--shape", *shapes, "--provider", *MAIN_PROVIDERS]
        return self.measure("main-shapes", "bench", *filters, folder="main-shapes")

    def tests(self) -> Step:
        workers = min(len(os.sched_getaffinity(0)), MAX_TEST_WORKERS)
        flags = ["-q", "-n", str(workers), "--dist", "worksteal", "--failures-at-once"]
        flags += ["--as-on-gpu"] * self.options.rehearse
        arguments = shlex.split(self.options.pytest_args)
        return Step("tests", [PYTHON, "-m", "pytest", *flags, *arguments])

    def sanitizers(self) -> list[Step]:
        """With torch's allocator off, each access is checked against its own tensor."""
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
        toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        name = "compute-sanitizer"
        program = shutil.which(name) or shutil.which(name, path=toolkit)
        if program is None or self.options.rehearse:
            note = "a rehearsal has no GPU" if program else f"it is not on PATH or in {toolkit}"
            return [Step(name, [], status=NOT_INSTALLED, note=note)]
        # torch and Triton probe the driver with calls that are meant to fail.
        flags = ["--error-exitcode", "1", "--report-api-errors", "no"]
        kernels = self.module("bench.every_kernel")
        return [
            Step(tool, [program, "--tool", tool, *flags, *kernels], environment)
            for tool in SANITIZER_TOOLS
        ]

    def measure(self, stage: str, module: str, *arguments: str, folder: str = "") -> Step:
        """These stop by themselves in time to write their results."""
        seconds = max(self.deadline(stage) - time.monotonic() - GRACE_SECONDS, 1)
        flags = ["--out", str(self.options.out / folder), "--minutes", f"{seconds / 60:.2f}"]
        flags += ["--rehearse"] * self.options.rehearse
        command = [PYTHON, "-m", module, *flags, *arguments]
        return Step(stage.replace("-", " "), command, prints_tables=True)

    def statuses(self) -> str:
        rows = [f"| {s.name} | {s.status} | {s.seconds:.0f} | {s.note} |" for s in self.steps]
        return "\n".join(["| step | result | seconds | |", "|---|---|--:|---|", *rows])

    def write_summary(self) -> None:
        tables = [f"## {s.name}\n\n{''.join(s.output)}" for s in self.steps if s.prints_tables]
        (self.options.out / "summary.md").write_text("\n\n".join([self.statuses(), *tables]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "results", help="the folder to write to")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit (%(default)s)")
    parser.add_argument("--stage", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--pytest-args", default="", help="paths or filters for the tests")
    parser.add_argument("--bench-args", default="", help="filters for the benchmark")
    parser.add_argument("--sweep-args", default="", help="such as '--rule evict_first_on'")
    parser.add_argument("--rehearse", action="store_true", help="take every step on the simulator")
    options = parser.parse_args()
    if not 0 < options.minutes < 1e4:
        parser.error(f"--minutes is {options.minutes}; expected a number above 0")

    sys.path.insert(0, str(ROOT))
    import gpusim

    if not options.rehearse and not gpusim.has_real_gpu():
        parser.error("this machine has no GPU; --rehearse takes the same steps on the simulator")
    # A shell starts a background job with this signal ignored, which the steps would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    make_environment()
    with (options.out / "log.txt").open("w") as log:
        check = Check(options, log)
        check.run()
    print(f"\n{check.statuses()}\n\nThe tables and the log are in {options.out}")
    return 0 if all(step.status in (PASSED, NOT_INSTALLED) for step in check.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
