// The driver: contexts, memory, and lazy streams.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "stand_in.h"

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600, UNKNOWN = 999 };

struct Event {
    std::shared_ptr<Queue> queue;
    size_t position = 0;
    bool asked = false, ignored = false;
};

// Never destroyed, since threads may outlive `main`.
std::recursive_mutex& lock = *new std::recursive_mutex;
static auto& counts = *new std::map<std::string, long>;
static auto& allocations = *new std::map<Address, size_t>;
static auto& queues = *new std::set<std::shared_ptr<Queue>>;
static thread_local std::vector<int> contexts;
long live = 0;
static bool held = false, copied_back = false;

// One file is mapped twice: programs get addresses in the map that faults.
constexpr size_t ARENA = size_t(1) << 36, PAGE = 4096;
static const int arena = [] {
    const int file = memfd_create("stand-in", MFD_CLOEXEC);
    require(ftruncate(file, ARENA) == 0, "there is room for the arena");
    return file;
}();
static char* const shown = (char*)mmap(nullptr, ARENA, PROT_NONE, MAP_SHARED, arena, 0);
static char* const hidden = (char*)mmap(nullptr, ARENA, PROT_READ | PROT_WRITE, MAP_SHARED, arena, 0);
static size_t used = PAGE;

void require(bool condition, const char* rule) {
    if (condition) return;
    fprintf(stderr, "stand-in: broken rule: %s\n", rule);
    abort();
}

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

// Counts one more `what`, and says whether the variable names that one.
static bool is_chosen(const char* variable, const std::string& what) {
    const std::string name = what + ":" + std::to_string(++counts[what]);
    if (getenv("STAND_IN_RECORD")) fprintf(stderr, "record %s\n", name.c_str());
    return getenv(variable) && name == getenv(variable);
}

bool fails(const char* function) { return is_chosen("STAND_IN_FAIL", function); }

int current_gpu() {
    require(!contexts.empty(), "a context is current");
    return contexts.back();
}

char* resolve(Address address, size_t bytes) {
    auto after = allocations.upper_bound(address);
    require(after != allocations.begin(), "device memory is allocated");
    const auto [start, size] = *--after;
    require(address + bytes <= start + size, "device memory is used within its allocation");
    return hidden + (address - Address(shown));
}

void enqueue(Stream stream, Work work) {
    current_gpu();
    require(stream, "the default stream is left alone");
    (*stream)->work.push_back(std::move(work));
}

static bool advance(Queue& queue, size_t position) {
    for (; queue.done < position; ++queue.done) {
        if (!queue.work.front()()) return false;
        queue.work.pop_front();
    }
    return true;
}

// Lets other threads in while it waits for other processes.
static void drain(std::shared_ptr<Queue> queue) {
    for (const size_t position = queue->queued(); !advance(*queue, position);) {
        lock.unlock();
        usleep(200);
        lock.lock();
    }
}

static int copy(Stream stream, const char* direction, std::function<void()> move) {
    const bool to_host = !strcmp(direction, "to_host");
    const bool late = to_host && ++counts["late"] == setting("STAND_IN_LATE_COPY", 0);
    copied_back = copied_back || (counts["late"] > 0 && !strcmp(direction, "from_host"));
    enqueue(stream, [=] {
        if (late && !copied_back) return false;
        is_chosen("", direction);
        return move(), true;
    });
    return SUCCESS;
}

// Releasing something never fails.
#define RELEASE() std::lock_guard<std::recursive_mutex> guard(lock); --live

