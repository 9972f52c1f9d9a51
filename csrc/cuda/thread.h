// What one GPU thread does. It is plain C++, so that a test can run it over an emulated grid.
#pragma once

#include "quad.h"

namespace rfkern::cuda {

#ifndef RF_THREADS
#define RF_THREADS 128
#endif
#ifndef RF_QUADS
#define RF_QUADS 2
#endif
constexpr int kThreads = RF_THREADS;

// `Reads` bounds the planes that a stage reads. Without `PerRow` the batch is one long row, and
// only `Extras` has registers for a target and for the null branch of guidance.
template <class T, int Reads, bool Noise, bool Extras, bool PerRow>
struct Variant {
  static constexpr int kWrites = Reads == 1 ? 1 : kMaxWrites;
  static constexpr int kQuads = Reads == 1 && sizeof(T) == 4 && !PerRow ? RF_QUADS : 1;
  static constexpr int kStride = 4 * kThreads;

  static int64_t blocks(const Launch& launch) {
    const int64_t quads =
        PerRow ? launch.rows * ((launch.width + 3) / 4) : (launch.rows * launch.width + 3) / 4;
    return (quads + kQuads * kThreads - 1) / (kQuads * kThreads);
  }

  // With `aligned`, every row of every operand begins on a quad's boundary.
  static RF_INLINE void run(const Launch& launch, bool aligned, int64_t block, int thread) {
    const int64_t quad = block * (kQuads * kThreads) + thread;
    if constexpr (PerRow) {
      run_row(launch, aligned, quad);
    } else {
      run_batch(launch, aligned, 4 * quad);
    }
  }

 private:
  struct Operands {
    Quad<T> planes[Reads], source, null, target, noise;
  };

  static RF_INLINE void run_batch(const Launch& launch, bool aligned, int64_t at) {
    const int64_t total = launch.rows * launch.width;
    const Row row{0, 0, 0, launch.rows, 0, launch.rows, 0};
    const Head<T> head = head_of<T>(launch, row);
    const int64_t whole = aligned ? total & ~int64_t{3} : 0;
    if (at < whole) apply<kQuads>(WideAccess<T>{}, launch, row, head, at, whole);
    if (whole < total) {
      for (int64_t j = at; j < least(total, at + kQuads * kStride); j += kStride) {
        const NarrowAccess<T> access{int(least<int64_t>(4, total - j))};
        if (j >= whole) apply<1>(access, launch, row, head, j, total);
      }
    }

    const Uses uses{int(head.uses)};
    if (!uses.time() || at >= launch.rows) return;
    const Quad<T> time{{head.next_time, head.next_time, head.next_time, head.next_time}};
    for (int64_t j = at; j < least(launch.rows, at + kQuads * kStride); j += kStride) {
      T* times = static_cast<T*>(launch.times) + j;
      const NarrowAccess<T> access{int(least<int64_t>(4, launch.rows - j))};
      aligned&& access.count == 4 ? WideAccess<T>{}.store(times, time) : access.store(times, time);
      if (Extras && uses.doubled()) access.store(times + launch.rows, time);
    }
  }

  static RF_INLINE void run_row(const Launch& launch, bool aligned, uint64_t quad) {
    const uint64_t per_row = (launch.width + 3) / 4;
    const int64_t index =
        (quad | per_row) >> 32 ? quad / per_row : uint32_t(quad) / uint32_t(per_row);
    if (index >= launch.rows) return;
    const int64_t at = 4 * (quad - index * per_row);
    const Row row = row_of(launch, index);
    const Head<T> head = head_of<T>(launch, row);
    if (aligned && row.offset % 4 == 0) {
      apply<1>(WideAccess<T>{}, launch, row, head, at, launch.width);
    } else {
      const NarrowAccess<T> access{int(least<int64_t>(4, launch.width - at))};
      apply<1>(access, launch, row, head, at, launch.width);
    }

    const Uses uses{int(head.uses)};
    if (!uses.time() || at != 0) return;
    static_cast<T*>(launch.times)[row.dest] = head.next_time;
    if (uses.doubled()) static_cast<T*>(launch.times)[row.dest_null] = head.next_time;
  }

