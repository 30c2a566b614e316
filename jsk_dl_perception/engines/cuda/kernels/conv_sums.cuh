// What both tensor-core convolutions share: the sums of a block's tile of PIXELS by FILTERS, from the bias to the
// activation, the residual and the store.

struct alignas(8) Half4 {
  half_t lanes[4];
};

// Which filter a row of the weights in shared memory holds. Each 16 are permuted so that a thread ends up with four
// neighbours, which it stores at once.
__device__ inline int filter_of_row(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

// Where a lane points `ldmatrix` in a fragment of weights: one of 16 rows, and the first or second eight terms. In this
// order the two registers that an `mma` takes are neighbours, as the hardware needs them.
__device__ inline int lane_weight_row() { return threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8; }
__device__ inline int lane_weight_chunk() { return threadIdx.x / 8 % 2; }

// The block's warps lie in a grid, with its rows along the pixels and its columns along the filters. `pixel_at` maps a
// row of the tile to a pixel of the output, or to `c.pixels` or more if it lies outside.
template <int PIXELS, int FILTERS, int WARP_ROWS, int WARP_COLUMNS, bool USES_WGMMA>
struct TileSums {
  static constexpr int THREADS = 32 * WARP_ROWS * WARP_COLUMNS;
  // A warp's fragments, of 16 pixels by 16 filters each.
  static constexpr int FRAGMENTS_Y = PIXELS / WARP_ROWS / 16;
  static constexpr int FRAGMENTS_X = FILTERS / WARP_COLUMNS / 16;

  const Convolution& c;
  const int warp_top = threadIdx.x / 32 / WARP_COLUMNS * FRAGMENTS_Y * 16;
  const int warp_left = threadIdx.x / 32 % WARP_COLUMNS * FRAGMENTS_X * 16;
  const int own_filter;
  // A thread has filter `2 * half + cell % 2` of its four, for the upper or the lower of two pixels by `cell / 2`.
  float sums[FRAGMENTS_Y][FRAGMENTS_X][2][4];

  __device__ TileSums(const Convolution& c, int first_filter)
      : c(c), own_filter(first_filter + warp_left + threadIdx.x % 4 * 4) {
    UNROLLED(x, FRAGMENTS_X) {
      const Half4 bias = *reinterpret_cast<const Half4*>(c.bias + min(own_filter + x * 16, c.filters - 4));
      UNROLLED(y, FRAGMENTS_Y) UNROLLED(half, 2) UNROLLED(cell, 4) {
        sums[y][x][half][cell] = to_float(bias.lanes[2 * half + cell % 2]);
      }
    }
  }

  // Add STEPS times 16 terms to each sum, and call `meanwhile`. For a step, `input_row` and `weight_row` give this
  // lane's address for `ldmatrix` in each of the warp's fragments. `wgmma` reads the weights by `weight_descriptor`.
  template <int STEPS, typename InputRow, typename WeightRow, typename WeightDescriptor, typename Meanwhile>
  __device__ void multiply(InputRow input_row, WeightRow weight_row, WeightDescriptor weight_descriptor,
                           Meanwhile meanwhile) {
    unsigned inputs[STEPS][FRAGMENTS_Y][4];
    if constexpr (USES_WGMMA) {
      static_assert(WARP_ROWS % 4 == 0 && WARP_COLUMNS == 1);
      UNROLLED(step, STEPS) UNROLLED(y, FRAGMENTS_Y) ldmatrix(inputs[step][y], input_row(step, y));
      wgmma_fence();
      UNROLLED(step, STEPS) UNROLLED(y, FRAGMENTS_Y) wgmma(sums[y], inputs[step][y], weight_descriptor(step));
      wgmma_commit();
      meanwhile();
      wgmma_wait();
      activate([](float sum) { return after_wgmma(sum); });
    } else {
      meanwhile();
      UNROLLED(step, STEPS) {
        unsigned weights[FRAGMENTS_X][4];
        UNROLLED(y, FRAGMENTS_Y) ldmatrix(inputs[step][y], input_row(step, y));
        UNROLLED(x, FRAGMENTS_X) ldmatrix(weights[x], weight_row(step, x));
        UNROLLED(y, FRAGMENTS_Y) UNROLLED(x, FRAGMENTS_X) UNROLLED(half, 2) {
          mma(sums[y][x][half], inputs[step][y], weights[x][2 * half], weights[x][2 * half + 1]);
        }
      }
    }
  }

  template <typename PixelAt>
  __device__ void add_residual(PixelAt pixel_at) {
    const half_t* residual = c.residual.map;
    UNROLLED(y, FRAGMENTS_Y) UNROLLED(lower, 2) {
      // What lies outside is never stored. Reading a valid place for it spares a branch, so the loads can overlap.
      const int pixel = min(pixel_at(own_row(y, lower)), c.pixels - 1);
      UNROLLED(x, FRAGMENTS_X) {
        const int filter = min(own_filter + x * 16, c.filters - 4);
        const Half4 values = *reinterpret_cast<const Half4*>(residual + (pixel * c.residual.pitch + filter));
        UNROLLED(index, 4) sum(y, lower, x, index) += to_float(values.lanes[index]);
      }
    }
  }

  // Apply the activation and any residual after it, and store the tile.
  template <typename PixelAt>
  __device__ void finish(PixelAt pixel_at) {
    if (c.is_silu) {
      activate([](float sum) { return sum * Sigmoid(sum); });
    } else {
      activate([&](float sum) { return Min(LeakyRelu(sum, c.negative_slope), c.upper_bound); });
    }
    if (c.residual.pitch && !c.residual_first) add_residual(pixel_at);
    half_t* output = c.output;
    UNROLLED(y, FRAGMENTS_Y) UNROLLED(lower, 2) {
      const int pixel = pixel_at(own_row(y, lower));
      UNROLLED(x, FRAGMENTS_X) {
        const int filter = own_filter + x * 16;
        Half4 values;
        UNROLLED(index, 4) from_float(values.lanes[index], sum(y, lower, x, index));
        if (pixel < c.pixels && filter < c.filters) {
          *reinterpret_cast<Half4*>(output + (pixel * c.filters + filter)) = values;
        }
      }
    }
  }

 private:
  __device__ int own_row(int y, int lower) const { return warp_top + y * 16 + lower * 8 + threadIdx.x % 32 / 4; }

  __device__ float& sum(int y, int lower, int x, int index) { return sums[y][x][index / 2][2 * lower + index % 2]; }

  template <typename Activation>
  __device__ void activate(Activation activation) {
    UNROLLED(y, FRAGMENTS_Y) UNROLLED(x, FRAGMENTS_X) UNROLLED(half, 2) UNROLLED(cell, 4) {
      sums[y][x][half][cell] = activation(sums[y][x][half][cell]);
    }
  }
};

// The main loop over `slab_count` slabs of a sum's terms. While `multiply` works on one, the next STAGES - 1 are on
// their way to shared memory. The copying functions get a slab and its stage. `start` runs while the first slabs come.
// `multiply` gets a stage, and a function that it must call to start the next copies.
template <int STAGES, bool USES_WGMMA, typename CopyWeights, typename CopyInputs, typename Start, typename Multiply>
__device__ inline void run_pipeline(int slab_count, CopyWeights copy_weights, CopyInputs copy_inputs, Start start,
                                    Multiply multiply) {
  const auto copy = [&](int slab, int stage) {
    if (slab < slab_count) {
      copy_inputs(slab, stage);
      copy_weights(slab, stage);
    }
    cp_async_commit();
  };
  _Pragma("unroll 1") for (int slab = 0; slab < STAGES - 1; ++slab) copy(slab, slab);
  start();
  for (int slab = 0, stage = 0; slab < slab_count; ++slab, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    cp_async_wait<STAGES - 2>();
    if constexpr (USES_WGMMA) show_copies_to_wgmma();
    // All of this slab has come, and nobody reads the last one any more.
    __syncthreads();
    multiply(stage, [&] { copy(slab + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1); });
  }
}
