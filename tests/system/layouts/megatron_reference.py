"""The matrix's model on one rank, in float64 and plain torch. It imports neither library."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.system.layouts import megatron_case as model

METRIC_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


class Reference(NamedTuple):
    losses: list[dict[str, float]]  # what each step should log
    gradients: dict[str, torch.Tensor]  # of the last step


def train(case, world_size):
    weights = {name: w.double().requires_grad_() for name, w in model.initial_weights(case).items()}
    losses = []
    for _ in range(case.steps):
        objective, logged = _step(case, weights, case.data_parallel_size(world_size))
        found = torch.autograd.grad(objective, list(weights.values()), materialize_grads=True)
        gradients = dict(zip(weights, found, strict=True))
        losses.append(logged)
        with torch.no_grad():
            for name, weight in weights.items():
                weight -= model.LEARNING_RATE * gradients[name]
    return Reference(losses, gradients)


def _step(case, weights, replicas):
    """Each loss is a mean over its microbatch. Per-token mode weighs it by its tokens."""
    passes = [
        _Forward(case, weights, model.microbatch(case.batch, index))
        for index in range(model.MICROBATCHES)
    ]
    all_tokens = sum(each.tokens for each in passes)

    def weight_of(tokens):
        return tokens / all_tokens if case.per_token else 1 / len(passes)

    objective = sum(weight_of(each.tokens) * each.losses[0].mean for each in passes)
    logged = {"lm loss": sum(each.losses[0].total for each in passes) / all_tokens}

    for depth in range(1, case.mtp + 1):
        losses = [each.losses[depth] for each in passes]
        for each, loss in zip(passes, losses, strict=True):
            objective += weight_of(each.tokens) * model.MTP_FACTOR / case.mtp * loss.mean
        logged[f"mtp_{depth} loss"] = (
            sum(loss.total for loss in losses) / sum(loss.count for loss in losses)
            if case.per_token
            else sum(loss.mean for loss in losses) / len(losses)
        )

    coeffs = {METRIC_NAMES[kind]: model.BALANCE_COEFFS[kind] for kind in case.balance}
    coeffs["z_loss"] = model.Z_COEFF
    routers = list(zip(*(each.routings for each in passes), strict=True))
    sums = defaultdict(float)
    for routings in routers:
        for routing, losses in zip(routings, _router_losses(routings, replicas), strict=True):
            for name, coeff in coeffs.items():
                objective += weight_of(routing.valid.sum()) * coeff * losses[name]
                # Replicas log their shares of the global loss, and Megatron adds those up.
                sums[name] += losses[name] * (replicas if name.startswith("global") else 1)
    logged |= {name: total / len(passes) / len(routers) for name, total in sums.items()}
    return objective, {name: float(value.detach()) for name, value in logged.items()}


class Routing(NamedTuple):
    logits: torch.Tensor  # [b, s, experts]
    valid: torch.Tensor  # [b, s]

    @property
    def counts(self):
        chosen = self.logits[self.valid].topk(model.TOPK).indices
        return chosen.flatten().bincount(minlength=model.EXPERTS).double()

    def balance(self, counts=None, tokens=None):
        counts = self.counts if counts is None else counts
        tokens = self.valid.sum() if tokens is None else tokens
        scores = self.logits[self.valid].softmax(-1).sum(0) / max(tokens, 1)
        return model.EXPERTS * (counts / max(counts.sum(), 1) * scores).sum()


def _router_losses(routings, replicas):
    """One router's losses in each microbatch."""
    for index, routing in enumerate(routings):
        rows = [Routing(*row) for row in zip(*routing, strict=True)]
        sequences = max(sum(bool(row.valid.any()) for row in rows), 1)
        end = (index // replicas + 1) * replicas
        counts_so_far = sum(each.counts for each in routings[:end])
        concurrent_tokens = sum(each.valid.sum() for each in routings[end - replicas : end])
        squares = routing.logits[routing.valid].logsumexp(-1).square()
        yield {
            "load_balancing_loss": routing.balance(),
            "seq_load_balancing_loss": sum(row.balance() for row in rows) / sequences,
            "global_load_balancing_loss": routing.balance(counts_so_far, concurrent_tokens),
            "z_loss": squares.sum() / max(len(squares), 1),
        }


class _TokenLoss(NamedTuple):
    total: torch.Tensor
    count: torch.Tensor

    @property
    def mean(self):
        return self.total / max(self.count, 1)


class _Forward:
    """One microbatch's pass: its cross entropy at each depth, and each router's logits."""

    def __init__(self, case, weights, batch):
        self.case, self.weights, self.documents = case, weights, batch.documents
        self.routings = []
        self.tokens = batch.loss_mask.sum().double()

        tokens, labels, mask = batch.tokens, batch.labels, batch.loss_mask.double()
        valid = torch.ones_like(tokens).bool() if batch.padding is None else ~batch.padding
        embedding = weights["embedding.word_embeddings.weight"]
        x = embedding[tokens]
        for layer in range(model.LAYERS):
            x = self.layer(f"decoder.layers.{layer}", x, valid)
        x = self.norm("decoder.final_layernorm", x)
        self.losses = [self.cross_entropy(x, labels, mask)]

        for depth in range(case.mtp):
            tokens, labels, mask = map(self.shifted, (tokens, labels, mask))
            valid = valid if batch.padding is None else self.shifted(valid)
            name = f"mtp.layers.{depth}"
            both = [self.norm(f"{name}.enorm", embedding[tokens]), self.norm(f"{name}.hnorm", x)]
            x = self.linear(f"{name}.eh_proj", torch.cat(both, -1))
            x = self.layer(f"{name}.mtp_model_layer", x, valid)
            x = self.norm(f"{name}.final_layernorm", x)
            self.losses.append(self.cross_entropy(x, labels, mask))

    def shifted(self, values):
        continues = F.pad(self.documents[1:] == self.documents[:-1], (0, 1))
        return values.roll(-1, 1) * continues

    def cross_entropy(self, x, labels, mask):
        layer = (
            "output_layer" if "output_layer.weight" in self.weights else "embedding.word_embeddings"
        )
        losses = F.cross_entropy(self.linear(layer, x).mT, labels, reduction="none")
        return _TokenLoss((losses * mask).sum(), mask.sum())

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        gamma = self.weights[f"{name}.weight"] + self.case.zero_centered
        return x * (x.square().mean(-1, keepdim=True) + model.EPS).rsqrt() * gamma

    def layer(self, name, x, valid):
        x = x + self.attention(f"{name}.self_attention", self.norm(f"{name}.input_layernorm", x))
        normed = self.norm(f"{name}.pre_mlp_layernorm", x)
        if f"{name}.mlp.router.weight" in self.weights:
            return x + self.experts(f"{name}.mlp", normed, valid)
        return x + self.mlp(f"{name}.mlp", normed)

    def attention(self, name, x):
        # Megatron stores each key head's queries, then that key, then its value.
        qkv = self.linear(f"{name}.linear_qkv", x).unflatten(
            -1, (model.KV_HEADS, -1, model.HEAD_DIM)
        )
        q = self.norm(f"{name}.q_layernorm", qkv[..., :-2, :])
        k = self.norm(f"{name}.k_layernorm", qkv[..., -2, :])
        scores = torch.einsum("bsgqd,btgd->bgqst", q, k) / model.HEAD_DIM**0.5
        visible = (self.documents[:, None] == self.documents).tril()
        probs = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        context = torch.einsum("bgqst,btgd->bsgqd", probs, qkv[..., -1, :])
        return self.linear(f"{name}.linear_proj", context.flatten(2))

    def mlp(self, name, x):
        return self.linear(f"{name}.linear_fc2", F.gelu(self.linear(f"{name}.linear_fc1", x)))

    def experts(self, name, x, valid):
        logits = self.linear(f"{name}.router", x)
        self.routings.append(Routing(logits, valid))
        top = logits.topk(model.TOPK)
        gates = torch.zeros_like(logits).scatter(-1, top.indices, top.values.softmax(-1))
        return sum(
            gates[..., expert, None] * self.mlp(f"{name}.experts.local_experts.{expert}", x)
            for expert in range(model.EXPERTS)
        )
