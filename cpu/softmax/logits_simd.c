/* The vector twin of backends/softmax/logits.h, which takes elements into a panel's floats. The
 * same loops take a gradient back through the step. */
#define SD_ALWAYS_FUSE
#include "cpu/softmax/exp_simd.h"

/* One row of a panel. `second` is its bias, or for a gradient x. That and the mask are contiguous,
 * or NULL. */
typedef struct run {
    const char *second;
    const uint8_t *mask;
    bool second_is_f32; /* if not, it has the input's type */
    bool capped, scaled;
} run;

/* Copies of rows that are not contiguous, and each lane's constants. */
typedef struct room {
    _Alignas(SD_CACHE_LINE) float second[SD_PANEL_FLOATS];
    float gain[SD_PANEL_WIDTH], cap_gain[SD_PANEL_WIDTH];
    uint8_t mask[SD_PANEL_FLOATS];
} room;

/* What a loop does. It is a constant wherever it is passed. */
typedef struct way {
    softdot_dtype in;
    bool by_column, unwinds;
    bool only_masks; /* there is no cap, bias or scale to apply */
} way;

static void copy_floats(softdot_dtype type, const char *from, int64_t stride, int64_t count,
                        float *to) {
    if (stride != 0) {
        SD_WITH_FLOAT_TYPE(type, load_run, to, from, stride, count, 0);
        return;
    }
    const vf value = vf_set(sd_load(type, from, 0));
    for (int64_t i = 0; i < count; i += VL)
        vf_store(to + i, value);
}

static void copy_mask(const uint8_t *from, int64_t stride, int64_t count, uint8_t *to) {
    if (stride == 0)
        memset(to, *from, (size_t)count);
    for (int64_t i = 0; i < count && stride != 0; i++)
        to[i] = from[i * stride];
}

/* Rows come in order and never grow, so a copy serves all that repeat the first. */
SD_INLINE run run_at(way w, const sd_overlay *o, bool scaled, int64_t row, int64_t width,
                     room *own) {
    const sd_plane *second = w.unwinds ? &o->x : &o->bias;
    const softdot_dtype type = w.unwinds ? o->x_type : o->bias_type;
    run r = {NULL, NULL, type == SOFTDOT_F32, o->capped, scaled};
    if (!w.only_masks && second->data) {
        r.second = second->data + row * second->row_stride;
        if (!(r.second_is_f32 || type == w.in) ||
            second->column_stride != (r.second_is_f32 ? 4 : 2)) {
            if (row == 0 || second->row_stride != 0)
                copy_floats(type, r.second, second->column_stride, width, own->second);
            r.second = (const char *)own->second;
            r.second_is_f32 = true;
        }
    }
    if (o->mask.data) {
        r.mask = (const uint8_t *)o->mask.data + row * o->mask.row_stride;
        if (o->mask.column_stride != 1) {
            if (row == 0 || o->mask.row_stride != 0)
                copy_mask(r.mask, o->mask.column_stride, width, own->mask);
            r.mask = own->mask;
        }
    }
    return r;
}

SD_INLINE vf magnitude_of(vf x) {
    return vi_float(vi_and(vf_bits(x), vi_set(~SD_F32_SIGN)));
}

/* sd_capped, step for step. */
SD_INLINE vf capped(vf x, vf cap_gain) {
    const float fit[] = {SD_EXP_FIT};
    const vf t = vf_max(vf_set(SD_LOWEST_CAP_EXPONENT), vf_mul(magnitude_of(x), cap_gain));
    const vf biased = vf_add(t, vf_set(SD_EXP_MAGIC));
    const vf rest = vf_sub(t, vf_sub(biased, vf_set(SD_EXP_MAGIC)));
    vf p = vf_set(fit[0]);
    EACH (i, 4)
        p = vf_fma(p, rest, vf_set(fit[i + 1]));
    const vf power = vi_float(vi_shl(vf_bits(biased), 23));
    const vf e = vf_fma(vf_mul(p, rest), power, vf_sub(power, vf_set(1)));
    const vi size = vf_bits(magnitude_of(vf_div(e, vf_add(e, vf_set(2)))));
    /* The first term is at least 1 unless x is -inf. */
    return vf_min(vf_add(vf_add(x, vf_set(FLT_MAX)), vf_set(1)),
                  vi_float(vi_or(size, vi_and(vf_bits(x), vi_set(SD_F32_SIGN)))));
}

