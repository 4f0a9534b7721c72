/* Kernels that apply a bias and masks on the way into a panel's floats. */
#define SD_ALWAYS_FUSE
#include "cpu/simd/vector.h"

#define TOGETHER 4 /* vectors that share the branches on what there is to apply */

/* The bias and mask of one row of a panel, both contiguous. Either may be NULL. */
typedef struct row_overlay {
    const char *bias;
    const uint8_t *mask;
    bool f32_bias; /* if not, it has the input's type */
    vf scale;
    float fill;
} row_overlay;

/* Room for rows that are not contiguous. */
typedef struct copies {
    _Alignas(SD_CACHE_LINE) float bias[SD_LINE_BLOCK];
    uint8_t mask[SD_LINE_BLOCK];
} copies;

static void copy_bias(const sd_overlay *o, const char *from, int64_t count, float *to) {
    if (o->bias.column_stride != 0) {
        SD_WITH_FLOAT_TYPE(o->bias_type, load_run, to, from, o->bias.column_stride, count, 0);
        return;
    }
    const vf value = vf_set(sd_load(o->bias_type, from, 0));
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
SD_INLINE row_overlay overlay_at(softdot_dtype in, const sd_overlay *o, int64_t row, int64_t width,
                                 copies *room) {
    row_overlay r = {NULL, NULL, o->bias_type == SOFTDOT_F32, vf_set(o->scale), o->fill};
    if (o->bias.data) {
        r.bias = o->bias.data + row * o->bias.row_stride;
        if (o->bias.column_stride != sd_unit_bytes(o->bias_type) ||
            !(r.f32_bias || o->bias_type == in)) {
            if (row == 0 || o->bias.row_stride != 0)
                copy_bias(o, r.bias, width, room->bias);
            r.bias = (const char *)room->bias;
            r.f32_bias = true;
        }
    }
    if (o->mask.data) {
        r.mask = (const uint8_t *)o->mask.data + row * o->mask.row_stride;
        if (o->mask.column_stride != 1) {
            if (row == 0 || o->mask.row_stride != 0)
                copy_mask(r.mask, o->mask.column_stride, width, room->mask);
            r.mask = room->mask;
        }
    }
    return r;
}

/* Stores `count` whole vectors from element i on, and returns their maximum. */
SD_INLINE vf apply_whole(softdot_dtype in, const row_overlay *o, int count, const char *x, float *z,
                         int64_t i) {
    vf v[TOGETHER];
    EACH (j, count)
        v[j] = load_at(in, x, i + j * VL);
    if (o->bias && (in == SOFTDOT_F32 || o->f32_bias))
        EACH (j, count)
            v[j] = vf_fma(v[j], o->scale, load_at(SOFTDOT_F32, o->bias, i + j * VL));
    else if (o->bias)
        EACH (j, count)
            v[j] = vf_fma(v[j], o->scale, load_at(in, o->bias, i + j * VL));
    if (o->mask)
        EACH (j, count)
            v[j] = vf_keep(o->mask + i + j * VL, v[j], vf_set(o->fill));
    EACH (j, count)
        vf_store(z + i + j * VL, v[j]);
    return count == 1 ? v[0] : vf_max(vf_max(v[0], v[1]), vf_max(v[2], v[3]));
}

/* The same for the last vector, which is filled up. */
SD_INLINE vf apply_last(softdot_dtype in, const row_overlay *o, const char *x, float *z, int64_t i,
                        int64_t end) {
    vf v = load_until(in, x, i, end, o->fill);
    if (o->bias)
        v = vf_fma(v, o->scale,
                   o->f32_bias ? load_until(SOFTDOT_F32, o->bias, i, end, 0)
                               : load_until(in, o->bias, i, end, 0));
    vf_store(z + i, v);
    if (!o->mask)
        return v;
    uint8_t bytes[VL];
    EACH (lane, VL)
        bytes[lane] = o->mask[sd_min(i + lane, end - 1)];
    v = vf_keep(bytes, v, vf_set(o->fill));
    vf_store(z + i, v);
    return v;
}

SD_INLINE vf apply(softdot_dtype in, const row_overlay *o, const char *x, float *z, int64_t count) {
    vf max = vf_set(-INFINITY);
    int64_t i = 0;
    for (; i + TOGETHER * VL <= count; i += TOGETHER * VL)
        max = vf_max(max, apply_whole(in, o, TOGETHER, x, z, i));
    for (; i + VL <= count; i += VL)
        max = vf_max(max, apply_whole(in, o, 1, x, z, i));
    return i < count ? vf_max(max, apply_last(in, o, x, z, i, count)) : max;
}

SD_INLINE void load_as(softdot_dtype in, const sd_panel *given, const sd_overlay *overlay,
                       float *max) {
    const sd_panel panel = *given;
    const vf skipped = vf_set(overlay->skipped);
    copies room;
    for (int64_t r = 0; r < panel.rows; r++) {
        const int64_t count = sd_kept_width(&panel, overlay->kept, r);
        const row_overlay o = overlay_at(in, overlay, r, panel.width, &room);
        float *z = panel.values + r * panel.pitch;
        max[r] = vf_largest(apply(in, &o, panel.data + r * panel.row_stride, z, count));
        for (int64_t i = sd_round_up(count, VL); i < panel.pitch; i += VL)
            vf_store(z + i, skipped);
    }
}

static void lines_load(softdot_dtype dtype, const sd_panel *panel, const sd_overlay *overlay,
                       float *max) {
    SD_WITH_FLOAT_TYPE(dtype, load_as, panel, overlay, max);
}

static void panel_overlay(const sd_panel *given, const sd_overlay *overlay, float *max) {
    const sd_panel panel = *given;
    const int32_t *kept = overlay->kept;
    const float fill = overlay->fill;
    copies room;
    for (int64_t c = 0; c < panel.pitch; c += VL)
        vf_store(max + c, vf_set(-INFINITY));
    for (int64_t r = 0; r < panel.rows; r++) {
        const int64_t width = r == panel.rows - 1 ? panel.last_width : panel.width;
        const row_overlay o = overlay_at(SOFTDOT_F32, overlay, r, width, &room);
        float *z = panel.values + r * panel.pitch;
        if (o.bias || o.mask)
            apply(SOFTDOT_F32, &o, (const char *)z, z, width);
        if (kept) {
#pragma omp simd
            for (int64_t c = 0; c < width; c++)
                z[c] = (int32_t)r < kept[c] ? z[c] : fill;
        }
        for (int64_t c = 0; c < panel.pitch; c += VL)
            vf_store(max + c, vf_max(vf_load(max + c), vf_load(z + c)));
    }
}

void SD_AT_LEVEL(sd_install_overlay)(sd_cpu_kernels *kernels) {
    kernels->lines_load = lines_load;
    kernels->panel_overlay = panel_overlay;
}
