// An R-CNN's choice of proposals: top-k by sorting and merging, and NMS on a matrix of bits. graph/regions.py defines
// the result. No kernel depends on the order in which its threads run.

// From the top: a candidate's score, its inverted index, and a bit that says whether NMS may keep it.
// Larger is better, and zero is padding.
typedef unsigned long long ProposalKey;

struct Proposal {
  Region box;
  float score;
};

// compiler/operators/proposals.py has the same numbers.
constexpr int SORTED_RUN = 1024;
constexpr int MERGED_RUNS = 8;
constexpr int SUPPRESSED_AT_ONCE = 512;
constexpr int WORD_BITS = 32;
constexpr unsigned SIGN_BIT = 1u << 31;

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline ProposalKey proposal_key(float score, int index, bool is_eligible) {
  // Negative floats' bits run backwards, and the two zeros are equal.
  const unsigned bits = score == 0.0f ? 0 : __float_as_uint(score);
  const ProposalKey ordered = bits & SIGN_BIT ? ~bits : bits | SIGN_BIT;
  return ordered << 32 | ~static_cast<unsigned>(index) << 1 | is_eligible;
}
__device__ inline bool is_eligible(ProposalKey key) { return key & 1; }
__device__ inline int proposal_index(ProposalKey key) { return ~static_cast<unsigned>(key) >> 1; }
__device__ inline float proposal_score(ProposalKey key) {
  const unsigned ordered = key >> 32;
  return __uint_as_float(ordered & SIGN_BIT ? ordered ^ SIGN_BIT : ~ordered);
}

// Write each candidate's key, in sorted runs. A block of SORTED_RUN / 2 threads makes one run, by a bitonic sort.
// A candidate that is NaN or has overflowed gets an infinite score, with which it stays first to the end.
extern "C" __global__ void proposals_sort(Batched<ProposalKey> runs, Batched<const Region> boxes,
                                          Batched<const float> scores, Batched<const float> min_size, int count,
                                          int min_size_first, float min_score) {
  __shared__ ProposalKey keys[SORTED_RUN];
  const int first = blockIdx.x * SORTED_RUN;
  for (int place = threadIdx.x; place < SORTED_RUN; place += blockDim.x) {
    const int index = first + place;
    ProposalKey key = 0;
    if (index < count) {
      const Region box = boxes[index];
      const float score = scores[index];
      const bool is_sound = score < infinity() && fabsf(box.left + box.top + box.right + box.bottom) < infinity();
      const bool is_small = fminf(box.right - box.left, box.bottom - box.top) < min_size[0];
      if (!is_sound) {
        key = proposal_key(infinity(), index, true);
      } else if (!(is_small && min_size_first)) {
        key = proposal_key(score, index, !is_small && score >= min_score);
      }
    }
    keys[place] = key;
  }
  for (int length = 2; length <= SORTED_RUN; length *= 2) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
      __syncthreads();
      const int near = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      const ProposalKey near_key = keys[near];
      const ProposalKey far_key = keys[near + distance];
      if ((near_key < far_key) == ((near & length) == 0)) {
        keys[near] = far_key;
        keys[near + distance] = near_key;
      }
    }
  }
  __syncthreads();
  for (int place = threadIdx.x; place < SORTED_RUN; place += blockDim.x) runs[first + place] = keys[place];
}

// Merge each MERGED_RUNS runs into one, cut to `merged_length`. Runs that the last group lacks count as padding.
// One thread takes one key, whose place is the number of better ones, which it finds by binary search.
extern "C" __global__ void proposals_merge(Batched<ProposalKey> merged, Batched<const ProposalKey> batch_runs,
                                           int run_count, int run_length, int merged_length) {
  const int own_run = thread_index() / run_length;
  const int own_place = thread_index() % run_length;
  const int group = own_run / MERGED_RUNS;
  const int first_run = group * MERGED_RUNS;
  if (first_run >= run_count || own_place >= merged_length) return;
  if (own_run >= run_count) {
    const int place = (own_run - first_run) * run_length + own_place;
    if (place < merged_length) merged[group * merged_length + place] = 0;
    return;
  }
  const ProposalKey* __restrict__ runs = batch_runs;
  const ProposalKey key = runs[thread_index()];
  // The searches go in step, so that their loads overlap.
  int better[MERGED_RUNS] = {};
  int step = 1;
  while (2 * step <= run_length) step *= 2;
  for (; step > 0; step /= 2) {
    UNROLLED(other, MERGED_RUNS) {
      const int run = first_run + other;
      const int probe = better[other] + step;
      const ProposalKey found = runs[min(run, run_count - 1) * run_length + min(probe, run_length) - 1];
      // Only padding has equal keys. That of an earlier run goes first.
      const bool is_better = found > key || (found == key && run < own_run);
      if (is_better && probe <= run_length && run < run_count) better[other] = probe;
    }
  }
  int place = own_place;
  UNROLLED(other, MERGED_RUNS) place += first_run + other == own_run ? 0 : better[other];
  if (place < merged_length) merged[group * merged_length + place] = key;
}

