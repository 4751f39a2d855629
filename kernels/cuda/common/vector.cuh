// Vectors of neighbouring 1-, 2- or 4-byte elements, and the loads and stores that move them.
#pragma once

#include "common/types.cuh"

constexpr int kWidestAccess = 16;  // bytes

template <int kSize>
struct FloatVector {
  float at[kSize];
};

// A vector as it lies in memory. Unpacking is a separate step so that loads can run ahead.
template <class T, int kSize>
struct PackedVector {
  static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4);
  static_assert((kSize & (kSize - 1)) == 0, "accesses move a power of two of bytes");
  static constexpr int kBytes = kSize * sizeof(T);
  static constexpr int kWords = ceil_div(kBytes, 4);
  static constexpr int kPerWord = kSize / kWords;

  u32 words[kWords];  // a vector of less than a word lies in its low bytes

  static DEVICE PackedVector rounding(const float* values) {
    PackedVector packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) packed.words[i] = pack_word(values + i * kPerWord);
    return packed;
  }
  static DEVICE PackedVector rounding(const FloatVector<kSize>& values) {
    return rounding(values.at);
  }

  DEVICE void unpack(float* values) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) unpack_word(words[i], values + i * kPerWord);
  }
  DEVICE FloatVector<kSize> unpack() const {
    FloatVector<kSize> values;
    unpack(values.at);
    return values;
  }

  // Reads the kPiece bytes that belong at byte `offset` of the vector, in one access. A piece of
  // less than a word needs the vector to have been zeroed.
  template <int kPiece>
  DEVICE void read(int offset, const void* address) {
    u32* to = words + offset / 4;
    if constexpr (kPiece == 16) {
      const uint4 piece = *static_cast<const uint4*>(address);
      to[0] = piece.x, to[1] = piece.y, to[2] = piece.z, to[3] = piece.w;
    } else if constexpr (kPiece == 8) {
      const uint2 piece = *static_cast<const uint2*>(address);
      to[0] = piece.x, to[1] = piece.y;
    } else if constexpr (kPiece == 4) {
      to[0] = *static_cast<const u32*>(address);
    } else if constexpr (kPiece == 2) {
      to[0] |= u32{*static_cast<const u16*>(address)} << offset % 4 * 8;
    } else {
      static_assert(kPiece == 1);
      to[0] |= u32{*static_cast<const u8*>(address)} << offset % 4 * 8;
    }
  }

  // Writes them to global memory. The compiler splits some plain vector stores into words.
  template <int kPiece>
  DEVICE void write(int offset, void* address) const {
    const u32* from = words + offset / 4;
    if constexpr (kPiece == 16) {
      asm volatile(
          "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
          "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
    } else if constexpr (kPiece == 8) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(address)),
                   "r"(from[0]), "r"(from[1]));
    } else if constexpr (kPiece == 4) {
      *static_cast<u32*>(address) = from[0];
    } else if constexpr (kPiece == 2) {
      *static_cast<u16*>(address) = from[0] >> offset % 4 * 8;
    } else {
      static_assert(kPiece == 1);
      *static_cast<u8*>(address) = from[0] >> offset % 4 * 8;
    }
  }

 private:
  static DEVICE u32 pack_word(const float* values) {
    if constexpr (sizeof(T) == 4) {
      return __float_as_uint(values[0]);
    } else if constexpr (sizeof(T) == 2 && kPerWord == 2) {
      return pack_pair<T>(values[0], values[1]);
    } else {
      T elements[kPerWord];
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) elements[i] = from_float<T>(values[i]);
      u32 word = 0;
      memcpy(&word, elements, sizeof(elements));
      return word;
    }
  }

  static DEVICE void unpack_word(u32 word, float* values) {
    if constexpr (sizeof(T) == 2 && kPerWord == 2) {
      const float2 pair = unpack_pair<T>(word);
      values[0] = pair.x, values[1] = pair.y;
    } else {
      T elements[kPerWord];
      memcpy(elements, &word, sizeof(elements));
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) values[i] = to_float(elements[i]);
    }
  }
};

// The three below move a whole vector in one access, so its address must be a multiple of its size.

template <int kSize, class T>
DEVICE PackedVector<T, kSize> load_vector(const T* source) {
  PackedVector<T, kSize> vector = {};
  vector.template read<kSize * sizeof(T)>(0, source);
  return vector;
}

template <int kSize, class T>
DEVICE void load_floats(const T* source, float* values) {
  load_vector<kSize>(source).unpack(values);
}

template <int kSize, class T>
DEVICE void store_floats(T* target, const float* values) {
  PackedVector<T, kSize>::rounding(values).template write<kSize * sizeof(T)>(0, target);
}
