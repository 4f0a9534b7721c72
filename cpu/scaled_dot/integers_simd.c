/* The microkernel for MXINT8, MXFP4 and E2M3, whose elements are small integers under a scale.
 *
 * The sum over a block is then an exact integer, which the two scales multiply. Where the left
 * operand's codes carry DOT_OFFSET, each sum starts from the negative of what that adds. AVX2's
 * 16-bit sums take half a block each, so its right operand must be MXFP4: they then end within
 * 16 * 128 * 12 of zero. */
#include "cpu/scaled_dot/decode_simd.h"
#include "cpu/scaled_dot/register_tile_simd.h"
#include "cpu/simd/bytes.h"

#define ROWS (DOT_ROWS * 2 / 3)
#define STEPS (BLOCK / 4) /* each takes four elements of a row */
#define BLOCKS (SD_DOT_DEPTH / BLOCK)
#define ROWS_AHEAD 32
#define EVERY_BYTE 0x01010101U

#define NIBBLE_TYPES (SD_TYPE(SOFTDOT_E2M1) | SD_TYPE(SOFTDOT_E2M1_GGUF))
#define INTEGER_TYPES                                                                              \
    (NIBBLE_TYPES | SD_TYPE(SOFTDOT_E2M1_UNPACKED) | SD_TYPE(SOFTDOT_INT8) |                       \
     SD_TYPE(SOFTDOT_E2M3) | SD_TYPE(SOFTDOT_E2M3_UNPACKED))

/* From this scale on, the product of two scales and a sum could overflow. */
#define HUGE_SCALE (SD_SCALE_ONE + 56)

/* A factor is a block's scale times the value of the integer 1. */
typedef struct strip_row {
    uint8_t codes[SD_DOT_DEPTH];
    float factor[BLOCKS];
} strip_row;

/* Of VL rows of the right operand. A panel is BLOCKS pairs of these. */
typedef struct panel_block {
    vi codes[STEPS], start;
    vf factor;
} panel_block;

/* ---- Packing ---- */

SD_INLINE float value_of_one(softdot_dtype dtype) {
    const softdot_dtype element = sd_element_type(dtype);
    return element == SOFTDOT_INT8 ? 1.0F / 64 : element == SOFTDOT_E2M3 ? 0.125F : 0.5F;
}

SD_INLINE const char *block_of(softdot_dtype dtype, const sd_patch *w, int64_t r, int64_t k,
                               float *spare) {
    return k + BLOCK > w->depth
               ? gather_block(dtype, w->matrix, w->row + r, w->k + k, w->depth - k, spare)
               : block_at(dtype, w->matrix, w->row + r, w->k + k);
}

/* Where a row's scale bytes start, and how far apart they are. */
SD_INLINE const uint8_t *scales_of(const sd_patch *w, int64_t r, int64_t *step) {
    const bool gguf = w->matrix->type == SOFTDOT_E2M1_GGUF;
    *step = gguf ? block_bytes_of(SOFTDOT_E2M1_GGUF) : scale_step(w->matrix);
    return gguf ? (const uint8_t *)block_at(SOFTDOT_E2M1_GGUF, w->matrix, w->row + r, w->k)
                : scale_at(SOFTDOT_E2M1, w->matrix, w->row + r, w->k);
}

SD_INLINE void integers_as(softdot_dtype dtype, const sd_patch *w, int64_t r, uint8_t *to) {
    for (int64_t k = 0; k < w->depth; k += BLOCK) {
        float spare[BLOCK];
        const char *block = block_of(dtype, w, r, k, spare);
        if (dtype == SOFTDOT_INT8) {
            memcpy(to + k, block, BLOCK);
            continue;
        }
        vi lanes[BLOCK_VECTORS];
        EACH (j, BLOCK_VECTORS) /* the sum's last place is the integer 1 */
            lanes[j] = vf_bits(
                vf_add(decode_along_k(dtype, block, j), vf_set(0x1.8p23F * value_of_one(dtype))));
        vi_store_block_bytes(to + k, lanes);
    }
}

/* A row as SD_DOT_DEPTH signed bytes: where they lie, or else in `spare`. */
static const uint8_t *integers_of(const sd_patch *w, int64_t r, uint8_t *spare) {
    const sd_matrix *m = w->matrix;
    if (m->type == SOFTDOT_INT8 && w->depth == SD_DOT_DEPTH) {
        const char *row = block_at(SOFTDOT_INT8, m, w->row + r, w->k);
        prefetch_bytes(row + ROWS_AHEAD * m->row_stride, SD_DOT_DEPTH);
        return (const uint8_t *)row;
    }
    if (m->type == SOFTDOT_INT8)
        integers_as(SOFTDOT_INT8, w, r, spare);
    else if (m->type == SOFTDOT_E2M3)
        integers_as(SOFTDOT_E2M3, w, r, spare);
    else if (m->type == SOFTDOT_E2M3_UNPACKED)
        integers_as(SOFTDOT_E2M3_UNPACKED, w, r, spare);
    else if (m->type == SOFTDOT_E2M1)
        integers_as(SOFTDOT_E2M1, w, r, spare);
    else if (m->type == SOFTDOT_E2M1_UNPACKED)
        integers_as(SOFTDOT_E2M1_UNPACKED, w, r, spare);
    else
        integers_as(SOFTDOT_E2M1_GGUF, w, r, spare);
    return spare;
}

