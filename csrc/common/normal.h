// Counter-based Gaussian noise: Philox4x32-10 (Salmon et al., 2011), then Box-Muller.
// The mapping from seed to noise is part of the public interface: see docs/noise.md.
#pragma once

#include "lanes.h"

namespace rfkern {

// Encrypts `Chains` counters side by side, since one alone is bound by the multiplier's latency.
// A word's lanes may be wider than 32 bits; only the low 32 mean anything.
template <class Lanes, int Chains, class Word>
RF_INLINE void philox(Word (&counters)[Chains][4], Word (&keys)[Chains][2]) {
  RF_UNROLL
  for (uint32_t round = 0; round < 10; ++round) {
    RF_UNROLL
    for (int chain = 0; chain < Chains; ++chain) {
      Word(&words)[4] = counters[chain];
      const auto first = Lanes::multiply_wide(words[0], 0xD2511F53u);
      const auto second = Lanes::multiply_wide(words[2], 0xCD9E8D57u);
      words[0] = Word(second >> 32) ^ words[1] ^ (keys[chain][0] + round * 0x9E3779B9u);
      words[1] = Word(second);
      words[2] = Word(first >> 32) ^ words[3] ^ (keys[chain][1] + round * 0xBB67AE85u);
      words[3] = Word(first);
    }
  }
}

// The two counter words that tell one draw from another.
struct Stream {
  uint32_t when, number;
};

struct Words4 {
  uint32_t at[4];
};

RF_INLINE Words4 random_words(Stream stream, uint64_t seed, uint64_t counter) {
  uint32_t words[1][4] = {{uint32_t(counter), uint32_t(counter >> 32), stream.when, stream.number}};
  uint32_t keys[1][2] = {{uint32_t(seed), uint32_t(seed >> 32)}};
  philox<OneLane>(words, keys);
  return {{words[0][0], words[0][1], words[0][2], words[0][3]}};
}

// Taylor series, on ranges small enough that a few terms reach the precision of T.
template <class Lanes, class T>
class BoxMuller {
  using Bits = typename Lanes::template Of<uint32_t>;
  using Ints = typename Lanes::template Of<int32_t>;
  using Floats = typename Lanes::template Of<float>;
  using Reals = typename Lanes::template Of<T>;

  static constexpr int kLogTerms = sizeof(T) == 4 ? 4 : 10;
  static constexpr int kAngleDegree = sizeof(T) == 4 ? 12 : 21;

  // Sum over k >= K of square^(k - K) / (2k + 1): from K = 0 it is atanh(s) / s.
  template <int K>
  static RF_INLINE Reals atanh_series(Reals square) {
    constexpr T term = T(1) / (2 * K + 1);
    if constexpr (K + 1 == kLogTerms) {
      return term - Reals{};
    } else {
      return term + square * atanh_series<K + 1>(square);
    }
  }

  // From Power = 0 it is cos(x), and from 1 sin(x) / x. `term` folds to a constant.
  template <int Power>
  static RF_INLINE Reals angle_series(Reals square, double term = 1) {
    if constexpr (Power + 2 > kAngleDegree) {
      return T(term) - Reals{};
    } else {
      return T(term) + square * angle_series<Power + 2>(square, -term / (Power + 1) / (Power + 2));
    }
  }

  // sqrt(-2 log u), with u = m 2^exponent and m between sqrt(1/2) and sqrt(2).
  static RF_INLINE Reals radius(Bits word) {
    const Ints scaled =
        bit_cast<Ints>(Lanes::template convert<float>(bit_cast<Ints>(word >> 1 | 1)));
    const Ints shifted = scaled - 0x3f3504f3;
    const Reals exponent = Lanes::template convert<T>((shifted >> 23) - 31);
    const Reals m = Lanes::template convert<T>(bit_cast<Floats>((shifted & 0x7fffff) + 0x3f3504f3));
    const Reals s = Lanes::divide(m - T(1), m + T(1));
    return Lanes::root(T(-1.3862943611198906) * exponent - T(4) * s * atanh_series<0>(s * s));
  }

 public:
  static RF_INLINE void pair(Bits radius_word, Bits angle_word, Reals& first, Reals& second) {
    // The angle is folded into [-pi/2, pi/2); the other half turn is a change of sign.
    const Reals angle = Lanes::template convert<T>(bit_cast<Ints>(angle_word << 1)) *
                        T(3.141592653589793 * 0x1p-32);
    const Bits sign = ((angle_word + 0x40000000u) & 0x80000000u) | bit_cast<uint32_t>(1.0f);
    const Reals length = radius(radius_word) * Lanes::template convert<T>(bit_cast<Floats>(sign));
    first = length * angle_series<0>(angle * angle);
    second = length * angle * angle_series<1>(angle * angle);
  }
};

}  // namespace rfkern
