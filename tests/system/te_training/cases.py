"""Tiny models in the shapes of real ones, and the ways to train them."""

from typing import NamedTuple

WIDTH = 128  # of every norm, since each width is another set of kernels to compile
VOCAB, TOKENS = 128, 128
STEPS = 2  # delayed scaling's second step uses what the first measured

_MOE = {
    "num_moe_experts": 2,  # each token takes both, so that no rounding can change its route
    "moe_ffn_hidden_size": WIDTH,
    "moe_aux_loss_coeff": 0.01,
    "moe_z_loss_coeff": 0.1,
    "moe_router_dtype": "fp32",
}
SHAPES = {
    "llama": {"num_query_groups": 2, "num_attention_heads": 4},
    "qwen3_moe": {**_MOE, "qk_layernorm": True, "fused_residual_rmsnorm": True},
    "deepseek_v3": {
        **_MOE,
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": WIDTH,
        "kv_lora_rank": WIDTH,
        "qk_head_dim": WIDTH,
        "qk_pos_emb_head_dim": WIDTH,
        "v_head_dim": WIDTH,
        "rope_type": "rope",
        "num_layers": 2,
        "moe_layer_freq": [0, 1],
        "moe_shared_expert_intermediate_size": 2 * WIDTH,
        "moe_router_score_function": "sigmoid",
        "moe_router_load_balancing_type": "seq_aux_loss",
        "mtp_num_layers": 1,
    },
    "hybrid": {**_MOE, "num_layers": 2, "mtp_num_layers": 1},
}
# Ours, and Megatron's name for each.
RECIPES = {"delayed": "delayed", "current": "tensorwise", "block": "blockwise", "mxfp8": "mxfp8"}
LAYOUTS = {
    "alone": {},
    "sp": {"tensor_model_parallel_size": 2},
    "cp": {"context_parallel_size": 2},
}


class Case(NamedTuple):
    shape: str
    precision: str  # "bf16", or a key of RECIPES
    layout: str = "alone"

    def __str__(self):
        return "-".join(self)
