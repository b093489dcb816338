// A few rows times one block of a weight, in float32. The sums stay in registers.
#pragma once

#include "inputs.h"

template <Format FORMAT>
struct FloatTile {
  using Weights = Group<FORMAT>;
  static constexpr int MOST_ROWS = REGISTERS == 32 ? 12 : 6;

  // One row's inputs for one group.
  struct Inputs {
    float values[GROUP];

    INLINE void fill(const InputGroup& group) {
#pragma GCC unroll 8
      for (int part = 0; part < GROUP / LANES; part++) store(values + part * LANES, group[part]);
    }
  };

  // `inputs` is `[groups][ROWS]`.
  template <int ROWS>
  static INLINE void add(const Inputs* inputs, Weights group, int64_t groups, int64_t ahead, Floats (&sums)[ROWS][2]) {
    for (; groups--; group.start += Weights::BYTES, inputs += ROWS) {
      const Floats scales[2] = {group.scales(0), group.scales(1)};
#pragma GCC unroll 1
      for (int word = 0; word < Weights::WORDS; word++) {
        group.prefetch(ahead, word, 1);
        const Words words[2] = {group.words(word, 0), group.words(word, 1)};
#pragma GCC unroll 2
        for (int place = 0; place < Weights::PER_WORD; place++) {
          const Floats low = Weights::unpack(words[0], place, scales[0]),
                       high = Weights::unpack(words[1], place, scales[1]);
#pragma GCC unroll 12
          for (int row = 0; row < ROWS; row++) {
            const float input = inputs[row].values[word * Weights::PER_WORD + place];
            sums[row][0] += input * low, sums[row][1] += input * high;
          }
        }
      }
    }
  }
};
