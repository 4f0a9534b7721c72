#include "tests/softmax/expected.h"

#include "tests/harness/oracle.h"

/* The element of an overlay that lies over element `index` of x. */
static int64_t overlay_index(const softmax_case *c, const overlay *o, int64_t index) {
    int64_t own = 0, stride = 1;
    for (int d = c->shape.rank - 1; d >= o->missing; index /= c->shape.extent[d--])
        if (!(o->repeats >> d & 1)) {
            own += index % c->shape.extent[d] * stride;
            stride *= c->shape.extent[d];
        }
    return own;
}

/* One line, and room for its work. */
typedef struct work {
    const softmax_case *c;
    const array *in;
    lines l;
    int64_t line, start;
    double u, scale, sink;
    double *x, *dy, *exact, *bound;
} work;

static bool is_masked(const work *w, int64_t i) {
    const softmax_case *c = w->c;
    const int64_t index = w->start + i * w->l.inner;
    if (c->causal) {
        const int64_t keys = w->l.length, queries = c->shape.extent[c->shape.rank - 2];
        const int64_t own_key = index / keys % queries + keys - queries;
        if (i > own_key || (c->window && i <= own_key - c->window))
            return true;
    }
    return c->mask.present && !get_code(&w->in[MASK], overlay_index(c, &c->mask, index));
}

/* With a bias or a cap it is scaled already. */
static double logit(const work *w, int64_t i) {
    const softmax_case *c = w->c;
    const int64_t index = w->start + i * w->l.inner;
    const double x = is_masked(w, i) ? -INFINITY : get_value(&w->in[X], index);
    if (is_masked(w, i) || (!c->bias.present && c->cap == 0))
        return x;
    const double bias =
        c->bias.present ? get_value(&w->in[BIAS], overlay_index(c, &c->bias, index)) : 0;
    if (c->cap != 0)
        return (double)((x == -INFINITY ? x : c->cap * tanhl((long double)w->scale * x / c->cap)) +
                        bias);
    return c->in == SOFTDOT_F64 ? fma(w->scale, x, bias)
                                : fmaf((float)w->scale, (float)x, (float)bias);
}

/* Takes the gradients of scale * x through the cap and the masks, and returns that of the scale. */
static bounded unwind(const work *w, const array *forward_x) {
    bounded dscale = {0, 0};
    for (int64_t i = 0; i < w->l.length; i++) {
        const double x = forward_x->count ? get_value(forward_x, w->start + i * w->l.inner) : 0;
        if (w->c->cap != 0) {
            const double a = fmin(fabs(w->scale * x / w->c->cap), 1e3),
                         slope = isnan(x) ? x : pow(cosh(a), -2);
            const double tiny = w->c->in == SOFTDOT_F64 ? 0x1p-1020 : 0x1p-124;
            w->bound[i] = w->bound[i] * slope +
                          fabs(w->exact[i]) * (slope * (16 + 8 * a) * w->u + tiny) + tiny / 4;
            w->exact[i] *= slope;
        }
        if (is_masked(w, i)) {
            w->exact[i] = w->bound[i] = 0;
            continue;
        }
        dscale.exact += w->exact[i] * (isinf(x) ? 0 : x) / w->scale;
        dscale.bound +=
            (w->bound[i] + 16 * w->u * fabs(w->exact[i])) * (isinf(x) ? 0 : fabs(x)) / w->scale;
    }
    return dscale;
}

