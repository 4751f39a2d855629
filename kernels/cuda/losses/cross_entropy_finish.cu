// Merges each row's summaries in a fixed order, and gives its loss. Before a collective it is given
// `merged` instead, and stops there, so that every rank sends one summary a row.
#include "common/dependent_launch.cuh"
#include "losses/cross_entropy.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    cross_entropy_finish(const float* summaries, i64 parts, i64 part_stride, i64 rows,
                         const Label* labels, RowLayout label_layout, i64 ignore_index,
                         i64 allow_unknown_labels, i64 vocab_size,
                         Number<kLabelSmoothingOnDevice> label_smoothing,
                         Number<kZCoeffOnDevice> z_coeff, Number<kLogitScaleOnDevice> logit_scale,
                         Number<kSoftcapOnDevice> softcap, float* merged, float* losses,
                         float* statistics, i64* argmax, float* entropy) {
  wait_for_previous_kernel();
  const i64 row = grid_thread();
  if (row >= rows) return;
  const Transform z_of(logit_scale, softcap);
  Summary whole;
#pragma unroll 4
  for (i64 part = 0; part < parts; ++part) {
    whole.merge(Summary::load(summaries + part * part_stride, 0, rows, row), z_of);
  }
  if (merged != nullptr) return whole.store(merged, 0, rows, row);

  const float smoothing = label_smoothing;
  const float shift = whole.shift(z_of), log_sum = logf(whole.exp_sum);
  const i64 label = labels[label_layout.offset_of(row)];
  const bool is_unknown = allow_unknown_labels && (label < 0 || label >= vocab_size);
  const float label_z = is_unknown ? shift : z_of(whole.label_logit);
  float loss = (shift - label_z) + log_sum;
  if (smoothing != 0.0f) {
    const float uniform = (shift - whole.logit_sum / to_float(vocab_size)) + log_sum;
    loss = (1.0f - smoothing) * loss + smoothing * uniform;
  }
  loss += z_coeff * (shift + log_sum) * (shift + log_sum);
  const bool is_ignored = label == ignore_index;
  losses[row] = is_ignored ? 0.0f : loss;

  // A label that was never found makes the gradient NaN too, which a loss scaler will see.
  statistics[row] = shift;
  statistics[rows + row] = isnan(label_z) && !is_ignored ? not_a_number() : whole.exp_sum;
  const bool has_argmax = whole.exp_sum > 0.0f && (!kCaps || whole.largest > minus_infinity());
  if (argmax != nullptr) argmax[row] = has_argmax ? whole.argmax : -1;
  if constexpr (kEntropy) {
    const float mean_distance = whole.distance_sum / whole.exp_sum;
    statistics[2 * rows + row] = mean_distance;
    entropy[row] = is_ignored ? 0.0f : log_sum - mean_distance;
  }
}
