/* The steps of a loss from hidden states. The logits exist one block at a time:
 *
 *                 chunks of classes
 *               +-------+-------+---+      Rows are sorted so that the ignored ones come last, and
 *       tiles   | block |       |   |      a tile gathers all that it needs of its rows. Each block
 *       of      +-------+-------+---+      is then a slice of a vocabulary to the steps in loss.h.
 *       rows    |       |       |   |
 *               +-------+-------+---+
 *
 * Going backward, a chunk sums its part of dweight over the tiles, while dhidden sums over the
 * chunks. If dhidden's sums do not fit, each of the two gets a sweep of its own.
 *
 * A host stops after the last row that is not ignored. A GPU's host does not know that row, so the
 * ignored ones become zeros, and the products are told where on the device to find it. */
#include "api/contraction.h"
#include "api/linear_loss_walk.h"

#define HALVINGS 4 /* that a last tile can undergo */
#define LEAST_TILE INT64_C(64)
#define FUSED_CHUNKS 32 /* whose parts take one byte for each class of a single chunk */

typedef sd_loss_walk walk;

/* ---- Sizes ---- */

/* The most rows in a tile whose buffers fit the workspace. Of 512 MiB, a product takes 124. */
static int64_t rows_that_fit(const walk *w, const sd_device *device, bool several_tiles) {
    const sd_linear_loss *l = w->l;
    const int64_t stats = SOFTDOT_LOSS_STATS(w->all.loss.targets) * (int64_t)sizeof(double);
    const int64_t hidden_sums = l->dhidden.count ? 4 * l->depth : 0;
    const bool overlays =
        sd_is_present(&w->all.view[SD_LOGIT_BIAS]) || sd_is_present(&w->all.view[SD_LOGIT_MASK]);
    const bool decodes =
        l->dhidden.count && (l->weight.scales.data || sd_is_quantized(l->weight.elements.dtype));
    const int64_t fixed = l->tokens * (stats + 24 + (w->one_sweep ? hidden_sums : 0)) +
                          (decodes ? device->buffer_bytes : 0) +
                          (l->dweight.count && several_tiles ? 4 * w->chunk * l->depth : 0);
    const int64_t of_row = w->chunk * (w->fused ? 2 : 4 + 2 * l->backward + 5 * overlays) +
                           l->depth * sd_unit_bytes(l->hidden.dtype) + 4 * stats + 128 +
                           (w->one_sweep ? 0 : hidden_sums);
    return (device->chain_bytes / 128 * 97 - fixed) / of_row;
}

/* A chunk's sums take at most an eighth of the workspace. A host keeps a block in its caches, while
 * a GPU wants few and large ones. */
static void choose_sizes(walk *w, const sd_chain *chain) {
    const sd_linear_loss *l = w->l;
    const sd_device *device = sd_chain_device(chain);
    w->chunk = SD_BAND_ROWS;
    while (16 * w->chunk * w->chunk <= device->buffer_bytes &&
           8 * w->chunk * l->depth <= device->chain_bytes / 8)
        w->chunk *= 2;
    w->one_sweep = !l->dhidden.count || ((l->dweight.count || l->dbias.count) &&
                                         4 * l->tokens * l->depth <= device->chain_bytes / 32 * 15);
    const int64_t block = sd_chain_is_on_host(chain) ? w->chunk * w->chunk / 2
                                                     : device->buffer_bytes / (w->fused ? 1 : 2),
                  most = sd_max(block / w->chunk, LEAST_TILE);
    w->tile = most;
    if (sd_min(l->tokens, most) > rows_that_fit(w, device, l->tokens > most))
        w->tile = sd_max(rows_that_fit(w, device, true) / LEAST_TILE, 1) * LEAST_TILE;
    /* Few rows take wider chunks, unless their bits must not depend on their number. */
    const bool widens = !w->all.loss.reproducible && !(l->backward && l->weight.scales.data);
    while (widens && l->tokens <= w->tile && w->chunk < l->classes &&
           2 * w->chunk * sd_max(l->tokens, LEAST_TILE) <= block) {
        walk wider = *w;
        wider.chunk *= 2;
        if (rows_that_fit(&wider, device, false) < l->tokens)
            break;
        w->chunk = wider.chunk;
    }
}

