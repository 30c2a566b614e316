// The kernels that store a formula. The compiler writes only the formula, as a lambda from an index to a value.

// A feature map in NHWC, from a formula that gives eight channels at once.
template <int CHANNELS, int HEIGHT, int WIDTH, typename T, typename Formula>
__device__ inline void map_groups(T* target, Formula formula) {
  constexpr int GROUPS = (CHANNELS + 7) / 8;
  const int index = thread_index();
  if (index >= GROUPS * HEIGHT * WIDTH) return;
  const int pixel = index / GROUPS;
  store8(target + index * 8, formula(index % GROUPS * 8, pixel / WIDTH, pixel % WIDTH));
}

// The same from a formula that gives one. Channels that only pad are zero, since convolutions read them.
template <int CHANNELS, int HEIGHT, int WIDTH, typename T, typename Formula>
__device__ inline void map_channels(T* target, Formula formula) {
  map_groups<CHANNELS, HEIGHT, WIDTH>(target, [=](int first, int y, int x) {
    float8 group;
    EACH_LANE if (first + lane < CHANNELS) group.lanes[lane] = formula(first + lane, y, x);
    return group;
  });
}

// Any tensor, in row-major order.
template <int COUNT, typename Formula>
__device__ inline void map_flat(float* target, Formula formula) {
  const int index = thread_index();
  if (index < COUNT) target[index] = formula(index);
}
