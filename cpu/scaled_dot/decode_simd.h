/* Operands to vectors of floats, in either direction through memory. */
#ifndef SOFTDOT_CPU_SCALED_DOT_DECODE_SIMD_H
#define SOFTDOT_CPU_SCALED_DOT_DECODE_SIMD_H

#include "cpu/scaled_dot/tables.h"
#include "cpu/simd/vector.h"

#define BLOCK ((int64_t)SOFTDOT_MX_BLOCK) /* here also two of NVFP4's blocks */
#define BLOCK_VECTORS (BLOCK / VL)

/* The 4- or 6-bit codes in the low bits of each lane; sd_decode_magnitude explains the method. */
SD_INLINE vf decode_codes(softdot_dtype dtype, vi codes) {
    if (dtype == SOFTDOT_E2M1)
        return vf_decode_e2m1(codes);
#ifdef SD_HAVE_DECODE_SIX_BITS
    return vf_decode_six_bits(dtype, codes);
#else
    const sd_format f = sd_mx_format(dtype);
    const vi magnitude = vi_and(codes, vi_set((1U << (f.bits - 1)) - 1));
    const vf normal = vi_float(
        vi_add(vi_shl(magnitude, 23 - f.mantissa), vi_set((uint32_t)(127 - f.bias) << 23)));
    const vf subnormal =
        vf_fms(normal, vf_set(2), vf_set(sd_float((uint32_t)(128 - f.bias) << 23)));
    const vi sign = vi_and(vi_shl(codes, 32 - f.bits), vi_set(SD_F32_SIGN));
    return vi_float(vi_or(vf_bits(vf_min(subnormal, normal)), sign));
#endif
}

/* Vector `j` of a contiguous block, before its scale. */
SD_INLINE vf decode_along_k(softdot_dtype dtype, const char *block, int64_t j) {
    if (dtype == SOFTDOT_E2M1_GGUF)
        return vf_decode_e2m1(vi_shr(vi_load_bytes((const uint8_t *)block + 1 + j * VL % 16),
                                     (int)(j * VL / 16 * 4)));
    const int bits = sd_dtype_bits(dtype);
    const uint8_t *from = (const uint8_t *)block + j * VL * bits / 8;
    if (bits > 8)
        return vf_load_as(dtype, from);
    if (bits == 8 && !sd_is_unpacked(dtype))
        return vf_decode_bytes(sd_element_type(dtype), from);
    return decode_codes(sd_element_type(dtype),
                        bits == 8 ? vi_load_bytes(from) : vi_load_packed(bits, from));
}

SD_INLINE int64_t block_bytes_of(softdot_dtype dtype) {
    return sd_units(dtype, BLOCK) * sd_unit_bytes(dtype);
}

/* A contiguous block, and the scale bytes of its halves. */
typedef struct scaled_block {
    const char *data;
    uint8_t scale[2];
    float factor; /* of FP8, in place of those */
} scaled_block;

/* `scale` is the block's first, and its second is `step` from there. */
SD_INLINE scaled_block with_scales(softdot_dtype dtype, const char *block, const uint8_t *scale,
                                   int64_t step) {
    if (dtype == SOFTDOT_FP8)
        return (scaled_block){block, .factor = *(const float *)scale};
    const uint8_t first = dtype == SOFTDOT_E2M1_GGUF ? (uint8_t)*block : *scale;
    return (scaled_block){block, {first, dtype == SOFTDOT_NVFP4 ? scale[step] : first}, 0};
}

/* A contiguous block, times its E8M0 scale. With `scrambled`, a level that has SD_E2M1_SCRAMBLE
 * gives 4-bit elements in that order. */
SD_INLINE void decode_mx(softdot_dtype dtype, const char *block, uint8_t scale, bool scrambled,
                         vf *out) {
    (void)scrambled;
#ifdef SD_HAVE_DECODE_E2M1_BLOCK
    if (sd_dtype_bits(dtype) == 4) {
        const bool gguf = dtype == SOFTDOT_E2M1_GGUF;
#ifdef SD_E2M1_SCRAMBLE
        if (scrambled) {
            vf_decode_e2m1_scrambled(block + gguf, scale, out);
            return;
        }
#endif
        vf_decode_e2m1_block(block + gguf, gguf, scale, out);
        return;
    }
#endif
    EACH (j, BLOCK_VECTORS)
        out[j] = vf_mul(decode_along_k(dtype, block, j), vf_set(sd_by_scale.value[scale]));
}

/* The same for NVFP4, before its scales. */
SD_INLINE void decode_nvfp4(const char *block, bool scrambled, vf *out) {
#ifdef SD_HAVE_DECODE_E2M1_BLOCK
    decode_mx(SOFTDOT_E2M1, block, SD_SCALE_ONE, scrambled, out);
#else
    (void)scrambled;
    EACH (j, BLOCK_VECTORS)
        out[j] = decode_along_k(SOFTDOT_E2M1, block, j);
#endif
}

