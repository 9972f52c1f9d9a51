// Picks the variant for a launch. `Grid::run<Variant>(launch, aligned)` then runs its threads.
#pragma once

#include "thread.h"

namespace rfkern::cuda {

inline bool is_per_row(const Launch& launch) {
  if (launch.row_table) return true;
  const Uses needs = launch.needs;
  return launch.rows > 1 && (launch.record_per_row || (needs.noise() && launch.seed_per_row) ||
                             (needs.guided() && launch.scale_per_row));
}

inline bool is_aligned(const Launch& launch) {
  const uintptr_t addresses = uintptr_t(launch.planes) | uintptr_t(launch.source) |
                              uintptr_t(launch.target) | uintptr_t(launch.dest) |
                              uintptr_t(launch.times);
  if (addresses % 16 != 0 || launch.plane_stride % 4 != 0) return false;
  if (is_per_row(launch)) return launch.width % 4 == 0;
  const bool branches = launch.needs.guided() || launch.needs.doubled();
  return !branches || launch.rows * launch.width % 4 == 0;
}

template <class T, int Reads, bool Noise, bool PerRow, class Grid>
void dispatch_operands(const Launch& launch, Grid& grid) {
  const bool aligned = is_aligned(launch);
  if (!aligned || launch.rows * launch.width % 4 != 0) {
    return grid.template run<Variant<T, Reads, true, true, PerRow, false>>(launch, aligned);
  }
  if constexpr (Reads == 1 && sizeof(T) == 4) {
    if (!launch.needs.target() && !launch.needs.guided() && !launch.needs.doubled()) {
      return grid.template run<Variant<T, Reads, Noise, false, PerRow, true>>(launch, aligned);
    }
  }
  grid.template run<Variant<T, Reads, Noise, true, PerRow, true>>(launch, aligned);
}

template <class T, int Reads, bool Noise, class Grid>
void dispatch_layout(const Launch& launch, Grid& grid) {
  is_per_row(launch) ? dispatch_operands<T, Reads, Noise, true>(launch, grid)
                     : dispatch_operands<T, Reads, Noise, false>(launch, grid);
}

template <class T, bool Noise, class Grid>
void dispatch_planes(const Launch& launch, Grid& grid) {
  const Uses needs = launch.needs;
  if (needs.reads() <= 1 && needs.writes() <= 1) return dispatch_layout<T, 1, Noise>(launch, grid);
  if (needs.reads() <= 4) return dispatch_layout<T, 4, Noise>(launch, grid);
  dispatch_layout<T, kMaxReads, Noise>(launch, grid);
}

template <class Grid>
void dispatch(const Launch& launch, Grid& grid) {
  if (launch.state_type == Dtype::float64) {
    return launch.needs.noise() ? dispatch_planes<double, true>(launch, grid)
                                : dispatch_planes<double, false>(launch, grid);
  }
  launch.needs.noise() ? dispatch_planes<float, true>(launch, grid)
                       : dispatch_planes<float, false>(launch, grid);
}

}  // namespace rfkern::cuda
