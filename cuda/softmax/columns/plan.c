/* Chooses a kernel and its sizes for neighbouring lines that run across memory. The tables were
 * measured on an H100. They weigh wide tiles, which memory likes, against small blocks, which
 * overlap their phases; the longer the lines, the less of either there is room for. */
#include "cuda/softmax/geometry.h"

#define NARROW 512 /* bytes; a slab's row up to this is read whole */
#define ALL INT32_MAX

/* What a tile's edges do to the output, and how much one access can carry. */
enum {
    WHOLE = 1,     /* tiles end on sector boundaries, or nothing can be done about it */
    CUT_FOURS = 2, /* tiles share sectors; lines come in fours */
    CUT_F32 = 4,   /* tiles share sectors; lines come singly */
    HALVES = 8,    /* 16-bit lines that come singly */
    RUN = 16,      /* narrow slabs whose lines come singly */
    CUT = CUT_FOURS | CUT_F32,
};

/* Tensors so small that only latency counts, and ones that large blocks would not spread over the
 * GPU. */
enum { SMALL = 1, SMALL_RUN = 2, MIDDLING = 4 };

typedef enum method { HELD, STAGED } method;

/* The first entry that serves one of a problem's classes, and fits, applies. */
typedef struct choice {
    int classes;
    method method;
    int registers, threads, tile_bytes;
    int most_segments;
} choice;

static const choice when_small[] = {
    {SMALL, HELD, 4, 256, 32, 8},       {SMALL_RUN, HELD, 4, 256, 16, 16},
    {SMALL_RUN, HELD, 16, 128, 16, 16}, {SMALL, HELD, 16, 128, 32, 16},
    {SMALL, HELD, 16, 256, 16, 16},     {MIDDLING, HELD, 16, 128, 256, 1},
    {MIDDLING, HELD, 32, 256, 64, 1},   {MIDDLING, HELD, 16, 256, 64, 4},
    {MIDDLING, HELD, 32, 128, 64, 16},  {MIDDLING, HELD, 32, 512, 64, 8},
    {MIDDLING, HELD, 32, 1024, 64, 8},  {0},
};

static const choice going_forward[] = {
    {WHOLE | CUT, HELD, 32, 256, 1024, 1},
    {WHOLE, HELD, 32, 256, 512, 4},
    {WHOLE, HELD, 32, 128, 256, 16},
    {CUT_FOURS, HELD, 32, 256, 512, 16},
    {CUT_F32, HELD, 32, 256, 1024, 4},
    {RUN, STAGED, 32, 128, ALL, 8},
    {RUN, STAGED, 48, 128, ALL, 16},
    {RUN, STAGED, 48, 256, ALL, 16},
    {RUN, STAGED, 64, 256, ALL, 16},
    {CUT_F32, STAGED, 64, 256, 256, 8},
    {HALVES, STAGED, 64, 256, 256, 1},
    {CUT | HALVES, STAGED, 48, 128, 128, 8},
    {CUT | HALVES, STAGED, 64, 128, 128, 16},
    {CUT_F32, STAGED, 64, 256, 128, 16},
    {HALVES, STAGED, 48, 256, 64, 8},
    {WHOLE, HELD, 32, 256, 128, 16},
    {WHOLE, HELD, 32, 256, 64, 16},
    {CUT_FOURS, HELD, 32, 512, 128, 16},
    {WHOLE, HELD, 32, 512, 64, 16},
    {WHOLE, HELD, 32, 512, 32, 16},
    {ALL, HELD, 32, 1024, 64, 1}, /* without clusters, a split of these would need much scratch */
    {0},
};

