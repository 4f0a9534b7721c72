/* Shapes that leave a CPU's vectors part empty, which its kernels group, fold or gather. */
#include "tests/mx/conversion.h"
#include "tests/mx/product.h"
#include "tests/softmax/check.h"

/* Two groups of rows and a part of one. */
static void gradients_of_short_rows(void) {
    for (int length = 1; length <= 130; length++)
        for (in_place where = APART; where <= OVER_SECOND; where++) {
            softmax_case c = {SHAPE(37, length), 1, .backward = true, .log = random_below(2),
                              .scale = 0.75};
            set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
            c.in_place = c.in == c.out ? where : APART;
            check_softmax(c);
        }
}

/* Every third line is fine. The others end in NaN, or have only one finite element. */
static double some_bad_lines(int64_t line, int64_t i, int64_t length) {
    if (line % 3 == 1)
        return i == length - 1 ? NAN : random_normal();
    return line % 3 == 2 && i != length / 2 ? -INFINITY : random_normal();
}

static void interleaved_f64_lines(void) {
    for (int lines = 2; lines <= 17; lines++)
        for (int length = 1; length <= 45; length++) {
            softmax_case c = {SHAPE(2, length, lines), 1, .in = SOFTDOT_F64};
            set_mode(&c, (int)random_below(MODES));
            c.in_place = random_below(2) ? OVER_FIRST : APART;
            check_softmax(c);
            check_softmax(
                (softmax_case){c.shape, 1, SOFTDOT_F64, .log = c.log, .x = some_bad_lines});
        }
}

static void folded_lines_ignore_the_thread_count(void) {
    enum { LENGTH = 3001, MOST_LINES = 17, ELEMENTS = LENGTH * MOST_LINES };
    double *x = allocate(sizeof(double) * 3 * ELEMENTS);
    for (int i = 0; i < ELEMENTS; i++)
        x[i] = random_normal();
    softdot_context *contexts[] = {open_target(1), open_target(3)};
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = 0;
    for (int64_t lines = 2; lines <= MOST_LINES; lines++) {
        softdot_tensor v[3];
        for (int64_t i = 0; i < 3; i++)
            v[i] = softdot_matrix(x + i * ELEMENTS, SOFTDOT_F64, LENGTH, lines);
        for (int i = 0; i < 2; i++)
            CHECK_OK(softdot_softmax(contexts[i], &v[0], &v[1 + i], &options, NULL));
        CHECK(memcmp(v[1].data, v[2].data, sizeof(double) * (size_t)(LENGTH * lines)) == 0,
              "three threads give other bits for %d lines", (int)lines);
    }
    for (int i = 0; i < 2; i++)
        softdot_destroy(contexts[i]);
    free(x);
}

static void rows_with_small_strides(void) {
    enum { ROWS = 3, LENGTH = 301 };
    for (int64_t stride = 2; stride <= 5; stride++)
        for (int half = 0; half < 2; half++) {
            const softdot_dtype dtype = half ? SOFTDOT_BF16 : SOFTDOT_F32;
            array x = make_array(dtype, SHAPE(ROWS, LENGTH * stride), DENSE, INPUT);
            array y = make_array(SOFTDOT_F32, SHAPE(ROWS, LENGTH), DENSE, OUTPUT);
            for (int64_t i = 0; i < x.count; i++)
                set_value(&x, i, i % stride ? NAN : random_normal());
            softdot_tensor views[] = {upload(&x), upload(&y)};
            views[0].shape[1] = LENGTH, views[0].strides[1] = stride;
            CHECK_OK(softdot_softmax(target, &views[0], &views[1], NULL, NULL));
            download(&y);
            for (int64_t first = 0; first < y.count; first += LENGTH) {
                double sum = 0;
                for (int64_t i = first; i < first + LENGTH; i++)
                    sum += exp(get_value(&x, i * stride));
                for (int64_t i = first; i < first + LENGTH; i++) {
                    const double expected = exp(get_value(&x, i * stride)) / sum;
                    CHECK(fabs(get_value(&y, i) - expected) <= 2e-6 * expected,
                          "at stride %d, y[%d] is %g, not %g", (int)stride, (int)i,
                          get_value(&y, i), expected);
                }
            }
            free_array(&x);
            free_array(&y);
        }
}

/* Of any type but GGUF, which has only whole blocks. */
static operand ragged_operand(int64_t rows, int64_t k) {
    for (;;) {
        operand o = any_operand(SHAPE(rows, k), random_below(2));
        if (o.elements.view.dtype != SOFTDOT_E2M1_GGUF)
            return o;
        free_operand(&o);
    }
}

/* Enough rows on either side for several rounds of decoding. */
static void products_with_a_short_k(void) {
    for (int64_t k = 1; k <= 66; k++)
        for (int swap = 0; swap < 2; swap++) {
            const int64_t few = 1 + random_below(13), many = 260 + random_below(40);
            check_random(ragged_operand(swap ? many : few, k), ragged_operand(swap ? few : many, k),
                         SOFTDOT_F32, DENSE);
        }
}

/* The largest value lies in a whole piece of rows, and then in the last, short one. */
static void the_tensor_scale_of_a_transposed_view(void) {
    const int64_t rows = 70, k = 300;
    for (int64_t row = 31; row < rows; row += 38) {
        operand x = random_operand(SOFTDOT_BF16, SHAPE(rows, k), TRANSPOSED);
        set_value(&x.elements, row * k + k - 1, 0x1p40);
        operand q = make_operand(SOFTDOT_NVFP4, SHAPE(rows, k), DENSE, true, OUTPUT);
        add_tensor_scale(&q, SHAPE(1), DENSE);
        quantize_into(&x.elements, &q, 0, false);
        free_operand(&q);
        free_operand(&x);
    }
}

const test_case narrow_cases[] = {
    CASE(gradients_of_short_rows),
    CASE(interleaved_f64_lines),
    CASE(folded_lines_ignore_the_thread_count),
    CASE(rows_with_small_strides),
    CASE(products_with_a_short_k),
    CASE(the_tensor_scale_of_a_transposed_view),
    END_OF_CASES,
};
