// A quad is four consecutive elements: one Philox call, and one 128-bit access of a float32 plane.
#pragma once

#include "../common/contract.h"
#include "../common/halves.h"
#include "../common/normal.h"

namespace rfkern::cuda {

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  T values[4];
};

template <class T>
RF_INLINE bool is_half(Dtype type) {
  return sizeof(T) == 4 && type != Dtype::float32;
}

// `half` holds the value in its low 16 bits.
RF_INLINE float widen(uint32_t half, Dtype type) {
  if (type == Dtype::bfloat16) return Halves<OneLane>::from_bfloat16(half);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(half)));
  return value;
#else
  return Halves<OneLane>::from_float16(half & 0xffff);
#endif
}

RF_INLINE uint32_t narrow(float low, float high, Dtype type) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  if (type == Dtype::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  using Half = Halves<OneLane>;
  return type == Dtype::bfloat16 ? Half::to_bfloat16(low) | Half::to_bfloat16(high) << 16
                                 : Half::to_float16(low) | Half::to_float16(high) << 16;
#endif
}

// A 32-bit division is several times quicker than a 64-bit one.
RF_INLINE int64_t quotient(uint64_t a, uint64_t b) {
  return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}

// One element as it is loaded: a half stays in the low 16 bits.
template <class T>
RF_INLINE T load_one(const void* base, int64_t index, Dtype type) {
  if (!is_half<T>(type)) return static_cast<const T*>(base)[index];
  return bit_cast<float>(uint32_t{static_cast<const uint16_t*>(base)[index]});
}

// Four elements of a row that rows share, going on from its start at its end.
template <class T>
RF_INLINE Quad<T> load_wrapping(const void* base, int64_t column, int64_t width, Dtype type) {
  Quad<T> quad;
  RF_UNROLL
  for (int i = 0; i < 4; ++i) {
    quad.values[i] = load_one<T>(base, column, type);
    column = column + 1 == width ? 0 : column + 1;
  }
  return quad;
}

// Whole quads at aligned addresses. A load leaves halves packed, so that nothing waits for it
// before the next one is issued; `unpack` finishes it.
template <class T>
struct WideAccess {
  static constexpr int count = 4;

  struct alignas(8) Pairs {
    uint32_t first, second;
  };

  RF_INLINE Quad<T> load(const T* address) const {
    return *reinterpret_cast<const Quad<T>*>(address);
  }

  RF_INLINE Quad<T> load(const void* base, int64_t index, Dtype type) const {
    if (!is_half<T>(type)) return load(static_cast<const T*>(base) + index);
    const Pairs pairs = *reinterpret_cast<const Pairs*>(static_cast<const uint16_t*>(base) + index);
    return {{bit_cast<float>(pairs.first), bit_cast<float>(pairs.second)}};
  }

  RF_INLINE Quad<T> load_around(const void* base, int64_t column, int64_t width, Dtype type) const {
    if (width % 4 == 0) return load(base, column, type);
    const Quad<T> quad = load_wrapping<T>(base, column, width, type);
    if (!is_half<T>(type)) return quad;
    const auto bits = [&](int i) { return bit_cast<uint32_t>(float(quad.values[i])); };
    return {{bit_cast<float>(bits(0) | bits(1) << 16), bit_cast<float>(bits(2) | bits(3) << 16)}};
  }

  RF_INLINE Quad<T> unpack(const Quad<T>& quad, Dtype type) const {
    if (!is_half<T>(type)) return quad;
    const uint32_t first = bit_cast<uint32_t>(float(quad.values[0]));
    const uint32_t second = bit_cast<uint32_t>(float(quad.values[1]));
    return {{widen(first, type), widen(first >> 16, type), widen(second, type),
             widen(second >> 16, type)}};
  }

  RF_INLINE void store(T* address, const Quad<T>& quad) const {
#ifdef __CUDA_ARCH__  // The compiler would split a plain assignment into scalar stores.
    const T(&v)[4] = quad.values;
    if constexpr (sizeof(T) == 4) {
      asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v[0]), "f"(v[1]),
                   "f"(v[2]), "f"(v[3]));
    } else {
      asm volatile("st.global.v2.f64 [%0], {%1, %2};" ::"l"(address), "d"(v[0]), "d"(v[1]));
      asm volatile("st.global.v2.f64 [%0+16], {%1, %2};" ::"l"(address), "d"(v[2]), "d"(v[3]));
    }
#else
    *reinterpret_cast<Quad<T>*>(address) = quad;
#endif
  }

  RF_INLINE void store(void* base, int64_t index, Dtype type, const Quad<T>& quad) const {
    if (!is_half<T>(type)) return store(static_cast<T*>(base) + index, quad);
    *reinterpret_cast<Pairs*>(static_cast<uint16_t*>(base) + index) = {
        narrow(quad.values[0], quad.values[1], type), narrow(quad.values[2], quad.values[3], type)};
  }
};

// The first `count` elements of a quad, at any address.
template <class T>
struct NarrowAccess {
  int count;

  RF_INLINE Quad<T> load(const T* address) const { return load(address, 0, Dtype::float32); }

  RF_INLINE Quad<T> load(const void* base, int64_t index, Dtype type) const {
    Quad<T> quad{};
    RF_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < count) quad.values[i] = load_one<T>(base, index + i, type);
    }
    return quad;
  }

  RF_INLINE Quad<T> load_around(const void* base, int64_t column, int64_t width, Dtype type) const {
    return load_wrapping<T>(base, column, width, type);
  }

  RF_INLINE Quad<T> unpack(Quad<T> quad, Dtype type) const {
    if (!is_half<T>(type)) return quad;
    RF_UNROLL
    for (T& value : quad.values) value = widen(bit_cast<uint32_t>(float(value)), type);
    return quad;
  }

  RF_INLINE void store(T* address, const Quad<T>& quad) const {
    store(address, 0, Dtype::float32, quad);
  }

  RF_INLINE void store(void* base, int64_t index, Dtype type, const Quad<T>& quad) const {
    RF_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i >= count) continue;
      if (is_half<T>(type)) {
        static_cast<uint16_t*>(base)[index + i] = narrow(quad.values[i], 0, type);
      } else {
        static_cast<T*>(base)[index + i] = quad.values[i];
      }
    }
  }
};

template <class T>
RF_INLINE Quad<T> normal_quad(Stream stream, uint64_t seed, uint64_t quad) {
  const Words4 words = random_words(stream, seed, quad);
  Quad<T> noise;
  BoxMuller<OneLane, T>::pair(words.at[0], words.at[1], noise.values[0], noise.values[1]);
  BoxMuller<OneLane, T>::pair(words.at[2], words.at[3], noise.values[2], noise.values[3]);
  return noise;
}

// `count` elements that may straddle two quads of the noise.
template <class T>
RF_INLINE Quad<T> normal_elements(Stream stream, uint64_t seed, uint64_t element, int count) {
  const int skipped = element % 4;
  Quad<T> low = normal_quad<T>(stream, seed, element / 4), high = low;
  if (skipped + count > 4) high = normal_quad<T>(stream, seed, element / 4 + 1);
  // Shifts by constants keep the values in registers, where an index would not.
  const T(&a)[4] = low.values, (&b)[4] = high.values;
  if (skipped & 2) low = {{a[2], a[3], b[0], b[1]}}, high.values[0] = b[2];
  if (skipped & 1) low = {{a[1], a[2], a[3], b[0]}};
  return low;
}

}  // namespace rfkern::cuda
