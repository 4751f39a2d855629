"""What each release stored still opens and gives its results, and its calls still bind."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass

import pytriton_ops as ops
from tests.released import subjects
from tests.support.accuracy import relative_rms_error
from tests.support.device import record

STORED = Path(__file__).parent / "format_1"
LATEST = STORED / "354652e"
LIBRARIES = {"hugging_face": "transformers", "torchtitan": "torchtitan"}
# Defaults that were changed on purpose, as (stored, current). The changelog has the upgrade steps.
CHANGED_DEFAULTS = {
    ("pytriton_ops", "mtp_targets", "ignore_index"): ("None", "-100"),
    ("pytriton_ops", "mtp_targets", "weighted"): ("False", "None"),
}
REMOVED_PARAMETERS = {"round_before_weight"}  # on purpose too
# Results of `patch()`, which no program builds itself. Their `undo` is the patch's.
NOT_BUILT_BY_USERS = {
    ("pytriton_ops.integrations.transformers", "PatchReport.undo"),
    ("pytriton_ops.integrations.transformers", "PatchReport"),
    ("pytriton_ops.integrations.megatron", "Patch"),
}


def each_file(pattern):
    paths = sorted(STORED.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def lines_of(name):
    return sorted({line for p in STORED.glob(f"*/{name}") for line in p.read_text().splitlines()})


def results_beside(path):
    return torch.load(path.with_name("results.pt"))


def load_model(path):
    for source, library in LIBRARIES.items():
        if path.stem.endswith(source):
            pytest.importorskip(library)
    return torch.load(path, weights_only=False)


def assert_same_results(found, expected):
    """To within fp32 noise: another processor or a kernel sums in another order."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_rms_error(ours, theirs) < 32 * 2.0**-24


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@each_file("model_*.pt")
def test_a_pickled_model(path, device):
    model, name = load_model(path).to(device), path.stem.removeprefix("model_")
    if name in ("torch", "hugging_face"):
        assert all(isinstance(norm, ops.RMSNorm) for norm in model)
        assert model[0].weight.sequence_parallel and "exact_weight_grad=True" in repr(model)
    with record() as seen:
        assert_same_results(subjects.step(model, device), results_beside(path)[name])
    assert seen.kernel_names.count("rms_norm_forward") == len(model) * (device == "cuda")


@pytest.mark.parametrize("path", sorted(LATEST.glob("model_*.pt")), ids=lambda path: path.stem)
def test_a_pickled_model_rounds_where_it_did(path):
    """Another order of rounding changes a quarter of the values, and of summing hardly any."""
    expected = results_beside(path)[f"{path.stem.removeprefix('model_')} in bfloat16"]
    for ours, theirs in zip(subjects.in_bfloat16(load_model(path)), expected, strict=True):
        assert (ours != theirs).sum() <= 1


@each_file("model_hugging_face.pt")
def test_a_pickled_norm_tells_how_it_rounds(path):
    model = load_model(path)
    assert [norm.rounding for norm in model[1:]] == ["once", "before_weight"] * 2 + ["once"]
    assert not any(hasattr(norm, "round_before_weight") for norm in model)


def test_a_pickled_replaced_norm_still_knows_that_its_original_computes_the_same():
    *_, llama, gemma = load_model(LATEST / "model_hugging_face.pt")
    for norm in llama, gemma, *load_model(LATEST / "model_gated_hugging_face.pt"):
        assert norm._original_can_run()
    llama.rounding = "once"
    assert not llama._original_can_run()


def test_the_stored_tensor_of_coefficients_stands_for_both():
    logits, labels = subjects.draw(4, 8), torch.arange(4)
    stored = 0.0, 0.0, torch.tensor([0.25, 0.5]), -100, 0, 8, None, False, None
    found, _, _ = torch.ops.pytriton_ops.cross_entropy_forward(logits, labels, *stored)
    expected = ops.cross_entropy(logits, labels, label_smoothing=0.25, z_coeff=0.5)
    assert_same_results([found], [expected])


@each_file("state_dict*.pt")
def test_a_state_dict(path):
    if path.stem.endswith("gated"):
        name, model = "gated", subjects.gated_and_grouped_norms()
    else:
        name, model = "torch", subjects.norms(nn.RMSNorm(subjects.HIDDEN, 1e-4))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    model.load_state_dict(torch.load(path), strict=True)
    assert_same_results(subjects.step(model), results_beside(path)[name])


