/* Quantise and dequantise, over pieces of rows so that one long row uses every thread. */
#include <stdatomic.h>

#include "cpu/device.h"
#include "cpu/operand.h"

#define PIECE INT64_C(2048) /* elements */
#define GRAIN 32768

typedef struct piece {
    char *plain;
    sd_matrix q;
    int64_t row; /* 0 unless the scales are swizzled, which alone need it */
    int64_t k, count;
} piece;

/* What all pieces share. The loops lead to each row's elements. */
static piece any_piece(const sd_convert_problem *p) {
    piece at = {.q = p->q};
    at.q.row_stride = 0;
    return at;
}

static int64_t piece_count(const sd_convert_problem *p) {
    return p->rows.count * sd_ceil_div(p->k, PIECE);
}

SD_INLINE void find_piece(const sd_problem *problem, int64_t item, piece *at) {
    const sd_convert_problem *p = &problem->convert;
    const int64_t pieces = sd_ceil_div(p->k, PIECE), step = item / pieces;
    int64_t offset[SD_CONVERT_VIEWS];
    sd_loop_offsets(&p->rows, step, SD_CONVERT_VIEWS, offset);
    at->k = item % pieces * PIECE;
    at->count = sd_min(PIECE, p->k - at->k);
    at->plain = p->plain + offset[SD_PLAIN] + at->k * p->plain_stride;
    at->q.data = p->q.data + offset[SD_ELEMENTS];
    at->q.scales = p->q.scales ? p->q.scales + offset[SD_SCALES] : NULL;
    if (p->q.tensor_scale)
        at->q.tensor_scale = (float *)((char *)p->q.tensor_scale + offset[SD_TENSOR_SCALE]);
    at->row = offset[SD_ROW];
}

static void dequantize_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    const sd_convert_problem *p = &job->problem->convert;
    _Alignas(SD_CACHE_LINE) float values[PIECE];
    sd_patch_copy staging;
    piece at = any_piece(&job->problem->convert);
    for (int64_t item = begin; item < end; item++) {
        find_piece(job->problem, item, &at);
        sd_patch from;
        sd_open_patch(&from, &at.q, at.row, 1, at.k, at.count, &staging);
        job->kernels->decode_rows(&from, values, PIECE);
        job->kernels->store(p->plain_type, at.plain, p->plain_stride, values, at.count,
                            job->plan->stream);
    }
    job->kernels->fence();
}

static void run_dequantize(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, piece_count(&job->problem->convert), dequantize_task, job);
}

static void quantize_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    sd_patch_copy staging;
    piece at = any_piece(&job->problem->convert);
    for (int64_t item = begin; item < end; item++) {
        find_piece(job->problem, item, &at);
        const sd_patch to = sd_patch_of(&at.q, at.row, 1, at.k, at.count);
        if (!at.q.swizzled) {
            job->kernels->quantize(&job->problem->convert, at.plain, &to);
            continue;
        }
        sd_patch staged = to;
        sd_stage_output(&staged, &staging);
        job->kernels->quantize(&job->problem->convert, at.plain, &staged);
        sd_write_swizzled(&to, at.row == job->problem->convert.matrix_rows - 1, &staging);
    }
}

/* ---- Tensor scales. Each holds the bits of the largest magnitude so far, until all are in. ----
 */

static float *measured_at(const sd_convert_problem *p, int64_t index) {
    int64_t offset;
    sd_loop_offsets(p->measured, index, 1, &offset);
    return (float *)((char *)p->q.tensor_scale + offset);
}

static void measure_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    piece at = any_piece(&job->problem->convert);
    for (int64_t item = begin; item < end; item++) {
        find_piece(job->problem, item, &at);
        const uint32_t amax = job->kernels->finite_amax(&job->problem->convert, at.plain, at.count);
        _Atomic uint32_t *shared = (_Atomic uint32_t *)at.q.tensor_scale;
        for (uint32_t seen = atomic_load(shared); seen < amax;)
            if (atomic_compare_exchange_weak(shared, &seen, amax))
                break;
    }
}

/* A task, so that the caller's rounding mode has no say. */
static void tensor_scale_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    for (int64_t i = begin; i < end; i++) {
        float *scale = measured_at(argument, i);
        *scale = sd_nvfp4_tensor_scale(*scale);
    }
}

static void run_quantize(const sd_cpu_job *job) {
    const sd_convert_problem *p = &job->problem->convert;
    const int64_t pieces = piece_count(p);
    if (p->measured) {
        for (int64_t i = 0; i < p->measured->count; i++)
            *measured_at(p, i) = 0;
        sd_parallel(job->plan->threads, pieces, measure_task, job);
        sd_parallel(1, p->measured->count, tensor_scale_task, p);
    }
    sd_parallel(job->plan->threads, pieces, quantize_task, job);
}

void sd_cpu_plan_convert(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_convert_problem *p = &problem->convert;
    plan->kernel = problem->operation == SD_QUANTIZE ? "quantize" : "dequantize";
    plan->run = problem->operation == SD_QUANTIZE ? run_quantize : run_dequantize;
    plan->stream =
        p->rows.count * p->k * (sd_unit_bytes(p->plain_type) + 1) > cpu->topology->cache_bytes;
    plan->threads = sd_threads_for(cpu, (double)(p->rows.count * p->k), GRAIN);
}
