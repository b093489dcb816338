// Share out a sequence of phases among torch's threads, with no return to torch between them.
//
// Each worker has its own run of a phase's tasks, so that it reads memory in order, and then helps the others. It waits
// for tasks, never for workers: if torch starts fewer threads, or one is late, the rest do its share.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "vectors.h"

// From torch's stable C interface, whose headers take far longer to compile.
extern "C" int32_t torch_get_num_threads(uint32_t* count);
extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                      void* context);

enum Status : int32_t { DONE, STOPPED, OUT_OF_MEMORY };

// Aligned memory, for the length of a call. `data` is null if there was none to have.
struct Memory {
  char* const data;
  explicit Memory(int64_t bytes) : data((char*)std::aligned_alloc(CACHE_LINE, padded(bytes + 1, CACHE_LINE))) {}
  Memory(const Memory&) = delete;
  ~Memory() { std::free(data); }
};

struct alignas(CACHE_LINE) Counter {
  std::atomic<int64_t> value{0};
};

struct Worker {
  const int64_t index, team_size;
  Counter* const taken;  // for each worker's run: the number of its next task. Tasks are numbered on through the phases
  Counter& finished;
  char* const scratch;
  int64_t earlier = 0;                                // the tasks of past phases
  const char *ahead = nullptr, *ahead_end = nullptr;  // what it will read next, and fetches whenever it has to wait

  // Takes part in running `task(0)` to `task(count - 1)`, and returns when they are all done.
  template <class Task>
  void share(int64_t count, Task task) {
    for (int64_t turn = 0; turn < team_size && !has_finished(count); turn++) {
      const int64_t owner = (index + turn) % team_size;
      const int64_t begin = pieces(owner * count, team_size), end = pieces((owner + 1) * count, team_size);
      int64_t done = 0;
      for (int64_t next; begin < end && (next = take(taken[owner], begin, end)) < end; done++) task(next);
      if (done) finished.value.fetch_add(done, std::memory_order_release);
    }
    for (int spins = 0; !has_finished(count);)
      if (ahead < ahead_end) fetch_ahead();
      else spins < 2000 ? (spins++, relax()) : (void)sched_yield();
    earlier += count;
  }

  // Gives up the work: every later phase counts as finished, so nobody waits.
  void stop() { finished.value.fetch_or(GIVEN_UP); }
  bool was_stopped() const { return finished.value.load(std::memory_order_relaxed) & GIVEN_UP; }

  static constexpr int64_t GIVEN_UP = int64_t(1) << 62;

 private:
  bool has_finished(int64_t count) const { return finished.value.load(std::memory_order_acquire) >= earlier + count; }

  int64_t take(Counter& run, int64_t begin, int64_t end) const {
    for (int64_t seen = run.value.load(std::memory_order_relaxed);;) {
      const int64_t next = greater(seen - earlier, begin);
      if (next >= end || run.value.compare_exchange_weak(seen, earlier + next + 1, std::memory_order_relaxed))
        return next;
    }
  }

  void fetch_ahead() {
    for (int line = 0; line < 8; line++, ahead += CACHE_LINE) __builtin_prefetch(ahead, 0, 2);
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
};

// Calls `work(worker)` on each thread.
template <class Work>
Status run_team(int64_t scratch_bytes, Work work) {
  uint32_t size = 1;
  torch_get_num_threads(&size);
  scratch_bytes = padded(scratch_bytes, CACHE_LINE);
  const Memory memory((size + 1) * sizeof(Counter) + size * scratch_bytes);
  if (!memory.data) return OUT_OF_MEMORY;
  Counter* counters = (Counter*)memory.data;
  for (uint32_t each = 0; each <= size; each++) new (counters + each) Counter;
  auto start = [&](int64_t index) {
    Worker worker{index, size, counters, counters[size], (char*)(counters + size + 1) + index * scratch_bytes};
    work(worker);
  };
  auto body = [](int64_t index, int64_t, void* context) { (*(decltype(start)*)context)(index); };
  if (torch_parallel_for(0, size, 1, body, &start)) return OUT_OF_MEMORY;
  return counters[size].value & Worker::GIVEN_UP ? STOPPED : DONE;
}
