/* Runs the glue between a chain's products. */
#include "backends/glue/steps.h"
#include "cpu/device.h"

#define GRAIN 8192 /* elements */

/* A counting sort. bounds[g + 1] is where group g's next pair goes, and so ends up as its end. */
static void sort_pairs(const sd_glue_problem *p) {
    const sd_routing *r = &p->routing;
    const int32_t pairs = (int32_t)(r->tokens * r->pairs);
    int32_t *next = r->bounds + 1;
    memset(r->bounds, 0, (size_t)(r->groups + 2) * sizeof *r->bounds);
    for (int32_t pair = 0; pair < pairs; pair++)
        next[r->slot_of[pair] = sd_group_of(p, pair)]++;
    for (int32_t g = 0, start = 0; g <= r->groups; g++) {
        const int32_t count = next[g];
        next[g] = start, start += count;
    }
    for (int32_t pair = 0; pair < pairs; pair++) {
        r->slot_of[pair] = next[r->slot_of[pair]]++;
        r->pair_in[r->slot_of[pair]] = pair;
    }
    next[r->groups] = false;
}

static void items_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    /* With its own copy, the compiler knows that no store changes the problem. */
    const sd_glue_problem p = *(const sd_glue_problem *)argument;
    for (int64_t item = sd_max(begin, sd_first_glue_item(&p)); item < end; item++) {
        const double sum = sd_run_glue(p.step, (sd_glue_part){&p, item, 0, 1});
        if (sd_glue_has_sum(p.step))
            sd_end_glue(&p, item, sum);
    }
}

static void find_bounds(const sd_glue_problem *p, int threads) {
    bool bad = false;
    for (int g = 0; g < p->routing.groups; g++)
        bad |= sd_is_bad_offset(p, g);
    for (int g = 0; g < p->routing.groups + 2; g++)
        p->routing.bounds[g] = sd_bound_from(p, g, bad);
    sd_glue_problem fill = *p;
    fill.step = SD_GLUE_FILL, fill.clears = true, fill.items = p->routing.tokens;
    sd_parallel(threads, fill.items, items_task, &fill);
}

static void run_glue(const sd_cpu_job *job) {
    const sd_glue_problem *p = &job->problem->glue;
    if (p->step == SD_GLUE_SORT)
        sort_pairs(p);
    else if (p->step == SD_GLUE_BOUNDS)
        find_bounds(p, job->plan->threads);
    else
        sd_parallel(job->plan->threads, p->items, items_task, p);
}

void sd_cpu_plan_glue(const sd_cpu *cpu, const sd_glue_problem *p, sd_cpu_plan *plan) {
    plan->kernel = "glue";
    plan->run = run_glue;
    plan->threads = sd_threads_for(cpu, (double)p->items * (double)(p->columns + 8), GRAIN);
}
