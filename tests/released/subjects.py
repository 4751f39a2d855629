"""What a release stores for later ones to open, and the calls whose results it records.

With a released checkout installed, run `python subjects.py FOLDER` once on the torch that the
Makefile uses and once on the oldest. Each release stores the subjects that it has.
"""

import inspect
import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import pytriton_ops as ops

HIDDEN, EXPERTS, TOKENS = 16, 8, 12


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def norms(*others):
    """Our module with each option that it stores, then norms that were taken over."""
    ours = [
        ops.RMSNorm(HIDDEN, device="cpu", sequence_parallel=True, sm_margin=2),
        ops.RMSNorm(HIDDEN, 1e-3, device="cpu", zero_centered_gamma=True, output_dtype="input"),
        ops.RMSNorm(HIDDEN, device="cpu", rounding="before_weight", exact_weight_grad=True),
        ops.RMSNorm(HIDDEN, device="cpu", elementwise_affine=False),
    ]
    return replaced(*ours, *others)


def gated_and_grouped_norms(*others):
    ours = [
        ops.RMSNorm(HIDDEN, device="cpu", group_size=4, rounding="to_weight_dtype"),
        ops.RMSNorm(HIDDEN, device="cpu", rounding="rstd", fuse_wgrad_accumulation=True),
        ops.GatedRMSNorm(HIDDEN, device="cpu", rounding="before_weight_and_gate"),
        ops.GatedRMSNorm(HIDDEN, device="cpu", activation="sigmoid", exact_weight_grad=True),
        ops.GatedRMSNorm(
            HIDDEN, 1e-3, device="cpu", gate_first=True, group_size=8, rounding="before_weight"
        ),
    ]
    return replaced(*ours, *others)


def replaced(*modules):
    model = nn.Sequential(*modules)
    ops.replace_rmsnorm(model)
    return randomised(model)


def randomised(model):
    for seed, weight in enumerate(model.parameters()):
        weight.data += draw(HIDDEN, seed=seed) / 4
    return model


def through(norm, x):
    gate = draw(TOKENS, HIDDEN, seed=3).to(x)
    return norm(x, gate) if isinstance(norm, ops.GatedRMSNorm) else norm(x)


def step(model, device="cpu"):
    y = x = draw(TOKENS, HIDDEN).to(device).requires_grad_()
    for norm in model:
        y = through(norm, y)
    y.backward(draw(TOKENS, HIDDEN, seed=1).to(device))
    ops.finish_exact_weight_grads(model)
    return [y.detach(), x.grad, *(weight.grad for weight in model.parameters())]


@torch.no_grad()
def in_bfloat16(model):
    """Each norm by itself, in a dtype that shows where it rounds."""
    x = draw(TOKENS, HIDDEN).bfloat16()
    return [through(norm, x) for norm in model.bfloat16()]


def add_to(total):
    weight = torch.ones(HIDDEN, requires_grad=True)
    ops.rms_norm(draw(TOKENS, HIDDEN), weight, weight_grad_into=total).sum().backward()
    return total.value()


