"""What a release stores for later ones to open, and the calls whose results it records.

Run this file with a released checkout to store its format: `python subjects.py FOLDER`.
"""

import inspect
import json
import sys
from pathlib import Path

import torch
from torch import nn

import pytriton_ops as ops

HIDDEN, EXPERTS, TOKENS = 16, 8, 12


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def norms(*others):
    """Our module with each option that it stores, then norms that were taken over."""
    ours = [
        ops.RMSNorm(HIDDEN, device="cpu", sequence_parallel=True, sm_margin=2),
        ops.RMSNorm(HIDDEN, 1e-3, device="cpu", zero_centered_gamma=True, output_dtype="input"),
        ops.RMSNorm(HIDDEN, device="cpu", round_before_weight=True, exact_weight_grad=True),
        ops.RMSNorm(HIDDEN, device="cpu", elementwise_affine=False),
    ]
    model = nn.Sequential(*ours, *others)
    ops.replace_rmsnorm(model)
    for seed, weight in enumerate(model.parameters()):
        weight.data += draw(HIDDEN, seed=seed) / 4
    return model


def step(model, device="cpu"):
    x = draw(TOKENS, HIDDEN).to(device).requires_grad_()
    y = model(x)
    y.backward(draw(TOKENS, HIDDEN, seed=1).to(device))
    ops.finish_exact_weight_grads(model)
    return [y.detach(), x.grad, *(weight.grad for weight in model.parameters())]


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


def store(folder):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    from pytriton_ops.integrations import megatron, torchtitan

    models = {
        "torch": norms(nn.RMSNorm(HIDDEN, 1e-4)),
        "hugging_face": norms(LlamaRMSNorm(HIDDEN), Gemma3RMSNorm(HIDDEN)),
    }
    for name, model in models.items():
        torch.save(model, folder / f"model_{name}.pt")
    torch.save(models["torch"].state_dict(), folder / "state_dict.pt")
    results = {name: step(model) for name, model in models.items()}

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
    ]
    torch.save({"exact_sum": total, "loss_scale": scale, "records": records}, folder / "objects.pt")
    results["exact_sum"] = add_to(total)
    results["program"] = [each.detach() for each in EveryOperation()(*program_inputs())]
    torch.save(results, folder / "results.pt")

    names = [name for name in torch._C._dispatch_get_all_op_names() if "pytriton_ops::" in name]
    surface = {each.__name__: signatures(each) for each in (ops, megatron, torchtitan)}
    lines = [
        f"{package} {name} {json.dumps(parameters)}\n"
        for package, found in surface.items()
        for name, parameters in found.items()
    ]
    (folder / "signatures.txt").write_text("".join(lines))
    schemas = [f"{torch._C._get_schema(name, '')}\n" for name in sorted(names)]
    (folder / "operators.txt").write_text("".join(schemas))


def store_program(folder):
    """With the oldest supported torch, since a torch cannot open a later one's programs."""
    program = torch.export.export(EveryOperation(), program_inputs())
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names the files of the machine that exported
    torch.export.save(program, folder / "program.pt2")


if __name__ == "__main__":
    (store_program if torch.__version__ < "2.12" else store)(Path(sys.argv[1]))
