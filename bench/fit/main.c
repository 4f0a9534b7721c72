/* softdot-fit: times rival plans for random products on the first GPU, fits the planner's constants
 * to them, and prints cuda/scaled_dot/costs.def. The linker puts this file between the backend and
 * its planner, so that it can ask for each plan in turn. */
#include <stdlib.h>

#include "bench/data.h"
#include "bench/fit/rivals.h"
#include "bench/fit/solve.h"
#include "bench/timing.h"

#define PRODUCTS 900
#define LARGEST 32768 /* N or K */
#define MOST_WEIGHTS (INT64_C(1) << 28)
#define MOST_ROWS 8192

static const sd_cuda_plan *wanted;
static sd_gpu gpu;
static timing planned;

/* The backend asks again, for a GPU with less, if cuBLASLt refuses a plan. */
// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses this name
void __wrap_sd_cuda_plan_dot(const sd_gpu *own, const sd_dot_problem *p, const sd_k_order *order,
                             sd_cuda_plan *plan) {
    if (!wanted)
        gpu = *own;
    if (wanted && own->library == gpu.library)
        *plan = *wanted;
    else
        __real_sd_cuda_plan_dot(own, p, order, plan);
    planned = (timing){*p, *plan, 0, 0};
}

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

typedef struct memory {
    buffer floats, codes, scales, float_scales, c;
} memory;

/* Float scales cost a kernel more than powers of two, and are what checkpoints have. */
static softdot_operand operand_of(softdot_dtype dtype, const memory *in, int64_t rows, int64_t k,
                                  bool across) {
    const bool quantized = sd_is_quantized(dtype);
    softdot_operand o = softdot_operand_matrix(quantized ? in->codes.data : in->floats.data,
                                               quantized ? in->scales.data : NULL, dtype, rows, k);
    if (dtype == SOFTDOT_FP8) {
        o.block_rows = o.block_columns = 128;
        o.scales = softdot_matrix(in->float_scales.data, SOFTDOT_F32, sd_ceil_div(rows, 128),
                                  sd_ceil_div(k, 128));
    }
    if (dtype == SOFTDOT_NVFP4)
        o.tensor_scale = softdot_matrix(in->float_scales.data, SOFTDOT_F32, 1, 1);
    if (sd_is_mx(dtype) && across)
        o.elements.strides[0] = 1, o.elements.strides[1] = rows;
    return o;
}

/* Half are layers as a server runs them. The others have any types, sizes and layouts. */
static job random_job(const machine *m, const memory *in, int number, uint64_t *state) {
    const softdot_dtype tokens[] = {SOFTDOT_BF16, SOFTDOT_BF16, SOFTDOT_BF16, SOFTDOT_E4M3,
                                    SOFTDOT_E4M3, SOFTDOT_E2M1, SOFTDOT_F16,  SOFTDOT_F32};
    const softdot_dtype weights[] = {SOFTDOT_E2M1,  SOFTDOT_E2M1, SOFTDOT_E2M1, SOFTDOT_E4M3,
                                     SOFTDOT_NVFP4, SOFTDOT_FP8,  SOFTDOT_E4M3, SOFTDOT_E2M3,
                                     SOFTDOT_INT8,  SOFTDOT_BF16};
    const bool layer = number % 2;
    const softdot_dtype a = layer ? SOFTDOT_BF16 : tokens[next_random(state) % COUNT(tokens)],
                        b = weights[next_random(state) % (layer ? 6 : COUNT(weights))];
    const int64_t least = layer ? 2048 : 512, grain = layer ? 64 : number % 8 ? 16 : 1;
    const int64_t rows = log_uniform(state, 1, layer ? 2048 : MOST_ROWS),
                  columns = log_uniform(state, (double)least, LARGEST) / grain * grain,
                  k = sd_round_up(
                      log_uniform(state, (double)least,
                                  (double)sd_min(MOST_WEIGHTS / columns, LARGEST / 2) - 128),
                      number % 3 ? 128 : 32);
    job j = {m, .options = SOFTDOT_SCALED_DOT_OPTIONS_INIT};
    j.a = operand_of(a, in, rows, k, !layer && next_random(state) % 4 == 0);
    j.b = operand_of(b, in, columns, k, !layer && next_random(state) % 4 == 0);
    j.c = softdot_matrix(in->c.data, layer || next_random(state) % 2 ? SOFTDOT_BF16 : SOFTDOT_F32,
                         rows, columns);
    j.options.precision = number % 10 ? SOFTDOT_PRECISION_EXACT : SOFTDOT_PRECISION_FAST;
    return j;
}

static int time_rivals(const job *j, int number, timing *timings) {
    static rivals of_route[ROUTES];
    wanted = NULL;
    run(j);
    const sd_dot_problem p = planned.p;
    find_rivals(&gpu, &p, of_route);
    int count = 0;
    for (const rivals *r = of_route; r < of_route + ROUTES; r++)
        for (int i = 0; i < r->count; i++) {
            result timed;
            wanted = &r->best[i].plan;
            race(j->m, (contender){"softdot", run, j}, NULL, 0, &timed);
            timings[count] = (timing){p, *wanted, 1e6 * timed.seconds, number};
            count += planned.plan.kernel == wanted->kernel;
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
    const memory in = {random_buffer(&m, SOFTDOT_BF16, 2 * MOST_WEIGHTS, 0, 0, 1),
                       random_buffer(&m, SOFTDOT_E4M3, MOST_WEIGHTS, 0, 0, 1),
                       random_buffer(&m, SOFTDOT_E8M0, MOST_WEIGHTS / 16, 0, 0, 1),
                       random_buffer(&m, SOFTDOT_F32, MOST_WEIGHTS / 1024, 0, 1, 0.1),
                       output_buffer(&m, SOFTDOT_F32, sizeof(float) * MOST_ROWS * LARGEST, 0)};
    static timing timings[PRODUCTS * (2 * MOST_RIVALS + ROUTES)];
    int count = 0;
    uint64_t state = 1;
    for (int i = 0; i < PRODUCTS; i++) {
        const job j = random_job(&m, &in, i, &state);
        count += time_rivals(&j, i, timings + count);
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
