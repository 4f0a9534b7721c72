#include "cuda/softmax/geometry.h"

#define PARTIAL_BYTES 8

/* The most in which a team with options reduces: maximum, sum and moments. */
#define OPTION_ROUNDS 3

/* A block reads this many partials a thread, at most, before a merging launch is cheaper. */
#define PARTIALS_PER_LANE 4

bool sd_rows_start_on(const sd_softmax_problem *p, int bytes) {
    return sd_loops_aligned(&p->lines, SD_OUT, p->data[SD_OUT], bytes);
}

bool sd_rows_have_edges(const sd_softmax_problem *p) {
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
    if (!rows && !sd_softmax_adjacent(p, lines->stride[lines->rank - 1]))
        return 0;
    /* An option may keep axes apart that these views would merge. */
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        int64_t dense = p->length * p->step[v];
        for (int d = lines->rank - 1 - !rows; d >= 0; dense *= lines->extent[d--])
            if (lines->extent[d] > 1 && lines->stride[d][v] != dense)
                return 0;
        if (p->step[v] != inner * sd_softmax_bytes(p, v))
            return 0;
    }
    return inner;
}

static void set_scope(const sd_softmax_problem *p, sd_cuda_plan *plan, int64_t tiles,
                      sd_sizes sizes, int64_t inline_partials) {
    plan->blocks = tiles * plan->segments;
    plan->scope = sizes.rounds          ? SD_SCOPE_SPLIT
                  : plan->segments == 1 ? SD_SCOPE_BLOCK
                                        : SD_SCOPE_CLUSTER;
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
    return p->lines.rank == 1 && p->lines.count <= INT32_MAX && !sd_rows_have_edges(p) &&
           bits % (uintptr_t)pack_bytes == 0;
}

sd_cuda_plan sd_rows_geometry(const sd_softmax_problem *p, sd_sizes sizes) {
    const int64_t width = 16 / sd_softmax_bytes(p, SD_OUT);
    const int64_t held_bytes = sizes.options ? 4 : sd_softmax_bytes(p, SD_IN);
    const int64_t per_thread = INT64_C(4) * sizes.registers / (width * held_bytes);
    const int64_t packs = sd_max(p->length / width + sizes.skew, 1);
    const bool ragged = sizes.skew || (sizes.options ? sd_rows_have_edges(p)
                                                     : sizes.rounds || !sd_rows_are_plain(p));
    sd_cuda_plan plan = {.kernel = ragged ? SD_CUDA_SOFTMAX_RAGGED : SD_CUDA_SOFTMAX_ROWS,
                         .options = sizes.options,
                         .registers = sizes.registers,
                         .skew = sizes.skew};
    plan.segments = sd_ceil_div(packs, per_thread * sizes.threads);
    /* Segments begin on cache lines. */
    plan.span = plan.segments == 1 ? packs : sd_round_up(sd_ceil_div(packs, plan.segments), 8);
    const int64_t lanes = sd_ceil_div(plan.span, per_thread);
    if (plan.segments == 1 && lanes <= SD_WARP) {
        /* Each element of an edge needs a lane. */
        plan.lanes = sd_power_of_two_from(sd_max(lanes, sd_rows_have_edges(p) ? width - 1 : 1));
        plan.threads = sizes.threads;
        plan.lines = plan.threads / plan.lanes;
        plan.blocks = sd_ceil_div(p->lines.count, plan.lines);
        plan.scope = SD_SCOPE_WARP;
        return plan;
    }
    plan.threads = plan.lanes = (int)sd_round_up(lanes, SD_WARP);
    plan.lines = 1;
    plan.shared_bytes = (sizes.options ? OPTION_ROUNDS : 1) * SD_ROUND_BYTES;
    set_scope(p, &plan, p->lines.count, sizes, (int64_t)SD_WARP * PARTIALS_PER_LANE);
    return plan;
}

