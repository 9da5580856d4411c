// Settings, the record of calls, and the end of a process that breaks a rule.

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

bool is_chosen(const char* variable, const std::string& what) {
    const long count = record(what);
    const char* chosen = getenv(variable);
    return chosen && what + ":" + std::to_string(count) == chosen;
}

extern "C" {

long mock_live() { return live_objects; }

// How often a function has been called.
long mock_count(const char* what) {
    const std::lock_guard<std::mutex> guard(counts_lock);
    return count_of(what);
}
}
