// Matrix products in FP32, row-major, with a bias for each column. Both kernels add a value's terms in the same order.

// A block of 256 threads computes a square of one product, CELLS by CELLS values each, in slabs of DEPTH terms.
// A stride is the distance from one product's matrix to the next one's. With 0, all products share that matrix.
template <int CELLS, int DEPTH>
__device__ inline void multiply(float* __restrict__ target, const float* __restrict__ left,
                                const float* __restrict__ right, const float* __restrict__ bias, int rows, int columns,
                                int depth, int left_stride, int right_stride) {
  constexpr int SIDE = 16 * CELLS;
  // The extra column spreads a warp's transposing writes over the banks.
  __shared__ float left_tile[DEPTH][SIDE + 1];
  __shared__ float right_tile[DEPTH][SIDE];
  const int column_tiles = (columns + SIDE - 1) / SIDE;
  const int row_tiles = (rows + SIDE - 1) / SIDE;
  const long long product = blockIdx.x / (column_tiles * row_tiles);
  const int first_row = blockIdx.x / column_tiles % row_tiles * SIDE;
  const int first_column = blockIdx.x % column_tiles * SIDE;
  left += product * left_stride;
  right += product * right_stride;
  target += product * rows * columns;

  // A thread owns every sixteenth row and column, so that a warp's stores are neighbours.
  const int y = threadIdx.x / 16;
  const int x = threadIdx.x % 16;
  float sums[CELLS][CELLS] = {};
  for (int first_k = 0; first_k < depth; first_k += DEPTH) {
    UNROLLED(pass, DEPTH * SIDE / 256) {
      const int index = pass * 256 + threadIdx.x;
      const int row = first_row + index / DEPTH;
      const int left_k = first_k + index % DEPTH;
      left_tile[index % DEPTH][index / DEPTH] = row < rows && left_k < depth ? left[row * depth + left_k] : 0.0f;
      const int column = first_column + index % SIDE;
      const int right_k = first_k + index / SIDE;
      right_tile[index / SIDE][index % SIDE] =
          column < columns && right_k < depth ? right[right_k * columns + column] : 0.0f;
    }
    __syncthreads();
    const int terms = min(DEPTH, depth - first_k);
    _Pragma("unroll 8") for (int k = 0; k < terms; ++k) {
      UNROLLED(i, CELLS) UNROLLED(j, CELLS) sums[i][j] += left_tile[k][y + i * 16] * right_tile[k][x + j * 16];
    }
    __syncthreads();
  }

  UNROLLED(i, CELLS) UNROLLED(j, CELLS) {
    const int row = first_row + y + i * 16;
    const int column = first_column + x + j * 16;
    if (row < rows && column < columns) target[row * columns + column] = sums[i][j] + bias[column];
  }
}

extern "C" __global__ void matmul(Batched<float> target, Batched<const float> left, Batched<const float> right,
                                  Batched<const float> bias, int rows, int columns, int depth, int left_stride,
                                  int right_stride) {
  multiply<4, 32>(target, left, right, bias, rows, columns, depth, left_stride, right_stride);
}

// For a product that would keep few multiprocessors busy, and wait for memory at every slab.
extern "C" __global__ void matmul_small(Batched<float> target, Batched<const float> left, Batched<const float> right,
                                        Batched<const float> bias, int rows, int columns, int depth, int left_stride,
                                        int right_stride) {
  multiply<1, 256>(target, left, right, bias, rows, columns, depth, left_stride, right_stride);
}
