// One thread of the CUDA probe kernel, as plain C++. A team of neighbouring threads takes one piece
// of one row, a quad each at a time. Its first thread then adds up their sums, in order.
#pragma once

#include "../common/probe.h"
#include "thread.h"

namespace rfkern::cuda {

template <class T>
RF_INLINE Quad<T> sign_elements(Stream stream, uint64_t seed, uint64_t element, int count) {
  const int skipped = element % 128;
  const SignBlock block = sign_block(stream, seed, element / 128);
  uint32_t bits = (skipped < 64 ? block.low : block.high) >> skipped % 64;
  if (skipped % 64 + count > 64) {
    const uint64_t next =
        skipped < 64 ? block.high : sign_block(stream, seed, element / 128 + 1).low;
    bits |= uint32_t(next) << (64 - skipped % 64);
  }
  Quad<T> signs;
  RF_UNROLL
  for (int i = 0; i < 4; ++i) signs.values[i] = bits >> i & 1 ? T(-1) : T(1);
  return signs;
}

template <class Real, bool Gaussian, bool Dot, bool Whole>
struct ProbeVariant {
  using T = Real;
  static constexpr bool kDot = Dot;
  // Loads that a thread issues before it makes any probe.
  static constexpr int kDepth = Dot && Whole ? 4 : 1;

  // The logarithm of the team's size, which is at most a block and leaves a thread 4 quads or more.
  static int team_bits(const ProbeLaunch& launch) {
    int bits = 0;
    while (1 << bits < kThreads && launch.width >= 32 << bits) ++bits;
    return bits;
  }

  static int64_t blocks(const ProbeLaunch& launch) {
    return ((tasks(launch) << team_bits(launch)) + kThreads - 1) / kThreads;
  }

  // Returns the thread's share of its team's sum.
  static RF_INLINE T run(const ProbeLaunch& launch, int team_bits, int64_t block, int thread) {
    const int64_t task = (block * kThreads + thread) >> team_bits;
    if (task >= tasks(launch)) return 0;
    const int64_t line = quotient(task, launch.pieces()), probe = quotient(line, launch.rows);
    const int64_t row = line - probe * launch.rows,
                  begin = (task - line * launch.pieces()) * kPiece;
    const int64_t start = line * launch.width + begin, offset = launch.offset_of(row) + begin;
    const int size = least(kPiece, launch.width - begin), stride = 4 << team_bits;
    const Stream stream = launch.stream_of(probe);
    const uint64_t seed = launch.seed_of(row);

    T sum = 0;
    for (int next = 4 * thread & (stride - 1); next < size; next += kDepth * stride) {
      Quad<T> loaded[kDepth] = {};
      RF_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        const int at = next + k * stride;
        if (Dot && at < size)
          loaded[k] = access(size - at).load(launch.values, start + at, launch.type);
      }
      RF_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        const int at = next + k * stride;
        if (at >= size) continue;
        const auto memory = access(size - at);
        const Quad<T> made = probe_at(stream, seed, offset + at, memory.count);
        if constexpr (Dot) {
          const Quad<T> values = memory.unpack(loaded[k], launch.type);
          RF_UNROLL
          for (int i = 0; i < 4; ++i) sum += made.values[i] * values.values[i];
        } else {
          memory.store(launch.values, start + at, launch.type, made);
        }
      }
    }
    return sum;
  }

  // `shares` holds what `run` returned in each thread of the block.
  static RF_INLINE void gather(const ProbeLaunch& launch, int team_bits, int64_t block, int thread,
                               const T* shares) {
    const int64_t task = (block * kThreads + thread) >> team_bits;
    const int team = 1 << team_bits;
    if (thread % team != 0 || task >= tasks(launch)) return;
    T sum = 0;
    for (int member = 0; member < team; ++member) sum += shares[thread + member];
    static_cast<T*>(launch.sums)[task] += sum;
  }

 private:
  static RF_INLINE int64_t tasks(const ProbeLaunch& launch) {
    return launch.count * launch.rows * launch.pieces();
  }

  static RF_INLINE auto access([[maybe_unused]] int left) {
    if constexpr (Whole) {
      return WideAccess<T>{};
    } else {
      return NarrowAccess<T>{least(left, 4)};
    }
  }

  static RF_INLINE Quad<T> probe_at(Stream stream, uint64_t seed, uint64_t element, int count) {
    if (Whole) element &= ~uint64_t{3};  // It is so already. The compiler then drops a Philox call.
    if constexpr (Gaussian) {
      return normal_elements<T>(stream, seed, element, count);
    } else {
      return sign_elements<T>(stream, seed, element, count);
    }
  }
};

template <class T, bool Gaussian, bool Dot, class Grid>
void dispatch_probe_access(const ProbeLaunch& launch, Grid& grid) {
  launch.width % 4 == 0 && uintptr_t(launch.values) % 16 == 0
      ? grid.template run<ProbeVariant<T, Gaussian, Dot, true>>(launch)
      : grid.template run<ProbeVariant<T, Gaussian, Dot, false>>(launch);
}

template <class T, bool Gaussian, class Grid>
void dispatch_probe_job(const ProbeLaunch& launch, Grid& grid) {
  launch.sums ? dispatch_probe_access<T, Gaussian, true>(launch, grid)
              : dispatch_probe_access<T, Gaussian, false>(launch, grid);
}

// Picks the variant for a launch. `Grid::run<Variant>(launch)` then runs its threads.
template <class Grid>
void dispatch(const ProbeLaunch& launch, Grid& grid) {
  if (launch.type == Dtype::float64) {
    return launch.gaussian ? dispatch_probe_job<double, true>(launch, grid)
                           : dispatch_probe_job<double, false>(launch, grid);
  }
  launch.gaussian ? dispatch_probe_job<float, true>(launch, grid)
                  : dispatch_probe_job<float, false>(launch, grid);
}

}  // namespace rfkern::cuda
