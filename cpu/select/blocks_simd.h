/* A row of a selection, in blocks of 64 values. The first pass notes each block's maximum, so that
 * later ones skip the blocks that hold nothing above their cut. */
#ifndef SOFTDOT_CPU_SELECT_BLOCKS_SIMD_H
#define SOFTDOT_CPU_SELECT_BLOCKS_SIMD_H

#define SD_ALWAYS_FUSE
#include "backends/select/row.h"
#include "cpu/softmax/exp_simd.h"

#define BLOCK SD_SELECT_BLOCK

typedef struct blocks {
    const sd_select_row *row;
    int64_t count;
    float *maxima;
    _Alignas(SD_CACHE_LINE) float copy[BLOCK];
} blocks;

SD_INLINE void open_blocks(blocks *b, const sd_select_row *row, void *scratch) {
    b->row = row;
    b->count = sd_ceil_div(row->line.p->length, BLOCK);
    b->maxima = scratch;
}

static void add_overlay(blocks *b, int64_t first, int64_t count) {
    const sd_select_row *r = b->row;
    const sd_optional_view *bias = &r->line.o->view[SD_BIAS];
    if (r->bias) {
        float added[BLOCK];
        SD_WITH_FLOAT_TYPE(bias->type, load_run, added, r->bias + first * bias->step, bias->step,
                           count, 0);
        for (int64_t i = 0; i < count; i += VL)
            vf_store(b->copy + i, vf_add(vf_load(b->copy + i), vf_load(added + i)));
    }
    const int64_t step = r->line.o->view[SD_MASK].step;
    int64_t i = 0;
    for (; r->mask && step == 1 && i + VL <= count; i += VL)
        vf_store(b->copy + i, vf_keep((const uint8_t *)r->mask + first + i, vf_load(b->copy + i),
                                      vf_set(-INFINITY)));
    for (; r->mask && i < count; i++)
        b->copy[i] = r->mask[(first + i) * step] ? b->copy[i] : -INFINITY;
}

/* The values of a block, padded with -inf. They last until the next call. */
SD_INLINE const float *block_at(blocks *b, int64_t block) {
    const sd_select_row *r = b->row;
    const sd_softmax_problem *p = r->line.p;
    const int64_t first = block * BLOCK, count = sd_min(BLOCK, p->length - first);
    const char *x = r->x + first * p->step[SD_IN];
    const bool overlaid = r->bias || r->mask;
    if (p->in_type == SOFTDOT_F32 && p->step[SD_IN] == sizeof(float) && count == BLOCK && !overlaid)
        return (const float *)x;
    SD_WITH_FLOAT_TYPE(p->in_type, load_run, b->copy, x, p->step[SD_IN], count, -INFINITY);
    for (int64_t i = sd_round_up(count, VL); i < BLOCK; i += VL)
        vf_store(b->copy + i, vf_set(-INFINITY));
    if (overlaid)
        add_overlay(b, first, count);
    return b->copy;
}

/* Notes the maxima, and returns the row's, which is NaN if any value is. */
static float scan_blocks(blocks *b) {
    vf each[VL], max = vf_set(-INFINITY);
    vi size = vi_set(0); /* the bits of the largest magnitude */
    for (int64_t first = 0; first < b->count; first += VL) {
        for (int64_t i = 0; i < VL; i++) {
            each[i] = vf_set(-INFINITY);
            if (first + i >= b->count)
                continue;
            const float *values = block_at(b, first + i);
            EACH (j, BLOCK / VL) {
                const vf v = vf_load(values + j * VL);
                each[i] = vf_max(each[i], v);
                size = vi_max(size, vi_and(vf_bits(v), vi_set(~SD_F32_SIGN)));
            }
        }
        const vf maxima = reduce_each(BY_MAX, each);
        vf_store(b->maxima + first, maxima);
        max = vf_max(max, maxima);
    }
    const unsigned all = (1U << VL) - 1;
    return vf_at_least(vi_float(size), vf_set(0)) == all ? vf_largest(max) : NAN;
}

/* A bit for each of a block's values that is not below `low`. */
SD_INLINE uint64_t members_from(const float *values, float low) {
    uint64_t bits = 0;
    EACH (j, BLOCK / VL)
        bits |= (uint64_t)vf_at_least(vf_load(values + j * VL), vf_set(low)) << j * VL;
    return bits;
}

/* The first block from `block` on whose maximum is not below `low`, or one past the last. */
SD_INLINE int64_t next_block(const blocks *b, int64_t block, float low) {
    for (; block < b->count; block = (block | (VL - 1)) + 1) {
        const unsigned bits = vf_at_least(vf_load(b->maxima + (block & -VL)), vf_set(low));
        if (bits >> (block & (VL - 1)))
            return block + __builtin_ctz(bits >> (block & (VL - 1)));
    }
    return b->count;
}

#define EACH_BLOCK(block, b, low)                                                                  \
    for (int64_t block = next_block(b, 0, low); (block) < (b)->count;                              \
         (block) = next_block(b, (block) + 1, low))

#endif
