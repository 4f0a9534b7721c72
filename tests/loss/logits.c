/* Log-probabilities and cross-entropy of logits. */
#include <inttypes.h>

#include "tests/loss/case.h"

typedef enum way { APART, IN_PLACE, FROM_STATS, ONE_PASS, ONE_PASS_IN_PLACE, WAYS } way;

typedef struct call {
    const loss_case *c;
    softdot_tensor logits, dlogits, stats;
    softdot_loss_options options;
} call;

static softdot_status forward(const void *argument, const softdot_exec *exec) {
    const call *a = argument;
    return (a->c->losses ? softdot_cross_entropy : softdot_log_probs)(
        target, &a->logits, a->c->view[TARGETS], a->c->view[RESULTS], &a->options, exec);
}

static softdot_status backward(const void *argument, const softdot_exec *exec) {
    const call *a = argument;
    return (a->c->losses ? softdot_cross_entropy_backward : softdot_log_probs_backward)(
        target, &a->logits, a->c->view[TARGETS], a->c->view[UPSTREAM], &a->dlogits, &a->options,
        exec);
}

static softdot_status measure(const void *argument, const softdot_exec *exec) {
    const call *a = argument;
    return softdot_loss_stats(target, &a->logits, a->c->view[TARGETS], &a->stats, &a->options,
                              exec);
}

static softdot_tensor slice_of(softdot_tensor t, int64_t first, int64_t end) {
    const int last = t.rank - 1;
    t.data = (char *)t.data + first * t.strides[last] * (int64_t)softdot_row_bytes(t.dtype, 1);
    t.shape[last] = end - first;
    return t;
}

/* Some slices are empty. Each holder writes the same results, and its own share of dscale. */
static void run_in_slices(const loss_case *c, const call *whole) {
    enum { MOST = 4 };
    const int slices = c->view[DSCALE] ? 1 : 1 + (int)random_below(MOST);
    shape all = {c->logits.rank + 1, {slices}};
    memcpy(all.extent + 1, c->rows.extent, (size_t)c->rows.rank * sizeof(int64_t));
    all.extent[all.rank - 1] = SOFTDOT_LOSS_STATS(c->targets);
    array stats = make_array(SOFTDOT_F64, all, DENSE, OUTPUT);
    const softdot_tensor gathered = upload(&stats);
    call parts[MOST];
    softdot_tensor overlays[MOST][2];
    for (int64_t s = 0, first = 0, end; s < slices; s++, first = end) {
        end = s == slices - 1
                  ? c->classes
                  : first + random_below(c->classes - first + 1) * (random_below(4) > 0);
        call *own = &parts[s];
        *own = (call){c, slice_of(whole->logits, first, end), slice_of(whole->dlogits, first, end),
                      softdot_contiguous((double *)gathered.data + s * gathered.strides[0],
                                         SOFTDOT_F64, all.rank - 1, all.extent + 1),
                      whole->options};
        if (own->options.bias)
            overlays[s][0] = slice_of(*own->options.bias, first, end),
            own->options.bias = &overlays[s][0];
        if (own->options.mask)
            overlays[s][1] = slice_of(*own->options.mask, first, end),
            own->options.mask = &overlays[s][1];
        own->options.first_class = first;
        call_in_workspace(measure, own);
        own->options.stats = &gathered;
    }
    call_in_workspace(forward, &parts[random_below(slices)]);
    for (int s = 0; s < slices; s++)
        call_in_workspace(backward, &parts[s]);
    download(&stats);
    free_array(&stats);
}

/* Rows lie far from 0, and a few hold -inf, NaN or +inf. */
static double *fill_logits(const loss_case *c, array *logits) {
    double *x = allocate((size_t)logits->count * sizeof *x);
    for (int64_t row = 0; row < c->row_count; row++) {
        const int64_t kind = random_below(is_ignored(c, row) ? 4 : 16);
        const double centre = c->options.softcap != 0 ? 0 : 100 * random_normal();
        for (int64_t i = 0; i < c->classes; i++) {
            const bool special = random_below(kind == 2 ? 2 : c->classes) == 0;
            set_value(logits, row * c->classes + i,
                      kind == 3 && random_below(4) == 0 && c->classes < 4 ? -INFINITY
                      : !special || kind > 2 ? centre + 4 * random_normal()
                      : kind == 2            ? -INFINITY
                      : kind == 1            ? INFINITY
                                             : NAN);
            x[row * c->classes + i] = get_value(logits, row * c->classes + i);
        }
    }
    return x;
}

