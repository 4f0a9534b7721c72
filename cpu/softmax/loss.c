/* Runs the steps that a loss takes once for each row. */
#include "backends/loss/rows.h"
#include "cpu/device.h"

#define GRAIN 256 /* rows and targets */

static void items_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_problem *problem = argument;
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
