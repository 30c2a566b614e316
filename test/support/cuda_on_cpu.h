// Enough of CUDA to run the package's kernels on a CPU. A kernel with barriers runs each thread as a coroutine.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
using std::max;
using std::min;

static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler;
static std::vector<ucontext_t> threads(1024);
static std::function<void()> body;
static unsigned finished;

inline void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
inline float __expf(float a) { return expf(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline int atomicAdd(int* target, int amount) { return (*target += amount) - amount; }
inline unsigned __float_as_uint(float a) { unsigned b; memcpy(&b, &a, 4); return b; }
inline float __uint_as_float(unsigned a) { float b; memcpy(&b, &a, 4); return b; }

inline unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, int distance) {
  static unsigned long long offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

// In place of half.cuh, which is PTX.
struct half_t { _Float16 value; };
inline float widen(half_t a) { return a.value; }
inline void narrow(half_t& target, float value) { target.value = value; }

static void run_grid(unsigned blocks, unsigned block, bool barriers, std::function<void()> kernel) {
  constexpr size_t STACK = 1 << 16;
  static std::vector<char> stacks(1024 * STACK);
  static std::vector<bool> done;
  blockDim.x = block;
  body = kernel;
  // Blocks run backwards, since nothing may rely on their order.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    if (!barriers) {
      for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) kernel();
      continue;
    }
    done.assign(block, false);
    for (unsigned index = 0; index < block; ++index) {
      getcontext(&threads[index]);
      threads[index].uc_stack = {&stacks[index * STACK], 0, STACK};
      threads[index].uc_link = &scheduler;
      makecontext(&threads[index], [] { body(); done[threadIdx.x] = true; ++finished; }, 0);
    }
    for (finished = 0; finished < block;) {
      for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) {
        if (!done[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
      }
    }
  }
}

// Any argument of a kernel, from eight bytes.
struct Argument {
  long long bits;
  template <typename T> operator T*() const { return reinterpret_cast<T*>(bits); }
  operator int() const { return bits; }
  operator float() const { return __uint_as_float(bits); }
};
