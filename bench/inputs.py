"""A case's inputs, from the table of operations. Every provider gets the same ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

import gpusim
from bench.cases import KEY_VALUE_HEADS, QUERY_HEADS, Case
from pytriton_ops.operations.table import OPERATIONS


@dataclass(frozen=True)
class Inputs:
    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    output_grads: tuple[Tensor, ...]  # for the leading outputs; the others have no gradient

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.requires_grad)

    def copy(self) -> "Inputs":
        """The same values and strides in other memory."""
        tensors, grads = (tuple(map(_on_gpu, each)) for each in (self.tensors, self.output_grads))
        return Inputs(self.names, tensors, grads)


def work_device() -> str:
    """Where inputs are drawn and results checked. The simulator would only add copies."""
    return "cpu" if gpusim.is_active() else "cuda"


def make_inputs(case: Case, device: str | None = None) -> Inputs:
    """Draws them on `device`, and returns them on the GPU."""
    operation = case.entry()
    # FP8's own inputs round to themselves, where a model's do not.
    draw = OPERATIONS["rms_norm"].inputs if case.fp8 else operation.inputs
    options = {"features": case.features, "sequences": 1, **operation.options}
    torch.manual_seed(0)
    with torch.device(device or work_device()):
        tensors, grads = draw(operation.size, **options)
    if case.operation == "qk":
        heads = (-1, QUERY_HEADS, case.width)
        tensors["x"] = _as_slice(tensors["x"].view(heads), QUERY_HEADS + 2 * KEY_VALUE_HEADS)
        grads = (grads[0].view(heads),)
    elif case.operation == "gated-groups":  # Mamba2's gate is part of a wider projection
        tensors["gate"] = _as_slice(tensors["gate"], 2 * case.width)
    return Inputs(tuple(tensors), tuple(tensors.values()), grads).copy()


def _as_slice(tensor: Tensor, whole: int) -> Tensor:
    """The same values, at the start of a second dimension of this length."""
    wider = tensor.new_zeros(len(tensor), whole, *tensor.shape[2:])
    return wider[:, : tensor.shape[1]].copy_(tensor.detach()).detach().requires_grad_()


def _on_gpu(tensor: Tensor) -> Tensor:
    """Copies the whole storage, so that a view keeps its gaps."""
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.detach().as_strided((elements,), (1,), 0).to("cuda", copy=True)
    copy = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(tensor.requires_grad)
