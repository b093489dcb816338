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
  int64_t is_latent;  // a key is then a token's rows in both buffers, side by side, and a value is the first of them
};

struct Attention {
  const Scoring& scoring;
  const Tables& tables;
  const float* queries;  // `[heads][dim]` for each token
  float* results;
  int64_t tokens, query_stride, result_stride;

  const Buffer& buffer(int which) const { return tables.buffers[scoring.buffer + which]; }
  int64_t groups() const { return buffer(0).heads; }
  int64_t key_dim() const { return buffer(0).dim + (scoring.is_latent ? buffer(1).dim : 0); }
  int64_t value_dim() const { return buffer(!scoring.is_latent).dim; }
};

// One head of one token. Its sums are relative to its highest score so far.
struct Query {
  Floats highest, weights;
  const float* query;
  float* sums;
  int64_t head, first, end;  // the positions that it sees
};

// The keys and values of up to SPAN positions from `start` on, and the tokens of a task that attend to them.
struct Span {
  int64_t start, length;
  int count, tokens[MOST_TOKENS];
  const char* rows[2][SPAN];  // in each of the two buffers
};

// How far a task has come: the tokens that still wait for the positions from `start` on.
struct Walk {
  int64_t first_token, tokens, start, end;
  int count = 0, waiting[MOST_TOKENS] = {};
};

