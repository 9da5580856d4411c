// Buffers on the host, or on a GPU if ON_GPU is defined. Each has exactly its size, so that
// AddressSanitizer sees any access past its end.
#ifndef MEMORY_H
#define MEMORY_H

#include "check.h"

// It stays NULL for the host.
static void *stream;

#ifdef ON_GPU

#ifdef __cplusplus
extern "C" {
#endif
int cudaGetDeviceCount(int *count);
int cudaSetDevice(int device);
int cudaStreamCreateWithFlags(void **stream, unsigned flags);
int cudaStreamSynchronize(void *stream);
int cudaMalloc(void **memory, size_t bytes);
int cudaFree(void *memory);
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream);
#ifdef __cplusplus
}
#endif

// The GPUs are taken from the last, so that nothing works only because the library guesses alike.
static inline void prepare_memory(int rank) {
    enum { NON_BLOCKING = 1 };
    int count;
    OK(cudaGetDeviceCount(&count));
    OK(cudaSetDevice(count - 1 - rank % count));
    OK(cudaStreamCreateWithFlags(&stream, NON_BLOCKING));
}

static inline float *allocate(size_t count) {
    void *memory;
    OK(cudaMalloc(&memory, count * sizeof(float)));
    return (float *)memory;
}

static inline void release(float *memory) { OK(cudaFree(memory)); }

// Nothing waits for this, so a call is right only if it keeps its stream's order.
static inline void upload(float *to, const float *from, size_t count) {
    enum { HOST_TO_DEVICE = 1 };
    OK(cudaMemcpyAsync(to, from, count * sizeof(float), HOST_TO_DEVICE, stream));
}

static inline void download(float *to, const float *from, size_t count) {
    enum { DEVICE_TO_HOST = 2 };
    OK(cudaMemcpyAsync(to, from, count * sizeof(float), DEVICE_TO_HOST, stream));
    OK(cudaStreamSynchronize(stream));
}

#else

static inline void prepare_memory(int rank) { (void)rank; }
static inline float *allocate(size_t count) { return (float *)malloc(count * sizeof(float)); }
static inline void release(float *memory) { free(memory); }
static inline void upload(float *to, const float *from, size_t count) { memcpy(to, from, count * sizeof(float)); }
static inline void download(float *to, const float *from, size_t count) { upload(to, from, count); }

#endif

static inline void fill(float *buffer, int rank, size_t count) {
    float *values = (float *)malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = value(rank, i);
    upload(buffer, values, count);
    free(values);
}

static inline float *input_of(int rank, size_t count) {
    float *buffer = allocate(count);
    fill(buffer, rank, count);
    return buffer;
}

// It holds no rank's values, so a call that fails to write it is noticed.
static inline float *blank(size_t count) { return input_of(100, count); }

// Checks each element against `expected`, which is an expression of its position `i`.
#define EXPECT(buffer, count, expected)                                  \
    do {                                                                 \
        float *found = (float *)malloc((count) * sizeof(float));         \
        download(found, buffer, count);                                  \
        for (size_t i = 0; i < (count); i++) CHECK(found[i] == (expected)); \
        free(found);                                                     \
    } while (0)

#endif
