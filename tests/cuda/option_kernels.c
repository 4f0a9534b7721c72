/* Each of the GPU's kernels with options, in each mode. */
#include "tests/cuda/routes.h"
#include "tests/softmax/check.h"

typedef struct regime {
    int64_t outer, length, inner;
    layout x_layout;
} regime;

/* Rows that are aligned, that have edges and whose input lags, and then columns. Each has a length
 * for every scope. */
static const regime regimes[] = {
    {37, 24, 1, DENSE},    {9, 197, 1, DENSE},     {9, 701, 1, DENSE},    {5, 2048, 1, DENSE},
    {3, 3001, 1, DENSE},   {3, 20000, 1, DENSE},   {3, 20001, 1, DENSE},  {1, 524304, 1, DENSE},
    {1, 524301, 1, DENSE}, {37, 10, 1, DENSE},     {3, 3001, 1, SHIFTED}, {2, 20000, 1, SHIFTED},
    {3, 7, 45, DENSE},     {2, 100, 3, DENSE},     {1, 200, 70, DENSE},   {1, 1100, 33, DENSE},
    {1, 132000, 5, DENSE}, {1100, 1024, 1, DENSE}, {140, 8200, 1, DENSE}, {1, 300, 4000, DENSE}};
enum { SMALL_REGIMES = 17 };

enum { MASKED, REPRODUCIBLE, BACKWARD, LOGSUMEXP, SLICED, SLICED_BACKWARD, KINDS };

static void check_kind(regime r, int kind) {
    softmax_case c = {SHAPE(r.outer, r.length, r.inner), 1, .x_layout = r.x_layout,
                      .scale = random_below(2) ? 1 : 0.3};
    if (r.inner == 1)
        c.shape.rank = 2;
    set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
    c.log = random_below(2);
    c.logsumexp = kind == LOGSUMEXP;
    c.backward =
        kind == BACKWARD || kind == SLICED_BACKWARD || (c.logsumexp && random_below(3) == 0);
    c.reproducible = kind == REPRODUCIBLE || (c.logsumexp && random_below(2));
    c.slices = kind >= SLICED ? 2 : 0;
    c.causal = c.shape.rank == 2 && !c.slices && random_below(2);
    c.bias = (overlay){random_below(2), (unsigned)random_below(2),
                       .dtype = random_below(2) ? SOFTDOT_F32 : c.in};
    c.mask = (overlay){true, (unsigned)random_below(2), .layout = DENSE};
    c.cap = random_below(2) ? 0 : 20;
    c.window = c.causal && random_below(2) ? 1 + random_below(r.length) : 0;
    c.sink.present = random_below(2);
    c.line_scale.present = random_below(2);
    c.line_outputs = true;
    check_softmax(c);
}

/* Enough rows for the kernel that sweeps: in one block, and in a cluster. */
static void check_sweeps(int rounds) {
    for (int i = 0; i < 4 * rounds; i++) {
        const int64_t length = i % 2 ? 17000 + random_below(8000) : 2049 + random_below(200);
        softmax_case c = {SHAPE(i % 2 ? on_hopper() ? 20 : 300 : 1100, length), 1,
                          .logsumexp = true, .backward = i % 4 > 1};
        set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
        c.causal = random_below(2);
        c.bias = (overlay){random_below(2), (unsigned)random_below(2), .dtype = SOFTDOT_F32};
        c.mask = (overlay){random_below(2), (unsigned)random_below(2), .layout = DENSE};
        c.cap = random_below(2) ? 0 : 20;
        c.sink.present = random_below(2);
        c.line_scale.present = random_below(2);
        check_softmax(c);
    }
}

/* The gradient of logsumexp alone, in one block and in a cluster. */
static void check_factors(int rounds) {
    for (int i = 0; i < 2 * rounds; i++) {
        softmax_case c = {i % 2 ? SHAPE(45, 50000 + random_below(9))
                                : SHAPE(300, 8100 + random_below(9)),
                          1,
                          .x_layout = i / 2 % 2 ? SHIFTED : DENSE,
                          .scale = 0.3,
                          .logsumexp = true,
                          .backward = true};
        set_type_pair(&c, (i / 2 + (int)random_below(2)) % F32_TYPE_PAIRS);
        check_softmax(c);
    }
}