static void check_case(loss_case c, softdot_dtype type, bool dense) {
    const way w = (way)random_below(c.losses ? WAYS : ONE_PASS);
    const bool in_place = w == IN_PLACE || w == ONE_PASS_IN_PLACE;
    array logits = make_array(type, c.logits, dense ? DENSE : any_layout(), INPUT);
    array apart = make_array(c.f64 || random_below(2) ? type : SOFTDOT_F32, c.logits,
                             dense ? DENSE : any_layout(), OUTPUT);
    array *dlogits = in_place ? &logits : &apart;
    double *x = fill_logits(&c, &logits);
    call a = {&c, upload(&logits), upload(dlogits), .options = c.options};
    describe("%s %s, way %d, losses %d, cap %g, smoothing %g, bias %d, mask %d, entropy %d",
             dtype_name(type), shape_text(c.logits), w, c.losses, c.options.softcap,
             c.options.label_smoothing, !!c.view[BIAS], !!c.view[MASK], !!c.view[ENTROPY]);
    for (int64_t i = 0; w >= ONE_PASS && i < c.array[UPSTREAM].count; i++)
        set_value(&c.array[UPSTREAM], i, 1);
    a.options.dlogits = w >= ONE_PASS ? &a.dlogits : NULL;
    w == FROM_STATS ? run_in_slices(&c, &a) : call_in_workspace(forward, &a);
    if (w < FROM_STATS)
        call_in_workspace(backward, &a);
    in_place ? (void)0 : check_unchanged(&logits);
    download(dlogits);
    estimate *dx = check_loss_case(&c, x, NULL);
    for (int64_t i = 0; i < dlogits->count; i++)
        if (!check_element("dlogits", dlogits, i, dx[i].value, dx[i].bound))
            break;
    free(dx), free(x);
    free_array(&logits), free_array(&apart);
    free_arrays(c.array, LOSS_ARRAYS);
}

static void check_random(int64_t rows, int64_t classes) {
    const softdot_dtype type = random_below(8) ? any_float() : SOFTDOT_F64;
    check_case(make_loss_case(rows, classes, type, random_below(8) ? 0.2 : 1), type, false);
}

static void any_options_on_short_rows(void) {
    for (int round = 0; round < 600; round = next_round(round))
        check_random(random_below(round % 20 ? 40 : 600), random_below(round % 3 ? 40 : 300));
}

static void any_options_on_long_rows(void) {
    for (int round = 0; round < 60; round = next_round(round))
        check_random(1 + random_below(round % 2 ? 2 : 5),
                     300 + random_below(round % 2 ? 40000 : 6000));
    /* These are more than a cluster of GPU blocks can hold. */
    for (int round = 0; golden && round < 30; round++)
        check_random(1, (1 << 19) + 1 + random_below(9000));
}

/* A GPU keeps these in registers, if there are enough to fill it. */
static void many_long_rows_without_options(void) {
    for (int round = 0; golden && round < 12; round++) {
        const softdot_dtype type = any_float();
        check_case(make_plain_loss_case(round % 2 ? 48 : 280,
                                        (round % 2 ? 50000 : 8100) + random_below(9), type, 0.2),
                   type, true);
    }
}

/* ---- Known answers ---- */

typedef struct known {
    softdot_dtype type;
    int64_t classes, target;
    double x[4], cap, smoothing, loss, dx[4];
} known;

