/* The CUDA planner, with no GPU: every plan covers its problem within the device's limits. */
#include <inttypes.h>

#include "bench/fit/solve.h"
#include "cuda/scaled_dot/cublas/faults.h"
#include "cuda/scaled_dot/geometry.h"
#include "tests/cuda/gpus.h"
#include "tests/harness/test.h"

static int64_t log_uniform(double low, double high) {
    return (int64_t)(low * pow(high / low, (double)random_below(1000000) / 1e6));
}

/* [outer][length][inner], with gaps after each slab or none, at any alignment. */
static sd_problem random_softmax(void) {
    static _Alignas(256) char anchor[256];
    sd_problem problem = {
        SD_SOFTMAX, .softmax = {.finish = random_below(2) ? SD_FINISH_GRADIENT : SD_FINISH_SOFTMAX,
                                .scale = 1}};
    sd_softmax_problem *p = &problem.softmax;
    const softdot_dtype types[] = {SOFTDOT_F32, SOFTDOT_F16, SOFTDOT_BF16, SOFTDOT_F64};
    p->in_type = types[random_below(COUNT(types))];
    p->out_type = p->in_type != SOFTDOT_F64 && random_below(3) == 0 ? SOFTDOT_F32 : p->in_type;
    const int64_t grain = random_below(2) ? 8 : 1, gap = random_below(4) ? 0 : grain;
    p->length = sd_round_up(log_uniform(1, 4e9), grain);
    const int64_t inner =
        random_below(2) ? 1 : sd_round_up(log_uniform(2, 2 + 4e9 / (double)p->length), grain);
    const int64_t outer = log_uniform(1, 1 + 4e9 / (double)(p->length * inner));
    p->lines =
        (sd_loops){.rank = 1 + (outer > 1 && inner > 1), .count = outer * inner, .extent = {outer}};
    p->lines.extent[p->lines.rank - 1] = inner > 1 ? inner : outer;
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        const int64_t bytes = sd_softmax_bytes(p, v);
        p->data[v] = anchor + (grain == 1 ? random_below(8) * bytes : 0);
        p->step[v] = inner * bytes;
        p->lines.stride[0][v] = outer > 1 ? (p->length * inner + gap) * bytes : 0;
        if (inner > 1)
            p->lines.stride[p->lines.rank - 1][v] = bytes;
    }
    static sd_softmax_options options;
    options.stage = random_below(2)   ? SD_WHOLE_LINES
                    : random_below(2) ? SD_WRITES_STATS
                                      : SD_READS_STATS;
    options.reproducible = options.stage == SD_WHOLE_LINES && !sd_is_backward(p) &&
                           p->length <= SD_REPRODUCIBLE_LENGTH && random_below(2);
    options.present = (unsigned)random_below(2) << SD_MASK;
    problem.options = random_below(5) ? NULL : &options;
    if (problem.options && !sd_is_backward(p) && p->in_type == p->out_type && random_below(4) == 0)
        p->finish = SD_FINISH_LOGSUMEXP;
    describe("softmax %d to %d, backward %d, %" PRId64 " x %" PRId64 " x %" PRId64 ", gap %" PRId64,
             p->in_type, p->out_type, sd_is_backward(p), outer, p->length, inner, gap);
    return problem;
}

/* Dense bf16 rows with a causal mask and perhaps a cap, which the draws above seldom come near. */
static sd_problem random_attention(void) {
    static _Alignas(256) char anchor[256];
    static sd_softmax_options causal = {.causal = true, .present = 1U << SD_QUERY};
    causal.cap = random_below(2) ? 0 : 20;
    const int64_t rows = log_uniform(1, 1e6), keys = log_uniform(8, 1e5), pitch = 2 * keys;
    describe("attention, %" PRId64 " x %" PRId64, rows, keys);
    return (sd_problem){SD_SOFTMAX, .options = &causal,
                        .softmax = {.data = {anchor, anchor, anchor},
                                    .in_type = SOFTDOT_BF16,
                                    .out_type = SOFTDOT_BF16,
                                    .scale = 1,
                                    .length = keys,
                                    .step = {2, 2, 2},
                                    .lines = {1, rows, {rows}, {{pitch, pitch, pitch}}}}};
}

