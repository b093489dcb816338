// y = x @ weight.T + bias. Each sum adds its terms in the order of the inputs, so a row gets the same bits in any
// batch.
#pragma once

#include "bfloat16_tile.h"
#include "float_tile.h"
#include "integer_tile.h"
#include "team.h"

constexpr int PANEL = 48;         // rows that share one pass over the weight
constexpr int READ_AHEAD = 4096;  // bytes

struct Matmul {
  const Matrix& matrix;
  const float* x;
  float* y;
  int64_t rows, x_stride, y_stride;
};

constexpr int64_t matmul_scratch_bytes(int64_t inputs) { return PANEL * padded(inputs, GROUP) * sizeof(float); }

// Tiles are compiled for a few heights. The rows that one has too many are zeros.
constexpr int height_for(int rows) { return rows <= 2 ? rows : rows <= 8 ? padded(rows, 2) : 12; }

template <class Tile, int ROWS = Tile::MOST_ROWS>
void run_tile(const Matmul& job, const typename Tile::Inputs* inputs, int64_t first_row, int rows, int64_t block,
              int64_t ahead) {
  if constexpr (ROWS > 1) {
    constexpr int SHORTER = ROWS == 2 ? 1 : ROWS == 12 ? 8 : ROWS - 2;
    if (rows <= SHORTER) return run_tile<Tile, SHORTER>(job, inputs, first_row, rows, block, ahead);
  }
  const Matrix& matrix = job.matrix;
  const int64_t groups = pieces(matrix.inputs, GROUP), output = block * BLOCK;
  for (int row = 0; row < rows; row++)
    for (int at = 0; at < BLOCK; at += CACHE_LINE / 4)
      __builtin_prefetch(job.y + (first_row + row) * job.y_stride + output + at, 1);
  Floats sums[ROWS][2];
#pragma GCC unroll 24
  for (int each = 0; each < 2 * ROWS; each++)
    sums[each / 2][each % 2] = matrix.bias ? load(matrix.bias + output + each % 2 * LANES) : Floats{};
  Tile::add(inputs, {matrix.weight + block * groups * Tile::Weights::BYTES}, groups, ahead, sums);
  float results[ROWS][BLOCK];
#pragma GCC unroll 24
  for (int each = 0; each < 2 * ROWS; each++) store(results[each / 2] + each % 2 * LANES, sums[each / 2][each % 2]);
  for (int row = 0; row < rows; row++) {
    float* to = job.y + (first_row + row) * job.y_stride + output;
    if (output + BLOCK <= matrix.outputs) std::memcpy(to, results[row], sizeof results[row]);
    else std::memcpy(to, results[row], (matrix.outputs - output) * sizeof(float));
  }
}

// Lays a tile's inputs out as `[groups][height]`.
template <class Tile>
void copy_inputs(const Matmul& job, typename Tile::Inputs* inputs, int64_t first_row, int rows) {
  const Matrix matrix = job.matrix;
  for (int row = 0, height = height_for(rows); row < height; row++) {
    const float* from = job.x + (first_row + row) * job.x_stride;
    for (int64_t group = 0; group * GROUP < matrix.inputs; group++) {
      InputGroup values;
      read_group<Tile::Weights::FORMAT>(values, matrix, from, row < rows ? matrix.inputs : 0, group);
      inputs[group * height + row].fill(values);
    }
  }
}

// A task is one panel of rows times one block. A worker copies a panel's inputs, tile by tile, when it first meets it.
template <class Tile>
void run_matmul(Worker& worker, const Matmul& job) {
  const int64_t blocks = pieces(job.matrix.outputs, BLOCK), groups = pieces(job.matrix.inputs, GROUP);
  const int64_t tiles = pieces(job.rows, Tile::MOST_ROWS), panels = pieces(job.rows, PANEL);
  const int64_t height = height_for(pieces(job.rows, greater(tiles, 1)));
  int64_t copied = -1;
  worker.share(panels * blocks, [&](int64_t task) {
    const int64_t panel = task / blocks, first = panel * tiles / panels, end = (panel + 1) * tiles / panels;
    auto* inputs = (typename Tile::Inputs*)worker.scratch;
    for (int64_t tile = first; tile < end; tile++, inputs += groups * height) {
      const int64_t first_row = tile * height, rows = lesser(height, job.rows - first_row);
      if (copied != panel) copy_inputs<Tile>(job, inputs, first_row, rows);
      run_tile<Tile>(job, inputs, first_row, rows, task % blocks,
                     tile == first ? READ_AHEAD : groups * Tile::Weights::BYTES);
    }
    copied = panel;
  });
}

inline void matmul(Worker& worker, const Matmul& job) {
  const bool rounds = job.matrix.rounds_inputs;
  switch (job.matrix.format) {
    case FLOAT32: return run_matmul<FloatTile<FLOAT32>>(worker, job);
    case BFLOAT16: return (rounds ? run_matmul<BFloat16Tile> : run_matmul<FloatTile<BFLOAT16>>)(worker, job);
    case FLOAT16: return run_matmul<FloatTile<FLOAT16>>(worker, job);
    case INT8: return (rounds ? run_matmul<IntegerTile<INT8>> : run_matmul<FloatTile<INT8>>)(worker, job);
    case INT4: return (rounds ? run_matmul<IntegerTile<INT4>> : run_matmul<FloatTile<INT4>>)(worker, job);
  }
}