static void faults_of_other_libraries(void) {
    static const known all[] = {
        /* Padding lanes must not be capped. */
        {SOFTDOT_F32,
         3,
         0,
         {-100, -100, -100},
         30,
         0,
         1.0986123,
         {-0.003385, 0.0016925, 0.0016925}},
        /* p must not be rounded before 1 is subtracted. */
        {SOFTDOT_BF16, 2, 0, {8, 0}, 0, 0, 3.354e-4, {-3.3535e-4, 3.3535e-4}},
        {SOFTDOT_F32,
         4,
         3,
         {0, 1, 2, 3},
         0,
         0.1,
         0.5901897,
         {0.0070586, 0.0621443, 0.2118828, -0.2810857}},
        /* 0 times -inf. */
        {SOFTDOT_F32, 2, 1, {-INFINITY, 0}, 0, 0, 0, {0, 0}},
        {SOFTDOT_F32, 3, -100, {1, 2, NAN}, 0, 0, NAN, {0, 0, 0}}};
    for (const known *k = all; k < all + COUNT(all); k++) {
        array arrays[] = {make_array(k->type, SHAPE(k->classes), DENSE, INPUT),
                          make_array(SOFTDOT_I64, SHAPE(1), DENSE, INPUT),
                          make_array(SOFTDOT_F32, SHAPE(1), DENSE, OUTPUT)};
        for (int64_t i = 0; i < k->classes; i++)
            set_value(&arrays[0], i, k->x[i]);
        set_code(&arrays[1], 0, (uint64_t)k->target);
        softdot_loss_options o = SOFTDOT_LOSS_OPTIONS_INIT;
        o.softcap = k->cap, o.label_smoothing = k->smoothing, o.dlogits = optional_view(&arrays[0]);
        describe("case %d", (int)(k - all));
        CHECK_OK(softdot_cross_entropy(target, o.dlogits, optional_view(&arrays[1]),
                                       optional_view(&arrays[2]), &o, NULL));
        download(&arrays[0]), download(&arrays[2]);
        check_element("the loss", &arrays[2], 0, k->loss, 4e-7);
        for (int64_t i = 0; i < k->classes; i++)
            check_element("dx", &arrays[0], i, k->dx[i], 4e-7);
        free_arrays(arrays, COUNT(arrays));
    }
}

static void reproducible_has_the_bits_of_log_softmax(void) {
    for (int round = 0; round < 150; round++) {
        const softdot_dtype type = any_float();
        loss_case c =
            make_loss_case(1 + random_below(6), 1 + random_below(round % 8 ? 300 : 20000), type, 0);
        array own[] = {normal_array(type, c.logits, any_layout(), 4),
                       make_array(SOFTDOT_F32, c.logits, DENSE, OUTPUT),
                       make_array(SOFTDOT_F32, shape_of(&c.array[TARGETS]), DENSE, OUTPUT)};
        const softdot_loss_options *o = &c.options;
        const softdot_tensor *x = optional_view(&own[0]);
        softdot_softmax_options whole = SOFTDOT_SOFTMAX_OPTIONS_INIT;
        whole.log = 1, whole.reproducible = 1, whole.scale = o->scale, whole.softcap = o->softcap;
        whole.bias = o->bias, whole.mask = o->mask, whole.line_scale = o->line_scale;
        c.options.reproducible = 1, c.options.label_smoothing = c.options.z_loss = 0;
        CHECK_OK(softdot_softmax(target, x, optional_view(&own[1]), &whole, NULL));
        CHECK_OK(softdot_log_probs(target, x, c.view[TARGETS], optional_view(&own[2]), o, NULL));
        download(&own[1]), download(&own[2]);
        for (int64_t i = 0; i < own[2].count; i++) {
            const int64_t row = i / c.targets, pick = get_integer(&c.array[TARGETS], i);
            bool bad = false;
            for (int64_t j = row * c.targets; j < (row + 1) * c.targets; j++)
                bad |= get_integer(&c.array[TARGETS], j) == -1 ||
                       get_integer(&c.array[TARGETS], j) >= c.classes;
            if (!bad && pick != IGNORED)
                CHECK(get_code(&own[2], i) == get_code(&own[1], row * c.classes + pick),
                      "round %d gives %a and %a", round, get_value(&own[2], i),
                      get_value(&own[1], row * c.classes + pick));
        }
        free_arrays(own, COUNT(own)), free_arrays(c.array, LOSS_ARRAYS);
    }
}

const test_case loss_cases[] = {CASE(any_options_on_short_rows),
                                CASE(any_options_on_long_rows),
                                CASE(many_long_rows_without_options),
                                CASE(faults_of_other_libraries),
                                CASE(reproducible_has_the_bits_of_log_softmax),
                                END_OF_CASES};
