// y = x @ weight.T + bias. Each sum adds its terms in the order of the inputs, so a row gets the same bits in any
// batch.
#pragma once

#include "bfloat16_tile.h"
#include "float_tile.h"
#include "integer_tile.h"
#include "team.h"

constexpr int PANEL = 48;            // rows that share one pass over the weight
constexpr int READ_AHEAD = 4096;     // bytes
constexpr int MOST_AHEAD = 1 << 19;  // bytes that are fetched before a matmul, and must fit in a core's cache

struct Matmul {
  const Matrix& matrix;
  const float* x;
  float* y;
  int64_t rows, x_stride, y_stride;
};

struct Row {
  const float* x;
  float* y;
};

// Some rows of a matmul. The first block that they are multiplied by copies their inputs into a worker's scratch.
struct Panel {
  const Matrix* matrix;
  int count;
  int height;  // of its tiles, or 0 until its inputs have been copied
  Row rows[PANEL];
};

constexpr int64_t matmul_scratch_bytes(int64_t inputs) { return PANEL * padded(inputs, GROUP) * sizeof(float); }

// Tiles are compiled for a few heights. The rows that one has too many are zeros.
constexpr int height_for(int rows) { return rows <= 2 ? rows : rows <= 8 ? padded(rows, 2) : 12; }

template <class Tile, int ROWS = Tile::MOST_ROWS>
void run_tile(const Matrix& matrix, const Row* rows, int count, const typename Tile::Inputs* inputs, int64_t block,
              int64_t ahead) {
  if constexpr (ROWS > 1) {
    constexpr int SHORTER = ROWS == 2 ? 1 : ROWS == 12 ? 8 : ROWS - 2;
    if (count <= SHORTER) return run_tile<Tile, SHORTER>(matrix, rows, count, inputs, block, ahead);
  }
  const int64_t groups = pieces(matrix.inputs, GROUP), output = block * BLOCK;
  for (int row = 0; row < count; row++)
    for (int at = 0; at < BLOCK; at += CACHE_LINE / 4) __builtin_prefetch(rows[row].y + output + at, 1);
  Floats sums[ROWS][2];
#pragma GCC unroll 24
  for (int each = 0; each < 2 * ROWS; each++)
    sums[each / 2][each % 2] = matrix.bias ? load(matrix.bias + output + each % 2 * LANES) : Floats{};
  Tile::add(inputs, {matrix.weight + block * groups * Tile::Weights::BYTES}, groups, ahead, sums);
  float results[ROWS][BLOCK];
#pragma GCC unroll 24
  for (int each = 0; each < 2 * ROWS; each++) store(results[each / 2] + each % 2 * LANES, sums[each / 2][each % 2]);
  for (int row = 0; row < count; row++) {
    float* to = rows[row].y + output;
    if (output + BLOCK <= matrix.outputs) std::memcpy(to, results[row], sizeof results[row]);
    else std::memcpy(to, results[row], (matrix.outputs - output) * sizeof(float));
  }
}

// Lays a tile's inputs out as `[groups][height]`.
template <class Tile>
void copy_inputs(const Matrix matrix, const Row* rows, int count, typename Tile::Inputs* inputs) {
  for (int row = 0, height = height_for(count); row < height; row++) {
    const float* from = rows[lesser(row, count - 1)].x;
    for (int64_t group = 0; group * GROUP < matrix.inputs; group++) {
      InputGroup values;
      read_group<Tile::Weights::FORMAT>(values, matrix, from, row < count ? matrix.inputs : 0, group);
      inputs[group * height + row].fill(values);
    }
  }
}

template <class Tile>
void run_tiles(Panel& panel, int64_t block, char* scratch) {
  const Matrix& matrix = *panel.matrix;
  const int64_t groups = pieces(matrix.inputs, GROUP);
  const bool is_copied = panel.height;
  if (!is_copied) panel.height = height_for(pieces(panel.count, pieces(panel.count, Tile::MOST_ROWS)));
  const int height = panel.height;
  auto* inputs = (typename Tile::Inputs*)scratch;
  for (int first = 0; first < panel.count; first += height, inputs += groups * height) {
    const int count = lesser(height, panel.count - first);
    if (!is_copied) copy_inputs<Tile>(matrix, panel.rows + first, count, inputs);
    run_tile<Tile>(matrix, panel.rows + first, count, inputs, block,
                   first ? groups * Tile::Weights::BYTES : READ_AHEAD);
  }
}

inline auto tiles_for(const Matrix& matrix) {
  const bool rounds = matrix.rounds_inputs;
  switch (matrix.format) {
    case BFLOAT16: return rounds ? run_tiles<BFloat16Tile> : run_tiles<FloatTile<BFLOAT16>>;
    case FLOAT16: return run_tiles<FloatTile<FLOAT16>>;
    case INT8: return rounds ? run_tiles<IntegerTile<INT8>> : run_tiles<FloatTile<INT8>>;
    case INT4: return rounds ? run_tiles<IntegerTile<INT4>> : run_tiles<FloatTile<INT4>>;
    default: return run_tiles<FloatTile<FLOAT32>>;
  }
}

// One worker's part in a matmul. Its tasks are numbered through the blocks of the outputs, panel by panel.
struct Panels {
  const int64_t blocks;
  char* const scratch;
  int64_t first = 0, end = 0;  // the tasks of the panel in hand
  Panel panel;

  Panels(const Matrix& matrix, const Worker& worker) : blocks(pieces(matrix.outputs, BLOCK)), scratch(worker.scratch) {}

  // `describe(index, panel)` fills in a panel.
  template <class Describe>
  void run(int64_t task, Describe describe) {
    if (task < first || task >= end) {
      describe(task / blocks, panel);
      first = task / blocks * blocks, end = first + blocks, panel.height = 0;
    }
    const auto multiply = tiles_for(*panel.matrix);
    multiply(panel, task - first, scratch);
  }
};

// Where panel `index` of so many rows begins. Panels are about equal, and have whole tiles.
constexpr int64_t panel_start(int64_t index, int64_t rows) {
  return lesser(rows, index * pieces(rows, 12) / pieces(rows, PANEL) * 12);
}

inline void matmul(Worker& worker, const Matmul& job) {
  auto describe = [&](int64_t index, Panel& panel) {
    const int64_t first = panel_start(index, job.rows);
    panel.matrix = &job.matrix, panel.count = panel_start(index + 1, job.rows) - first;
    for (int row = 0; row < panel.count; row++)
      panel.rows[row] = {job.x + (first + row) * job.x_stride, job.y + (first + row) * job.y_stride};
  };
  Panels panels(job.matrix, worker);
  worker.share(pieces(job.rows, PANEL) * panels.blocks, [&](int64_t task) { panels.run(task, describe); });
}

// Has the worker fetch the start of its share of this matmul's weight, while it waits for others to get there.
inline void expect(Worker& worker, const Matrix& matrix) {
  const int64_t blocks = pieces(matrix.outputs, BLOCK), bytes = block_bytes(matrix);
  worker.ahead = matrix.weight + pieces(worker.index * blocks, worker.team_size) * bytes;
  worker.ahead_end = worker.ahead + lesser(MOST_AHEAD, blocks / worker.team_size * bytes);
}
