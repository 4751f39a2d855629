"""Matrix products for the timing-only mode, where cuBLAS cannot start: they only allocate."""

from typing import Any

import torch

PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")


def skipped_product(name: str, *args: Any, out: torch.Tensor | None = None, **_: Any) -> Any:
    if name.endswith("_"):
        return args[0]
    *_others, left, right = (each for each in args if isinstance(each, torch.Tensor))
    shape = (*left.shape[:-1], right.shape[-1])
    if out is not None:
        return out if out.shape == shape else out.resize_(shape)
    return left.new_empty(shape, dtype=args[-1] if isinstance(args[-1], torch.dtype) else None)
