// The driver's calls on streams, events and memory. Releasing something never fails.

#include <cstring>

#include "mock.h"

static std::atomic<bool> has_let_late_copy;

static int copy(Stream stream, const std::string& direction, size_t bytes, std::function<void()> move) {
    const bool is_late = is_chosen("MOCK_GPU_LATE", direction);
    return enqueue(stream, [=] {
        if (is_late && !has_let_late_copy) return false;
        add_to_count("bytes " + direction, bytes);
        move();
        return true;
    });
}

static std::atomic<uint32_t>& counter(Address address) {
    require(is_pinned((void*)address), "a counter is in live pinned memory");
    return *(std::atomic<uint32_t>*)address;
}

extern "C" {

void mock_let_late_copy() { has_let_late_copy = true; }

int cuGetErrorName(int code, const char** name) {
    switch (code) {
        case OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
        case NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; break;
        case NOT_SUPPORTED: *name = "CUDA_ERROR_NOT_SUPPORTED"; break;
        case CAPTURE_UNSUPPORTED: *name = "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"; break;
        case CAPTURE_INVALIDATED: *name = "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"; break;
        case CAPTURE_ISOLATION: *name = "CUDA_ERROR_STREAM_CAPTURE_ISOLATION"; break;
        case CAPTURED_EVENT: *name = "CUDA_ERROR_CAPTURED_EVENT"; break;
        default: *name = "CUDA_ERROR_UNKNOWN";
    }
    return SUCCESS;
}

int cuGetErrorString(int code, const char** text) { return cuGetErrorName(code, text); }

int cuStreamCreateWithPriority(Stream* stream, unsigned flags, int) {
    ENTER(UNKNOWN);
    require(flags == 1, "streams do not synchronize with the default one");
    *stream = make_stream();
    ++live_objects;
    return SUCCESS;
}

int cuStreamCreate(Stream* stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

int cuCtxSynchronize() {
    wait_for_device();
    return SUCCESS;
}

int cuStreamDestroy_v2(Stream stream) {
    LOCK_DRIVER();
    delete stream;
    --live_objects;
    return SUCCESS;
}

// One that is made to fail still waits, as a real one has when it reports a kernel's failure.
int cuStreamSynchronize(Stream stream) {
    const int code = synchronize(stream);
    MAY_FAIL(UNKNOWN);
    return code;
}

int cuStreamQuery(Stream stream) {
    MAY_FAIL(UNKNOWN);
    return query_stream(stream);
}

int cuStreamWaitEvent(Stream stream, Event* event, unsigned) {
    ENTER(UNKNOWN);
    return is_chosen("MOCK_GPU_IGNORE", "stream") ? SUCCESS : wait_for_event(stream, event);
}

int cuStreamWaitValue32_v2(Stream stream, Address address, uint32_t value, unsigned flags) {
    ENTER(UNKNOWN);
    require(flags == 0, "a wait is for a counter to reach a value");
    return enqueue(stream, [=] { return int32_t(counter(address) - value) >= 0; });
}

int cuEventCreate(Event** event, unsigned) {
    ENTER(UNKNOWN);
    current_gpu();
    *event = new Event;
    ++live_objects;
    return SUCCESS;
}

int cuEventDestroy_v2(Event* event) {
    LOCK_DRIVER();
    delete event;
    --live_objects;
    return SUCCESS;
}

int cuEventRecord(Event* event, Stream stream) {
    ENTER(UNKNOWN);
    return record_event(event, stream);
}

// All the queries of one event count as one call, and one wait of the host's.
int cuEventQuery(Event* event) {
    if (!std::exchange(event->was_queried, true)) {
        event->is_ignored = is_chosen("MOCK_GPU_IGNORE", "host");
        MAY_FAIL(UNKNOWN);
    }
    return event->is_ignored ? SUCCESS : query_event(event);
}

int cuMemAlloc_v2(Address* address, size_t bytes) {
    ENTER(OUT_OF_MEMORY);
    return allocate(address, bytes);
}

int cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
    ENTER(OUT_OF_MEMORY);
    require(flags == 0, "pinned memory is not write-combined");
    return allocate_pinned(memory, bytes);
}

// As the real one, it succeeds for memory that it does not know, and needs no context.
int cuPointerGetAttributes(unsigned count, const int* attributes, void** answers, Address address) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
    enum { PAGEABLE, PINNED, DEVICE };
    const int type = is_on_device((void*)address) ? DEVICE : is_pinned((void*)address) ? PINNED : PAGEABLE;
    const int ordinal = type == DEVICE ? gpu_of(address) : type == PINNED ? 0 : -2;
    for (unsigned i = 0; i < count; ++i) {
        require(attributes[i] == MEMORY_TYPE || attributes[i] == DEVICE_ORDINAL, "the mock knows the attribute");
        *(int*)answers[i] = attributes[i] == MEMORY_TYPE ? type : ordinal;
    }
    return SUCCESS;
}

int cuMemFree_v2(Address address) { return deallocate(address); }
int cuMemFreeHost(void* memory) { return deallocate_pinned(memory); }

int cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "fill", bytes, [=] { memset(resolve(to, bytes), byte, bytes); });
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "on_device", bytes, [=] { memmove(resolve(to, bytes), resolve(from, bytes), bytes); });
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    return copy(stream, "to_host", bytes, [=] { memcpy(to, resolve(from, bytes), bytes); });
}

int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Stream stream) {
    ENTER(UNKNOWN);
    if (is_pinned(from)) return copy(stream, "from_host", bytes, [=] { memcpy(resolve(to, bytes), from, bytes); });
    // Pageable memory has been read when the call returns.
    const auto staged = std::make_shared<std::string>((const char*)from, bytes);
    return copy(stream, "from_host", bytes, [=] { memcpy(resolve(to, bytes), staged->data(), bytes); });
}
}