@each_file("objects.pt")
def test_an_exact_sum_a_loss_scale_and_the_result_records(path):
    stored, results = torch.load(path, weights_only=False), results_beside(path)
    assert_same_results([subjects.add_to(stored["exact_sum"])], [results["exact_sum"]])

    loss = torch.ones((), requires_grad=True)
    ops.attach_loss(torch.ones(2), loss, stored["loss_scale"]).sum().backward()
    assert loss.grad == 8 * 3 / 4

    kinds = [ops.ReplacementReport, ops.RouterLosses, ops.MtpTargets, ops.MtpLoss]
    kinds += [ops.QuantizedNorm] * (path.parent == LATEST)
    assert list(map(type, stored["records"])) == kinds
    report, _, targets, mtp, *_ = stored["records"]
    assert "Replaced 1 of 1" in repr(report)
    assert_same_results(ops.mtp_loss(subjects.draw(2, 1, subjects.TOKENS), targets), mtp)


@each_file("megatron.pt")
def test_the_classes_that_a_megatron_model_names(path):
    nets = pytest.importorskip("megatron.core.ssm.gated_delta_net")
    from pytriton_ops.integrations import megatron

    stored = torch.load(path, weights_only=False)
    assert stored["router"] is megatron.FusedLossRouter
    assert all(issubclass(norm, megatron.MegatronRMSNorm) for norm in stored["norms"])
    stock = nets.GatedDeltaNet, nets.GatedDeltaNet2, nets.KimiDeltaAttention
    for fused, theirs in zip(stored["fused"], stock, strict=True):
        assert issubclass(fused, theirs)
        assert fused._apply_gated_norm is not theirs._apply_gated_norm
    assert "replaced router: was TopKRouter" in str(stored["report"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@each_file("program*.pt2")
def test_an_exported_program(path, device):
    program = move_to_device_pass(torch.export.load(path), device)
    with record() as seen:
        found = program.module()(*[each.to(device) for each in subjects.program_inputs()])
    assert_same_results(found, results_beside(path)[path.stem])
    assert ("rms_norm_forward" in seen.kernel_names) == (device == "cuda")


def test_the_programs_hold_every_operator():
    graphs = [torch.export.load(path).graph_module for path in STORED.glob("*/program*.pt2")]
    code = "".join(module.code for graph in graphs for module in graph.modules())
    names = [line.split("(")[0].replace("::", ".") for line in lines_of("operators.txt")]
    assert [name for name in names if f"{name}.default" not in code] == []


SIGNATURES = [
    line for line in lines_of("signatures.txt") if tuple(line.split()[:2]) not in NOT_BUILT_BY_USERS
]


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.split()[1])
def test_a_signature_only_gains_optional_parameters(line):
    package, name, stored = line.split(" ", 2)
    subject = pytest.importorskip(package, exc_type=ImportError)
    for part in name.split("."):
        subject = getattr(subject, part)
    before, now = json.loads(stored), subjects.signature_of(subject)
    before = [each for each in before if each[0] not in REMOVED_PARAMETERS]
    for parameter in before:
        if change := CHANGED_DEFAULTS.get((package, name, parameter[0])):
            assert parameter[2] == change[0]
            parameter[2] = change[1]
    positional = [each for each in before if each[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [each for each in before if each not in now] == []
    added = [each for each in now if each not in before and not each[1].startswith("VAR")]
    assert [name for name, _, default in added if "inspect._empty" in default] == []


@pytest.mark.parametrize("line", lines_of("operators.txt"), ids=lambda line: line.split("(")[0])
def test_an_operator_only_gains_arguments_at_the_end_with_defaults(line):
    before = torch._C.parse_schema(line)
    now = torch._C._get_schema(before.name, "")

    def described(arguments):
        return [(a.name, str(a.type), bool(a.alias_info)) for a in arguments]

    count = len(before.arguments)
    assert described(now.arguments[:count]) == described(before.arguments)
    assert described(now.returns) == described(before.returns)
    assert all(argument.has_default_value() for argument in now.arguments[count:])