/* ---- One block ---- */

static softdot_status gather(sd_chain *chain, const walk *w, sd_view from, sd_view *to) {
    *to = sd_chain_matrix(chain, from.dtype, w->rows, from.shape[from.rank - 1]);
    return sd_gather(chain, &w->routing, w->first, *to, &from, false);
}

static softdot_status open_tile(sd_chain *chain, walk *w) {
    static const int of_rows[] = {SD_TARGETS, SD_DRESULTS, SD_DENTROPY, SD_LOGIT_SCALE};
    w->rows = sd_min(w->tile, w->end - w->first);
    w->own = w->all;
    memset(w->own.view, 0, sizeof w->own.view);
    for (int i = 0; i < 4; i++)
        if (sd_is_present(&w->all.view[of_rows[i]]))
            SD_TRY(gather(chain, w, w->all.view[of_rows[i]], &w->own.view[of_rows[i]]));
    /* An ignored row's gradient is 0, which must not meet a NaN here. */
    w->hidden = sd_chain_matrix(chain, w->l->hidden.dtype, w->rows, w->l->depth);
    return sd_gather(chain, &w->routing, w->first, w->hidden, &w->l->hidden, true);
}

static softdot_status place_overlay(sd_chain *chain, walk *w, int role) {
    const sd_view *whole = &w->all.view[role];
    if (!sd_is_present(whole))
        return SOFTDOT_OK;
    const int last = whole->rank - 1;
    const sd_view part = sd_slice_of(*whole, last, w->first_class, w->classes);
    for (int d = 0; d < last; d++)
        if (part.stride[d] != 0)
            return gather(chain, w, part, &w->own.view[role]);
    w->own.view[role] = (sd_view){part.name,
                                  part.data,
                                  part.dtype,
                                  2,
                                  w->rows * w->classes,
                                  {w->rows, w->classes},
                                  .stride = {0, part.stride[last]}};
    return SOFTDOT_OK;
}

static void open_block(walk *w, int64_t most_classes) {
    w->classes = sd_min(most_classes, w->l->classes - w->first_class);
    w->own.loss.first_class = w->all.loss.first_class + w->first_class;
    w->own.loss.continues = w->first_class > 0;
    w->weight = sd_operand_rows(w->l->weight, w->first_class, w->classes);
}

static softdot_status compute_logits(sd_chain *chain, walk *w) {
    const sd_linear_loss *l = w->l;
    SD_TRY(place_overlay(chain, w, SD_LOGIT_BIAS));
    SD_TRY(place_overlay(chain, w, SD_LOGIT_MASK));
    w->own.view[SD_LOGITS] = sd_chain_matrix(chain, SOFTDOT_F32, w->rows, w->classes);
    const sd_view bias = sd_slice_of(l->bias, 0, w->first_class, w->classes);
    return sd_multiply(chain, sd_floats_operand(w->hidden), w->weight, w->own.view[SD_LOGITS],
                       l->bias.count ? &bias : NULL,
                       (sd_dot_mode){.reproducible = w->all.loss.reproducible,
                                     .zeros = sd_ignored_rows(w, false)});
}

/* ---- Forward ---- */

/* The statistics as plain numbers. */
static sd_view numbers_of(const walk *w, sd_view stats) {
    stats.shape[stats.rank - 1] = SOFTDOT_LOSS_STATS(w->all.loss.targets);
    stats.stride[stats.rank - 1] = sizeof(double);
    return stats;
}

static softdot_status measure_block(sd_chain *chain, walk *w) {
    SD_TRY(compute_logits(chain, w));
    return sd_measure_rows(chain, &w->own);
}

