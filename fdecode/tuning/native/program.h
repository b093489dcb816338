// A model's step, as the instructions for one token. `kernels.py` mirrors these types.
#pragma once

#include "attention.h"
#include "checkpoints.h"
#include "weights.h"

// clang-format off
enum Operator : int32_t {
  MATMUL, ROUTE, CONVOLVE, SCAN, ATTEND,  // these take all tokens at once, and the others one at a time
  EMBED, WRITE, EXPECT, DOT, TOP, TAKE, PUT, REPLACE,
  COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, GREATER, EQUAL, POWER, HYPOT,
  ROOT, FLOOR, LOG, LOG1P, EXP, EXPM1, SIN, COS, TANH, SIGMOID, SILU, SOFTPLUS, GELU, GELU_TANH,
};
// clang-format on

// Where an operand lies. The body of a program is its part up to the last layer that attends or recurs, and the tail is
// the rest, which runs only for the tokens whose logits are wanted. What is made and used up between two matmuls is
// LOCAL to a worker.
enum Space : int32_t { CONSTANT, LOCAL, BODY, TAIL, LOGITS, SPACES };

struct Operand {
  Space space;
  int32_t offset, strides[3];
};

struct Instruction {
  Operator op;
  int32_t index;     // of its matrix, its scoring, its buffer or its state; or the length that it chooses from
  int32_t sizes[3];  // for ROUTE: the experts, how many are chosen, and the step between their inputs
  Operand result, a, b;
};

struct Program {
  const Instruction* instructions;
  const Matrix* const* matrices;  // an embedding's is in plain rows, and experts have theirs side by side
  const Scoring* scorings;
  const StateForm* states;
  float* constants;
  int64_t floats[SPACES];  // that a token has in each space
};
