// Number types and their conversions. NVIDIA's headers are not used: they need a toolkit, and
// take longer to compile than a kernel does.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

template <class A, class B>
constexpr bool kSameType = false;
template <class A>
constexpr bool kSameType<A, A> = true;

template <bool kCondition, class IfTrue, class IfFalse>
struct Choice {
  using Type = IfFalse;
};
template <class IfTrue, class IfFalse>
struct Choice<true, IfTrue, IfFalse> {
  using Type = IfTrue;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choice<kCondition, IfTrue, IfFalse>::Type;

constexpr int kWarpSize = 32;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr __device__ int smaller(int a, int b) { return a < b ? a : b; }

DEVICE float to_float(bool value) { return value; }
DEVICE float to_float(u8 value) { return value; }
DEVICE float to_float(int value) { return value; }
DEVICE float to_float(i64 value) { return value; }
DEVICE float to_float(double value) { return value; }
DEVICE float to_float(float value) { return value; }
DEVICE float to_float(bf16 value) { return __uint_as_float(u32{value.bits} << 16); }
DEVICE float to_float(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Rounds to nearest, ties to even.
template <class T>
DEVICE T from_float(float value) {
  T result;
  if constexpr (kSameType<T, bf16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else if constexpr (kSameType<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else {
    result = value;
  }
  return result;
}

// Two 16-bit values in one word, the first in its low half.
template <class T>
DEVICE u32 pack_pair(float first, float second) {
  static_assert(sizeof(T) == 2);
  u32 word;
  if constexpr (kSameType<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

template <class T>
DEVICE float2 unpack_pair(u32 word) {
  static_assert(sizeof(T) == 2);
  float2 pair;
  if constexpr (kSameType<T, bf16>) {
    pair = {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  } else {
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
  }
  return pair;
}
