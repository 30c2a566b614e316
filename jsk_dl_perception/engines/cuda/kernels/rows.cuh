// The bodies of generated kernels in which a warp takes one row: reductions and layer normalisation, in FP32.

// Combine a value with those of the other threads in a group of 2 to the power of ROUNDS. All get the result.
template <int ROUNDS, typename Function>
__device__ inline float across_lanes(float value, Function combine) {
  UNROLLED(round, ROUNDS) {
    value = combine(value, __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(value), 1 << round)));
  }
  return value;
}

__device__ inline float warp_sum(float value) {
  return across_lanes<5>(value, [](float a, float b) { return a + b; });
}

enum RowTotal { ROW_SUM, ROW_MAX, ROW_LOG_SUM_EXP };

// Store one total for each row. `value` is a lambda of a row and a column.
template <int ROWS, int COLUMNS, RowTotal TOTAL, typename Value>
__device__ inline void reduce_rows(float* target, Value value) {
  const int row = thread_index() / 32;
  const int lane = threadIdx.x % 32;
  if (row >= ROWS) return;
  float maximum = __uint_as_float(0xff800000u);
  if (TOTAL != ROW_SUM) {
    for (int column = lane; column < COLUMNS; column += 32) maximum = Max(value(row, column), maximum);
    maximum = across_lanes<5>(maximum, [](float a, float b) { return Max(a, b); });
  }
  float sum = 0.0f;
  if (TOTAL != ROW_MAX) {
    for (int column = lane; column < COLUMNS; column += 32) {
      sum += TOTAL == ROW_SUM ? value(row, column) : Exp(value(row, column) - maximum);
    }
    sum = warp_sum(sum);
  }
  if (lane == 0) target[row] = TOTAL == ROW_SUM ? sum : TOTAL == ROW_MAX ? maximum : maximum + Log(sum);
}

struct LayerNormTerms {
  float value, scale, bias;
};

// `terms` is a lambda from a row and a column to their LayerNormTerms.
template <int ROWS, int COLUMNS, typename Terms>
__device__ inline void layer_norm(float* target, float epsilon, Terms terms) {
  constexpr int PASSES = (COLUMNS + 31) / 32;
  const int row = thread_index() / 32;
  const int lane = threadIdx.x % 32;
  if (row >= ROWS) return;
  const auto is_inside = [=](int pass) { return pass * 32 + 32 <= COLUMNS || pass * 32 + lane < COLUMNS; };

  LayerNormTerms own[PASSES] = {};
  float sum = 0.0f;
  UNROLLED(pass, PASSES) {
    if (is_inside(pass)) own[pass] = terms(row, pass * 32 + lane);
    sum += own[pass].value;
  }
  const float mean = warp_sum(sum) / COLUMNS;
  // The mean of the squares less the square of the mean would cancel where the mean is large.
  float squares = 0.0f;
  UNROLLED(pass, PASSES) {
    own[pass].value -= mean;
    if (is_inside(pass)) squares += own[pass].value * own[pass].value;
  }
  const float factor = 1.0f / sqrtf(warp_sum(squares) / COLUMNS + epsilon);
  UNROLLED(pass, PASSES) {
    const LayerNormTerms term = own[pass];
    if (is_inside(pass)) target[row * COLUMNS + pass * 32 + lane] = term.value * factor * term.scale + term.bias;
  }
}