static bool pack_left(const sd_patch *w, softdot_dtype right_type, void *strips) {
    /* Plain MXFP4 on the right gives the even elements of each eight, and then the odd ones. */
    static const uint8_t orders[2][16] = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
                                          {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15}};
    static const uint8_t zeros[BLOCK];
    const vi order = vi_repeat_quarter(orders[right_type == SOFTDOT_E2M1]);
    const float one = value_of_one(w->matrix->type);
    strip_row *out = strips;
    bool in_range = true;
    uint8_t spare[SD_DOT_DEPTH] = {0};
    for (int64_t r = 0; r < w->rows; r++) {
        int64_t step;
        const uint8_t *codes = integers_of(w, r, spare), *scales = scales_of(w, r, &step);
        for (int64_t b = 0; b * BLOCK < w->depth; b++) {
            /* A block of zeros has the smallest scale, and a subnormal factor is slow. */
            const uint8_t scale = scales[b * step];
            out[r].factor[b] = scale >= HUGE_SCALE ? NAN
                               : scale == 0 && memcmp(codes + b * BLOCK, zeros, BLOCK) == 0
                                   ? 0
                                   : one * sd_by_scale.value[scale];
            in_range &= scale < HUGE_SCALE || scale == SD_SCALE_NAN;
        }
        for (int64_t k = 0; k < sd_round_up(w->depth, BLOCK); k += VECTOR_BYTES)
            vi_store(out[r].codes + k,
                     vi_look_up(vi_load(codes + k), order) ^ vi_set(DOT_OFFSET * EVERY_BYTE));
    }
    for (int64_t r = w->rows; r % ROWS; r++)
        memset(out[r].factor, 0, sizeof out[r].factor);
    return in_range;
}

typedef int32_t lanes __attribute__((vector_size(VECTOR_BYTES))); /* comparing gives 0 or -1 */

/* A block of VL rows, from `at` in each. `dtype` is a type of nibbles, or else INT8 for any bytes.
 * Returns the lanes whose scale is huge. */
SD_INLINE lanes pack_block(softdot_dtype dtype, const char *const *rows, int64_t at,
                           const uint8_t *scale_bytes, float one, panel_block *out) {
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const bool gguf = dtype == SOFTDOT_E2M1_GGUF;
    vi codes[STEPS], words[4];
    load_words(rows, at + gguf, dtype == SOFTDOT_INT8 ? codes : words);
    if (dtype == SOFTDOT_INT8)
        load_words(rows, at + 16, codes + 4);
    else
        EACH (j, 4)
            EACH (high, 2)
                codes[gguf ? 4 * high + j : 2 * j + high] =
                    vi_look_up(vi_repeat_quarter(doubled),
                               vi_shr(words[j], 4 * (int)high) & vi_set(15 * EVERY_BYTE));
    vi added = vi_set(0), any = vi_set(0);
    EACH (step, STEPS) {
        out->codes[step] = codes[step];
        any |= codes[step];
        if (DOT_OFFSET)
            added = vi_dot(added, vi_set(DOT_OFFSET * EVERY_BYTE), codes[step]);
    }
    out->start = vi_dot_negate(added);

    const vi scales = vi_load_bytes(scale_bytes);
    const lanes huge = (lanes)scales >= HUGE_SCALE, zeros = (lanes)(any | scales) == 0;
    const vi scale = vi_max(vi_shl(scales, 23), vi_set(1U << 22)); /* 2^-127 for byte 0 */
    out->factor = vf_mul((vf)(((lanes)scale & ~zeros) | huge), vf_set(one));
    return huge & ((lanes)scales != SD_SCALE_NAN);
}

