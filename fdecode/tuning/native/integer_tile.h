// A few rows times one block of a quantized weight, in integers. Each group of each row is rounded to 8 bits by itself.
#pragma once

#include "functions.h"
#include "inputs.h"

typedef int8_t Bytes __attribute__((vector_size(LANES)));

// In each lane, `sums` plus the dot product of four unsigned bytes of `a` with four signed bytes of `b`.
// Without VNNI, pairs of products are first added in 16 bits, so `a` must not pass 128.
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
constexpr bool HAS_NARROW_SUMS = false;
INLINE Ints dot(Ints sums, Words a, Ints b) { return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b); }
#elif defined(__AVX512BW__)
constexpr bool HAS_NARROW_SUMS = true;
INLINE Ints dot(Ints sums, Words a, Ints b) {
  return sums + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
}
#elif defined(__AVXVNNI__)
constexpr bool HAS_NARROW_SUMS = false;
INLINE Ints dot(Ints sums, Words a, Ints b) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}
#elif defined(__AVX2__)
constexpr bool HAS_NARROW_SUMS = true;
INLINE Ints dot(Ints sums, Words a, Ints b) {
  return sums + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
}
#else
constexpr bool HAS_NARROW_SUMS = false;
INLINE Ints dot(Ints sums, Words a, Ints b) {
  for (int shift = 0; shift < 32; shift += 8)
    sums += (Ints)(a >> shift & 255) * ((Ints)((Words)b << (24 - shift)) >> 24);
  return sums;
}
#endif

// The same for `a` less 128. Its signs move to `b`, which keeps its bytes within 128.
INLINE Ints dot_centred(Ints sums, Words a, Ints b) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  const __m256i centred = (__m256i)(a ^ 0x80808080);
  return dot(sums, (Words)_mm256_abs_epi8(centred), (Ints)_mm256_sign_epi8((__m256i)b, centred));
#else
  typedef int8_t Signed __attribute__((vector_size(4 * LANES)));
  const Signed centred = (Signed)(a ^ 0x80808080);
  return dot(sums, (Words)(centred < 0 ? -centred : centred), (Ints)(centred < 0 ? -(Signed)b : (Signed)b));
#endif
}

template <Format FORMAT>
struct IntegerTile {
  using Weights = Group<FORMAT>;
  static constexpr int MOST_ROWS = REGISTERS == 32 ? 6 : 4;
  static constexpr bool IS_CENTRED = HAS_NARROW_SUMS && FORMAT == INT8;

  struct Inputs {
    int32_t quads[GROUP / 4];  // four bytes each
    float scale;
    int32_t start;  // of the group's sums: it takes back what the weights' ZERO adds

    INLINE void fill(const InputGroup& values) {
      Ints peak{};  // as integers, a NaN is the largest magnitude, and so reaches the scale
#pragma GCC unroll 8
      for (Floats part : values) peak = larger((Ints)magnitude(part), peak);
      const Floats step = (Floats)largest(peak) * (1 / 127.f), inverse = step > 1e-35f ? 1 / step : Floats{};
      Words sum{};
#pragma GCC unroll 8
      for (int part = 0; part < GROUP / LANES; part++) {
        const Words rounded = (Words)(values[part] * inverse + ROUNDER) - (Words)splat(ROUNDER);
        store((char*)quads + part * LANES, __builtin_convertvector(rounded, Bytes));
        sum += rounded;
      }
      scale = step[0], start = IS_CENTRED ? 0 : total(sum)[0] * -Weights::ZERO;
    }
  };

  // `inputs` is `[groups][ROWS]`.
  template <int ROWS>
  static INLINE void add(const Inputs* inputs, Weights group, int64_t groups, int64_t ahead, Floats (&sums)[ROWS][2]) {
    for (; groups--; group.start += Weights::BYTES, inputs += ROWS) {
      Ints products[ROWS][2];
#pragma GCC unroll 6
      for (int row = 0; row < ROWS; row++) products[row][0] = products[row][1] = Ints{} + inputs[row].start;
      group.prefetch(ahead, 0, Weights::WORDS);
#pragma GCC unroll 8
      for (int quad = 0; quad < GROUP / 4; quad++) {
        const Words low = bytes(group, quad, 0), high = bytes(group, quad, 1);
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
          const Ints given = Ints{} + inputs[row].quads[quad];
          products[row][0] = IS_CENTRED ? dot_centred(products[row][0], low, given) : dot(products[row][0], low, given);
          products[row][1] =
              IS_CENTRED ? dot_centred(products[row][1], high, given) : dot(products[row][1], high, given);
        }
      }
      const Floats low = group.scales(0), high = group.scales(1);
#pragma GCC unroll 6
      for (int row = 0; row < ROWS; row++) {
        sums[row][0] += to_floats(products[row][0]) * (low * inputs[row].scale);
        sums[row][1] += to_floats(products[row][1]) * (high * inputs[row].scale);
      }
    }
  }

  static INLINE Words bytes(Weights group, int quad, int half) {
    return FORMAT == INT8 ? group.words(quad, half) : group.words(quad / 2, half) >> quad % 2 * 4 & 0x0f0f0f0f;
  }
};
