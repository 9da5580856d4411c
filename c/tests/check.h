// What the tests share. They compile as C99 and as C++.
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tierce.h>

static inline void check_at(int holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s does not hold\nthe last error: %s\n", file, line, condition, tierce_last_error());
    abort();
}

#define CHECK(condition) check_at(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == TIERCE_SUCCESS)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(tierce_last_error(), words))
#define REFUSED(call, words) FAILS(call, TIERCE_INVALID_INPUT, words)

// An element of a rank's input. Sums of these are exact.
static inline float value(int rank, size_t position) {
    return (float)((position * 7 + (size_t)(rank * rank) * 13 + (size_t)rank) % 251);
}

static inline float sum(int ranks, size_t position) {
    float total = 0;
    for (int rank = 0; rank < ranks; rank++) total += value(rank, position);
    return total;
}

#endif
