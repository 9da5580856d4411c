// Modules and launches: the real kernels, run one thread after another.

#include <map>

#include "kernels.cu"
#include "mock.h"

struct Shape {
    unsigned blocks, threads;
};

// Copies a launch's arguments, and queues its work.
using Function = std::function<int(Stream, Shape, void**)>;

// A value in the wire format `int8`.
enum Code8 : u32 {};

// Where the mock keeps some rows, which may also lie in pinned memory.
template <class T>
static Index locate(Address address, Index rows, Index stride, Index len, const char* crossing) {
    require(address % sizeof(T) == 0 && stride % sizeof(T) == 0, "a kernel's memory is aligned");
    const size_t bytes = std::is_same_v<T, Code8> ? len + 4 * ((len + BLOCK - 1) / BLOCK) : len * sizeof(T);
    if (!is_pinned((void*)address)) {
        for (Index row = 1; row < rows; ++row) resolve(address + row * stride, bytes);
        return Index(resolve(address, bytes));
    }
    require(is_pinned((void*)(address + (rows - 1) * stride + bytes - 1)), "pinned memory is used within its allocation");
    add_to_count(crossing, rows * bytes);
    return address;
}

template <class From, class To>
static Function moving(void kernel(Table, f32)) {
    return [=](Stream stream, Shape shape, void** arguments) {
        record("moving kernel");
        return enqueue(stream, [=, given = *(Table*)arguments[0], operand = *(f32*)arguments[1]] {
            Table table = given;
            for (Index i = 0; i < table.count; ++i) {
                Rows& entry = table.entries[i];
                const Index rows = (table.starts[i + 1] - table.starts[i]) / entry.len;
                entry.to = locate<To>(entry.to, rows, entry.to_stride, entry.len, "bytes to_host");
                entry.from = locate<From>(entry.from, rows, entry.from_stride, entry.len, "bytes from_host");
            }
            // A grid may have any size, and a small one makes the kernels stride.
            gridDim.x = std::min(shape.blocks, 3u), blockDim.x = std::min(shape.threads, 5u);
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
                for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) kernel(table, operand);
            }
            return true;
        });
    };
}

// Returns false if the kernel has to wait. It is then run again from its start.
static bool runs_through(const std::function<void()>& kernel) {
    try {
        kernel();
        return true;
    } catch (Sleeping) {
        return false;
    }
}

static Counters* counters_of(void** arguments, Shape shape) {
    require(shape.blocks == 1, "a kernel that waits has one block");
    return *(Counters**)arguments[0];
}

// The mock cannot see the host poll a counter, so it takes a launch that signals for the start of that wait.
static int queue_for_host(Stream stream, Work work) {
    const int code = enqueue(stream, std::move(work));
    if (!capture_of(stream)) poll(end_of(queue_of(stream)));
    return code;
}

static int launch_meet(Stream stream, Shape shape, void** arguments) {
    Counters* counters = counters_of(arguments, shape);
    u64 signals = *(u64*)arguments[1], needed = *(u64*)arguments[2];
    if (signals > 0 && is_chosen("MOCK_GPU_IGNORE", "signal")) {
        __atomic_add_fetch(&counters->reached, std::exchange(signals, 0), __ATOMIC_SEQ_CST);
    }
    // Each call's counters start from a multiple of 2^28.
    if (needed % (1 << 28) > 0 && is_chosen("MOCK_GPU_IGNORE", "gate")) needed = 0;
    return queue_for_host(stream, [=]() mutable {
        require(is_pinned(counters), "a counter is in live pinned memory");
        return runs_through([&] { meet(counters, std::exchange(signals, 0), needed); });
    });
}

static int launch_probe(Stream stream, Shape shape, void** arguments) {
    Counters* counters = counters_of(arguments, shape);
    if (setting("MOCK_GPU_BLOCKING", 0)) return probe(counters, 0), SUCCESS;
    return queue_for_host(stream, [=, patience = *(u64*)arguments[1]] {
        return runs_through([&] { probe(counters, patience); });
    });
}

// That is the kernel of benches/driver_probe.py, which spins.
static int launch_wait_for_word(Stream stream, Shape, void** arguments) {
    return enqueue(stream, [word = *(std::atomic<uint32_t>**)arguments[0]] { return *word != 0; });
}

#define MOVING(name, From, To) {#name, moving<From, To>(name)}
#define OF_FLOAT(Float, Wide, Bits, Key)                                                   \
    MOVING(divide_##Float##_##Wide, Float, Wide), MOVING(divide_##Wide##_##Float, Wide, Float), \
    MOVING(key_##Float##_##Key, Bits, Key), MOVING(key_##Key##_##Float, Key, Bits)

static auto& functions = *new std::map<std::string, Function>{
    MOVING(copy_u8_u8, u8, u8), MOVING(int8_f32_u8, f32, Code8), MOVING(int8_u8_f32, Code8, f32),
    OF_FLOAT(f16, f32, u16, u32), OF_FLOAT(bf16, f32, u16, u32),
    OF_FLOAT(f32, f32, u32, u32), OF_FLOAT(f64, f64, u64, u64),
    {"meet", launch_meet}, {"probe", launch_probe}, {"wait_for_word", launch_wait_for_word}};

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
    *function = &functions.at(name);
    return SUCCESS;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, Stream stream, void** arguments, void**) {
    ENTER(UNKNOWN);
    require(blocks > 0 && threads <= 1024, "a launch has a valid shape");
    return (*function)(stream, {blocks, threads}, arguments);
}
}
