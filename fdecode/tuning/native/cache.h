// The KV cache, as the kernels see it: buffers of slots, and the tables that say which slots a token attends to.
#pragma once

#include "vectors.h"

// One layer's keys, or its values: `[pages][heads][page][dim]`. A pool is one page, and an encoder's has one for each
// row.
struct Buffer {
  char* data;
  Format format;
  int64_t heads, page, dim;

  INLINE char* row(int64_t slot, int64_t head) const {
    const int64_t pages = slot < page ? 0 : slot / page;
    return data + ((pages * (heads - 1) + head) * page + slot) * dim * bytes_of(format);
  }

  // `from` is `[heads][dim]`.
  void write(int64_t slot, const float* from) const {
    for (int64_t head = 0; head < heads; head++, from += dim)
      for (int64_t at = 0; at < dim; at += LANES)
        store_as(format, row(slot, head), at, load_some(from + at, dim - at), dim - at);
  }
};

// A token attends to `lengths[token]` keys, whose slots lie in `slots` from `starts[token]` on.
// Rows that hold the same slot hold the same ones before it.
struct Tables {
  const Buffer* buffers;
  const int64_t *slots, *starts, *lengths;

  INLINE int64_t slot(int64_t token, int64_t position) const { return slots[starts[token] + position]; }
};
