/* The steps of backends/glue/problem.h, but for the sort and the bounds. Both backends run this
 * code. Those who share an item take its columns `first`, first + `apart`, and so on. */
#ifndef SOFTDOT_BACKENDS_GLUE_STEPS_H
#define SOFTDOT_BACKENDS_GLUE_STEPS_H

#include "backends/formats.h"
#include "backends/glue/problem.h"
#include "backends/scaled_dot/problem.h"
#include "backends/softmax/exp_log.h"

typedef struct sd_glue_part {
    const sd_glue_problem *p;
    int64_t item, first, apart;
} sd_glue_part;

#define SD_EACH_COLUMN(c, own, end) for (int64_t c = (own).first; (c) < (end); (c) += (own).apart)

/* ---- Rows ---- */

/* A grid from one row on. */
SD_INLINE sd_grid sd_from_row(sd_grid grid, int64_t row) {
    if (grid.data)
        grid.data += row * grid.row_stride;
    return grid;
}

/* A row of one of the chain's own buffers. */
SD_INLINE const float *sd_floats_in(sd_grid grid, int64_t row) {
    return (const float *)(grid.data + row * grid.row_stride);
}

SD_INLINE sd_grid sd_token_row(const sd_glue_problem *p, int view, int64_t token) {
    int64_t offset[SD_TOKEN_VIEWS];
    sd_loop_offsets(&p->token_loops, p->routing.first_token + token, SD_TOKEN_VIEWS, offset);
    sd_grid row = p->of_token[view];
    if (row.data)
        row.data += offset[view];
    return row;
}

SD_INLINE float sd_get_at(sd_grid row, int64_t column) {
    return row.data ? sd_load(row.type, row.data + column * row.column_stride, 0) : 0;
}

SD_INLINE void sd_put_at(sd_grid row, int64_t column, float value) {
    if (row.data)
        sd_store(row.type, row.data + column * row.column_stride, 0, value);
}

SD_INLINE int64_t sd_integer_at(sd_grid row, int64_t column) {
    return sd_load_integer(row.type, row.data + column * row.column_stride);
}

/* ---- Routing ---- */

/* Of a token's choices. It is the number of groups if that pair is dead. */
SD_INLINE int sd_group_among(const sd_routing *r, sd_grid choices, int64_t which) {
    if (!r->for_loss) {
        const int64_t choice = sd_integer_at(choices, which);
        return choice >= 0 && choice < r->groups ? (int)choice : r->groups;
    }
    bool dead = r->targets > 0;
    for (int64_t i = 0; i < r->targets; i++)
        dead &= sd_integer_at(choices, i) == r->ignore_index;
    return dead;
}

SD_INLINE int sd_group_of(const sd_glue_problem *p, int64_t pair) {
    const sd_routing *r = &p->routing;
    return sd_group_among(r, sd_token_row(p, SD_OF_CHOICES, pair / r->pairs), pair % r->pairs);
}

SD_INLINE bool sd_is_live(const sd_routing *r, int64_t slot) {
    return slot < r->bounds[r->groups];
}

SD_INLINE bool sd_is_bad_offset(const sd_glue_problem *p, int g) {
    const int64_t end = sd_integer_at(p->from, g);
    return end < (g ? sd_integer_at(p->from, g - 1) : 0) || end > p->routing.tokens;
}

/* Entry g of the routing's bounds. */
SD_INLINE int32_t sd_bound_from(const sd_glue_problem *p, int g, bool bad) {
    return g > p->routing.groups ? bad : g == 0 || bad ? 0 : (int32_t)sd_integer_at(p->from, g - 1);
}

/* ---- Moving rows ---- */

/* Copies as much of a run as wide accesses can, and gives its bytes. */
SD_INLINE int64_t sd_copy_run(sd_glue_part own, char *to, const char *from, int64_t bytes) {
#ifdef __CUDA_ARCH__
    const int pieces =
        ((uintptr_t)to | (uintptr_t)from) % 16 ? 0 : (int)sd_min(bytes / 16, 1 << 30);
    for (int first = (int)own.first; first < pieces; first += 4 * (int)own.apart) {
        uint4 piece[4] = {};
        for (int i = 0, at = first; i < 4; i++, at += (int)own.apart)
            piece[i] = at < pieces ? ((const uint4 *)from)[at] : piece[i];
        for (int i = 0, at = first; i < 4; i++, at += (int)own.apart)
            if (at < pieces)
                ((uint4 *)to)[at] = piece[i];
    }
    return INT64_C(16) * pieces;
#else
    (void)own;
    memcpy(to, from, (size_t)bytes);
    return bytes;
#endif
}

