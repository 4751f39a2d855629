"""The benchmark, the sweep and the GPU script, as their users run them."""

import dataclasses
import importlib.util
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench import sweep
from bench.cases import Case
from bench.publish import DOCS
from bench.results import load
from bench.workers import OUT_OF_TIME, Job, Outcome, Setting, run_jobs
from pytriton_ops.norm import rules

ROOT = DOCS.parent


def command(module, *arguments):
    line = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_a_counted_run_prints_stores_and_draws(tmp_path):
    pytest.importorskip("matplotlib")
    filters = ["--shape", "24x512", "--provider", "cuda", "torch", "--dtype", "fp16"]
    done = command("bench", "--simulate", *filters, "--workers", 1, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "[counted 1/2] cuda, norm 24 x 512 fp16" in done.stderr
    results = load(tmp_path / "results.json")
    assert results.figures("counted", "cuda", Case("norm", (24, 512), "fp16"), "backward")[
        "launches"
    ]
    assert results.simulated and {"torch", "triton", "pytriton_ops"} <= set(results.versions)
    assert [(o.provider, o.failed) for o in results.omissions] == [("torch", False)]
    assert "cannot run its kernels" in done.stdout and "µs" not in done.stdout
    assert "norm, fp16" in (tmp_path / "chart.svg").read_text()
    assert command("bench", "--load", tmp_path / "results.json").stdout == done.stdout


@pytest.mark.long
def test_host_times_and_first_calls_are_measured(tmp_path):
    done = command(
        "bench", "--measure", "host", "first-call", "--provider", "cuda", "--out", tmp_path
    )
    assert done.returncode == 0, done.stderr
    results = load(tmp_path / "results.json")
    assert {m.provider for m in results.of("host") if m.figures["host_us"] > 0} == {"cuda", "torch"}
    (first_call,) = results.of("first-call")
    assert len(first_call.figures) == 4 and min(first_call.figures.values()) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 4096", "got '4096'; expected ROWSxWIDTH"),
        ("--shape 0x8", "got '0x8'; expected ROWSxWIDTH"),
        ("--provider apex", "invalid choice: 'apex'"),
        ("--operation qk --shape 33x128", "qk has 33 rows; expected a multiple of 32"),
        ("--operation router --shape 64x4", "router has 4 experts; expected 8 to 512"),
        ("--operation mtp --provider liger", "none of liger has such an operation"),
        ("--simulate --measure timed", "there is no GPU to time"),
        ("--minutes 0", "expected a number above 0"),
        ("--workers 0", "expected a whole number from 1 up"),
        ("--load missing.json", "No such file"),
    ],
)
def test_bad_options_are_named(tmp_path, arguments, message):
    done = command("bench", *arguments.split(), "--out", tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_failure_costs_only_its_own_job_and_rules_reach_the_worker():
    case = Case("norm", (24, 512))
    jobs = [
        Job("fails", "counted.measure", ("cuda", case), rules={"no_such_rule": 1}),
        Job("changed", "counted.measure", ("cuda", case), rules={"stacked_block_threads": 32}),
        Job("as it is", "counted.measure", ("cuda", case)),
    ]
    failed, changed, plain = run_jobs(jobs, Setting({}))
    assert failed.failed and "no_such_rule" in failed.reason
    assert changed.value["forward"]["busy_sms"] > plain.value["forward"]["busy_sms"]


def test_jobs_past_the_time_limit_are_listed():
    jobs = [Job("", "machine.describe")] * 2
    outcomes = run_jobs(jobs, Setting({}), deadline=time.monotonic() + 0.05)
    assert outcomes == [Outcome(reason=OUT_OF_TIME)] * 2


@pytest.mark.long
def test_a_rehearsed_sweep_runs_each_value_and_proposes_nothing(tmp_path):
    done = command(
        "bench.sweep", "--rehearse", "--rule", "min_stages", "--workers", 1, "--out", tmp_path
    )
    assert done.returncode == 0, done.stderr
    stored = json.loads((tmp_path / "sweep.json").read_text())
    assert [(t["ratios"], t["reason"]) for t in stored["trials"]] == [({}, None)] * 2
    assert stored["proposals"] == {}


def trial(value, *times, spread=0.1):
    def outcome(time):
        if time is None:
            return Outcome(reason="refused", failed=True)
        return Outcome({"backward": {"device_us": time, "spread_us": spread}})

    return sweep.compare(
        "min_stages", value, {n: (outcome(100), outcome(t)) for n, t in enumerate(times)}
    )


def test_a_sweep_proposes_only_a_clear_gain_that_hurts_no_case():
    assert sweep.proposals([trial(6, 90, 92), trial(1, 95, 96)]) == {"min_stages": 6}
    refused = [trial(6, 99, 99), trial(6, 70, 105), trial(6, 80, None), trial(6, 95, 95, spread=8)]
    assert sweep.proposals(refused) == {}


def test_a_sweep_fails_if_all_was_refused_but_not_if_time_ran_out():
    late = sweep.compare("min_stages", 6, {"case": (Outcome(reason=OUT_OF_TIME),) * 2})
    assert not sweep.has_failed([late])
    assert not sweep.has_failed([trial(6, None), trial(1, 95), late])
    assert sweep.has_failed([trial(6, None), late])


@pytest.fixture
def tuned_file(tmp_path):
    """Beside a copy of the module that reads it."""
    shutil.copy(rules.__file__, tmp_path)
    return Path(shutil.copy(rules.TUNED_FILE, tmp_path))


def rules_beside(tuned_file):
    return dataclasses.asdict(runpy.run_path(str(tuned_file.with_name("rules.py")))["RULES"])


def test_proposals_reach_every_rule_and_add_to_earlier_ones(tuned_file):
    current = dataclasses.asdict(rules.RULES)
    tried = {name: sweep.candidates(value, 90)[-1] for name, value in current.items()}
    proposals = json.loads(json.dumps(tried))
    for name, value in proposals.items():
        sweep.apply({name: value}, tuned_file)
    assert rules_beside(tuned_file) == proposals != current


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"stages": 2}, "no rule named stages"),
        ({"max_stages": 2.5}, "max_stages is 2.5; expected a value of type int"),
        ({"evict_first_on": 90}, "evict_first_on is 90; expected a value of type list"),
    ],
)
def test_a_wrong_proposal_changes_nothing(tuned_file, wrong, message):
    with pytest.raises(ValueError, match=message):
        sweep.apply({"min_stages": 1} | wrong, tuned_file)
    assert tuned_file.read_text() == rules.TUNED_FILE.read_text()


