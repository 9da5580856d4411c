// Device memory and pinned memory.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "mock.h"

constexpr size_t ARENA = size_t(1) << 40, PAGE = 4096;
// The size of each block, by its start.
using Blocks = std::map<Address, size_t>;

// One file is mapped twice: programs get addresses in the map that faults.
struct Memory {
    std::mutex lock;
    Blocks device, pinned;
    std::map<Address, int> gpus;
    int file = memfd_create("mock GPU", MFD_CLOEXEC);
    char* shown = (char*)mmap(nullptr, ARENA, PROT_NONE, MAP_SHARED, file, 0);
    char* hidden = (char*)mmap(nullptr, ARENA, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    size_t used = PAGE;

    Memory() { require(ftruncate(file, ARENA) == 0 && hidden != MAP_FAILED, "there is room for the arena"); }
};

static Memory& memory() {
    static auto& memory = *new Memory;
    return memory;
}

static bool contains(const Blocks& blocks, Address address, size_t bytes) {
    const std::lock_guard<std::mutex> guard(memory().lock);
    auto block = blocks.upper_bound(address);
    if (block == blocks.begin()) return false;
    --block;
    return address + bytes <= block->first + block->second;
}

bool is_on_device(const void* pointer) { return contains(memory().device, Address(pointer), 1); }
bool is_pinned(const void* pointer) { return contains(memory().pinned, Address(pointer), 1); }

int gpu_of(Address address) {
    const std::lock_guard<std::mutex> guard(memory().lock);
    return std::prev(memory().gpus.upper_bound(address))->second;
}

char* resolve(Address address, size_t bytes) {
    require(contains(memory().device, address, bytes), "device memory is used within a live allocation");
    return memory().hidden + (address - Address(memory().shown));
}

int allocate(Address* address, size_t bytes) {
    const int gpu = current_gpu();
    if (breaks_a_capture()) return CAPTURE_UNSUPPORTED;
    if (bytes == 0) return INVALID_VALUE;
    Memory& arena = memory();
    const std::lock_guard<std::mutex> guard(arena.lock);
    if (bytes > ARENA - arena.used - 2 * PAGE) return OUT_OF_MEMORY;
    *address = Address(arena.shown + arena.used);
    arena.device[*address] = bytes;
    arena.gpus[*address] = gpu;
    add_to_count("bytes allocated", bytes);
    memset(arena.hidden + arena.used, 0xab, std::min(bytes, PAGE));
    arena.used += (bytes / PAGE + 2) * PAGE;
    ++live_objects;
    return SUCCESS;
}

// As the real one, it waits for the whole device, and keeps the driver's lock meanwhile.
int deallocate(Address address) {
    LOCK_DRIVER();
    if (breaks_a_capture()) return CAPTURE_UNSUPPORTED;
    wait_for_device();
    Memory& arena = memory();
    const std::lock_guard<std::mutex> memory_guard(arena.lock);
    const size_t offset = address - Address(arena.shown);
    fallocate(arena.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, arena.device.at(address) + PAGE);
    arena.device.erase(address);
    arena.gpus.erase(address);
    --live_objects;
    return SUCCESS;
}

int allocate_pinned(void** start, size_t bytes) {
    if (breaks_a_capture()) return CAPTURE_UNSUPPORTED;
    *start = aligned_alloc(PAGE, (bytes / PAGE + 1) * PAGE);
    const std::lock_guard<std::mutex> guard(memory().lock);
    memory().pinned[Address(*start)] = bytes;
    add_to_count("bytes pinned", bytes);
    ++live_objects;
    return SUCCESS;
}

// The real one waits too, but does not promise to. So lazy work is left to find the memory gone.
int deallocate_pinned(void* start) {
    LOCK_DRIVER();
    if (breaks_a_capture()) return CAPTURE_UNSUPPORTED;
    if (!is_lazy()) wait_for_device();
    const std::lock_guard<std::mutex> memory_guard(memory().lock);
    require(memory().pinned.erase(Address(start)) == 1, "pinned memory is freed once");
    free(start);
    --live_objects;
    return SUCCESS;
}

extern "C" char* mock_resolve(Address address, size_t bytes) { return resolve(address, bytes); }
