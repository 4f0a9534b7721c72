/* More than 2^31 elements, in place. Each case needs 4 GiB on the target. */
#include <inttypes.h>

#include "tests/harness/array.h"
#include "tests/harness/oracle.h"

#define PIECE ((int64_t)1 << 24) /* elements that are copied at a time */

static void check_zeros(softdot_dtype dtype, shape s, int axis) {
    const int64_t count = s.extent[0] * s.extent[1];
    uint16_t *data, *piece = allocate(PIECE * sizeof *piece);
    describe("%s %s axis %d", dtype_name(dtype), shape_text(s), axis);
    if (!CHECK_OK(softdot_alloc(target, (size_t)(count + 1) * sizeof *data, (void **)&data)))
        exit(EXIT_FAILURE);
    for (int64_t at = 0; at <= count; at += PIECE) {
        const int64_t n = count + 1 - at < PIECE ? count + 1 - at : PIECE;
        CHECK_OK(softdot_copy(target, data + at, piece, (size_t)n * sizeof *data, NULL));
    }

    const softdot_tensor x = softdot_contiguous(data, dtype, 2, s.extent);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = axis;
    CHECK_OK(softdot_softmax(target, &x, &x, &options, NULL));

    const double expected = oracle_round(dtype, 1 / (double)s.extent[axis]);
    for (int64_t at = 0; at < count; at += PIECE) {
        const size_t bytes = (size_t)(count - at < PIECE ? count - at : PIECE) * sizeof *data;
        CHECK_OK(softdot_copy(target, piece, data + at, bytes, NULL));
        CHECK(oracle_decode(dtype, piece[0]) == expected &&
                  memcmp(piece, piece + 1, bytes - sizeof *data) == 0,
              "an element from %" PRId64 " on is not %g", at, expected);
    }
    CHECK_OK(softdot_copy(target, piece, data + count, sizeof *data, NULL));
    CHECK(piece[0] == 0, "the element after the tensor was written");
    CHECK_OK(softdot_free(target, data));
    free(piece);
}

static void many_rows(void) {
    check_zeros(SOFTDOT_F16, SHAPE(2097153, 1024), 1);
}
static void one_row(void) {
    check_zeros(SOFTDOT_BF16, SHAPE(1, ((int64_t)1 << 31) + 5), 1);
}
static void long_columns(void) {
    check_zeros(SOFTDOT_BF16, SHAPE(2097153, 1024), 0);
}

const test_case softmax_large_cases[] = {CASE(many_rows), CASE(one_row), CASE(long_columns),
                                         END_OF_CASES};