/* Rows past the patch repeat its last one. */
SD_INLINE bool right_as(softdot_dtype dtype, const sd_patch *given, panel_block *out) {
    const sd_matrix m = *given->matrix;
    sd_patch w = *given;
    w.matrix = &m;
    const int64_t blocks = SOFTDOT_MX_SCALES(w.depth),
                  whole = dtype == SOFTDOT_INT8 ? blocks : w.depth / BLOCK;
    const float one = value_of_one(m.type);
    lanes huge = {0};
    for (int64_t r = 0; r < w.rows; r += VL) {
        panel_block *to = out + r / (2 * VL) * 2 * BLOCKS + r / VL % 2;
        float spare[VL][SD_DOT_DEPTH / sizeof(float)];
        const char *rows[VL];
        uint8_t scales[BLOCKS][VL];
        for (int64_t i = 0, step; i < VL; i++) {
            const int64_t row = sd_min(r + i, w.rows - 1);
            const uint8_t *from = scales_of(&w, row, &step);
            EACH (b, BLOCKS)
                scales[b][i] = b < blocks ? from[b * step] : 0;
            sd_prefetch(scales_of(&w, row + ROWS_AHEAD, &step));
            if (dtype == SOFTDOT_INT8) {
                rows[i] = (const char *)integers_of(&w, row, (uint8_t *)spare[i]);
                continue;
            }
            rows[i] = block_at(dtype, &m, w.row + row, w.k);
            prefetch_bytes(rows[i] + ROWS_AHEAD * m.row_stride,
                           BLOCKS * block_bytes_of(dtype) + SD_CACHE_LINE - 1);
        }
        for (int64_t b = 0; b < whole; b++)
            huge |= pack_block(dtype, rows, b * block_bytes_of(dtype), scales[b], one, to + 2 * b);
        if (whole < blocks) {
            for (int64_t i = 0; i < VL; i++)
                rows[i] = block_of(dtype, &w, sd_min(r + i, w.rows - 1), whole * BLOCK, spare[i]);
            huge |= pack_block(dtype, rows, 0, scales[whole], one, to + 2 * whole);
        }
    }
    int32_t any = 0;
    EACH (i, VL)
        any |= huge[i];
    return !any;
}

static bool pack_right(const sd_patch *w, void *panels) {
#ifdef SD_HAVE_WIDE_DOT_SUMS
    if (!sd_is_among(w->matrix->type, NIBBLE_TYPES))
        return right_as(SOFTDOT_INT8, w, panels);
#endif
    return w->matrix->type == SOFTDOT_E2M1 ? right_as(SOFTDOT_E2M1, w, panels)
                                           : right_as(SOFTDOT_E2M1_GGUF, w, panels);
}

/* ---- The register tile ---- */

SD_INLINE void multiply_block(int64_t rows, int64_t width, const strip_row *a, int64_t b,
                              const panel_block *right, float *c, int64_t c_pitch, bool add) {
    vi sum[ROWS][2];
    EACH (i, rows)
        EACH (j, width)
            sum[i][j] = right[j].start;
    EACH (step, STEPS)
        EACH (i, rows) {
            uint32_t four;
            memcpy(&four, a[i].codes + b * BLOCK + 4 * step, sizeof four);
            EACH (j, width)
                sum[i][j] = vi_dot(sum[i][j], vi_set(four), right[j].codes[step]);
        }
    EACH (i, rows)
        EACH (j, width) {
            float *to = c + i * c_pitch + j * VL;
            vf_store(to, vf_fma(vi_dot_value(sum[i][j]),
                                vf_mul(right[j].factor, vf_set(a[i].factor[b])),
                                add ? vf_load(to) : vf_set(0)));
        }
}

SD_INLINE void tile_of(int64_t rows, int64_t width, const sd_register_tile *given) {
    const sd_register_tile t = *given;
    const panel_block *panel = t.panel;
    EACH (i, rows)
        sd_prefetch(t.sums + i * t.pitch + 2 * VL);
    for (int64_t b = 0; b * BLOCK < t.depth; b++)
        multiply_block(rows, width, t.strip, b, panel + 2 * b, t.sums, t.pitch, t.add || b > 0);
}

static void multiply(const sd_register_tile *t) {
    if (t->rows <= ROWS / 2)
        WITH_WIDTH(ROWS / 2, tile_of, t);
    else
        WITH_WIDTH(ROWS, tile_of, t);
}

void SD_AT_LEVEL(sd_install_integers)(sd_cpu_kernels *kernels) {
    kernels->integers = (sd_microkernel){.name = "dot_integers",
                                         .left_types = INTEGER_TYPES,
#ifdef SD_HAVE_WIDE_DOT_SUMS
                                         .right_types = INTEGER_TYPES,
#else
                                         .right_types = NIBBLE_TYPES,
#endif
                                         .contiguous = true,
                                         .fewest_rows = 5,
                                         .rows = ROWS,
                                         .columns = 2 * VL,
                                         .depth = SD_DOT_DEPTH,
                                         .row_bytes = sizeof(strip_row),
                                         .column_bytes = BLOCKS * sizeof(panel_block) / VL,
                                         .pack_left = pack_left,
                                         .pack_right = pack_right,
                                         .multiply = multiply};
}
