/* Sampling and top-k, once their arguments are checked. Each goes with a softmax problem, which has
 * the logits, their bias and mask, and the loops over rows. */
#ifndef SOFTDOT_BACKENDS_SELECT_PROBLEM_H
#define SOFTDOT_BACKENDS_SELECT_PROBLEM_H

#include "backends/softmax/problem.h"

#define SD_LONGEST_SELECTION INT32_MAX /* classes, so that an index fits I32 */
#define SD_HOTTEST 0x1p60F             /* temperature */

enum {
    /* Outputs. Top-k writes k of the first two for each row. */
    SD_TOKENS,
    SD_TOKEN_WEIGHTS, /* from sampling, a log-probability */
    SD_CUTOFF,
    /* Settings. One that has no data is a number in sd_settings. */
    SD_SEEDS,
    SD_STEPS,
    SD_TEMPERATURES,
    SD_TOP_KS,
    SD_TOP_PS,
    SD_MIN_PS,
    SD_STREAMS, /* without data, its offset is the stream */
    SD_SELECT_VIEWS
};

typedef struct sd_settings {
    uint64_t seed, step, stream;
    int64_t top_k;
    float temperature, top_p, min_p;
} sd_settings;

typedef struct sd_select {
    sd_settings settings;
    bool renormalize, log; /* for top-k */
    sd_optional_view view[SD_SELECT_VIEWS];
} sd_select;

/* The view of the first setting that is out of range, or 0. */
SD_INLINE int sd_bad_setting(const sd_settings *s) {
    return !(s->temperature >= 0 && s->temperature <= SD_HOTTEST) ? SD_TEMPERATURES
           : s->top_k < -1                                        ? SD_TOP_KS
           : !(s->top_p >= 0 && s->top_p <= 1)                    ? SD_TOP_PS
           : !(s->min_p >= 0 && s->min_p <= 1)                    ? SD_MIN_PS
                                                                  : 0;
}

#endif