static sd_matrix random_matrix(int64_t rows, int64_t k) {
    static const softdot_dtype types[] = {SOFTDOT_F32,  SOFTDOT_F16,  SOFTDOT_BF16,
                                          SOFTDOT_BF16, SOFTDOT_E4M3, SOFTDOT_E2M3,
                                          SOFTDOT_E2M1, SOFTDOT_INT8, SOFTDOT_NVFP4};
    const softdot_dtype type = types[random_below(COUNT(types))];
    const int64_t unit = sd_unit_bytes(type);
    const bool across = random_below(4) == 0;
    return (sd_matrix){NULL,
                       NULL,
                       type,
                       across ? unit : sd_units(type, k) * unit,
                       across ? rows * unit : unit,
                       sd_scale_count(type, k),
                       .scale_stride = 1};
}

static sd_problem random_other(void) {
    sd_problem problem = {random_below(4) ? SD_SCALED_DOT
                                          : (sd_operation)(SD_QUANTIZE + random_below(2)),
                          .dot = {.m = 0}};
    const int64_t k = sd_round_up(log_uniform(1, 1e6), random_below(4) ? 32 : 1);
    if (problem.operation != SD_SCALED_DOT) {
        problem.convert = (sd_convert_problem){NULL,
                                               SOFTDOT_F32,
                                               4,
                                               4 * k,
                                               random_matrix(2, k),
                                               k,
                                               .rows = {.rank = 1, .count = log_uniform(1, 1e5)}};
        problem.convert.q.type = random_below(20) ? problem.convert.q.type : SOFTDOT_FP8;
        return problem;
    }
    sd_dot_problem *p = &problem.dot;
    const int64_t m = log_uniform(1, 3e5),
                  n = sd_round_up(log_uniform(1, 3e5), random_below(2) ? 16 : 1);
    const int64_t batch = random_below(2) ? 1 : log_uniform(1, 1 + 1e10 / (double)(m * n));
    *p = (sd_dot_problem){
        random_matrix(m, k),
        random_matrix(n, k),
        {.c = {NULL, SOFTDOT_F32, 4 * n, 4}},
        m,
        n,
        k,
        {1, batch, {batch}, {{4 * m * n, 0, 4 * m * k, m * k, 0, 4 * n * k, n * k}}},
        .fast = random_below(2),
        .reproducible = random_below(8) == 0,
        .in_chain = random_below(4) == 0};
    describe("dot %d x %d, %" PRId64 " x %" PRId64 " x %" PRId64 " x %" PRId64, p->a.type,
             p->b.type, batch, m, n, k);
    return problem;
}

static sd_problem random_model_step(void) {
    static const sd_operation operations[] = {SD_LOSS_ROWS, SD_SAMPLE, SD_TOP_K, SD_GLUE};
    static const sd_loss loss = {.steps = SD_LOSS_PICK};
    const int64_t rows = log_uniform(1, 1e6), columns = log_uniform(1, 1e6);
    sd_problem problem = {operations[random_below(COUNT(operations))], .loss = &loss};
    if (problem.operation == SD_GLUE)
        problem.glue = (sd_glue_problem){(sd_glue_step)random_below(SD_GLUE_COMBINE + 1), rows,
                                         .columns = columns};
    else
        problem.softmax = (sd_softmax_problem){.length = columns, .lines.count = rows};
    describe("operation %d on %" PRId64 " x %" PRId64, problem.operation, rows, columns);
    return problem;
}

static bool can_use(const sd_gpu *gpu, const sd_cuda_variant *v) {
    const bool hopper = v->scope == SD_SCOPE_CLUSTER || v->kernel == SD_CUDA_DOT_WGMMA_SMALL ||
                        v->kernel == SD_CUDA_DOT_WGMMA || v->kernel == SD_CUDA_DOT_WGMMA_BF16 ||
                        v->kernel == SD_CUDA_DOT_CUBLAS_FP8;
    return (!hopper || gpu->arch >= 90) &&
           (strncmp(v->name, "dot_cublas", 10) != 0 || gpu->library);
}

