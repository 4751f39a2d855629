// The backward in one launch and with no workspace: for few rows, very wide rows, or dx alone.
//
// The weight gradient needs only the inputs, so it need not wait for dx. The first
// kColumnBlocks blocks each sum a strip of columns over all tokens; the others take rows and write
// dx.
#include "common/dependent_launch.cuh"
#include "norm/column_sums.cuh"
#include "norm/gradients.cuh"
#include "norm/row_team.cuh"
#include "norm/weight_gradient.cuh"

// Left to itself, the compiler gives up loads in flight for occupancy; 768 threads on an SM allow
// 80 registers. Large blocks of light rows fit in 64, so that two can overlap their loads and
// stores. A gate's terms take more registers.
constexpr bool kIsAligned = (kDyAlignment & kXAlignment & kAddAlignment & kWeightAlignment) == 16;
constexpr bool kIsLight = kIsAligned && sizeof(Dy) == 2 && sizeof(Normalized) == 2 &&
                          (!kHasAdd || sizeof(Add) == 2) && (!kHasWeight || sizeof(Weight) == 2);
constexpr bool kIsPaired = kThreads > 384 && kIsLight && !kHasGate;
constexpr int kMinBlocks = kIsPaired ? 2 : (kHasGate ? 512 : 768) / kThreads;
constexpr int kRowsInFlight = kIsPaired || kHasGate || kDyAlignment < 8 || kXAlignment < 8 ? 2 : 4;

struct Inputs {
  Strided<Dy> dy;
  Strided<Normalized> x;
  Strided<Add> add;
  Strided<Gate> gate;
  const float* rstd;
  const Weight* weight;
  Shape shape;
};

DEVICE void sum_strip(const Inputs& in, int strip, DWeight* dweight) {
  constexpr int kLines = kThreads / kStripChunks;
  __shared__ ColumnSums<kStripChunks, 1> block_sums;

  constexpr int kStripsPerGroup = ceil_div(kHidden, kStripChunks * kChunk);
  const int group = kGroups == 1 ? 0 : strip / kStripsPerGroup;
  const int first_column = (strip - group * kStripsPerGroup) * kStripChunks * kChunk;
  const int column = first_column + threadIdx.x % kStripChunks * kChunk;
  constexpr i64 kStep = i64{kLines} * kGroups;  // from one of a thread's rows to its next
  Floats sums[1] = {};
#pragma unroll 1
  for (i64 first = i64{threadIdx.x / kStripChunks} * kGroups + group; first < in.shape.rows;
       first += kRowsInFlight * kStep) {
    Packed<Dy> dy[kRowsInFlight];
    Packed<Normalized> x[kRowsInFlight];
    Packed<Gate> gate[kRowsInFlight];
    float rstd[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const i64 row = first + i * kStep;
      const ChunkPosition position{column, column < kHidden && row < in.shape.rows};
      const RowIndex index(row, in.shape);
      dy[i] = load<kDyAlignment>(in.dy[index], position);
      x[i] = load<kXAlignment>(in.x[index], position);
      gate[i] = load<kGateAlignment>(in.gate[index], position.only_if(kHasGate));
      rstd[i] = position.exists ? in.rstd[row] : 0;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      accumulate_dweight(sums[0],
                         terms_of(dy[i].unpack(), x[i].unpack(), gate[i].unpack(), rstd[i]));
    }
  }
  dweight += group * kHidden;
  block_sums.reduce(sums, [&](int offset, float sum) {
    const int at = first_column + offset;
    if (at < kHidden) write_dweight(dweight, at, sum, earlier_dweight(dweight, at));
  });
}

struct Slab {
  Terms at[kChunks];
};

DEVICE Slab load_slab(const Inputs& in, i64 row, const RowIndex& index, float rstd, int slab) {
  Packed<Dy> dy[kChunks];
  Packed<Normalized> x[kChunks];
  Packed<Gate> gate[kChunks];
  Packed<Weight> weight[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const ChunkPosition position = own_chunk(slab * kChunks + i);
    dy[i] = load<kDyAlignment>(in.dy[index], position);
    x[i] = load<kXAlignment>(in.x[index], position);
    gate[i] = load<kGateAlignment>(in.gate[index], position.only_if(kHasGate));
    weight[i] = load_weight(weight_of_row(in.weight, row), position);
  }
  Slab result;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    result.at[i] =
        terms_of(dy[i].unpack(), x[i].unpack(), gate[i].unpack(), rstd, gamma_of(weight[i]));
  }
  return result;
}

DEVICE void write_rows(const Inputs& in, i64 tile, const InputGradients& input_gradients) {
  __shared__ WarpSums scratch;

  // A team past the end repeats the last row, since it must join the block's barrier.
  const i64 own_row = tile * kTeams + team();
  const bool is_live = kTeams == 1 || own_row < in.shape.rows;
  const i64 row = is_live ? own_row : in.shape.rows - 1;
  const RowIndex index(row, in.shape);
  const float rstd = in.rstd[row];

  Packed<Add> add[kChunks];
  const auto load_add = [&](int slab) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      add[i] = load<kAddAlignment>(in.add[index], own_chunk(slab * kChunks + i).only_if(kHasAdd));
    }
  };
  if constexpr (kSlabs == 1) load_add(0);  // with dy and x, to save a trip to memory

  Slab held;
  float sum = 0;
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    held = load_slab(in, row, index, rstd, slab);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const ChunkPosition position = own_chunk(slab * kChunks + i).only_if(is_live);
      input_gradients.write_before_mean(row, position, held.at[i]);
      sum += dot(held.at[i].dxhat, held.at[i].xhat);
    }
  }
  const float mean = row_mean(sum, scratch);
  if (!is_live) return;

  // The slab that was read last is still in registers.
#pragma unroll 1
  for (int slab = kSlabs - 1; slab >= 0; --slab) {
    if (slab < kSlabs - 1) held = load_slab(in, row, index, rstd, slab);
    if constexpr (kSlabs > 1) load_add(slab);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      input_gradients.write(row, own_chunk(slab * kChunks + i), held.at[i], rstd, mean,
                            add[i].unpack());
    }
  }
}

// The inputs are not __restrict__, since their loads could then move above the wait.
extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocks)
    rms_norm_backward_split(const Dy* dy, Strides dy_strides, const Normalized* x,
                            Strides x_strides, const Add* add, Strides add_strides,
                            const Gate* gate, Strides gate_strides, const float* rstds,
                            const Weight* weight, Dx* dx, SecondDx* second_dx, DWeight* dweight,
                            Shape shape) {
  const Inputs in{{dy, dy_strides}, {x, x_strides}, {add, add_strides}, {gate, gate_strides}, rstds,
                  weight,           shape};
  wait_then_launch_dependents<kWait>();
  // The strips come first because each reads every token.
  if constexpr (kColumnBlocks > 0) {
    if (blockIdx.x < kColumnBlocks) return sum_strip(in, blockIdx.x, dweight);
  }
  if constexpr (kHasInputGradients) write_rows(in, blockIdx.x - kColumnBlocks, {dx, second_dx});
}
