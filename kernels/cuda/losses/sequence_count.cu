// The first pass of the per-sequence losses: counts each sequence's choices and tokens.
//
// Neighbouring tokens mostly share a sequence, and would queue for its few cache lines. So a block
// takes a contiguous range, and counts the sequence of each round's first token in shared memory.
#include "losses/router_topk.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sequence_count(const Logit* __restrict__ logits, const Valid* __restrict__ valid,
                   const Id* __restrict__ ids, i64 tokens, i64 sequences, i64 topk,
                   i64 block_tokens,
                   u64* counts) {     // zeroed: [sequences, kExperts], [sequences], bad ids
  __shared__ u32 held[kExperts + 1];  // the last counts tokens
  u64* const lengths = counts + sequences * kExperts;
  for (int slot = threadIdx.x; slot <= kExperts; slot += kThreads) held[slot] = 0;
  __syncthreads();

  i64 held_id = -1;  // nothing is ever held for an id out of range
  const auto flush = [&] {
    if (held_id < 0 || held_id >= sequences) return;
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x; slot <= kExperts; slot += kThreads) {
      u64* const counter = slot < kExperts ? &counts[held_id * kExperts + slot] : &lengths[held_id];
      if (held[slot] != 0) atomicAdd(counter, held[slot]);
      held[slot] = 0;
    }
    __syncthreads();
  };

  const i64 start = blockIdx.x * block_tokens, end = min(start + block_tokens, tokens);
  for_each_token_in(start, end, kBlockRows, valid, [&](i64 token, bool is_valid) {
    const i64 first_id = ids[token - threadIdx.x / kLanes], id = is_valid ? ids[token] : 0;
    const Row x = load_logits(logits, token, is_valid);
    if (first_id != held_id) flush();
    held_id = first_id;

    const bool in_range = 0 <= id && id < sequences;
    const bool is_counter = is_valid && leads_row();
    const auto count = [&](int slot, u64* counter) {
      if (id == held_id) {
        atomicAdd(&held[slot], 1);
      } else {
        atomicAdd(counter, 1);
      }
    };
    for_each_top_expert(x, topk, is_valid && in_range,
                        [&](int expert) { count(expert, counts + id * kExperts + expert); });
    if (is_counter && in_range) count(kExperts, lengths + id);
    if (is_counter && !in_range) atomicAdd(&lengths[sequences], 1);
  });
  flush();
}
