"""The attributes of a replaced norm's own class go on meaning what they meant."""

import pytest
import torch
from torch import nn

from pytriton_ops import replace_rmsnorm
from tests.support.device import record


class SwitchableRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, device="cuda"))
        self.epsilon, self.offset, self.label = 1e-6, 0.0, "unread"

    def factor(self):
        return self.offset + self.weight

    def forward(self, x):
        rstd = (x.float().square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return (x * rstd * self.factor()).to(x.dtype)


def first_result(norm):
    return norm(torch.ones(4, 8, device="cuda"))[0, 0].item()


def compiled(norm):
    torch.compiler.reset()
    return torch.compile(norm, fullgraph=True, backend="eager")


@pytest.mark.parametrize("name", ["variance_epsilon", "eps"])
def test_either_name_of_eps(name):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    norm = llama.LlamaRMSNorm(8).cuda()
    report = replace_rmsnorm(norm)
    first_result(norm)
    setattr(norm, name, 3.0)
    with record() as seen:
        assert first_result(norm) == pytest.approx(0.5)
    assert seen.kernel_names == ["rms_norm_forward"]
    assert first_result(compiled(norm)) == pytest.approx(0.5)
    report.undo()
    assert first_result(norm) == pytest.approx(0.5)


def test_torchs_eps_stays_changed_after_undo():
    norm = nn.RMSNorm(8, device="cuda")
    report = replace_rmsnorm(norm)
    norm.eps = 3.0
    report.undo()
    assert first_result(norm) == pytest.approx(0.5)


def test_another_attribute_hands_the_norm_back_to_its_own_forward():
    norm = SwitchableRMSNorm()
    replace_rmsnorm(norm)
    norm.label, norm.offset, norm.epsilon = "changed", 0.0, 3
    with record() as seen:
        assert first_result(norm.eval()) == pytest.approx(0.5)
    assert seen.kernel_names == ["rms_norm_forward"]

    norm.offset = 2.0
    with pytest.warns(UserWarning, match="an attribute of the norm has changed"):
        assert first_result(norm) == pytest.approx(1.5)
    assert first_result(compiled(norm)) == pytest.approx(1.5)
    norm.exact_weight_grad = True
    with pytest.raises(RuntimeError, match="no forward follows both"):
        first_result(norm)


@pytest.mark.filterwarnings("ignore:pytriton_ops uses its 'torch' backend")
@pytest.mark.parametrize("name", ["scale", "bias"])
def test_so_does_one_of_the_class_or_an_empty_parameter(name):
    class ScaledRMSNorm(SwitchableRMSNorm):
        scale = 1

        def __init__(self):
            super().__init__()
            self.register_parameter("bias", None)

        def forward(self, x):
            return super().forward(x) * self.scale + (0 if self.bias is None else self.bias)

    norm = ScaledRMSNorm()
    assert replace_rmsnorm(norm).replaced
    setattr(norm, name, 2.0 if name == "scale" else nn.Parameter(torch.ones(8, device="cuda")))
    assert first_result(norm) == pytest.approx(2)


def test_an_attribute_that_no_forward_could_follow_is_refused():
    norm = SwitchableRMSNorm()
    replace_rmsnorm(norm)
    norm.exact_weight_grad = True
    with pytest.raises(AttributeError, match=r"offset is set to 2\.0.*before replace_rmsnorm"):
        norm.offset = 2.0
    assert norm.offset == 0


def test_torchs_default_eps_follows_the_dtype():
    norm, x = nn.RMSNorm(8, dtype=torch.float64), torch.full((2, 8), 1e-6, dtype=torch.float64)
    expected = norm(x)
    replace_rmsnorm(norm)
    torch.testing.assert_close(norm(x), expected, rtol=2.0**-50, atol=0)
    norm.eps = 3e-12
    assert norm(x)[0, 0].item() == pytest.approx(0.5)


@pytest.mark.parametrize("clamps", ["input", "output"])
def test_a_norm_that_clamps_huge_values_is_left(clamps):
    class ClampingRMSNorm(SwitchableRMSNorm):
        def forward(self, x):
            y = super().forward(x.clamp(-6e4, 6e4) if clamps == "input" else x)
            return y.clamp(-6e4, 6e4) if clamps == "output" else y

    with pytest.warns(UserWarning, match="with huge values match no known convention"):
        assert not replace_rmsnorm(ClampingRMSNorm()).replaced
