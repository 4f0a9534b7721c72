/* Random inputs of any size. A buffer repeats a pool of prime length, so that it fills at the speed
 * of a copy, and the host knows each element without keeping it. */
#ifndef SOFTDOT_BENCH_DATA_H
#define SOFTDOT_BENCH_DATA_H

#include "bench/bench.h"

typedef struct buffer {
    char *data, *allocation; /* on the machine's device */
    size_t bytes;
    softdot_dtype dtype;
    unsigned char *pool;
} buffer;

uint64_t next_random(uint64_t *state);
int64_t log_uniform(uint64_t *state, double low, double high);

/* Poisoned with NaN. `shift` elements come before `data`. */
buffer output_buffer(const machine *m, softdot_dtype dtype, size_t bytes, int shift);

/* Floats are normal with this mean and deviation. MX elements are any finite codes, and scale
 * bytes lie in 120 to 129. */
buffer random_buffer(const machine *m, softdot_dtype dtype, size_t bytes, int shift, double mean,
                     double deviation);
void free_buffer(const machine *m, buffer *b);

/* Of a random buffer: the byte at `offset`, and a float element. */
unsigned char byte_at(const buffer *b, size_t offset);
double input_at(const buffer *b, int64_t index);

/* A float element of any buffer, read from the device. */
double output_at(const machine *m, const buffer *b, int64_t index);

/* Ends the program unless `actual` is within `bound` of `exact`, rounded to `dtype`. */
void check_element(softdot_dtype dtype, int64_t index, double actual, double exact, double bound);

#endif
