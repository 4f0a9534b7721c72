/* Bad input: the right code, a sentence that names the cause, and not a byte written. */
#include "tests/harness/array.h"

#define ROOM 4096 /* bytes for each of the arena's views */

static array arena;
static char *memory;

static void start(void) {
    arena = make_array(SOFTDOT_INT8, SHAPE(INT64_C(8) * ROOM), DENSE, OUTPUT);
    memory = upload(&arena).data;
}

static void finish(void) {
    free_array(&arena);
}

static softdot_tensor matrix(int64_t slot, softdot_dtype dtype, int64_t rows, int64_t cols) {
    return softdot_matrix(memory + slot * ROOM, dtype, rows, cols);
}

static softdot_operand mx(int64_t slot, softdot_dtype dtype, int64_t rows, int64_t k) {
    return softdot_operand_matrix(memory + slot * ROOM, memory + (slot + 1) * ROOM, dtype, rows, k);
}

static void check_refusal(int line, softdot_status status, softdot_status expected,
                          const char *words) {
    describe("line %d", line);
    CHECK(status == expected, "the status is %d, not %d: %s", status, expected,
          softdot_last_error());
    CHECK(strstr(softdot_last_error(), words), "\"%s\" lacks \"%s\"", softdot_last_error(), words);
    check_unchanged(&arena);
}

#define REFUSED(call, code, words) check_refusal(__LINE__, call, SOFTDOT_ERROR_##code, words)

static softdot_status softmax(softdot_tensor x, softdot_tensor y) {
    return softdot_softmax(target, &x, &y, NULL, NULL);
}

static softdot_status dot(softdot_operand a, softdot_operand b, softdot_tensor c) {
    return softdot_scaled_dot(target, &a, &b, &c, NULL, NULL);
}

static void null_pointers(void) {
    start();
    const softdot_tensor x = matrix(0, SOFTDOT_F32, 4, 8), y = matrix(1, SOFTDOT_F32, 4, 8);
    const softdot_operand q = mx(2, SOFTDOT_E4M3, 4, 8);
    REFUSED(softdot_softmax(NULL, &x, &y, NULL, NULL), ARGUMENT, "softdot_softmax: ctx is NULL");
    REFUSED(softdot_softmax(target, NULL, &y, NULL, NULL), ARGUMENT, "x is NULL");
    REFUSED(softdot_softmax(target, &x, NULL, NULL, NULL), ARGUMENT, "y is NULL");
    REFUSED(softdot_softmax_backward(target, &x, NULL, &y, NULL, NULL), ARGUMENT, "dy is NULL");
    REFUSED(softdot_quantize(target, &x, NULL, NULL, NULL), ARGUMENT,
            "softdot_quantize: q is NULL");
    REFUSED(softdot_dequantize(target, &q, NULL, NULL, NULL), ARGUMENT, "x is NULL");
    REFUSED(softdot_scaled_dot(target, &q, NULL, &y, NULL, NULL), ARGUMENT, "b is NULL");
    REFUSED(softmax(softdot_matrix(NULL, SOFTDOT_F32, 4, 8), y), ARGUMENT, "x.data is NULL");
    REFUSED(dot(softdot_operand_matrix(memory, NULL, SOFTDOT_E2M1, 4, 8), q, y), ARGUMENT,
            "a.scales is not set, but e2m1 elements need scales");
    REFUSED(softdot_create("cpu", NULL, NULL), ARGUMENT, "ctx is NULL");
    REFUSED(softdot_alloc(target, 1, NULL), ARGUMENT, "memory is NULL");
    REFUSED(softdot_copy(target, memory, NULL, 1, NULL), ARGUMENT, "from is NULL");
    REFUSED(softdot_synchronize(NULL, NULL), ARGUMENT, "ctx is NULL");
    finish();
}