// sums[row] = sums[row] * kept[row] + a[row] @ b, for `b` of `[count][width]`. Without `kept`, sums start from zero.
template <int ROWS = TILE_ROWS>
void multiply(int rows, const float* const* a, const float* b, int64_t count, int64_t width, float* const* sums,
              const float* kept) {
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
  const int64_t first_head, copies, group;  // `copies` heads of queries, which all read this group of keys
  const int64_t width;                      // of a padded value
  float *const keys, *const values;         // of one span: `[dim][SPAN]` and `[SPAN][width]`
  Query* const queries;

 public:
  HeadAttention(const Attention& job, int64_t first_head, int64_t copies, char* scratch)
      : job(job),
        first_head(first_head),
        copies(copies),
        group(first_head * job.groups() / job.scoring.heads),
        width(padded(job.value_dim(), TILE_WIDTH)),
        keys((float*)scratch),
        values(keys + (job.key_dim() + LANES) * SPAN),
        queries((Query*)(values + SPAN * width)) {}

  static int64_t scratch_bytes(const Attention& job) {
    const int64_t row = padded(job.value_dim(), TILE_WIDTH) * sizeof(float);
    const int64_t queries = lesser(job.tokens, MOST_TOKENS) * job.scoring.heads / job.groups();
    return SPAN * ((job.key_dim() + LANES) * sizeof(float) + row) + queries * (sizeof(Query) + row);
  }

  void run(int64_t first_token, int count) {
    int64_t first = INT64_MAX, end = 0;
    for (int64_t index = 0; index < count * copies; index++) {
      const Query& query = begin(index, first_token + index / copies, (float*)(queries + count * copies));
      first = lesser(first, query.first), end = greater(end, query.end);
    }
    // Each span is found one turn early, so that memory can fetch it during the work on the one before.
    Span spans[2];
    Walk walk{first_token, count, first / SPAN * SPAN - SPAN, end};
    find_next(walk, spans[0]);
    for (int turn = 0; spans[turn].length; turn ^= 1) {
      find_next(walk, spans[turn ^ 1]);
      load_span(spans[turn], spans[turn ^ 1]);
      attend(spans[turn]);
    }
    for (int64_t index = 0; index < count * copies; index++) finish(queries[index], first_token + index / copies);
  }

 private:
  const Query& begin(int64_t index, int64_t token, float* all_sums) {
    const int64_t own = first_head + index % copies, end = job.tables.lengths[token], window = job.scoring.window;
    const float* query = job.queries + token * job.query_stride + own * job.key_dim();
    float* sums = all_sums + index * width;
    for (int64_t at = 0; at < width; at += LANES) store(sums + at, Floats{});
    // A sink is a first key with no value. Without one the highest score starts finite, so that no NaN arises.
    const float* sinks = job.scoring.sinks;
    const Floats highest = splat(sinks ? sinks[own] : -1e38f), weights = {sinks ? 1.f : 0.f};
    return queries[index] = {highest, weights, query, sums, own, window ? greater(0, end - window) : 0, end};
  }

  // The span of the first waiting token, with all that share it. Its length is 0 if none is left.
  void find_next(Walk& walk, Span& span) const {
    span.length = span.count = 0;
    while (!walk.count) {
      if ((walk.start += SPAN) >= walk.end) return;
      for (int token = 0; token < walk.tokens; token++) {
        const Query& query = queries[token * copies];
        if (query.end > walk.start && query.first < walk.start + SPAN) walk.waiting[walk.count++] = token;
      }
    }
    const int64_t leader = walk.first_token + walk.waiting[0], start = span.start = walk.start;
    for (int index = 0, count = std::exchange(walk.count, 0); index < count; index++) {
      const int token = walk.waiting[index];
      if (!share_span(leader, walk.first_token + token, start)) walk.waiting[walk.count++] = token;
      else
        span.tokens[span.count++] = token,
        span.length = greater(span.length, lesser(SPAN, queries[token * copies].end - start));
    }
    const Buffer first = job.buffer(0), second = job.buffer(1);
    for (int key = 0; key < span.length; key++) {
      const int64_t slot = job.tables.slot(leader, start + key);
      span.rows[0][key] = first.row(slot, group), span.rows[1][key] = second.row(slot, group);
    }
  }

  bool share_span(int64_t a, int64_t b, int64_t start) const {
    const Tables& tables = job.tables;
    const int64_t last = start + SPAN - 1;
    if (tables.starts[a] == tables.starts[b]) return true;
    return last < lesser(tables.lengths[a], tables.lengths[b]) && tables.slot(a, last) == tables.slot(b, last);
  }

  void load_span(const Span& span, const Span& next) {
    const Buffer &first = job.buffer(0), &second = job.buffer(1);
    const bool is_whole = first.dim % LANES == 0 && second.dim % LANES == 0 && job.value_dim() == width;
    if (first.format == FLOAT32 && second.format == FLOAT32 && is_whole)
      load_span(span, next, [](const Buffer&, const char* row, int64_t at) { return load((const float*)row + at); });
    else
      load_span(span, next, [](const Buffer& from, const char* row, int64_t at) {
        return load_as(from.format, row, at, greater(0, from.dim - at));
      });
  }

  template <class Read>
  void load_span(const Span& span, const Span& next, Read read) {
    const int which = !job.scoring.is_latent;  // the buffer of the values
    load_keys(span, next, 0, read);
    if (job.scoring.is_latent) load_keys(span, next, 1, read);
    const Buffer from = job.buffer(which);
    const int64_t length = span.length, width = this->width;
    const char *const *rows = span.rows[which], *const *later = next.rows[which];
    float* values = this->values;
    for (int key = 0; key < length; key++)
      for (int64_t at = 0; at < width; at += LANES) {
        store(values + key * width + at, read(from, rows[key], at));
        if (key < next.length) __builtin_prefetch(later[key] + at * bytes_of(from.format), 0, 2);
      }
  }

  template <class Read>
  INLINE void load_keys(const Span& span, const Span& next, int which, Read read) {
    const Buffer from = job.buffer(which);
    const int64_t length = span.length;
    float* keys = this->keys + which * job.buffer(0).dim * SPAN;
    for (int key = 0; key < SPAN; key += LANES)
      for (int64_t at = 0; at < from.dim; at += LANES) {
        Floats square[LANES] = {};
        if (key < length) {
#pragma GCC unroll 16
          for (int lane = 0; lane < LANES; lane++)
            square[lane] = read(from, span.rows[which][lesser(key + lane, length - 1)], at);
          transpose(square);
        }
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) store(keys + (at + lane) * SPAN + key, square[lane]);
        for (int lane = key; lane < lesser(key + LANES, next.length); lane++)
          __builtin_prefetch(next.rows[which][lane] + at * bytes_of(from.format), 0, 2);
      }
  }

  void attend(const Span& span) {
    alignas(CACHE_LINE) float scores[TILE_ROWS][SPAN];
    for (int64_t first = 0, token = 0, copy = 0; first < span.count * copies; first += TILE_ROWS) {
      const int rows = lesser(TILE_ROWS, span.count * copies - first);
      Query* tile[TILE_ROWS];
      const float* vectors[TILE_ROWS];
      float *weights[TILE_ROWS], *sums[TILE_ROWS], kept[TILE_ROWS];
      int64_t seen = 0;
      for (int row = 0; row < rows; row++) {
        tile[row] = queries + span.tokens[token] * copies + copy;
        vectors[row] = tile[row]->query, sums[row] = tile[row]->sums, weights[row] = scores[row];
        seen = greater(seen, lesser(span.length, tile[row]->end - span.start));
        if (++copy == copies) copy = 0, token++;
      }
      multiply(rows, vectors, keys, job.key_dim(), SPAN, weights, nullptr);
      for (int row = 0; row < rows; row++) kept[row] = weigh(*tile[row], scores[row], span.start);
      multiply(rows, weights, values, seen, width, sums, kept);
    }
  }

  // Turns a span's scores into weights. Returns the factor by which the query's earlier sums shrink.
  INLINE float weigh(Query& query, float* scores, int64_t start) const {
    const Scoring& scoring = job.scoring;
    const float scale = scoring.scale, softcap = scoring.softcap;
    Floats parts[SPAN / LANES], highest = query.highest;
    Ints places = lane_numbers(EVERY_LANE) + int(start);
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
    const int64_t dim = job.value_dim();
    const Floats inverse = 1 / total(query.weights);
    float* result = job.results + token * job.result_stride + query.head * dim;
    for (int64_t at = 0; at < dim; at += LANES) store_some(result + at, load(query.sums + at) * inverse, dim - at);
  }
};

// A task is one group of heads for a run of tokens. Runs are as long as they can be while every worker has an equal
// share, and a group is split only if some worker would have none.
inline void attention(Worker& worker, const Attention& job) {
  int64_t groups = job.groups(), runs = pieces(job.tokens, MOST_TOKENS);
  while (groups * runs < worker.team_size && job.scoring.heads % (2 * groups) == 0) groups *= 2;
  while (runs < job.tokens && groups * runs % worker.team_size && groups * runs < 4 * worker.team_size) runs++;
  const int64_t copies = job.scoring.heads / groups;
  worker.share(groups * runs, [&](int64_t task) {
    const int64_t run = task % runs, first = run * job.tokens / runs;
    HeadAttention(job, task / runs * copies, copies, worker.scratch).run(first, (run + 1) * job.tokens / runs - first);
  });
}
