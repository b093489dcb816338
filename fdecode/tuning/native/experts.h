// A matmul in which each token chooses some of a stack of weights. The choices are sorted by expert, so that an
// expert's weight is read once for all the tokens that chose it.
#pragma once

#include "matmul.h"

struct Routed {
  const Matrix* experts;
  int64_t count, chosen, tokens;  // how many experts there are, how many a token chooses, and how many tokens
  const float *x, *choices;
  float* y;  // `[chosen][outputs]` for each token
  int64_t x_stride, choice_stride, y_stride;
  int64_t x_step;  // between the inputs of a token's choices. It is 0 if they have one in common

  int64_t expert_of(int64_t token, int64_t choice) const {
    const float expert = choices[token * choice_stride + choice];
    return expert >= 0 && expert < count ? expert : 0;
  }
};

// The rows of one panel, among the sorted ones.
struct ExpertRows {
  int64_t expert, first, end;
};

inline int64_t routed_scratch_bytes(const Routed& job) {
  const int64_t sorting = job.tokens * job.chosen * (sizeof(Row) + sizeof(ExpertRows)) + job.count * sizeof(int64_t);
  return matmul_scratch_bytes(job.experts->inputs) + sorting;
}

// Fills in a row for each choice, and the panels of those rows. Returns how many panels there are.
inline int64_t sort_by_expert(const Routed& job, Row* rows, ExpertRows* panels, int64_t* next) {
  int64_t count = 0;
  std::memset(next, 0, job.count * sizeof *next);
  for (int64_t token = 0; token < job.tokens; token++)
    for (int64_t choice = 0; choice < job.chosen; choice++) next[job.expert_of(token, choice)]++;
  for (int64_t expert = 0, first = 0; expert < job.count; expert++) {
    const int64_t own = std::exchange(next[expert], first);
    for (int64_t index = 0; index * PANEL < own; index++)
      panels[count++] = {expert, first + panel_start(index, own), first + panel_start(index + 1, own)};
    first += own;
  }
  for (int64_t token = 0; token < job.tokens; token++)
    for (int64_t choice = 0; choice < job.chosen; choice++)
      rows[next[job.expert_of(token, choice)]++] = {job.x + token * job.x_stride + choice * job.x_step,
                                                    job.y + token * job.y_stride + choice * job.experts->outputs};
  return count;
}

// Each worker sorts for itself, which is quicker than waiting for another. It does so in its first task, since for a
// worker that comes late the choices may be gone. So the tasks are counted as if there were the `most` panels.
inline void routed_matmul(Worker& worker, const Routed& job) {
  const int64_t pairs = job.tokens * job.chosen, most = lesser(pairs, job.count + pairs / PANEL);
  Row* rows = (Row*)(worker.scratch + matmul_scratch_bytes(job.experts->inputs));
  ExpertRows* sorted = (ExpertRows*)(rows + pairs);
  auto describe = [&](int64_t index, Panel& panel) {
    panel.matrix = job.experts + sorted[index].expert, panel.count = sorted[index].end - sorted[index].first;
    std::memcpy(panel.rows, rows + sorted[index].first, panel.count * sizeof(Row));
  };
  Panels panels(*job.experts, worker);
  int64_t count = 0;
  worker.share(most * panels.blocks, [&](int64_t task) {
    count = count ? count : sort_by_expert(job, rows, sorted, (int64_t*)(sorted + pairs));
    if ((task + 1) * count / most > task * count / most) panels.run(task * count / most, describe);
  });
}
