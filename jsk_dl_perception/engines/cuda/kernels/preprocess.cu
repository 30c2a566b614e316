// Preprocessing: bilinear resize, letterbox and colour conversion in one pass, with a thread for each canvas pixel.

// The two source positions along one axis that a canvas pixel lies between, and the weight of the second.
struct Neighbours {
  int first, second;
  float fraction;
};

__device__ inline Neighbours neighbours_of(int position, double scale, int size, bool is_horizontal) {
  float fraction = static_cast<float>((position + 0.5) * scale - 0.5);
  const int whole = static_cast<int>(floorf(fraction));
  fraction -= whole;
  // At the border OpenCV moves all weight to one column, but leaves it on two equal rows. They round differently.
  if (is_horizontal && (whole < 0 || whole >= size - 1)) fraction = 0.0f;
  return {min(max(whole, 0), size - 1), min(whole + 1, size - 1), fraction};
}

// Write this thread's pixel: padding, or what `resize` writes, which takes x and y in the resized frame and the pixel.
template <typename T, typename Resize>
__device__ inline void fill_canvas(const Request* __restrict__ request, T* __restrict__ canvas, int width, int height,
                                   Resize resize) {
  const int index = thread_index();
  if (index >= width * height) return;
  const int x = index % width - request->left;
  const int y = index / width - request->top;
  T* target = canvas + index * 3;
  if (x < 0 || x >= request->resized_width || y < 0 || y >= request->resized_height) {
    target[0] = target[1] = target[2] = request->pad;
  } else {
    resize(x, y, target);
  }
}

// `interpolate` takes the values of the four neighbours, row by row, and the fractions along x and y.
template <typename T, typename Interpolate>
__device__ inline void preprocess(const Request* __restrict__ request, T* __restrict__ canvas, int width, int height,
                                  Interpolate interpolate) {
  fill_canvas(request, canvas, width, height, [&](int x, int y, T* __restrict__ target) {
    const Neighbours columns = neighbours_of(x, request->scale_x, request->width, true);
    const Neighbours rows = neighbours_of(y, request->scale_y, request->height, false);
    for (int channel = 0; channel < 3; ++channel) {
      const auto at = [&](int row, int column) {
        return request->pixels[row * request->row_bytes + column * request->channels + request->channel_order[channel]];
      };
      target[channel] = interpolate(at(rows.first, columns.first), at(rows.first, columns.second),
                                    at(rows.second, columns.first), at(rows.second, columns.second),
                                    columns.fraction, rows.fraction);
    }
  });
}

// The fixed-point arithmetic is that of OpenCV's INTER_LINEAR, so that both engines see the same pixels.
extern "C" __global__ void preprocess_uint8(Batched<unsigned char> canvas, Batched<const Request> request, int width,
                                            int height) {
  preprocess<unsigned char>(request, canvas, width, height, [](int a, int b, int c, int d, float dx, float dy) {
    const auto weight = [](float fraction) { return static_cast<int>(rintf(fraction * 2048.0f)); };
    const int upper = (a * weight(1.0f - dx) + b * weight(dx)) >> 4;
    const int lower = (c * weight(1.0f - dx) + d * weight(dx)) >> 4;
    return ((weight(1.0f - dy) * upper >> 16) + (weight(dy) * lower >> 16) + 2) >> 2;
  });
}

// For a model whose own tool resizes floats, and so does not round.
extern "C" __global__ void preprocess_float(Batched<float> canvas, Batched<const Request> request, int width,
                                            int height) {
  preprocess<float>(request, canvas, width, height, [](int a, int b, int c, int d, float dx, float dy) {
    return (a + (b - a) * dx) * (1.0f - dy) + (c + (d - c) * dx) * dy;
  });
}
