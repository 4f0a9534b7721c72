#include "backends/formats.h"
#include "tests/mx/product.h"

static void every_pairing(void) {
    for (int pair = 0; pair < OPERAND_TYPES * OPERAND_TYPES; pair++) {
        const softdot_dtype a = operand_types[pair / OPERAND_TYPES],
                            b = operand_types[pair % OPERAND_TYPES];
        check_dense(a, b, 1 + pair % 8, 37, 160);
        check_dense(a, b, 35, 70, 131);
        check_random(random_operand(a, SHAPE(33, 96), pair % 2 ? TRANSPOSED : DENSE),
                     random_operand(b, SHAPE(50, 96), TRANSPOSED),
                     operand_types[MX_TYPES + pair % 3], DENSE);
    }
}

static void every_layout(void) {
    for (int variant = 0; variant < OPERAND_TYPES * (LAYOUTS + 1); variant++)
        for (int64_t m = 3; m < 40; m += 32) {
            const softdot_dtype dtype = operand_types[variant % OPERAND_TYPES];
            const layout l = (layout)(variant / OPERAND_TYPES);
            const softdot_dtype other = operand_types[random_below(OPERAND_TYPES)];
            const int64_t k = 64 + random_below(40);
            check_random(random_operand(other, SHAPE(m, k), DENSE),
                         random_operand(dtype, SHAPE(41, k), l),
                         operand_types[MX_TYPES + variant % 3], (layout)random_below(LAYOUTS));
            check_random(random_operand(dtype, SHAPE(m, k), l),
                         random_operand(other, SHAPE(19, k), PADDED), SOFTDOT_F32,
                         (layout)random_below(LAYOUTS));
        }
}

/* Either operand may be the thin one, and the other may lie either way. */
static void thin_products(void) {
    const int64_t few[] = {1, 2, 3, 4, 7, 8, 16, 31, 64, 65};
    for (int variant = 0; variant < OPERAND_TYPES * COUNT(few) * 2; variant++) {
        const softdot_dtype dtype = operand_types[variant % OPERAND_TYPES];
        const int64_t rows = few[variant / OPERAND_TYPES / 2], k = 1 + random_below(300);
        const operand thin = random_operand(SOFTDOT_F32, SHAPE(rows, k), DENSE);
        const operand wide = random_operand(dtype, SHAPE(257 + random_below(20), k),
                                            variant / OPERAND_TYPES % 2 ? TRANSPOSED : DENSE);
        const bool first = rows > 8 || random_below(2);
        check_random(first ? thin : wide, first ? wide : thin,
                     operand_types[MX_TYPES + variant % 3], (layout)random_below(LAYOUTS));
    }
    for (layout l = DENSE; l <= TRANSPOSED; l += TRANSPOSED) {
        check_random(random_operand(SOFTDOT_BF16, SHAPE(5, 16500), DENSE),
                     random_operand(SOFTDOT_E2M1, SHAPE(35, 16500), l), SOFTDOT_F32, DENSE);
        check_random(random_operand(SOFTDOT_E4M3, SHAPE(3, 1, 2, 200), DENSE),
                     random_operand(SOFTDOT_E2M1, SHAPE(2, 1100, 200), l), SOFTDOT_F32, DENSE);
    }
    check_random(random_operand(SOFTDOT_E4M3, SHAPE(3, 1, 32, 300), DENSE),
                 random_operand(SOFTDOT_E2M1, SHAPE(2, 800, 300), DENSE), SOFTDOT_F32, DENSE);
}

