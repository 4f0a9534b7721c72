/* Packs the types that are exact in bf16, with AVX-512. One vector holds a whole block. */
#include "cpu/scaled_dot/bf16.h"
#include "cpu/scaled_dot/decode_simd.h"
#include "cpu/scaled_dot/pack_simd.h"

#define PAIRS (BLOCK / 2)
#define ROWS_AHEAD 8

SD_INLINE vi halves_of(int value) {
    return _mm512_set1_epi16((short)value);
}

/* Nothing is lost, and a NaN that came from arithmetic has its top mantissa bit set. */
SD_INLINE vi high_halves(vf first, vf second) {
    static const uint16_t odd[BLOCK] = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                        23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                        45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return _mm512_permutex2var_epi16(vf_bits(first), _mm512_loadu_si512(odd), vf_bits(second));
}

/* Looks up the low four bits of each half. */
SD_INLINE vi look_up(const uint16_t table[16], vi codes) {
    return _mm512_permutexvar_epi16(codes,
                                    _mm512_broadcast_i64x4(_mm256_load_si256((const void *)table)));
}

SD_INLINE vi decode_nibbles(bool gguf, const char *block, uint8_t scale) {
    const __m128i bytes = _mm_loadu_si128((const void *)(block + gguf));
    if (gguf)
        return look_up(sd_by_scale.e2m1_bf16[scale],
                       _mm512_srlv_epi16(_mm512_cvtepu8_epi16(_mm256_broadcastsi128_si256(bytes)),
                                         _mm512_maskz_mov_epi16(0xFFFF0000, halves_of(4))));
    const vi pairs = _mm512_cvtepu8_epi32(bytes);
    return look_up(sd_by_scale.e2m1_bf16[scale], vi_or(pairs, vi_shl(pairs, 12)));
}

/* Under such a scale, every E4M3 value is a normal bf16. */
SD_INLINE bool suits_e4m3(uint8_t scale) {
    return scale >= 10 && scale <= 246;
}

/* Most magnitudes only move up and gain an exponent. The lowest 15, and NaN, come from a table. */
SD_INLINE vi decode_e4m3(const char *block, uint8_t scale) {
    const vi codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)block));
    const vi normal = _mm512_add_epi16(vi_and(_mm512_slli_epi16(codes, 4), halves_of(0x7F0)),
                                       vi_set(sd_by_scale.e4m3_exponents[scale]));
    const __mmask32 rare =
        _mm512_testn_epi16_mask(_mm512_add_epi16(codes, halves_of(1)), halves_of(0x70));
    const vi magnitudes =
        _mm512_mask_mov_epi16(normal, rare, look_up(sd_by_scale.e4m3_bf16[scale], codes));
    return vi_or(magnitudes, vi_and(codes, halves_of(0x8000)));
}

SD_INLINE vi decode_to_bf16(softdot_dtype dtype, scaled_block block, float tensor_scale) {
    if (dtype == SOFTDOT_BF16)
        return _mm512_loadu_si512(block.data);
    if (dtype == SOFTDOT_E2M1 || dtype == SOFTDOT_E2M1_GGUF)
        return decode_nibbles(dtype == SOFTDOT_E2M1_GGUF, block.data, block.scale[0]);
    if (dtype == SOFTDOT_E4M3 && __builtin_expect(suits_e4m3(block.scale[0]), 1))
        return decode_e4m3(block.data, block.scale[0]);
    vf v[BLOCK_VECTORS];
    decode_block(dtype, block, false, v);
    const vf factor = vf_set(tensor_scale);
    return dtype == SOFTDOT_NVFP4 ? high_halves(vf_mul(v[0], factor), vf_mul(v[1], factor))
                                  : high_halves(v[0], v[1]);
}

/* The whole blocks of contiguous rows. Returns their depth. */
SD_INLINE int64_t blocks_as(softdot_dtype dtype, const sd_patch *given, bf16_pair *out) {
    const sd_patch w = *given;
    const sd_matrix m = *w.matrix;
    const int64_t blocks = w.depth / BLOCK, bytes = block_bytes_of(dtype), step = scale_step(&m);
    for (int64_t r = 0; r < w.rows; r++, out += BF16_PITCH) {
        const char *data = block_at(dtype, &m, w.row + r, w.k);
        const uint8_t *scales = scale_at(dtype, &m, w.row + r, w.k);
        for (int64_t at = 0; at < blocks * bytes + SD_CACHE_LINE - 1; at += SD_CACHE_LINE)
            _mm_prefetch(data + ROWS_AHEAD * m.row_stride + at, _MM_HINT_T1);
        sd_prefetch(scale_at(dtype, &m, w.row + r + ROWS_AHEAD, w.k));
#pragma GCC unroll 4
        for (int64_t b = 0; b < blocks; b++)
            _mm512_store_si512(
                out + b * PAIRS,
                decode_to_bf16(dtype,
                               with_scales(dtype, data + b * bytes,
                                           scales + b * sd_scale_count(dtype, BLOCK) * step, step),
                               w.tensor_scale));
    }
    return blocks * BLOCK;
}

