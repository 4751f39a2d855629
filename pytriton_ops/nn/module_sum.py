"""The exact sum of a norm with `exact_weight_grad=True`, between a backward pass and its finish.

The sum stands for a part of `weight.grad`, so it follows what is done to that: `zero_grad` empties
it. Where it cannot tell what was meant, and before a step that would miss it, it raises.
"""

import traceback
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from pytriton_ops.nn.main_grad import is_under_megatrons_ddp
from pytriton_ops.norm.exact.exact_sum import ExactSum
from pytriton_ops.runtime import backward_pass, delivery, optimizer_guard, torch_private
from pytriton_ops.runtime.gradient_sink import Leaf

_REMEDY = "expected pytriton_ops.finish_exact_weight_grads(model) after the step's last backward"


class ModuleSum(ExactSum):
    """It is no buffer: DDP would overwrite one with rank 0's, and `to_empty` with garbage."""

    is_waiting = False  # whether it holds a gradient that has not been finished
    _is_replayed = False  # whether a CUDA graph adds to it, unseen
    _parameters: dict[str, Any] | None = None  # the module's
    # The last two that the module was given. Under FSDP2 one is gathered and the other sharded.
    _weights: tuple[Tensor, ...] = ()
    _left: tuple[Tensor, weakref.ref[Tensor], int | None] | None = None  # weight, grad, version

    def follow(self, module: nn.Module, moves: bool) -> None:
        """Takes note of the module's weight and, if it `moves`, goes to that weight's device."""
        weight: Any = module._parameters["weight"]
        self._parameters = module._parameters
        if not self._weights or self._weights[-1] is not weight:
            self._weights = *self._weights[-1:], weight
        if self.device != weight.device and (moves or self._state.is_meta):
            with torch.inference_mode(False):
                moved = torch.zeros_like(self._state, device=weight.device)
                self._state = moved if self._state.is_meta else moved.copy_(self._state)
        delivery.make_known_to_graphs(self)
        optimizer_guard.ask_before_each_step(self)

    def check(self, weight: Tensor) -> None:
        super().check(weight)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.note_forward()

    def note_forward(self) -> None:
        self.check_grad_was_kept()

    def accepts(self, leaves: list[Leaf]) -> bool:
        """`functional_call` may have lent the module a weight that the finish would not find."""
        if len(leaves) != 1 or leaves[0].variable is not (self._parameters or {}).get("weight"):
            return False
        if not backward_pass.accumulates_into(leaves[0]):
            return False
        used: Any = leaves[0].variable
        if self.is_waiting and is_under_megatrons_ddp(used) and not used.grad_added_to_main_grad:
            self._discard()  # its zero_grad_buffer has cleared the flag
        self.check_grad_was_kept()
        return True

    def note_added(self, leaves: list[Leaf], weight: Tensor) -> Tensor:
        """DDP and Megatron wait for every parameter's gradient, so they get zeros to reduce."""
        used = leaves[0].variable
        self.is_waiting, self._left = True, None
        self._is_replayed |= weight.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_under_megatrons_ddp(used):
            used.grad_added_to_main_grad = used.zero_out_wgrad = True
        else:
            # A zero-bubble pipeline adds to the gradient after the pass.
            is_final = backward_pass.wants_everything()
            backward_pass.when_finished(lambda: self._watch_grad(used, is_final))
        return weight.new_zeros(weight.shape)

    def note_finished(self) -> None:
        self.is_waiting, self._left = False, None

    def check_step(self, stepped: list[Tensor]) -> None:
        if not (self.is_waiting or self._is_replayed) or not self._is_among(stepped):
            return
        complaint = (
            "the optimizer would step while the gradient of a norm with exact_weight_grad=True "
            f"is still in its exact sum; {_REMEDY}"
        )
        if self._is_replayed:  # the finish may be replayed too, so only the device knows
            torch_private.assert_on_device(~self._state.any(), complaint)
        else:
            raise RuntimeError(complaint)

    def _is_among(self, stepped: list[Tensor]) -> bool:
        """Tensors that are no parameters may be master copies of a weight, or shards of it."""
        own = {id(each) for each in (*self._weights, (self._parameters or {}).get("weight"))}
        has_copies = any(w.dtype.itemsize == 2 or hasattr(w, "main_grad") for w in self._weights)
        return any(
            id(each) in own or (has_copies and not isinstance(each, nn.Parameter))
            for each in stepped
        )

    def _watch_grad(self, used: Tensor, is_final: bool) -> None:
        sharded = [w for w in self._weights if w is not used and hasattr(w, "device_mesh")]
        weight = sharded[0] if sharded else used
        if self.is_waiting and (grad := _gradient_of(weight)) is not None:
            this = weakref.ref(self)

            def on_release(_: Any) -> None:
                if (total := this()) is not None and _is_in_zero_grad():
                    total._discard()

            self._left = weight, weakref.ref(grad, on_release), grad._version if is_final else None

    def check_grad_was_kept(self, may_be_reduced: bool = False) -> None:
        """A trainer's own reduction of the zeros looks like zeroing them in place."""
        if self._left is None:
            return
        weight, left, version = self._left
        if (grad := _gradient_of(weight)) is not None:
            if may_be_reduced or version is None or (grad is left() and grad._version == version):
                return
            # DDP moves a gradient to a new bucket, whose one version any pass changes.
            is_in_pass = torch_private.current_pass_id() >= 0
            if grad._base is not None and (is_in_pass or grad is not left()):
                return
            if torch_private.local_part(grad).any():  # another use of the weight has added to it
                return
        self._discard()
        raise RuntimeError(
            "the gradient of a norm with exact_weight_grad=True was taken away or changed in place "
            f"while the rest of it was still in its exact sum, which is now discarded; {_REMEDY} "
            "and before that, or else zero_grad(set_to_none=True) to discard both"
        )

    def _discard(self) -> None:
        self.reset()
        self.note_finished()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a parameter has no gradient, so its sum is empty too."""
        return {"_shape": self._shape, "_state": torch.zeros_like(self._state)}


def exact_sum_of(module: Any, moves: bool = True) -> ModuleSum | None:
    """The module's sum, or None if its switch is off or its weight is no parameter of its own."""
    weight = module._parameters.get("weight")
    if not module.exact_weight_grad or not isinstance(weight, nn.Parameter):
        return None
    total = getattr(module, "_exact_sum", None)
    if not torch.compiler.is_compiling():
        return _up_to_date(module, moves)
    if total is None or total.device != weight.device:
        # A compiled backward cannot add to a tensor that its own forward made.
        return torch.compiler.disable(_up_to_date)(module, moves)
    return total


def _up_to_date(module: Any, moves: bool) -> ModuleSum:
    total, weight = getattr(module, "_exact_sum", None), module._parameters["weight"]
    if total is None:
        total = module._exact_sum = ModuleSum(weight.shape, device=weight.device)
    total.follow(module, moves)
    return total


def _gradient_of(weight: Tensor) -> Tensor | None:
    """The tensor that the finish will add to."""
    main_grad = getattr(weight, "main_grad", None)
    return weight.grad if main_grad is None else main_grad


def _is_in_zero_grad() -> bool:
    """Other code that sets `grad` to None may have moved the gradient, and not discarded it."""
    return any(frame.f_code.co_name == "zero_grad" for frame, _ in traceback.walk_stack(None))
