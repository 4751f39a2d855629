"""Norms with the formulas of well-known models, for tests that run without transformers."""

import torch
from torch import nn


class LlamaRMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.variance_epsilon = eps

    def forward(self, hidden_states):
        x = hidden_states.float()
        xhat = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight * xhat.to(hidden_states.dtype)


class GemmaRMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.eps = eps

    def xhat(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self.xhat(x.float()) * (1 + self.weight.float())).type_as(x)


class MambaRMSNormGated(GemmaRMSNorm):
    def forward(self, x, gate):
        gated = x.float() * nn.functional.silu(gate.float())
        return self.weight * self.xhat(gated).to(x.dtype)