sd_cuda_plan sd_sweep_geometry(const sd_softmax_problem *p, int threads, int64_t segments) {
    const int skew = sd_rows_start_on(p, 128) ? 0 : 7;
    const int64_t packs = p->length * sd_softmax_bytes(p, SD_OUT) / 16 + skew;
    return (sd_cuda_plan){.kernel = SD_CUDA_SOFTMAX_SWEEP,
                          .blocks = p->lines.count * segments,
                          .threads = threads,
                          .shared_bytes = OPTION_ROUNDS * SD_ROUND_BYTES,
                          .scope = segments > 1 ? SD_SCOPE_CLUSTER : SD_SCOPE_BLOCK,
                          .options = true,
                          .lines = 1,
                          .lanes = threads,
                          .segments = segments,
                          .span = sd_round_up(sd_ceil_div(packs, segments), 8),
                          .skew = skew};
}

void sd_add_records(const sd_softmax_options *o, sd_cuda_plan *plan) {
    const bool alike = plan->kernel == SD_CUDA_SOFTMAX_FLAT && !o->present && !o->causal;
    plan->records = alike ? 1 : plan->lines;
    plan->shared_bytes =
        (int)sd_round_up(plan->shared_bytes, 8) + plan->records * (int)sizeof(sd_line_record);
}

/* Cuts `reach` into rounds of at most `most` elements, as even as multiples of `unit` allow. */
static void cut_lines(sd_cuda_plan *plan, int64_t most, int64_t unit, int rounds) {
    plan->depth = (int)sd_round_up(sd_ceil_div(plan->reach, sd_ceil_div(plan->reach, most)), unit);
    plan->span = plan->depth * sd_max(rounds, 1);
    plan->segments = sd_ceil_div(plan->reach, plan->span);
}

/* Settles how a tile's blocks meet, and returns the shared memory that exchange.cuh needs. */
static int set_exchange(const sd_softmax_problem *p, sd_cuda_plan *plan, int64_t tiles,
                        sd_sizes sizes) {
    const int lines = sd_pane_lines(plan);
    set_scope(p, plan, tiles, sizes,
              sd_min(SD_WARP, sd_max(plan->threads / lines, 1)) * PARTIALS_PER_LANE);
    const int64_t peers = plan->scope == SD_SCOPE_CLUSTER ? plan->segments : 0;
    /* A second hop costs less than having every block merge many partials. */
    if (peers > 1 && lines * peers > (int64_t)PARTIALS_PER_LANE * plan->threads)
        plan->owned = sd_power_of_two_from(sd_ceil_div(lines, peers));
    return (int)sd_round_up((lines + peers * sd_exchange_pitch(plan)) * PARTIAL_BYTES, 16);
}

sd_cuda_plan sd_columns_geometry(const sd_softmax_problem *p, sd_cuda_kernel kernel,
                                 sd_sizes sizes) {
    const int width = kernel == SD_CUDA_SOFTMAX_COLUMNS4 ? 4 : 1, across = sizes.lines / width;
    const int64_t per_thread =
        sizes.registers / sd_ceil_div((int64_t)width * sd_softmax_bytes(p, SD_IN), 4);
    sd_cuda_plan plan = {
        .kernel = kernel, .registers = sizes.registers, .lines = sizes.lines, .reach = p->length};
    cut_lines(&plan, per_thread * (sizes.threads / across), 1, sizes.rounds);
    plan.lanes = (int)sd_ceil_div(plan.depth, per_thread);
    plan.threads = (int)sd_round_up((int64_t)plan.lanes * across, SD_WARP);
    plan.pane.table_at = set_exchange(p, &plan, sd_ceil_div(p->lines.count, plan.lines), sizes);
    if (plan.lanes > 1 || plan.scope != SD_SCOPE_BLOCK)
        plan.shared_bytes = plan.pane.table_at + plan.lanes * (plan.lines | 1) * PARTIAL_BYTES;
    return plan;
}

