"""Instructions against Python and torch. On a real GPU, these check the expectations themselves."""

import itertools
import math

import pytest
import torch

from tests.gpusim.kernels import floats, integers, kernel_source, launch, run

C_TYPES = {"h": "short", "r": "int", "l": "long long", "f": "float", "d": "double"}
DTYPES = {
    "h": torch.int16,
    "r": torch.int32,
    "l": torch.int64,
    "f": torch.float32,
    "d": torch.float64,
}
WORDS = [0, 1, -1, 2, 7, -7, 31, 32, 33, 0x7FFFFFFF, -0x80000000, 0x12345678, -0x0F1E2D3C]


def apply(instruction, kinds, *columns):
    """Runs one instruction on each row. `kinds` are the constraint letters, the result's first."""
    inputs = [
        torch.as_tensor(c, dtype=DTYPES[k]).cuda() for k, c in zip(kinds[1:], columns, strict=True)
    ]
    result = torch.empty(len(inputs[0]), dtype=DTYPES[kinds[0]], device="cuda")
    parameters = ", ".join(f"{C_TYPES[kind]}* a{i}" for i, kind in enumerate(kinds))
    operands = ", ".join(f"%{i}" for i in range(len(kinds)))
    sources = ", ".join(f'"{kind}"(a{i}[n])' for i, kind in enumerate(kinds) if i)
    text = instruction if "%" in instruction else f"{instruction} {operands};"
    body = f"""for (int n = t; n < {len(result)}; n += 32)
        asm("{text}" : "={kinds[0]}"(a0[n]) : {sources});"""
    launch(kernel_source(parameters, body), result, *inputs)
    return result.cpu()


def u32(value):
    return value % 2**32


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def permute(a, b, selectors):
    source = (u32(b) << 32 | u32(a)).to_bytes(8, "little")
    nibbles = [selectors >> shift & 15 for shift in (0, 4, 8, 12)]
    picked = [255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in nibbles]
    return int.from_bytes(bytes(picked), "little")


@pytest.mark.parametrize(
    ("instruction", "kinds", "expected"),
    [
        ("mad.lo.s32", "rrrr", lambda a, b, c: a * b + c),
        ("mul.hi.s32", "rrr", lambda a, b: a * b >> 32),
        ("mul.wide.u32", "lrr", lambda a, b: u32(a) * u32(b)),
        ("mul.hi.u64", "lll", lambda a, b: (a % 2**64) * (b % 2**64) >> 64),
        ("min.u32", "rrr", lambda a, b: min(u32(a), u32(b))),
        ("div.s32 %0, %1, -7;", "rr", lambda a: math.trunc(a / -7)),
        ("rem.s32 %0, %1, 5;", "rr", lambda a: int(math.fmod(a, 5))),
        ("shl.b32", "rrr", lambda a, n: a << min(u32(n), 32)),
        ("shr.s32", "rrr", lambda a, n: a >> min(u32(n), 32)),
        ("shr.u64", "llr", lambda a, n: a % 2**64 >> min(u32(n), 64)),
        ("shf.r.wrap.b32", "rrrr", lambda a, b, n: (u32(b) << 32 | u32(a)) >> n % 32),
        ("bfe.s32 %0, %1, 4, 8;", "rr", lambda a: signed(a >> 4, 8)),
        ("bfi.b32 %0, %1, %2, 28, 8;", "rrr", lambda a, b: a << 28 | b % 2**28),
        ("prmt.b32", "rrrr", permute),
        ("lop3.b32 %0, %1, %2, %3, 0xEA;", "rrrr", lambda a, b, c: a & b | c),
        ("clz.b32", "rr", lambda a: 32 - u32(a).bit_length()),
        ("bfind.u32", "rr", lambda a: u32(a).bit_length() - 1),
        ("brev.b32", "rr", lambda a: int(f"{u32(a):032b}"[::-1], 2)),
        ("cvt.s64.s8", "lr", lambda a: signed(a, 8)),
        ("cvt.sat.u16.s32", "rr", lambda a: min(max(a, 0), 65535)),
        ("set.lo.u32.u32", "rrr", lambda a, b: -(u32(a) < u32(b))),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_integers(instruction, kinds, expected):
    rows = list(itertools.product(WORDS, repeat=len(kinds) - 1))
    bits = 8 * DTYPES[kinds[0]].itemsize
    found = apply(instruction, kinds, *zip(*rows, strict=True))
    assert found.tolist() == [signed(expected(*row), bits) for row in rows]


def assert_same_values(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.skipif(torch.cuda.get_device_capability() < (8, 9), reason="needs sm_89 or later")
@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
class TestEightBitFloats:
    @staticmethod
    def assert_narrowed(pairs, low, high, dtype):
        """torch's cast does not always saturate, and it keeps the sign of a NaN."""
        x, largest = torch.stack([low, high], 1).float(), torch.finfo(dtype).max
        expected = x.clamp(-largest, largest).to(dtype).view(torch.uint8)
        assert torch.equal(pairs.view(torch.uint8).view(-1, 2), expected.where(~x.isnan(), 0x7F))

    def test_every_bf16_value_and_its_neighbours_narrow(self, name, dtype):
        """Every tie is a bf16 value."""
        x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
        x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)])
        pairs = apply(f"cvt.rn.satfinite.{name}x2.f32", "hff", x, x.flip(0))
        self.assert_narrowed(pairs, x.flip(0), x, dtype)

    def test_every_f16_value_narrows(self, name, dtype):
        x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
        pairs = apply(f"cvt.rn.satfinite.{name}x2.f16x2", "hr", x.view(torch.int32))
        self.assert_narrowed(pairs, x[0::2], x[1::2], dtype)

    def test_every_value_widens(self, name, dtype):
        x = torch.arange(256, dtype=torch.uint8)
        pairs = apply(f"cvt.rn.f16x2.{name}x2", "rh", x.view(torch.int16))
        assert_same_values(pairs.view(torch.float16), x.view(dtype).half())

    def test_relu(self, name, dtype):
        x = torch.tensor([-math.inf, -1.5, 0.0, 1.5, math.inf, math.nan])
        pairs = apply(f"cvt.rn.satfinite.relu.{name}x2.f32", "hff", x, x.flip(0))
        self.assert_narrowed(pairs, x.flip(0).relu(), x.relu(), dtype)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