static softdot_status measure_tile(sd_chain *chain, walk *w) {
    SD_TRY(open_tile(chain, w));
    sd_view *view = w->own.view;
    view[SD_LOGITS] = w->hidden;
    const sd_view whole = sd_stats_scratch(chain, &w->own), part = sd_stats_scratch(chain, &w->own);
    const int64_t mark = sd_chain_mark(chain), chunk = w->chunk * (w->fused ? FUSED_CHUNKS : 1);
    for (w->first_class = 0; w->first_class < w->l->classes; w->first_class += chunk) {
        open_block(w, chunk);
        view[SD_ROW_STATS] = part;
        SD_TRY((w->fused ? sd_measure_fused : measure_block)(chain, w));
        view[SD_ROW_STATS] = whole, view[SD_GIVEN_STATS] = part, w->own.loss.slices = 1;
        SD_TRY(sd_loss_steps(chain, &w->own, SD_LOSS_MERGE));
        sd_chain_free_buffers(chain, mark);
    }
    const sd_view to = numbers_of(w, w->all.view[SD_ROW_STATS]);
    return sd_scatter(chain, &w->routing, w->first, numbers_of(w, whole), &to);
}

static softdot_status measure_tiles(sd_chain *chain, walk *w) {
    const int64_t mark = sd_chain_mark(chain);
    for (w->first = 0; w->first < w->end && w->l->classes > 0; w->first += w->tile) {
        SD_TRY(measure_tile(chain, w));
        sd_chain_free_buffers(chain, mark);
    }
    return SOFTDOT_OK;
}

/* ---- Backward ---- */

/* f32 sums of the gradients. One that this sweep does not make is absent. */
typedef struct sums {
    int64_t first, end; /* slots */
    sd_view hidden, scale, weight, bias;
    bool writes_weight; /* one tile has all rows, so dweight needs no sums */
} sums;

static softdot_status accumulate(sd_chain *chain, sd_contraction term) {
    const int64_t mark = sd_chain_mark(chain);
    SD_TRY(term.sum.count ? sd_contract(chain, &term) : SOFTDOT_OK);
    sd_chain_free_buffers(chain, mark);
    return SOFTDOT_OK;
}

static softdot_status open_tile_backward(sd_chain *chain, walk *w, const sums *s) {
    SD_TRY(open_tile(chain, w));
    sd_view *view = w->own.view;
    SD_TRY(gather(chain, w, numbers_of(w, w->all.view[SD_ROW_STATS]), &view[SD_GIVEN_STATS]));
    w->own.loss.slices = 1;
    view[SD_LOGITS] = w->hidden;
    view[SD_ROW_STATS] = sd_stats_scratch(chain, &w->own);
    view[SD_ROW_GRADIENT] = sd_gradient_scratch(chain, &w->own);
    view[SD_ROW_DSCALE] = sd_slice_of(s->scale, 0, w->first - s->first, w->rows);
    return SOFTDOT_OK;
}

/* Products of bf16 are several times faster than those of f32. A GPU rounds the gradient as it
 * writes it, unless the bias needs it whole. */
static softdot_status find_dlogits(sd_chain *chain, walk *w, const sums *s, sd_view *dlogits) {
    const softdot_dtype weight = w->weight.elements.dtype;
    const bool narrows =
        w->hidden.dtype == SOFTDOT_BF16 && weight != SOFTDOT_F32 && weight != SOFTDOT_F16;
    const bool directly = narrows && !s->bias.count && !sd_chain_is_on_host(chain);
    SD_TRY(compute_logits(chain, w));
    const sd_view wide = w->own.view[SD_LOGITS];
    *dlogits = narrows ? sd_chain_matrix(chain, SOFTDOT_BF16, w->rows, w->classes) : wide;
    w->own.view[SD_DLOGITS] = directly ? *dlogits : wide;
    SD_TRY(sd_rows_gradient(chain, &w->own));
    if (s->bias.count) {
        sd_view ones;
        SD_TRY(sd_chain_ones(chain, w->rows, 1, &ones));
        SD_TRY(accumulate(chain, (sd_contraction){sd_slice_of(s->bias, 0, 0, w->classes),
                                                  sd_transposed(wide), sd_floats_operand(ones),
                                                  .adds = w->first > 0}));
    }
    return narrows && !directly ? sd_convert(chain, sd_floats_operand(wide), *dlogits) : SOFTDOT_OK;
}