static int64_t pack_usual_blocks(const sd_patch *w, bf16_pair *out) {
    const sd_matrix *m = w->matrix;
    if (m->unit_stride != sd_unit_bytes(m->type))
        return 0;
    switch (m->type) {
    case SOFTDOT_BF16: return m->scales ? 0 : blocks_as(SOFTDOT_BF16, w, out);
    case SOFTDOT_E2M1: return blocks_as(SOFTDOT_E2M1, w, out);
    case SOFTDOT_E2M1_GGUF: return blocks_as(SOFTDOT_E2M1_GGUF, w, out);
    case SOFTDOT_E4M3: return blocks_as(SOFTDOT_E4M3, w, out);
    case SOFTDOT_NVFP4: return blocks_as(SOFTDOT_NVFP4, w, out);
    case SOFTDOT_E5M2: return blocks_as(SOFTDOT_E5M2, w, out);
    case SOFTDOT_INT8: return blocks_as(SOFTDOT_INT8, w, out);
    default: return 0;
    }
}

/* To the layout of a strip. All but the usual blocks go through floats. */
static void pack_rows(const sd_patch *w, bf16_pair *out) {
    for (int64_t first = pack_usual_blocks(w, out); first < w->depth; first += SD_DOT_DEPTH)
        for (int64_t r = 0; r < w->rows; r += VL) {
            _Alignas(SD_CACHE_LINE) float values[VL][SD_DOT_PITCH];
            const sd_patch part = sd_subpatch(w, r, sd_min(VL, w->rows - r), first,
                                              sd_min(SD_DOT_DEPTH, w->depth - first));
            read_rows(&part, values[0], SD_DOT_PITCH);
            for (int64_t i = 0; i < part.rows; i++)
                for (int64_t k = 0; k < part.depth; k += BLOCK)
                    _mm512_store_si512(
                        out + (r + i) * BF16_PITCH + (first + k) / 2,
                        high_halves(vf_load(values[i] + k), vf_load(values[i] + k + VL)));
        }
}

static sd_patch made_exact(const sd_patch *w) {
    sd_patch exact = *w;
    exact.tensor_scale = sd_exact_part(w->tensor_scale);
    return exact;
}

static bool pack_left(const sd_patch *given, softdot_dtype right_type, void *strips) {
    (void)right_type;
    const sd_patch w = made_exact(given);
    pack_rows(&w, strips);
    return !isnan(w.tensor_scale);
}

static bf16_pair *in_panels(bf16_pair *panels, int64_t row, int64_t k) {
    return panels + (row / BF16_COLUMNS * BF16_DEPTH + k) / 2 * BF16_COLUMNS + row % BF16_COLUMNS;
}

static void pack_across(const sd_patch *w, bf16_pair *panels) {
    for (int64_t k = 0; k < w->depth; k += BLOCK)
        for (int64_t r = 0; r < w->rows; r += VL) {
            vf values[BLOCK];
            read_across_rows(w, r, k, (float *)values, VL);
            for (int64_t i = sd_round_up(w->depth - k, 4); i < BLOCK; i++)
                values[i] = vf_set(0);
            bf16_pair *to = in_panels(panels, r, k);
            EACH (i, PAIRS)
                _mm512_store_si512(to + i * BF16_COLUMNS,
                                   _mm512_mask_mov_epi16(vi_shr(vf_bits(values[2 * i]), 16),
                                                         0xAAAAAAAA, vf_bits(values[2 * i + 1])));
        }
}

static void pack_along(const sd_patch *w, bf16_pair *panels) {
    for (int64_t r = 0; r < w->rows; r += VL) {
        _Alignas(SD_CACHE_LINE) bf16_pair strip[VL * BF16_PITCH];
        const sd_patch part = sd_subpatch(w, r, sd_min(VL, w->rows - r), 0, w->depth);
        pack_rows(&part, strip);
        for (int64_t k = 0; k < w->depth; k += BLOCK)
            transpose((const float *)strip + k / 2, BF16_PITCH, (float *)in_panels(panels, r, k),
                      BF16_COLUMNS);
    }
}

static bool pack_right(const sd_patch *given, void *panels) {
    const sd_patch w = made_exact(given);
    (reads_across(&w) ? pack_across : pack_along)(&w, panels);
    return !isnan(w.tensor_scale);
}

/* With `zeros` false, taking 1 from each magnitude wraps a zero around to the largest. */
static float least_magnitude(const float *values, int64_t count, bool zeros) {
    const vi less = vi_set(zeros ? 0 : -1U), infinity = vi_set(SD_F32_INF);
    vi least = vi_add(infinity, less);
    for (int64_t i = 0; i < count; i += VL) {
        const vi bits = vf_bits(load_until(SOFTDOT_F32, values, i, count, INFINITY));
        least = _mm512_min_epu32(least, vi_add(vi_and(bits, vi_set(~SD_F32_SIGN)), less));
    }
    return sd_float(_mm512_reduce_min_epu32(least) + !zeros);
}

static void scale(float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += VL)
        vf_store(values + i, vf_mul(vf_load(values + i), vf_set(factor)));
}

sd_microkernel sd_bf16_packing(void) {
    const unsigned types = SD_TYPE(SOFTDOT_BF16) | SD_TYPES_OF(SD_KIND_MX) |
                           SD_TYPES_OF(SD_KIND_UNPACKED) | SD_TYPES_OF(SD_KIND_GGUF) |
                           SD_TYPES_OF(SD_KIND_NVFP4);
    return (sd_microkernel){.name = "dot_bf16",
                            .swapped_name = "dot_bf16_swapped",
                            .left_types = types,
                            .right_types = types,
                            .columns = BF16_COLUMNS,
                            .depth = BF16_DEPTH,
                            .row_bytes = BF16_PITCH * sizeof(bf16_pair),
                            .column_bytes = BF16_DEPTH / 2 * sizeof(bf16_pair),
                            .pack_left = pack_left,
                            .pack_right = pack_right,
                            .least_magnitude = least_magnitude,
                            .scale = scale};
}
