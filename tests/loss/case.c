#include "tests/loss/case.h"

static bool one_in(int64_t n) {
    return random_below(n) == 0;
}

static shape overlay_shape(const loss_case *c) {
    shape s = c->logits;
    if (one_in(2))
        return SHAPE(c->classes);
    s.extent[0] = one_in(2) ? 1 : s.extent[0];
    return s;
}

static void add_logit_options(loss_case *c, softdot_dtype logits) {
    softdot_loss_options *o = &c->options;
    const softdot_dtype wide = c->f64 ? SOFTDOT_F64 : SOFTDOT_F32;
    o->softcap = one_in(4) ? 6 : 0;
    if (one_in(4))
        c->array[BIAS] = normal_array(one_in(2) ? logits : wide, overlay_shape(c), any_layout(), 2);
    if (one_in(4)) {
        c->array[MASK] = make_array(SOFTDOT_BOOL, overlay_shape(c), any_layout(), INPUT);
        for (int64_t i = 0; i < c->array[MASK].count; i++)
            set_code(&c->array[MASK], i, !one_in(5));
    }
    if (one_in(4)) {
        c->array[SCALES] = make_array(wide, with_last(c->rows, 1), any_layout(), INPUT);
        for (int64_t i = 0; i < c->row_count; i++)
            set_value(&c->array[SCALES], i, 0.25 * (double)(1 + random_below(8)));
    } else if (one_in(2)) {
        o->scale = one_in(2) ? 0.625 : 1.75;
    }
}

loss_case make_loss_case(int64_t rows, int64_t classes, softdot_dtype logits, double ignored) {
    loss_case c = {any_rows(rows),
                   .row_count = rows,
                   .classes = classes,
                   .losses = one_in(2),
                   .f64 = logits == SOFTDOT_F64,
                   .options = SOFTDOT_LOSS_OPTIONS_INIT};
    softdot_loss_options *o = &c.options;
    const softdot_dtype wide = c.f64 ? SOFTDOT_F64 : SOFTDOT_F32;
    c.logits = with_last(c.rows, classes);
    c.targets = c.losses || one_in(2) ? 1 : 1 + random_below(MOST_TARGETS);
    const shape picks = with_last(c.rows, c.targets == 1 && one_in(2) ? -1 : c.targets);
    c.array[TARGETS] = make_array(any_integer(), picks, any_layout(), INPUT);
    const bool some_are_bad = one_in(6);
    for (int64_t i = 0, skips = 0; i < rows * c.targets; i++) {
        skips = i % c.targets ? skips : (double)random_below(1000) < 1000 * ignored;
        const int64_t own = skips || (c.targets > 1 && one_in(6)) ? IGNORED
                            : classes == 0 || (some_are_bad && one_in(5))
                                ? (one_in(2) ? -1 : classes + random_below(2) * 1000000)
                                : random_below(one_in(3) && classes > 2 ? 2 : classes);
        set_code(&c.array[TARGETS], i, (uint64_t)own);
    }
    add_logit_options(&c, logits);
    o->ignore_index = IGNORED, o->reproducible = !c.f64 && one_in(6);
    o->reduction = c.losses ? random_below(3) : SOFTDOT_REDUCTION_NONE;
    o->label_smoothing = c.losses && one_in(2) ? (one_in(8) ? 1 : 0.125) : 0;
    o->z_loss = c.losses && one_in(3) ? 0.01 : 0;
    const shape results = o->reduction == SOFTDOT_REDUCTION_NONE ? picks : SHAPE(1);
    c.array[RESULTS] = make_array(wide, results, any_layout(), OUTPUT);
    c.array[UPSTREAM] = normal_array(one_in(2) ? wide : any_float(), results, any_layout(), 1);
    if (!c.losses && one_in(2)) {
        c.array[ENTROPY] = make_array(wide, c.rows, any_layout(), OUTPUT);
        c.array[DENTROPY] = normal_array(wide, c.rows, any_layout(), 1);
    }
    if (one_in(5))
        c.array[DSCALE] = make_array(wide, with_last(c.rows, 1), any_layout(), OUTPUT);
    for (int i = 0; i < LOSS_ARRAYS; i++)
        c.view[i] = optional_view(&c.array[i]);
    o->bias = c.view[BIAS], o->mask = c.view[MASK], o->line_scale = c.view[SCALES];
    o->entropy = c.view[ENTROPY], o->dentropy = c.view[DENTROPY], o->dscale = c.view[DSCALE];
    return c;
}

