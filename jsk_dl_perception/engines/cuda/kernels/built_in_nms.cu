// The NMS that an export had inside. The kernels of nms.cu run it with a request of its own, and what it keeps are the
// candidates of the user's NMS. models/built_in_nms.py keeps the same boxes.

// Write the request with which the export's NMS runs.
extern "C" __global__ void built_in_nms_request(Batched<Request> batch_own, Batched<const Request> batch_request,
                                                int class_count, float score_thresh, float iou_thresh, int box_limit,
                                                int multi_label, int agnostic) {
  const Request* request = batch_request;
  Request* own = batch_own;
  unsigned char* class_filter = reinterpret_cast<unsigned char*>(own + 1);
  for (int class_id = threadIdx.x; class_id < class_count; class_id += blockDim.x) class_filter[class_id] = 1;
  if (threadIdx.x != 0) return;
  // No candidate has an effect on a better one, so those that the user would drop need not take part.
  own->score_thresh = fmaxf(score_thresh, request->score_thresh);
  own->nms_thresh = iou_thresh;
  own->max_detections = box_limit;
  own->multi_label = multi_label;
  own->agnostic_nms = agnostic;
  own->candidate_count = 0;
  own->not_finite = 0;
}

// The Gaussian that has the centre and the covariance of the points in an oriented box.
struct Gaussian {
  float x, y, xx, yy, xy, root_of_determinant;
};

// `box` is x, y, width, height and angle.
__device__ inline Gaussian gaussian_of(const float* box, float scale) {
  const float along = box[2] * scale * box[2] * scale / 12, across = box[3] * scale * box[3] * scale / 12;
  const float cosine = cosf(box[4]), sine = sinf(box[4]);
  const float xx = along * cosine * cosine + across * sine * sine;
  const float xy = (along - across) * cosine * sine;
  return {box[0] * scale, box[1] * scale, xx, along + across - xx, xy, sqrtf(along * across)};
}

__device__ inline float probiou(const Gaussian& a, const Gaussian& b) {
  constexpr float EPSILON = 1e-7f;
  const float dx = a.x - b.x, dy = a.y - b.y;
  const float xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy;
  const float determinant = fmaxf(xx * yy - xy * xy, 0.0f);
  const float of_centres = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / (determinant + EPSILON) / 4;
  const float roots = a.root_of_determinant * b.root_of_determinant;
  const float of_shapes = logf(determinant / (4 * roots + EPSILON) + EPSILON) / 2;
  return 1 - sqrtf(1 - expf(-fmaxf(of_centres + of_shapes, EPSILON)) + EPSILON);
}

// Copy the keys, with zero for each candidate whose better ones weigh `limit` or more. A warp takes one at a time.
// `weight` takes the score indices of a candidate and of a better one.
template <typename Weight>
__device__ inline void drop_outweighed(Key* survivors, const Key* __restrict__ keys, int count, int block_count,
                                       int limit, Weight weight) {
  constexpr int KEYS_PER_ROUND = 32 * WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  for (int index = thread_index() / WARP_SIZE; index < count; index += block_count * blockDim.x / WARP_SIZE) {
    const Key key = keys[index];
    unsigned long long total = 0;
    for (int start = 0; start < count && total < limit; start += KEYS_PER_ROUND) {
      unsigned long long sum = 0;
      for (int other = start + lane; other < min(start + KEYS_PER_ROUND, count); other += WARP_SIZE) {
        const Key other_key = keys[other];
        if (other_key > key) sum += weight(score_index_of(key), score_index_of(other_key));
      }
      for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
      total += sum;
    }
    if (lane == 0) survivors[index] = total < limit ? key : 0;
  }
}

// Drop the candidates that have `limit` better ones in their class. An SSD may have tens of thousands.
extern "C" __global__ void nms_suppress_beyond_limit(Batched<Key> survivors, Batched<const Request> batch_own,
                                                     Batched<const Key> keys, int block_count, int class_count,
                                                     int limit) {
  const Request* own = batch_own;
  drop_outweighed(survivors, keys, own->candidate_count, block_count, limit,
                  [=](int candidate, int better) { return (candidate - better) % class_count == 0; });
}

// Fast NMS: drop the candidates that a better one overlaps, or that have `limit` better ones.
extern "C" __global__ void nms_suppress_gaussians(Batched<Key> survivors, Batched<const Request> batch_own,
                                                  Batched<const Key> keys, Batched<const float> batch_oriented,
                                                  int block_count, int class_count, int limit, float scale,
                                                  float threshold) {
  const Request* own = batch_own;
  const float* oriented = batch_oriented;
  const bool agnostic = own->agnostic_nms;
  const auto gaussian = [=](int score_index) { return gaussian_of(oriented + score_index / class_count * 5, scale); };
  drop_outweighed(survivors, keys, own->candidate_count, block_count, limit, [=](int candidate, int better) {
    const bool is_rival = agnostic || (candidate - better) % class_count == 0;
    return is_rival && probiou(gaussian(candidate), gaussian(better)) > threshold ? limit : 1;
  });
}

// A width of 0 is no limit.
__device__ inline Box clip(const Box& box, float width, float height) {
  if (width == 0.0f) return box;
  return {clamp(box.left, 0, width), clamp(box.top, 0, height), clamp(box.right, 0, width),
          clamp(box.bottom, 0, height)};
}

// In place of nms_find_candidates: write the key and the clipped box of each row that the export's NMS has kept. The
// key is zero if the user's class filter drops it or, without `multi_label`, a better row has the same box.
extern "C" __global__ void built_in_nms_candidates(Batched<Key> keys, Batched<Box> clipped_boxes,
                                                   Batched<Request> batch_request, Batched<const Request> batch_own,
                                                   Batched<const int> kept, Batched<const Box> boxes,
                                                   Batched<const float> scores, int class_count, float width,
                                                   float height) {
  Request* request = batch_request;
  const Request* own = batch_own;
  const int index = thread_index();
  if (index == 0) {
    request->candidate_count = kept[0];
    request->not_finite |= own->not_finite;
  }
  if (index >= kept[0]) return;
  const int score_index = kept[1 + index];
  const Box box = clip(boxes[score_index / class_count], width, height);
  clipped_boxes[score_index / class_count] = box;
  bool is_wanted = reinterpret_cast<const unsigned char*>(request + 1)[score_index % class_count];
  is_wanted &= width == 0.0f || area(box) != 0.0f;
  if (own->multi_label && !request->multi_label) {
    for (int better = 0; better < index; ++better) {
      const Box other = clip(boxes[kept[1 + better] / class_count], width, height);
      is_wanted &= other.left != box.left || other.top != box.top || other.right != box.right ||
                   other.bottom != box.bottom;
    }
  }
  keys[index] = is_wanted ? key_of(scores[score_index], score_index) : 0;
}
