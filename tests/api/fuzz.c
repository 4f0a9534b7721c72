/* A libFuzzer target for argument checking, planning and the backend string. Operations are dry
 * runs, so their pointers lead nowhere. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/api/model_calls.h"

#define MOST_WORKSPACE 0x1p29

static const uint8_t *next, *end;

/* Zeros once the input is used up. A zero always asks for what is valid. */
static unsigned take(void) {
    return next < end ? *next++ : 0;
}

/* Small, near a power of two, or the negative of either. */
static int64_t take_integer(void) {
    const unsigned kind = take();
    const uint64_t magnitude = kind < 128 ? kind : ((uint64_t)1 << kind % 64) + take() % 3 - 1;
    return (int64_t)(kind >= 192 ? 0 - magnitude : magnitude);
}

static void require(bool condition, const char *claim) {
    if (condition)
        return;
    fprintf(stderr, "untrue: %s (%s)\n", claim, softdot_last_error());
    abort();
}

/* A contiguous view in a region of its own, and then any number of changes to it. */
static softdot_tensor take_tensor(int slot, softdot_dtype dtype, int rank, const int64_t *shape) {
    uintptr_t address = (uintptr_t)(slot + 1) << 50;
    softdot_tensor t = softdot_contiguous(NULL, dtype, rank, shape);
    for (unsigned change; (change = take()) != 0;) {
        const int64_t value = take_integer();
        switch (change % 8) {
        case 1: t.dtype = (softdot_dtype)(int)value; break;
        case 2: t.rank = (int32_t)value; break;
        case 3: t.shape[change / 8 % SOFTDOT_MAX_RANK] = value; break;
        case 4: address = change < 128 ? ((uintptr_t)1 << 50) + (uint16_t)value : 0; break;
        default: t.strides[change / 8 % SOFTDOT_MAX_RANK] = value; break;
        }
    }
    t.data = (void *)address; // NOLINT(performance-no-int-to-ptr)
    return t;
}

static softdot_tensor take_resized(int slot, softdot_dtype dtype, int rank, const int64_t *shape,
                                   int axis, int64_t extent) {
    int64_t own[SOFTDOT_MAX_RANK];
    memcpy(own, shape, sizeof own);
    own[axis] = extent;
    return take_tensor(slot, dtype, rank, own);
}

static softdot_operand take_operand(int slot, int rank, const int64_t *shape) {
    softdot_operand o = SOFTDOT_OPERAND_INIT;
    const softdot_dtype dtype = (softdot_dtype)(1 + (take() + 4) % SOFTDOT_FP8);
    const bool nvfp4 = dtype == SOFTDOT_NVFP4;
    o.elements = take_tensor(slot, dtype, rank, shape);
    o.scale_layout = take() % 3;
    int64_t own[SOFTDOT_MAX_RANK];
    memcpy(own, shape, sizeof own);
    own[rank - 1] =
        nvfp4 ? SOFTDOT_NVFP4_SCALES(shape[rank - 1]) : SOFTDOT_MX_SCALES(shape[rank - 1]);
    if (o.scale_layout && rank > 1) {
        own[rank - 1] = SOFTDOT_SWIZZLED_BYTES(1, own[rank - 1] % ((int64_t)1 << 50));
        own[rank - 2] = own[rank - 2] / 128 + (own[rank - 2] % 128 != 0);
    }
    if (dtype == SOFTDOT_FP8) { /* the scales' shape is right for blocks of 1 by 32 */
        o.block_rows = 1 ^ take_integer();
        o.block_columns = SOFTDOT_MX_BLOCK ^ take_integer();
    }
    if ((take() == 0) != (dtype == SOFTDOT_E2M1_GGUF))
        o.scales = take_tensor(slot + 1, nvfp4 ? SOFTDOT_E4M3 : SOFTDOT_E8M0, rank, own);
    own[rank - 1] = own[rank > 1 ? rank - 2 : 0] = 1;
    if ((take() == 0) == nvfp4)
        o.tensor_scale = take_tensor(slot + 5, SOFTDOT_F32, rank, own);
    return o;
}

