"""The factor by which an attached loss enters the backward pass."""

from typing import Literal

import torch

from pytriton_ops.runtime.checks import (
    check_choice,
    check_integer,
    check_number,
    check_scalar_tensor,
)


class LossScale:
    """A float32 scale for `attach_loss`, at a fixed address on the device. It starts at 1.

    `update` follows Megatron-Core, whose gradients are averaged over context-parallel ranks. For a
    gradient scale S and M microbatches:

                  default       per_token
        "moe"     S * cp / M    S
        "mtp"     S / M         S

    In the default mode Megatron puts the MTP loss's cp into the loss itself. So with an "mtp"
    scale, multiply the `factor` of `mtp_loss` by cp.

    Attributes:
        kind: "moe" or "mtp".
        value: The scale, a tensor of no dimensions.
    """

    def __init__(self, kind: Literal["moe", "mtp"], device: torch.device | str | int) -> None:
        check_choice("kind", kind, ("moe", "mtp"))
        self.kind = kind
        self.value = torch.ones((), dtype=torch.float32, device=device)

    def update(
        self,
        grad_scale: float | torch.Tensor = 1.0,
        *,
        num_microbatches: int = 1,
        cp_size: int = 1,
        per_token: bool = False,
    ) -> None:
        """Sets the scale in place, without synchronising. Backward passes from now on use it.

        Args:
            grad_scale: What the main loss is multiplied by, as by a float16 gradient scaler: a
                number, or a tensor of one element on the same device.
            num_microbatches: How many microbatches the step averages over.
            cp_size: How many context-parallel ranks the gradients are averaged over.
            per_token: Gradients are summed instead, and divided by the step's token count.
        """
        check_integer("num_microbatches", num_microbatches, 1)
        check_integer("cp_size", cp_size, 1)
        factor = 1.0 if per_token else (cp_size if self.kind == "moe" else 1) / num_microbatches
        if isinstance(grad_scale, torch.Tensor):
            check_scalar_tensor("grad_scale", grad_scale, self.value.device)
            torch.mul(grad_scale.detach().float().reshape(()), factor, out=self.value)
        else:
            check_number("grad_scale", grad_scale)
            self.value.fill_(grad_scale * factor)

    def __repr__(self) -> str:
        return f"LossScale({self.kind!r}, device={str(self.value.device)!r})"