static void tile_edges_and_long_sums(void) {
    const int64_t edges[] = {0,  1,  2,  7,  8,   9,   15,  16,  17,  31,  32,
                             33, 63, 64, 65, 127, 129, 255, 256, 257, 513, 769};
    for (int e = 0; e < COUNT(edges); e++) {
        const softdot_dtype dtype = operand_types[e % OPERAND_TYPES];
        check_dense(SOFTDOT_E4M3, dtype, edges[e], 20, 64);
        check_dense(dtype, SOFTDOT_E2M1, 20, edges[e], 64);
        check_dense(SOFTDOT_E3M2, SOFTDOT_E2M1, 20, 21, edges[e]);
        check_dense(dtype, SOFTDOT_E2M3, 2, 21, edges[e]);
    }
    check_dense(SOFTDOT_BF16, SOFTDOT_BF16, 40, 40, 8192);
    check_dense(SOFTDOT_F32, SOFTDOT_F32, 40, 40, 8192);
    check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, 5, 600, 4100);
    check_dense(SOFTDOT_E4M3, SOFTDOT_E4M3, 512, 1024, 512);
    check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, 1400, 1601, 600);
    check_random(random_operand(SOFTDOT_E5M2, SHAPE(1300, 100), TRANSPOSED),
                 random_operand(SOFTDOT_E2M3, SHAPE(1700, 100), TRANSPOSED), SOFTDOT_BF16, SHIFTED);
    check_dense(SOFTDOT_F32, SOFTDOT_E2M1, 32, 900, 300);
    check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, 31, 901, 1100);
    check_dense(SOFTDOT_INT8, SOFTDOT_E2M1, 801, 1601, 600);
    check_random(random_operand(SOFTDOT_F16, SHAPE(2, 100), DENSE),
                 random_operand(SOFTDOT_E3M2, SHAPE(1100, 100), TRANSPOSED), SOFTDOT_F32, DENSE);
    if (!golden)
        check_reached("dot");
}

static void batches_broadcast(void) {
    const shape pairs[][2] = {{SHAPE(3, 20, 70), SHAPE(3, 9, 70)},
                              {SHAPE(3, 20, 70), SHAPE(9, 70)},
                              {SHAPE(20, 70), SHAPE(4, 9, 70)},
                              {SHAPE(2, 1, 5, 33), SHAPE(3, 6, 33)},
                              {SHAPE(5, 1, 64), SHAPE(1, 30, 64)},
                              {SHAPE(2, 3, 4, 40), SHAPE(2, 1, 7, 40)},
                              {SHAPE(6, 40), SHAPE(50, 1, 40)},
                              {SHAPE(1, 70), SHAPE(2, 3, 9, 70)},
                              {SHAPE(0, 4, 40), SHAPE(1, 7, 40)},
                              {SHAPE(2, 4, 0), SHAPE(2, 7, 0)},
                              {SHAPE(2, 1, 2, 1, 2, 1, 3, 8), SHAPE(2, 1, 2, 1, 2, 4, 8)},
                              {SHAPE(70000, 1, 3), SHAPE(70000, 2, 3)}};
    const layout layouts[] = {DENSE, TRANSPOSED, SCATTERED};
    for (int i = 0; i < COUNT(pairs) * COUNT(layouts); i++) {
        const layout l = layouts[i % COUNT(layouts)];
        check_random(
            random_operand(operand_types[i % OPERAND_TYPES], pairs[i / COUNT(layouts)][0], l),
            random_operand(SOFTDOT_E2M1, pairs[i / COUNT(layouts)][1], l), SOFTDOT_F32, l);
    }
}

/* All zero, under scales of 1. */
static operand blank(softdot_dtype dtype, int64_t rows, int64_t k, layout l) {
    operand o = make_operand(dtype, SHAPE(rows, k), l, true, INPUT);
    for (int64_t i = 0; i < o.elements.count; i++)
        set_code(&o.elements, i, 0);
    for (int64_t i = 0; i < o.scales.count; i++)
        set_code(&o.scales, i, 127);
    return o;
}

static void check_first(operand a, operand b, double expected) {
    product p = make_product(a, b, SOFTDOT_F32, DENSE);
    check_product(&p);
    CHECK(get_value(&p.c, 0) == expected, "the product is %.9g, not %.9g", get_value(&p.c, 0),
          expected);
    free_product(&p);
}

