// Devices and their primary contexts, in the driver and the runtime. A context's handle is its
// GPU's number plus one.

#include <cstdio>
#include <cstring>

#include "mock.h"

constexpr int MAX_GPUS = 64, MAX_DEPTH = 16;
static std::atomic<bool> is_active[MAX_GPUS];
// Plain data, since destructors of other threads' locals and of globals still make calls.
static thread_local int stack[MAX_DEPTH], depth;

std::recursive_mutex& driver_lock() {
    note_caller();
    static auto& lock = *new std::recursive_mutex;
    return lock;
}

int gpu_count() { return setting("MOCK_GPU_COUNT", 8); }

int current_gpu() {
    require(depth > 0, "a context is current");
    return stack[depth - 1];
}

static int make_current(int gpu) {
    if (depth == 0) depth = 1;
    stack[depth - 1] = gpu;
    is_active[gpu] = true;
    return gpu;
}

int bind_context() { return depth > 0 ? current_gpu() : make_current(0); }

// The fields of `cudaDeviceProp` that lie in one place in CUDA 12 and 13.
struct Properties {
    char name[256], identifiers[32];
    size_t memory, shared_memory;
    int registers, warp_size;
    size_t pitch;
    int block_threads, block_shape[3], grid_shape[3], unused[3], major, minor;
};

// The rest of it, by offset.
struct Layout {
    size_t size, processors, processor_threads, processor_blocks;
};

static int describe(char* memory, Layout layout) {
    memset(memory, 0, layout.size);
    *(Properties*)memory = {"mock H100", {}, size_t(80) << 30, 49152, 65536, 32, 0,
                            1024, {1024, 1024, 64}, {INT32_MAX, 65535, 65535}, {}, 9, 0};
    *(int*)(memory + layout.processors) = 132;
    *(int*)(memory + layout.processor_threads) = 2048;
    *(int*)(memory + layout.processor_blocks) = 32;
    return SUCCESS;
}

extern "C" {

int cuInit(unsigned) {
    MAY_FAIL(UNKNOWN);
    return gpu_count() > 0 ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int* version) {
    MAY_FAIL(UNKNOWN);
    *version = setting("MOCK_GPU_DRIVER", 13020);
    return SUCCESS;
}

int cuDeviceGetCount(int* count) {
    MAY_FAIL(UNKNOWN);
    *count = gpu_count();
    return SUCCESS;
}

int cuDeviceGet(int* device, int ordinal) {
    MAY_FAIL(UNKNOWN);
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetPCIBusId(char* id, int room, int device) {
    MAY_FAIL(UNKNOWN);
    snprintf(id, room, "0000:%02x:00.0", device);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
    ENTER(UNKNOWN);
    *context = device + 1;
    is_active[device] = true;
    ++live_objects;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int) {
    note_caller();
    --live_objects;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    *flags = 0;
    *active = is_active[device];
    return SUCCESS;
}

int cuCtxPushCurrent_v2(intptr_t context) {
    MAY_FAIL(UNKNOWN);
    note_caller();
    require(depth < MAX_DEPTH, "each push of a context has its pop");
    stack[depth++] = context - 1;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(intptr_t* context) {
    *context = current_gpu() + 1;
    --depth;
    return SUCCESS;
}

int cuCtxGetCurrent(intptr_t* context) {
    *context = depth > 0 ? current_gpu() + 1 : 0;
    return SUCCESS;
}

int cuCtxSetCurrent(intptr_t context) {
    if (context > 0) make_current(context - 1);
    else if (depth > 0) --depth;
    return SUCCESS;
}

int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaDeviceGetPCIBusId(char* id, int room, int device) { return cuDeviceGetPCIBusId(id, room, device); }

int cudaGetDevice(int* device) {
    *device = depth > 0 ? current_gpu() : 0;
    return SUCCESS;
}

int cudaSetDevice(int device) {
    if (device < 0 || device >= gpu_count()) return INVALID_VALUE;
    make_current(device);
    return SUCCESS;
}

// CUDA 12 has the first name, and CUDA 13 the second.
int cudaGetDeviceProperties_v2(char* memory, int) { return describe(memory, {1032, 388, 624, 712}); }
int cudaGetDeviceProperties(char* memory, int) { return describe(memory, {1008, 384, 604, 688}); }

int cudaDeviceGetAttribute(int* value, int attribute, int) {
    switch (attribute) {
        case 1: *value = 1024; break;       // threads in a block
        case 5: *value = INT32_MAX; break;  // blocks in a grid
        case 10: *value = 32; break;        // threads in a warp
        case 16: *value = 132; break;       // processors
        case 39: *value = 2048; break;      // threads on a processor
        case 75: *value = 9; break;         // the major version
        case 97: *value = 232448; break;    // shared memory for a block
        default: *value = 0;
    }
    return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }
}
