// The bodies of the generated kernels, which store a tensor. The compiler generates only `expression`, a lambda from
// an index to a value.

// Store an NHWC feature map, from an expression that gives eight channels at once.
template <int CHANNELS, int HEIGHT, int WIDTH, typename T, typename Expression>
__device__ inline void store_nhwc_vectorized(T* target, Expression expression) {
  constexpr int VECTORS = (CHANNELS + 7) / 8;
  const int index = thread_index();
  if (index >= VECTORS * HEIGHT * WIDTH) return;
  const int pixel = index / VECTORS;
  store8(target + index * 8, expression(index % VECTORS * 8, pixel / WIDTH, pixel % WIDTH));
}

// The same, from an expression that gives one channel. The padding channels are zero, since convolutions read them.
template <int CHANNELS, int HEIGHT, int WIDTH, typename T, typename Expression>
__device__ inline void store_nhwc(T* target, Expression expression) {
  store_nhwc_vectorized<CHANNELS, HEIGHT, WIDTH>(target, [=](int first_channel, int y, int x) {
    float8 vector;
    UNROLLED(lane, 8) {
      if (first_channel + lane < CHANNELS) vector.lanes[lane] = expression(first_channel + lane, y, x);
    }
    return vector;
  });
}

// Store any tensor in row-major order.
template <int COUNT, typename T, typename Expression>
__device__ inline void store_row_major(T* target, Expression expression) {
  const int index = thread_index();
  if (index < COUNT) from_float(target[index], expression(index));
}
