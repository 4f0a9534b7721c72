/* The options of a softmax call: their checks, and the views that they add to it. */
#ifndef SOFTDOT_API_SOFTMAX_OPTIONS_H
#define SOFTDOT_API_SOFTMAX_OPTIONS_H

#include "api/dispatch.h"

/* A call while its arguments are checked. */
typedef struct sd_softmax_call {
    sd_call call;
    sd_problem problem;
    sd_stage stage;
    softdot_softmax_options given; /* with an axis that is not negative */
    /* Each role has at most one view, so `views` cannot run out. An absent option's is NULL. */
    sd_view *main[SD_SOFTMAX_VIEWS], *optional[SD_OPTION_VIEWS];
    sd_view views[SD_SOFTMAX_VIEWS + SD_OPTION_VIEWS];
} sd_softmax_call;

/* The input's type, or F32 beside 16 bits. */
static inline unsigned sd_types_beside(softdot_dtype input) {
    return SD_TYPE(input) | (sd_dtype_bits(input) == 16 ? SD_TYPE(SOFTDOT_F32) : 0);
}

/* Checks the call's next view, and gives it a role. Outputs must come first. */
static inline softdot_status sd_add_view(sd_softmax_call *c, const softdot_tensor *tensor,
                                         const char *name, unsigned types, sd_view **role) {
    *role = &c->views[c->call.count++];
    return sd_check_view(tensor, name, types, *role);
}

/* The same for a view with one value for each line: results, or an input that may broadcast. */
softdot_status sd_add_line_values(sd_softmax_call *c, const softdot_tensor *tensor,
                                  const char *name, int role);
softdot_status sd_add_line_input(sd_softmax_call *c, const softdot_tensor *tensor, const char *name,
                                 int role);

/* These come in this order, once the input is known. The first also settles the finish. */
softdot_status sd_read_softmax_options(sd_softmax_call *c, const softdot_softmax_options *options);
softdot_status sd_add_option_outputs(sd_softmax_call *c);
softdot_status sd_add_option_inputs(sd_softmax_call *c);

/* Fills in all of `o` but its views, or returns false if no option has any effect. */
bool sd_settle_options(const sd_softmax_call *c, sd_softmax_options *o);

#define SD_MORE_VIEWS 11
_Static_assert(SD_LOSS_VIEWS <= SD_MORE_VIEWS && SD_SELECT_VIEWS <= SD_MORE_VIEWS, "they must fit");

/* Completes the problem. `o` is NULL for a plain softmax. With it, up to SD_MORE_VIEWS `more` views
 * can go through the same loops. */
void sd_reduce_softmax(sd_softmax_call *c, sd_softmax_options *o, const sd_view *more,
                       sd_optional_view *reduced, int more_count);

/* The checks of the scale, the cap and `reproducible`, for a call that takes no extreme ones. */
softdot_status sd_check_logit_numbers(const softdot_softmax_options *o, const sd_view *in);

#endif
