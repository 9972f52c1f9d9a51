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

// What a vector of Philox calls is given. `stream` holds the counter's last two words.
struct Calls {
  Words counter, stream, key;
};

RF_INLINE uint64_t packed(Stream stream) { return stream.when | uint64_t{stream.number} << 32; }

// Consecutive counters under one seed.
struct Run {
  Stream stream;
  uint64_t seed, first;

  RF_INLINE Calls at(int call) const {
    return {lane_numbers() + (first + call), Words{} + packed(stream), Words{} + seed};
  }
};

// Philox calls first, first + 1, ... of `source`, a vector of them in each chain.
template <int Chains, class Source>
RF_INLINE void encrypt(Words (&words)[Chains][4], const Source& source, int first) {
  Words keys[Chains][2];
  RF_UNROLL
  for (int chain = 0; chain < Chains; ++chain) {
    const Calls calls = source.at(first + chain * kQuads);
    words[chain][0] = calls.counter, words[chain][1] = calls.counter >> 32;
    words[chain][2] = calls.stream, words[chain][3] = calls.stream >> 32;
    keys[chain][0] = calls.key, keys[chain][1] = calls.key >> 32;
  }
  philox<Lanes<kQuads>>(words, keys);
}

template <int Chains, class T, class Source>
RF_INLINE void normal_batch(const Source& source, int quad, T* out) {
  constexpr int kPairs = 2 * kQuads;
  using Bits = Vector<uint32_t, kPairs>;
  Words words[Chains][4];
  encrypt(words, source, quad);
  RF_UNROLL
  for (int chain = 0; chain < Chains; ++chain) {
    const Words(&bits)[4] = words[chain];
    Vector<T, kPairs> first, second;
    BoxMuller<Lanes<kPairs>, T>::pair(Bits(joined(bits[0], bits[2])),
                                      Bits(joined(bits[1], bits[3])), first, second);
    constexpr auto lanes = std::make_integer_sequence<int, kPairs>();
    const int at = 4 * (quad + chain * kQuads);
    store<T, kPairs>(out, at, interleave<0>(first, second, lanes));
    store<T, kPairs>(out, at + kPairs, interleave<kQuads>(first, second, lanes));
  }
}

// Four normals for each of `quads` calls. It may make up to a batch more.
template <class T, class Source>
RF_INLINE void normals(const Source& source, int quads, T* out) {
  int quad = 0;
  for (; quads - quad > kQuads; quad += kBatch) normal_batch<kChains>(source, quad, out);
  if (quad < quads) normal_batch<1>(source, quad, out);
}

// The noise of many short rows, gathered so that the lanes of a vector run across them.
template <class T>
class NoiseQueue {
 public:
  // Returns where the row's elements will be in what `make` returns. All rows together may have
  // kTile elements.
  RF_INLINE int add(Stream stream, uint64_t seed, uint64_t first, int count) {
    const int place = 4 * quads_ + first % 4;
    for (uint64_t quad = first / 4; 4 * quad < first + count; ++quad, ++quads_) {
      counters_[quads_] = quad, streams_[quads_] = packed(stream), keys_[quads_] = seed;
    }
    return place;
  }

  const T* make() {
    for (int i = quads_; i < quads_ + kBatch; ++i) counters_[i] = streams_[i] = keys_[i] = 0;
    normals(*this, quads_, made_);
    return made_;
  }

  RF_INLINE Calls at(int call) const {
    return {load<uint64_t, kQuads>(counters_, call), load<uint64_t, kQuads>(streams_, call),
            load<uint64_t, kQuads>(keys_, call)};
  }

 private:
  alignas(64) uint64_t counters_[kTile + kBatch], streams_[kTile + kBatch], keys_[kTile + kBatch];
  alignas(64) T made_[4 * (kTile + kBatch)];
  int quads_ = 0;
};

template <class T>
class NoiseTile {
 public:
  RF_INLINE NoiseTile(Stream stream) : stream_(stream) {}

  // Elements first, first + 1, ... of one seed's noise.
  const T* of_seed(uint64_t seed, int64_t first, int count) {
    const int skipped = first % 4;
    normals(Run{stream_, seed, uint64_t(first / 4)}, (skipped + count + 3) / 4, values_);
    return values_ + skipped;
  }

  // Elements first, first + 1, ... of a batch whose rows each have a seed.
  const T* of_rows(const uint64_t* seeds, int64_t width, int64_t first, int count) {
    const int64_t column = first % width;
    seeds += first / width;
    if (column + count <= width) return of_seed(*seeds, column, count);

    NoiseQueue<T> queue;
    const int opening = width - column, place = queue.add(stream_, *seeds++, column, opening);
    for (int64_t i = opening; i < count; i += width) {
      queue.add(stream_, *seeds++, 0, least(width, count - i));
    }
    // Each row after the first begins a quad, which the next one's copy may partly overwrite.
    const T* made = queue.make();
    memcpy(values_, made + place, sizeof(T) * opening);
    made += (place + opening + 3) / 4 * 4;
    for (int64_t i = opening; i < count; i += width) {
      for (int j = 0; j < least(width, count - i); j += 4, made += 4) {
        store<T, 4>(values_, i + j, load<T, 4>(made, 0));
      }
    }
    return values_;
  }

 private:
  const Stream stream_;
  alignas(64) T values_[kTile + 4 * kBatch];
};

}  // namespace rfkern::RF_ISA
