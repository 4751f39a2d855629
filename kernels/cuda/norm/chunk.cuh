// A chunk is kChunk neighbouring columns of a row, the unit that a thread owns.
//
// kAlignment is the widest access, in bytes, at whose multiples a tensor's rows start and end. It
// changes how a chunk is moved and never which thread owns it.
#pragma once

#include "common/vector.cuh"
#include "config.cuh"

using Floats = FloatVector<kChunk>;

template <class T>
using Packed = PackedVector<T, kChunk>;

// Where a chunk lies in its row.
struct ChunkPosition {
  int column;
  bool exists;  // a chunk that does not reads as zeros and is never written

  // Only a row's last chunk can be cut short, and only if kChunk does not divide the row.
  DEVICE bool has(int element) const {
    return exists &&
           (kHidden % kChunk == 0 || element < kHidden % kChunk || column + kChunk <= kHidden);
  }
  DEVICE ChunkPosition only_if(bool condition) const { return {column, exists && condition}; }
};

template <int kAlignment, class T>
DEVICE Packed<T> load(const T* row, ChunkPosition position) {
  constexpr int kPiece = smaller(kAlignment, Packed<T>::kBytes);
  Packed<T> chunk = {};
#pragma unroll
  for (int offset = 0; offset < Packed<T>::kBytes; offset += kPiece) {
    const int element = offset / sizeof(T);
    if (position.has(element)) chunk.template read<kPiece>(offset, row + position.column + element);
  }
  return chunk;
}

// Tells L2 to drop these lines before any others.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For a chunk that the kernel will not read again. The hint goes only with whole 16-byte loads.
template <int kAlignment, class T>
DEVICE Packed<T> load_once(const T* row, ChunkPosition position) {
  if constexpr (kEvictFirst && kAlignment == kWidestAccess && Packed<T>::kBytes == kWidestAccess) {
    Packed<T> chunk = {};
    u32* to = chunk.words;
    if (position.exists) {
      asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(__cvta_generic_to_global(row + position.column)),
                     "l"(evict_first_policy()));
    }
    return chunk;
  } else {
    return load<kAlignment>(row, position);
  }
}

// Fresh outputs are aligned, so only the row's length limits the width of their accesses.
template <class T>
constexpr int kOutputAlignment = smaller(kWidestAccess, (kHidden & -kHidden) * sizeof(T));

template <class T, int kAlignment = kOutputAlignment<T>>
DEVICE void store(T* row, ChunkPosition position, const Packed<T>& chunk) {
  constexpr int kPiece = smaller(kAlignment, Packed<T>::kBytes);
#pragma unroll
  for (int offset = 0; offset < Packed<T>::kBytes; offset += kPiece) {
    const int element = offset / sizeof(T);
    if (position.has(element))
      chunk.template write<kPiece>(offset, row + position.column + element);
  }
}

template <class T, int kAlignment = kOutputAlignment<T>>
DEVICE void store(T* row, ChunkPosition position, const Floats& values) {
  store<T, kAlignment>(row, position, Packed<T>::rounding(values));
}

template <class To, class From>
DEVICE Packed<To> converted(const Packed<From>& chunk) {
  if constexpr (kSameType<To, From>) {
    return chunk;
  } else {
    return Packed<To>::rounding(chunk.unpack());
  }
}

// Gives what `unpack` gives, by other instructions. Otherwise the compiler would keep the floats of
// an earlier `unpack`, in twice the registers.
template <class T>
DEVICE Floats unpack_again(const Packed<T>& chunk) {
  if constexpr (sizeof(T) != 2) return chunk.unpack();
  Floats values;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    const u32 word = chunk.words[i];
    if constexpr (kSameType<T, bf16>) {
      asm("prmt.b32 %0, %1, 0, 0x1044;" : "=f"(values.at[2 * i]) : "r"(word));
      asm("prmt.b32 %0, %1, 0, 0x3244;" : "=f"(values.at[2 * i + 1]) : "r"(word));
    } else {
      const float2 swapped = unpack_pair<f16>(__funnelshift_l(word, word, 16));
      values.at[2 * i] = swapped.y, values.at[2 * i + 1] = swapped.x;
    }
  }
  return values;
}

template <class T>
DEVICE Floats rounded_to(const Floats& values) {
  return Packed<T>::rounding(values).unpack();
}
