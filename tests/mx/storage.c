/* Unpacked elements, GGUF's blocks, NVFP4 and swizzled scales. */
#include <float.h>

#include "backends/storage.h"
#include "tests/mx/conversion.h"
#include "tests/mx/product.h"

enum { ALL_TYPES = STORAGE_TYPES + OPERAND_TYPES };

/* make_stored swizzles the scales of the types that are stored plainly. */
static softdot_dtype type_at(int index) {
    index %= ALL_TYPES;
    return index < STORAGE_TYPES ? storage_types[index] : operand_types[index - STORAGE_TYPES];
}

static int64_t depth_for(softdot_dtype dtype, int64_t k) {
    return dtype == SOFTDOT_E2M1_GGUF ? sd_round_up(k, 32) : k;
}

typedef struct known {
    float x[32], t, wide[130][160];
    uint8_t bytes[32], scales[2], elements[130][160], tiles[SOFTDOT_SWIZZLED_BYTES(130, 5)];
} known;

/* The views are of `there`, which is the target's copy of `here`. */
static void quantize_known(known *here, known *there, softdot_tensor x, softdot_operand q) {
    CHECK_OK(softdot_copy(target, there, here, sizeof *here, NULL));
    CHECK_OK(softdot_quantize(target, &x, &q, NULL, NULL));
    CHECK_OK(softdot_copy(target, here, there, sizeof *here, NULL));
}

/* Straight through the header's helpers, so that the layouts do not rest on the harness. */
static void known_bytes(void) {
    static known k = {.x = {[0] = 12, [1] = 1, [16] = -3, [31] = 4}};
    void *memory;
    if (!CHECK_OK(softdot_alloc(target, sizeof k, &memory)))
        return;
    known *at = memory;
    const softdot_tensor row = softdot_matrix(at->x, SOFTDOT_F32, 1, 32);
    quantize_known(&k, at, row, softdot_operand_matrix(at->bytes, NULL, SOFTDOT_E2M1_GGUF, 1, 32));
    CHECK(memcmp(k.bytes, (uint8_t[17]){128, 0xB7, 0x01, [16] = 0x40}, 17) == 0, "GGUF's block");
    quantize_known(&k, at, row,
                   softdot_operand_matrix(at->bytes, at->scales, SOFTDOT_E2M1_UNPACKED, 1, 32));
    CHECK(memcmp(k.bytes, (uint8_t[32]){7, 1, [16] = 0xB, [31] = 4}, 32) == 0, "unpacked codes");

    /* The blocks' scales are 448 and 144, the nearest to 448 / 3. */
    softdot_operand q = softdot_operand_matrix(at->bytes, at->scales, SOFTDOT_NVFP4, 1, 32);
    q.tensor_scale = softdot_matrix(&at->t, SOFTDOT_F32, 1, 1);
    quantize_known(&k, at, row, q);
    CHECK(k.t == 12.0F / 2688 && k.scales[0] == 0x7E && k.scales[1] == 0x71 &&
              memcmp(k.bytes, (uint8_t[16]){0x17, [8] = 0x0E, [15] = 0x70}, 16) == 0,
          "NVFP4");

    static const uint8_t expected[2048] = {[16 + 4 + 2] = 127, [3 * 512 + 16] = 128};
    k.wide[33][64] = 256, k.wide[129][128] = 512;
    memset(k.tiles, OUTPUT, sizeof k.tiles);
    quantize_known(&k, at, softdot_matrix(at->wide, SOFTDOT_F32, 130, 160),
                   softdot_operand_swizzled(at->elements, at->tiles, SOFTDOT_E4M3, 130, 160));
    CHECK(sizeof k.tiles == sizeof expected && memcmp(k.tiles, expected, sizeof expected) == 0,
          "swizzled scales");
    CHECK_OK(softdot_free(target, memory));
}

