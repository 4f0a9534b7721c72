/* FP8 with float scales. The tests of gradients, groups, experts and the loss also draw it. */
#include <float.h>
#include <inttypes.h>

#include "tests/harness/calls.h"
#include "tests/harness/oracle.h"
#include "tests/mx/product.h"

static shape any_matrices(int64_t rows, int64_t k) {
    return random_below(3) ? SHAPE(rows, k) : SHAPE(2, rows, k);
}

static void products(void) {
    for (int round = 0; round < 80; round = next_round(round)) {
        /* Only whole blocks reach a GPU's fast kernels. */
        const int64_t k = random_below(round == 7 ? 20000 : 700) & (round % 3 ? -32 : -1),
                      n = 1 + random_below(round == 7 ? 20 : 300);
        operand weights = make_fp8(any_matrices(n, k), round % 3 == 1 ? DENSE : any_layout(),
                                   (softdot_dtype)0, INPUT);
        fill_operand(&weights);
        const operand tokens =
            any_operand(any_matrices(1 + random_below(round % 2 ? 8 : 70), k), false);
        round % 4 ? check_random(tokens, weights, any_float(), any_layout())
                  : check_random(weights, tokens, any_float(), any_layout());
    }
}

static void dequantizing(void) {
    for (int round = 0; round < 60; round = next_round(round)) {
        const shape s =
            round % 10 ? any_matrices(random_below(300), random_below(300)) : SHAPE(2500);
        operand q = make_fp8(s, any_layout(), (softdot_dtype)0, INPUT);
        fill_operand(&q);
        array x = make_array(any_float(), s, any_layout(), OUTPUT);
        const softdot_operand from = upload_operand(&q);
        describe("%s in blocks of %" PRId64 " x %" PRId64, shape_text(s), from.block_rows,
                 from.block_columns);
        CHECK_OK(softdot_dequantize(target, &from, optional_view(&x), NULL, NULL));
        download(&x);
        double *values = operand_values(&q);
        for (int64_t i = 0; i < x.count; i++)
            if (!check_element("x", &x, i, (float)values[i], 0))
                break;
        free(values), free_array(&x), free_operand(&q);
    }
}

static void check_codes(const array *x, const operand *q) {
    double *amax = allocate((size_t)q->scales.count * sizeof *amax);
    for (int64_t i = 0; i < x->count; i++) {
        const double value = get_value(x, i);
        amax[fp8_scale_index(q, i)] =
            fmax(amax[fp8_scale_index(q, i)], isnan(value) ? INFINITY : fabs(value));
    }
    for (int64_t i = 0; i < x->count; i++) {
        const int64_t block = fp8_scale_index(q, i);
        const double wanted = isinf(amax[block]) ? NAN
                              : amax[block] == 0 ? 1
                                                 : fmax(amax[block] / 448, FLT_MIN);
        const double scale = get_value(&q->scales, block), code = get_value(&q->elements, i);
        const double quotient = isnan(scale) ? 0 : (float)(get_value(x, i) / scale);
        const double step = ldexp(1, (int)fmax(logb(quotient), -6) - 3);
        if (!check_element("the scale", &q->scales, block, wanted, 2 * ROUNDING * wanted) ||
            !CHECK(code == nearbyint(quotient / step) * step &&
                       !isinf(oracle_round(x->view.dtype, code * scale)),
                   "%a under %a gives %a", get_value(x, i), scale, code))
            break;
    }
    free(amax);
}

static void quantizing(void) {
    static const double specials[] = {0, 0x1p-140, 65504, 0x1.FEp127, FLT_MAX, NAN, -INFINITY};
    for (int round = 0; round < 60; round = next_round(round)) {
        const shape s =
            round % 10 ? any_matrices(random_below(200), random_below(300)) : SHAPE(700);
        array x = normal_array(any_float(), s, any_layout(),
                               round % 7 == 0   ? 0
                               : round % 7 == 1 ? 1e-40
                                                : 3);
        for (int i = 0; i < round % 3 && x.count; i++)
            set_value(&x, random_below(x.count), specials[random_below(COUNT(specials))]);
        operand q = make_fp8(s, any_layout(), SOFTDOT_F32, OUTPUT);
        const softdot_operand to = upload_operand(&q);
        describe("%s %s in blocks of %" PRId64 " x %" PRId64, dtype_name(x.view.dtype),
                 shape_text(s), to.block_rows, to.block_columns);
        softdot_plan plan;
        const softdot_exec exec = dry_run(&plan);
        CHECK_OK(softdot_quantize(target, optional_view(&x), &to, NULL, &exec));
        note_kernel(plan.kernel);
        CHECK_OK(softdot_quantize(target, optional_view(&x), &to, NULL, NULL));
        download(&q.elements), download(&q.scales);
        check_codes(&x, &q);
        free_array(&x), free_operand(&q);
    }
    check_reached("fp8");
}

const test_case fp8_cases[] = {CASE(products), CASE(dequantizing), CASE(quantizing), END_OF_CASES};