def test_the_sweep_turns_a_rule_on_or_off_for_this_architecture_alone():
    assert sweep.candidates((90,), 100) == [(90, 100)]
    assert sweep.candidates([90, 100], 90) == [(100,)]


def test_the_sweep_names_only_rules_that_exist():
    assert set(sweep._PROBES) <= set(dataclasses.asdict(rules.RULES))


@pytest.fixture
def gpu_check(monkeypatch):
    spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "scripts" / "gpu_check.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "gpu_check", module)
    spec.loader.exec_module(module)
    return module


def test_the_gpu_script_reports_each_ending_and_leaves_no_process(gpu_check, tmp_path):
    log = io.StringIO()

    def run(script, seconds):
        step = gpu_check.Step("step", ["sh", "-c", script])
        step.run(time.monotonic() + seconds, log)
        return step

    assert run("echo fine", 60).status == "passed"
    assert run("echo bad >&2; exit 3", 60).status == "FAILED"
    assert "[step] fine\n" in log.getvalue() and "[step] bad\n" in log.getvalue()
    assert run("true", -1).status == "not run"
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert run(f"sleep 100 >{pipe} & exec sleep 100", 0.5).status == "cut short"
    os.set_blocking(reader, True)
    start = time.monotonic()
    assert os.read(reader, 1) == b""  # returns once the orphan has ended
    os.close(reader)
    assert time.monotonic() - start < 50


def test_the_gpu_script_logs_a_line_while_its_step_still_runs(gpu_check, tmp_path):
    path = tmp_path / "log.txt"
    script = f"echo $((6 * 7)); until grep -q '] 42$' {path}; do sleep 0.1; done"
    step = gpu_check.Step("step", ["sh", "-c", script])
    with path.open("w") as log:
        step.run(time.monotonic() + 60, log)
    assert step.status == "passed"
