// Pooling a feature map in a region, for generated kernels. graph/regions.py defines the results.

struct Region {
  float left, top, right, bottom;
  __device__ float area() const { return (right - left) * (bottom - top); }
};

// Eight channels of an NHWC feature map.
struct RegionSource {
  const feature_t* first;
  int height, width, pitch;
  float scale;  // cells per pixel
  __device__ float8 at(int y, int x) const { return load8(first + (y * width + x) * pitch); }
};

// Where ROIAlign samples one bin along one axis.
struct BinSamples {
  float start, length;
  int count;

  __device__ BinSamples(float near, float far, int bin, int bins, int sampling_ratio, int cells) {
    length = fmaxf(far - near, 1.0f) / bins;
    start = near + bin * length;
    // The bound only matters for a bin that is longer than the map, and keeps a broken box from hanging the GPU.
    count = sampling_ratio > 0 ? sampling_ratio : static_cast<int>(fminf(ceilf(length), cells));
  }
  __device__ float at(int sample) const { return start + (sample + 0.5f) * length / count; }
};

// The two cells between which a sample lies. One that is more than a cell outside the map counts as zero.
struct SampleCells {
  bool is_inside;
  int low, high;
  float high_weight;

  __device__ SampleCells(float position, int cells) {
    is_inside = position >= -1.0f && position <= cells;
    position = fminf(fmaxf(position, 0.0f), cells - 1);
    low = static_cast<int>(position);
    high = min(low + 1, cells - 1);
    high_weight = position - low;
  }
};

__device__ inline float8 roi_align(const RegionSource& map, const Region& box, int y, int x, int size,
                                   int sampling_ratio) {
  const BinSamples rows(box.top * map.scale, box.bottom * map.scale, y, size, sampling_ratio, map.height);
  const BinSamples columns(box.left * map.scale, box.right * map.scale, x, size, sampling_ratio, map.width);
  float8 total;
  for (int row_index = 0; row_index < rows.count; ++row_index) {
    const SampleCells row(rows.at(row_index), map.height);
    for (int column_index = 0; column_index < columns.count; ++column_index) {
      const SampleCells column(columns.at(column_index), map.width);
      const float lower = row.is_inside && column.is_inside ? row.high_weight : 0.0f;
      const float upper = row.is_inside && column.is_inside ? 1.0f - row.high_weight : 0.0f;
      total = Add(total, Mul(map.at(row.low, column.low), upper * (1.0f - column.high_weight)));
      total = Add(total, Mul(map.at(row.low, column.high), upper * column.high_weight));
      total = Add(total, Mul(map.at(row.high, column.low), lower * (1.0f - column.high_weight)));
      total = Add(total, Mul(map.at(row.high, column.high), lower * column.high_weight));
    }
  }
  return Mul(total, 1.0f / (rows.count * columns.count));
}

// The cells from `start` up to `end` that one bin of ROI max pooling covers along one axis.
struct BinCells {
  int start, end;

  __device__ BinCells(float near, float far, int bin, int bins, int cells) {
    const float first = rintf(near);
    // Chainer's bins depend on how float64 rounds this.
    const double length = static_cast<double>(fmaxf(rintf(far) - first + 1.0f, 1.0f)) / bins;
    start = static_cast<int>(fminf(fmaxf(first + floor(bin * length), 0.0f), cells));
    end = static_cast<int>(fminf(fmaxf(first + ceil((bin + 1) * length), 0.0f), cells));
  }
};

__device__ inline float8 roi_max_pool(const RegionSource& map, const Region& box, int y, int x, int size) {
  const BinCells rows(box.top * map.scale, box.bottom * map.scale, y, size, map.height);
  const BinCells columns(box.left * map.scale, box.right * map.scale, x, size, map.width);
  if (rows.start >= rows.end || columns.start >= columns.end) return 0.0f;
  float8 maximum = map.at(rows.start, columns.start);
  for (int row = rows.start; row < rows.end; ++row) {
    for (int column = columns.start; column < columns.end; ++column) maximum = Max(map.at(row, column), maximum);
  }
  return maximum;
}
