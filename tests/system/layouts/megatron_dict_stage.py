"""A pipeline whose first stage returns a dict, on Megatron's multi-module schedule.

Beside the language model runs a stand-in for a vision encoder, whose features a text-only batch
does not use. Their entry comes first and is a list, which Megatron alone cannot take.
"""

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.pipeline_parallel.multimodule_communicator import MultiModulePipelineCommunicator
from megatron.core.process_groups_config import (
    MultiModuleProcessGroupCollection,
    ProcessGroupCollection,
)

from pytriton_ops import keep_in_graph

MODULES = ("vision", "language")


class DictStage:
    def __init__(self, model):
        config, gpt = model.config, model.module
        stages = config.pipeline_model_parallel_size
        grid = HyperCommGrid([torch.distributed.get_world_size() // stages, stages], ["dp", "pp"])
        grid.create_pg("pp")
        groups = ProcessGroupCollection.use_mpu_process_groups()
        self.schedule_arguments = {
            "p2p_communicator": MultiModulePipelineCommunicator(
                dict.fromkeys(MODULES, grid), {name: [] for name in MODULES}, config
            ),
            "pg_collection": MultiModuleProcessGroupCollection(
                dict.fromkeys(MODULES, groups), "language"
            ),
        }
        config.finalize_model_grads_func = lambda chunks, tokens, **_: finalize_model_grads(
            chunks, tokens
        )
        self.set_language_input, gpt.set_input_tensor = gpt.set_input_tensor, self.set_input_tensor

    def set_input_tensor(self, inputs):
        self.features = inputs[0].get("vision")
        self.set_language_input(inputs[0].get("language"))

    def output(self, language):
        if parallel_state.is_pipeline_last_stage():
            return keep_in_graph(language, self.features)
        features = torch.ones(3, 1, 4, device="cuda", requires_grad=True).clone()
        return {"vision": [features], "language": language}
