// The CUDA step: launches the threads of thread.h on the caller's device and stream.
#include "../kernels.h"
#include "device.h"
#include "dispatch.h"

namespace rfkern::cuda {
namespace {

template <class Variant>
__global__ void __launch_bounds__(kThreads, Variant::kFewestBlocks)
    step_kernel(const Launch launch, bool aligned) {
  Variant::run(launch, aligned, blockIdx.x, threadIdx.x);
}

struct StreamGrid {
  cudaStream_t stream;

  template <class Variant>
  void run(const Launch& launch, bool aligned) {
    step_kernel<Variant><<<Variant::blocks(launch), kThreads, 0, stream>>>(launch, aligned);
  }
};

}  // namespace

const char* step(const Launch& launch, intptr_t stream) {
  StreamGrid grid{reinterpret_cast<cudaStream_t>(stream)};
  return on_device(launch.device, [&] { dispatch(launch, grid); });
}

const char* problem(int device) {
  return on_device(device, [] {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, step_kernel<Variant<float, 1, false, false, false, true>>);
  });
}

}  // namespace rfkern::cuda
