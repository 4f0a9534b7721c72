/* Division by a number that the host knows, in two instructions. */
#ifndef SOFTDOT_CUDA_DIVISOR_H
#define SOFTDOT_CUDA_DIVISOR_H

#include "backends/arithmetic.h"

typedef struct sd_divisor {
    uint32_t divisor, multiplier, shift;
} sd_divisor;

static inline sd_divisor sd_divisor_of(int64_t divisor) {
    uint32_t shift = 0;
    while ((INT64_C(1) << shift) < divisor)
        shift++;
    const uint64_t multiplier =
        (uint64_t)((INT64_C(1) << shift) - divisor) * (UINT64_C(1) << 32) / (uint64_t)divisor + 1;
    const sd_divisor d = {(uint32_t)divisor, (uint32_t)multiplier, shift};
    return d;
}

/* For n below 2^31. */
SD_INLINE uint32_t sd_divide(const sd_divisor *d, uint32_t n) {
#ifdef __CUDA_ARCH__
    return (__umulhi(n, d->multiplier) + n) >> d->shift;
#else
    return ((uint32_t)((uint64_t)n * d->multiplier >> 32) + n) >> d->shift;
#endif
}

/* Divides `rest`, and returns the remainder. */
SD_INLINE int sd_take_digit(uint32_t *rest, const sd_divisor *d) {
    const uint32_t all = *rest;
    *rest = sd_divide(d, all);
    return (int)(all - *rest * d->divisor);
}

#endif
