/* One call of the library, as both the Python function and the XLA handler describe it.
 *
 * Python refers to calls, options and arrays by the names in these three lists. */
#ifndef SOFTDOT_PYTHON_REQUEST_H
#define SOFTDOT_PYTHON_REQUEST_H

#include "backends/dtypes.h"

/* clang-format off */
#define CALLS(X)                                                                                   \
    X(softmax) X(softmax_backward) X(logsumexp) X(logsumexp_backward)                              \
    X(softmax_stats) X(softmax_finish) X(softmax_backward_stats) X(softmax_backward_finish)        \
    X(quantize) X(dequantize) X(scaled_dot) X(scaled_dot_backward)                                 \
    X(grouped_dot) X(grouped_dot_backward) X(experts) X(experts_backward)                          \
    X(loss) X(loss_stats) X(loss_backward) X(linear_loss) X(linear_loss_stats)                     \
    X(linear_loss_backward) X(sample) X(top_k_softmax) X(top_k_softmax_backward)

/* An operand's format is 0 for floats. Otherwise it is its dtype, plus SWIZZLED if its scales are,
 * plus BLOCK_ROWS and BLOCK_COLUMNS times those sizes. */
#define OPTIONS(X)                                                                                 \
    X(axis) X(log) X(scale) X(softcap) X(causal) X(window) X(zero_empty) X(reproducible)           \
    X(rounding) X(precision)                                                                       \
    X(ignore_index) X(losses) X(with_entropy) X(label_smoothing) X(z_loss) X(first_class)          \
    X(seed_low) X(seed_high) X(step_low) X(step_high) X(temperature) X(top_k) X(top_p) X(min_p)    \
    X(whole_row) X(activation)                                                                     \
    X(q_format) X(q_k) X(a_format) X(a_k) X(b_format) X(b_k)

/* Each operand is three neighbours, and its two options are neighbours too. */
#define ARRAYS(X)                                                                                  \
    X(x) X(y) X(dx) X(dy) X(bias) X(mask) X(line_scale) X(sink) X(dscale) X(dsink)                 \
    X(logsumexp) X(dlogsumexp) X(max) X(sum)                                                       \
    X(q) X(q_scales) X(q_tensor_scale) X(given_tensor_scale)                                       \
    X(a) X(a_scales) X(a_tensor_scale) X(b) X(b_scales) X(b_tensor_scale)                          \
    X(c) X(da) X(db) X(dc) X(dbias) X(offsets)                                                     \
    X(targets) X(stats) X(out) X(dout) X(entropy) X(dentropy) X(linear_bias) X(dlinear_bias)       \
    X(seeds) X(steps) X(temperatures) X(top_ks) X(top_ps) X(min_ps) X(streams) X(tokens) X(cutoff) \
    X(indices) X(weights) X(dweights) X(gate_up_bias) X(dgate_up_bias) X(down_bias) X(ddown_bias)
/* clang-format on */

#define CALL_NUMBER(name) CALL_##name,
#define OPTION_NUMBER(name) OPTION_##name,
#define ARRAY_NUMBER(name) ARRAY_##name,
enum { CALLS(CALL_NUMBER) CALL_COUNT };
enum { OPTIONS(OPTION_NUMBER) OPTION_COUNT };
enum { ARRAYS(ARRAY_NUMBER) ARRAY_COUNT };

#define SWIZZLED 0x100
#define BLOCK_ROWS 0x200
#define BLOCK_COLUMNS 0x20000
#define ON_HOST (-1)
#define MOST_ARGUMENTS 18 /* options, or arrays, of one call */

/* Says which option or array each of a caller's arguments is. Outputs follow inputs. An option with
 * the number OPTION_COUNT is the caller's own, and is not read. */
typedef struct binding {
    uint8_t call, options, inputs, arrays;
    uint8_t option[MOST_ARGUMENTS], array[MOST_ARGUMENTS];
} binding;

/* NULL if these bytes are not a binding. */
const binding *binding_in(const void *bytes, size_t size);

typedef struct request {
    int call;
    double option[OPTION_COUNT];
    softdot_tensor *array[ARRAY_COUNT]; /* NULL if absent; quantised data comes as INT8 bytes */
    int device;                         /* a CUDA device, or ON_HOST */
    int threads;                        /* that the caller's framework uses, or 0 */
    softdot_exec exec;
} request;

/* Needs no interpreter. On failure *error is this thread's sentence. */
softdot_status run_request(const request *r, const char **error);

#endif
