// Resize, letterbox and colour conversion in one pass.
// The fixed-point arithmetic is that of OpenCV's INTER_LINEAR, so that both engines see the same pixels.

struct Taps {
  int first, second, first_weight, second_weight;
};

__device__ inline Taps taps(int position, double step, int size, bool columns) {
  float fraction = static_cast<float>((position + 0.5) * step - 0.5);
  const int whole = static_cast<int>(floorf(fraction));
  fraction -= whole;
  // At the border OpenCV moves all weight to one column, but leaves it on two equal rows. They round differently.
  if (columns && (whole < 0 || whole >= size - 1)) fraction = 0.0f;
  return {min(max(whole, 0), size - 1), min(whole + 1, size - 1),
          static_cast<int>(rintf((1.0f - fraction) * 2048.0f)), static_cast<int>(rintf(fraction * 2048.0f))};
}

extern "C" __global__ void paint(const Request* __restrict__ request, unsigned char* __restrict__ canvas, int width,
                                 int height) {
  const int index = thread_index();
  if (index >= width * height) return;
  const int x = index % width - request->left;
  const int y = index / width - request->top;
  unsigned char* target = canvas + index * 3;
  if (x < 0 || x >= request->fitted_width || y < 0 || y >= request->fitted_height) {
    target[0] = target[1] = target[2] = request->pad;
    return;
  }
  const Taps across = taps(x, request->step_x, request->width, true);
  const Taps down = taps(y, request->step_y, request->height, false);
  const int channels = request->channels;
  for (int channel = 0; channel < 3; ++channel) {
    const auto blend = [&](int row) {
      const unsigned char* line = request->pixels + row * request->width * channels + request->order[channel];
      return (line[across.first * channels] * across.first_weight +
              line[across.second * channels] * across.second_weight) >> 4;
    };
    target[channel] =
        ((down.first_weight * blend(down.first) >> 16) + (down.second_weight * blend(down.second) >> 16) + 2) >> 2;
  }
}
