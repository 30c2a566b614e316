// Loads, stores and element-wise functions, each for one value and for a vector of eight neighbouring channels.
// All arithmetic is FP32.

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(unsigned char value) { return value; }
__device__ inline void from_float(float& target, float value) { target = value; }

// An unrolled loop of `index` from 0 to `count`.
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

struct float8 {
  float lanes[8];
  __device__ float8(float value = 0.0f) { UNROLLED(lane, 8) lanes[lane] = value; }
};

// Eight values as they lie in memory. The alignment lets the compiler move them in 16-byte accesses.
template <typename T>
struct alignas(16) Packed8 {
  T lanes[8];
};

template <typename T>
__device__ inline float8 load8(const T* source) {
  const Packed8<T> packed = *reinterpret_cast<const Packed8<T>*>(source);
  float8 result;
  UNROLLED(lane, 8) result.lanes[lane] = to_float(packed.lanes[lane]);
  return result;
}

template <typename T>
__device__ inline void store8(T* target, const float8& value) {
  Packed8<T> packed;
  UNROLLED(lane, 8) from_float(packed.lanes[lane], value.lanes[lane]);
  *reinterpret_cast<Packed8<T>*>(target) = packed;
}

#define UNARY(name, expression)                                \
  __device__ inline float name(float a) { return expression; } \
  __device__ inline float8 name(float8 a) {                    \
    UNROLLED(lane, 8) a.lanes[lane] = name(a.lanes[lane]);     \
    return a;                                                  \
  }

#define BINARY(name, expression)                                          \
  __device__ inline float name(float a, float b) { return expression; }   \
  __device__ inline float8 name(float8 a, float8 b) {                     \
    UNROLLED(lane, 8) a.lanes[lane] = name(a.lanes[lane], b.lanes[lane]); \
    return a;                                                             \
  }

// The functions that compiler/operators/ may call. Each has the name of its ONNX operator.
BINARY(Add, a + b)
BINARY(Sub, a - b)
BINARY(Mul, a * b)
BINARY(Div, a / b)
BINARY(Pow, powf(a, b))
// fmaxf and fminf drop a NaN, and a broken network would then look like an empty scene.
BINARY(Max, (a > b || a != a) ? a : b)
BINARY(Min, (a < b || a != a) ? a : b)
BINARY(LeakyRelu, a < 0.0f ? a * b : a)
UNARY(Abs, fabsf(a))
UNARY(Ceil, ceilf(a))
UNARY(Cos, cosf(a))
UNARY(Erf, erff(a))
UNARY(Exp, expf(a))
UNARY(Floor, floorf(a))
UNARY(Log, logf(a))
UNARY(Round, rintf(a))
UNARY(Sigmoid, __fdividef(1.0f, 1.0f + __expf(-a)))
UNARY(Sin, sinf(a))
UNARY(Softplus, a > 20.0f ? a : log1pf(expf(a)))
UNARY(Sqrt, sqrtf(a))
UNARY(Tanh, tanhf(a))
UNARY(Truncate, truncf(a))
// A boolean is a float too: 1 or 0.
UNARY(IsNaN, a != a)
BINARY(Equal, a == b)
BINARY(Less, a < b)
BINARY(LessOrEqual, a <= b)

__device__ inline float Where(float condition, float a, float b) { return condition ? a : b; }
__device__ inline float8 Where(float8 condition, float8 a, float8 b) {
  UNROLLED(lane, 8) a.lanes[lane] = Where(condition.lanes[lane], a.lanes[lane], b.lanes[lane]);
  return a;
}

// A buffer that has one copy for each frame of a batch. It converts to a pointer to the copy of this block's frame,
// which is blockIdx.y. All frames share a constant, whose stride is 0.
template <typename T>
struct Batched {
  char* first;
  long long stride;  // in bytes
  __device__ operator T*() const { return reinterpret_cast<T*>(first + blockIdx.y * stride); }
};

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
