"""Causal attention for context parallelism and packed documents, which Megatron leaves to TE."""

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from tests.losses.reference import positions_of_rank


class GatheringAttention(torch.nn.Module):
    """Gathers every rank's keys and values."""

    def __init__(self, pg_collection, **_):
        super().__init__()
        self.group = pg_collection.cp

    def forward(self, query, key, value, attention_mask, packed_seq_params=None, **_):
        ranks = self.group.size()
        if packed_seq_params is None:
            boundaries = [0, len(query) * ranks]
        else:
            boundaries = packed_seq_params.cu_seqlens_q.tolist()
            query, key, value = (tensor[:, None] for tensor in (query, key, value))

        held = [positions_of_rank(boundaries, "zigzag", rank, ranks) for rank in range(ranks)]
        mine, theirs = held[self.group.rank()][:, None], torch.cat(held)
        starts = torch.tensor(boundaries)
        own_start = starts[torch.bucketize(mine, starts, right=True) - 1]
        hidden = ((theirs > mine) | (theirs < own_start)).cuda()

        both = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self.group)
        key, value = both.split([key.shape[-1], value.shape[-1]], -1)
        query = query.unflatten(2, (key.shape[2], -1))
        scores = torch.einsum("sbgqd,tbgd->bgqst", query, key) / query.shape[-1] ** 0.5
        probs = scores.float().masked_fill(hidden, -torch.inf).softmax(-1).to(value.dtype)
        return torch.einsum("bgqst,tbgd->sbgqd", probs, value).flatten(2)
