"""cuDNN's norm, through its Python front end (the package nvidia-cudnn-frontend)."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.cases import EPS, Case
from bench.providers import Unavailable
from bench.providers.implementation import Implementation, after_add, require_real_gpu


def build(_variant: None, case: Case, _sm_margin: int) -> Implementation:
    require_real_gpu()
    graphs = _graphs(case)

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return _Norm.apply(x.contiguous(), weight, *graphs)

    return Implementation(after_add(norm) if case.operation == "add" else norm, own_host_code=False)


class _Graph:
    """One cuDNN operation. Its tensors are declared in the order in which a call gives them."""

    def __init__(self) -> None:
        import cudnn

        fp32 = cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(
            intermediate_data_type=fp32, compute_data_type=fp32, handle=_handle()
        )
        self._declared: list[Any] = []

    def input(self, like: Tensor) -> Any:
        self._declared.append(self.graph.tensor_like(like))
        return self._declared[-1]

    def finish(self, *outputs: tuple[Any, torch.dtype]) -> None:
        import cudnn

        for output, dtype in outputs:
            output.set_output(True).set_data_type(dtype)
            self._declared.append(output)
        try:
            self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        except cudnn.cudnnGraphNotSupportedError as error:
            raise Unavailable(f"cuDNN has no kernel for it: {error}") from error

    def __call__(self, *tensors: Tensor) -> None:
        import cudnn

        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        workspace = torch.empty(self.graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
        bound = dict(zip(self._declared, (tensor.detach() for tensor in tensors), strict=True))
        self.graph.execute(bound, workspace, handle=_handle())


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, forward: _Graph, backward: _Graph) -> Tensor:
        y = torch.empty_like(x)
        rstd = x.new_empty(x.shape[:-1].numel(), 1, 1, 1, dtype=torch.float32)
        forward(_as_rows(x), _as_rows(weight), _epsilon(), _as_rows(y), rstd)
        ctx.save_for_backward(x, weight, rstd)
        ctx.graph = backward
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, rstd = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), torch.empty_like(weight)
        ctx.graph(*map(_as_rows, (dy.contiguous(), x, weight)), rstd, *map(_as_rows, (dx, dweight)))
        return dx, dweight, None, None


def _graphs(case: Case) -> tuple[_Graph, _Graph]:
    import cudnn

    dtype = case.torch_dtype
    x = torch.empty(*case.shape, 1, 1, dtype=dtype, device="cuda")
    weight, rstd = x[:1], x.new_empty(case.rows, 1, 1, 1, dtype=torch.float32)

    forward = _Graph()
    y, inverse_deviation = forward.graph.rmsnorm(
        norm_forward_phase=cudnn.norm_forward_phase.TRAINING,
        input=forward.input(x),
        scale=forward.input(weight),
        epsilon=forward.input(_epsilon()),
    )
    forward.finish((y, dtype), (inverse_deviation, torch.float32))

    backward = _Graph()
    dx, dweight, _ = backward.graph.rmsnorm_backward(
        grad=backward.input(x),
        input=backward.input(x),
        scale=backward.input(weight),
        inv_variance=backward.input(rstd),
        has_dbias=False,
    )
    backward.finish((dx, dtype), (dweight, dtype))
    return forward, backward


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1], 1, 1)


@cache
def _epsilon() -> Tensor:
    return torch.full((1, 1, 1, 1), EPS)  # on the host, so that it is passed by value


@cache
def _handle() -> Any:
    import cudnn

    return cudnn.create_handle()