static void forward(const work *w, bounded *of_line) {
    const softmax_case *c = w->c;
    const bool log = c->log && !c->logsumexp;
    bool empty = c->zero_empty && w->sink == -INFINITY && !isnan(w->scale);
    double largest = 0;
    for (int64_t i = 0; i < w->l.length; i++) {
        w->x[i] = logit(w, i);
        empty &= w->x[i] == -INFINITY;
        largest = fmax(largest, isfinite(w->x[i]) ? fabs(w->x[i]) : 0);
    }
    const double late = (c->bias.present || c->cap != 0) && !isnan(w->scale) ? 1 : w->scale;
    const double logsumexp =
        oracle_softmax(c->in, log, late, w->sink, w->l.length, w->x, w->exact, w->bound);
    /* The error that a capped logit may have, with the rounding after its bias. */
    const double slack = c->cap != 0 ? w->u * (8 * c->cap + (c->bias.present ? largest : 0)) : 0;
    of_line[LOGSUMEXP] = (bounded){logsumexp, 16 * w->u * fmax(1, fabs(logsumexp)) + slack};
    for (int64_t i = 0; i < w->l.length; i++) {
        w->bound[i] = empty ? 0
                            : w->bound[i] + (log               ? 2 * slack
                                             : w->exact[i] > 0 ? expm1(2 * slack) * w->exact[i]
                                                               : 0);
        w->exact[i] = !empty ? w->exact[i] : log ? -INFINITY : 0;
    }
    if (!c->backward)
        return;
    const double upstream = get_value(&w->in[UPSTREAM], w->line), factor = upstream * w->scale;
    for (int64_t i = 0; i < w->l.length; i++) {
        w->bound[i] = fabs(factor) * (w->bound[i] + 4 * w->u * w->exact[i]) +
                      (c->in == SOFTDOT_F64 ? 0 : 0x1p-126);
        w->exact[i] *= factor;
    }
    const double dsink = empty ? 0 : upstream * exp(w->sink - logsumexp);
    of_line[DSINK] = (bounded){dsink, fabs(dsink) * 4 * of_line[LOGSUMEXP].bound + 0x1p-126};
    of_line[DSINK].bound += dsink != 0 ? fabs(dsink * w->sink) * 4 * w->u : 0;
    of_line[DSCALE] = unwind(w, &w->in[X]);
}

static void backward(const work *w, bounded *of_line) {
    const softmax_case *c = w->c;
    bool empty = c->zero_empty && c->log;
    for (int64_t i = 0; i < w->l.length; i++) {
        w->x[i] = get_value(&w->in[X], w->start + i * w->l.inner);
        w->dy[i] = get_value(&w->in[DY], w->start + i * w->l.inner);
        empty &= w->x[i] == -INFINITY;
    }
    double magnitude;
    const double sum = oracle_softmax_backward(c->in, c->log, w->scale, w->l.length, w->x, w->dy,
                                               w->exact, w->bound, &magnitude);
    for (int64_t i = 0; i < w->l.length && empty; i++)
        w->exact[i] = w->bound[i] = 0;
    if (w->in[GIVEN_LOGSUMEXP].count) {
        const double gap = w->sink - get_value(&w->in[GIVEN_LOGSUMEXP], w->line);
        of_line[DSINK] =
            (bounded){-exp(gap) * sum, (16 + fabs(gap)) * w->u * exp(gap) * magnitude + 0x1p-126};
    }
    of_line[DSCALE] = unwind(w, &w->in[FORWARD_X]);
}

expected expectations(const softmax_case *c, lines l, const array *in) {
    const expected e = {allocate(sizeof *e.element * (size_t)in[X].count),
                        allocate(sizeof *e.line * (size_t)l.count)};
    double *room = allocate(sizeof(double) * 4 * (size_t)l.length);
    work w = {c,
              in,
              l,
              .u = c->in == SOFTDOT_F64 ? 0x1p-53 : 0x1p-24,
              .x = room,
              room + l.length,
              room + 2 * l.length,
              room + 3 * l.length};
    for (w.line = 0; w.line < l.count; w.line++) {
        w.start = line_start(l, w.line);
        w.scale = c->line_scale.present
                      ? get_value(&in[LINE_SCALE], overlay_index(c, &c->line_scale, w.start))
                      : c->scale;
        w.scale = w.scale > 0 && isfinite(w.scale) ? w.scale : NAN;
        w.sink =
            c->sink.present ? get_value(&in[SINK], overlay_index(c, &c->sink, w.start)) : -INFINITY;
        (c->backward && !c->logsumexp ? backward : forward)(&w, e.line[w.line]);
        for (int64_t i = 0; i < l.length; i++)
            e.element[w.line * l.length + i] = (bounded){w.exact[i], w.bound[i]};
    }
    free(room);
    return e;
}
