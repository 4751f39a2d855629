// cvt. The common conversions have vectorised handlers; the rest go through long double, which
// holds every integer and every float exactly.
#include <algorithm>
#include <cfenv>
#include <limits>

#include "instructions/formats.h"
#include "instructions/lanewise.h"
#include "ptx/tokens.h"

namespace gpusim {
namespace {

using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

enum Type : uint8_t {
  kU8,
  kU16,
  kU32,
  kU64,
  kS8,
  kS16,
  kS32,
  kS64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kOther
};

Type type_named(std::string_view name) {
  constexpr std::string_view kNames[] = {"u8",  "u16", "u32", "u64",  "s8",  "s16",
                                         "s32", "s64", "f16", "bf16", "f32", "f64"};
  return Type(std::ranges::find(kNames, name) - kNames);
}

bool is_integer(Type type) { return type <= kS64; }
bool is_signed(Type type) { return type >= kS8; }
int spare_bits(Type integer) { return 64 - (8 << integer % 4); }

// Kept in `detail`.
struct Conversion {
  Type to, from;
  bool to_whole_number;
  uint8_t unused = 0;
};

uint64_t extended(uint64_t bits, Type integer) {
  const int spare = spare_bits(integer);
  return is_signed(integer) ? int64_t(bits << spare) >> spare : bits << spare >> spare;
}

Lanes<uint64_t> source_bits(const Warp& warp, const Operand& operand) {
  if (operand.wide) return warp.read<uint64_t>(operand);
  return map_lanes([](uint32_t a) -> uint64_t { return a; }, warp.read<uint32_t>(operand));
}

void resize_integer(Warp& warp, const Instruction& self, Mask lanes) {
  const auto how = std::bit_cast<Conversion>(self.detail);
  const auto resize = [=](uint64_t a) { return extended(extended(a, how.from), how.to); };
  warp.write(self.operands[0], map_lanes(resize, source_bits(warp, self.operands[1])), lanes);
}

Exact value_of(uint64_t bits, Type type, bool flush) {
  if (type == kF16) return F16::widen(bits);
  if (type == kBF16) return BF16::widen(bits);
  if (type == kF32) return flush ? flushed<F32>(F32::widen(bits)) : F32::widen(bits);
  if (type == kF64) return F64::widen(bits);
  return is_signed(type) ? Exact(int64_t(extended(bits, type))) : Exact(extended(bits, type));
}

// Rounds to a 16-bit format in the current rounding mode, by scaling its last place to 1.
template <class Format>
uint64_t round_to_half(Exact value, int digits, Exact largest) {
  if (value == 0 || !std::isfinite(value)) return Format::narrow(value);
  const int last_place =
      std::max(std::ilogb(value), std::ilogb(Format::kSmallestNormal)) - digits + 1;
  Exact rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  if (std::fabs(rounded) > largest) {
    const int mode = std::fegetround();
    const bool overflows = mode == FE_TONEAREST || mode == (value > 0 ? FE_UPWARD : FE_DOWNWARD);
    rounded = std::copysign(overflows ? Exact(INFINITY) : largest, value);
  }
  return Format::narrow(rounded);
}

uint64_t bits_of(Exact value, Type type, bool flush) {
  if (type == kF16) return round_to_half<F16>(value, 11, 65504);
  if (type == kBF16) return round_to_half<BF16>(value, 8, 0x1.fep127);
  if (type == kF32) return F32::narrow(flush ? flushed<F32>(float(value)) : float(value));
  if (type == kF64) return F64::narrow(value);
  const uint64_t largest = ~uint64_t{0} >> (spare_bits(type) + is_signed(type));
  if (value != value) return 0;
  if (value >= largest) return largest;
  if (!is_signed(type)) return value < 0 ? 0 : uint64_t(value);
  return value < int64_t(~largest) ? ~largest : int64_t(value);
}

void convert_exactly(Warp& warp, const Instruction& self, Mask lanes) {
  const auto how = std::bit_cast<Conversion>(self.detail);
  Lanes<uint64_t> results{};
  for (int source = 1; source < self.count; ++source) {  // of a pair, the high half comes first
    const Lanes<uint64_t> bits = source_bits(warp, self.operands[source]);
    for_each_lane(lanes, [&](int lane) {
      Exact value = value_of(bits[lane], how.from, self.flush_subnormals);
      if (how.to_whole_number) value = std::nearbyint(value);
      if (self.saturate && !is_integer(how.to)) value = saturated(value);
      if (self.relu && value < 0) value = 0;
      uint64_t result = bits_of(value, how.to, self.flush_subnormals);
      const bool is_64_bit = how.from == kF64 || how.to == kS64 || how.to == kU64;
      if (value != value && is_integer(how.to) && is_64_bit) {
        result = uint64_t{1} << (63 - spare_bits(how.to));  // as the PTX manual says of NaN
      }
      results[lane] = results[lane] << 16 | result;
    });
  }
  warp.write(self.operands[0], results, lanes);
}

template <class Half>
Handler narrowing(bool pair) {
  return pair ? lanewise([](float a, float b) { return Half::narrow(a) << 16 | Half::narrow(b); })
              : lanewise([](float a) { return Half::narrow(a); });
}

Handler common_conversion(Type to, Type from, bool pair) {
  if (to == kF32 && from == kF16) return lanewise([](uint32_t a) { return F16::widen(a); });
  if (to == kF32 && from == kBF16) return lanewise([](uint32_t a) { return BF16::widen(a); });
  if (to == kF16 && from == kF32) return narrowing<F16>(pair);
  if (to == kBF16 && from == kF32) return narrowing<BF16>(pair);
  if (to == kF32 && from == kS32) return lanewise([](int32_t a) -> float { return a; });
  if (to == kF32 && from == kF64) return lanewise([](double a) -> float { return a; });
  if (to == kF64 && from == kF32) return lanewise([](float a) -> double { return a; });
  return nullptr;
}

// An 8-bit float. E4M3 has no infinity, and only its last magnitude is NaN.
template <int kMantissaBits, int kBias, uint32_t kLargestFinite>
struct F8 {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));
  static constexpr float kSmallest = kSmallestNormal / (1 << kMantissaBits);

