/* The mixture-of-experts layer and its gradients. The exact values carry a bound on their error
 * through each step. */
#include <inttypes.h>

#include "tests/harness/calls.h"
#include "tests/mx/product.h"

enum {
    X,
    INDICES,
    WEIGHTS,
    FIRST_BIAS,
    SECOND_BIAS,
    DY,
    Y,
    DX,
    DWEIGHTS,
    DGATE_UP,
    DFIRST_BIAS,
    DDOWN,
    DSECOND_BIAS,
    ARRAYS
};
enum { MOST_HIDDEN = 288 };

typedef struct layer {
    int64_t tokens, pairs, experts, hidden, inner;
    bool from_checkpoint; /* with bf16 tokens */
    operand matrix[2];
    softdot_operand uploaded[2];
    double *values[2];
    array array[ARRAYS];
    const softdot_tensor *view[ARRAYS];
    softdot_experts_options options;
} layer;

static softdot_status forward(const void *argument, const softdot_exec *exec) {
    const layer *l = argument;
    return softdot_experts(target, l->view[X], l->view[INDICES], l->view[WEIGHTS], &l->uploaded[0],
                           &l->uploaded[1], l->view[Y], &l->options, exec);
}

static softdot_status backward(const void *argument, const softdot_exec *exec) {
    const layer *l = argument;
    const softdot_tensor *const *v = l->view;
    const softdot_experts_gradients g = {sizeof g,       v[DX],    v[DWEIGHTS],    v[DGATE_UP],
                                         v[DFIRST_BIAS], v[DDOWN], v[DSECOND_BIAS]};
    return softdot_experts_backward(target, v[X], v[INDICES], v[WEIGHTS], &l->uploaded[0],
                                    &l->uploaded[1], v[DY], &g, &l->options, exec);
}

/* ---- The exact values ---- */

typedef struct estimate {
    double value, bound;
} estimate;

#define SUMMING (1024 * ROUNDING) /* no sum here has that many terms */

static estimate exactly(double value) {
    return (estimate){value, 0};
}

static estimate times(estimate a, estimate b) {
    return (estimate){a.value * b.value,
                      (fabs(a.value) + a.bound) * b.bound + a.bound * fabs(b.value)};
}

static void add(estimate *sum, estimate term) {
    sum->value += term.value, sum->bound += term.bound + SUMMING * fabs(term.value);
}

static estimate rounded(estimate e, softdot_dtype type) {
    const double unit = type == SOFTDOT_BF16 ? 0x1p-8 : type == SOFTDOT_F16 ? 0x1p-11 : ROUNDING;
    return (estimate){e.value,
                      e.bound + unit * (fabs(e.value) + e.bound) + (type == SOFTDOT_F16) * 0x1p-24};
}

/* The activation, and its slopes by the gate and the up. Within the error of a clamp, a slope may
 * be that of either side. */
static void activate(bool oss, estimate gate, estimate up, estimate *out) {
    const bool gate_held = oss && gate.value > 7, up_held = oss && fabs(up.value) > 7;
    const bool gate_near = oss && fabs(gate.value - 7) <= gate.bound,
               up_near = oss && fabs(fabs(up.value) - 7) <= up.bound;
    const double g = gate_held ? 7 : gate.value, t = oss ? 1.702 * g : g, open = 1 / (1 + exp(-t));
    const estimate v = {(up_held ? copysign(7, up.value) : up.value) + oss, up.bound + SUMMING};
    const estimate swish = {g * open, 1.1 * gate.bound + SUMMING * fabs(g * open)};
    const estimate slope = {open * (1 + t * (1 - open)), gate.bound + SUMMING};
    out[0] = times(swish, v);
    out[1] = times((estimate){!gate_held, gate_near}, times(slope, v));
    out[2] = times((estimate){!up_held, up_near}, swish);
}

static estimate bias_of(const layer *l, int which, int64_t index) {
    return exactly(l->view[which] ? get_value(&l->array[which], index) : 0);
}

