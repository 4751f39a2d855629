// Turns router_tally's parts into the losses, the counts and the backward's weights. Each block
// takes 32 experts, and the block that ends last adds up the blocks' shares in a fixed order.
#include "common/block.cuh"
#include "common/dependent_launch.cuh"
#include "common/numbers.cuh"

static_assert(kExperts <= kWarpSize * kWarpSize, "one warp sums the shares");

// Round trips to L2 should matter most. With 16 warps, one covers two parts from 192 SMs.
constexpr int kLoadsInFlight = 24;
constexpr int kPartsAtOnce = kLoadsInFlight * kWarps;
static_assert(kPartsAtOnce <= kThreads, "each thread loads one part's totals");

struct Sums {
  i64 count;  // of this lane's expert, as is the next
  float score;
  i64 tokens;
  float square;
  i64 running;
};

// From sm_100 on, the compiler would widen each count, and so wait for it, right after its load.
DEVICE i64 widen_here(int count) {
  asm("" : "+r"(count));
  return count;
}
DEVICE i64 widen_here(i64 count) { return count; }

// This thread's terms. The warps share out the parts, and each lane has an expert.
DEVICE Sums sum_parts(const Count* count_parts, int count_part_count, const float* score_sums,
                      const float* square_sums, int parts, int expert) {
  Sums sums = {};
#pragma unroll 1
  for (int first = 0; first < parts; first += kPartsAtOnce) {
    Count counts[kLoadsInFlight];
    float scores[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int part = first + threadIdx.x / kWarpSize + i * kWarps;
      const bool is_expert = expert < kExperts;
      counts[i] =
          is_expert && part < count_part_count ? count_parts[part * (kExperts + 1) + expert] : 0;
      scores[i] = is_expert && part < parts ? score_sums[part * kExperts + expert] : 0.0f;
    }
    const int part = threadIdx.x < kPartsAtOnce ? first + threadIdx.x : parts;
    const Count tokens =
        part < count_part_count ? count_parts[part * (kExperts + 1) + kExperts] : 0;
    const float square = part < parts ? square_sums[part] : 0.0f;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      sums.count += widen_here(counts[i]), sums.score += scores[i];
    }
    sums.tokens += tokens, sums.square += square;
  }
  return sums;
}

// All five sums share one barrier. Only the first warp gets them.
DEVICE Sums sum_across_block(Sums sums) {
  __shared__ i64 counts[kWarps][kWarpSize], tokens[kWarps], running[kWarps];
  __shared__ float scores[kWarps][kWarpSize], squares[kWarps];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  sums = {sums.count, sums.score, warp_sum(sums.tokens), warp_sum(sums.square),
          warp_sum(sums.running)};
  counts[warp][lane] = sums.count, scores[warp][lane] = sums.score;
  if (lane == 0)
    tokens[warp] = sums.tokens, squares[warp] = sums.square, running[warp] = sums.running;
  __syncthreads();
  if (warp == 0) {
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      sums.count += counts[other][lane], sums.score += scores[other][lane];
    }
    sums.tokens = warp_sum<kWarps>(tokens[lane % kWarps]);
    sums.square = warp_sum<kWarps>(squares[lane % kWarps]);
    sums.running = warp_sum<kWarps>(running[lane % kWarps]);
  }
  return sums;
}

// True in the one warp of the grid that arrives last, which then sees what the others wrote.
DEVICE bool arrives_last(int* ticket) {
  __threadfence();
  __syncwarp();
  int arrivals = 0;
  if (threadIdx.x == 0) arrivals = atomicAdd(ticket, 1) + 1;
  arrivals = __shfl_sync(kAllLanes, arrivals, 0);
  __threadfence();
  return arrivals == gridDim.x;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    router_finish(const Count* count_parts, i64 count_part_count, const float* score_sums,
                  const float* square_sums, i64 parts, float* shares, int* ticket, i64* running,
                  i64 update_running, i64 topk, Number<kAuxCoeffOnDevice> aux_coeff,
                  Number<kZCoeffOnDevice> z_coeff, float* aux, float* z, i64* counts,
                  float* weights) {
  wait_for_previous_kernel();
  const int expert = blockIdx.x * kWarpSize + threadIdx.x % kWarpSize;
  const bool is_expert = expert < kExperts;
  const bool has_running = running != nullptr;
  const i64 own_running = has_running && is_expert ? running[expert] : 0;
  i64 running_terms[ceil_div(kExperts, kThreads)];
#pragma unroll
  for (int i = 0; i < ceil_div(kExperts, kThreads); ++i) {
    const int each = i * kThreads + threadIdx.x;
    running_terms[i] = has_running && each < kExperts ? running[each] : 0;
  }
  Sums sums = sum_parts(count_parts, count_part_count, score_sums, square_sums, parts, expert);
#pragma unroll
  for (i64 term : running_terms) sums.running += term;
  const auto [count, score_sum, tokens, square_sum, total_running] = sum_across_block(sums);
  if (threadIdx.x >= kWarpSize) return;

  // The load is what the loss balances: this batch's counts, and those of earlier microbatches.
  const i64 load = count + own_running;
  const i64 total_load = topk * tokens + total_running;
  const float per_load = aux_coeff / at_least_one(tokens) / at_least_one(total_load);
  if (is_expert) {
    counts[expert] = count;
    weights[expert] = per_load * to_float(kExperts * load - total_load);
  }
  const float share = warp_sum(to_float(kExperts * load) * score_sum);
  if (threadIdx.x == 0) shares[blockIdx.x] = share;
  if (!arrives_last(ticket)) return;

  // Other blocks wrote these, so they are read from L2.
  const float block_share = threadIdx.x < gridDim.x ? __ldcg(shares + threadIdx.x) : 0.0f;
  i64 added[ceil_div(kExperts, kWarpSize)];
#pragma unroll
  for (int i = 0; i < ceil_div(kExperts, kWarpSize); ++i) {
    const int each = i * kWarpSize + threadIdx.x;
    added[i] = update_running && each < kExperts ? __ldcg(counts + each) : 0;
  }

  const float all_shares = warp_sum(block_share);
  if (threadIdx.x == 0) {
    const float per_square = z_coeff / at_least_one(tokens);
    *aux = per_load * all_shares;
    *z = per_square * square_sum;
    weights[kExperts] = 2.0f * per_square;
  }
  // Only now has every block read the running counts. An atomic addition waits for no load.
#pragma unroll
  for (int i = 0; i < ceil_div(kExperts, kWarpSize); ++i) {
    const int each = i * kWarpSize + threadIdx.x;
    if (added[i] != 0) atomicAdd(reinterpret_cast<u64*>(running + each), added[i]);
  }
}
