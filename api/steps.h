/* Steps that several chains take. Their views have rank 2, unless one is said to have more. */
#ifndef SOFTDOT_API_STEPS_H
#define SOFTDOT_API_STEPS_H

#include "api/chain.h"
#include "api/problems.h"

/* ---- Views ---- */

static inline bool sd_is_present(const sd_view *view) {
    return view->name != NULL;
}

/* An operand that holds its views. */
typedef struct sd_own_operand {
    sd_view elements, scales, tensor_scale;
    bool swizzled;
    sd_blocks blocks;
} sd_own_operand;

static inline sd_checked_operand sd_parts_of(sd_own_operand *o) {
    return (sd_checked_operand){&o->elements, &o->scales, &o->tensor_scale, o->swizzled, o->blocks};
}

softdot_status sd_check_own_operand(const softdot_operand *operand, sd_operand_names names,
                                    sd_own_operand *own);
sd_own_operand sd_floats_operand(sd_view floats);

/* With leading axes of 1. */
sd_view sd_with_rank(const sd_view *view, int rank);
sd_view sd_transposed(sd_view view);
/* Of axis `d`. */
sd_view sd_slice_of(sd_view view, int d, int64_t first, int64_t count);

/* Some rows of each matrix, and some columns. Both start on a multiple of SD_BAND_ROWS. */
sd_own_operand sd_operand_rows(sd_own_operand operand, int64_t first, int64_t count);
sd_own_operand sd_operand_columns(sd_own_operand operand, int64_t first, int64_t count);

/* A bias that broadcasts to [groups, columns], and the same as [groups, 1, columns]. */
softdot_status sd_check_group_bias(const softdot_tensor *tensor, const char *name, int64_t groups,
                                   int64_t columns, sd_view *view);
sd_view sd_bias_of_groups(const sd_view *bias);

/* Scratch whose rows keep the alignment that fast kernels need. */
sd_view sd_chain_matrix(sd_chain *chain, softdot_dtype type, int64_t rows, int64_t columns);
softdot_status sd_chain_ones(sd_chain *chain, int64_t rows, int64_t columns, sd_view *ones);

/* ---- Products ---- */

/* Decodes or rounds an operand of any rank. */
softdot_status sd_convert(sd_chain *chain, sd_own_operand from, sd_view to);

/* c = a times the transpose of b, plus the bias unless that is NULL. The others broadcast to c,
 * which may have any rank. With groups along the rows, b and the bias have an axis of groups in
 * front, and along K, c and the bias have. */
softdot_status sd_multiply(sd_chain *chain, sd_own_operand a, sd_own_operand b, sd_view c,
                           const sd_view *bias, sd_dot_mode mode);

/* Whether the backend takes that product, which it need not in every mode. An empty one gives
 * false. */
softdot_status sd_can_multiply(sd_chain *chain, sd_own_operand a, sd_own_operand b, sd_view c,
                               sd_dot_mode mode, bool *can);

/* c = a times b[G, K, N] itself, in the rows of each group, if the backend has a kernel that sums
 * across a quantised b's blocks. */
softdot_status sd_try_untransposed(sd_chain *chain, sd_view a, sd_own_operand b, sd_view c,
                                   const int32_t *bounds, bool *done);

/* sums[g] = the transpose of group g's rows of `left`, times those of `right`. With `adds`, that is
 * added to them. */
softdot_status sd_sum_groups(sd_chain *chain, sd_view left, sd_view right, sd_view sums, bool adds,
                             const int32_t *bounds);

/* ---- Glue ---- */

sd_grid sd_grid_of(const sd_view *view);

/* Starts a problem with up to SD_TOKEN_VIEWS views [..., columns] of the model's leading shape. */
sd_glue_problem sd_glue_on_tokens(const sd_routing *routing, const sd_view *model,
                                  const sd_view *const *of_token);
softdot_status sd_chain_glue(sd_chain *chain, sd_glue_problem glue, sd_glue_step step,
                             int64_t items, int64_t columns);

/* Gives a routing its scratch, for as many tokens as it has now. */
void sd_take_routing(sd_chain *chain, sd_routing *routing);
softdot_status sd_sort_pairs(sd_chain *chain, const sd_routing *routing, const sd_view *choices);
/* Between the slots from `first` on, and a view [..., columns] of tokens. */
softdot_status sd_gather(sd_chain *chain, const sd_routing *routing, int64_t first, sd_view to,
                         const sd_view *tokens, bool clears);
softdot_status sd_scatter(sd_chain *chain, const sd_routing *routing, int64_t first, sd_view from,
                          const sd_view *tokens);
/* Each of the two may be NULL for zeros. */
softdot_status sd_add_rows(sd_chain *chain, sd_view to, const sd_view *from, const sd_view *second);

#endif
