#include "bench/data.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define POOL 262139 /* units; a prime, so that no shape lines up with it */

uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (*state ^ *state >> 32) * 0xD6E8FEB86659FD93 >> 11;
}

static size_t unit_bytes(softdot_dtype dtype) {
    return softdot_row_bytes(dtype, 1);
}

static double normal(uint64_t *state) {
    double sum = -6;
    for (int i = 0; i < 12; i++)
        sum += (double)next_random(state) * 0x1p-53;
    return sum;
}

/* The 16-bit types are cut rather than rounded: the values only have to be random. */
static void encode(softdot_dtype dtype, double value, unsigned char *to) {
    const float single = (float)value, rebiased = fabsf(single) * 0x1p-112F;
    uint32_t bits, half;
    memcpy(&bits, &single, 4);
    memcpy(&half, &rebiased, 4);
    const uint16_t code =
        (uint16_t)(dtype == SOFTDOT_BF16 ? bits >> 16 : half >> 13 | (bits >> 16 & 0x8000));
    memcpy(to,
           dtype == SOFTDOT_F64   ? (const void *)&value
           : dtype == SOFTDOT_F32 ? (const void *)&single
                                  : &code,
           unit_bytes(dtype));
}

static double decode(softdot_dtype dtype, const unsigned char *from) {
    union {
        double f64;
        float f32;
        uint32_t bits;
    } as = {0};
    memcpy(&as, from, unit_bytes(dtype));
    if (dtype == SOFTDOT_BF16)
        as.bits <<= 16;
    if (dtype != SOFTDOT_F16)
        return dtype == SOFTDOT_F64 ? as.f64 : as.f32;
    const bool special = (as.bits & 0x7C00) == 0x7C00;
    as.bits = (as.bits & 0x8000) << 16 | (as.bits & 0x7FFF) << 13;
    return special ? NAN : as.f32 * 0x1p112;
}

static unsigned char random_code(softdot_dtype dtype, uint64_t *state) {
    const unsigned special = dtype == SOFTDOT_E4M3 ? 0x7F : dtype == SOFTDOT_E5M2 ? 0x7C : 0x100;
    unsigned code;
    do
        code = (unsigned)(next_random(state) % 256);
    while ((code & special) == special);
    return (unsigned char)(dtype == SOFTDOT_E8M0 ? 120 + code % 10 : code);
}

static buffer repeat_pool(const machine *m, softdot_dtype dtype, size_t bytes, int shift,
                          unsigned char *pool) {
    buffer b = {.bytes = bytes, .dtype = dtype, .pool = pool};
    const size_t unit = unit_bytes(dtype), period = POOL * unit;
    must(softdot_alloc(m->ctx, bytes + (size_t)shift * unit, (void **)&b.allocation));
    b.data = b.allocation + (size_t)shift * unit;
    must(softdot_copy(m->ctx, b.data, pool, bytes < period ? bytes : period, NULL));
    for (size_t done = period; done < bytes; done *= 2)
        must(softdot_copy(m->ctx, b.data + done, b.data, bytes - done < done ? bytes - done : done,
                          NULL));
    return b;
}

static unsigned char *new_pool(softdot_dtype dtype) {
    unsigned char *pool = malloc(POOL * unit_bytes(dtype));
    if (!pool)
        fail("out of memory");
    return memset(pool, 0xFF, POOL * unit_bytes(dtype));
}

buffer output_buffer(const machine *m, softdot_dtype dtype, size_t bytes, int shift) {
    return repeat_pool(m, dtype, bytes, shift, new_pool(dtype));
}

buffer random_buffer(const machine *m, softdot_dtype dtype, size_t bytes, int shift, double mean,
                     double deviation) {
    static uint64_t state = 1;
    unsigned char *pool = new_pool(dtype);
    const size_t unit = unit_bytes(dtype);
    for (size_t i = 0; i < POOL && i * unit < bytes; i++)
        if (unit == 1)
            pool[i] = random_code(dtype, &state);
        else
            encode(dtype, mean + deviation * normal(&state), pool + i * unit);
    return repeat_pool(m, dtype, bytes, shift, pool);
}

void free_buffer(const machine *m, buffer *b) {
    must(softdot_free(m->ctx, b->allocation));
    free(b->pool);
}

unsigned char byte_at(const buffer *b, size_t offset) {
    return b->pool[offset % (POOL * unit_bytes(b->dtype))];
}

double input_at(const buffer *b, int64_t index) {
    return decode(b->dtype, b->pool + (size_t)(index % POOL) * unit_bytes(b->dtype));
}

double output_at(const machine *m, const buffer *b, int64_t index) {
    unsigned char element[8];
    const size_t unit = unit_bytes(b->dtype);
    must(softdot_copy(m->ctx, element, b->data + (size_t)index * unit, unit, NULL));
    return decode(b->dtype, element);
}

void check_element(softdot_dtype dtype, int64_t index, double actual, double exact, double bound) {
    const double rounding = dtype == SOFTDOT_BF16  ? 0x1p-8 * (fabs(exact) + bound)
                            : dtype == SOFTDOT_F16 ? 0x1p-11 * (fabs(exact) + bound) + 0x1p-25
                                                   : 0;
    const bool overflows =
        dtype == SOFTDOT_F16 && fabs(exact) + bound >= 65520 && !isfinite(actual);
    if (!overflows && !(fabs(actual - exact) <= bound + rounding + 0x1p-126))
        fail("wrong result: element %" PRId64 " is %.9g, but should be %.9g", index, actual, exact);
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "softdot-bench: ");
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

int64_t log_uniform(uint64_t *state, double low, double high) {
    return llround(low * pow(high / low, (double)next_random(state) * 0x1p-53));
}
