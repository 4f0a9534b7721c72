/* Chooses a softmax kernel and its sizes. The tables and limits were measured on an H100. */
#include "cuda/softmax/geometry.h"

#define KIB INT64_C(1024)
#define ANY INT64_MAX

/* A grid with fewer threads than this for each multiprocessor waits on latency, not on memory, and
 * gains by spreading the same data over more of them. */
#define BUSY_THREADS 256

static int64_t input_bytes(const sd_softmax_problem *p) {
    return p->lines.count * p->length * sd_softmax_bytes(p, SD_IN);
}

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
    {{{512, 8, 128}, {2 * KIB, 16, 128}, {16 * KIB, 16, 256}, {ANY, 32, 256}},
     {{256, 8, 128}, {512, 16, 128}, {4 * KIB, 32, 128}, {ANY, 32, 256}}},
    /* Backward, where a thread holds twice as much. */
    {{{1 * KIB, 8, 128}, {8 * KIB, 8, 256}, {ANY, 32, 128}},
     {{256, 8, 128}, {2 * KIB, 16, 128}, {ANY, 32, 128}}},
};

static sd_cuda_plan plan_rows(const sd_gpu *gpu, const sd_softmax_problem *p) {
    const int64_t row_bytes = p->length * sd_softmax_bytes(p, SD_IN);
    const row_choice *choice = row_choices[p->backward][!sd_rows_are_plain(p)];
    while (choice->up_to < row_bytes)
        choice++;
    sd_sizes sizes = {
        choice->registers, choice->threads,
        .skew = row_bytes > 16 * KIB && !sd_rows_start_on(p, 128) && !sd_rows_are_plain(p) ? 7 : 0};
    sd_cuda_plan plan = sd_rows_geometry(p, sizes);

    /* Larger blocks overlap their phases less well, but still beat reading twice. */
    while (plan.segments > gpu->max_cluster &&
           sizes.threads < sd_cuda_thread_limit(p->backward, sizes.registers)) {
        sizes.threads *= 2;
        plan = sd_rows_geometry(p, sizes);
    }
    if (plan.segments > gpu->max_cluster)
        return sd_rows_geometry(p, (sd_sizes){32, 256, .skew = sizes.skew, .rounds = 1});

    sizes.threads = (int)sd_max(sizes.threads, plan.scope == SD_SCOPE_WARP ? 0 : 256);
    while (leaves_gpu_idle(gpu, &plan) && sizes.registers > 8) {
        sizes.registers /= 2;
        const sd_cuda_plan finer = sd_rows_geometry(p, sizes);
        if (finer.segments > gpu->max_cluster)
            break;
        plan = finer;
    }
    return plan;
}

/* ---- Lines that run across memory ---- */

typedef struct column_kernel {
    sd_cuda_kernel kernel;
    int width;            /* lines of one thread */
    int words;            /* registers for one element of each */
    int fewest_registers; /* the sizes are this, 16 and, going forward, 32 */
    int tile_lines;       /* enough for whole cache lines */
} column_kernel;

static column_kernel column_kernel_for(const sd_softmax_problem *p) {
    const int bytes = sd_softmax_bytes(p, SD_IN), last = p->lines.rank - 1;
    column_kernel k = sd_lines_come_in_fours(p)
                          ? (column_kernel){SD_CUDA_COLUMNS, 4, bytes, 8, 128 / bytes}
                          : (column_kernel){SD_CUDA_STRIDED, 1, 1, 4, 64};
    /* A tile of a narrow tensor is its whole width, and so one run of memory. If lines are further
     * apart than their own elements, a warp does better along one of them. */
    if (sd_abs(p->step[SD_OUT]) < sd_abs(p->lines.stride[last][SD_OUT]))
        k.tile_lines = k.width;
    else if (p->lines.extent[last] <= 64)
        k.tile_lines = (int)p->lines.extent[last];
    return k;
}

static sd_cuda_plan plan_split_columns(const sd_gpu *gpu, const sd_softmax_problem *p,
                                       column_kernel k) {
    const int lines = p->lines.extent[p->lines.rank - 1] <= 64 || k.tile_lines == k.width
                          ? k.tile_lines
                          : 2 * k.tile_lines;
    const int64_t scratch_limit = sd_max(input_bytes(p) / 100, 4096 * KIB);
    sd_sizes sizes = {SD_SPLIT_REGISTERS, 512, lines, .rounds = 1};
    sd_cuda_plan plan = sd_columns_geometry(p, k.kernel, sizes);
    while (plan.segments > 1 &&
           (plan.workspace_bytes > scratch_limit ||
            (sizes.rounds < 4 && plan.blocks >= INT64_C(4) * gpu->multiprocessors))) {
        sizes.rounds *= 2;
        plan = sd_columns_geometry(p, k.kernel, sizes);
    }
    return plan;
}