static softdot_status differentiate_block(sd_chain *chain, walk *w, const sums *s) {
    sd_view dlogits;
    open_block(w, w->chunk);
    SD_TRY(w->fused ? sd_find_dlogits_fused(chain, w, &dlogits)
                    : find_dlogits(chain, w, s, &dlogits));
    SD_TRY(
        accumulate(chain, (sd_contraction){sd_slice_of(s->hidden, 0, w->first - s->first, w->rows),
                                           dlogits, w->weight, .adds = w->first_class > 0,
                                           .zeros = sd_ignored_rows(w, false)}));
    const sd_view of_classes = s->writes_weight
                                   ? sd_slice_of(w->l->dweight, 0, w->first_class, w->classes)
                                   : sd_slice_of(s->weight, 0, 0, w->classes);
    return accumulate(chain, (sd_contraction){of_classes, sd_transposed(dlogits),
                                              sd_floats_operand(w->hidden), .adds = w->first > 0,
                                              .zeros = sd_ignored_rows(w, true)});
}

static sd_view sums_for(sd_chain *chain, bool wanted, const sd_view *gradient, int64_t rows,
                        int64_t columns) {
    return wanted && gradient->count ? sd_chain_matrix(chain, SOFTDOT_F32, rows, columns)
                                     : (sd_view){.name = NULL};
}

/* Rounds a chunk's sums into its part of a gradient [classes, ...]. */
static softdot_status write_chunk(sd_chain *chain, const walk *w, const sd_view *sum,
                                  sd_view gradient) {
    if (gradient.count == 0)
        return SOFTDOT_OK;
    if (gradient.rank == 1)
        gradient.shape[gradient.rank++] = 1;
    const int64_t classes = sd_min(w->chunk, w->l->classes - w->first_class);
    return sd_add_rows(chain, sd_slice_of(gradient, 0, w->first_class, classes),
                       w->end > 0 ? sum : NULL, NULL);
}

static softdot_status sweep(sd_chain *chain, walk *w, int64_t first, int64_t end, bool for_rows,
                            bool for_classes) {
    const sd_linear_loss *l = w->l;
    const sd_view *dscale = &w->all.view[SD_ROW_DSCALE];
    const int64_t start = sd_chain_mark(chain), classes = sd_min(w->chunk, l->classes);
    sums s = {first, end, .hidden = sums_for(chain, for_rows, &l->dhidden, end - first, l->depth)};
    s.scale = sums_for(chain, for_rows, dscale, end - first, 1);
    s.writes_weight = for_classes && l->tokens <= w->tile && end > 0;
    s.weight = sums_for(chain, for_classes && l->tokens > w->tile, &l->dweight, classes, l->depth);
    s.bias = sums_for(chain, for_classes, &l->dbias, classes, 1);
    const bool stays_open = end > first && end - first <= w->tile;
    w->first = first;
    SD_TRY(stays_open ? open_tile_backward(chain, w, &s) : SOFTDOT_OK);
    const int64_t mark = sd_chain_mark(chain);
    for (w->first_class = 0; w->first_class < l->classes; w->first_class += w->chunk) {
        for (w->first = first; w->first < end; w->first += w->tile) {
            SD_TRY(stays_open ? SOFTDOT_OK : open_tile_backward(chain, w, &s));
            SD_TRY(differentiate_block(chain, w, &s));
            sd_chain_free_buffers(chain, mark);
        }
        SD_TRY(for_classes && !s.writes_weight ? write_chunk(chain, w, &s.weight, l->dweight)
                                               : SOFTDOT_OK);
        SD_TRY(for_classes ? write_chunk(chain, w, &s.bias, l->dbias) : SOFTDOT_OK);
    }
    SD_TRY(s.hidden.count ? sd_scatter(chain, &w->routing, first, s.hidden, &l->dhidden)
                          : SOFTDOT_OK);
    SD_TRY(s.scale.count ? sd_scatter(chain, &w->routing, first, s.scale, dscale) : SOFTDOT_OK);
    sd_chain_free_buffers(chain, start);
    return SOFTDOT_OK;
}