extern "C" {

// For the tests. While held, only a synchronize makes work run.
void stand_in_hold(bool hold) { std::lock_guard<std::recursive_mutex> guard(lock); held = hold; }
long stand_in_live() { return live; }

int cuGetErrorName(int error, const char** name) {
    *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN";
    return SUCCESS;
}
int cuInit(unsigned) { ENTER(UNKNOWN); return setting("STAND_IN_GPUS", 8) ? SUCCESS : NO_DEVICE; }
int cuDriverGetVersion(int* version) { ENTER(UNKNOWN); *version = setting("STAND_IN_DRIVER", 12040); return SUCCESS; }
int cuDeviceGetCount(int* count) { ENTER(UNKNOWN); *count = setting("STAND_IN_GPUS", 8); return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { ENTER(UNKNOWN); *device = ordinal; return SUCCESS; }
int cuDeviceGetPCIBusId(char* id, int room, int device) { ENTER(UNKNOWN); snprintf(id, room, "0000:%02x:00.0", device); return SUCCESS; }

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { ENTER(UNKNOWN); *context = device + 1; ++live; return SUCCESS; }
int cuDevicePrimaryCtxRelease_v2(int) { RELEASE(); return SUCCESS; }
int cuCtxPushCurrent_v2(intptr_t context) { ENTER(UNKNOWN); contexts.push_back(context - 1); return SUCCESS; }
int cuCtxPopCurrent_v2(intptr_t* context) { *context = current_gpu() + 1; contexts.pop_back(); return SUCCESS; }

int cuStreamCreateWithPriority(Stream* stream, unsigned flags, int) {
    ENTER(UNKNOWN);
    current_gpu();
    require(flags == 1, "streams do not synchronize with the default one");
    *stream = new std::shared_ptr<Queue>(new Queue);
    queues.insert(**stream);
    ++live;
    return SUCCESS;
}
int cuStreamDestroy_v2(Stream stream) { RELEASE(); delete stream; return SUCCESS; }
int cuStreamSynchronize(Stream stream) { ENTER((drain(*stream), UNKNOWN)); drain(*stream); return SUCCESS; }
int cuStreamWaitEvent(Stream stream, Event* event, unsigned) {
    ENTER(UNKNOWN);
    require(bool(event->queue), "an event is recorded before it is waited for");
    if (!is_chosen("STAND_IN_IGNORE", "stream")) enqueue(stream, [at = *event] { return advance(*at.queue, at.position); });
    return SUCCESS;
}

int cuEventCreate(Event** event, unsigned) { ENTER(UNKNOWN); current_gpu(); *event = new Event; ++live; return SUCCESS; }
int cuEventDestroy_v2(Event* event) { RELEASE(); delete event; return SUCCESS; }
int cuEventRecord(Event* event, Stream stream) { ENTER(UNKNOWN); *event = Event{*stream, (*stream)->queued()}; return SUCCESS; }
int cuEventQuery(Event* event) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    if (!event->asked) {
        event->asked = true;
        event->ignored = is_chosen("STAND_IN_IGNORE", "host");
        return fails(__func__) ? UNKNOWN : NOT_READY;
    }
    return event->ignored || (!held && advance(*event->queue, event->position)) ? SUCCESS : NOT_READY;
}

int cuMemAlloc_v2(Address* address, size_t bytes) {
    ENTER(OUT_OF_MEMORY);
    current_gpu();
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > ARENA - used - 2 * PAGE) return OUT_OF_MEMORY;
    *address = Address(shown + used);
    allocations[*address] = bytes;
    memset(hidden + used, 0xab, bytes < PAGE ? bytes : PAGE);
    used += (bytes / PAGE + 2) * PAGE;
    ++live;
    return SUCCESS;
}
// As the real one, it waits for the whole device.
int cuMemFree_v2(Address address) {
    RELEASE();
    for (const auto& queue : std::set(queues)) drain(queue);
    fallocate(arena, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, address - Address(shown), allocations.at(address) + PAGE);
    allocations.erase(address);
    return SUCCESS;
}
int cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
    ENTER(OUT_OF_MEMORY);
    require(flags == 0, "pinned memory is not write-combined");
    *memory = malloc(bytes);
    ++live;
    return SUCCESS;
}
int cuMemFreeHost(void* memory) { RELEASE(); free(memory); return SUCCESS; }

int cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "fill", [=] { memset(resolve(to, bytes), byte, bytes); });
}
int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "on_device", [=] { memmove(resolve(to, bytes), resolve(from, bytes), bytes); });
}
int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "to_host", [=] { memcpy(to, resolve(from, bytes), bytes); });
}
int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "from_host", [=] { memcpy(resolve(to, bytes), from, bytes); });
}
}
