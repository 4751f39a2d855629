"""The tiny model as formulas in torch operators, trained on one rank on the CPU.

It has attention with q/k norms, a mixture of experts with balance and z losses, and MTP heads.
Every token uses every expert, so that a near tie in the router cannot change the main loss.
"""

from collections import Counter

import torch
import torch.nn.functional as F

from tests.system.layouts.torch_case import VOCABULARY

HIDDEN, HEAD, EXPERTS, TOPK, DEPTH = 32, 16, 4, 2, 2
# Large, so that each of these losses makes up much of some gradient.
AUX_COEFF, Z_COEFF, MTP_FACTOR = 1.0, 0.02, 0.5


def initial_parameters(layers):
    block = {
        "attention_norm": (HIDDEN,),
        "qkv": (3 * HIDDEN, HIDDEN),
        "q_norm": (HEAD,),
        "k_norm": (HEAD,),
        "moe_norm": (HIDDEN,),
        "router": (EXPERTS, HIDDEN),
        "experts": (EXPERTS * HIDDEN, HIDDEN),
    }
    shapes = {"embedding": (VOCABULARY, HIDDEN)}
    for layer in range(layers):
        shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
    for depth in range(1 + DEPTH):
        shapes |= {f"norms.{depth}": (HIDDEN,), f"heads.{depth}": (VOCABULARY, HIDDEN)}
    generator = torch.Generator().manual_seed(0)
    return {
        f"{name}.weight": (0.2 * torch.randn(shape, generator=generator) + (len(shape) == 1))
        .bfloat16()
        .float()
        for name, shape in shapes.items()
    }


def attention(q, k, v, q_positions, k_positions):
    """Causal, on [batch, position, head, channel]."""
    scores = torch.einsum("bqhc,bkhc->bhqk", q.float(), k.float()) / HEAD**0.5
    scores = scores.masked_fill(k_positions > q_positions[:, None], -torch.inf)
    return torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1), v.float()).flatten(2).to(q.dtype)


def mixture(logits, outputs):
    outputs = outputs.unflatten(-1, (EXPERTS, HIDDEN))
    return (logits.softmax(-1)[..., None] * outputs.tanh()).sum(-2).to(outputs.dtype)


def token_losses(logits, labels):
    return -logits.float().log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)


def _refuse_near_ties(logits):
    """There rounding decides a count, and two correct runs part by far more than it."""
    last_in, first_out = logits.detach().topk(TOPK + 1).values[:, -2:].T
    assert (last_in - first_out).min() > 1e-5, "this case's data has a near tie in the router"


def _mean_losses(layers, parameters, tokens, labels, mask):
    def norm(name, x):
        weight = parameters[f"{name}.weight"].float()
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight).to(x.dtype)

    def linear(name, x):
        return F.linear(x, parameters[f"{name}.weight"].to(x.dtype))

    losses = dict.fromkeys(["aux", "z", "mtp"], 0)
    x, positions = parameters["embedding.weight"][tokens], torch.arange(tokens.shape[1])
    for block in (f"blocks.{layer}" for layer in range(layers)):
        qkv = linear(f"{block}.qkv", norm(f"{block}.attention_norm", x))
        q, k, v = qkv.unflatten(-1, (3, HIDDEN // HEAD, HEAD)).unbind(2)
        q, k = norm(f"{block}.q_norm", q), norm(f"{block}.k_norm", k)
        x = x + attention(q, k, v, positions, positions)
        normed = norm(f"{block}.moe_norm", x)
        logits = linear(f"{block}.router", normed.float())
        x = x + mixture(logits, linear(f"{block}.experts", normed))

        valid = logits[mask]
        if x.dtype == torch.float32:
            _refuse_near_ties(valid)
        shares = valid.topk(TOPK).indices.flatten().bincount(minlength=EXPERTS) / (
            TOPK * len(valid)
        )
        losses["aux"] += AUX_COEFF * EXPERTS * (shares * valid.softmax(-1).mean(0)).sum()
        losses["z"] += Z_COEFF * valid.logsumexp(-1).square().mean()

    for depth in range(1 + DEPTH):
        logits = linear(f"heads.{depth}", norm(f"norms.{depth}", x))[:, : x.shape[1] - depth]
        counted = token_losses(logits, labels[:, depth:])[mask[:, depth:]]
        mean = counted.sum() / max(len(counted), 1)
        if depth == 0:
            losses["main"] = mean
        else:
            losses["mtp"] += MTP_FACTOR / DEPTH * mean
    return losses


def train(case):
    """For each step, (losses, gradients). A microbatch counts in proportion to its tokens."""
    dtype = torch.bfloat16 if case.precision == "bf16" else torch.float32
    initial = initial_parameters(case.layers)
    parameters = {name: value.to(dtype).requires_grad_() for name, value in initial.items()}
    optimizer, history = case.new_optimizer(parameters.values()), []
    for step in range(case.steps):
        optimizer.zero_grad()
        microbatches = [each for rank in case.batch(step) for each in rank if each.mask.any()]
        token_count, totals = sum(each.mask.sum() for each in microbatches), Counter()
        for microbatch in microbatches:
            cast = {name: value.to(case.compute_dtype) for name, value in parameters.items()}
            losses = _mean_losses(case.layers, cast, *microbatch)
            share = microbatch.mask.sum() / token_count
            (share * sum(losses.values())).backward()
            totals.update({name: (share * loss).item() for name, loss in losses.items()})
        history.append((totals, {name: value.grad.clone() for name, value in parameters.items()}))
        optimizer.step()
    return history