static void add_pair(const layer *l, int64_t pair, int64_t e, estimate **exact) {
    const int64_t token = pair / l->pairs, hidden = l->hidden, inner = l->inner;
    const bool oss = l->options.activation == SOFTDOT_ACTIVATION_GPT_OSS;
    const softdot_dtype type = l->view[X]->dtype,
                        narrow = type == SOFTDOT_BF16 ? type : SOFTDOT_F32;
    const estimate weight = exactly(get_value(&l->array[WEIGHTS], pair));
    estimate x[MOST_HIDDEN], dy[MOST_HIDDEN];
    for (int64_t h = 0; h < hidden; h++) {
        x[h] = exactly(get_value(&l->array[X], token * hidden + h));
        dy[h] = exactly(get_value(&l->array[DY], token * hidden + h));
        add(&exact[Y][token * hidden + h], times(weight, bias_of(l, SECOND_BIAS, e * hidden + h)));
        add(&exact[DWEIGHTS][pair], times(dy[h], bias_of(l, SECOND_BIAS, e * hidden + h)));
        add(&exact[DSECOND_BIAS][e * hidden + h], times(weight, dy[h]));
    }
    for (int64_t i = 0; i < inner; i++) {
        const int64_t rows[] = {e * 2 * inner + (oss ? 2 * i : i),
                                e * 2 * inner + (oss ? 2 * i + 1 : inner + i)};
        estimate both[2] = {{0, 0}, {0, 0}}, a[3], upstream = {0, 0};
        for (int side = 0; side < 2; side++) {
            add(&both[side], bias_of(l, FIRST_BIAS, rows[side]));
            for (int64_t h = 0; h < hidden; h++)
                add(&both[side], times(x[h], exactly(l->values[0][rows[side] * hidden + h])));
        }
        activate(oss, both[0], both[1], a);
        for (int64_t h = 0; h < hidden; h++) {
            const estimate down = exactly(l->values[1][(e * hidden + h) * inner + i]);
            add(&exact[Y][token * hidden + h], times(weight, times(rounded(a[0], type), down)));
            add(&exact[DDOWN][(e * hidden + h) * inner + i],
                times(dy[h], rounded(times(weight, a[0]), narrow)));
            add(&upstream, times(dy[h], down));
        }
        add(&exact[DWEIGHTS][pair], times(upstream, a[0]));
        for (int side = 0; side < 2; side++) {
            const estimate d = rounded(times(weight, times(upstream, a[1 + side])), narrow);
            add(&exact[DFIRST_BIAS][rows[side]], d);
            for (int64_t h = 0; h < hidden; h++) {
                add(&exact[DGATE_UP][rows[side] * hidden + h], times(d, x[h]));
                add(&exact[DX][token * hidden + h],
                    times(d, exactly(l->values[0][rows[side] * hidden + h])));
            }
        }
    }
}

static void compare(layer *l, const int64_t *counts) {
    static const char *const names[ARRAYS] = {[Y] = "y",       "dx",    "dweights",  "dgate_up",
                                              "dgate_up_bias", "ddown", "ddown_bias"};
    estimate *exact[ARRAYS];
    for (int i = Y; i < ARRAYS; i++)
        exact[i] = allocate((size_t)counts[i] * sizeof(estimate));
    for (int64_t pair = 0; pair < l->tokens * l->pairs; pair++) {
        const int64_t e = get_integer(&l->array[INDICES], pair);
        if (e >= 0 && e < l->experts)
            add_pair(l, pair, e, exact);
    }
    for (int i = Y; i < ARRAYS; i++) {
        if (l->view[i])
            download(&l->array[i]);
        for (int64_t e = 0; e < l->array[i].count; e++)
            if (!check_element(names[i], &l->array[i], e, exact[i][e].value, exact[i][e].bound))
                break;
        free(exact[i]);
    }
}

/* ---- Cases ---- */

static double deviation_for(const double *values, int64_t count, int64_t depth) {
    double squares = 1e-9;
    for (int64_t i = 0; i < count; i++)
        squares += values[i] * values[i] / (double)count;
    return fmin(4 / sqrt(squares * (double)(depth + 1)), 100);
}

