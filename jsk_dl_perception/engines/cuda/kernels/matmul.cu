// Matrix products in FP32, row-major, with a bias for each column. Both kernels add a value's terms in the same order.

// A block of 256 threads computes a square of one product, CELLS by CELLS values each, in slabs of DEPTH terms.
// A stride is the distance from one product's matrix to the next one's. With 0, all products share that matrix.
template <int CELLS, int DEPTH>
__device__ inline void multiply(float* __restrict__ target, const float* __restrict__ left,
                                const float* __restrict__ right, const float* __restrict__ bias, int rows, int columns,
                                int depth, int left_stride, int right_stride) {
  constexpr int SIDE = 16 * CELLS;
  constexpr int PASSES = DEPTH * SIDE / 256;
  struct alignas(16) Four {
    float terms[4];
  };
  // Both hold a row's or a column's terms side by side. The extra four spread neighbours over the banks.
  __shared__ Four left_tile[SIDE][DEPTH / 4 + 1];
  __shared__ Four right_tile[SIDE][DEPTH / 4 + 1];
  const int column_tiles = (columns + SIDE - 1) / SIDE;
  const int row_tiles = (rows + SIDE - 1) / SIDE;
  const long long product = blockIdx.x / (column_tiles * row_tiles);
  const int first_row = blockIdx.x / column_tiles % row_tiles * SIDE;
  const int first_column = blockIdx.x % column_tiles * SIDE;
  left += product * left_stride;
  right += product * right_stride;
  target += product * rows * columns;

  // A slab waits in registers while the one before it is multiplied. Its loads are clamped, so none needs a branch.
  float next_left[PASSES], next_right[PASSES];
  const auto prefetch = [&](int first_k) {
    UNROLLED(pass, PASSES) {
      const int index = pass * 256 + threadIdx.x;
      next_left[pass] =
          left[min(first_row + index / DEPTH, rows - 1) * depth + min(first_k + index % DEPTH, depth - 1)];
      next_right[pass] =
          right[min(first_k + index / SIDE, depth - 1) * columns + min(first_column + index % SIDE, columns - 1)];
    }
  };
  prefetch(0);

  // A thread owns every sixteenth row and column, so that a warp's stores are neighbours.
  const int y = threadIdx.x / 16;
  const int x = threadIdx.x % 16;
  float sums[CELLS][CELLS] = {};
  for (int first_k = 0; first_k < depth; first_k += DEPTH) {
    UNROLLED(pass, PASSES) {
      const int index = pass * 256 + threadIdx.x;
      const int left_k = index % DEPTH;
      const int right_k = index / SIDE;
      left_tile[index / DEPTH][left_k / 4].terms[left_k % 4] = first_k + left_k < depth ? next_left[pass] : 0.0f;
      right_tile[index % SIDE][right_k / 4].terms[right_k % 4] = first_k + right_k < depth ? next_right[pass] : 0.0f;
    }
    __syncthreads();
    if (first_k + DEPTH < depth) prefetch(first_k + DEPTH);
    const int steps = (min(DEPTH, depth - first_k) + 3) / 4;
    _Pragma("unroll 4") for (int step = 0; step < steps; ++step) {
      Four lefts[CELLS], rights[CELLS];
      UNROLLED(i, CELLS) lefts[i] = left_tile[y + i * 16][step];
      UNROLLED(j, CELLS) rights[j] = right_tile[x + j * 16][step];
      UNROLLED(k, 4) UNROLLED(i, CELLS) UNROLLED(j, CELLS) sums[i][j] += lefts[i].terms[k] * rights[j].terms[k];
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
  multiply<1, 128>(target, left, right, bias, rows, columns, depth, left_stride, right_stride);
}
