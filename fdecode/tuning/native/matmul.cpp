// y = x @ weight.T + bias, for a weight laid out as [outputs / 64][inputs][64].
//
// With few rows the time goes to reading the weight, and a core reads several runs of memory at once much faster than
// one. The libraries' kernels read one, and spend tens of microseconds on each call.

#include <algorithm>
#include <cstdint>
#include <cstring>

// From torch's stable C interface, whose headers take far longer to compile.
extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                      void* context);

namespace {

// A tile of sums, TILE_ROWS by TILE_VECTORS, stays in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_VECTORS = 2;
#else
constexpr int LANES = 4, TILE_VECTORS = 4;
#endif
constexpr int TILE_ROWS = 6, TILE_WIDTH = TILE_VECTORS * LANES;
constexpr int BLOCK = 64;  // outputs
constexpr int CHUNK = 64;  // inputs: so much of a block fits in the first cache
constexpr int GROUP = 48;  // rows that share one pass over the weight
constexpr int RUNS = 4, LINE = 64;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
using BFloat16 = uint16_t;

inline Floats load(const float* from) { return *(const Floats*)from; }

inline Floats load(const BFloat16* from) {
  Words words;
  for (int lane = 0; lane < LANES; lane++) words[lane] = from[lane];
  return (Floats)(words << 16);
}

struct Job {
  const float* x;
  const void* weight;
  const float* bias;
  float* y;
  int64_t rows, inputs, outputs;
};

// One row leaves the processor time to fetch by itself, if the block is read in several places at once.
template <class Weight>
void add_row(const float* x, const Weight* block, int64_t inputs, float* sums) {
  Floats held[BLOCK / LANES];
  std::memcpy(held, sums, sizeof held);
  auto add = [&](int64_t input) {
    for (int v = 0; v < BLOCK / LANES; v++) held[v] += x[input] * load(block + input * BLOCK + v * LANES);
  };
  const int64_t length = inputs / RUNS;
  for (int64_t input = 0; input < length; input++)
    for (int run = 0; run < RUNS; run++) add(run * length + input);
  for (int64_t input = RUNS * length; input < inputs; input++) add(input);
  std::memcpy(sums, held, sizeof held);
}

// Asks for the next chunk, in several runs, at a pace that spreads it over the work on this one.
template <class Weight>
struct Fetcher {
  static constexpr int RUN = CHUNK * BLOCK * sizeof(Weight) / RUNS;
  const char* next;
  int64_t pace;  // bytes of each run for every RUNS inputs of a tile

  void advance() {
    for (int run = 0; run < RUNS; run++)
      for (unsigned byte = 0; byte < TILE_WIDTH * sizeof(Weight); byte += LINE)
        __builtin_prefetch(next + run * RUN + byte, 0, 2);
    next += pace;
  }
};

template <class Weight, int ROWS = TILE_ROWS>
void add_tile(int rows, const float* x, int64_t stride, const Weight* w, int count, float* sums, Fetcher<Weight>& ahead) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return add_tile<Weight, ROWS - 1>(rows, x, stride, w, count, sums, ahead);
  Floats held[ROWS][TILE_VECTORS];
  for (int row = 0; row < ROWS; row++)
    for (int v = 0; v < TILE_VECTORS; v++) held[row][v] = load(sums + row * BLOCK + v * LANES);
  auto add = [&](int input) {
    for (int row = 0; row < ROWS; row++)
      for (int v = 0; v < TILE_VECTORS; v++)
        held[row][v] += x[row * stride + input] * load(w + input * BLOCK + v * LANES);
  };
  auto fetcher = ahead;  // a copy can stay in registers
  int input = 0;
  for (; input + RUNS <= count; fetcher.advance())
#pragma GCC unroll 1
    for (int end = input + RUNS; input < end; input++) add(input);
  for (; input < count; input++) add(input);
  ahead = fetcher;
  for (int row = 0; row < ROWS; row++)
    for (int v = 0; v < TILE_VECTORS; v++) *(Floats*)(sums + row * BLOCK + v * LANES) = held[row][v];
}

template <class Weight>
void add_rows(int rows, const float* x, const Weight* block, int64_t inputs, float* sums) {
  const int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  for (int64_t input = 0; input < inputs; input += CHUNK) {
    const Weight* chunk = block + input * BLOCK;
    const int count = std::min<int64_t>(CHUNK, inputs - input);
    Fetcher<Weight> ahead{(const char*)(chunk + count * BLOCK), int64_t(TILE_WIDTH * sizeof(Weight)) / tiles};
    for (int tile = 0; tile < tiles; tile++) {
      const int first = tile * rows / tiles, height = (tile + 1) * rows / tiles - first;
      for (int column = 0; column < BLOCK; column += TILE_WIDTH)
        add_tile(height, x + first * inputs + input, inputs, chunk + column, count, sums + first * BLOCK + column, ahead);
    }
  }
}

template <class Weight>
void run_blocks(int64_t begin, int64_t end, void* context) {
  const Job& job = *(const Job*)context;
  alignas(LINE) float sums[GROUP * BLOCK];
  for (int64_t first = 0; first < job.rows; first += GROUP) {
    const int rows = std::min<int64_t>(GROUP, job.rows - first);
    const float* x = job.x + first * job.inputs;
    for (int64_t index = begin; index < end; index++) {
      const Weight* block = (const Weight*)job.weight + index * job.inputs * BLOCK;
      const int64_t output = index * BLOCK, width = std::min<int64_t>(BLOCK, job.outputs - output);
      for (int row = 0; row < rows; row++) std::memcpy(sums + row * BLOCK, job.bias + output, sizeof(float) * BLOCK);
      rows == 1 ? add_row(x, block, job.inputs, sums) : add_rows(rows, x, block, job.inputs, sums);
      for (int row = 0; row < rows; row++)
        std::memcpy(job.y + (first + row) * job.outputs + output, sums + row * BLOCK, sizeof(float) * width);
    }
  }
}

}  // namespace

// All tensors are contiguous, and all but the weight are float32. The bias is padded to whole blocks.
extern "C" int32_t fdecode_matmul(const float* x, const void* weight, const float* bias, float* y, int64_t rows,
                                   int64_t inputs, int64_t outputs, bool bfloat16) {
  Job job{x, weight, bias, y, rows, inputs, outputs};
  return torch_parallel_for(0, (outputs + BLOCK - 1) / BLOCK, 1, bfloat16 ? run_blocks<BFloat16> : run_blocks<float>, &job);
}
