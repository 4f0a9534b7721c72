#include "cuda/softmax/geometry.h"

#define PARTIAL_BYTES 8

/* A block reads this many partials a thread, at most, before a merging launch is cheaper. */
#define PARTIALS_PER_LANE 4

bool sd_rows_start_on(const sd_softmax_problem *p, int bytes) {
    uintptr_t bits = (uintptr_t)p->data[SD_OUT];
    for (int d = 0; d < p->lines.rank; d++)
        bits |= (uintptr_t)p->lines.stride[d][SD_OUT];
    return bits % (uintptr_t)bytes == 0;
}

/* Whether some row starts or ends off the 16-byte grid. */
static bool rows_have_edges(const sd_softmax_problem *p) {
    return !sd_rows_start_on(p, 16) || p->length * sd_softmax_bytes(p, SD_OUT) % 16 != 0;
}

bool sd_lines_come_in_fours(const sd_softmax_problem *p) {
    const int last = p->lines.rank - 1;
    if (p->lines.extent[last] % 4 != 0 || !sd_softmax_adjacent(p, p->lines.stride[last]))
        return false;
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        uintptr_t bits = (uintptr_t)p->data[v] | (uintptr_t)(p->length > 1 ? p->step[v] : 0);
        for (int d = 0; d < last; d++)
            bits |= (uintptr_t)p->lines.stride[d][v];
        if (bits % (uintptr_t)(4 * sd_softmax_bytes(p, v)) != 0)
            return false;
    }
    return true;
}

int64_t sd_dense_inner(const sd_softmax_problem *p) {
    const sd_loops *lines = &p->lines;
    const bool rows = sd_softmax_adjacent(p, p->step);
    const int64_t inner = rows ? 1 : lines->extent[lines->rank - 1];
    const int outer_axes = lines->rank - !rows;
    if (outer_axes > 1 || (!rows && !sd_softmax_adjacent(p, lines->stride[lines->rank - 1])))
        return 0;
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        if (p->step[v] != inner * sd_softmax_bytes(p, v) ||
            (lines->count > inner && lines->stride[0][v] != p->length * p->step[v]))
            return 0;
    return inner;
}

static void set_scope(const sd_softmax_problem *p, sd_cuda_plan *plan, bool split,
                      int64_t inline_partials) {
    plan->blocks = sd_ceil_div(p->lines.count, plan->lines) * plan->segments;
    plan->scope = split ? SD_SCOPE_SPLIT : plan->segments == 1 ? SD_SCOPE_BLOCK : SD_SCOPE_CLUSTER;
    if (plan->scope != SD_SCOPE_SPLIT)
        return;
    plan->premerge = plan->segments > inline_partials;
    plan->workspace_bytes = p->lines.count * (plan->segments + plan->premerge) * PARTIAL_BYTES;
}

bool sd_rows_are_plain(const sd_softmax_problem *p) {
    const int64_t pack_bytes = 16 * sd_softmax_bytes(p, SD_IN) / sd_softmax_bytes(p, SD_OUT);
    uintptr_t bits = 0;
    for (int v = SD_IN; v < SD_SOFTMAX_VIEWS; v++)
        bits |= (uintptr_t)p->data[v] | (uintptr_t)p->lines.stride[0][v];
    return p->lines.rank == 1 && p->lines.count <= INT32_MAX && !rows_have_edges(p) &&
           bits % (uintptr_t)pack_bytes == 0;
}

