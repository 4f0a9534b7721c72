/* Packing, which is where every format and layout becomes plain floats. It reads in the direction
 * in which memory is contiguous, and transposes if the other direction is wanted. */
#include "cpu/scaled_dot/pack_simd.h"

#include "cpu/scaled_dot/decode_simd.h"
#include "cpu/scaled_dot/register_tile_simd.h"

#define PANEL_WIDTH (2 * VL)
#define ROWS_AHEAD 16
#define GATHERED INT64_C(16) /* rows */

SD_INLINE void decode_fully(softdot_dtype dtype, scaled_block block, float tensor_scale, vf *v) {
    decode_block(dtype, block, false, v);
    EACH (j, BLOCK_VECTORS)
        v[j] = dtype == SOFTDOT_NVFP4 ? vf_mul(v[j], vf_set(tensor_scale)) : v[j];
}

SD_INLINE float tensor_scale_at(softdot_dtype dtype, const sd_patch *w, int64_t r) {
    return dtype == SOFTDOT_NVFP4 && w->matrix->tensor_scale_stride
               ? sd_tensor_scale_of(w->matrix, w->row + r)
               : w->tensor_scale;
}

/* Every row's block at `k`, which is strided or short, and has at most `width` elements. Several
 * are gathered before any is decoded, because a load would wait for stores just before it. */
