// The two kinds of recurrent layer: a short convolution, and a scan whose state gains an outer product.
#pragma once

#include "checkpoints.h"

constexpr int CHANNELS = 512, SCAN_VECTORS = 4, SCAN_WIDTH = SCAN_VECTORS * LANES;  // in a strip

struct Recurrence {
  const StateForm& form;
  const Forest& forest;
  const float* inputs;
  float* results;
  int64_t input_stride, result_stride;
};

INLINE void prefetch_floats(const float* from, int64_t count) {
  for (int64_t at = 0; at < count; at += CACHE_LINE / 4) __builtin_prefetch(from + at);
}

// The state is each channel's last inputs, the latest last. `weight` is `[depth][width]`.
inline void convolve(Worker& worker, const Recurrence& job, const float* weight) {
  const int64_t depth = job.form.depth, width = job.form.width;
  recur(worker, job.forest, job.form, CHANNELS, [&](const Strip& strip, int64_t token) {
    const float *inputs = job.inputs + token * job.input_stride + strip.first, *taps = weight + strip.first;
    for (int64_t at = 0; at < strip.count; at += LANES) {
      const int64_t count = strip.count - at;
      __builtin_prefetch(inputs + job.input_stride + at);
      // It is rounded as a checkpoint will have it, so that it makes no difference where there is one.
      const Floats latest = rounded_to(job.form.format, load_some(inputs + at, count));
      Floats sum{};
      for (int64_t tap = 0; tap < depth; tap++) {
        const Floats input = tap + 1 < depth ? load(strip.data + (tap + 1) * CHANNELS + at) : latest;
        store(strip.data + tap * CHANNELS + at, input);
        __builtin_prefetch(taps + tap * width + at + CHANNELS, 0, 2);
        sum += input * load_some(taps + tap * width + at, count);
      }
      store_some(job.results + token * job.result_stride + strip.first + at, sum, count);
    }
  });
}

// What a strip of the state, once it has decayed, holds under a key. Odd rows have sums of their own, to hide latency.
INLINE void recall(const Strip& strip, const float* key, const float* decay, Floats (&sums)[2][SCAN_VECTORS]) {
  const int64_t depth = strip.form.depth;
  for (int64_t row = 0; row < depth; row += 2)
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; odd++)
      if (row + odd < depth) {
        const float weight = key[row + odd] * decay[row + odd];
#pragma GCC unroll 4
        for (int part = 0; part < SCAN_VECTORS; part++)
          sums[odd][part] += weight * load(strip.data + (row + odd) * SCAN_WIDTH + part * LANES);
      }
}

// For each head, a token has a query, a key and a decay of `depth` numbers each, a value of `width`, and a rate:
//
//   state = decay * state
//   state = state + outer(key, rate * (value - key @ state))     or without the delta rule, outer(key, value)
//   result = query @ state
inline void scan(Worker& worker, const Recurrence& job) {
  const int64_t depth = job.form.depth, width = job.form.width, size = 3 * depth + width + 1;
  recur(worker, job.forest, job.form, SCAN_WIDTH, [&](const Strip& strip, int64_t token) {
    const float* query = job.inputs + token * job.input_stride + strip.head * size;
    const float *key = query + depth, *decay = key + depth, *value = decay + depth;
    float *state = strip.data, *result = job.results + token * job.result_stride + strip.head * width + strip.first;
    prefetch_floats(query + job.input_stride, size);
    Floats known[2][SCAN_VECTORS] = {}, added[SCAN_VECTORS], sums[SCAN_VECTORS] = {};
    if (job.form.corrects) recall(strip, key, decay, known);
#pragma GCC unroll 4
    for (int part = 0; part < SCAN_VECTORS; part++) {
      const Floats given = load_some(value + strip.first + part * LANES, greater(0, strip.count - part * LANES));
      added[part] = (given - (known[0][part] + known[1][part])) * value[width];
    }
    for (int64_t row = 0; row < depth; row++, state += SCAN_WIDTH) {
      const float kept = decay[row], written = key[row], asked = query[row];
#pragma GCC unroll 4
      for (int part = 0; part < SCAN_VECTORS; part++) {
        const Floats updated = load(state + part * LANES) * kept + added[part] * written;
        store(state + part * LANES, updated), sums[part] += updated * asked;
      }
    }
#pragma GCC unroll 4
    for (int part = 0; part < SCAN_VECTORS; part++)
      store_some(result + part * LANES, sums[part], greater(0, strip.count - part * LANES));
  });
}
