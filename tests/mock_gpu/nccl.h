// What the mock of NCCL's calls shares with the mock of its kernels.
#pragma once

#include <optional>

#include "mock.h"

enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV };

// A communicator.
struct State {
    // Its files start with this.
    std::string path;
    int ranks, rank, gpu;
    bool is_blocking, has_joined = false;
    // The communicator that is being split from it.
    std::shared_ptr<State> child;
    int splits = 0;
    std::atomic<bool> is_launching{false}, is_aborted{false};
    // Its kernels run in the order of their launches, on whichever streams they are.
    long launches = 0, ended = 0;
    // The messages so far, for each peer.
    std::vector<long> sent, received;
    // Before 2.27, it points into the local storage of the thread that made its last job.
    std::optional<std::weak_ptr<void>> job;

    std::string file(const std::string& name, int of) const { return path + "." + name + "." + std::to_string(of); }
};

struct Operation {
    Kind kind;
    Address from, to;
    size_t bytes;
    int type, op, peer;
    // These are for a send or a receive.
    std::string file = "";
    bool has_written = false, is_done = false;
};

// A file appears whole.
void put(const std::string& path, const std::string& bytes);
std::string get(const std::string& path);
bool exists(const std::string& path);

Work collectives(std::shared_ptr<State> state, std::vector<Operation> operations);
Work transfers(std::shared_ptr<State> state, std::vector<Operation> operations);