sd_cuda_plan sd_rows_geometry(const sd_softmax_problem *p, sd_sizes sizes) {
    const int64_t width = 16 / sd_softmax_bytes(p, SD_OUT);
    const int64_t per_thread = INT64_C(4) * sizes.registers / (width * sd_softmax_bytes(p, SD_IN));
    const int64_t packs = sd_max(p->length / width + sizes.skew, 1);
    sd_cuda_plan plan = {.kernel = sizes.rounds || sizes.skew || !sd_rows_are_plain(p)
                                       ? SD_CUDA_RAGGED
                                       : SD_CUDA_ROWS,
                         .registers = sizes.registers,
                         .skew = sizes.skew};
    plan.segments = sd_ceil_div(packs, per_thread * sizes.threads);
    /* Segments begin on cache lines. */
    plan.span = plan.segments == 1 ? packs : sd_round_up(sd_ceil_div(packs, plan.segments), 8);
    const int64_t lanes = sd_ceil_div(plan.span, per_thread);
    if (plan.segments == 1 && lanes <= SD_WARP) {
        /* Each element of an edge needs a lane. */
        plan.lanes = sd_power_of_two_from(sd_max(lanes, rows_have_edges(p) ? width - 1 : 1));
        plan.threads = sizes.threads;
        plan.lines = plan.threads / plan.lanes;
        plan.blocks = sd_ceil_div(p->lines.count, plan.lines);
        plan.scope = SD_SCOPE_WARP;
        return plan;
    }
    plan.threads = plan.lanes = (int)sd_round_up(lanes, SD_WARP);
    plan.lines = 1;
    set_scope(p, &plan, sizes.rounds > 0, (int64_t)SD_WARP * PARTIALS_PER_LANE);
    return plan;
}

sd_cuda_plan sd_columns_geometry(const sd_softmax_problem *p, sd_cuda_kernel kernel,
                                 sd_sizes sizes) {
    const int width = kernel == SD_CUDA_COLUMNS ? 4 : 1, across = sizes.lines / width;
    const int64_t depth = sd_max(sizes.rounds, 1) * sizes.registers /
                          sd_ceil_div((int64_t)width * sd_softmax_bytes(p, SD_IN), 4);
    sd_cuda_plan plan = {.kernel = kernel, .registers = sizes.registers, .lines = sizes.lines};
    plan.segments = sd_ceil_div(p->length, depth * (sizes.threads / across));
    plan.span = sd_ceil_div(p->length, plan.segments);
    plan.lanes = (int)sd_ceil_div(plan.span, depth);
    plan.threads = (int)sd_round_up((int64_t)plan.lanes * across, SD_WARP);
    set_scope(p, &plan, sizes.rounds > 0,
              sd_min(SD_WARP, sd_max(plan.threads / plan.lines, 1)) * PARTIALS_PER_LANE);
    const int64_t slots = 1 + plan.lanes + (plan.scope == SD_SCOPE_CLUSTER ? plan.segments : 0);
    if (plan.lanes > 1 || plan.scope != SD_SCOPE_BLOCK)
        plan.shared_bytes = (int)slots * (plan.lines | 1) * PARTIAL_BYTES;
    return plan;
}

sd_cuda_plan sd_flat_geometry(const sd_softmax_problem *p, int threads, int lanes, int tile_bytes) {
    const int64_t inner = sd_max(sd_dense_inner(p), 1), in_bytes = sd_softmax_bytes(p, SD_IN);
    /* Whole slabs, and as nearly as they allow a whole number of lines for each group of lanes. */
    const int64_t groups = threads / lanes;
    const int64_t rounds = sd_max(tile_bytes / (groups * p->length * in_bytes), 1);
    const int64_t lines = sd_min(sd_max(rounds * groups / inner, 1) * inner, p->lines.count);
    const int64_t room = (lines * p->length + 15) / 8 * 8;
    return (sd_cuda_plan){
        .kernel = SD_CUDA_FLAT,
        .blocks = sd_ceil_div(p->lines.count, lines),
        .threads = threads,
        .shared_bytes = (int)(room * (sd_softmax_bytes(p, SD_OUT) + in_bytes * (1 + p->backward))),
        .registers = (int)sd_round_up(sd_ceil_div(p->length, lanes), 2),
        .lines = (int)lines,
        .lanes = lanes,
        .segments = 1,
        .inner = (int)inner,
    };
}

sd_cuda_plan sd_f64_geometry(const sd_softmax_problem *p, int lanes) {
    const int threads = 256;
    return (sd_cuda_plan){.kernel = SD_CUDA_F64,
                          .blocks = sd_ceil_div(p->lines.count, threads / lanes),
                          .threads = threads,
                          .shared_bytes = threads * (int)sizeof(double),
                          .lines = threads / lanes,
                          .lanes = lanes,
                          .segments = 1};
}
