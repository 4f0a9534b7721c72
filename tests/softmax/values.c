/* Values on which a softmax goes wrong, each put through every kind of kernel. */
#include <float.h>

#include "tests/harness/oracle.h"
#include "tests/softmax/check.h"

#define SOURCE(name, expression)                                                                   \
    static double name(int64_t line, int64_t i, int64_t length) {                                  \
        (void)line, (void)i, (void)length;                                                         \
        return (expression);                                                                       \
    }

/* Short, long and split lines, along and across memory, aligned and not. */
static void in_every_regime(softmax_case c) {
    const struct {
        shape shape;
        int axis;
    } regimes[] = {{SHAPE(5, 3), 1},
                   {SHAPE(5, 40), 1},
                   {SHAPE(5, 197), 1},
                   {SHAPE(5, 4099), 1},
                   {SHAPE(4, 70001), 1},
                   {SHAPE(1, 600000), 1},
                   {SHAPE(6, 36), 0},
                   {SHAPE(300, 36), 0},
                   {SHAPE(301, 35), 0},
                   {SHAPE(3000, 8), 0},
                   {SHAPE(3000, 5), 0},
                   {SHAPE(90001, 4), 0},
                   /* Only a GPU has kernels of their own for these. */
                   {SHAPE(13, 30901), 0},
                   {SHAPE(700, 601), 0},
                   {SHAPE(70001, 37), 0}};
    for (int r = 0; r < COUNT(regimes) - (golden ? 0 : 3); r++) {
        c.shape = regimes[r].shape;
        c.axis = regimes[r].axis;
        check_softmax(c);
    }
}

static void forward_in_every_regime(softmax_case c) {
    in_every_regime(c);
    c.log = true;
    in_every_regime(c);
}

SOURCE(one_finite, i == length / 2 ? 10 : -INFINITY)
SOURCE(one_hot, i == length / 2)

static void part_of_a_line_is_minus_infinity(void) {
    check_softmax((softmax_case){SHAPE(1, 100000), 1, .x = one_finite, .expected = one_hot});
    forward_in_every_regime((softmax_case){.x = one_finite});
    in_every_regime((softmax_case){.in = SOFTDOT_F16, .x = one_finite, .expected = one_hot});
}

SOURCE(empty_lines, line % 2 ? random_normal() : -INFINITY)
SOURCE(nan_lines, line % 2 == 0 && i == (line ? length - 1 : length / 3) ? NAN : random_normal())
SOURCE(infinite_lines, line % 2 == 0 && i == (line ? 0 : length - 1) ? INFINITY : random_normal())
SOURCE(nan_among_masked, line == 0 && i == 0 ? NAN : i == length - 1 ? 1 : -INFINITY)

static void a_bad_line_is_nan_and_no_other(void) {
    value_source *const sources[] = {empty_lines, nan_lines, infinite_lines, nan_among_masked};
    for (int s = 0; s < COUNT(sources); s++) {
        forward_in_every_regime((softmax_case){.x = sources[s]});
        in_every_regime((softmax_case){.in = SOFTDOT_BF16, .x = sources[s]});
        check_softmax((softmax_case){SHAPE(4, 300), 1, SOFTDOT_F64, .x = sources[s]});
    }
    in_every_regime((softmax_case){.backward = true, .dy = nan_lines});
}

SOURCE(large_and_close, (line % 2 ? -1e7 : 1e7) + 4 * random_normal())
SOURCE(whole_range, (i % 3 == 0 ? -1 : i % 3 == 1 ? 1 : 0.5) * FLT_MAX)
SOURCE(all_lowest, -FLT_MAX)
SOURCE(far_below_zero, i == 0 ? -20000 : -INFINITY)
SOURCE(first_only, i == 0)

static void large_finite_inputs(void) {
    forward_in_every_regime((softmax_case){.x = large_and_close, .scale = 0.3});
    forward_in_every_regime((softmax_case){.x = whole_range, .scale = 0.125});
    in_every_regime((softmax_case){.x = whole_range});
    in_every_regime((softmax_case){.x = all_lowest, .expected = uniform});
    check_softmax((softmax_case){SHAPE(1, 2), 1, .x = far_below_zero, .expected = first_only});
}

