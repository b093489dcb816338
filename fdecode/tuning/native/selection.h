// The operators that choose among one token's numbers, as a router does. Each works along the last axis, where one of
// its operands has `length` numbers and the others have the instruction's own size.
#pragma once

#include "elementwise.h"

// The indices of the largest of `a`, in order. A NaN counts as the largest, as in torch, and the first of equals wins.
inline void top_indices(const Operands& operands, int length) {
  const int wanted = operands.sizes[2];
  each_row(operands, [&](Line best, Line a, Line) {
    auto beats = [&](float own, int rank) {
      const float other = a[int(best[rank])];
      return !(own <= other) && other == other;
    };
    for (int at = 0; at < length; at++) {
      int rank = lesser(at, wanted);
      for (; rank > 0 && beats(a[at], rank - 1); rank--)
        if (rank < wanted) best[rank] = best[rank - 1];
      if (rank < wanted) best[rank] = at;
    }
  });
}

// result = a[b], where a negative index counts from the end
inline void take(const Operands& operands, int length) {
  each_row(operands, [&](Line result, Line a, Line b) {
    for (int at = 0; at < operands.sizes[2]; at++)
      result[at] = b[at] >= -length && b[at] < length ? a[(int(b[at]) + length) % length] : __builtin_nanf("");
  });
}

// result[b] = a
inline void put(const Operands& operands, int length) {
  each_row(operands, [&](Line result, Line a, Line b) {
    for (int at = 0; at < operands.sizes[2]; at++)
      if (b[at] >= 0 && b[at] < length) result[int(b[at])] = a[at];
  });
}

// result = a, wherever b is true
inline void replace(const Operands& operands) {
  each_row(operands, [&](Line result, Line a, Line b) {
    for (int at = 0; at < operands.sizes[2]; at++) result[at] = b[at] ? a[at] : result[at];
  });
}
