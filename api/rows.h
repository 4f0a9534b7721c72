/* Views that have a few values for each row of some logits. */
#ifndef SOFTDOT_API_ROWS_H
#define SOFTDOT_API_ROWS_H

#include "api/check.h"

#define SD_ANY_EXTENT (-1)

/* The logits' shape, with `extent` in place of the classes. */
sd_view sd_rows_with(const sd_view *logits, int64_t extent, const char *name);

/* A view of lower rank than the logits has only axes of rows, and gets a last axis of 1. */
void sd_give_class_axis(sd_view *view, const sd_view *logits);

/* Does that, and checks that the view then has `extent` values for each row. */
softdot_status sd_check_rows(sd_view *view, const sd_view *logits, int64_t extent);

softdot_status sd_read_top_k_options(const softdot_top_k_options *given, softdot_top_k_options *o);

#endif
