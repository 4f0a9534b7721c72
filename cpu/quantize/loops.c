/* Quantise and dequantise, over pieces of rows so that one long row uses every thread. */
#include "cpu/device.h"

#define PIECE INT64_C(2048) /* elements */
#define GRAIN 32768

static void dequantize(const sd_cpu_job *job, const sd_convert_problem *p, const int64_t *offset,
                       int64_t k, int64_t count) {
    _Alignas(SD_CACHE_LINE) float values[PIECE];
    const sd_matrix row = sd_matrix_at(&p->q, offset[SD_ELEMENTS], offset[SD_SCALES]);
    job->kernels->decode_rows(&(sd_window){&row, 0, 1, k, count}, values, PIECE);
    job->kernels->store(p->plain_type, p->plain + offset[SD_PLAIN] + k * p->plain_stride,
                        p->plain_stride, values, count, job->plan.stream);
}

static void pieces_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    const sd_convert_problem *p = &job->problem->convert;
    const int64_t pieces = sd_ceil_div(p->k, PIECE);
    for (int64_t item = begin; item < end; item++) {
        int64_t offset[SD_CONVERT_VIEWS];
        sd_loop_offsets(&p->rows, item / pieces, SD_CONVERT_VIEWS, offset);
        const int64_t k = item % pieces * PIECE, count = sd_min(PIECE, p->k - k);
        if (job->problem->operation == SD_QUANTIZE)
            job->kernels->quantize(p, offset, k, count);
        else
            dequantize(job, p, offset, k, count);
    }
    job->kernels->fence();
}

static void run(const sd_cpu_job *job) {
    const sd_convert_problem *p = &job->problem->convert;
    sd_parallel(job->plan.threads, p->rows.count * sd_ceil_div(p->k, PIECE), pieces_task, job);
}

void sd_cpu_plan_convert(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_convert_problem *p = &problem->convert;
    plan->kernel = problem->operation == SD_QUANTIZE ? "quantize" : "dequantize";
    plan->run = run;
    plan->stream =
        p->rows.count * p->k * (sd_unit_bytes(p->plain_type) + 1) > cpu->topology->cache_bytes;
    plan->threads = sd_threads_for(cpu, (double)(p->rows.count * p->k), GRAIN);
}
