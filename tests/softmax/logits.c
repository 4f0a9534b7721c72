/* The soft cap, the window, the sink, a scale for each line, and logsumexp. */
#include <float.h>

#include "tests/softmax/check.h"

/* One for each way through the loop nests and kernels. */
static const struct {
    int64_t rows, columns;
    int axis;
} regimes[] = {{70, 5, 1},   {33, 67, 1},   {18, 256, 1}, {9, 701, 1},
               {5, 4504, 1}, {1, 40001, 1}, {300, 37, 0}, {2100, 6, 0}};

static softmax_case in_regime(softmax_case c, int regime) {
    c.shape = SHAPE(regimes[regime].rows, regimes[regime].columns);
    c.axis = regimes[regime].axis;
    return c;
}

enum { CAP = 1, WINDOW = 2, SINK = 4, LINE_SCALE = 8, BIAS_AND_MASK = 16 };
enum { FINISHES = MODES + 2 };

static softmax_case with_options(softmax_case c, int options, int finish) {
    set_mode(&c, finish < MODES ? finish : 2 * (finish - MODES));
    c.logsumexp = finish >= MODES;
    c.cap = options & CAP ? 5 : 0;
    c.causal = options & WINDOW && c.axis == 1;
    c.window = c.causal ? 1 + random_below(c.shape.extent[1]) : 0;
    c.sink.present = options & SINK;
    c.line_scale.present = options & LINE_SCALE;
    c.scale = options & LINE_SCALE ? 1 : 0.3;
    c.bias.present = c.mask.present = options & BIAS_AND_MASK;
    c.line_outputs = true;
    return c;
}

static void each_option_in_every_regime(void) {
    const int sets[] = {0, CAP, WINDOW, SINK, LINE_SCALE, 31};
    for (int variant = 0; variant < COUNT(regimes) * COUNT(sets) * FINISHES; variant++) {
        softmax_case c = in_regime((softmax_case){.zero_empty = random_below(2)},
                                   variant / FINISHES / COUNT(sets));
        c = with_options(c, sets[variant / FINISHES % COUNT(sets)], variant % FINISHES);
        set_type_pair(&c, (int)random_below(TYPE_PAIRS));
        check_softmax(c);
        c.reproducible = !c.backward && c.in != SOFTDOT_F64;
        c.dscale = c.backward;
        check_softmax(c);
        c.reproducible = c.dscale = false;
        c.slices = 3;
        if (!c.causal && !c.logsumexp)
            check_softmax(c);
    }
}

/* ---- Known answers ---- */

/* Runs one forward call of f32 on the target, and compares its outputs with figures of 7 digits. */
static void check_figures(shape s, softdot_softmax_options o, double sink, const double *x,
                          const double *y, double logsumexp) {
    array in = make_array(SOFTDOT_F32, s, DENSE, INPUT),
          out = make_array(SOFTDOT_F32, s, DENSE, OUTPUT);
    array extra = make_array(SOFTDOT_F32, SHAPE(1), DENSE, INPUT);
    array lines = make_array(SOFTDOT_F32, SHAPE(s.extent[0], 1), DENSE, OUTPUT);
    const int64_t count = s.extent[0] * s.extent[1];
    for (int64_t i = 0; i < count; i++)
        set_value(&in, i, x[i]);
    set_value(&extra, 0, sink);
    const softdot_tensor views[] = {upload(&in), upload(&out), upload(&extra), upload(&lines)};
    o.size = sizeof o, o.axis = -1, o.sink = sink != -INFINITY ? &views[2] : NULL;
    for (o.reproducible = 0; o.reproducible < 2; o.reproducible++) {
        CHECK_OK(softdot_softmax(target, &views[0], &views[1], &o, NULL));
        CHECK_OK(softdot_logsumexp(target, &views[0], &views[3], &o, NULL));
        download(&out), download(&lines);
        for (int64_t i = 0; i < count; i++)
            CHECK(fabs(get_value(&out, i) - y[i]) <= 2e-5 * y[i] + 1e-37,
                  "element %d is %.7g, not %.7g", (int)i, get_value(&out, i), y[i]);
        CHECK(fabs(get_value(&lines, lines.count - 1) - logsumexp) <= 1e-6 * fabs(logsumexp),
              "logsumexp is %.7g, not %.7g", get_value(&lines, lines.count - 1), logsumexp);
    }
    free_array(&lines), free_array(&extra), free_array(&out), free_array(&in);
}

#define OPTIONS(...) ((softdot_softmax_options){__VA_ARGS__})
#define LIST(...) ((const double[]){__VA_ARGS__})

