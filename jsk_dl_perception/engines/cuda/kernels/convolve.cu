// Convolution, bias and activation without cuDNN: a tiled matrix product that gathers its patches as it goes.
// A block of 256 threads computes 64 pixels by 64 filters. Channels and filters are multiples of 8.

constexpr int TILE = 64;
constexpr int DEPTH = 32;

// The order of `ACTIVATIONS` in plan.py.
enum Activation { LINEAR, RELU, LEAKY, SILU };

extern "C" __global__ void convolve(const feature_t* __restrict__ source, const feature_t* __restrict__ weights,
                                    const feature_t* __restrict__ bias, feature_t* __restrict__ target, int channels,
                                    int height, int width, int filters, int out_height, int out_width, int taps_y,
                                    int taps_x, int stride_y, int stride_x, int dilation_y, int dilation_x, int pad_top,
                                    int pad_left, int activation, float slope) {
  __shared__ float patches[DEPTH][TILE];
  __shared__ float kernels[DEPTH][TILE];
  const int filter_tiles = (filters + TILE - 1) / TILE;
  const int first_pixel = blockIdx.x / filter_tiles * TILE;
  const int first_filter = blockIdx.x % filter_tiles * TILE;
  const int pixels = out_height * out_width;
  const int length = taps_y * taps_x * channels;

  // While loading, a thread fetches eight values of one patch and of one filter.
  const int slot = threadIdx.x % TILE;
  const int part = threadIdx.x / TILE * 8;
  const int top = (first_pixel + slot) / out_width * stride_y - pad_top;
  const int left = (first_pixel + slot) % out_width * stride_x - pad_left;
  // While multiplying, it owns two pixels by eight filters.
  const int row = threadIdx.x / 8 * 2;
  const int column = threadIdx.x % 8 * 8;
  float8 sums[2];

  for (int start = 0; start < length; start += DEPTH) {
    const int position = start + part;
    float8 patch, kernel;
    if (position < length) {
      const int tap = position / channels;
      const int y = top + tap / taps_x * dilation_y;
      const int x = left + tap % taps_x * dilation_x;
      if (y >= 0 && y < height && x >= 0 && x < width) {
        patch = load8(source + (y * width + x) * channels + position % channels);
      }
      if (first_filter + slot < filters) kernel = load8(weights + (first_filter + slot) * length + position);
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
  _Pragma("unroll") for (int offset = 0; offset < 2; ++offset) {
    const int pixel = first_pixel + row + offset;
    if (pixel >= pixels || filter >= filters) return;
    float8 value = plus(sums[offset], load8(bias + filter));
    if (activation == RELU) value = greater(value, 0.0f);
    if (activation == LEAKY) value = leaky(value, slope);
    if (activation == SILU) value = times(value, sigmoid(value));
    store8(target + pixel * filters + filter, value);
  }
}