/* The elements of a line that the plan's registers hold. */
static int64_t capacity(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    const int64_t in = sd_softmax_bytes(p, SD_IN), lanes = plan->lanes * plan->segments;
    switch (plan->kernel) {
    case SD_CUDA_SOFTMAX_ROWS:
    case SD_CUDA_SOFTMAX_RAGGED: {
        const int64_t width = 16 / sd_softmax_bytes(p, SD_OUT);
        CHECK(plan->span * width <=
                  INT64_C(4) * plan->registers / (plan->options ? 4 : in) * plan->lanes,
              "a segment does not fit");
        return (plan->span * plan->segments - plan->skew) * width + width - 1;
    }
    case SD_CUDA_SOFTMAX_SWEEP:
        return (plan->span * plan->segments - plan->skew + 1) * (16 / in) - 1;
    case SD_CUDA_SOFTMAX_F64: return p->length;
    case SD_CUDA_SOFTMAX_ANY_STRIDES:
    case SD_CUDA_SOFTMAX_FLAT:
    case SD_CUDA_SOFTMAX_STRIPS: return lanes * plan->registers;
    case SD_CUDA_SOFTMAX_STAGED:
        CHECK(plan->depth == plan->lanes * plan->packs && plan->packs % 2 == 0, "uneven packs");
        return plan->span * plan->segments;
    default:
        CHECK(plan->depth <= (int64_t)plan->lanes * plan->registers /
                                 (plan->kernel == SD_CUDA_SOFTMAX_COLUMNS4 ? in : 1),
              "a round does not fit");
        return plan->span * plan->segments;
    }
}

static int threads_needed(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    switch (plan->kernel) {
    case SD_CUDA_SOFTMAX_FLAT:
    case SD_CUDA_SOFTMAX_STRIPS: return plan->lanes;
    case SD_CUDA_SOFTMAX_STAGED:
        return plan->pane.run ? plan->lanes * plan->lines * sd_softmax_bytes(p, SD_IN) / 16
                              : plan->lanes * plan->pane.across;
    default: return plan->lanes * plan->lines / (plan->kernel == SD_CUDA_SOFTMAX_COLUMNS4 ? 4 : 1);
    }
}

static void check_softmax_plan(const sd_gpu *gpu, const sd_problem *problem,
                               const sd_cuda_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const bool sliced = sd_options_of(problem)->stage != SD_WHOLE_LINES;
    CHECK(plan->threads <= SD_THREAD_LIMIT(sd_is_backward(p), plan->registers), "%d threads",
          plan->threads);
    CHECK(plan->scope != SD_SCOPE_CLUSTER || plan->segments <= gpu->max_cluster,
          "a cluster of %" PRId64, plan->segments);
    CHECK(plan->blocks / plan->segments * plan->lines >= p->lines.count,
          "some lines have no block");
    CHECK(capacity(p, plan) >= p->length, "a line does not fit");
    CHECK(threads_needed(p, plan) <= plan->threads, "some lanes have no thread");
    CHECK(plan->scope != SD_SCOPE_SPLIT || sliced || plan->shared_bytes > 0, "no room to merge");
    const int64_t bytes = p->lines.count * p->length * sd_softmax_bytes(p, SD_IN);
    CHECK(plan->workspace_bytes <= sd_max(bytes / 100, 4 << 20) + (sliced ? 8 * p->lines.count : 0),
          "%" PRId64 " bytes of scratch", plan->workspace_bytes);
}

static void check_dot_plan(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    CHECK(plan->workspace_bytes < (gpu->pools && !p->in_chain ? 511 : 124) * SD_MIB,
          "%" PRId64 " bytes of workspace", plan->workspace_bytes);
    CHECK(plan->order.splits <= gpu->max_cluster, "a cluster of %d", plan->order.splits);
    CHECK(plan->kernel != SD_CUDA_DOT_CUBLAS_FP8 || p->fast, "an exact product is in FP8");
}

