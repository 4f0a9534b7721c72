/* The plans for typical calls on three GPUs, compared with plans.txt so that a changed choice shows
 * in review. SOFTDOT_UPDATE_PLANS=1 writes that file again. The linker hands this file each call's
 * problem, so no GPU and no data are needed. */
#include <inttypes.h>

#include "api/dispatch.h"
#include "tests/cuda/gpus.h"
#include "tests/harness/array.h"

#define F32 SOFTDOT_F32
#define BF16 SOFTDOT_BF16
#define E4M3 SOFTDOT_E4M3
#define E2M1 SOFTDOT_E2M1

static _Alignas(256) char anchor[256];
static _Thread_local FILE *listing;

static void list_plan(const char *gpu_name, const sd_gpu *gpu, const sd_problem *problem) {
    sd_cuda_plan plan;
    sd_cuda_make_plan(gpu, problem, &plan);
    fprintf(listing, "  %-4s  %-30s %7" PRId64 " x %4d threads, %6d B shared", gpu_name,
            sd_cuda_variant_of(&plan)->name, plan.blocks, plan.threads, plan.shared_bytes);
    if (plan.segments > 1 || plan.order.splits > 1)
        fprintf(listing, ", %" PRId64 " ways", plan.segments + plan.order.splits);
    if (plan.workspace_bytes)
        fprintf(listing, ", %" PRId64 " B workspace", plan.workspace_bytes);
    fputs(plan.order.swapped ? ", swapped\n" : "\n", listing);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
softdot_status __real_sd_dispatch(const sd_call *call, const sd_problem *problem);

softdot_status __wrap_sd_dispatch(const sd_call *call, const sd_problem *problem) {
    if (!listing)
        return __real_sd_dispatch(call, problem);
    list_plan("H100", &h100, problem);
    list_plan("A100", &a100, problem);
    list_plan("L4", &l4, problem);
    return SOFTDOT_OK;
}
// NOLINTEND(bugprone-reserved-identifier)

typedef enum variety { PLAIN, BACKWARD, MASKED, CAUSAL, REPRODUCIBLE } variety;

static void list_softmax(variety v, softdot_dtype dtype, shape s, int axis) {
    static const char *const names[] = {"softmax", "backward", "masked softmax", "causal softmax",
                                        "reproducible softmax"};
    fprintf(listing, "%s of %s %s, axis %d\n", names[v], dtype_name(dtype), shape_text(s), axis);
    const softdot_tensor x = softdot_contiguous(anchor, dtype, s.rank, s.extent);
    const softdot_tensor mask = softdot_contiguous(anchor, SOFTDOT_BOOL, 1, &s.extent[s.rank - 1]);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = axis;
    options.mask = v == MASKED ? &mask : NULL;
    options.causal = v == CAUSAL;
    options.reproducible = v == REPRODUCIBLE;
    CHECK_OK(v == BACKWARD ? softdot_softmax_backward(target, &x, &x, &x, &options, NULL)
                           : softdot_softmax(target, &x, &x, &options, NULL));
}

static void list_softmaxes(void) {
    const int64_t rows[][2] = {{4, 64},        {32768, 256},  {32768, 4096},
                               {32768, 65536}, {8192, 50257}, {262144, 197},
                               {1048576, 10},  {1, 131072},   {2, 4000000}};
    for (int i = 0; i < COUNT(rows); i++)
        list_softmax(PLAIN, BF16, SHAPE(rows[i][0], rows[i][1]), 1);
    list_softmax(PLAIN, F32, SHAPE(4096, 12288), 1);
    list_softmax(PLAIN, SOFTDOT_F64, SHAPE(4096, 1024), 1);
    list_softmax(BACKWARD, BF16, SHAPE(32768, 512), 1);
    list_softmax(BACKWARD, BF16, SHAPE(8192, 50257), 1);
    list_softmax(BACKWARD, F32, SHAPE(16384, 131072), 1);

    const int64_t columns[][2] = {
        {512, 10}, {131072, 10}, {4096, 128}, {2048, 4096}, {65536, 1024}};
    for (int i = 0; i < COUNT(columns); i++)
        list_softmax(PLAIN, F32, SHAPE(columns[i][0], columns[i][1]), 0);
    list_softmax(PLAIN, BF16, SHAPE(16, 21, 250001), 1);
    list_softmax(PLAIN, BF16, SHAPE(3000, 9001), 0);
    list_softmax(BACKWARD, F32, SHAPE(8192, 1024), 0);

    list_softmax(CAUSAL, BF16, SHAPE(64, 2048, 2048), 2);
    list_softmax(CAUSAL, BF16, SHAPE(6144, 128, 128), 2);
    list_softmax(MASKED, BF16, SHAPE(262144, 197), 1);
    list_softmax(MASKED, F32, SHAPE(64, 128256), 1);
    list_softmax(MASKED, F32, SHAPE(512, 4096), 0);
    list_softmax(REPRODUCIBLE, BF16, SHAPE(32768, 1024), 1);
    list_softmax(REPRODUCIBLE, BF16, SHAPE(8192, 50257), 1);
    list_softmax(REPRODUCIBLE, BF16, SHAPE(1, 131072), 1);
    list_softmax(REPRODUCIBLE, F32, SHAPE(8192, 1024), 0);
    list_softmax(REPRODUCIBLE, F32, SHAPE(131072, 128), 0);
}

static softdot_operand operand_of(softdot_dtype dtype, int64_t rows, int64_t k) {
    const bool scaled = dtype != F32 && dtype != BF16 && dtype != SOFTDOT_F16;
    return softdot_operand_matrix(anchor, scaled && dtype != SOFTDOT_E2M1_GGUF ? anchor : NULL,
                                  dtype, rows, k);
}

typedef enum manner { USUAL, FAST, TRANSPOSED_B } manner;

static void list_product(softdot_dtype a_type, softdot_dtype b_type, shape mnk, manner how) {
    static const char *const notes[] = {"", ", fast", ", B stored [K, N]"};
    const int64_t m = mnk.extent[0], n = mnk.extent[1], k = mnk.extent[2];
    fprintf(listing, "%s times %s, M, N, K = %s%s\n", dtype_name(a_type), dtype_name(b_type),
            shape_text(mnk), notes[how]);
    softdot_operand a = operand_of(a_type, m, k), b = operand_of(b_type, n, k);
    if (how == TRANSPOSED_B)
        b.elements.strides[0] = 1, b.elements.strides[1] = n;
    const softdot_tensor c = softdot_matrix(anchor, BF16, m, n);
    softdot_scaled_dot_options options = SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    options.precision = how == FAST ? SOFTDOT_PRECISION_FAST : SOFTDOT_PRECISION_EXACT;
    CHECK_OK(softdot_scaled_dot(target, &a, &b, &c, &options, NULL));
}

static void list_products(void) {
    const int64_t tokens[] = {1, 16, 32, 64, 128, 256, 512, 4096};
    for (int i = 0; i < COUNT(tokens); i++)
        list_product(BF16, E2M1, SHAPE(tokens[i], 14336, 4096), USUAL);
    list_product(BF16, E2M1, SHAPE(1, 5760, 2880), USUAL);
    list_product(BF16, E2M1, SHAPE(128, 5760, 2880), USUAL);
    list_product(BF16, E2M1, SHAPE(16, 28672, 8192), USUAL);
    list_product(BF16, E2M1, SHAPE(64, 1024, 16384), USUAL);
    list_product(E2M1, BF16, SHAPE(4096, 8, 4096), USUAL);
    list_product(F32, E2M1, SHAPE(4, 4096, 4096), USUAL);
    list_product(SOFTDOT_F16, E4M3, SHAPE(256, 4096, 4096), USUAL);
    list_product(SOFTDOT_F16, SOFTDOT_F16, SHAPE(1024, 1024, 1024), USUAL);
    list_product(BF16, SOFTDOT_NVFP4, SHAPE(4, 14336, 4096), USUAL);
    list_product(BF16, SOFTDOT_NVFP4, SHAPE(512, 14336, 4096), USUAL);
    list_product(BF16, SOFTDOT_E2M1_GGUF, SHAPE(1, 5760, 2880), USUAL);
    list_product(BF16, E4M3, SHAPE(8, 4096, 4096), TRANSPOSED_B);
    list_product(E4M3, E4M3, SHAPE(512, 1024, 512), USUAL);
    list_product(E4M3, E4M3, SHAPE(512, 1024, 512), TRANSPOSED_B);
    list_product(E4M3, E4M3, SHAPE(2048, 2048, 2048), USUAL);
    list_product(E4M3, E4M3, SHAPE(8192, 8192, 8192), USUAL);
    list_product(E4M3, E4M3, SHAPE(8192, 8192, 8192), FAST);
    list_product(E4M3, E4M3, SHAPE(33, 45, 70), USUAL);
}

static void list_conversions(void) {
    const softdot_dtype types[] = {E2M1, SOFTDOT_NVFP4};
    for (int i = 0; i < COUNT(types); i++) {
        const softdot_tensor x = softdot_matrix(anchor, BF16, 4096, 4096);
        const softdot_operand q = operand_of(types[i], 4096, 4096);
        fprintf(listing, "quantise bf16 [4096, 4096] to %s\n", dtype_name(types[i]));
        CHECK_OK(softdot_quantize(target, &x, &q, NULL, NULL));
        fprintf(listing, "dequantise it\n");
        CHECK_OK(softdot_dequantize(target, &q, &x, NULL, NULL));
    }
}

static void plans_are_the_pinned_ones(void) {
    const bool updates = getenv("SOFTDOT_UPDATE_PLANS") != NULL;
    FILE *own = listing = updates ? fopen(PINNED_PLANS, "w+") : tmpfile();
    if (!CHECK(own, "cannot write the plans"))
        return;
    list_softmaxes();
    list_products();
    list_conversions();
    listing = NULL;
    rewind(own);
    FILE *pinned = fopen(PINNED_PLANS, "r");
    for (int line = 1; CHECK(pinned, "cannot read %s", PINNED_PLANS); line++) {
        char now[200] = "", before[200] = "";
        const bool planned = fgets(now, sizeof now, own),
                   listed = fgets(before, sizeof before, pinned);
        if (!planned && !listed)
            break;
        CHECK(strcmp(now, before) == 0, "line %d of plans.txt has changed:\n-%s+%s", line, before,
              now);
    }
    if (pinned)
        fclose(pinned);
    fclose(own);
}

const test_case pinned_plan_cases[] = {CASE(plans_are_the_pinned_ones), END_OF_CASES};
