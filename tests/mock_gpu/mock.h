// A mock of the CUDA driver, the CUDA runtime and NCCL, in one library. It proves ordering, indexing
// and arithmetic, and nothing about speed. Any misuse aborts the process.
//
//   MOCK_GPU_LAZY=1                 work runs only when something waits for it
//   MOCK_GPU_FAIL=cuMemAlloc_v2:2   that function's second call fails
//   MOCK_GPU_IGNORE=stream:3        the third wait of a stream for an event does nothing; also of the
//                                   `host` for an event, at a `gate`, or for a `signal`, which comes at once
//   MOCK_GPU_RECORD=1               prints each call, wait and copy
//   MOCK_GPU_LATE=to_host:4         that copy waits for `mock_let_late_copy`
//   MOCK_GPU_BLOCKING=1             no kernel sees what the host writes after its launch
//   MOCK_GPU_STRICT=1               a call to the driver from tierce's progress thread is a misuse
//   MOCK_GPU_COUNT, MOCK_GPU_DRIVER, MOCK_GPU_NCCL   the number of GPUs, and the versions
//   MOCK_GPU_FOLDER                 where NCCL's ranks leave files for each other
//
// `mock_count` also gives the sums `bytes to_host`, `bytes from_host`, `bytes allocated` and `bytes pinned`.
//
// Globals are never destroyed, since threads outlive `main`.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// The driver and the runtime have the same codes for these.
enum Code {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
    UNKNOWN = 999,
};

// rules.cpp

// Contexts, streams, events, allocations, modules and communicators.
extern std::atomic<long> live_objects;

void require(bool condition, const char* rule);
long setting(const char* name, long otherwise);
// Counts one more `what`, and gives the count.
long record(const std::string& what);
void add_to_count(const std::string& what, long amount);
// Every call to the driver comes here.
void note_caller();
// Counts one more `what`, and returns true if the variable names that one.
bool is_chosen(const char* variable, const std::string& what);

// contexts.cpp

// Every call that touches a device takes this. Some keep it while they wait for the whole device.
std::recursive_mutex& driver_lock();
int gpu_count();
// The GPU of this thread's context, which it must have.
int current_gpu();
// Gives the thread a context, as any call of the runtime's does.
int bind_context();

#define MAY_FAIL(code) \
    if (is_chosen("MOCK_GPU_FAIL", __func__)) return code
#define LOCK_DRIVER() const std::lock_guard<std::recursive_mutex> guard(driver_lock())
#define ENTER(code) \
    MAY_FAIL(code); \
    LOCK_DRIVER()

// memory.cpp

using Address = unsigned long long;

int allocate(Address* address, size_t bytes);
int deallocate(Address address);
int allocate_pinned(void** memory, size_t bytes);
int deallocate_pinned(void* memory);
bool is_on_device(const void* pointer);
bool is_pinned(const void* pointer);
// The GPU whose memory this is.
int gpu_of(Address address);
// Where the mock keeps device memory, which must be allocated. Its own address faults on the host.
char* resolve(Address address, size_t bytes);

// queues.cpp

struct Queue;
// Null, 1 and 2 are the default stream of the current GPU.
using Stream = std::shared_ptr<Queue>*;
// Returns true once it is done. Until then, it is tried again.
using Work = std::function<bool()>;

// How far a queue had come.
struct Position {
    std::shared_ptr<Queue> queue;
    size_t count = 0;
};

bool is_lazy();
Stream make_stream();
std::shared_ptr<Queue> queue_of(Stream stream);
void push(const std::shared_ptr<Queue>& queue, Work work);
Position end_of(const std::shared_ptr<Queue>& queue);
// These ask for the work before a position, and return true if it is done. A hold stops the first.
bool poll(const Position& position);
bool demand(const Position& position);
void wait_for(const Position& position);
void wait_for_device(int gpu = current_gpu());

// streams.cpp

struct Event {
    Position position;
    bool is_captured = false;
    bool was_queried = false;
    bool is_ignored = false;
};

// Puts work on a stream, or into the graph that the stream is capturing.
int enqueue(Stream stream, Work work);
// The same for work that is made anew at each replay.
int enqueue_each(Stream stream, std::function<Work()> make);
int record_event(Event* event, Stream stream);
int wait_for_event(Stream stream, const Event* event);
int query_event(const Event* event);
int query_stream(Stream stream);
int synchronize(Stream stream);

// capture.cpp

struct Graph {
    std::vector<std::function<Work()>> work;
    bool is_invalid = false;
};

// Null unless the stream is capturing. The caller holds the driver's lock.
Graph* capture_of(Stream stream);
// For a call that is unsafe during a capture. If this thread's mode forbids it, it breaks the
// capture and returns true.
bool breaks_a_capture();
