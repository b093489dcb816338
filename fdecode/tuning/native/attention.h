// Attention that follows the cache's tables.
//
// It goes through the positions in spans of SPAN keys, with a running softmax. A span that several tokens share is
// loaded once for them all. Spans start at fixed positions, and no query's arithmetic depends on another's, so a token
// gets the same bits whatever runs beside it, and however its prompt was cut into calls.
#pragma once

#include "cache.h"
#include "functions.h"
#include "team.h"

constexpr int SPAN = 64, MOST_TOKENS = 64;  // the latter in one task
constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS == 32 ? 4 : 2, TILE_WIDTH = TILE_VECTORS * LANES;

// One layer's settings. A window or a softcap of 0 is none.
struct Scoring {
  int64_t tables, buffer, heads, window;
  double scale, softcap;
  const float* sinks;  // for each head, or null
  const float* bias;   // `[heads][bias_length + SPAN]`, or null. A token's own position has entry `bias_length - 1`
  int64_t bias_length;
};

struct Attention {
  const Scoring& scoring;
  const Tables& tables;
  const float* queries;  // `[heads][dim]` for each token
  float* results;
  int64_t tokens, query_stride, result_stride;

  const Buffer& keys() const { return tables.buffers[scoring.buffer]; }
  const Buffer& values() const { return tables.buffers[scoring.buffer + 1]; }
};

// One head of one token. Its sums are relative to its highest score so far.
struct Query {
  Floats highest, weights;
  const float* query;
  float* sums;
  int64_t head, first, end;  // the positions that it sees
};

// sums[row] = sums[row] * kept[row] + a[row] @ b, for `b` of `[count][width]`. Without `kept`, sums start from zero.
template <int ROWS = TILE_ROWS>
void multiply(int rows, const float* const* a, const float* b, int64_t count, int64_t width, float* const* sums, const float* kept) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply<ROWS - 1>(rows, a, b, count, width, sums, kept);
  for (int64_t column = 0; column < width; column += TILE_WIDTH) {
    Floats held[ROWS * TILE_VECTORS];
#pragma GCC unroll 24
    for (int each = 0; each < ROWS * TILE_VECTORS; each++) {
      const int row = each / TILE_VECTORS;
      held[each] = kept ? load(sums[row] + column + each % TILE_VECTORS * LANES) * kept[row] : Floats{};
    }
    for (int64_t at = 0; at < count; at++)
#pragma GCC unroll 24
      for (int each = 0; each < ROWS * TILE_VECTORS; each++)
        held[each] += a[each / TILE_VECTORS][at] * load(b + at * width + column + each % TILE_VECTORS * LANES);
#pragma GCC unroll 24
    for (int each = 0; each < ROWS * TILE_VECTORS; each++)
      store(sums[each / TILE_VECTORS] + column + each % TILE_VECTORS * LANES, held[each]);
  }
}

// Some tokens' attention through one head of keys and values, in a worker's scratch memory.
class HeadAttention {
  const Attention& job;
  const int64_t head, copies, width;  // `copies` heads of queries share this head. `width` is that of a padded value
  float *const keys, *const values;   // of one span: `[dim][SPAN]` and `[SPAN][width]`
  Query* const queries;

 public:
  HeadAttention(const Attention& job, int64_t head, char* scratch)
      : job(job), head(head), copies(job.scoring.heads / job.keys().heads), width(padded(job.values().dim, TILE_WIDTH)),
        keys((float*)scratch), values(keys + padded(job.keys().dim, LANES) * SPAN), queries((Query*)(values + SPAN * width)) {}

  static int64_t scratch_bytes(const Attention& job) {
    const int64_t row = padded(greater(job.keys().dim, job.values().dim), TILE_WIDTH) * sizeof(float);
    return 2 * SPAN * row + MOST_TOKENS * job.scoring.heads / job.keys().heads * (sizeof(Query) + row);
  }

  void run(int64_t first_token, int count) {
    int64_t first = INT64_MAX, end = 0;
    for (int64_t index = 0; index < count * copies; index++) {
      const Query& query = begin(index, first_token + index / copies, (float*)(queries + count * copies));
      first = lesser(first, query.first), end = greater(end, query.end);
    }
    for (int64_t start = first / SPAN * SPAN; start < end; start += SPAN) {
      int waiting[MOST_TOKENS], left = 0;
      for (int token = 0; token < count; token++)
        if (queries[token * copies].end > start && queries[token * copies].first < start + SPAN) waiting[left++] = token;
      while (left) left = serve_first(waiting, left, first_token, start);
    }
    for (int64_t index = 0; index < count * copies; index++) finish(queries[index], first_token + index / copies);
  }

 private:
  const Query& begin(int64_t index, int64_t token, float* all_sums) {
    const int64_t own = head * copies + index % copies, end = job.tables.lengths[token], window = job.scoring.window;
    const float* query = job.queries + token * job.query_stride + own * job.keys().dim;
    float* sums = all_sums + index * width;
    for (int64_t at = 0; at < width; at += LANES) store(sums + at, Floats{});
    // A sink is a first key with no value. Without one the highest score starts finite, so that no NaN arises.
    const float* sinks = job.scoring.sinks;
    const Floats highest = splat(sinks ? sinks[own] : -1e38f), weights = {sinks ? 1.f : 0.f};
    return queries[index] = {highest, weights, query, sums, own, window ? greater(0, end - window) : 0, end};
  }

