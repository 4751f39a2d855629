// The router's forward pass over the logits. Each block writes one part: its tokens' count and
// score sum for each expert, how many were valid, and the sum of their squared logsumexp.
#include "common/dependent_launch.cuh"
#include "losses/router_scores.cuh"
#include "losses/router_topk.cuh"

// Lanes write a vector apart. A gap after every 32 experts puts them on different banks.
constexpr __device__ int padded(int expert) { return expert + expert / kWarpSize; }

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    router_tally(const Logit* __restrict__ logits, const u8* __restrict__ valid, i64 tokens,
                 i64 topk,
                 int* counts,         // [blocks, kExperts + 1]; the last column counts tokens
                 float* score_sums,   // [blocks, kExperts]
                 float* square_sums,  // [blocks]
                 int* ticket) {
  __shared__ int block_counts[kExperts + 1];
  __shared__ float warp_scores[kWarps][padded(kExperts)];
  launch_dependents();
  if (grid_thread() == 0) *ticket = 0;
  for (int expert = threadIdx.x; expert <= kExperts; expert += kThreads) block_counts[expert] = 0;
  __syncthreads();

  // Counts are integers, so atomics may add them in any order. Floats stay in registers.
  Row score_sum = {};
  float square_sum = 0.0f;
  for_each_token(tokens, valid, [&](i64 token, bool is_valid) {
    const Row x = load_logits(logits, token, is_valid);
    const bool is_counter = is_valid && leads_row();
    for_each_top_expert(x, topk, [&](int expert) {
      if (is_counter) atomicAdd(&block_counts[expert], 1);
    });
    if (is_counter) atomicAdd(&block_counts[kExperts], 1);

    const Scores scores = scores_of(x);
    if (is_valid) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) score_sum[i] += scores.score[i];
    }
    if (kZLoss && is_counter) square_sum = fmaf(scores.logsumexp, scores.logsumexp, square_sum);
  });

  // Sum the scores over the rows of each warp, then over the warps.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float sum = warp_sum<kWarpSize / kLanes, kLanes>(score_sum[i]);
    if (threadIdx.x % kWarpSize < kLanes && is_expert(i)) {
      warp_scores[threadIdx.x / kWarpSize][padded(expert_of(i))] = sum;
    }
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += warp_scores[warp][padded(expert)];
    score_sums[blockIdx.x * kExperts + expert] = sum;
  }
  for (int expert = threadIdx.x; expert <= kExperts; expert += kThreads) {
    counts[blockIdx.x * (kExperts + 1) + expert] = block_counts[expert];
  }
  if constexpr (kZLoss) square_sum = block_sum(square_sum);
  if (threadIdx.x == 0) square_sums[blockIdx.x] = square_sum;
}