/* Elements of one type keep their bits. */
SD_INLINE void sd_move_row(sd_glue_part own, sd_grid to, sd_grid from) {
    const int bytes = sd_unit_bytes(to.type);
    const int64_t columns = own.p->columns;
    if (from.data && to.type != from.type) {
        SD_EACH_COLUMN (c, own, columns)
            sd_put_at(to, c, sd_get_at(from, c));
        return;
    }
    if (from.data && to.column_stride == bytes && from.column_stride == bytes)
        own.first += sd_copy_run(own, to.data, from.data, columns * bytes) / bytes;
    SD_EACH_COLUMN (c, own, columns)
        for (int byte = 0; byte < bytes; byte++)
            to.data[c * to.column_stride + byte] =
                (char)(from.data ? from.data[c * from.column_stride + byte] : 0);
}

SD_INLINE void sd_glue_move(sd_glue_part own) {
    const sd_glue_problem *p = own.p;
    const sd_routing *r = &p->routing;
    const int64_t slot = p->first_slot + own.item;
    sd_grid token = sd_token_row(p, SD_OF_ROWS, r->pair_in[slot] / r->pairs);
    if (p->step == SD_GLUE_SCATTER) {
        sd_move_row(own, token, sd_from_row(p->from, own.item));
        return;
    }
    token.data = p->clears && !sd_is_live(r, slot) ? NULL : token.data;
    sd_move_row(own, sd_from_row(p->to, own.item), token);
}

SD_INLINE void sd_glue_add(sd_glue_part own) {
    const sd_grid to = sd_from_row(own.p->to, own.item), from = sd_from_row(own.p->from, own.item),
                  second = sd_from_row(own.p->second, own.item);
    SD_EACH_COLUMN (c, own, own.p->columns)
        sd_put_at(to, c, sd_get_at(from, c) + sd_get_at(second, c));
}

/* The items before this one have nothing to do. */
SD_INLINE int64_t sd_first_glue_item(const sd_glue_problem *p) {
    const sd_routing *r = &p->routing;
    return p->step != SD_GLUE_FILL || r->bounds[r->groups + 1] ? 0
           : p->clears                                         ? r->bounds[r->groups]
                                                               : p->items;
}

SD_INLINE void sd_glue_fill(sd_glue_part own, bool bad) {
    SD_EACH_COLUMN (c, own, own.p->columns)
        sd_put_at(sd_from_row(own.p->to, own.item), c, bad ? sd_float(SD_F32_NAN) : 0);
}

/* A run of columns waits in registers for all of the token's pairs. The slots are looked up a few
 * at a time, so that a GPU's loads do not wait for each other. */
SD_INLINE void sd_glue_combine(sd_glue_part own) {
    enum { RUN = 8, PAIRS = 4 };
    const sd_glue_problem *p = own.p;
    const sd_routing *r = &p->routing;
    const sd_grid y = sd_token_row(p, SD_OF_ROWS, own.item),
                  weights = sd_token_row(p, SD_OF_WEIGHTS, own.item);
    const int32_t *slots = r->slot_of + own.item * r->pairs, live_slots = r->bounds[r->groups];
    for (int64_t start = own.first; start < p->columns; start += RUN * own.apart) {
        const int apart = (int)own.apart, left = (int)sd_min(p->columns - start, INT32_MAX);
        float sum[RUN] = {0};
        for (int64_t first = 0; first < r->pairs; first += PAIRS) {
            int32_t slot[PAIRS];
            float weight[PAIRS], term[PAIRS][RUN];
            for (int j = 0; j < PAIRS; j++)
                slot[j] = first + j < r->pairs ? slots[first + j] : live_slots;
            for (int j = 0; j < PAIRS; j++) {
                const bool live = slot[j] < live_slots;
                const float *from = sd_floats_in(p->from, live ? slot[j] : 0) + start;
                for (int i = 0, at = 0; i < RUN; i++, at += apart)
                    term[j][i] = live && at < left ? from[at] : 0;
            }
            for (int j = 0; j < PAIRS; j++)
                weight[j] =
                    weights.data && slot[j] < live_slots ? sd_get_at(weights, first + j) : 1;
            for (int j = 0; j < PAIRS; j++)
                for (int i = 0; i < RUN; i++)
                    sum[i] += weight[j] * term[j][i];
        }
        for (int i = 0; i < RUN; i++)
            if (start + i * own.apart < p->columns)
                sd_put_at(y, start + i * own.apart, sum[i]);
    }
}

/* ---- Activations ---- */

typedef struct sd_activated {
    float value, by_gate, by_up;
} sd_activated;

