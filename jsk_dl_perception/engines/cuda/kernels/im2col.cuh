// Convolution as an implicit matrix product. The input is read as its im2col matrix, which has a row for each output
// pixel and a column k for each channel at each position of the filter. All convolution kernels address it through
// this file. compiler/structs.py writes the structs.

// Some of the input's channels. A concatenation or an upsampling is read from its slices, and never stored.
struct ChannelSlice {
  Batched<const feature_t> map;  // offset so that it is indexed by the input's channel
  int end;                       // the input's first channel after this slice
  int pitch;                     // the channels of the feature map that holds it
  int upsample_shift;            // the map is smaller than the input by this power of two
  int reserved;
};

// Division by a multiplication, since a GPU has no instruction that divides integers.
struct FastDivisor {
  unsigned multiplier;
  int shift;
  __device__ int divide(int dividend) const { return __umulhi(2u * dividend, multiplier) >> shift; }
};

constexpr int MAX_SLICES = 8;
// A coordinate that stays outside the input whatever is added to it, so that nothing is read.
constexpr int FAR_OUTSIDE = -(1 << 24);

// Channels and filters are multiples of 8.
struct Convolution {
  ChannelSlice slices[MAX_SLICES];
  ChannelSlice residual;  // added unless its pitch is 0
  Batched<feature_t> output;
  const feature_t *weights, *bias;
  FastDivisor by_channels, by_kernel_width, by_out_width, by_out_height;
  // `pixels` counts the output's, in all of a frame's images. An R-CNN's head has an image for each region.
  int slice_count, channels, height, width, filters, out_height, out_width, pixels;
  int kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
  // The activation is SiLU, or else a leaky ReLU with an upper bound, which covers the others.
  int is_silu;
  int residual_first;  // whether the residual is added before the activation
  float negative_slope, upper_bound;
  int has_blocked_weights;
  int reserved;
};

// Return where a filter's eight weights from column k on lie. They are [filter][k], or else blocked, as
// [channel / 16][filter / 16][filter / 2 % 2][tap][channel / 8 % 2][filter / 4 % 4][filter % 2][channel % 8],
// which is how conv_direct.cuh needs them in shared memory.
__device__ inline const feature_t* locate_weights(const Convolution& c, int filter, int k) {
  const int taps = c.kernel_height * c.kernel_width;
  if (!c.has_blocked_weights) return c.weights + (filter * taps * c.channels + k);
  const int tap = c.by_channels.divide(k);
  const int channel = k - tap * c.channels;
  const int group = (channel / 16 * ((c.filters + 15) / 16) + filter / 16) * 2 + filter / 2 % 2;
  const int row = filter / 4 % 4 * 2 + filter % 2;
  return c.weights + (((group * taps + tap) * 2 + channel / 8 % 2) * 8 + row) * 8;
}

// A row of the matrix: the top left corner, in the input, of one output pixel's patch.
struct PatchOrigin {
  int y, x;
  int image_top;  // the rows of the images before this one
};

__device__ inline PatchOrigin patch_origin(const Convolution& c, int pixel) {
  const int row = c.by_out_width.divide(pixel);
  const int image = c.by_out_height.divide(row);
  return {pixel < c.pixels ? (row - image * c.out_height) * c.stride_y - c.pad_top : FAR_OUTSIDE,
          (pixel - row * c.out_width) * c.stride_x - c.pad_left, image * c.height};
}

// Eight neighbouring columns of the matrix: eight channels of one slice, at one offset from a patch's origin.
struct PatchColumns {
  const feature_t* map;
  int offset_y, offset_x, pitch, upsample_shift;
  int end;  // up to this column, the next ones are the next channels of the same slice at the same offset
};

__device__ inline PatchColumns patch_columns(const Convolution& c, int k) {
  const int kernel_index = c.by_channels.divide(k);
  const int channel = k - kernel_index * c.channels;
  const int kernel_y = c.by_kernel_width.divide(kernel_index);
  ChannelSlice slice = c.slices[0];
  if (c.slice_count > 1) {
    int index = 0;
    UNROLLED(other, MAX_SLICES - 1) index += channel >= c.slices[other].end;
    slice = c.slices[index];
  }
  const feature_t* map = slice.map;
  const int offset_y = kernel_y < c.kernel_height ? kernel_y * c.dilation_y : FAR_OUTSIDE;
  const int offset_x = (kernel_index - kernel_y * c.kernel_width) * c.dilation_x;
  const int end = k - channel + min(slice.end, c.channels);
  return {map + channel, offset_y, offset_x, slice.pitch, slice.upsample_shift, end};
}

// It stands for padding, which is zero.
constexpr int NOWHERE = -1;

// Return how far from `columns.map` the eight values at a row and columns lie, or NOWHERE.
__device__ inline int locate(const Convolution& c, const PatchOrigin& origin, const PatchColumns& columns) {
  const int y = origin.y + columns.offset_y;
  const int x = origin.x + columns.offset_x;
  const int shift = columns.upsample_shift;
  const unsigned pixel = static_cast<unsigned>((origin.image_top + y) >> shift) * (c.width >> shift) + (x >> shift);
  const bool is_inside = (static_cast<unsigned>(y) < c.height) & (static_cast<unsigned>(x) < c.width);
  return is_inside ? static_cast<int>(pixel * columns.pitch) : NOWHERE;
}
