/* What the tests of chains share. */
#ifndef SOFTDOT_TESTS_HARNESS_CALLS_H
#define SOFTDOT_TESTS_HARNESS_CALLS_H

#include "tests/harness/array.h"

#define ROUNDING 0x1p-24

/* Counts a random case's rounds, and sets protect_pages for about half of them. */
int next_round(int round);

layout any_layout(void);
softdot_dtype any_float(void); /* that is computed in f32 */
softdot_dtype any_integer(void);

/* So many rows on up to three axes, and then `last` unless that is negative. */
shape any_rows(int64_t rows);
shape with_last(shape rows, int64_t last);

array normal_array(softdot_dtype dtype, shape s, layout l, double deviation);
int64_t get_integer(const array *a, int64_t index);

/* The element of `own` that broadcasts to element `index` of `full`. */
int64_t broadcast_index(const array *own, shape full, int64_t index);

/* Uploads an array that is not zeroed, and else gives NULL. The last 64 results stay valid. */
const softdot_tensor *optional_view(array *a);
void free_arrays(array *all, int count); /* that may be zeroed */

/* Checks one element of a result against the exact value, rounded to the result's type. */
bool check_element(const char *name, const array *actual, int64_t index, double exact,
                   double bound);

/* Plans a call, and then makes it with a fenced workspace of exactly the planned size. */
typedef softdot_status any_call(const void *arguments, const softdot_exec *exec);
void call_in_workspace(any_call *call, const void *arguments);

/* Makes chains cut small problems as they cut large ones; 0 gives the usual sizes back. */
void shrink_chains(int64_t buffer_bytes, int64_t workspace_bytes);

#endif
