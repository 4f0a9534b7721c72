/* Quantising to MX and NVFP4. */
#include "cpu/simd/vector.h"

#define BLOCK ((int64_t)SOFTDOT_MX_BLOCK)
#define BLOCKS 16 /* that pass through each step together */
#define BATCH (BLOCKS * BLOCK)
#define MOST_SCALES (BATCH / SOFTDOT_NVFP4_BLOCK)

/* The largest magnitude of each of VL blocks of `size`, as sd_block_scale wants it. */
SD_INLINE void find_amax(int64_t size, const float *values, float *amax) {
    vf each[VL];
    EACH (b, VL) {
        vi largest = vi_set(0);
        EACH (j, size / VL) {
            const vi bits = vf_bits(vf_load(values + b * size + j * VL));
            const vi magnitude = vi_and(bits, vi_set(~SD_F32_SIGN));
            largest = j ? vi_max(largest, magnitude) : magnitude;
        }
        each[b] = vi_float(largest);
    }
    vf_store(amax, reduce_each(BY_BITS, each));
}

/* The vector form of sd_encode, for finite values that are already scaled. Each code is its lane's
 * low byte, and the other bytes are arbitrary. */
SD_INLINE vi encode(softdot_dtype dtype, vf scaled) {
    const sd_format f = sd_mx_format(dtype);
    if (dtype == SOFTDOT_INT8) /* the sum's last place is 1/64 */
        return vf_bits(vf_add(vf_max(vf_min(scaled, vf_set(f.largest)), vf_set(-f.largest)),
                              vf_set(0x1.8p17F)));
    const uint32_t lowest = (uint32_t)(128 - f.bias);
    const vf magnitude =
        vf_min(vi_float(vi_and(vf_bits(scaled), vi_set(~SD_F32_SIGN))), vf_set(f.largest));
    const vi exponent =
        vi_max(vi_and(vf_bits(magnitude), vi_set(SD_F32_INF)), vi_set(lowest << 23));
    /* The anchor's low byte takes away the lowest exponent. It is even, so ties stay as they are.
     */
    const uint32_t lift = (uint32_t)(23 - f.mantissa) << 23 | (-(lowest << f.mantissa) & 0xFF);
    const vi steps = vf_bits(vf_add(magnitude, vi_float(vi_add(exponent, vi_set(lift)))));
    const vi sign = vi_and(vi_shr(vf_bits(scaled), 32 - f.bits), vi_set(1U << (f.bits - 1)));
    return vi_or(vi_add(steps, vi_shr(exponent, 23 - f.mantissa)), sign);
}

