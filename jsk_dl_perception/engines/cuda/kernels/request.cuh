// What changes from frame to frame. It lives in memory and not in arguments, so that one CUDA graph serves every
// frame size, encoding and threshold. request.py writes and reads these structs.

struct Request {
  const unsigned char* pixels;
  double step_x, step_y;  // source pixels for each canvas pixel
  int width, height, channels;
  int order[3];  // the source channel for each channel of the canvas
  int left, top, fitted_width, fitted_height, pad;
  float score_thresh, nms_thresh;
  int max_detections, multi_label;
  // The upload zeroes these two, and the kernels count in them.
  int candidates, not_finite;
  int reserved;
  // One byte a class follows: whether it is wanted.
};

struct Result {
  int count, not_finite;
  // `count` times a Detection follows.
};

struct Detection {
  float box[4];
  float score;
  int class_id;
};
