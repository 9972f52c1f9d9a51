// Runs the CUDA kernel's threads one by one on the host, last first, so that a machine with no GPU
// tests its dispatch, indexing and arithmetic. Built with UBSan, it traps on a misaligned access.
#include "cuda/dispatch.h"
#include "cuda/probe_thread.h"
#include "kernels.h"

namespace {

struct EmulatedGrid {
  template <class Variant>
  void run(const rfkern::Launch& launch, bool aligned) {
    for (int64_t block = Variant::blocks(launch) - 1; block >= 0; --block) {
      for (int thread = rfkern::cuda::kThreads - 1; thread >= 0; --thread) {
        Variant::run(launch, aligned, block, thread);
      }
    }
  }

  template <class Variant>
  void run(const rfkern::ProbeLaunch& launch) {
    const int bits = Variant::team_bits(launch);
    for (int64_t block = Variant::blocks(launch) - 1; block >= 0; --block) {
      typename Variant::T shares[rfkern::cuda::kThreads];
      for (int thread = rfkern::cuda::kThreads - 1; thread >= 0; --thread) {
        shares[thread] = Variant::run(launch, bits, block, thread);
      }
      for (int thread = rfkern::cuda::kThreads - 1; Variant::kDot && thread >= 0; --thread) {
        Variant::gather(launch, bits, block, thread, shares);
      }
    }
  }
};

template <class Launch>
const char* emulate(const Launch& launch, intptr_t) {
  EmulatedGrid grid;
  rfkern::cuda::dispatch(launch, grid);
  return nullptr;
}

}  // namespace

extern "C" const rfkern::Kernels kernels{emulate<rfkern::Launch>, emulate<rfkern::ProbeLaunch>,
                                         nullptr, nullptr};

extern "C" void philox(uint32_t (&counter)[1][4], uint32_t (&key)[1][2]) {
  rfkern::philox<rfkern::OneLane>(counter, key);
}
