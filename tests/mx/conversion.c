#include "tests/mx/conversion.h"

#include <inttypes.h>

#include "backends/storage.h"
#include "tests/harness/oracle.h"

static void compare_tensor_scales(const array *x, const operand *q) {
    double *amax = allocate(sizeof(double) * (size_t)q->tensor_scale.count);
    for (int64_t i = 0; i < x->count; i++) {
        double *own = &amax[tensor_scale_index(q, i)];
        *own = isfinite(get_value(x, i)) ? fmax(*own, fabs(get_value(x, i))) : *own;
    }
    for (int64_t i = 0; i < q->tensor_scale.count; i++)
        CHECK(get_value(&q->tensor_scale, i) == oracle_tensor_scale(amax[i]),
              "the tensor scale is %a, not %a", get_value(&q->tensor_scale, i),
              oracle_tensor_scale(amax[i]));
    free(amax);
}

static void compare_blocks(const array *x, const operand *q, int rounding) {
    const softdot_dtype dtype = q->elements.view.dtype;
    const int64_t k = x->view.shape[x->view.rank - 1], size = sd_block_size(dtype),
                  blocks = sd_ceil_div(k, size);
    int64_t padding = 0; /* the sum of the scale bytes that belong to no block */
    for (int64_t i = 0; q->swizzled && i < q->scales.count; i++)
        padding += (int64_t)get_code(&q->scales, i);
    for (int64_t b = 0; b < block_count(q); b++) {
        const int64_t along = b % blocks * size, first = b / blocks * k + along;
        const int count = (int)sd_min(size, k - along);
        double values[SOFTDOT_MX_BLOCK];
        int codes[SOFTDOT_MX_BLOCK];
        for (int i = 0; i < count; i++)
            values[i] = get_value(x, first + i);
        const int scale = dtype == SOFTDOT_NVFP4
                              ? oracle_quantize_nvfp4(x->view.dtype, tensor_scale_of(q, first),
                                                      values, count, codes)
                              : oracle_quantize(sd_element_type(dtype), x->view.dtype, rounding,
                                                values, count, codes);
        bool right = CHECK(get_scale(q, b) == scale, "block %" PRId64 " has scale %d, not %d", b,
                           get_scale(q, b), scale);
        for (int i = 0; i < count && right; i++)
            right = CHECK((int)get_code(&q->elements, first + i) == codes[i],
                          "%a under scale %d has code %#x, not %#x", values[i], scale,
                          (int)get_code(&q->elements, first + i), codes[i]);
        if (!right)
            return;
        padding -= scale;
    }
    CHECK(!q->swizzled || padding == 0, "the padding of the swizzled scales is not zero");
}

void quantize_into(array *x, operand *q, int rounding, bool keep_tensor_scale) {
    describe("quantize %s %s to %s, K stride %" PRId64 ", rounding %d, swizzled %d",
             shape_text(shape_of(x)), dtype_name(x->view.dtype), dtype_name(q->elements.view.dtype),
             q->elements.view.strides[x->view.rank - 1], rounding, q->swizzled);
    const softdot_quantize_options options = {sizeof options, rounding, keep_tensor_scale};
    const softdot_tensor from = upload(x);
    const softdot_operand to = upload_operand(q);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    if (CHECK_OK(softdot_quantize(target, &from, &to, &options, &exec)))
        note_kernel(plan.kernel);
    CHECK_OK(softdot_quantize(target, &from, &to, &options, NULL));
    download(&q->elements);
    if (q->scaled)
        download(&q->scales);
    check_unchanged(x);
    if (keep_tensor_scale) {
        check_unchanged(&q->tensor_scale);
    } else if (q->tensor_scale.count && x->count) {
        download(&q->tensor_scale);
        compare_tensor_scales(x, q);
    }
    compare_blocks(x, q, rounding);
}

operand quantized(array *x, softdot_dtype dtype, layout l, int rounding) {
    operand q = make_operand(dtype, shape_of(x), l, true, OUTPUT);
    quantize_into(x, &q, rounding, false);
    if (golden) {
        const softdot_quantize_options options = {sizeof options, rounding, 0};
        operand cpu = make_operand(dtype, shape_of(x), l, true, OUTPUT);
        const softdot_operand view = host_operand(&cpu);
        CHECK_OK(softdot_quantize(golden, &x->view, &view, &options, NULL));
        CHECK(memcmp(q.elements.storage, cpu.elements.storage, q.elements.bytes) == 0 &&
                  memcmp(q.scales.storage, cpu.scales.storage, q.scales.bytes) == 0,
              "the bytes differ from the CPU's");
        free_operand(&cpu);
    }
    return q;
}

void check_quantize(array *x, softdot_dtype dtype, layout l, int rounding) {
    operand q = quantized(x, dtype, l, rounding);
    free_operand(&q);
}

array dequantized(operand *q, softdot_dtype dtype, layout l) {
    describe("dequantize %s %s to %s, layout %d", shape_text(shape_of(&q->elements)),
             dtype_name(q->elements.view.dtype), dtype_name(dtype), l);
    array x = make_array(dtype, shape_of(&q->elements), l, OUTPUT);
    const softdot_operand from = upload_operand(q);
    const softdot_tensor to = upload(&x);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    if (CHECK_OK(softdot_dequantize(target, &from, &to, NULL, &exec)))
        note_kernel(plan.kernel);
    CHECK_OK(softdot_dequantize(target, &from, &to, NULL, NULL));
    download(&x);
    double *values = operand_values(q);
    for (int64_t i = 0; i < x.count; i++) {
        const double actual = get_value(&x, i);
        const double exact = oracle_round(dtype, oracle_round(SOFTDOT_F32, values[i]));
        if (!CHECK(isnan(exact) ? isnan(actual)
                                : actual == exact && !signbit(actual) == !signbit(exact),
                   "element %" PRId64 " is %a, not %a", i, actual, exact))
            break;
    }
    free(values);
    return x;
}

void check_dequantize(operand *q, softdot_dtype dtype, layout l) {
    array x = dequantized(q, dtype, l);
    free_array(&x);
}