static void bad_types(void) {
    start();
    const softdot_tensor x = matrix(0, SOFTDOT_F32, 4, 8), half = matrix(1, SOFTDOT_F16, 4, 8);
    softdot_operand q = mx(2, SOFTDOT_BF16, 4, 8);
    REFUSED(softmax(matrix(1, (softdot_dtype)0, 4, 8), x), DTYPE, "x.dtype is 0");
    REFUSED(softmax(matrix(1, (softdot_dtype)99, 4, 8), x), DTYPE, "x.dtype is 99");
    REFUSED(softmax(matrix(1, SOFTDOT_E4M3, 4, 8), x), DTYPE,
            "x.dtype is e4m3, but must be f32, f16, bf16 or f64");
    REFUSED(softmax(matrix(1, SOFTDOT_I64, 4, 8), x), DTYPE, "x.dtype is i64, but must be f32");
    REFUSED(dot(mx(4, SOFTDOT_I32, 4, 8), q, x), DTYPE, "a.elements.dtype is i32");
    CHECK(softdot_row_bytes(SOFTDOT_I32, 3) == 12 && softdot_row_bytes(SOFTDOT_I64, 3) == 24,
          "indices have the wrong size");
    REFUSED(softmax(x, half), DTYPE, "y.dtype is f16, but must be f32");
    REFUSED(softdot_softmax_backward(target, &x, &half, &x, NULL, NULL), DTYPE, "dy.dtype is f16");
    REFUSED(softdot_quantize(target, &x, &q, NULL, NULL), DTYPE, "q.elements.dtype is bf16");
    REFUSED(dot(q, mx(4, SOFTDOT_F64, 8, 8), x), DTYPE, "b.elements.dtype is f64");
    REFUSED(dot(q, mx(4, SOFTDOT_E2M1, 8, 8), matrix(0, SOFTDOT_INT8, 4, 8)), DTYPE,
            "c.dtype is int8");
    q.scales.dtype = SOFTDOT_F32;
    REFUSED(softdot_dequantize(target, &q, &x, NULL, NULL), DTYPE,
            "q.scales.dtype is f32, but must be e8m0");
    finish();
}

static void bad_shapes(void) {
    start();
    const softdot_tensor y = matrix(0, SOFTDOT_F32, 4, 8), c = matrix(0, SOFTDOT_F32, 2, 2);
    softdot_tensor x = matrix(1, SOFTDOT_F32, 8, 4);
    REFUSED(softmax(x, y), ARGUMENT, "y has shape [4, 8], but must have the shape of x, [8, 4]");
    REFUSED(softdot_softmax_backward(target, &y, &x, &y, NULL, NULL), ARGUMENT,
            "dy has shape [8, 4]");
    REFUSED(softmax(matrix(1, SOFTDOT_F32, -4, 8), y), ARGUMENT, "x.shape[0] is -4");
    REFUSED(softmax(softdot_matrix(memory + ROOM + 2, SOFTDOT_F32, 4, 8), y), ARGUMENT,
            "aligned to 4 bytes");
    x.rank = 9;
    REFUSED(softmax(x, y), ARGUMENT, "x.rank is 9");
    REFUSED(softmax(softdot_contiguous(memory, SOFTDOT_F32, 2, NULL), y), ARGUMENT, "x.rank is 0");

    const softdot_operand a = mx(1, SOFTDOT_E2M1, 2, 2880);
    softdot_operand b = mx(3, SOFTDOT_E2M1, 2, 2880);
    REFUSED(dot(a, mx(3, SOFTDOT_E2M1, 2, 64), c), ARGUMENT, "a has K = 2880, but b has K = 64");
    REFUSED(dot(a, b, y), ARGUMENT,
            "c has shape [4, 8], but must have the shape of the product, [2, 2]");
    REFUSED(softdot_dequantize(target, &a, &y, NULL, NULL), ARGUMENT, "x has shape [4, 8]");
    b.scales.shape[1] = 89;
    REFUSED(dot(a, b, c), ARGUMENT,
            "softdot_scaled_dot: b.scales has 89 columns, but K = 2880 in blocks of 32 needs 90");
    b.scales.shape[0] = 1;
    REFUSED(dot(a, b, c), ARGUMENT, "b.scales has shape [1, 89]");

    softdot_operand left = SOFTDOT_OPERAND_INIT, right = SOFTDOT_OPERAND_INIT;
    left.elements = softdot_contiguous(memory + ROOM, SOFTDOT_F32, 3, SHAPE(2, 2, 4).extent);
    right.elements = softdot_contiguous(memory + ROOM, SOFTDOT_F32, 3, SHAPE(3, 2, 4).extent);
    REFUSED(dot(left, right, c), ARGUMENT, "do not broadcast");
    right.elements.rank = 1;
    REFUSED(dot(left, right, c), ARGUMENT, "b.elements has rank 1");
    finish();
}