class EveryOperation(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(draw(HIDDEN, seed=2))

    def forward(self, x, labels, mask):
        y, stream = ops.add_rms_norm(x, x * 2, self.weight, 1e-3, zero_centered_gamma=True)
        plain, rstd = ops.rms_norm_forward(x, self.weight)
        dx, dweight = ops.rms_norm_backward(plain, x, rstd, self.weight)
        logits = y[:, :EXPERTS]
        aux, z, counts = ops.router_losses(logits, 2, aux_coeff=0.5, z_coeff=0.25)
        balance = ops.fused_moe_aux_loss(logits.softmax(1), counts, TOKENS, EXPERTS, 2, 0.5)
        targets = ops.mtp_targets(labels, mask, 2)
        mtp = ops.mtp_loss(stream.T[:2, None].square(), targets, 0.3).loss
        return ops.attach_loss(y, aux, 2.0), dx, dweight, aux, z, counts, balance, mtp


class EveryOperator(nn.Module):
    """Both passes, which is how a program comes to hold the backward operators."""

    def __init__(self):
        super().__init__()
        self.first = EveryOperation()

    def losses(self, x, labels, mask, weight, head, buffers):
        yield from self.first(x, labels, mask)[3:5]
        for into in None, buffers[0]:
            grouped = {"group_size": 4, "rounding": "rstd", "weight_grad_into": into}
            yield ops.rms_norm(x, weight, **grouped)
            gated = {"gate_first": True, "rounding": "before_weight", "weight_grad_into": into}
            yield ops.gated_rms_norm(x, x.flip(0), weight, **gated)
        smoothed = {"label_smoothing": 0.1, "z_coeff": 0.01, "ignore_index": 3}
        yield ops.cross_entropy(x, labels[0], **smoothed)
        for into in None, buffers[1]:
            yield ops.linear_cross_entropy(x, head, labels[0], weight_grad_into=into, **smoothed)

        logits = x[:, :EXPERTS]
        counts = torch.ones_like(labels[0, :EXPERTS])
        aux = ops.router_losses(logits, 2, aux_coeff=0.5, running_counts=counts).aux
        yield ops.fused_moe_aux_loss(logits.softmax(1), counts, TOKENS, EXPERTS, 2, 0.5)
        targets = ops.mtp_targets(labels, mask * x[None, :, 0].abs(), 2, weighted=True)
        yield ops.mtp_loss(x.T[:2, None].square(), targets, 0.3).loss
        yield ops.keep_in_graph(ops.attach_loss(x * 2, aux, 2.0), head)

    def forward(self, x, labels, mask):
        leaves = [each.detach().requires_grad_() for each in (x, x[0] + 1, x.flip(1))]
        buffers = [torch.zeros_like(each) for each in leaves[1:]]
        losses = list(self.losses(leaves[0], labels, mask, *leaves[1:], buffers))
        gradients = torch.autograd.grad(sum(each.sin().sum() for each in losses), leaves)

        # Only the compiler's own graphs, and those of the first release, call these three.
        operators = torch.ops.pytriton_ops
        operators.keep_address(buffers[0])
        settled = operators.settle_debt(operators.new_debt(x[0, 0]), x[0, 1], [x])

        q = ops.quantized_rms_norm(
            x, x[0], scaling="current", residual=x.flip(0), rounding="before_weight"
        )
        fp8 = q.data.float(), q.scale_inv, q.rstd, q.residual, q.amax
        return [each.detach() for each in (*losses, *gradients, *buffers, settled, *fp8)]


class WithBothPasses(nn.Module):
    """The forward that was recorded above autograd, and the passes that were recorded below."""

    def __init__(self):
        super().__init__()
        self.both_passes = make_fx(EveryOperator().requires_grad_(False))(*program_inputs())

    def forward(self, x, labels, mask):
        kept = ops.keep_in_graph(ops.attach_loss(x * 2, x.sum(), 2.0), x)
        with torch.no_grad():
            return [kept, *self.both_passes(x, labels, mask)]


def program_inputs():
    labels = torch.arange(TOKENS)[None]
    return draw(TOKENS, HIDDEN), labels, labels % 5 != 0


def signature_of(subject):
    parameters = inspect.signature(subject).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in parameters]


def signatures(package):
    found = {}
    for name in package.__all__:
        subject = getattr(package, name)
        found[name] = signature_of(subject)
        for method, value in vars(subject).items() if inspect.isclass(subject) else ():
            if inspect.isfunction(value) and not method.startswith("_"):
                found[f"{name}.{method}"] = signature_of(value)
    return found


