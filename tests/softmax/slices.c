/* Lines that are cut into slices must meet the bounds of whole ones. */
#include <float.h>

#include "backends/formats.h"
#include "tests/softmax/check.h"

#define MOST_SLICES 16

/* Elements [begin, end) on the axis that is `from_end` before the last, unless it is broadcast. */
static softdot_tensor cut(const softdot_tensor *t, int from_end, int64_t length, int64_t begin,
                          int64_t end) {
    softdot_tensor part = t ? *t : (softdot_tensor)SOFTDOT_NO_TENSOR;
    const int axis = part.rank - 1 - from_end;
    if (axis < 0 || part.shape[axis] != length)
        return part;
    part.shape[axis] = end - begin;
    part.data = begin == end
                    ? NULL
                    : (char *)part.data + begin * part.strides[axis] * sd_unit_bytes(part.dtype);
    return part;
}

void run_in_slices(const softmax_case *c, const softdot_tensor *views,
                   const softdot_softmax_options *options) {
    const int axis = (c->axis + c->shape.rank) % c->shape.rank, from_end = c->shape.rank - 1 - axis;
    const int64_t length = c->shape.extent[axis];
    int64_t starts[MOST_SLICES + 1] = {0};
    for (int s = 1; s <= c->slices; s++) {
        const int64_t rest = length - starts[s - 1];
        starts[s] = s == c->slices ? length
                                   : starts[s - 1] + (random_below(5) ? random_below(rest + 1) : 0);
    }
    shape gathered = c->shape;
    gathered.extent[axis] = c->slices;
    array maxima = make_array(SOFTDOT_F64, gathered, (layout)random_below(LAYOUTS), OUTPUT);
    array sums = make_array(SOFTDOT_F64, gathered, (layout)random_below(LAYOUTS), OUTPUT);
    const softdot_tensor all_max = upload(&maxima), all_sum = upload(&sums);
    for (int step = 0; step < 2 * c->slices; step++) {
        const int s = step % c->slices;
        const softdot_tensor *whole[] = {&views[0],     &views[1],     &views[2],
                                         options->bias, options->mask, options->x};
        softdot_tensor v[COUNT(whole)];
        for (int i = 0; i < COUNT(whole); i++)
            v[i] = cut(whole[i], from_end, length, starts[s], starts[s + 1]);
        const softdot_tensor max = cut(&all_max, from_end, c->slices, s, s + 1);
        const softdot_tensor sum = cut(&all_sum, from_end, c->slices, s, s + 1);
        softdot_softmax_options o = *options;
        o.bias = o.bias ? &v[3] : NULL;
        o.mask = o.mask ? &v[4] : NULL;
        o.x = o.x ? &v[5] : NULL;
        if (step < c->slices)
            CHECK_OK(c->backward ? softdot_softmax_backward_stats(target, v, v + 1, &sum, &o, NULL)
                                 : softdot_softmax_stats(target, v, &max, &sum, &o, NULL));
        else
            CHECK_OK(
                c->backward
                    ? softdot_softmax_backward_finish(target, v, v + 1, &all_sum, v + 2, &o, NULL)
                    : softdot_softmax_finish(target, v, &all_max, &all_sum, v + 2, &o, NULL));
    }
    download(&maxima);
    download(&sums);
    free_array(&sums);
    free_array(&maxima);
}

static const softmax_case regimes[] = {{{2, {70, 5}}, .axis = 1},   {{2, {33, 200}}, .axis = 1},
                                       {{2, {4, 9000}}, .axis = 1}, {{2, {1, 70000}}, .axis = 1},
                                       {{2, {500, 37}}, .axis = 0}, {{2, {9000, 6}}, .axis = 0}};

static void every_regime_and_mode(void) {
    for (int variant = 0; variant < COUNT(regimes) * MODES * 2; variant++) {
        softmax_case c = regimes[variant / MODES / 2];
        set_mode(&c, variant % MODES);
        set_type_pair(&c, (variant + variant / 8) % TYPE_PAIRS);
        c.scale = variant % 3 ? 1 : 0.7;
        c.slices = variant / MODES % 2 ? 2 : 1 + (int)random_below(MOST_SLICES);
        check_softmax(c);
    }
}

/* Lines of -inf alone, with a NaN, with +inf, and with only their first element finite. */
static double special(int64_t line, int64_t i, int64_t length) {
    const double rare[] = {-INFINITY, NAN, INFINITY, 3};
    return i == (line % 4 == 3 ? 0 : length / 2) ? rare[line % 4] : -INFINITY;
}

