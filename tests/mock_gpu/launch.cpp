// Modules and launches: the real kernels, run one thread after another.

#include <map>

#include "kernels.cu"
#include "mock.h"

// Copies a launch's arguments, and gives what each thread then does.
using Thread = std::function<void()>;
using Function = std::function<std::function<Thread()>(void**)>;

template <class T>
static T* on_device(Address address, Index count) {
    require(address % sizeof(T) == 0, "a kernel's memory is aligned");
    return reinterpret_cast<T*>(resolve(address, count * sizeof(T)));
}

template <class To, class From>
static Function scale(void kernel(To*, const From*, Index, f32)) {
    return [=](void** arguments) {
        const Address to = *(Address*)arguments[0], from = *(Address*)arguments[1];
        const Index count = *(Index*)arguments[2];
        const f32 divisor = *(f32*)arguments[3];
        return [=] { return std::bind(kernel, on_device<To>(to, count), on_device<From>(from, count), count, divisor); };
    };
}

template <class Tensor, class Bucket>
static Function gathering(void kernel(Bucket*, Tensors, f32)) {
    return [=](void** arguments) {
        const Address bucket = *(Address*)arguments[0];
        const Tensors given = *(Tensors*)arguments[1];
        const f32 divisor = *(f32*)arguments[2];
        return [=] {
            Tensors tensors = given;
            for (Index i = 0; i < given.count; ++i) {
                tensors.addresses[i] = Index(on_device<Tensor>(given.addresses[i], given.starts[i + 1] - given.starts[i]));
            }
            return std::bind(kernel, on_device<Bucket>(bucket, given.starts[given.count]), tensors, divisor);
        };
    };
}

#define ENTRY(name, wrap) {#name, wrap(name)}
#define ENTRIES(Own, Wide)                                                        \
    ENTRY(scale_##Own##_##Wide, scale), ENTRY(scale_##Wide##_##Own, scale),       \
    ENTRY(concat_##Own##_##Wide, gathering<Own>), ENTRY(split_##Wide##_##Own, gathering<Own>)

static auto& functions = *new std::map<std::string, Function>{
    ENTRIES(f16, f32), ENTRIES(bf16, f32), ENTRIES(f32, f32), ENTRIES(f64, f64)};

extern "C" {

int cuModuleLoadData(const char** module, const char* ptx) {
    ENTER(UNKNOWN);
    current_gpu();
    *module = ptx;
    ++live_objects;
    return SUCCESS;
}

int cuModuleUnload(const char*) {
    LOCK_DRIVER();
    --live_objects;
    return SUCCESS;
}

int cuModuleGetFunction(Function** function, const char* ptx, const char* name) {
    ENTER(UNKNOWN);
    require(strstr(ptx, (".entry " + std::string(name) + "(").c_str()), "the PTX has the kernel");
    *function = strcmp(name, "wait_for_word") == 0 ? nullptr : &functions.at(name);
    return SUCCESS;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, Stream stream, void** arguments, void**) {
    ENTER(UNKNOWN);
    require(blocks > 0 && threads <= 1024, "a launch has a valid shape");
    // That is the kernel of benches/driver_probe.py, which spins.
    if (!function) return enqueue(stream, [word = *(std::atomic<uint32_t>**)arguments[0]] { return *word != 0; });
    return enqueue(stream, [=, prepare = (*function)(arguments)] {
        const Thread thread = prepare();
        // A grid may have any size, and a small one makes the kernels stride.
        gridDim.x = blocks < 3 ? blocks : 3, blockDim.x = threads < 5 ? threads : 5;
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) thread();
        }
        return true;
    });
}
}
