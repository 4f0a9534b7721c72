/* Softmax in double precision, one element at a time: for F64, extreme scales and empty slices. */
#include "cpu/softmax/slices.h"
#include "cpu/softmax/softmax.h"

typedef struct line {
    const sd_softmax_problem *p;
    const sd_softmax_extras *e;
    double scale; /* that remains for the exp */
    char *at[SD_SOFTMAX_VIEWS];
    int64_t extra[SD_EXTRA_VIEWS];
} line;

static double load(softdot_dtype dtype, const void *from) {
    return dtype == SOFTDOT_F64 ? *(const double *)from : sd_load(dtype, from, 0);
}

static double get(const line *l, int view, int64_t i) {
    return load(l->p->in_type, l->at[view] + i * l->p->step[view]);
}

static void put(const line *l, int64_t i, double value) {
    void *to = l->at[SD_OUT] + i * l->p->step[SD_OUT];
    if (l->p->out_type == SOFTDOT_F64)
        *(double *)to = value;
    else
        sd_store(l->p->out_type, to, 0, (float)value);
}

static const char *extra_at(const line *l, int view, int64_t i) {
    return l->e->data[view] + l->extra[view] + i * l->e->step[view];
}

static bool is_masked(const line *l, int64_t i) {
    return (l->e->causal && i >= l->e->first_kept + l->extra[SD_KEPT]) ||
           (l->e->data[SD_MASK] && !*extra_at(l, SD_MASK, i));
}

static double logit(const line *l, int64_t i) {
    if (is_masked(l, i))
        return -INFINITY;
    if (!l->e->data[SD_BIAS])
        return get(l, SD_IN, i);
    const double z =
        fma(l->p->scale, get(l, SD_IN, i), load(l->e->bias_type, extra_at(l, SD_BIAS, i)));
    return l->p->in_type == SOFTDOT_F64 ? z : (float)z;
}

static double distance(const line *l, int64_t i, double max) {
    const double z = logit(l, i);
    return z == -INFINITY ? z : sd_softmax_distance(z, max, l->scale);
}

static sd_totals measure(const line *l) {
    const sd_softmax_problem *p = l->p;
    double max = -INFINITY;
    /* Not fmax, on whose reduction GCC 12 for AArch64 crashes. */
    for (int64_t i = 0; i < p->length && !p->backward; i++) {
        const double z = logit(l, i);
        max = z > max ? z : max;
    }
    sd_kahan sum = {0, 0};
    for (int64_t i = 0; i < p->length; i++)
        sd_kahan_add(&sum, p->backward ? get(l, SD_GRAD, i) * (p->log ? 1 : get(l, SD_IN, i))
                                       : exp(distance(l, i, max)));
    return (sd_totals){max, sum.total};
}

static void forward(const line *l, sd_totals whole) {
    const double sum = whole.sum == 0 && l->e->zero_empty ? 1 : whole.sum, log_sum = log(sum);
    for (int64_t i = 0; i < l->p->length; i++) {
        const double d = distance(l, i, whole.max);
        put(l, i, l->p->log ? d - log_sum : exp(d) / sum);
    }
}

static void backward(const line *l, sd_totals whole) {
    const sd_softmax_problem *p = l->p;
    for (int64_t i = 0; i < p->length; i++) {
        const double y = get(l, SD_IN, i), dy = get(l, SD_GRAD, i);
        const double dx = p->scale * (p->log ? dy - exp(y) * whole.sum : y * (dy - whole.sum));
        put(l, i, is_masked(l, i) ? 0 : dx);
    }
}

static void lines_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_problem *problem = argument;
    line l = {&problem->softmax, sd_extras_of(problem), sd_remaining_scale(problem), {NULL}, {0}};
    for (int64_t index = begin; index < end; index++) {
        if (l.p->length > 0)
            sd_line_at(l.p, index, l.at);
        sd_extra_offsets(l.e, index, l.extra);
        const sd_totals whole =
            l.e->stage == SD_FINISH ? sd_read_stats(problem, l.extra) : measure(&l);
        if (l.e->stage == SD_MEASURE)
            sd_write_stats(problem, l.extra, whole);
        else
            (l.p->backward ? backward : forward)(&l, whole);
    }
}

static void run(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, job->problem->softmax.lines.count, lines_task, job->problem);
}

void sd_cpu_plan_f64(sd_cpu_plan *plan) {
    plan->kernel = "softmax_f64";
    plan->run = run;
}
