/* Kernels that write a format: quantising, and storing floats. */
#include "cpu/scaled_dot/tables.h"
#include "cpu/simd/vector.h"

#define BLOCK ((int64_t)SOFTDOT_MX_BLOCK)
#define BLOCKS 16 /* that pass through each step together */
#define BATCH (BLOCKS * BLOCK)

/* The largest magnitude of each of VL blocks, as sd_block_scale wants it. */
SD_INLINE void find_amax(const float *values, float *amax) {
    vf each[VL];
    EACH (b, VL) {
        vi largest = vi_set(0);
        EACH (j, BLOCK / VL) {
            const vi bits = vf_bits(vf_load(values + b * BLOCK + j * VL));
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
    /* Each step closes the gap between neighbours, in a little-endian word. */
    for (int64_t i = 0; i < count / 8; i++) {
        uint64_t word;
        memcpy(&word, codes + 8 * i, sizeof word);
        word = (word & 0x003F003F003F003F) | (word >> 2 & 0x0FC00FC00FC00FC0);
        word = (word & 0x00000FFF00000FFF) | (word >> 4 & 0x00FFF00000FFF000);
        word = (word & 0xFFFFFF) | (word >> 32 << 24);
        memcpy(packed + 6 * i, &word, sizeof word);
    }
}

typedef struct batch {
    const float *values; /* padded with zeros to VL whole blocks */
    int64_t k, count;
    const char *next; /* input to prefetch, at `block_bytes` a block */
    int64_t block_bytes;
} batch;

SD_INLINE void encode_as(softdot_dtype dtype, const sd_matrix *row, const batch *in, bool rceil) {
    const int bits = sd_dtype_bits(dtype);
    const int64_t blocks = SOFTDOT_MX_SCALES(in->count), units = sd_units(dtype, in->count);
    _Alignas(SD_CACHE_LINE) uint8_t unpacked[BATCH], packed[BATCH];
    float amax[BLOCKS];
    uint32_t scales[BLOCKS];
    for (int64_t b = 0; b < blocks; b += VL)
        find_amax(in->values + b * BLOCK, amax + b);
    for (int64_t b = 0; b < blocks; b++) {
        scales[b] = sd_block_scale(dtype, sd_bits(amax[b]), rceil);
        row->scales[(in->k / BLOCK + b) * row->scale_stride] = (uint8_t)scales[b];
    }
    uint8_t *row_bytes = (uint8_t *)row->data + sd_units(dtype, in->k) * row->unit_stride;
    const bool direct = row->unit_stride == 1 && in->count % BLOCK == 0 && bits != 6;
    uint8_t *bytes = direct ? row_bytes : packed, *codes = bits < 8 ? unpacked : bytes;
    const char *next = in->next;
    const float *values = in->values;
    for (int64_t b = 0, step = in->block_bytes; b < blocks; b++, next += step) {
        sd_prefetch(next);
        sd_prefetch(next + step / 2);
        if (scales[b] == SD_SCALE_NAN) {
            memset(codes + b * BLOCK, 0, BLOCK);
            continue;
        }
        const vf inverse = vf_set(sd_by_scale.value[254 - scales[b]]);
        vi each[BLOCK / VL];
        EACH (j, BLOCK / VL)
            each[j] = encode(dtype, vf_mul(vf_load(values + b * BLOCK + j * VL), inverse));
        vi_store_block_bytes(codes + b * BLOCK, each);
    }
    if (bits < 8)
        pack_codes(bits, codes, bytes, blocks * BLOCK);
    for (int64_t u = 0, stride = row->unit_stride; u < units && !direct; u++)
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): the blocks cover the units
        row_bytes[u * stride] = packed[u];
}

static void quantize(const sd_convert_problem *p, const int64_t *offset, int64_t k, int64_t count) {
    const sd_matrix row = sd_matrix_at(&p->q, offset[SD_ELEMENTS], offset[SD_SCALES]);
    const bool floats = p->plain_type == SOFTDOT_F32 && p->plain_stride == sizeof(float);
    _Alignas(SD_CACHE_LINE) float copy[BATCH];
    for (const int64_t end = k + count; k < end; k += BATCH) {
        const char *from = p->plain + offset[SD_PLAIN] + k * p->plain_stride;
        batch in = {(const float *)from, k, sd_min(BATCH, end - k),
                    from + 2 * BATCH * p->plain_stride, BLOCK * p->plain_stride};
        if (!floats || in.count % (VL * BLOCK)) {
            SD_WITH_FLOAT_TYPE(p->plain_type, load_run, copy, from, p->plain_stride, in.count, 0);
            for (int64_t i = sd_round_up(in.count, VL); i % (VL * BLOCK); i += VL)
                vf_store(copy + i, vf_set(0));
            in.values = copy;
        }
        SD_WITH_MX_TYPE(row.type, encode_as, &row, &in, p->rceil);
    }
}

static void store(softdot_dtype dtype, char *to, int64_t stride, const float *from, int64_t count,
                  bool stream) {
    SD_WITH_FLOAT_TYPE(dtype, store_run, to, stride, from, count, stream);
}

void SD_AT_LEVEL(sd_install_convert)(sd_cpu_kernels *kernels) {
    kernels->quantize = quantize;
    kernels->store = store;
}
