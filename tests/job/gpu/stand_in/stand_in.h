// Stand-ins for libcuda and libnccl, in one library. They prove ordering, indexing and arithmetic,
// and nothing about speed or the real driver.
//
// Streams are lazy: work runs only when something waits for it, so a missing wait shows as stale
// data. Device addresses fault on the host. Any misuse aborts the process.
//
//   STAND_IN_FAIL=cuMemAlloc_v2:2   that function's second call fails
//   STAND_IN_IGNORE=stream:3        the third wait of a stream (or of the `host`) does nothing
//   STAND_IN_RECORD=1               prints each call, wait and copy
//   STAND_IN_LATE_COPY=N            the Nth copy to the host waits until one back is queued
//   STAND_IN_GPUS, STAND_IN_DRIVER, STAND_IN_NCCL   the number of GPUs, and the versions
//   STAND_IN_FOLDER                 where NCCL's ranks leave files for each other
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

using Address = unsigned long long;
// Says whether it is done. If not, it is tried again.
using Work = std::function<bool()>;

struct Queue {
    std::deque<Work> work;
    size_t done = 0;
    size_t queued() const { return done + work.size(); }
};
using Stream = std::shared_ptr<Queue>*;

extern std::recursive_mutex& lock;
// Contexts, streams, events, allocations, modules and communicators.
extern long live;

void require(bool condition, const char* rule);
long setting(const char* name, long otherwise);
// Counts a call, and says whether it is the one to fail.
bool fails(const char* function);
// The GPU of this thread's context, which it must have.
int current_gpu();
// Where the stand-in keeps device memory, which must be allocated.
char* resolve(Address address, size_t bytes);
void enqueue(Stream stream, Work work);

#define ENTER(failure)                                 \
    std::lock_guard<std::recursive_mutex> guard(lock); \
    if (fails(__func__)) return failure