/* Here a thread holds two inputs. */
static const choice going_backward[] = {
    {WHOLE | CUT, HELD, 16, 256, 1024, 1},
    {CUT_F32, HELD, 16, 256, 1024, 16},
    {WHOLE | CUT, HELD, 16, 256, 512, 16},
    {WHOLE, HELD, 16, 256, 256, 16},
    {CUT, HELD, 16, 512, 256, 16},
    {RUN, STAGED, 24, 128, ALL, 16},
    {RUN, STAGED, 24, 256, ALL, 16},
    {RUN, STAGED, 32, 256, ALL, 16},
    {HALVES, HELD, 16, 512, 128, 1},
    {HALVES, STAGED, 32, 256, 256, 4},
    {CUT | HALVES, STAGED, 32, 128, 128, 16},
    {CUT | HALVES, STAGED, 32, 256, 64, 8},
    {CUT | HALVES, STAGED, 32, 256, 128, 16},
    {WHOLE, HELD, 16, 512, 128, 16},
    {WHOLE | CUT_FOURS, HELD, 16, 512, 64, 16},
    {WHOLE, HELD, 16, 512, 32, 16},
    {ALL, HELD, 16, 1024, 64, 1},
    {0},
};

static int64_t slab_row_bytes(const sd_softmax_problem *p) {
    return sd_slab_lines(p) * sd_softmax_bytes(p, SD_IN);
}

static int class_of(const sd_softmax_problem *p) {
    const bool fours = sd_lines_come_in_fours(p), halves = sd_softmax_bytes(p, SD_IN) == 2;
    if (slab_row_bytes(p) <= NARROW && sd_slabs_are_runs(p))
        return fours || (sd_is_backward(p) && !halves) ? WHOLE : RUN;
    if (slab_row_bytes(p) <= NARROW / 4) /* too few lines for a block that stays within a slab */
        return WHOLE;
    if (!fours && halves)
        return HALVES;
    return sd_rows_share_sectors(p) ? (fours ? CUT_FOURS : CUT_F32) : WHOLE;
}

static sd_cuda_plan in_registers(const sd_softmax_problem *p, sd_sizes sizes, int tile_bytes) {
    const int bytes = sd_softmax_bytes(p, SD_IN);
    const int width = sd_lines_come_in_fours(p) ? 4 : 1, fewest = width == 4 ? 8 : 4;
    const sd_cuda_kernel kernel = width == 4 ? SD_CUDA_SOFTMAX_COLUMNS4 : SD_CUDA_SOFTMAX_COLUMNS1;
    sizes.lines =
        (int)sd_min(sd_min(tile_bytes / bytes, sd_slab_lines(p)), (int64_t)sizes.threads * width);
    if (sizes.rounds)
        return sd_columns_geometry(p, kernel, sizes);

    const int64_t needed = p->length * (width == 4 ? bytes : 1);
    const int most = sd_is_backward(p) || needed <= 16 ? 16 : 32;
    sizes.registers =
        needed <= fewest ? fewest : (int)sd_max(sd_min(sizes.registers, most), fewest);
    sd_cuda_plan plan = sd_columns_geometry(p, kernel, sizes);
    /* Short lines leave threads over, which take more lines. */
    while (plan.lanes * sizes.lines / width <= (plan.lanes < SD_WARP / 2 ? 64 : 32) &&
           plan.segments == 1 && sizes.lines < p->lines.count) {
        sizes.lines *= 2;
        plan = sd_columns_geometry(p, kernel, sizes);
    }
    return plan;
}

static bool has_room(const sd_gpu *gpu, sd_cuda_plan plan) {
    return plan.threads <= 1024 && plan.shared_bytes + SD_STATIC_SHARED <= gpu->shared_bytes;
}

static bool fits(const sd_gpu *gpu, const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return has_room(gpu, *plan) &&
           plan->workspace_bytes <= sd_max(sd_input_bytes(p) / 100, 4096 * SD_KIB) &&
           (plan->scope != SD_SCOPE_CLUSTER || plan->segments <= gpu->max_cluster);
}

static bool choose(const sd_gpu *gpu, const sd_softmax_problem *p, const choice *c, int classes,
                   sd_cuda_plan *plan) {
    for (; c->classes; c++) {
        if (!(c->classes & classes))
            continue;
        const sd_sizes sizes = {c->registers, c->threads,
                                c->tile_bytes / sd_softmax_bytes(p, SD_IN), .rounds = 0};
        *plan = c->method == STAGED ? sd_staged_geometry(p, sizes)
                                    : in_registers(p, sizes, c->tile_bytes);
        const bool mostly_halo = plan->pane.halo > 0 && c->tile_bytes < 128;
        if (plan->segments <= c->most_segments && !mostly_halo && fits(gpu, p, plan))
            return true;
    }
    return false;
}