class TestHalves:
    def test_every_value_widens(self, name, dtype):
        bits = torch.arange(-(2**15), 2**15).short()
        assert_same_values(apply(f"cvt.f32.{name}", "fh", bits), bits.view(dtype).float())

    @pytest.fixture
    def ties_and_their_neighbours(self, dtype):
        values = torch.arange(-(2**15), 2**15).short().view(dtype).double()
        ties = torch.cat([(values[:-1] + values[1:]) / 2, torch.tensor([65520.0, 1e30])]).float()
        return torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])

    def test_narrowing_rounds_to_even(self, name, dtype, ties_and_their_neighbours):
        x = ties_and_their_neighbours
        pairs = apply(f"cvt.rn.{name}x2.f32", "rff", x, -x).view(dtype).view(-1, 2)
        assert_same_values(pairs, torch.stack([-x, x], 1).to(dtype))

    def test_narrowing_toward_zero(self, name, dtype, ties_and_their_neighbours):
        x = ties_and_their_neighbours
        nearest = x.to(dtype)
        expected = nearest.view(torch.int16) - (nearest.float().abs() > x.abs()).short()
        assert_same_values(apply(f"cvt.rz.{name}.f32", "hf", x).view(dtype), expected.view(dtype))

    def test_paired_arithmetic(self, name, dtype):
        a, b, c = torch.randn(3, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
        found = apply(f"fma.rn.{name}x2", "rrrr", *(v.view(torch.int32) for v in (a, b, c)))
        assert_same_values(found.view(dtype), (a.double() * b.double() + c.double()).to(dtype))


ULP = 2.0**-23


@pytest.mark.parametrize(
    ("instruction", "kinds", "operands", "expected"),
    [
        ("fma.rn.f32", "ffff", (1 + ULP, 1 - ULP, -1), -(ULP**2)),
        ("add.s16x2", "rrr", (0x0001FFFF, 0x00020003), 0x00030002),
        ("add.rp.f32", "fff", (1, 1e-20), 1 + ULP),
        ("add.rm.f32", "fff", (-1, -1e-20), -1 - ULP),
        ("mul.f32", "fff", (2.0**-126, 0.5), 2.0**-127),
        ("mul.ftz.f32", "fff", (-(2.0**-126), 0.5), -0.0),
        ("add.sat.f32", "fff", (0.75, 0.5), 1),
        ("max.f32", "fff", (math.nan, -2), -2),
        ("max.NaN.f32", "fff", (1, math.nan), math.nan),
        ("min.f32", "fff", (0.0, -0.0), -0.0),
        ("copysign.f32", "fff", (-1, 3), -3),
        ("cvt.rni.s32.f32", "rf", (2.5,), 2),
        ("cvt.rzi.s32.f32", "rf", (-1e20,), -(2**31)),
        ("cvt.rzi.s32.f32", "rf", (math.nan,), 0),
        ("cvt.rmi.f32.f32", "ff", (-0.5,), -1),
        ("cvt.rn.f32.s64", "fl", (2**60 + 2**36 + 1,), 2.0**60 + 2.0**37),
        ("set.neu.s32.f32", "rff", (math.nan, 1), -1),
        ("set.ne.s32.f32", "rff", (math.nan, 1), 0),
    ],
)
def test_floating_point_corners(instruction, kinds, operands, expected):
    found = apply(instruction, kinds, *([operand] for operand in operands))
    assert_same_values(found, torch.tensor([expected], dtype=found.dtype))


def test_library_functions_with_calls_tables_and_a_stack():
    x = torch.linspace(0.1, 1e6, 32)
    found = run("x[t] = sin(double(x[t])) + pow(double(x[t]), 0.1) + log1pf(x[t]);", x.cuda())
    x = x.double()
    expected = x.sin() + x**0.1 + x.log1p()
    torch.testing.assert_close(found.cpu().double(), expected, rtol=2 * ULP, atol=0)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_up_sync(~0u, t, 3, 8)", lambda t: t - 3 if t % 8 >= 3 else t),
        ("__shfl_down_sync(~0u, t, 3, 16)", lambda t: t + 3 if t % 16 < 13 else t),
        ("__shfl_xor_sync(~0u, t, 5)", lambda t: t ^ 5),
        ("__shfl_sync(~0u, t, 6, 4)", lambda t: t // 4 * 4 + 2),
        ("__ballot_sync(0xffu << t / 8 * 8, t % 2)", lambda t: 0xAA << t // 8 * 8),
        ("__any_sync(~0u, t == 9) + 2 * __all_sync(~0u, t)", lambda t: 1),
        ("__reduce_add_sync(0xffffu << t / 16 * 16, t)", lambda t: 120 + t // 16 * 256),
        ("__reduce_min_sync(~0u, 3 - t)", lambda t: -28),
        ("__match_any_sync(~0u, t % 4)", lambda t: 0x11111111 << t % 4),
    ],
    ids=lambda value: value.partition("(")[0] if isinstance(value, str) else "",
)
def test_warp_collectives(expression, expected):
    found = run(f"x[t] = {expression};", integers(32))
    assert found.tolist() == [signed(expected(t)) for t in range(32)]


def test_a_barrier_counts_across_a_partial_warp():
    assert run("x[t] = __syncthreads_count(t % 3);", integers(70), threads=70).tolist() == [46] * 70


def test_diverged_lanes_meet_again():
    body = """int steps = 0;
        for (int n = x[t] + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
        x[t] = __shfl_xor_sync(~0u, steps, 1);"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    assert run(body, integers(32)).tolist() == [collatz((t ^ 1) + 1) for t in range(32)]


def test_inline_assembly_has_its_own_registers_and_labels():
    step = """asm("{ .reg .pred p; again: add.s32 %0, %0, 7;"
        "setp.lt.s32 p, %0, LIMIT; @p bra again; }" : "+r"(x[t]));"""
    found = run(step.replace("LIMIT", "20") + step.replace("LIMIT", "50"), integers(32))
    assert found.tolist() == [50 + (t - 50) % 7 for t in range(32)]


def test_a_copy_fills_with_zeros_what_it_does_not_fetch():
    body = """__shared__ float4 s[32];
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
            :: "r"(unsigned(__cvta_generic_to_shared(s + t))), "l"(x), "r"(t % 5 * 4) : "memory");
        __syncthreads(); x[t] = s[t].x + s[t].y + s[t].z + s[t].w;"""
    assert run(body, floats(32) + 1).tolist() == [[0, 1, 3, 6, 10][t % 5] for t in range(32)]


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(transposed):
    body = f"""__shared__ alignas(16) short s[64]; s[t] = t; s[t + 32] = t + 32; __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x1{".trans" * transposed}.shared.b16 {{%0}}, [%1];"
            : "=r"(x[t]) : "r"(unsigned(__cvta_generic_to_shared(s + t % 8 * 8))) : "memory");"""
    tile = torch.arange(64).view(8, 8)
    found = run(body, integers(32)).view(torch.int16).view(8, 8)
    assert found.tolist() == (tile.T if transposed else tile).tolist()


def test_atomics():
    body = """atomicAdd(x, t); atomicMax(x + 1, 40 - t); atomicOr(x + 2, 1 << t % 8);
        atomicCAS(x + 3, 3, 9); atomicAdd((unsigned long long*)(x + 4), 1ull << 31);"""
    assert run(body, integers(6), threads=64).tolist() == [2016, 40, 255, 9, 4, 5 + 32]
