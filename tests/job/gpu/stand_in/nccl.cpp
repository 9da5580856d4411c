// NCCL, non-blocking, between processes. A group's ranks each write a file, and read the others'.

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>
#include <vector>

#include "cuda_fp16.h"
#include "stand_in.h"

using std::string;
using std::to_string;

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV };
struct Id { char text[128]; };
struct Config { size_t size; unsigned magic, version; int blocking; };
static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct State {
    string path;
    int ranks, rank, gpu, polls = 0;
    bool joined = false, aborted = false;
    long groups = 0;
    std::vector<long> sent, received;
    // Puts the latest group on its stream.
    std::function<void()> launch;
    string file(const string& name, int of) const { return path + "." + name + "." + to_string(of); }
};
using Communicator = std::shared_ptr<State>*;

struct Operation {
    Kind kind;
    Address from, to;
    size_t bytes;
    int type, op, peer;
    // For a send or a receive.
    string file;
    bool done = false;
    string title() const { return to_string(kind) + " " + to_string(bytes) + " " + to_string(type) + " " + to_string(op) + " " + to_string(peer) + ";"; }
};

static thread_local struct {
    bool open;
    Communicator communicator;
    Stream stream;
    std::vector<Operation> operations;
} group;

static void put(const string& path, const string& bytes) {
    std::ofstream(path + "~") << bytes;
    require(rename((path + "~").c_str(), path.c_str()) == 0, "STAND_IN_FOLDER can be written");
}

static bool exists(const string& path) { return access(path.c_str(), F_OK) == 0; }

static string get(const string& path) {
    std::ostringstream bytes;
    bytes << std::ifstream(path).rdbuf();
    return bytes.str();
}

template <class T, class Read, class Write>
static void combine(char* total, const char* part, size_t bytes, int op, Read read, Write write) {
    for (size_t at = 0; at < bytes; at += sizeof(T)) {
        T x, y;
        memcpy(&x, total + at, sizeof x), memcpy(&y, part + at, sizeof y);
        const auto a = read(x), b = read(y);
        // The real one may drop a NaN, so this one does.
        x = write(op == 0 ? a + b : op == 1 ? a * b : op == 2 ? (a > b ? a : b) : (a < b ? a : b));
        memcpy(total + at, &x, sizeof x);
    }
}