SOURCE(subnormals, random_normal() * 1e-39)

static void extreme_scales(void) {
    for (int mode = 0; mode < 2; mode++) {
        softmax_case c = {SHAPE(3, 300), 1, .log = mode, .x = whole_range, .scale = 1e-38};
        check_softmax(c);
        c.scale = 0x1p-60;
        check_softmax(c);
        c.x = subnormals;
        c.scale = 1e39;
        check_softmax(c);
        c.scale = 0x1p60;
        check_softmax(c);
    }
}

/* The sum is many equal terms, so their rounding errors all point the same way. */
SOURCE(one_peak, i == 0 ? 0 : -(double)(5 + 3 * line) - 0.37)
SOURCE(rising, (double)i * 9 / (double)length)
SOURCE(wide, 30 * random_normal())

static void sums_do_not_drift(void) {
    forward_in_every_regime((softmax_case){.x = one_peak});
    forward_in_every_regime((softmax_case){.x = rising});
    forward_in_every_regime((softmax_case){.x = wide});
    in_every_regime((softmax_case){.backward = true, .x = uniform, .dy = rising});
    in_every_regime((softmax_case){.backward = true, .log = true, .dy = uniform});
}

SOURCE(minus_log_65536, -11.090354888959125)

static void sixteen_bit_inputs_sum_in_f32(void) {
    check_softmax((softmax_case){SHAPE(1, 4096), 1, SOFTDOT_F16, .x = zeros, .expected = uniform});
    check_softmax((softmax_case){SHAPE(1, 65536), 1, SOFTDOT_F16, .log = true, .x = zeros,
                                 .expected = minus_log_65536});
    /* 1 / 2^20 is subnormal in f16. */
    check_softmax(
        (softmax_case){SHAPE(1, 1 << 20), 1, SOFTDOT_F16, .x = zeros, .expected = uniform});
}

SOURCE(quarters, i ? 0.75 : 0.25)
SOURCE(quarters_gradient, i ? -0.1875 : 0.1875)
SOURCE(halves_then_zero, i < 2 ? 0.5 : 0)
SOURCE(ones, 1)

static void backward_by_hand(void) {
    for (in_place where = APART; where <= OVER_SECOND; where++)
        check_softmax((softmax_case){SHAPE(1, 2), 1, .backward = true, .in_place = where,
                                     .x = quarters, .dy = first_only,
                                     .expected = quarters_gradient});
    check_softmax((softmax_case){SHAPE(1, 3), 1, .backward = true, .x = halves_then_zero,
                                 .dy = ones, .expected = zeros});
}

/* Cross-entropy with a loss scale: exp(y) is below 2^-126 where its product with dy is not. */
SOURCE(unlikely, i == 0 ? 0 : i % 5 == 0 ? -INFINITY : -85 - (double)(i % 23))
SOURCE(scaled_loss, i == 0 ? -65536 : 0)

static void log_backward_keeps_small_probabilities(void) {
    in_every_regime(
        (softmax_case){.backward = true, .log = true, .x = unlikely, .dy = scaled_loss});
}

SOURCE(rare_then_likely, i == 0 ? 1e-30 : i == 1)
SOURCE(tiny_first, i == 0 ? 1e-20 : 0)
SOURCE(log_rare_then_likely, i == 0 ? -69 : i == 1 ? 0 : -INFINITY)
SOURCE(tiny_second, i == 1 ? 1e-20 : 0)
SOURCE(each_term_underflows, i == 0 ? 0 : 0x1p-130)
SOURCE(mostly_first, i == 0 ? 0.5 : 0x1p-21)

