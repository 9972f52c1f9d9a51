// One stage applied to consecutive elements: part of a row, of a batch that shares its stage, or of
// a band of rows.
#pragma once

#include <type_traits>

#include "band.h"
#include "noise.h"

namespace rfkern::RF_ISA {

// With `Varying`, each row of the band has coefficients of its own.
template <class T, int Writes, bool Varying>
class Span {
 public:
  // Elements past the end of `row` continue into the rows after it.
  RF_INLINE Span(const Launch& launch, const Row& row, const Head<T>& head, const Band<T>* band,
                 bool streaming)
      : launch_(launch), row_(row), head_(head), band_(band), streaming_(streaming) {}

  void run(int64_t begin, int64_t end) const {
    const Uses uses{int(head_.uses)};
    const Stage stage = unpack(uses);
    NoiseTile<T> noise(head_.stream());
    alignas(64) Line scales, lines[Varying ? kTerms : 1][Writes + 1];
    Seam seam;
    Magnitudes<kLanes<T>> largest{};
    Magnitudes<1> largest_single{};

    for (int64_t at = begin; at < end; at += kTile) {
      const int count = least<int64_t>(kTile, end - at);
      Tile tile{at, lines};
      if (uses.noise()) tile.noise = noise_at(noise, at, count);
      if (uses.target()) find_target(tile, count, end - at, seam);
      if (uses.guided()) tile.scales = scales_at(at, count, scales);
      if constexpr (Varying) spread_coefficients(uses, at, count, lines);
      int i = 0;
      for (; i + 4 * kLanes<T> <= count; i += 4 * kLanes<T>) {
        apply<kLanes<T>, 4>(stage, tile, i, largest);
      }
      for (; i + kLanes<T> <= count; i += kLanes<T>) apply<kLanes<T>, 1>(stage, tile, i, largest);
      for (; i < count; ++i) apply<1, 1>(stage, tile, i, largest_single);
    }
    if (streaming_) finish_streaming();

    const Int overflow = bit_cast<Int>(overflow_of<T>(launch_.dest_type));
    bool failed = largest_single[0] >= overflow;
    for (int lane = 0; lane < kLanes<T>; ++lane) failed |= largest[lane] >= overflow;
    if (failed) report(stage, begin, end);
  }

 private:
  // Without its sign a float orders as an integer does, with NaN above infinity.
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  template <int N>
  using Magnitudes = Vector<Int, N>;

  // The terms of an output: first the planes that are read.
  static constexpr int kSource = kMaxReads, kTarget = kSource + 1, kNoise = kSource + 2;
  static constexpr int kTerms = kSource + 3;
  using Line = T[kTile + kSpreadStore<T>];

  // A local copy of the record and the addresses, which the compiler knows no store can change.
  // Output 0 is the destination.
  struct Stage {
    Uses uses;
    Dtype source_type, dest_type;
    bool streaming;
    const void* source;
    void* dest;
    int64_t source_at, source_null_at, dest_at, dest_null_at;
    const T* reads[kMaxReads];
    T* writes[Writes + 1];
    T coefficients[kTerms][Writes + 1];
  };

  struct Tile {
    int64_t at;
    const Line (*coefficients)[Writes + 1];
    const T* noise = nullptr;
    const T* scales = nullptr;
    const void* target = nullptr;
    int64_t target_at = 0;
    Dtype target_type = Dtype::float32;
  };

  struct Seam {
    alignas(64) T values[2 * kTile];
    bool made = false;
  };

  RF_INLINE Stage unpack(Uses uses) const {
    const int64_t width = launch_.width;
    Stage stage;
    stage.uses = uses, stage.streaming = streaming_;
    stage.source = launch_.source, stage.source_type = launch_.source_type;
    stage.dest = launch_.dest, stage.dest_type = launch_.dest_type;
    stage.source_at = row_.source * width, stage.source_null_at = row_.source_null * width;
    stage.dest_at = row_.dest * width, stage.dest_null_at = row_.dest_null * width;

    const Record<T>* record = record_of<T>(launch_, row_);
    const auto plane = [&](T index) {
      return static_cast<T*>(launch_.planes) + int(index) * launch_.plane_stride +
             row_.slot * width;
    };
    for (int read = 0; read < uses.reads(); ++read) stage.reads[read] = plane(record->reads[read]);
    for (int out = 0; out <= Writes; ++out) {
      const Mix<T>& mix = out ? record->writes[out - 1].mix : head_.dest;
      if (out) stage.writes[out] = plane(mix.plane);
      stage.coefficients[kSource][out] = mix.source;
      stage.coefficients[kTarget][out] = mix.target;
      stage.coefficients[kNoise][out] = mix.noise;
      for (int read = 0; read < uses.reads(); ++read) {
        stage.coefficients[read][out] = on_planes(*record, out)[read];
      }
    }
    return stage;
  }

  static RF_INLINE const T* on_planes(const Record<T>& record, int out) {
    return out ? record.writes[out - 1].planes : record.dest_planes;
  }

  void spread_coefficients(Uses uses, int64_t at, int count, Line (*lines)[Writes + 1]) const {
    const Record<T>* const* records = band_->records;
    for (int out = 0; out <= Writes; ++out) {
      const auto each = [&](int term, const T& word) {
        const int place = &word - reinterpret_cast<const T*>(records[0]);
        const auto of_row = [=](int64_t row) {
          return reinterpret_cast<const T*>(records[row])[place];
        };
        spread(of_row, launch_.width, at, count, lines[term][out]);
      };
      const Mix<T>& mix = out ? records[0]->writes[out - 1].mix : records[0]->head.dest;
      for (int read = 0; read < uses.reads(); ++read) each(read, on_planes(*records[0], out)[read]);
      if (uses.source()) each(kSource, mix.source);
      if (uses.target()) each(kTarget, mix.target);
      if (uses.noise()) each(kNoise, mix.noise);
    }
  }

