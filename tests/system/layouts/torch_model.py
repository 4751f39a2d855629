"""The tiny model on the fused functions, as pipeline stages of one context-parallel rank."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytriton_ops import LossScale, RMSNorm, attach_loss, mtp_loss, mtp_targets, router_losses
from tests.losses.reference import positions_of_rank
from tests.system.layouts import torch_reference as tiny
from tests.system.layouts.torch_case import VOCABULARY
from tests.system.layouts.torch_reference import DEPTH, EXPERTS, HEAD, HIDDEN


class Context:
    """What the layers of one rank share."""

    def __init__(self, case, cp_group):
        self.case, self.cp_group = case, cp_group
        self.moe_scale, self.mtp_scale = LossScale("moe", "cuda"), LossScale("mtp", "cuda")
        self.main_scale = 1.0
        # Keyed, because recomputation and the pipeline's shape inference repeat forwards.
        self.log = {}

    def positions(self, length, rank=None):
        """A rank's zigzag share of a sequence."""
        rank = self.cp_group.rank() if rank is None else rank
        return positions_of_rank([0, length], "zigzag", rank, self.case.cp)

    def norm(self, hidden, **options):
        case = self.case
        return RMSNorm(hidden, exact_weight_grad=case.exact, backend=case.backend, **options)


class _GatherPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local, group):
        ctx.group = group
        shares = local.new_zeros(group.size(), *local.shape)
        shares[group.rank()] = local
        dist.all_reduce(shares, group=group)
        return torch.cat(shares.unbind(), 1)

    @staticmethod
    def backward(ctx, gradient):
        shares = torch.stack(gradient.chunk(ctx.group.size(), 1))
        dist.all_reduce(shares, group=ctx.group)
        return shares[ctx.group.rank()], None


class Block(nn.Module):
    def __init__(self, context, layer):
        super().__init__()
        self.context, self.layer = context, layer
        self.attention_norm = context.norm(HIDDEN, returns_residual=True)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.q_norm, self.k_norm = context.norm(HEAD), context.norm(HEAD)
        self.moe_norm = context.norm(HIDDEN, returns_residual=True)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = nn.Linear(HIDDEN, EXPERTS * HIDDEN, bias=False)

    def forward(self, *arguments):
        if kind := self.context.case.checkpointing:
            return checkpoint(self._forward, *arguments, use_reentrant=kind == "reentrant")
        return self._forward(*arguments)

    def _forward(self, x, mask, index):
        context, case = self.context, self.context.case
        normed, x = self.attention_norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, HIDDEN // HEAD, HEAD)).unbind(2)
        q, k = self.q_norm(q), self.k_norm(k)
        k, v = (_GatherPositions.apply(each, context.cp_group) for each in (k, v))
        positions = [context.positions(k.shape[1], rank).cuda() for rank in range(case.cp)]
        x = x + tiny.attention(q, k, v, positions[context.cp_group.rank()], torch.cat(positions))

        normed, x = self.moe_norm(x)
        logits = F.linear(normed.float(), self.router.weight.float())
        aux, z, counts = router_losses(
            logits,
            tiny.TOPK,
            aux_coeff=tiny.AUX_COEFF,
            z_coeff=tiny.Z_COEFF,
            valid=mask,
            group=context.cp_group,
            backend=case.backend,
        )
        weight = counts.sum() / tiny.TOPK if case.per_token else 1
        context.log["aux", self.layer, index] = weight * aux.detach()
        context.log["z", self.layer, index] = weight * z.detach()
        x = x + tiny.mixture(logits, self.experts(normed))
        return attach_loss(x, weight * (aux + z), context.moe_scale)


class Stage(nn.Module):
    """Some of the layers. The last stage returns the main loss, with the MTP loss attached."""

    def __init__(self, context, layers):
        super().__init__()
        self.context = context
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN) if 0 in layers else None
        self.blocks = nn.ModuleDict({str(layer): Block(context, layer) for layer in layers})
        heads = range(1 + DEPTH if context.case.layers - 1 in layers else 0)
        self.norms = nn.ModuleList(context.norm(HIDDEN) for _ in heads)
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, VOCABULARY, bias=False) for _ in heads)
        values = tiny.initial_parameters(context.case.layers)
        self.cuda().load_state_dict({name: values[name] for name, _ in self.named_parameters()})

    def forward(self, x, *, labels, mask, index):
        if self.embedding is not None:
            x = self.embedding(x)
        for block in self.blocks.values():
            x = block(x, mask, int(index))
        return self._loss(x, labels, mask, int(index)) if self.heads else x

    def _loss(self, x, labels, mask, index):
        context, case = self.context, self.context.case
        targets = mtp_targets(
            labels, mask, DEPTH, cp_group=context.cp_group, cp_layout="zigzag", backend=case.backend
        )
        main, *further = (
            tiny.token_losses(head(norm(x)), each)
            for norm, head, each in zip(
                self.norms, self.heads, [labels, *targets.labels], strict=True
            )
        )
        main = (main * mask).sum() / (1 if case.per_token else targets.main_count)
        options = {"per_token": case.per_token, "backend": case.backend}
        mtp = mtp_loss(further, targets, tiny.MTP_FACTOR, **options).loss
        context.log["main", None, index] = main.detach()
        context.log["mtp", None, index] = mtp.detach()
        # An "mtp" scale leaves it to the loss to undo the mean over context-parallel ranks.
        cp = 1 if case.per_token or case.mistake == "mtp without cp" else case.cp
        return attach_loss(context.main_scale * main[None], cp * mtp, context.mtp_scale)
