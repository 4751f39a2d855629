// Chooses a token's top k experts by their logits. A tie goes to the lower index, and a NaN of
// either sign ranks as +inf.
#pragma once

#include "losses/router_row.cuh"

// A key is a logit's bits, made to sort as unsigned integers, above its expert's inverted index, so
// no two keys are equal. A 32-bit key has room for a whole 16-bit logit, but an fp32 logit gives up
// its last bits to the index.
constexpr __device__ u32 mask_covering(u32 value) {
  return value == 0 ? 0 : mask_covering(value / 2) * 2 + 1;
}
constexpr u32 kIndexMask = mask_covering(kExperts - 1);
static_assert(kIndexMask < 1 << 13, "a float holds an f16 value above its last 13 bits");

template <class Key>
DEVICE Key key_of(float logit, int expert) {
  const int bits = __float_as_int(fminf(logit + 0.0f, -minus_infinity()));  // -0 ties with +0
  const u32 rank = sortable(bits) ^ 0x80000000u;
  return ((sizeof(Key) == 8 ? Key(u64{rank} << 32) : rank) | kIndexMask) ^ expert;
}

DEVICE u32 largest_key(u32 key) { return lanes_max(key); }

DEVICE u64 largest_key(u64 key) {
  const u32 high = key >> 32, low = key;
  const u32 largest_high = largest_key(high);
  return u64{largest_high} << 32 | largest_key(high == largest_high ? low : 0u);
}

// Hides where a key came from, or the compiler would build it again in every round.
DEVICE void pin(u32& key) { asm volatile("" : "+r"(key)); }
DEVICE void pin(u64& key) { asm volatile("" : "+l"(key)); }

template <class Key>
struct RowKeys {
  Key at[kPerLane];

  DEVICE explicit RowKeys(const Row& x) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      at[i] = is_expert(i) ? key_of<Key>(x[i], expert_of(i)) : 0;
      pin(at[i]);
    }
  }

  // This lane's largest key below `last`, less `last`. The subtraction wraps the keys below it to
  // the top of the range, in their order, so nothing needs to be struck out.
  DEVICE Key step_from(Key last) const {
    Key step = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) step = max(step, at[i] - last);
    return step;
  }

  // The row's largest key below `last`; after 0, its largest.
  DEVICE Key after(Key last) const { return last + largest_key(step_from(last)); }
};

// Tries to choose among fp32 logits by 32-bit keys. That is right unless the last logit to be
// chosen and one that is left out differ only in the bits that their keys lack. If that is so
// for any row of the warp, nothing is chosen.
template <class Choose>
DEVICE bool choose_by_short_keys(const Row& x, int topk, bool is_wanted, Choose choose) {
  const RowKeys<u32> keys(x);
  u32 last_chosen = keys.after(0);
#pragma unroll 1
  for (int round = 1; round < topk; ++round) last_chosen = keys.after(last_chosen);
  const u32 runner_up = last_chosen + keys.step_from(last_chosen);  // of this lane
  if (__any_sync(kAllLanes, is_wanted && (last_chosen ^ runner_up) <= kIndexMask)) return false;

  const u32 threshold = is_wanted ? last_chosen : ~0u;  // which is above the keys of +inf
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (keys.at[i] >= threshold) choose(expert_of(i));
  }
  return true;
}

template <class Key, class Choose>
DEVICE void choose_by_whole_keys(const Row& x, int topk, bool is_wanted, Choose choose) {
  const RowKeys<Key> keys(x);
  Key last = 0;
#pragma unroll 1
  for (int round = 0; round < topk; ++round) {
    last = keys.after(last);
    if (is_wanted && leads_row()) choose(static_cast<int>(~last & kIndexMask));
  }
}

// If the row is wanted, calls choose(expert) for each of its top experts, in one of its lanes.
template <class Choose>
DEVICE void for_each_top_expert(const Row& x, int topk, bool is_wanted, Choose choose) {
  if constexpr (sizeof(Logit) == 2) {
    choose_by_whole_keys<u32>(x, topk, is_wanted, choose);
  } else if (!choose_by_short_keys(x, topk, is_wanted, choose)) {
    choose_by_whole_keys<u64>(x, topk, is_wanted, choose);
  }
}
