// The gradient of both router losses, from scores that it computes again:
//   aux: score * slope * (weight - sum(score * weight))      z: factor * logsumexp * softmax
#include "losses/router_scores.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    router_backward(const Logit* __restrict__ logits, const Valid* __restrict__ valid,
                    const Id* __restrict__ ids, i64 tokens, i64 sequences,
                    const float* __restrict__ weights,  // [sequences, kExperts], then z's factor
                    const float* __restrict__ aux_grad, const float* __restrict__ z_grad,
                    Logit* __restrict__ logits_grad) {
  constexpr int kWeightVector = kVector < 4 ? kVector : 4;
  const float aux_scale = aux_grad == nullptr ? 0.0f : *aux_grad;
  const float z_scale = kZLoss ? *z_grad * weights[sequences * kExperts] : 0.0f;

  for_each_token(tokens, valid, [&](i64 token, int repeats) {
    const bool is_valid = repeats != 0;
    // After an id out of range all the weights are NaN, so any sequence's will do.
    const i64 id = is_valid && ids != nullptr ? ids[token] : 0;
    const float* const row_weights = weights + min(max(id, i64{0}), sequences - 1) * kExperts;
    const Row x = load_logits(logits, token, is_valid);
    Row weight = {};
#pragma unroll
    for (int i = 0; i < kPerLane; i += kWeightVector) {
      if (is_expert(i)) load_floats<kWeightVector>(row_weights + expert_of(i), &weight[i]);
    }

    const Scores scores = scores_of(x);
    const float mean_weight = row_dot(scores.score, weight);
    Row grad;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      grad[i] = scores.score[i] * scores.slope[i] * ((weight[i] - mean_weight) * aux_scale);
      if (kZLoss) grad[i] = fmaf(z_scale * scores.logsumexp, scores.softmax[i], grad[i]);
      if (kHasRepeats) grad[i] *= repeats;
      if (!is_valid) grad[i] = 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; i += kVector) {
      if (token < tokens && is_expert(i)) {
        store_floats<kVector>(logits_grad + token * kExperts + expert_of(i), &grad[i]);
      }
    }
  });
}