static void special_values(void) {
    for (int variant = 0; variant < COUNT(regimes) * 4; variant++) {
        softmax_case c = regimes[variant / 4];
        set_type_pair(&c, (variant + variant / 4) % TYPE_PAIRS);
        c.x = special;
        c.log = variant % 2;
        c.zero_empty = variant / 2 % 2;
        c.slices = 4;
        check_softmax(c);
    }
}

static double offset;

static double around_offset(int64_t line, int64_t i, int64_t length) {
    (void)line, (void)i, (void)length;
    return offset + 2 * random_normal();
}

/* The statistics hold scale * max, whose rounding must not reach the result. */
static void large_values_with_a_scale(void) {
    const double offsets[] = {1e3, -1e7, 1e15, 3e38};
    for (int variant = 0; variant < COUNT(offsets) * 4; variant++) {
        offset = offsets[variant / 4];
        const bool doubles = variant / 2 % 2 && offset < 1e18;
        check_softmax((softmax_case){SHAPE(40, 100), 1, doubles ? SOFTDOT_F64 : SOFTDOT_F32,
                                     .log = variant % 2, .scale = 1.7, .x = around_offset,
                                     .slices = 3});
    }
}

/* A line's largest values are neighbouring doubles, some of them equal. */
static double next_to_offset(int64_t line, int64_t i, int64_t length) {
    (void)i, (void)length;
    double value = offset * (1 - (double)line / 97);
    for (int64_t steps = random_below(4); steps > 0; steps--)
        value = nextafter(value, 0);
    return value;
}

static double small_then_lowest(int64_t line, int64_t i, int64_t length) {
    (void)line, (void)length;
    return i < 2 ? (double)i + 1 : -DBL_MAX;
}

/* scale * max may lose the last place of a double, or overflow. */
static void doubles_of_any_size_with_a_scale(void) {
    const double offsets[] = {1e15, -4e15, 1e17, -1e18, 1e100, 1e308, DBL_MAX, -DBL_MAX};
    const double scales[] = {1.7, 2, 0.3, 1e18};
    for (int variant = 0; variant < COUNT(offsets) * COUNT(scales) * 2; variant++) {
        offset = offsets[variant / 8];
        check_softmax((softmax_case){SHAPE(40, 9), 1, SOFTDOT_F64, .log = variant % 2,
                                     .scale = scales[variant / 2 % 4], .x = next_to_offset,
                                     .slices = 3});
    }
    for (int trial = 0; trial < 20; trial++) /* each cuts the line at random */
        check_softmax((softmax_case){SHAPE(1, 4), 1, SOFTDOT_F64, .scale = 2,
                                     .x = small_then_lowest, .slices = 2});
}

static void statistics_give_logsumexp(void) {
    const double values[][3] = {{1, 2, 3}, {-INFINITY, -INFINITY, -INFINITY}, {0, NAN, 0}};
    array x = make_array(SOFTDOT_F32, SHAPE(3, 3), DENSE, INPUT);
    array stats = make_array(SOFTDOT_F64, SHAPE(3, 2), DENSE, OUTPUT);
    for (int i = 0; i < x.count; i++)
        set_value(&x, i, values[i / 3][i % 3]);
    const softdot_tensor in = upload(&x), both = upload(&stats);
    const softdot_tensor max = cut(&both, 0, 2, 0, 1), sum = cut(&both, 0, 2, 1, 2);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.scale = 2;
    CHECK_OK(softdot_softmax_stats(target, &in, &max, &sum, &options, NULL));
    download(&stats);
    const double logsumexp = get_value(&stats, 0) + log(get_value(&stats, 1));
    CHECK(get_value(&stats, 0) == 6 && fabs(logsumexp - log(exp(2) + exp(4) + exp(6))) < 1e-6,
          "logsumexp is %.9g", logsumexp);
    CHECK(get_value(&stats, 2) == -INFINITY && get_value(&stats, 3) == 0, "a line of -inf");
    CHECK(isnan(get_value(&stats, 4)) && isnan(get_value(&stats, 5)), "a line with NaN");

    const softdot_tensor none = cut(&in, 0, 3, 0, 0);
    CHECK_OK(softdot_softmax_stats(target, &none, &max, &sum, NULL, NULL));
    download(&stats);
    for (int i = 0; i < stats.count; i++)
        CHECK(get_value(&stats, i) == (i % 2 ? 0 : -INFINITY), "an empty slice gives %g",
              get_value(&stats, i));
    free_array(&stats);
    free_array(&x);
}

const test_case softmax_slice_cases[] = {
    CASE(every_regime_and_mode),     CASE(special_values),
    CASE(large_values_with_a_scale), CASE(doubles_of_any_size_with_a_scale),
    CASE(statistics_give_logsumexp), END_OF_CASES,
};
