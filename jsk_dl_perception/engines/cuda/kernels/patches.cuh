// A convolution as a matrix product, with a row for each pixel and a column for each tap of each channel.
// Both convolution kernels gather their patches here. arguments.py writes these structs.

// Some channels of the source. A concatenation or an upsampling is read from its parts, and never stored.
struct Part {
  Frames<const feature_t> map;  // moved so that it is indexed by the source's channel
  int end;                      // the source's first channel after this part
  int pitch;                    // the channels of the map that holds it
  int shift;                    // the map is smaller than the source by this power of two
  int reserved;
};

// A GPU has no instruction that divides integers.
struct Divisor {
  unsigned factor;
  int shift;
  __device__ int into(int number) const { return __umulhi(2u * number, factor) >> shift; }
};

// Channels and filters are multiples of 8.
struct Convolution {
  Part parts[8];
  Part residual;  // added after the activation, unless its pitch is 0
  Frames<feature_t> target;
  const feature_t *weights, *bias;
  Divisor by_channels, by_taps_x, by_out_width;
  int part_count, channels, height, width, filters, out_height, out_width;
  int taps_y, taps_x, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
  int silu;
  float slope, ceiling;
};

// Where a pixel's patch starts in the source.
struct Corner {
  int y, x;
};

__device__ inline Corner corner_of(const Convolution& c, int pixel) {
  const int y = c.by_out_width.into(pixel);
  // A row past the last pixel lies far outside, so it reads nothing.
  return {y < c.out_height ? y * c.stride_y - c.pad_top : -(1 << 24), (pixel - y * c.out_width) * c.stride_x - c.pad_left};
}

// Eight neighbouring columns.
struct Columns {
  const feature_t* map;
  int down, across, pitch, shift;
};

__device__ inline Columns columns_at(const Convolution& c, int position) {
  const int tap = c.by_channels.into(position);
  const int channel = position - tap * c.channels;
  const int row = c.by_taps_x.into(tap);
  Part part = c.parts[0];
  if (c.part_count > 1) {
    int index = 0;
    _Pragma("unroll") for (int other = 0; other < 7; ++other) index += channel >= c.parts[other].end;
    part = c.parts[index];
  }
  const feature_t* map = part.map;
  const int down = row < c.taps_y ? row * c.dilation_y : -(1 << 24);
  return {map + channel, down, (tap - row * c.taps_x) * c.dilation_x, part.pitch, part.shift};
}

// False for padding, which is zero.
__device__ inline bool locate(const Convolution& c, const Corner& corner, const Columns& columns, const feature_t*& at) {
  const int y = corner.y + columns.down;
  const int x = corner.x + columns.across;
  const unsigned pixel = static_cast<unsigned>(y >> columns.shift) * (c.width >> columns.shift) + (x >> columns.shift);
  at = columns.map + pixel * columns.pitch;
  return static_cast<unsigned>(y) < c.height && static_cast<unsigned>(x) < c.width;
}
