#include "tests/mx/conversion.h"

#include <inttypes.h>

#include "backends/formats.h"
#include "tests/harness/oracle.h"

static void compare_blocks(const array *x, const operand *q, bool rceil) {
    const int64_t k = x->view.shape[x->view.rank - 1], blocks = SOFTDOT_MX_SCALES(k);
    for (int64_t b = 0; b < q->scales.count; b++) {
        const int64_t along = b % blocks * SOFTDOT_MX_BLOCK, first = b / blocks * k + along;
        const int count = (int)sd_min(SOFTDOT_MX_BLOCK, k - along);
        double values[SOFTDOT_MX_BLOCK];
        int codes[SOFTDOT_MX_BLOCK];
        for (int i = 0; i < count; i++)
            values[i] = get_value(x, first + i);
        const int scale = oracle_quantize(q->elements.view.dtype, rceil, values, count, codes);
        bool right =
            CHECK((int)get_code(&q->scales, b) == scale, "block %" PRId64 " has scale %d, not %d",
                  b, (int)get_code(&q->scales, b), scale);
        for (int i = 0; i < count && right; i++)
            right = CHECK((int)get_code(&q->elements, first + i) == codes[i],
                          "%a under scale %d has code %#x, not %#x", values[i], scale,
                          (int)get_code(&q->elements, first + i), codes[i]);
        if (!right)
            return;
    }
}

static shape shape_of(const array *a) {
    shape s = {a->view.rank, {0}};
    memcpy(s.extent, a->view.shape, sizeof s.extent);
    return s;
}

operand quantized(array *x, softdot_dtype dtype, layout l, bool rceil) {
    describe("quantize %s %s to %s, layout %d, rceil %d", shape_text(shape_of(x)),
             dtype_name(x->view.dtype), dtype_name(dtype), l, rceil);
    softdot_quantize_options options = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    options.rounding = rceil ? SOFTDOT_ROUNDING_RCEIL : SOFTDOT_ROUNDING_FLOOR;
    operand q = make_operand(dtype, shape_of(x), l, true, OUTPUT);
    const softdot_tensor from = upload(x);
    const softdot_operand to = upload_operand(&q);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    if (CHECK_OK(softdot_quantize(target, &from, &to, &options, &exec)))
        note_kernel(plan.kernel);
    CHECK_OK(softdot_quantize(target, &from, &to, &options, NULL));
    download(&q.elements);
    download(&q.scales);
    check_unchanged(x);
    compare_blocks(x, &q, rceil);
    if (golden) {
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

void check_quantize(array *x, softdot_dtype dtype, layout l, bool rceil) {
    operand q = quantized(x, dtype, l, rceil);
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
    for (int64_t i = 0; i < x.count; i++) {
        const double actual = get_value(&x, i);
        const double exact = oracle_round(dtype, oracle_round(SOFTDOT_F32, operand_value(q, i)));
        if (!CHECK(isnan(exact) ? isnan(actual)
                                : actual == exact && !signbit(actual) == !signbit(exact),
                   "element %" PRId64 " is %a, not %a", i, actual, exact))
            break;
    }
    return x;
}

void check_dequantize(operand *q, softdot_dtype dtype, layout l) {
    array x = dequantized(q, dtype, l);
    free_array(&x);
}
