// The gradient of the logits. With incoming gradients g of a token's loss and h of its entropy, and
// p = softmax(z), it is dz / dx times
//
//     g * (p * (1 + 2 z_coeff logsumexp) - smoothing / vocab_size - (1 - smoothing) [is the label])
//       - h * p * (log p + entropy)
//
// `grad` may be `logits` itself, since a thread writes only what it has read.
#include "losses/cross_entropy_part.cuh"

struct RowGradient {
  Transform z_of;
  float shift, scale, per_distance, uniform, at_label;
  int label;    // its column, or -1
  int classes;  // the columns from here on are padding

  template <int kSize>
  DEVICE void store(const PackedVector<Logit, kSize>& logits, int column, Grad* row) const {
    auto x = logits.unpack();
    float slopes[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float z = z_of(x.at[i]);
      const float factor = kEntropy ? fmaf(distance_from(z, shift), per_distance, scale) : scale;
      slopes[i] = kCaps ? z_of.slope_of_cap(x.at[i]) : 1.0f;
      x.at[i] = fmaf(shifted_exp(z, shift), factor, -uniform);
    }
    if (static_cast<u32>(label - column) < kSize || column + kSize > classes) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (column + i == label) x.at[i] -= at_label;
        if (column + i >= classes) x.at[i] = slopes[i] = 0.0f;
      }
    }
    if constexpr (kCaps) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) x.at[i] *= slopes[i];
    }
    store_floats<kSize>(row + column, x.at);
  }
};

DEVICE void store_zeros(const RowPart& own, Grad* row) {
  const float zeros[kVector] = {};
  if (own.in_head) store_floats<1>(row + threadIdx.x, zeros);
  if (own.in_tail) store_floats<1>(row + own.tail + threadIdx.x, zeros);
#pragma unroll 1
  for (int vector = own.first + threadIdx.x; vector < own.end; vector += kThreads) {
    store_floats<kVector>(row + own.column_of(vector), zeros);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    cross_entropy_backward(const float* __restrict__ loss_grad, RowLayout loss_grad_layout,
                           const float* __restrict__ entropy_grad, RowLayout entropy_grad_layout,
                           const Logit* logits, RowLayout logit_layout,
                           const Label* __restrict__ labels, RowLayout label_layout,
                           i64 ignore_index, const float* __restrict__ statistics, i64 rows,
                           i64 first_class, i64 classes, i64 width, i64 parts, i64 vocab_size,
                           Number<kLabelSmoothingOnDevice> label_smoothing,
                           Number<kZCoeffOnDevice> z_coeff, Number<kLogitScaleOnDevice> logit_scale,
                           Number<kSoftcapOnDevice> softcap, Grad* grad, i64 grad_stride) {
  const u32 row = blockIdx.x / static_cast<u32>(parts), part = blockIdx.x % static_cast<u32>(parts);
  const Logit* x = logits + logit_layout.offset_of(row);
  Grad* dx = grad + row * grad_stride;  // the plan has made sure that its head is x's
  const RowPart own(x, width, part, part == 0);

  const i64 label = labels[label_layout.offset_of(row)];
  const Transform z_of(logit_scale, softcap);
  float g = loss_grad[loss_grad_layout.offset_of(row)];
  float h = kEntropy ? entropy_grad[entropy_grad_layout.offset_of(row)] : 0.0f;
  const float shift = statistics[row], exp_sum = statistics[rows + row];
  const float mean_distance = kEntropy ? statistics[2 * rows + row] : 0.0f;
  const float smoothing = label_smoothing, z = z_coeff;
  if (label == ignore_index || (g == 0.0f && h == 0.0f)) return store_zeros(own, dx);
  if constexpr (kScales) g *= z_of.scale, h *= z_of.scale;

  // log p + entropy is a logit's distance from the shift, less the mean of those.
  float per_probability = g * (1.0f + 2.0f * z * (shift + __logf(exp_sum)));
  if constexpr (kEntropy) per_probability = fmaf(h, mean_distance, per_probability);
  const RowGradient gradient = {z_of,
                                shift,
                                __fdividef(per_probability, exp_sum),
                                __fdividef(-h, exp_sum),
                                __fdividef(g * smoothing, to_float(vocab_size)),
                                g * (1.0f - smoothing),
                                label >= first_class && label < first_class + classes
                                    ? static_cast<int>(label - first_class)
                                    : -1,
                                static_cast<int>(classes)};

  const int tail = own.tail + threadIdx.x;
  if (own.in_head) gradient.store(load_vector<1>(x + threadIdx.x), threadIdx.x, dx);
  if (own.in_tail) gradient.store(load_vector<1>(x + tail), tail, dx);
#pragma unroll 1
  for (int vector = own.first + threadIdx.x; vector < own.end; vector += kBatch) {
    PackedVector<Logit, kVector> batch[kLoads];
    own.load_batch(x, vector, batch);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = vector + i * kThreads;
      if (i == 0 || at < own.end) gradient.store(batch[i], own.column_of(at), dx);
    }
  }
}
