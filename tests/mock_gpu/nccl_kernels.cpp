// What NCCL's kernels do. The ranks of a launch each write a file, and read the others'.

#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "cuda_fp16.h"
#include "nccl.h"

using std::string;
using std::to_string;

constexpr int MEAN = 4, FLOAT = 7;

void put(const string& path, const string& bytes) {
    std::ofstream(path + "~") << bytes;
    require(rename((path + "~").c_str(), path.c_str()) == 0, "MOCK_GPU_FOLDER can be written");
}

bool exists(const string& path) { return access(path.c_str(), F_OK) == 0; }

string get(const string& path) {
    std::ifstream file(path, std::ios::ate);
    string bytes(file.tellg(), 0);
    file.seekg(0).read(bytes.data(), bytes.size());
    return bytes;
}

template <class T, class Read, class Write>
static void combine(char* total, const char* part, size_t bytes, int op, Read read, Write write) {
    for (size_t at = 0; at < bytes; at += sizeof(T)) {
        T x, y;
        memcpy(&x, total + at, sizeof x), memcpy(&y, part + at, sizeof y);
        const auto a = read(x), b = read(y);
        // The real one may drop a NaN, so this one does.
        x = write(op == 0 || op == MEAN ? a + b : op == 1 ? a * b : op == 2 ? (a > b ? a : b) : (a < b ? a : b));
        memcpy(total + at, &x, sizeof x);
    }
}

static void combine(char* total, const char* part, const Operation& o) {
    require(o.op < MEAN || (o.op == MEAN && o.type == FLOAT), "the operation is one that tierce or FSDP2 uses");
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
    for (size_t i = 0; o.op == MEAN && i < o.bytes / sizeof(float); ++i) ((float*)to)[i] /= state.ranks;
}

static string title(const Operation& o) {
    return to_string(o.kind) + " " + to_string(o.bytes) + " " + to_string(o.type) + " " + to_string(o.op) + " " + to_string(o.peer) + ";";
}

// A real kernel that is aborted stops waiting and passes on what it has. Its peers' kernels may then
// end too, with no error and a wrong result.
static bool has_aborted_peer(const State& state) { return exists(state.path + ".aborted"); }

Work collectives(std::shared_ptr<State> state, std::vector<Operation> operations) {
    return [=, number = state->launches++, has_written = false]() mutable {
        if (state->is_aborted) return true;
        if (state->ended < number && !has_aborted_peer(*state)) return false;
        const auto file = [&](int rank) { return state->file(to_string(number), rank); };
        if (!std::exchange(has_written, true)) {
            string own;
            for (const auto& o : operations) {
                const size_t bytes = input_bytes(*state, o);
                own.append(title(o)).append(resolve(o.from, bytes), bytes);
            }
            put(file(state->rank), own);
        }
        const bool gives_up = has_aborted_peer(*state);
        for (int rank = 0; rank < state->ranks; ++rank) {
            if (!exists(file(rank))) return gives_up;
        }
        std::vector<string> files;
        for (int rank = 0; rank < state->ranks; ++rank) files.push_back(get(file(rank)));
        unlink(state->file(to_string(number - 1), state->rank).c_str());
        size_t at = 0;
        for (const auto& o : operations) {
            const string own = title(o);
            std::vector<const char*> parts;
            for (const auto& theirs : files) {
                const bool is_same = theirs.size() == files[0].size() && theirs.compare(at, own.size(), own) == 0;
                require(is_same, "every rank launches the same, in the same order");
                parts.push_back(theirs.data() + at + own.size());
            }
            finish(*state, o, parts);
            at += own.size() + input_bytes(*state, o);
        }
        ++state->ended;
        return true;
    };
}

// A send is done only once its receiver has taken the file.
static bool send(Operation& o) {
    if (!std::exchange(o.has_written, true)) put(o.file, string(resolve(o.from, o.bytes), o.bytes));
    return !exists(o.file);
}

static bool receive(const Operation& o) {
    if (!exists(o.file)) return false;
    const string bytes = get(o.file);
    require(bytes.size() == o.bytes, "a receive has its send's size");
    memcpy(resolve(o.to, o.bytes), bytes.data(), o.bytes);
    unlink(o.file.c_str());
    return true;
}

Work transfers(std::shared_ptr<State> state, std::vector<Operation> operations) {
    for (auto& o : operations) {
        if (o.kind == SEND) o.file = state->file(to_string(state->sent[o.peer]++) + "to" + to_string(o.peer), state->rank);
        if (o.kind == RECV) o.file = state->file(to_string(state->received[o.peer]++) + "to" + to_string(state->rank), o.peer);
    }
    return [=]() mutable {
        if (state->is_aborted) return true;
        const bool gives_up = has_aborted_peer(*state);
        bool all_done = true;
        for (auto& o : operations) {
            if (!o.is_done) o.is_done = o.kind == SEND ? send(o) : receive(o);
            all_done &= o.is_done;
        }
        return all_done || gives_up;
    };
}
