/* A request's options and arrays, as the library's calls take them. */
#ifndef SOFTDOT_PYTHON_ARGUMENTS_H
#define SOFTDOT_PYTHON_ARGUMENTS_H

#include "backends/failure.h"
#include "request.h"

#define ARRAY(name) r->array[ARRAY_##name]
#define OPTION(name) r->option[OPTION_##name]

/* A number beyond `limit` stays beyond all that the library accepts. */
static inline int64_t integer(double value, int64_t limit) {
    return value > (double)-limit && value < (double)limit ? (int64_t)value
           : value > 0                                     ? limit
                                                           : -limit;
}

/* An array without axes broadcasts like one of a single element. */
static inline softdot_tensor *with_axis(softdot_tensor *t) {
    if (t && t->rank == 0)
        t->shape[t->rank++] = 1;
    return t;
}

/* From an operand's three arrays and two options. */
softdot_status make_operand(softdot_tensor *const *arrays, const double *options,
                            softdot_operand *q);
#define MAKE_OPERAND(name) make_operand(&ARRAY(name), &OPTION(name##_format), &(name))

/* model_steps.c */
softdot_status call_loss(const softdot_context *ctx, const request *r);
softdot_status call_sample(const softdot_context *ctx, const request *r);
softdot_status call_top_k(const softdot_context *ctx, const request *r);
softdot_status call_experts(const softdot_context *ctx, const request *r);

#endif
