// Enough of CUDA to run the package's kernels on a CPU. A kernel with barriers runs each thread as a coroutine.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
using std::max;
using std::min;

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler;
static std::vector<ucontext_t> threads(1024);
static std::function<void()> body;
static unsigned finished;

inline void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
inline float __expf(float a) { return expf(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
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

// In place of tensor_cores.cuh, after the layouts in NVIDIA's PTX manual. A copy spoils its target at once, and
// fills it as late as it may.
struct Copy { void* target; const void* source; };
static std::vector<Copy> open_copies[128];
static std::deque<std::vector<Copy>> closed_copies[128];

inline void start_copy(void* target, const void* source, bool present) {
  memset(target, 0xff, 16);
  open_copies[threadIdx.x].push_back({target, present ? source : nullptr});
}

inline void close_copies() {
  closed_copies[threadIdx.x].push_back(open_copies[threadIdx.x]);
  open_copies[threadIdx.x].clear();
}

template <int UNFINISHED>
inline void await_copies() {
  for (auto& groups = closed_copies[threadIdx.x]; groups.size() > UNFINISHED; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      copy.source ? memcpy(copy.target, copy.source, 16) : memset(copy.target, 0, 16);
    }
  }
}

inline void load_square(unsigned (&square)[4], const void* row) {
  static const unsigned* rows[4][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  rows[warp][lane] = static_cast<const unsigned*>(row);
  __syncthreads();
  for (int part = 0; part < 4; ++part) square[part] = rows[warp][8 * part + lane / 4][lane % 4];
  __syncthreads();
}

inline void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned first, unsigned second) {
  static half_t a[4][16][16], b[4][8][16];
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int part = 0; part < 4; ++part) memcpy(&a[warp][row + part % 2 * 8][column + part / 2 * 8], &left[part], 4);
  memcpy(&b[warp][row][column], &first, 4);
  memcpy(&b[warp][row][column + 8], &second, 4);
  __syncthreads();
  for (int cell = 0; cell < 4; ++cell) {
    for (int k = 0; k < 16; ++k) {
      sums[cell] += widen(a[warp][row + cell / 2 * 8][k]) * widen(b[warp][column + cell % 2][k]);
    }
  }
  __syncthreads();
}

static void run_grid(unsigned frame, unsigned blocks, unsigned block, bool barriers, std::function<void()> kernel) {
  constexpr size_t STACK = 1 << 16;
  static std::vector<char> stacks(1024 * STACK);
  static std::vector<bool> done;
  blockDim.x = block, blockIdx.y = frame;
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

// Any argument of a kernel, from its bytes.
struct Argument {
  const void* bytes;
  size_t size;
  template <typename T> operator T() const {
    if (size != sizeof(T)) abort();
    return *static_cast<const T*>(bytes);
  }
};
