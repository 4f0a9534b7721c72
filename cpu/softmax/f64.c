/* The loop nest of softmax in double precision. */
#include "backends/f64_line.h"
#include "cpu/softmax/softmax.h"

static void lines_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_problem *problem = argument;
    sd_f64_line l = {&problem->softmax, sd_extras_of(problem), .step = 1,
                     .end = problem->softmax.length};
    for (int64_t index = begin; index < end; index++) {
        sd_f64_locate(&l, index);
        sd_totals own = {0, 0};
        if (l.e->stage != SD_FINISH) {
            own.max = sd_f64_max(&l);
            own.sum = sd_f64_sum(&l, own.max);
        }
        sd_f64_finish(&l, own);
    }
}

static void run(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, job->problem->softmax.lines.count, lines_task, job->problem);
}

void sd_cpu_plan_f64(sd_cpu_plan *plan) {
    plan->kernel = "softmax_f64";
    plan->run = run;
}
