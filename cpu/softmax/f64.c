/* Softmax in double precision, one element at a time: for F64, and for extreme scales. */
#include "cpu/softmax/softmax.h"

typedef struct line {
    const sd_softmax_problem *p;
    char *at[SD_SOFTMAX_VIEWS];
} line;

static double get(const line *l, int view, int64_t i) {
    const void *from = l->at[view] + i * l->p->step[view];
    return l->p->in_type == SOFTDOT_F64 ? *(const double *)from : sd_load(l->p->in_type, from, 0);
}

static void put(const line *l, int64_t i, double value) {
    void *to = l->at[SD_OUT] + i * l->p->step[SD_OUT];
    if (l->p->out_type == SOFTDOT_F64)
        *(double *)to = value;
    else
        sd_store(l->p->out_type, to, 0, (float)value);
}

typedef struct kahan {
    double total, excess;
} kahan;

static void add(kahan *sum, double term) {
    const double corrected = term - sum->excess, total = sum->total + corrected;
    *sum = (kahan){total, (total - sum->total) - corrected};
}

static void forward(const line *l) {
    const sd_softmax_problem *p = l->p;
    double max = -INFINITY;
    /* Not fmax, on whose reduction GCC 12 for AArch64 crashes. */
    for (int64_t i = 0; i < p->length; i++) {
        const double x = get(l, SD_IN, i);
        max = x > max ? x : max;
    }
    kahan sum = {0, 0};
    for (int64_t i = 0; i < p->length; i++)
        add(&sum, exp(sd_softmax_distance(get(l, SD_IN, i), max, p->scale)));
    const double log_sum = log(sum.total);
    for (int64_t i = 0; i < p->length; i++) {
        const double d = sd_softmax_distance(get(l, SD_IN, i), max, p->scale);
        put(l, i, p->log ? d - log_sum : exp(d) / sum.total);
    }
}

static void backward(const line *l) {
    const sd_softmax_problem *p = l->p;
    kahan sum = {0, 0};
    for (int64_t i = 0; i < p->length; i++)
        add(&sum, get(l, SD_GRAD, i) * (p->log ? 1 : get(l, SD_IN, i)));
    for (int64_t i = 0; i < p->length; i++) {
        const double y = get(l, SD_IN, i), dy = get(l, SD_GRAD, i);
        put(l, i, p->scale * (p->log ? dy - exp(y) * sum.total : y * (dy - sum.total)));
    }
}

static void lines_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    line l = {argument, {NULL}};
    for (int64_t index = begin; index < end; index++) {
        sd_line_at(l.p, index, l.at);
        (l.p->backward ? backward : forward)(&l);
    }
}

static void run(const sd_cpu_job *job) {
    const sd_softmax_problem *p = &job->problem->softmax;
    sd_parallel(job->plan.threads, p->lines.count, lines_task, p);
}

void sd_cpu_plan_f64(sd_cpu_plan *plan) {
    plan->kernel = "softmax_f64";
    plan->run = run;
}
