// Vectors as wide as the processor's, and the ways to fill them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512BW__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

// How numbers are stored. The integers are for weights alone.
enum Format : int64_t { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 };

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
constexpr int64_t padded(int64_t size, int64_t piece) { return pieces(size, piece) * piece; }
constexpr int bytes_of(Format format) { return format == FLOAT32 ? 4 : 2; }

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// The first `count` lanes, and zeros in the rest. The same for `store_some`.
template <class Vector = Floats>
INLINE Vector load_some(const void* from, int64_t count) {
  if (count >= LANES) return load<Vector>(from);
#if defined(__AVX512BW__)
  if constexpr (sizeof(Vector) == 64) return (Vector)_mm512_maskz_loadu_ps((1u << count) - 1, from);
  else return (Vector)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#else
  Vector vector{};
  std::memcpy(&vector, from, count * sizeof vector[0]);
  return vector;
#endif
}

template <class Vector>
INLINE void store_some(void* to, Vector vector, int64_t count) {
  if (count >= LANES) return store(to, vector);
#if defined(__AVX512BW__)
  if constexpr (sizeof(Vector) == 64) _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)vector);
  else _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)vector);
#else
  std::memcpy(to, &vector, count * sizeof vector[0]);
#endif
}

// For what will not be read soon. A plain store would first read its line from memory.
INLINE void store_past_cache(float* to, Floats vector) {
#if defined(__AVX512BW__)
  if ((uintptr_t)to % sizeof vector == 0) return _mm512_stream_ps(to, vector);
#elif defined(__AVX2__)
  if ((uintptr_t)to % sizeof vector == 0) return _mm256_stream_ps(to, vector);
#endif
  store(to, vector);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats with_sign_of(Floats x, Floats sign) { return (Floats)((Words)x | ((Words)sign & 0x80000000)); }

INLINE Words widen(Shorts shorts) {
  Words words{};
  for (int lane = 0; lane < LANES; lane++) words[lane] = shorts[lane];
  return words;
}

// The float16 numbers in the lower half of each word.
INLINE Floats from_float16(Words words) {
  const Ints bits = (Ints)(words & 0x7fff), normal = (bits << 13) + (112 << 23);
  const Floats size =
      bits < 0x400 ? to_floats(bits) * 0x1p-24f : (Floats)(bits < 0x7c00 ? normal : normal | 0x7f800000);
  return with_sign_of(size, (Floats)(words << 16));
}

// These two round to the nearest, and ties to even.
INLINE Words to_float16(Floats x) {
  const Words bits = (Words)magnitude(x), small = (Words)(magnitude(x) + 0.5f) & 0x7ff;
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13, infinity = Words{} + 0x7c00;
  const Words size = bits < (113 << 23) ? small : normal < infinity ? normal : infinity;
  return (x == x ? size : size | 0x200) | ((Words)x >> 16 & 0x8000);
}

INLINE Words to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

INLINE Floats rounded_to(Format format, Floats x) {
  return format == FLOAT32 ? x : format == BFLOAT16 ? (Floats)(to_bfloat16(x) << 16) : from_float16(to_float16(x));
}

// `count` numbers from `from[at]` on, or the first LANES of them.
INLINE Floats load_as(Format format, const void* from, int64_t at, int64_t count) {
  if (format == FLOAT32) return load_some((const float*)from + at, count);
  const Words words = widen(load_some<Shorts>((const uint16_t*)from + at, count));
  return format == BFLOAT16 ? (Floats)(words << 16) : from_float16(words);
}

INLINE void store_as(Format format, void* to, int64_t at, Floats x, int64_t count) {
  if (format == FLOAT32) return store_some((float*)to + at, x, count);
  const Words words = format == BFLOAT16 ? to_bfloat16(x) : to_float16(x);
  store_some((uint16_t*)to + at, __builtin_convertvector(words, Shorts), count);
}

// Lane `i` of the result is lane `Pick::lane(i)` of `a` and `b` side by side.
template <class Pick, class Vector, int... lanes>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, lanes...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(lanes)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(lanes)...});
#endif
}

constexpr auto EVERY_LANE = std::make_integer_sequence<int, LANES>{};

template <int... lanes>
INLINE Ints lane_numbers(std::integer_sequence<int, lanes...>) {
  return Ints{lanes...};
}

template <int DISTANCE>
struct Swap {
  static constexpr int lane(int index) { return index ^ DISTANCE; }
};

template <int FIRST>
struct Interleave {
  static constexpr int lane(int index) { return FIRST + index / 2 + index % 2 * LANES; }
};

template <class Vector>
INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

// The sum of all lanes, in every lane. The same for `largest`.
template <int DISTANCE = LANES / 2, class Vector>
INLINE Vector total(Vector x) {
  if constexpr (DISTANCE == 0) return x;
  else return total<DISTANCE / 2>(x + shuffle<Swap<DISTANCE>>(x, x, EVERY_LANE));
}

template <int DISTANCE = LANES / 2, class Vector>
INLINE Vector largest(Vector x) {
  if constexpr (DISTANCE == 0) return x;
  else return largest<DISTANCE / 2>(larger(x, shuffle<Swap<DISTANCE>>(x, x, EVERY_LANE)));
}

INLINE void transpose(Floats (&rows)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
#pragma GCC unroll 8
    for (int row = 0; row < LANES / 2; row++) {
      next[2 * row] = shuffle<Interleave<0>>(rows[row], rows[row + LANES / 2], EVERY_LANE);
      next[2 * row + 1] = shuffle<Interleave<LANES / 2>>(rows[row], rows[row + LANES / 2], EVERY_LANE);
    }
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) rows[row] = next[row];
  }
}
