/* Runs the steps that a loss takes once for each row. */
#include "backends/loss/rows.h"
#include "cpu/device.h"

#define GRAIN 256 /* rows and targets */

static bool is_usual(const sd_problem *problem) {
    const sd_softmax_options *o = problem->options;
    return problem->softmax.lines.rank == 1 && problem->loss->targets == 1 && !o->present &&
           o->cap == 0 && !o->causal;
}

/* With few classes these steps take longer than the softmax. No result can alias these copies, so
 * the compiler reads them once for all rows, and leaves out what is_usual excludes. */
static void run_usual(const sd_problem *problem, int64_t begin, int64_t end) {
    const sd_softmax_options none = {.cap = 0};
    sd_softmax_problem p = problem->softmax;
    sd_loss loss = *problem->loss;
    p.lines.rank = 1, loss.targets = 1;
    for (int64_t item = begin; item < end; item++)
        sd_run_loss_item((sd_line){&p, &none, item}, &loss);
}

static void items_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_problem *problem = argument;
    if (is_usual(problem)) {
        run_usual(problem, begin, end);
        return;
    }
    for (int64_t item = begin; item < end; item++)
        sd_run_loss_item((sd_line){&problem->softmax, problem->options, item}, problem->loss);
}

static void run_items(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, sd_loss_items(&job->problem->softmax, job->problem->loss),
                items_task, job->problem);
}

void sd_cpu_plan_loss(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const double rows = (double)problem->softmax.lines.count;
    plan->kernel = "loss_rows";
    plan->run = run_items;
    plan->threads = sd_threads_for(cpu, rows * (double)(problem->loss->targets + 1), GRAIN);
}
