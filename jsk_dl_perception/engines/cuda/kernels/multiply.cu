// Matrix products in FP32, row-major. A block of 256 threads computes 64 rows by 64 columns of one product.
// A step of 0 gives every product the same matrix on that side.

extern "C" __global__ void multiply(Frames<float> targets, Frames<const float> all_left, Frames<const float> all_right,
                                    int rows, int columns, int length, int left_step, int right_step) {
  // The extra column spreads a warp's transposing writes over the banks.
  __shared__ float lefts[DEPTH][TILE + 1];
  __shared__ float rights[DEPTH][TILE];
  const int across = (columns + TILE - 1) / TILE;
  const int down = (rows + TILE - 1) / TILE;
  const long long product = blockIdx.x / (across * down);
  const int first_row = blockIdx.x / across % down * TILE;
  const int first_column = blockIdx.x % across * TILE;
  const float* __restrict__ left = &all_left[product * left_step];
  const float* __restrict__ right = &all_right[product * right_step];
  float* __restrict__ target = &targets[product * rows * columns];

  // A thread owns every sixteenth row and column, so that a warp's stores are neighbours.
  const int y = threadIdx.x / 16;
  const int x = threadIdx.x % 16;
  float sums[4][4] = {};
  for (int start = 0; start < length; start += DEPTH) {
    for (int slot = threadIdx.x; slot < DEPTH * TILE; slot += 256) {
      const int row = first_row + slot / DEPTH;
      const int along = start + slot % DEPTH;
      lefts[slot % DEPTH][slot / DEPTH] = row < rows && along < length ? left[row * length + along] : 0.0f;
      const int column = first_column + slot % TILE;
      const int below = start + slot / TILE;
      rights[slot / TILE][slot % TILE] = column < columns && below < length ? right[below * columns + column] : 0.0f;
    }
    __syncthreads();
    for (int step = 0; step < DEPTH; ++step) {
      _Pragma("unroll") for (int cell = 0; cell < 16; ++cell) {
        sums[cell / 4][cell % 4] += lefts[step][y + cell / 4 * 16] * rights[step][x + cell % 4 * 16];
      }
    }
    __syncthreads();
  }

  _Pragma("unroll") for (int cell = 0; cell < 16; ++cell) {
    const int row = first_row + y + cell / 4 * 16;
    const int column = first_column + x + cell % 4 * 16;
    if (row < rows && column < columns) target[row * columns + column] = sums[cell / 4][cell % 4];
  }
}
