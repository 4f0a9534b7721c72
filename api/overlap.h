/* Whether views share memory. Views that interleave without touching, such as the two halves of
 * a matrix's columns, do not. */
#ifndef SOFTDOT_API_OVERLAP_H
#define SOFTDOT_API_OVERLAP_H

#include "api/check.h"

/* Refuses an output in which two elements may have one address. */
softdot_status sd_check_writable(const sd_view *output);

/* Refuses any byte shared with `other`, unless both are reusable and the very same view. */
softdot_status sd_check_apart(const sd_view *output, const sd_view *other);

#endif
