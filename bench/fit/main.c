/* softdot-fit: times random products on every route of the first GPU, fits the planner's constants
 * to them, and prints cuda/scaled_dot/costs.def. The linker puts this file between the backend and
 * its planner, so that it can ask for each order of K in turn. */
#include <math.h>
#include <stdlib.h>

#include "bench/data.h"
#include "bench/fit/solve.h"
#include "bench/timing.h"
#include "cuda/scaled_dot/geometry.h"

#define PRODUCTS 400
#define ORDERS 24   /* for each product */
#define SLOWEST 1.5 /* times the best estimate; slower plans are not worth timing */
#define LARGEST 16384
#define MOST_ROWS 8192

static const sd_k_order *wanted;
static int weight_rows; /* of the wgmma kernel's tiles, or 0 for the planner's */
static sd_gpu gpu;
static timing planned;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
void __real_sd_cuda_plan_dot(const sd_gpu *own, const sd_dot_problem *p, const sd_k_order *order,
                             sd_cuda_plan *plan);

void __wrap_sd_cuda_plan_dot(const sd_gpu *own, const sd_dot_problem *p, const sd_k_order *order,
                             sd_cuda_plan *plan) {
    __real_sd_cuda_plan_dot(own, p, wanted ? wanted : order, plan);
    if (wanted && weight_rows && plan->order.route == SD_ROUTE_WGMMA)
        *plan = sd_wgmma_geometry(own, p, plan->panel_columns, weight_rows, wanted->splits);
    gpu = *own;
    planned = (timing){plan->order.swapped ? sd_dot_swapped(p) : *p, *plan, 0};
}
// NOLINTEND(bugprone-reserved-identifier)

typedef struct job {
    const machine *m;
    softdot_operand a, b;
    softdot_tensor c;
    softdot_scaled_dot_options options;
} job;

static void run(const void *argument) {
    const job *j = argument;
    must(softdot_scaled_dot(j->m->ctx, &j->a, &j->b, &j->c, &j->options, NULL));
}

static double estimate(const job *j, const sd_k_order *order) {
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    wanted = order;
    must(softdot_scaled_dot(j->m->ctx, &j->a, &j->b, &j->c, &j->options,
                            &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    return sd_dot_time(&sd_fitted_costs, &gpu, &planned.p, &planned.plan);
}

/* One in four MX operands is stored [K, rows]. */
static softdot_operand random_operand(uint64_t *state, softdot_dtype dtype, const buffer *data,
                                      const buffer *scales, int64_t rows, int64_t k) {
    softdot_operand o = softdot_operand_matrix(
        data->data, sd_is_quantized(dtype) ? scales->data : NULL, dtype, rows, k);
    if (dtype == SOFTDOT_FP8) {
        o.block_rows = o.block_columns = 128;
        o.scales =
            softdot_matrix(scales->data, SOFTDOT_E8M0, sd_ceil_div(rows, 128), sd_ceil_div(k, 128));
    }
    if (sd_is_mx(dtype) && next_random(state) % 4 == 0)
        o.elements.strides[0] = 1, o.elements.strides[1] = rows;
    return o;
}

static int time_orders(const job *j, uint64_t *state, timing *timings) {
    const double best = estimate(j, NULL);
    int count = 0;
    for (int i = 0; i < ORDERS; i++) {
        const sd_dot_route route = i <= SD_ROUTE_CUBLAS ? (sd_dot_route)i
                                   : i % 2              ? SD_ROUTE_STREAM
                                                        : SD_ROUTE_WGMMA;
        const sd_k_order order = {
            route, i <= SD_ROUTE_CUBLAS ? 1 : 1 + (int)(next_random(state) % 4),
            route == SD_ROUTE_STREAM ? 1 + (int)(next_random(state) % 4) : 1, false};
        weight_rows = i <= SD_ROUTE_CUBLAS ? 0 : 64 * (1 + (int)(next_random(state) % 4));
        if (estimate(j, &order) > SLOWEST * best || planned.plan.order.route != route)
            continue;
        result r;
        race(j->m, (contender){"softdot", run, j}, NULL, 0, &r);
        timings[count] = planned;
        timings[count++].microseconds = 1e6 * r.seconds;
    }
    return count;
}

int main(int argc, char **argv) {
    if (argc > 1)
        fail("%s takes no arguments. It prints new constants for cuda/scaled_dot/costs.def",
             argv[0]);
    machine m = {.gpu = true, .repeats = 5};
    must(softdot_create("cuda", NULL, &m.ctx));
    gpu_start("cuda:0");
    const size_t most = (size_t)LARGEST * LARGEST;
    const buffer floats = random_buffer(&m, SOFTDOT_BF16, 2 * most, 0, 0, 1),
                 codes = random_buffer(&m, SOFTDOT_E4M3, most, 0, 0, 1),
                 scales = random_buffer(&m, SOFTDOT_E8M0, most / 16, 0, 0, 1),
                 c = output_buffer(&m, SOFTDOT_F32, 2 * most, 0);
    static timing timings[PRODUCTS * ORDERS];
    int count = 0;
    uint64_t state = 1;
    for (int i = 0; i < PRODUCTS; i++) {
        const softdot_dtype tokens[] = {SOFTDOT_BF16, SOFTDOT_BF16, SOFTDOT_BF16, SOFTDOT_E4M3,
                                        SOFTDOT_E2M1, SOFTDOT_F16,  SOFTDOT_F32};
        const softdot_dtype weights[] = {SOFTDOT_E2M1, SOFTDOT_E2M1,  SOFTDOT_E4M3, SOFTDOT_E2M3,
                                         SOFTDOT_INT8, SOFTDOT_NVFP4, SOFTDOT_FP8,  SOFTDOT_BF16};
        const softdot_dtype a = tokens[next_random(&state) % COUNT(tokens)],
                            b = weights[next_random(&state) % COUNT(weights)];
        const int64_t rows = log_uniform(&state, 1, MOST_ROWS),
                      columns =
                          log_uniform(&state, 512, LARGEST) / (i % 4 ? 16 : 1) * (i % 4 ? 16 : 1),
                      k = log_uniform(&state, 512, LARGEST) / 32 * 32;
        job j = {&m,
                 random_operand(&state, a, sd_is_quantized(a) ? &codes : &floats, &scales, rows, k),
                 .options = SOFTDOT_SCALED_DOT_OPTIONS_INIT};
        j.b = random_operand(&state, b, sd_is_quantized(b) ? &codes : &floats, &scales, columns, k);
        j.c = softdot_matrix(c.data, i % 3 ? SOFTDOT_BF16 : SOFTDOT_F32, rows, columns);
        j.options.precision = i % 5 ? SOFTDOT_PRECISION_EXACT : SOFTDOT_PRECISION_FAST;
        count += time_orders(&j, &state, timings + count);
    }

    sd_dot_costs costs = sd_fitted_costs;
    fit_costs(&costs, &gpu, timings, count);
    fprintf(stderr,
            "%d timings on %s: the typical error of an estimate goes from %.1f%% to %.1f%%\n",
            count, softdot_describe(m.ctx), 100 * fit_error(&sd_fitted_costs, &gpu, timings, count),
            100 * fit_error(&costs, &gpu, timings, count));
    printf("/* The constants of costs.c, fitted to %s. softdot-fit prints this file again. */\n",
           softdot_describe(m.ctx));
#define COST(name, value, meaning) printf("COST(%s, %.3g, \"%s\")\n", #name, costs.name, meaning);
#include "cuda/scaled_dot/costs.def"
    return EXIT_SUCCESS;
}
