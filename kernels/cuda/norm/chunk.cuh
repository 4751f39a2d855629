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

// Fresh outputs are aligned, so only the row's length limits the width of their accesses.
template <class T>
constexpr int kOutputAlignment = smaller(kWidestAccess, (kHidden & -kHidden) * sizeof(T));

template <class T, int kAlignment = kOutputAlignment<T>>
DEVICE void store(T* row, ChunkPosition position, const Floats& values) {
  constexpr int kPiece = smaller(kAlignment, Packed<T>::kBytes);
  const auto chunk = Packed<T>::rounding(values);
#pragma unroll
  for (int offset = 0; offset < Packed<T>::kBytes; offset += kPiece) {
    const int element = offset / sizeof(T);
    if (position.has(element))
      chunk.template write<kPiece>(offset, row + position.column + element);
  }
}

template <class T>
DEVICE Floats rounded_to(const Floats& values) {
  return Packed<T>::rounding(values).unpack();
}
