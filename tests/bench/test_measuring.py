"""That what is measured is right, is all there, and is charged fairly."""

import pytest
import torch

import gpusim
from bench import reference
from bench.cases import SMALL_SUITE, Case
from bench.inputs import make_inputs
from bench.measure import counted, replay, timed
from bench.providers import PROVIDERS, Unavailable
from bench.providers.implementation import Implementation
from tests.support.processes import run_in_process

SMALL = Case("norm", (24, 512))


def results_of(provider, case):
    implementation, inputs = PROVIDERS[provider].build(case), make_inputs(case)
    outputs = implementation.forward(inputs)
    gradients = implementation.completed(implementation.backward(inputs, outputs))
    return inputs, [result.detach() for result in (*outputs, *gradients)]


@pytest.mark.parametrize("case", SMALL_SUITE, ids=str)
def test_the_check_passes_right_results_and_catches_each_wrong_one(case):
    inputs, results = results_of("cuda", case)
    reference.check(case, inputs, results)
    for position, right in enumerate(results):
        last_row = right.clone()
        last_row.view(-1)[-right.shape[-1] if right.dim() else 0 :] = 0
        wrong = [torch.zeros_like(right), last_row]
        if right.is_floating_point():
            wrong += [right * 1.05, torch.full_like(right, torch.nan)]
        for result in wrong:
            with pytest.raises(reference.WrongResult):
                reference.check(
                    case, inputs, [*results[:position], result, *results[position + 1 :]]
                )


@pytest.mark.parametrize("operation", ["delayed-both", "block-both", "mxfp8-both"])
def test_the_check_catches_each_wrong_part_of_an_fp8_result(operation):
    case = Case(operation, (160, 224))
    try:
        inputs, results = results_of("cuda", case)
    except Unavailable as reason:
        pytest.skip(str(reason))
    reference.check(case, inputs, results)
    for position, right in enumerate(results):
        wrong = right.clone()
        wrong.view(torch.uint8).view(-1)[:8] ^= 0x48
        with pytest.raises(reference.WrongResult):
            reference.check(case, inputs, [*results[:position], wrong, *results[position + 1 :]])


def test_the_check_catches_a_backward_without_its_mean_term():
    inputs, (y, _, dweight) = results_of("cuda", SMALL)
    x, weight = (tensor.detach().float() for tensor in inputs.tensors)
    dx = inputs.output_grads[0] * weight * x.square().mean(-1, keepdim=True).rsqrt()
    with pytest.raises(reference.WrongResult, match=r"x\.grad is off"):
        reference.check(SMALL, inputs, [y, dx.bfloat16(), dweight])


def test_qk_inputs_are_strided_and_stay_so_in_every_copy():
    inputs = make_inputs(Case("qk", (64, 128)))
    x, copy = inputs.tensors[0], inputs.copy().tensors[0]
    assert x.stride() == copy.stride() == (48 * 128, 128, 1)
    assert x.data_ptr() != copy.data_ptr() and torch.equal(x, copy)


@pytest.mark.simulator
def test_liger_is_charged_for_its_partial_sums_and_its_torch_operators():
    case = Case("norm", (64, 4096))
    try:
        backward = counted.measure("liger", case)["backward"]
    except Unavailable as reason:
        pytest.skip(str(reason))
    floor, partials = case.floor_bytes("backward"), 132 * 4 * case.width  # an fp32 row per SM
    zero_dx = 2 * case.elements
    kernel = floor + 2 * case.width + 4 * case.rows + partials
    sum_and_cast = partials + (4 + 4 + 2) * case.width
    assert (backward["launches"], backward["torch_operators"]) == (4, 3)
    assert backward["traffic"] == pytest.approx((zero_dx + kernel + sum_and_cast) / floor, abs=1e-4)


@pytest.mark.simulator
def test_a_torch_operator_is_charged_its_arguments_and_results_once(monkeypatch):
    ours = PROVIDERS["cuda"].build(SMALL)._function
    plain = counted.measure("cuda", SMALL)["forward"]
    copying = Implementation(lambda x, weight: ours(x.clone(), weight))
    monkeypatch.setattr("bench.providers.ours.build", lambda *_: copying)
    figures = counted.measure("cuda", SMALL)["forward"]
    assert (figures["launches"], figures["torch_operators"]) == (2, 1)
    assert figures["traffic"] == pytest.approx(plain["traffic"] + 1)
    assert figures["workspace_bytes"] == plain["workspace_bytes"] + 2 * SMALL.elements


