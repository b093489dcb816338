// The operators that work on one token's numbers. Each takes up to two operands, of up to three axes.
#pragma once

#include "functions.h"

struct Line {
  float* data;
  int step;

  INLINE float& operator[](int at) const { return data[at * step]; }
};

struct Strided {
  float* data;
  const int32_t* strides;

  INLINE float* row(int outer, int middle) const {
    return data + int64_t(outer) * strides[0] + int64_t(middle) * strides[1];
  }

  INLINE Line line(int outer, int middle) const { return {row(outer, middle), strides[2]}; }
};

// `sizes` has the three axes. An operator with one operand gets it twice.
struct Operands {
  const int32_t* sizes;
  Strided result, a, b;
};

// The even lanes of a vector, and the odd ones of the one that starts at its last lane.
struct EverySecond {
  static constexpr int lane(int index) { return 2 * index + (2 * index >= LANES); }
};

__attribute__((noinline)) inline Floats gather(const float* from, int stride, int count) {
  if (stride == 1) return load_some(from, count);
  if (stride == 2 && count >= LANES) return shuffle<EverySecond>(load(from), load(from + LANES - 1), EVERY_LANE);
  Floats vector = splat(*from);
  for (int lane = 1; lane < count && lane < LANES && stride; lane++) vector[lane] = from[lane * stride];
  return vector;
}

__attribute__((noinline)) inline void scatter(float* to, int stride, Floats vector, int count) {
  if (stride == 1) return store_some(to, vector, count);
  for (int lane = 0; lane < count && lane < LANES; lane++) to[lane * stride] = vector[lane];
}

template <class Function>
void map(const Operands& operands, Function function) {
  const int size = operands.sizes[2], step = operands.result.strides[2];
  const int a_step = operands.a.strides[2], b_step = operands.b.strides[2];
  const int dense = step == 1 && a_step == 1 && b_step <= 1 ? size / LANES * LANES : 0;
  for (int outer = 0; outer < operands.sizes[0]; outer++)
    for (int middle = 0; middle < operands.sizes[1]; middle++) {
      const float *a = operands.a.row(outer, middle), *b = operands.b.row(outer, middle);
      float* result = operands.result.row(outer, middle);
      for (int at = 0; at < dense; at += LANES)
        store(result + at, function(load(a + at), b_step ? load(b + at) : splat(*b)));
      for (int at = dense; at < size; at += LANES) {
        const Floats value =
            function(gather(a + at * a_step, a_step, size - at), gather(b + at * b_step, b_step, size - at));
        scatter(result + at * step, step, value, size - at);
      }
    }
}

// Calls `visit(result, a, b)` on the rows along the last axis.
template <class Visit>
void each_row(const Operands& operands, Visit visit) {
  for (int outer = 0; outer < operands.sizes[0]; outer++)
    for (int middle = 0; middle < operands.sizes[1]; middle++)
      visit(operands.result.line(outer, middle), operands.a.line(outer, middle), operands.b.line(outer, middle));
}

// For the functions that a model needs only a few values of, such as a rotation's.
template <class Function>
void map_singly(const Operands& operands, Function function) {
  each_row(operands, [&](Line result, Line a, Line b) {
    for (int at = 0; at < operands.sizes[2]; at++) result[at] = function(a[at], b[at]);
  });
}

// The same as below, where neighbouring results have neighbouring terms, as in a weighted sum of rows.
inline void weighted_sums(const Operands& operands) {
  const int width = operands.sizes[1], a_step = operands.a.strides[2], b_step = operands.b.strides[2];
  for (int outer = 0; outer < operands.sizes[0]; outer++)
    for (int middle = 0; middle < width; middle += LANES) {
      const float *a = operands.a.row(outer, middle), *b = operands.b.row(outer, middle);
      Floats sums{};
      for (int at = 0; at < operands.sizes[2]; at++)
        sums += load_some(a + at * a_step, width - middle) * b[at * b_step];
      store_some(operands.result.row(outer, middle), sums, width - middle);
    }
}

// The sum of `a * b` over the last axis.
inline void dot_products(const Operands& operands) {
  if (operands.result.strides[1] == 1 && operands.a.strides[1] == 1 && operands.b.strides[1] == 0)
    return weighted_sums(operands);
  const int size = operands.sizes[2];
  each_row(operands, [&](Line result, Line a, Line b) {
    const int dense = a.step == 1 && b.step <= 1 ? size / LANES * LANES : 0;
    Floats sums{};
    for (int at = 0; at < dense; at += LANES) sums += load(a.data + at) * (b.step ? load(b.data + at) : splat(b[0]));
    float sum = total(sums)[0];
    for (int at = dense; at < size; at++) sum += a[at] * b[at];
    result[0] = sum;
  });
}
