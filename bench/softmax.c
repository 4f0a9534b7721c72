#include <math.h>

#include "bench/data.h"
#include "bench/timing.h"

#define LINES_CHECKED 3
#define ELEMENTS_CHECKED 12
#define ATTENTION_SCALE 0.125F /* goes with a mask or bias */

typedef struct job {
    const machine *m;
    const workload *w;
    buffer x, dy, out, overlay;
    softdot_tensor views[4];
    softdot_softmax_options options;
    int64_t length, inner;
} job;

static softdot_status call(const job *j, const softdot_exec *exec) {
    if (j->w->op == BACKWARD)
        return softdot_softmax_backward(j->m->ctx, &j->views[1], &j->views[2], &j->views[0],
                                        &j->options, exec);
    return softdot_softmax(j->m->ctx, &j->views[1], &j->views[0], &j->options, exec);
}

static void run(const void *argument) {
    must(call(argument, NULL));
}

static void run_without_extra(const void *argument) {
    const job *j = argument;
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = j->options.axis;
    options.scale = j->options.scale;
    must(softdot_softmax(j->m->ctx, &j->views[1], &j->views[0], &options, NULL));
}

/* Bytes of 4-bit codes are random, and so make a mask with a few zeros. */
static void set_extra(job *j) {
    const extra kind = j->w->extra;
    const softdot_dtype dtype = kind == MASK ? SOFTDOT_E2M1 : j->w->in;
    const size_t bytes = kind == MASK   ? (size_t)j->length
                         : kind == BIAS ? softdot_row_bytes(dtype, j->length)
                                        : 0;
    j->overlay = random_buffer(j->m, dtype, bytes, 0, 0, 1);
    j->views[3] =
        softdot_contiguous(j->overlay.data, kind == MASK ? SOFTDOT_BOOL : dtype, 1, &j->length);
    j->options.scale = kind == PLAIN || kind == REPRODUCIBLE ? 1 : ATTENTION_SCALE;
    j->options.mask = kind == MASK ? &j->views[3] : NULL;
    j->options.bias = kind == BIAS ? &j->views[3] : NULL;
    j->options.causal = kind == CAUSAL;
    j->options.reproducible = kind == REPRODUCIBLE;
}

/* Element i of a line that starts at `start`: y going backward, and else the logit. */
static double value_at(const job *j, int64_t start, int64_t i) {
    const double x = input_at(&j->x, start + i * j->inner);
    switch (j->w->extra) {
    case CAUSAL: return i > start / j->length % j->length ? -INFINITY : ATTENTION_SCALE * x;
    case MASK: return byte_at(&j->overlay, (size_t)i) ? ATTENTION_SCALE * x : -INFINITY;
    case BIAS: return fmaf(ATTENTION_SCALE, (float)x, (float)input_at(&j->overlay, i));
    default: return x;
    }
}

/* What a caller would write instead, for rows of f32 in host memory. */
static void run_plain_loop(const void *argument) {
    const job *j = argument;
    const int64_t length = j->length;
    for (int64_t row = 0; row < j->w->shape[0]; row++) {
        const float *x = (const float *)j->x.data + row * length;
        float *y = (float *)j->out.data + row * length, max = x[0], sum = 0;
        for (int64_t i = 1; i < length; i++)
            max = x[i] > max ? x[i] : max;
        for (int64_t i = 0; i < length; i++)
            sum += y[i] = expf(x[i] - max);
        for (int64_t i = 0; i < length; i++)
            y[i] /= sum;
    }
}

