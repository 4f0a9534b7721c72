/* Chooses among the ways to run a softmax. */
#include "cpu/softmax/tile.h"

#define GRAIN 16384 /* elements */

/* The output must be contiguous along a line. An input that is not is gathered, unless its lines
 * lie closer together than their elements. */
static bool lies_along_rows(const sd_softmax_problem *p, const sd_softmax_options *o) {
    const int last = p->lines.rank - 1;
    bool along = !sd_writes_elements(p, o) || p->step[SD_OUT] == sd_softmax_bytes(p, SD_OUT);
    for (int v = SD_IN; v <= SD_GRAD; v++)
        along &= p->step[v] == sd_softmax_bytes(p, v) || p->lines.extent[last] == 1 ||
                 sd_abs(p->step[v]) <= sd_abs(p->lines.stride[last][v]);
    return along;
}

/* Rows of a few vectors waste lanes, and are faster transposed if there are enough of them. A
 * gradient would have three views to transpose, and distances are read along their lines. */
static bool fills_vectors(const sd_softmax_problem *p, int64_t lanes) {
    const bool many = p->lines.extent[p->lines.rank - 1] >= lanes;
    return p->length >=
           (many && !sd_is_backward(p) && !sd_needs_distances(p) ? 5 * lanes / 2 : lanes);
}

void sd_cpu_plan_softmax(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = sd_options_of(problem);
    const int64_t elements = p->lines.count * p->length;
    const bool f64 = sd_softmax_needs_f64(p, o);
    plan->threads = sd_threads_for(cpu, (double)elements, f64 ? GRAIN / 4 : GRAIN);
    plan->softmax.limbs = o->reproducible ? sd_limbs_for(p->length) : 1;
    plan->softmax.moments = sd_has_moments(p, o);

    /* An ordinary store reads its line first. That is wasted on an output which will not stay in
     * the cache, but free in place, where the line has just been read. */
    const bool in_place = p->data[SD_OUT] == p->data[SD_IN] || p->data[SD_OUT] == p->data[SD_GRAD];
    const int64_t bytes = elements * (sd_softmax_bytes(p, SD_OUT) +
                                      sd_softmax_bytes(p, SD_IN) * (1 + sd_is_backward(p)));
    plan->stream = !in_place && bytes > cpu->topology->cache_bytes;

    /* Without tiles, a gradient is still faster with a wide vector half empty. */
    const int64_t lanes_to_fill = sd_min(cpu->kernels.lanes, sd_is_backward(p) ? 5 : INT64_MAX);
    if (f64)
        sd_cpu_plan_f64(problem, plan);
    else if (sd_has_plain_rows(problem) && fills_vectors(p, lanes_to_fill))
        sd_cpu_plan_plain(p, true, plan);
    else if (sd_has_plain_columns(problem))
        sd_cpu_plan_plain(p, false, plan);
    else if (lies_along_rows(p, o) && fills_vectors(p, cpu->kernels.lanes))
        sd_cpu_plan_rows(cpu, problem, plan);
    else
        sd_cpu_plan_columns(cpu, problem, plan);
}
