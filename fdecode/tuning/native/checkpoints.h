// The states of recurrent layers, as the kernels see them, and the way from one checkpoint to the next.
//
// The columns of a state do not meet. So a task holds a strip of them in its core's cache while it takes token after
// token, and touches memory only at a checkpoint. A token gets the same bits however its row was cut into calls.
#pragma once

#include "team.h"

// One layer's state in a checkpoint: `[heads][depth][width]`, or if it is transposed, `[heads][width][depth]`.
struct StateForm {
  int64_t offset, heads, depth, width;
  Format format;
  int64_t is_transposed;
  int64_t corrects;  // for a scan: whether it follows the delta rule
};

// One that is needed only within the call has room for a single state, which the layers use in turn.
struct Checkpoint {
  char* data;
  int64_t is_whole;

  char* state(const StateForm& form) const { return data + form.offset * is_whole; }
};

// Tokens of one row. `from` is null at the start of a row, and `to` is null if nothing goes on from there.
struct Piece {
  Checkpoint from, to;
  int64_t first, end;
};

// The pieces of a call. Those of tree `i` lie from `bounds[i]` to `bounds[i + 1]`, each after the one that it follows.
struct Forest {
  int64_t trees;
  const int64_t* bounds;
  const Piece* pieces;
};

// The `count` columns from `first` on of one head, as `[depth][stride]` floats.
struct Strip {
  const StateForm& form;
  int64_t head, first, count, stride;
  float* data;

  static int64_t bytes(const StateForm& form, int64_t stride) {
    return padded(form.depth, LANES) * stride * sizeof(float);
  }

  void read(const char* state) const {
    if (!state || count < stride) std::memset(data, 0, form.depth * stride * sizeof(float));
    if (!state) return;
    if (!form.is_transposed)
      return each_vector([&](float* own, int64_t at, int64_t n) { store(own, load_as(form.format, state, at, n)); });
    each_square([&](float* own, int64_t at, int64_t columns, int64_t rows) {
      Floats square[LANES];
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; lane++)
        square[lane] = lane < columns ? load_as(form.format, state, at + lane * form.depth, rows) : Floats{};
      transpose(square);
      for (int lane = 0; lane < lesser(rows, LANES); lane++) store(own + lane * stride, square[lane]);
    });
  }

  void prefetch(const char* state) const {
    for (int64_t at = 0; at < count * form.depth * bytes_of(form.format); at += CACHE_LINE)
      __builtin_prefetch(state + start() + at, 1);
  }

  // Meanwhile memory fetches from the `source` what a later task will read: of the next head, or the next strip.
  void write(char* state, const char* source) const {
    const char* ahead = source + start() + (form.heads > 1 ? form.width : stride) * form.depth * bytes_of(form.format);
    auto put = [&](int64_t at, Floats x, int64_t n) {
      __builtin_prefetch(ahead, 0, 2), ahead += lesser(n, LANES) * bytes_of(form.format);
      if (form.format == FLOAT32 && n >= LANES) store_past_cache((float*)state + at, x);
      else store_as(form.format, state, at, x, n);
    };
    if (!form.is_transposed) return each_vector([&](float* own, int64_t at, int64_t n) { put(at, load(own), n); });
    each_square([&](float* own, int64_t at, int64_t columns, int64_t rows) {
      Floats square[LANES];
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; lane++) square[lane] = lane < rows ? load(own + lane * stride) : Floats{};
      transpose(square);
      for (int lane = 0; lane < lesser(columns, LANES); lane++) put(at + lane * form.depth, square[lane], rows);
    });
  }

 private:
  // Where its share of the state's bytes begins. If the state is transposed, those are its own.
  int64_t start() const { return (head * form.width + first) * form.depth * bytes_of(form.format); }

  template <class Visit>
  INLINE void each_vector(Visit visit) const {
    for (int64_t row = 0; row < form.depth; row++)
      for (int64_t column = 0; column < count; column += LANES)
        visit(data + row * stride + column, (head * form.depth + row) * form.width + first + column, count - column);
  }

  template <class Visit>
  INLINE void each_square(Visit visit) const {
    for (int64_t column = 0; column < count; column += LANES)
      for (int64_t row = 0; row < form.depth; row += LANES)
        visit(data + row * stride + column, (head * form.width + first + column) * form.depth + row, count - column,
              form.depth - row);
  }
};

// Calls `step(strip, token)` for each strip of `stride` columns and each token, on the state before that token.
template <class Step>
void recur(Worker& worker, const Forest& forest, const StateForm& form, int64_t stride, Step step) {
  const int64_t strips = pieces(form.width, stride);
  worker.share(forest.trees * form.heads * strips, [&](int64_t task) {
    const int64_t tree = task / strips / form.heads, first = task % strips * stride;
    const int64_t head = task / strips % form.heads, count = lesser(stride, form.width - first);
    const Strip strip{form, head, first, count, stride, (float*)worker.scratch};
    const char* held = nullptr;  // the checkpoint that the strip now equals
    for (int64_t index = forest.bounds[tree]; index < forest.bounds[tree + 1]; index++) {
      const Piece& piece = forest.pieces[index];
      if (!held || held != piece.from.data) strip.read(piece.from.data ? piece.from.state(form) : nullptr);
      // A convolution's stores are too narrow to pass the cache, so their lines are fetched too.
      if (piece.to.data && form.depth < LANES) strip.prefetch(piece.to.state(form));
      for (int64_t token = piece.first; token < piece.end; token++) step(strip, token);
      if ((held = piece.to.data))
        strip.write(piece.to.state(form), (piece.from.data ? piece.from : piece.to).state(form));
    }
  });
}
