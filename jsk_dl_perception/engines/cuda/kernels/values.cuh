// Loads, stores and arithmetic, alike for one value and for eight neighbouring channels. All arithmetic is FP32.

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(unsigned char value) { return value; }
__device__ inline void narrow(float& target, float value) { target = value; }

#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < 8; ++lane)

struct float8 {
  float lanes[8];
  __device__ float8(float value = 0.0f) { EACH_LANE lanes[lane] = value; }
};

// The alignment lets the compiler move a group in 16-byte accesses.
template <typename T>
struct alignas(16) Group {
  T lanes[8];
};

template <typename T>
__device__ inline float8 load8(const T* source) {
  const Group<T> group = *reinterpret_cast<const Group<T>*>(source);
  float8 result;
  EACH_LANE result.lanes[lane] = widen(group.lanes[lane]);
  return result;
}

template <typename T>
__device__ inline void store8(T* target, const float8& value) {
  Group<T> group;
  EACH_LANE narrow(group.lanes[lane], value.lanes[lane]);
  *reinterpret_cast<Group<T>*>(target) = group;
}

#define UNARY(name, expression)                       \
  __device__ inline float name(float a) { return expression; } \
  __device__ inline float8 name(float8 a) {           \
    EACH_LANE a.lanes[lane] = name(a.lanes[lane]);    \
    return a;                                         \
  }

#define BINARY(name, expression)                                   \
  __device__ inline float name(float a, float b) { return expression; } \
  __device__ inline float8 name(float8 a, float8 b) {              \
    EACH_LANE a.lanes[lane] = name(a.lanes[lane], b.lanes[lane]);  \
    return a;                                                      \
  }

BINARY(plus, a + b)
BINARY(minus, a - b)
BINARY(times, a * b)
BINARY(over, a / b)
// fmaxf and fminf drop a NaN, and a broken network would then look like an empty scene.
BINARY(greater, (a > b || a != a) ? a : b)
BINARY(lesser, (a < b || a != a) ? a : b)
BINARY(leaky, a < 0.0f ? a * b : a)
UNARY(exponential, expf(a))
UNARY(logarithm, logf(a))
UNARY(sigmoid, __fdividef(1.0f, 1.0f + __expf(-a)))
UNARY(softplus, a > 20.0f ? a : log1pf(expf(a)))
UNARY(hyperbolic_tangent, tanhf(a))
UNARY(root, sqrtf(a))
UNARY(round_down, floorf(a))
UNARY(sine, sinf(a))
UNARY(cosine, cosf(a))
UNARY(error_function, erff(a))
BINARY(power, powf(a, b))
// Truth is 1 and falsehood 0.
UNARY(is_nan, a != a)

__device__ inline float choose(float condition, float a, float b) { return condition ? a : b; }
__device__ inline float8 choose(float8 condition, float8 a, float8 b) {
  EACH_LANE a.lanes[lane] = choose(condition.lanes[lane], a.lanes[lane], b.lanes[lane]);
  return a;
}

// A buffer of each frame in a batch. A launch has one row of blocks for each frame. Constants have a step of 0.
template <typename T>
struct Frames {
  char* first;
  long long step;
  __device__ operator T*() const { return reinterpret_cast<T*>(first + blockIdx.y * step); }
};

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
