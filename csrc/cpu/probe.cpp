// The CPU probe kernel. Compiled once for each instruction set, RF_ISA.
#include "../kernels.h"
#include "signs.h"
#include "threads.h"

namespace rfkern::RF_ISA {
namespace {

constexpr int64_t kGrain = 32768;

template <class T>
RF_INLINE void write(const ProbeLaunch& launch, const T* probe, int64_t at, int count) {
  constexpr int N = kLanes<T>;
  int i = 0;
  for (; i + 4 * N <= count; i += 4 * N) {
    Block<T, N, 4>::read(probe, i).write(launch.values, at + i, launch.type, false);
  }
  for (; i + N <= count; i += N) {
    Block<T, N, 1>::read(probe, i).write(launch.values, at + i, launch.type, false);
  }
  for (; i < count; ++i) {
    Block<T, 1, 1>::read(probe, i).write(launch.values, at + i, launch.type, false);
  }
}

template <int Count, int N, class T>
RF_INLINE Vector<T, N> products(const ProbeLaunch& launch, const T* probe, int64_t at) {
  const auto values = Block<T, N, Count>::read(launch.values, at, launch.type);
  Vector<T, N> sum = values.parts[0] * load<T, N>(probe, 0);
  RF_UNROLL
  for (int k = 1; k < Count; ++k) sum += values.parts[k] * load<T, N>(probe, k * N);
  return sum;
}

template <class T, int N>
RF_INLINE T total(Vector<T, N> lanes) {
  if constexpr (N == 2) {
    return lanes[0] + lanes[1];
  } else {
    return total<T, N / 2>(load<T, N / 2>(&lanes, 0) + load<T, N / 2>(&lanes, N / 2));
  }
}

template <class T>
RF_INLINE T dot(const ProbeLaunch& launch, const T* probe, int64_t at, int count) {
  constexpr int N = kLanes<T>;
  Vector<T, N> lanes{};
  int i = 0;
  for (; i + 4 * N <= count; i += 4 * N) lanes += products<4, N>(launch, probe + i, at + i);
  for (; i + N <= count; i += N) lanes += products<1, N>(launch, probe + i, at + i);
  T sum = total<T, N>(lanes);
  for (; i < count; ++i) sum += products<1, 1>(launch, probe + i, at + i)[0];
  return sum;
}

// Rows shorter than a vector: the whole tile is multiplied first, and then added up row by row.
template <class T>
RF_INLINE void dot_narrow(const ProbeLaunch& launch, const T* probe, int64_t at, int rows,
                          T* sums) {
  constexpr int N = kLanes<T>;
  const int width = launch.width, count = rows * width;
  alignas(64) T terms[kTile];
  int i = 0;
  for (; i + N <= count; i += N) store<T, N>(terms, i, products<1, N>(launch, probe + i, at + i));
  for (; i < count; ++i) terms[i] = products<1, 1>(launch, probe + i, at + i)[0];
  const auto add_rows = [&](int size) __attribute__((always_inline)) {
    for (int row = 0; row < rows; ++row) {
      T sum = terms[row * size];
      for (int j = 1; j < size; ++j) sum += terms[row * size + j];
      sums[row] += sum;
    }
  };
  // With a constant width the compiler runs its vectors across the rows.
  width == 2 ? add_rows(2) : width == 3 ? add_rows(3) : width == 4 ? add_rows(4) : add_rows(width);
}

// A task is as many whole rows as fit in a tile, or else one piece of one row.
RF_INLINE int64_t rows_a_task(const ProbeLaunch& launch) {
  return launch.width < kTile ? kTile / launch.width : 1;
}

RF_INLINE int64_t tasks_a_probe(const ProbeLaunch& launch) {
  return (launch.rows + rows_a_task(launch) - 1) / rows_a_task(launch) * launch.pieces();
}

template <class T, class Tile>
RF_INLINE void run_rows(const ProbeLaunch& launch, Tile& tile, int64_t probe, int64_t task) {
  const int64_t width = launch.width, row = task * rows_a_task(launch);
  const int rows = least(rows_a_task(launch), launch.rows - row), count = rows * width;
  const T* made = launch.seed_per_row ? tile.of_rows(launch.seeds, width, row * width, count)
                                      : tile.of_seed(launch.seed_of(0), row * width, count);
  const int64_t line = probe * launch.rows + row, at = line * width;
  if (!launch.sums) return write(launch, made, at, count);
  T* sums = static_cast<T*>(launch.sums) + line;
  if (width < kLanes<T>) return dot_narrow(launch, made, at, rows, sums);
  for (int i = 0; i < rows; ++i) sums[i] += dot(launch, made + i * width, at + i * width, width);
}

template <class T, class Tile>
RF_INLINE void run_piece(const ProbeLaunch& launch, Tile& tile, int64_t probe, int64_t task) {
  const int64_t pieces = launch.pieces(), row = task / pieces, begin = task % pieces * kPiece;
  const int64_t end = least(launch.width, begin + kPiece);
  const int64_t start = (probe * launch.rows + row) * launch.width;
  T sum = 0;
  for (int64_t column = begin; column < end; column += kTile) {
    const int count = least<int64_t>(kTile, end - column);
    const T* made = tile.of_seed(launch.seed_of(row), launch.offset_of(row) + column, count);
    if (launch.sums) {
      sum += dot(launch, made, start + column, count);
    } else {
      write(launch, made, start + column, count);
    }
  }
  if (launch.sums) static_cast<T*>(launch.sums)[probe * launch.rows * pieces + task] += sum;
}

// The launch comes by value, so that the compiler knows that no store can change it.
template <class T, template <class> class Tile>
void run_tasks(const ProbeLaunch launch, int64_t begin, int64_t end) {
  const int64_t each = tasks_a_probe(launch);
  for (int64_t probe = begin / each; probe * each < end; ++probe) {
    Tile<T> tile(launch.stream_of(probe));
    const int64_t last = least(each, end - probe * each);
    for (int64_t task = begin > probe * each ? begin - probe * each : 0; task < last; ++task) {
      launch.width < kTile ? run_rows<T>(launch, tile, probe, task)
                           : run_piece<T>(launch, tile, probe, task);
    }
  }
}

}  // namespace

const char* probe(const ProbeLaunch& launch, intptr_t threads) {
  const bool wide = launch.type == Dtype::float64;
  const auto run = launch.gaussian
                       ? (wide ? run_tasks<double, NoiseTile> : run_tasks<float, NoiseTile>)
                       : (wide ? run_tasks<double, SignTile> : run_tasks<float, SignTile>);
  const int64_t tasks = launch.count * tasks_a_probe(launch);
  const int64_t useful = launch.count * launch.rows * launch.width / kGrain;
  share_among(threads, useful, [&](int64_t thread, int64_t team) {
    if (thread < team) run(launch, tasks * thread / team, tasks * (thread + 1) / team);
  });
  return nullptr;
}

}  // namespace rfkern::RF_ISA
