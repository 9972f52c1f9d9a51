// bfloat16 and float16 to and from float32, rounding to nearest even. The 16 bits of a half sit in
// the low end of a 32-bit lane.
#pragma once

#include "lanes.h"

namespace rfkern {

template <class Lanes>
struct Halves {
  using Bits = typename Lanes::template Of<uint32_t>;
  using Ints = typename Lanes::template Of<int32_t>;
  using Floats = typename Lanes::template Of<float>;

  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static RF_INLINE Floats from_bfloat16(Bits half) { return bit_cast<Floats>(half << 16); }

  static RF_INLINE Bits to_bfloat16(Floats value) {
    const Bits bits = bit_cast<Bits>(value);
    const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return value == value ? rounded : Bits{} + 0x7fc0;
  }

  static RF_INLINE Floats from_float16(Bits half) {
    const Ints magnitude = bit_cast<Ints>(half & 0x7fff);
    const Bits normal = (bit_cast<Bits>(magnitude) << 13) + kRebias;
    const Bits subnormal = bit_cast<Bits>(Lanes::template convert<float>(magnitude) * 0x1p-24f);
    const Bits bits =
        magnitude < 0x400 ? subnormal : (magnitude < 0x7c00 ? normal : normal + kRebias);
    return bit_cast<Floats>(bits | (half & 0x8000) << 16);
  }

  static RF_INLINE Bits to_float16(Floats value) {
    const Bits bits = bit_cast<Bits>(value) & 0x7fffffff;
    const Floats magnitude = bit_cast<Floats>(bits);
    const Bits normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    // Near 0.5 a float32 has float16's subnormal spacing, so the addition does the rounding.
    const Bits subnormal = bit_cast<Bits>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    const Bits special = value == value ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    const Bits half = magnitude < 0x1p-14f ? subnormal : (magnitude < 65520.0f ? normal : special);
    return half | (bit_cast<Bits>(value) >> 16 & 0x8000);
  }
};

}  // namespace rfkern