/* Indices repeat, leave the range, or all choose one expert. A dead pair's weight is NaN. */
static void fill_routing(layer *l, shape choices) {
    l->array[INDICES] = make_array(any_integer(), choices, any_layout(), INPUT);
    l->array[WEIGHTS] = normal_array(any_float(), choices, any_layout(), 0.5);
    const bool one = random_below(5) == 0;
    for (int64_t i = 0; i < l->array[INDICES].count; i++) {
        const int64_t e = one ? 0 : random_below(l->experts + 2) - 1;
        set_code(&l->array[INDICES], i, (uint64_t)e);
        if (e < 0 || e >= l->experts)
            set_value(&l->array[WEIGHTS], i, NAN);
    }
}

static void check_layer(layer l, bool stored, bool in_pieces) {
    const shape leading = any_rows(l.tokens), rows = with_last(leading, l.hidden),
                choices = with_last(leading, l.pairs);
    const shape shapes[ARRAYS] = {[Y] = rows,
                                  rows,
                                  choices,
                                  SHAPE(l.experts, 2 * l.inner, l.hidden),
                                  SHAPE(l.experts, 2 * l.inner),
                                  SHAPE(l.experts, l.hidden, l.inner),
                                  SHAPE(l.experts, l.hidden)};
    for (int m = 0; m < 2; m++) {
        l.matrix[m] =
            l.from_checkpoint
                ? checkpoint_weights((int)random_below(CHECKPOINT_KINDS), shapes[DGATE_UP + 2 * m])
                : any_operand(shapes[DGATE_UP + 2 * m], stored && (m == 0 || l.inner % 32 == 0));
        l.values[m] = operand_values(&l.matrix[m]);
        l.uploaded[m] = upload_operand(&l.matrix[m]);
        if (random_below(2))
            l.array[FIRST_BIAS + m] =
                normal_array(any_float(), shapes[DFIRST_BIAS + 2 * m], any_layout(), 1);
    }
    l.array[X] = normal_array(l.from_checkpoint ? SOFTDOT_BF16 : any_float(), rows, any_layout(),
                              deviation_for(l.values[0], l.matrix[0].elements.count, l.hidden));
    l.array[DY] = normal_array(any_float(), rows, any_layout(), 1);
    fill_routing(&l, choices);
    int64_t counts[ARRAYS];
    for (int i = Y; i < ARRAYS; i++) {
        counts[i] = 1;
        for (int d = 0; d < shapes[i].rank; d++)
            counts[i] *= shapes[i].extent[d];
        /* A sum over the tokens is rounded once for each piece. */
        if (i == Y || random_below(3))
            l.array[i] = make_array(in_pieces && i >= DGATE_UP ? SOFTDOT_F32 : any_float(),
                                    shapes[i], any_layout(), OUTPUT);
    }
    for (int i = 0; i < ARRAYS; i++)
        l.view[i] = optional_view(&l.array[i]);
    l.options = (softdot_experts_options){sizeof l.options, random_below(2), l.view[FIRST_BIAS],
                                          l.view[SECOND_BIAS], random_below(4) == 0};
    describe("%" PRId64 " tokens of %s take %" PRId64 " of %s %s, activation %d", l.tokens,
             dtype_name(l.view[X]->dtype), l.pairs, dtype_name(l.uploaded[0].elements.dtype),
             shape_text(shapes[DGATE_UP]), (int)l.options.activation);
    shrink_chains(in_pieces ? 1 << 12 : 0, in_pieces ? 1 << 16 : 0);
    call_in_workspace(forward, &l);
    call_in_workspace(backward, &l);
    shrink_chains(0, 0);
    compare(&l, counts);
    for (int m = 0; m < 2; m++)
        free(l.values[m]), free_operand(&l.matrix[m]);
    free_arrays(l.array, ARRAYS);
}

static void any_layer(void) {
    for (int round = 0; round < 120; round = next_round(round)) {
        const bool stored = round % 4 == 0;
        check_layer((layer){random_below(round % 8 == 1 ? 100 : 20), random_below(4),
                            random_below(6), stored ? 32 * (1 + random_below(2)) : random_below(64),
                            .inner = stored ? 32 : random_below(round % 2 ? 8 : 64)},
                    stored, round % 3 == 0);
    }
}

