// How a linear layer's weight lies in memory.
//
// It is cut into blocks of BLOCK outputs, and each block into groups of GROUP inputs. A group is `[words][BLOCK]`,
// where a 32-bit word holds one output's weights for 1, 2, 4 or 8 inputs. A quantized group ends with a bfloat16 scale
// for each output, and its integers are stored from 0, with ZERO for zero.
#pragma once

#include "vectors.h"

constexpr int BLOCK = 2 * LANES, GROUP = 32;

struct Matrix {
  const char* weight;
  const float* bias;          // padded to whole blocks, or null
  const float* input_scales;  // for a quantized weight, padded to whole groups
  int64_t outputs, inputs;
  Format format;
  int64_t rounds_inputs;  // to 8 bits for a quantized weight, and to bfloat16 for one of that format
};

template <Format STORED>
struct Group {
  static constexpr Format FORMAT = STORED;
  static constexpr bool IS_SCALED = FORMAT == INT8 || FORMAT == INT4;
  static constexpr int BITS = FORMAT == FLOAT32 ? 32 : FORMAT == INT8 ? 8 : FORMAT == INT4 ? 4 : 16;
  static constexpr int PER_WORD = 32 / BITS, WORDS = GROUP / PER_WORD, ZERO = FORMAT == INT8 ? 128 : 8;
  static constexpr int BYTES = (4 * WORDS + 2 * IS_SCALED) * BLOCK;

  const char* start;

  // In these, `half` says which of the block's two vectors of outputs.
  INLINE Words words(int word, int half) const { return load<Words>(start + 4 * (word * BLOCK + half * LANES)); }

  INLINE Floats scales(int half) const {
    return IS_SCALED ? load_as(BFLOAT16, start + 4 * WORDS * BLOCK, half * LANES, LANES) : Floats{};
  }

  // The weights of a word's input number `place`. Nibbles alternate between its first four inputs and its last four.
  static INLINE Floats unpack(Words words, int place, Floats scales) {
    if constexpr (FORMAT == FLOAT32) return (Floats)words;
    else if constexpr (FORMAT == BFLOAT16) return (Floats)(place ? words & 0xffff0000 : words << 16);
    else if constexpr (FORMAT == FLOAT16) return from_float16(words >> 16 * place);
    else return to_floats((Ints)(words >> (place % 4 * 8 + place / 4 * 4) & (2 * ZERO - 1)) - ZERO) * scales;
  }

  // Asks memory for as much as `count` words take, `ahead` bytes after word number `word`.
  INLINE void prefetch(int64_t ahead, int word, int count) const {
    const int bytes = count == WORDS ? BYTES : pieces(BYTES * count, WORDS);
#pragma GCC unroll 32
    for (int byte = 0; byte < bytes; byte += CACHE_LINE)
      __builtin_prefetch(start + ahead + word * BYTES / WORDS + byte, 0, 2);
  }
};

inline int64_t block_bytes(const Matrix& matrix) {
  constexpr int BYTES[] = {Group<FLOAT32>::BYTES, Group<BFLOAT16>::BYTES, Group<FLOAT16>::BYTES, Group<INT8>::BYTES,
                           Group<INT4>::BYTES};
  return BYTES[matrix.format] * pieces(matrix.inputs, GROUP);
}
