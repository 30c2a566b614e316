// What changes from frame to frame. It lives in memory and not in arguments, so that one CUDA graph serves every
// frame size, encoding and threshold. compiler/results.py writes and reads these structs.

struct Request {
  const unsigned char* pixels;
  const float* prompt_embeddings;  // of an open-vocabulary model: `prompt_count` rows
  long long prompt_count;
  double scale_x, scale_y;  // source pixels for each canvas pixel
  double box_scale_x, box_scale_y;  // canvas pixels for each source pixel, by which results are mapped back
  int width, height, channels;
  int row_bytes;  // from one row to the next, which for a tile is as in its frame
  int channel_order[3];  // the source channel for each channel of the canvas
  // Where the resized frame lies on the canvas, and the value that fills the rest.
  int left, top, resized_width, resized_height, pad;
  float score_thresh, nms_thresh;
  int max_detections, multi_label, agnostic_nms;
  // The upload zeroes these two, and the NMS kernels write them.
  int candidate_count, not_finite;
  int mask_page;  // which page of the packed masks to write
  // The class filter follows: one byte for each class, which is 0 unless it is wanted.
};

struct Result {
  int count, not_finite;
  // `count` Detections follow.
};

struct Detection {
  float box[4];
  float score;
  int class_id;
};
