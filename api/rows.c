#include "api/rows.h"

sd_view sd_rows_with(const sd_view *logits, int64_t extent, const char *name) {
    sd_view rows = *logits;
    rows.name = name;
    rows.shape[rows.rank - 1] = rows.count = extent;
    for (int d = 0; d < rows.rank - 1; d++)
        rows.count = sd_capped_product(rows.count, rows.shape[d]);
    return rows;
}

void sd_give_class_axis(sd_view *view, const sd_view *logits) {
    if (view->rank < logits->rank)
        view->shape[view->rank++] = 1;
}

softdot_status sd_check_rows(sd_view *view, const sd_view *logits, int64_t extent) {
    const sd_view given = *view;
    const bool any = extent == SD_ANY_EXTENT;
    sd_give_class_axis(view, logits);
    const sd_view model = sd_rows_with(logits, any ? view->shape[view->rank - 1] : extent, "");
    if (view->rank == model.rank &&
        memcmp(view->shape, model.shape, (size_t)model.rank * sizeof(int64_t)) == 0)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "%s has shape %s, but for logits of shape %s must be %s%s", view->name,
                   sd_list_text(given.rank, given.shape).text,
                   sd_list_text(logits->rank, logits->shape).text,
                   sd_list_text(model.rank - (any || extent == 1), model.shape).text,
                   any ? ", or that with one more axis" : "");
}
