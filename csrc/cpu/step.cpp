// The CPU step: splits a launch among threads. Compiled once for each instruction set, RF_ISA.
#include "../kernels.h"
#include "span.h"
#include "threads.h"

namespace rfkern::RF_ISA {
namespace {

// Elements below which waking another thread costs more than it saves.
constexpr int64_t kGrain = 32768;
constexpr int64_t kGrainWithNoise = 8192;

// Past this many elements the operands outgrow the cache, and the destination is written around it.
constexpr int64_t kStreamingElements = 1 << 21;

template <class T, bool Varying = false>
void run_span(const Launch& launch, const Row& row, int64_t begin, int64_t end,
              const Band<T>* band = nullptr, bool streaming = false) {
  const Head<T> head = head_of<T>(launch, row);
  switch (Uses{int(head.uses)}.writes()) {
    case 0:
      return Span<T, 0, Varying>(launch, row, head, band, streaming).run(begin, end);
    case 1:
      return Span<T, 1, Varying>(launch, row, head, band, streaming).run(begin, end);
    case 2:
      return Span<T, 2, Varying>(launch, row, head, band, streaming).run(begin, end);
    default:
      return Span<T, kMaxWrites, Varying>(launch, row, head, band, streaming).run(begin, end);
  }
}

// Gives `count` rows, from `row` on, the time of the next network call.
template <class T, class TimeOf>
RF_INLINE void write_times(const Launch& launch, const Row& row, int64_t count, TimeOf time_of) {
  const Uses uses{int(head_of<T>(launch, row).uses)};
  if (!uses.time()) return;
  T* times = static_cast<T*>(launch.times);
  for (int64_t i = 0; i < count; ++i) times[row.dest + i] = time_of(i);
  if (uses.doubled()) memcpy(times + row.dest_null, times + row.dest, sizeof(T) * count);
}

template <class T>
void write_shared_time(const Launch& launch, const Row& row, int64_t count) {
  const T time = head_of<T>(launch, row).next_time;
  write_times<T>(launch, row, count, [time](int64_t) { return time; });
}

// The launch comes by value, so that the compiler knows that no store can change it.
template <class T>
void run_bands(const Launch launch, int64_t first, int64_t last) {
  while (first < last) {
    const Band<T> band(launch, first, last);
    const Row row = row_of(launch, first);
    if (band.one_record) {
      run_span<T>(launch, row, 0, band.rows * launch.width, &band);
      write_shared_time<T>(launch, row, band.rows);
    } else {
      run_span<T, true>(launch, row, 0, band.rows * launch.width, &band);
      write_times<T>(launch, row, band.rows,
                     [&](int64_t i) { return band.records[i]->head.next_time; });
    }
    first += band.rows;
  }
}

// One thread's elements, and the times of the rows that begin among them.
template <class T>
void run_range(const Launch& launch, int64_t begin, int64_t end) {
  if (begin == end) return;
  const int64_t width = launch.width;
  const int64_t first = (begin + width - 1) / width, last = (end + width - 1) / width;
  if (!launch.row_table && !launch.record_per_row) {
    const bool streaming = launch.rows * width >= kStreamingElements &&
                           launch.dest != launch.source && uintptr_t(launch.dest) % 64 == 0;
    run_span<T>(launch, row_of(launch, 0), begin, end, nullptr, streaming);
    return write_shared_time<T>(launch, row_of(launch, first), last - first);
  }
  if (width <= kWidestInBand) return run_bands<T>(launch, first, last);
  for (int64_t index = begin / width; index * width < end; ++index) {
    const Row row = row_of(launch, index);
    const int64_t from = begin > index * width ? begin - index * width : 0;
    run_span<T>(launch, row, from, least(width, end - index * width));
    if (from == 0) write_shared_time<T>(launch, row, 1);
  }
}

void run_share(const Launch& launch, int64_t thread, int64_t threads) {
  const int64_t total = launch.rows * launch.width;
  const int64_t share = (total + threads * kTile - 1) / (threads * kTile) * kTile;
  const int64_t begin = least(total, thread * share), end = least(total, begin + share);
  launch.state_type == Dtype::float64 ? run_range<double>(launch, begin, end)
                                      : run_range<float>(launch, begin, end);
}

}  // namespace

const char* step(const Launch& launch, intptr_t threads) {
  const int64_t grain = launch.needs.noise() ? kGrainWithNoise : kGrain;
  share_among(threads, launch.rows * launch.width / grain,
              [&](int64_t thread, int64_t team) { run_share(launch, thread, team); });
  return nullptr;
}

}  // namespace rfkern::RF_ISA
