// Layer normalisation in FP32: the body of a generated kernel. A warp holds one row in its registers.

struct LayerNormTerms {
  float value, scale, bias;
};

__device__ inline float warp_sum(float value) {
  UNROLLED(round, 5) value += __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(value), 1 << round));
  return value;
}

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
