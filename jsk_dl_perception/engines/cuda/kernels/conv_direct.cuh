// A 3x3 convolution of one slice, with a stride of 1 or 2, on tensor cores. A block's pixels are a rectangle of the
// output. It copies the input under that rectangle once and reads it at nine offsets, where im2col would copy it nine
// times. A slab has 16 channels at all nine taps, and the weights are in the blocked layout of im2col.cuh.
//
// Every tile adds a value's terms in the same order, and `wgmma` rounds as `mma` does. So the choice of tile never
// changes a result.

// The rectangle of a block, and the patch of the input under it. compiler/structs.py writes it.
struct Rectangle {
  FastDivisor by_width, by_patch_width;
  int width, height, patch_width, patch_height;
  int plane_size;  // a stage has two planes, each with eight channels of all the patch's pixels
};

template <int PIXELS, int FILTERS, int WARP_ROWS, int WARP_COLUMNS, int STAGES, bool USES_WGMMA, int STRIDE>
__device__ inline void conv_direct(const Convolution& c, const Rectangle& r) {
  using Sums = TileSums<PIXELS, FILTERS, WARP_ROWS, WARP_COLUMNS, USES_WGMMA>;
  // Sizes and offsets in shared memory are in chunks of 16 bytes. A stage has the weights, and then the planes.
  // The weights come in groups of eight filters.
  constexpr int TAP_CHUNKS = 16;
  constexpr int GROUP_CHUNKS = 9 * TAP_CHUNKS;
  constexpr int WEIGHT_CHUNKS = FILTERS / 8 * GROUP_CHUNKS;
  // compiler/tiles.py keeps a patch within this many pixels.
  constexpr int MAX_PATCH_SIZE = (STRIDE * STRIDE + 1) * PIXELS;
  constexpr int PASS_PIXELS = Sums::THREADS / 2;
  constexpr int PASSES = (MAX_PATCH_SIZE + PASS_PIXELS - 1) / PASS_PIXELS;
  const auto stages = static_cast<Packed8<half_t>*>(dynamic_shared_memory());
  const int stage_size = WEIGHT_CHUNKS + 2 * r.plane_size;

  const int filter_tiles = (c.filters + FILTERS - 1) / FILTERS;
  const int across = r.by_width.divide(c.out_width + r.width - 1);
  const int down = (c.out_height + r.height - 1) / r.height;
  const int first_filter = blockIdx.x % filter_tiles * FILTERS;
  const int left = blockIdx.x / filter_tiles % across * r.width;
  const int top = blockIdx.x / filter_tiles / across % down * r.height;
  const int image = blockIdx.x / filter_tiles / across / down;
  const auto pixel_at = [&](int row) {
    const int y = r.by_width.divide(row);
    const int x = row - y * r.width;
    const bool is_inside = (y < r.height) & (top + y < c.out_height) & (left + x < c.out_width);
    return is_inside ? (image * c.out_height + top + y) * c.out_width + left + x : c.pixels;
  };
  // With a stride of 2, a patch's row has its even columns first. Those that one tap reads are then neighbours.
  const auto stored_column = [&](int x) { return STRIDE == 1 ? x : x / 2 + x % 2 * (r.width + 1); };
  const auto column_stored_at = [&](int at) {
    return STRIDE == 1 || at <= r.width ? at * STRIDE : (at - r.width) * 2 - 1;
  };

  const int filter_groups = (c.filters + 15) / 16 * 2;
  const int valid_chunks = (filter_groups - first_filter / 8) * GROUP_CHUNKS;
  const half_t* weights = c.weights + (first_filter / 8 * GROUP_CHUNKS + threadIdx.x) * 8;
  const auto copy_weights = [&](int slab, int stage) {
    const half_t* source = weights + slab * filter_groups * GROUP_CHUNKS * 8;
    Packed8<half_t>* target = stages + stage * stage_size + threadIdx.x;
    UNROLLED(pass, (WEIGHT_CHUNKS + Sums::THREADS - 1) / Sums::THREADS) {
      const int first = pass * Sums::THREADS;
      const int chunk = first + threadIdx.x;
      if (first + Sums::THREADS <= WEIGHT_CHUNKS || chunk < WEIGHT_CHUNKS) {
        cp_async_past_l1(target + first, source + first * 8, chunk < valid_chunks);
      }
    }
  };

  // A thread copies one plane's share of the patch, whose pixels are the same for every slab.
  const int plane = threadIdx.x % 2;
  const int patch_size = r.patch_width * r.patch_height;
  const PatchColumns columns = patch_columns(c, plane * 8);
  int offsets[PASSES];
  UNROLLED(pass, PASSES) {
    const int index = threadIdx.x / 2 + pass * PASS_PIXELS;
    const int y = r.by_patch_width.divide(index);
    const int x = column_stored_at(index - y * r.patch_width);
    const PatchOrigin origin{top * STRIDE - c.pad_top + y, left * STRIDE - c.pad_left + x, image * c.height};
    offsets[pass] = locate(c, origin, columns);
  }
  const auto copy_inputs = [&](int slab, int stage) {
    const half_t* source = columns.map + slab * 16;
    const bool has_channels = slab * 16 + plane * 8 < c.channels;
    Packed8<half_t>* target = stages + stage * stage_size + WEIGHT_CHUNKS + plane * r.plane_size + threadIdx.x / 2;
    UNROLLED(pass, PASSES) {
      if (threadIdx.x / 2 + pass * PASS_PIXELS < patch_size) {
        const bool is_valid = has_channels & (offsets[pass] != NOWHERE);
        cp_async(target + pass * PASS_PIXELS, source + max(offsets[pass], 0), is_valid);
      }
    }
  };

  Sums sums(c, first_filter);
  const int lane = threadIdx.x % 32;
  // Where this lane's row of each fragment lies for the first tap. Rows past the rectangle repeat its last pixel.
  int first_taps[Sums::FRAGMENTS_Y];
  UNROLLED(fragment, Sums::FRAGMENTS_Y) {
    const int row = min(sums.warp_top + fragment * 16 + lane % 16, r.width * r.height - 1);
    const int y = r.by_width.divide(row);
    const int x = row - y * r.width;
    first_taps[fragment] = WEIGHT_CHUNKS + lane / 16 * r.plane_size + y * STRIDE * r.patch_width + x;
  }
  const int own_weights = (sums.warp_left + lane_weight_row()) / 8 * GROUP_CHUNKS + lane_weight_chunk() * 8 + lane % 8;
  const auto start = [&] {
    if (c.residual_first) sums.add_residual(pixel_at);
  };
  const auto multiply = [&](int stage, auto meanwhile) {
    const Packed8<half_t>* slab = stages + stage * stage_size;
    const auto input_row = [&](int tap, int y) {
      return slab + (tap / 3 * r.patch_width + stored_column(tap % 3)) + first_taps[y];
    };
    const auto weight_row = [&](int tap, int x) {
      return slab + own_weights + 2 * x * GROUP_CHUNKS + tap * TAP_CHUNKS;
    };
    const auto weight_descriptor = [&](int tap) {
      return wgmma_descriptor(slab, 16 * GROUP_CHUNKS, false) + tap * TAP_CHUNKS;
    };
    sums.template multiply<9>(input_row, weight_row, weight_descriptor, meanwhile);
  };
  run_pipeline<STAGES, USES_WGMMA>((c.channels + 15) / 16, copy_weights, copy_inputs, start, multiply);
  sums.finish(pixel_at);
}
