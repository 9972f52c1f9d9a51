// A tile of +1 and -1, with the interface of NoiseTile.
#pragma once

#include <type_traits>

#include "../common/probe.h"
#include "noise.h"

namespace rfkern::RF_ISA {

template <class T>
class SignTile {
 public:
  RF_INLINE SignTile(Stream stream) : stream_(stream) {}

  // The bits are made ahead, since a tile needs too few Philox calls to fill a vector.
  const T* of_seed(uint64_t seed, int64_t first, int count) {
    if (seed != seed_ || first < begin_ || first + count > end_) make_ahead(seed, first / 128);
    expand(ahead_, first - begin_, count, values_);
    return values_;
  }

  // `first` is the start of a row.
  const T* of_rows(const uint64_t* seeds, int64_t width, int64_t first, int count) {
    seeds += first / width;
    SignBlock blocks[kTile / 128 + 1] = {};
    for (int at = 0; at < count; at += width, ++seeds) {
      for (int i = 0; 128 * i < width; ++i) blocks[i] = sign_block(stream_, *seeds, i);
      expand(blocks, 0, width, values_ + at);
    }
    return values_;
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr int N = kLanes<T>;
  static_assert(128 * (kBatch - 1) >= kTile);

  RF_INLINE void make_ahead(uint64_t seed, int64_t block) {
    seed_ = seed, begin_ = 128 * block, end_ = 128 * (block + kBatch);
    Words words[kChains][4];
    encrypt(words, Run{packed(stream_), seed, uint64_t(block)}, 0);
    RF_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Words(&bits)[4] = words[chain];
      const Words low = joined(bits[0], bits[1]), high = joined(bits[2], bits[3]);
      constexpr auto lanes = std::make_integer_sequence<int, kQuads>();
      store<uint64_t, kQuads>(ahead_, 2 * chain * kQuads, interleave<0>(low, high, lanes));
      store<uint64_t, kQuads>(ahead_, (2 * chain + 1) * kQuads,
                              interleave<kQuads / 2>(low, high, lanes));
    }
  }

  // Writes whole runs of 16, and so reads and writes a little past `count`.
  static RF_INLINE void expand(const SignBlock* blocks, int first, int count, T* out) {
    Vector<Bits, N> masks;
    RF_UNROLL
    for (int lane = 0; lane < N; ++lane) masks[lane] = Bits{1} << (lane + first % 8);
    const Vector<T, N> one = T(1) - Vector<T, N>{};
    const char* bytes = reinterpret_cast<const char*>(blocks) + first / 8;
    for (int i = 0; i < count; i += 16, bytes += 2) {
      uint32_t bits;
      memcpy(&bits, bytes, sizeof bits);
      RF_UNROLL
      for (int j = 0; j < 16; j += N)
        store<T, N>(out, i + j, (masks << j & Bits{bits}) != 0 ? -one : one);
    }
  }

  const Stream stream_;
  uint64_t seed_ = 0;
  int64_t begin_ = 0, end_ = 0;
  alignas(64) SignBlock ahead_[kBatch + 1] = {};
  alignas(64) T values_[kTile + 16];
};

}  // namespace rfkern::RF_ISA