static void a_cap_takes_huge_logits_and_leaves_padding_alone(void) {
    check_figures(SHAPE(1, 4), OPTIONS(.scale = 1, .softcap = 50), -INFINITY,
                  LIST(5000, 10000, -10000, 100), LIST(0.4617814, 0.4617814, 0, 0.0764373),
                  50.772664);
    const double capped = 30 * tanh(-100.0 / 30), third = 1.0 / 3;
    check_figures(SHAPE(1, 3), OPTIONS(.scale = 1, .softcap = 30), -INFINITY,
                  LIST(-100, -100, -100), LIST(third, third, third), capped + 1.0986123);
    check_figures(SHAPE(1, 3), OPTIONS(.scale = 1, .softcap = 1), -INFINITY,
                  LIST(-INFINITY, INFINITY, 0), LIST(0, 0.7310586, 0.2689414), 1.3132617);
    /* A cap far above the logits changes nothing. */
    check_figures(SHAPE(1, 2), OPTIONS(.scale = 1, .softcap = 1e9), -INFINITY, LIST(0, 1),
                  LIST(0.2689414, 0.7310586), 1.3132617);
}

static void a_window_keeps_so_many_keys_even_for_one_query(void) {
    const double zero[16] = {0};
    check_figures(SHAPE(4, 4), OPTIONS(.scale = 1, .causal = 1, .window = 2), -INFINITY, zero,
                  LIST(1, 0, 0, 0, .5, .5, 0, 0, 0, .5, .5, 0, 0, 0, .5, .5), 0.6931472);
    check_figures(SHAPE(1, 4), OPTIONS(.scale = 1, .causal = 1, .window = 2), -INFINITY, zero,
                  LIST(0, 0, .5, .5), 0.6931472);
    check_figures(SHAPE(1, 4), OPTIONS(.scale = 1, .causal = 1, .window = INT64_MAX), -INFINITY,
                  zero, LIST(.25, .25, .25, .25), 1.3862944);
    for (int64_t window = 1; window < 70; window++)
        check_softmax((softmax_case){SHAPE(2, 5, 67), -1, .log = window % 2,
                                     .backward = window % 3 == 0, .causal = true, .window = window,
                                     .reproducible = window % 5 == 0});
}

static void a_sink_is_not_scaled_and_joins_the_maximum(void) {
    check_figures(SHAPE(1, 2), OPTIONS(.scale = 0.5), 1, LIST(2, 2), LIST(1.0 / 3, 1.0 / 3),
                  2.0986123);
    check_figures(SHAPE(1, 2), OPTIONS(.scale = 1), 100, LIST(0, 0), LIST(0, 0), 100);
    check_figures(SHAPE(1, 2), OPTIONS(.scale = 1, .softcap = 1), 7, LIST(-INFINITY, -INFINITY),
                  LIST(0, 0), 7);
}

/* ---- Special values ---- */

static double special_sink(int64_t line, int64_t i, int64_t length) {
    (void)i, (void)length;
    const double sinks[] = {3, -INFINITY, NAN, INFINITY, 1e30, -1e30, 200};
    return sinks[line % COUNT(sinks)];
}

static double special_scale(int64_t line, int64_t i, int64_t length) {
    (void)i, (void)length;
    const double scales[] = {0.7, 0, -1, NAN, INFINITY, 1e-44, 1e-38, 1e-25, 1e25, FLT_MAX, 2};
    return scales[line % COUNT(scales)];
}

/* Some lines are empty, and some reach the ends of the range. */
static double special_x(int64_t line, int64_t i, int64_t length) {
    (void)length;
    return line % 3 == 1 || i % 5 == 4 ? -INFINITY
           : line % 3 == 2             ? 3e38 * tanh(random_normal())
                                       : random_normal();
}

static void special_sinks_and_scales_stay_in_their_lines(void) {
    const shape shapes[] = {SHAPE(77, 6), SHAPE(77, 99), SHAPE(33, 4099), SHAPE(300, 77)};
    for (int variant = 0; variant < COUNT(shapes) * 24; variant++) {
        const bool sinks = variant % 2;
        softmax_case c = {shapes[variant / 24],
                          variant / 24 < 3,
                          .log = variant / 2 % 3 == 1,
                          .logsumexp = variant / 2 % 3 == 2,
                          .x = special_x,
                          .sink = {sinks, .values = special_sink},
                          .line_scale = {!sinks, .values = special_scale, .dtype = SOFTDOT_F32},
                          .zero_empty = variant / 6 % 2,
                          .reproducible = variant / 12 % 2,
                          .line_outputs = true};
        set_type_pair(&c, variant / 4 % 2);
        check_softmax(c);
    }
}

/* A scale for each line must not round before the maximum is subtracted. */
static double far_from_zero(int64_t line, int64_t i, int64_t length) {
    (void)line, (void)i, (void)length;
    return 1e5 + 3 * random_normal();
}

static void large_logits_with_a_scale_for_each_line(void) {
    for (int regime = 0; regime < COUNT(regimes); regime++)
        check_softmax(in_regime(
            (softmax_case){.log = regime % 2, .x = far_from_zero, .line_scale = {.present = true}},
            regime));
}

/* A cluster's fixed-point sum is full at 2^18 equal values, and a sink must not add to it. */
static void a_sink_beside_the_largest_reproducible_sums(void) {
    for (int64_t length = (1 << 18) - 1; length <= (1 << 18) + 1; length++)
        check_softmax((softmax_case){SHAPE(1, length), 1, .log = length % 2, .x = zeros,
                                     .sink = {true, .values = zeros}, .reproducible = true,
                                     .line_outputs = true});
}

