// A model's step, as the instructions for one token. `kernels.py` mirrors these types.
#pragma once

#include "attention.h"
#include "weights.h"

// clang-format off
enum Operator : int32_t {
  MATMUL, ATTEND,  // these take all tokens at once, and the others one at a time
  EMBED, WRITE, EXPECT, DOT,
  COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, GREATER, POWER, HYPOT,
  ROOT, FLOOR, LOG, EXP, SIN, COS, TANH, SIGMOID, SILU, GELU, GELU_TANH,
};
// clang-format on

// Where an operand lies. The body of a program is its part up to the last attention, and the tail is the rest, which
// runs only for the tokens whose logits are wanted. What is made and used up between two matmuls is LOCAL to a worker.
enum Space : int32_t { CONSTANT, LOCAL, BODY, TAIL, LOGITS, SPACES };

struct Operand {
  Space space;
  int32_t offset, strides[3];
};

struct Instruction {
  Operator op;
  int32_t index;  // of its matrix, its scoring or its buffer
  int32_t sizes[3];
  Operand result, a, b;
};

struct Program {
  const Instruction* instructions;
  const Matrix* matrices;  // an embedding's is in plain rows
  const Scoring* scorings;
  float* constants;
  int64_t floats[SPACES];  // that a token has in each space
};