static void sizes_that_overflow(void) {
    start();
    const int64_t big = INT64_C(1) << 32;
    softdot_tensor x = matrix(0, SOFTDOT_F32, big, big);
    REFUSED(softmax(x, x), ARGUMENT, "overflows the limit of 2^48 elements");
    x = matrix(0, SOFTDOT_E2M3, INT64_MAX, INT64_MAX);
    x.dtype = SOFTDOT_F32;
    REFUSED(softmax(x, x), ARGUMENT, "overflows");
    const int64_t strides[] = {INT64_MAX, INT64_MIN, INT64_C(1) << 62, INT64_C(1) << 46};
    for (int i = 0; i < COUNT(strides); i++) {
        x = matrix(0, SOFTDOT_F32, 5, 8);
        x.strides[0] = strides[i];
        REFUSED(softmax(x, matrix(1, SOFTDOT_F32, 5, 8)), ARGUMENT,
                "overflow the limit of 2^48 bytes");
    }
    void *allocated = memory;
    REFUSED(softdot_alloc(target, SIZE_MAX, &allocated), OUT_OF_MEMORY, "limit");
    CHECK(allocated == NULL, "a failed allocation left a pointer");
    finish();
}

static softdot_status softmax_with(softdot_dtype dtype, softdot_softmax_options options) {
    const softdot_tensor x = matrix(0, dtype, 4, 8), y = matrix(1, dtype, 4, 8);
    options.size = sizeof options;
    options.scale = options.scale != 0 ? options.scale : 1;
    return softdot_softmax(target, &x, &y, &options, NULL);
}

#define WITH(...) softmax_with(SOFTDOT_F32, (softdot_softmax_options){__VA_ARGS__})

static void bad_masks(void) {
    start();
    softdot_tensor t = matrix(2, SOFTDOT_F32, 2, 8);
    REFUSED(WITH(.bias = &t), ARGUMENT,
            "options.bias has shape [2, 8], which does not broadcast to the shape of x, [4, 8]");
    REFUSED(WITH(.mask = &t), DTYPE, "options.mask.dtype is f32, but must be bool");
    t = softdot_contiguous(t.data, SOFTDOT_BOOL, 3, SHAPE(1, 4, 8).extent);
    REFUSED(WITH(.mask = &t), ARGUMENT,
            "options.mask has shape [1, 4, 8], which does not broadcast");
    t = matrix(2, SOFTDOT_BOOL, 4, 0);
    REFUSED(WITH(.mask = &t), ARGUMENT, "options.mask has shape [4, 0]");
    t = matrix(2, SOFTDOT_F16, 4, 8);
    REFUSED(WITH(.bias = &t), DTYPE, "options.bias.dtype is f16, but must be f32");
    t = matrix(1, SOFTDOT_F32, 1, 8);
    REFUSED(WITH(.bias = &t), ARGUMENT, "overlaps options.bias");
    REFUSED(WITH(.axis = 0, .causal = 1), ARGUMENT,
            "options.causal needs the last axis of [..., Q, K], but the axis is 0 of x's [4, 8]");
    REFUSED(WITH(.softcap = -1), ARGUMENT,
            "options.softcap is -1, but must be finite and positive");
    REFUSED(WITH(.softcap = NAN), ARGUMENT, "options.softcap is nan");
    REFUSED(WITH(.softcap = 1e30, .reproducible = 1), ARGUMENT, "options.softcap is 1e+30");
    REFUSED(WITH(.window = 3), ARGUMENT, "options.window is 3, but needs options.causal");
    REFUSED(WITH(.window = -3), ARGUMENT, "options.window is -3, but must be positive");
    t = matrix(2, SOFTDOT_F32, 4, 8);
    REFUSED(WITH(.sink = &t), ARGUMENT, "options.sink has shape [4, 8], which does not broadcast");
    REFUSED(WITH(.logsumexp = &t), ARGUMENT, "options.logsumexp has shape [4, 8], but must have");
    t = matrix(2, SOFTDOT_F32, 1, 8);
    REFUSED(WITH(.scale = 2, .line_scale = &t), ARGUMENT, "options.scale is 2, but must stay 1");
    REFUSED(WITH(.sink = &t, .logsumexp = &t), ARGUMENT, "overlaps options.sink");
    t = matrix(2, SOFTDOT_I32, 1, 8);
    REFUSED(WITH(.line_scale = &t), DTYPE, "options.line_scale.dtype is i32");
    REFUSED(WITH(.empty_rows = 2), ARGUMENT, "options.empty_rows is 2");
    REFUSED(WITH(.scale = 1e30, .reproducible = 1), ARGUMENT,
            "options.reproducible needs 2^-60 to 2^60");
    REFUSED(softmax_with(SOFTDOT_F64, (softdot_softmax_options){.reproducible = 1}), DTYPE,
            "x.dtype is f64, but options.reproducible needs f32, f16 or bf16");
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.causal = 1;
    t = softdot_contiguous(memory, SOFTDOT_F32, 1, SHAPE((1 << 30) + 1).extent);
    REFUSED(softdot_softmax(target, &t, &t, &options, NULL), ARGUMENT, "options.causal needs");
    options.causal = 0;
    options.reproducible = 1;
    REFUSED(softdot_softmax(target, &t, &t, &options, NULL), ARGUMENT, "takes at most 2^30");
    finish();
}

