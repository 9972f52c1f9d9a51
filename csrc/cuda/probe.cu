// The CUDA probe kernel: launches the threads of probe_thread.h on the caller's device and stream.
#include "../kernels.h"
#include "device.h"
#include "probe_thread.h"

namespace rfkern::cuda {
namespace {

template <class Variant>
__global__ void __launch_bounds__(kThreads) probe_kernel(const ProbeLaunch launch, int team_bits) {
  [[maybe_unused]] const auto share = Variant::run(launch, team_bits, blockIdx.x, threadIdx.x);
  if constexpr (Variant::kDot) {
    __shared__ typename Variant::T shares[kThreads];
    shares[threadIdx.x] = share;
    __syncthreads();
    Variant::gather(launch, team_bits, blockIdx.x, threadIdx.x, shares);
  }
}

struct ProbeGrid {
  cudaStream_t stream;

  template <class Variant>
  void run(const ProbeLaunch& launch) {
    probe_kernel<Variant>
        <<<Variant::blocks(launch), kThreads, 0, stream>>>(launch, Variant::team_bits(launch));
  }
};

}  // namespace

const char* probe(const ProbeLaunch& launch, intptr_t stream) {
  ProbeGrid grid{reinterpret_cast<cudaStream_t>(stream)};
  return on_device(launch.device, [&] { dispatch(launch, grid); });
}

}  // namespace rfkern::cuda
