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
  uint64_t stream, seed, first;

  RF_INLINE Calls at(int call) const {
    return {lane_numbers() + (first + call), Words{} + stream, Words{} + seed};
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

// Where a row's noise begins.
struct Draw {
  uint64_t stream, seed, first;
};

// The Philox calls of many short rows, gathered so that the lanes of a vector run across them.
struct Queue {
  // A call serves at least one element of a tile.
  alignas(64) uint64_t counters[kTile + kBatch], streams[kTile + kBatch], keys[kTile + kBatch];

  // Two calls at a time: the next row overwrites one that is too many.
  RF_INLINE void put(int place, const Draw& draw, int calls) {
    using Pair = Vector<uint64_t, 2>;
    int call = 0;
    do {
      store<uint64_t, 2>(counters, place + call, Pair{0, 1} + (draw.first / 4 + call));
      store<uint64_t, 2>(streams, place + call, Pair{} + draw.stream);
      store<uint64_t, 2>(keys, place + call, Pair{} + draw.seed);
    } while ((call += 2) < calls);
  }

  RF_INLINE Calls at(int call) const {
    return {load<uint64_t, kQuads>(counters, call), load<uint64_t, kQuads>(streams, call),
            load<uint64_t, kQuads>(keys, call)};
  }
};

template <class T>
class NoiseTile {
 public:
  RF_INLINE NoiseTile(Stream stream) : stream_(packed(stream)) {}

  // Elements first, first + 1, ... of one seed's noise.
  const T* of_seed(uint64_t seed, uint64_t first, int count) {
    return of_draw({stream_, seed, first}, count);
  }

  // Elements first, first + 1, ... of a batch whose rows each have a seed.
  const T* of_rows(const uint64_t* seeds, int64_t width, int64_t first, int count) {
    const auto draw_of = [=, stream = stream_](int64_t row) { return Draw{stream, seeds[row], 0}; };
    return of_draws(draw_of, width, first, count);
  }

  // The same, for rows that each have a draw.
  template <class DrawOf>
  const T* of_draws(const DrawOf draw_of, int64_t width, int64_t first, int count) {
    const int64_t row = first / width, column = first % width;
    Draw draw = draw_of(row);
    draw.first += column;
    if (column + count <= width) return of_draw(draw, count);

    // The first and the last row may be only partly in the tile.
    const int opening = width - column, rows = (column + count + width - 1) / width;
    const int closing = count - opening - (rows - 2) * width;
    Queue queue;
    int places[kTile], calls = 0;
    const auto add = [&](int k, const Draw& own, int length) __attribute__((always_inline)) {
      const int skipped = own.first % 4, needed = (skipped + length + 3) >> 2;
      queue.put(calls, own, needed);
      places[k] = 4 * calls + skipped, calls += needed;
    };
    add(0, draw, opening);
    for (int k = 1; k < rows - 1; ++k) add(k, draw_of(row + k), width);
    add(rows - 1, draw_of(row + rows - 1), closing);
    queue.put(calls, {}, kBatch);

    alignas(64) T made[4 * (kTile + kBatch)];
    normals(queue, calls, made);
    memcpy(values_, made + places[0], sizeof(T) * opening);
    T* to = values_ + opening;
    for (int k = 1; k < rows - 1; ++k, to += width) {
      // More than the row, where that is quicker: the next one overwrites it.
      width <= 4    ? memcpy(to, made + places[k], sizeof(T) * 4)
      : width <= 16 ? memcpy(to, made + places[k], sizeof(T) * 16)
                    : memcpy(to, made + places[k], sizeof(T) * width);
    }
    memcpy(to, made + places[rows - 1], sizeof(T) * closing);
    return values_;
  }

 private:
  const T* of_draw(const Draw& draw, int count) {
    const int skipped = draw.first % 4;
    normals(Run{draw.stream, draw.seed, draw.first / 4}, (skipped + count + 3) / 4, values_);
    return values_ + skipped;
  }

  const uint64_t stream_;
  alignas(64) T values_[kTile + 4 * kBatch];
};

}  // namespace rfkern::RF_ISA
