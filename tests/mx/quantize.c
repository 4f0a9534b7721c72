/* Quantise and dequantise, bit for bit. */
#include <inttypes.h>

#include "backends/formats.h"
#include "tests/harness/oracle.h"
#include "tests/mx/conversion.h"

static const softdot_dtype *const float_types = operand_types + MX_TYPES;

static void known_bytes(void) {
    static const struct {
        softdot_dtype dtype;
        int count;
        double values[32];
        int scale;
        unsigned char bytes[32];
    } cases[] = {
        {SOFTDOT_E4M3, 2, {0x1p-125, 0x1p-130}, 0, {0x48, 0x20}},
        {SOFTDOT_E4M3, 32, {0}, 0, {0}},
        {SOFTDOT_E2M1, 2, {NAN, 1}, 255, {0}},
        {SOFTDOT_E5M2, 2, {1, -INFINITY}, 255, {0, 0}},
        {SOFTDOT_E4M3, 1, {957}, 128, {0x7E}},
        /* 0, 1, 1, 2, 2, 4, 4, 6 */
        {SOFTDOT_E2M1, 8, {.25, .75, 1.25, 1.75, 2.5, 3.5, 5, 6}, 127, {0x20, 0x42, 0x64, 0x76}},
        {SOFTDOT_E4M3, 2, {400, 256}, 127, {0x7C, 0x78}}, /* 384, 256 */
        {SOFTDOT_E2M1, 2, {0.25000006, 6}, 127, {0x71}},
        {SOFTDOT_E2M1, 2, {0.5, 6}, 127, {0x71}},
        {SOFTDOT_E2M3, 4, {7.5, 1, -0.125, 2}, 127, {0x1F, 0x12, 0x42}},
        {SOFTDOT_E2M1, 1, {-6}, 127, {0x0F}}, /* the spare bits are zero */
        {SOFTDOT_INT8, 2, {-1.999, 1.0 / 64}, 127, {0x81, 0x01}},
    };
    for (int c = 0; c < COUNT(cases); c++) {
        array x = make_array(SOFTDOT_F32, SHAPE(cases[c].count), DENSE, INPUT);
        for (int i = 0; i < cases[c].count; i++)
            set_value(&x, i, cases[c].values[i]);
        operand q = quantized(&x, cases[c].dtype, DENSE, false);
        CHECK((int)get_code(&q.scales, 0) == cases[c].scale &&
                  memcmp(q.elements.view.data, cases[c].bytes,
                         softdot_row_bytes(cases[c].dtype, cases[c].count)) == 0,
              "case %d has other bytes", c);
        check_dequantize(&q, SOFTDOT_F32, DENSE);
        free_operand(&q);
        free_array(&x);
    }
}

static void known_scales(void) {
    const int bytes[] = {0, 134, 255};
    operand q = make_operand(SOFTDOT_E4M3, SHAPE(3, 1), DENSE, true, INPUT);
    for (int i = 0; i < 3; i++) {
        set_code(&q.elements, i, 0x38);
        set_code(&q.scales, i, (uint64_t)bytes[i]);
    }
    array x = dequantized(&q, SOFTDOT_F32, DENSE);
    CHECK(get_value(&x, 0) == 0x1p-127 && get_value(&x, 1) == 128 && isnan(get_value(&x, 2)),
          "1.0 under scale bytes 0, 134 and 255 is %g, %g and %g", get_value(&x, 0),
          get_value(&x, 1), get_value(&x, 2));
    free_array(&x);
    free_operand(&q);
}

static void every_code_under_every_scale(void) {
    for (int t = 0; t < MX_TYPES; t++) {
        operand q = make_operand(operand_types[t], SHAPE(256, 256), DENSE, true, INPUT);
        for (int64_t i = 0; i < q.elements.count; i++)
            set_code(&q.elements, i, (uint64_t)i % (uint64_t)code_count(operand_types[t]));
        for (int64_t i = 0; i < q.scales.count; i++)
            set_code(&q.scales, i, (uint64_t)i / 8);
        for (int f = 0; f < 3; f++)
            check_dequantize(&q, float_types[f], DENSE);
        free_operand(&q);
    }
}

static void every_sixteen_bit_code(void) {
    for (int t = 0; t < 2; t++) {
        operand q = make_operand(float_types[t], SHAPE(65536), DENSE, false, INPUT);
        for (int64_t i = 0; i < q.elements.count; i++)
            set_code(&q.elements, i, (uint64_t)i);
        for (int f = 0; f < 3; f++)
            check_dequantize(&q, float_types[f], DENSE);
        for (int f = 0; f < MX_TYPES; f++)
            check_quantize(&q.elements, operand_types[f], DENSE, (f + t) % 3);
        free_operand(&q);
    }
}

/* Each row is a code's value, the point halfway to the next with its two f32 neighbours, and the
 * format's largest value, which pins the scale to 1. */