static void known_products(void) {
    for (int64_t rows = 1; rows < 40; rows += 32) {
        /* The bytes after the scales are 0xFF. */
        operand ones[2], spread[2];
        for (int side = 0; side < 2; side++) {
            ones[side] = blank(SOFTDOT_E4M3, rows, 96, DENSE);
            for (int64_t i = 0; i < ones[side].elements.count; i++)
                set_code(&ones[side].elements, i, 0x38);
            spread[side] = blank(SOFTDOT_E4M3, rows, 64, DENSE);
            set_code(&spread[side].elements, 0, 0x78);
            set_code(&spread[side].elements, 32, 0x38);
        }
        check_first(ones[0], ones[1], 96);
        check_first(spread[0], spread[1], 65537);

        operand half = blank(SOFTDOT_F16, rows, 1, DENSE),
                large = blank(SOFTDOT_E5M2, rows, 1, DENSE);
        set_value(&half.elements, 0, 0x1p-10);
        set_code(&large.elements, 0, 0x7B);
        set_code(&large.scales, 0, 129);
        check_first(half, large, 224);
    }
}

/* A product with an identity matrix gives back each code of the other operand, exactly. */
static void every_code_in_every_direction(void) {
    for (int variant = 0; variant < MX_TYPES * 4; variant++) {
        const softdot_dtype dtype = operand_types[variant / 4];
        const int64_t codes = code_count(dtype), rows = variant % 4 < 2 ? 32 : 4;
        operand identity = blank(SOFTDOT_BF16, rows, 32, DENSE);
        operand all = blank(dtype, codes, 32, variant % 2 ? TRANSPOSED : DENSE);
        for (int64_t i = 0; i < rows; i++)
            set_value(&identity.elements, 33 * i, 1);
        for (int64_t code = 0; code < codes; code++)
            set_code(&all.elements, 32 * code + code % rows, (uint64_t)code);
        product p = make_product(identity, all, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
}

/* Scale bytes 0, 1, 254 and 255, each in one row, against an operand that brings them in range. */
static void extreme_scales(void) {
    for (int variant = 0; variant < OPERAND_TYPES * 8; variant++) {
        const int64_t m = variant % 2 ? 3 : 30, k = variant / 4 % 2 ? 96 : 70;
        const bool high = variant / 2 % 2;
        operand a = make_operand(SOFTDOT_BF16, SHAPE(m, k), DENSE, true, INPUT);
        operand b = make_operand(operand_types[variant / 8], SHAPE(20, k), DENSE, true, INPUT);
        fill_operand(&a);
        fill_operand(&b);
        for (int64_t i = 0; i < a.scales.count; i++)
            set_code(&a.scales, i, high ? 100 : 200);
        for (int64_t i = 0; i < 6; i++)
            set_code(&b.scales, i, high ? 254 : (uint64_t)i / 3);
        set_code(&b.scales, 11, 255);
        set_code(&a.scales, 4, 255);
        product p = make_product(a, b, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
}

/* The pairs whose block sums are integers. Some rounds make every sum as large as it can be, and
 * others give both operands scales whose product leaves f32's range. */
static void integer_sums(void) {
    const softdot_dtype types[] = {SOFTDOT_INT8,          SOFTDOT_E2M1,          SOFTDOT_E2M3,
                                   SOFTDOT_E2M1_UNPACKED, SOFTDOT_E2M3_UNPACKED, SOFTDOT_E2M1_GGUF};
    const int scales[][2] = {{0, 150}, {1, 182}, {182, 60}, {183, 60}, {240, 3}, {255, 127}};
    for (int round = 0; round < 3 * 96; round++) {
        const softdot_dtype left = types[round % 2 ? 0 : round / 2 % COUNT(types)],
                            right = round >= 96 ? types[random_below(COUNT(types))]
                                    : round % 3 ? SOFTDOT_E2M1
                                                : SOFTDOT_E2M1_GGUF;
        const bool whole = left == SOFTDOT_E2M1_GGUF || right == SOFTDOT_E2M1_GGUF;
        const int64_t k = whole ? 32 * (1 + random_below(20)) : 1 + random_below(600);
        operand a = random_operand(left, SHAPE(5 + random_below(20), k), PADDED);
        operand b = random_stored(right, SHAPE(5 + random_below(60), k), SHIFTED);
        const uint64_t sign = (uint64_t)code_count(sd_element_type(right)) / 2;
        for (int64_t i = 0; round % 8 == 1 && i < a.elements.count; i++)
            set_code(&a.elements, i, i / k % 2 ? 0x80 : 0x7F);
        for (int64_t i = 0; round % 8 == 1 && i < b.elements.count; i++)
            set_code(&b.elements, i,
                     i / k % 2 ? (right == SOFTDOT_INT8 ? sign : 2 * sign - 1) : sign - 1);
        const int *pair = scales[round / 4 % COUNT(scales)];
        for (int64_t i = 0; round % 4 >= 2 && i < block_count(&a); i++)
            set_scale(&a, i, i < SOFTDOT_MX_SCALES(k) ? pair[round % 2] : 110);
        for (int64_t i = 0; round % 4 >= 2 && i < block_count(&b); i++)
            set_scale(&b, i, i < SOFTDOT_MX_SCALES(k) ? pair[!(round % 2)] : 110);
        const bool swapped = round % 5 == 0;
        product p = make_product(swapped ? b : a, swapped ? a : b, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
}

/* The product of the first blocks' scales overflows, but every product under them is zero. */
static void huge_scales_over_zeros(void) {
    operand sides[2];
    for (int side = 0; side < 2; side++) {
        sides[side] = blank(SOFTDOT_E2M1, 20, 64, DENSE);
        set_code(&sides[side].elements, side, 2); /* 1 */
        set_code(&sides[side].elements, 40, 2);
        set_code(&sides[side].scales, 0, SD_SCALE_ONE + 66);
    }
    check_first(sides[0], sides[1], 1);
}

/* Every product is a normal number and their sum is not, so flushing it to zero would be wrong. */
static void normal_products_with_a_subnormal_sum(void) {
    for (int variant = 0; variant < 12; variant++) {
        const int64_t m = variant % 2 ? 40 : 16, n = variant % 2 ? 35 : 300, k = 600;
        const int64_t second = variant / 2 % 3 == 0 ? 1 : variant / 2 % 3 == 1 ? 40 : 590;
        operand a = blank(SOFTDOT_BF16, m, k, DENSE),
                b = blank(SOFTDOT_E2M1, n, k, variant < 6 ? DENSE : TRANSPOSED);
        for (int64_t i = 0; i < m; i += 3) {
            set_value(&a.elements, i * k, 0x1.8p-63);
            set_value(&a.elements, i * k + second, -0x1p-63);
        }
        for (int64_t i = 0; i < n * k; i++)
            set_code(&b.elements, i, i / k % 5 == 4 ? 0 : 2); /* 1 */
        for (int64_t i = 0; i < b.scales.count; i++)
            set_code(&b.scales, i, SD_SCALE_ONE - 63);
        check_first(a, b, 0x1p-127);
    }
}

/* Decoders treat the ends of the scales' range apart. Each sum here has one term that is not zero.
 */
static void every_code_under_every_scale(void) {
    for (int type = 0; type < MX_TYPES; type++) {
        const int64_t codes = code_count(operand_types[type]);
        operand ones = blank(SOFTDOT_BF16, 16, 32, DENSE),
                all = blank(operand_types[type], 256 * codes, 32, DENSE);
        for (int64_t i = 0; i < ones.elements.count; i++)
            set_value(&ones.elements, i, 1);
        for (int64_t row = 0; row < 256 * codes; row++) {
            set_code(&all.elements, 32 * row + random_below(32), (uint64_t)(row % codes));
            set_code(&all.scales, row, (uint64_t)(row / codes));
        }
        product p = make_product(ones, all, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
}

static void wide_floats_are_not_rounded(void) {
    for (int variant = 0; variant < 18; variant++) {
        const softdot_dtype a_type = operand_types[MX_TYPES + variant % 3],
                            b_type = operand_types[MX_TYPES + variant / 3 % 3];
        /* With K = 1 the bound is nine roundings, and no term hides another's error. */
        operand a = blank(a_type, 40, 1, DENSE), b = blank(b_type, 40, 1, DENSE);
        for (int64_t i = 0; i < 40; i++) {
            set_value(&a.elements, i, i == 0 ? INFINITY : i == 1 ? NAN : 1 + fabs(random_normal()));
            set_value(&b.elements, i,
                      i == 0   ? 1
                      : i == 1 ? -INFINITY
                      : i == 2 ? 0
                               : random_normal());
            set_code(&a.scales, i, variant < 9 ? 127 : 4);
            set_code(&b.scales, i, variant < 9 ? 127 : 240);
        }
        product p = make_product(a, b, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
}

/* Every plane of these values is nearly full, and their product nearly the largest float. */
static void wide_floats_overflow_only_with_their_product(void) {
    operand a = blank(SOFTDOT_F32, 40, 1, DENSE), b = blank(SOFTDOT_F32, 40, 1, DENSE);
    for (int64_t i = 0; i < 40; i++) {
        set_value(&a.elements, i, 0x1.01FFFEp64);
        set_value(&b.elements, i, i % 2 ? 0x1.E1FFFEp63 : -0x1.01FFFEp63);
    }
    product p = make_product(a, b, SOFTDOT_F32, DENSE);
    check_product(&p);
    free_product(&p);
}

/* Values that fit one bf16, and ones that do not, against weights that are not finite. */
static void wide_floats_meet_infinite_weights(void) {
    for (softdot_dtype dtype = SOFTDOT_F32; dtype <= SOFTDOT_F16; dtype++) {
        const double values[] = {1, -1.001, 0, 0.333, INFINITY, NAN};
        const uint64_t codes[] = {0x3C, 0x7C, 0xFC, 0x7F, 0x00, 0xB5};
        operand a = blank(dtype, COUNT(values), 32, DENSE),
                b = blank(SOFTDOT_E5M2, COUNT(codes), 32, DENSE);
        for (int64_t i = 0; i < COUNT(values); i++) {
            set_value(&a.elements, 32 * i + 5, values[i]);
            set_code(&b.elements, 32 * i + 5, codes[i]);
        }
        product p = make_product(a, b, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
}

static void a_bias_of_any_shape_and_type(void) {
    const int64_t shapes[][3] = {{1, 70, 64}, {5, 33, 96}, {70, 3, 64}, {40, 136, 160}, {9, 17, 0}};
    const softdot_dtype types[] = {SOFTDOT_F32, SOFTDOT_F16, SOFTDOT_BF16};
    for (int variant = 0; variant < COUNT(shapes) * 8 * 3; variant++) {
        const int64_t *s = shapes[variant / 24];
        product p = make_product(
            random_operand(SOFTDOT_BF16, SHAPE(3, s[0], s[2]), DENSE),
            random_operand(SOFTDOT_E2M1, SHAPE(random_below(2) ? 1 : 3, s[1], s[2]), DENSE),
            types[random_below(3)], random_below(2) ? DENSE : (layout)random_below(LAYOUTS));
        add_bias(&p, types[variant / 8 % 3], (unsigned)variant % 8,
                 random_below(2) ? DENSE : (layout)random_below(LAYOUTS));
        check_product(&p);
        free_product(&p);
    }
    check_bias_rounds_once(3, 40, 512);
    check_bias_rounds_once(40, 40, 512);
}

const test_case scaled_dot_cases[] = {
    CASE(a_bias_of_any_shape_and_type),
    CASE(known_products),
    CASE(every_code_in_every_direction),
    CASE(every_pairing),
    CASE(every_layout),
    CASE(thin_products),
    CASE(tile_edges_and_long_sums),
    CASE(batches_broadcast),
    CASE(extreme_scales),
    CASE(integer_sums),
    CASE(huge_scales_over_zeros),
    CASE(normal_products_with_a_subnormal_sum),
    CASE(every_code_under_every_scale),
    CASE(wide_floats_are_not_rounded),
    CASE(wide_floats_overflow_only_with_their_product),
    CASE(wide_floats_meet_infinite_weights),
    END_OF_CASES,
};