/* Any of them, times the block's scales. That is exact but for FP8. */
SD_INLINE void decode_block(softdot_dtype dtype, scaled_block block, bool scrambled, vf *out) {
    if (dtype == SOFTDOT_FP8) {
        EACH (j, BLOCK_VECTORS)
            out[j] = vf_mul(decode_along_k(dtype, block.data, j), vf_set(block.factor));
        return;
    }
    if (dtype != SOFTDOT_NVFP4) {
        decode_mx(dtype, block.data, block.scale[0], scrambled, out);
        return;
    }
    decode_nvfp4(block.data, scrambled, out);
    EACH (j, BLOCK_VECTORS)
        out[j] = vf_mul(out[j], vf_set(sd_by_scale.nvfp4[block.scale[j / (BLOCK_VECTORS / 2)]]));
}

/* Element `k` of VL rows that are neighbours in memory, before their scales. */
SD_INLINE vf decode_across_rows(softdot_dtype dtype, const char *block, int64_t unit_stride,
                                int64_t k) {
    const int bits = sd_dtype_bits(dtype);
    if (bits >= 8)
        return decode_along_k(dtype, block + k * unit_stride, 0);
    const uint8_t *from = (const uint8_t *)block + k * bits / 8 * unit_stride;
    const int shift = (int)(k * bits % 8);
    vi codes = vi_load_bytes(from);
    if (shift + bits > 8)
        codes = vi_or(codes, vi_shl(vi_load_bytes(from + unit_stride), 8));
    return decode_codes(sd_element_type(dtype), vi_shr(codes, shift));
}

/* The block of `row` that starts at `k`. */
SD_INLINE const char *block_at(softdot_dtype dtype, const sd_matrix *m, int64_t row, int64_t k) {
    return m->data + row * m->row_stride + k / BLOCK * sd_units(dtype, BLOCK) * m->unit_stride;
}

/* Its first scale. A matrix without scales has one that all blocks share. */
SD_INLINE const uint8_t *scale_at(softdot_dtype dtype, const sd_matrix *m, int64_t row, int64_t k) {
    static const uint8_t one = SD_SCALE_ONE;
    return m->scales
               ? m->scales + row * m->scale_row_stride + k / sd_block_size(dtype) * m->scale_stride
               : &one;
}

SD_INLINE int64_t scale_step(const sd_matrix *m) {
    return m->scales ? m->scale_stride : 0;
}

/* The scales at `k` of up to VL rows. */
SD_INLINE vf scales_across(softdot_dtype dtype, const sd_matrix *m, int64_t row, int64_t rows,
                           int64_t k) {
    if (!m->scales)
        return vf_set(1);
    const uint8_t *first = scale_at(dtype, m, row, k);
    if (dtype != SOFTDOT_NVFP4 && m->scale_row_stride == 1 && rows == VL) {
        /* Byte 0 is 2^-127. The others gain zero, but byte 255 infinity times zero. */
        const vf powers = vi_float(vi_max(vi_shl(vi_load_bytes(first), 23), vi_set(1U << 22)));
        return vf_fma(powers, vf_set(0), powers);
    }
    const float *values = dtype == SOFTDOT_NVFP4 ? sd_by_scale.nvfp4 : sd_by_scale.value;
    vf scales = vf_set(0);
    EACH (r, VL)
        scales[r] = values[first[sd_min(r, rows - 1) * m->scale_row_stride]];
    return scales;
}

/* Fetches the block at `k` of adjacent rows from `row` on: a share for each step of `r` by VL. */
SD_INLINE void prefetch_across(softdot_dtype dtype, const sd_matrix *m, int64_t row, int64_t r,
                               int64_t k) {
    const uint64_t steps = (uint64_t)sd_max(SD_CACHE_LINE / (VL * sd_unit_bytes(dtype)), 1);
    const int64_t step = (int64_t)((uint64_t)r / VL % steps);
    const char *block = block_at(dtype, m, row + r - step * VL, k);
    for (int64_t u = step; u < sd_units(dtype, BLOCK); u += (int64_t)steps)
        sd_prefetch(block + u * m->unit_stride);
}

/* Fills `size` bytes, a constant up to 128, with `bytes` from `from` and then zeros. */
SD_INLINE void copy_padded(int64_t size, uint8_t *to, const char *from, int64_t bytes) {
#ifdef SD_HAVE_COPY_PART
    EACH (i, (size + 63) / 64)
        copy_part(sd_min(size, 64), to + 64 * i, from + 64 * i, sd_max(bytes - 64 * i, 0));
#else
    memset(to, 0, (size_t)size);
    EACH (i, 7) { /* in two moves that may overlap */
        const int64_t move = 64 >> i;
        if (move > size || bytes < move)
            continue;
        memcpy(to, from, (size_t)move);
        memcpy(to + bytes - move, from + bytes - move, (size_t)move);
        /* This keeps the compiler from merging the sizes into calls of memcpy. */
        __asm__ volatile("" ::"X"(move));
        return;
    }
#endif
}

