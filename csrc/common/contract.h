// What one launch of the step kernel is given. docs/architecture.md describes each field, and
// rfkern/plan/record.py lays out the same record for Python.
#pragma once

#include "normal.h"

namespace rfkern {

enum class Dtype : int { float32, bfloat16, float16, float64 };

constexpr int kMaxReads = 8;
constexpr int kMaxWrites = 3;
constexpr int kElementBits = 40;

// What a stage touches. Nothing else is read, so an unused buffer may hold anything.
struct Uses {
  int bits;

  RF_INLINE bool source() const { return bits & 1; }
  RF_INLINE bool target() const { return bits & 2; }
  RF_INLINE bool noise() const { return bits & 4; }
  RF_INLINE bool guided() const { return bits & 8; }
  RF_INLINE bool doubled() const { return bits & 16; }
  RF_INLINE bool time() const { return bits & 32; }
  RF_INLINE int reads() const { return bits >> 8 & 15; }
  RF_INLINE int writes() const { return bits >> 12; }
};

// One output's coefficients on the operands that are not planes, and the plane that it goes to.
template <class T>
struct alignas(16) Mix {
  T source, target, noise, plane;
};

// A stage that touches no plane needs only this much of its record.
template <class T>
struct alignas(16) Head {
  T uses, noise_time, draw, next_time;
  Mix<T> dest;

  RF_INLINE Stream stream() const {
    return {bit_cast<uint32_t>(float(noise_time)), uint32_t(draw)};
  }
};

template <class T>
struct Write {
  Mix<T> mix;
  T planes[kMaxReads];
};

template <class T>
struct Record {
  Head<T> head;
  T dest_planes[kMaxReads];
  Write<T> writes[kMaxWrites];
  T reads[kMaxReads];
};

// Where a row finds its stage and its data. Positions count rows, and `offset` counts elements:
// a multiple of 4 if the width is one.
struct Row {
  int64_t first, slot, source, source_null, dest, dest_null, offset;
};

struct Launch {
  int64_t rows, width;
  Dtype state_type, source_type, target_type, dest_type;
  Uses needs;  // covers every stage that this launch runs, and picks the GPU variant
  int device;
  int64_t stage;

  const void* table;  // null: the stage is `immediate`
  int64_t record_words;
  const Row* row_table;  // null: see row_of
  void* planes;
  int64_t plane_stride;
  const void* source;
  const void* target;
  void* dest;
  void* times;
  const uint64_t* seeds;  // null: the seed is `seed`
  const void* scales;
  int64_t* failure;  // null: nothing is reported
  bool record_per_row, seed_per_row, scale_per_row, target_per_row;

  uint64_t seed;
  union {
    Head<float> single;
    Head<double> wide;
  } immediate;
};

// Returns null, or a message. `context` is a thread count on the CPU and a stream on the GPU.
using Kernel = const char* (*)(const Launch&, intptr_t context);

RF_INLINE Row row_of(const Launch& launch, int64_t row) {
  if (launch.row_table) return launch.row_table[row];
  const int64_t null = launch.rows + row;
  const int64_t offset = launch.seed_per_row ? 0 : row * launch.width;
  return {launch.record_per_row ? row : 0, row, row, null, row, null, offset};
}

template <class T>
RF_INLINE const Record<T>* record_of(const Launch& launch, const Row& row) {
  const T* words = static_cast<const T*>(launch.table);
  return reinterpret_cast<const Record<T>*>(words +
                                            (row.first + launch.stage) * launch.record_words);
}

template <class T>
RF_INLINE Head<T> head_of(const Launch& launch, const Row& row) {
  if (launch.table) return record_of<T>(launch, row)->head;
  if constexpr (sizeof(T) == 4) {
    return launch.immediate.single;
  } else {
    return launch.immediate.wide;
  }
}

RF_INLINE uint64_t seed_of(const Launch& launch, int64_t slot) {
  return launch.seeds ? launch.seeds[launch.seed_per_row ? slot : 0] : launch.seed;
}

template <class T>
RF_INLINE T scale_of(const Launch& launch, int64_t slot) {
  return static_cast<const T*>(launch.scales)[launch.scale_per_row ? slot : 0];
}

template <class Value, class Scale>
RF_INLINE Value guide(Value conditional, Value null, Scale scale) {
  return null + scale * (conditional - null);
}

// Keeps the earliest stage, and in it the first element, whose value was not finite.
RF_INLINE void report_failure(const Launch& launch, const Row& row, int64_t element) {
  if (!launch.failure) return;
  int64_t* flag = launch.failure + (launch.row_table ? row.slot : 0);
  const int64_t code =
      (row.first + launch.stage) << kElementBits | (row.slot * launch.width + element);
#ifdef __CUDA_ARCH__
  if (code < *static_cast<volatile int64_t*>(flag)) {
    atomicMin(reinterpret_cast<long long*>(flag), static_cast<long long>(code));
  }
#else
  int64_t seen = __atomic_load_n(flag, __ATOMIC_RELAXED);
  while (code < seen && !__atomic_compare_exchange_n(flag, &seen, code, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
#endif
}

// The smallest magnitude that is not finite once it is cast to `type`.
template <class T>
RF_INLINE T overflow_of(Dtype type) {
  if (type == Dtype::float16) return 65520.0f;
  return bit_cast<float>(type == Dtype::bfloat16 ? 0x7f7f8000u : 0x7f800000u);
}

}  // namespace rfkern
