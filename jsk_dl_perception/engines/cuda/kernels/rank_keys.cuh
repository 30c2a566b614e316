// The keys by which top_k.cu and proposals.cu rank candidates.

// From the top: a candidate's score, its inverted index, and a bit that says whether NMS may keep it.
// Larger is better, so the first of equal scores wins, and zero is padding.
typedef unsigned long long RankKey;

constexpr unsigned SIGN_BIT = 1u << 31;

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline RankKey rank_key(float score, int index, bool is_eligible) {
  // Negative floats' bits run backwards, and the two zeros are equal.
  const unsigned bits = score == 0.0f ? 0 : __float_as_uint(score);
  const RankKey ordered = bits & SIGN_BIT ? ~bits : bits | SIGN_BIT;
  return ordered << 32 | ~static_cast<unsigned>(index) << 1 | is_eligible;
}
__device__ inline bool is_eligible(RankKey key) { return key & 1; }
__device__ inline int ranked_index(RankKey key) { return ~static_cast<unsigned>(key) >> 1; }
__device__ inline float ranked_score(RankKey key) {
  const unsigned ordered = key >> 32;
  return __uint_as_float(ordered & SIGN_BIT ? ordered ^ SIGN_BIT : ~ordered);
}