static softdot_status softmax(const softdot_context *ctx, unsigned which, int rank,
                              const int64_t *shape, const softdot_exec *exec) {
    const softdot_dtype dtype = (softdot_dtype)(1 + take() % 4);
    const unsigned flags = take();
    const int axis = rank - 1 - (int)(take() % (unsigned)rank);
    softdot_tensor t[7];
    for (int i = 0; i < 5; i++)
        t[i] = take_tensor(i, i == 4 ? SOFTDOT_BOOL : dtype, rank, shape);
    for (int i = 5; i < 7; i++)
        t[i] = take_resized(i, SOFTDOT_F64, rank, shape, axis, 1);
    softdot_softmax_options o = {sizeof o,
                                 axis,
                                 (int)(flags & 1),
                                 1,
                                 flags & 2 ? &t[3] : NULL,
                                 flags & 4 ? &t[4] : NULL,
                                 (int)(flags & 8),
                                 (int)(flags >> 6),
                                 flags & 16,
                                 .softcap = take()};
    const unsigned more = take();
    const softdot_tensor of_lines = take_resized(7, dtype, rank, shape, axis, 1);
    const softdot_tensor **const fields[] = {&o.line_scale, &o.sink,   &o.logsumexp,
                                             &o.dsink,      &o.dscale, &o.x};
    const softdot_tensor *const given[] = {&of_lines, &of_lines, &t[5], &t[6], &t[5], &t[3]};
    for (unsigned i = 0; i < 6; i++)
        *fields[i] = more >> i & 1 ? given[i] : NULL;
    o.window = more & 64 ? take_integer() : 0;
    if (more & 128 && which < 2)
        return which ? softdot_logsumexp_backward(ctx, &t[0], &of_lines, &t[1], &o, exec)
                     : softdot_logsumexp(ctx, &t[0], &t[5], &o, exec);
    for (size_t i = 0; i < sizeof o.scale && (flags & 32); i++)
        ((uint8_t *)&o.scale)[i] = (uint8_t)take();
    if (take())
        o.axis = (int32_t)take_integer();
    o.size -= take() % sizeof o;
    switch (which) {
    case 0: return softdot_softmax(ctx, &t[0], &t[1], &o, exec);
    case 1: return softdot_softmax_backward(ctx, &t[0], &t[2], &t[1], &o, exec);
    case 2: return softdot_softmax_stats(ctx, &t[0], &t[5], &t[6], &o, exec);
    case 3: return softdot_softmax_finish(ctx, &t[0], &t[5], &t[6], &t[1], &o, exec);
    case 4: return softdot_softmax_backward_stats(ctx, &t[0], &t[2], &t[6], &o, exec);
    default: return softdot_softmax_backward_finish(ctx, &t[0], &t[2], &t[6], &t[1], &o, exec);
    }
}

static softdot_status block_scaled(const softdot_context *ctx, unsigned which, int rank,
                                   int64_t *shape, const softdot_exec *exec) {
    const softdot_operand a = take_operand(0, rank, shape);
    const int64_t option = take_integer();
    const softdot_tensor biased = take_resized(7, SOFTDOT_BF16, rank, shape, rank - 1, 1);
    const int64_t n = which == 8 ? take_integer() : shape[rank - 1];
    const softdot_tensor plain =
        take_resized(2, (softdot_dtype)(1 + take() % 3), rank, shape, rank - 1, n);
    const softdot_quantize_options quantize = {sizeof quantize, (int32_t)option,
                                               (int32_t)(option >> 32)};
    const softdot_scaled_dot_options dot = {sizeof dot, option, .bias = take() ? &biased : NULL};
    if (which == 6)
        return softdot_quantize(ctx, &plain, &a, &quantize, exec);
    if (which == 7)
        return softdot_dequantize(ctx, &a, &plain, NULL, exec);
    shape[rank > 1 ? rank - 2 : 0] = n;
    const softdot_operand b = take_operand(3, rank, shape);
    return softdot_scaled_dot(ctx, &a, &b, &plain, &dot, exec);
}

