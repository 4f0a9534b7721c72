/* A grouped product. Each group is a dense problem, whose size is known only when the call runs. So
 * there is a dense plan for each range of sizes, and the threads share the tiles of all groups. */
#include "cpu/scaled_dot/tile.h"

#define SIZES 4

/* The most rows for which each plan but the last serves. */
static const int64_t most_rows[SIZES] = {4, 8, 64, SD_LARGEST_TILE};

typedef struct grouped {
    const sd_cpu_job *job;
    sd_cpu_plan plans[SIZES];
    int64_t *cost_before; /* each group, and then the end */
} grouped;

static sd_dot_problem dense_problem(const sd_dot_problem *p, int64_t rows, int64_t matrices) {
    sd_dot_problem dense = *p;
    *(p->groups.along_k ? &dense.k : &dense.m) = rows;
    dense.groups.bounds = NULL;
    dense.batch = (sd_loops){1, matrices, .extent = {matrices}};
    return dense;
}

static sd_dot_problem group_problem(const sd_dot_problem *p, int g) {
    const int64_t first = p->groups.bounds[g];
    sd_dot_problem own = dense_problem(p, p->groups.bounds[g + 1] - first, 1);
    int64_t offset[SD_DOT_VIEWS];
    sd_loop_offsets(&p->batch, g, SD_DOT_VIEWS, offset);
    offset[SD_A] += first * (p->groups.along_k ? p->a.unit_stride : p->a.row_stride);
    offset[SD_A_SCALES] += first * p->a.scale_row_stride;
    offset[SD_A_TENSOR_SCALE] += first * p->a.tensor_scale_stride;
    offset[SD_B] += p->groups.along_k ? first * p->b.unit_stride : 0;
    own.out = sd_output_at(&p->out, offset + SD_C, p->groups.along_k ? 0 : first, 0);
    if (own.k > 0)
        own.a = sd_matrix_at(&p->a, offset + SD_A), own.b = sd_matrix_at(&p->b, offset + SD_B);
    return own;
}

/* A thread's scratch has a part for each plan. Returns its bytes. */
static int64_t make_plans(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plans) {
    int64_t bytes = 0;
    for (int size = 0; size < (p->groups.along_k ? 1 : SIZES); size++) {
        const int64_t rows = p->groups.along_k ? p->k : sd_min(most_rows[size], p->m);
        sd_dot_problem dense = dense_problem(
            p, rows, p->groups.along_k ? p->batch.count : sd_min(p->batch.count, p->m / rows));
        dense.reproducible |= p->groups.along_k; /* that plan does not depend on K */
        plans[size] = (sd_cpu_plan){.kernel = NULL};
        sd_cpu_plan_dot(cpu, &dense, &plans[size]);
        plans[size].shared_bytes = bytes;
        bytes += sd_round_up(plans[size].thread_bytes, SD_ALIGNMENT);
    }
    return bytes;
}

static const sd_cpu_plan *plan_for(const grouped *all, const sd_dot_problem *own) {
    int size = 0;
    while (!all->job->problem->dot.groups.along_k && size < SIZES - 1 && own->m > most_rows[size])
        size++;
    return &all->plans[size];
}

/* Packing a row costs about as much as multiplying it by several. */
static int64_t cost_of(const sd_dot_problem *own, const sd_cpu_plan *plan, bool along_k) {
    const int64_t tiles = sd_dot_tile_count(own, plan);
    const int64_t columns = plan->swapped ? plan->tile_rows : plan->tile_columns;
    const int64_t rows = sd_min(own->m, plan->swapped ? plan->tile_columns : plan->tile_rows);
    return tiles * (along_k ? own->k + 8 : (rows + 4) * sd_min(columns, own->n));
}

/* An item is a unit of cost, and a tile belongs to the range in which its first unit lies. */
static void groups_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const grouped *all = argument;
    const sd_dot_problem *p = &all->job->problem->dot;
    for (int g = 0; g < p->batch.count && all->cost_before[g] < end; g++) {
        const int64_t start = all->cost_before[g], cost = all->cost_before[g + 1] - start;
        if (cost == 0 || start + cost <= begin)
            continue;
        const sd_problem own = {SD_SCALED_DOT, .dot = group_problem(p, g)};
        sd_cpu_job job = *all->job;
        job.problem = &own, job.plan = plan_for(all, &own.dot);
        const int64_t tiles = sd_dot_tile_count(&own.dot, job.plan), each = cost / tiles;
        sd_tiles_task(&job, thread, sd_ceil_div(sd_max(begin - start, 0), each),
                      sd_min(sd_ceil_div(end - start, each), tiles));
    }
}

static void run_groups(const sd_cpu_job *job) {
    const sd_dot_problem *p = &job->problem->dot;
    grouped all = {job, .cost_before = (void *)job->workspace};
    make_plans(job->cpu, p, all.plans);
    for (int size = 0; size < SIZES && all.plans[size].kernel; size++) {
        sd_cpu_plan *plan = &all.plans[size];
        plan->shared_bytes += job->plan->shared_bytes;
        plan->thread_bytes = job->plan->thread_bytes, plan->threads = job->plan->threads;
        sd_forget_decoded(
            &(sd_cpu_job){job->cpu, job->kernels, job->problem, plan, job->workspace});
    }
    all.cost_before[0] = 0;
    for (int g = 0; g < p->batch.count; g++) {
        const sd_dot_problem own = group_problem(p, g);
        all.cost_before[g + 1] =
            all.cost_before[g] + cost_of(&own, plan_for(&all, &own), p->groups.along_k);
    }
    sd_parallel(job->plan->threads, all.cost_before[p->batch.count], groups_task, &all);
}

void sd_plan_groups(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan) {
    sd_cpu_plan plans[SIZES];
    plan->kernel = "dot_groups";
    plan->run = run_groups;
    plan->shared_bytes = (p->batch.count + 1) * (int64_t)sizeof(int64_t);
    plan->thread_bytes = make_plans(cpu, p, plans);
    plan->threads = (int)sd_min(plan->threads, SD_CPU_WORKSPACE / plan->thread_bytes);
}