def models():
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
    from transformers.models.t5.modeling_t5 import T5LayerNorm
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    from pytriton_ops.integrations.torchtitan import FusedRMSNorm, muse_glimmer

    gated = Zamba2RMSNormGated(HIDDEN, 8), Qwen3NextRMSNormGated(HIDDEN), T5LayerNorm(HIDDEN)
    configs = (
        FusedRMSNorm.Config(normalized_shape=HIDDEN, eps=1e-4, sm_margin=2),
        muse_glimmer.FusedRMSGainCenterNorm.Config(normalized_shape=HIDDEN, gain_center=0.5),
    )
    return {
        "torch": norms(nn.RMSNorm(HIDDEN, 1e-4)),
        "hugging_face": norms(LlamaRMSNorm(HIDDEN), Gemma3RMSNorm(HIDDEN)),
        "gated": gated_and_grouped_norms(),
        "gated_hugging_face": replaced(*gated),
        "torchtitan": randomised(nn.Sequential(*[config.build() for config in configs])),
    }


def megatrons_classes():
    """A pickle of a spec or of a model names these."""
    from pytriton_ops.integrations import megatron
    from pytriton_ops.integrations.megatron import gated

    fused = gated.FusedGatedDeltaNet, gated.FusedGatedDeltaNet2, gated.FusedKimiDeltaAttention
    report = megatron.SpecReport({"router": "TopKRouter"}, {"norm": "a reason"})
    norms = megatron.MegatronRMSNorm, gated.MegatronGatedRMSNorm
    return {"norms": norms, "router": megatron.FusedLossRouter, "fused": fused, "report": report}


def store(folder):
    from pytriton_ops.integrations import megatron, torchtitan, transformers

    stored = models()
    for name, model in stored.items():
        torch.save(model, folder / f"model_{name}.pt")
    torch.save(stored["torch"].state_dict(), folder / "state_dict.pt")
    torch.save(stored["gated"].state_dict(), folder / "state_dict_gated.pt")
    torch.save(megatrons_classes(), folder / "megatron.pt")
    results = {name: step(model) for name, model in stored.items()}
    results |= {f"{name} in bfloat16": in_bfloat16(model) for name, model in models().items()}

    total, scale = ops.ExactSum(HIDDEN), ops.LossScale("moe", "cpu")
    add_to(total)
    scale.update(8.0, num_microbatches=4, cp_size=3)
    _, labels, mask = program_inputs()
    targets = ops.mtp_targets(labels, mask, 2)
    records = [
        ops.replace_rmsnorm(nn.RMSNorm(HIDDEN)),
        ops.router_losses(draw(TOKENS, EXPERTS), 2, aux_coeff=1.0),
        targets,
        ops.mtp_loss(draw(2, 1, TOKENS), targets),
        ops.quantized_rms_norm(draw(TOKENS, HIDDEN), scaling="current"),
    ]
    torch.save({"exact_sum": total, "loss_scale": scale, "records": records}, folder / "objects.pt")
    results["exact_sum"] = add_to(total)
    results["program"] = [each.detach() for each in EveryOperation()(*program_inputs())]
    results["program_both_passes"] = WithBothPasses()(*program_inputs())
    torch.save(results, folder / "results.pt")

    names = [name for name in torch._C._dispatch_get_all_op_names() if "pytriton_ops::" in name]
    packages = ops, megatron, torchtitan, transformers
    surface = {each.__name__: signatures(each) for each in packages}
    lines = [
        f"{package} {name} {json.dumps(parameters)}\n"
        for package, found in surface.items()
        for name, parameters in found.items()
    ]
    (folder / "signatures.txt").write_text("".join(lines))
    schemas = [f"{torch._C._get_schema(name, '')}\n" for name in sorted(names)]
    (folder / "operators.txt").write_text("".join(schemas))


def store_programs(folder):
    """With the oldest supported torch, since a torch cannot open a later one's programs."""
    for name, module in ("program", EveryOperation()), ("program_both_passes", WithBothPasses()):
        program = torch.export.export(module, program_inputs())
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)  # it names the exporting machine's files
        torch.export.save(program, folder / f"{name}.pt2")


if __name__ == "__main__":
    (store_programs if torch.__version__ < "2.12" else store)(Path(sys.argv[1]))
