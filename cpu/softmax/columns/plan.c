/* Lines that are strided, or too short to fill vectors: how they are cut into panels, which is all
 * that the bits of the result depend on. */
#include "cpu/softmax/tile.h"

#define FOLDED_WIDTH INT64_C(128)

/* A fold needs each line's next element to follow on the last line's in every view, and nothing
 * that a column has to know of its line. */
static bool can_fold(const sd_softmax_problem *p, const sd_softmax_options *o) {
    const int last = p->lines.rank - 1;
    const int64_t lines = p->lines.extent[last];
    bool dense = true;
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        dense &= p->step[v] == lines * p->lines.stride[last][v];
    for (int v = SD_BIAS; v <= SD_X; v++)
        dense &= o->view[v].step == lines * o->view[v].stride[last];
    return lines < SD_NARROWEST && (dense || lines == 1) && !o->causal && !sd_has(o, SD_LINE_SCALE);
}

static int64_t fold_of(const sd_softmax_problem *p, int64_t lines) {
    /* Each line's columns are merged one by one, which short lines would not repay. */
    const int64_t most = sd_min(FOLDED_WIDTH / lines, sd_ceil_div(p->length, 16));
    for (int64_t fold = most; 2 * fold > most; fold--)
        if (fold * lines % SD_WIDEST_VECTOR == 0)
            return fold;
    return most;
}

void sd_cpu_plan_columns(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    sd_tile_plan *own = &plan->softmax;
    const int last = p->lines.rank - 1;
    const int64_t lines = p->lines.extent[last];
    /* A few short lines make too small a tile. It is faster to gather along the axis before. */
    const bool tiny =
        last > 0 && lines * p->length < (lines < 8 ? 256 : 64) && p->lines.extent[last - 1] > lines;
    own->steps = &sd_column_steps;
    own->apart = tiny ? lines : 1;
    own->fold = !tiny && can_fold(p, sd_options_of(problem)) ? fold_of(p, lines) : 1;
    const int64_t rows = sd_ceil_div(p->length, own->fold), usual = own->fold > 1 ? 64 : 128;
    const int64_t even = sd_ceil_div(rows, sd_min(sd_ceil_div(rows, usual), SD_SEGMENTS));
    own->depth = sd_min(sd_round_up(even, 8), sd_min(rows, 512));
    own->panels = sd_ceil_div(rows, own->depth);
    sd_share_tiles(cpu, problem, plan);
}
