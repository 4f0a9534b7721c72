/* The loop nest of softmax in double precision. Bundles of f64 lines go through vector kernels. The
 * scalar definition takes every other call, and any line that is near the ends of the range. */
#include "backends/softmax/f64.h"

#include "cpu/softmax/tile.h"

#define BUNDLE_ELEMENTS 512 /* of rows, so that the passes find them in L1 */
#define SHORTEST_ROW 12 /* below this, gathering across rows is faster than half-empty vectors */

static void run_line(sd_line l) {
    const sd_f64_part all = sd_f64_part_of(l, 0, 1, l.p->length);
    sd_totals own = {0, 0};
    if (l.o->stage != SD_READS_STATS) {
        own.max = sd_f64_max(&all);
        own.sum = sd_f64_sum(&all, own.max);
    }
    if (sd_has_moments(l.p, l.o))
        sd_statistics_of(&l)->moments = sd_f64_moments(&all, own.max);
    const double dscale = sd_f64_finish(&all, own);
    if (sd_has(l.o, SD_DSCALE))
        sd_put_line_value(&l, SD_DSCALE, dscale);
}

static void lines_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_problem *problem = argument;
    for (int64_t index = begin; index < end; index++)
        run_line((sd_line){&problem->softmax, sd_options_of(problem), index});
}

static void run_lines(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, job->problem->softmax.lines.count, lines_task, job->problem);
}

/* ---- Bundles ---- */

static void read_from_output(sd_bundle *b) {
    for (int v = SD_IN; v <= SD_GRAD; v++)
        b->data[v] = b->data[SD_OUT], b->step[v] = b->step[SD_OUT],
        b->line_stride[v] = b->line_stride[SD_OUT];
}

/* The logits step leaves its values in the output, where the kernels then read them. */
static void write_logits(sd_line first, sd_bundle *b) {
    const int64_t run = b->along ? b->length : 64; /* so that neighbours find their cache lines */
    for (int64_t start = 0; start < b->length; start += run)
        for (sd_line l = first; l.index < first.index + b->lines; l.index++) {
            const sd_f64_part part = sd_f64_part_of(l, start, 1, sd_min(start + run, b->length));
            for (int64_t i = start; i < part.end; i++)
                sd_f64_put(&part, i, sd_f64_value(&part, i));
        }
    read_from_output(b);
}

/* A strided input is gathered once in the same way, if the output's vectors are contiguous. */
static void gather(sd_bundle *b) {
    const int64_t *within = b->along ? b->step : b->line_stride,
                  *between = b->along ? b->line_stride : b->step;
    const int64_t count = b->along ? b->length : b->lines, runs = b->along ? b->lines : b->length;
    const int64_t stride = within[SD_IN];
    if (stride == sizeof(double) || within[SD_OUT] != sizeof(double))
        return;
    for (int64_t run = 0; run < runs; run++) {
        double *to = (double *)(b->data[SD_OUT] + run * between[SD_OUT]);
        const char *from = b->data[SD_IN] + run * between[SD_IN];
        for (int64_t i = 0; i < count; i++)
            to[i] = *(const double *)(from + i * stride);
    }
    read_from_output(b);
}

static void run_forward(const sd_cpu_kernels *kernels, sd_line l, sd_bundle *b) {
    if (sd_is_overlaid(l.p, l.o))
        write_logits(l, b);
    else
        gather(b);
    b->scale = sd_scaling_of(l.p, l.o, l.p->scale).late;
    kernels->bundle_sum(l.p->finish, b);
    const bool differ = sd_lines_differ(l.o);
    for (int64_t i = 0; i < b->lines; i++, l.index++) {
        const sd_norm n = differ ? sd_close_line(&l, (sd_totals){b->max[i], b->last[i]}, true, true)
                                 : (sd_norm){b->last[i], 1, 0};
        b->last[i] = sd_is_log(l.p) ? 0 - n.lift - log(n.sum) : n.share / n.sum;
    }
    if (sd_writes_elements(l.p, l.o))
        kernels->bundle_write(l.p->finish, b);
}

static bool is_in_range(double sum) {
    return fabs(sum) < 0x1p900;
}