static int64_t elements_of(const sd_softmax_problem *p, int view, int64_t bytes) {
    return bytes / sd_softmax_bytes(p, view);
}

/* The largest power of two up to `most` that divides `value`. */
static int divides(int64_t value, int most) {
    return (int)((value | most) & -(value | most));
}

bool sd_slabs_are_runs(const sd_softmax_problem *p) {
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        if (elements_of(p, v, p->step[v]) != sd_slab_lines(p))
            return false;
    return true;
}

/* Every difference, in elements, between where a view's rows start and where another's do. With
 * `other` negative, between the view's and address 0. */
static int64_t row_start_bits(const sd_softmax_problem *p, int view, int other, bool all_rows) {
    const int views[] = {view, other < 0 ? view : other}, weight = other >= 0;
    int64_t bits = 0;
    for (int d = -2; d < p->lines.rank - 1; d++) {
        int64_t start[2];
        for (int i = 0; i < 2; i++)
            start[i] = elements_of(p, views[i],
                                   d == -2   ? (int64_t)((uintptr_t)p->data[views[i]] % 256)
                                   : d == -1 ? p->step[views[i]] * all_rows
                                             : p->lines.stride[d][views[i]]);
        bits |= start[0] - weight * start[1];
    }
    return bits;
}

bool sd_rows_share_packs(const sd_softmax_problem *p) {
    const int last = p->lines.rank - 1;
    int64_t bits = 0;
    for (int v = SD_IN; v < SD_SOFTMAX_VIEWS; v++)
        bits |= row_start_bits(p, v, SD_OUT, false) |
                (elements_of(p, v, p->lines.stride[last][v]) -
                 elements_of(p, SD_OUT, p->lines.stride[last][SD_OUT]));
    return sd_softmax_adjacent(p, p->step) && bits % elements_of(p, SD_OUT, 16) == 0;
}

bool sd_lines_are_neighbours(const sd_softmax_problem *p) {
    return sd_softmax_adjacent(p, p->lines.stride[p->lines.rank - 1]) &&
           sd_slab_lines(p) < INT32_MAX / 2;
}

bool sd_rows_share_sectors(const sd_softmax_problem *p) {
    return row_start_bits(p, SD_OUT, -1, true) % elements_of(p, SD_OUT, 32) != 0;
}

/* Lays threads over a tile of at most `lines`, and returns the tiles of a slab. Lanes must come in
 * multiples of `*lane_unit`. */
static int64_t shape_pane(const sd_softmax_problem *p, sd_cuda_plan *plan, int lines, bool split,
                          int *lane_unit) {
    sd_pane *w = &plan->pane;
    const int width = (int)elements_of(p, SD_IN, 16), sector = (int)elements_of(p, SD_OUT, 32);
    const int64_t step = elements_of(p, SD_OUT, p->step[SD_OUT]);
    w->run = lines >= sd_slab_lines(p) && sd_slabs_are_runs(p);
    *lane_unit = 1;
    for (int v = 0; v <= (sd_is_backward(p) ? SD_GRAD : SD_IN); v++) {
        for (int anchor = SD_OUT; v != SD_OUT && anchor <= SD_IN; anchor++)
            w->lags[anchor] |= (uint8_t)((row_start_bits(p, v, anchor, true) % width != 0) << v);
        *lane_unit = (int)sd_max(*lane_unit, width / divides(elements_of(p, v, p->step[v]), width));
    }
    const int last_anchor = split ? SD_IN : SD_OUT;
    const int64_t starts =
        row_start_bits(p, SD_OUT, -1, !w->run) | row_start_bits(p, last_anchor, -1, !w->run);
    const int slack = starts % sector ? sector - 1 : 0;
    if (w->run) {
        plan->lines = (int)sd_slab_lines(p);
        plan->reach += sd_ceil_div(slack, plan->lines);
        return 1;
    }
    const bool in_place = p->data[SD_OUT] == p->data[SD_IN] || p->data[SD_OUT] == p->data[SD_GRAD];
    w->cuts_sectors = in_place && !split && step % sector != 0;
    w->grain = w->cuts_sectors ? 1 : divides(step, sector);
    w->halo = w->cuts_sectors ? 0 : sector - w->grain;
    w->phase_step = (int)(step & (width - 1));
    const int64_t covered = sd_slab_lines(p) + slack, most = sd_round_up(lines, sector);
    plan->lines = (int)sd_round_up(sd_ceil_div(covered, sd_ceil_div(covered, most)),
                                   slack || most % (INT64_C(4) * sector) ? sector : 4 * sector);
    w->across = (int)sd_ceil_div(sd_pane_lines(plan) + sd_max(width - w->grain, 0), width) +
                (w->lags[SD_OUT] || w->lags[last_anchor]);
    return sd_ceil_div(covered, plan->lines);
}

