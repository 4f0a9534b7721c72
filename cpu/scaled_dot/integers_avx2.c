/* The microkernel for MXFP4 times MXINT8, MXFP4 or E2M3, whose block sums are exact integers.
 *
 * vpmaddubsw multiplies unsigned bytes by signed ones, and adds neighbours. The left operand's
 * codes become unsigned by adding 128, and each sum starts from the negative of what that adds. A
 * 16-bit lane takes half a block. It may wrap around on the way, but ends within 16 * 128 * 12 of
 * zero. */
#include "cpu/scaled_dot/decode_simd.h"

#define ROWS 4
#define STEPS (BLOCK / 4) /* each takes four elements of a row */
#define BLOCKS (SD_DOT_DEPTH / BLOCK)
#define ROWS_AHEAD 16

/* From this scale on, the product of two scales and a sum could overflow. */
#define HUGE_SCALE (SD_SCALE_ONE + 56)

/* A factor is a block's scale times the value of the integer 1. */
typedef struct strip_row {
    uint8_t codes[BLOCKS][BLOCK];
    float factor[BLOCKS];
} strip_row;

/* Of VL rows of the right operand. A panel is BLOCKS pairs of these. */
typedef struct panel_block {
    vi codes[STEPS], start;
    vf factor;
} panel_block;

/* ---- Packing ---- */

SD_INLINE scaled_block block_of(softdot_dtype dtype, const sd_patch *w, int64_t r, int64_t k,
                                float *spare) {
    const sd_matrix *m = w->matrix;
    if (k + BLOCK > w->depth)
        return gather_scaled(dtype, m, w->row + r, w->k + k, w->depth - k, spare);
    return with_scales(dtype, block_at(dtype, m, w->row + r, w->k + k),
                       scale_at(dtype, m, w->row + r, w->k + k), 0);
}

/* A packed right operand gives the even elements of each eight, and then the odd ones. */
SD_INLINE void left_as(softdot_dtype dtype, const sd_patch *w, bool evens_first, strip_row *out,
                       bool *in_range) {
    const softdot_dtype element = sd_element_type(dtype);
    const float one = element == SOFTDOT_INT8 ? 1.0F / 64 : element == SOFTDOT_E2M3 ? 0.125F : 0.5F;
    const vi order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
    for (int64_t r = 0; r < w->rows; r++)
        for (int64_t b = 0; b * BLOCK < w->depth; b++) {
            float spare[BLOCK];
            const scaled_block block = block_of(dtype, w, r, b * BLOCK, spare);
            uint8_t *to = out[r].codes[b];
            vi lanes[BLOCK_VECTORS];
            EACH (j, BLOCK_VECTORS)
                lanes[j] = _mm256_cvttps_epi32(decode_along_k(dtype, block.data, j) / one);
            if (dtype != SOFTDOT_INT8)
                vi_store_block_bytes(to, lanes);
            const vi codes =
                _mm256_loadu_si256(dtype == SOFTDOT_INT8 ? (const void *)block.data : to);
            _mm256_storeu_si256((void *)to,
                                (evens_first ? _mm256_shuffle_epi8(codes, order) : codes) ^
                                    _mm256_set1_epi8(-128));
            /* A block of zeros has the smallest scale, and a subnormal factor is slow. */
            const uint8_t scale = block.scale[0];
            out[r].factor[b] = scale >= HUGE_SCALE ? NAN
                               : !scale && _mm256_testz_si256(codes, codes)
                                   ? 0
                                   : one * sd_by_scale.value[scale];
            *in_range &= scale < HUGE_SCALE || scale == SD_SCALE_NAN;
        }
}

static bool pack_left(const sd_patch *w, softdot_dtype right_type, void *strips) {
    const bool evens_first = right_type != SOFTDOT_E2M1_GGUF;
    bool in_range = true;
#define LEFT_AS(type)                                                                              \
    case type: left_as(type, w, evens_first, strips, &in_range); break
    switch (w->matrix->type) {
        LEFT_AS(SOFTDOT_INT8);
        LEFT_AS(SOFTDOT_E2M3);
        LEFT_AS(SOFTDOT_E2M3_UNPACKED);
        LEFT_AS(SOFTDOT_E2M1);
        LEFT_AS(SOFTDOT_E2M1_UNPACKED);
    default: left_as(SOFTDOT_E2M1_GGUF, w, evens_first, strips, &in_range);
    }
    return in_range;
}

/* From a block of each of VL rows. Returns the lanes whose scale is huge. */
SD_INLINE vi pack_block(bool gguf, const scaled_block *rows, panel_block *out) {
    vi words[4], pairs[4];
    EACH (i, 4)
        words[i] = _mm256_loadu2_m128i((const void *)(rows[i + 4].data + gguf),
                                       (const void *)(rows[i].data + gguf));
    EACH (i, 2) {
        pairs[i] = _mm256_unpacklo_epi32(words[2 * i], words[2 * i + 1]);
        pairs[2 + i] = _mm256_unpackhi_epi32(words[2 * i], words[2 * i + 1]);
    }
    const vi doubled = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
    vi sum = vi_set(0), any = vi_set(0);
    EACH (j, 4) { /* word j of each row */
        const vi word = j % 2 ? _mm256_unpackhi_epi64(pairs[j - 1], pairs[j])
                              : _mm256_unpacklo_epi64(pairs[j], pairs[j + 1]);
        any |= word;
        EACH (high, 2) {
            const vi codes =
                _mm256_shuffle_epi8(doubled, vi_shr(word, 4 * (int)high) & vi_set(0x0F0F0F0F));
            out->codes[gguf ? 4 * high + j : 2 * j + high] = codes;
            sum = _mm256_add_epi8(sum, codes);
        }
    }
    out->start = _mm256_sub_epi16(vi_set(0), _mm256_maddubs_epi16(_mm256_set1_epi8(-128), sum));

    uint64_t bytes = 0;
    EACH (i, VL)
        bytes |= (uint64_t)rows[i].scale[0] << 8 * i;
    const vi scales = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
    const vi huge = _mm256_cmpgt_epi32(scales, vi_set(HUGE_SCALE - 1));
    const vi zeros = _mm256_cmpeq_epi32((any & vi_set(0x77777777)) | scales, vi_set(0));
    const vf scale = vi_float(vi_max(vi_shl(scales, 23), vi_set(1U << 22))); /* 2^-127 for byte 0 */
    out->factor = vi_float(_mm256_andnot_si256(zeros, vf_bits(scale)) | huge) * 0.5F;
    return _mm256_andnot_si256(_mm256_cmpeq_epi32(scales, vi_set(SD_SCALE_NAN)), huge);
}

