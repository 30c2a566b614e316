// Matrix products in FP32, row-major. A block of 256 threads computes 64 rows by 64 columns of one product.
// TILE and TILE_DEPTH are those of conv.cu.

// A stride is the distance from one product's matrix to the next one's. With 0, all products share that matrix.
extern "C" __global__ void matmul(Batched<float> batch_target, Batched<const float> batch_left,
                                  Batched<const float> batch_right, int rows, int columns, int depth, int left_stride,
                                  int right_stride) {
  // The extra column spreads a warp's transposing writes over the banks.
  __shared__ float left_tile[TILE_DEPTH][TILE + 1];
  __shared__ float right_tile[TILE_DEPTH][TILE];
  const int column_tiles = (columns + TILE - 1) / TILE;
  const int row_tiles = (rows + TILE - 1) / TILE;
  const long long product = blockIdx.x / (column_tiles * row_tiles);
  const int first_row = blockIdx.x / column_tiles % row_tiles * TILE;
  const int first_column = blockIdx.x % column_tiles * TILE;
  const float* __restrict__ left = &batch_left[product * left_stride];
  const float* __restrict__ right = &batch_right[product * right_stride];
  float* __restrict__ target = &batch_target[product * rows * columns];

  // A thread owns every sixteenth row and column, so that a warp's stores are neighbours.
  const int y = threadIdx.x / 16;
  const int x = threadIdx.x % 16;
  float sums[4][4] = {};
  for (int first_k = 0; first_k < depth; first_k += TILE_DEPTH) {
    for (int index = threadIdx.x; index < TILE_DEPTH * TILE; index += 256) {
      const int row = first_row + index / TILE_DEPTH;
      const int left_k = first_k + index % TILE_DEPTH;
      left_tile[index % TILE_DEPTH][index / TILE_DEPTH] =
          row < rows && left_k < depth ? left[row * depth + left_k] : 0.0f;
      const int column = first_column + index % TILE;
      const int right_k = first_k + index / TILE;
      right_tile[index / TILE][index % TILE] =
          column < columns && right_k < depth ? right[right_k * columns + column] : 0.0f;
    }
    __syncthreads();
    for (int k = 0; k < TILE_DEPTH; ++k) {
      UNROLLED(cell, 16) {
        sums[cell / 4][cell % 4] += left_tile[k][y + cell / 4 * 16] * right_tile[k][x + cell % 4 * 16];
      }
    }
    __syncthreads();
  }

  UNROLLED(cell, 16) {
    const int row = first_row + y + cell / 4 * 16;
    const int column = first_column + x + cell % 4 * 16;
    if (row < rows && column < columns) target[row * columns + column] = sums[cell / 4][cell % 4];
  }
}
