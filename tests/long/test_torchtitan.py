"""torchtitan's Trainer with the override: on eight ranks, compiled, and under CUDA graphs."""

import pytest

from tests.integrations.torchtitan.running import assert_same_training, run
from tests.integrations.torchtitan.test_trainer import FUSED, LLAMA, PP, QWEN, TP


@pytest.mark.simulator  # gloo cannot send from the memory of a real GPU
def test_fsdp_tp_and_pp_at_once():
    (stock,), (fused,) = run(1, [QWEN]), run(8, [f"{QWEN} {FUSED} {TP} {PP}"])
    assert_same_training(fused, stock)


@pytest.mark.parametrize("options", ["--compile.enable", "--training.no-disable-cuda-graphs"])
def test_compiled_and_captured(options):
    stock, fused = run(1, [LLAMA, f"{LLAMA} {FUSED} {options}"], caching_allocator=True)
    assert_same_training(fused, stock)
