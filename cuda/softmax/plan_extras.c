/* Chooses the sizes of a softmax with extras. */
#include "backends/exp_log.h"
#include "cuda/softmax/geometry.h"

#define BUSY_THREADS 256 /* a multiprocessor; see plan.c */
#define SLOT_BYTES 8     /* of a partial */

/* A cluster adds a reproducible sum in 64 bits. */
#define LONGEST_REPRODUCIBLE_CLUSTER (INT64_C(1) << 18)

/* As few segments, and then as few threads up to `threads`, as hold a line. */
static sd_cuda_plan geometry(const sd_softmax_problem *p, sd_cuda_kernel kernel, int values,
                             int inner, int threads) {
    sd_cuda_plan plan = {.kernel = kernel, .values = values, .inner = inner, .lines = inner};
    const int width = kernel == SD_CUDA_EXTRAS_PACKED ? 16 / sd_softmax_bytes(p, SD_OUT) : 1;
    const int64_t holders = sd_max(sd_ceil_div(p->length / width * width, values), 1);
    plan.segments = sd_ceil_div(holders, threads / inner);
    const int64_t lanes = sd_ceil_div(holders, plan.segments);
    if (lanes * inner <= SD_WARP) {
        /* Each element of an edge needs a lane. */
        plan.lanes =
            sd_power_of_two_from(sd_max(lanes, width > 1 && sd_rows_have_edges(p) ? width - 1 : 1));
        plan.threads = 128;
        plan.lines = plan.threads / plan.lanes;
    } else {
        plan.threads = (int)sd_round_up(lanes * inner, SD_WARP);
        plan.lanes = plan.threads / inner;
        plan.scope = plan.segments > 1 ? SD_SCOPE_CLUSTER : SD_SCOPE_BLOCK;
        plan.shared_bytes =
            2 * SLOT_BYTES * inner * (plan.threads / SD_WARP + (int)sd_min(plan.segments, 16));
    }
    plan.blocks = sd_ceil_div(p->lines.count, plan.lines) * plan.segments;
    return plan;
}

static sd_cuda_plan as_split(const sd_softmax_problem *p, const sd_softmax_extras *e,
                             sd_cuda_plan plan) {
    const int64_t slots = (e->stage == SD_FINISH ? 0 : plan.segments) + (e->stage != SD_MEASURE) +
                          (e->reproducible ? SD_LIMBS : 0);
    plan.scope = SD_SCOPE_SPLIT;
    plan.workspace_bytes = p->lines.count * slots * SLOT_BYTES;
    return plan;
}

sd_cuda_plan sd_plan_extras(const sd_gpu *gpu, const sd_softmax_problem *p,
                            const sd_softmax_extras *e) {
    const bool across = p->lines.count > 1 && sd_abs(p->lines.stride[p->lines.rank - 1][SD_OUT]) <
                                                  sd_abs(p->step[SD_OUT]);
    const bool packed =
        !across && sd_rows_share_packs(p) && (p->length >= 64 || !sd_rows_have_edges(p));
    const sd_cuda_kernel kernel = packed ? SD_CUDA_EXTRAS_PACKED : SD_CUDA_EXTRAS_SINGLE;
    int inner = across ? sd_power_of_two_from(sd_min(sd_slab_lines(p), SD_WARP)) : 1;
    /* Short lines get more lanes, whose stores then fill sectors. */
    const int64_t short_length = across ? SD_FEW_VALUES : packed ? 32 : 128;
    int values = p->length <= short_length ? SD_FEW_VALUES : SD_MANY_VALUES(p->backward);
    /* Small blocks overlap their phases better, which pays for a cluster of more than two. */
    int threads = across || p->length <= INT64_C(512) * values ? 256 : 128;
    sd_cuda_plan plan = geometry(p, kernel, values, inner, threads);

    /* A segment of a line has at least 2 KiB, which keeps the partials few. */
    const int bytes = sd_softmax_bytes(p, SD_IN);
    const sd_cuda_plan split = geometry(p, kernel, values, (int)sd_min(inner, INT64_C(8) * bytes),
                                        !across       ? 256
                                        : p->backward ? 1024
                                                      : 512);
    if (e->stage != SD_WHOLE)
        return as_split(p, e, split);
    /* Larger blocks and narrower tiles are slower, but still beat reading again. */
    const int most_segments =
        e->reproducible && p->length > LONGEST_REPRODUCIBLE_CLUSTER ? 1 : gpu->max_cluster;
    while (plan.segments > most_segments) {
        if (threads >= 512 && inner * bytes > (e->reproducible || gpu->max_cluster == 1 ? 16 : 32))
            inner /= 2;
        else if (threads < 1024)
            threads *= 2;
        else
            return as_split(p, e, split);
        plan = geometry(p, kernel, values, inner, threads);
    }
    if (plan.blocks * plan.threads >= (int64_t)gpu->multiprocessors * BUSY_THREADS)
        return plan;
    const sd_cuda_plan finer = geometry(p, kernel, SD_FEW_VALUES, inner, 512);
    return finer.segments <= most_segments ? finer : plan;
}