sd_cuda_plan sd_staged_geometry(const sd_softmax_problem *p, sd_sizes sizes) {
    const int width = (int)elements_of(p, SD_IN, 16), most_packs = sizes.registers / 4;
    sd_cuda_plan plan = {.kernel = SD_CUDA_SOFTMAX_STAGED, .reach = p->length};
    sd_pane *w = &plan.pane;
    int unit;
    const int64_t tiles = shape_pane(p, &plan, sizes.lines, sizes.rounds > 0, &unit);

    /* The threads of `unit` lanes. */
    const int64_t group = w->run ? (int64_t)unit * plan.lines / width : (int64_t)unit * w->across;
    const int64_t most_lanes = sd_max((sizes.threads + group / 4) / group, 1) * unit;
    const int64_t rounds = sd_ceil_div(plan.reach, most_lanes * most_packs);
    plan.lanes = (int)sd_round_up(sd_ceil_div(plan.reach, rounds * most_packs), unit);
    cut_lines(&plan, (int64_t)plan.lanes * most_packs, INT64_C(2) * plan.lanes, sizes.rounds);
    plan.packs = plan.depth / plan.lanes;
    if (w->run)
        w->across = plan.lanes * plan.lines / width;
    w->table_pitch = w->run ? plan.lines : w->across * width;
    plan.threads = (int)sd_round_up(plan.lanes / unit * group, SD_WARP);

    w->running_at = set_exchange(p, &plan, p->lines.count / sd_slab_lines(p) * tiles, sizes);
    w->table_at =
        w->running_at + (int)sd_round_up((int64_t)sd_pane_lines(&plan) * PARTIAL_BYTES, 16);
    plan.shared_bytes = sd_staging_of(p, &plan).end;
    return plan;
}

sd_cuda_plan sd_strips_geometry(const sd_softmax_problem *p, int threads, int lanes, int lines) {
    const int64_t even = sd_ceil_div(sd_slab_lines(p), sd_ceil_div(sd_slab_lines(p), lines));
    sd_cuda_plan plan = {.kernel = SD_CUDA_SOFTMAX_STRIPS,
                         .threads = threads,
                         .registers = (int)sd_round_up(sd_ceil_div(p->length, lanes), 2),
                         .lines = (int)sd_round_up(even, 16),
                         .lanes = lanes,
                         .segments = 1};
    plan.blocks = p->lines.count / sd_slab_lines(p) * sd_ceil_div(sd_slab_lines(p), plan.lines);
    plan.shared_bytes = sd_staging_of(p, &plan).end;
    return plan;
}

static bool is_dense(const sd_softmax_problem *p, int view) {
    return p->lines.rank <= 2 && elements_of(p, view, p->step[view]) == sd_slab_lines(p) &&
           (p->lines.rank == 1 || p->lines.stride[0][view] == p->length * p->step[view]);
}