  static float widen(uint32_t bits) {
    const uint32_t size = bits & 0x7f;
    float value = size < 1 << kMantissaBits
                      ? size * kSmallest
                      : std::bit_cast<float>((size << kShift) + ((127 - kBias) << 23));
    if (size > kLargestFinite) value = size % (1 << kMantissaBits) ? NAN : INFINITY;
    return bits & 0x80 ? -value : value;
  }

  // To nearest even, with .satfinite: infinity too gives the largest finite value.
  static uint32_t narrow(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    // Adding this lets the hardware round to a multiple of the subnormals' spacing.
    constexpr float kRounder = kSmallest * 0x1p23f;
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::fabs(value) + kRounder) - std::bit_cast<uint32_t>(kRounder);
    const uint32_t normal =
        (size - ((127 - kBias) << 23) + (1 << (kShift - 1)) - 1 + (size >> kShift & 1)) >> kShift;
    const uint32_t rounded = std::fabs(value) < kSmallestNormal ? subnormal : normal;
    return value != value ? 0x7f : std::min(rounded, kLargestFinite) | (bits >> 24 & 0x80);
  }
};
using E4M3 = F8<3, 7, 0x7e>;
using E5M2 = F8<2, 15, 0x7b>;

// 8-bit floats are converted only in pairs, of which the high half comes first.
template <class Format, bool kRelu>
Handler eight_bit_conversion(bool is_result, std::string_view other_type) {
  static constexpr auto clamped = [](float value) { return kRelu && value < 0 ? 0 : value; };
  static constexpr auto pack = [](float a, float b) {
    return Format::narrow(clamped(a)) << 8 | Format::narrow(clamped(b));
  };
  static constexpr auto half = [](uint32_t a) { return F16::narrow(clamped(Format::widen(a))); };
  if (is_result && other_type == "f32")
    return lanewise([](float a, float b) { return pack(a, b); });
  if (other_type != "f16x2") return nullptr;
  return is_result ? lanewise([](uint32_t a) { return pack(F16::widen(a >> 16), F16::widen(a)); })
                   : lanewise([](uint32_t a) { return half(a >> 8) << 16 | half(a); });
}

template <class Format>
Handler decode_eight_bit(Statement& statement) {
  if (!statement.take("rn")) return nullptr;
  const bool is_result = statement.take("satfinite");  // which PTX requires just then
  return statement.take("relu")
             ? eight_bit_conversion<Format, true>(is_result, statement.take_type())
             : eight_bit_conversion<Format, false>(is_result, statement.take_type());
}

}  // namespace

Handler decode_convert(Statement& statement, Instruction& instruction) {
  if (statement.opcode != "cvt") return nullptr;
  if (statement.take("e4m3x2")) return decode_eight_bit<E4M3>(statement);
  if (statement.take("e5m2x2")) return decode_eight_bit<E5M2>(statement);

  std::string_view result_type = statement.take_type();
  const bool pair = result_type.ends_with("16x2");
  if (pair) result_type.remove_suffix(2);
  const Type to = type_named(result_type), from = type_named(statement.take_type());
  if (to == kOther || from == kOther) return nullptr;

  const std::string_view whole = statement.take_any({"rni", "rzi", "rmi", "rpi"});
  if (!whole.empty()) statement.modifiers.push_back(whole.substr(0, 2));
  instruction.rounding = statement.take_rounding();
  instruction.flush_subnormals = statement.take("ftz");
  instruction.saturate = statement.take("sat");
  instruction.relu = statement.take("relu");
  instruction.detail = std::bit_cast<uint32_t>(Conversion{to, from, !whole.empty()});

  if (instruction.rounding == FE_TONEAREST && whole.empty() && !instruction.flush_subnormals &&
      !instruction.saturate && !instruction.relu) {
    if (is_integer(to) && is_integer(from)) return resize_integer;
    if (const Handler common = common_conversion(to, from, pair)) return common;
  }
  return convert_exactly;
}

}  // namespace gpusim
