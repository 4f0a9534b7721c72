/* Forward kernels for the blocks of long, contiguous lines. */
#include "cpu/softmax/exp_simd.h"

#define PREFETCH_BYTES 4096 /* ahead of the search for a maximum */

SD_INLINE float max_from(softdot_dtype in, const char *x, int64_t i, int64_t count, vf so_far) {
    vf max[4] = {so_far, so_far, so_far, so_far};
    for (; i + 4 * VL <= count; i += 4 * VL)
        EACH (j, 4)
            max[j] = vf_max(max[j], load_at(in, x, i + j * VL));
    for (; i < count; i += VL)
        max[0] = vf_max(max[0], load_until(in, x, i, count, -INFINITY));
    return vf_largest(vf_max(vf_max(max[0], max[1]), vf_max(max[2], max[3])));
}

static float row_max(softdot_dtype dtype, const char *x, int64_t count) {
    return SD_WITH_FLOAT_TYPE(dtype, max_from, x, 0, count, vf_set(-INFINITY));
}

SD_INLINE vf scan_ways(softdot_dtype in, const char *x, int64_t i, vf max) {
    const int64_t bytes = sd_unit_bytes(in);
    prefetch_bytes(x + i * bytes + PREFETCH_BYTES, WAYS * VL * bytes);
    if (in != SOFTDOT_BF16) {
        EACH (j, WAYS)
            max = vf_max(max, load_at(in, x, i + j * VL));
        return max;
    }
    /* The order is free, so both halves of a word are widened where they lie. */
    EACH (j, WAYS / 2) {
        const vi pairs = vf_bits(load_at(SOFTDOT_F32, x + i * bytes, j * VL));
        max = vf_max(max, vi_float(vi_shl(pairs, 16)));
        max = vf_max(max, vi_float(vi_and(pairs, vi_set(0xFFFF0000))));
    }
    return max;
}

/* Reads up to a vector past `end` in `held`, which is padded for that. */
SD_INLINE void write_range(softdot_dtype out, const float *held, const sd_row_output *output,
                           int64_t i, int64_t end, bool stream) {
    const vf factor = vf_set(output->last.factor), offset = vf_set(output->last.offset);
    char *to = output->to;
    for (; i + 4 * VL <= end; i += 4 * VL)
        write_vectors(out, true, 4, held, to, i, factor, offset, stream);
    for (; i < end; i += VL)
        store_until(out, to, i, end, vf_fma(vf_load(held + i), factor, offset), stream);
}

/* Reading the next block, computing this one and writing the previous one all share one loop, so
 * that memory stays as busy as it is in a copy. */
SD_INLINE float hold_as(softdot_dtype in, softdot_dtype out, bool log, const sd_softmax_math *math,
                        const sd_block *block, float *held, sd_block *next,
                        const sd_row_output *previous) {
    const char *x = block->x;
    const int64_t count = block->count;
    const exp_constants c = exp_constants_of(math->factors);
    const vf shift = shift_of(&c, log, vf_set(block->max));
    /* The scan of a shorter block stays at its end. This block stands in for a tiny one. */
    const bool in_step = next->count >= WAYS * VL, stream = math->stream;
    const char *scanned = in_step ? next->x : x;
    const int64_t last_scan = in_step ? next->count - WAYS * VL : 0;
    vf max = vf_set(-INFINITY), terms[TERMS / WAYS];
    vsum sum = vsum_zero();
    int64_t i = 0;
    if (previous) {
        /* Writing runs `lines.begin` elements ahead, so it reads each value before its successor
         * lands there. */
        const sd_row_output output = *previous;
        const vf factor = vf_set(output.last.factor), offset = vf_set(output.last.offset);
        const span lines = whole_lines(out, output.to, count);
        write_range(out, held, &output, 0, lines.begin, false);
        for (; lines.begin + i + STEP <= lines.end; i += STEP) {
            EACH (w, TERMS / WAYS) {
                const int64_t at = i + w * WAYS * VL;
                /* Loads come first: one that follows a store at the same offset in another page
                 * waits for it. */
                vf e[WAYS];
                max = scan_ways(in, scanned, sd_min(at, last_scan), max);
                EACH (j, WAYS)
                    e[j] = load_at(in, x, at + j * VL);
                write_vectors(out, log, WAYS, held, output.to, lines.begin + at, factor, offset,
                              stream);
                hold(&c, log, WAYS, e, shift, held + at, VL);
                terms[w] = add_tree(WAYS, e);
            }
            sum = vsum_add(sum, add_tree(TERMS / WAYS, terms));
        }
        write_range(out, held, &output, lines.begin + i, lines.end, stream);
        write_range(out, held, &output, lines.end, count, false);
    }
    for (; i + STEP <= count; i += STEP) {
        EACH (w, TERMS / WAYS)
            max = scan_ways(in, scanned, sd_min(i + w * WAYS * VL, last_scan), max);
        sum = vsum_add(sum, hold_step(in, log, &c, shift, x, held, i));
    }
    next->max =
        max_from(in, next->x, in_step ? i : 0, next->count, in_step ? max : vf_set(-INFINITY));

    vf rest = vf_set(0);
    if (count % VL) {
        const int64_t last = count - count % VL;
        rest = load_until(in, x, last, count, -INFINITY);
        hold(&c, log, 1, &rest, shift, held + last, VL);
    }
    return vf_sum(vsum_add(sum, hold_rest(in, log, &c, shift, x, held, i, count, rest)).total);
}

static float row_hold(const sd_softmax_math *math, const sd_block *block, float *held,
                      sd_block *next, const sd_row_output *previous) {
    return WITH_MODE(math, hold_as, math, block, held, next, previous);
}

SD_INLINE void write_as(softdot_dtype out, const float *held, int64_t count,
                        const sd_row_output *output, bool stream) {
    const span lines = whole_lines(out, output->to, count);
    write_range(out, held, output, 0, lines.begin, false);
    write_range(out, held, output, lines.begin, lines.end, stream);
    write_range(out, held, output, lines.end, count, false);
}

static void row_write(const sd_softmax_math *math, const float *held, int64_t count,
                      const sd_row_output *output) {
    SD_WITH_FLOAT_TYPE(math->out_type, write_as, held, count, output, math->stream);
}

static void fence(void) {
    vf_fence();
}

void SD_AT_LEVEL(sd_install_long_rows)(sd_cpu_kernels *kernels) {
    kernels->lanes = VL;
    kernels->row_max = row_max;
    kernels->row_hold = row_hold;
    kernels->row_write = row_write;
    kernels->fence = fence;
}
