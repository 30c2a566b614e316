// The plain convolution kernel: convolution, bias, activation and residual on any GPU, without cuDNN or tensor cores.
// A block of 256 threads computes 64 pixels by 64 filters.

constexpr int TILE = 64;
constexpr int TILE_DEPTH = 32;

extern "C" __global__ void conv_plain(const Convolution c) {
  __shared__ float input_tile[TILE_DEPTH][TILE];
  __shared__ float weight_tile[TILE_DEPTH][TILE];
  const int filter_tiles = (c.filters + TILE - 1) / TILE;
  const int first_pixel = blockIdx.x / filter_tiles * TILE;
  const int first_filter = blockIdx.x % filter_tiles * TILE;
  const int depth = c.kernel_height * c.kernel_width * c.channels;

  // While loading, a thread fetches eight values of one patch and of one filter.
  const int load_index = threadIdx.x % TILE;
  const int load_k = threadIdx.x / TILE * 8;
  const PatchOrigin origin = patch_origin(c, first_pixel + load_index);
  // While multiplying, it owns two pixels by eight filters.
  const int row = threadIdx.x / 8 * 2;
  const int column = threadIdx.x % 8 * 8;
  float8 sums[2];

  for (int first_k = 0; first_k < depth; first_k += TILE_DEPTH) {
    const int k = first_k + load_k;
    float8 inputs, weights;
    if (k < depth) {
      const PatchColumns columns = patch_columns(c, k);
      const int offset = locate(c, origin, columns);
      if (offset != NOWHERE) inputs = load8(columns.map + offset);
      if (first_filter + load_index < c.filters) weights = load8(locate_weights(c, first_filter + load_index, k));
    }
    UNROLLED(lane, 8) {
      input_tile[load_k + lane][load_index] = inputs.lanes[lane];
      weight_tile[load_k + lane][load_index] = weights.lanes[lane];
    }
    __syncthreads();
    for (int step = 0; step < TILE_DEPTH; ++step) {
      UNROLLED(lane, 8) {
        sums[0].lanes[lane] += input_tile[step][row] * weight_tile[step][column + lane];
        sums[1].lanes[lane] += input_tile[step][row + 1] * weight_tile[step][column + lane];
      }
    }
    __syncthreads();
  }

  const int filter = first_filter + column;
  const feature_t* residual = c.residual.map;
  feature_t* output = c.output;
  UNROLLED(offset, 2) {
    const int pixel = first_pixel + row + offset;
    if (pixel >= c.pixels || filter >= c.filters) return;
    float8 value = Add(sums[offset], load8(c.bias + filter));
    const float8 shortcut = c.residual.pitch ? load8(residual + pixel * c.residual.pitch + filter) : 0.0f;
    if (c.residual_first) value = Add(value, shortcut);
    value = c.is_silu ? Mul(value, Sigmoid(value)) : Min(LeakyRelu(value, c.negative_slope), c.upper_bound);
    if (!c.residual_first) value = Add(value, shortcut);
    store8(output + pixel * c.filters + filter, value);
  }
}