  template <int N, int Count>
  static RF_INLINE void apply(const Stage& stage, const Tile& tile, int i, Magnitudes<N>& largest) {
    using Values = Block<T, N, Count>;
    const int64_t at = tile.at + i;
    Values sums[Writes + 1] = {};
    const auto add = [&](int term, const Values& values) __attribute__((always_inline)) {
      RF_UNROLL
      for (int out = 0; out <= Writes; ++out) {
        if constexpr (Varying) {
          sums[out].add(Values::read(tile.coefficients[term][out], i), values);
        } else {
          sums[out].add(stage.coefficients[term][out], values);
        }
      }
    };

    for (int read = 0; read < stage.uses.reads(); ++read) {
      add(read, Values::read(stage.reads[read], at));
    }
    if (stage.uses.target()) {
      add(kTarget, Values::read(tile.target, tile.target_at + i, tile.target_type));
    }
    if (stage.uses.source()) {
      Values source = Values::read(stage.source, stage.source_at + at, stage.source_type);
      if (stage.uses.guided()) {
        const Values null =
            Values::read(stage.source, stage.source_null_at + at, stage.source_type);
        const Values scales = Values::read(tile.scales, i);
        RF_UNROLL
        for (int k = 0; k < Count; ++k) {
          source.parts[k] = guide(source.parts[k], null.parts[k], scales.parts[k]);
        }
      }
      add(kSource, source);
    }
    if (stage.uses.noise()) add(kNoise, Values::read(tile.noise, i));

    RF_UNROLL
    for (int out = 1; out <= Writes; ++out) sums[out].write(stage.writes[out], at);
    sums[0].write(stage.dest, stage.dest_at + at, stage.dest_type, stage.streaming);
    if (stage.uses.doubled()) {
      sums[0].write(stage.dest, stage.dest_null_at + at, stage.dest_type, false);
    }
    RF_UNROLL
    for (int k = 0; k < Count; ++k) {
      const Magnitudes<N> magnitude = Magnitudes<N>(sums[0].parts[k]) & ~bit_cast<Int>(T(-0.0));
      largest = magnitude > largest ? magnitude : largest;
    }
  }

  RF_INLINE const T* noise_at(NoiseTile<T>& noise, int64_t at, int count) const {
    const int64_t width = launch_.width;
    const bool one_stream = !Varying || band_->one_stream;
    if (one_stream && !launch_.seed_per_row) {
      return noise.of_seed(seed_of(launch_, 0), row_.offset + at, count);
    }
    const uint64_t seed = seed_of(launch_, row_.slot);
    const uint64_t* seeds = launch_.seed_per_row ? launch_.seeds + row_.slot : nullptr;
    const uint64_t offset = row_.offset, stream = packed(head_.stream());
    const auto draw_of = [=, band = band_](int64_t row) {
      const uint64_t own = Varying ? packed(band->records[row]->head.stream()) : stream;
      return seeds ? Draw{own, seeds[row], offset} : Draw{own, seed, offset + row * width};
    };
    return noise.of_draws(draw_of, width, at, count);
  }

  // A shared target is read in place, unless the tile crosses the end of a row. Every such tile is
  // somewhere in the seam: the end of the target, and then its start as often as fits.
  RF_INLINE void find_target(Tile& tile, int count, int64_t left, Seam& seam) const {
    const int64_t width = launch_.width, from = width - least<int64_t>(width, kTile);
    tile.target = launch_.target, tile.target_type = launch_.target_type;
    tile.target_at = launch_.target_per_row ? row_.slot * width + tile.at : tile.at % width;
    if (launch_.target_per_row || tile.target_at + count <= width) return;
    if (!seam.made) {
      const int length = width - from + least<int64_t>(left, kTile);
      for (int64_t i = 0, j = from; i < length; ++i, j = j + 1 == width ? 0 : j + 1) {
        Block<T, 1, 1>::read(tile.target, j, tile.target_type).write(seam.values, i);
      }
      seam.made = true;
    }
    tile.target = seam.values, tile.target_at -= from, tile.target_type = launch_.state_type;
  }

  RF_INLINE const T* scales_at(int64_t at, int count, T* scales) const {
    const int64_t width = launch_.scale_per_row ? launch_.width : at + count;
    const auto of_row = [&](int64_t row) { return scale_of<T>(launch_, row_.slot + row); };
    spread(of_row, width, at, count, scales);
    return scales;
  }

  // The rows of a band may each have a stage and a flag of their own.
  void report(const Stage& stage, int64_t begin, int64_t end) const {
    const int64_t width = launch_.width;
    for (int64_t at = begin; at < end; ++at) {
      const T value =
          Block<T, 1, 1>::read(stage.dest, stage.dest_at + at, stage.dest_type).parts[0][0];
      if (__builtin_isfinite(value)) continue;
      if (!band_) return report_failure(launch_, row_, at);
      report_failure(launch_, row_of(launch_, band_->first + at / width), at % width);
    }
  }

  const Launch& launch_;
  const Row& row_;
  const Head<T>& head_;
  const Band<T>* const band_;
  const bool streaming_;
};

}  // namespace rfkern::RF_ISA
