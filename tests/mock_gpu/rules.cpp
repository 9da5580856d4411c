// Settings, the record of calls, and the end of a process that breaks a rule.

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "mock.h"

std::atomic<long> live_objects;

void require(bool condition, const char* rule) {
    if (condition) return;
    fprintf(stderr, "mock GPU: broken rule: %s\n", rule);
    abort();
}

long setting(const char* name, long otherwise) {
    const char* value = getenv(name);
    return value ? atol(value) : otherwise;
}

static std::mutex counts_lock;

static long& count_of(const std::string& what) {
    static auto& counts = *new std::map<std::string, long>;
    return counts[what];
}

long record(const std::string& what) {
    const std::lock_guard<std::mutex> guard(counts_lock);
    const long count = ++count_of(what);
    if (getenv("MOCK_GPU_RECORD")) fprintf(stderr, "record %s:%ld\n", what.c_str(), count);
    return count;
}

void add_to_count(const std::string& what, long amount) {
    const std::lock_guard<std::mutex> guard(counts_lock);
    count_of(what) += amount;
}

void note_caller() {
    static thread_local const bool is_network = [] {
        char name[16] = "";
        pthread_getname_np(pthread_self(), name, sizeof name);
        return std::string(name) == "tierce-progress";
    }();
    if (!is_network) return;
    record("from the network's thread");
    require(!setting("MOCK_GPU_STRICT", 0), "the network's thread makes no call to the driver");
}

bool is_chosen(const char* variable, const std::string& what) {
    const long count = record(what);
    const char* chosen = getenv(variable);
    return chosen && what + ":" + std::to_string(count) == chosen;
}

extern "C" {

long mock_live() { return live_objects; }

// How often a function has been called, or one of the sums that mock.h lists.
long mock_count(const char* what) {
    const std::lock_guard<std::mutex> guard(counts_lock);
    return count_of(what);
}
}