/* Packs `count` codes, a multiple of 32. It may write two bytes more than they take. */
SD_INLINE void pack_codes(int bits, const uint8_t *restrict codes, uint8_t *restrict packed,
                          int64_t count) {
    if (bits == 4) {
#pragma omp simd
        for (int64_t i = 0; i < count / 2; i++)
            // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): vectors wrote them
            packed[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
        return;
    }
    /* Each step closes the gap between neighbours, in a little-endian word. The stores overlap, so
     * they have a loop of their own, and this one is vectorised. */
    uint64_t words[BATCH / 8];
    for (int64_t i = 0; i < count / 8; i++) {
        uint64_t word;
        memcpy(&word, codes + 8 * i, sizeof word);
        word = (word & 0x003F003F003F003F) | (word >> 2 & 0x0FC00FC00FC00FC0);
        word = (word & 0x00000FFF00000FFF) | (word >> 4 & 0x00FFF00000FFF000);
        words[i] = (word & 0xFFFFFF) | (word >> 32 << 24);
    }
    for (int64_t i = 0; i < count / 8; i += 4)
        EACH (j, 4)
            memcpy(packed + 6 * (i + j), &words[i + j], sizeof *words);
}

static void pack_gguf(const uint8_t *restrict codes, const uint32_t *scales,
                      uint8_t *restrict packed, int64_t blocks) {
    for (int64_t b = 0; b < blocks;
         b++, codes += BLOCK, packed += sd_units(SOFTDOT_E2M1_GGUF, BLOCK)) {
        packed[0] = (uint8_t)scales[b];
#pragma omp simd
        for (int64_t i = 0; i < BLOCK / 2; i++)
            packed[1 + i] = (uint8_t)(codes[i] | codes[BLOCK / 2 + i] << 4);
    }
}

typedef struct batch {
    const float *values;  /* padded with zeros to VL whole blocks */
    int64_t k, count;     /* in each row */
    int64_t rows, blocks; /* each row starts on a block, and `blocks` counts those of all */
    const char *next;     /* input to prefetch, at `block_bytes` a block */
    int64_t block_bytes;
    softdot_dtype plain_type;
    softdot_rounding rounding;
    float tensor_scale;
} batch;

SD_INLINE vf decode_scales(vi codes) {
    const vf normal = vi_float(vi_add(vi_shl(codes, 20), vi_set(120U << 23)));
    return vf_min(vf_fms(normal, vf_set(2), vf_set(0x1p-6F)), normal);
}

/* The vector form of sd_nvfp4_block_scale and sd_nvfp4_inverse, which compilers leave scalar. It
 * holds where no block comes near the largest value of its type. Returns the NaN byte if a block
 * has it. */
static uint32_t choose_nvfp4_scales(const batch *in, int64_t count, const float *amax,
                                    uint32_t *scales, float *inverse) {
    const float tensor_scale = in->tensor_scale, lift = sd_nvfp4_lift(tensor_scale);
    const uint32_t ordinary = sd_bits(in->plain_type == SOFTDOT_F16 ? 0x1p14F : 0x1p126F);
    const bool usable = sd_bits(tensor_scale) - 1 < SD_F32_INF - 1;
    for (int64_t b = 0; b < count; b += VL) {
        const vf lifted = vf_mul(vf_load(amax + b), vf_set(lift));
        const vf wanted = vf_div(vf_div(lifted, vf_set(6)), vf_set(tensor_scale * lift));
        const vi bytes = vi_and(encode(SOFTDOT_E4M3, vf_max(wanted, vf_set(SD_NVFP4_LEAST_SCALE))),
                                vi_set(0xFF));
        memcpy(scales + b, &bytes, sizeof bytes);
        vf_store(inverse + b, vf_div(vf_set(1 / (tensor_scale * lift)), decode_scales(bytes)));
    }
    uint32_t top = 0, largest = 0;
#pragma omp simd reduction(max : top)
    for (int64_t b = 0; b < count; b++)
        top = sd_bits(amax[b]) > top ? sd_bits(amax[b]) : top;
    for (int64_t b = 0; (top >= ordinary || !usable) && b < count; b++) {
        scales[b] = sd_nvfp4_block_scale(sd_bits(amax[b]), tensor_scale, in->plain_type);
        inverse[b] = sd_nvfp4_inverse(scales[b], tensor_scale);
        largest = scales[b] > largest ? scales[b] : largest;
    }
    return largest;
}

/* Each scale's byte, and what the values under it are multiplied by. Returns the largest byte. */
SD_INLINE uint32_t choose_scales(softdot_dtype dtype, const batch *in, uint32_t *scales,
                                 float *inverse) {
    const int64_t size = sd_block_size(dtype), count = in->blocks * BLOCK / size;
    float amax[MOST_SCALES];
    for (int64_t b = 0; b < count; b += VL)
        find_amax(size, in->values + b * size, amax + b);
    if (dtype == SOFTDOT_NVFP4)
        return choose_nvfp4_scales(in, count, amax, scales, inverse);
    const softdot_rounding rounding = in->rounding;
    uint32_t largest = 0;
    for (int64_t b = 0; b < sd_round_up(count, VL); b++) {
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): find_amax fills whole vectors
        const uint32_t byte = sd_block_scale(dtype, sd_bits(amax[b]), rounding);
        /* The inverse of byte 254 is subnormal, and a NaN block's codes are replaced. */
        const uint32_t power = (254 - (byte < 254 ? byte : 254)) << 23 | (uint32_t)(byte >= 254)
                                                                             << 22;
        scales[b] = byte;
        inverse[b] = sd_float(power);
        largest = byte > largest ? byte : largest;
    }
    return largest;
}

