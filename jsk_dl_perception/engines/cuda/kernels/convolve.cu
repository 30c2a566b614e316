// Convolution, bias and activation on any GPU, without cuDNN or tensor cores.
// A block of 256 threads computes 64 pixels by 64 filters.

constexpr int TILE = 64;
constexpr int DEPTH = 32;

extern "C" __global__ void convolve(const Convolution c) {
  __shared__ float patches[DEPTH][TILE];
  __shared__ float kernels[DEPTH][TILE];
  const int filter_tiles = (c.filters + TILE - 1) / TILE;
  const int first_pixel = blockIdx.x / filter_tiles * TILE;
  const int first_filter = blockIdx.x % filter_tiles * TILE;
  const int length = c.taps_y * c.taps_x * c.channels;

  // While loading, a thread fetches eight values of one patch and of one filter.
  const int slot = threadIdx.x % TILE;
  const int part = threadIdx.x / TILE * 8;
  const Corner corner = corner_of(c, first_pixel + slot);
  // While multiplying, it owns two pixels by eight filters.
  const int row = threadIdx.x / 8 * 2;
  const int column = threadIdx.x % 8 * 8;
  float8 sums[2];

  for (int start = 0; start < length; start += DEPTH) {
    const int position = start + part;
    float8 patch, kernel;
    if (position < length) {
      const feature_t* source;
      if (locate(c, corner, columns_at(c, position), source)) patch = load8(source);
      if (first_filter + slot < c.filters) kernel = load8(c.weights + (first_filter + slot) * length + position);
    }
    EACH_LANE {
      patches[part + lane][slot] = patch.lanes[lane];
      kernels[part + lane][slot] = kernel.lanes[lane];
    }
    __syncthreads();
    for (int step = 0; step < DEPTH; ++step) {
      EACH_LANE {
        sums[0].lanes[lane] += patches[step][row] * kernels[step][column + lane];
        sums[1].lanes[lane] += patches[step][row + 1] * kernels[step][column + lane];
      }
    }
    __syncthreads();
  }

  const int filter = first_filter + column;
  const feature_t* residual = c.residual.map;
  feature_t* target = c.target;
  _Pragma("unroll") for (int offset = 0; offset < 2; ++offset) {
    const int pixel = first_pixel + row + offset;
    if (pixel >= c.out_height * c.out_width || filter >= c.filters) return;
    float8 value = plus(sums[offset], load8(c.bias + filter));
    value = c.silu ? times(value, sigmoid(value)) : lesser(leaky(value, c.slope), c.ceiling);
    if (c.residual.pitch) value = plus(value, load8(residual + pixel * c.residual.pitch + filter));
    store8(target + pixel * c.filters + filter, value);
  }
}
