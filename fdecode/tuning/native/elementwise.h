// The operators that work on one token's numbers. Each takes up to two operands, of up to three axes.
#pragma once

#include "functions.h"

struct Strided {
  float* data;
  const int32_t* strides;

  INLINE float* row(int outer, int middle) const {
    return data + int64_t(outer) * strides[0] + int64_t(middle) * strides[1];
  }
};

// `sizes` has the three axes. An operator with one operand gets it twice.
struct Operands {
  const int32_t* sizes;
  Strided result, a, b;
};

__attribute__((noinline)) inline Floats gather(const float* from, int stride, int count) {
  Floats vector = splat(*from);
  for (int lane = 1; lane < count && lane < LANES && stride; lane++) vector[lane] = from[lane * stride];
  return vector;
}

__attribute__((noinline)) inline void scatter(float* to, int stride, Floats vector, int count) {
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

// For the functions that a model needs only a few values of, such as a rotation's.
template <class Function>
void map_singly(const Operands& operands, Function function) {
  for (int outer = 0; outer < operands.sizes[0]; outer++)
    for (int middle = 0; middle < operands.sizes[1]; middle++)
      for (int at = 0; at < operands.sizes[2]; at++) {
        auto place = [&](const Strided& operand) { return operand.row(outer, middle) + at * operand.strides[2]; };
        *place(operands.result) = function(*place(operands.a), *place(operands.b));
      }
}

// The sum of `a * b` over the last axis.
inline void dot_products(const Operands& operands) {
  const int size = operands.sizes[2], a_step = operands.a.strides[2], b_step = operands.b.strides[2];
  const int dense = a_step == 1 && b_step <= 1 ? size / LANES * LANES : 0;
  for (int outer = 0; outer < operands.sizes[0]; outer++)
    for (int middle = 0; middle < operands.sizes[1]; middle++) {
      const float *a = operands.a.row(outer, middle), *b = operands.b.row(outer, middle);
      Floats sums{};
      for (int at = 0; at < dense; at += LANES) sums += load(a + at) * (b_step ? load(b + at) : splat(*b));
      float sum = total(sums)[0];
      for (int at = dense; at < size; at++) sum += a[at * a_step] * b[at * b_step];
      *operands.result.row(outer, middle) = sum;
    }
}
