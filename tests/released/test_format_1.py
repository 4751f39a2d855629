"""What commit 635c263 stored still opens and gives its results, and its calls still bind."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import pytriton_ops as ops
from tests.released import subjects
from tests.support.accuracy import relative_rms_error
from tests.support.device import record

STORED = Path(__file__).parent / "format_1"
RESULTS = torch.load(STORED / "results.pt")


def lines_of(name):
    return (STORED / name).read_text().splitlines()


def assert_same_results(found, expected):
    """To within fp32 noise: another processor or a kernel sums in another order."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_rms_error(ours, theirs) < 32 * 2.0**-24


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("source", ["torch", "hugging_face"])
def test_a_pickled_model(source, device):
    if source == "hugging_face":
        pytest.importorskip("transformers")
    model = torch.load(STORED / f"model_{source}.pt", weights_only=False).to(device)
    assert all(isinstance(norm, ops.RMSNorm) for norm in model)
    assert model[0].weight.sequence_parallel and "exact_weight_grad=True" in repr(model)
    with record() as seen:
        assert_same_results(subjects.step(model, device), RESULTS[source])
    assert seen.kernel_names.count("rms_norm_forward") == len(model) * (device == "cuda")


def test_a_state_dict():
    model = subjects.norms(nn.RMSNorm(subjects.HIDDEN, 1e-4))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    model.load_state_dict(torch.load(STORED / "state_dict.pt"), strict=True)
    assert_same_results(subjects.step(model), RESULTS["torch"])


def test_an_exact_sum_a_loss_scale_and_the_result_records():
    stored = torch.load(STORED / "objects.pt", weights_only=False)
    assert_same_results([subjects.add_to(stored["exact_sum"])], [RESULTS["exact_sum"]])

    loss = torch.ones((), requires_grad=True)
    ops.attach_loss(torch.ones(2), loss, stored["loss_scale"]).sum().backward()
    assert loss.grad == 8 * 3 / 4

    kinds = [ops.ReplacementReport, ops.RouterLosses, ops.MtpTargets, ops.MtpLoss]
    assert list(map(type, stored["records"])) == kinds
    report, _, targets, mtp = stored["records"]
    assert "Replaced 1 of 1" in repr(report)
    assert_same_results(ops.mtp_loss(subjects.draw(2, 1, subjects.TOKENS), targets), mtp)


def test_an_exported_program():
    program = torch.export.load(STORED / "program.pt2")
    assert_same_results(program.module()(*subjects.program_inputs()), RESULTS["program"])


@pytest.mark.parametrize("line", lines_of("signatures.txt"), ids=lambda line: line.split()[1])
def test_a_signature_only_gains_optional_parameters(line):
    package, name, stored = line.split(" ", 2)
    subject = pytest.importorskip(package, exc_type=ImportError)
    for part in name.split("."):
        subject = getattr(subject, part)
    before, now = json.loads(stored), subjects.signature_of(subject)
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