/* Encodes a block under sd_top_scale again, with its values kept within their own type. */
static void encode_top_block(softdot_dtype dtype, softdot_dtype plain, const float *values,
                             uint8_t *codes) {
    const float most = sd_top_value(dtype, plain);
    for (int64_t i = 0; i < BLOCK; i++)
        codes[i] = (uint8_t)sd_encode(dtype, fminf(fmaxf(values[i], -most), most),
                                      sd_top_scale(dtype, plain));
}

/* One code a byte. `dtype` is an MX type or NVFP4. */
SD_INLINE void encode_as(softdot_dtype dtype, const batch *in, uint32_t *scales, uint8_t *codes) {
    const int64_t size = sd_block_size(dtype), blocks = in->blocks;
    const uint32_t nan = dtype == SOFTDOT_NVFP4 ? SD_NVFP4_SCALE_NAN : SD_SCALE_NAN;
    const uint32_t top = dtype == SOFTDOT_NVFP4 ? nan : sd_top_scale(dtype, in->plain_type);
    const vf lift = vf_set(sd_nvfp4_lift(in->tensor_scale));
    float inverse[MOST_SCALES];
    const uint32_t largest = choose_scales(dtype, in, scales, inverse);
    const char *next = in->next;
    const float *values = in->values;
    for (int64_t b = 0, step = in->block_bytes; b < blocks; b++, next += step) {
        sd_prefetch(next);
        sd_prefetch(next + step / 2);
        const int64_t first = b * (BLOCK / size);
        vi each[BLOCK / VL];
        EACH (j, BLOCK / VL) {
            // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): each block has its inverse
            const vf factor = vf_set(inverse[first + j * VL / size]);
            const vf value = vf_load(values + b * BLOCK + j * VL);
            each[j] = encode(sd_element_type(dtype),
                             vf_mul(dtype == SOFTDOT_NVFP4 ? vf_mul(value, lift) : value, factor));
        }
        vi_store_block_bytes(codes + b * BLOCK, each);
    }
    /* The rare blocks come afterwards: a call in the loop above would spill its constants. */
    for (int64_t b = 0; largest >= top && b < blocks * (BLOCK / size); b++) {
        if (scales[b] == nan)
            memset(codes + b * size, 0, (size_t)size);
        else if (dtype != SOFTDOT_NVFP4 && scales[b] >= top)
            encode_top_block(dtype, in->plain_type, values + b * BLOCK, codes + b * BLOCK);
    }
}

/* Copies a row's packed units and its scales to their places. */
static void place_row(const batch *in, const sd_matrix *m, int64_t row, const uint8_t *packed,
                      const uint32_t *scales) {
    const int64_t units = sd_units(m->type, in->count), stride = m->unit_stride;
    char *to = m->data + row * m->row_stride + sd_units(m->type, in->k) * stride;
    if (packed && stride == 1)
        memcpy(to, packed, (size_t)units);
    for (int64_t u = 0; packed && stride != 1 && u < units; u++)
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): the blocks cover the units
        to[u * stride] = (char)packed[u];
    if (!m->scales)
        return;
    const int64_t step = m->scale_stride, count = sd_scale_count(m->type, in->count);
    uint8_t *bytes = m->scales + row * m->scale_row_stride + sd_scale_count(m->type, in->k) * step;
    for (int64_t b = 0; b < count; b++)
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): each block has its scale
        bytes[b * step] = (uint8_t)scales[b];
}

static void quantize_batch(const batch *in, const sd_matrix *m, int64_t row) {
    const softdot_dtype dtype = m->type;
    const int bits = sd_dtype_bits(dtype);
    _Alignas(SD_CACHE_LINE) uint8_t unpacked[BATCH], packed[BATCH];
    uint32_t scales[MOST_SCALES];
    const bool direct = in->rows == 1 && m->unit_stride == 1 && in->count % BLOCK == 0 && bits != 6;
    uint8_t *bytes =
        direct ? (uint8_t *)m->data + row * m->row_stride + sd_units(dtype, in->k) : packed;
    uint8_t *codes = bits < 8 ? unpacked : bytes;
    if (dtype == SOFTDOT_NVFP4)
        encode_as(SOFTDOT_NVFP4, in, scales, codes);
    else
        SD_WITH_MX_TYPE(sd_element_type(dtype), encode_as, in, scales, codes);
    if (dtype == SOFTDOT_E2M1_GGUF)
        pack_gguf(codes, scales, bytes, in->blocks);
    else if (bits < 8)
        pack_codes(bits, codes, bytes, in->blocks * BLOCK);
    const int64_t padded = sd_round_up(in->count, BLOCK);
    for (int64_t r = 0; r < in->rows; r++)
        place_row(in, m, row + r, direct ? NULL : packed + r * sd_units(dtype, padded),
                  scales + r * sd_scale_count(dtype, padded));
}

