// An R-CNN's choice of proposals: top-k as in top_k.cu, and NMS on a matrix of bits. graph/regions.py
// defines the result. No kernel depends on the order in which its threads run.

struct Proposal {
  Region box;
  float score;
};

// compiler/operators/proposals.py has the same numbers.
constexpr int SUPPRESSED_AT_ONCE = 512;
constexpr int WORD_BITS = 32;

// Write each candidate's key, in sorted runs. A block of SORTED_RUN / 2 threads makes one run.
// A candidate that is NaN or has overflowed gets an infinite score, with which it stays first to the end.
extern "C" __global__ void proposals_sort(Batched<RankKey> runs, Batched<const Region> boxes,
                                          Batched<const float> scores, Batched<const float> min_size, int count,
                                          int min_size_first, float min_score) {
  __shared__ RankKey keys[SORTED_RUN];
  const int first = blockIdx.x * SORTED_RUN;
  for (int place = threadIdx.x; place < SORTED_RUN; place += blockDim.x) {
    const int index = first + place;
    RankKey key = 0;
    if (index < count) {
      const Region box = boxes[index];
      const float score = scores[index];
      const bool is_sound = score < infinity() && fabsf(box.left + box.top + box.right + box.bottom) < infinity();
      const bool is_small = fminf(box.right - box.left, box.bottom - box.top) < min_size[0];
      if (!is_sound) {
        key = rank_key(infinity(), index, true);
      } else if (!(is_small && min_size_first)) {
        key = rank_key(score, index, !is_small && score >= min_score);
      }
    }
    keys[place] = key;
  }
  sort_run(keys, &runs[first]);
}

// Write which of the better candidates each one overlaps: bit b of `overlaps[word * count + candidate]` stands for
// candidate `word * WORD_BITS + b`. One thread takes one word. Those that hold no better candidate are not written.
extern "C" __global__ void proposals_compare(Batched<unsigned> overlaps, Batched<const RankKey> batch_keys,
                                             Batched<const Region> batch_boxes, int count, float threshold) {
  const RankKey* __restrict__ keys = batch_keys;
  const Region* __restrict__ boxes = batch_boxes;
  const int candidate = thread_index() % count;
  const int first = thread_index() / count * WORD_BITS;
  if (first >= candidate || !is_eligible(keys[candidate])) return;
  const Region box = boxes[ranked_index(keys[candidate])];
  unsigned bits = 0;
  _Pragma("unroll 8") for (int bit = 0; bit < WORD_BITS; ++bit) {
    // Padding comes last, so all that is better than this candidate has a box.
    const Region other = boxes[ranked_index(keys[min(first + bit, candidate)])];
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
                       Batched<const RankKey> keys, Batched<const Region> boxes, int count, int limit) {
  constexpr int WORDS = SUPPRESSED_AT_ONCE / WORD_BITS;
  __shared__ unsigned round_bits[WORDS];
  const int own_word = threadIdx.x / WORD_BITS;
  const unsigned own_bit = 1u << threadIdx.x % WORD_BITS;
  int kept_count = 0;
  for (int first = 0; first < count && kept_count < limit; first += SUPPRESSED_AT_ONCE) {
    const int candidate = first + threadIdx.x;
    const int first_word = first / WORD_BITS;
    const RankKey key = candidate < count ? keys[candidate] : 0;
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
    if (is_kept && place < limit) kept[place] = {boxes[ranked_index(key)], ranked_score(key)};
    if (threadIdx.x < WORDS) kept_bits[first_word + threadIdx.x] = round_bits[threadIdx.x];
    __syncthreads();
  }
  for (int place = kept_count + threadIdx.x; place < limit; place += blockDim.x) kept[place] = {{}, -infinity()};
}

// Write the box of each key, and as its score 1, or 0 for padding, or NaN throughout if any candidate was not sound.
extern "C" __global__ void proposals_gather(Batched<Proposal> proposals, Batched<const RankKey> keys,
                                            Batched<const Region> boxes, int count) {
  const int place = thread_index();
  if (place >= count) return;
  Proposal proposal = {};
  if (ranked_score(keys[0]) == infinity()) {
    proposal.score = __uint_as_float(0x7fc00000u);
  } else if (is_eligible(keys[place])) {
    proposal = {boxes[ranked_index(keys[place])], 1.0f};
  }
  proposals[place] = proposal;
}
