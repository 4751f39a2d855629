"""Buffers of awkward kinds in compiled code. tests/system/composition has the ordinary ones."""

import torch
from torch._inductor.cudagraph_trees import get_manager

from pytriton_ops import attach_loss, rms_norm
from tests.support.processes import run_in_process

COMPILERS = [{}, {"mode": "reduce-overhead"}, {"backend": "cudagraphs"}]
HIDDEN = 8


def rows():
    return torch.ones(4, HIDDEN, device="cuda", requires_grad=True)


def add_to(buffer, weight, x):
    """Adds 8 to each element."""
    return rms_norm(x * 2, weight, 0.0, weight_grad_into=buffer) * 2


def views_given_to_one_compiled_block(compile):
    """It is compiled for the first, which alone is aligned."""
    weight, bucket = torch.ones(HIDDEN, device="cuda", requires_grad=True), torch.zeros(27).cuda()
    block, views = compile(add_to), [bucket[start : start + HIDDEN] for start in (0, 9, 18)]
    for _ in range(4):
        for view in views:
            weight.grad = None
            block(view, weight, rows()).sum().backward()
    assert bucket.tolist() == ([32] * HIDDEN + [0]) * 3


def views_taken_inside(compile):
    weight, bucket = torch.ones(HIDDEN, device="cuda", requires_grad=True), torch.zeros(20).cuda()
    block = compile(lambda x: add_to(bucket[3:11], weight, x) + add_to(bucket[12:], weight, x))
    for _ in range(4):
        weight.grad = None
        block(rows()).sum().backward()
    assert bucket.tolist() == [0] * 3 + [32] * HIDDEN + [0] + [32] * HIDDEN


def scales_that_are_views(compile):
    scales, block = torch.zeros(4, device="cuda"), compile(attach_loss)
    for step, scale in enumerate(scales.unbind(), 1):
        loss = torch.ones((), device="cuda", requires_grad=True)
        output = block(rows(), loss, scale)
        scales.fill_(step)
        output.sum().backward()
        assert loss.grad.item() == step


def in_every_mode():
    for options in COMPILERS:
        for check in views_given_to_one_compiled_block, views_taken_inside, scales_that_are_views:
            torch.compiler.reset()
            check(lambda function, options=options: torch.compile(function, **options))
            if "mode" in options and check is views_taken_inside:
                assert any(get_manager(0).roots.values()), "the rest should still be in graphs"


def test_views_of_a_bucket():
    run_in_process(in_every_mode, caching_allocator=True)