loss_case make_plain_loss_case(int64_t rows, int64_t classes, softdot_dtype logits,
                               double ignored) {
    for (;;) {
        loss_case c = make_loss_case(rows, classes, logits, ignored);
        const softdot_loss_options *o = &c.options;
        if (!o->bias && !o->mask && !o->line_scale && o->softcap == 0 && o->label_smoothing == 0 &&
            !o->entropy && !o->dscale && !o->reproducible)
            return c;
        free_arrays(c.array, LOSS_ARRAYS);
    }
}

bool is_ignored(const loss_case *c, int64_t row) {
    bool all = !c->view[ENTROPY];
    for (int64_t j = 0; j < c->targets; j++)
        all &= get_integer(&c->array[TARGETS], row * c->targets + j) == IGNORED;
    return all;
}

static void read_row(const loss_case *c, int64_t row, double share, double *x, double *bias,
                     loss_row *r) {
    const array *a = c->array;
    for (int64_t i = 0; i < c->classes; i++) {
        const int64_t index = row * c->classes + i;
        bias[i] =
            c->view[BIAS] ? get_value(&a[BIAS], broadcast_index(&a[BIAS], c->logits, index)) : 0;
        if (c->view[MASK] && !get_code(&a[MASK], broadcast_index(&a[MASK], c->logits, index)))
            x[i] = NAN, bias[i] = -INFINITY;
    }
    for (int64_t j = 0; j < c->targets; j++) {
        r->target[j] = get_integer(&a[TARGETS], row * c->targets + j);
        r->upstream[j] =
            share * get_value(&a[UPSTREAM], (row * c->targets + j) % a[UPSTREAM].count);
    }
    r->x = x, r->bias = bias, r->rounds = c->view[BIAS] && !c->f64;
    r->scale = c->view[SCALES] ? get_value(&a[SCALES], row) : c->options.scale;
    r->dentropy = c->view[DENTROPY] ? get_value(&a[DENTROPY], row) : 0;
}

estimate *check_loss_case(loss_case *c, const double *x, const double *slack) {
    const softdot_loss_options *o = &c->options;
    for (int i = RESULTS; i < LOSS_ARRAYS; i++)
        if (c->view[i])
            download(&c->array[i]);
    double counted = 0, *row_values = allocate(2 * (size_t)c->classes * sizeof(double));
    for (int64_t row = 0; row < c->row_count; row++)
        counted += !is_ignored(c, row);
    const double share = o->reduction == SOFTDOT_REDUCTION_MEAN ? 1 / counted : 1;
    estimate *dx = allocate((size_t)(c->row_count * c->classes) * sizeof *dx), total = {0, 0};
    for (int64_t row = 0; row < c->row_count; row++) {
        loss_row r = {c->classes,
                      c->targets,
                      .cap = o->softcap,
                      .smoothing = o->label_smoothing,
                      .z_loss = o->z_loss,
                      .losses = c->losses,
                      .unit = c->f64 ? 0x1p-52 : ROUNDING,
                      .slack = slack ? slack[row] : 0,
                      .dx = dx + row * c->classes};
        memcpy(row_values, x + row * c->classes, (size_t)c->classes * sizeof *x);
        read_row(c, row, share, row_values, row_values + c->classes, &r);
        expect_loss(&r);
        total.value += r.result[0].value, total.bound += r.result[0].bound;
        for (int64_t j = 0; j < c->targets && o->reduction == SOFTDOT_REDUCTION_NONE; j++)
            check_element("the result", &c->array[RESULTS], row * c->targets + j, r.result[j].value,
                          r.result[j].bound);
        if (c->view[ENTROPY])
            check_element("entropy", &c->array[ENTROPY], row, r.entropy.value, r.entropy.bound);
        if (c->view[DSCALE])
            check_element("dscale", &c->array[DSCALE], row, r.dscale.value, r.dscale.bound);
    }
    if (o->reduction != SOFTDOT_REDUCTION_NONE)
        check_element("the loss", &c->array[RESULTS], 0, total.value * share, total.bound * share);
    free(row_values);
    return dx;
}
