/* Bias, masks and empty rows. */
#include "tests/softmax/check.h"

/* One for each way through the loop nests. */
static const struct {
    int64_t rows, columns;
    int axis;
} regimes[] = {{70, 5, 1}, {33, 67, 1}, {5, 4500, 1}, {1, 40000, 1}, {300, 37, 0}, {2100, 6, 0}};

static softmax_case in_regime(softmax_case c, int regime) {
    c.shape = SHAPE(regimes[regime].rows, regimes[regime].columns);
    c.axis = regimes[regime].axis;
    return c;
}

static void every_regime_and_mode(void) {
    for (int regime = 0; regime < COUNT(regimes); regime++)
        for (int variant = 0; variant < MODES * 3; variant++) {
            softmax_case c = in_regime((softmax_case){.scale = 0.3}, regime);
            set_mode(&c, variant % MODES);
            set_type_pair(&c, (variant + regime) % TYPE_PAIRS);
            c.bias.present = variant / MODES != 1;
            c.mask.present = variant / MODES != 0;
            c.causal = c.axis == 1 && variant / MODES != 1;
            check_softmax(c);
        }
}

static void every_broadcast(void) {
    const shape shapes[] = {SHAPE(3, 5, 43), SHAPE(2, 40, 7)};
    for (int variant = 0; variant < COUNT(shapes) * 3 * 8; variant++) {
        const unsigned repeats = (unsigned)variant % 8;
        softmax_case c = {shapes[variant / 24],
                          variant / 8 % 3,
                          SOFTDOT_BF16,
                          .bias = {true, repeats, .dtype = variant % 3 ? 0 : SOFTDOT_F32},
                          .mask = {true, .repeats = 7 - repeats},
                          .zero_empty = variant % 5 < 2};
        check_softmax(c);
        c.mask = (overlay){true, repeats, .missing = variant % 3};
        c.bias.missing = variant % 2;
        set_mode(&c, variant % MODES);
        check_softmax(c);
    }
}

/* With zeros for x, query q spreads itself evenly over its keys. */
static double triangle(int64_t line, int64_t i, int64_t length) {
    const int64_t kept = line % 6 + length - 5;
    return i < kept ? 1 / (double)kept : 0;
}

static void causal_aligns_the_last_query_with_the_last_key(void) {
    const int64_t keys[] = {1, 4, 6, 7, 64, 4099};
    for (int i = 0; i < COUNT(keys); i++)
        check_softmax((softmax_case){SHAPE(2, 6, keys[i]), -1, .x = zeros, .expected = triangle,
                                     .causal = true, .zero_empty = true});
    const shape shapes[] = {SHAPE(50, 50), SHAPE(90, 41), SHAPE(9, 3, 3), SHAPE(300, 9),
                            SHAPE(4, 1, 30)};
    for (int variant = 0; variant < COUNT(shapes) * MODES * 2; variant++) {
        softmax_case c = {shapes[variant / MODES / 2], -1, .causal = true};
        c.x_layout = c.dy_layout = c.out_layout = variant / MODES % 2 ? TRANSPOSED : DENSE;
        set_mode(&c, variant % MODES);
        check_softmax(c);
    }
}

static double odd_ones(int64_t line, int64_t i, int64_t length) {
    (void)line, (void)length;
    return (double)(i % 2);
}

static double spoiled_evens(int64_t line, int64_t i, int64_t length) {
    (void)length;
    return i % 2 ? random_normal() : (i / 2 + line) % 2 ? NAN : INFINITY;
}

static void masked_values_are_ignored(void) {
    for (int variant = 0; variant < COUNT(regimes) * 2; variant++)
        check_softmax(in_regime((softmax_case){.log = variant % 2,
                                               .x = spoiled_evens,
                                               .bias = {true, .values = spoiled_evens},
                                               .mask = {true, .values = odd_ones}},
                                variant / 2));
}

/* Line 0 is all masked, 1 all -inf, 2 has one element left, and 3 and 4 a NaN or +inf as well. */
static double special_mask(int64_t line, int64_t i, int64_t length) {
    return line % 6 == 1 || line % 6 == 5 || (line % 6 != 0 && i == length - 1);
}

static double special_values(int64_t line, int64_t i, int64_t length) {
    (void)i, (void)length;
    const double values[] = {1, -INFINITY, -7, NAN, INFINITY};
    return line % 6 < 5 ? values[line % 6] : random_normal();
}

static void empty_rows(void) {
    for (int variant = 0; variant < COUNT(regimes) * 8; variant++) {
        softmax_case c = {.x = special_values,
                          .mask = {true, .values = special_mask},
                          .log = variant % 2,
                          .zero_empty = variant / 2 % 2};
        set_type_pair(&c, (variant / 4 + variant / 8) % TYPE_PAIRS);
        c.mask.present = variant / 4 % 2;
        check_softmax(in_regime(c, variant / 8));
    }
}