/* The reproducible mode or a causal mask, with no other option. */
static void check_bare(regime r, bool causal) {
    softmax_case c = {SHAPE(r.outer, r.length, r.inner), 1, .x_layout = r.x_layout, .scale = 0.3};
    c.shape.rank = r.inner == 1 ? 2 : 3;
    set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
    c.out = c.in;
    c.log = random_below(2);
    c.causal = causal && r.inner == 1;
    c.reproducible = !c.causal;
    c.window = c.causal && random_below(2) ? 1 + random_below(r.length) : 0;
    check_softmax(c);
}

/* The short versions take 16-bit rows that fill a GPU, with any contiguous options. */
static void check_short_version(int64_t length) {
    const int64_t heads = 1 + random_below(3);
    softmax_case c = {SHAPE(heads, 1 + 1400000 / length / heads, length), 2,
                      .in = random_below(2) ? SOFTDOT_BF16 : SOFTDOT_F16,
                      .scale = random_below(2) ? 1 : 0.3};
    c.log = random_below(2);
    c.causal = random_below(3) == 0;
    c.window = c.causal && random_below(2) ? 1 + random_below(length) : 0;
    c.zero_empty = random_below(2);
    c.cap = random_below(2) ? 0 : 20;
    /* Each repeats along the heads, or along the queries too. */
    c.bias = (overlay){random_below(2), random_below(2) ? 1 : 3,
                       .dtype = random_below(2) ? SOFTDOT_F32 : c.in};
    c.mask = (overlay){random_below(2), .repeats = c.bias.repeats};
    c.sink = (overlay){random_below(2), c.bias.repeats, .dtype = random_below(2) ? SOFTDOT_F32 : 0};
    c.line_scale = (overlay){random_below(2), .repeats = c.bias.repeats};
    c.line_outputs = random_below(2) || !(c.causal || c.cap != 0 || c.mask.present);
    check_softmax(c);
}

static void each_short_version(void) {
    const int64_t lengths[] = {184, 232, 760, 1000, 1400, 1800};
    for (int i = 0; i < 2 * COUNT(lengths); i++)
        check_short_version(lengths[i / 2] + i % 2);
}

static void short_versions_of_any_length(void) {
    for (int i = 0; i < 60; i++) {
        const int64_t length = 40 + random_below(i % 3 ? 2500 : 8100);
        check_short_version(i % 2 ? length : length / 8 * 8);
    }
}

/* This is what compute-sanitizer runs. */
static void each_kernel_once(void) {
    forget_kernels();
    for (int r = 0; r < SMALL_REGIMES; r++)
        for (int kind = 0; kind < KINDS; kind++)
            if (kind == REPRODUCIBLE || (r + kind) % 2 == 0)
                check_kind(regimes[r], kind);
    for (int r = 0; r < SMALL_REGIMES; r++)
        check_bare(regimes[r], r % 2);
    each_short_version();
    check_sweeps(1);
    check_factors(1);
    check_options_reached();
}

static void each_kernel_in_each_mode(void) {
    for (int variant = 0; variant < 2 * KINDS * COUNT(regimes); variant++)
        check_kind(regimes[variant / KINDS / 2], variant % KINDS);
    for (int variant = 0; variant < 4 * COUNT(regimes); variant++)
        check_bare(regimes[variant / 4], variant % 2);
    check_sweeps(4);
    forget_kernels();
    check_factors(F32_TYPE_PAIRS);
    CHECK(was_reached("softmax_ragged_block_r32"), "no gradient kept its row packed");
}

/* Each length shares a row out differently, and the last block is seldom full. */
static void short_rows_of_every_length(void) {
    for (int64_t length = 1; length <= 520; length++)
        check_kind((regime){1 + random_below(20000 / length), length, 1,
                            random_below(4) ? DENSE : SHIFTED},
                   (int)random_below(SLICED));
}

/* A cluster's fixed-point sum is full at 2^18 equal values. */
static void the_largest_reproducible_sums(void) {
    for (int64_t length = (1 << 18) - 1; length <= (1 << 18) + 1; length++)
        check_softmax((softmax_case){SHAPE(2, length), 1, .log = length % 2, .x = zeros,
                                     .reproducible = true});
}

const test_case option_kernel_cases[] = {CASE(each_kernel_once),
                                         CASE(each_kernel_in_each_mode),
                                         CASE(short_rows_of_every_length),
                                         CASE(short_versions_of_any_length),
                                         CASE(the_largest_reproducible_sums),
                                         END_OF_CASES};