@pytest.mark.simulator
@pytest.mark.parametrize(("share_of_l2", "reads"), [(0.1, 1), (0.8, 2)])
def test_a_torch_operator_reads_a_broadcast_operand_again_after_l2_has_passed(share_of_l2, reads):
    size = int(share_of_l2 * torch.cuda.get_device_properties(0).L2_cache_size)
    x = torch.zeros(2, size, dtype=torch.uint8, device="cuda")
    with counted.operator_traffic() as traffic:
        x + x[0]
        x + x[:, :1]  # each of these is used up before the next is read
    assert traffic == [2 * x.nbytes + reads * size, 2 * x.nbytes + 2]


@pytest.mark.simulator
@pytest.mark.long
def test_reading_x_and_dy_twice_shows_once_they_outgrow_l2():
    traffic = [
        counted.measure("cuda", Case("norm", (rows, 16384), "fp32"))["backward"]["traffic"]
        for rows in (64, 768)
    ]
    assert traffic[0] < 1.02 and 1.5 < traffic[1] < 5 / 3 + 0.01


def test_buffers_together_exceed_l2():
    l2_bytes, effort = torch.cuda.get_device_properties(0).L2_cache_size, replay.Effort()
    for moved in (2**20, 2**24, 2**31):
        buffers = effort.buffers(moved)
        assert buffers >= 2 and buffers * moved >= 3 * l2_bytes
        assert effort.rounds(moved, buffers) >= 1


def time_and_record(case):
    if not gpusim.is_active():
        return timed.measure("cuda", case), None
    with gpusim.record() as record:
        return timed.measure("cuda", case), record.launches


def test_timing_takes_every_step_and_the_simulator_reports_no_time():
    case = Case("norm", (4400, 64))
    figures, launches = run_in_process(time_and_record, case, caching_allocator=True, sm_count=8)
    tensor_bytes = 2 * case.elements
    assert tensor_bytes <= figures["forward"]["peak_bytes"] < 2 * tensor_bytes
    assert figures["both"]["peak_bytes"] >= 2 * tensor_bytes
    times = [v for found in figures.values() for name, v in found.items() if name.endswith("_us")]
    assert len(times) == 3 * 3 + 2
    if launches is None:
        assert all(time is not None and time >= 0 for time in times)
        return
    assert set(times) == {None}
    holders = [launch for launch in launches if launch.name == "hold_sms"]
    backwards = [launch for launch in launches if launch.name == "rms_norm_backward"]
    assert [(holder.grid[0], holder.resident_blocks_per_sm) for holder in holders] == [(1, 1)] * 2
    assert holders[0].stream != backwards[0].stream
    assert {launch.grid[0] for launch in backwards} == {8, 7}  # without and with the margin


@pytest.mark.simulator
def test_an_fp8_case_is_timed_forward_only():
    case = Case("mxfp8-both", (160, 224))
    figures, launches = run_in_process(time_and_record, case, caching_allocator=True)
    assert list(figures) == ["forward"] and figures["forward"]["device_us"] is None
    assert {launch.name for launch in launches} == {"quantized_norm_rows", "quantized_norm_tiles"}


def addresses_in_a_graph(buffers, rounds):
    addresses = []

    def call(_index):
        result = torch.ones(4096, device="cuda")
        addresses.append(result.data_ptr())
        return result

    with torch.cuda.stream(replay.stream()):
        replay.Replay(replay.each_buffer(call), buffers, rounds)
    return addresses[buffers:]  # after the warm-up


def test_a_graph_rotates_over_its_outputs():
    addresses = run_in_process(addresses_in_a_graph, 3, 2, caching_allocator=True)
    assert len(set(addresses)) == 3 and addresses[:3] == addresses[3:]


def time_a_provider_that_skips_work_when_captured():
    from bench.providers import ours

    build = ours.build

    def lazy(*arguments):
        function = build(*arguments)._function

        def forward(x, weight):
            y = function(x, weight)
            if torch.cuda.is_current_stream_capturing():
                y.data = torch.empty_like(y)
            return y

        return Implementation(forward)

    ours.build = lazy
    timed.measure("cuda", SMALL)


def test_a_graph_that_lacks_a_kernel_is_caught():
    with pytest.raises(RuntimeError, match="WrongResult: y is off"):
        run_in_process(time_a_provider_that_skips_work_when_captured, caching_allocator=True)