static void bad_statistics(void) {
    start();
    const softdot_tensor x = matrix(0, SOFTDOT_F32, 4, 8), y = matrix(1, SOFTDOT_F32, 4, 8);
    const softdot_tensor one = matrix(2, SOFTDOT_F64, 4, 1), other = matrix(3, SOFTDOT_F64, 4, 1);
    const softdot_tensor three = matrix(4, SOFTDOT_F64, 4, 3), none = matrix(4, SOFTDOT_F64, 4, 0);
    REFUSED(softdot_softmax_stats(target, &x, NULL, &one, NULL, NULL), ARGUMENT, "max is NULL");
    REFUSED(softdot_softmax_stats(target, &x, &one, &y, NULL, NULL), DTYPE,
            "sum.dtype is f32, but must be f64");
    REFUSED(softdot_softmax_stats(target, &x, &one, &one, NULL, NULL), ARGUMENT, "overlaps sum");
    REFUSED(softdot_softmax_backward_stats(target, &x, &y, &three, NULL, NULL), ARGUMENT,
            "sum has shape [4, 3], but must have the shape of y, [4, 8], with 1 on axis 1");
    REFUSED(softdot_softmax_finish(target, &x, &one, &three, &y, NULL, NULL), ARGUMENT,
            "max has shape [4, 1]");
    REFUSED(softdot_softmax_backward_finish(target, &x, &x, &none, &y, NULL, NULL), ARGUMENT,
            "with the number of slices on axis 1");
    const softdot_tensor doubles = matrix(5, SOFTDOT_F64, 4, 3),
                         more = matrix(6, SOFTDOT_F64, 4, 3);
    REFUSED(softdot_softmax_finish(target, &doubles, &three, &more, &three, NULL, NULL), ARGUMENT,
            "overlaps max");
    REFUSED(softdot_softmax_finish(target, &doubles, &three, &more, &more, NULL, NULL), ARGUMENT,
            "overlaps sum");
    REFUSED(softdot_softmax_backward_finish(target, &doubles, &three, &more, &more, NULL, NULL),
            ARGUMENT, "overlaps sum");
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.scale = 1e-30;
    REFUSED(softdot_softmax_stats(target, &x, &one, &other, &options, NULL), ARGUMENT,
            "needs 2^-60 to 2^60");
    options.reproducible = 1;
    REFUSED(softdot_softmax_stats(target, &x, &one, &other, &options, NULL), ARGUMENT,
            "options.reproducible is set, but needs whole lines");
    options.causal = 1;
    REFUSED(softdot_softmax_finish(target, &x, &one, &other, &y, &options, NULL), ARGUMENT,
            "options.causal is set, but needs whole lines");
    finish();
}

