// NMS on the rotated overlap of oriented boxes, in place of nms_suppress.

struct OrientedBox {
  float x, y, width, height, angle;
};

// The area that two oriented boxes share. oriented_boxes.py explains the method.
__device__ inline float shared_area(const OrientedBox& a, const OrientedBox& b) {
  // From here on, all is in the axes of `a`.
  const float half_width = a.width / 2, half_height = a.height / 2;
  const float centre_x = (b.x - a.x) * cosf(a.angle) + (b.y - a.y) * sinf(a.angle);
  const float centre_y = (b.y - a.y) * cosf(a.angle) - (b.x - a.x) * sinf(a.angle);
  const float cosine = cosf(b.angle - a.angle), sine = sinf(b.angle - a.angle);
  float x = centre_x - (b.width * cosine - b.height * sine) / 2;
  float y = centre_y - (b.width * sine + b.height * cosine) / 2;
  float last_x = clamp(x, -half_width, half_width), last_y = clamp(y, -half_height, half_height);
  float twice_area = 0.0f;
  for (int side = 0; side < 4; ++side) {
    const float direction = side < 2 ? 1.0f : -1.0f;
    const float dx = direction * (side % 2 ? -b.height * sine : b.width * cosine);
    const float dy = direction * (side % 2 ? b.height * cosine : b.width * sine);
    // Where the side enters and leaves the band between each pair of lines, as fractions of it. NaN becomes 0.
    const float left = clamp((-half_width - x) / dx, 0, 1), right = clamp((half_width - x) / dx, 0, 1);
    const float top = clamp((-half_height - y) / dy, 0, 1), bottom = clamp((half_height - y) / dy, 0, 1);
    const float second_entry = fmaxf(fminf(left, right), fminf(top, bottom));
    const float first_exit = fminf(fmaxf(left, right), fmaxf(top, bottom));
    const float bends[] = {fminf(fminf(left, right), fminf(top, bottom)), fminf(second_entry, first_exit),
                           fmaxf(second_entry, first_exit), fmaxf(fmaxf(left, right), fmaxf(top, bottom)), 1.0f};
    UNROLLED(bend, 5) {
      const float next_x = clamp(x + bends[bend] * dx, -half_width, half_width);
      const float next_y = clamp(y + bends[bend] * dy, -half_height, half_height);
      twice_area += last_x * next_y - last_y * next_x;
      last_x = next_x;
      last_y = next_y;
    }
    x += dx;
    y += dy;
  }
  return fmaxf(twice_area, -twice_area) / 2;
}

// Whether the IoU of two oriented boxes is above the threshold.
__device__ inline bool overlaps(const OrientedBox& a, const OrientedBox& b, float threshold) {
  // Rounding gives boxes that do not touch an IoU of up to this.
  constexpr float MIN_IOU = 1e-5f;
  const float intersection = shared_area(a, b);
  return intersection > fmaxf(threshold, MIN_IOU) * (a.width * a.height + b.width * b.height - intersection);
}

// `boxes` enclose `oriented_boxes`, so most pairs are settled by those.
extern "C" __global__ void nms_suppress_oriented(Batched<int> kept, Batched<const Request> batch_request,
                                                 Batched<const Box> boxes, Batched<Key> keys,
                                                 Batched<const OrientedBox> batch_oriented, int max_count,
                                                 int class_count) {
  const Request* request = batch_request;
  const OrientedBox* oriented = batch_oriented;
  const float threshold = request->nms_thresh;
  suppress(kept, request, boxes, keys, max_count, class_count, class_count,
           [=](const Box& a, const Box& b, int row_a, int row_b) {
             return threshold < 1.0f && shared_area(a, b) > 0.0f &&
                    overlaps(oriented[row_a], oriented[row_b], threshold);
           });
}