/* The last variants give NVFP4 tensor scales that overflow, underflow, and are no numbers. */
static void every_code_under_every_scale(void) {
    const double tensor_scales[] = {0.3, -1e37, 1e-40, 0, INFINITY, NAN};
    for (int t = 0; t < STORAGE_TYPES + COUNT(tensor_scales); t++) {
        const softdot_dtype dtype = t < STORAGE_TYPES ? storage_types[t] : SOFTDOT_NVFP4;
        const int64_t k = sd_is_unpacked(dtype) ? 256 : 32;
        operand q = make_operand(dtype, SHAPE(256, k), DENSE, true, INPUT);
        for (int64_t i = 0; i < q.elements.count; i++)
            set_code(&q.elements, i, (uint64_t)(i + i / 16) % (sd_is_unpacked(dtype) ? 256 : 16));
        for (int64_t b = 0; b < block_count(&q); b++)
            set_scale(&q, b, (int)(b * 256 / block_count(&q)));
        if (t >= STORAGE_TYPES) {
            add_tensor_scale(&q, SHAPE(1), DENSE);
            set_value(&q.tensor_scale, 0, tensor_scales[t - STORAGE_TYPES]);
        }
        check_dequantize(&q, SOFTDOT_F32, DENSE);
        check_dequantize(&q, SOFTDOT_BF16, DENSE);
        free_operand(&q);
    }
}

static void conversions_in_every_layout(void) {
    const shape shapes[] = {SHAPE(1),        SHAPE(3, 16),   SHAPE(2, 3, 5, 49), SHAPE(2, 131, 17),
                            SHAPE(128, 128), SHAPE(2, 4501), SHAPE(4, 0),        SHAPE(0, 3, 40)};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int variant = 0; variant < ALL_TYPES * 3; variant++) {
            const softdot_dtype dtype = type_at(variant),
                                plain = operand_types[MX_TYPES + random_below(3)];
            const layout l = variant < ALL_TYPES ? DENSE : (layout)random_below(LAYOUTS),
                         other = (layout)random_below(LAYOUTS);
            operand q = random_stored(dtype, shapes[s], l);
            check_dequantize(&q, plain, other);
            operand x = random_operand(plain, shape_of(&q.elements), other);
            free_operand(&q);
            q = make_stored(dtype, shapes[s], l, OUTPUT);
            if (variant % ALL_TYPES < STORAGE_TYPES + MX_TYPES)
                quantize_into(&x.elements, &q, dtype == SOFTDOT_NVFP4 ? 0 : (int)random_below(3),
                              false);
            free_operand(&q);
            free_operand(&x);
        }
}

/* Each matrix has its own tensor scale, from the subnormals to the top of f32. Blocks reach far
 * below their matrix's largest value, and some hold NaN or infinity. */
static void nvfp4_at_every_magnitude(void) {
    const shape s = SHAPE(279, 4, 40);
    array x = make_array(SOFTDOT_F32, s, DENSE, INPUT);
    for (int64_t i = 0; i < x.count; i++)
        set_value(&x, i, ldexp(random_normal(), (int)(i / 160 - 153 - i % 160 / 8)));
    for (int64_t i = 0; i < x.count; i += 997)
        set_value(&x, i, i % 2 ? NAN : -INFINITY);
    set_value(&x, x.count - 1, FLT_MAX);
    const double kept[] = {1,        0.01, 0x1p-120, FLT_MAX,  0x1p-121, 1e-40,
                           0x1p-149, 0,    -1,       INFINITY, NAN};
    for (int keep = 0; keep < 2; keep++) {
        operand q = make_operand(SOFTDOT_NVFP4, s, DENSE, true, OUTPUT);
        add_tensor_scale(&q, SHAPE(279, 1, 1), DENSE);
        for (int64_t i = 0; keep && i < q.tensor_scale.count; i++)
            set_value(&q.tensor_scale, i, kept[i % COUNT(kept)]);
        quantize_into(&x, &q, false, keep);
        check_dequantize(&q, SOFTDOT_F32, DENSE);
        double *values = operand_values(&q);
        CHECK(keep || values[x.count - 1] <= FLT_MAX, "the largest float overflows");
        free(values);
        free_operand(&q);
    }
    free_array(&x);
}