/* Some elements of one line, against float64 and the bounds of docs/numerics.md. */
static void check_line(const job *j, int64_t line) {
    const bool backward = j->w->op == BACKWARD, logs = j->w->log;
    const int64_t start = line / j->inner * j->length * j->inner + line % j->inner;
    double max = -INFINITY, sum = 0, magnitude = 0;
    for (int64_t i = 0; i < j->length && !backward; i++)
        max = fmax(max, value_at(j, start, i));
    for (int64_t i = 0; i < j->length; i++) {
        const double x = value_at(j, start, i);
        const double term =
            backward ? input_at(&j->dy, start + i * j->inner) * (logs ? 1 : x) : exp(x - max);
        sum += term;
        magnitude += fabs(term);
    }
    for (int64_t sample = 0; sample < ELEMENTS_CHECKED; sample++) {
        const int64_t i = (j->length - 1) * sample / (ELEMENTS_CHECKED - 1),
                      at = start + i * j->inner;
        const double x = value_at(j, start, i), dy = backward ? input_at(&j->dy, at) : 0;
        const double exact = backward ? (logs ? dy - exp(x) * sum : x * (dy - sum))
                                      : (logs ? x - max - log(sum) : exp(x - max) / sum);
        const double units =
            backward ? (logs ? 16 * fabs(dy) + (16 + 4 * fabs(x)) * exp(x) * magnitude
                             : 16 * fabs(x) * (fabs(dy) + magnitude))
                     : (logs ? 16 * fmax(1, fabs(exact)) : (16 + 4 * (max - x)) * exact);
        check_element(j->w->out, at, output_at(j->m, &j->out, at), exact,
                      x == -INFINITY ? 0 : units * 0x1p-24);
    }
}

result measure_softmax(const machine *m, const workload *w) {
    const bool backward = w->op == BACKWARD;
    job j = {m, w, .options = SOFTDOT_SOFTMAX_OPTIONS_INIT, .length = w->shape[w->axis],
             .inner = 1};
    j.options.axis = w->axis;
    j.options.log = w->log;
    int64_t count = 1;
    for (int d = 0; d < w->rank; d++) {
        count *= w->shape[d];
        j.inner *= d > w->axis ? w->shape[d] : 1;
    }
    /* Going backward, x stands for probabilities or for their logarithms. */
    const double share = 1 / (double)j.length, mean = !backward ? 0
                                                      : w->log  ? log(share) - 1
                                                                : share;
    const double deviation = !backward ? 3 : w->log ? 0.15 : 0.15 * share;
    const size_t in_bytes = softdot_row_bytes(w->in, count);
    j.out = output_buffer(m, w->out, softdot_row_bytes(w->out, count), w->shift[0]);
    j.x = random_buffer(m, w->in, in_bytes, w->shift[1], mean, deviation);
    j.dy = random_buffer(m, w->in, backward ? in_bytes : 0, backward ? w->shift[2] : 0, 0, 1);
    j.views[0] = softdot_contiguous(j.out.data, w->out, w->rank, w->shape);
    j.views[1] = softdot_contiguous(j.x.data, w->in, w->rank, w->shape);
    j.views[2] = softdot_contiguous(j.dy.data, w->in, w->rank, w->shape);
    set_extra(&j);

    softdot_plan plan = SOFTDOT_PLAN_INIT;
    must(call(&j, &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    run(&j);
    for (int64_t sample = 0; sample < LINES_CHECKED; sample++)
        check_line(&j, (count / j.length - 1) * sample / (LINES_CHECKED - 1));

    result r = {.kernel = plan.kernel, .workspace_bytes = plan.workspace_bytes};
    const contender softdot = {"softdot", run, &j};
    r.bytes = (double)(j.out.bytes + j.x.bytes + j.dy.bytes);
    if (w->extra && !m->gpu)
        race(m, softdot, &(contender){"plain softmax", run_without_extra, &j}, 1, &r);
    else if (w->plain)
        race(m, softdot, &(contender){"expf loop", run_plain_loop, &j}, 1, &r);
    else
        race_traffic(m, softdot, r.bytes, 1 + backward, &r);
    free_buffer(m, &j.overlay);
    free_buffer(m, &j.dy);
    free_buffer(m, &j.x);
    free_buffer(m, &j.out);
    return r;
}