sd_staging sd_staging_of(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    const bool strips = plan->kernel == SD_CUDA_SOFTMAX_STRIPS;
    const sd_pane *w = &plan->pane;
    sd_staging s = {.end = strips ? 0
                                  : w->table_at + plan->threads * (int)elements_of(p, SD_IN, 16) *
                                                      (int)sizeof(float)};
    for (int v = strips && p->out_type != p->in_type ? SD_OUT : SD_IN;
         v <= (sd_is_backward(p) ? SD_GRAD : SD_IN); v++) {
        /* A strip's rows keep their offsets from 16-byte boundaries, and no two share a piece. */
        const int least = (plan->lines - 1) * sd_softmax_bytes(p, v) + 16;
        s.pitch[v] = strips ? least + (int)((p->step[v] - least) & 15)
                            : 16 * w->across * (w->run ? 1 : plan->lanes);
        s.offset[v] = s.end += strips ? 0 : 32;
        s.dense_bytes[v] = is_dense(p, v) * p->lines.count * p->length * sd_softmax_bytes(p, v);
        s.end += (int)sd_round_up((strips ? p->length : plan->packs) * s.pitch[v] + 32, 16);
    }
    return s;
}

bool sd_runs_coincide(const sd_softmax_problem *p) {
    return sd_softmax_bytes(p, SD_OUT) == sd_softmax_bytes(p, SD_IN) &&
           ((uintptr_t)p->data[SD_OUT] ^ (uintptr_t)p->data[SD_IN]) % 16 == 0;
}

sd_cuda_plan sd_flat_geometry(const sd_softmax_problem *p, int threads, int lanes, int tile_bytes) {
    const int64_t inner = sd_max(sd_dense_inner(p), 1), in_bytes = sd_softmax_bytes(p, SD_IN);
    /* Whole slabs, and as nearly as they allow a whole number of lines for each group of lanes. */
    const int64_t groups = threads / lanes;
    const int64_t rounds = sd_max(tile_bytes / (groups * p->length * in_bytes), 1);
    const int64_t lines = sd_min(sd_max(rounds * groups / inner, 1) * inner, p->lines.count);
    const int64_t room = (lines * p->length + 15) / 8 * 8;
    const bool in_place = sd_runs_coincide(p);
    const int64_t out_bytes = in_place ? 0 : sd_softmax_bytes(p, SD_OUT);
    return (sd_cuda_plan){
        .kernel = SD_CUDA_SOFTMAX_FLAT,
        .blocks = sd_ceil_div(p->lines.count, lines),
        .threads = threads,
        .shared_bytes = (int)(room * (out_bytes + in_bytes * (1 + sd_is_backward(p)))),
        .in_place = in_place,
        .registers = (int)sd_round_up(sd_ceil_div(p->length, lanes), 2),
        .lines = (int)lines,
        .lanes = lanes,
        .segments = 1,
        .inner = (int)inner,
    };
}

sd_cuda_plan sd_team_geometry(const sd_softmax_problem *p, sd_cuda_kernel kernel, int64_t lanes,
                              int inner, int64_t segments) {
    sd_cuda_plan plan = {.kernel = kernel, .lines = inner, .inner = inner, .segments = segments};
    if (lanes * inner <= SD_WARP && segments == 1) {
        plan.lanes = sd_power_of_two_from(lanes);
        plan.threads = 128;
        plan.lines = plan.threads / plan.lanes;
    } else {
        plan.threads = (int)sd_round_up(lanes * inner, SD_WARP);
        plan.lanes = plan.threads / inner;
        plan.scope = segments > 1 ? SD_SCOPE_CLUSTER : SD_SCOPE_BLOCK;
        const int slots =
            inner * (plan.threads / SD_WARP + (int)sd_min(segments, SD_LARGEST_CLUSTER));
        plan.shared_bytes = kernel == SD_CUDA_SOFTMAX_F64 ? 5 * SD_ROUND_BYTES
                                                          : OPTION_ROUNDS * PARTIAL_BYTES * slots;
    }
    plan.blocks = sd_ceil_div(p->lines.count, plan.lines) * segments;
    return plan;
}
