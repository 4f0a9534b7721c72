/* The loop nest of softmax in double precision. */
#include "backends/softmax/f64.h"

#include "cpu/softmax/tile.h"

static void lines_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_problem *problem = argument;
    for (sd_line l = {&problem->softmax, sd_options_of(problem), begin}; l.index < end; l.index++) {
        const sd_f64_part all = sd_f64_part_of(l, 0, 1, l.p->length);
        sd_totals own = {0, 0};
        if (l.o->stage != SD_READS_STATS) {
            own.max = sd_f64_max(&all);
            own.sum = sd_f64_sum(&all, own.max);
        }
        const double dscale = sd_f64_finish(&all, own);
        if (sd_has(l.o, SD_DSCALE))
            sd_put_line_value(&l, SD_DSCALE, dscale);
    }
}

static void run(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, job->problem->softmax.lines.count, lines_task, job->problem);
}

void sd_cpu_plan_f64(sd_cpu_plan *plan) {
    plan->kernel = "softmax_f64";
    plan->run = run;
}
