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

// Fast NMS: copy the keys, with zero for each candidate that a better one overlaps or that has `limit` better ones.
// A warp takes one candidate at a time.
extern "C" __global__ void nms_suppress_gaussians(Batched<Key> survivors, Batched<const Request> batch_own,
                                                  Batched<const Key> keys, Batched<const float> batch_oriented,
                                                  int block_count, int class_count, int limit, float scale,
                                                  float threshold) {
  const Request* own = batch_own;
  const float* oriented = batch_oriented;
  const int count = own->candidate_count;
  const int lane = threadIdx.x % WARP_SIZE;
  for (int index = thread_index() / WARP_SIZE; index < count; index += block_count * blockDim.x / WARP_SIZE) {
    const Key key = keys[index];
    const int score_index = score_index_of(key);
    const Gaussian gaussian = gaussian_of(oriented + score_index / class_count * 5, scale);
    // One that overlaps counts as `limit` better ones.
    unsigned long long better = 0;
    for (int other = lane; other < count && better < limit; other += WARP_SIZE) {
      const Key other_key = keys[other];
      if (other_key <= key) continue;
      const int other_index = score_index_of(other_key);
      const bool is_rival = own->agnostic_nms || other_index % class_count == score_index % class_count;
      const float* other_box = oriented + other_index / class_count * 5;
      better += is_rival && probiou(gaussian, gaussian_of(other_box, scale)) > threshold ? limit : 1;
    }
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
      better += __shfl_xor_sync(0xffffffff, better, distance);
    }
    if (lane == 0) survivors[index] = better < limit ? key : 0;
  }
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
