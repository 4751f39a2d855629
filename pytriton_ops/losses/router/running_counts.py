"""Makes checkpointed calls use, and add to, the running counts as uncheckpointed ones would.

A call adds when it first runs, and leaves a copy of the counts that it found with each checkpoint
around it. A recompute takes those copies in order, and adds nothing.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pytriton_ops.losses.router.checkpoints import Notes, Recompute, open_checkpoints
from pytriton_ops.runtime import backward_pass


class RunningCounts(NamedTuple):
    counts: torch.Tensor  # of the earlier microbatches
    update: bool  # whether to add this one's to them


@dataclass
class _Log:
    """What each call within one checkpoint found and did."""

    calls: list[RunningCounts] = field(default_factory=list)
    run: object = None  # the latest recompute
    position: int = 0  # of its next call
    # Megatron's router makes no call in a reentrant first pass, so its calls first run here.
    written_by: object = None


def running_counts_for_this_pass(
    counts: torch.Tensor | None, grad_enabled: bool
) -> RunningCounts | None:
    if counts is None:
        return None
    recompute, first_passes, hides_gradients = open_checkpoints()
    trains = grad_enabled or hides_gradients
    logs = [_log_in(notes) for notes in first_passes]
    if recompute is not None and (call := _replay(recompute, trains)) is not None:
        answer = RunningCounts(call.counts, update=False)
    else:
        logs += [] if recompute is None else [_log_in(recompute.notes)]
        answer = RunningCounts(counts, update=trains)
        call = RunningCounts(counts.clone(), trains) if logs else answer
    for log in logs:
        log.calls.append(call)
    return answer


def _log_in(notes: Notes) -> _Log:
    return notes.setdefault("pytriton_ops.running_counts", _Log())


def _replay(recompute: Recompute, trains: bool) -> RunningCounts | None:
    """The call that this one repeats, or None if it runs for the first time."""
    if (node := backward_pass.running_compiled_node()) and vars(node) is recompute.notes:
        raise RuntimeError(
            "running_counts is given, but the compiler has put router_losses into the backward "
            "pass, by which time the counts have changed; expected the call outside the compiled "
            "function, or an activation_memory_budget that lets its results be saved"
        )
    log = _log_in(recompute.notes)
    if log.run != recompute.run:
        log.run, log.position = recompute.run, 0
    if not log.calls:
        log.written_by = recompute.run
    if log.written_by == recompute.run:
        return None
    if log.position == len(log.calls):
        raise RuntimeError(
            "running_counts is given to more calls in a checkpoint's recompute than in its first "
            "pass; expected the same calls with and without gradients, or use_reentrant=False"
        )
    call = log.calls[log.position]
    log.position += 1
    if call.update and not trains:
        raise RuntimeError(
            "running_counts is given under no_grad inside a reentrant checkpoint, whose first pass "
            "cannot see that and has added to it; expected None there, or use_reentrant=False"
        )
    return call