static void bad_options(void) {
    start();
    const softdot_tensor x = matrix(0, SOFTDOT_F32, 4, 8), y = matrix(1, SOFTDOT_F32, 4, 8);
    softdot_softmax_options options = {0};
    REFUSED(softdot_softmax(target, &x, &y, &options, NULL), ARGUMENT,
            "SOFTDOT_SOFTMAX_OPTIONS_INIT");
    REFUSED(softdot_softmax(target, &x, &y, NULL, &(softdot_exec){0}), ARGUMENT,
            "SOFTDOT_EXEC_INIT");
    REFUSED(softdot_quantize(target, &x, &(softdot_operand){0}, NULL, NULL), ARGUMENT,
            "SOFTDOT_OPERAND_INIT");
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    plan.size = 0;
    REFUSED(softdot_softmax(target, &x, &y, NULL, &exec), ARGUMENT, "SOFTDOT_PLAN_INIT");

    options = (softdot_softmax_options)SOFTDOT_SOFTMAX_OPTIONS_INIT;
    for (options.axis = -3; options.axis <= 2; options.axis += 5)
        REFUSED(softdot_softmax(target, &x, &y, &options, NULL), ARGUMENT, "must be from -2 to 1");
    const double scales[] = {0, -1, NAN, INFINITY};
    options.axis = 0;
    for (int i = 0; i < COUNT(scales); i++) {
        options.scale = scales[i];
        REFUSED(softdot_softmax(target, &x, &y, &options, NULL), ARGUMENT,
                "must be finite and positive");
    }
    const softdot_operand q = mx(2, SOFTDOT_E4M3, 4, 8), b = mx(4, SOFTDOT_E4M3, 8, 8);
    const softdot_quantize_options rounding = {sizeof rounding, 3, 0};
    REFUSED(softdot_quantize(target, &x, &q, &rounding, NULL), ARGUMENT, "options.rounding is 3");
    const softdot_scaled_dot_options precision = {sizeof precision, .precision = -1};
    REFUSED(softdot_scaled_dot(target, &q, &b, &y, &precision, NULL), ARGUMENT,
            "options.precision is -1");

    /* A program built against a later header works until it uses a later field. */
    struct {
        softdot_softmax_options known;
        int64_t later;
    } newer = {SOFTDOT_SOFTMAX_OPTIONS_INIT, 1};
    newer.known.size = sizeof newer;
    REFUSED(softdot_softmax(target, &x, &y, &newer.known, NULL), ARGUMENT, "does not have");
    newer.later = 0;
    newer.known.sink = &x;
    newer.known.size = offsetof(softdot_softmax_options, sink) + 1; /* a part of that pointer */
    REFUSED(softdot_softmax(target, &x, &y, &newer.known, NULL), ARGUMENT, "options.size");
    newer.known.sink = NULL;
    newer.known.size = sizeof newer;
    CHECK_OK(softdot_softmax(target, &x, &y, &newer.known, NULL));
    finish();
}

static void bad_storage(void) {
    start();
    const softdot_tensor x = matrix(0, SOFTDOT_F32, 4, 64);
    softdot_operand q = mx(1, SOFTDOT_E2M1_GGUF, 4, 64);
    REFUSED(softdot_quantize(target, &x, &q, NULL, NULL), ARGUMENT,
            "q.scales is set, but e2m1_gguf blocks hold their own scales");
    q = softdot_operand_matrix(memory + ROOM, NULL, SOFTDOT_E2M1_GGUF, 4, 48);
    REFUSED(dot(q, q, x), ARGUMENT, "a.elements has K = 48, but e2m1_gguf needs a multiple of 32");
    q = softdot_operand_swizzled(memory + ROOM, NULL, SOFTDOT_BF16, 4, 64);
    REFUSED(dot(q, q, x), ARGUMENT, "a.scales is not set, but its layout is swizzled");

    q = mx(1, SOFTDOT_E2M1, 4, 64);
    q.scale_layout = 2;
    REFUSED(dot(q, q, x), ARGUMENT, "a.scale_layout is 2");
    q.scale_layout = SOFTDOT_SCALES_SWIZZLED;
    REFUSED(dot(q, q, x), ARGUMENT,
            "a.scales has shape [4, 2], but must have the shape of the swizzled tiles, [1, 512]");
    q.elements.rank = 1;
    REFUSED(dot(q, q, x), ARGUMENT, "a.elements has rank 1, but swizzled scales need");

    q = mx(1, SOFTDOT_E2M1, 4, 64);
    q.tensor_scale = matrix(3, SOFTDOT_F32, 1, 1);
    REFUSED(dot(q, q, x), ARGUMENT, "a.tensor_scale is set, but a.elements is e2m1");
    q.elements.dtype = SOFTDOT_NVFP4;
    REFUSED(dot(q, q, x), DTYPE, "a.scales.dtype is e8m0, but must be e4m3");
    q.scales.dtype = SOFTDOT_E4M3;
    REFUSED(dot(q, q, x), ARGUMENT, "a.scales has 2 columns, but K = 64 in blocks of 16 needs 4");

    q = mx(1, SOFTDOT_NVFP4, 4, 64);
    const softdot_quantize_options rceil = {sizeof rceil, SOFTDOT_ROUNDING_RCEIL, 0},
                                   keep = {sizeof keep, SOFTDOT_ROUNDING_FLOOR, 1};
    REFUSED(softdot_quantize(target, &x, &q, &rceil, NULL), ARGUMENT, "always round to nearest");
    REFUSED(softdot_quantize(target, &x, &q, &keep, NULL), ARGUMENT, "but q.tensor_scale is not");
    q.tensor_scale = matrix(3, SOFTDOT_F32, 4, 2);
    REFUSED(dot(q, q, x), ARGUMENT, "a.tensor_scale has shape [4, 2], but must broadcast");
    q.tensor_scale = matrix(3, SOFTDOT_BF16, 1, 1);
    REFUSED(dot(q, q, x), DTYPE, "a.tensor_scale.dtype is bf16, but must be f32");
    q.tensor_scale = matrix(0, SOFTDOT_F32, 1, 1);
    REFUSED(softdot_quantize(target, &x, &q, NULL, NULL), ARGUMENT, "q.tensor_scale at");
    REFUSED(dot(q, q, matrix(0, SOFTDOT_F32, 4, 4)), ARGUMENT, "overlaps a.tensor_scale");
    finish();
}

