// Instance masks of the boxes that NMS has kept, written as packed bits into pinned host memory. engines/masks.py
// makes the same ones. A first kernel places each mask in the frame, and a second fills one page of their words.

constexpr int WORD_PIXELS = 32;

struct Window {
  int left, top, right, bottom;
};

struct MaskWindows {
  int not_finite;
  int reserved[3];
  // A Window for each detection follows.
};

struct MaskPlace {
  Window window;
  // The frame's pixel (x, y) lies at origin + (x, y) * step on the mask's grid.
  float origin_x, origin_y, step_x, step_y;
  // Among the words of all masks.
  long long first_word;
};

__device__ inline int words_per_row(const Window& window) {
  return (window.right - window.left + WORD_PIXELS - 1) / WORD_PIXELS;
}

// A box in the frame's pixels, clipped to it. NaN becomes 0.
__device__ inline Box to_frame(const Box& box, const Request* request) {
  const auto x = [&](double value) { return clamp((value - request->left) / request->box_scale_x, 0, request->width); };
  const auto y = [&](double value) { return clamp((value - request->top) / request->box_scale_y, 0, request->height); };
  return {x(box.left), y(box.top), x(box.right), y(box.bottom)};
}

// It runs as one block. `place_of` takes a detection's box in the frame.
template <typename PlaceOf>
__device__ inline void place_masks(MaskPlace* places, MaskWindows* on_host, const Request* request, const int* kept,
                                   const Box* boxes, int classes_per_box, PlaceOf place_of) {
  const int count = kept[0];
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const MaskPlace place = place_of(to_frame(boxes[kept[1 + index] / classes_per_box], request));
    places[index] = place;
    reinterpret_cast<Window*>(on_host + 1)[index] = place.window;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  on_host->not_finite = 0;
  long long words = 0;
  for (int index = 0; index < count; ++index) {
    const Window window = places[index].window;
    places[index].first_word = words;
    words += words_per_row(window) * (window.bottom - window.top);
  }
}

// A window has the pixels whose centres are inside the box. The grid tiles the canvas, at these cells for each pixel.
extern "C" __global__ void place_prototype_masks(Batched<MaskPlace> places, Batched<MaskWindows> on_host,
                                                 Batched<const Request> batch_request, Batched<const int> kept,
                                                 Batched<const Box> boxes, int classes_per_box, float cells_x,
                                                 float cells_y) {
  const Request* request = batch_request;
  place_masks(places, on_host, request, kept, boxes, classes_per_box, [&](const Box& box) {
    const auto first_after = [](float edge) { return static_cast<int>(-floorf(0.5f - edge)); };
    const int left = first_after(box.left);
    const int top = first_after(box.top);
    const float step_x = cells_x * request->box_scale_x;
    const float step_y = cells_y * request->box_scale_y;
    return MaskPlace{{left, top, max(left, first_after(box.right)), max(top, first_after(box.bottom))},
                     cells_x * request->left + step_x / 2 - 0.5f,
                     cells_y * request->top + step_y / 2 - 0.5f,
                     step_x,
                     step_y};
  });
}

// The grid is a box's own `side` cells with a border of one. MaskHead in models/model.py describes its place.
extern "C" __global__ void place_box_masks(Batched<MaskPlace> places, Batched<MaskWindows> on_host,
                                           Batched<const Request> batch_request, Batched<const int> kept,
                                           Batched<const Box> boxes, int classes_per_box, int side,
                                           int covers_far_corner) {
  const Request* request = batch_request;
  const float cells = side + 2;
  place_masks(places, on_host, request, kept, boxes, classes_per_box, [&](const Box& box) {
    const auto place_axis = [&](float low, float high, int limit, int& first, int& end, float& origin, float& step) {
      const float centre = (low + high) / 2;
      const float half_size = (high - low) / 2 * (cells / side);
      const auto to_whole_pixels = [=](float edge) { return static_cast<int>(covers_far_corner ? edge : rintf(edge)); };
      const int start = to_whole_pixels(centre - half_size);
      const int size = max(to_whole_pixels(centre + half_size) - start + covers_far_corner, 0);
      first = min(max(start, 0), limit);
      end = min(max(start + size, 0), limit);
      step = cells / max(size, 1);
      origin = (0.5f - start) * step - 0.5f;
    };
    MaskPlace place = {};
    Window& window = place.window;
    place_axis(box.left, box.right, request->width, window.left, window.right, place.origin_x, place.step_x);
    place_axis(box.top, box.bottom, request->height, window.top, window.bottom, place.origin_y, place.step_y);
    return place;
  });
}

