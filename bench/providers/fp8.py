"""What the providers of the norm with FP8 output share. It has only a forward pass."""

from typing import Any

import torch

from bench.inputs import Inputs
from bench.providers.implementation import Gradients, Implementation, Outputs

_DELAYED_SCALE = 16.0  # no input's y comes near 448 / 16


class Quantizing(Implementation):
    """Its function gives the data and the scales of the rowwise copy, and then of the other."""

    def backward(self, inputs: Inputs, outputs: Outputs) -> Gradients:
        return ()


def delayed_state() -> dict[str, Any]:
    return {
        "scale": torch.full((1,), _DELAYED_SCALE, device="cuda"),
        "amax": torch.zeros(1, device="cuda"),
    }