static sd_cuda_plan plan_columns(const sd_gpu *gpu, const sd_softmax_problem *p) {
    const column_kernel k = column_kernel_for(p);
    const int most_registers = p->backward || p->length * k.words <= 128 ? 16 : 32;
    sd_sizes sizes = {p->length * k.words <= k.fewest_registers ? k.fewest_registers
                                                                : most_registers,
                      256, .lines = k.tile_lines};

    /* Short lines leave threads over, which take more lines. */
    const int64_t lanes = sd_ceil_div(p->length * k.words, sizes.registers);
    while (lanes * sizes.lines / k.width <= (lanes < SD_WARP / 2 ? 64 : 16))
        sizes.lines *= 2;
    sd_cuda_plan plan = sd_columns_geometry(p, k.kernel, sizes);

    /* Long ones get larger blocks, then narrower tiles. A single block is pushed further than a
     * cluster, which keeps the scratch of a split small. */
    for (int step = 0; plan.segments > gpu->max_cluster; step++) {
        if (step == 0 || (step == 2 && gpu->max_cluster == 1))
            sizes.threads *= 2;
        else if (step == 1)
            sizes.lines =
                sizes.lines > 16 ? (int)sd_round_up(sizes.lines / 2, k.width) : sizes.lines;
        else
            return plan_split_columns(gpu, p, k);
        plan = sd_columns_geometry(p, k.kernel, sizes);
    }

    /* Fewer registers, then narrower tiles, which split a sector only in the smallest tensors. */
    while (leaves_gpu_idle(gpu, &plan)) {
        if (sizes.registers == 32)
            sizes.registers = 16;
        else if (sizes.lines >= (input_bytes(p) > 1024 * KIB ? 64 / sd_softmax_bytes(p, SD_IN)
                                 : k.width == 4              ? 16
                                                             : 8))
            sizes.lines = (int)sd_round_up(sizes.lines / 2, k.width);
        else
            break;
        const sd_cuda_plan finer = sd_columns_geometry(p, k.kernel, sizes);
        if (finer.segments <= gpu->max_cluster)
            plan = finer;
    }
    return plan;
}

/* ---- Short lines of a dense tensor ---- */

static bool suits_flat(const sd_softmax_problem *p) {
    const int64_t inner = sd_dense_inner(p), bytes = p->length * sd_softmax_bytes(p, SD_IN);
    if (inner == 1)
        return !sd_rows_are_plain(p) && p->length <= (bytes == 2 * p->length ? 128 : 256);
    if (inner == 0 || bytes * inner > 10 * KIB || (inner >= 16 && sd_lines_come_in_fours(p)))
        return false;
    return p->length <= (inner < SD_WARP ? 128 : 8);
}

static sd_cuda_plan plan_flat(const sd_softmax_problem *p) {
    int lanes = sd_power_of_two_from(sd_ceil_div(p->length, 16));
    /* Shares of a multiple of 32 bytes would all start in the same few banks. */
    while (lanes < SD_WARP && p->length * sd_softmax_bytes(p, SD_IN) % (INT64_C(32) * lanes) == 0)
        lanes *= 2;
    return sd_flat_geometry(p, 128, lanes, 8 * KIB);
}

static sd_cuda_plan plan_f64(const sd_softmax_problem *p) {
    const bool many_columns = !sd_softmax_adjacent(p, p->step) && p->lines.count > 8192;
    return sd_f64_geometry(p, p->length < SD_WARP || many_columns ? 1
                              : p->length < 2048                  ? SD_WARP
                                                                  : 256);
}

void sd_cuda_plan_softmax(const sd_gpu *gpu, const sd_softmax_problem *p, sd_cuda_plan *plan) {
    if (sd_softmax_needs_f64(p))
        *plan = plan_f64(p);
    else if (suits_flat(p))
        *plan = plan_flat(p);
    else if (sd_softmax_adjacent(p, p->step))
        *plan = plan_rows(gpu, p);
    else
        *plan = plan_columns(gpu, p);
}