SD_INLINE void load_rows(softdot_dtype dtype, const sd_matrix *plain, const char *from,
                         int64_t rows, int64_t count, float *to) {
    const int64_t padded = sd_round_up(count, BLOCK);
    for (int64_t r = 0; r < rows; r++, to += padded) {
        load_run(dtype, to, from + r * plain->row_stride, plain->unit_stride, count, 0);
        for (int64_t i = sd_round_up(count, VL); i < padded; i += VL)
            vf_store(to + i, vf_set(0));
    }
}

/* Rows of plain elements as floats, each padded with zeros to whole blocks, and all to VL blocks.
 * They must fit a batch. */
static const float *load_batch(const sd_matrix *plain, const char *from, int64_t rows,
                               int64_t count, float *copy) {
    if (plain->type == SOFTDOT_F32 && plain->unit_stride == sizeof(float) && rows == 1 &&
        count % (VL * BLOCK) == 0)
        return (const float *)from;
    SD_WITH_FLOAT_TYPE(plain->type, load_rows, plain, from, rows, count, copy);
    for (int64_t i = rows * sd_round_up(count, BLOCK); i % (VL * BLOCK); i += VL)
        vf_store(copy + i, vf_set(0));
    return copy;
}

static int64_t rows_in_a_batch(int64_t count) {
    return count > BATCH / 2 ? 1 : BLOCKS / sd_max(SOFTDOT_MX_SCALES(count), 1);
}

static void quantize(const sd_convert_problem *p, const sd_matrix *from, const sd_patch *to) {
    _Alignas(SD_CACHE_LINE) float copy[BATCH];
    const int64_t together = rows_in_a_batch(to->depth);
    for (int64_t r = 0; r < to->rows; r += together)
        for (int64_t k = 0; k < to->depth; k += BATCH) {
            const char *first = from->data + r * from->row_stride + k * from->unit_stride;
            const int64_t count = sd_min(BATCH, to->depth - k),
                          rows = sd_min(together, to->rows - r);
            const batch in = {load_batch(from, first, rows, count, copy),
                              to->k + k,
                              count,
                              rows,
                              rows * SOFTDOT_MX_SCALES(count),
                              first + 2 * BATCH * from->unit_stride,
                              BLOCK * from->unit_stride,
                              p->plain_type,
                              p->rounding,
                              to->tensor_scale};
            quantize_batch(&in, to->matrix, r);
        }
}

/* Adding 1 to the exponent wraps NaN and infinity around, to below every finite magnitude. */
static uint32_t finite_amax(const sd_matrix *plain, int64_t rows, int64_t count) {
    const uint32_t one = 1U << 23;
    _Alignas(SD_CACHE_LINE) float copy[BATCH];
    vi largest = vi_set(one);
    for (int64_t r = 0, most = rows_in_a_batch(count); r < rows; r += most)
        for (int64_t k = 0; k < count; k += BATCH) {
            const int64_t own = sd_min(BATCH, count - k), together = sd_min(most, rows - r);
            const float *values =
                load_batch(plain, plain->data + r * plain->row_stride + k * plain->unit_stride,
                           together, own, copy);
            for (int64_t i = 0; i < together * sd_round_up(own, BLOCK); i += BLOCK)
                EACH (j, BLOCK / VL)
                    largest = vi_max(
                        largest, vi_and(vi_add(vf_bits(vf_load(values + i + j * VL)), vi_set(one)),
                                        vi_set(~SD_F32_SIGN)));
        }
    return sd_bits(vf_largest(vi_float(vi_add(largest, vi_set(-one)))));
}

void SD_AT_LEVEL(sd_install_convert)(sd_cpu_kernels *kernels) {
    kernels->quantize = quantize;
    kernels->finite_amax = finite_amax;
}