/* Rows past the patch repeat its last one. */
SD_INLINE bool right_as(softdot_dtype dtype, const sd_patch *given, panel_block *out) {
    const sd_matrix m = *given->matrix;
    sd_patch w = *given;
    w.matrix = &m;
    vi huge = vi_set(0);
    for (int64_t r = 0; r < w.rows; r += VL) {
        panel_block *to = out + r / (2 * VL) * 2 * BLOCKS + r / VL % 2;
        const char *data[VL];
        const uint8_t *scales[VL];
        EACH (i, VL) {
            const int64_t row = w.row + sd_min(r + i, w.rows - 1);
            data[i] = block_at(dtype, &m, row, w.k), scales[i] = scale_at(dtype, &m, row, w.k);
            prefetch_bytes(data[i] + ROWS_AHEAD * m.row_stride,
                           BLOCKS * block_bytes_of(dtype) + SD_CACHE_LINE - 1);
            sd_prefetch(scale_at(dtype, &m, row + ROWS_AHEAD, w.k));
        }
        scaled_block rows[VL];
        int64_t b = 0;
        for (; b < w.depth / BLOCK; b++) {
            EACH (i, VL)
                rows[i] = with_scales(dtype, data[i] + b * block_bytes_of(dtype),
                                      scales[i] + (dtype == SOFTDOT_E2M1 ? b : 0), 0);
            huge |= pack_block(dtype == SOFTDOT_E2M1_GGUF, rows, to + 2 * b);
        }
        if (b * BLOCK < w.depth) {
            float spare[VL][BLOCK];
            for (int64_t i = 0; i < VL; i++)
                rows[i] = block_of(dtype, &w, sd_min(r + i, w.rows - 1), b * BLOCK, spare[i]);
            huge |= pack_block(dtype == SOFTDOT_E2M1_GGUF, rows, to + 2 * b);
        }
    }
    return _mm256_testz_si256(huge, huge);
}

static bool pack_right(const sd_patch *w, void *panels) {
    return w->matrix->type == SOFTDOT_E2M1 ? right_as(SOFTDOT_E2M1, w, panels)
                                           : right_as(SOFTDOT_E2M1_GGUF, w, panels);
}

/* ---- The register tile ---- */

/* `width` counts vectors. */
SD_INLINE void multiply_block(int width, const strip_row *a, int64_t b, const panel_block *right,
                              float *c, int64_t c_pitch, bool add) {
    vi sum[ROWS][2];
    EACH (i, ROWS)
        EACH (j, width)
            sum[i][j] = right[j].start;
    EACH (step, STEPS)
        EACH (i, ROWS) {
            uint32_t four;
            memcpy(&four, a[i].codes[b] + 4 * step, sizeof four);
            EACH (j, width) {
                sum[i][j] = _mm256_add_epi16(
                    sum[i][j], _mm256_maddubs_epi16(vi_set(four), right[j].codes[step]));
                /* Without this the compiler reorders the additions, and runs out of registers. */
                __asm__("" : "+x"(sum[i][j]));
            }
        }
    EACH (i, ROWS)
        EACH (j, width) {
            const vf exact = _mm256_cvtepi32_ps(_mm256_madd_epi16(sum[i][j], _mm256_set1_epi16(1)));
            float *to = c + i * c_pitch + j * VL;
            vf_store(
                to, vf_fma(exact, right[j].factor * a[i].factor[b], add ? vf_load(to) : vf_set(0)));
        }
}

SD_INLINE void tile_of(int width, const strip_row *a, const panel_block *panel, int64_t depth,
                       float *c, int64_t c_pitch, bool add) {
    EACH (i, ROWS)
        sd_prefetch(c + i * c_pitch + 2 * VL);
    for (int64_t b = 0; b * BLOCK < depth; b++)
        multiply_block(width, a, b, panel + 2 * b, c, c_pitch, add || b > 0);
}

static void multiply(const void *strip, const void *panel, int64_t depth, float *c, int64_t c_pitch,
                     bool add, bool half) {
    if (half)
        tile_of(1, strip, panel, depth, c, c_pitch, add);
    else
        tile_of(2, strip, panel, depth, c, c_pitch, add);
}

void sd_install_integers_avx2(sd_cpu_kernels *kernels) {
    kernels->integers = (sd_microkernel){.rows = ROWS,
                                         .columns = 2 * VL,
                                         .row_bytes = sizeof(strip_row),
                                         .column_bytes = BLOCKS * sizeof(panel_block) / VL,
                                         .pack_left = pack_left,
                                         .pack_right = pack_right,
                                         .multiply = multiply};
}
