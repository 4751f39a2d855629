"""Random inputs for each operation. Every provider gets the same ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

import gpusim
from bench.cases import KEY_VALUE_HEADS, QUERY_HEADS, TOPK, Case

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EPS = 1e-5
AUX_COEFF, Z_COEFF, MTP_FACTOR = 1e-2, 1e-3, 0.1
_VOCABULARY = 128_000


@dataclass(frozen=True)
class Inputs:
    tensors: tuple[Tensor, ...]
    output_grads: tuple[Tensor, ...]  # for the leading outputs; the others have no gradient

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.requires_grad)

    def copy(self) -> "Inputs":
        """The same values and strides in other memory."""
        return Inputs(tuple(map(_on_gpu, self.tensors)), tuple(map(_on_gpu, self.output_grads)))


def work_device() -> str:
    """Where inputs are drawn and results checked. The simulator would only add copies."""
    return "cpu" if gpusim.is_active() else "cuda"


def make_inputs(case: Case, device: str | None = None) -> Inputs:
    """Draws them on `device`, and returns them on the GPU."""
    dtype = DTYPES[case.dtype]
    torch.manual_seed(0)
    with torch.device(device or work_device()):
        if case.is_cross_entropy:
            return _cross_entropy_inputs(case, dtype).copy()
        draw = _norm_inputs if case.is_norm or case.fp8 else _loss_inputs
        return draw(case, dtype).copy()


def _norm_inputs(case: Case, dtype: torch.dtype) -> Inputs:
    rows, hidden = case.shape
    if case.operation == "qk":
        heads = QUERY_HEADS + 2 * KEY_VALUE_HEADS
        x = torch.randn(rows // QUERY_HEADS, heads, hidden, dtype=dtype)[:, :QUERY_HEADS]
    else:
        x = torch.randn(rows, hidden, dtype=dtype)
    x *= (torch.rand(*x.shape[:-1], 1) * 3 + 0.5).to(dtype)  # so that another row's rstd shows
    # With dy partly along x, the mean term of dx is far larger than the tolerance.
    dy = torch.randn(x.shape, dtype=dtype).add_(x, alpha=0.1).mul_(1 / 16)
    weight = (torch.randn(hidden) / 4 + 1).to(dtype)
    if case.has_gate:
        # Mamba2's gate is a slice of a wider projection.
        gate = torch.randn(rows, hidden * (2 if case.group_size else 1), dtype=dtype)[:, :hidden]
        return Inputs(tuple(t.detach().requires_grad_() for t in (x, gate, weight)), (dy,))
    if case.operation == "add":
        tensors = (x, torch.randn_like(x), weight)
        return Inputs(tuple(t.requires_grad_() for t in tensors), (dy, torch.randn_like(x) / 32))
    return Inputs((x.requires_grad_(), weight.requires_grad_()), (dy,))


def _loss_inputs(case: Case, dtype: torch.dtype) -> Inputs:
    tokens, width = case.shape
    loss_scale = torch.tensor(4096.0)  # keeps fp16 gradients normal
    if case.operation == "mtp":
        labels = torch.randint(_VOCABULARY, (1, tokens))
        mask = (torch.rand(1, tokens) < 0.9).float()
        losses = [(torch.rand(1, tokens) * 8).to(dtype).requires_grad_() for _ in range(width)]
        return Inputs((labels, mask, *losses), (loss_scale,))

    # A row's logits are distinct in any dtype, since providers break ties differently.
    preference = torch.randn(tokens, width) + torch.randn(width) / 2
    ranks = preference.argsort().argsort()
    logits = (ranks - width // 2) / 32
    if case.operation == "router":
        return Inputs((logits.to(dtype).requires_grad_(),), (loss_scale, loss_scale))
    counts = (ranks >= width - TOPK).sum(0)
    return Inputs((logits.softmax(-1).to(dtype).requires_grad_(), counts), (loss_scale,))


def _cross_entropy_inputs(case: Case, dtype: torch.dtype) -> Inputs:
    tokens, words = case.shape
    if case.operation == "ce":
        leaves = [torch.randn(tokens, words, dtype=dtype)]
    else:
        leaves = [torch.randn(rows, case.features, dtype=dtype) for rows in (tokens, words)]
        leaves[1] *= case.features**-0.5
    loss_grad = 512 * (1 + torch.rand(tokens))  # each token's own, with a loss scale
    labels = torch.randint(words, (tokens,))
    return Inputs((*(leaf.requires_grad_() for leaf in leaves), labels), (loss_grad,))


def _on_gpu(tensor: Tensor) -> Tensor:
    """Copies the whole storage, so that a view keeps its gaps."""
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.detach().as_strided((elements,), (1,), 0).to("cuda", copy=True)
    copy = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(tensor.requires_grad)
