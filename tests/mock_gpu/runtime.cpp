// As much of the CUDA runtime as PyTorch needs for its streams, events and allocator. Its own
// kernels do nothing here: mock_gpu.py runs their twins for the CPU.

#include <dlfcn.h>

#include <cstring>

#include "mock.h"

#define ENTER_RUNTIME() \
    bind_context();     \
    LOCK_DRIVER()

static int unsupported() { return NOT_SUPPORTED; }

static void* reach(const void* pointer, size_t bytes) {
    return is_on_device(pointer) ? resolve(Address(pointer), bytes) : const_cast<void*>(pointer);
}

static bool is_pageable(const void* pointer) { return !is_on_device(pointer) && !is_pinned(pointer); }

extern "C" {

int cuGetErrorName(int code, const char** name);

const char* cudaGetErrorName(int code) {
    const char* name;
    cuGetErrorName(code, &name);
    return name;
}

const char* cudaGetErrorString(int code) { return cudaGetErrorName(code); }
int cudaGetLastError() { return SUCCESS; }
int cudaPeekAtLastError() { return SUCCESS; }

int cudaGetDriverEntryPoint(const char* name, void** function, uint64_t, int* status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = (void*)unsupported;
    if (status) *status = 0;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t flags, int* status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

int cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = 0;
    return SUCCESS;
}

int cudaDeviceSynchronize() {
    bind_context();
    if (LOCK_DRIVER(); breaks_a_capture()) return CAPTURE_UNSUPPORTED;
    wait_for_device();
    return SUCCESS;
}

int cudaMemGetInfo(size_t* free, size_t* total) {
    *free = *total = size_t(80) << 30;
    return SUCCESS;
}

int cudaMalloc(Address* address, size_t bytes) {
    ENTER_RUNTIME();
    *address = 0;
    return bytes > 0 ? allocate(address, bytes) : SUCCESS;
}

int cudaFree(Address address) {
    bind_context();
    return address ? deallocate(address) : SUCCESS;
}

int cudaHostAlloc(void** memory, size_t bytes, unsigned) {
    ENTER_RUNTIME();
    return allocate_pinned(memory, bytes);
}

int cudaFreeHost(void* memory) {
    bind_context();
    return deallocate_pinned(memory);
}

struct PointerAttributes {
    enum { PAGEABLE, PINNED, DEVICE } type;
    int device;
    void *on_device, *on_host;
};

int cudaPointerGetAttributes(PointerAttributes* attributes, void* pointer) {
    using A = PointerAttributes;
    const auto type = is_on_device(pointer) ? A::DEVICE : is_pinned(pointer) ? A::PINNED : A::PAGEABLE;
    *attributes = {type, bind_context(), pointer, pointer};
    return SUCCESS;
}

int cudaStreamCreateWithPriority(Stream* stream, unsigned, int) {
    ENTER_RUNTIME();
    *stream = make_stream();
    return SUCCESS;
}

int cudaStreamCreateWithFlags(Stream* stream, unsigned flags) { return cudaStreamCreateWithPriority(stream, flags, 0); }

int cudaStreamDestroy(Stream stream) {
    delete stream;
    return SUCCESS;
}

int cudaStreamGetPriority(Stream, int* priority) {
    *priority = 0;
    return SUCCESS;
}

int cudaStreamSynchronize(Stream stream) {
    bind_context();
    return synchronize(stream);
}

int cudaStreamQuery(Stream stream) {
    bind_context();
    return query_stream(stream);
}

int cudaStreamWaitEvent(Stream stream, const Event* event, unsigned) {
    ENTER_RUNTIME();
    return wait_for_event(stream, event);
}

int cudaEventCreate(Event** event) {
    ENTER_RUNTIME();
    *event = new Event;
    return SUCCESS;
}

int cudaEventCreateWithFlags(Event** event, unsigned) { return cudaEventCreate(event); }

int cudaEventDestroy(Event* event) {
    LOCK_DRIVER();
    delete event;
    return SUCCESS;
}

int cudaEventRecord(Event* event, Stream stream) {
    ENTER_RUNTIME();
    return record_event(event, stream);
}

int cudaEventRecordWithFlags(Event* event, Stream stream, unsigned) { return cudaEventRecord(event, stream); }
int cudaEventQuery(const Event* event) { return query_event(event); }

int cudaEventSynchronize(const Event* event) {
    const int code = query_event(event);
    if (code != NOT_READY) return code;
    wait_for(event->position);
    return SUCCESS;
}

int cudaEventElapsedTime(float* milliseconds, const Event*, const Event*) {
    *milliseconds = 0;
    return SUCCESS;
}

// With pageable memory on either side, it has ended when it returns.
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Stream stream) {
    if (bytes == 0) return SUCCESS;
    const auto copy = [=] {
        memmove(reach(to, bytes), reach(from, bytes), bytes);
        return true;
    };
    bind_context();
    if (LOCK_DRIVER(); const int code = enqueue(stream, copy)) return code;
    return is_pageable(to) || is_pageable(from) ? synchronize(stream) : SUCCESS;
}

int cudaMemcpy(void* to, const void* from, size_t bytes, int kind) { return cudaMemcpyAsync(to, from, bytes, kind, nullptr); }

int cudaMemsetAsync(Address to, int byte, size_t bytes, Stream stream) {
    ENTER_RUNTIME();
    return enqueue(stream, [=] {
        if (bytes > 0) memset(resolve(to, bytes), byte, bytes);
        return true;
    });
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
    *blocks = 4;
    return SUCCESS;
}

int __cudaGetKernel(void** kernel, void* function) {
    *kernel = function;
    return SUCCESS;
}

void** __cudaRegisterFatBinary() {
    static void* handle;
    return &handle;
}

#define NOTHING(name) \
    int name() { return SUCCESS; }
NOTHING(cudaFuncSetAttribute)
NOTHING(cudaLaunchKernel)
NOTHING(cudaLaunchKernelExC)
NOTHING(__cudaLaunchKernel)
NOTHING(__cudaPushCallConfiguration)
NOTHING(__cudaPopCallConfiguration)
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaUnregisterFatBinary)
}
