/* The reproducible mode. Every result here is also held to the bounds, so a checksum that is pinned
 * is that of right values. The same numbers on all targets tie machines together. */
#include <inttypes.h>

#include "tests/softmax/check.h"

#define KINDS 9 /* of lines, which then repeat */

/* In [0, 1) with 24 bits, from the position alone, whatever the run's seed is. */
static double noise(int64_t line, int64_t i) {
    uint64_t bits = (uint64_t)(i * KINDS + line % KINDS + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93;
    return (double)((bits ^ bits >> 29) >> 40) * 0x1p-24;
}

static double fixed_values(int64_t line, int64_t i, int64_t length) {
    const double u = noise(line, i);
    switch (line % KINDS) {
    case 0: return 16 * u - 8;
    case 1: return 128 * u - 20; /* results go through the subnormals to zero */
    case 2: return i % 3 == 1 ? -INFINITY : 60000 + 64 * u;
    case 3: return (u - 0.5) * 0x1p-130;
    case 4: return i == length / 2 ? 0 : -17 - 16 * u; /* each term is below the first limb */
    case 5: return i == length - 1 ? NAN : u;
    case 6: return i == 0 ? INFINITY : u;
    case 7: return -INFINITY;
    default: return u < 0.5 ? -0.0 : 0.0;
    }
}

static double fixed_bias(int64_t line, int64_t i, int64_t length) {
    return noise(line, i + length) * 4;
}

static double fixed_mask(int64_t line, int64_t i, int64_t length) {
    return noise(line, i + 2 * length) < 0.8;
}

enum { VARIANTS = 2 * F32_TYPE_PAIRS };

static softmax_case variant_of(int variant) {
    const double scales[] = {1, 0.3, 1.7};
    softmax_case c = {.log = variant % 2,
                      .scale = scales[variant % 3],
                      .x = fixed_values,
                      .bias = {variant % 5 == 3, .values = fixed_bias},
                      .mask = {variant % 4 == 2, .values = fixed_mask},
                      .zero_empty = variant % 5 == 1,
                      .reproducible = true};
    set_type_pair(&c, variant / 2);
    return c;
}

/* The checksum of each line; the caller frees them. */
static uint64_t *run(softmax_case c, int64_t outer, int64_t length, int64_t inner) {
    c.shape = SHAPE(outer, length, inner);
    c.axis = 1;
    c.checksums = allocate(sizeof(uint64_t) * (size_t)(outer * inner));
    check_softmax(c);
    return c.checksums;
}

static uint64_t combine(uint64_t sum, uint64_t *checksums, int lines) {
    for (int line = 0; line < lines; line++)
        sum = sum * 0x100000001B3 + checksums[line];
    free(checksums);
    return sum;
}

static void pinned_checksums(void) {
    const int64_t lengths[] = {1, 2, 7, 33, 256, 1031, 4500};
    const uint64_t pinned[VARIANTS] = {0x201E6A2752227164, 0xD9695EA66028ADB5, 0x0B0FF39880FC50AC,
                                       0x1B4B7D0D63891544, 0x83789B8E3BC0AF33, 0xB8596578D14AF9E7,
                                       0x6F3739B1AACC4ED1, 0x39DC982184832CC1, 0xE305C7F983A9BCE5,
                                       0xF79BA0AB9D8F82E1};
    for (int variant = 0; variant < VARIANTS; variant++) {
        uint64_t sum = 0;
        for (int i = 0; i < COUNT(lengths); i++)
            sum = combine(sum, run(variant_of(variant), KINDS, lengths[i], 1), KINDS);
        CHECK(sum == pinned[variant], "variant %d has the checksum 0x%016" PRIX64, variant, sum);
    }
}

static void check_same(const uint64_t *expected, softmax_case c, int64_t outer, int64_t length,
                       int64_t inner) {
    uint64_t *checksums = run(c, outer, length, inner);
    for (int64_t line = 0; line < outer * inner; line++)
        if (!CHECK(checksums[line] == expected[line % KINDS], "line %" PRId64 " has other bits",
                   line))
            break;
    free(checksums);
}

static void any_batch_axis_and_layout(void) {
    const int64_t lengths[] = {3, 19, 130, 700};
    for (int variant = 0; variant < VARIANTS; variant++) {
        const int64_t length = lengths[variant % COUNT(lengths)];
        softmax_case c = variant_of(variant);
        uint64_t *expected = run(c, KINDS, length, 1);
        const int64_t batches[][2] = {{1, 1}, {40, 1}, {1, 2}, {1, 10}, {1, 41}, {5, 3}};
        for (int b = 0; b < COUNT(batches); b++)
            check_same(expected, c, batches[b][0], length, batches[b][1]);
        for (c.x_layout = SHIFTED; c.x_layout < LAYOUTS; c.x_layout++) {
            c.out_layout = c.bias.layout = c.mask.layout = c.x_layout;
            c.in_place = c.in == c.out && c.x_layout % 2 ? OVER_FIRST : APART;
            check_same(expected, c, 3, length, c.x_layout % 3 ? 1 : 3);
        }
        free(expected);
    }
}

/* One thread takes these lines whole, and several share them. */
static void any_thread_count(void) {
    softdot_context *const usual = target;
    for (int variant = 0; variant < 2; variant++) {
        target = open_target(1);
        uint64_t *expected = run(variant_of(variant), 5, 20000, 1);
        softdot_destroy(target);
        target = open_target(variant ? 2 : 16);
        check_same(expected, variant_of(variant), 2 + 3 * !variant, 20000, 1);
        check_same(expected, variant_of(variant), 1, 20000, 5);
        softdot_destroy(target);
        free(expected);
    }
    target = usual;
}

/* Two limbs would round all but one term to zero, though together they change the sum. */
static double faint_terms(int64_t line, int64_t i, int64_t length) {
    return i == length / 3 ? 0 : -32.625 - noise(line, i) / 4;
}

/* No cache keeps these, and the longer one's sum has a third limb. */
static void long_lines(void) {
    const struct {
        int64_t length;
        value_source *x;
        uint64_t pinned;
    } lines[] = {{1100000, fixed_values, 0x0FE4C3B7CFD487BA},
                 {(1 << 24) + 1, faint_terms, 0xD6A7112709EAD97C}};
    for (int i = 0; i < COUNT(lines); i++) {
        softmax_case c = variant_of(0);
        c.x = lines[i].x;
        for (c.x_layout = DENSE; c.x_layout <= SCATTERED; c.x_layout += SCATTERED) {
            const uint64_t sum = combine(0, run(c, 1, lines[i].length, 1), 1);
            CHECK(sum == lines[i].pinned, "the checksum is 0x%016" PRIX64, sum);
        }
    }
}

const test_case softmax_reproducible_cases[] = {
    CASE(pinned_checksums), CASE(any_batch_axis_and_layout), CASE(any_thread_count), END_OF_CASES};
const test_case softmax_long_sum_cases[] = {CASE(long_lines), END_OF_CASES};
