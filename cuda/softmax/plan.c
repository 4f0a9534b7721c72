/* Chooses a softmax kernel and its sizes. The tables and limits were measured on an H100. */
#include "cuda/softmax/geometry.h"

#define ANY INT64_MAX

/* A grid with fewer threads than this for each multiprocessor waits on latency, not on memory, and
 * gains by spreading the same data over more of them. */
#define BUSY_THREADS 256

static bool leaves_gpu_idle(const sd_gpu *gpu, const sd_cuda_plan *plan) {
    return plan->blocks * plan->threads < (int64_t)gpu->multiprocessors * BUSY_THREADS;
}

/* ---- Contiguous lines ---- */

/* The first entry that covers the bytes of one input row applies. */
typedef struct row_choice {
    int64_t up_to;
    int registers, threads;
} row_choice;

static const row_choice row_choices[2][2][4] = {
    /* Forward: plain rows, then ragged ones, whose longer prologue wants more work a thread. */
    {{{2 * SD_KIB, 8, 64}, {16 * SD_KIB, 16, 256}, {ANY, 32, 256}},
     {{256, 8, 128}, {512, 16, 128}, {4 * SD_KIB, 32, 128}, {ANY, 32, 256}}},
    /* Backward, where a thread holds twice as much. */
    {{{512, 8, 64}, {1 * SD_KIB, 16, 64}, {128 * SD_KIB, 8, 256}, {ANY, 32, 128}},
     {{256, 8, 128}, {2 * SD_KIB, 16, 128}, {ANY, 32, 128}}},
};

static sd_cuda_plan plan_rows(const sd_gpu *gpu, const sd_softmax_problem *p) {
    const int64_t row_bytes = p->length * sd_softmax_bytes(p, SD_IN);
    const bool ragged = !sd_rows_are_plain(p);
    const row_choice *choice = row_choices[p->backward][ragged];
    while (choice->up_to < row_bytes)
        choice++;
    sd_sizes sizes = {choice->registers, choice->threads,
                      .skew =
                          ragged && row_bytes > 16 * SD_KIB && !sd_rows_start_on(p, 128) ? 7 : 0};
    /* Packs of a wider output hold half as much input, and twice the addresses would spill. */
    const bool widens = p->out_type != p->in_type;
    if (widens && row_bytes <= 64 * SD_KIB && (p->backward || (ragged && sizes.registers == 32)))
        sizes = (sd_sizes){p->backward ? 8 : 16, 256, .skew = sizes.skew};
    sd_cuda_plan plan = sd_rows_geometry(p, sizes);

    /* Larger blocks overlap their phases less well, but still beat reading twice. */
    while (plan.segments > gpu->max_cluster &&
           sizes.threads < SD_THREAD_LIMIT(p->backward, sizes.registers)) {
        sizes.threads *= 2;
        plan = sd_rows_geometry(p, sizes);
    }
    if (plan.segments > gpu->max_cluster)
        return sd_rows_geometry(p, (sd_sizes){32, 256, .skew = sizes.skew, .rounds = 1});

    /* A row within a warp needs no barrier, which outweighs having more threads. */
    sizes.threads = plan.scope == SD_SCOPE_WARP ? sizes.threads : 512;
    while (leaves_gpu_idle(gpu, &plan) && sizes.registers > 8) {
        sizes.registers /= 2;
        const sd_cuda_plan finer = sd_rows_geometry(p, sizes);
        if (finer.segments > gpu->max_cluster ||
            (plan.scope == SD_SCOPE_WARP && finer.scope != SD_SCOPE_WARP))
            break;
        plan = finer;
    }
    return plan;
}

/* ---- Short lines of a dense tensor ---- */

static bool suits_flat(const sd_softmax_problem *p) {
    const int64_t inner = sd_dense_inner(p), bytes = sd_softmax_bytes(p, SD_IN);
    const bool widens = p->out_type != p->in_type;
    if (inner == 1)
        return sd_rows_are_plain(p) ? widens && p->length <= 16
                                    : p->length <= (bytes == 4              ? 256
                                                    : p->backward || widens ? 128
                                                                            : 224);
    /* All views of a slab are in shared memory together. */
    const int64_t shared =
        inner * p->length * (bytes * (1 + p->backward) + sd_softmax_bytes(p, SD_OUT));
    if (inner == 0 || p->length > INT64_C(16) * SD_WARP)
        return false;
    if (sd_lines_come_in_fours(p))
        return inner < 16 && shared <= 20 * SD_KIB;
    return shared <= (p->lines.count > 64 * inner ? 64 : 20) * SD_KIB;
}

static sd_cuda_plan plan_flat(const sd_softmax_problem *p) {
    const int64_t bytes = p->length * sd_softmax_bytes(p, SD_IN), inner = sd_dense_inner(p);
    int lanes = sd_power_of_two_from(sd_ceil_div(p->length, 16));
    /* Shares of a multiple of 32 bytes would all start in the same few banks. */
    while (lanes < SD_WARP && bytes % (INT64_C(32) * lanes) == 0)
        lanes *= 2;
    const bool long_halves = inner == 1 && p->length > 128 && bytes == 2 * p->length;
    return sd_flat_geometry(p,
                            bytes * inner > 8 * SD_KIB ? 256
                            : long_halves              ? 64
                                                       : 128,
                            lanes, 8 * SD_KIB);
}

static sd_cuda_plan plan_f64(const sd_softmax_problem *p) {
    const bool many_columns = !sd_softmax_adjacent(p, p->step) && p->lines.count > 8192;
    return sd_f64_geometry(p, p->length < SD_WARP || many_columns ? 1
                              : p->length < 2048                  ? SD_WARP
                                                                  : 256);
}

void sd_cuda_plan_softmax(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    if (sd_softmax_needs_f64(p) || p->length == 0)
        *plan = plan_f64(p);
    else if (problem->extras)
        *plan = sd_plan_extras(gpu, p, problem->extras);
    else if (suits_flat(p))
        *plan = plan_flat(p);
    else if (sd_softmax_adjacent(p, p->step))
        *plan = plan_rows(gpu, p);
    else
        *plan = sd_plan_columns(gpu, p);
}