static void a_line_of_no_elements_has_only_its_sink(void) {
    array out = make_array(SOFTDOT_F32, SHAPE(3, 1), DENSE, OUTPUT),
          sink = make_array(SOFTDOT_F32, SHAPE(1), DENSE, INPUT);
    set_value(&sink, 0, 2.5);
    const softdot_tensor x = softdot_matrix(NULL, SOFTDOT_BF16, 3, 0),
                         views[] = {upload(&out), upload(&sink)};
    softdot_softmax_options o = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    CHECK_OK(softdot_logsumexp(target, &x, &views[0], &o, NULL));
    download(&out);
    CHECK(get_value(&out, 2) == -INFINITY, "logsumexp of nothing is %g", get_value(&out, 2));
    o.sink = &views[1], o.logsumexp = &views[0];
    CHECK_OK(softdot_softmax(target, &x, &x, &o, NULL));
    download(&out);
    CHECK(get_value(&out, 2) == 2.5, "logsumexp of a sink is %g", get_value(&out, 2));
    free_array(&sink), free_array(&out);
}

/* ---- The gradients are those of the forward calls ---- */

enum { LENGTH = 9, PARAMETERS = LENGTH + 2 };

/* Of x, then the scale and the sink. The loss weighs each output. */
static double loss_and_gradient(int finish, const double *parameters, double *gradient) {
    enum { X, SCALE, OF_SINK, DY, Y, LSE, DX, DSCALE, DSINK, ARRAYS };
    array a[ARRAYS];
    softdot_tensor v[ARRAYS];
    for (int n = 0; n < ARRAYS; n++) {
        const bool whole = n == X || n == Y || n == DX || (n == DY && finish < 2);
        a[n] =
            make_array(SOFTDOT_F64, SHAPE(1, whole ? LENGTH : 1), DENSE, n <= DY ? INPUT : OUTPUT);
        for (int64_t i = 0; i < a[n].count && n <= DY; i++)
            set_value(&a[n], i,
                      n == DY ? cos((double)i) + 0.5 : parameters[n == X ? i : LENGTH + n - SCALE]);
        v[n] = upload(&a[n]);
    }
    const softdot_softmax_options o = {sizeof o,
                                       -1,
                                       finish == 1,
                                       1,
                                       .softcap = 2,
                                       .line_scale = &v[SCALE],
                                       .sink = &v[OF_SINK],
                                       .logsumexp = &v[LSE],
                                       .dsink = &v[DSINK],
                                       .dscale = &v[DSCALE],
                                       .x = &v[X]};
    CHECK_OK(softdot_softmax(target, &v[X], &v[Y], &o, NULL));
    CHECK_OK(finish < 2 ? softdot_softmax_backward(target, &v[Y], &v[DY], &v[DX], &o, NULL)
                        : softdot_logsumexp_backward(target, &v[X], &v[DY], &v[DX], &o, NULL));
    for (int n = Y; n < ARRAYS; n++)
        download(&a[n]);
    double loss = 0;
    for (int64_t i = 0; i < a[DY].count; i++)
        loss += get_value(&a[DY], i) * get_value(&a[finish < 2 ? Y : LSE], i);
    for (int i = 0; i < PARAMETERS; i++)
        gradient[i] = i < LENGTH ? get_value(&a[DX], i) : get_value(&a[DSCALE + i - LENGTH], 0);
    for (int n = 0; n < ARRAYS; n++)
        free_array(&a[n]);
    return loss;
}

static void gradients_equal_finite_differences(void) {
    const double step = 1e-5;
    for (int finish = 0; finish < 3; finish++) {
        double at[PARAMETERS], gradient[PARAMETERS], unused[PARAMETERS];
        for (int i = 0; i < PARAMETERS; i++)
            at[i] = i == LENGTH ? 0.8 : 2 * random_normal();
        loss_and_gradient(finish, at, gradient);
        for (int i = 0; i < PARAMETERS; i++) {
            at[i] += step;
            const double above = loss_and_gradient(finish, at, unused);
            at[i] -= 2 * step;
            const double slope = (above - loss_and_gradient(finish, at, unused)) / (2 * step);
            at[i] += step;
            CHECK(fabs(slope - gradient[i]) < 1e-7,
                  "finish %d: gradient %d is %.9g, but the slope %.9g", finish, i, gradient[i],
                  slope);
        }
    }
}

const test_case softmax_logit_cases[] = {
    CASE(each_option_in_every_regime),
    CASE(a_cap_takes_huge_logits_and_leaves_padding_alone),
    CASE(a_window_keeps_so_many_keys_even_for_one_query),
    CASE(a_sink_is_not_scaled_and_joins_the_maximum),
    CASE(special_sinks_and_scales_stay_in_their_lines),
    CASE(large_logits_with_a_scale_for_each_line),
    CASE(a_sink_beside_the_largest_reproducible_sums),
    CASE(a_line_of_no_elements_has_only_its_sink),
    CASE(gradients_equal_finite_differences),
    END_OF_CASES,
};