SD_INLINE sd_activated sd_activate(bool oss, float gate, float up) {
    const bool gate_held = oss && gate > SD_GPT_OSS_LIMIT,
               up_held = oss && fabsf(up) > SD_GPT_OSS_LIMIT;
    gate = gate_held ? SD_GPT_OSS_LIMIT : gate;
    up = (up_held ? copysignf(SD_GPT_OSS_LIMIT, up) : up) + (float)oss;
    const float t = oss ? SD_GPT_OSS_GAIN * gate : gate;
    /* The sigmoids of t and of -t, neither of which cancels. */
    const float e = expf(-fabsf(t)), high = 1 / (1 + e), low = e * high;
    const float open = t < 0 ? low : high;
    const sd_activated a = {gate * open * up, gate_held ? 0 : up * (open + t * low * high),
                            up_held ? 0 : gate * open};
    return a;
}

/* Returns the part's share of the gradient of the pair's weight, which is dy times the expert's
 * output. That output is not computed again: dy has already met the expert's matrix. */
SD_INLINE double sd_glue_activate_gradient(sd_glue_part own) {
    const sd_glue_problem *p = own.p;
    const sd_routing *r = &p->routing;
    if (!sd_is_live(r, own.item))
        return 0;
    const int64_t pair = r->pair_in[own.item];
    const float weight =
        sd_get_at(sd_token_row(p, SD_OF_WEIGHTS, pair / r->pairs), pair % r->pairs);
    const float *row = sd_floats_in(p->from, own.item);
    const float *upstream = sd_floats_in(p->second, own.item);
    const sd_grid to = sd_from_row(p->to, own.item),
                  weighted = sd_from_row(p->weighted_activation, own.item);
    double sum = 0;
    const bool oss = p->activation == SOFTDOT_ACTIVATION_GPT_OSS;
    const int64_t apart = oss ? 2 : 1, to_up = oss ? 1 : p->columns;
    /* A few columns at a time, so that a GPU's loads do not wait for each other. */
    enum { RUN = 4 };
    for (int64_t start = own.first; start < p->columns; start += RUN * own.apart) {
        float gate[RUN], up[RUN], given[RUN];
        for (int i = 0; i < RUN; i++) {
            const int64_t c = sd_min(start + i * own.apart, p->columns - 1);
            gate[i] = row[apart * c], up[i] = row[apart * c + to_up], given[i] = upstream[c];
        }
        for (int i = 0; i < RUN; i++) {
            const int64_t c = start + i * own.apart;
            if (c >= p->columns)
                break;
            const sd_activated a = sd_activate(oss, gate[i], up[i]);
            sd_put_at(to, apart * c, weight * given[i] * a.by_gate);
            sd_put_at(to, apart * c + to_up, weight * given[i] * a.by_up);
            sd_put_at(weighted, c, weight * a.value);
            sum += (double)given[i] * a.value;
        }
    }
    if (p->down_bias.data) {
        const sd_grid bias = sd_from_row(p->down_bias, sd_group_of(p, pair));
        SD_EACH_COLUMN (c, own, p->hidden)
            sum += (double)sd_get_at(sd_from_row(p->dy, own.item), c) * sd_get_at(bias, c);
    }
    if (own.first == 0)
        sd_put_at(sd_from_row(p->slot_weight, own.item), 0, weight);
    return sum;
}

/* ---- Any step ---- */

/* If sd_glue_has_sum, what all parts of an item return is added up and goes to sd_end_glue. */
SD_INLINE double sd_run_glue(sd_glue_step step, sd_glue_part own) {
    switch (step) {
    case SD_GLUE_BOUNDS:
    case SD_GLUE_SORT: break;
    case SD_GLUE_ADD: sd_glue_add(own); break;
    case SD_GLUE_FILL: sd_glue_fill(own, own.p->routing.bounds[own.p->routing.groups + 1]); break;
    case SD_GLUE_GATHER:
    case SD_GLUE_SCATTER: sd_glue_move(own); break;
    case SD_GLUE_ACTIVATE_GRADIENT: return sd_glue_activate_gradient(own);
    case SD_GLUE_COMBINE: sd_glue_combine(own); break;
    }
    return 0;
}

SD_INLINE bool sd_glue_has_sum(sd_glue_step step) {
    return step == SD_GLUE_ACTIVATE_GRADIENT;
}

SD_INLINE void sd_end_glue(const sd_glue_problem *p, int64_t item, double sum) {
    const int64_t pair = p->routing.pair_in[item], pairs = p->routing.pairs;
    sd_put_at(sd_token_row(p, SD_OF_DWEIGHTS, pair / pairs), pair % pairs, (float)sum);
}

#endif