static void overlap(void) {
    start();
    const softdot_tensor x = matrix(0, SOFTDOT_F32, 8, 8);
    softdot_tensor y = softdot_matrix(memory + 4, SOFTDOT_F32, 8, 8);
    REFUSED(softmax(x, y), ARGUMENT, "overlaps x");
    REFUSED(softmax(matrix(0, SOFTDOT_F16, 8, 8), x), ARGUMENT, "overlaps x");
    REFUSED(softdot_softmax_backward(target, &x, &y, &x, NULL, NULL), ARGUMENT, "overlaps dy");
    y = x;
    y.strides[0] = 1;
    y.strides[1] = 8;
    REFUSED(softmax(x, y), ARGUMENT, "the same view or share no memory");
    for (int stride = 0; stride < 8; stride += 7) {
        y = matrix(1, SOFTDOT_F32, 8, 8);
        y.strides[0] = stride;
        REFUSED(softmax(x, y), ARGUMENT, "y overlaps itself");
    }
    const softdot_operand plain = softdot_operand_matrix(memory, NULL, SOFTDOT_F32, 8, 8);
    REFUSED(dot(mx(2, SOFTDOT_E4M3, 8, 8), plain, x), ARGUMENT, "overlaps b.elements");
    const softdot_operand q =
        softdot_operand_matrix(memory + ROOM, memory + ROOM + 63, SOFTDOT_E4M3, 8, 8);
    REFUSED(softdot_quantize(target, &x, &q, NULL, NULL), ARGUMENT, "overlaps q.scales");
    REFUSED(softdot_copy(target, memory + 1, memory, 2, NULL), ARGUMENT, "overlap");
    finish();
}

static softdot_tensor random_view(char *base, softdot_dtype dtype, shape s) {
    softdot_tensor t = softdot_contiguous(base + 1024 + 4 * random_below(24), dtype, 2, s.extent);
    t.strides[1] = 1 + random_below(3);
    t.strides[0] = (t.strides[1] * s.extent[1] + random_below(9)) * (random_below(2) ? 1 : -1);
    return t;
}

/* Views that interleave are accepted exactly when they share no byte. */
static void overlap_is_exact(void) {
    start();
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    for (int trial = 0; trial < 5000; trial++) {
        const shape s = SHAPE(1 + random_below(4), 1 + random_below(4));
        const softdot_tensor views[] = {random_view(memory, SOFTDOT_F16, s),
                                        random_view(memory, SOFTDOT_F32, s)};
        char users[ROOM] = {0};
        bool shared = false;
        for (int64_t v = 0, bytes = 2; v < 2; v++, bytes = 4)
            for (int64_t i = 0; i < s.extent[0] * s.extent[1] * bytes; i++) {
                const int64_t row = i / bytes / s.extent[1], column = i / bytes % s.extent[1];
                const int64_t offset =
                    (row * views[v].strides[0] + column * views[v].strides[1]) * bytes;
                shared |= users[(char *)views[v].data - memory + offset + i % bytes]++;
            }
        CHECK((softdot_softmax(target, &views[0], &views[1], NULL, &exec) != SOFTDOT_OK) == shared,
              "trial %d: the views %s", trial, shared ? "overlap" : "are apart");
    }
    finish();
}