/* Few tokens, for which a GPU has short versions of its kernel. */
static void decoding_from_checkpoints(void) {
    for (int round = 0; round < (golden ? 32 : 1); round++)
        check_layer((layer){1 + random_below(golden ? 16 : 2), 2, 1 + random_below(5),
                            64 * (1 + random_below(4)), 64 * (1 + random_below(3)),
                            .from_checkpoint = true},
                    true, false);
}

/* The shapes take the first product through each loop nest of a CPU, on both sides. The ups of
 * swiglu mostly start inside a swizzled band or a block of FP8. */
static void gates_and_ups_in_many_tiles(void) {
    static const struct {
        int64_t tokens, hidden, inner;
    } sizes[] = {{3, MOST_HIDDEN, 130},  /* streams the weights */
                 {40, 224, 1},           /* streams the tokens */
                 {32, 64, 390},          /* packs the weights as the left operand */
                 {16, MOST_HIDDEN, 390}, /* the same, in slices of K */
                 {130, 32, 390},         /* packs them as the right one */
                 {900, 32, 20}};         /* has several tiles down */
    for (int round = 0; round < 12 * COUNT(sizes); round = next_round(round)) {
        const int s = round % COUNT(sizes);
        check_layer((layer){sizes[s].tokens, 1, 1 + random_below(2), sizes[s].hidden,
                            .inner = sizes[s].inner + random_below(sizes[s].inner / 4 + 4)},
                    round / COUNT(sizes) % 2, false);
    }
}

/* Each token is 1 and has an expert of its own, whose output is the activation of its weights. */
static void extreme_gates_and_ups(void) {
    const double values[] = {NAN, INFINITY, -INFINITY, 0x1p60, -0x1p60, 20, -3, 0};
    const int64_t count = (int64_t)COUNT(values) * COUNT(values);
    for (int activation = 0; activation < 2; activation++) {
        layer l = {.options = {sizeof l.options, .activation = activation}};
        for (int m = 0; m < 2; m++)
            l.matrix[m] = make_operand(SOFTDOT_BF16, SHAPE(count, 2 - m, 1), DENSE, false, INPUT);
        l.array[X] = make_array(SOFTDOT_BF16, SHAPE(count, 1), DENSE, INPUT);
        l.array[INDICES] = make_array(SOFTDOT_I32, SHAPE(count, 1), DENSE, INPUT);
        l.array[WEIGHTS] = make_array(SOFTDOT_F32, SHAPE(count, 1), DENSE, INPUT);
        l.array[Y] = make_array(SOFTDOT_BF16, SHAPE(count, 1), DENSE, OUTPUT);
        for (int64_t t = 0; t < count; t++) {
            set_value(&l.matrix[0].elements, 2 * t, values[t / COUNT(values)]);
            set_value(&l.matrix[0].elements, 2 * t + 1, values[t % COUNT(values)]);
            set_value(&l.matrix[1].elements, t, 1);
            set_value(&l.array[X], t, 1), set_value(&l.array[WEIGHTS], t, 1);
            set_code(&l.array[INDICES], t, (uint64_t)t);
        }
        for (int m = 0; m < 2; m++)
            l.uploaded[m] = upload_operand(&l.matrix[m]);
        for (int i = 0; i < ARRAYS; i++)
            l.view[i] = optional_view(&l.array[i]);
        call_in_workspace(forward, &l);
        download(&l.array[Y]);
        for (int64_t t = 0; t < count; t++) {
            const double gate = values[t / COUNT(values)], up = values[t % COUNT(values)];
            estimate a[3];
            activate(activation == SOFTDOT_ACTIVATION_GPT_OSS, exactly(gate), exactly(up), a);
            describe("gate %g and up %g, activation %d", gate, up, activation);
            check_element("y", &l.array[Y], t, a[0].value,
                          isfinite(a[0].value) ? SUMMING * fabs(a[0].value) : 0);
        }
        free_operand(&l.matrix[0]), free_operand(&l.matrix[1]);
        free_arrays(l.array, ARRAYS);
    }
}

const test_case layer_cases[] = {CASE(any_layer), CASE(decoding_from_checkpoints),
                                 CASE(gates_and_ups_in_many_tiles), CASE(extreme_gates_and_ups),
                                 END_OF_CASES};