static void run_backward(const sd_cpu_kernels *kernels, sd_line l, sd_bundle *b) {
    kernels->bundle_sum(l.p->finish, b);
    const int64_t lines = b->lines;
    bool all_in_range = true;
    for (int64_t i = 0; i < lines; i++)
        all_in_range &= is_in_range(b->last[i]);
    if (all_in_range) {
        kernels->bundle_write(l.p->finish, b);
        return;
    }
    /* One line at a time, so that none takes its bits from its neighbours in the bundle. */
    b->lines = 1;
    for (int64_t i = 0; i < lines; i++, l.index++) {
        for (int v = 0; i > 0 && v < SD_SOFTMAX_VIEWS; v++)
            b->data[v] += b->line_stride[v];
        b->last[0] = b->last[i];
        if (is_in_range(b->last[0]))
            kernels->bundle_write(l.p->finish, b);
        else
            run_line(l);
    }
}

/* A bundle's lines are neighbours in the last loop. */
static void bundles_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    const sd_softmax_problem *p = &job->problem->softmax;
    const int last = p->lines.rank - 1;
    const int64_t width = job->plan->softmax.lines, extent = p->lines.extent[last],
                  bundles = sd_ceil_div(extent, width);
    sd_bundle b;
    memset(b.max, 0, (size_t)sd_round_up(width, SD_WIDEST_VECTOR) * sizeof *b.max);
    memset(b.last, 0, (size_t)sd_round_up(width, SD_WIDEST_VECTOR) * sizeof *b.last);
    b.length = p->length, b.along = job->plan->softmax.along, b.scale = p->scale;
    b.stream = job->plan->stream && !job->problem->options;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item % bundles * width;
        const sd_line l = {p, sd_options_of(job->problem), item / bundles * extent + first};
        int64_t offset[SD_SOFTMAX_VIEWS];
        sd_loop_offsets(&p->lines, l.index, SD_SOFTMAX_VIEWS, offset);
        for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
            b.data[v] = p->data[v] + offset[v], b.step[v] = p->step[v],
            b.line_stride[v] = p->lines.stride[last][v];
        b.lines = sd_min(width, extent - first);
        (sd_is_backward(p) ? run_backward : run_forward)(job->kernels, l, &b);
    }
    job->kernels->fence();
}

static void run_bundles(const sd_cpu_job *job) {
    const sd_loops *lines = &job->problem->softmax.lines;
    const int64_t extent = lines->extent[lines->rank - 1];
    sd_parallel(job->plan->threads,
                lines->count / extent * sd_ceil_div(extent, job->plan->softmax.lines), bundles_task,
                job);
}

static bool suits_bundles(const sd_problem *problem) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = sd_options_of(problem);
    if (p->in_type != SOFTDOT_F64 || p->length == 0 || sd_is_extreme(p->scale) ||
        sd_is_extreme(o->cap) || sd_needs_distances(p))
        return false;
    if (sd_is_gradient(p))
        return sd_is_backward(p) && !problem->options && o->stage == SD_WHOLE_LINES &&
               !sd_scale_magnifies_underflow(p);
    return o->stage == SD_WHOLE_LINES && !sd_has(o, SD_LINE_SCALE) &&
           (sd_writes_elements(p, o) || !sd_is_overlaid(p, o));
}

void sd_cpu_plan_f64(const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const bool bundles = suits_bundles(problem);
    plan->kernel = bundles ? "softmax_f64" : "softmax_f64_scalar";
    plan->run = bundles ? run_bundles : run_lines;
    if (!bundles)
        return;
    const int last = p->lines.rank - 1;
    const int64_t extent = p->lines.extent[last];
    const int64_t *apart = p->lines.stride[last];
    const bool across_is_nearer = sd_abs(apart[SD_IN]) + sd_abs(apart[SD_OUT]) <
                                  sd_abs(p->step[SD_IN]) + sd_abs(p->step[SD_OUT]);
    bool interleaved = extent > 1 && sd_softmax_adjacent(p, apart); /* so the kernels fold them */
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        interleaved &= p->step[v] == extent * apart[v];
    plan->softmax.along =
        (extent < 4 && !interleaved) || (p->length >= SHORTEST_ROW && !across_is_nearer);
    /* Columns are taken in wide runs of memory, but leave a bundle for each thread. */
    const int64_t share = sd_round_up(sd_ceil_div(p->lines.count, plan->threads), 8);
    const int64_t most =
        across_is_nearer && !plan->softmax.along ? share : BUNDLE_ELEMENTS / p->length;
    plan->softmax.lines = sd_max(sd_min(sd_min(most, extent), SD_BUNDLE_LINES), 1);
    if (!plan->softmax.along && plan->softmax.lines < extent)
        plan->softmax.lines = extent < SD_FEW_LINES ? extent : plan->softmax.lines / 8 * 8;
}