#define SLOTS 64
static int slots_used;
static double longest_extent;

static const softdot_tensor *any_view(const char *name, bool is_output, softdot_dtype dtype,
                                      int rank, const int64_t *shape) {
    static softdot_tensor views[SLOTS];
    (void)name, (void)is_output;
    const int slot = slots_used++;
    views[slot] = take_tensor(slot, dtype, rank, shape);
    for (int d = 0; d < SOFTDOT_MAX_RANK; d++)
        longest_extent = fmax(longest_extent, (double)views[slot].shape[d]);
    return take() == UINT8_MAX ? NULL : &views[slot];
}

static const softdot_operand *any_operand(const char *name, int rank, const int64_t *shape) {
    static softdot_operand operands[SLOTS];
    (void)name;
    const int slot = slots_used;
    slots_used += 6;
    operands[slot] = take_operand(slot, rank, shape);
    return &operands[slot];
}

static softdot_status model_step(const softdot_context *ctx, int which, const int64_t *shape,
                                 const softdot_exec *exec) {
    const model_maker m = {shape[0], shape[1], shape[2], shape[3], any_view, any_operand};
    slots_used = 0;
    longest_extent = 0;
    return model_call(ctx, which, &m, exec);
}

static double volume_of(const int64_t *shape) {
    double volume = 1;
    for (int d = 0; d < 4; d++)
        volume *= fmax(16, (double)shape[d]);
    return volume;
}

static void create(void) {
    char name[64] = "";
    for (size_t i = 0; i + 1 < sizeof name; i++)
        name[i] = (char)take();
    softdot_context *ctx;
    const softdot_status status = softdot_create(name, NULL, &ctx);
    require((status == SOFTDOT_OK) == (ctx != NULL), "a context comes with success alone");
    softdot_destroy(ctx);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static softdot_context *ctx;
    const softdot_context_options options = {sizeof options, NULL, NULL, 3};
    if (!ctx)
        require(softdot_create("cpu", &options, &ctx) == SOFTDOT_OK, "the CPU opens");
    next = data;
    end = data + size;
    const unsigned which = take() % (10 + MODEL_CALLS);
    if (which == 9) {
        create();
        return 0;
    }
    const int rank = which > 9 ? 4 : 1 + (int)(take() % SOFTDOT_MAX_RANK);
    int64_t shape[SOFTDOT_MAX_RANK] = {0};
    for (int d = 0; d < rank; d++)
        shape[d] = take_integer();
    if (which > 9 && has_products((int)which - 10) && volume_of(shape) > 0x1p28)
        return 0; /* such a plan visits every block of the work */
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    const softdot_exec exec = {.size = sizeof exec, .dry_run = &plan};
    const softdot_status status = which > 9   ? model_step(ctx, (int)which - 10, shape, &exec)
                                  : which < 6 ? softmax(ctx, which, rank, shape, &exec)
                                              : block_scaled(ctx, which, rank, shape, &exec);
    /* A model's step may also keep a few numbers for each row and each of its k choices, and its
     * products a band of rows. */
    const double each = has_products((int)which - 10) ? 16 : 1 + fabs((double)shape[3]);
    const double more = which < 10 ? 0 : 256 * each * longest_extent;
    if (status == SOFTDOT_OK)
        require(plan.kernel && (double)plan.workspace_bytes < MOST_WORKSPACE + more,
                "a plan is bounded");
    else
        require((status == SOFTDOT_ERROR_ARGUMENT || status == SOFTDOT_ERROR_DTYPE) &&
                    strncmp(softdot_last_error(), "softdot_", 8) == 0 && !plan.kernel,
                "a refusal blames an argument");
    return 0;
}
