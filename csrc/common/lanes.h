// The shared arithmetic is written over "lanes": one value in a GPU thread, a vector on a CPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Forced inlining also keeps code built for one instruction set from being linked into another's.
#ifdef __CUDACC__
#define RF_INLINE __host__ __device__ __forceinline__
#define RF_UNROLL _Pragma("unroll")
#else
#define RF_INLINE inline __attribute__((always_inline))
#define RF_UNROLL _Pragma("GCC unroll 16")
#endif

namespace rfkern {

template <class To, class From>
RF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
RF_INLINE T least(T a, T b) {
  return a < b ? a : b;
}

struct OneLane {
  template <class T>
  using Of = T;

  template <class To, class From>
  static RF_INLINE To convert(From value) {
    return static_cast<To>(value);
  }

  static RF_INLINE uint64_t multiply_wide(uint32_t a, uint32_t b) { return uint64_t{a} * b; }
  static RF_INLINE double divide(double a, double b) { return a / b; }
  static RF_INLINE double root(double x) { return sqrt(x); }

  // The GPU's approximate forms are within two units in the last place, and have no slow path.
  static RF_INLINE float divide(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a / b;
#endif
  }

  static RF_INLINE float root(float x) {
#ifdef __CUDA_ARCH__
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return sqrtf(x);
#endif
  }
};

}  // namespace rfkern
