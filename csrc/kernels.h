// The kernels' entry points.
#pragma once

#include "common/formula.h"
#include "common/probe.h"

namespace rfkern {

// `held` becomes `given`, except where that is only `held` rounded to the half type `coarse`.
struct MergeLaunch {
  int64_t count;
  float* held;
  const void* given;
  Dtype given_type, coarse;
};

// Those of one instruction set, or of CUDA.
struct Kernels {
  Kernel step;
  const char* (*probe)(const ProbeLaunch&, intptr_t context);
  const char* (*formula)(const FormulaLaunch&, intptr_t context);
  const char* (*merge)(const MergeLaunch&, intptr_t context);  // null: torch does it
};

}  // namespace rfkern

#define RF_DECLARE_KERNELS(target, merging)                           \
  namespace rfkern::target {                                          \
  const char* step(const Launch& launch, intptr_t context);           \
  const char* probe(const ProbeLaunch& launch, intptr_t context);     \
  const char* formula(const FormulaLaunch& launch, intptr_t context); \
  const char* merge(const MergeLaunch& launch, intptr_t context);     \
  inline constexpr Kernels kKernels{step, probe, formula, merging};   \
  }

RF_DECLARE_KERNELS(baseline, merge)
RF_DECLARE_KERNELS(avx2, merge)
RF_DECLARE_KERNELS(avx512, merge)
RF_DECLARE_KERNELS(cuda, nullptr)

namespace rfkern::cuda {

// Null if this build can run on `device`, else the reason why not.
const char* problem(int device);

}  // namespace rfkern::cuda