// Write which of the better candidates each one overlaps: bit b of `overlaps[word * count + candidate]` stands for
// candidate `word * WORD_BITS + b`. One thread takes one word. Those that hold no better candidate are not written.
extern "C" __global__ void proposals_compare(Batched<unsigned> overlaps, Batched<const ProposalKey> batch_keys,
                                             Batched<const Region> batch_boxes, int count, float threshold) {
  const ProposalKey* __restrict__ keys = batch_keys;
  const Region* __restrict__ boxes = batch_boxes;
  const int candidate = thread_index() % count;
  const int first = thread_index() / count * WORD_BITS;
  if (first >= candidate || !is_eligible(keys[candidate])) return;
  const Region box = boxes[proposal_index(keys[candidate])];
  unsigned bits = 0;
  _Pragma("unroll 8") for (int bit = 0; bit < WORD_BITS; ++bit) {
    // Padding comes last, so all that is better than this candidate has a box.
    const Region other = boxes[proposal_index(keys[min(first + bit, candidate)])];
    const float common = fmaxf(fminf(box.right, other.right) - fmaxf(box.left, other.left), 0.0f) *
                         fmaxf(fminf(box.bottom, other.bottom) - fmaxf(box.top, other.top), 0.0f);
    const bool overlap = common > 0.0f && common / (box.area() + other.area() - common) > threshold;
    bits |= static_cast<unsigned>(overlap && first + bit < candidate) << bit;
  }
  overlaps[thread_index()] = bits;
}

// Write the first `limit` candidates that greedy NMS keeps, padded with scores of minus infinity.
// One block settles SUPPRESSED_AT_ONCE candidates at a time. In each round, every thread keeps its candidate unless a
// kept one overlaps it. When a round changes nothing, the result is the greedy one. That takes as many rounds as the
// longest chain of overlaps has boxes. `kept_bits` is scratch memory, of one bit for each candidate.
extern "C" __global__ void __launch_bounds__(512)
    proposals_suppress(Batched<Proposal> kept, Batched<unsigned> kept_bits, Batched<const unsigned> overlaps,
                       Batched<const ProposalKey> keys, Batched<const Region> boxes, int count, int limit) {
  constexpr int WORDS = SUPPRESSED_AT_ONCE / WORD_BITS;
  __shared__ unsigned round_bits[WORDS];
  const int own_word = threadIdx.x / WORD_BITS;
  const unsigned own_bit = 1u << threadIdx.x % WORD_BITS;
  int kept_count = 0;
  for (int first = 0; first < count && kept_count < limit; first += SUPPRESSED_AT_ONCE) {
    const int candidate = first + threadIdx.x;
    const int first_word = first / WORD_BITS;
    const ProposalKey key = candidate < count ? keys[candidate] : 0;
    unsigned settled_overlaps = 0;
    unsigned open_overlaps[WORDS] = {};
    if (is_eligible(key)) {
      for (int word = 0; word < first_word; ++word) {
        settled_overlaps |= overlaps[word * count + candidate] & kept_bits[word];
      }
      UNROLLED(word, WORDS) {
        if (word * WORD_BITS < threadIdx.x) open_overlaps[word] = overlaps[(first_word + word) * count + candidate];
      }
    }
    if (threadIdx.x < WORDS) round_bits[threadIdx.x] = 0;

    bool is_kept = false;
    for (bool has_changed = true; __syncthreads_or(has_changed);) {
      unsigned kept_overlaps = settled_overlaps;
      UNROLLED(word, WORDS) kept_overlaps |= open_overlaps[word] & round_bits[word];
      has_changed = is_kept != (is_eligible(key) && !kept_overlaps);
      is_kept ^= has_changed;
      __syncthreads();
      if (has_changed) atomicXor(&round_bits[own_word], own_bit);
    }

    int place = kept_count + __popc(round_bits[own_word] & (own_bit - 1));
    UNROLLED(word, WORDS) {
      place += word < own_word ? __popc(round_bits[word]) : 0;
      kept_count += __popc(round_bits[word]);
    }
    if (is_kept && place < limit) kept[place] = {boxes[proposal_index(key)], proposal_score(key)};
    if (threadIdx.x < WORDS) kept_bits[first_word + threadIdx.x] = round_bits[threadIdx.x];
    __syncthreads();
  }
  for (int place = kept_count + threadIdx.x; place < limit; place += blockDim.x) kept[place] = {{}, -infinity()};
}

// Write the box of each key, and as its score 1, or 0 for padding, or NaN throughout if any candidate was not sound.
extern "C" __global__ void proposals_gather(Batched<Proposal> proposals, Batched<const ProposalKey> keys,
                                            Batched<const Region> boxes, int count) {
  const int place = thread_index();
  if (place >= count) return;
  Proposal proposal = {};
  if (proposal_score(keys[0]) == infinity()) {
    proposal.score = __uint_as_float(0x7fc00000u);
  } else if (is_eligible(keys[place])) {
    proposal = {boxes[proposal_index(keys[place])], 1.0f};
  }
  proposals[place] = proposal;
}