// One thread fills one word. `cell` takes a detection's index, and a row and a column of its grid.
template <typename Cell>
__device__ inline void fill_masks(unsigned* __restrict__ page, MaskWindows* on_host, const Request* request, int count,
                                  const MaskPlace* __restrict__ places, int page_words, int width, int height,
                                  float threshold, Cell cell) {
  if (count == 0 || thread_index() >= page_words) return;
  const long long word = static_cast<long long>(request->mask_page) * page_words + thread_index();
  // The last mask that starts at or before this word. Most threads are past the very last, so that is tried first.
  int index = word >= places[count - 1].first_word ? count - 1 : 0;
  for (int end = count; end - index > 1;) {
    const int middle = (index + end) / 2;
    if (places[middle].first_word <= word) {
      index = middle;
    } else {
      end = middle;
    }
  }
  const MaskPlace place = places[index];
  const int row_words = words_per_row(place.window);
  if (word - place.first_word >= row_words * (place.window.bottom - place.window.top)) return;
  const int word_in_mask = word - place.first_word;
  const int left = place.window.left + word_in_mask % row_words * WORD_PIXELS;
  const float y = clamp(place.origin_y + (place.window.top + word_in_mask / row_words) * place.step_y, 0, height - 1);
  const int row = static_cast<int>(y);

  const auto value_of_column = [&](int column) {
    const float upper = cell(index, row, column);
    const float value = upper + (cell(index, min(row + 1, height - 1), column) - upper) * (y - row);
    if (!is_finite(value)) on_host->not_finite = 1;
    return value;
  };
  // Several pixels lie between the same two columns, so the loop is over the columns.
  unsigned bits = 0;
  const int pixel_count = min(WORD_PIXELS, place.window.right - left);
  const auto x_of = [&](int pixel) { return clamp(place.origin_x + (left + pixel) * place.step_x, 0, width - 1); };
  int next_column = -1;
  float after = 0.0f;
  for (int pixel = 0; pixel < pixel_count;) {
    const int column = static_cast<int>(x_of(pixel));
    const float before = column == next_column ? after : value_of_column(column);
    next_column = min(column + 1, width - 1);
    after = value_of_column(next_column);
    for (; pixel < pixel_count && static_cast<int>(x_of(pixel)) == column; ++pixel) {
      bits |= static_cast<unsigned>(before + (after - before) * (x_of(pixel) - column) > threshold) << pixel;
    }
  }
  page[thread_index()] = bits;
}

// `prototypes` is a feature map, and `weights` has `channels` values for each row of the scores.
extern "C" __global__ void fill_prototype_masks(Batched<unsigned> page, Batched<MaskWindows> on_host,
                                                Batched<const Request> request, Batched<const int> batch_kept,
                                                Batched<const MaskPlace> places,
                                                Batched<const feature_t> batch_prototypes,
                                                Batched<const float> batch_weights, int page_words, int class_count,
                                                int channels, int height, int width) {
  const int* __restrict__ kept = batch_kept;
  const feature_t* __restrict__ prototypes = batch_prototypes;
  const float* __restrict__ weights = batch_weights;
  const int pitch = (channels + 7) / 8 * 8;
  fill_masks(page, on_host, request, kept[0], places, page_words, width, height, 0.0f, [&](int index, int y, int x) {
    const float* box_weights = weights + kept[1 + index] / class_count * channels;
    float sum = 0.0f;
    for (int first = 0; first < channels; first += 8) {
      const float8 values = load8(prototypes + (y * width + x) * pitch + first);
      UNROLLED(lane, 8) sum += first + lane < channels ? values.lanes[lane] * box_weights[first + lane] : 0.0f;
    }
    return sum;
  });
}

// `probabilities` has `side` by `side` values for each detection.
extern "C" __global__ void fill_box_masks(Batched<unsigned> page, Batched<MaskWindows> on_host,
                                          Batched<const Request> request, Batched<const int> batch_kept,
                                          Batched<const MaskPlace> places, Batched<const float> batch_probabilities,
                                          int page_words, int side) {
  const int* kept = batch_kept;
  const float* __restrict__ probabilities = batch_probabilities;
  const int cells = side + 2;
  fill_masks(page, on_host, request, kept[0], places, page_words, cells, cells, 0.5f, [&](int index, int y, int x) {
    const bool is_border = x == 0 || y == 0 || x > side || y > side;
    return is_border ? 0.0f : probabilities[(index * side + y - 1) * side + x - 1];
  });
}
