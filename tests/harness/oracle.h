/* The definitions of docs/numerics.md in plain float64. Nothing here is shared with the library. */
#ifndef SOFTDOT_TESTS_HARNESS_ORACLE_H
#define SOFTDOT_TESTS_HARNESS_ORACLE_H

#include <stdbool.h>

#include "softdot.h"

double oracle_decode(softdot_dtype dtype, uint64_t code);

/* The nearest F32, F16, BF16 or F64 value, ties to even. */
double oracle_round(softdot_dtype dtype, double value);

/* Whether `actual` is some value within `bound` of `exact`, rounded to `dtype`. */
bool oracle_accepts(softdot_dtype dtype, double actual, double exact, double bound);

/* Quantises one block of values of the type `plain`, and returns its scale byte. */
int oracle_quantize(softdot_dtype dtype, softdot_dtype plain, int rounding, const double *values,
                    int count, int *codes);
int oracle_quantize_nvfp4(softdot_dtype plain, double tensor_scale, const double *values, int count,
                          int *codes);

/* NVFP4's, from the largest finite magnitude. */
double oracle_tensor_scale(double amax);

/* One line: its exact result and each element's error bound. `sink` is -inf if there is none.
 * Returns the logsumexp. */
double oracle_softmax(softdot_dtype dtype, bool logs, double scale, double sink, int64_t length,
                      const double *x, double *exact, double *bound);

/* The same going backward. Returns the line's sum, and that of its terms' magnitudes. */
double oracle_softmax_backward(softdot_dtype dtype, bool logs, double scale, int64_t length,
                               const double *y, const double *dy, double *exact, double *bound,
                               double *magnitude);

#endif
