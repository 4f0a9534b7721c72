/* The CUDA planner, with no GPU: every plan covers its problem within the device's limits. */
#include <inttypes.h>

#include "cuda/plan.h"
#include "tests/harness/test.h"

static const sd_gpu h100 = {90, 132, 16, 227 << 10}, a100 = {80, 108, 1, 163 << 10},
                    l4 = {80, 58, 1, 99 << 10};

static int64_t log_uniform(double low, double high) {
    return (int64_t)(low * pow(high / low, (double)random_below(1000000) / 1e6));
}

/* [outer][length][inner], with gaps after each slab or none, at any alignment. */
static sd_problem random_softmax(void) {
    static _Alignas(256) char anchor[256];
    sd_problem problem = {SD_SOFTMAX, .softmax = {.backward = random_below(2), .scale = 1}};
    sd_softmax_problem *p = &problem.softmax;
    p->in_type = (softdot_dtype)(SOFTDOT_F32 + random_below(4));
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
    describe("softmax %d to %d, backward %d, %" PRId64 " x %" PRId64 " x %" PRId64 ", gap %" PRId64,
             p->in_type, p->out_type, p->backward, outer, p->length, inner, gap);
    return problem;
}

static sd_problem random_other(void) {
    sd_problem problem = {(sd_operation)(SD_QUANTIZE + random_below(3)), .dot = {.c = NULL}};
    if (problem.operation != SD_SCALED_DOT) {
        problem.convert.k = log_uniform(1, 1e5);
        problem.convert.rows.count = log_uniform(1, 1e5);
        return problem;
    }
    problem.dot.a.type = (softdot_dtype)(SOFTDOT_F32 + random_below(3));
    problem.dot.b.type = (softdot_dtype)(SOFTDOT_E4M3 + random_below(6));
    problem.dot.m = log_uniform(1, 3e4);
    problem.dot.n = log_uniform(1, 3e4);
    problem.dot.k = log_uniform(1, 3e4);
    problem.dot.batch.count = log_uniform(1, 20);
    return problem;
}

/* The elements of a line that the plan's registers hold. */
static int64_t capacity(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    const int64_t in = sd_softmax_bytes(p, SD_IN), lanes = plan->lanes * plan->segments;
    switch (plan->kernel) {
    case SD_CUDA_ROWS:
    case SD_CUDA_RAGGED: {
        const int64_t width = 16 / sd_softmax_bytes(p, SD_OUT);
        CHECK(plan->span * width <= INT64_C(4) * plan->registers / in * plan->lanes,
              "a segment does not fit");
        return (plan->span * plan->segments - plan->skew) * width + width - 1;
    }
    case SD_CUDA_F64: return p->length;
    default:
        return plan->scope == SD_SCOPE_SPLIT
                   ? plan->span * plan->segments
                   : lanes * plan->registers / (plan->kernel == SD_CUDA_COLUMNS ? in : 1);
    }
}

static void check_softmax_plan(const sd_gpu *gpu, const sd_softmax_problem *p,
                               const sd_cuda_plan *plan) {
    CHECK(plan->threads <= sd_cuda_thread_limit(p->backward, plan->registers), "%d threads",
          plan->threads);
    CHECK(plan->scope != SD_SCOPE_CLUSTER || plan->segments <= gpu->max_cluster,
          "a cluster of %" PRId64, plan->segments);
    CHECK(plan->blocks / plan->segments * plan->lines >= p->lines.count,
          "some lines have no block");
    CHECK(capacity(p, plan) >= p->length, "a line does not fit");
    CHECK(plan->kernel == SD_CUDA_FLAT ||
              plan->lanes * plan->lines / (plan->kernel == SD_CUDA_COLUMNS ? 4 : 1) <=
                  plan->threads,
          "some lanes have no thread");
    CHECK(plan->scope != SD_SCOPE_SPLIT || plan->kernel == SD_CUDA_RAGGED || plan->shared_bytes > 0,
          "no room to merge");
    const int64_t bytes = p->lines.count * p->length * sd_softmax_bytes(p, SD_IN);
    CHECK(plan->workspace_bytes <= sd_max(bytes / 100, 4 << 20), "%" PRId64 " bytes of scratch",
          plan->workspace_bytes);
}

static void check_device(const sd_gpu *gpu) {
    bool reached[128] = {false};
    for (int trial = 0; trial < 200000; trial++) {
        const sd_problem problem = trial % 10 ? random_softmax() : random_other();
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
            check_softmax_plan(gpu, &problem.softmax, &plan);
    }
    describe("coverage");
    for (const sd_cuda_variant *v = sd_cuda_variants; v->name; v++)
        CHECK(reached[v - sd_cuda_variants] ==
                  (v->scope != SD_SCOPE_CLUSTER || gpu->max_cluster > 1),
              "%s is %s", v->name,
              reached[v - sd_cuda_variants] ? "used without clusters" : "never used");
}

static void plans_fit_an_h100(void) {
    check_device(&h100);
}
static void plans_fit_an_a100(void) {
    check_device(&a100);
}
static void plans_fit_an_l4(void) {
    check_device(&l4);
}

const test_case planner_cases[] = {CASE(plans_fit_an_h100), CASE(plans_fit_an_a100),
                                   CASE(plans_fit_an_l4), END_OF_CASES};