static void check_f64_gradient(bool log, double scale, double y0, double dy0, double dy1,
                               const double expected[2]) {
    array all = make_array(SOFTDOT_F64, SHAPE(3, 2), DENSE, INPUT);
    const double values[] = {y0, !log, dy0, dy1, 0, 0};
    for (int i = 0; i < COUNT(values); i++)
        set_value(&all, i, values[i]);
    double *data = upload(&all).data;
    softdot_tensor v[3];
    for (int64_t i = 0; i < 3; i++)
        v[i] = softdot_matrix(data + 2 * i, SOFTDOT_F64, 1, 2);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.log = log;
    options.scale = scale;
    CHECK_OK(softdot_softmax_backward(target, &v[0], &v[1], &v[2], &options, NULL));
    download(&all);
    /* Where a logarithm's two terms cancel, a fused multiply-add leaves the rounding of one. */
    const double of_terms[] = {log * 0x1p-53 * scale * dy0, log * 0x1p-53 * scale * dy1};
    for (int i = 0; i < 2; i++)
        CHECK(fabs(get_value(&all, 4 + i) - expected[i]) <= 1e-12 * fabs(expected[i]) + of_terms[i],
              "dx[%d] is %g, not %g", i, get_value(&all, 4 + i), expected[i]);
    free_array(&all);
}

static void a_large_scale_restores_what_underflows(void) {
    for (int exponent = 60; exponent > 0; exponent -= 12)
        for (int slices = 0; slices <= 2; slices += 2) {
            const double scale = ldexp(1, exponent);
            check_softmax((softmax_case){SHAPE(1, 2), 1, .backward = true, .scale = scale,
                                         .x = rare_then_likely, .dy = tiny_first,
                                         .slices = slices});
            check_softmax((softmax_case){SHAPE(3, 40), 1, .backward = true, .log = true,
                                         .scale = scale, .x = log_rare_then_likely,
                                         .dy = tiny_second, .slices = slices});
        }
    check_softmax((softmax_case){SHAPE(1, 1 << 20), 1, .backward = true, .scale = 4096,
                                 .x = mostly_first, .dy = each_term_underflows});
    check_f64_gradient(false, 1e300, 1e-300, 1e-200, 0, (const double[]){1e-200, -1e-200});
    check_f64_gradient(true, 1e300, -800, 0, 1e-200,
                       (const double[]){-exp(-400) * 1e100 * exp(-400), 0});
}

/* With y = 1 and dy summing to 0, dx is 1.5 * dy: exact in f32, and a tie for half the codes. */
static void sixteen_bit_ties_go_to_even(void) {
    for (int variant = 0; variant < 4; variant++) {
        const softdot_dtype dtype = variant % 2 ? SOFTDOT_BF16 : SOFTDOT_F16;
        const int axis = variant / 2;
        array y = make_array(dtype, SHAPE(128, 128), DENSE, INPUT);
        array dy = make_array(dtype, SHAPE(128, 128), DENSE, INPUT);
        array dx = make_array(dtype, SHAPE(128, 128), DENSE, OUTPUT);
        for (int64_t i = 0; i < y.count; i++) {
            const int64_t place = axis ? i % 128 : i / 128, line = axis ? i / 128 : i % 128;
            const double step = dtype == SOFTDOT_BF16 ? 0x1p-7 : 0x1p-10;
            const int64_t steps = (place / 2 + line) % 128;
            set_value(&y, i, 1);
            set_value(&dy, i, (place % 2 ? -1 : 1) * (1 + (double)steps * step));
        }
        softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
        options.axis = axis;
        options.scale = 1.5;
        const softdot_tensor views[] = {upload(&y), upload(&dy), upload(&dx)};
        CHECK_OK(softdot_softmax_backward(target, &views[0], &views[1], &views[2], &options, NULL));
        download(&dx);
        for (int64_t i = 0; i < y.count; i++)
            if (!CHECK(get_value(&dx, i) == oracle_round(dtype, 1.5 * get_value(&dy, i)),
                       "1.5 * %a became %a", get_value(&dy, i), get_value(&dx, i)))
                break;
        free_array(&dx);
        free_array(&dy);
        free_array(&y);
    }
}

const test_case softmax_value_cases[] = {
    CASE(part_of_a_line_is_minus_infinity),
    CASE(a_bad_line_is_nan_and_no_other),
    CASE(large_finite_inputs),
    CASE(extreme_scales),
    CASE(sums_do_not_drift),
    CASE(sixteen_bit_inputs_sum_in_f32),
    CASE(sixteen_bit_ties_go_to_even),
    CASE(backward_by_hand),
    CASE(a_large_scale_restores_what_underflows),
    CASE(log_backward_keeps_small_probabilities),
    END_OF_CASES,
};