/* A block of VL adjacent rows, as decode_across_rows reads it, and their scales. */
typedef struct across_block {
    const char *data;
    int64_t stride, count; /* along K; the count is a multiple of 4 */
    vf scale[2];           /* of its halves */
} across_block;

/* That of element `k`. */
SD_INLINE vf scale_across(softdot_dtype dtype, const across_block *in, int64_t k) {
    return dtype == SOFTDOT_NVFP4 && k >= BLOCK / 2 ? in->scale[1] : in->scale[0];
}

SD_INLINE bool is_whole_across(const sd_patch *w, int64_t r, int64_t k) {
    return r + VL <= w->rows && k + BLOCK <= w->depth;
}

/* The block at `k` of a patch's rows from `r` on. `whole` is a constant, which gives such blocks a
 * loop of their own. One at the patch's edges is gathered in `spare`, of BLOCK vectors, and padded
 * with zeros. */
SD_INLINE across_block open_across(softdot_dtype dtype, bool whole, const sd_patch *w, int64_t r,
                                   int64_t k, float *spare) {
    const sd_matrix *m = w->matrix;
    const int64_t rows = whole ? VL : sd_min(VL, w->rows - r),
                  count = whole ? BLOCK : sd_min(BLOCK, w->depth - k),
                  padded = sd_round_up(count, 4);
    const char *from = block_at(dtype, m, w->row + r, w->k + k);
    const vf scale = scales_across(dtype, m, w->row + r, rows, w->k + k);
    const vf second = dtype == SOFTDOT_NVFP4 && count > BLOCK / 2
                          ? scales_across(dtype, m, w->row + r, rows, w->k + k + BLOCK / 2)
                          : scale;
    prefetch_across(dtype, m, w->row, r, w->k + k + BLOCK);
    if (rows == VL && count == padded)
        return (across_block){from, m->unit_stride, count, {scale, second}};
    const int64_t bytes = sd_unit_bytes(dtype), units = sd_units(dtype, count), pitch = VL * bytes;
    uint8_t *to = (uint8_t *)spare;
    for (int64_t u = 0; u < units; u++)
        copy_padded(pitch, to + u * pitch, from + u * m->unit_stride, rows * bytes);
    for (int64_t u = units; u < sd_units(dtype, padded); u++)
        memset(to + u * pitch, 0, (size_t)pitch);
    const int64_t last_bits = count * sd_dtype_bits(dtype) % 8;
    for (int64_t i = 0; last_bits && i < VL; i++)
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): there is at least one unit
        to[(units - 1) * pitch + i] &= (uint8_t)((1U << last_bits) - 1);
    return (across_block){(const char *)spare, pitch, padded, {scale, second}};
}

/* Copies the units of `count` elements, `stride` apart, and pads them with zeros to those of
 * `width`, which is a constant. */
SD_INLINE void gather_units(softdot_dtype dtype, int64_t width, const char *from, int64_t stride,
                            int64_t count, void *to) {
    const int64_t bytes = sd_unit_bytes(dtype), units = sd_units(dtype, count);
    const int64_t size = sd_round_up(sd_units(dtype, width) * bytes, 16);
    if (stride == bytes) {
        copy_padded(size, to, from, units * bytes);
        return;
    }
    memset(to, 0, (size_t)size);
    for (int64_t u = 0; u < units; u++)
        memcpy((char *)to + u * bytes, from + u * stride, (size_t)bytes);
}

/* A block that is strided or has only `count` elements, gathered in `spare` and padded with zeros.
 */
SD_INLINE const char *gather_block(softdot_dtype dtype, const sd_matrix *m, int64_t row, int64_t k,
                                   int64_t count, float *spare) {
    const int64_t units = sd_units(dtype, count);
    uint8_t *to = (uint8_t *)spare;
    gather_units(dtype, BLOCK, block_at(dtype, m, row, k), m->unit_stride, count, to);
    const int64_t last_bits = count * sd_dtype_bits(dtype) % 8;
    if (last_bits)
        to[units - 1] &= (uint8_t)((1U << last_bits) - 1);
    return (const char *)to;
}

/* The same with its scales, of which a short block may lack the second. */
SD_INLINE scaled_block gather_scaled(softdot_dtype dtype, const sd_matrix *m, int64_t row,
                                     int64_t k, int64_t count, float *spare) {
    return with_scales(dtype, gather_block(dtype, m, row, k, count, spare),
                       scale_at(dtype, m, row, k), count > BLOCK / 2 ? scale_step(m) : 0);
}

#endif