static void every_code_round_trips(void) {
    for (int t = 0; t < MX_TYPES; t++) {
        const softdot_dtype dtype = operand_types[t];
        const int codes = code_count(dtype);
        const double largest = sd_mx_format(dtype).largest;
        array x = make_array(SOFTDOT_F32, SHAPE(codes, 5), DENSE, INPUT);
        for (int64_t code = 0; code < codes; code++) {
            const double value = oracle_decode(dtype, (uint64_t)code);
            const float middle =
                (float)(value + oracle_decode(dtype, (uint64_t)(code + 1) % (uint64_t)codes)) / 2;
            const double row[] = {value, middle, nextafterf(middle, 0),
                                  nextafterf(middle, 2 * middle), largest};
            for (int i = 0; i < 5; i++)
                set_value(&x, 5 * code + i, fabs(row[i]) <= largest ? row[i] : 0);
        }
        operand q = quantized(&x, dtype, DENSE, false);
        for (int64_t code = 0; code < codes; code++)
            if (fabs(oracle_decode(dtype, (uint64_t)code)) <= largest)
                CHECK((int64_t)get_code(&q.elements, 5 * code) == code,
                      "code %#x came back changed", (int)code);
        free_operand(&q);
        free_array(&x);
    }
}

/* Block maxima at each format's edge, and just past it, from the subnormals to the top of f32. */
static void every_exponent(void) {
    for (int t = 0; t < 2 * MX_TYPES; t++) {
        const softdot_dtype dtype = operand_types[t / 2];
        const sd_format format = sd_mx_format(dtype);
        array x = make_array(SOFTDOT_F32, SHAPE(277, 4, 3), DENSE, INPUT);
        for (int64_t row = 0; row < x.count / 3; row++) {
            const int exponent = (int)(row / 4) - 149;
            const float power = ldexpf(1, exponent),
                        edge = ldexpf(format.largest, exponent - format.emax);
            const float amax[] = {power, nextafterf(power, 0), edge, nextafterf(edge, INFINITY)};
            set_value(&x, 3 * row, amax[row % 4] * random_normal() / 3);
            set_value(&x, 3 * row + 1, row % 3 ? amax[row % 4] : -amax[row % 4]);
            set_value(&x, 3 * row + 2, amax[row % 4] * random_normal() / 300);
        }
        check_quantize(&x, dtype, DENSE, t % 3);
        free_array(&x);
    }
}

static double largest_of(softdot_dtype plain) {
    return plain == SOFTDOT_F32 ? 0x1.FFFFFEp127 : plain == SOFTDOT_F16 ? 65504 : 0x1.FEp127;
}

/* Whole blocks and short ones, which a GPU gives to different kernels. */
static double restored(softdot_dtype plain, softdot_dtype dtype, double value, int64_t k) {
    array x = make_array(plain, SHAPE(k), DENSE, INPUT);
    for (int64_t i = 0; i < k; i++)
        set_value(&x, i, i == k - 1 ? value : -value);
    operand q = quantized(&x, dtype, DENSE, true);
    array back = dequantized(&q, plain, DENSE);
    const double result = get_value(&back, k - 1);
    CHECK(get_value(&back, 0) == -result, "%a came back, but %a for its negative", result,
          get_value(&back, 0));
    free_array(&back);
    free_operand(&q);
    free_array(&x);
    return result;
}

static void finite_values_stay_finite(void) {
    for (int64_t k = 2; k <= 32; k += 30) {
        CHECK(restored(SOFTDOT_F16, SOFTDOT_E2M1, 57400, k) == 49152, "f16's 57400");
        CHECK(restored(SOFTDOT_F32, SOFTDOT_E4M3, largest_of(SOFTDOT_F32), k) == 0x1.Ep127,
              "f32's largest value");
        for (int variant = 0; variant < 3 * MX_TYPES; variant++) {
            const softdot_dtype plain = float_types[variant % 3];
            const double back = restored(plain, operand_types[variant / 3], largest_of(plain), k);
            CHECK(back >= 0.75 * largest_of(plain) && back <= largest_of(plain), "%a came back",
                  back);
        }
    }
}

static void every_layout_and_tail(void) {
    const shape shapes[] = {SHAPE(1),          SHAPE(3, 7),    SHAPE(5, 33),
                            SHAPE(2, 3, 62),   SHAPE(40, 128), SHAPE(4, 0),
                            SHAPE(2, 1, 4501), SHAPE(0, 40),   SHAPE(17, 96)};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int variant = 0; variant < OPERAND_TYPES * LAYOUTS; variant++) {
            const softdot_dtype dtype = operand_types[variant / LAYOUTS],
                                plain = float_types[random_below(3)];
            const layout l = (layout)(variant % LAYOUTS),
                         other = variant % 2 ? l : (layout)random_below(LAYOUTS);
            operand q = make_operand(dtype, shapes[s], l, variant % 2, INPUT);
            fill_operand(&q);
            check_dequantize(&q, plain, other);
            free_operand(&q);
            operand x = make_operand(plain, shapes[s], other, false, INPUT);
            fill_operand(&x);
            if (sd_is_mx(dtype))
                check_quantize(&x.elements, dtype, l, (int)random_below(3));
            free_operand(&x);
        }
    check_reached("quantize");
    check_reached("dequantize");
}

const test_case quantize_cases[] = {
    CASE(known_bytes),
    CASE(known_scales),
    CASE(every_code_under_every_scale),
    CASE(every_sixteen_bit_code),
    CASE(every_code_round_trips),
    CASE(every_exponent),
    CASE(finite_values_stay_finite),
    CASE(every_layout_and_tail),
    END_OF_CASES,
};
