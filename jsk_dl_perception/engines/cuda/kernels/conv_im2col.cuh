// Any dense convolution on tensor cores, as the product of the im2col matrix and the weights. A slab has DEPTH columns.
//
// As in conv_direct.cuh, the choice of tile never changes a result.

template <int PIXELS, int FILTERS, int WARP_ROWS, int WARP_COLUMNS, int STAGES, bool USES_WGMMA, int DEPTH>
__device__ inline void conv_im2col(const Convolution& c) {
  using Sums = TileSums<PIXELS, FILTERS, WARP_ROWS, WARP_COLUMNS, USES_WGMMA>;
  // The 16-byte chunks in a row of shared memory, and the rows that the block copies in one pass.
  constexpr int CHUNKS = DEPTH / 8;
  constexpr int PASS_ROWS = Sums::THREADS / CHUNKS;
  constexpr int PASSES = PIXELS / PASS_ROWS;
  static_assert(PIXELS % PASS_ROWS == 0 && PASS_ROWS % 16 == 0 && (DEPTH == 64 || !USES_WGMMA));
  const auto stages = static_cast<Packed8<half_t>(*)[PIXELS + FILTERS][CHUNKS]>(dynamic_shared_memory());
  // Eight neighbouring rows keep the same chunk in eight different banks.
  const auto swizzle = [](int row, int chunk) { return chunk ^ (row / (8 / CHUNKS) % CHUNKS); };

  const int filter_tiles = (c.filters + FILTERS - 1) / FILTERS;
  const int first_pixel = blockIdx.x / filter_tiles * PIXELS;
  const int first_filter = blockIdx.x % filter_tiles * FILTERS;
  const int depth = c.kernel_height * c.kernel_width * c.channels;
  const auto pixel_at = [&](int row) { return first_pixel + row; };

  const int load_row = threadIdx.x / CHUNKS;
  const int load_chunk = threadIdx.x % CHUNKS;
  const int stored_chunk = swizzle(load_row, load_chunk);
  PatchOrigin origins[PASSES];
  UNROLLED(pass, PASSES) origins[pass] = patch_origin(c, pixel_at(load_row + pass * PASS_ROWS));

  const auto copy_weights = [&](int slab, int stage) {
    const int k = slab * DEPTH + load_chunk * 8;
    UNROLLED(pass, (FILTERS + PASS_ROWS - 1) / PASS_ROWS) {
      const int row = load_row + pass * PASS_ROWS;
      const int filter = first_filter + filter_of_row(load_row) + pass * PASS_ROWS;
      if (FILTERS % PASS_ROWS == 0 || row < FILTERS) {
        const bool is_valid = filter < c.filters && k < depth;
        cp_async_past_l1(&stages[stage][PIXELS + row][stored_chunk], c.weights + (filter * depth + k), is_valid);
      }
    }
  };
  // Finding a slab's inputs takes longer than multiplying them. It is needed only where a slice or a tap ends.
  const half_t* map;
  int offsets[PASSES];
  int found_up_to = 0;
  const auto copy_inputs = [&](int slab, int stage) {
    const int k = slab * DEPTH + load_chunk * 8;
    if (k >= found_up_to) {
      const PatchColumns columns = patch_columns(c, k);
      map = columns.map - k;
      found_up_to = columns.end;
      UNROLLED(pass, PASSES) offsets[pass] = locate(c, origins[pass], columns);
    }
    UNROLLED(pass, PASSES) {
      Packed8<half_t>* target = &stages[stage][load_row + pass * PASS_ROWS][stored_chunk];
      cp_async(target, map + k + max(offsets[pass], 0), offsets[pass] != NOWHERE);
    }
  };

  Sums sums(c, first_filter);
  const auto start = [&] {
    if (c.residual_first) sums.add_residual(pixel_at);
  };
  const auto multiply = [&](int stage, auto meanwhile) {
    const int lane = threadIdx.x % 32;
    const auto rows = stages[stage];
    const auto input_row = [&](int step, int y) {
      return &rows[sums.warp_top + y * 16 + lane % 16][swizzle(lane % 16, 2 * step + lane / 16)];
    };
    const auto weight_row = [&](int step, int x) {
      const int row = lane_weight_row();
      return &rows[PIXELS + sums.warp_left + x * 16 + row][swizzle(row, 2 * step + lane_weight_chunk())];
    };
    const auto weight_descriptor = [&](int step) { return wgmma_descriptor(rows[PIXELS], 1024, true) + 2 * step; };
    sums.template multiply<DEPTH / 16>(input_row, weight_row, weight_descriptor, meanwhile);
  };
  run_pipeline<STAGES, USES_WGMMA>((depth + DEPTH - 1) / DEPTH, copy_weights, copy_inputs, start, multiply);
  sums.finish(pixel_at);
}