/* sd_cap_slope. */
SD_INLINE vf cap_slope(vf x, vf cap_gain) {
    const exp_constants c = {vf_set(1), vf_set(1), vf_set(SD_LOWEST_CAP_EXPONENT)};
    vf e = vf_max(c.lowest, vf_mul(magnitude_of(x), cap_gain));
    exp_of(&c, 1, &e);
    const vf sum = vf_add(e, vf_set(1));
    return vf_div(vf_mul(e, vf_set(4)), vf_mul(sum, sum));
}

SD_INLINE vf second_at(way w, const run *r, int64_t i, int64_t end) {
    return w.in == SOFTDOT_F32 || r->second_is_f32 ? load_until(SOFTDOT_F32, r->second, i, end, 0)
                                                   : load_until(w.in, r->second, i, end, 0);
}

/* All but the masks, for `count` vectors from element i on. None is read at or past `end`. */
SD_INLINE void transform(way w, const run *r, const room *own, int count, const char *x, int64_t i,
                         int64_t end, vf *v) {
#define LANES(constants) vf_load(own->constants + (w.by_column ? i + j * VL : 0))
    EACH (j, count)
        v[j] = load_until(w.in, x, i + j * VL, end, 0);
    if (w.only_masks)
        return;
    if (r->capped)
        EACH (j, count)
            v[j] = w.unwinds
                       ? vf_mul(v[j], cap_slope(second_at(w, r, i + j * VL, end), LANES(cap_gain)))
                       : capped(v[j], LANES(cap_gain));
    if (!w.unwinds && r->second)
        EACH (j, count)
            v[j] = vf_fma(v[j], LANES(gain), second_at(w, r, i + j * VL, end));
    else if (r->scaled)
        EACH (j, count)
            v[j] = vf_mul(v[j], LANES(gain));
}

SD_INLINE vf fill_of(way w) {
    return vf_set(w.unwinds ? 0 : -INFINITY);
}

/* Stores `count` whole vectors from element i on, and returns their maximum. */
SD_INLINE vf apply_whole(way w, const run *r, const room *own, int count, const char *x, float *z,
                         int64_t i) {
    vf v[WAYS];
    transform(w, r, own, count, x, i, i + count * VL, v);
    if (r->mask)
        EACH (j, count)
            v[j] = vf_keep(r->mask + i + j * VL, v[j], fill_of(w));
    EACH (j, count)
        vf_store(z + i + j * VL, v[j]);
    return count == 1 ? v[0] : vf_max(vf_max(v[0], v[1]), vf_max(v[2], v[3]));
}

