/* One row of a selection: its values, their order, and where its results go. */
#ifndef SOFTDOT_BACKENDS_SELECT_ROW_H
#define SOFTDOT_BACKENDS_SELECT_ROW_H

#include "backends/select/problem.h"
#include "backends/softmax/finish.h"

typedef struct sd_select_row {
    sd_line line;
    const sd_select *select;
    const char *x, *bias, *mask; /* the row's starts */
} sd_select_row;

SD_INLINE sd_select_row sd_select_row_of(sd_line l, const sd_select *select) {
    int64_t offset[SD_SOFTMAX_VIEWS];
    sd_loop_offsets(&l.p->lines, l.index, SD_SOFTMAX_VIEWS, offset);
    const sd_select_row r = {l, select, l.p->length ? l.p->data[SD_IN] + offset[SD_IN] : NULL,
                             sd_line_start(&l, SD_BIAS), sd_line_start(&l, SD_MASK)};
    return r;
}

/* x + bias, or -inf. Adding 0 leaves one kind of zero. */
SD_INLINE float sd_select_value(const sd_select_row *r, int64_t i) {
    const sd_optional_view *view = r->line.o->view;
    if (r->mask && !r->mask[i * view[SD_MASK].step])
        return -INFINITY;
    const float x = sd_load(r->line.p->in_type, r->x + i * r->line.p->step[SD_IN], 0);
    return (r->bias ? x + sd_load(view[SD_BIAS].type, r->bias + i * view[SD_BIAS].step, 0) : x) + 0;
}

/* Keys sort as integers as their values do, with NaN above all. */
SD_INLINE uint32_t sd_key_of(float value) {
    const uint32_t bits = sd_bits(value + 0);
    return isnan(value) ? UINT32_MAX : bits & SD_F32_SIGN ? ~bits : bits | SD_F32_SIGN;
}

SD_INLINE float sd_value_of(uint32_t key) {
    return sd_float(key & SD_F32_SIGN ? key ^ SD_F32_SIGN : ~key);
}

/* A class's rank among the others: by its value, and among equals the lower index is higher. */
SD_INLINE uint64_t sd_rank_of(float value, int64_t index) {
    return (uint64_t)sd_key_of(value) << 32 | (uint32_t)~index;
}

SD_INLINE int64_t sd_index_in(uint64_t rank) {
    return (uint32_t)~rank;
}

SD_INLINE float sd_value_in(uint64_t rank) {
    return sd_value_of((uint32_t)(rank >> 32));
}

/* NULL if the view has no data. */
SD_INLINE char *sd_select_at(const sd_select_row *r, int view, int64_t i) {
    const sd_optional_view *v = &r->select->view[view];
    return v->data ? v->data + sd_offset_in(&r->line, v) + i * v->step : NULL;
}

SD_INLINE void sd_put_token(const sd_select_row *r, int64_t i, int64_t token, double weight) {
    char *to = sd_select_at(r, SD_TOKENS, i), *weight_to = sd_select_at(r, SD_TOKEN_WEIGHTS, i);
    if (r->select->view[SD_TOKENS].type == SOFTDOT_I32)
        *(int32_t *)to = (int32_t)token;
    else
        *(int64_t *)to = token;
    if (weight_to)
        sd_store_result(SOFTDOT_F32, weight_to, weight);
}

/* ---- Top-k ---- */

/* exp(value - max) for a row whose largest value is finite. */
SD_INLINE double sd_top_weight(float value, float max) {
    return sd_weight((double)value - max);
}

/* Writes the i-th largest. `sum` is of the weights over which they are normalised. */
SD_INLINE void sd_put_top(const sd_select_row *r, int64_t i, uint64_t rank, float max, double sum) {
    const float value = sd_value_in(rank);
    sd_put_token(r, i, sd_index_in(rank),
                 !isfinite(max)   ? NAN
                 : r->select->log ? (double)value - max - sd_log_sum(sum)
                                  : sd_top_weight(value, max) / sum);
}

#endif
