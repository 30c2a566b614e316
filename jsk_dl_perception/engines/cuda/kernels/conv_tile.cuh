// Convolution, bias, activation and residual on tensor cores. A block of four warps computes a tile of PIXELS by
// FILTERS, while the next STAGES - 1 slabs of DEPTH columns are on their way to shared memory.
//
// Every tile adds a value's terms in the same order, so the choice of tile never changes a result.

struct alignas(8) Half4 {
  half_t lanes[4];
};

// The warps lie in a grid, with WARP_COLUMNS of them side by side along the filters.
template <int PIXELS, int FILTERS, int WARP_COLUMNS, int DEPTH, int STAGES>
__device__ inline void conv_tile(const Convolution& c) {
  // The 16-byte chunks in a row of shared memory, and the rows that the block's 128 threads copy in one pass.
  constexpr int CHUNKS = DEPTH / 8;
  constexpr int PASS_ROWS = 128 / CHUNKS;
  // A warp's fragments, of 16 pixels by 16 filters each.
  constexpr int FRAGMENTS_Y = PIXELS * WARP_COLUMNS / 64;
  constexpr int FRAGMENTS_X = FILTERS / WARP_COLUMNS / 16;
  __shared__ Packed8<half_t> stages[STAGES][PIXELS + FILTERS][CHUNKS];
  // Eight neighbouring rows keep the same chunk in eight different banks.
  const auto swizzle = [](int row, int chunk) { return chunk ^ (row / (8 / CHUNKS) % CHUNKS); };

  const int filter_tiles = (c.filters + FILTERS - 1) / FILTERS;
  const int first_pixel = blockIdx.x / filter_tiles * PIXELS;
  const int first_filter = blockIdx.x % filter_tiles * FILTERS;
  const int depth = c.kernel_height * c.kernel_width * c.channels;

  // Copying from global to shared memory.
  const int load_row = threadIdx.x / CHUNKS;
  const int load_chunk = threadIdx.x % CHUNKS;
  PatchOrigin origins[PIXELS / PASS_ROWS];
  UNROLLED(pass, PIXELS / PASS_ROWS) origins[pass] = patch_origin(c, first_pixel + load_row + pass * PASS_ROWS);
  // Each 16 filters are permuted so that a thread ends up with four neighbours, which it stores at once.
  const int load_filter =
      first_filter + load_row / 16 * 16 + load_row % 8 / 2 * 4 + load_row / 8 % 2 * 2 + load_row % 2;
  const auto prefetch = [&](int first_k, int stage) {
    const int k = first_k + load_chunk * 8;
    if (first_k < depth) {
      Packed8<half_t>* target = &stages[stage][load_row][swizzle(load_row, load_chunk)];
      UNROLLED(pass, (FILTERS + PASS_ROWS - 1) / PASS_ROWS) {
        const int filter = load_filter + pass * PASS_ROWS;
        if (FILTERS % PASS_ROWS == 0 || load_row + pass * PASS_ROWS < FILTERS) {
          cp_async(target + (PIXELS + pass * PASS_ROWS) * CHUNKS, c.weights + (filter * depth + k),
                   filter < c.filters && k < depth);
        }
      }
      const PatchColumns columns = patch_columns(c, k);
      UNROLLED(pass, PIXELS / PASS_ROWS) {
        const half_t* address;
        const bool is_inside = locate(c, origins[pass], columns, address);
        cp_async(target + pass * PASS_ROWS * CHUNKS, address, is_inside);
      }
    }
    cp_async_commit();
  };
  _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; ++stage) prefetch(stage * DEPTH, stage);

  // The sums start from the bias.
  const int lane = threadIdx.x % 32;
  const int warp_top = threadIdx.x / 32 / WARP_COLUMNS * FRAGMENTS_Y * 16;
  const int warp_left = threadIdx.x / 32 % WARP_COLUMNS * FRAGMENTS_X * 16;
  const int own_filter = first_filter + warp_left + lane % 4 * 4;
  // A thread has filter `2 * half + cell % 2` of its four, for the upper or the lower of two pixels by `cell / 2`.
  float sums[FRAGMENTS_Y][FRAGMENTS_X][2][4];
  UNROLLED(x, FRAGMENTS_X) {
    const Half4 bias = *reinterpret_cast<const Half4*>(c.bias + min(own_filter + x * 16, c.filters - 4));
    UNROLLED(y, FRAGMENTS_Y) UNROLLED(half, 2) UNROLLED(cell, 4) {
      sums[y][x][half][cell] = to_float(bias.lanes[2 * half + cell % 2]);
    }
  }
  // `visit` gets a pixel, the first of four filters, and a function from 0 to 3 to their sums.
  const auto for_each_four = [&](auto visit) {
    UNROLLED(y, FRAGMENTS_Y) UNROLLED(lower, 2) UNROLLED(x, FRAGMENTS_X) {
      const int pixel = first_pixel + warp_top + y * 16 + lower * 8 + lane / 4;
      const auto sum = [&](int index) -> float& { return sums[y][x][index / 2][2 * lower + index % 2]; };
      if (pixel < c.pixels && own_filter + x * 16 < c.filters) visit(pixel, own_filter + x * 16, sum);
    }
  };
  const auto add_residual = [&] {
    const half_t* residual = c.residual.map;
    for_each_four([&](int pixel, int filter, auto sum) {
      const Half4 values = *reinterpret_cast<const Half4*>(residual + (pixel * c.residual.pitch + filter));
      UNROLLED(index, 4) sum(index) += to_float(values.lanes[index]);
    });
  };
  // Here its loads overlap those of the first slabs.
  if (c.residual_first) add_residual();

  // The main loop.
  for (int first_k = 0, stage = 0; first_k < depth; first_k += DEPTH, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    cp_async_wait<STAGES - 2>();
    // All of this slab has come, and nobody reads the last one any more.
    __syncthreads();
    prefetch(first_k + (STAGES - 1) * DEPTH, stage == 0 ? STAGES - 1 : stage - 1);
    UNROLLED(step, DEPTH / 16) {
      const Packed8<half_t>* rows = &stages[stage][lane % 16][swizzle(lane % 16, 2 * step + lane / 16)];
      unsigned inputs[FRAGMENTS_Y][4], weights[FRAGMENTS_X][4];
      UNROLLED(y, FRAGMENTS_Y) ldmatrix(inputs[y], rows + (warp_top + y * 16) * CHUNKS);
      UNROLLED(x, FRAGMENTS_X) ldmatrix(weights[x], rows + (PIXELS + warp_left + x * 16) * CHUNKS);
      UNROLLED(y, FRAGMENTS_Y) UNROLLED(x, FRAGMENTS_X) UNROLLED(half, 2) {
        mma(sums[y][x][half], inputs[y], weights[x][half], weights[x][half + 2]);
      }
    }
  }

  // The epilogue.
  const auto activate = [&](auto activation) {
    UNROLLED(y, FRAGMENTS_Y) UNROLLED(x, FRAGMENTS_X) UNROLLED(half, 2) UNROLLED(cell, 4) {
      sums[y][x][half][cell] = activation(sums[y][x][half][cell]);
    }
  };
  if (c.is_silu) {
    activate([](float sum) { return sum * Sigmoid(sum); });
  } else {
    activate([&](float sum) { return Min(LeakyRelu(sum, c.negative_slope), c.upper_bound); });
  }
  if (c.residual.pitch && !c.residual_first) add_residual();
  half_t* output = c.output;
  for_each_four([&](int pixel, int filter, auto sum) {
    Half4 values;
    UNROLLED(index, 4) from_float(values.lanes[index], sum(index));
    *reinterpret_cast<Half4*>(output + (pixel * c.filters + filter)) = values;
  });
}
