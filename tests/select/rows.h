/* Logits that are hard to select from. */
#ifndef SOFTDOT_TESTS_SELECT_ROWS_H
#define SOFTDOT_TESTS_SELECT_ROWS_H

#include "tests/harness/calls.h"

static inline double hard_value(int64_t kind, int64_t i, int64_t length) {
    switch (kind) {
    case 0: return 2.5;
    case 1: return (double)random_below(4) - 2;
    case 2: return random_below(2) ? 0.0 : random_below(2) ? -0.0 : -0x1p-149;
    case 3: return (double)i * 8 / (double)length;
    case 4: return random_below(length) < 3 ? random_normal() : -INFINITY;
    case 5: return random_below(length) ? random_normal() : random_below(2) ? NAN : INFINITY;
    case 6: return random_below(length) < 2 ? 25 + random_normal() : random_normal();
    case 7: return ldexp(random_normal(), (int)random_below(250) - 140);
    default: return 3 * random_normal();
    }
}

static inline array hard_rows(softdot_dtype type, shape s) {
    array a = make_array(type, s, any_layout(), INPUT);
    const int64_t length = s.extent[s.rank - 1];
    for (int64_t i = 0, kind = 0; i < a.count; i++) {
        kind = i % length ? kind : random_below(12);
        set_value(&a, i, hard_value(kind, i % length, length));
    }
    return a;
}

#endif
