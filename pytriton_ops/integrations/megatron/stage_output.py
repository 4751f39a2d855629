"""Finds the device for the MoE and MTP loss scales, whatever a pipeline stage returns."""

from typing import Any

import torch

from pytriton_ops.runtime import torch_private


def device_for_loss_scales(_stock: Any, tensor: Any) -> torch.device:
    """Stands in for `schedules.get_tensor_device`, which reads a dict's first value only.

    The scales go where the losses are. A host tensor in the output, such as a list of lengths,
    says nothing about that.
    """
    for leaf in torch_private.tree_leaves(tensor):
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            return leaf.device
    return torch.device("cuda", torch.cuda.current_device())