SD_INLINE void gathered_as(softdot_dtype dtype, int64_t width, sd_patch w, int64_t k, float *out,
                           int64_t pitch) {
    const sd_matrix m = *w.matrix;
    w.matrix = &m;
    const int64_t count = sd_min(BLOCK, w.depth - k), step = count > BLOCK / 2 ? scale_step(&m) : 0;
    const int64_t scale_pitch = m.scales ? m.scale_row_stride : 0;
    /* Clears the padding, which may hold stray bits, or NaN from an infinite scale. */
    uint32_t kept[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        kept[i] = i < (int)count ? ~0U : 0;
    const char *from = block_at(dtype, &m, w.row, w.k + k);
    const uint8_t *scale = scale_at(dtype, &m, w.row, w.k + k);
    for (int64_t first = 0; first < w.rows; first += GATHERED) {
        const int64_t rows = sd_min(GATHERED, w.rows - first);
        _Alignas(SD_CACHE_LINE) float spare[GATHERED][BLOCK];
        if (m.unit_stride == sd_unit_bytes(dtype))
            for (int64_t r = 0; r < rows; r++, from += m.row_stride)
                gather_units(dtype, width, from, sd_unit_bytes(dtype), count, spare[r]);
        else
            for (int64_t r = 0; r < rows; r++, from += m.row_stride)
                gather_units(dtype, width, from, m.unit_stride, count, spare[r]);
        for (int64_t r = 0; r < rows; r++, scale += scale_pitch, out += pitch) {
            vf v[BLOCK_VECTORS];
            decode_fully(dtype, with_scales(dtype, (const char *)spare[r], scale, step),
                         tensor_scale_at(dtype, &w, first + r), v);
            EACH (j, BLOCK_VECTORS) {
                const vi mask = vf_bits(load_at(SOFTDOT_F32, kept, j * VL));
                vf_store(out + j * VL,
                         j * VL < width ? vi_float(vi_and(vf_bits(v[j]), mask)) : vf_set(0));
            }
        }
    }
}

SD_INLINE void rest_as(softdot_dtype dtype, const sd_patch *w, int64_t k, float *out,
                       int64_t pitch) {
    for (; k < w->depth; k += BLOCK)
        w->depth - k <= BLOCK / 2 ? gathered_as(dtype, BLOCK / 2, *w, k, out + k, pitch)
                                  : gathered_as(dtype, BLOCK, *w, k, out + k, pitch);
}

/* Every row's first `depth` elements, which are whole, contiguous blocks. */
SD_INLINE void in_place_as(softdot_dtype dtype, const sd_patch *given, int64_t depth, float *out,
                           int64_t pitch) {
    const sd_patch w = *given;
    const sd_matrix m = *w.matrix;
    const int64_t block_bytes = block_bytes_of(dtype), step = scale_step(&m);
    for (int64_t r = 0; r < w.rows; r++) {
        const char *block = block_at(dtype, &m, w.row + r, w.k);
        const uint8_t *scale = scale_at(dtype, &m, w.row + r, w.k);
        const float tensor_scale = tensor_scale_at(dtype, &w, r);
        if (w.rows > 1 && w.depth <= SD_DOT_DEPTH) {
            prefetch_bytes(block + ROWS_AHEAD * m.row_stride,
                           depth / BLOCK * block_bytes + SD_CACHE_LINE - 1);
            sd_prefetch(scale_at(dtype, &m, w.row + r + ROWS_AHEAD, w.k));
        }
        for (int64_t k = 0; k < depth;
             k += BLOCK, block += block_bytes, scale += sd_scale_count(dtype, BLOCK) * step) {
            vf v[BLOCK_VECTORS];
            decode_fully(dtype, with_scales(dtype, block, scale, step), tensor_scale, v);
            EACH (j, BLOCK_VECTORS)
                vf_store(out + r * pitch + k + j * VL, v[j]);
        }
    }
}

#define WITH_ALONG_TYPE(dtype, function, ...)                                                      \
    ((dtype) == SOFTDOT_FP8       ? function(SOFTDOT_FP8, __VA_ARGS__)                             \
     : sd_is_other_storage(dtype) ? SD_WITH_STORAGE_TYPE(dtype, function, __VA_ARGS__)             \
                                  : SD_WITH_OPERAND_TYPE(dtype, function, __VA_ARGS__))

__attribute__((noinline)) static void read_rest(const sd_patch *w, int64_t k, float *out,
                                                int64_t pitch) {
    WITH_ALONG_TYPE(w->matrix->type, rest_as, w, k, out, pitch);
}

/* To out[row * pitch + k], up to the end of the last block. */
static void read_along_k(sd_patch w, float *out, int64_t pitch) {
    const softdot_dtype dtype = w.matrix->type;
    const int64_t in_place =
        w.matrix->unit_stride == sd_unit_bytes(dtype) ? w.depth / BLOCK * BLOCK : 0;
    if (in_place > 0)
        WITH_ALONG_TYPE(dtype, in_place_as, &w, in_place, out, pitch);
    if (in_place < w.depth)
        read_rest(&w, in_place, out, pitch);
}

/* The block at `k` of VL adjacent rows from `r` on, to out[k * pitch + row], in fours along K. */
SD_INLINE void across_rows_as(softdot_dtype dtype, bool whole, const sd_patch *w, int64_t r,
                              int64_t k, float *out, int64_t pitch) {
    float spare[BLOCK * VL];
    const across_block in = open_across(dtype, whole, w, r, k, spare);
    const char *block = in.data;
    vf tensor_scales = vf_set(w->tensor_scale);
    for (int64_t i = 0; dtype == SOFTDOT_NVFP4 && w->matrix->tensor_scale_stride && i < VL; i++)
        tensor_scales[i] = tensor_scale_at(dtype, w, sd_min(r + i, w->rows - 1));
    for (int64_t first = 0; first < in.count; first += 4, block += sd_units(dtype, 4) * in.stride)
        EACH (i, 4) {
            const vf v = vf_mul(decode_across_rows(dtype, block, in.stride, i),
                                scale_across(dtype, &in, first));
            vf_store(out + (first + i) * pitch,
                     dtype == SOFTDOT_NVFP4 ? vf_mul(v, tensor_scales) : v);
        }
    /* An infinite tensor scale turns the padding into NaN. */
    for (int64_t i = w->depth - k; dtype == SOFTDOT_NVFP4 && i < in.count; i++)
        vf_store(out + i * pitch, vf_set(0));
}

#define WITH_ACROSS_TYPE(dtype, function, ...)                                                     \
    ((dtype) == SOFTDOT_NVFP4 ? function(SOFTDOT_NVFP4, __VA_ARGS__)                               \
                              : SD_WITH_OPERAND_TYPE(dtype, function, __VA_ARGS__))

__attribute__((noinline)) static void read_across_edge(const sd_patch *w, int64_t r, int64_t k,
                                                       float *out, int64_t pitch) {
    WITH_ACROSS_TYPE(w->matrix->type, across_rows_as, false, w, r, k, out, pitch);
}

void read_across_rows(const sd_patch *w, int64_t r, int64_t k, float *out, int64_t pitch) {
    if (is_whole_across(w, r, k))
        WITH_ACROSS_TYPE(w->matrix->type, across_rows_as, true, w, r, k, out, pitch);
    else
        read_across_edge(w, r, k, out, pitch);
}

void read_rows(const sd_patch *w, float *out, int64_t pitch) {
    if (!reads_across(w)) {
        read_along_k(*w, out, pitch);
        return;
    }
    for (int64_t k = 0; k < w->depth; k += BLOCK)
        for (int64_t r = 0; r < w->rows; r += VL) {
            _Alignas(SD_CACHE_LINE) float turned[BLOCK * VL];
            read_across_rows(w, r, k, turned, VL);
            for (int64_t i = sd_round_up(w->depth - k, 4); i < BLOCK; i++)
                vf_store(turned + i * VL, vf_set(0));
            for (int64_t j = 0; j < BLOCK_VECTORS; j++) {
                vf v[VL];
                EACH (i, VL)
                    v[i] = vf_load(turned + (j * VL + i) * VL);
                if (k + j * VL < w->depth)
                    vf_transpose(v);
                EACH (i, VL) {
                    if (r + i < w->rows)
                        vf_store(out + (r + i) * pitch + k + j * VL, v[i]);
                }
            }
        }
}

static float *in_panels(float *panels, int64_t row, int64_t k) {
    return panels + (row / PANEL_WIDTH * SD_DOT_DEPTH + k) * PANEL_WIDTH + row % PANEL_WIDTH;
}

static bool pack_left(const sd_patch *w, softdot_dtype right_type, void *strips) {
    (void)right_type;
    float *out = strips;
    read_rows(w, out, SD_DOT_PITCH);
    /* The spare rows' sums are never used, but subnormals left there would be slow. */
    for (int64_t r = w->rows; r % ROW_STEP; r++)
        for (int64_t k = 0; k < w->depth; k += VL)
            vf_store(out + r * SD_DOT_PITCH + k, vf_set(0));
    return true;
}

/* Up to VL decoded rows, to their columns of a panel. */
SD_INLINE void turn_rows(float *from, int64_t pitch, int64_t rows, int64_t depth, float *to) {
    for (int64_t i = rows; i < VL; i++)
        for (int64_t k = 0; k < depth; k += VL)
            vf_store(from + i * pitch + k, vf_set(0));
    int64_t k = 0;
    for (; k + VL / 2 < depth; k += VL)
        transpose(from + k, pitch, to + k * PANEL_WIDTH, PANEL_WIDTH);
    if (k < depth)
        transpose_first(VL / 2, from + k, pitch, to + k * PANEL_WIDTH, PANEL_WIDTH);
}

/* Decodes as many rows at a time as fit the buffer at `pitch`, which is a constant. */
SD_INLINE void pack_along(int64_t pitch, const sd_patch *w, float *out) {
    _Alignas(SD_CACHE_LINE) float decoded[VL * SD_DOT_PITCH];
    const int64_t most = SD_DOT_PITCH / pitch * VL;
    for (int64_t first = 0; first < w->rows; first += most) {
        const int64_t rows = sd_min(most, w->rows - first);
        read_along_k(sd_subpatch(w, first, rows, 0, w->depth), decoded, pitch);
        for (int64_t r = 0; r < rows; r += VL)
            turn_rows(decoded + r * pitch, pitch, rows - r, w->depth, in_panels(out, first + r, 0));
    }
}

/* To panels of [SD_DOT_DEPTH][PANEL_WIDTH], in whole vectors of rows. The sums of rows past the
 * patch are never used. */
static bool pack_right(const sd_patch *w, void *out) {
    if (reads_across(w))
        for (int64_t k = 0; k < w->depth; k += BLOCK)
            for (int64_t r = 0; r < w->rows; r += VL)
                read_across_rows(w, r, k, in_panels(out, r, k), PANEL_WIDTH);
    else if (w->depth <= 2 * BLOCK) /* a few such rows would not repay starting to decode */
        pack_along(2 * BLOCK, w, out);
    else
        pack_along(SD_DOT_PITCH, w, out);
    return true;
}

void SD_AT_LEVEL(sd_install_pack)(sd_cpu_kernels *kernels) {
    kernels->decode_rows = read_rows;
    kernels->floats.depth = SD_DOT_DEPTH;
    kernels->floats.row_bytes = SD_DOT_PITCH * sizeof(float);
    kernels->floats.column_bytes = SD_DOT_DEPTH * sizeof(float);
    kernels->floats.pack_left = pack_left;
    kernels->floats.pack_right = pack_right;
}