static softdot_status clear_rows(sd_chain *chain, const walk *w, int64_t first, const sd_view *to) {
    const sd_view zeros = {
        .rank = 2, .shape = {w->l->tokens - first, to->count ? to->shape[to->rank - 1] : 0}};
    return to->count ? sd_scatter(chain, &w->routing, first, zeros, to) : SOFTDOT_OK;
}

static softdot_status differentiate(sd_chain *chain, walk *w) {
    const sd_linear_loss *l = w->l;
    const int64_t end = l->classes > 0 ? w->end : 0;
    SD_TRY(clear_rows(chain, w, end, &l->dhidden));
    SD_TRY(clear_rows(chain, w, end, &w->all.view[SD_ROW_DSCALE]));
    if (w->one_sweep)
        return sweep(chain, w, 0, end, true, true);
    if (l->dweight.count || l->dbias.count)
        SD_TRY(sweep(chain, w, 0, end, false, true));
    const bool for_rows = l->dhidden.count || w->all.view[SD_ROW_DSCALE].count;
    for (int64_t first = 0; first < end && for_rows; first += w->tile)
        SD_TRY(sweep(chain, w, first, sd_min(first + w->tile, end), true, false));
    return SOFTDOT_OK;
}

/* ---- The whole call ---- */

/* Only a host can see how many rows are left. Its last tile shrinks by halves, and each such size
 * is planned. */
static softdot_status over_live_rows(sd_chain *chain, walk *w,
                                     softdot_status (*pass)(sd_chain *, walk *)) {
    const int32_t *bounds = sd_chain_peek(chain, w->routing.bounds);
    const int64_t tokens = w->l->tokens, live = bounds ? bounds[1] : tokens, rest = live % w->tile;
    int64_t last = rest ? w->tile : 0;
    for (int i = 0; i < HALVINGS && last / 2 >= rest; i++)
        last /= 2;
    w->end = sd_min(live - rest + last, tokens);
    SD_TRY(pass(chain, w));
    for (int i = 1; i <= HALVINGS && sd_chain_will_peek(chain); i++) {
        w->end = sd_min(w->tile >> i, tokens);
        SD_TRY(pass(chain, w));
    }
    return SOFTDOT_OK;
}

softdot_status sd_linear_loss_steps(sd_chain *chain, const void *argument) {
    const sd_linear_loss *l = argument;
    walk w = {l, l->rows,
              .routing = {0, l->tokens, 1, 1, .for_loss = true,
                          .targets = l->rows.entropy ? 0 : l->rows.loss.targets,
                          .ignore_index = l->rows.loss.ignore_index}};
    sd_loss_rows *all = &w.all;
    const bool given = sd_is_present(&all->view[SD_GIVEN_STATS]),
               only_stats = sd_is_present(&all->view[SD_ROW_STATS]);
    SD_TRY(sd_can_fuse_loss(chain, &w, &w.fused));
    choose_sizes(&w, chain);
    if (!only_stats)
        all->view[SD_ROW_STATS] = sd_stats_scratch(chain, all);
    /* Without slices this leaves empty statistics, which the ignored rows keep. */
    all->loss.slices = given ? all->loss.slices : 0;
    SD_TRY(sd_loss_steps(chain, all, SD_LOSS_MERGE));
    if (l->backward || !given) {
        sd_take_routing(chain, &w.routing);
        SD_TRY(sd_sort_pairs(chain, &w.routing, &all->view[SD_TARGETS]));
    }
    if (!given)
        SD_TRY(over_live_rows(chain, &w, measure_tiles));
    if (!l->backward)
        return only_stats ? SOFTDOT_OK : sd_write_results(chain, all, 0);
    SD_TRY(sd_count_rows(chain, all));
    return over_live_rows(chain, &w, differentiate);
}
