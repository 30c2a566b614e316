// Preprocessing for a model whose own tool resizes with Pillow's bicubic filter, which widens as it shrinks a frame.
// The fixed-point arithmetic is Pillow's, so that both engines see the same pixels.

constexpr int BICUBIC_FRACTION_BITS = 22;

// The source positions along one axis that one canvas position is made of. `count` weights follow.
struct Taps {
  int first, count;
};

// Keys' cubic with a = -0.5.
__device__ inline double cubic_weight(double distance) {
  const double x = distance < 0.0 ? -distance : distance;
  if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1.0;
  return x < 2.0 ? (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 : 0.0;
}

// A thread for each column of the canvas and then for each row. Each writes `pitch` ints, which start with a `Taps`.
extern "C" __global__ void bicubic_weights(Batched<int> table, Batched<const Request> batch_request, int width,
                                           int height, int pitch) {
  const Request* request = batch_request;
  const int index = thread_index();
  const bool is_column = index < width;
  const int position = is_column ? index : index - width;
  const int source_size = is_column ? request->width : request->height;
  const int resized_size = is_column ? request->resized_width : request->resized_height;
  if (index >= width + height || position >= resized_size) return;

  const double scale = static_cast<double>(source_size) / resized_size;
  const double widening = scale > 1.0 ? scale : 1.0;
  const double centre = (position + 0.5) * scale;
  const int first = max(static_cast<int>(centre - 2.0 * widening + 0.5), 0);
  const int count = min(static_cast<int>(centre + 2.0 * widening + 0.5), source_size) - first;
  const auto weight = [&](int tap) { return cubic_weight((first + tap - centre + 0.5) * (1.0 / widening)); };
  double total = 0.0;
  for (int tap = 0; tap < count; ++tap) total += weight(tap);

  int* row = static_cast<int*>(table) + index * pitch;
  *reinterpret_cast<Taps*>(row) = {first, count};
  for (int tap = 0; tap < count; ++tap) {
    const double fixed = weight(tap) / total * (1 << BICUBIC_FRACTION_BITS);
    row[2 + tap] = static_cast<int>(fixed + (fixed < 0.0 ? -0.5 : 0.5));
  }
}

__device__ inline int rounded_to_8_bits(int fixed) {
  return min(max((fixed + (1 << (BICUBIC_FRACTION_BITS - 1))) >> BICUBIC_FRACTION_BITS, 0), 255);
}

// A thread for each canvas pixel. The rows are resized and rounded first, and then the columns.
extern "C" __global__ void preprocess_bicubic(Batched<unsigned char> canvas, Batched<const Request> batch_request,
                                              Batched<const int> table, int width, int height, int pitch) {
  const Request* request = batch_request;
  const auto pixel = [&](int x, int y, unsigned char* target) {
    const int* horizontal = static_cast<const int*>(table) + x * pitch;
    const int* vertical = static_cast<const int*>(table) + (width + y) * pitch;
    const Taps columns = *reinterpret_cast<const Taps*>(horizontal);
    const Taps rows = *reinterpret_cast<const Taps*>(vertical);
    int totals[3] = {0, 0, 0};
    for (int row = 0; row < rows.count; ++row) {
      const unsigned char* source =
          request->pixels + (rows.first + row) * request->row_bytes + columns.first * request->channels;
      int sums[3] = {0, 0, 0};
      for (int column = 0; column < columns.count; ++column, source += request->channels) {
        for (int c = 0; c < 3; ++c) sums[c] += source[request->channel_order[c]] * horizontal[2 + column];
      }
      for (int c = 0; c < 3; ++c) totals[c] += rounded_to_8_bits(sums[c]) * vertical[2 + row];
    }
    for (int c = 0; c < 3; ++c) target[c] = rounded_to_8_bits(totals[c]);
  };
  fill_canvas<unsigned char>(request, canvas, width, height, pixel);
}
