// Thresholds and exact greedy per-class NMS. engines/nms.py keeps the same boxes.

// A candidate is its score's bits above its inverted place in the score matrix. Larger is better, equal scores keep
// their order whichever thread came first, and zero is a candidate that has been dropped.
typedef unsigned long long Key;

struct alignas(16) Box {
  float left, top, right, bottom;
};

__device__ inline bool is_finite(float value) { return value - value == 0.0f; }
__device__ inline int place_of(Key key) { return static_cast<int>(~static_cast<unsigned>(key)); }
__device__ inline float area(const Box& box) { return (box.right - box.left) * (box.bottom - box.top); }

extern "C" __global__ void collect(Frames<Key> keys, Frames<Request> requests, Frames<const Box> boxes,
                                   Frames<const float> scores, int rows, int classes) {
  Request* request = requests;
  const int place = thread_index();
  if (place >= rows * classes) return;
  const float score = scores[place];
  if (!is_finite(score)) request->not_finite = 1;
  if (!(score > request->score_thresh)) return;
  const int row = place / classes;
  const int id = place % classes;
  if (!reinterpret_cast<const unsigned char*>(request + 1)[id]) return;
  if (!request->multi_label) {
    for (int other = 0; other < classes; ++other) {
      const float rival = scores[row * classes + other];
      if (rival > score || (rival == score && other < id)) return;
    }
  }
  const Box box = boxes[row];
  if (!is_finite(box.left + box.top + box.right + box.bottom)) request->not_finite = 1;
  keys[atomicAdd(&request->candidates, 1)] = static_cast<Key>(__float_as_uint(score)) << 32 | ~static_cast<unsigned>(place);
}

// Drops the candidates that have `limit` better ones in their class. Those better ones stay, so no order matters.
extern "C" __global__ void trim(Frames<volatile Key> keys, Frames<const Request> requests, int classes, int limit) {
  const Request* request = requests;
  const int index = thread_index();
  const int candidates = request->candidates;
  if (index >= candidates || candidates <= limit) return;
  const Key key = keys[index];
  int better = 0;
  for (int other = 0; other < candidates && better < limit; ++other) {
    const Key rival = keys[other];
    better += rival > key && place_of(rival) % classes == place_of(key) % classes;
  }
  if (better == limit) keys[index] = 0;
}

__device__ inline float squared(float x, float y) { return x * x + y * y; }

__device__ inline bool overlaps(const Box& a, const Box& b, float threshold, float distance_power) {
  const float shared = fmaxf(fminf(a.right, b.right) - fmaxf(a.left, b.left), 0.0f) *
                       fmaxf(fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top), 0.0f);
  if (distance_power > 0.0f && shared > 0.0f) {
    const float apart = squared(a.left + a.right - b.left - b.right, a.top + a.bottom - b.top - b.bottom) / 4.0f;
    const float across = squared(fmaxf(a.right, b.right) - fminf(a.left, b.left),
                                 fmaxf(a.bottom, b.bottom) - fminf(a.top, b.top));
    threshold += powf(apart / across, distance_power);
  }
  return threshold < 1.0f && shared > threshold * (area(a) + area(b) - shared);
}

__device__ inline Key best_of_warp(Key key) {
  for (int distance = 16; distance > 0; distance /= 2) {
    const Key other = __shfl_xor_sync(0xffffffff, key, distance);
    if (other > key) key = other;
  }
  return key;
}

// One block. Each round drops what the last winner covers and finds the next winner, so nothing is sorted,
// no candidate is cut off, and the work ends with the last box that is kept.
// It writes the number of detections, and then the place of each in the score matrix.
extern "C" __global__ void suppress(Frames<int> all_kept, Frames<const Request> requests, Frames<const Box> all_boxes,
                                    Frames<Key> all_keys, int classes, float distance_power) {
  __shared__ Key leaders[32];
  int* __restrict__ kept_places = all_kept;
  const Request* __restrict__ request = requests;
  const Box* __restrict__ boxes = all_boxes;
  Key* __restrict__ keys = all_keys;
  const int candidates = request->candidates;
  const int lane = threadIdx.x % 32;
  Key winner = 0;
  Box kept = {};
  int kept_id = -1;
  int count = 0;
  for (; count < request->max_detections; ++count) {
    Key best = 0;
    for (int index = threadIdx.x; index < candidates; index += blockDim.x) {
      const Key key = keys[index];
      if (key == 0) continue;
      const int place = place_of(key);
      if (key == winner ||
          (place % classes == kept_id && overlaps(boxes[place / classes], kept, request->nms_thresh, distance_power))) {
        keys[index] = 0;
      } else if (key > best) {
        best = key;
      }
    }
    best = best_of_warp(best);
    if (lane == 0) leaders[threadIdx.x / 32] = best;
    __syncthreads();
    winner = best_of_warp(lane < blockDim.x / 32 ? leaders[lane] : 0);
    __syncthreads();
    if (winner == 0) break;
    kept = boxes[place_of(winner) / classes];
    kept_id = place_of(winner) % classes;
    if (threadIdx.x == 0) kept_places[1 + count] = place_of(winner);
  }
  if (threadIdx.x == 0) kept_places[0] = count;
}
