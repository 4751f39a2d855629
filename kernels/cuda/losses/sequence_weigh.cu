// The second pass of the per-sequence losses: weighs each token's scores by its sequence's counts.
// Summing by token, and not by sequence, is what lets ids come in any order without float atomics.
#include "common/dependent_launch.cuh"
#include "losses/router_scores.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sequence_weigh(const Logit* __restrict__ logits, const Valid* __restrict__ valid,
                   const Id* __restrict__ ids, i64 tokens, i64 sequences,
                   const i64* __restrict__ counts,
                   float* sums) {  // [2, blocks]: weighed scores, squared logsumexp
  launch_dependents();
  const i64* const lengths = counts + sequences * kExperts;
  float weighed_sum = 0.0f, square_sum = 0.0f;
  for_each_token(tokens, valid, [&](i64 token, bool is_valid) {
    // sequence_count has noted any id that is out of range.
    const i64 id = is_valid ? min(max(i64{ids[token]}, i64{0}), sequences - 1) : 0;
    const Scores scores = scores_of(load_logits(logits, token, is_valid));
    Row count;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      count[i] = is_expert(i) ? to_float(counts[id * kExperts + expert_of(i)]) : 0.0f;
    }
    const float weighed = row_dot(scores.score, count);
    if (is_valid && leads_row()) {
      const float length = at_least_one(lengths[id]);
      weighed_sum += __fdividef(weighed, length * length);
      if (kZLoss) square_sum = fmaf(scores.logsumexp, scores.logsumexp, square_sum);
    }
  });

  weighed_sum = block_sum(weighed_sum);
  if constexpr (kZLoss) square_sum = block_sum(square_sum);
  if (threadIdx.x == 0) {
    sums[blockIdx.x] = weighed_sum;
    sums[gridDim.x + blockIdx.x] = square_sum;
  }
}
