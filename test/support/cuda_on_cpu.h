// Enough of CUDA to run the package's kernels on a CPU. A kernel with barriers runs each thread as a coroutine.
// Each test compiles this file again, so it includes none of the C++ library, whose headers take g++ seconds.
#include <setjmp.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

extern "C" {
float cosf(float), erff(float), expf(float), floorf(float), log1pf(float), logf(float), rintf(float), sinf(float);
float sqrtf(float), tanhf(float), fmaxf(float, float), fminf(float, float), powf(float, float);
float ceilf(float), fabsf(float), truncf(float);
double ceil(double), floor(double);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
void abort();
}

constexpr int MAX_THREADS = 1024;
static struct { unsigned x, y; } threadIdx, blockIdx, blockDim;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __expf(float a) { return expf(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline int atomicAdd(int* target, int amount) { return (*target += amount) - amount; }
inline void atomicXor(unsigned* target, unsigned bits) { *target ^= bits; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }

// Threads.

// Any argument of a kernel, from its bytes.
struct Argument {
  const void* bytes;
  size_t size;
  template <typename T>
  operator T() const {
    if (size != sizeof(T)) abort();
    return *static_cast<const T*>(bytes);
  }
};
typedef void (*Kernel)(const Argument*);

// makecontext gives a coroutine its stack. The switches use _longjmp, since swapcontext makes a system call each time.
static jmp_buf scheduler;
static jmp_buf threads[MAX_THREADS];
static bool has_returned[MAX_THREADS];
static Kernel current_kernel;
static const Argument* current_arguments;

__attribute__((noinline)) static void switch_coroutine(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void __syncthreads() { switch_coroutine(threads[threadIdx.x], scheduler); }

static void thread_main() {
  for (;;) {
    // Waits for the next block.
    __syncthreads();
    current_kernel(current_arguments);
    has_returned[threadIdx.x] = true;
  }
}

__attribute__((noinline)) static void start_thread() {
  constexpr size_t STACK_BYTES = 1 << 16;
  alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
  context.uc_link = nullptr;
  makecontext(&context, thread_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void run_block_with_barriers() {
  static unsigned started;
  for (; started < blockDim.x; ++started) {
    threadIdx.x = started;
    start_thread();
  }
  memset(has_returned, 0, sizeof has_returned);
  for (unsigned running = blockDim.x; running > 0;) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (has_returned[threadIdx.x]) continue;
      switch_coroutine(scheduler, threads[threadIdx.x]);
      running -= has_returned[threadIdx.x];
    }
  }
}

static void* shared_memory;

// Run one frame's row of blocks.
extern "C" void run_grid(Kernel kernel, const Argument* arguments, unsigned frame, unsigned blocks, unsigned block_size,
                         bool has_barriers, void* dynamic_shared) {
  shared_memory = dynamic_shared;
  current_kernel = kernel;
  current_arguments = arguments;
  blockDim.x = block_size;
  blockIdx.y = frame;
  // Blocks run backwards, since nothing may rely on their order.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    if (has_barriers) {
      run_block_with_barriers();
    } else {
      for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x) kernel(arguments);
    }
  }
}

