/* softdot_scaled_dot and its gradients, with options.offsets. */
#ifndef SOFTDOT_API_GROUPED_DOT_H
#define SOFTDOT_API_GROUPED_DOT_H

#include "api/dispatch.h"

/* The call has no views yet. */
softdot_status sd_grouped_dot(sd_call call, const softdot_operand *a, const softdot_operand *b,
                              const softdot_tensor *c, const softdot_scaled_dot_options *o);
/* `gradients` are da, db and dbias. */
softdot_status sd_grouped_dot_backward(sd_call call, const softdot_operand *a,
                                       const softdot_operand *b, const softdot_tensor *dc,
                                       const softdot_tensor *const *gradients,
                                       const softdot_scaled_dot_options *o);

#endif