static double nan_or_probable(int64_t line, int64_t i, int64_t length) {
    (void)i;
    return line % 6 == 0 ? NAN : 1 / (double)length;
}

static void masked_gradients_are_zero_even_in_nan_rows(void) {
    for (int variant = 0; variant < COUNT(regimes) * 2; variant++)
        check_softmax(in_regime((softmax_case){.backward = true,
                                               .log = variant % 2,
                                               .x = nan_or_probable,
                                               .mask = {true, .values = special_mask}},
                                variant / 2));
}

/* Even lines are empty. Each other one has a single y that is not -inf, at its start or its end. */
static double empty_or_certain(int64_t line, int64_t i, int64_t length) {
    return line % 2 && i == (line % 4 == 1 ? 0 : length - 1) ? 0 : -INFINITY;
}

static void an_empty_log_softmax_has_no_gradient(void) {
    for (int variant = 0; variant < COUNT(regimes) * 4; variant++) {
        softmax_case c = {.backward = true, .log = true, .x = empty_or_certain, .zero_empty = true};
        set_type_pair(&c, (variant + variant / 4) % TYPE_PAIRS);
        c.slices = variant % 4 < 2 ? 0 : 1 + variant % 2 * 2;
        c.in_place = c.in == c.out && variant % 4 == 1 ? OVER_FIRST : APART;
        check_softmax(in_regime(c, variant / 4));
    }
    check_softmax((softmax_case){SHAPE(4, 70000), 1, .backward = true, .log = true,
                                 .x = empty_or_certain, .zero_empty = true});
}

/* Rounding this NaN to bf16 as if it were a number would give zero. */
static void a_bias_with_any_nan_makes_its_row_nan(void) {
    array x = make_array(SOFTDOT_BF16, SHAPE(2, 64), DENSE, INPUT);
    array bias = make_array(SOFTDOT_F32, SHAPE(2, 64), DENSE, INPUT);
    for (int64_t i = 0; i < x.count; i++) {
        set_value(&x, i, 0);
        set_code(&bias, i, i == 9 ? 0xFFFFFFFF : 0);
    }
    const softdot_tensor values = upload(&x), added = upload(&bias);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.bias = &added;
    CHECK_OK(softdot_softmax(target, &values, &values, &options, NULL));
    download(&x);
    for (int64_t i = 0; i < x.count; i++)
        CHECK(i < 64 ? isnan(get_value(&x, i)) : get_value(&x, i) == 1.0 / 64, "element %d is %g",
              (int)i, get_value(&x, i));
    free_array(&bias);
    free_array(&x);
}

static void extreme_scales(void) {
    for (int variant = 0; variant < MODES * 2; variant++) {
        softmax_case c = {SHAPE(4, 30),
                          1,
                          .scale = variant % 2 ? 0x1p70 : 0x1p-70,
                          .bias = {.present = true},
                          .mask = {.present = true},
                          .causal = true};
        set_mode(&c, variant / 2);
        check_softmax(c);
    }
}

static void random_problems(void) {
    for (int trial = 0; trial < 450; trial++) {
        softmax_case c = random_softmax(exp2(2 + trial / 35.0));
        add_random_options(&c);
        check_softmax(c);
    }
}

static void every_kernel_was_reached(void) {
    if (golden) /* tests/cuda/option_kernels.c sees to a GPU's */
        return;
    const softmax_case cases[] = {{SHAPE(3, 99), .axis = 1},    {SHAPE(3, 999), .axis = 1},
                                  {SHAPE(1, 70000), .axis = 1}, {SHAPE(1, 1100000), .axis = 1},
                                  {SHAPE(99, 3), .axis = 0},    {SHAPE(9000, 9), .axis = 0}};
    forget_kernels();
    for (int i = 0; i < COUNT(cases); i++) {
        softmax_case c = cases[i];
        c.mask.present = true;
        check_softmax(c);
    }
    const char *const kernels[] = {"softmax_short_rows", "softmax_rows", "softmax_rows_split",
                                   "softmax_columns"};
    for (int i = 0; i < COUNT(kernels); i++)
        CHECK(was_reached(kernels[i]), "no case reached the kernel %s", kernels[i]);
}

const test_case softmax_mask_cases[] = {
    CASE(every_regime_and_mode),
    CASE(every_broadcast),
    CASE(causal_aligns_the_last_query_with_the_last_key),
    CASE(masked_values_are_ignored),
    CASE(empty_rows),
    CASE(masked_gradients_are_zero_even_in_nan_rows),
    CASE(an_empty_log_softmax_has_no_gradient),
    CASE(a_bias_with_any_nan_makes_its_row_nan),
    CASE(extreme_scales),
    CASE(random_problems),
    CASE(every_kernel_was_reached),
    END_OF_CASES,
};