static sd_cuda_plan split(const sd_softmax_problem *p, bool staged, int rounds) {
    if (staged)
        return sd_staged_geometry(p, (sd_sizes){32, 256, ALL, .rounds = rounds});
    const int own = class_of(p);
    const bool halves = own != WHOLE && sd_softmax_bytes(p, SD_IN) == 2;
    const bool large = !halves && (sd_is_backward(p) || slab_row_bytes(p) <= 128);
    const sd_sizes sizes = {SD_SPLIT_REGISTERS, large || own & CUT ? 512 : 256, .rounds = rounds};
    return in_registers(p, sizes,
                        own & CUT                              ? 1024
                        : large || slab_row_bytes(p) <= NARROW ? NARROW
                                                               : 256);
}

/* Longer segments make fewer partials, while there are blocks enough to go round. */
static sd_cuda_plan plan_split(const sd_gpu *gpu, const sd_softmax_problem *p) {
    const bool staged = sd_softmax_bytes(p, SD_OUT) == 2 && !sd_lines_come_in_fours(p) &&
                        sd_slabs_are_runs(p) && sd_slab_lines(p) <= 384 &&
                        has_room(gpu, split(p, true, 1));
    const int most_rounds = staged ? 2 : sd_is_backward(p) || class_of(p) == HALVES ? 4 : 8;
    sd_cuda_plan plan = split(p, staged, 1);
    for (int rounds = 2; plan.segments > 1; rounds *= 2) {
        const int64_t threads = plan.blocks * plan.threads / gpu->multiprocessors;
        const bool gains = rounds <= most_rounds && threads >= (rounds > 2 || staged ? 1536 : 256);
        if (fits(gpu, p, &plan) && !gains)
            break;
        plan = split(p, staged, rounds);
    }
    return plan;
}

static sd_cuda_plan plan_strips(const sd_softmax_problem *p) {
    const int lanes = sd_power_of_two_from(sd_ceil_div(p->length, 16));
    const int threads = lanes > 1 ? 256 : 128, groups = threads / lanes;
    const int64_t tile_bytes =
        (int64_t)threads * (sd_is_backward(p) || p->out_type != p->in_type ? 64 : 128);
    const int64_t rounds = tile_bytes / (groups * p->length * sd_softmax_bytes(p, SD_IN));
    return sd_strips_geometry(p, threads, lanes, (int)sd_max(rounds, 1) * groups);
}

/* The softmax of a matrix's columns, to its own type. */
static bool is_plain(const sd_softmax_problem *p) {
    const int bytes = sd_softmax_bytes(p, SD_IN);
    return p->finish == SD_FINISH_SOFTMAX && p->in_type == p->out_type && p->lines.rank == 1 &&
           p->lines.stride[0][SD_IN] == bytes && p->lines.stride[0][SD_OUT] == bytes;
}

sd_cuda_plan sd_plan_columns(const sd_gpu *gpu, const sd_softmax_problem *p) {
    const int own = class_of(p);
    const int64_t bytes = sd_input_bytes(p);
    const bool whole = own == WHOLE || own == RUN;
    const int size =
        (bytes <= (whole ? 1536 : 768) * SD_KIB ? SMALL | (own == RUN ? SMALL_RUN : 0) : 0) |
        (bytes <= (whole ? 9 : 4) * SD_KIB * SD_KIB ? MIDDLING : 0);
    sd_cuda_plan plan;
    if (choose(gpu, p, when_small, size, &plan)) {
        plan.plain = is_plain(p); /* for larger tensors the short version is slower */
        return plan;
    }
    const int longest_strip = own == HALVES                          ? (sd_is_backward(p) ? 32 : 64)
                              : own == CUT_F32 && !sd_is_backward(p) ? 16
                                                                     : 0;
    if (p->length <= longest_strip)
        return plan_strips(p);
    return choose(gpu, p, sd_is_backward(p) ? going_backward : going_forward, own, &plan)
               ? plan
               : plan_split(gpu, p);
}
