// Attention of one query for each head. Rows with a common prompt read its keys and values from the first of them, one
// after another, so that only that one waits for memory.

#include <algorithm>
#include <cmath>
#include <vector>

#include "torch_abi.h"

namespace {

constexpr int64_t GRAIN = 256;  // columns: less work than this is not worth another thread

struct Job {
  View<> query, keys, values, bias, mixed;
  int64_t copies, shared;
};

void attend(const Job& job, int64_t row, int64_t head, float* __restrict scores) {
  const int64_t width = job.keys.shape[2], dim = job.keys.shape[3], out = job.values.shape[3];
  const int64_t cached_head = head / (job.query.shape[1] / job.keys.shape[1]), first = row - row % job.copies;
  auto entry = [&](const View<>& cache, int64_t column) {
    return cache.at(column < job.shared ? first : row, cached_head) + column * cache.strides[2];
  };
  const float *query = job.query.at(row, head), *bias = job.bias.at(row, head);
  float best = -INFINITY, total = 0;
  for (int64_t column = 0; column < width; column++) {
    const float* key = entry(job.keys, column);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < dim; i++) sum += query[i] * key[i];
    best = std::max(best, scores[column] = sum + bias[column]);
  }
  // Weights too small to count become 0, since arithmetic on subnormal numbers is slow.
  for (int64_t column = 0; column < width; column++)
    total += scores[column] = scores[column] - best < -60 ? 0 : std::exp(scores[column] - best);
  float* __restrict mixed = job.mixed.at(row, head * out);
  std::fill_n(mixed, out, 0);
  for (int64_t column = 0; column < width; column++) {
    const float *value = entry(job.values, column), weight = scores[column] / total;
    for (int64_t i = 0; i < out; i++) mixed[i] += weight * value[i];
  }
}

// Tasks that read the same keys are neighbours: they count through groups of rows, then heads, then copies.
void run_tasks(int64_t begin, int64_t end, void* context) {
  const Job& job = *(const Job*)context;
  const int64_t heads = job.query.shape[1];
  std::vector<float> scores(job.keys.shape[2]);
  for (int64_t task = begin; task < end; task++)
    attend(job, task / (heads * job.copies) * job.copies + task % job.copies, task / job.copies % heads, scores.data());
}

}  // namespace

// The operator `fdecode::shared_attention`. The query is scaled already, and every last axis is contiguous.
extern "C" int32_t aoti_torch_cpu_shared_attention(Handle query, Handle keys, Handle values, Handle bias,
                                                   Handle sharing, Handle* mixed) {
  const int64_t *shape = View(query).shape, *shared = View<int64_t>(sharing).data;
  if (int32_t error = new_matrix(shape[0], shape[1] * View(values).shape[3], mixed)) return error;
  Job job{View(query), View(keys), View(values), View(bias), View(*mixed), shared[0], shared[1]};
  return torch_parallel_for(0, shape[0] * shape[1], GRAIN / job.keys.shape[2] + 1, run_tasks, &job);
}