/* The same for a vector that reaches past either end of the kept elements. */
SD_INLINE vf apply_edge(way w, const run *r, const room *own, const char *x, float *z, int64_t i,
                        sd_kept kept) {
    static const uint8_t ones[48] = {[16] = 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    vf v;
    transform(w, r, own, 1, x, i, kept.end, &v);
    v = vf_keep(ones + 16 - sd_max(kept.first - i, 0), v, fill_of(w));
    v = vf_keep(ones + 32 - sd_min(kept.end - i, VL), v, fill_of(w));
    if (r->mask) {
        uint8_t bytes[VL];
        EACH (lane, VL)
            bytes[lane] = r->mask[sd_min(i + lane, kept.end - 1)];
        v = vf_keep(bytes, v, fill_of(w));
    }
    vf_store(z + i, v);
    return v;
}

/* Over the vectors that hold kept elements. */
SD_INLINE vf apply(way w, const run *r, const room *own, const char *x, float *z, sd_kept kept) {
    vf max = vf_set(-INFINITY);
    for (int64_t i = kept.first / VL * VL; i < kept.end;) {
        if (i >= kept.first) {
            for (; i + WAYS * VL <= kept.end; i += WAYS * VL)
                max = vf_max(max, apply_whole(w, r, own, WAYS, x, z, i));
            for (; i + VL <= kept.end; i += VL)
                max = vf_max(max, apply_whole(w, r, own, 1, x, z, i));
        }
        if (i < kept.end)
            max = vf_max(max, apply_edge(w, r, own, x, z, i, kept));
        i += VL;
    }
    return max;
}

SD_INLINE void fill(float *z, int64_t i, int64_t end, vf value) {
    for (; i + WAYS * VL <= end; i += WAYS * VL)
        EACH (j, WAYS)
            vf_store(z + i + j * VL, value);
    for (; i + VL <= end; i += VL)
        vf_store(z + i, value);
}

SD_INLINE void rows_as(softdot_dtype in, bool unwinds, bool only_masks, const sd_softmax_math *math,
                       const sd_panel *given, const sd_overlay *overlay, const float *gain,
                       float *max) {
    const way w = {in, false, unwinds, only_masks};
    const sd_panel panel = *given;
    const sd_overlay o = *overlay;
    /* What the sum would hold for vectors that are masked whole, and so skips. */
    const vf skipped = vf_set(math->log && !unwinds ? -INFINITY : 0);
    vf each[VL] = {0};
    room own;
    for (int64_t row = 0; row < panel.rows; row++) {
        const sd_kept kept = sd_kept_of(&panel, o.kept, row);
        const run r = run_at(w, &o, unwinds || math->per_line, row, panel.width, &own);
        float *z = panel.values + row * panel.pitch;
        if (!only_masks) {
            const sd_softmax_factors *f = math->factors + (math->per_line ? row : 0);
            vf_store(own.gain, vf_set(unwinds ? gain[row] : f->early));
            vf_store(own.cap_gain, vf_set(f->cap_gain));
        }
        each[row % VL] =
            apply(w, &r, &own, unwinds ? (char *)z : panel.data + row * panel.row_stride, z, kept);
        if (!unwinds && (row % VL == VL - 1 || row == panel.rows - 1))
            vf_store(max + row / VL * VL, reduce_each(BY_MAX, each));
        if (o.kept) {
            fill(z, 0, kept.first, skipped);
            fill(z, sd_round_up(kept.end, VL), panel.pitch, skipped);
        }
    }
}

static void row_logits(const sd_softmax_math *math, const sd_panel *panel, const sd_overlay *o,
                       const float *gain, float *max) {
    if (gain)
        rows_as(SOFTDOT_F32, true, false, math, panel, o, gain, max);
    else if (o->capped || o->bias.data || math->per_line)
        SD_WITH_FLOAT_TYPE(math->in_type, rows_as, false, false, math, panel, o, gain, max);
    else
        SD_WITH_FLOAT_TYPE(math->in_type, rows_as, false, true, math, panel, o, gain, max);
}

SD_INLINE void columns_as(bool unwinds, const sd_softmax_math *math, const sd_panel *given,
                          const sd_overlay *o, const float *gain, float *max) {
    const way w = {SOFTDOT_F32, true, unwinds, false};
    const sd_panel panel = *given;
    const sd_kept *kept = o->kept;
    room own;
    for (int64_t c = 0; c < panel.pitch; c++) {
        const sd_softmax_factors *f =
            math->factors + (math->per_line ? sd_min(c, panel.width - 1) : 0);
        own.gain[c] = unwinds ? gain[c] : f->early;
        own.cap_gain[c] = f->cap_gain;
        if (!unwinds)
            max[c] = -INFINITY;
    }
    for (int32_t row = 0; row < panel.rows; row++) {
        const int64_t width = row == panel.rows - 1 ? panel.last_width : panel.width;
        const run r = run_at(w, o, unwinds || math->per_line, row, width, &own);
        float *z = panel.values + row * panel.pitch;
        apply(w, &r, &own, (const char *)z, z, (sd_kept){0, (int32_t)width});
#pragma omp simd
        for (int64_t c = 0; c < (kept ? width : 0); c++)
            z[c] = ((row >= kept[c].first) & (row < kept[c].end)) ? z[c] : unwinds ? 0 : -INFINITY;
        for (int64_t c = 0; c < panel.pitch && !unwinds; c += VL)
            vf_store(max + c, vf_max(vf_load(max + c), vf_load(z + c)));
    }
}

static void column_logits(const sd_softmax_math *math, const sd_panel *panel, const sd_overlay *o,
                          const float *gain, float *max) {
    gain ? columns_as(true, math, panel, o, gain, max)
         : columns_as(false, math, panel, o, gain, max);
}

void SD_AT_LEVEL(sd_install_logits)(sd_cpu_kernels *kernels) {
    kernels->row_logits = row_logits;
    kernels->column_logits = column_logits;
}
