// Copy the rows that NMS has kept, out of the network's outputs and into pinned host memory or a mask head.
// Each kernel runs as one block. `kept` is what nms_suppress wrote.

// Gather the box, score and class id of each detection.
extern "C" __global__ void gather_detections(Batched<Result> batch_result, Batched<const Request> batch_request,
                                             Batched<const int> batch_kept, Batched<const Box> boxes,
                                             Batched<const float> scores, int class_count, int classes_per_box) {
  Result* result = batch_result;
  const Request* request = batch_request;
  const int* kept = batch_kept;
  const int count = kept[0];
  Detection* detections = reinterpret_cast<Detection*>(result + 1);
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const int score_index = kept[1 + index];
    const Box box = boxes[score_index / classes_per_box];
    detections[index] = {{box.left, box.top, box.right, box.bottom}, scores[score_index], score_index % class_count};
  }
  if (threadIdx.x == 0) *result = {count, request->not_finite};
}

// Gather one extra output of the head, which has `width` values for each box.
extern "C" __global__ void gather_extra(Batched<float> batch_target, Batched<const int> batch_kept,
                                        Batched<const float> values, int class_count, int width) {
  float* target = batch_target;
  const int* kept = batch_kept;
  for (int index = threadIdx.x; index < kept[0] * width; index += blockDim.x) {
    const int row = kept[1 + index / width] / class_count;
    target[index] = values[row * width + index % width];
  }
}

// Gather the boxes for a mask head, which always runs on `max_count`. Those that are not in use are empty.
extern "C" __global__ void gather_boxes(Batched<Box> batch_target, Batched<const int> batch_kept,
                                        Batched<const Box> boxes, int max_count, int classes_per_box) {
  Box* target = batch_target;
  const int* kept = batch_kept;
  for (int index = threadIdx.x; index < max_count; index += blockDim.x) {
    const Box box = index < kept[0] ? boxes[kept[1 + index] / classes_per_box] : Box{};
    // The frame fails anyway, but no kernel should take NaN for a position.
    target[index] = is_finite(box.left + box.top + box.right + box.bottom) ? box : Box{};
  }
}

// Gather the class ids that go with gather_boxes.
extern "C" __global__ void gather_class_ids(Batched<float> batch_target, Batched<const int> batch_kept, int max_count,
                                            int class_count) {
  float* target = batch_target;
  const int* kept = batch_kept;
  for (int index = threadIdx.x; index < max_count; index += blockDim.x) {
    target[index] = index < kept[0] ? kept[1 + index] % class_count : 0;
  }
}