/* With `whole`, every kernel that the GPU can run must also be chosen. */
static void check_device(const sd_gpu *gpu, bool whole) {
    bool reached[128] = {false};
    for (int trial = 0; trial < (whole ? 200000 : 40000); trial++) {
        const sd_problem problem = trial % 100 == 1  ? random_model_step()
                                   : trial % 20 == 2 ? random_attention()
                                   : trial % 10      ? random_softmax()
                                                     : random_other();
        sd_cuda_plan plan;
        sd_cuda_make_plan(gpu, &problem, &plan);
        const sd_cuda_variant *variant = sd_cuda_variant_of(&plan);
        if (!CHECK(variant->name, "no kernel %d, scope %d, %d registers", plan.kernel, plan.scope,
                   plan.registers))
            continue;
        reached[variant - sd_cuda_variants] = true;
        CHECK(plan.threads >= SD_WARP && plan.threads <= 1024 && plan.threads % SD_WARP == 0,
              "%d threads", plan.threads);
        CHECK(plan.blocks >= 1 && plan.blocks <= INT32_MAX, "%" PRId64 " blocks", plan.blocks);
        CHECK(plan.shared_bytes + SD_STATIC_SHARED <= gpu->shared_bytes,
              "%d bytes of shared memory", plan.shared_bytes);
        if (problem.operation == SD_SOFTMAX)
            check_softmax_plan(gpu, &problem, &plan);
        else if (problem.operation == SD_SCALED_DOT)
            check_dot_plan(gpu, &problem.dot, &plan);
    }
    describe("coverage");
    for (const sd_cuda_variant *v = sd_cuda_variants; v->name; v++)
        CHECK(reached[v - sd_cuda_variants] ? can_use(gpu, v) : !whole || !can_use(gpu, v),
              "%s is %s", v->name,
              reached[v - sd_cuda_variants] ? "used without what it needs" : "never used");
}

static void plans_fit_an_h100(void) {
    check_device(&h100, true);
}
static void plans_fit_an_a100(void) {
    check_device(&a100, true);
}
static void plans_fit_an_l4(void) {
    check_device(&l4, true);
}

static void plans_fit_an_h100_that_loaded_the_ptx(void) {
    sd_gpu gpu = h100;
    gpu.arch = 80;
    gpu.max_cluster = 1;
    check_device(&gpu, true);
}

static void plans_fit_a_part_of_an_h100(void) {
    const int parts[][2] = {{64, 8}, {16, 8}, {16, 4}, {8, 2}, {2, 1}};
    for (int i = 0; i < COUNT(parts); i++) {
        sd_gpu gpu = h100;
        gpu.multiprocessors = parts[i][0];
        gpu.max_cluster = parts[i][1];
        check_device(&gpu, false);
    }
}

static void plans_fit_a_gpu_without_pools(void) {
    sd_gpu gpu = h100;
    gpu.pools = false;
    check_device(&gpu, true);
}

static void cublaslts_splits_keep_all_of_k(void) {
    CHECK(sd_blas_split_drops_elements(32776, 16), "the known fault goes unseen");
    CHECK(sd_blas_safe_splits(32768, 16) == 16 && sd_blas_safe_splits(4096, 3) == 3,
          "a safe split is given up");
    for (int64_t k = 1; k < 70000; k++)
        for (int64_t wanted = 1; wanted <= 40; wanted++) {
            const int64_t splits = sd_blas_safe_splits(k, wanted);
            if (!CHECK(splits >= 1 && splits <= wanted && (k % splits == 0 || k / splits % 8 != 0),
                       "K = %" PRId64 " is split %" PRId64 " ways", k, splits))
                return;
        }
}

static void cublaslt_is_kept_from_layouts_that_it_misreads(void) {
    const int64_t n = 4096, matrix = 2 * n * n;
    const sd_matrix bf16 = {.type = SOFTDOT_BF16, .row_stride = 2 * n, .unit_stride = 2};
    sd_dot_problem p = {bf16,
                        bf16,
                        {.c = {NULL, SOFTDOT_F32, 4 * n, 4}},
                        n,
                        n,
                        n,
                        .batch = {1, 3, {3}, {{[SD_C] = 2 * matrix, [SD_A] = matrix}}}};
    sd_gpu sm120 = l4;
    sm120.generation = 12;
    CHECK(sd_cublas_geometry(&h100, &p, false).piece.batch == 3, "a shared B is not batched");
    for (int64_t stride = 0; stride <= matrix; stride += matrix / 2) {
        p.batch.stride[0][SD_B] = stride;
        CHECK(sd_cublas_geometry(&sm120, &p, false).piece.batch == (stride == matrix ? 3 : 1),
              "a batch of B that lies %" PRId64 " bytes apart", stride);
    }
    CHECK(sd_panel_layout_of(&p, SD_A, n, SOFTDOT_BF16).in_place, "plain bf16 is copied");
    p.a.row_stride = p.out.c.row_stride = INT64_C(1) << 31;
    CHECK(!sd_panel_layout_of(&p, SD_A, n, SOFTDOT_BF16).in_place &&
              sd_cublas_geometry(&h100, &p, false).staged_c,
          "rows 2 GiB apart reach cuBLASLt");
}