  // Quads at `at`, at + kStride, ... below `end`. All loads are in flight while noise is made.
  template <int Quads, class Access>
  static RF_INLINE void apply(Access access, const Launch& launch, const Row& row,
                              const Head<T>& head, int64_t at, int64_t end) {
    const Uses uses{int(head.uses)};
    Operands operands[Quads] = {};
    RF_UNROLL
    for (int q = 0; q < Quads; ++q) {
      if (at + q * kStride < end) load(access, launch, row, uses, at + q * kStride, operands[q]);
    }
    if (Noise && uses.noise()) {
      const uint64_t seed = seed_of(launch, row.slot);
      RF_UNROLL
      for (int q = 0; q < Quads; ++q) {
        operands[q].noise = noise_at(access, head, seed, row.offset + at + q * kStride);
      }
    }
    RF_UNROLL
    for (int q = 0; q < Quads; ++q) {
      if (at + q * kStride < end) store(access, launch, row, head, at + q * kStride, operands[q]);
    }
  }

  static RF_INLINE T* plane(const Launch& launch, const Row& row, T index) {
    return static_cast<T*>(launch.planes) + int(index) * launch.plane_stride +
           row.slot * launch.width;
  }

  template <class Access>
  static RF_INLINE void load(Access access, const Launch& launch, const Row& row, Uses uses,
                             int64_t at, Operands& in) {
    const int64_t width = launch.width;
    if (uses.source()) {
      in.source = access.load(launch.source, row.source * width + at, launch.source_type);
    }
    if (Extras && uses.guided()) {
      in.null = access.load(launch.source, row.source_null * width + at, launch.source_type);
    }
    if (Extras && uses.target()) {
      const int64_t start = launch.target_per_row ? row.slot * width : 0;
      in.target = access.load(launch.target, start + at, launch.target_type);
    }
    RF_UNROLL
    for (int read = 0; read < Reads; ++read) {
      if (read >= uses.reads()) continue;
      in.planes[read] =
          access.load(plane(launch, row, record_of<T>(launch, row)->reads[read]) + at);
    }
  }

  static RF_INLINE Quad<T> combine(const Mix<T>& mix, const T* on_planes, Uses uses,
                                   const Operands& in) {
    Quad<T> sum{};
    const auto add = [&](T coefficient, const Quad<T>& quad) {
      RF_UNROLL
      for (int i = 0; i < 4; ++i) sum.values[i] += coefficient * quad.values[i];
    };
    RF_UNROLL
    for (int read = 0; read < Reads; ++read) {
      if (read < uses.reads()) add(on_planes[read], in.planes[read]);
    }
    if (Extras) add(mix.target, in.target);
    add(mix.source, in.source);
    if (Noise) add(mix.noise, in.noise);
    return sum;
  }

  template <class Access>
  static RF_INLINE void store(Access access, const Launch& launch, const Row& row,
                              const Head<T>& head, int64_t at, Operands& in) {
    const Uses uses{int(head.uses)};
    const Record<T>* record = record_of<T>(launch, row);
    in.source = access.unpack(in.source, launch.source_type);
    if (Extras && uses.target()) in.target = access.unpack(in.target, launch.target_type);
    if (Extras && uses.guided()) {
      const Quad<T> null = access.unpack(in.null, launch.source_type);
      const T scale = scale_of<T>(launch, row.slot);
      RF_UNROLL
      for (int i = 0; i < 4; ++i) {
        in.source.values[i] = guide(in.source.values[i], null.values[i], scale);
      }
    }

    const Quad<T> dest = combine(head.dest, record->dest_planes, uses, in);
    RF_UNROLL
    for (int out = 0; out < kWrites; ++out) {
      if (out >= uses.writes()) continue;
      const Mix<T> mix = record->writes[out].mix;
      access.store(plane(launch, row, mix.plane) + at,
                   combine(mix, record->writes[out].planes, uses, in));
    }
    access.store(launch.dest, row.dest * launch.width + at, launch.dest_type, dest);
    if (Extras && uses.doubled()) {
      access.store(launch.dest, row.dest_null * launch.width + at, launch.dest_type, dest);
    }

    const T overflow = overflow_of<T>(launch.dest_type);
    int first_bad = 4;
    RF_UNROLL
    for (int i = 3; i >= 0; --i) {
      if (!(fabs(dest.values[i]) < overflow)) first_bad = i;
    }
    if (first_bad < access.count) report_failure(launch, row, at + first_bad);
  }
};

}  // namespace rfkern::cuda