  // Runs a span for the first waiting token and all that share it. Returns how many still wait.
  int serve_first(int* waiting, int count, int64_t first_token, int64_t start) {
    const int64_t leader = first_token + waiting[0];
    int sharers[MOST_TOKENS], found = 0, left = 0;
    int64_t length = 0;
    for (int index = 0; index < count; index++) {
      const int token = waiting[index];
      if (share_span(leader, first_token + token, start))
        sharers[found++] = token, length = greater(length, lesser(SPAN, queries[token * copies].end - start));
      else waiting[left++] = token;
    }
    load_span(leader, start, length);
    attend(sharers, found, start, length);
    return left;
  }

  bool share_span(int64_t a, int64_t b, int64_t start) const {
    const Tables& tables = job.tables;
    const int64_t last = start + SPAN - 1;
    if (tables.starts[a] == tables.starts[b]) return true;
    return last < lesser(tables.lengths[a], tables.lengths[b]) && tables.slot(a, last) == tables.slot(b, last);
  }

  void load_span(int64_t token, int64_t start, int64_t length) {
    const Buffer key_buffer = job.keys(), value_buffer = job.values();
    const char *key_rows[SPAN], *value_rows[SPAN];
    for (int key = 0; key < length; key++) {
      const int64_t slot = job.tables.slot(token, start + key);
      key_rows[key] = key_buffer.row(slot, head), value_rows[key] = value_buffer.row(slot, head);
    }
    for (int key = 0; key < length; key++)
      for (int64_t at = 0; at < width; at += LANES)
        store(values + key * width + at, load_as(value_buffer.format, value_rows[key], at, greater(0, value_buffer.dim - at)));
    for (int key = 0; key < SPAN; key += LANES)
      for (int64_t at = 0; at < key_buffer.dim; at += LANES) {
        Floats square[LANES] = {};
        if (key < length) {
          for (int lane = 0; lane < LANES; lane++)
            square[lane] = load_as(key_buffer.format, key_rows[lesser(key + lane, length - 1)], at, key_buffer.dim - at);
          transpose(square);
        }
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) store(keys + (at + lane) * SPAN + key, square[lane]);
      }
  }

  void attend(const int* tokens, int count, int64_t start, int64_t length) {
    alignas(CACHE_LINE) float scores[TILE_ROWS][SPAN];
    for (int64_t first = 0; first < count * copies; first += TILE_ROWS) {
      const int rows = lesser(TILE_ROWS, count * copies - first);
      Query* tile[TILE_ROWS];
      const float* vectors[TILE_ROWS];
      float *weights[TILE_ROWS], *sums[TILE_ROWS], kept[TILE_ROWS];
      int64_t seen = 0;
      for (int row = 0; row < rows; row++) {
        tile[row] = queries + tokens[(first + row) / copies] * copies + (first + row) % copies;
        vectors[row] = tile[row]->query, sums[row] = tile[row]->sums, weights[row] = scores[row];
        seen = greater(seen, lesser(length, tile[row]->end - start));
      }
      multiply(rows, vectors, keys, job.keys().dim, SPAN, weights, nullptr);
      for (int row = 0; row < rows; row++) kept[row] = weigh(*tile[row], scores[row], start);
      multiply(rows, weights, values, seen, width, sums, kept);
    }
  }

  // Turns a span's scores into weights. Returns the factor by which the query's earlier sums shrink.
  INLINE float weigh(Query& query, float* scores, int64_t start) const {
    const Scoring& scoring = job.scoring;
    const float scale = scoring.scale, softcap = scoring.softcap;
    Floats parts[SPAN / LANES], highest = query.highest;
    Ints places;
    for (int lane = 0; lane < LANES; lane++) places[lane] = start + lane;
#pragma GCC unroll 16
    for (int part = 0; part < SPAN / LANES; part++, places += LANES) {
      Floats score = load(scores + part * LANES) * scale;
      if (softcap) score = hyperbolic_tangent(score / softcap) * softcap;
      if (scoring.bias) {
        const float* own = scoring.bias + query.head * (scoring.bias_length + SPAN) + scoring.bias_length - query.end;
        score += load(own + start + part * LANES);
      }
      parts[part] = (Words)(places - int(query.first)) < uint32_t(query.end - query.first) ? score : splat(-INFINITE);
      highest = larger(parts[part], highest);
    }
    highest = largest(highest);
    const Floats kept = exponential(query.highest - highest);
    query.highest = highest, query.weights *= kept;
#pragma GCC unroll 16
    for (int part = 0; part < SPAN / LANES; part++) {
      const Floats weights = exponential(parts[part] - highest);
      store(scores + part * LANES, weights), query.weights += weights;
    }
    return kept[0];
  }

  void finish(const Query& query, int64_t token) const {
    const int64_t dim = job.values().dim;
    const Floats inverse = 1 / total(query.weights);
    float* result = job.results + token * job.result_stride + query.head * dim;
    for (int64_t at = 0; at < dim; at += LANES) store_some(result + at, load(query.sums + at) * inverse, dim - at);
  }
};

// A task is one head for a run of tokens. Runs are as long as they can be while every worker has an equal share.
inline void attention(Worker& worker, const Attention& job) {
  const int64_t heads = job.keys().heads;
  int64_t runs = pieces(job.tokens, MOST_TOKENS);
  while (runs < job.tokens && heads * runs % worker.team_size && heads * runs < 4 * worker.team_size) runs++;
  worker.share(heads * runs, [&](int64_t task) {
    const int64_t run = task % runs, first = run * job.tokens / runs;
    HeadAttention(job, task / runs, worker.scratch).run(first, (run + 1) * job.tokens / runs - first);
  });
}
