// A tile of Gaussian noise, made in the first-level cache just before the step reads it.
#pragma once

#include "../common/normal.h"
#include "vectors.h"

namespace rfkern::RF_ISA {

constexpr int kTile = 512;

// Each Philox word has a 64-bit lane, which is what the widening multiply reads and writes.
constexpr int kQuads = kLanes<uint64_t>;
constexpr int kChains = 4;
constexpr int kBatch = kChains * kQuads;
using Words = Vector<uint64_t, kQuads>;

RF_INLINE Words lane_numbers() {
  Words numbers{};
  RF_UNROLL
  for (int lane = 0; lane < kQuads; ++lane) numbers[lane] = lane;
  return numbers;
}

RF_INLINE Words joined(Words low, Words high) { return (low & 0xffffffff) | high << 32; }

// Philox calls first, first + 1, ..., a vector of them in each chain.
template <int Chains, class Counters, class Keys>
RF_INLINE void encrypt(Words (&words)[Chains][4], Stream stream, int first, Counters counters,
                       Keys keys) {
  Words key_words[Chains][2];
  RF_UNROLL
  for (int chain = 0; chain < Chains; ++chain) {
    const Words counter = counters(first + chain * kQuads), key = keys(first + chain * kQuads);
    words[chain][0] = counter, words[chain][1] = counter >> 32;
    words[chain][2] = Words{} + stream.when, words[chain][3] = Words{} + stream.number;
    key_words[chain][0] = key, key_words[chain][1] = key >> 32;
  }
  philox<Lanes<kQuads>>(words, key_words);
}

template <class T>
class NoiseTile {
 public:
  RF_INLINE NoiseTile(Stream stream) : stream_(stream) {}

  // Elements first, first + 1, ... of one seed's noise.
  const T* of_seed(uint64_t seed, int64_t first, int count) {
    const int skipped = first % 4;
    const auto counters = [&](int quad) { return lane_numbers() + uint64_t(first / 4 + quad); };
    generate((skipped + count + 3) / 4, values_, counters, [&](int) { return Words{} + seed; });
    return values_ + skipped;
  }

  // Elements first, first + 1, ... of a batch whose rows each have a seed. Lanes run across rows,
  // so that short rows fill them too.
  const T* of_rows(const uint64_t* seeds, int64_t width, int64_t first, int count) {
    const int64_t column = first % width;
    seeds += first / width;
    if (column + count <= width) return of_seed(*seeds, column, count);

    uint64_t keys[kTile + kBatch], counters[kTile + kBatch];
    int places[kTile];
    int quads = 0;
    for (int64_t i = 0, j = column; i < count; ++i) {
      if (i == 0 || j % 4 == 0) keys[quads] = *seeds, counters[quads++] = j / 4;
      places[i] = 4 * (quads - 1) + j % 4;
      if (++j == width) j = 0, ++seeds;
    }
    for (int i = quads; i < quads + kBatch; ++i) keys[i] = counters[i] = 0;

    alignas(64) T made[4 * (kTile + kBatch)];
    generate(
        quads, made, [&](int quad) { return load<uint64_t, kQuads>(counters, quad); },
        [&](int quad) { return load<uint64_t, kQuads>(keys, quad); });
    for (int i = 0; i < count; ++i) values_[i] = made[places[i]];
    return values_;
  }

 private:
  static constexpr int kPairs = 2 * kQuads;

  static RF_INLINE Vector<uint32_t, kPairs> pack(Words even, Words odd) {
    return Vector<uint32_t, kPairs>(joined(even, odd));
  }

  template <class Counters, class Keys>
  RF_INLINE void generate(int quads, T* out, Counters counters, Keys keys) const {
    int quad = 0;
    for (; quads - quad > kQuads; quad += kBatch) batch<kChains>(quad, out, counters, keys);
    if (quad < quads) batch<1>(quad, out, counters, keys);
  }

  template <int Chains, class Counters, class Keys>
  RF_INLINE void batch(int quad, T* out, Counters counters, Keys keys) const {
    Words words[Chains][4];
    encrypt(words, stream_, quad, counters, keys);
    RF_UNROLL
    for (int chain = 0; chain < Chains; ++chain) {
      const Words(&bits)[4] = words[chain];
      Vector<T, kPairs> first, second;
      BoxMuller<Lanes<kPairs>, T>::pair(pack(bits[0], bits[2]), pack(bits[1], bits[3]), first,
                                        second);
      constexpr auto lanes = std::make_integer_sequence<int, kPairs>();
      const int at = 4 * (quad + chain * kQuads);
      store<T, kPairs>(out, at, interleave<0>(first, second, lanes));
      store<T, kPairs>(out, at + kPairs, interleave<kQuads>(first, second, lanes));
    }
  }

  const Stream stream_;
  alignas(64) T values_[kTile + 4 * kBatch];
};

}  // namespace rfkern::RF_ISA