/* Quantises one short block under a given tensor scale, and returns its scale byte. `values` become
 * what dequantising gives. */
static int nvfp4_round_trip(softdot_dtype plain, double tensor_scale, double values[3]) {
    array x = make_array(plain, SHAPE(1, 3), DENSE, INPUT);
    operand q = make_operand(SOFTDOT_NVFP4, SHAPE(1, 3), DENSE, true, OUTPUT);
    add_tensor_scale(&q, SHAPE(1, 1), DENSE);
    set_value(&q.tensor_scale, 0, tensor_scale);
    for (int i = 0; i < 3; i++)
        set_value(&x, i, values[i]);
    quantize_into(&x, &q, false, true);
    array back = dequantized(&q, plain, DENSE);
    for (int i = 0; i < 3; i++)
        values[i] = get_value(&back, i);
    const int byte = get_scale(&q, 0);
    free_array(&back);
    free_operand(&q);
    free_array(&x);
    return byte;
}

static void nvfp4_keeps_a_dead_experts_zeros(void) {
    const double tensor_scales[] = {0, -0.0, 1e-40, 0x1p-149};
    for (int i = 0; i < COUNT(tensor_scales); i++) {
        double v[3] = {0, 0, 0};
        nvfp4_round_trip(SOFTDOT_F32, tensor_scales[i], v);
        CHECK(v[0] == 0 && v[1] == 0 && v[2] == 0, "zeros became %g under %g", v[0],
              tensor_scales[i]);
    }
    double tiny[3] = {0x3p-130, 0x1p-130, 0}, lost[3] = {1, 0, 0};
    nvfp4_round_trip(SOFTDOT_F32, 0x1p-135, tiny);
    CHECK(tiny[0] == 0x3p-130 && tiny[1] == 0x1p-130, "a subnormal tensor scale gives %a", tiny[0]);
    nvfp4_round_trip(SOFTDOT_F32, 0, lost);
    CHECK(isnan(lost[0]), "1 became %g under a tensor scale of 0", lost[0]);
}

static void nvfp4_has_subnormal_block_scales(void) {
    double v[3] = {0x6p-9, 0x3p-9, 0x2p-9};
    const int byte = nvfp4_round_trip(SOFTDOT_F32, 1, v);
    CHECK(byte == 1 && v[0] == 0x6p-9 && v[1] == 0x3p-9 && v[2] == 0x2p-9, "scale %#x gives %a",
          byte, v[0]);
}

static void nvfp4_stays_within_the_inputs_type(void) {
    const softdot_dtype types[] = {SOFTDOT_F16, SOFTDOT_BF16, SOFTDOT_F32};
    const double largest[] = {65504, 0x1.FEp127, FLT_MAX};
    for (int trial = 0; trial < 300; trial++) {
        const double most = largest[trial % 3];
        double v[3] = {most, -most / 2, 0};
        const double tensor_scale = fmin(most * exp2(11 - trial / 13.0), FLT_MAX);
        nvfp4_round_trip(types[trial % 3], tensor_scale, v);
        CHECK(isfinite(v[0]) && isfinite(v[1]), "%g overflows under %g", most, tensor_scale);
    }
}

/* Enough for several threads, and the largest value is anywhere. */
static void nvfp4_measures_the_whole_tensor(void) {
    operand x = random_operand(SOFTDOT_BF16, SHAPE(3, 30001), DENSE);
    for (int trial = 0; trial < 3; trial++) {
        set_value(&x.elements, trial * (x.elements.count - 1) / 2, -10 - trial);
        operand q = make_operand(SOFTDOT_NVFP4, SHAPE(3, 30001), DENSE, true, OUTPUT);
        add_tensor_scale(&q, SHAPE(1, 1), DENSE);
        quantize_into(&x.elements, &q, false, false);
        free_operand(&q);
    }
    free_operand(&x);
}

