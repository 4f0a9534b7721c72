/* The GPU's scheduler, run on the host: its blocks cover each element of C and each step of K once.
 */
#include "cuda/scaled_dot/scheduler.h"

#include "tests/harness/test.h"

enum { MOST_GROUPS = 9 };

/* `owner` gives the matrix that each row must meet, or -1 if no block may take it. */
static void check_cover(const sd_schedule *s, int matrices, const int *owner) {
    const int64_t size = s->rows * s->columns;
    unsigned *steps = allocate(sizeof *steps * (size_t)(matrices * size));
    for (uint32_t block = 0; block < sd_schedule_blocks(s, matrices); block++) {
        const sd_work w = sd_work_of(s, block);
        if (!CHECK(w.row + w.rows <= s->rows && w.column + w.columns <= s->columns &&
                       (owner || w.matrix < matrices),
                   "block %u leaves C", block))
            break;
        const unsigned own = ((1U << w.steps) - 1) << w.first_step;
        for (int64_t i = 0; i < (int64_t)w.rows * w.columns; i++) {
            const int64_t row = w.row + i / w.columns;
            unsigned *taken =
                &steps[(owner ? 0 : w.matrix * size) + row * s->columns + w.column + i % w.columns];
            CHECK(!(*taken & own) && (!owner || owner[row] == w.matrix),
                  "block %u takes another's work", block);
            *taken |= own;
        }
    }
    for (int64_t i = 0; i < matrices * size; i++)
        if (!CHECK(steps[i] == (owner && owner[i / s->columns] < 0 ? 0 : (1U << s->steps) - 1),
                   "element %d has the steps %x", (int)i, steps[i]))
            break;
    free(steps);
}

static sd_schedule random_schedule(int64_t rows, const int32_t *bounds, int groups, int first) {
    const int splits = 1 + (int)random_below(4);
    const sd_dot_problem p = {.m = rows,
                              .n = 1 + random_below(40),
                              .batch.count = groups,
                              .groups = {bounds, false, first}};
    return sd_schedule_of(&p, 1 + (int)random_below(17), 1 + (int)random_below(17),
                          1 + random_below(9), splits, splits + (int)random_below(20));
}

static void dense_products(void) {
    for (int trial = 0; trial < 2000; trial++) {
        const sd_schedule s = random_schedule(1 + random_below(100), NULL, 0, 0);
        check_cover(&s, 1 + (int)random_below(3), NULL);
    }
}

static void simple_schedules(void) {
    for (int trial = 0; trial < 300; trial++) {
        const int side = 1 + (int)random_below(17);
        const sd_dot_problem p = {.m = 1 + random_below(60), .n = 1 + random_below(60)};
        const sd_schedule s = sd_as_simple(sd_schedule_of(&p, side, side, 1, 1, 3), side);
        check_cover(&s, 1 + (int)random_below(3), NULL);
    }
}

static void short_tiles(void) {
    for (int trial = 0; trial < 300; trial++) {
        const int width = 128 + 64 * (int)random_below(3), across = 1 + (int)random_below(6),
                  shorter = 1 + (int)random_below(across);
        const sd_dot_problem p = {.m = 1 + random_below(9),
                                  .n = across * width - 64 * shorter - random_below(64)};
        const sd_schedule s = sd_short_schedule_of(&p, 1 + (int)random_below(5), width, shorter, 3);
        check_cover(&s, 1, NULL);
    }
}

static void only_zeros_are_skipped(void) {
    for (int trial = 0; trial < 2000; trial++) {
        const int32_t from = (int32_t)random_below(200);
        const sd_zeros zeros = {&from, (int)random_below(100), random_below(2)};
        const sd_work whole = {.row = random_below(100),
                               .first_step = (int)random_below(5),
                               .steps = 1 + (int)random_below(20)};
        sd_work w = whole;
        sd_skip_zeros(&zeros, 8, &w);
        int needed = 1;
        for (int step = 0; step < whole.steps; step++)
            if (zeros.first + (zeros.along_k ? INT64_C(8) * (w.first_step + step) : w.row) < from)
                needed = step + 1;
        CHECK(w.steps == needed, "%d steps are taken, and %d needed", w.steps, needed);
    }
}

/* Groups may be empty, and may leave the last rows to none. A piece has only some of the rows. */
static void groups(void) {
    for (int trial = 0; trial < 2000; trial++) {
        const int rows = 1 + (int)random_below(100), count = 1 + (int)random_below(MOST_GROUPS);
        int32_t bounds[MOST_GROUPS + 1] = {0}, *ends = bounds + 1;
        int owner[100], row = 0;
        for (int g = 0; g < count; g++) {
            ends[g] = row + (random_below(4) ? (int32_t)random_below(rows - row + 1) : 0);
            while (row < ends[g])
                owner[row++] = g;
        }
        while (row < rows)
            owner[row++] = -1;
        const int first = random_below(2) ? 0 : (int)random_below(rows);
        const int64_t piece = random_below(2) ? rows - first : 1 + random_below(rows - first);
        const sd_schedule s = random_schedule(piece, bounds, count, first);
        check_cover(&s, 1, owner + first);
    }
}

const test_case scheduler_cases[] = {CASE(dense_products), CASE(simple_schedules),
                                     CASE(short_tiles),    CASE(only_zeros_are_skipped),
                                     CASE(groups),         END_OF_CASES};
