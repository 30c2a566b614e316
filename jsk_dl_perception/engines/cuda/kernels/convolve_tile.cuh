// Convolution, bias, activation and residual on tensor cores. Four warps compute PIXELS by FILTERS, while the next
// STAGES - 1 slices of DEPTH columns are on their way to shared memory.
//
// Every tile adds a value's terms in the same order, so the choice of tile never changes a result.

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

struct alignas(8) Quad {
  half_t lanes[4];
};

template <int PIXELS, int FILTERS, int WARPS_ACROSS, int DEPTH, int STAGES>
__device__ inline void convolve_tile(const Convolution& c) {
  constexpr int CHUNKS = DEPTH / 8;
  // The rows that the block's threads copy at once.
  constexpr int SWEEP = 128 / CHUNKS;
  // A warp's squares of 16 pixels by 16 filters.
  constexpr int DOWN = PIXELS * WARPS_ACROSS / 64;
  constexpr int ACROSS = FILTERS / WARPS_ACROSS / 16;
  __shared__ Group<half_t> stages[STAGES][PIXELS + FILTERS][CHUNKS];
  // Eight neighbouring rows keep the same chunk in eight different banks.
  const auto shuffled = [](int row, int chunk) { return chunk ^ (row / (8 / CHUNKS) % CHUNKS); };

  const int filter_tiles = (c.filters + FILTERS - 1) / FILTERS;
  const int first_pixel = blockIdx.x / filter_tiles * PIXELS;
  const int first_filter = blockIdx.x % filter_tiles * FILTERS;
  const int length = c.taps_y * c.taps_x * c.channels;

  const int slot = threadIdx.x / CHUNKS;
  const int chunk = threadIdx.x % CHUNKS;
  Corner corners[PIXELS / SWEEP];
  EACH(sweep, PIXELS / SWEEP) corners[sweep] = corner_of(c, first_pixel + slot + sweep * SWEEP);
  // Each 16 filters are dealt out so that a thread ends up with four neighbours, which it stores at once.
  const int dealt = first_filter + slot / 16 * 16 + slot % 8 / 2 * 4 + slot / 8 % 2 * 2 + slot % 2;
  const auto fetch = [&](int start, int stage) {
    const int position = start + chunk * 8;
    if (start < length) {
      Group<half_t>* target = &stages[stage][slot][shuffled(slot, chunk)];
      EACH(sweep, (FILTERS + SWEEP - 1) / SWEEP) {
        const int filter = dealt + sweep * SWEEP;
        if (FILTERS % SWEEP == 0 || slot + sweep * SWEEP < FILTERS) {
          start_copy(target + (PIXELS + sweep * SWEEP) * CHUNKS, c.weights + (filter * length + position),
                     filter < c.filters && position < length);
        }
      }
      const Columns columns = columns_at(c, position);
      EACH(sweep, PIXELS / SWEEP) {
        const half_t* source;
        const bool present = locate(c, corners[sweep], columns, source);
        start_copy(target + sweep * SWEEP * CHUNKS, source, present);
      }
    }
    close_copies();
  };
  _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage * DEPTH, stage);

  const int lane = threadIdx.x % 32;
  const int top = threadIdx.x / 32 / WARPS_ACROSS * DOWN * 16;
  const int left = threadIdx.x / 32 % WARPS_ACROSS * ACROSS * 16;
  const int own_filter = first_filter + left + lane % 4 * 4;
  // A thread has filter `2 * half + cell % 2` of its four, for the upper or the lower of two pixels by `cell / 2`.
  float sums[DOWN][ACROSS][2][4];
  EACH(x, ACROSS) {
    const Quad bias = *reinterpret_cast<const Quad*>(c.bias + min(own_filter + x * 16, c.filters - 4));
    EACH(y, DOWN) EACH(half, 2) EACH(cell, 4) sums[y][x][half][cell] = widen(bias.lanes[2 * half + cell % 2]);
  }

  for (int start = 0, stage = 0; start < length; start += DEPTH, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    await_copies<STAGES - 2>();
    // All of this slice has come, and nobody reads the last one any more.
    __syncthreads();
    fetch(start + (STAGES - 1) * DEPTH, stage == 0 ? STAGES - 1 : stage - 1);
    EACH(step, DEPTH / 16) {
      const Group<half_t>* rows = &stages[stage][lane % 16][shuffled(lane % 16, 2 * step + lane / 16)];
      unsigned patches[DOWN][4], kernels[ACROSS][4];
      EACH(y, DOWN) load_square(patches[y], rows + (top + y * 16) * CHUNKS);
      EACH(x, ACROSS) load_square(kernels[x], rows + (PIXELS + left + x * 16) * CHUNKS);
      EACH(y, DOWN) EACH(x, ACROSS) EACH(half, 2) {
        multiply_add(sums[y][x][half], patches[y], kernels[x][half], kernels[x][half + 2]);
      }
    }
  }

  // `visit` gets a pixel, the first of four filters, and a function from 0 to 3 to their values.
  const auto each_quad = [&](auto visit) {
    EACH(y, DOWN) EACH(lower, 2) EACH(x, ACROSS) {
      const int pixel = first_pixel + top + y * 16 + lower * 8 + lane / 4;
      const auto value = [&](int index) -> float& { return sums[y][x][index / 2][2 * lower + index % 2]; };
      if (pixel < c.out_height * c.out_width && own_filter + x * 16 < c.filters) visit(pixel, own_filter + x * 16, value);
    }
  };
  const auto activate = [&](auto function) {
    EACH(y, DOWN) EACH(x, ACROSS) EACH(half, 2) EACH(cell, 4) sums[y][x][half][cell] = function(sums[y][x][half][cell]);
  };
  if (c.silu) {
    activate([](float sum) { return sum * sigmoid(sum); });
  } else {
    activate([&](float sum) { return lesser(leaky(sum, c.slope), c.ceiling); });
  }
  if (c.residual.pitch) {
    const half_t* residual = c.residual.map;
    each_quad([&](int pixel, int filter, auto value) {
      const Quad quad = *reinterpret_cast<const Quad*>(residual + (pixel * c.residual.pitch + filter));
      EACH(index, 4) value(index) += widen(quad.lanes[index]);
    });
  }
  half_t* target = c.target;
  each_quad([&](int pixel, int filter, auto value) {
    Quad quad;
    EACH(index, 4) narrow(quad.lanes[index], value(index));
    *reinterpret_cast<Quad*>(target + (pixel * c.filters + filter)) = quad;
  });
}