static void combine(char* total, const char* part, const Operation& o) {
    require(o.op < 4, "the operation is one that tierce uses");
    const auto same = [](auto x) { return x; };
    const auto from_bf16 = [](uint16_t x) { return __uint_as_float(unsigned(x) << 16); };
    const auto to_bf16 = [](float x) { return (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16; };
#define PLAIN(code, T) case code: return combine<T>(total, part, o.bytes, o.op, same, same)
    switch (o.type) {
        PLAIN(0, int8_t); PLAIN(1, uint8_t); PLAIN(2, int32_t); PLAIN(3, uint32_t);
        PLAIN(4, int64_t); PLAIN(5, uint64_t); PLAIN(7, float); PLAIN(8, double);
        case 6: return combine<__half>(total, part, o.bytes, o.op, __half2float, __float2half_rn);
        case 9: return combine<uint16_t>(total, part, o.bytes, o.op, from_bf16, to_bf16);
    }
}

static size_t input_bytes(const State& state, const Operation& o) { return o.bytes * (o.kind == REDUCE_SCATTER ? state.ranks : 1); }

// `parts` points at each rank's input.
static void finish(const State& state, const Operation& o, const std::vector<const char*>& parts) {
    if (o.kind == REDUCE && o.peer != state.rank) return;
    char* to = resolve(o.to, o.bytes * (o.kind == ALL_GATHER ? state.ranks : 1));
    const size_t offset = o.kind == REDUCE_SCATTER ? state.rank * o.bytes : 0;
    if (o.kind == BROADCAST) return void(memcpy(to, parts[o.peer], o.bytes));
    // The real one chooses its own order, so this one goes backwards.
    for (int rank = state.ranks - 1; rank >= 0; --rank) {
        if (o.kind == ALL_GATHER) memcpy(to + rank * o.bytes, parts[rank], o.bytes);
        else if (rank == state.ranks - 1) memcpy(to, parts[rank] + offset, o.bytes);
        else combine(to, parts[rank] + offset, o);
    }
}

static Work collectives(std::shared_ptr<State> state, std::vector<Operation> operations) {
    return [=, number = state->groups++, written = false]() mutable {
        if (state->aborted) return true;
        const auto file = [&](int rank) { return state->file(to_string(number), rank); };
        if (!written) {
            string own;
            for (const auto& o : operations) own.append(o.title()).append(resolve(o.from, input_bytes(*state, o)), input_bytes(*state, o));
            put(file(state->rank), own), written = true;
        }
        std::vector<string> files;
        for (int rank = 0; rank < state->ranks; ++rank) if (!exists(file(rank))) return false;
        for (int rank = 0; rank < state->ranks; ++rank) files.push_back(get(file(rank)));
        unlink(state->file(to_string(number - 1), state->rank).c_str());
        size_t at = 0;
        for (const auto& o : operations) {
            std::vector<const char*> parts;
            for (const auto& theirs : files) {
                require(theirs.size() == files[0].size() && theirs.compare(at, o.title().size(), o.title()) == 0, "every rank launches the same, in the same order");
                parts.push_back(theirs.data() + at + o.title().size());
            }
            finish(*state, o, parts);
            at += o.title().size() + input_bytes(*state, o);
        }
        return true;
    };
}

static Work transfers(std::shared_ptr<State> state, std::vector<Operation> operations) {
    return [=]() mutable {
        bool all_done = true;
        for (auto& o : operations) {
            if (o.done || state->aborted) continue;
            if (o.kind == SEND) {
                put(o.file, string(resolve(o.from, o.bytes), o.bytes)), o.done = true;
            } else if ((o.done = exists(o.file))) {
                const string bytes = get(o.file);
                require(bytes.size() == o.bytes, "a receive has its send's size");
                memcpy(resolve(o.to, o.bytes), bytes.data(), o.bytes), unlink(o.file.c_str());
            }
            all_done &= o.done;
        }
        return all_done;
    };
}

static int add(Kind kind, Address from, Address to, size_t count, int type, int op, int peer, Communicator communicator, Stream stream) {
    State& state = **communicator;
    require(group.open && state.joined && !state.launch, "an operation is in a group, on a communicator that is ready");
    require(current_gpu() == state.gpu, "the communicator's GPU is current");
    Operation o{kind, from, to, count * SIZES[type], type, op, peer, ""};
    const Address whole = kind == ALL_GATHER ? to : from, share = kind == ALL_GATHER ? from : to;
    if ((kind == ALL_GATHER || kind == REDUCE_SCATTER) && share + o.bytes > whole && share < whole + state.ranks * o.bytes) {
        require(share == whole + state.rank * o.bytes, "in place, a share lies at rank × count");
    }
    if (kind == SEND) o.file = state.file(to_string(state.sent[peer]++) + "to" + to_string(peer), state.rank);
    if (kind == RECV) o.file = state.file(to_string(state.received[peer]++) + "to" + to_string(state.rank), peer);
    group.communicator = communicator, group.stream = stream;
    group.operations.push_back(o);
    return SUCCESS;
}

extern "C" {

const char* ncclGetErrorString(int result) { return result == INVALID_USAGE ? "invalid usage" : "unhandled system error"; }
const char* ncclGetLastError(Communicator) { return ""; }
int ncclGetVersion(int* version) { ENTER(SYSTEM_ERROR); *version = setting("STAND_IN_NCCL", 22809); return SUCCESS; }

int ncclGetUniqueId(Id* id) {
    ENTER(SYSTEM_ERROR);
    static int made = 0;
    snprintf(id->text, sizeof id->text, "%d-%d", getpid(), made++);
    return SUCCESS;
}

int ncclCommInitRankConfig(Communicator* communicator, int ranks, Id id, int rank, Config* config) {
    ENTER(SYSTEM_ERROR);
    require(config->magic == 0xcafebeef && config->blocking == 0, "a communicator is non-blocking");
    State state{getenv("STAND_IN_FOLDER") + string("/") + id.text, ranks, rank, current_gpu()};
    state.sent = state.received = std::vector<long>(ranks);
    put(state.file("gpu", rank), to_string(state.gpu));
    *communicator = new std::shared_ptr<State>(new State(state));
    ++live;
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Communicator communicator, int* result) {
    ENTER(SYSTEM_ERROR);
    State& state = **communicator;
    *result = IN_PROGRESS;
    for (int rank = 0; rank < state.ranks && !state.joined; ++rank) {
        if (!exists(state.file("gpu", rank))) return SUCCESS;
        require(rank == state.rank || get(state.file("gpu", rank)) != to_string(state.gpu), "ranks have a GPU each");
    }
    state.joined = true;
    if (state.launch && ++state.polls % 2) return SUCCESS;
    if (state.launch) std::exchange(state.launch, nullptr)();
    *result = fails("operation") ? SYSTEM_ERROR : SUCCESS;
    return SUCCESS;
}

int ncclCommAbort(Communicator communicator) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    (*communicator)->aborted = true, (*communicator)->launch = nullptr;
    delete communicator;
    --live;
    return SUCCESS;
}

int ncclGroupStart() {
    ENTER(SYSTEM_ERROR);
    require(!std::exchange(group.open, true), "the last group was ended");
    return SUCCESS;
}

// As the real one may, it puts the work on the stream only later.
int ncclGroupEnd() {
    require(std::exchange(group.open, false), "a group is open");
    const auto operations = std::exchange(group.operations, {});
    ENTER(SYSTEM_ERROR);
    if (operations.empty()) return SUCCESS;
    const Work work = (operations[0].kind >= SEND ? transfers : collectives)(*group.communicator, operations);
    (*group.communicator)->launch = [work, queue = *group.stream] { queue->work.push_back(work); };
    return IN_PROGRESS;
}

#define ADD(...) { ENTER(SYSTEM_ERROR); return add(__VA_ARGS__, communicator, stream); }
#define ON Communicator communicator, Stream stream
int ncclAllReduce(Address from, Address to, size_t count, int type, int op, ON) ADD(ALL_REDUCE, from, to, count, type, op, 0)
int ncclReduce(Address from, Address to, size_t count, int type, int op, int root, ON) ADD(REDUCE, from, to, count, type, op, root)
int ncclReduceScatter(Address from, Address to, size_t count, int type, int op, ON) ADD(REDUCE_SCATTER, from, to, count, type, op, 0)
int ncclBroadcast(Address from, Address to, size_t count, int type, int root, ON) ADD(BROADCAST, from, to, count, type, 0, root)
int ncclAllGather(Address from, Address to, size_t count, int type, ON) ADD(ALL_GATHER, from, to, count, type, 0, 0)
int ncclSend(Address from, size_t count, int type, int peer, ON) ADD(SEND, from, 0, count, type, 0, peer)
int ncclRecv(Address to, size_t count, int type, int peer, ON) ADD(RECV, 0, to, count, type, 0, peer)
}
