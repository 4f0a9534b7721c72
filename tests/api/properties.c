/* Random calls of every operation, with special values, against the oracle. On a CPU each view
 * starts or ends at a protected page. SOFTDOT_TEST_CASES sets their number. */
#include "backends/storage.h"
#include "tests/mx/conversion.h"
#include "tests/mx/product.h"
#include "tests/softmax/check.h"

#define USUAL_CASES 600

static double random_size(double largest) {
    return pow(largest, (double)random_below(1001) / 1000);
}

/* Most lines have none, some a few and some many. */
static double special_logit(int64_t line, int64_t i, int64_t length) {
    (void)i;
    const double special[] = {-INFINITY, -INFINITY, 60000, -60000, 0x1p-140, -0.0, NAN, INFINITY};
    if (line % 3 == 2 || random_below(line % 3 ? length : 2))
        return 4 * random_normal();
    return special[random_below(line % 3 ? COUNT(special) : COUNT(special) - 2)];
}

static void softmax(void) {
    softmax_case c = random_softmax(random_size(random_below(50) ? 4000 : 100000));
    if (random_below(2))
        add_random_options(&c);
    c.x = !c.backward && random_below(2) ? special_logit : NULL;
    check_softmax(c);
}

static layout random_layout(void) {
    return random_below(2) ? DENSE : (layout)random_below(LAYOUTS);
}

static softdot_dtype random_float_type(void) {
    return operand_types[MX_TYPES + random_below(OPERAND_TYPES - MX_TYPES)];
}

static void set_random_codes(array *a, int64_t count) {
    const int unused = 64 - sd_dtype_bits(a->view.dtype);
    for (int64_t i = 0; i < count && a->count; i++) {
        const uint64_t code = random_bits() >> unused;
        set_code(a, random_below(a->count), code);
    }
}

static void conversion(bool quantizes) {
    const shape s = random_shape(random_size(3000));
    const softdot_dtype plain = random_float_type();
    const softdot_dtype other = operand_types[random_below(quantizes ? MX_TYPES : OPERAND_TYPES)];
    operand from = random_operand(quantizes ? plain : other, s, random_layout());
    set_random_codes(&from.elements, random_below(20));
    set_random_codes(&from.scales, random_below(20));
    const layout l = random_layout();
    if (quantizes)
        check_quantize(&from.elements, other, l, (int)random_below(3));
    else
        check_dequantize(&from, plain, l);
    free_operand(&from);
}

static softdot_dtype random_storage_type(int plain_types) {
    return random_below(3) ? storage_types[random_below(STORAGE_TYPES)]
                           : operand_types[random_below(plain_types)];
}

static void stored_conversion(bool quantizes) {
    const shape s = random_shape(random_size(3000));
    const softdot_dtype plain = random_float_type(), dtype = random_storage_type(MX_TYPES);
    operand q = make_stored(dtype, s, random_layout(), quantizes ? OUTPUT : INPUT);
    if (quantizes) {
        operand x = random_operand(plain, shape_of(&q.elements), random_layout());
        set_random_codes(&x.elements, random_below(20));
        quantize_into(&x.elements, &q, dtype == SOFTDOT_NVFP4 ? 0 : (int)random_below(3), false);
        free_operand(&x);
    } else {
        fill_operand(&q);
        set_random_codes(&q.scales, random_below(20));
        set_random_codes(&q.tensor_scale, random_below(2));
        check_dequantize(&q, plain, random_layout());
    }
    free_operand(&q);
}

static operand random_factor(int64_t batch, int64_t k) {
    const int64_t rows = llround(random_size(random_below(10) ? 40 : 300));
    const shape s = random_below(2) ? SHAPE(batch, rows, k) : SHAPE(rows, k);
    const bool stored = random_below(3) == 0;
    softdot_dtype dtype =
        stored ? random_storage_type(OPERAND_TYPES) : operand_types[random_below(OPERAND_TYPES)];
    dtype = dtype == SOFTDOT_E2M1_GGUF && k % 32 ? SOFTDOT_NVFP4 : dtype;
    operand o = (stored ? random_stored : random_operand)(dtype, s, random_layout());
    if (block_count(&o) && random_below(8) == 0)
        set_scale(&o, random_below(block_count(&o)), SD_SCALE_NAN);
    return o;
}

static void dot(void) {
    const int64_t batch = 1 + random_below(3), length = llround(random_size(600)) - 1;
    const int64_t k = random_below(4) ? length : sd_round_up(length, 32);
    const operand a = random_factor(batch, k), b = random_factor(batch, k);
    const softdot_dtype dtype = random_float_type();
    product p = make_product(a, b, dtype, random_layout());
    check_product(&p);
    free_product(&p);
}

static void random_calls(void) {
    const char *text = getenv("SOFTDOT_TEST_CASES");
    const long cases = text ? strtol(text, NULL, 10) : USUAL_CASES;
    CHECK(cases > 0, "SOFTDOT_TEST_CASES is %s", text);
    protect_pages = true;
    for (long i = 0; i < cases; i++) {
        if (i % 8 < 4)
            softmax();
        else if (i % 8 < 6)
            (random_below(3) == 0 ? stored_conversion : conversion)(i % 2);
        else
            dot();
    }
    protect_pages = false;
    printf("  %ld cases\n", cases);
}

const test_case property_cases[] = {CASE(random_calls), END_OF_CASES};
