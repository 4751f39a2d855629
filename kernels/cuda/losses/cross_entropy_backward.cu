// The gradient of the logits, for a token's incoming gradient g:
//
//     g * (softmax * (1 + 2 z logsumexp) - smoothing / vocab_size - (1 - smoothing) [is the label])
//
// `grad` may be `logits` itself, since a thread writes only what it has read.
#include "losses/cross_entropy_part.cuh"

struct RowGradient {
  float shift, scale, uniform, at_label;
  int label;    // its column, or -1
  int classes;  // the columns from here on are padding

  template <int kSize>
  DEVICE void store(const PackedVector<Logit, kSize>& logits, int column, Logit* row) const {
    auto x = logits.unpack();
#pragma unroll
    for (float& value : x.at) value = fmaf(shifted_exp(value, shift), scale, -uniform);
    if (static_cast<u32>(label - column) < kSize || column + kSize > classes) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (column + i == label) x.at[i] -= at_label;
        if (column + i >= classes) x.at[i] = 0.0f;
      }
    }
    store_floats<kSize>(row + column, x.at);
  }
};

DEVICE void store_zeros(const RowPart& own, Logit* row) {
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
                           const Logit* logits, RowLayout logit_layout,
                           const Label* __restrict__ labels, RowLayout label_layout,
                           i64 ignore_index, const float* __restrict__ statistics, i64 rows,
                           i64 first_class, i64 classes, i64 width, i64 parts, i64 vocab_size,
                           Number<kLabelSmoothingOnDevice> label_smoothing,
                           Number<kZCoeffOnDevice> z_coeff, Logit* grad, i64 grad_stride) {
  const u32 row = blockIdx.x / static_cast<u32>(parts), part = blockIdx.x % static_cast<u32>(parts);
  const Logit* x = logits + logit_layout.offset_of(row);
  Logit* dx = grad + row * grad_stride;  // the plan has made sure that its head is x's
  const RowPart own(x, width, part);

  const i64 label = labels[label_layout.offset_of(row)];
  const float g = loss_grad[loss_grad_layout.offset_of(row)];
  const float shift = statistics[row], exp_sum = statistics[rows + row];
  const float smoothing = label_smoothing, z = z_coeff;
  if (label == ignore_index || g == 0.0f) return store_zeros(own, dx);

  const RowGradient gradient = {
      shift,
      __fdividef(g * (1.0f + 2.0f * z * (shift + __logf(exp_sum))), exp_sum),
      __fdividef(g * smoothing, to_float(vocab_size)),
      g * (1.0f - smoothing),
      label >= first_class && label < first_class + classes ? static_cast<int>(label - first_class)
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
