// A few rows times one block of a weight, for a model in bfloat16. Its inputs are rounded to that, as its own code
// would round them, and then two products take one instruction. Processors without it multiply floats instead, as
// do those with AMX, whose many rows go to torch.
#pragma once

#include "float_tile.h"

#if defined(__AVX512BW__) && defined(__AVX512BF16__) && !defined(__AMX_BF16__)
struct BFloat16Tile {
  using Weights = Group<BFLOAT16>;
  static constexpr int MOST_ROWS = 12;

  struct Inputs {
    uint32_t pairs[GROUP / 2];

    INLINE void fill(const InputGroup& group) { store(pairs, _mm512_cvtne2ps_pbh(group[1], group[0])); }
  };

  template <int ROWS>
  static INLINE void add(const Inputs* inputs, Weights group, int64_t groups, int64_t ahead, Floats (&sums)[ROWS][2]) {
    for (; groups--; group.start += Weights::BYTES, inputs += ROWS)
#pragma GCC unroll 1
      for (int word = 0; word < Weights::WORDS; word++) {
        group.prefetch(ahead, word, 1);
        const Words words[2] = {group.words(word, 0), group.words(word, 1)};
#pragma GCC unroll 24
        for (int each = 0; each < 2 * ROWS; each++) {
          const Words pair = Words{} + inputs[each / 2].pairs[word];
          Floats& sum = sums[each / 2][each % 2];
          sum = _mm512_dpbf16_ps(sum, (__m512bh)words[each % 2], (__m512bh)pair);
        }
      }
  }
};
#else
using BFloat16Tile = FloatTile<BFLOAT16>;
#endif
