// What Python calls: one layer, or a whole program.

#include "experts.h"
#include "program.h"
#include "recurrence.h"
#include "selection.h"

namespace {

constexpr int TOKENS_IN_A_TASK = 4;

// One call of a program, on `tokens` tokens.
struct Call {
  const Program& program;
  int64_t tokens;
  float* spaces[SPACES];
  Tables tables[2];        // of self-attention, and of cross-attention
  const int64_t* written;  // the slot of each token, or 0 if it is stored already
  Forest forest;

  int64_t stride(Operand operand) const { return operand.space < BODY ? 0 : program.floats[operand.space]; }
  float* first(Operand operand) const { return spaces[operand.space] + operand.offset; }

  Matmul matmul_of(const Instruction& in) const {
    return {*program.matrices[in.index], first(in.a), first(in.result), tokens, stride(in.a), stride(in.result)};
  }

  Attention attention_of(const Instruction& in) const {
    const Scoring& scoring = program.scorings[in.index];
    return {scoring, tables[scoring.tables], first(in.a), first(in.result), tokens, stride(in.a), stride(in.result)};
  }

  Routed routed_of(const Instruction& in) const {
    const auto [count, chosen, step] = in.sizes;
    return {program.matrices[in.index],
            count,
            chosen,
            tokens,
            first(in.a),
            first(in.b),
            first(in.result),
            stride(in.a),
            stride(in.b),
            stride(in.result),
            step};
  }

  Recurrence recurrence_of(const Instruction& in) const {
    return {program.states[in.index], forest, first(in.a), first(in.result), stride(in.a), stride(in.result)};
  }

  int64_t scratch_bytes(const Instruction& in) const {
    switch (in.op) {
      case MATMUL: return matmul_scratch_bytes(program.matrices[in.index]->inputs);
      case ROUTE: return routed_scratch_bytes(routed_of(in));
      case CONVOLVE: return Strip::bytes(program.states[in.index], CHANNELS);
      case SCAN: return Strip::bytes(program.states[in.index], SCAN_WIDTH);
      case ATTEND: return HeadAttention::scratch_bytes(attention_of(in));
      default: return 0;
    }
  }

  int64_t scratch_bytes(const Instruction* in, const Instruction* end) const {
    int64_t bytes = program.floats[LOCAL] * sizeof(float);
    for (; in < end; in++)
      if (in->op <= ATTEND) bytes = greater(bytes, scratch_bytes(*in));
    return bytes;
  }

  void run(Worker& worker, const Instruction* in, const Instruction* end) const {
    for (const Instruction* next = in; in < end && !worker.was_stopped(); in++) {
      if (next <= in && tokens <= PANEL) {  // with more, memory is not what a matmul waits for
        for (next = in + 1; next < end && next->op != MATMUL;) next++;
        if (next < end) expect(worker, *program.matrices[next->index]);
      }
      switch (in->op) {
        case MATMUL: matmul(worker, matmul_of(*in)); break;
        case ROUTE: routed_matmul(worker, routed_of(*in)); break;
        case CONVOLVE: convolve(worker, recurrence_of(*in), first(in->b)); break;
        case SCAN: scan(worker, recurrence_of(*in)); break;
        case ATTEND: attention(worker, attention_of(*in)); break;
        default: in = run_stage(worker, in, end) - 1;
      }
    }
  }

  // Runs instructions until one takes all tokens. They go a token at a time, so that its numbers stay in cache.
  const Instruction* run_stage(Worker& worker, const Instruction* begin, const Instruction* limit) const {
    const Instruction* end = begin;
    while (end < limit && end->op > ATTEND) end++;
    const int64_t tasks = lesser(tokens, greater(worker.team_size, tokens / TOKENS_IN_A_TASK));
    worker.share(tasks, [&](int64_t task) {
      for (int64_t token = task * tokens / tasks; token < (task + 1) * tokens / tasks; token++) {
        float* own[SPACES] = {spaces[CONSTANT], (float*)worker.scratch};
        for (int space = BODY; space < SPACES; space++) own[space] = spaces[space] + token * program.floats[space];
        for (const Instruction* in = begin; in < end; in++)
          if (!execute(*in, own, token)) worker.stop();
      }
    });
    return end;
  }

