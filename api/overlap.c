#include "api/overlap.h"

/* Overlap is a bounded knapsack problem. Real layouts need a handful of steps; a pair of views
 * that takes more than this is refused. */
#define SEARCH_STEPS 10000

/* Offsets of the form sum(stride[i] * x[i]) with 0 <= x[i] <= steps[i]. Strides are positive,
 * distinct and descending. */
typedef struct lattice {
    int count;
    int64_t stride[2 * SOFTDOT_MAX_RANK], steps[2 * SOFTDOT_MAX_RANK];
} lattice;

/* False if the axis has a stride of 0, or one that is already there. */
static bool add_axis(lattice *l, int64_t stride, int64_t steps) {
    if (steps == 0)
        return true;
    if (stride == 0)
        return false;
    int at = 0;
    while (at < l->count && l->stride[at] > stride)
        at++;
    if (at < l->count && l->stride[at] == stride) {
        l->steps[at] += steps;
        return false;
    }
    for (int i = l->count++; i > at; i--) {
        l->stride[i] = l->stride[i - 1];
        l->steps[i] = l->steps[i - 1];
    }
    l->stride[at] = stride;
    l->steps[at] = steps;
    return true;
}

static bool add_view(lattice *l, const sd_view *view) {
    bool distinct = true;
    for (int d = 0; d < view->rank; d++)
        distinct &= add_axis(l, sd_abs(view->stride[d]), sd_view_units(view, d) - 1);
    return distinct;
}

/* Whether the axes from `first` on may reach an offset in [low, high]. */
// NOLINTNEXTLINE(misc-no-recursion): one level for each axis
static bool may_reach(const lattice *l, int first, int64_t low, int64_t high, int *budget) {
    if (high < 0 || first == l->count)
        return low <= 0 && high >= 0;
    int64_t rest = 0;
    for (int i = first + 1; i < l->count; i++)
        rest += l->stride[i] * l->steps[i];
    const int64_t stride = l->stride[first], last = sd_min(l->steps[first], high / stride);
    for (int64_t x = sd_ceil_div(sd_max(low - rest, 0), stride); x <= last; x++)
        if (--*budget < 0 || may_reach(l, first + 1, low - x * stride, high - x * stride, budget))
            return true;
    return false;
}

softdot_status sd_check_writable(const sd_view *output) {
    if (output->count == 0)
        return SOFTDOT_OK;
    lattice l;
    l.count = 0;
    bool nested = add_view(&l, output);
    int64_t reach = 0;
    for (int i = l.count - 1; i >= 0; i--) {
        nested &= l.stride[i] > reach;
        reach += l.stride[i] * l.steps[i];
    }
    if (nested)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "%s overlaps itself: in an output each stride must step over the axes with "
                   "smaller ones, but shape %s has byte strides %s",
                   output->name, sd_list_text(output->rank, output->shape).text,
                   sd_list_text(output->rank, output->stride).text);
}

static bool same_view(const sd_view *a, const sd_view *b) {
    return a->data == b->data && a->dtype == b->dtype &&
           memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
           memcmp(a->stride, b->stride, sizeof a->stride) == 0;
}

static bool may_overlap(const sd_view *a, const sd_view *b) {
    const uintptr_t a_low = (uintptr_t)a->data + (uintptr_t)a->low;
    const uintptr_t b_low = (uintptr_t)b->data + (uintptr_t)b->low;
    const uintptr_t b_high = (uintptr_t)b->data + (uintptr_t)b->high;
    if (b_high <= a_low || (uintptr_t)a->data + (uintptr_t)a->high <= b_low)
        return false;
    /* Walking up from a's first byte and down from b's last, the two meet if the walks add up to
     * the distance between those bytes, less any offset within the two elements. */
    lattice l;
    l.count = 0;
    add_view(&l, a);
    add_view(&l, b);
    const int64_t distance = (int64_t)(b_high - 1 - a_low);
    const int64_t within = sd_unit_bytes(a->dtype) + sd_unit_bytes(b->dtype) - 2;
    int budget = SEARCH_STEPS;
    return may_reach(&l, 0, distance - within, distance, &budget);
}

softdot_status sd_check_apart(const sd_view *output, const sd_view *other) {
    const bool reusable = output->reusable && other->reusable;
    if (!output->count || !other->count || (reusable && same_view(output, other)) ||
        !may_overlap(output, other))
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s at %p overlaps %s at %p; they must be %s",
                   output->name, (void *)output->data, other->name, (void *)other->data,
                   reusable ? "the same view or share no memory" : "in separate memory");
}