static sd_dot_problem product_of(softdot_dtype a, softdot_dtype b, int64_t m, int64_t n,
                                 int64_t k) {
    static _Alignas(256) uint8_t anchor[256];
    sd_dot_problem p = {.out.c = {NULL, SOFTDOT_BF16, 2 * n, 2},
                        .m = m,
                        .n = n,
                        .k = k,
                        .batch = {1, 1, {1}, {{0}}}};
    for (int i = 0; i < 2; i++) {
        const softdot_dtype type = i ? b : a;
        *(i ? &p.b : &p.a) = (sd_matrix){NULL,
                                         sd_is_mx(type) ? anchor : NULL,
                                         type,
                                         sd_units(type, k) * sd_unit_bytes(type),
                                         sd_unit_bytes(type),
                                         k / 32,
                                         .scale_stride = 1};
    }
    return p;
}

static void an_order_of_k_can_be_required_at_any_m(void) {
    const int64_t weights[][2] = {{14336, 4096}, {5760, 2880}, {1024, 16384}},
                  first_rows[] = {1, 128};
    for (int variant = 0; variant < 2 * COUNT(weights); variant++) {
        sd_dot_problem p = product_of(SOFTDOT_BF16, SOFTDOT_E2M1, first_rows[variant % 2],
                                      weights[variant / 2][0], weights[variant / 2][1]);
        sd_cuda_plan first, plan;
        sd_cuda_plan_dot(&h100, &p, NULL, &first);
        for (p.m = 1; p.m <= 600; p.m++) {
            sd_cuda_plan_dot(&h100, &p, &first.order, &plan);
            if (!CHECK(plan.order.route == first.order.route &&
                           plan.order.splits == first.order.splits &&
                           plan.order.chains == first.order.chains &&
                           plan.order.swapped == first.order.swapped,
                       "variant %d changes its order at M = %" PRId64, variant, p.m))
                break;
        }
    }
}

/* Timings that come from other constants must lead the fit to estimates that match them. */
static void the_costs_can_be_fitted_again(void) {
    sd_dot_costs truth = sd_fitted_costs, fitted = sd_fitted_costs;
    truth.memory_speed *= 0.6, truth.wgmma_column *= 1.7, truth.stream_launch *= 2,
        truth.cublas_speed *= 1.4;
    static timing timings[300];
    for (int i = 0; i < COUNT(timings); i++) {
        timing *t = &timings[i];
        t->p = product_of(SOFTDOT_BF16, i % 2 ? SOFTDOT_E2M1 : SOFTDOT_E4M3, log_uniform(1, 8192),
                          8 * log_uniform(64, 2048), 128 * log_uniform(4, 128));
        const sd_k_order order = {(sd_dot_route)random_below(SD_ROUTE_CUBLAS + 1), 1, 1, false};
        sd_cuda_plan_dot(&h100, &t->p, &order, &t->plan);
        t->microseconds = sd_dot_time(&truth, &h100, &t->p, &t->plan);
        t->product = i;
    }
    const double before = fit_error(&fitted, &h100, timings, COUNT(timings));
    fit_costs(&fitted, &h100, timings, COUNT(timings));
    const double after = fit_error(&fitted, &h100, timings, COUNT(timings));
    CHECK(before > 0.1 && after < 0.02, "the error goes from %.3f to %.3f", before, after);
}

const test_case planner_cases[] = {
    CASE(an_order_of_k_can_be_required_at_any_m),
    CASE(the_costs_can_be_fitted_again),
    CASE(plans_fit_an_h100),
    CASE(plans_fit_an_a100),
    CASE(plans_fit_an_l4),
    CASE(plans_fit_an_h100_that_loaded_the_ptx),
    CASE(plans_fit_a_part_of_an_h100),
    CASE(plans_fit_a_gpu_without_pools),
    CASE(cublaslts_splits_keep_all_of_k),
    CASE(cublaslt_is_kept_from_layouts_that_it_misreads),
    END_OF_CASES,
};