inline unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, int distance) {
  static unsigned long long offered[MAX_THREADS];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

inline bool __syncthreads_or(bool value) {
  static bool any;
  any |= value;
  __syncthreads();
  value = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return value;
}

// In place of half.cuh, which is PTX.

struct half_t {
  _Float16 value;
};
inline float to_float(half_t a) { return a.value; }
inline void from_float(half_t& target, float value) { target.value = value; }

// In place of tensor_cores.cuh, after the layouts in NVIDIA's PTX manual.

inline void* dynamic_shared_memory() { return shared_memory; }

// An asynchronous copy fills its target with NaN at once, and with the source as late as it may.
struct Copy {
  void* target;
  const void* source;
  long group;
};

// One thread's unfinished copies, oldest first, in a ring.
struct CopyQueue {
  static constexpr int CAPACITY = 256;
  Copy copies[CAPACITY];
  long started, finished, committed_groups;
};
static CopyQueue copy_queues[256];

inline void cp_async(void* target, const void* source, bool is_valid) {
  CopyQueue& queue = copy_queues[threadIdx.x];
  if (queue.started - queue.finished == CopyQueue::CAPACITY) abort();
  memset(target, 0xff, 16);
  queue.copies[queue.started++ % CopyQueue::CAPACITY] = {target, is_valid ? source : nullptr, queue.committed_groups};
}

inline void cp_async_past_l1(void* target, const void* source, bool is_valid) { cp_async(target, source, is_valid); }

inline void cp_async_commit() { ++copy_queues[threadIdx.x].committed_groups; }

template <int PENDING>
inline void cp_async_wait() {
  for (CopyQueue& queue = copy_queues[threadIdx.x]; queue.finished < queue.started; ++queue.finished) {
    const Copy& copy = queue.copies[queue.finished % CopyQueue::CAPACITY];
    if (copy.group >= queue.committed_groups - PENDING) return;
    copy.source ? memcpy(copy.target, copy.source, 16) : memset(copy.target, 0, 16);
  }
}

inline void ldmatrix(unsigned (&fragment)[4], const void* row) {
  static const unsigned* rows[8][32];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  rows[warp][lane] = static_cast<const unsigned*>(row);
  __syncthreads();
  for (int quarter = 0; quarter < 4; ++quarter) fragment[quarter] = rows[warp][8 * quarter + lane / 4][lane % 4];
  __syncthreads();
}

inline unsigned pack_halves(float first, float second) {
  const _Float16 pair[2] = {static_cast<_Float16>(first), static_cast<_Float16>(second)};
  return __builtin_bit_cast(unsigned, pair);
}

inline void ldmatrix_transposed(unsigned (&fragment)[4], const void* row) {
  static const unsigned short* rows[MAX_THREADS];
  rows[threadIdx.x] = static_cast<const unsigned short*>(row);
  __syncthreads();
  const int lane = threadIdx.x % 32;
  for (int quarter = 0; quarter < 4; ++quarter) {
    const unsigned short** pair = &rows[threadIdx.x - lane + 8 * quarter + lane % 4 * 2];
    fragment[quarter] = pair[0][lane / 4] | static_cast<unsigned>(pair[1][lane / 4]) << 16;
  }
  __syncthreads();
}

inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static half_t left[8][16][16], right[8][8][16];
  const int warp = threadIdx.x / 32;
  const int row = threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2;
  for (int quarter = 0; quarter < 4; ++quarter) {
    memcpy(&left[warp][row + quarter % 2 * 8][column + quarter / 2 * 8], &a[quarter], 4);
  }
  memcpy(&right[warp][row][column], &b0, 4);
  memcpy(&right[warp][row][column + 8], &b1, 4);
  __syncthreads();
  for (int cell = 0; cell < 4; ++cell) {
    for (int k = 0; k < 16; ++k) {
      sums[cell] += to_float(left[warp][row + cell / 2 * 8][k]) * to_float(right[warp][column + cell % 2][k]);
    }
  }
  __syncthreads();
}

inline void show_copies_to_wgmma() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
inline void wgmma_wait() {}
inline float after_wgmma(float sum) { return sum; }

inline unsigned long long wgmma_descriptor(const void* start, unsigned group_bytes, bool is_swizzled) {
  const unsigned long long offset = static_cast<const char*>(start) - static_cast<const char*>(shared_memory);
  return offset / 16 | 1ull * group_bytes / 16 << 32 | 1ull * is_swizzled << 62;
}

template <int FRAGMENTS>
inline void wgmma(float (&sums)[FRAGMENTS][2][4], const unsigned (&a)[4], unsigned long long descriptor) {
  const int row = threadIdx.x % 32 / 4;
  for (int group = 0; group < 2 * FRAGMENTS; ++group) {
    const unsigned start = 16 * (descriptor & 0x3fff) + 16 * (descriptor >> 32 & 0x3fff) * group;
    unsigned b[2];
    for (int chunk = 0; chunk < 2; ++chunk) {
      const unsigned in_row = start + 128 * row + 16 * chunk;
      const unsigned offset = descriptor >> 62 ? in_row ^ (in_row >> 7 & 7) << 4 : start + 128 * chunk + 16 * row;
      memcpy(&b[chunk], static_cast<const char*>(shared_memory) + offset + threadIdx.x % 4 * 4, 4);
    }
    mma(sums[group / 2][group % 2], a, b[0], b[1]);
  }
}