  // Returns false if the token is one that the program was not recorded for.
  bool execute(const Instruction& in, float* const* own, int64_t token) const {
    auto place = [&](const Operand& operand) { return Strided{own[operand.space] + operand.offset, operand.strides}; };
    const Operands all{in.sizes, place(in.result), place(in.a), place(in.b)};
    switch (in.op) {
      case EMBED: return embed(*program.matrices[in.index], *all.a.data, all.result.data);
      case EXPECT: return *all.a.data == *all.b.data;
      case WRITE:
        if (written[token]) tables[0].buffers[in.index].write(written[token], all.a.data);
        break;
      case DOT: dot_products(all); break;
      case TOP: top_indices(all, in.index); break;
      case TAKE: take(all, in.index); break;
      case PUT: put(all, in.index); break;
      case REPLACE: replace(all); break;
      case COPY: map(all, [](Floats a, Floats) { return a; }); break;
      case ADD: map(all, [](Floats a, Floats b) { return a + b; }); break;
      case SUBTRACT: map(all, [](Floats a, Floats b) { return a - b; }); break;
      case MULTIPLY: map(all, [](Floats a, Floats b) { return a * b; }); break;
      case DIVIDE: map(all, [](Floats a, Floats b) { return a / b; }); break;
      case MAXIMUM: map(all, [](Floats a, Floats b) { return (a > b) | (a != a) ? a : b; }); break;
      case MINIMUM: map(all, [](Floats a, Floats b) { return (a < b) | (a != a) ? a : b; }); break;
      case GREATER: map_singly(all, [](float a, float b) { return a > b; }); break;
      case EQUAL: map_singly(all, [](float a, float b) { return a == b; }); break;
      case POWER: map_singly(all, [](float a, float b) { return __builtin_powf(a, b); }); break;
      case HYPOT: map_singly(all, [](float a, float b) { return __builtin_hypotf(a, b); }); break;
      case ROOT: map_singly(all, [](float a, float) { return __builtin_sqrtf(a); }); break;
      case FLOOR: map_singly(all, [](float a, float) { return __builtin_floorf(a); }); break;
      case LOG: map_singly(all, [](float a, float) { return __builtin_logf(a); }); break;
      case LOG1P: map_singly(all, [](float a, float) { return __builtin_log1pf(a); }); break;
      case EXPM1: map_singly(all, [](float a, float) { return __builtin_expm1f(a); }); break;
      case SIN: map_singly(all, [](float a, float) { return __builtin_sinf(a); }); break;
      case COS: map_singly(all, [](float a, float) { return __builtin_cosf(a); }); break;
      case EXP: map(all, [](Floats a, Floats) { return exponential(a); }); break;
      case TANH: map(all, [](Floats a, Floats) { return hyperbolic_tangent(a); }); break;
      case SIGMOID: map(all, [](Floats a, Floats) { return sigmoid(a); }); break;
      case SILU: map(all, [](Floats a, Floats) { return a * sigmoid(a); }); break;
      case SOFTPLUS: map_singly(all, [](float a, float) { return softplus(a); }); break;
      case GELU: map(all, [](Floats a, Floats) { return gelu(a); }); break;
      case GELU_TANH: map(all, [](Floats a, Floats) { return gelu_tanh(a); }); break;
      default: break;
    }
    return true;
  }

  static bool embed(const Matrix& table, float id, float* to) {
    if (!(id >= 0 && id < table.outputs)) return false;
    for (int64_t at = 0, width = table.inputs; at < width; at += LANES)
      store_some(to + at, load_as(table.format, table.weight, int64_t(id) * width + at, width - at), width - at);
    return true;
  }
};

}  // namespace

extern "C" int32_t fdecode_block() { return BLOCK; }

// `x` and `y` are contiguous.
extern "C" Status fdecode_linear(const Matrix* matrix, const float* x, float* y, int64_t rows) {
  const Matmul job{*matrix, x, y, rows, matrix->inputs, matrix->outputs};
  return run_team(matmul_scratch_bytes(matrix->inputs), [&](Worker& worker) { matmul(worker, job); });
}

// `x` is `[tokens][chosen][inputs]`, or `[tokens][inputs]` if it `is_common`. All three are contiguous.
extern "C" Status fdecode_route(const Matrix* experts, const float* x, const float* choices, float* y, int64_t count,
                                int64_t tokens, int64_t chosen, int64_t is_common) {
  const int64_t step = is_common ? 0 : experts->inputs, x_stride = is_common ? experts->inputs : chosen * step;
  const Routed job{experts, count, chosen, tokens, x, choices, y, x_stride, chosen, chosen * experts->outputs, step};
  return run_team(routed_scratch_bytes(job), [&](Worker& worker) { routed_matmul(worker, job); });
}

// One layer's attention. `queries` and `results` are contiguous, and `buffers` are its keys and its values.
extern "C" Status fdecode_attend(const Scoring* scoring, const Buffer* buffers, const int64_t* slots,
                                 const int64_t* starts, const int64_t* lengths, const float* queries, float* results,
                                 int64_t tokens) {
  const Tables tables{buffers, slots, starts, lengths};
  const int64_t heads = scoring->heads;
  const Attention job{*scoring, tables, queries, results, tokens, heads * buffers[0].dim, heads * buffers[1].dim};
  return run_team(HeadAttention::scratch_bytes(job), [&](Worker& worker) { attention(worker, job); });
}

// Runs instructions `first` to `end`. `columns` has a row of `tokens` entries for each of: ids, positions, the slots
// to write, and the starts and lengths of self-attention and then, if `cross_buffers` is given, of cross-attention. A
// token's first two floats in `body` are its id and its position. If `body` or `tail` is null, it is not kept. `trees`
// has a forest's number of trees, its bounds and its pieces, if the model has recurrent layers.
extern "C" Status fdecode_run(const Program* program, int64_t first, int64_t end, int64_t tokens, float* body,
                              float* tail, float* logits, const int64_t* columns, const int64_t* slots,
                              const Buffer* buffers, const int64_t* cross_slots, const Buffer* cross_buffers,
                              const int64_t* trees) {
  const int64_t* floats = program->floats;
  const Memory own(tokens * ((body ? 0 : floats[BODY]) + (logits && !tail ? floats[TAIL] : 0)) * sizeof(float));
  if (!own.data) return OUT_OF_MEMORY;
  tail = tail ? tail : (float*)own.data + (body ? 0 : tokens * floats[BODY]);
  body = body ? body : (float*)own.data;
  auto column = [&](int index) { return columns + index * tokens; };
  for (int64_t token = 0; token < tokens && first == 0; token++)
    for (int input = 0; input < 2; input++) body[token * floats[BODY] + input] = column(input)[token];
  const Tables self{buffers, slots, column(3), column(4)}, cross{cross_buffers, cross_slots, column(5), column(6)};
  const Forest forest = trees ? Forest{*trees, trees + 1, (const Piece*)(trees + *trees + 2)} : Forest{};
  const Call call{*program,      tokens,    {program->constants, nullptr, body, tail, logits},
                  {self, cross}, column(2), forest};
  const Instruction *begin = program->instructions + first, *limit = program->instructions + end;
  return run_team(call.scratch_bytes(begin, limit), [&](Worker& worker) { call.run(worker, begin, limit); });
}
