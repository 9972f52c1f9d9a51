// Lanes as the compiler's vector extensions, with an intrinsic only where it misses an instruction.
#pragma once

#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "../common/contract.h"
#include "../common/halves.h"

namespace rfkern::RF_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define RF_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define RF_X86(name) _mm256_##name
#else
constexpr int kVectorBytes = 16;
#ifdef __SSE2__
#define RF_X86(name) _mm_##name
#endif
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

using Register = Vector<long long, kLanes<long long>>;

template <int N>
struct Lanes {
  template <class T>
  using Of = Vector<T, N>;

  template <class To, class From>
  static RF_INLINE Of<To> convert(From value) {
    return __builtin_convertvector(value, Of<To>);
  }

  static RF_INLINE Of<uint64_t> multiply_wide(Of<uint64_t> a, uint32_t b) {
#ifdef RF_X86
    return Of<uint64_t>(RF_X86(mul_epu32)(Register(a), Register{} + b));
#else
    return (a & 0xffffffff) * b;
#endif
  }

  template <class Reals>
  static RF_INLINE Reals divide(Reals a, Reals b) {
    return a / b;
  }

  template <class Reals>
  static RF_INLINE Reals root(Reals x) {
#ifdef RF_X86
    if constexpr (sizeof(x[0]) == 4) return RF_X86(sqrt_ps)(x);
#endif
    RF_UNROLL
    for (int lane = 0; lane < N; ++lane) x[lane] = __builtin_sqrt(x[lane]);
    return x;
  }
};

template <class T, int N>
RF_INLINE Vector<T, N> load(const void* base, int64_t index) {
  Vector<T, N> value;
  memcpy(&value, static_cast<const T*>(base) + index, sizeof value);
  return value;
}

template <class T, int N>
RF_INLINE void store(void* base, int64_t index, Vector<T, N> value) {
  memcpy(static_cast<T*>(base) + index, &value, sizeof value);
}

// Writes around the cache, which saves reading the line first. The address must be aligned.
template <class T, int N>
RF_INLINE void stream(void* base, int64_t index, Vector<T, N> value) {
#ifdef RF_X86
  void* address = static_cast<T*>(base) + index;
#ifdef __AVX512F__
  if constexpr (sizeof value == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(address), __m512i(value));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof value == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(address), __m256i(value));
  }
#endif
  if constexpr (sizeof value == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(address), __m128i(value));
  }
#endif
  store<T, N>(base, index, value);
}

RF_INLINE void finish_streaming() {
#ifdef RF_X86
  _mm_sfence();
#endif
}

template <Dtype Type, int N>
RF_INLINE Vector<float, N> widen(Vector<uint16_t, N> halves) {
#ifdef __AVX2__
  if constexpr (N > 1) {
    const auto packed = bit_cast<Vector<long long, N / 4>>(halves);
    if constexpr (Type == Dtype::float16) return RF_X86(cvtph_ps)(packed);
    return Halves<Lanes<N>>::from_bfloat16(Vector<uint32_t, N>(RF_X86(cvtepu16_epi32)(packed)));
  }
#endif
  const auto bits = Lanes<N>::template convert<uint32_t>(halves);
  if constexpr (Type == Dtype::float16) return Halves<Lanes<N>>::from_float16(bits);
  return Halves<Lanes<N>>::from_bfloat16(bits);
}

template <Dtype Type, int N>
RF_INLINE Vector<uint16_t, N> narrow(Vector<float, N> value) {
#ifdef __AVX2__
  if constexpr (N > 1 && Type == Dtype::float16) {
    return Vector<uint16_t, N>(RF_X86(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  return Lanes<N>::template convert<uint16_t>(Type == Dtype::float16
                                                  ? Halves<Lanes<N>>::to_float16(value)
                                                  : Halves<Lanes<N>>::to_bfloat16(value));
}

// Lanes From, From + 1, ... of a and b, alternately.
template <int From, class V, int... Lane>
RF_INLINE V interleave(V a, V b, std::integer_sequence<int, Lane...>) {
  return V{(Lane % 2 ? b : a)[From + Lane / 2]...};
}

// `Count` vectors of `N` lanes: what one pass of the inner loop holds of each operand.
template <class T, int N, int Count>
struct Block {
  static constexpr int kSize = N * Count;
  Vector<T, N> parts[Count];

  static RF_INLINE Block read(const void* base, int64_t index) {
    Block block;
    RF_UNROLL
    for (int i = 0; i < Count; ++i) block.parts[i] = load<T, N>(base, index + i * N);
    return block;
  }

  static RF_INLINE Block read(const void* base, int64_t index, Dtype type) {
    if constexpr (sizeof(T) == 4) {
      if (type == Dtype::bfloat16) return read_halves<Dtype::bfloat16>(base, index);
      if (type == Dtype::float16) return read_halves<Dtype::float16>(base, index);
    }
    return read(base, index);
  }

  RF_INLINE void write(void* base, int64_t index) const {
    RF_UNROLL
    for (int i = 0; i < Count; ++i) store<T, N>(base, index + i * N, parts[i]);
  }

  RF_INLINE void write(void* base, int64_t index, Dtype type, bool streaming) const {
    if constexpr (sizeof(T) == 4) {
      if (type == Dtype::bfloat16) return write_halves<Dtype::bfloat16>(base, index, streaming);
      if (type == Dtype::float16) return write_halves<Dtype::float16>(base, index, streaming);
    }
    if (!streaming) return write(base, index);
    RF_UNROLL
    for (int i = 0; i < Count; ++i) stream<T, N>(base, index + i * N, parts[i]);
  }

  RF_INLINE void add(T coefficient, const Block& other) {
    RF_UNROLL
    for (int i = 0; i < Count; ++i) parts[i] += coefficient * other.parts[i];
  }

  RF_INLINE void add(const Block& coefficients, const Block& other) {
    RF_UNROLL
    for (int i = 0; i < Count; ++i) parts[i] += coefficients.parts[i] * other.parts[i];
  }

 private:
  template <Dtype Type>
  static RF_INLINE Block read_halves(const void* base, int64_t index) {
    Block block;
    RF_UNROLL
    for (int i = 0; i < Count; ++i) {
      block.parts[i] = widen<Type, N>(load<uint16_t, N>(base, index + i * N));
    }
    return block;
  }

  template <Dtype Type>
  RF_INLINE void write_halves(void* base, int64_t index, bool streaming) const {
    RF_UNROLL
    for (int i = 0; i < Count; ++i) {
      const auto halves = narrow<Type, N>(parts[i]);
      streaming ? stream<uint16_t, N>(base, index + i * N, halves)
                : store<uint16_t, N>(base, index + i * N, halves);
    }
  }
};

}  // namespace rfkern::RF_ISA
