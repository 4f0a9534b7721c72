/* The sampler as docs/sampling.md defines it, by sorting. Nothing here is shared with the library.
 */
#ifndef SOFTDOT_TESTS_SELECT_MODEL_H
#define SOFTDOT_TESTS_SELECT_MODEL_H

#include "tests/harness/calls.h"

typedef struct settings {
    uint64_t seed, step, stream;
    int64_t top_k;
    float temperature, top_p, min_p;
} settings;

typedef struct drawn {
    int64_t token;
    double log_probability, cutoff;
} drawn;

void model_philox(const uint32_t key[2], uint32_t counter[4]);
drawn model_sample(const float *values, int64_t length, const settings *s);

#endif
