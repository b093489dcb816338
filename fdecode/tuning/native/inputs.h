// Read one group of a row's inputs, in the form that its weights were stored for. `layers/rounding.py` says why.
#pragma once

#include "weights.h"

typedef Floats InputGroup[GROUP / LANES];

// The Hadamard transform, as one butterfly for each distance between inputs.
template <int DISTANCE = GROUP / 2>
INLINE void rotate(InputGroup& values) {
  if constexpr (DISTANCE >= LANES) {
#pragma GCC unroll 8
    for (int low = 0; low < GROUP / LANES; low++)
      if (const int high = low | DISTANCE / LANES; high != low) {
        const Floats difference = values[low] - values[high];
        values[low] += values[high], values[high] = difference;
      }
  } else {
    const Floats signs = lane_numbers(EVERY_LANE) & DISTANCE ? splat(-1) : splat(1);
#pragma GCC unroll 8
    for (Floats& part : values) part = part * signs + shuffle<Swap<DISTANCE>>(part, part, EVERY_LANE);
  }
  if constexpr (DISTANCE > 1) rotate<DISTANCE / 2>(values);
}

// Inputs from `width` on are zeros.
template <Format FORMAT>
INLINE void read_group(InputGroup& values, const Matrix& matrix, const float* row, int64_t width, int64_t group) {
#pragma GCC unroll 8
  for (int part = 0; part < GROUP / LANES; part++) {
    const int64_t at = group * GROUP + part * LANES;
    values[part] = load_some(row + at, greater(0, width - at));
    if (Group<FORMAT>::IS_SCALED) values[part] *= load(matrix.input_scales + at);
  }
  if (FORMAT == INT8) rotate(values);
}
