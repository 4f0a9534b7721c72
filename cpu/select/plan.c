/* Sampling and top-k: each thread takes whole rows. */
#include "backends/select/row.h"
#include "cpu/device.h"

#define GRAIN 16384 /* elements */

static void rows_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    const sd_problem *problem = job->problem;
    for (sd_line l = {&problem->softmax, problem->options, begin}; l.index < end; l.index++) {
        const sd_select_row row = sd_select_row_of(l, problem->select);
        (problem->operation == SD_SAMPLE ? job->kernels->sample : job->kernels->top_k)(
            &row, sd_thread_scratch(job, thread));
    }
}

static void run_rows(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, job->problem->softmax.lines.count, rows_task, job);
}

void sd_cpu_plan_select(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    plan->kernel = problem->operation == SD_SAMPLE ? "sample" : "top_k";
    plan->run = run_rows;
    plan->thread_bytes =
        sd_round_up(p->length / SD_SELECT_BLOCK + 1, SD_WIDEST_VECTOR) * SD_SELECT_BLOCK_BYTES;
    const int threads =
        sd_threads_for(cpu, (double)p->lines.count * (double)(p->length + 256), GRAIN);
    plan->threads =
        (int)sd_min(sd_min(threads, p->lines.count), SD_CPU_WORKSPACE / plan->thread_bytes);
}
