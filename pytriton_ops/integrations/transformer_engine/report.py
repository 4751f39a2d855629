"""What the patch has done so far."""

from collections import Counter
from dataclasses import dataclass, field

from pytriton_ops.integrations import comparison
from pytriton_ops.integrations.patch import Report


@dataclass(eq=False, repr=False)
class PatchReport(Report):
    """Counts of calls, which grow as the model runs. Replays of a CUDA graph make no calls.

    Attributes:
        served: Those that we ran, by the name of TE's function.
        fused: The served forwards that also quantised, by scaling.
        quantized_by_te: The served forwards that TE's quantiser followed, by reason.
        returned_to_te: Those that ran on TE's kernels, by reason.
    """

    served: Counter[str] = field(default_factory=Counter)
    fused: Counter[str] = field(default_factory=Counter)
    quantized_by_te: Counter[str] = field(default_factory=Counter)
    returned_to_te: Counter[str] = field(default_factory=Counter)

    def __repr__(self) -> str:
        fused = [f"  fused {calls}: {scaling} scaling" for scaling, calls in self.fused.items()]
        return "\n".join([super().__repr__(), *fused])  # the FP8 output is the last part


def count(counter: Counter[str], key: str) -> None:
    """The check of another library's part may call TE, and is no call of the model's."""
    if not comparison.is_running():
        counter[key] += 1
