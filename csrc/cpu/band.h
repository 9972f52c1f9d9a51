// Neighbouring rows whose records differ only in their numbers. A Span takes longer to set up than
// a short row takes to run, so it runs a whole band of them, with a coefficient for each element.
#pragma once

#include "vectors.h"

namespace rfkern::RF_ISA {

// Wider rows are quicker on their own.
constexpr int kWidestInBand = 96;
// A band stays in the cache, and a multiple of 16 rows fills whole vectors.
constexpr int kBandElements = 4096, kBandRowMultiple = 16;

template <class T>
struct Band {
  static constexpr int kMostRows = 1024;

  int64_t first;
  int rows;
  bool one_record = true, one_stream = true;
  const Record<T>* records[kMostRows];

  // The longest that begins at row `first` and stops before `end`.
  RF_INLINE Band(const Launch& launch, int64_t first, int64_t end) : first(first) {
    const int fitting = kBandElements / launch.width / kBandRowMultiple * kBandRowMultiple;
    rows = least<int64_t>(end - first, least(kMostRows, fitting));
    records[0] = record_of<T>(launch, row_of(launch, first));
    launch.row_table ? follow_table(launch) : follow_records(launch);
  }

 private:
  void follow_records(const Launch& launch) {
    const T* words = reinterpret_cast<const T*>(records[0]);
    one_record = one_stream = false;
    keep_alike([words, each = launch.record_words](int k) {
      return reinterpret_cast<const Record<T>*>(words + k * each);
    });
  }

  void follow_table(const Launch& launch) {
    const Row* table = launch.row_table + first;
    const int64_t stride = launch.seed_per_row ? 0 : launch.width;
    int64_t others = 0;
    int count = 1;
    for (const int most = rows; count < most; ++count) {
      const Row &row = table[count], &last = table[count - 1];
      const int64_t jumps = (row.slot - last.slot - 1) | (row.source - last.source - 1) |
                            (row.source_null - last.source_null - 1) | (row.dest - last.dest - 1) |
                            (row.dest_null - last.dest_null - 1) |
                            (row.offset - last.offset - stride);
      if (jumps) break;
      others |= row.first - last.first;
    }
    rows = count, one_record = !others;
    if (one_record) return;
    keep_alike([table, launch](int k) { return record_of<T>(launch, table[k]); });
    one_stream = true;
    for (int k = 1; launch.needs.noise() && one_stream && k < rows; ++k) {
      one_stream =
          !memcmp(&records[k]->head.noise_time, &records[0]->head.noise_time, 2 * sizeof(T));
    }
  }

  // Ends the band before a row that uses other operands. It reads past a head only where the head
  // has planes, since a table may hold nothing but heads.
  template <class RecordOf>
  RF_INLINE void keep_alike(const RecordOf record_of) {
    const Record<T>& lead = *records[0];
    const auto differ = [](const auto& a, const auto& b) { return memcmp(&a, &b, sizeof a); };
    const Uses uses{int(lead.head.uses)};
    int count = 1;
    for (const int most = rows; count < most; ++count) {
      const Record<T>& record = *(records[count] = record_of(count));
      if (differ(record.head.uses, lead.head.uses)) break;
      if (uses.reads() && differ(record.reads, lead.reads)) break;
      const auto moved = [&](int out) {
        return out < uses.writes() &&
               differ(record.writes[out].mix.plane, lead.writes[out].mix.plane);
      };
      static_assert(kMaxWrites == 3);
      if (moved(0) || moved(1) || moved(2)) break;
    }
    rows = count;
  }
};

// The most values that `spread` stores at once.
template <class T>
constexpr int kSpreadStore = kLanes<T> < 4 ? 4 : kLanes<T>;

// Gives each of `count` elements, from element `at` on, the value of its row. It stores whole
// vectors, which the next row partly overwrites, so `out` needs room for `kSpreadStore` more.
template <class T, class ValueOf>
RF_INLINE void spread(const ValueOf& value_of, int64_t width, int64_t at, int count, T* out) {
  int64_t row = at / width, i = 0, end = width - at % width;
  const auto one_store_each = [&](auto zeros) __attribute__((always_inline)) {
    for (; i < count; i = end, end += width) {
      store<T, sizeof zeros / sizeof(T)>(out, i, value_of(row++) - zeros);
    }
  };
  if (width <= 4) one_store_each(Vector<T, 4>{});
  if (width <= 8 && kLanes<T> > 8) one_store_each(Vector<T, 8>{});
  for (; i < count; i = end, end += width) {
    const auto value = value_of(row++) - Vector<T, kLanes<T>>{};
    for (; i < least<int64_t>(end, count); i += kLanes<T>) store<T, kLanes<T>>(out, i, value);
  }
}

}  // namespace rfkern::RF_ISA