static void products_in_every_kernel(void) {
    const int64_t rows[] = {1, 2, 3, 4, 7, 32, 70};
    for (int variant = 0; variant < ALL_TYPES * COUNT(rows) * 2; variant++) {
        const softdot_dtype dtype = type_at(variant), other = type_at((int)random_below(ALL_TYPES));
        const int64_t k = depth_for(dtype, depth_for(other, 1 + random_below(330)));
        const layout l = variant / ALL_TYPES % 2 ? DENSE
                         : random_below(2)       ? TRANSPOSED
                                                 : (layout)random_below(LAYOUTS);
        const operand thin = random_stored(other, SHAPE(rows[variant / ALL_TYPES / 2], k), DENSE);
        const operand wide = random_stored(dtype, SHAPE(257 + random_below(20), k), l);
        const bool first = random_below(3);
        check_random(first ? thin : wide, first ? wide : thin, SOFTDOT_F32, DENSE);
    }
    if (!golden) /* a GPU's kernels are forced on these cases instead */
        check_reached("dot");
}

/* The widest and deepest windows that the loop nests make. */
static void products_with_large_windows(void) {
    const int64_t sizes[][3] = {
        {8, 17, 16544}, {1, 17, 5120}, {32, 1536, 288}, {800, 770, 256}, {20, 1536, 544}};
    for (int variant = 0; variant < 3 * COUNT(sizes); variant++) {
        const int64_t *size = sizes[variant / 3];
        operand sides[2];
        for (int i = 0; i < 2; i++) {
            sides[i] = make_operand(storage_types[variant % 3], SHAPE(size[i], size[2]), DENSE,
                                    true, INPUT);
            if (sides[i].scaled)
                swizzle_scales(&sides[i], DENSE);
            fill_operand(&sides[i]);
        }
        check_random(sides[0], sides[1], SOFTDOT_F32, DENSE);
    }
    check_random(random_operand(SOFTDOT_F32, SHAPE(2, 100), DENSE),
                 random_stored(SOFTDOT_E4M3, SHAPE(2048, 100), TRANSPOSED), SOFTDOT_F32, DENSE);
}

static void products_with_subnormal_block_scales(void) {
    const int64_t rows[] = {1, 7, 40, 300};
    for (int i = 0; i < 2 * COUNT(rows); i++) {
        operand b = random_stored(SOFTDOT_NVFP4, SHAPE(70, 128), DENSE);
        for (int64_t block = 0; block < block_count(&b); block++)
            set_scale(&b, block, (int)random_below(9));
        const operand a = random_operand(SOFTDOT_BF16, SHAPE(rows[i / 2], 128), DENSE);
        check_random(i % 2 ? a : b, i % 2 ? b : a, SOFTDOT_F32, DENSE);
    }
}

static void batches_keep_their_scales(void) {
    const shape pairs[][2] = {
        {SHAPE(3, 20, 64), SHAPE(3, 9, 64)}, {SHAPE(3, 128, 64), SHAPE(9, 64)},
        {SHAPE(2, 64), SHAPE(4, 9, 64)},     {SHAPE(2, 1, 5, 32), SHAPE(3, 6, 32)},
        {SHAPE(5, 1, 64), SHAPE(1, 30, 64)}, {SHAPE(2, 3, 4, 32), SHAPE(2, 1, 7, 32)},
        {SHAPE(2, 4, 0), SHAPE(2, 7, 0)}};
    for (int i = 0; i < COUNT(pairs) * 16; i++) {
        const operand a = random_stored(storage_types[i % 4 == 3], pairs[i / 16][0], DENSE);
        check_random(a, random_stored(storage_types[i % 8 == 7], pairs[i / 16][1], DENSE),
                     SOFTDOT_F32, DENSE);
    }
    /* One matrix of weights, repeated through zero strides, under a tensor scale for each copy. */
    operand b = make_operand(SOFTDOT_NVFP4, SHAPE(3, 20, 64), DENSE, true, INPUT);
    b.elements.view.strides[0] = b.scales.view.strides[0] = 0;
    b.elements.dense = b.scales.dense = false;
    add_tensor_scale(&b, SHAPE(3, 1, 1), DENSE);
    fill_operand(&b);
    check_random(random_operand(SOFTDOT_F32, SHAPE(3, 2, 64), DENSE), b, SOFTDOT_F32, DENSE);
}

