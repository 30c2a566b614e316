// Resize, letterbox and colour conversion in one pass.

struct Taps {
  int first, second;
  float fraction;
};

__device__ inline Taps taps(int position, double step, int size, bool columns) {
  float fraction = static_cast<float>((position + 0.5) * step - 0.5);
  const int whole = static_cast<int>(floorf(fraction));
  fraction -= whole;
  // At the border OpenCV moves all weight to one column, but leaves it on two equal rows. They round differently.
  if (columns && (whole < 0 || whole >= size - 1)) fraction = 0.0f;
  return {min(max(whole, 0), size - 1), min(whole + 1, size - 1), fraction};
}

// `blend` takes the values at the four taps, row by row, and the fractions across and down.
template <typename T, typename Blend>
__device__ inline void paint_with(const Request* __restrict__ request, T* __restrict__ canvas, int width, int height,
                                  Blend blend) {
  const int index = thread_index();
  if (index >= width * height) return;
  const int x = index % width - request->left;
  const int y = index / width - request->top;
  T* target = canvas + index * 3;
  if (x < 0 || x >= request->fitted_width || y < 0 || y >= request->fitted_height) {
    target[0] = target[1] = target[2] = request->pad;
    return;
  }
  const Taps across = taps(x, request->step_x, request->width, true);
  const Taps down = taps(y, request->step_y, request->height, false);
  for (int channel = 0; channel < 3; ++channel) {
    const auto at = [&](int row, int column) {
      return request->pixels[(row * request->width + column) * request->channels + request->order[channel]];
    };
    target[channel] = blend(at(down.first, across.first), at(down.first, across.second), at(down.second, across.first),
                            at(down.second, across.second), across.fraction, down.fraction);
  }
}

// The fixed-point arithmetic is that of OpenCV's INTER_LINEAR, so that both engines see the same pixels.
extern "C" __global__ void paint(Frames<unsigned char> canvas, Frames<const Request> request, int width, int height) {
  paint_with<unsigned char>(request, canvas, width, height, [](int a, int b, int c, int d, float across, float down) {
    const auto weight = [](float share) { return static_cast<int>(rintf(share * 2048.0f)); };
    const int upper = (a * weight(1.0f - across) + b * weight(across)) >> 4;
    const int lower = (c * weight(1.0f - across) + d * weight(across)) >> 4;
    return ((weight(1.0f - down) * upper >> 16) + (weight(down) * lower >> 16) + 2) >> 2;
  });
}

extern "C" __global__ void paint_fine(Frames<float> canvas, Frames<const Request> request, int width, int height) {
  paint_with<float>(request, canvas, width, height, [](int a, int b, int c, int d, float across, float down) {
    return (a + (b - a) * across) * (1.0f - down) + (c + (d - c) * across) * down;
  });
}
