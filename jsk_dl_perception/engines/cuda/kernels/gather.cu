// Copies the rows that NMS has kept, out of the network's outputs and into pinned host memory. Each runs as one block.

// The box, score and class of each detection.
extern "C" __global__ void gather_detections(Frames<Result> results, Frames<const Request> requests,
                                             Frames<const int> all_kept, Frames<const Box> boxes,
                                             Frames<const float> scores, int classes) {
  Result* result = results;
  const Request* request = requests;
  const int* kept = all_kept;
  const int count = kept[0];
  Detection* detections = reinterpret_cast<Detection*>(result + 1);
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const int place = kept[1 + index];
    const Box box = boxes[place / classes];
    detections[index] = {{box.left, box.top, box.right, box.bottom}, scores[place], place % classes};
  }
  if (threadIdx.x == 0) *result = {count, request->not_finite};
}

// One extra output of the head, which has `width` values for each box.
extern "C" __global__ void gather_extra(Frames<float> targets, Frames<const int> all_kept, Frames<const float> values,
                                        int classes, int width) {
  float* target = targets;
  const int* kept = all_kept;
  for (int index = threadIdx.x; index < kept[0] * width; index += blockDim.x) {
    target[index] = values[kept[1 + index / width] / classes * width + index % width];
  }
}