/* Each pair is the size of the activations and a tensor scale. Their product leaves f32's normal
 * range where those of the dequantised values do not, or the other way round. */
static void extreme_tensor_scales(void) {
    const struct {
        double activation, tensor_scale;
        int scale;
    } cases[] = {{0x1.555556p-100, 0x1.555556p-37, 0x7E},
                 {0x1p100, 0x1p30, 0x01},
                 {0x1p126, 0x1p-30, 0x7E},
                 {0x1p-40, 0x1p120, 0x7E},
                 {0x1p60, 0x1.8p-120, 0x7E},
                 {1, 0, 0x38},
                 {1, -2, 0xB8},
                 {1, INFINITY, 0x38},
                 {1, NAN, 0x38},
                 {1, 1, 0x7F}};
    for (int variant = 0; variant < 16 * COUNT(cases); variant++) {
        const int64_t k = variant % 2 ? 1 : 32 + variant / 8 % 2, m = variant / 2 % 2 ? 1 : 20;
        operand a = make_operand(variant / 4 % 2 ? SOFTDOT_BF16 : SOFTDOT_F32, SHAPE(m, k), DENSE,
                                 false, INPUT);
        operand b = make_operand(SOFTDOT_NVFP4, SHAPE(19, k), variant / 8 % 2 ? TRANSPOSED : DENSE,
                                 true, INPUT);
        add_tensor_scale(&b, SHAPE(1), DENSE);
        set_value(&b.tensor_scale, 0, cases[variant / 16].tensor_scale);
        for (int64_t i = 0; i < a.elements.count; i++)
            set_value(&a.elements, i, cases[variant / 16].activation);
        for (int64_t i = 0; i < b.elements.count; i++)
            set_code(&b.elements, i, 7);
        for (int64_t i = 0; i < block_count(&b); i++)
            set_scale(&b, i, cases[variant / 16].scale);
        product p = make_product(a, b, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
    /* As the decoded rows, NVFP4 meets the padding of the other operand's short block. */
    operand a = make_operand(SOFTDOT_NVFP4, SHAPE(1, 1), DENSE, true, INPUT);
    operand b = make_operand(SOFTDOT_F32, SHAPE(1, 1), DENSE, false, INPUT);
    add_tensor_scale(&a, SHAPE(1), DENSE);
    set_value(&a.tensor_scale, 0, INFINITY);
    set_scale(&a, 0, 0x38);
    set_value(&b.elements, 0, 1);
    product p = make_product(a, b, SOFTDOT_F32, DENSE);
    check_product(&p);
    free_product(&p);
}

const test_case storage_cases[] = {
    CASE(known_bytes),
    CASE(every_code_under_every_scale),
    CASE(conversions_in_every_layout),
    CASE(nvfp4_at_every_magnitude),
    CASE(nvfp4_keeps_a_dead_experts_zeros),
    CASE(nvfp4_has_subnormal_block_scales),
    CASE(nvfp4_stays_within_the_inputs_type),
    CASE(nvfp4_measures_the_whole_tensor),
    END_OF_CASES,
};

const test_case storage_product_cases[] = {
    CASE(products_in_every_kernel),
    CASE(products_with_large_windows),
    CASE(products_with_subnormal_block_scales),
    CASE(batches_keep_their_scales),
    CASE(extreme_tensor_scales),
    END_OF_CASES,
};
