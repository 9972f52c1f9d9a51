// Runs an action with the caller's device current, and returns null or its error.
#pragma once

#include <cuda_runtime.h>

namespace rfkern::cuda {

template <class Action>
const char* on_device(int device, Action action) {
  int previous = device;
  cudaError_t error = cudaGetDevice(&previous);
  if (error == cudaSuccess && previous != device) error = cudaSetDevice(device);
  if (error == cudaSuccess) action();
  const cudaError_t last = cudaGetLastError();
  if (previous != device) cudaSetDevice(previous);
  if (error == cudaSuccess) error = last;
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace rfkern::cuda
