// NCCL's calls, between processes.

#include "nccl.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <thread>

using std::string;
using std::to_string;
using Communicator = std::shared_ptr<State>*;

constexpr int SYSTEM_ERROR = 2, INVALID_USAGE = 5, IN_PROGRESS = 7;
static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr useconds_t LAUNCH_TIME = 100, ABORT_TIME = 20'000;

struct Id {
    char text[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

static thread_local struct {
    int depth;
    Communicator communicator;
    Stream stream;
    std::vector<Operation> operations;
} group;

static int version() { return setting("MOCK_GPU_NCCL", 22809); }

static string closed_sockets() { return getenv("MOCK_GPU_FOLDER") + string("/closed"); }

static void begin_job(State& state) {
    static thread_local const auto storage = std::make_shared<char>();
    if (version() < 22700) state.job = storage;
}

static void end_job(State& state) {
    require(!state.job || !state.job->expired(), "the thread of a communicator's last job is alive (a use after free)");
    state.job.reset();
}

static void ensure_ready(State& state) {
    require(state.has_joined && !state.is_launching, "a communicator is ready when it is used");
    end_job(state);
}

static string gpu_name(const State& state) {
    const char* host = getenv("NCCL_HOSTID");
    return to_string(state.gpu) + " " + (host ? host : "");
}

static bool has_joined(State& state) {
    for (int rank = 0; rank < state.ranks && !state.has_joined; ++rank) {
        if (!exists(state.file("gpu", rank))) return false;
        require(rank == state.rank || get(state.file("gpu", rank)) != gpu_name(state), "ranks have a GPU each");
    }
    state.has_joined = true;
    return !state.child || has_joined(*state.child);
}

static Communicator open(const string& path, int ranks, int rank, const Config* config) {
    require(!config || config->magic == 0xcafebeef, "a configuration is initialised");
    State& state = *new State{path, ranks, rank, current_gpu(), !config || config->blocking != 0};
    state.sent = state.received = std::vector<long>(ranks);
    put(state.file("gpu", rank), gpu_name(state));
    ++live_objects;
    return new std::shared_ptr<State>(&state);
}

static int join(State& state) {
    if (!state.is_blocking) {
        begin_job(state);
        return IN_PROGRESS;
    }
    while (!has_joined(state)) usleep(1000);
    return SUCCESS;
}

// For a communicator that does not block, a new thread makes each launch, as in the real one.
static int launch(std::vector<Operation> operations) {
    if (operations.empty()) return SUCCESS;
    const auto state = *group.communicator;
    const auto make = [=] { return (operations[0].kind >= SEND ? transfers : collectives)(state, operations); };
    record("NCCL launch");
    if (state->is_blocking) {
        LOCK_DRIVER();
        return enqueue_each(group.stream, make) ? SYSTEM_ERROR : SUCCESS;
    }
    begin_job(*state);
    state->is_launching = true;
    std::thread([=, queue = queue_of(group.stream)] {
        usleep(LAUNCH_TIME);
        LOCK_DRIVER();
        push(queue, make());
        state->is_launching = false;
    }).detach();
    return IN_PROGRESS;
}

static int add(Operation o, Communicator communicator, Stream stream) {
    State& state = **communicator;
    ensure_ready(state);
    require(current_gpu() == state.gpu, "the communicator's GPU is current");
    require(group.operations.empty() || group.communicator == communicator, "a group has one communicator");
    const Address whole = o.kind == ALL_GATHER ? o.to : o.from;
    const Address share = o.kind == ALL_GATHER ? o.from : o.to;
    if ((o.kind == ALL_GATHER || o.kind == REDUCE_SCATTER) && share + o.bytes > whole && share < whole + state.ranks * o.bytes) {
        require(share == whole + state.rank * o.bytes, "in place, a share lies at rank × count");
    }
    group.communicator = communicator;
    group.stream = stream;
    if (group.depth == 0) return launch({o});
    group.operations.push_back(o);
    return SUCCESS;
}

extern "C" {

const char* ncclGetErrorString(int result) { return result == INVALID_USAGE ? "invalid usage" : "unhandled system error"; }
const char* ncclGetLastError(Communicator) { return ""; }

int ncclGetVersion(int* code) {
    MAY_FAIL(SYSTEM_ERROR);
    *code = version();
    return SUCCESS;
}

int ncclGetUniqueId(Id* id) {
    MAY_FAIL(SYSTEM_ERROR);
    const long now = std::chrono::steady_clock::now().time_since_epoch().count();
    snprintf(id->text, sizeof id->text, "%d-%ld", getpid(), now);
    return SUCCESS;
}

int ncclCommInitRankConfig(Communicator* communicator, int ranks, Id id, int rank, const Config* config) {
    MAY_FAIL(SYSTEM_ERROR);
    *communicator = open(getenv("MOCK_GPU_FOLDER") + string("/") + id.text, ranks, rank, config);
    return join(***communicator);
}

// Only into the same ranks. Whether the call blocks depends on the parent.
int ncclCommSplit(Communicator parent, int color, int key, Communicator* child, const Config* config) {
    MAY_FAIL(SYSTEM_ERROR);
    State& state = **parent;
    ensure_ready(state);
    require(color == 0 && key == state.rank, "a split keeps the ranks");
    *child = open(state.path + "-" + to_string(state.splits++), state.ranks, state.rank, config);
    state.child = **child;
    return join(state);
}

int ncclCommGetAsyncError(Communicator communicator, int* result) {
    MAY_FAIL(SYSTEM_ERROR);
    State& state = **communicator;
    if (!has_joined(state) || state.is_launching) *result = IN_PROGRESS;
    else *result = is_chosen("MOCK_GPU_FAIL", "operation") || exists(closed_sockets()) ? SYSTEM_ERROR : SUCCESS;
    return SUCCESS;
}

// Fails every communicator, as a dying process can before its other sockets have closed.
void mock_close_sockets() { put(closed_sockets(), ""); }

int ncclCommCount(Communicator communicator, int* count) {
    MAY_FAIL(SYSTEM_ERROR);
    ensure_ready(**communicator);
    *count = (*communicator)->ranks;
    return SUCCESS;
}

// The kernels stop at once. Freeing the communicator takes a while, and waits for the whole device.
int ncclCommAbort(Communicator communicator) {
    State& state = **communicator;
    state.is_aborted = true;
    put(state.file("aborted", state.rank), "");
    rename(state.file("aborted", state.rank).c_str(), (state.path + ".aborted").c_str());
    end_job(state);
    do usleep(state.child ? 0 : ABORT_TIME);
    while (state.is_launching);
    LOCK_DRIVER();
    wait_for_device(state.gpu);
    delete communicator;
    --live_objects;
    return SUCCESS;
}

int ncclCommFinalize(Communicator) {
    bind_context();
    wait_for_device();
    return SUCCESS;
}

int ncclCommDestroy(Communicator communicator) {
    ncclCommFinalize(communicator);
    delete communicator;
    --live_objects;
    return SUCCESS;
}

int ncclGroupStart() {
    MAY_FAIL(SYSTEM_ERROR);
    require(group.depth == 0 || group.operations.empty() || (*group.communicator)->is_blocking, "the last group was ended");
    ++group.depth;
    return SUCCESS;
}

int ncclGroupEnd() {
    require(group.depth > 0, "a group is open");
    if (--group.depth > 0) return SUCCESS;
    const auto operations = std::exchange(group.operations, {});
    MAY_FAIL(SYSTEM_ERROR);
    return launch(operations);
}

#define ADD(kind, from, to, op, peer)                                                    \
    {                                                                                    \
        MAY_FAIL(SYSTEM_ERROR);                                                          \
        return add({kind, from, to, count * SIZES[type], type, op, peer}, communicator, stream); \
    }
#define ON Communicator communicator, Stream stream
int ncclAllReduce(Address from, Address to, size_t count, int type, int op, ON) ADD(ALL_REDUCE, from, to, op, 0)
int ncclReduce(Address from, Address to, size_t count, int type, int op, int root, ON) ADD(REDUCE, from, to, op, root)
int ncclReduceScatter(Address from, Address to, size_t count, int type, int op, ON) ADD(REDUCE_SCATTER, from, to, op, 0)
int ncclBroadcast(Address from, Address to, size_t count, int type, int root, ON) ADD(BROADCAST, from, to, 0, root)
int ncclBcast(Address data, size_t count, int type, int root, ON) ADD(BROADCAST, data, data, 0, root)
int ncclAllGather(Address from, Address to, size_t count, int type, ON) ADD(ALL_GATHER, from, to, 0, 0)
int ncclSend(Address from, size_t count, int type, int peer, ON) ADD(SEND, from, 0, 0, peer)
int ncclRecv(Address to, size_t count, int type, int peer, ON) ADD(RECV, 0, to, 0, peer)

// PyTorch's own backend calls this, from NCCL 2.28 on.
int ncclAlltoAll(Address from, Address to, size_t count, int type, ON) {
    ncclGroupStart();
    for (int peer = 0; peer < (*communicator)->ranks; ++peer) {
        const size_t offset = peer * count * SIZES[type];
        ncclSend(from + offset, count, type, peer, communicator, stream);
        ncclRecv(to + offset, count, type, peer, communicator, stream);
    }
    return ncclGroupEnd();
}
}
