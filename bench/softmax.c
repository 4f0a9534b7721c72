#include <math.h>

#include "bench/data.h"
#include "bench/timing.h"

#define LINES_CHECKED 3
#define ELEMENTS_CHECKED 12
#define ATTENTION_SCALE 0.125F /* goes with every logit option */
#define CAP 0.5                /* low enough for the check to see it */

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

static void run_without_option(const void *argument) {
    const job *j = argument;
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = j->options.axis;
    options.scale = j->options.scale;
    must(softdot_softmax(j->m->ctx, &j->views[1], &j->views[0], &options, NULL));
}

/* The overlay is one last axis, or a value for each line. Bytes of 4-bit codes are random, and so
 * make a mask with a few zeros. */
static void set_option(job *j, int64_t lines) {
    const variety kind = j->w->option;
    const bool of_lines = kind == SINK || kind == LINE_SCALE || kind == LOGSUMEXP;
    const softdot_dtype dtype = kind == MASK ? SOFTDOT_E2M1 : of_lines ? SOFTDOT_F32 : j->w->in;
    const size_t bytes = kind == MASK   ? (size_t)j->length
                         : kind == BIAS ? softdot_row_bytes(dtype, j->length)
                         : of_lines     ? softdot_row_bytes(dtype, lines)
                                        : 0;
    int64_t shape[SOFTDOT_MAX_RANK];
    memcpy(shape, j->w->shape, sizeof shape);
    shape[j->w->axis] = 1;
    j->overlay = random_buffer(j->m, dtype, bytes, 0, of_lines ? 1 : 0, of_lines ? 0.1 : 1);
    j->views[3] = of_lines ? softdot_contiguous(j->overlay.data, dtype, j->w->rank, shape)
                           : softdot_contiguous(j->overlay.data,
                                                kind == MASK ? SOFTDOT_BOOL : dtype, 1, &j->length);
    softdot_softmax_options *o = &j->options;
    o->scale = kind == PLAIN || kind == REPRODUCIBLE || kind == LINE_SCALE ? 1 : ATTENTION_SCALE;
    o->mask = kind == MASK ? &j->views[3] : NULL;
    o->bias = kind == BIAS ? &j->views[3] : NULL;
    o->sink = kind == SINK ? &j->views[3] : NULL;
    o->line_scale = kind == LINE_SCALE ? &j->views[3] : NULL;
    o->logsumexp = kind == LOGSUMEXP ? &j->views[3] : NULL;
    o->causal = kind == CAUSAL || kind == WINDOW;
    o->window = kind == WINDOW ? j->length / 2 + 1 : 0;
    o->softcap = kind == SOFTCAP ? CAP : 0;
    o->reproducible = kind == REPRODUCIBLE;
}

/* Element i of a line that starts at `start`: y going backward, and else the logit. */
static double value_at(const job *j, int64_t start, int64_t i) {
    const double x = input_at(&j->x, start + i * j->inner), scaled = j->options.scale * x;
    const int64_t line = start / j->length,
                  queries = j->options.causal ? j->w->shape[j->w->rank - 2] : 1;
    const int64_t own_key = line % queries + j->length - queries;
    switch (j->w->option) {
    case CAUSAL: return i > own_key ? -INFINITY : scaled;
    case WINDOW: return i > own_key || i <= own_key - j->options.window ? -INFINITY : scaled;
    case MASK: return byte_at(&j->overlay, (size_t)i) ? scaled : -INFINITY;
    case BIAS: return fmaf(ATTENTION_SCALE, (float)x, (float)input_at(&j->overlay, i));
    case SOFTCAP: return CAP * tanh(scaled / CAP);
    case LINE_SCALE: return x * input_at(&j->overlay, line);
    default: return scaled;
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
    const double sink = j->options.sink ? input_at(&j->overlay, line) : -INFINITY;
    double max = sink, sum = 0, magnitude = 0;
    for (int64_t i = 0; i < j->length && !backward; i++)
        max = fmax(max, value_at(j, start, i));
    for (int64_t i = 0; i < j->length; i++) {
        const double x = value_at(j, start, i);
        const double term =
            backward ? input_at(&j->dy, start + i * j->inner) * (logs ? 1 : x) : exp(x - max);
        sum += term;
        magnitude += fabs(term);
    }
    sum += j->options.sink ? exp(sink - max) : 0;
    for (int64_t sample = 0; sample < ELEMENTS_CHECKED; sample++) {
        const int64_t i = (j->length - 1) * sample / (ELEMENTS_CHECKED - 1),
                      at = start + i * j->inner;
        const double x = value_at(j, start, i), dy = backward ? input_at(&j->dy, at) : 0;
        const double exact = backward ? (logs ? dy - exp(x) * sum : x * (dy - sum))
                                      : (logs ? x - max - log(sum) : exp(x - max) / sum);
        const double units = backward
                                 ? (logs ? 16 * fabs(dy) + (16 + 4 * fabs(x)) * exp(x) * magnitude
                                         : 16 * fabs(x) * (fabs(dy) + magnitude))
                                 : (logs ? 16 * fmax(1, fabs(exact))
                                         : (16 + 4 * (max - x) + 16 * j->options.softcap) * exact);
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
    set_option(&j, count / j.length);

    softdot_plan plan = SOFTDOT_PLAN_INIT;
    must(call(&j, &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    run(&j);
    for (int64_t sample = 0; sample < LINES_CHECKED; sample++)
        check_line(&j, (count / j.length - 1) * sample / (LINES_CHECKED - 1));

    result r = {.kernel = plan.kernel, .workspace_bytes = plan.workspace_bytes};
    const contender softdot = {"softdot", run, &j};
    r.bytes = (double)(j.out.bytes + j.x.bytes + j.dy.bytes);
    if (w->option && !m->gpu)
        race(m, softdot, &(contender){"plain softmax", run_without_option, &j}, 1, &r);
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