static void memory_of_another_device(void) {
    if (!golden)
        return;
    start();
    float host[32] = {0};
    const softdot_tensor outside = softdot_matrix(host, SOFTDOT_F32, 4, 8),
                         inside = matrix(0, SOFTDOT_F32, 4, 8);
    REFUSED(softmax(outside, outside), LOCATION,
            "y is in host memory, but this context runs on cuda:0");
    REFUSED(softmax(outside, inside), LOCATION, "x is in cpu memory, but y is in cuda:0 memory");
    const softdot_operand q = softdot_operand_matrix(memory + ROOM, host, SOFTDOT_E4M3, 4, 8);
    REFUSED(softdot_dequantize(target, &q, &inside, NULL, NULL), LOCATION,
            "q.scales is in cpu memory");
    void *allocated;
    REFUSED(softdot_alloc(target, (size_t)1 << 46, &allocated), OUT_OF_MEMORY, "out of memory");
    CHECK(host[0] == 0, "host memory was written");
    CHECK_OK(softmax(inside, inside));
    finish();
}

static void gradients_name_what_they_lack(void) {
    start();
    const softdot_tensor y = matrix(0, SOFTDOT_F32, 4, 8), dx = matrix(1, SOFTDOT_F32, 4, 8);
    const softdot_tensor sink = matrix(2, SOFTDOT_F32, 4, 1), out = matrix(3, SOFTDOT_F32, 4, 1);
    softdot_softmax_options o = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    o.softcap = 30;
    REFUSED(softdot_softmax_backward(target, &y, &y, &dx, &o, NULL), ARGUMENT,
            "options.x is NULL, but with options.softcap");
    o.softcap = 0, o.dscale = &out;
    REFUSED(softdot_softmax_backward(target, &y, &y, &dx, &o, NULL), ARGUMENT,
            "options.x is NULL, but with options.dscale");
    o.dscale = NULL, o.dsink = &out;
    REFUSED(softdot_logsumexp_backward(target, &y, &sink, &dx, &o, NULL), ARGUMENT,
            "options.dsink is set, but options.sink is NULL");
    o.sink = &sink;
    REFUSED(softdot_softmax_backward(target, &y, &y, &dx, &o, NULL), ARGUMENT,
            "options.logsumexp is NULL");
    REFUSED(softdot_logsumexp(target, &y, NULL, NULL, NULL), ARGUMENT,
            "softdot_logsumexp: out is NULL");
    REFUSED(softdot_logsumexp(target, &sink, &sink, NULL, NULL), ARGUMENT, "in separate memory");
    finish();
}

static void a_bias_must_fit_the_product(void) {
    start();
    const softdot_operand a = mx(2, SOFTDOT_E4M3, 4, 8), b = mx(4, SOFTDOT_E4M3, 6, 8);
    const softdot_tensor c = matrix(0, SOFTDOT_F32, 4, 6);
    softdot_tensor bias = matrix(1, SOFTDOT_F32, 1, 4);
    softdot_scaled_dot_options o = SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    o.bias = &bias;
    REFUSED(softdot_scaled_dot(target, &a, &b, &c, &o, NULL), ARGUMENT,
            "options.bias has shape [1, 4], which does not broadcast to the shape of c, [4, 6]");
    bias = matrix(1, SOFTDOT_F64, 1, 6);
    REFUSED(softdot_scaled_dot(target, &a, &b, &c, &o, NULL), DTYPE, "options.bias.dtype is f64");
    bias = c;
    REFUSED(softdot_scaled_dot(target, &a, &b, &c, &o, NULL), ARGUMENT, "overlaps options.bias");
    finish();
}

const test_case error_cases[] = {
    CASE(gradients_name_what_they_lack),
    CASE(a_bias_must_fit_the_product),
    CASE(null_pointers),
    CASE(bad_types),
    CASE(bad_shapes),
    CASE(sizes_that_overflow),
    CASE(bad_options),
    CASE(bad_masks),
    CASE(bad_statistics),
    CASE(bad_storage),
    CASE(overlap),
    CASE(overlap_is_exact),
    CASE(memory_of_another_device),
    END_OF_CASES,
};
