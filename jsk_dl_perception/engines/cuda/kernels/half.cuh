// FP16 as a storage format. Inline PTX spares cuda_fp16.h, which a board with only CUDA's libraries lacks.

struct half_t {
  unsigned short bits;
};

__device__ inline float to_float(half_t value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

__device__ inline void from_float(half_t& target, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(target.bits) : "f"(value));
}
