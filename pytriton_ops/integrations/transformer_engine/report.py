"""What the patch has done so far."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PatchReport:
    """Counts of calls, which grow as the model runs. Replays of a CUDA graph make no calls.

    Attributes:
        served: Those that ran on our kernels, by the name of TE's function.
        fused: The served forwards that also quantised, by scaling.
        quantized_by_te: The served forwards that TE's quantiser followed, by reason.
        returned_to_te: Those that ran on TE's kernels, by reason.
    """

    served: Counter[str] = field(default_factory=Counter)
    fused: Counter[str] = field(default_factory=Counter)
    quantized_by_te: Counter[str] = field(default_factory=Counter)
    returned_to_te: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        served, returned = self.served.total(), self.returned_to_te.total()
        lines = [f"Served {served} calls, and returned {returned} to TE."]
        lines += [f"  served {n}: {name}" for name, n in self.served.items()]
        lines += [f"  fused with FP8 {n}: {scaling} scaling" for scaling, n in self.fused.items()]
        lines += [f"  quantised by TE {n}: {why}" for why, n in self.quantized_by_te.items()]
        lines += [f"  returned to TE {n}: {why}" for why, n in self.returned_to_te.items()]
        return "\n".join(lines)
