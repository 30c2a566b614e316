// Score thresholds and exact greedy NMS, within each class or across them. engines/nms.py keeps the same boxes.
// A score index is a position in the score matrix: row * class_count + class id. Divided by `classes_per_box`, which
// is 1 where each class has a box of its own, it is the row of its box.

// A candidate's sort key: its score's bits above its inverted score index. Larger is better, equal scores keep their
// order whichever thread came first, and zero is a candidate that has been dropped.
typedef unsigned long long Key;

struct alignas(16) Box {
  float left, top, right, bottom;
};

constexpr int WARP_SIZE = 32;

__device__ inline Key key_of(float score, int score_index) {
  return static_cast<Key>(__float_as_uint(score)) << 32 | ~static_cast<unsigned>(score_index);
}
__device__ inline int score_index_of(Key key) { return static_cast<int>(~static_cast<unsigned>(key)); }
__device__ inline bool is_finite(float value) { return value - value == 0.0f; }
__device__ inline float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
__device__ inline float area(const Box& box) { return (box.right - box.left) * (box.bottom - box.top); }

// Append a key for each score that passes the threshold and the class filter. One thread takes one score.
extern "C" __global__ void nms_find_candidates(Batched<Key> keys, Batched<Request> batch_request,
                                               Batched<const Box> boxes, Batched<const float> scores, int score_count,
                                               int class_count, int classes_per_box) {
  Request* request = batch_request;
  const int score_index = thread_index();
  if (score_index >= score_count) return;
  const float score = scores[score_index];
  if (!is_finite(score)) request->not_finite = 1;
  if (!(score > request->score_thresh)) return;
  const int row = score_index / class_count;
  const int class_id = score_index % class_count;
  const unsigned char* class_filter = reinterpret_cast<const unsigned char*>(request + 1);
  if (!class_filter[class_id]) return;
  if (!request->multi_label && classes_per_box > 1) {
    for (int other = 0; other < class_count; ++other) {
      const float other_score = scores[row * class_count + other];
      if (other_score > score || (other_score == score && other < class_id)) return;
    }
  }
  const Box box = boxes[score_index / classes_per_box];
  if (!is_finite(box.left + box.top + box.right + box.bottom)) request->not_finite = 1;
  keys[atomicAdd(&request->candidate_count, 1)] = key_of(score, score_index);
}

// Drop the candidates that have `limit` better ones in their class. Those better ones stay, so no order matters.
extern "C" __global__ void nms_limit_per_class(Batched<volatile Key> keys, Batched<const Request> batch_request,
                                               int class_count, int limit) {
  const Request* request = batch_request;
  const int index = thread_index();
  const int candidate_count = request->candidate_count;
  if (index >= candidate_count || candidate_count <= limit) return;
  const Key key = keys[index];
  int better = 0;
  for (int other = 0; other < candidate_count && better < limit; ++other) {
    const Key other_key = keys[other];
    better += other_key > key && score_index_of(other_key) % class_count == score_index_of(key) % class_count;
  }
  if (better == limit) keys[index] = 0;
}

__device__ inline float squared_length(float x, float y) { return x * x + y * y; }

__device__ inline float shared_area(const Box& a, const Box& b) {
  return fmaxf(fminf(a.right, b.right) - fmaxf(a.left, b.left), 0.0f) *
         fmaxf(fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top), 0.0f);
}

// Whether the IoU of two boxes is above the threshold. With a `distance_power` it is their DIoU.
__device__ inline bool overlaps(const Box& a, const Box& b, float threshold, float distance_power) {
  const float intersection = shared_area(a, b);
  if (distance_power > 0.0f && intersection > 0.0f) {
    const float centre_distance =
        squared_length(a.left + a.right - b.left - b.right, a.top + a.bottom - b.top - b.bottom) / 4.0f;
    const float diagonal = squared_length(fmaxf(a.right, b.right) - fminf(a.left, b.left),
                                          fmaxf(a.bottom, b.bottom) - fminf(a.top, b.top));
    threshold += powf(centre_distance / diagonal, distance_power);
  }
  return threshold < 1.0f && intersection > threshold * (area(a) + area(b) - intersection);
}

__device__ inline Key warp_max(Key key) {
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    const Key other = __shfl_xor_sync(0xffffffff, key, distance);
    if (other > key) key = other;
  }
  return key;
}

// Write the number of detections to `kept`, and after it the score index of each, best first.
// It runs as one block. Each round drops what the last kept box overlaps and finds the best that is left, so nothing
// is sorted, no candidate is cut off, and the work ends with the last box that is kept.
// `suppresses` takes a candidate's box and the kept one, and then their rows.
template <typename Suppresses>
__device__ inline void suppress(int* __restrict__ kept, const Request* __restrict__ request,
                                const Box* __restrict__ boxes, Key* __restrict__ keys, int max_count, int class_count,
                                int classes_per_box, Suppresses suppresses) {
  __shared__ Key best_of_warp[32];
  const int candidate_count = request->candidate_count;
  const bool agnostic = request->agnostic_nms;
  const int lane = threadIdx.x % WARP_SIZE;
  Key kept_key = 0;
  Box kept_box = {};
  int kept_row = 0;
  int kept_class_id = -1;
  int count = 0;
  for (; count < min(request->max_detections, max_count); ++count) {
    Key best = 0;
    for (int index = threadIdx.x; index < candidate_count; index += blockDim.x) {
      const Key key = keys[index];
      if (key == 0) continue;
      const int score_index = score_index_of(key);
      const int row = score_index / classes_per_box;
      const bool is_rival = agnostic ? count > 0 : score_index % class_count == kept_class_id;
      if (key == kept_key || (is_rival && suppresses(boxes[row], kept_box, row, kept_row))) {
        keys[index] = 0;
      } else if (key > best) {
        best = key;
      }
    }
    best = warp_max(best);
    if (lane == 0) best_of_warp[threadIdx.x / WARP_SIZE] = best;
    __syncthreads();
    kept_key = warp_max(lane < blockDim.x / WARP_SIZE ? best_of_warp[lane] : 0);
    __syncthreads();
    if (kept_key == 0) break;
    kept_row = score_index_of(kept_key) / classes_per_box;
    kept_box = boxes[kept_row];
    kept_class_id = score_index_of(kept_key) % class_count;
    if (threadIdx.x == 0) kept[1 + count] = score_index_of(kept_key);
  }
  if (threadIdx.x == 0) kept[0] = count;
}

extern "C" __global__ void nms_suppress(Batched<int> kept, Batched<const Request> batch_request,
                                        Batched<const Box> boxes, Batched<Key> keys, int max_count, int class_count,
                                        int classes_per_box, float distance_power, float max_iou) {
  const Request* request = batch_request;
  const float threshold = fminf(request->nms_thresh, max_iou);
  suppress(kept, request, boxes, keys, max_count, class_count, classes_per_box,
           [=](const Box& a, const Box& b, int, int) { return overlaps(a, b, threshold, distance_power); });
}
